"""Plans the copy of a version's tensors into those of `out`.

A tensor of the same dtype is read straight into its place. Any other is read into scratch memory a block at a time,
and cast from there.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from . import _cast
from ._piece import Entry, Piece, form_of
from ._store import Span, Stage, batches

# Blocks of different dtypes share the scratch memory, and each must be aligned for its own.
_ALIGNMENT = 64


class Target(NamedTuple):
    """A tensor of `out`. For a DTensor, `piece` is this rank's shard."""

    piece: Piece
    shape: tuple[int, ...]  # of the whole tensor
    box: tuple[int, ...]  # where the shard starts in it, or () if it is not sharded

    @property
    def entry(self) -> Entry:
        """That of the whole tensor."""
        return (*self.piece.entry[:2], self.shape, math.prod(self.shape) * self.piece.form.itemsize)


Copy = tuple[int, Entry, Target]
"""Where a tensor lies in the handle's bytes, what it is there, and where it goes."""


def plan(copies: Sequence[Copy]) -> list[Stage]:
    direct = [(start, entry, target) for start, entry, target in copies if entry[1] == target.piece.entry[1]]
    cast = [(start, entry, target) for start, entry, target in copies if entry[1] != target.piece.entry[1]]

    stages = [Stage(batch) for batch in batches(_direct_spans(direct))] if direct else []
    return stages + _cast_stages(cast) if cast else stages


def _direct_spans(copies: Iterable[Copy]) -> list[Span]:
    """Tensors that lie end to end share a span, so that many small ones cross in one trip."""
    spans: list[Span] = []
    run: list[Piece] = []
    run_end = -1
    for start, entry, target in copies:
        if target.box:
            strides = _strides(target.shape, target.piece.form.itemsize)
            spans.append(Span(start + _offset(target.box, strides), [target.piece], strides))
            continue
        if start != run_end:
            run = []
            spans.append(Span(start, run))
        run.append(target.piece)
        run_end = start + entry[3]
    return spans


def _cast_stages(copies: Iterable[Copy]) -> list[Stage]:
    """Each stage fills the scratch memory, and then empties it into `out`."""
    scratch = _cast.Scratch()
    stages: list[Stage] = []
    spans: list[Span] = []
    casts: list[Callable[[], object]] = []
    used = _cast.BLOCK_SIZE
    for start, (_, dtype_name, shape, size), target in copies:
        if not size:
            continue
        dtype = _cast.Dtype(dtype_name, size // math.prod(shape))
        strides = _strides(shape, dtype.itemsize)
        shard_start = start + (_offset(target.box, strides) if target.box else 0)

        for block in _cast.blocks(target.piece.entry[2], dtype.itemsize):
            form = form_of("", dtype.name, _cast.shape_of(block), dtype.itemsize)
            if used + form.entry[3] > _cast.BLOCK_SIZE:
                spans, casts, used = [], [], 0
                stages.append(Stage(spans, casts))

            landing = Piece(form, scratch, scratch.address + used)
            block_start = shard_start + _offset([cut.start for cut in block], strides)
            spans.append(Span(block_start, [landing], strides if target.box else ()))
            casts.append(scratch.caster(used, dtype, target.piece, block))
            used += math.ceil(form.entry[3] / _ALIGNMENT) * _ALIGNMENT
    return stages


def _strides(shape: tuple[int, ...], itemsize: int) -> tuple[int, ...]:
    return tuple(itemsize * math.prod(shape[dim + 1 :]) for dim in range(len(shape)))


def _offset(index: Sequence[int], strides: Sequence[int]) -> int:
    return sum(place * stride for place, stride in zip(index, strides, strict=True))
