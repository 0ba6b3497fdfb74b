"""One rank of a timed send. p2pd and Gloo run the same steps on the same tensors, and every result is checked."""

import argparse
import functools
import time
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from safetensors.torch import load_file

import p2pd.torch
import rounds
from tensors import identical, random_bits, ways


class Torch:
    def __init__(self, backend: str, rank: int) -> None:
        dist.init_process_group(backend, rank=rank, world_size=2)
        self.peer = 1 - rank

    def send(self, tensor: Any) -> None:
        dist.send(tensor, self.peer)

    def recv(self, tensor: Any) -> None:
        dist.recv(tensor, self.peer)

    def exchange(self, source: Any, target: Any) -> None:
        _wait([dist.irecv(target, self.peer), dist.isend(source, self.peer)])


class Asynchronous(Torch):
    def send(self, tensor: Any) -> None:
        _wait([dist.isend(tensor, self.peer)])

    def recv(self, tensor: Any) -> None:
        _wait([dist.irecv(tensor, self.peer)])


class Striped(Torch):
    """Gloo takes a message's connection from its tag."""

    def __init__(self, rank: int, connections: int) -> None:
        super().__init__("gloo", rank)
        self._connections = connections

    def send(self, tensor: Any) -> None:
        _wait([dist.isend(part, self.peer, tag=tag) for tag, part in enumerate(ways(tensor, self._connections))])

    def recv(self, tensor: Any) -> None:
        _wait([dist.irecv(part, self.peer, tag=tag) for tag, part in enumerate(ways(tensor, self._connections))])


def _wait(works: list[Any]) -> None:
    for work in works:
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
        _wait([self.group.irecv(self.peer, out=target), self.group.isend(source, self.peer)])


def make_tensors(args: argparse.Namespace, size: int) -> tuple[Any, Any, Sequence[torch.Tensor]]:
    """Return what this rank sends, what it receives into, and the parts that it should then find there."""
    if args.weights:
        weights = {name: tensor.clone() for name, tensor in load_file(args.weights).items()}
        return weights, {name: torch.zeros_like(tensor) for name, tensor in weights.items()}, list(weights.values())
    sent, received = (size if args.both_ways or args.rank == rank else 4 for rank in (0, 1))
    source, expected = random_bits(sent, args.rank), random_bits(received, 1 - args.rank)
    target = torch.zeros_like(expected)
    if args.shared:
        source, target = (p2pd.empty(len(t), torch.int32).copy_(t) for t in (source, target))
    if not args.pieces:
        return source, target, [expected]
    outgoing, incoming = (
        {f"layers.{i}.weight": p.clone() for i, p in enumerate(t.chunk(args.pieces))} for t in (source, target)
    )
    return outgoing, incoming, expected.chunk(args.pieces)


def prepare(args: argparse.Namespace, peer: Torch | P2pd, size: int) -> rounds.Round:
    outgoing, incoming, expected = make_tensors(args, size)
    parts = list(incoming.values()) if isinstance(incoming, dict) else [incoming]
    answer = functools.partial(peer.send if args.rank else peer.recv, torch.zeros(1))

    def run(last: bool) -> float:
        answer()  # rank 1 says when it has finished checking, so that none of that is timed
        start = time.perf_counter()
        if args.both_ways:
            peer.exchange(outgoing, incoming)
        elif args.rank == 0:
            peer.send(outgoing)
        else:
            peer.recv(incoming)
        answer()
        seconds = time.perf_counter() - start
        if (args.both_ways or args.rank == 1) and (last or not args.stream):
            if not all(map(identical, parts, expected)):
                raise SystemExit(f"rank {args.rank} received wrong data")
            for part in parts:
                part.zero_()
        return seconds

    return run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("backend", choices=["p2pd", "gloo"])
    parser.add_argument("rank", type=int)
    parser.add_argument("--group", default="bench")
    parser.add_argument("--torch", action="store_true", help="use p2pd through torch.distributed")
    parser.add_argument("--ways", type=int, help="stripe by hand over this many of Gloo's connections")
    parser.add_argument("--isend", action="store_true", help="call torch.distributed's isend and irecv, and wait")
    parser.add_argument("--both-ways", action="store_true")
    parser.add_argument("--shared", action="store_true", help="use p2pd.empty tensors")
    parser.add_argument("--pieces", type=int, help="send a dict of this many tensors")
    parser.add_argument("--weights", help="send the tensors of this safetensors file, as a dict")
    parser.add_argument("--stream", action="store_true", help="check only the last round, so that the links never rest")
    args = parser.parse_args()
    torch.set_num_threads(1)
    peer: Torch | P2pd
    if args.backend == "p2pd" and not args.torch:
        peer = P2pd(args.rank, args.group)
    elif args.ways:
        peer = Striped(args.rank, args.ways)
    else:
        peer = (Asynchronous if args.isend else Torch)(args.backend, args.rank)
    rounds.serve(functools.partial(prepare, args, peer))


if __name__ == "__main__":
    main()
