"""How a worker leaves a store, and how the servers learn whether it has finished or failed."""

import atexit
import contextlib
import logging
import math
import weakref
from time import monotonic

from .. import _exit
from .._errors import DaemonError
from .._operation import explain
from .calls import Call
from .dispatcher import Dispatcher

# How long a program that ends with an exception waits for the servers to hear of it.
_EXIT_WAIT = 5.0

# Each is kept alive by its thread until its store has been closed.
_dispatchers: weakref.WeakSet[Dispatcher] = weakref.WeakSet()


def leave(dispatcher: Dispatcher, store: str, failure: BaseException | None, timeout: float) -> None:
    """Leave as a worker that has finished, or as one that an exception has ended."""
    call = Call(f"close key-value store {store!r}", timeout)
    try:
        dispatcher.close(call, None if failure is None else _farewell(failure))
        call.wait(math.inf)
    except KeyboardInterrupt as error:
        dispatcher.close(Call(call.description, 0), _farewell(error))
        raise
    if call.error:
        raise call.error


def leave_at_exit(dispatcher: Dispatcher) -> None:
    """Arrange for a store that is still open when the program ends."""
    _exit.watch()
    _dispatchers.add(dispatcher)


def _farewell(error: BaseException | None) -> str:
    """Return what the servers, and through them the other workers, are told of why this worker left."""
    text = explain(error) if isinstance(error, (Exception, SystemExit)) else type(error).__name__
    return text[:500]


@atexit.register
def _report_uncaught_exception() -> None:
    """Tell the servers of stores that are still open. The connection is closed next, which they take for success."""
    if _exit.is_status_unknown() and any(dispatcher.is_open for dispatcher in _dispatchers):
        logging.getLogger("p2pd").warning(
            "p2pd: this worker exits with its key-value store open, and Python before 3.12 does not show the status. "
            "So it counts as finished even if it has failed. Open the store in a `with` block"
        )

    error = _exit.uncaught_exception()
    if not _exit.is_failure(error):
        return
    for dispatcher in list(_dispatchers):
        call = Call("close a key-value store", 0)
        with contextlib.suppress(DaemonError):  # a forked child has no stores of its own
            dispatcher.close(call, _farewell(error))
            call.wait(monotonic() + _EXIT_WAIT)
