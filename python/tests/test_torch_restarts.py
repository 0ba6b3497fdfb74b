"""A DDP job whose daemons are restarted under it."""

import hashlib

import torch
import torch.distributed as dist
from harness import until
from torch import nn
from torch_ranks import Job, on


def train(rank, goes_on):
    torch.manual_seed(0)
    layers = nn.Sequential(nn.Linear(256, 1024), nn.Tanh(), nn.Linear(1024, 256))
    model = nn.parallel.DistributedDataParallel(layers, bucket_cap_mb=1)
    optimizer, data, steps = torch.optim.Adam(model.parameters()), torch.Generator().manual_seed(rank), 0
    while goes_on(steps):
        x = torch.randn(8, 256, generator=data)
        (model(x) - x).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        steps += 1
    return steps, hashlib.sha256(b"".join(p.detach().numpy().tobytes() for p in model.parameters())).hexdigest()


def train_twice(rank, calm):
    def disturbed(_):
        dist.broadcast(over := torch.tensor([calm.exists()]), 0)
        return not over

    early = dist.irecv(parting := torch.zeros(1), 2) if rank == 0 else None
    steps, first = train(rank, disturbed)
    if rank == 2:
        dist.send(torch.tensor([7.0]), 0)
    assert not early or (early.wait() and parting == 7)
    return first, train(rank, lambda done: done < steps)[1]


def test_ddp_has_the_same_bits_when_its_daemons_are_restarted_in_turn(site):
    a, b = site.pair()
    job = Job(on(a, a, b), train_twice, calm := site.folder / "calm")

    def await_collective(node, number):
        def last():
            groups = node.status()["groups"]
            return groups[0]["last"]["number"] if groups and groups[0]["last"] else 0

        return until(lambda: (reached := last()) > number and reached, "training to go on")

    try:
        for node in (a, b, a, b):
            before = await_collective(node, 20)
            node.restart()
            await_collective(node, before + 20)
    finally:
        calm.touch()
        results = job.results()
    assert len({digest for digests in results for digest in digests}) == 1
