"""CUDA tensors. These need a GPU, so they skip in CI."""

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch_ranks import on, run

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="it needs a GPU")
LONG_KERNEL = 500_000_000  # cycles


def behind_a_busy_stream(rank, n):
    with torch.cuda.stream(torch.cuda.Stream()):
        x, y = torch.zeros(n, 2, device="cuda"), torch.zeros(n, device="cuda")
        torch.cuda._sleep(LONG_KERNEL)
        x += rank + 1
        works = [dist.all_reduce(x, async_op=True), dist.all_reduce(x[:, 1], async_op=True)]
        assert not torch.cuda.current_stream().query()  # starting did not wait for the stream
        for work in works:
            work.wait()
        if rank:
            dist.recv(y, 0)
        else:
            torch.cuda._sleep(LONG_KERNEL)
            dist.send(y.add_(7), 1)
        return x.unique(dim=0).tolist(), y.unique().tolist()


@pytest.mark.parametrize("n", [3, 5_000_001])
def test_operations_follow_the_callers_stream(nodes, n):
    assert run(on(*nodes), behind_a_busy_stream, n) == [([[3, 6]], [7])] * 2


def ddp(rank):
    torch.manual_seed(0)
    model = DistributedDataParallel(torch.nn.Linear(1000, 1000).cuda())
    model(torch.full((1, 1000), rank + 1.0, device="cuda")).sum().backward()
    return model.module.weight.grad.unique().tolist()


def test_ddp(nodes):
    assert run(on(*nodes), ddp) == [[1.5]] * 2
