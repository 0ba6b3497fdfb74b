"""What Python keeps of a rank. libp2pd has the rest."""

from collections.abc import Sequence
from typing import NamedTuple

from . import _native
from ._errors import Error, PeerLostError
from ._label import Label


class Departure(NamedTuple):
    rank: int
    cause: str  # the rest of a sentence about the rank, such as "has left the group"
    is_orderly: bool  # it closed its group or its connection


class Record:
    """Whoever holds it must also hold its channel."""

    def __init__(self, client: int, number: int, name: str, token: str, label: Label) -> None:
        self._client = client
        self.number, self.name, self.token = number, name, token
        self.label = label
        self.starter: int | None = None  # the thread that started the last collective
        self.fault = ""  # why this rank may start no more collectives
        self.left = False
        self.global_ranks: Sequence[int] = ()  # if it is a subgroup in PyTorch: the ranks that its errors report

        info = self.inspect()
        self.epoch: int = info.epoch
        self.nodes = tuple(_native.read_text(_native.node, client, number, rank) for rank in range(info.size))

    def relabel(self, label: Label) -> None:
        """Change what status says of this rank. It does not wait."""
        if label != self.label:
            self.label = label
            _native.label(self._client, self.number, label.encode())

    def inspect(self) -> _native.GroupInfo:
        """Once the rank has left or the connection has ended, it is empty."""
        info = _native.GroupInfo(gone=-1)
        _native.inspect_group(self._client, self.number, info)
        return info

    def first_departure(self) -> Departure | None:
        """Return how the first rank that has left or died went, if one has."""
        info = self.inspect()
        if info.gone < 0:
            return None
        cause = _native.read_text(_native.departure, self._client, self.number, info.gone)
        return Departure(info.gone, cause, info.gone_orderly)

    def first_gone(self) -> Error | None:
        """Return an error about the first rank that has left or died, if one has."""
        departure = self.first_departure()
        if not departure:
            return None
        rank = departure.rank
        return PeerLostError(f"rank {rank} of group {self.name!r} {departure.cause}", rank=rank, node=self.nodes[rank])
