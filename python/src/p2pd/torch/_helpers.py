"""Threads for jobs that may block, such as a future's callback that waits for another collective.

concurrent.futures joins its threads before anything could cancel what they wait for, and so would hang an exit.
"""

import logging
import os
import queue
import threading
from collections.abc import Callable


class _Helpers:
    """A job never waits for another: there are as many threads as there have been jobs at once."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._jobs: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)
        self._threads = self._unfinished = 0

    def run(self, job: Callable[[], None]) -> None:
        with self._lock:  # an interrupt could come inside the condition's own __enter__, and leave it held
            if self._unfinished == self._threads:
                threading.Thread(target=self._work, name="p2pd helper", daemon=True).start()
                self._threads += 1
            self._unfinished += 1
            self._jobs.put(job)

    def await_idle(self, timeout: float) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._unfinished, timeout)

    def _work(self) -> None:
        while True:
            try:
                self._jobs.get()()
            except Exception:
                logging.getLogger("p2pd").exception("a background job failed")
            with self._changed:
                self._unfinished -= 1
                self._changed.notify_all()


helpers = _Helpers()
os.register_at_fork(after_in_child=helpers.reset)
