"""Work that no signal handler cuts into."""

import ctypes
import functools
import operator
import os
import threading
from collections.abc import Callable
from typing import TypeVar

from ._errors import LimitError

T = TypeVar("T")

_THREAD_BODY = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)
_libc = ctypes.CDLL(None)


def uninterrupted(work: Callable[[], T]) -> T:
    """Return what work does. Python's handlers of signals that come meanwhile run when it has ended.

    They run only in the main thread, between its bytecodes. So another thread does the work while this one stays in C.
    `threading` cannot serve, as its waits run the handlers, and replacing those would undo `faulthandler`'s and others.
    """
    if threading.current_thread() is not threading.main_thread():
        return work()
    results: list[T] = []
    errors: list[BaseException] = []

    def body(_: object) -> None:
        try:
            results.append(work())
        except BaseException as error:  # noqa: BLE001 - the caller raises it
            errors.append(error)

    thread = ctypes.c_ulong()
    start = functools.partial(_libc.pthread_create, ctypes.byref(thread), None, _THREAD_BODY(body), None)
    join = functools.partial(_libc.pthread_join, thread, None)
    # One call makes both, with no bytecode between them, and stops at the first that returns an error's number.
    failure = next(filter(None, map(operator.methodcaller("__call__"), (start, join))), 0)
    if failure:
        raise LimitError(f"cannot start a thread: {os.strerror(failure)}")
    if errors:
        raise errors.pop()
    return results.pop()
