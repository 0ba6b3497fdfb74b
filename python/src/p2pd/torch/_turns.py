"""One order, on every rank, for collectives that futures' callbacks start, as PowerSGD's do.

NCCL runs a callback where it is attached, so its collectives come right after the one that it follows. Here callbacks
run later and on other threads. To give the same order, a collective first waits for the callbacks that come before it.
"""

import contextlib
import itertools
import threading
from collections.abc import Iterator

from .._errors import TimeoutError

Turn = tuple[int, ...]
"""A future's number, after those of the futures in whose callbacks it was made. Turns sort in NCCL's order."""


class Turns:
    def __init__(self) -> None:
        self._pending: dict[Turn, threading.Event] = {}
        self._numbers = itertools.count()
        self._local = threading.local()

    def reserve(self) -> Turn:
        turn = (*self._current(), next(self._numbers))
        self._pending[turn] = threading.Event()
        return turn

    @contextlib.contextmanager
    def taking(self, turn: Turn) -> Iterator[None]:
        """Run a future's callbacks inside this."""
        outer, self._local.turn = self._current(), turn
        try:
            yield
        finally:
            self._local.turn = outer
            self._pending.pop(turn).set()

    def await_earlier(self, timeout: float) -> None:
        while self._pending and (earlier := self._earlier()):
            if not earlier.wait(timeout):
                raise TimeoutError(f"timed out after {timeout:g} s waiting for the callbacks of an earlier collective")

    def _earlier(self) -> threading.Event | None:
        mine = self._current()
        for turn, ended in self._pending.copy().items():
            if turn[: len(mine)] <= mine and turn != mine[: len(turn)]:
                return ended
        return None

    def _current(self) -> Turn:
        return getattr(self._local, "turn", ())
