"""NumPy arrays. Importing this imports NumPy."""

import contextlib
import functools
import importlib
import json
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.format import descr_to_dtype, dtype_to_descr

from ._errors import InvalidError
from ._piece import Piece, StridedPiece, form_of, overlaps_itself

# Dtypes that have no plain name (byte-swapped, dates, strings, records) go by this and their .npy description.
_DESCRIBED = "numpy:"


@functools.lru_cache(maxsize=256)
def _name(dtype: Any) -> str:
    if dtype.hasobject or dtype.kind == "T":
        raise InvalidError(f"an array of dtype {dtype} holds pointers, not data")
    with contextlib.suppress(TypeError):
        if dtype.kind not in "mM" and np.dtype(dtype.name) == dtype:
            return str(dtype.name)
    return _DESCRIBED + json.dumps(dtype_to_descr(dtype))  # type: ignore[no-untyped-call,unused-ignore]


def _tupled(descr: Any) -> Any:
    """Undo what JSON did to a record's description."""
    if isinstance(descr, str):
        return descr
    return [(n if isinstance(n, str) else tuple(n), _tupled(d), *map(tuple, shape)) for n, d, *shape in descr]


@functools.lru_cache(maxsize=256)
def dtype_named(name: str) -> Any:
    """Return the dtype, or None if NumPy has none of that name."""
    if name.startswith(_DESCRIBED):
        return descr_to_dtype(_tupled(json.loads(name[len(_DESCRIBED) :])))  # type: ignore[no-untyped-call,unused-ignore]
    with contextlib.suppress(TypeError):
        return np.dtype(name)
    with contextlib.suppress(TypeError, ImportError):
        importlib.import_module("ml_dtypes")  # it teaches NumPy bfloat16 and the float8 types
        return np.dtype(name)
    return None


def piece(array: Any, writable: bool, kind: str = "numpy") -> Piece:
    if type(array) is not np.ndarray:
        if isinstance(array, np.ma.MaskedArray):
            raise InvalidError("a masked array would lose its mask: send its data and its mask as a dict")
        if writable and isinstance(array, np.generic):
            raise InvalidError("a NumPy scalar cannot be written to: use an array of shape ()")
        array = np.asarray(array)
    form = form_of(kind, _name(array.dtype), array.shape, array.itemsize)
    flags = array.flags
    if writable and not flags.writeable:
        raise InvalidError("the array is read-only")
    if flags.c_contiguous or not array.nbytes:
        return Piece(form, array, array.ctypes.data)
    if writable and overlaps_itself(array.shape, array.strides, array.itemsize):
        raise InvalidError("the array's elements share memory")
    return StridedPiece(form, array, array.ctypes.data, array.strides)


def plain_dtype(dtype: Any) -> Any:
    """Return what a name or a type stands for, unless its elements are pointers."""
    try:
        known = dtype_named(dtype) if isinstance(dtype, str) else np.dtype(dtype)
    except TypeError as error:
        raise InvalidError(str(error)) from None
    if known is None:
        raise InvalidError(f"NumPy has no dtype {dtype!r} here: install ml_dtypes, or use PyTorch's")
    _name(known)
    return known


def allocate(dtype: str, shape: tuple[int, ...]) -> Any:
    return np.empty(shape, plain_dtype(dtype))


def _view_of(array: Any, block: tuple[slice, ...]) -> Any:
    index: Any = (*block, ...)  # without the ellipsis, an array of shape () would give a scalar
    return np.asarray(array)[index]


def cast_block(array: Any, block: tuple[slice, ...], dtype: str) -> Any:
    with casting():
        return _view_of(array, block).astype(plain_dtype(dtype), order="C")


def caster(source: memoryview, dtype: str, array: Any, block: tuple[slice, ...]) -> Callable[[], object]:
    target = _view_of(array, block)
    return functools.partial(target.__setitem__, ..., np.frombuffer(source, plain_dtype(dtype)).reshape(target.shape))


def casting() -> contextlib.AbstractContextManager[Any]:
    """A number that is too large becomes infinite, as in PyTorch. A warning could be raised halfway through a model."""
    return np.errstate(all="ignore")
