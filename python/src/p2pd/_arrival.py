"""The future that `Daemon.ifetch` returns."""

import functools
import threading
import weakref
from collections.abc import Callable
from time import monotonic

from ._arguments import DEFAULT_TIMEOUT, seconds
from ._errors import CancelledError, Error, InvalidError, TimeoutError
from ._fetched import Weights
from ._future import Future
from ._operation import Operation
from ._store import StoreTask

_thread = threading.local()  # its `in_callback` is true while it runs a callback of one of these futures


class Arrival(Future[Weights]):
    """The daemon brings the version to this node with no help from Python. `result` then copies it out.

    Nothing is written in the background, so the caller's model changes only inside the caller's own call.

        on its way ──▶ arrived (`done`) ──▶ taken by `result`
             └────────────┴──▶ failed or cancelled
    """

    def __init__(
        self, task: StoreTask, op: Operation, owner: object, take: Callable[[], Weights], has_out: bool
    ) -> None:
        super().__init__(task.channel, op, owner)
        self._task, self._take, self._has_out = task, take, has_out
        self._lock = threading.RLock()  # held while the version is taken
        self._outcome: Weights | Error | None = None

        # If nobody takes the version, it still comes to the node, and is then let go.
        release_when_done = functools.partial(task.channel.when_done, op, task.release)
        self._release = weakref.finalize(self, task.channel.later, release_when_done)
        self._release.atexit = False

    def result(self, timeout: float | None = DEFAULT_TIMEOUT) -> Weights:
        """Wait until the version is on this node, and then copy it into `out`, or into new tensors, once."""
        if self._outcome is None:
            self._await_arrival(seconds(timeout))
            self._take_once()
        if isinstance(self._outcome, Weights):
            return self._outcome
        raise self._outcome or AssertionError

    def _await_arrival(self, timeout: float) -> None:
        self._channel.serve(self._op, monotonic() + timeout)
        if not self._op.done:
            raise self._op.failure(TimeoutError, f"still in flight after waiting {timeout:g} s")

    def _take_once(self) -> None:
        in_background = getattr(_thread, "in_callback", False) or self._channel.is_own_thread()
        if self._has_out and in_background and not self._op.error:
            raise self._op.failure(
                InvalidError,
                "result() fills out, which a callback must not do while the model may be computing: "
                "let the callback tell the thread that uses the model, and call result() there",
            )

        with self._lock:
            if self._outcome is not None:
                return
            try:
                self._outcome = self._take()
                self._release.detach()  # lazy weights hold the version for as long as they need it
            except Error as error:
                self._fail(error)

    def _fail(self, error: Error) -> None:
        self._outcome = error
        self._task.release()

    def cancel(self) -> bool:
        """Give the fetch up, and leave `out` as it is. Return False if it has failed, or `result` has taken it."""
        super().cancel()
        with self._lock:
            if self._outcome is None:
                self._fail(self._op.error or self._op.failure(CancelledError, "cancelled"))
        return isinstance(self._outcome, CancelledError)

    def add_done_callback(self, callback: Callable[[Future[Weights]], object]) -> None:
        """Call back when the version has arrived or cannot. If there is an `out`, the callback may not fill it."""

        def call(future: Future[Weights]) -> None:
            outer = getattr(_thread, "in_callback", False)
            _thread.in_callback = True
            try:
                callback(future)
            finally:
                _thread.in_callback = outer

        super().add_done_callback(call)
