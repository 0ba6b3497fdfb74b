"""One order, on every rank, for collectives that futures' callbacks start, as PowerSGD's do.

NCCL runs a callback where it is attached, so its collectives come right after the one that it follows. Here callbacks
run later and on other threads. To give the same order, a collective first waits for the callbacks that come before it.
"""

import contextlib
import itertools
import queue
import threading
from collections.abc import Iterator

from .._errors import TimeoutError

Turn = tuple[int, ...]
"""A future's number, after those of the futures in whose callbacks it was made. Turns sort in NCCL's order."""


class Turns:
    def __init__(self) -> None:
        # Each waiter brings a queue of its own, because an interrupt can leave an Event's lock held.
        self._pending: dict[Turn, list[queue.SimpleQueue[None]]] = {}
        self._numbers = itertools.count()
        self._local = threading.local()

    def reserve(self) -> Turn:
        turn = (*self._current(), next(self._numbers))
        self._pending[turn] = []
        return turn

    @contextlib.contextmanager
    def taking(self, turn: Turn) -> Iterator[None]:
        """Run a future's callbacks inside this."""
        outer, self._local.turn = self._current(), turn
        try:
            yield
        finally:
            self._local.turn = outer
            for waiter in self._pending.pop(turn):
                waiter.put(None)

    def await_earlier(self, timeout: float) -> None:
        while self._pending and (earlier := self._earlier()):
            self._await(earlier, timeout)

    def _await(self, turn: Turn, timeout: float) -> None:
        ended: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._pending.get(turn, []).append(ended)
        if turn not in self._pending:
            return
        try:
            ended.get(timeout=min(timeout, threading.TIMEOUT_MAX))
        except queue.Empty:
            late = f"timed out after {timeout:g} s waiting for the callbacks of an earlier collective"
            raise TimeoutError(late) from None

    def _earlier(self) -> Turn | None:
        mine = self._current()
        for turn in self._pending.copy():
            if turn[: len(mine)] <= mine and turn != mine[: len(turn)]:
                return turn
        return None

    def _current(self) -> Turn:
        return getattr(self._local, "turn", ())
