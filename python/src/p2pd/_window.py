"""Requests to the daemon's store, and the work area through which a version's bytes pass."""

import collections
import json
import os
from collections.abc import Callable
from time import monotonic
from typing import Any, TypeVar

from . import _wire
from ._arguments import seconds
from ._channel import Channel
from ._errors import AbortedError, InvalidError, LimitError, TimeoutError
from ._operation import Operation, Question
from ._payload import Payload

# A slice stays in cache between this copy and the daemon's, and with several in flight the two copy at once.
_SLICE, _SLICES_IN_FLIGHT = 1 << 20, 4
# How often one call begins again because a daemon has restarted under it.
_RESTARTS = 3

T = TypeVar("T")


class _Request(Question):
    """One step of a call. A new daemon can be asked again, since it refuses the handles of the old one."""

    def __init__(self, errand: "Errand", frame: Callable[[int], bytes]) -> None:
        super().__init__(errand.description, frame)
        self._whole_timeout = errand.timeout

    def has_begun(self, orderly: bool) -> bool:
        return False

    def on_done(self, channel: Channel, code: int, text: str) -> None:
        self.timeout = self._whole_timeout
        super().on_done(channel, code, text)


class Errand:
    """One call that concerns a name, with one deadline for all its steps."""

    def __init__(self, channel: Channel, verb: str, name: str, token: str | None, timeout: float | None) -> None:
        self.channel, self.description, self.timeout = channel, f"{verb} {name!r}", seconds(timeout)
        token = os.environ.get("P2PD_TOKEN", "").strip() if token is None else token
        self.name, self.token = _utf8("name", name), _utf8("token", token)
        self._asked: list[_Request] = []
        self._deadline = monotonic() + self.timeout

    def extend(self, least: float) -> None:
        """Begin a new wait, of at least so many seconds."""
        self.timeout = max(self.timeout, least)
        self._deadline = monotonic() + self.timeout

    def left(self) -> float:
        return max(0.0, self._deadline - monotonic())

    def ask(self, action: str, **fields: Any) -> tuple[int, Any]:
        """Return the handle that the request may have made, and its result."""
        request = json.dumps({"action": action, "name": self.name, "token": self.token, **fields})
        if len(request) > _wire.MAX_META:
            raise LimitError(f"{self.description}: the names and shapes take more than 4 MiB: use several names")
        op = _Request(self, lambda number: _wire.store(number, request))
        self._asked.append(op)
        self.channel.run(op, self.left())
        return op.number, op.result

    def release(self) -> None:
        """Give up every handle that a request may have made. It may be repeated."""
        for op in self._asked:
            self.channel.write(_wire.release(op.number))

    def move(self, handle: int, start: int, payload: Payload, into_store: bool) -> None:
        """Pass all of a payload, which lies at `start` in the handle's bytes."""
        channel, flying = self.channel, collections.deque[tuple[Operation, int, int, int]]()
        if not payload.size:
            return
        borrower = _Request(self, lambda _: b"")

        def post(offset: int) -> None:
            length, slot = min(_SLICE, payload.size - offset), offset % (_SLICE * _SLICES_IN_FLIGHT)
            if into_store:
                payload.read(offset, length, area.address + slot)
            op = _Request(self, lambda op: _wire.move(op, handle, area.number, start + offset, length, slot))
            flying.append((op, offset, length, slot))
            channel.start(op, self.left())

        def land() -> None:
            op, offset, length, slot = flying[0]
            channel.serve(op)
            flying.popleft()
            if op.error:
                raise op.error
            if not self.left():  # the daemon answers too soon for a step's own deadline to pass
                raise op.failure(TimeoutError, f"timed out after {self.timeout:g} s while copying")
            if not into_store:
                payload.write(offset, length, area.address + slot)

        def pass_slices() -> None:
            for offset in range(0, payload.size, _SLICE):
                if len(flying) == _SLICES_IN_FLIGHT:
                    land()
                post(offset)
            while flying:
                land()

        def give_back() -> None:
            for op, *_ in flying:  # the area's next user must not find the daemon still at it
                if op.number in channel.operations:
                    channel.serve(op)
            with channel.lock:
                channel.memory.return_work_area(borrower)

        try:
            with channel.lock:
                area = channel.memory.borrow_work_area(borrower)
            pass_slices()
            give_back()
        except BaseException:  # unlike `finally`, this covers an interrupt of give_back
            give_back()
            raise


def again(attempt: Callable[[], T]) -> T:
    """Repeat an attempt while a restart is what ends it."""
    for _ in range(_RESTARTS):
        try:
            return attempt()
        except AbortedError:
            pass
    return attempt()


def _utf8(what: str, text: Any) -> str:
    if not isinstance(text, str) or _wire.as_sent(text) != text:
        raise InvalidError(f"{what} must be a string that UTF-8 can hold, not {text!r}")
    return text
