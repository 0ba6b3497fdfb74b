"""Threads for jobs that may block, such as a future's callback that waits for another collective.

concurrent.futures joins its threads before anything could cancel what they wait for, and so would hang an exit.
"""

import logging
import os
import queue
import threading
import time
from collections.abc import Callable

Job = Callable[[], None]

_EXIT_POLL = 0.001


class _Helpers:
    """A job never waits for another: there are as many threads as there have been jobs at once.

    It has no lock, which an interrupt could leave held. At worst an interrupt leaves one thread unused.
    """

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._idle: list[queue.SimpleQueue[Job]] = []
        self._inboxes: list[queue.SimpleQueue[Job]] = []

    def run(self, job: Job) -> None:
        try:
            inbox = self._idle.pop()
        except IndexError:
            inbox = queue.SimpleQueue()
            threading.Thread(target=self._work, args=(inbox,), name="p2pd helper", daemon=True).start()
            self._inboxes.append(inbox)
        inbox.put(job)

    def await_idle(self, timeout: float) -> None:
        deadline = time.monotonic() + timeout
        while len(self._idle) < len(self._inboxes) and time.monotonic() < deadline:
            time.sleep(_EXIT_POLL)

    def _work(self, inbox: "queue.SimpleQueue[Job]") -> None:
        while True:
            try:
                inbox.get()()
            except Exception:
                logging.getLogger("p2pd").exception("a background job failed")
            self._idle.append(inbox)


helpers = _Helpers()
os.register_at_fork(after_in_child=helpers.reset)
