"""What each kind of operation says to the daemon, and does when the daemon answers."""

import json
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from . import _errors, _payload, _wire
from ._payload import Payload
from ._record import Record
from ._shm import Region

if TYPE_CHECKING:
    from ._channel import Channel

_ERRORS = {
    _wire.CANCELLED: _errors.CancelledError,
    _wire.TIMED_OUT: _errors.TimeoutError,
    _wire.MISMATCH: _errors.MismatchError,
    _wire.PEER_LOST: _errors.PeerLostError,
    _wire.ABORTED: _errors.AbortedError,
    _wire.REFUSED: _errors.RefusedError,
    _wire.LIMIT: _errors.LimitError,
    _wire.INVALID: _errors.InvalidError,
}
_NONCE_SIZE = 16
_INLINE = (_wire.INLINE, 0, 0)


class Operation:
    """Its handlers run on whichever thread leads the channel, and may run twice for one frame."""

    number = 0
    group = 0
    timeout = 0.0
    due = 0.0
    given_up = 0  # the code with which it was
    done = False
    result: Any = None
    error: _errors.Error | None = None
    own_error: Exception | None = None
    regions: tuple[Region, ...] = ()
    inline_size = 0
    staged = False
    payload: Payload | None = None
    source: int | None = None
    copied = -1
    callbacks: tuple[Callable[[], None], ...] = ()
    # For posting it again: its request, whether the daemon was there to get that, and its number if it is a collective.
    frame = b""
    posted = False
    collective = 0

    def describe(self) -> str:
        raise NotImplementedError

    def request(self, channel: "Channel") -> bytes:
        """Return the frame that starts it. The channel's lock is held."""
        raise NotImplementedError

    def abstain(self, channel: "Channel", reason: str) -> None:
        """Learn that the request may not have been written. The channel's lock is held."""

    def has_begun(self, orderly: bool) -> bool:
        """Tell whether it must fail now that its daemon has gone, which had finished what had begun if `orderly`."""
        return False

    def give_up(self, channel: "Channel", cause: str) -> None:
        """End it, as it was asked to, while there is no daemon."""
        self.on_done(channel, self.given_up, cause)

    def failure(self, kind: type[_errors.Error], cause: object) -> _errors.Error:
        return kind(f"{self.describe()}: {cause}")

    def on_done(self, channel: "Channel", code: int, text: str) -> None:
        error = None
        if own := self.own_error:
            # InvalidError would promise that nothing was consumed.
            kept = isinstance(own, _errors.Error) and not isinstance(own, _errors.InvalidError)
            error = self.failure(type(own) if kept else _errors.Error, _explain(own))  # type: ignore[arg-type]
            error.__cause__ = None if isinstance(own, _errors.Error) else own
        elif code != _wire.OK:
            waited = round(self.timeout, 2) or self.timeout
            late = f"timed out after {waited:g} s" if self.given_up else None  # or else another rank has
            lead = {_wire.CANCELLED: "cancelled", _wire.TIMED_OUT: late}.get(code)
            error = self.failure(_ERRORS.get(code, _errors.Error), ": ".join(filter(None, (lead, text))))
        elif text:
            self.result = json.loads(text)
        channel.finish(self, error)

    def on_frame(self, channel: "Channel", kind: int, buffer: bytes, at: int) -> None:
        raise NotImplementedError

    def release(self, channel: "Channel") -> None:
        """Let go of tensors, now that it has ended. The channel's lock is held."""
        self.payload, self.regions, self.frame = None, (), b""
        if self.staged:
            channel.memory.unstage(self)

    def copy(self, channel: "Channel", ticket: int, move: Callable[[int, int, int], None], *span: int) -> None:
        """Answer a request to copy. If it is acted on twice, the slot may be another chunk's by the second time."""
        if self.copied != ticket:
            move(*span)
            self.copied = ticket
        channel.write(_wire.copied(self.number, ticket))

    def reject(self, channel: "Channel", error: Exception) -> None:
        """Give up for a reason of this client's own, which the other end is told."""
        code = _wire.MISMATCH if isinstance(error, _errors.MismatchError) else _wire.FAILED
        channel.write(_wire.cancel(self.number, code, _explain(error)))
        self.own_error, self.given_up = error, self.given_up or code


def _explain(error: Exception) -> str:
    return str(error) if isinstance(error, _errors.Error) else f"{type(error).__name__}: {error}"


class Question(Operation):
    """An operation that is answered with JSON."""

    def __init__(self, description: str, frame: Callable[[int], bytes]) -> None:
        self._description = description
        self._frame = frame

    def describe(self) -> str:
        return self._description

    def request(self, channel: "Channel") -> bytes:
        return self._frame(self.number)

    def has_begun(self, orderly: bool) -> bool:
        return self.posted


class Join(Operation):
    def __init__(self, name: str, rank: int, size: int, token: str) -> None:
        self._name, self._rank, self._size, self._token = name, rank, size, token
        self._nonce = os.urandom(_NONCE_SIZE)
        self.record: Record | None = None

    def describe(self) -> str:
        return f"join group {self._name!r} as rank {self._rank} of {self._size}"

    def request(self, channel: "Channel") -> bytes:
        return _wire.join(self.number, self._rank, self._size, self._nonce, self._name, self._token)

    def on_done(self, channel: "Channel", code: int, text: str) -> None:
        if code == _wire.OK:
            self.record = Record(self.number, self._name, self._token, self._rank, self._nonce, json.loads(text))
            channel.groups[self.number] = self.record
        super().on_done(channel, code, text)


class Send(Operation):
    def __init__(self, record: Record, dst: int, tag: int, value: Any) -> None:
        self.group, self._record, self._dst, self._tag = record.number, record, dst, tag
        self.payload = Payload(value, False)
        self._meta = self.payload.describe()

    def describe(self) -> str:
        return f"send to rank {self._dst} in group {self._record.name!r}, tag {self._tag}"

    def request(self, channel: "Channel") -> bytes:
        payload = self.payload
        assert payload
        size = payload.size
        if size <= _wire.MAX_TINY:
            place, data = _INLINE, payload.to_bytes()
        elif size <= _wire.MAX_INLINE and channel.inline_bytes + size <= _wire.INLINE_BUDGET:
            place, data, self.inline_size = _INLINE, payload.to_bytes(), size
        else:
            place, data = channel.memory.place(self, payload, _wire.SEND_STAGING), b""
        sent = self._record.sent
        self._seq = seq = sent[self._dst] = sent.get(self._dst, 0) + 1
        return _wire.send(self.number, self.group, self._dst, self._tag, seq, size, place, self._meta, data)

    def give_up(self, channel: "Channel", cause: str) -> None:
        doubtful = self._seq <= self._record.doubtful.get(self._dst, 0)
        super().give_up(channel, f"{cause}, so whether the message arrived is not known" if doubtful else cause)

    def on_frame(self, channel: "Channel", kind: int, buffer: bytes, at: int) -> None:
        assert self.payload
        ticket, offset, length, slot, _ = _wire.parse_stage(buffer, at)
        self.copy(channel, ticket, self.payload.read, offset, length, channel.memory.slot(_wire.SEND_STAGING, slot))


class Recv(Operation):
    def __init__(self, record: Record, src: int, tag: int, out: Any, device: Any) -> None:
        self.group, self._record, self._src, self._tag, self._device = record.number, record, src, tag, device
        self._meta = None
        if out is not None:
            self.payload = Payload(out, True)
            self._meta = self.payload.describe()

    def describe(self) -> str:
        source = "any rank" if self._src == _wire.ANY_SOURCE else f"rank {self._src}"
        return f"receive from {source} in group {self._record.name!r}, tag {self._tag}"

    def request(self, channel: "Channel") -> bytes:
        return _wire.recv(self.number, self.group, self._src, self._tag)

    def has_begun(self, orderly: bool) -> bool:
        return self.source is not None

    def on_frame(self, channel: "Channel", kind: int, buffer: bytes, at: int) -> None:
        if kind == _wire.MATCHED:
            self._matched(channel, *_wire.parse_matched(buffer, at))
            return
        assert self.payload
        if kind == _wire.STAGE:
            ticket, offset, length, slot, _ = _wire.parse_stage(buffer, at)
            address = channel.memory.slot(_wire.RECV_STAGING, slot)
            self.copy(channel, ticket, self.payload.write, offset, length, address)
        else:
            self._deliver(channel, self.payload)

    def _matched(self, channel: "Channel", source: int, seq: int, size: int, meta: bytes, data: bytes | None) -> None:
        self.source, matched = source, self._record.matched
        if seq > matched.get(source, 0):
            matched[source] = seq
        payload = self.payload
        if payload is None:
            payload = self.payload = _payload.allocate(meta, self._device)
        elif meta != self._meta:
            payload.fit(meta)
        if payload.size != size:
            raise _errors.Error(f"the message describes {payload.size} bytes, but has {size}")
        if data is None:
            with channel.lock:
                channel.write(_wire.accept(self.number, channel.memory.place(self, payload, _wire.RECV_STAGING)))
        else:
            payload.fill(data)
            self._deliver(channel, payload)

    def _deliver(self, channel: "Channel", payload: Payload) -> None:
        self.result = payload.value
        channel.write(_wire.delivered(self.number))
        channel.finish(self, None)
