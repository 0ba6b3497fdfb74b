"""A server's buffers for large payloads. They are shared with the daemon, so that those cross with no copy."""

import weakref
from collections import defaultdict

import numpy as np

from .._empty import empty
from .._errors import LimitError
from .arrays import Array

# Each holds a file descriptor. Further payloads use ordinary memory.
_MAX_BUFFERS = 256


class Pool:
    """A buffer comes back once nothing refers to it, so an `update` may keep what it is given."""

    def __init__(self) -> None:
        self._idle: defaultdict[int, list[Array]] = defaultdict(list)  # by size
        self._count = 0

    def take(self, size: int) -> Array:
        """Return so many uninitialised bytes."""
        capacity = _round_up(size)
        idle = self._idle[capacity]
        buffer = idle.pop() if idle else self._allocate(capacity)
        if buffer is None:
            return np.empty(size, np.uint8)

        # An array that is made from a memoryview is the base of all its views, so it dies with the last of them.
        loan = np.frombuffer(buffer.data, np.uint8, size)
        weakref.finalize(loan, idle.append, buffer).atexit = False
        return loan

    def release_idle(self) -> None:
        for idle in self._idle.values():
            while idle:
                idle.pop()
                self._count -= 1

    def _allocate(self, capacity: int) -> Array | None:
        if self._count >= _MAX_BUFFERS:
            self.release_idle()
        if self._count >= _MAX_BUFFERS:
            return None
        try:
            buffer: Array = empty(capacity, "uint8")
        except LimitError:
            return None
        self._count += 1
        return buffer


def _round_up(size: int) -> int:
    """Allow four sizes for each power of two, so that pushes of varying numbers of rows reuse each other's buffers."""
    step = 1 << max(size.bit_length() - 3, 0)
    return size + -size % step
