"""What torch.distributed calls the handle of an operation."""

import contextlib
import math
from collections.abc import Sequence
from datetime import timedelta
from time import monotonic

import torch
import torch.distributed as dist

from .._errors import Error, TimeoutError
from .._native import Code
from .._operation import Operation
from . import _caller, _interrupt
from ._helpers import helpers
from ._order import Order
from ._turns import Turns

_NO_TIMEOUT = timedelta(0)


def seconds_in(timeout: timedelta | float) -> float:
    """PyTorch's bindings take a float for a duration too."""
    return timeout.total_seconds() if isinstance(timeout, timedelta) else timeout


def _unfinished(ops: Sequence[Operation]) -> list[Operation]:
    return [op for op in ops if not op.done]


class Work(dist.Work):
    """Some operations, and the tensors that they write.

    As on Gloo, the group's timeout for a send or a receive runs from the wait, so one may be posted long ahead.
    """

    def __init__(
        self,
        order: Order,
        ops: Sequence[Operation],
        outputs: list[torch.Tensor],
        timeout: float,
        turns: Turns | None = None,
    ) -> None:
        super().__init__()
        self._turns = turns
        self._order, self._ops, self._outputs, self._timeout = order, ops, outputs, timeout
        self._future: torch.futures.Future[list[torch.Tensor]] | None = None

    def wait(self, timeout: timedelta | float | None = _NO_TIMEOUT) -> bool:
        """A timeout given here ends the wait alone. Ctrl-C cancels the operations."""
        if not self._ops:
            return True
        limit = seconds_in(timeout) if timeout and seconds_in(timeout) > 0 else math.inf
        until, due = monotonic() + limit, monotonic() + self._timeout
        order = self._order
        try:
            for op in _unfinished(self._ops):
                self._await(op, until, due, limit)
        except Error:
            raise
        except BaseException:
            self.abort()
            for op in self._ops:
                order.channel.serve(op)
            raise
        self.result()
        return True

    def _await(self, op: Operation, until: float, due: float, limit: float) -> None:
        channel = self._order.channel
        if until == math.inf:
            channel.serve(op, due)
            if not op.done:
                op.timeout = self._timeout
                self._order.cancel(op, Code.TIMED_OUT)
        channel.serve(op, until)
        if channel.ended and not op.done:  # it had yet to start
            self._order.cancel(op)
        if not op.done:
            raise op.failure(TimeoutError, f"still in flight after waiting {limit:g} s")

    def is_completed(self) -> bool:
        return all(op.done for op in self._ops)

    def is_success(self) -> bool:
        return not self.exception()

    def exception(self) -> Error | None:
        return next((op.error for op in self._ops if op.error), None)

    def result(self) -> list[torch.Tensor]:
        if not self.is_completed():
            self.wait()
        if error := self.exception():
            raise error
        return self._outputs

    def synchronize(self) -> None:
        self.wait()

    def source_rank(self) -> int:
        self.wait()
        source = self._ops[0].source if self._ops else None
        return -1 if source is None else source

    _source_rank = source_rank

    def abort(self) -> None:
        for op in self._ops:
            self._order.cancel(op)

    def get_future(self) -> "torch.futures.Future[list[torch.Tensor]]":
        if self._future is None:
            # The reducer attaches no callback, and keeps several buckets in flight.
            turns = None if _caller.is_reducer() else self._turns
            turn = turns.taking(turns.reserve()) if turns else contextlib.nullcontext()
            self._future = _Promise(self._order, self._ops, self._outputs, self._timeout, turn).future
        return self._future


class _Promise:
    """Completes a torch future on a helper thread, because its callbacks run there and may block."""

    def __init__(
        self,
        order: Order,
        ops: Sequence[Operation],
        outputs: list[torch.Tensor],
        timeout: float,
        turn: contextlib.AbstractContextManager[None],
    ) -> None:
        self._order, self._ops, self._turn = order, ops, turn
        devices: list[int | str | torch.device] = list({tensor.device for tensor in outputs if tensor.is_cuda})
        self._ended: torch.futures.Future[None] = torch.futures.Future(devices=devices)

        def outcome(_: object) -> list[torch.Tensor]:
            for op in ops:
                if op.error:
                    raise op.error
            return outputs

        # To C++, a future with set_exception has succeeded, with the exception as its value. One from then has failed.
        self.future = self._ended.then(outcome)
        pending = _unfinished(ops)
        if not pending:
            self._complete()
            return
        _interrupt.cancellers.add(self._cancel)
        for op in pending:
            order.channel.limit(op, timeout)
        self._await_next(pending)

    def _cancel(self) -> None:
        for op in self._ops:
            self._order.cancel(op, reason="interrupted")

    def _await_next(self, pending: list[Operation]) -> None:
        while pending and pending[-1].done:
            pending.pop()
        if pending:
            self._order.channel.when_done(pending.pop(), lambda: self._await_next(pending))
        else:
            helpers.run(self._complete)

    def _complete(self) -> None:
        _interrupt.cancellers.discard(self._cancel)
        with self._turn:
            self._ended.set_result(None)
