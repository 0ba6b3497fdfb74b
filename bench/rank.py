"""One of the two ranks of a timed case, for p2pd or Gloo.

For each number on standard input it runs that many rounds, and prints their times as a line of JSON.
Both backends run the same steps on the same tensors, and every result is checked.
"""

import argparse
import json
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from safetensors.torch import load_file

import p2pd.torch


class Torch:
    def __init__(self, backend: str, rank: int) -> None:
        dist.init_process_group(backend, rank=rank, world_size=2)
        self.peer = 1 - rank

    def send(self, tensor: Any) -> None:
        dist.send(tensor, self.peer)

    def recv(self, tensor: Any) -> None:
        dist.recv(tensor, self.peer)

    def exchange(self, source: Any, target: Any) -> None:
        for work in (dist.irecv(target, self.peer), dist.isend(source, self.peer)):
            assert work
            work.wait()


class P2pd:
    def __init__(self, rank: int, group: str) -> None:
        self.group = p2pd.connect().group(group, rank, 2, timeout=60)
        self.peer = 1 - rank

    def send(self, tensor: Any) -> None:
        self.group.send(tensor, self.peer)

    def recv(self, tensor: Any) -> None:
        self.group.recv(self.peer, out=tensor)

    def exchange(self, source: Any, target: Any) -> None:
        for future in (self.group.irecv(self.peer, out=target), self.group.isend(source, self.peer)):
            future.wait()


def incompressible(size: int, seed: int) -> torch.Tensor:
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(-(2**31), 2**31, (size // 4,), dtype=torch.int32, generator=generator)


def identical(a: torch.Tensor, b: torch.Tensor) -> bool:
    a, b = (tensor.view(torch.int32) for tensor in (a, b))
    return bool((a.numpy() == b.numpy()).all())  # several times faster than torch.equal


def make_tensors(args: argparse.Namespace) -> tuple[Any, Any, Sequence[torch.Tensor]]:
    """Return what this rank sends, what it receives into, and the parts that it should then find there."""
    if args.weights:
        weights = {name: tensor.clone() for name, tensor in load_file(args.weights).items()}
        return weights, {name: torch.zeros_like(tensor) for name, tensor in weights.items()}, list(weights.values())
    source, expected = incompressible(args.size, args.rank), incompressible(args.size, 1 - args.rank)
    target = torch.zeros_like(source)
    if args.shared:
        source, target = (p2pd.empty(len(source), torch.int32).copy_(t) for t in (source, target))
    if not args.pieces:
        return source, target, [expected]
    outgoing, incoming = (
        {f"layers.{i}.weight": p.clone() for i, p in enumerate(t.chunk(args.pieces))} for t in (source, target)
    )
    return outgoing, incoming, expected.chunk(args.pieces)


def make_step(args: argparse.Namespace, peer: Torch | P2pd) -> tuple[Callable[[], None], Callable[[], None]]:
    """Return the timed step, and the check and reset that follows each."""
    outgoing, incoming, expected = make_tensors(args)
    note = torch.zeros(1)

    def step() -> None:
        if args.both_ways:
            peer.exchange(outgoing, incoming)
        elif args.rank == 0:
            peer.send(outgoing)
        else:
            peer.recv(incoming)
        if args.rank == 0:
            peer.recv(note)
        else:
            peer.send(note)

    def check() -> None:
        if args.both_ways or args.rank == 1:
            parts = list(incoming.values()) if isinstance(incoming, dict) else [incoming]
            if not all(map(identical, parts, expected)):
                raise SystemExit(f"rank {args.rank} received wrong data")
            for part in parts:
                part.zero_()

    return step, check


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("backend", choices=["p2pd", "gloo"])
    parser.add_argument("rank", type=int)
    parser.add_argument("--group", default="bench")
    parser.add_argument("--size", type=int, required=True)
    parser.add_argument("--torch", action="store_true", help="use p2pd through torch.distributed")
    parser.add_argument("--both-ways", action="store_true")
    parser.add_argument("--shared", action="store_true", help="use p2pd.empty tensors")
    parser.add_argument("--pieces", type=int, help="send a dict of this many tensors")
    parser.add_argument("--weights", help="send the tensors of this safetensors file, as a dict")
    parser.add_argument("--stream", action="store_true", help="check only the last round, so that the links never rest")
    args = parser.parse_args()
    torch.set_num_threads(1)
    peer = P2pd(args.rank, args.group) if args.backend == "p2pd" and not args.torch else Torch(args.backend, args.rank)
    step, check = make_step(args, peer)
    ready = torch.zeros(1)
    for line in sys.stdin:
        times = []
        for left in reversed(range(int(line))):
            # Rank 1 says when it has finished checking, so that none of that is timed.
            if args.rank == 0:
                peer.recv(ready)
            else:
                peer.send(ready)
            start = time.perf_counter()
            step()
            times.append(time.perf_counter() - start)
            if not args.stream or not left:
                check()
        print(json.dumps(times), flush=True)


if __name__ == "__main__":
    main()
