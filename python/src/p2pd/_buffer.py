"""Anything with the buffer protocol: bytes, bytearray, memoryview, array.array, mmap."""

import ctypes
import math
import struct
from typing import Any

from ._errors import InvalidError
from ._piece import Piece, form_of

_FAMILIES = {"bhilqn": "int", "BHILQNc": "uint", "efd": "float"}
_DTYPES = {code: f"{family}{8 * struct.calcsize(code)}" for codes, family in _FAMILIES.items() for code in codes}
_DTYPES["?"] = "bool"
_CODES = {dtype: code for code, dtype in reversed(_DTYPES.items()) if code != "e"}  # memoryview cannot cast to e

_PY_BUFFER = ctypes.c_void_p * 12  # room for a Py_buffer, whose first field is the address
_get_buffer = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, _PY_BUFFER, ctypes.c_int)(
    ("PyObject_GetBuffer", ctypes.pythonapi)
)
_release_buffer = ctypes.PYFUNCTYPE(None, _PY_BUFFER)(("PyBuffer_Release", ctypes.pythonapi))


def _address_of(contiguous: Any) -> int:
    """Return where the bytes are. ctypes' own way works only for writable memory."""
    described = _PY_BUFFER()
    _get_buffer(contiguous, described, 0)
    address = described[0]
    _release_buffer(described)
    return address or 0


def piece(value: Any, writable: bool) -> Piece:
    try:
        view = memoryview(value)
    except TypeError:
        raise InvalidError(
            f"cannot move this {type(value).__name__}: use a NumPy array, a PyTorch tensor, a buffer or a dict"
        ) from None
    dtype = _DTYPES.get(view.format.removeprefix("@"))
    if dtype is None or not view.c_contiguous:
        from . import _numpy  # noqa: PLC0415

        return _numpy.piece(view, writable, "buffer")
    if writable and view.readonly:
        raise InvalidError(f"the {type(value).__name__} is read-only")
    return Piece(form_of("buffer", dtype, view.shape or (), view.itemsize), view, _address_of(view))


def allocate(dtype: str, shape: tuple[int, ...]) -> Any:
    """Return a bytearray or a typed memoryview, or None if neither can stand for this dtype and shape."""
    if dtype == "uint8" and len(shape) == 1:
        return bytearray(shape[0])
    code: Any = _CODES.get(dtype)
    if code is None or 0 in shape:
        return None
    return memoryview(bytearray(math.prod(shape) * struct.calcsize(code))).cast(code, shape)
