"""CUDA tensors: slices go straight between the device and pinned staging, on a side stream."""

import ctypes
import functools
import os
import weakref
from typing import Any

import torch

from . import _shm
from ._errors import LimitError
from ._modes import unobserved
from ._piece import Piece

_PORTABLE = 1  # cudaHostRegisterPortable: pinned for every device
_pinned: "weakref.WeakSet[_shm.Region]" = weakref.WeakSet()


@functools.cache
def _side_stream(device: torch.device) -> Any:
    """Return one on which copies run beside the trainer's kernels.

    PyTorch deals streams out in turn from a pool of 32 for each priority, so others may queue work on this one too.
    """
    return torch.cuda.Stream(device, priority=-1)  # type: ignore[no-untyped-call,unused-ignore]


def _pin(address: int) -> None:
    """Pin the staging that holds this address, if any does."""
    region = _shm.staging_holding(address)
    if region is None or region in _pinned:
        return
    runtime: Any = torch.cuda.cudart()  # type: ignore[no-untyped-call,unused-ignore]
    if (status := runtime.cudaHostRegister(region.address, region.size, _PORTABLE)) != runtime.cudaError.success:
        raise LimitError(f"cannot pin {region.size} bytes of staging: {runtime.cudaGetErrorString(status)}")
    _pinned.add(region)
    start, process = region.address, os.getpid()

    def unpin(_: int) -> None:
        if os.getpid() == process:  # a forked child must not call CUDA
            runtime.cudaHostUnregister(start)

    region.on_free.append(unpin)


def _host_bytes(address: int, length: int) -> torch.Tensor:
    _pin(address)
    return torch.frombuffer((ctypes.c_char * length).from_address(address), dtype=torch.uint8)


class Dense(Piece):
    """A contiguous tensor on a device."""

    __slots__ = ()

    def __init__(self, entry: Any, tensor: torch.Tensor) -> None:
        super().__init__(entry, tensor.detach().as_strided([tensor.numel()], [1]).view(torch.uint8), 0)

    def bounds(self) -> tuple[int, int]:
        return self.owner.data_ptr(), self.owner.data_ptr() + self.entry[3]

    def read(self, offset: int, length: int, target: int) -> None:
        _host_bytes(target, length).copy_(self.owner[offset : offset + length])

    def write(self, offset: int, length: int, source: int) -> None:
        with torch.inference_mode():  # any thread may get here, and the tensor may have been made in that mode
            self.owner[offset : offset + length].copy_(_host_bytes(source, length))


class Streamed(Piece):
    """Copies a piece on the side stream, after all that its maker had queued on the current one.

    Each copy has ended when it returns, so the result is there for every stream once the operation is done.
    """

    __slots__ = ("_stream", "dense", "ready")

    def __init__(self, piece: Piece) -> None:
        super().__init__(piece.entry, piece, 0)
        device = piece.owner.device
        self.dense, self._stream = piece.dense, _side_stream(device)
        self.ready = torch.cuda.Event(blocking=True)  # type: ignore[no-untyped-call,unused-ignore]
        self.ready.record(torch.cuda.current_stream(device))

    def bounds(self) -> tuple[int, int]:
        bounds: tuple[int, int] = self.owner.bounds()
        return bounds

    def read(self, offset: int, length: int, target: int) -> None:
        self._copy(self.owner.read, offset, length, target)

    def write(self, offset: int, length: int, source: int) -> None:
        self._copy(self.owner.write, offset, length, source)

    @unobserved
    def _copy(self, move: Any, *span: int) -> None:
        self.ready.synchronize()
        # The device comes first, or entering the stream would make a context on this thread's default device.
        with torch.cuda.device(self._stream.device), torch.cuda.stream(self._stream):
            move(*span)
            self._stream.synchronize()
