"""Training gives Gloo's losses and weights: the same bits on two ranks, and within rounding on more."""

import os
import sys

import pytest
import torch
import torch.distributed as dist
from harness import ROOT
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.nn.parallel import DistributedDataParallel
from torch_ranks import on, run

sys.path.append(str(ROOT / "examples"))
import charlm


def new_model(width=64):
    torch.manual_seed(0)
    return charlm.GPT(width, 2)


def batches(rank, steps=4):
    return torch.randint(256, (steps, 2, 17), generator=torch.Generator().manual_seed(rank))


def losses_of(model, data):
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.1), []
    for batch in data:
        (loss := model(batch)).backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def ddp(rank):
    # Each pass forks workers, the second while a receive is in flight.
    loader = torch.utils.data.DataLoader(batches(rank), batch_size=None, num_workers=1, multiprocessing_context="fork")
    model, size = DistributedDataParallel(new_model(), bucket_cap_mb=0.1), dist.get_world_size()
    losses = losses_of(model, loader)
    work = dist.irecv(note := torch.zeros(1), (rank - 1) % size)
    losses += losses_of(model, loader)
    dist.send(torch.ones(1), (rank + 1) % size)
    work.wait()
    return [*losses, note.item()]


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.branches = nn.Embedding(256, 8), nn.ModuleList(nn.Linear(8, 8) for _ in range(3))

    def forward(self, batch):
        return self.branches[batch[0, 0] % 3](self.embed(batch)).square().mean()


def ddp_with_unused_parameters_and_uneven_inputs(rank):
    model = DistributedDataParallel(Branching(), find_unused_parameters=True)
    with model.join():
        losses = losses_of(model, batches(rank, 3 + 2 * rank))
    return losses + model.module.embed.weight.flatten().tolist()


def ddp_with_sparse_gradients(rank):
    torch.manual_seed(0)
    model = DistributedDataParallel(nn.Sequential(nn.Embedding(256, 4, sparse=True), nn.Flatten(0), nn.Linear(136, 1)))
    return losses_of(model, batches(rank))


def ddp_with_large_buckets(rank):
    model = DistributedDataParallel(new_model(256), bucket_cap_mb=1, gradient_as_bucket_view=True)
    return losses_of(model, batches(rank))


def sharded(rank, mesh, divide_factor=None):
    model = new_model()
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh)
        if divide_factor:
            module.set_gradient_divide_factor(divide_factor)
            module.set_force_sum_reduction_for_comms(dist.get_backend() == "gloo")  # it has no PREMUL_SUM
    return losses_of(model, batches(rank)) + model.head[1].bias.full_tensor().tolist()


def fsdp2(rank):
    return sharded(rank, init_device_mesh("cpu", (dist.get_world_size(),)))


def fsdp2_with_a_divide_factor(rank):
    return sharded(rank, init_device_mesh("cpu", (dist.get_world_size(),)), 4.0)


def hsdp(rank):
    return sharded(rank, init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard")))


def pipeline(rank):
    torch.manual_seed(rank)
    size, losses = dist.get_world_size(), []
    layer = nn.Sequential(nn.Linear(5000, 8), nn.Tanh(), nn.Linear(8, 5000))
    schedule = Schedule1F1B(PipelineStage(layer, rank, size, torch.device("cpu")), 4, nn.functional.mse_loss)
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.1)
    for _ in range(2):
        data = torch.rand(8, 5000)
        schedule.step(*[data] * (rank == 0), **({"target": data, "losses": losses} if rank == size - 1 else {}))
        optimizer.step()
    return [loss.item() for loss in losses] + layer[0].bias.tolist()


@pytest.mark.parametrize(
    "train",
    [
        ddp,
        ddp_with_unused_parameters_and_uneven_inputs,
        ddp_with_sparse_gradients,
        ddp_with_large_buckets,
        fsdp2,
        fsdp2_with_a_divide_factor,
        pipeline,
    ],
)
def test_two_ranks_get_gloos_bits(nodes, train):
    assert run(on(*nodes), train) == run(on(*nodes), train, backend="gloo")


@pytest.mark.parametrize(("train", "ranks"), [(ddp, 3), (fsdp2, 3), (hsdp, 4)])
def test_more_ranks_get_gloos_results_within_rounding(nodes, train, ranks):
    variables = on(*(nodes[rank // 2] for rank in range(ranks)))
    torch.testing.assert_close(run(variables, train), run(variables, train, backend="gloo"), rtol=1e-5, atol=1e-6)


def with_bucket_views():
    model = DistributedDataParallel(nn.Linear(500, 500), gradient_as_bucket_view=True)

    def step():
        model(torch.full((1, 500), dist.get_rank() + 1.0)).sum().backward()
        return model.module.weight.grad

    return model, step


def a_child_zeroes_its_gradients(rank):
    model, step = with_bucket_views()
    for _ in range(3):  # DDP makes its buckets anew after the first step
        model.zero_grad(set_to_none=False)
        gradient = step()
    if not (child := os.fork()):
        model.zero_grad(set_to_none=False)
        os._exit(0)
    os.waitpid(child, 0)
    return gradient.unique().item()


def test_a_forked_child_has_gradients_of_its_own(nodes):
    assert run(on(*nodes), a_child_zeroes_its_gradients) == [1.5, 1.5]


def a_view_from_before_a_reduction(rank):
    model, step = with_bucket_views()
    step()
    model.zero_grad(set_to_none=False)
    with model.no_sync():  # DDP makes its buckets anew here, and reduces them in the next step
        view = torch.from_dlpack(step())
    gradient = step()
    return view.data_ptr() == gradient.data_ptr() and view.unique().item()


def test_gradients_stay_where_a_dlpack_view_points(nodes):
    assert run(on(*nodes), a_view_from_before_a_reduction) == [3, 3]
