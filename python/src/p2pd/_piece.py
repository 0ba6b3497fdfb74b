"""One array as a run of bytes in row-major order, whatever its library and its strides."""

import math
from collections.abc import Iterator, Sequence
from ctypes import memmove
from typing import Any

Entry = tuple[str, str, tuple[int, ...], int]
"""An array's kind, dtype, shape and size in bytes."""


class Piece:
    """An array whose bytes lie in order at one address."""

    __slots__ = ("address", "entry", "owner")

    dense = True  # its bytes lie in order between its bounds
    ready: Any = None  # a CUDA event, before which the data is not there

    def __init__(self, entry: Entry, owner: Any, address: int) -> None:
        self.entry = entry
        self.owner = owner
        self.address = address

    def bounds(self) -> tuple[int, int]:
        """Return the address of the lowest byte, and of the one after the highest."""
        return self.address, self.address + self.entry[3]

    def parts(self) -> "Sequence[Piece]":
        """Return the arrays that it is made of."""
        return (self,)

    def read(self, offset: int, length: int, target: int) -> None:
        memmove(target, self.address + offset, length)

    def write(self, offset: int, length: int, source: int) -> None:
        memmove(self.address + offset, source, length)


class StridedPiece(Piece):
    """An array that only its library can walk. Ranges pass through scratch memory of their own size.

    The owner has at least one dimension, and an integer dtype, so that copying changes no bit.
    """

    __slots__ = ()

    dense = False

    def __init__(self, entry: Entry, owner: Any) -> None:
        super().__init__(entry, owner, 0)

    def scratch(self, count: int) -> tuple[Any, int]:
        """Return a flat array in host memory with the owner's dtype, and its address."""
        raise NotImplementedError

    def layout(self) -> tuple[int, tuple[int, ...]]:
        """Return the address of the owner's first element, and its strides in bytes."""
        raise NotImplementedError

    def bounds(self) -> tuple[int, int]:
        first, strides = self.layout()
        reaches = [stride * (length - 1) for stride, length in zip(strides, self.owner.shape, strict=True)]
        return first + sum(min(r, 0) for r in reaches), first + sum(max(r, 0) for r in reaches) + self.owner.itemsize

    def read(self, offset: int, length: int, target: int) -> None:
        first, count, skew = self._cover(offset, length)
        flat, address = self.scratch(count)
        for block, part in self._blocks(first, flat):
            part[...] = block
        memmove(target, address + skew, length)

    def write(self, offset: int, length: int, source: int) -> None:
        first, count, skew = self._cover(offset, length)
        flat, address = self.scratch(count)
        if count * self.owner.itemsize != length:  # the range splits an element, whose other bytes must stay
            for edge in (0, count - 1):
                for block, part in self._blocks(first + edge, flat[edge : edge + 1]):
                    part[...] = block
        memmove(address + skew, source, length)
        for block, part in self._blocks(first, flat):
            block[...] = part

    def _cover(self, offset: int, length: int) -> tuple[int, int, int]:
        first, skew = divmod(offset, self.owner.itemsize)
        return first, -(-(skew + length) // self.owner.itemsize), skew

    def _blocks(self, first: int, flat: Any) -> Iterator[tuple[Any, Any]]:
        """Pair slices of the owner with the parts of flat that hold the same elements."""
        at = 0
        for block in _slices(self.owner, first, first + len(flat)):
            count = math.prod(block.shape)
            yield block, flat[at : at + count].reshape(block.shape)
            at += count


def _slices(array: Any, start: int, stop: int) -> Iterator[Any]:
    """Cover a range of elements with at most two slices per dimension."""
    row = math.prod(array.shape[1:])
    (first, head), (last, tail) = divmod(start, row), divmod(stop, row)
    if first == last:
        yield from _slices(array[first], head, tail)
        return
    if head:
        yield from _slices(array[first], head, row)
        first += 1
    if first < last:
        yield array[first:last]
    if tail:
        yield from _slices(array[last], 0, tail)


def overlap(a: Piece, b: Piece) -> bool:
    """Tell whether any array of one reaches into the bounds of any array of the other."""
    spans = sorted((*p.bounds(), side) for side, piece in enumerate((a, b)) for p in piece.parts() if p.entry[3])
    reach = [0, 0]
    for start, end, side in spans:
        if start < reach[1 - side]:
            return True
        reach[side] = max(reach[side], end)
    return False


def overlaps_itself(shape: tuple[int, ...], strides: tuple[int, ...], element: int) -> bool:
    """Tell a broadcast view or sliding windows: some step is shorter than what the shorter steps span."""
    span = element
    for stride, length in sorted((abs(s), n) for s, n in zip(strides, shape, strict=True) if n > 1):
        if stride < span:
            return True
        span += stride * (length - 1)
    return False
