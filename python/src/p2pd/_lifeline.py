"""The descriptor by which a daemon learns that this process has ended, though its children keep the socket open.

It is a pidfd, or where the kernel gives none, a pipe on which this process holds a lock. internal/lifeline has more.
"""

import ctypes
import fcntl
import functools
import os
import socket

# Python has os.pidfd_open only if it was built with recent headers, and conda's is not. The number is the same on
# amd64 and arm64.
_SYS_PIDFD_OPEN = 434

_syscall = ctypes.CDLL(None).syscall
_syscall.argtypes, _syscall.restype = [ctypes.c_long] * 3, ctypes.c_long


def send(connection: socket.socket, hello: bytes) -> None:
    """Write hello, and pass this process's lifeline with it."""
    pidfd = _syscall(_SYS_PIDFD_OPEN, os.getpid(), 0)
    if pidfd < 0:
        socket.send_fds(connection, [hello], [_locked_pipe(os.getpid())])
        return
    try:
        socket.send_fds(connection, [hello], [pidfd])
    finally:
        os.close(pidfd)


@functools.cache
def _locked_pipe(_pid: int) -> int:
    """Both ends stay open for good, since closing either drops the lock. A forked child has another pid and pipe."""
    pipe, _ = os.pipe()
    fcntl.lockf(pipe, fcntl.LOCK_SH)
    return pipe
