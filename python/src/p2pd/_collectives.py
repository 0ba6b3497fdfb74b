"""The collectives of a group."""

from collections.abc import Sequence
from typing import Any

from . import _call
from ._arguments import DEFAULT_TIMEOUT
from ._call import Call
from ._counting import counted
from ._future import Future

Counts = Sequence[int] | None
Seconds = float | None


class Collectives:
    """All ranks must start the same collectives in the same order. Each returns the tensor that it wrote, if any.

    `out` and `tensor` have one dtype and may overlap in any way; their shapes do not matter. Counts are in elements,
    one for each rank, and without them the blocks are equal. `op` is sum, avg, prod, min, max, band, bor or bxor.
    Each has a twin, with an i in front, that returns a future.

    A call that raises on one rank still counts, and fails on the others unless it had finished.
    """

    def _call(self, kind: int, out: Any, tensor: Any, root: int = 0) -> Call:
        raise NotImplementedError

    def _run_collective(self, call: Call, timeout: Seconds) -> Any:
        raise NotImplementedError

    def _start_collective(self, call: Call, timeout: Seconds) -> Future[Any]:
        raise NotImplementedError

    def _reduction(self, kind: int, tensor: Any, op: str, out: Any, root: int = 0) -> Call:
        return self._call(kind, tensor if out is None else out, tensor, root).reducing(op).whole()

    @counted
    def barrier(self, *, timeout: Seconds = DEFAULT_TIMEOUT) -> None:
        """Return once every rank has called it."""
        self._run_collective(self._call(_call.BARRIER, None, None), timeout)

    @counted
    def ibarrier(self, *, timeout: Seconds = DEFAULT_TIMEOUT) -> Future[None]:
        """Start a `barrier`."""
        return self._start_collective(self._call(_call.BARRIER, None, None), timeout)

    @counted
    def all_reduce(self, tensor: Any, op: str = "sum", *, out: Any = None, timeout: Seconds = DEFAULT_TIMEOUT) -> Any:
        """Give every rank the reduction of all ranks' tensors, in place unless `out` is given."""
        return self._run_collective(self._reduction(_call.ALL_REDUCE, tensor, op, out), timeout)

    @counted
    def iall_reduce(
        self, tensor: Any, op: str = "sum", *, out: Any = None, timeout: Seconds = DEFAULT_TIMEOUT
    ) -> Future[Any]:
        """Start an `all_reduce`."""
        return self._start_collective(self._reduction(_call.ALL_REDUCE, tensor, op, out), timeout)

    @counted
    def reduce(
        self, tensor: Any, root: int, op: str = "sum", *, out: Any = None, timeout: Seconds = DEFAULT_TIMEOUT
    ) -> Any:
        """Give the root the reduction of all ranks' tensors, in place unless `out` is given."""
        return self._run_collective(self._reduction(_call.REDUCE, tensor, op, out, root), timeout)

    @counted
    def ireduce(
        self, tensor: Any, root: int, op: str = "sum", *, out: Any = None, timeout: Seconds = DEFAULT_TIMEOUT
    ) -> Future[Any]:
        """Start a `reduce`."""
        return self._start_collective(self._reduction(_call.REDUCE, tensor, op, out, root), timeout)

    @counted
    def reduce_scatter(
        self, out: Any, tensor: Any, op: str = "sum", *, counts: Counts = None, timeout: Seconds = DEFAULT_TIMEOUT
    ) -> Any:
        """Reduce all ranks' tensors, and give rank r block r of that. If `out` is `tensor`, it lands at the start
        and the rest stays as it was.
        """
        return self._run_collective(self._call(_call.REDUCE_SCATTER, out, tensor).reducing(op).blocked(counts), timeout)

    @counted
    def ireduce_scatter(
        self, out: Any, tensor: Any, op: str = "sum", *, counts: Counts = None, timeout: Seconds = DEFAULT_TIMEOUT
    ) -> Future[Any]:
        """Start a `reduce_scatter`."""
        return self._start_collective(
            self._call(_call.REDUCE_SCATTER, out, tensor).reducing(op).blocked(counts), timeout
        )

    @counted
    def broadcast(self, tensor: Any, root: int, *, timeout: Seconds = DEFAULT_TIMEOUT) -> Any:
        """Give every rank the root's tensor."""
        return self._run_collective(self._call(_call.BROADCAST, tensor, tensor, root).whole(), timeout)

    @counted
    def ibroadcast(self, tensor: Any, root: int, *, timeout: Seconds = DEFAULT_TIMEOUT) -> Future[Any]:
        """Start a `broadcast`."""
        return self._start_collective(self._call(_call.BROADCAST, tensor, tensor, root).whole(), timeout)

    @counted
    def all_gather(self, out: Any, tensor: Any, *, counts: Counts = None, timeout: Seconds = DEFAULT_TIMEOUT) -> Any:
        """Give every rank all ranks' tensors, end to end."""
        return self._run_collective(self._call(_call.ALL_GATHER, out, tensor).blocked(counts), timeout)

    @counted
    def iall_gather(
        self, out: Any, tensor: Any, *, counts: Counts = None, timeout: Seconds = DEFAULT_TIMEOUT
    ) -> Future[Any]:
        """Start an `all_gather`."""
        return self._start_collective(self._call(_call.ALL_GATHER, out, tensor).blocked(counts), timeout)

    @counted
    def gather(
        self, out: Any, tensor: Any, root: int, *, counts: Counts = None, timeout: Seconds = DEFAULT_TIMEOUT
    ) -> Any:
        """Give the root all ranks' tensors, end to end. The others' `out` may be None."""
        return self._run_collective(self._call(_call.GATHER, out, tensor, root).blocked(counts), timeout)

    @counted
    def igather(
        self, out: Any, tensor: Any, root: int, *, counts: Counts = None, timeout: Seconds = DEFAULT_TIMEOUT
    ) -> Future[Any]:
        """Start a `gather`."""
        return self._start_collective(self._call(_call.GATHER, out, tensor, root).blocked(counts), timeout)

    @counted
    def scatter(
        self, out: Any, tensor: Any, root: int, *, counts: Counts = None, timeout: Seconds = DEFAULT_TIMEOUT
    ) -> Any:
        """Give rank r block r of the root's tensor. The others' `tensor` may be None."""
        return self._run_collective(self._call(_call.SCATTER, out, tensor, root).blocked(counts), timeout)

    @counted
    def iscatter(
        self, out: Any, tensor: Any, root: int, *, counts: Counts = None, timeout: Seconds = DEFAULT_TIMEOUT
    ) -> Future[Any]:
        """Start a `scatter`."""
        return self._start_collective(self._call(_call.SCATTER, out, tensor, root).blocked(counts), timeout)

    @counted
    def all_to_all(
        self,
        out: Any,
        tensor: Any,
        *,
        send_counts: Counts = None,
        recv_counts: Counts = None,
        timeout: Seconds = DEFAULT_TIMEOUT,
    ) -> Any:
        """Make block j of rank i's tensor block i of rank j's `out`."""
        call = self._call(_call.ALL_TO_ALL, out, tensor).pairwise(send_counts, recv_counts)
        return self._run_collective(call, timeout)

    @counted
    def iall_to_all(
        self,
        out: Any,
        tensor: Any,
        *,
        send_counts: Counts = None,
        recv_counts: Counts = None,
        timeout: Seconds = DEFAULT_TIMEOUT,
    ) -> Future[Any]:
        """Start an `all_to_all`."""
        call = self._call(_call.ALL_TO_ALL, out, tensor).pairwise(send_counts, recv_counts)
        return self._start_collective(call, timeout)
