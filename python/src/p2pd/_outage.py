"""The time from a daemon's end until the next has taken the connection's groups and operations up."""

from collections.abc import Iterator
from time import monotonic
from typing import TYPE_CHECKING

from . import _socket, _wire
from ._errors import DaemonError
from ._operation import Operation
from ._patience import Patience
from ._record import EVERYONE

if TYPE_CHECKING:
    from ._channel import Channel

# A socket that systemd holds accepts while there is no daemon.
_REDIAL_TIMEOUT = 1.0


class Outage:
    def __init__(
        self, channel: "Channel", path: str, cause: str, wait: float, unfinished: set[int], doubtful: set[int]
    ) -> None:
        """Note where each group stands. The last two arguments are those of a parting frame."""
        self._channel, self._path, self._cause, self._wait = channel, path, cause, wait
        self._patience = Patience(wait, longest_turn=_REDIAL_TIMEOUT)
        orderly = channel.groups.keys() - unfinished
        for number, record in channel.groups.items():
            record.ended = record.sent.get(EVERYONE, 0)
            if number in unfinished or number in doubtful:
                record.doubtful = record.sent.copy()
        self._begun = []
        for op in channel.operations.values():
            if begun := op.has_begun(op.group in orderly):
                self._begun.append(op)
            if op.collective and (own := channel.groups.get(op.group)):
                own.ended = min(own.ended, op.collective - 1)
                own.written = max(own.written, op.collective * begun)

    def step(self, closing: str | None) -> str | None:
        """End what cannot go on, and try once to connect. Return why the connection has ended, if it has."""
        with self._channel.lock:
            self._end_operations()
        if closing:
            return closing
        try:
            attached = _socket.attach(self._path, _REDIAL_TIMEOUT)
        except _socket.RefusalError as error:
            return f"{self._cause}, and then {error}"
        except DaemonError:
            return f"{self._cause}, and was not back within {self._wait:g} s" if self._patience.spent() else None
        with self._channel.lock:
            self._end_operations()
            return self._take_up(attached)

    def _end_operations(self) -> None:
        channel, now = self._channel, monotonic()
        while self._begun:
            op = self._begun.pop()
            channel.finish(op, op.failure(DaemonError, f"{self._cause} while this was under way"))
        for op in list(channel.operations.values()):
            if op.number and (op.given_up or op.due <= now):
                op.given_up = op.given_up or _wire.TIMED_OUT
                op.give_up(channel, self._cause)

    def _take_up(self, attached: _socket.Attached) -> str | None:
        channel = self._channel
        channel.adopt(attached)
        if 0 in channel.operations:  # it has been closed meanwhile
            return "the connection was closed"
        pending = list(channel.operations.values())
        channel.memory.share_again(attached.regions, pending)
        for frame in self._replay(pending):
            channel.write(frame)
        for op in pending:
            op.posted, op.copied = True, -1
        return None

    def _replay(self, pending: list[Operation]) -> Iterator[bytes]:
        """A collective that has ended here meanwhile still takes its number."""
        records = {number: record for number, record in self._channel.groups.items() if not record.left}
        posted = {number: record.ended for number, record in records.items()}

        def abstain(group: int, through: int) -> Iterator[bytes]:
            for seq in range(posted[group] + 1, through + 1):
                yield _wire.abstain(group, seq, "it was given up while its daemon restarted")

        for record in self._channel.groups.values():
            yield record.resume()
        for op in pending:
            if op.collective and op.group in records:
                yield from abstain(op.group, op.collective - 1)
                posted[op.group] = op.collective
            yield op.frame
        for number, record in records.items():
            yield from abstain(number, record.sent.get(EVERYONE, 0))
