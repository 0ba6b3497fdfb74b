"""When a group's operations start: in the order of the calls, each once its tensors are ready.

Since collectives may end in any order, one that shares memory with an earlier one waits for it, as it would on NCCL's
stream. libp2pd waits for CUDA streams itself, but a call that also needs PyTorch's kernels waits for them here.
Neither wait holds up the caller.
"""

import os
import threading
from collections import deque
from collections.abc import Callable, Sequence
from time import monotonic
from typing import Any, NamedTuple

import torch

from .. import _cuda
from .._channel import Channel
from .._errors import Error, restated
from .._native import Code
from .._operation import Operation
from .._piece import Piece
from .._record import Record
from ._claims import Claims, Span
from ._continuation import Continuation
from ._helpers import helpers

_NOT_STARTED = "it was waiting for its CUDA stream, or for an earlier collective"
# How often a helper looks at a CUDA event. Waiting in the driver would ignore deadlines and cancellations.
_EVENT_POLL = 0.0005

# The operations on GPUs that no order has started yet. Their copies would queue behind a stream that was held now, and
# what that stream waits for may need them.
_unstarted_on_gpu: set[Operation] = set()

futures_on_gpu: set[object] = set()
"""One entry for each future of CUDA operations whose callbacks have not ended, and so may start more.

No stream is held meanwhile. Callbacks run at a different moment on each rank, so two ranks could each have an
operation's copies queued behind a stream that waits for the other's.
"""


def _may_start_more_on_gpu() -> bool:
    """A callback adds what it starts before it ends, so the futures are looked at first."""
    return bool(futures_on_gpu) or not all(op.done for op in _unstarted_on_gpu.copy())


class Part(NamedTuple):
    """One operation of a call."""

    op: Operation
    # The memory that it uses, and the CUDA events before which the data is not there.
    spans: Sequence[Span] = ()
    events: Sequence[Any] = ()
    # Makes its input, once the earlier users of that memory have ended.
    prepare: Callable[[], None] | None = None
    # Where those events, `prepare` and a continuation use a GPU.
    device: torch.device | None = None

    @property
    def is_on_gpu(self) -> bool:
        return bool(self.op.gpu or self.device)


def part_of(op: Operation, pieces: Sequence[Piece]) -> Part:
    spans = [piece.bounds() for piece in pieces if piece.entry[3]]
    return Part(op, spans)


class _Deferred(NamedTuple):
    part: Part
    timeout: float
    earlier: list[Operation]
    # The operation that must succeed for this one to count at all.
    header: Operation | None = None


class Order:
    """The order of one group's collectives, or with no claims, of its sends and receives.

    Callers only append to the deferred operations. One helper at a time starts them, and removes each afterwards.
    So callers need no lock, which an interrupt could leave held.
    """

    def __init__(self, channel: Channel, record: Record, claims: Claims | None) -> None:
        self.channel, self.record = channel, record
        self._is_of_collectives = claims is not None
        self._claims = claims or Claims()
        self._deferred: deque[_Deferred] = deque()
        self._starting = threading.Lock()  # only helpers take it, and no signal interrupts those
        self._may_hold = os.environ.get("P2PD_BLOCKING_WAIT", "") in ("", "0")
        self._held: set[Operation] = set()

    def is_clear(self) -> bool:
        """Tell whether an operation on the CPU can start at once, whatever its tensors."""
        return not self._deferred and self._claims.all_ended()

    def submit(self, parts: Sequence[Part], timeout: float, after: Sequence[Operation] = ()) -> None:
        """Take all the operations of one call, or none. If there are several, the first is their header.

        A collective follows those in `after`, and those that have its memory.
        """
        for part in parts:
            self.channel.enter(part.op)
        first, *rest = parts
        earlier = [*after, *self._claim(first)]
        if not (rest or earlier or first.events or first.prepare or self._deferred):
            self.channel.start(first.op, timeout)
            return

        entries = [_Deferred(first, timeout, earlier)]
        entries += [_Deferred(part, timeout, self._claim(part), first.op) for part in rest]
        _unstarted_on_gpu.update(part.op for part in parts if part.is_on_gpu)
        self._deferred.extend(entries)
        self._wake()

    def hold_stream(self, op: Operation, timeout: float) -> bool:
        """Have this thread's CUDA stream wait for an operation in the place of the host, and tell whether it does."""
        if not self._may_hold or op.done or _may_start_more_on_gpu():
            return False
        self.channel.limit(op, timeout)
        if not self.channel.hold_stream(op):
            return False
        self._held.add(op)
        self.channel.when_done(op, lambda: self._held.discard(op))
        return True

    def held(self) -> list[Operation]:
        """Return the operations that have been waited for, but only by a stream so far."""
        return [op for op in self._held.copy() if not op.done]

    def has_taken(self, op: Operation) -> bool:
        """Tell whether a collective has its place in the order. It has its number before it leaves the queue."""
        return self._is_deferred(op) or bool(op.collective)

    def abstain(self, stand_in: Operation, reason: str) -> None:
        """Use up the next place in the order with a collective that never starts."""
        self.channel.enter(stand_in)
        self.channel.fail(stand_in, Error(reason))
        if self._deferred:
            self._deferred.append(_Deferred(Part(stand_in), 0.0, []))
            self._wake()
        else:
            self._count(stand_in)

    def cancel(self, op: Operation, code: Code = Code.CANCELLED, reason: str = "") -> None:
        """Do not wait for the end."""
        self._wake()  # an interrupt may have kept `submit` from that
        if isinstance(op, Continuation) and not op.may_cancel():
            return
        if code == Code.TIMED_OUT and self._is_deferred(op):
            reason = _NOT_STARTED
        self.channel.enter(op)
        self.channel.cancel(op, code, reason)

    def unfinished(self) -> list[Operation]:
        """Return the collectives that have not ended, and any operation that has not started or holds a stream."""
        ops = [entry.part.op for entry in self._deferred.copy()] + self._claims.holders(self) + self.held()
        return [op for op in ops if not op.done]

    def when_all_done(self, ops: Sequence[Operation], callback: Callable[[], None]) -> None:
        """Call back once: on the client's thread, or at once if they have ended."""
        self._await_next(list(ops), callback)

    def _await_next(self, pending: list[Operation], callback: Callable[[], None]) -> None:
        while pending and pending[-1].done:
            pending.pop()
        if pending:
            self.channel.when_done(pending.pop(), lambda: self._await_next(pending, callback))
        else:
            callback()

    def _claim(self, part: Part) -> list[Operation]:
        return self._claims.take(part.spans, part.op, self) if self._is_of_collectives else []

    def _is_deferred(self, op: Operation) -> bool:
        return any(entry.part.op is op for entry in self._deferred.copy())

    def _wake(self) -> None:
        if self._deferred and not self._starting.locked():
            helpers.run(self._start_deferred)

    def _start_deferred(self) -> None:
        # It looks again after letting go, for what was appended by a caller who saw the lock still held.
        while self._deferred and self._starting.acquire(blocking=False):
            try:
                self._start_each()
            finally:
                self._starting.release()

    def _start_each(self) -> None:
        while self._deferred:
            self._start_in_turn(self._deferred[0])
            _unstarted_on_gpu.discard(self._deferred.popleft().part.op)

    def _start_in_turn(self, entry: _Deferred) -> None:
        """Start an operation or fail it. A header fails on all ranks or on none, and then the rest do not count."""
        channel, op = self.channel, entry.part.op
        if entry.header:
            channel.serve(entry.header)
            if entry.header.error:
                channel.fail(op, entry.header.error)
                return

        try:
            with _cuda.background(entry.part.device):
                self._start(entry)
        except Exception as error:  # noqa: BLE001 - it becomes the operation's error
            channel.fail(op, error if isinstance(error, Error) else op.failure(Error, error))
        if not isinstance(op, Continuation):
            self._count(op)

    def _start(self, entry: _Deferred) -> None:
        op = entry.part.op
        for other in entry.earlier:
            self.channel.serve(other)
        error = next((other.error for other in entry.earlier if other.error), None)
        if error:
            raise restated(error, f"{op.describe()}: an earlier one on the same memory failed: {error}")
        for event in entry.part.events:
            while not (op.done or event.query()):
                self.channel.serve(op, monotonic() + _EVENT_POLL)

        if isinstance(op, Continuation):
            op.begin(self.channel, entry.timeout)
            return
        if entry.part.prepare and not op.done:
            entry.part.prepare()
        self.channel.start(op, entry.timeout)

    def _count(self, op: Operation) -> None:
        """Give a number to a collective that never started, or the next would be matched with the others' of this."""
        if self._is_of_collectives and not op.collective:
            self.channel.abstain(self.record, str(op.error), op)
