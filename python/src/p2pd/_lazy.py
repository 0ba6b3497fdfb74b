"""The modules that handle one library's arrays. Each imports its library, so it is loaded only when it is needed."""

import functools
from typing import Any


@functools.cache
def numpy_arrays() -> Any:
    from . import _numpy  # noqa: PLC0415

    return _numpy


@functools.cache
def torch_tensors() -> Any:
    from . import _torch  # noqa: PLC0415

    return _torch
