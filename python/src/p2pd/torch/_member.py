"""A rank's part in one process group: starting operations, and leaving."""

import logging
import os
import weakref
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

from torch import Tensor
from torch._C import _distributed_c10d as c10d
from torch._C._distributed_c10d import Store

from .._call import BARRIER, BROADCAST, Call
from .._collective import Collective
from .._counting import Attempt, current, reason_of
from .._errors import InvalidError
from .._group import Group
from .._operation import Operation
from .._payload import piece_of
from . import _interrupt
from ._helpers import helpers
from ._meeting import Meeting
from ._order import Order, Part, part_of
from ._placement import form
from ._turns import Turns
from ._work import Work, seconds_in

NAME, DEVICES = "p2pd", ["cpu", "cuda"]
# How long an exit waits for futures' callbacks. A thread that is still in torch's C++ afterwards aborts the process.
_EXIT_PATIENCE = 5.0
# How long an interrupted call waits for the callbacks that come before it. After that, the group stops.
_TURN_PATIENCE = 1.0

# C++ does not keep the Python half of a backend alive in every release.
_members: set["Member"] = set()


def widest_group() -> Group:
    if not _members:
        raise InvalidError("this process has no p2pd group: call init_process_group first")
    return max((member._group for member in _members.copy()), key=lambda group: group.size)


def only(items: Sequence[Any]) -> Any:
    if len(items) != 1:
        raise InvalidError(f"p2pd takes one tensor for each rank, not {len(items)}")
    return items[0]


def awaited(tensor: Any) -> Any:
    """Return the result of a functional collective once it is there, and any other tensor as it is."""
    return tensor.trigger_wait() if type(tensor) is not Tensor and hasattr(tensor, "trigger_wait") else tensor


def bare(tensor: Tensor) -> Tensor:
    """Return an alias that autograd does not watch. Scripts rely on a collective's writes going unnoticed."""
    return tensor.data


class Member:
    _warned_of_shared_hosts = False

    def _take_part(self, store: Store, rank: int, size: int, timeout: timedelta, name: str) -> None:
        self._timeout = timeout.total_seconds()
        self._group, self._shares_hosts = form(Meeting(store, rank, size, self._timeout), name)
        self._channel, self._record = self._group._channel, self._group._record
        # Sends and receives never wait for a collective, which may itself need the peer to have had them.
        self._order, self._transfer_order = Order(self._channel, self._record), Order(self._channel, None)
        self._turns = Turns()
        self._ended = Work(self._order, [], [], self._timeout)
        self._launched = 0
        self._batch: list[Operation] | None = None
        _members.add(self)
        _interrupt.watch()

    def getBackendName(self) -> str:
        return NAME

    def start_coalescing(self, _device: object = None) -> None:
        """Operations start at once regardless, since none holds up another. They are only gathered into one handle."""
        self._batch = []

    def end_coalescing(self, _device: object = None) -> Work:
        ops, self._batch = self._batch or [], None
        return Work(self._order, ops, [], self._timeout)

    @property
    def options(self) -> Any:
        return c10d.Backend.Options(NAME, timedelta(seconds=self._timeout))

    def set_timeout(self, timeout: timedelta | float) -> None:
        self._timeout = seconds_in(timeout)

    _set_default_timeout = set_timeout

    def shutdown(self) -> None:
        """Let the collectives that were called end, and leave."""
        try:
            self._drain()
        finally:
            self.abort()

    def abort(self) -> None:
        for op in self._order.unfinished() + self._transfer_order.unfinished():
            self._order.cancel(op, reason="the group was closed")
        self._group.close()
        self._group._owner = None  # the connection goes with its last group, though torch may keep this object
        _members.discard(self)

    def _get_sequence_number_for_group(self) -> int:
        return self._launched

    def _set_sequence_number_for_group(self) -> None:
        """Every rank counts from 0 already."""

    def _timeout_of(self, opts: Any) -> float:
        """Python's callers leave a timeout negative to mean the group's, and those in C++ leave it zero."""
        seconds: float = opts.timeout.total_seconds()
        return seconds if seconds > 0 else self._timeout

    def _launch(self, calls: Sequence[Call], outputs: list[Tensor], opts: Any, last: bool = False) -> Work:
        """Start a call's collectives, and wait if the caller asked to. `last` makes them follow all before them."""
        if len(calls) != 1:
            calls = [self._header(len(calls)), *calls]
        return self._launch_parts([self._part(call) for call in calls], outputs, opts, last)

    def _launch_parts(self, parts: Sequence[Part], outputs: list[Tensor], opts: Any, last: bool = False) -> Work:
        order, timeout = self._order, self._timeout_of(opts)
        waits = not getattr(opts, "asyncOp", True)
        self._turns.await_earlier(timeout)
        self._launched += 1

        ops = current.attempt.ops = tuple(part.op for part in parts)
        if any(part.events for part in parts):
            self._warn_of_shared_hosts()
        elif waits and len(ops) == 1 and order.is_clear():
            self._channel.run(ops[0], timeout)
            return Work(order, (), outputs, timeout)

        order.submit(parts, timeout, order.unfinished() if last else ())
        if waits:
            Work(order, ops, outputs, timeout).wait()
        return self._hand_over(ops, outputs, timeout, self._turns)

    def _header(self, count: int) -> Call:
        """Return a collective on which ranks agree only if their calls have as many parts.

        The parts count only once it has succeeded. So a rank that refuses the call need not know how many there are.
        """
        filler = piece_of(bytearray(count), True).labelled("coalesced calls")
        return self._group._call(BROADCAST, filler, filler).whole()

    def _part(self, call: Call) -> Part:
        call.out = None  # so that an operation which has ended holds no tensor
        pieces = call.source.parts()
        if call.target is not call.source:
            pieces = (*pieces, *call.target.parts())
        return part_of(Collective(self._record, call), pieces)

    def _give_up(self, attempt: Attempt, error: BaseException) -> None:
        """End a collective call that is raising, and see that it has counted."""
        for op in attempt.ops:
            self._order.cancel(op)
        for op in attempt.ops:
            self._channel.serve(op)

        taken = bool(attempt.ops) and self._order.has_taken(attempt.ops[0])
        if not taken:
            self._turns.await_earlier(self._timeout if isinstance(error, InvalidError) else _TURN_PATIENCE)
            stand_in = Collective(self._record, self._group._call(BARRIER, None, None))
            self._order.abstain(stand_in, reason_of(error))

    def _hand_over(self, ops: Sequence[Operation], outputs: list[Tensor], timeout: float, turns: Turns | None) -> Work:
        if self._batch is not None:
            self._batch += ops
        return Work(self._order, ops, outputs, timeout, turns)

    def _drain(self) -> None:
        self._turns.await_earlier(self._timeout)
        for op in self._order.unfinished():
            self._order.channel.serve(op)

    def _warn_of_shared_hosts(self) -> None:
        if self._shares_hosts and self._group.rank == 0 and not Member._warned_of_shared_hosts:
            Member._warned_of_shared_hosts = True
            logging.getLogger("p2pd").warning(
                "p2pd: group %r has CUDA tensors and several ranks on one machine, whose data goes through host "
                "memory and not over NVLink. Use NCCL within a node, and new_group(backend='p2pd') between nodes.",
                self._group.name,
            )


def _leave_all() -> None:
    members = list(_members)
    for member in members:
        member.abort()
    for member in members:
        member._order.channel.stop()
    helpers.await_idle(_EXIT_PATIENCE)


weakref.finalize(Member, _leave_all)  # at exit, just before the connections close
os.register_at_fork(after_in_child=_members.clear)
