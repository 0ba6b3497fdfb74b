"""Memory shared with the daemon: a sealed memfd, mapped here."""

import ctypes
import fcntl
import itertools
import mmap
import os
from collections.abc import Callable

from . import _wire
from ._errors import LimitError

# Python's own mmap keeps a second descriptor, and cannot be replaced in place.
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = _libc.mremap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long]
_libc.mremap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int, ctypes.c_void_p]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
_MREMAP_MAYMOVE_FIXED = 3
_MADV_POPULATE_WRITE = 23
_READ_WRITE = mmap.PROT_READ | mmap.PROT_WRITE
_FAILED = -1

# Not every build of Python has these names.
_F_ADD_SEALS = 1033
_SEAL_SEALS_AND_SIZE = 7
_SYS_MEMFD_CREATE = {"x86_64": 319, "aarch64": 279}[os.uname().machine]  # glibc has the function only from 2.27
_libc.syscall.restype = ctypes.c_long
_libc.syscall.argtypes = [ctypes.c_long, ctypes.c_char_p, ctypes.c_long]
_MFD_CLOEXEC_AND_SEALING = 3

_numbers = itertools.count(_wire.RECV_STAGING + 1)  # staging takes the first ones
_tensor_regions: dict[int, "Region"] = {}
_staging_regions: dict[int, "Region"] = {}  # by address, since all connections number theirs alike


def _checked(result: int) -> int:
    if result == _FAILED:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


class Region:
    """One memfd. Its pages are allocated here, so that they count against this process. Staging starts with none."""

    def __init__(self, size: int, use: int) -> None:
        grows = use in (_wire.SEND_STAGING, _wire.RECV_STAGING)
        self.size, self.allocated = size, 0 if grows else size
        self.use = use
        self.number = use if grows else next(_numbers)
        self.on_free: list[Callable[[int], None]] = []
        self.fd = self.address = _FAILED
        try:
            self._create(grows)
        except BaseException as error:
            self.free()
            if isinstance(error, OSError):
                raise LimitError(f"cannot allocate {size} bytes of shared memory: {error}") from error
            raise
        if use == _wire.TENSORS:
            _tensor_regions[self.number] = self
        else:
            _staging_regions[self.address] = self

    def _create(self, grows: bool) -> None:
        # Allocating a memfd never fails for its size: it runs until the kernel kills something.
        if self.size > os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE:
            raise OSError("that is more than this machine has")
        # An interrupt after a plain call would lose its result. Unpacking a map gives it no such moment.
        (self.fd,) = map(_libc.syscall, [_SYS_MEMFD_CREATE], [b"p2pd"], [_MFD_CLOEXEC_AND_SEALING])
        _checked(self.fd)
        if grows:
            os.ftruncate(self.fd, self.size)
        else:
            os.posix_fallocate(self.fd, 0, self.size)
        fcntl.fcntl(self.fd, _F_ADD_SEALS, _SEAL_SEALS_AND_SIZE)
        flags = mmap.MAP_SHARED | (0 if grows else mmap.MAP_POPULATE)
        (self.address,) = itertools.starmap(_libc.mmap, [(None, self.size, _READ_WRITE, flags, self.fd, 0)])
        _checked(self.address)

    def allocate(self, through: int) -> None:
        start, length = self.allocated, through - self.allocated
        try:
            os.posix_fallocate(self.fd, start, length)
        except OSError as error:
            raise LimitError(f"cannot allocate {length} bytes of shared memory: {error}") from error
        _libc.madvise(self.address + start, length, _MADV_POPULATE_WRITE)  # before Linux 5.14 they fault, one by one
        self.allocated = through

    def free(self) -> None:
        """Take no lock: the garbage collector calls this at any point."""
        _tensor_regions.pop(self.number, None)
        _staging_regions.pop(self.address, None)
        for callback in self.on_free:
            callback(self.number)
        if self.address != _FAILED:
            _libc.munmap(self.address, self.size)
        if self.fd != _FAILED:
            os.close(self.fd)

    def detach(self) -> None:
        """Put a private copy at the same address, out of reach of a daemon that may still be using it."""
        if _tensor_regions.pop(self.number, None):
            flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | mmap.MAP_POPULATE
            private = _checked(_libc.mmap(None, self.size, _READ_WRITE, flags, -1, 0))
            ctypes.memmove(private, self.address, self.size)
            _checked(_libc.mremap(private, self.size, self.size, _MREMAP_MAYMOVE_FIXED, self.address))


def region_holding(address: int, size: int) -> Region | None:
    """Return the array from `empty` that holds these bytes, if one does."""
    return _holding(_tensor_regions, address, size)


def staging_holding(address: int) -> Region | None:
    return _holding(_staging_regions, address, 1)


def _holding(regions: dict[int, Region], address: int, size: int) -> Region | None:
    for region in regions.copy().values():
        if region.address <= address and address + size <= region.address + region.size:
            return region
    return None
