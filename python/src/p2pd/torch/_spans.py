"""Spans in torch.profiler for the time in which operations are in flight."""

import contextlib
import queue
from collections.abc import Sequence

import torch

from .. import _torch_internals
from .._modes import unobserved
from .._operation import Operation
from ._order import Order

# The client's thread may be held up by a program's own callback. The span then ends late, and the caller goes on.
_PATIENCE = 1.0


class ProfilerSpan:
    """It ends on the client's thread, which makes the profiler show it as asynchronous, like Gloo's."""

    @unobserved
    def __init__(self, name: str) -> None:
        self._end: torch.futures.Future[None] | None = torch.futures.Future()
        self._ended: queue.SimpleQueue[None] = queue.SimpleQueue()
        _torch_internals.record_until(f"p2pd:{name}", self._end)

    def end_with(self, order: Order, ops: Sequence[Operation]) -> None:
        order.when_all_done(ops, self._finish)

    def await_end(self) -> None:
        """Call this once the operations have ended, since the caller may stop the profiler next."""
        if self._end is not None:
            with contextlib.suppress(queue.Empty):
                self._ended.get(timeout=_PATIENCE)

    def _finish(self) -> None:
        # A profiler that has stopped has freed the record, into which the end would be written.
        if self._end is not None and _torch_internals.is_any_thread_profiled():
            self._end.set_result(None)
        self._end = None
        self._ended.put(None)
