"""What a collective's arguments mean: the checks, and the sizes that the daemon is told."""

from collections.abc import Mapping
from typing import Any

from . import _wire
from ._arguments import integer
from ._errors import InvalidError
from ._payload import piece_of
from ._piece import Piece

BARRIER, ALL_REDUCE, REDUCE, REDUCE_SCATTER, BROADCAST, ALL_GATHER, GATHER, SCATTER, ALL_TO_ALL = range(1, 10)
NAMES = [
    "",
    "barrier",
    "all_reduce",
    "reduce",
    "reduce_scatter",
    "broadcast",
    "all_gather",
    "gather",
    "scatter",
    "all_to_all",
]

_OPS = {name: number for number, name in enumerate(["sum", "avg", "prod", "min", "max", "band", "bor", "bxor"], 1)}
_ALLOWED = {
    **{f"{sign}int{bits}": list(_OPS) for sign in ("", "u") for bits in (8, 16, 32, 64)},
    **{name: ["sum", "avg", "prod", "min", "max"] for name in ("float16", "bfloat16", "float32", "float64")},
    **{f"complex{bits}": ["sum", "avg"] for bits in (32, 64, 128)},
    "bool": [name for name in _OPS if name != "avg"],
}
NOTHING = Piece(("buffer", "uint8", (0,), 0), None, 0)


class Call:
    """`source` and `target` are what this rank reads and writes. Sizes are in bytes."""

    reduction = root = size = 0
    blocks: tuple[int, ...] = ()
    sends: tuple[int, ...] = ()
    receives: tuple[int, ...] = ()
    # Where this rank's block lies in the larger of the two.
    own_offset = 0

    def __init__(self, kind: int, rank: int, ranks: int, out: Any, tensor: Any, root: int = 0) -> None:
        self.kind, self._rank, self._ranks = kind, rank, ranks
        self.root = integer("root", root, 0, ranks - 1) if root != 0 else 0
        at_root = rank == self.root
        reads = kind != BARRIER and (at_root or kind not in (BROADCAST, SCATTER))
        writes = not at_root if kind == BROADCAST else kind != BARRIER and (at_root or kind not in (REDUCE, GATHER))
        self.out = out if writes or kind == BROADCAST else None
        self.target = _piece(out, True) if writes else NOTHING
        self.source = NOTHING if not reads else self.target if writes and tensor is out else _piece(tensor, False)
        self.in_size, self.out_size = self.source.entry[3], self.target.entry[3]
        self.dtype = (self.source if reads else self.target).entry[1]
        self.element = 1 if kind == BARRIER else _itemsize(tensor if reads else out)
        if reads and writes and self.target.entry[1] != self.dtype:
            raise InvalidError(f"the input is {self.dtype}, but out is {self.target.entry[1]}")

    def reducing(self, op: Any) -> "Call":
        if not isinstance(op, str) or op not in _OPS:
            raise InvalidError(f"op must be one of {', '.join(_OPS)}, not {op!r}")
        if self.dtype not in _ALLOWED:
            raise InvalidError(f"tensors of {self.dtype} cannot be reduced")
        if op not in _ALLOWED[self.dtype]:
            raise InvalidError(f"{op} makes no sense for {self.dtype}")
        self.reduction = _OPS[op]
        return self

    def whole(self) -> "Call":
        """Take the tensor as one block."""
        self.size = self.out_size if self.source is NOTHING else self.in_size
        self._expect(self.size, self.size)
        return self

    def blocked(self, counts: Any) -> "Call":
        """Take one side as a block for each rank, and the other as this rank's."""
        gathers, ranks = self.kind in (ALL_GATHER, GATHER), self._ranks
        if counts is not None or self.kind == REDUCE_SCATTER:
            sizes = self._sizes("counts", counts, self.in_size)
        else:
            sizes = (self.in_size if gathers else self.out_size,) * ranks
        own, self.own_offset = sizes[self._rank], sum(sizes[: self._rank])
        self.size, self.blocks = (own, ()) if sizes.count(own) == ranks else (0, sizes)
        if self.kind == REDUCE_SCATTER and self.out_size == self.in_size and self._in_place():
            self.out_size = min(own, self.out_size)
        self._expect(*((own, sum(sizes)) if gathers else (sum(sizes), own)))
        return self

    def pairwise(self, send_counts: Any, recv_counts: Any) -> "Call":
        self.sends = self._sizes("send_counts", send_counts, self.in_size)
        self.receives = self._sizes("recv_counts", recv_counts, self.out_size)
        self._expect(sum(self.sends), sum(self.receives))
        return self

    def _in_place(self) -> bool:
        return self.source is self.target or self.source.address == self.target.address != 0

    def _sizes(self, name: str, counts: Any, whole: int) -> tuple[int, ...]:
        ranks, element = self._ranks, self.element
        if counts is None:
            if whole // element % ranks:
                raise InvalidError(f"{whole // element} elements do not divide among {ranks} ranks: give {name}")
            return (whole // ranks,) * ranks
        try:
            listed = list(counts)
        except TypeError:
            listed = []
        if len(listed) != ranks:
            raise InvalidError(f"{name} must hold a number of elements for each of the {ranks} ranks, not {counts!r}")
        return tuple(element * integer(f"each of {name}", n, 0, _wire.MAX_BLOCK // element) for n in listed)

    def _expect(self, in_size: int, out_size: int) -> None:
        if self.in_size != in_size and self.source is not NOTHING:
            raise self._misfit("the input", self.in_size, in_size)
        if self.out_size != out_size and self.target is not NOTHING:
            raise self._misfit("out", self.out_size, out_size)

    def _misfit(self, name: str, size: int, needed: int) -> InvalidError:
        hint = ": counts are in elements, not rows" if self.blocks or self.sends else ""
        return InvalidError(f"{name} has {size // self.element} elements, not {needed // self.element}{hint}")


def _piece(value: Any, writable: bool) -> Piece:
    if isinstance(value, Piece):
        return value
    try:
        return piece_of(value, writable)
    except InvalidError:
        if value is None or isinstance(value, (Mapping, list, tuple, int, float)):
            raise InvalidError(f"a collective takes one tensor or array, not this {type(value).__name__}") from None
        raise


def _itemsize(value: Any) -> int:
    return int(getattr(value, "itemsize", None) or memoryview(value).itemsize or 1)
