"""One rank of a timed collective, for p2pd or Gloo. mpi_rank.c takes the same steps.

For each number on standard input it runs that many rounds, and prints their times as a line of JSON.
"""

import argparse
import json
import os
import sys
import time
from typing import Any

import torch
import torch.distributed as dist

import p2pd.torch


class Torch:
    def __init__(self, backend: str, rank: int, ranks: int) -> None:
        dist.init_process_group(backend, rank=rank, world_size=ranks)
        self.barrier, self.all_reduce, self.reduce_scatter = dist.barrier, dist.all_reduce, dist.reduce_scatter_tensor


def addends(size: int, rank: int) -> torch.Tensor:
    """Return float32 values whose sums over 4 ranks are exact in any order. Spread exponents defeat compression."""

    def draw(low: int, high: int, seed: int) -> torch.Tensor:
        return torch.randint(low, high, (size // 4,), generator=torch.Generator().manual_seed(seed))

    return torch.ldexp(draw(-(2**22), 2**22, 1 + rank).float(), draw(-126, 103, 0))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("backend", choices=["p2pd", "gloo"])
    parser.add_argument("rank", type=int)
    parser.add_argument("operation", choices=["all_reduce", "reduce_scatter"])
    parser.add_argument("--ranks", type=int, required=True)
    parser.add_argument("--group", required=True)
    parser.add_argument("--size", type=int, required=True)
    parser.add_argument("--torch", action="store_true", help="use p2pd through torch.distributed")
    parser.add_argument("--cuda", action="store_const", const="cuda", default="cpu", dest="device")
    parser.add_argument("--nccl", action="store_true", help="use NCCL over sockets in place of Gloo")
    args = parser.parse_args()
    torch.set_num_threads(1)
    rank, ranks = args.rank, args.ranks
    if args.nccl:  # an id of its own lets each rank use the one GPU
        os.environ.update(NCCL_HOSTID=f"host{rank}", NCCL_NET="Socket", NCCL_SOCKET_IFNAME="eth1")
    group: Any = (
        p2pd.connect().group(args.group, rank, ranks, timeout=120)
        if args.backend == "p2pd" and not args.torch
        else Torch("nccl" if args.nccl else args.backend, rank, ranks)
    )
    settle = torch.get_device_module(args.device).synchronize
    original = addends(args.size, rank).to(args.device)
    expected = torch.stack([addends(args.size, other) for other in range(ranks)]).sum(0)
    tensors = [original.clone()]
    if args.operation == "reduce_scatter":
        expected = expected.chunk(ranks)[rank]
        tensors.insert(0, torch.zeros_like(expected, device=args.device))
    operation = getattr(group, args.operation)
    for line in sys.stdin:
        times = []
        for _ in range(int(line)):
            tensors[0].zero_()
            tensors[-1].copy_(original)
            settle()
            group.barrier()
            start = time.perf_counter()
            operation(*tensors)
            settle()
            times.append(time.perf_counter() - start)
            group.barrier()  # so that no rank's check slows another's round
            if not (tensors[0].cpu().numpy() == expected.numpy()).all():
                raise SystemExit(f"rank {rank} has a wrong result")
        print(json.dumps(times), flush=True)


if __name__ == "__main__":
    main()
