"""The queue of jobs of the one thread that owns a worker's or a server's state."""

import contextlib
import logging
import queue
import threading
from collections import deque

from .._channel import Channel
from .._errors import Error
from .._operation import Operation
from .arrays import Job


class Loop:
    def __init__(self, channel: Channel) -> None:
        self.channel = channel
        self._jobs: queue.SimpleQueue[Job] = queue.SimpleQueue()
        # Any thread may post a job. That is one call into C, so an interrupt cannot leave it half done.
        self.post = self._jobs.put

    def start(self, op: Operation, timeout: float, then: Job) -> None:
        """Start an operation, and post a job when it has ended, which it may do by failing to start."""
        try:
            self.channel.start(op, timeout)
        except Error as error:
            self.channel.enter(op)
            self.channel.fail(op, error)
        self.channel.when_done(op, lambda: self.post(then))

    def turn(self, wait: float) -> None:
        """Wait so long for a job. Then run all that are queued, so that what they send shares messages."""
        try:
            first = self._jobs.get(timeout=max(wait, 0))
        except queue.Empty:
            return
        first()
        self.drain()

    def drain(self) -> None:
        with contextlib.suppress(queue.Empty):
            for _ in range(self._jobs.qsize()):
                self._jobs.get_nowait()()


class CallbackThread:
    """Runs users' callbacks one at a time, on a thread that exists while there are some.

    A callback may wait for the store. So it can run neither on the loop's thread nor on the connection's.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._callbacks: deque[Job] = deque()
        self._is_running = False

    def post(self, callback: Job) -> None:
        with self._lock:
            self._callbacks.append(callback)
            if not self._is_running:
                threading.Thread(target=self._work, name="p2pd-kvstore-callbacks", daemon=True).start()
                self._is_running = True

    def _work(self) -> None:
        while callback := self._next():
            try:
                callback()
            except BaseException:
                logging.getLogger("p2pd").exception("a future's callback failed")

    def _next(self) -> Job | None:
        with self._lock:
            self._is_running = bool(self._callbacks)
            return self._callbacks.popleft() if self._callbacks else None
