"""The rest of a call that cannot be done until its first collective has ended."""

from collections.abc import Callable

import torch

from .. import _cuda
from .._call import Call
from .._channel import Channel
from .._collective import Collective
from .._errors import Error
from .._operation import Operation
from .._record import Record
from ._helpers import helpers


class Continuation(Collective):
    """Stands for that rest among the call's operations. It is never started, but is ended from here.

    `second` makes a collective that takes the next place in the order, and uses only memory of its own.
    `finish` then writes the caller's tensors. Both may use `device`.
    """

    def __init__(
        self,
        record: Record,
        like: Call,
        second: Callable[[], Call] | None,
        finish: Callable[[], None],
        device: torch.device | None,
    ) -> None:
        super().__init__(record, like)
        self._group_record, self._device = record, device
        self._steps = [(second, finish)]  # taken when they begin, so that they hold no tensor afterwards
        self._winner: dict[None, str] = {}

    def may_cancel(self) -> bool:
        """Keep it from writing, unless it has begun to."""
        return self._winner.setdefault(None, "cancel") == "cancel"

    def begin(self, channel: Channel, timeout: float) -> None:
        """Start the second collective even if this was cancelled, since the other ranks go on to it."""
        second, finish = self._steps.pop()
        op = None
        if second:
            try:
                op = Collective(self._group_record, second())
            except Exception as error:
                channel.abstain(self._group_record, str(error))
                raise
            channel.start(op, timeout)
        helpers.run(lambda: self._end(channel, op, finish))

    def _end(self, channel: Channel, op: Operation | None, finish: Callable[[], None]) -> None:
        error = None
        if op:
            channel.serve(op)
            error = op.error
        if not (error or self.done) and self._winner.setdefault(None, "finish") == "finish":
            try:
                with _cuda.background(self._device):
                    finish()
            except Exception as cause:  # noqa: BLE001 - it becomes the call's error
                error = self.failure(Error, cause)
        if error or self._winner.get(None) == "finish":
            channel.fail(self, error)
