"""Sums the pushes of a round, and applies the sum to a shard with the user's function."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from .._errors import InvalidError
from . import arrays
from .arrays import Array
from .shard import Request, Shard

Update = Callable[..., object]


@dataclass(slots=True)
class KVPart:
    """Says which rows an `update` has been given, if that has a parameter named `part`.

    `weight` is `shard[index]`. So an update that keeps state of the shard's shape, such as momentum, uses
    `state[index]`.
    """

    shard: Any
    """All that this server holds of the key."""
    index: Any
    """A slice, or for a push of rows their indices, sorted and with no repeats. For a scalar key it is `...`."""
    start: int
    """The row of the key at which the shard begins."""
    shape: tuple[int, ...]
    """The whole key's shape."""


class Updater:
    def __init__(self, update: Update | None) -> None:
        self._update = update
        self._wants_part = update is not None and _wants_part(update)
        # An update that is not told which rows it has could keep no state for them, unless it always has them all.
        self.takes_slices = update is None or self._wants_part

    def apply(self, shard: Shard, pushes: list[Request], dense: Request | None) -> None:
        """Apply pushes that are in the order of their ranks. `dense` is one of them that is not by rows, if any."""
        if dense:
            self._apply_slice(shard, _sum_slice(shard, pushes, dense), dense.start, dense.stop)
        else:
            self._apply_rows(shard, *_sum_rows(shard, pushes))

    def _apply_slice(self, shard: Shard, total: Array, start: int, stop: int) -> None:
        if not self._update:
            shard.storage[start:stop] = total
        elif shard.spec.shape:
            index = slice(start, stop)
            self._call(self._update, shard, total, shard.storage[index], index)
        else:
            self._call(self._update, shard, total.reshape(()), shard.storage.reshape(()), ...)

    def _apply_rows(self, shard: Shard, indices: Array, total: Array) -> None:
        if not self._update:
            shard.storage[indices] = total
        elif len(indices) or self._wants_part:  # an optimizer counts its steps on every shard alike
            weight = shard.storage.take(indices, axis=0)
            index = arrays.presenter(shard.spec.kind, "int64")(indices)
            self._call(self._update, shard, total, weight, index)
            shard.storage[indices] = weight

    def _call(self, update: Update, shard: Shard, total: Array, weight: Array, index: Any) -> None:
        spec = shard.spec
        given = shard.present(weight)
        if self._wants_part:
            part = KVPart(shard.weight, index, shard.start, spec.shape)
            result = update(spec.key, shard.present(total), given, part=part)
        else:
            result = update(spec.key, shard.present(total), given)
        if result is not None and result is not given and _is_new_weight(result, weight):
            raise InvalidError("update returned a new array, but must change weight in place, as `weight -= x` does")


def _wants_part(update: Update) -> bool:
    if not callable(update):
        raise InvalidError(f"update must be a function of (key, pushed, weight), not a {type(update).__name__}")
    try:
        signature = inspect.signature(update)
    except ValueError:  # some functions that are written in C have none
        return False
    named = {"part": None} if "part" in signature.parameters else {}
    try:
        signature.bind(None, None, None, **named)
    except TypeError:
        raise InvalidError(f"update must take (key, pushed, weight) and perhaps part, not {signature}") from None
    return bool(named)


def _is_new_weight(result: Any, weight: Array) -> bool:
    """Tell the mistake of `return weight - x`, which would otherwise train nothing and say nothing."""
    if not (isinstance(result, np.ndarray) or arrays.is_tensor(result)) or tuple(result.shape) != weight.shape:
        return False
    address = result.ctypes.data if isinstance(result, np.ndarray) else result.data_ptr()
    return bool(weight.size and address != weight.ctypes.data)


def _sum_slice(shard: Shard, pushes: list[Request], dense: Request) -> Array:
    """The first push's memory is the server's own, so the sum is made there."""
    if len(pushes) == 1:
        return dense.values
    dtype = shard.spec.dtype
    total = None
    for push in pushes:
        if push.indices is None:
            values = arrays.widen(push.values, dtype)
            total = values if total is None else np.add(total, values, out=total)
            continue

        # This worker has pushed rows in a round in which another has pushed the whole key.
        inside = (push.indices >= dense.start) & (push.indices < dense.stop)
        values = arrays.widen(push.values[inside], dtype)
        total = np.zeros(dense.values.shape, values.dtype) if total is None else total
        np.add.at(total, push.indices[inside] - dense.start, values)
    assert total is not None
    return arrays.narrow(total, dtype)


def _sum_rows(shard: Shard, pushes: list[Request]) -> tuple[Array, Array]:
    """Return the rows that were pushed, and for each its sum, in the order of the ranks and then of each push."""
    indices = np.concatenate([push.indices for push in pushes if push.indices is not None])
    values = np.concatenate([push.values for push in pushes])
    unique, firsts, positions = np.unique(indices, return_index=True, return_inverse=True)
    total = values.take(firsts, axis=0)
    if len(unique) == len(indices):
        return unique, total

    dtype = shard.spec.dtype
    total = arrays.widen(total, dtype)
    repeats = np.delete(np.arange(len(indices)), firsts)
    # NumPy does this many times faster on flat arrays.
    width = total[0].size
    elements = (positions[repeats, None] * width + np.arange(width)).reshape(-1)
    np.add.at(total.reshape(-1), elements, arrays.widen(values[repeats], dtype).reshape(-1))
    return unique, arrays.narrow(total, dtype)
