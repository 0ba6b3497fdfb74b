"""CUDA tensors. libp2pd's thread calls back for each range, and PyTorch copies that on a side stream."""

import ctypes
import functools
import math
from collections.abc import Iterator
from typing import Any

import torch

from . import _native
from ._modes import unobserved
from ._piece import Form, StridedPiece


@functools.cache
def _side_stream(device: torch.device) -> Any:
    """Return one on which copies run beside the trainer's kernels.

    PyTorch deals streams out in turn from a pool of 32 for each priority, so others may queue work on this one too.
    """
    return torch.cuda.Stream(device, priority=-1)  # type: ignore[no-untyped-call,unused-ignore]


def _slices(array: torch.Tensor, start: int, stop: int) -> Iterator[torch.Tensor]:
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


def _as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """Return a view whose last dimension is each element's bytes, or a flat one if they lie in order."""
    tensor = tensor.detach()
    if tensor.is_contiguous():
        return tensor.as_strided([tensor.numel()], [1]).view(torch.uint8)
    return tensor.as_strided([*tensor.shape, 1], [*tensor.stride(), 1]).view(torch.uint8)


class Copied(StridedPiece):
    """A tensor that only PyTorch can copy."""

    __slots__ = ("dense", "fault")

    def __init__(self, form: Form, tensor: torch.Tensor) -> None:
        strides = tuple(stride * form.itemsize for stride in tensor.stride())
        super().__init__(form, _as_bytes(tensor), tensor.data_ptr(), strides)
        self.dense, self.fault = tensor.is_contiguous(), None

    def copier(self) -> tuple[int, int]:
        return _COPIER_ADDRESS, id(self)

    def copy(self, offset: int, length: int, host: int, to_host: bool) -> None:
        flat = torch.frombuffer((ctypes.c_char * length).from_address(host), dtype=torch.uint8)
        at = 0
        for block in _slices(self.owner, offset, offset + length):
            part = flat[at : at + block.numel()].view(block.shape)
            target, source = (part, block) if to_host else (block, part)
            target.copy_(source)
            at += block.numel()


class Streamed(Copied):
    """Copies on the side stream, after all that the tensor's maker had queued on the current one.

    Each copy has ended when it returns, so the result is there for every stream once the operation is done.
    """

    __slots__ = ("_stream", "ready")

    def __init__(self, form: Form, tensor: torch.Tensor) -> None:
        super().__init__(form, tensor)
        self._stream = _side_stream(tensor.device)
        self.ready = torch.cuda.Event(blocking=True)  # type: ignore[no-untyped-call,unused-ignore]
        self.ready.record(torch.cuda.current_stream(tensor.device))

    def copy(self, offset: int, length: int, host: int, to_host: bool) -> None:
        self.ready.synchronize()
        # The device comes first, or entering the stream would make a context on this thread's default device.
        with torch.cuda.device(self._stream.device), torch.cuda.stream(self._stream):
            super().copy(offset, length, host, to_host)
            self._stream.synchronize()


@unobserved
def _copy(piece: Copied, offset: int, length: int, host: int, to_host: bool) -> bool:
    try:
        with torch.inference_mode():  # the tensor may have been made in that mode
            piece.copy(offset, length, host, to_host)
    except Exception as error:  # noqa: BLE001 - it becomes the operation's error
        piece.fault = error
        return False
    return True


_COPIER = _native.COPIER(_copy)
_COPIER_ADDRESS = ctypes.cast(_COPIER, ctypes.c_void_p).value or 0
