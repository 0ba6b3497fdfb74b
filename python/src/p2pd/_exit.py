"""Finds the exception that is ending the program, for exit handlers.

Python leaves every kind in `sys.last_value` but SystemExit, so that one must be seen on its way out. From Python 3.12,
`sys.monitoring` shows each exception that leaves a frame. Before, only a trace function would, which slows all code
down. So there `sys.exit` is wrapped, and a SystemExit that comes another way shows only in that the program's
outermost frame has not returned.
"""

import contextlib
import dis
import functools
import sys
import threading
from types import FrameType
from typing import Any, NoReturn

# The ids of sys.monitoring that are not set aside for debuggers, coverage, profilers and optimizers.
_FREE_TOOL_IDS = (4, 3)

_last_exit: SystemExit | None = None
_main_frame: FrameType | None = None  # the outermost, if `sys.exit` has been wrapped


def is_failure(error: BaseException | None) -> bool:
    """Tell whether a program that ends with this has failed."""
    if isinstance(error, SystemExit):
        return error.code not in (None, 0)
    return error is not None


def uncaught_exception() -> BaseException | None:
    """Return what an exit handler runs for. A SystemExit is known only after `watch`."""
    if hasattr(sys, "ps1"):  # at a prompt, an exception ends nothing
        return None
    error: BaseException | None = getattr(sys, "last_value", None)
    if error is not None:
        return error
    if _main_frame and _has_returned(_main_frame):  # any SystemExit was caught
        return None
    return _last_exit


def is_status_unknown() -> bool:
    """Tell an exit handler whether the program ends with a SystemExit that `watch` has not seen."""
    if _main_frame is None or hasattr(sys, "ps1"):
        return False
    return not _has_returned(_main_frame) and uncaught_exception() is None


def is_interrupted() -> bool:
    """Tell whether the caller is cleaning up after Ctrl-C: in a `finally`, an `__exit__` or an exit handler."""
    return isinstance(sys.exc_info()[1] or uncaught_exception(), KeyboardInterrupt)


@functools.cache
def watch() -> None:
    """Begin to look out for a SystemExit. That costs nothing until an exception is raised."""
    monitoring = getattr(sys, "monitoring", None)  # it is new in Python 3.12
    if monitoring is None:
        _wrap_exit()
        return

    for tool in _FREE_TOOL_IDS:
        with contextlib.suppress(ValueError):  # the id is taken
            monitoring.use_tool_id(tool, "p2pd")
            monitoring.register_callback(tool, monitoring.events.PY_UNWIND, _note_unwinding)
            monitoring.set_events(tool, monitoring.events.PY_UNWIND)
            return
    _wrap_exit()


def _note_unwinding(_code: object, _offset: int, error: BaseException) -> None:
    """Nothing can catch an exception that leaves the outermost frame."""
    if isinstance(error, SystemExit) and sys._getframe(1).f_back is None:
        _note(error)


def _wrap_exit() -> None:
    """This sees only the calls that look `sys.exit` up from now on. `sys.exit(main())` has done so before `main`."""
    global _main_frame  # noqa: PLW0603
    _main_frame = sys._current_frames().get(threading.main_thread().ident or 0)
    while _main_frame and _main_frame.f_back:
        _main_frame = _main_frame.f_back
    original = sys.exit

    @functools.wraps(original)
    def note_and_exit(status: Any = None, /) -> NoReturn:
        _note(SystemExit(status))
        original(status)

    sys.exit = note_and_exit


def _has_returned(frame: FrameType) -> bool:
    """A frame that has ended keeps the place of its last instruction."""
    return dis.opname[frame.f_code.co_code[frame.f_lasti]].startswith("RETURN")


def _note(error: SystemExit) -> None:
    global _last_exit  # noqa: PLW0603
    if threading.current_thread() is threading.main_thread():
        _last_exit = SystemExit(error.code)  # a copy, which keeps no frames alive
