"""Requests to the daemon's store, and the work area through which a version's bytes pass."""

import collections
import itertools
import json
import os
from collections.abc import Callable, Sequence
from time import monotonic
from typing import Any, NamedTuple, TypeVar

from . import _wire
from ._arguments import seconds
from ._channel import Channel
from ._errors import AbortedError, InvalidError, LimitError, TimeoutError
from ._operation import Operation, Question
from ._patience import Patience
from ._payload import Payload

# A slice stays in cache between this copy and the daemon's, and with several in flight the two copy at once.
_SLICE, _SLICES_IN_FLIGHT = 1 << 20, 4
# How often one call begins again because a daemon has restarted under it.
_RESTARTS = 3
# A copy has stalled if the daemon takes this many seconds for one slice. It looks at the time once in each turn.
_STALLED, _TURN = 5.0, 0.1
# A request is slow after this many seconds.
_SLOW = 10.0
_MAX_DESCRIPTION = 1 << 30
_MAX_TEXT = 1 << 16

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

    def restart(self, timeout: float) -> None:
        """Begin a new wait."""
        self.timeout, self._deadline = timeout, monotonic() + timeout

    def left(self) -> float:
        return max(0.0, self._deadline - monotonic())

    def ask(self, action: str, *, when_slow: Callable[[], None] | None = None, **fields: Any) -> tuple[int, Any]:
        """Return the handle that the request may have made, and its result. `when_slow` is called at most once."""
        request = json.dumps(
            {"action": action, "name": self.name, "token": self.token, **fields}, separators=(",", ":")
        )
        if len(request) > _wire.MAX_META:
            return self.ask("uploaded", when_slow=when_slow, upload=self._upload(request))
        op = _Request(self, lambda number: _wire.store(number, request))
        self._asked.append(op)
        try:
            self.channel.start(op, self.left())
            self.channel.serve(op, monotonic() + _SLOW)
            if when_slow and not op.done:
                when_slow()
            self.channel.serve(op)
        except BaseException:
            self.channel.withdraw(op)
            raise
        if op.error:
            raise op.error
        return op.number, op.result

    def _upload(self, request: str) -> int:
        """Pass a request that no frame can hold through a work area, and return its handle."""
        if len(request) > _MAX_DESCRIPTION:
            raise LimitError(
                f"{self.description}: the names and shapes take more than 1 GiB: "
                "publish the model in parts, under several names"
            )
        handle, _ = self.ask("upload", size=len(request))
        text = Payload(request.encode(), False)
        Copy(self, handle, [Span(0, text.size, text.read)], into_store=True).run()
        return handle

    def release(self) -> None:
        """Give up every handle that a request may have made. It may be repeated."""
        for op in self._asked:
            self.channel.write(_wire.release(op.number))


class Span(NamedTuple):
    """Some of a handle's bytes. `copy` takes each slice in turn: its offset in the span, its length and its address."""

    start: int
    size: int
    copy: Callable[[int, int, int], None]


class _Slice(NamedTuple):
    op: Operation
    span: Span
    offset: int
    length: int
    address: int


class Copy:
    """Passes spans through a work area, into a draft or an upload, or out of a version."""

    def __init__(self, errand: Errand, handle: int, spans: Sequence[Span], into_store: bool) -> None:
        self._errand, self._handle, self._into_store = errand, handle, into_store
        self._unposted = ((span, offset) for span in spans for offset in range(0, span.size, _SLICE))
        self._slots = itertools.cycle(range(0, _SLICE * _SLICES_IN_FLIGHT, _SLICE))
        self._flying = collections.deque[_Slice]()
        self._borrower = _Request(errand, lambda _: b"")
        self.begun = False  # some bytes have been copied out of the store
        self.done = not any(span.size for span in spans)

    def run(self, shield: Callable[[Callable[[], None]], None] = lambda work: work()) -> None:
        """`shield` runs all of the copy at once, unless the daemon stalls. It is then called again."""
        if self.done:
            return
        channel = self._errand.channel
        try:
            with channel.lock:
                self._area = channel.memory.borrow_work_area(self._borrower)
            self._finish(shield)
            self._give_back()
        except BaseException:  # unlike `finally`, this covers an interrupt of _give_back
            self._give_back()
            raise

    def _finish(self, shield: Callable[[Callable[[], None]], None]) -> None:
        while not self.done:
            shield(self._advance)

    def _advance(self) -> None:
        while not self.done:
            for span, offset in itertools.islice(self._unposted, _SLICES_IN_FLIGHT - len(self._flying)):
                self._post(span, offset)
            if not self._flying:
                self.done = True
            elif self._is_answered(self._flying[0].op):
                self._land(self._flying.popleft())
            else:
                return

    def _post(self, span: Span, offset: int) -> None:
        length, slot = min(_SLICE, span.size - offset), next(self._slots)
        address = self._area.address + slot
        if self._into_store:
            span.copy(offset, length, address)
        place = (self._handle, self._area.number, span.start + offset, length, slot)
        op = _Request(self._errand, lambda number: _wire.move(number, *place))
        self._flying.append(_Slice(op, span, offset, length, address))
        self._errand.channel.start(op, self._errand.left())

    def _is_answered(self, op: Operation) -> bool:
        patience = Patience(_STALLED)
        while not op.done and not patience.spent():
            self._errand.channel.serve(op, monotonic() + _TURN)
        return op.done

    def _land(self, part: _Slice) -> None:
        if part.op.error:
            raise part.op.error
        if not self._errand.left():  # the daemon answers too soon for a step's own deadline to pass
            raise part.op.failure(TimeoutError, f"timed out after {self._errand.timeout:g} s while copying")
        if not self._into_store:
            self.begun = True
            part.span.copy(part.offset, part.length, part.address)

    def _give_back(self) -> None:
        channel = self._errand.channel
        for part in self._flying:  # the area's next user must not find the daemon still at it
            channel.withdraw(part.op)
        with channel.lock:
            channel.memory.return_work_area(self._borrower)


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
    if len(text) > _MAX_TEXT:
        raise InvalidError(f"the {what} is too long: it has {len(text)} characters")
    return text
