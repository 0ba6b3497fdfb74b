"""The socket as frames. Writing never waits, and a KeyboardInterrupt at any point loses no byte.

Python runs signal handlers only as a function begins, after a call, and where a loop goes round.
"""

import array
import os
import select
import socket
from collections import deque
from collections.abc import Callable
from time import monotonic

from . import _wire
from ._shm import Region

_READ_SIZES = (64 << 10,)
# Linux writes a frame of this size to a Unix socket whole or not at all.
_ATOMIC_WRITE = 2 << 10
_QUIETLY = int(socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)


class Stream:
    """One thread at a time may read, and one at a time may write."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        self.socket = connection
        self.broken = False  # a write has found that the daemon has gone
        self.backlog: deque[tuple[memoryview, int]] = deque()
        self.regions: set[int] = set()  # the numbers of those that the daemon has, or will from the backlog
        self._sent: list[int] = []  # how much of the oldest frame has gone and is not yet accounted for
        # What has been read, behind the position of the first frame in it that has not been acted on.
        self._unread = (b"", 0)
        self._arrivals: list[bytes] = []
        self._readable, self._either = select.poll(), select.poll()
        self._readable.register(connection, select.POLLIN)
        self._either.register(connection, select.POLLIN | select.POLLOUT)

    def write(self, frame: bytes) -> None:
        if len(frame) <= _ATOMIC_WRITE and not self.backlog:
            try:
                self.socket.send(frame, _QUIETLY)
                return
            except OSError:
                pass  # flush tells a full socket from a broken one
        self.backlog.append((memoryview(frame), -1))
        self.flush()

    def share(self, region: Region) -> None:
        frame = memoryview(_wire.map_region(region.number, region.size, region.use))
        # Operators are not calls, so no interrupt comes between duplicating, queueing and noting.
        self.backlog += zip([frame], map(os.dup, [region.fd]), strict=True)
        self.regions |= {region.number}
        self.flush()

    def flush(self) -> None:
        while self.backlog:
            frame, fd = self.backlog[0]
            if not self._sent:
                rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", [fd]))] if fd >= 0 else []
                try:
                    # As in read, an interrupt cannot come between the call and the keeping of its result.
                    self._sent.extend(map(self.socket.sendmsg, [[frame]], [rights], [_QUIETLY]))
                except BlockingIOError:
                    return
                except OSError:
                    self.broken = True
                    self._drop_backlog()  # reading finds out why, with the daemon's last words
                    return
            rest = frame[self._sent[0] :]
            self.backlog[0], self._sent = (rest, -1), []
            if fd >= 0:
                os.close(fd)
            if not rest:
                self.backlog.popleft()

    def _drop_backlog(self) -> None:
        while self.backlog:
            if (fd := self.backlog.pop()[1]) >= 0:
                os.close(fd)

    def read(self, wait_ms: float, spin_until: float, act: Callable[[int, bytes, int], None]) -> bool:
        """Call act(kind, buffer, position of the body) for each frame, and return whether anything came.

        A frame whose act was interrupted is acted on again. The end of the stream raises EOFError.
        """
        if self._act_on_frames(act):
            return True
        if not self._arrivals:
            if not self._await(wait_ms, spin_until):
                return False
            try:
                # One call both reads and keeps, so an interrupt cannot lose what has been read.
                self._arrivals.extend(map(self.socket.recv, _READ_SIZES))
            except BlockingIOError:
                return False
        if not self._arrivals[0]:
            raise EOFError
        buffer, at = self._unread
        self._unread, self._arrivals = (buffer[at:] + self._arrivals[0], 0), []
        self._act_on_frames(act)
        return True

    def has_news(self) -> bool:
        """Tell whether there is something to read, or the end. Any thread may ask."""
        poll = select.poll()
        poll.register(self.socket, select.POLLIN)
        return bool(poll.poll(0))

    def _await(self, wait_ms: float, spin_until: float) -> bool:
        poll = (self._either if self.backlog else self._readable).poll
        while monotonic() < spin_until:
            if poll(0):
                return True
            os.sched_yield()
        return bool(poll(wait_ms))

    def _act_on_frames(self, act: Callable[[int, bytes, int], None]) -> bool:
        buffer, at = self._unread
        start, size = at, len(buffer)
        while size - at > 4 and (end := at + 4 + _wire.LENGTH.unpack_from(buffer, at)[0]) <= size:
            act(buffer[at + 4], buffer, at + 5)
            self._unread, at = (buffer, end), end
        return at > start

    def close(self) -> None:
        self.broken = True
        self._drop_backlog()
        self.socket.close()
