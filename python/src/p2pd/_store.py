"""Requests to the daemon's store, and copies into and out of it."""

import json
import os
from collections.abc import Callable, Sequence
from time import monotonic
from typing import Any, NamedTuple, TypeVar

from . import _native
from ._arguments import seconds
from ._channel import Channel
from ._errors import AbortedError, InvalidError, LimitError
from ._operation import Operation, Question
from ._payload import piece_of
from ._piece import Piece

# How often one call begins again because a daemon has restarted under it.
_RESTARTS = 3
# A copy has stalled if the daemon hands over nothing for this many seconds.
_STALLED = 5.0
# A request is slow after this many seconds.
_SLOW = 10.0
_MAX_DESCRIPTION = 1 << 30
_MAX_TEXT = 1 << 16

T = TypeVar("T")


class Errand:
    """One call that concerns a name, with one deadline for all its steps."""

    def __init__(self, channel: Channel, verb: str, name: str, token: str | None, timeout: float | None) -> None:
        self.channel, self.description, self.timeout = channel, f"{verb} {name!r}", seconds(timeout)
        token = os.environ.get("P2PD_TOKEN", "").strip() if token is None else token
        self.name, self.token = _utf8("name", name), _utf8("token", token)
        self._asked: list[Operation] = []
        self._deadline = monotonic() + self.timeout

    def restart(self, timeout: float) -> None:
        """Begin a new wait."""
        self.timeout, self._deadline = timeout, monotonic() + timeout

    def left(self) -> float:
        return max(0.0, self._deadline - monotonic())

    def run(self, op: Operation, meanwhile: Callable[[], None] = lambda: None) -> None:
        """Take one step. Its error names the timeout of the whole call."""
        try:
            self.channel.enter(op)
            op.timeout = self.timeout
            op.start(self.channel.client, self.left())
            meanwhile()
            self.channel.serve(op)
        except BaseException:
            self.channel.withdraw(op)
            raise
        if op.error:
            raise op.error

    def ask(self, action: str, *, when_slow: Callable[[], None] | None = None, **fields: Any) -> tuple[int, Any]:
        """Return the handle that the request may have made, and its result. `when_slow` is called at most once."""
        request = json.dumps(
            {"action": action, "name": self.name, "token": self.token, **fields}, separators=(",", ":")
        )
        if len(request) > _native.MAX_REQUEST:
            return self.ask("uploaded", when_slow=when_slow, upload=self._upload(request))
        op = Question(self.description, _native.Topic.STORE, request)
        self._asked.append(op)

        def note_slowness() -> None:
            self.channel.serve(op, monotonic() + _SLOW)
            if when_slow and not op.done:
                when_slow()

        self.run(op, note_slowness)
        return op.number, op.result

    def _upload(self, request: str) -> int:
        """Copy a request that no frame can hold to the store, and return its handle."""
        if len(request) > _MAX_DESCRIPTION:
            raise LimitError(
                f"{self.description}: the names and shapes take more than 1 GiB: "
                "publish the model in parts, under several names"
            )
        handle, _ = self.ask("upload", size=len(request))
        self.run(Write(self, handle, [Span(0, [piece_of(request.encode(), False)])]))
        return handle

    def release(self) -> None:
        """Give up every handle that a request may have made. It may be repeated."""
        for op in self._asked:
            _native.store_release(self.channel.client, op.number)


class Span(NamedTuple):
    """Arrays that lie end to end in a handle's bytes, or one that is a box in a tensor with these strides."""

    start: int
    pieces: Sequence[Piece]
    strides: tuple[int, ...] = ()


class _Spans:
    """An array of p2pd_span, which is valid while this is held."""

    def __init__(self, spans: Sequence[Span]) -> None:
        self._spans = spans
        self._memory = [(b"".join([piece.pack() for piece in s.pieces]), _native.integers(s.strides)) for s in spans]
        address = _native.address_of
        packed = [
            _native.SPAN.pack(span.start, address(tensors), len(span.pieces), address(strides) if strides else 0)
            for span, (tensors, strides) in zip(spans, self._memory, strict=True)
        ]
        self.arguments = (b"".join(packed), len(packed))

    @property
    def pieces(self) -> Sequence[Piece]:
        return [piece for span in self._spans for piece in span.pieces]


class _Copy(Operation):
    def __init__(self, errand: Errand, handle: int, spans: Sequence[Span]) -> None:
        self._description, self._handle = errand.description, handle
        self.payload = _Spans(spans)

    def describe(self) -> str:
        return self._description


class Write(_Copy):
    """A copy into a draft or an upload."""

    def start(self, client: int, timeout: float) -> None:
        spans = self.payload
        _native.store_write(client, self.number, self._handle, *spans.arguments, timeout)


class Read(_Copy):
    """A copy out of a version."""

    def start(self, client: int, timeout: float) -> None:
        spans = self.payload
        _native.store_read(client, self.number, self._handle, *spans.arguments, timeout, 0)


class WholeRead(_Copy):
    """A copy out of a version that stays in C, so that no signal handler cuts into it unless the daemon stalls."""

    def start(self, client: int, timeout: float) -> None:
        spans = self.payload
        while True:  # after the first time, it only waits
            _native.store_read(client, self.number, self._handle, *spans.arguments, timeout, _STALLED)
            if self.done:
                return


def again(attempt: Callable[[], T]) -> T:
    """Repeat an attempt while a restart is what ends it."""
    for _ in range(_RESTARTS):
        try:
            return attempt()
        except AbortedError:
            pass
    return attempt()


def _utf8(what: str, text: Any) -> str:
    if not isinstance(text, str) or text.encode(errors="replace").decode() != text:
        raise InvalidError(f"{what} must be a string that UTF-8 can hold, not {text!r}")
    if len(text) > _MAX_TEXT:
        raise InvalidError(f"the {what} is too long: it has {len(text)} characters")
    return text
