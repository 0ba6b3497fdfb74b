"""One rank of a timed collective, for p2pd or Gloo. mpi_rank.c takes the same steps.

For each number on standard input it runs that many rounds, and prints their times as a line of JSON.
"""

import argparse
import json
import sys
import time
from typing import Any

import torch
import torch.distributed as dist

import p2pd


class Gloo:
    def __init__(self, rank: int, ranks: int) -> None:
        dist.init_process_group("gloo", rank=rank, world_size=ranks)
        self.barrier, self.all_reduce, self.reduce_scatter = dist.barrier, dist.all_reduce, dist.reduce_scatter_tensor


def whole_numbers(size: int, rank: int) -> torch.Tensor:
    """Return float32 values whose sums are exact in any order."""
    return torch.randint(-(2**20), 2**20, (size // 4,), generator=torch.Generator().manual_seed(rank)).float()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("backend", choices=["p2pd", "gloo"])
    parser.add_argument("rank", type=int)
    parser.add_argument("operation", choices=["all_reduce", "reduce_scatter"])
    parser.add_argument("--ranks", type=int, required=True)
    parser.add_argument("--group", required=True)
    parser.add_argument("--size", type=int, required=True)
    args = parser.parse_args()
    torch.set_num_threads(1)
    rank, ranks = args.rank, args.ranks
    group: Any = (
        p2pd.connect().group(args.group, rank, ranks, timeout=120) if args.backend == "p2pd" else Gloo(rank, ranks)
    )
    original = whole_numbers(args.size, rank)
    expected = torch.stack([whole_numbers(args.size, other) for other in range(ranks)]).sum(0)
    tensors = [original.clone()]
    if args.operation == "reduce_scatter":
        expected = expected.chunk(ranks)[rank]
        tensors.insert(0, torch.zeros_like(expected))
    operation = getattr(group, args.operation)
    for line in sys.stdin:
        times = []
        for _ in range(int(line)):
            tensors[0].zero_()
            tensors[-1].copy_(original)
            group.barrier()
            start = time.perf_counter()
            operation(*tensors)
            times.append(time.perf_counter() - start)
            group.barrier()  # so that no rank's check slows another's round
            if not (tensors[0].numpy() == expected.numpy()).all():
                raise SystemExit(f"rank {rank} has a wrong result")
        print(json.dumps(times), flush=True)


if __name__ == "__main__":
    main()
