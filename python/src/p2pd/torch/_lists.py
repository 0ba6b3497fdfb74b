"""Calls in which each rank has several tensors, as Gloo's all-reduce, broadcast and all-gather allow."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._errors import InvalidError
from .._payload import piece_of
from .._piece import Piece

_COMBINE: dict[str | None, Callable[[Tensor, Tensor], Tensor]] = {
    "sum": torch.add,
    "prod": torch.mul,
    "min": torch.minimum,
    "max": torch.maximum,
    "band": torch.bitwise_and,
    "bor": torch.bitwise_or,
    "bxor": torch.bitwise_xor,
}


class Replicas(Piece):
    """Outputs that all get the same bytes."""

    __slots__ = ("itemsize",)

    dense = False

    def __init__(self, outputs: Sequence[Any]) -> None:
        pieces = [piece_of(output, True) for output in outputs]
        if len({piece.entry[1:] for piece in pieces}) != 1:
            raise InvalidError("a rank's outputs must have one dtype and shape")
        super().__init__(pieces[0].entry, pieces, 0)
        self.itemsize = outputs[0].itemsize

    def parts(self) -> list[Piece]:
        return [part for piece in self.owner for part in piece.parts()]

    def write(self, offset: int, length: int, source: int) -> None:
        for piece in self.owner:
            piece.write(offset, length, source)


def check_alike(tensors: Sequence[Tensor]) -> None:
    if len({(tensor.dtype, tensor.shape) for tensor in tensors}) != 1:
        raise InvalidError("a rank needs one tensor, or several of one dtype and shape")


def combined(tensors: Sequence[Tensor], op: str | None) -> Tensor:
    """Reduce one rank's tensors. An average is that of their sums over the ranks, as on Gloo."""
    check_alike(tensors)
    combine = _COMBINE.get(op, torch.add)
    total = tensors[0]
    for tensor in tensors[1:]:
        total = combine(total, tensor)
    return total
