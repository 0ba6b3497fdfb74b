"""Lanes, which keep several of DDP's buckets in flight under a communication hook.

A hook takes the future of a collective and attaches callbacks, which may start further collectives, as PowerSGD's do.
Nobody can know beforehand whether they will. In the group's one order, the next bucket would so have to wait for them.

Instead, whatever follows a hook's first future is matched in a lane: another group of the same ranks, with an order of
its own. The bucket's index picks the lane, so it is the same on every rank. A callback runs on a helper thread, or
inside the hook if its future has ended already, and either way its collectives go to that lane.
"""

import contextlib
import functools
import threading
import weakref
from collections.abc import Iterator
from time import monotonic
from typing import NamedTuple

from .._errors import AbortedError, restated, use_global_rank
from .._group import Group
from .._operation import Join
from .._record import Record
from .._torch_internals import GradBucket
from . import _caller, _interrupt
from ._claims import Claims
from ._order import Order
from ._turns import Turn, Turns

LANES = 4
"""How many buckets can have the collectives of their callbacks in flight. Each lane in use is a group in the daemon."""

# How often a rank that waits for a lane to form looks whether the others are still there.
_JOIN_POLL = 0.1


class Lane(NamedTuple):
    number: int
    turns: Turns


class _ThisThread(threading.local):
    lane: Lane | None = None
    # If the thread got its lane in a hook, it has it only for as long as it is in the hook of this bucket.
    bucket: "weakref.ref[GradBucket] | None" = None


this_thread = _ThisThread()


def current() -> Lane | None:
    """Return the lane of a collective that this thread calls now, or None for the group's own order."""
    if this_thread.lane and this_thread.bucket:
        bucket = this_thread.bucket()
        if bucket is None or bucket is not _caller.bucket_of_hook():
            this_thread.lane = None
    return this_thread.lane


@contextlib.contextmanager
def running_callbacks(lane: Lane, turn: Turn) -> Iterator[None]:
    """Complete a future inside this. One that has ended already is completed in the hook that takes it."""
    outer = this_thread.bucket, this_thread.lane
    this_thread.bucket, this_thread.lane = None, lane
    try:
        with lane.turns.taking(turn):
            yield
    finally:
        this_thread.bucket, this_thread.lane = outer


class Lanes:
    """One group's lanes. Each is joined when a collective first needs it, which happens on every rank alike."""

    def __init__(self, group: Group, claims: Claims) -> None:
        self._group, self._claims = group, claims
        self._lanes = [Lane(number, Turns()) for number in range(LANES)]
        self._orders: dict[int, Order] = {}
        self._failure: str | None = None

    def for_future(self) -> Lane | None:
        """Return the lane for the callbacks of a future that this thread takes now. In a hook, it enters that too."""
        bucket = None if current() else _caller.bucket_of_hook()
        if bucket is not None:
            this_thread.bucket = weakref.ref(bucket)
            this_thread.lane = self._lanes[bucket.index() % LANES]
        return this_thread.lane

    def order_of(self, lane: Lane, timeout: float) -> Order:
        """The lane may be another group's, when a hook uses several. Its turns then order the calls here too."""
        if lane.number not in self._orders:
            self._orders[lane.number] = Order(self._group._channel, self._join(lane.number, timeout), self._claims)
        return self._orders[lane.number]

    def drain(self, timeout: float) -> None:
        for lane in self._lanes:
            lane.turns.await_earlier(timeout)
        for order in self._orders.copy().values():
            for op in order.unfinished():
                order.channel.serve(op)

    def close(self) -> None:
        self._failure = "the group was closed"
        for order in self._orders.copy().values():
            for op in order.unfinished():
                order.cancel(op, reason=self._failure)
            order.channel.leave(order.record)

    def _join(self, number: int, timeout: float) -> Record:
        group, channel = self._group, self._group._channel
        op = Join(f"{group.name}-lane{number}", group.rank, group.size, group._record.token, group._record.label)
        if self._failure:
            raise op.failure(AbortedError, self._failure)

        cancel = functools.partial(channel.cancel, op, reason="interrupted")
        try:
            channel.start(op, timeout)
            _interrupt.cancellers.add(cancel)
            return self._await_others(op)
        except BaseException as error:
            use_global_rank(error, group._record.global_ranks)
            self._failure = str(error) or "it was interrupted"
            channel.abandon(op.number)
            raise
        finally:
            _interrupt.cancellers.discard(cancel)

    def _await_others(self, op: Join) -> Record:
        """A join would wait for a rank that has died, since another process might take its place."""
        record = self._group._record
        while not op.done:
            gone = record.first_gone()
            self._group._channel.serve(op, monotonic() + _JOIN_POLL)
            if self._failure:
                raise op.failure(AbortedError, self._failure)
            if gone and not op.done:
                raise restated(gone, f'{op.describe()}: {gone} (on node "{gone.node}")')
        if op.error:
            raise op.error
        joined: Record = op.result
        joined.global_ranks = record.global_ranks
        return joined
