"""A soak's job through the PyTorch backend: DDP with gradients that are known beforehand, and a broadcast."""

import contextlib
import functools
import random
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
import torch._dynamo  # DDP would import it in the first step, which is slow enough to look like a hang
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import p2pd.torch  # noqa: F401

from .payloads import MIB, Payloads, Step, log_uniform

LAYERS, WIDTH = 4, 1 << 18


class Dot(torch.nn.Module):
    """Each layer's gradient is its row of the input."""

    def __init__(self) -> None:
        super().__init__()
        self.layers = torch.nn.ParameterList(torch.zeros(WIDTH) for _ in range(LAYERS))

    def forward(self, rows: torch.Tensor) -> torch.Tensor:
        return torch.stack([layer @ row for layer, row in zip(self.layers, rows, strict=True)]).sum()


def _step(model: DistributedDataParallel, payloads: Payloads, dice: random.Random) -> None:
    dist.barrier()
    rank, size = dist.get_rank(), dist.get_world_size()
    inputs = [payloads.draw(dice, LAYERS * WIDTH).reshape(LAYERS, WIDTH).astype(np.float32) for _ in range(size)]
    model.zero_grad()
    model(torch.from_numpy(inputs[rank])).backward()
    for layer, wanted in zip(model.parameters(), np.mean(inputs, axis=0), strict=True):
        assert layer.grad is not None
        payloads.verify("a gradient", layer.grad.numpy(), wanted)

    root, wanted = dice.randrange(size), payloads.draw(dice, int(log_uniform(dice, 1, 8 * MIB)))
    got = wanted.copy() if rank == root else np.zeros_like(wanted)
    dist.broadcast(torch.from_numpy(got), root)
    payloads.verify("a broadcast", got, wanted)


@contextlib.contextmanager
def joined(store: Path, rank: int, size: int, payloads: Payloads) -> Iterator[Step]:
    torch.set_num_threads(1)
    dist.init_process_group("p2pd", init_method=store.as_uri(), rank=rank, world_size=size)
    try:
        yield functools.partial(_step, DistributedDataParallel(Dot(), bucket_cap_mb=1), payloads)
    finally:
        dist.destroy_process_group()
