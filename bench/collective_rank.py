"""One rank of a timed collective, for p2pd or Gloo. mpi_rank.c takes the same steps."""

import argparse
import functools
import mmap
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

import p2pd.torch
import rounds
from tensors import addends, fill, repeats, ways, wrapping_addends


class Torch:
    def __init__(self, backend: str, rank: int, ranks: int, connections: int | None) -> None:
        dist.init_process_group(backend, rank=rank, world_size=ranks)
        self.barrier, self.reduce_scatter = dist.barrier, dist.reduce_scatter_tensor
        self.broadcast = dist.broadcast
        self.all_reduce = functools.partial(_striped_all_reduce, connections) if connections else dist.all_reduce


def _striped_all_reduce(connections: int, tensor: torch.Tensor) -> None:
    """Gloo gives its connections to collectives in turn."""
    for work in [dist.all_reduce(part, async_op=True) for part in ways(tensor, connections)]:
        work.wait()


def _from_rank_0(group: Any, tensor: torch.Tensor) -> None:
    group.broadcast(tensor, 0)


def beside_python(rank: int, flag_file: Path) -> Callable[[torch.Tensor], None]:
    """Return an all-reduce during which rank 1 only runs bytecode, until rank 0 says that it has its result."""
    with flag_file.open("r+b") as file:
        finished = mmap.mmap(file.fileno(), 1)  # reading it is no call, and keeps the interpreter's lock

    def all_reduce(tensor: torch.Tensor) -> None:
        work = dist.all_reduce(tensor, async_op=True)
        if rank == 0:
            work.wait()
            finished[0] = 1
            return
        while not finished[0]:
            pass
        finished[0] = 0
        work.wait()

    return all_reduce


def prepare(args: argparse.Namespace, group: Any, size: int) -> rounds.Round:
    operation = beside_python(args.rank, args.beside_python) if args.beside_python else getattr(group, args.operation)
    sum_of = wrapping_addends if args.random_bits else addends
    own, expected = sum_of(args.rank), sum_of(*range(args.ranks))
    tensors = [own.new_empty(size // own.itemsize)]
    if args.operation == "broadcast":
        operation, expected = functools.partial(_from_rank_0, group), sum_of(0)
    if args.operation == "reduce_scatter":
        share = len(tensors[0]) // args.ranks
        expected = expected.roll(-args.rank * share)
        tensors.insert(0, own.new_empty(share))

    def run(_last: bool) -> float:
        for output in tensors[:-1]:
            output.zero_()
        fill(tensors[-1], own)
        group.barrier()
        start = time.perf_counter()
        operation(*tensors)
        seconds = time.perf_counter() - start
        group.barrier()  # so that no rank's check slows another's round
        if not repeats(tensors[0], expected):
            raise SystemExit(f"rank {args.rank} has a wrong result")
        return seconds

    return run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("backend", choices=["p2pd", "gloo"])
    parser.add_argument("rank", type=int)
    parser.add_argument("operation", choices=["all_reduce", "reduce_scatter", "broadcast"])
    parser.add_argument("--ranks", type=int, required=True)
    parser.add_argument("--group", required=True)
    parser.add_argument("--torch", action="store_true", help="use p2pd through torch.distributed")
    parser.add_argument("--random-bits", action="store_true", help="use int32, whose sums are exact for any ranks")
    parser.add_argument("--ways", type=int, help="stripe by hand over this many of Gloo's connections")
    parser.add_argument("--beside-python", type=Path, metavar="FILE", help="keep rank 1 busy; FILE holds one zero byte")
    args = parser.parse_args()
    torch.set_num_threads(1)
    group = (
        p2pd.connect().group(args.group, args.rank, args.ranks, timeout=120)
        if args.backend == "p2pd" and not args.torch
        else Torch(args.backend, args.rank, args.ranks, args.ways)
    )
    rounds.serve(functools.partial(prepare, args, group))


if __name__ == "__main__":
    main()
