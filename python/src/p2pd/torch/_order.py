"""When a group's operations start: in the order of the calls, each once its tensors are ready.

A CUDA tensor is ready when the caller's stream has caught up. And since collectives may end in any order, one that
shares memory with an earlier one waits for it, as it would on NCCL's stream. Neither wait holds up the caller.
"""

import bisect
import operator
import threading
from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

from .. import _wire
from .._channel import Channel
from .._errors import CancelledError, Error, TimeoutError
from .._operation import Operation
from .._piece import Piece
from ._helpers import helpers

_FEW_CLAIMS = 16


class _Claim(NamedTuple):
    start: int
    end: int
    op: Operation


class Part(NamedTuple):
    """An operation, and the memory that it uses."""

    op: Operation
    pieces: Sequence[Piece]


class _Deferred(NamedTuple):
    op: Operation
    timeout: float
    earlier: list[Operation]
    events: list[Any]
    # The operation that must succeed for this one to count at all.
    header: Operation | None = None


class Order:
    """The channel's lock guards it."""

    def __init__(self, channel: Channel) -> None:
        self.channel = channel
        self._deferred: deque[_Deferred] = deque()
        self._starting = threading.Lock()  # held by the one helper that starts them
        # Sorted and disjoint: an operation takes over the claims that it overlaps, since it ends after them.
        self._claims: list[_Claim] = []
        self._prune_at = _FEW_CLAIMS

    def is_clear(self) -> bool:
        """Tell whether an operation on the CPU can start at once, whatever its tensors."""
        if self._claims:
            with self.channel.lock:
                self._drop_last_claims()
        return not (self._claims or self._deferred)

    def _drop_last_claims(self) -> None:
        while self._claims and self._claims[-1].op.done:
            self._claims.pop()

    def submit(self, parts: Sequence[Part], timeout: float, after: list[Operation] | None) -> None:
        """Take all the operations of one call, or none. If there are several, the first is their header.

        A collective follows those in `after`, and those that have its memory. A send or a receive gives None.
        """
        first = parts[0].op
        events = [[piece.ready for piece in part.pieces if piece.ready and not piece.ready.query()] for part in parts]
        with self.channel.lock:
            entries = [
                _Deferred(part.op, timeout, self._follows(part, after), waits, None if part.op is first else first)
                for part, waits in zip(parts, events, strict=True)
            ]
            if len(entries) > 1 or entries[0].earlier or entries[0].events or self._deferred:
                self._defer(entries)
                return
        self.channel.start(first, timeout)

    def _follows(self, part: Part, after: list[Operation] | None) -> list[Operation]:
        if after is None:
            return []
        return after + [other for piece in part.pieces for other in self._claim(piece, part.op)]

    def _defer(self, entries: list[_Deferred]) -> None:
        # The helper comes first, or an interrupt could leave entries that nobody starts. It waits for the lock.
        if not self._deferred:
            helpers.run(self._start_deferred)
        self._deferred += entries

    def has_taken(self, op: Operation) -> bool:
        """Tell whether a collective has its place in the order."""
        with self.channel.lock:
            return bool(op.collective) or op in map(operator.attrgetter("op"), self._deferred)

    def abstain(self, stand_in: Operation, reason: str) -> None:
        """Use up the next place in the order with a collective that never starts."""
        with self.channel.lock:
            self._fail(stand_in, Error(reason))
            if self._deferred:
                self._defer([_Deferred(stand_in, 0.0, [], [])])
            else:
                stand_in.abstain(self.channel, reason)

    def cancel(self, op: Operation, code: int = _wire.CANCELLED, reason: str = "") -> None:
        """Do not wait for the end."""
        with self.channel.lock:
            if self.channel.operations.get(op.number) is op:
                self.channel.cancel(op, code, reason)
            elif not op.done:
                late = "timed out waiting for its CUDA stream, or for an earlier collective"
                kind, cause = (TimeoutError, late) if code == _wire.TIMED_OUT else (CancelledError, "cancelled")
                self._fail(op, op.failure(kind, cause))

    def unfinished(self) -> list[Operation]:
        """Return the operations that have not started, and the collectives that have not ended."""
        with self.channel.lock:
            ops = [claim.op for claim in self._claims] + [deferred.op for deferred in self._deferred]
        return [op for op in ops if not op.done]

    def _fail(self, op: Operation, error: Error) -> None:
        """End one that never started. The connection may have ended, and with it the thread that calls back."""
        with self.channel.lock:
            if not op.done:
                callbacks, op.callbacks = op.callbacks, ()
                self.channel.finish(op, error)
                for callback in callbacks:
                    callback()

    def _claim(self, piece: Piece, op: Operation) -> list[Operation]:
        """Return the unfinished operations that had some of the piece's memory."""
        if not piece.entry[3]:
            return []
        if len(self._claims) > self._prune_at:
            self._claims = [claim for claim in self._claims if not claim.op.done]
            self._prune_at = 2 * len(self._claims) + _FEW_CLAIMS
        claims, (start, end) = self._claims, piece.bounds()
        first = bisect.bisect_right(claims, start, key=operator.itemgetter(1))
        last = bisect.bisect_left(claims, end, key=operator.itemgetter(0))
        live = [claim for claim in claims[first:last] if not claim.op.done]
        if live:
            start, end = min(start, live[0].start), max(end, live[-1].end)
        claims[first:last] = [_Claim(start, end, op)]
        return [claim.op for claim in live if claim.op is not op]

    def _start_deferred(self) -> None:
        with self._starting:
            self._start_in_turn()

    def _start_in_turn(self) -> None:
        channel = self.channel
        with channel.lock:
            entry = self._deferred[0] if self._deferred else None
        while entry:
            counts = self._start(entry)
            with channel.lock:
                if counts and not entry.op.collective:
                    # Or the next would be matched with the others' call of this one.
                    entry.op.abstain(channel, str(entry.op.error))
                self._deferred.popleft()
                entry = self._deferred[0] if self._deferred else None

    def _start(self, entry: _Deferred) -> bool:
        """Start an operation or fail it, and return whether it counts. A header fails on all ranks or on none."""
        channel, op = self.channel, entry.op
        if entry.header:
            channel.serve(entry.header)
            if entry.header.error:
                self._fail(op, entry.header.error)
                return False
        try:
            self._await_inputs(entry)
            channel.start(op, entry.timeout)
            channel.serve_in_background()
        except Exception as error:  # noqa: BLE001 - it becomes the operation's error
            self._fail(op, error if isinstance(error, Error) else op.failure(Error, error))
        return True

    def _await_inputs(self, entry: _Deferred) -> None:
        for other in entry.earlier:
            self.channel.serve(other)
        error = next((other.error for other in entry.earlier if other.error), None)
        if error:
            raise entry.op.failure(type(error), f"an earlier one on the same memory failed: {error}")
        for event in entry.events:
            event.synchronize()
