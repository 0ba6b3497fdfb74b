"""One array, described so that libp2pd can read and write it."""

import functools
import math
from collections.abc import Sequence
from typing import Any

from . import _native

Entry = tuple[str, str, tuple[int, ...], int]
"""An array's kind, dtype, shape and size in bytes."""


class Form:
    """What arrays of one kind, dtype and shape share. It holds the memory that its addresses point to."""

    __slots__ = ("_memory", "dtype", "entry", "itemsize", "kind", "rank", "shape")

    def __init__(self, kind: str, dtype: str, shape: tuple[int, ...], itemsize: int) -> None:
        self.entry: Entry = (kind, dtype, tuple(shape), math.prod(shape) * itemsize)
        self.itemsize, self.rank = itemsize, len(shape)

        lengths = _native.integers(shape)
        self._memory = lengths + f"{kind}\0{dtype}".encode()
        self.shape = _native.address_of(self._memory)
        self.kind = self.shape + len(lengths)
        self.dtype = self.kind + len(kind) + 1


form_of = functools.lru_cache(maxsize=4096)(Form)


class Piece:
    """An array whose bytes lie in order. Its owner keeps them there."""

    __slots__ = ("address", "entry", "form", "owner")

    dense = True
    ready: Any = None  # a CUDA event, before which the data is not there
    fault: Exception | None = None  # why its copier has failed

    def __init__(self, form: Form, owner: Any, address: int) -> None:
        self.form = form
        self.entry = form.entry
        self.owner = owner
        self.address = address

    def bounds(self) -> tuple[int, int]:
        """Return the address of the lowest byte, and of the one after the highest."""
        return self.address, self.address + self.entry[3]

    def parts(self) -> "Sequence[Piece]":
        """Return the arrays that it is made of."""
        return (self,)

    def labelled(self, dtype: str) -> "Piece":
        """Return the same bytes of a dense array under another dtype's name, on which ranks must then agree."""
        return Piece(form_of("", dtype, self.entry[2], self.form.itemsize), self.owner, self.address)

    def pack(self, name: int = 0, name_size: int = 0) -> bytes:
        """Return a p2pd_tensor for each part, which is valid while this is held. The name is an address."""
        form = self.form
        return _native.TENSOR.pack(
            self.address, form.dtype, form.itemsize, form.rank, form.shape, 0, form.kind, name, name_size, 0, 0
        )


class StridedPiece(Piece):
    """An array with gaps, or in another order. Its strides are in bytes."""

    __slots__ = ("_packed_strides", "strides")

    def __init__(self, form: Form, owner: Any, address: int, strides: tuple[int, ...]) -> None:
        super().__init__(form, owner, address)
        self.strides = strides
        self._packed_strides = _native.integers(strides)

    dense = False

    def bounds(self) -> tuple[int, int]:
        reaches = [stride * (length - 1) for stride, length in zip(self.strides, self.entry[2], strict=True)]
        lowest = self.address + sum(min(reach, 0) for reach in reaches)
        highest = self.address + sum(max(reach, 0) for reach in reaches)
        return lowest, highest + self.form.itemsize

    def copier(self) -> tuple[int, int]:
        """Return the addresses of its p2pd_copier and of that one's context, if the processor cannot reach it."""
        return 0, 0

    def pack(self, name: int = 0, name_size: int = 0) -> bytes:
        form, strides = self.form, _native.address_of(self._packed_strides)
        layout = (form.itemsize, form.rank, form.shape, strides)
        return _native.TENSOR.pack(self.address, form.dtype, *layout, form.kind, name, name_size, *self.copier())


def overlaps_itself(shape: tuple[int, ...], strides: tuple[int, ...], element: int) -> bool:
    """Tell a broadcast view or sliding windows: some step is shorter than what the shorter steps span."""
    span = element
    for stride, length in sorted((abs(s), n) for s, n in zip(strides, shape, strict=True) if n > 1):
        if stride < span:
            return True
        span += stride * (length - 1)
    return False
