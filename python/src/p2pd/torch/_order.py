"""When a group's operations start: in the order of the calls, each once its tensors are ready.

A CUDA tensor is ready when the caller's stream has caught up. And since collectives may end in any order, one that
shares memory with an earlier one waits for it, as it would on NCCL's stream. Neither wait holds up the caller.
"""

import bisect
import operator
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


class _Deferred(NamedTuple):
    op: Operation
    timeout: float
    earlier: list[Operation]
    events: list[Any]


class Order:
    """The channel's lock guards it."""

    def __init__(self, channel: Channel) -> None:
        self.channel = channel
        self._deferred: deque[_Deferred] = deque()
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

    def submit(self, op: Operation, timeout: float, pieces: Sequence[Piece], after: list[Operation] | None) -> None:
        """A collective follows those in `after`, and those that have its memory. A send or a receive gives None."""
        events = [piece.ready for piece in pieces if piece.ready and not piece.ready.query()]
        with self.channel.lock:
            earlier = [] if after is None else after + [other for piece in pieces for other in self._claim(piece, op)]
            if earlier or events or self._deferred:
                self._deferred.append(_Deferred(op, timeout, earlier, events))
                if len(self._deferred) == 1:
                    helpers.run(self._start_deferred)
                return
        try:
            self.channel.start(op, timeout)
        except BaseException:
            if not op.number or op.number not in self.channel.operations:
                op.done = True  # so that its claims lapse
            raise

    def cancel(self, op: Operation, code: int = _wire.CANCELLED, reason: str = "") -> None:
        """Do not wait for the end."""
        with self.channel.lock:
            if op.number:
                self.channel.cancel(op, code, reason)
            elif not op.done:
                late = "timed out waiting for its CUDA stream, or for an earlier collective on the same memory"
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
        channel = self.channel
        while True:
            op, timeout, earlier, events = self._deferred[0]
            try:
                for other in earlier:
                    channel.serve(other)
                if error := next((other.error for other in earlier if other.error), None):
                    raise op.failure(type(error), f"an earlier one on the same memory failed: {error}")
                for event in events:
                    event.synchronize()
                channel.start(op, timeout)
                channel.serve_in_background()
            except Exception as error:  # noqa: BLE001 - it becomes the operation's error
                self._fail(op, error if isinstance(error, Error) else op.failure(Error, error))
            with channel.lock:
                if not op.number:
                    op.abstain(channel, str(op.error))  # or the next would be matched with the others' call of this one
                self._deferred.popleft()
                if not self._deferred:
                    return
