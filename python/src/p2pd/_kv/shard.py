"""A server's part of one key, and the rules for when a push is applied and when a pull is read.

Each worker has a queue of requests, which are served in order. So a pull sees the worker's earlier pushes.
In async mode a push is applied when it reaches the head of its queue. In sync mode it stays there until every
worker's queue begins with a push. Those make a round, which may be applied in several slices.

A shard does no I/O itself. It acts through its `Host`.
"""

from collections import deque
from typing import Any, Protocol

import numpy as np

from .._errors import Error
from . import arrays
from .arrays import Array
from .layout import Spec
from .protocol import DENSE, INIT, PULL, PUSH, PUSHPULL, WAIT, aligned


class Request:
    """One item of a worker's call. It has arrived once its payload is here."""

    __slots__ = (
        "arrival",
        "has_arrived",
        "indices",
        "is_admitted",
        "is_answered",
        "number",
        "operation",
        "rank",
        "round",
        "rows",
        "size",
        "start",
        "stop",
        "transfer",
        "values",
    )

    arrival: float
    round: int
    values: Array

    def __init__(self, rank: int, entry: list[Any]) -> None:
        self.rank = rank
        self.operation, self.number, _, self.start, self.stop, self.rows, self.size = entry
        self.indices: Array | None = None
        self.transfer: Any = None  # the host's
        self.has_arrived = self.is_admitted = self.is_answered = False


class Host(Protocol):
    is_sync: bool
    # The workers that will send nothing more, each with the error for those who wait for it. It is empty in async mode.
    departures: dict[int, Error]

    def fetch(self, shard: "Shard", request: Request) -> None:
        """Receive a request's large payload, and then call `Shard.arrive` and `Shard.advance`."""

    def apply(self, shard: "Shard", pushes: list[Request], dense: Request | None) -> None:
        """Sum pushes, and update the shard."""

    def acknowledge(self, request: Request) -> None: ...

    def reply(self, shard: "Shard", request: Request) -> bool:
        """Answer a pull. If its worker has too much still to receive, return False, and advance the shard later."""

    def skip(self, request: Request) -> None: ...

    def fail(self, request: Request, error: Error) -> None: ...

    def drop(self, request: Request) -> None:
        """Stop receiving a request's payload."""

    def knows_of_loss(self, rank: int) -> bool: ...


class Shard:
    def __init__(self, host: Host, spec: Spec, start: int, stop: int, workers: int) -> None:
        self.spec, self.start, self.stop = spec, start, stop
        self.storage: Array = np.empty((stop - start, *spec.shape[1:]), arrays.storage_dtype(spec.dtype))
        self.present = arrays.presenter(spec.kind, spec.dtype)
        self.weight = self.present(self.storage if spec.shape else self.storage.reshape(()))
        self.ready = False  # it has its first value
        self.version = 0  # how often the value has changed
        self.is_in_mid_round = False  # a round has changed only part of it, so it must not be saved

        self._host = host
        self._workers = workers
        self._rows = stop - start
        self._row_shape = spec.shape[1:]
        self._queues: dict[int, deque[Request]] = {}  # by rank, and none is empty

        # This is for async mode.
        self._in_mid_push: set[int] = set()  # the workers of whose last push only the first slices have been applied

        # These are for sync mode.
        self.rounds = 0  # those that are complete
        self._next_rounds: dict[int, int] = {}  # the round of each worker's next push
        self._heads: dict[int, Request] = {}  # the pushes that have arrived, and wait at the head of their queues
        self._failure: Error | None = None  # why there will be no more rounds
        self._stranded: set[int] = set()  # the workers whose last push will never be applied

    def add(self, request: Request, payload: Array | None, now: float) -> None:
        host, rank, operation = self._host, request.rank, request.operation
        if operation == INIT and self.ready:
            host.skip(request)
            return
        queue = self._queues.get(rank)
        if queue is None:
            queue = self._queues[rank] = deque()
        queue.append(request)

        is_early = False
        if operation & PUSH and host.is_sync:
            request.round = self._next_rounds.get(rank, 0)
            if request.stop == self._rows:
                self._next_rounds[rank] = request.round + 1
            is_early = request.round > self.rounds
        if payload is not None:
            self.arrive(request, payload, now)
        if not is_early:
            self._admit(request)
        self.advance(rank)

    def _admit(self, request: Request) -> None:
        """A push for a later round is neither fetched nor acknowledged before this, which holds its worker back."""
        request.is_admitted = True
        if not request.has_arrived:
            self._host.fetch(self, request)
        elif request.operation == PUSH:
            self._acknowledge_receipt(request)

    def arrive(self, request: Request, payload: Array, now: float) -> None:
        request.has_arrived = True
        request.arrival = now
        count = request.stop - request.start
        if request.rows != DENSE:
            count = request.rows
            request.indices = np.ndarray(count, np.int64, payload)
            payload = payload[aligned(8 * count) :]
        if request.operation & (PUSH | INIT):
            request.values = np.ndarray((count, *self._row_shape), self.storage.dtype, payload)
        if request.is_admitted and request.operation == PUSH:
            self._acknowledge_receipt(request)

    def _acknowledge_receipt(self, push: Request) -> None:
        """In sync mode a worker need not wait for the others, who may push their keys in another order."""
        if self._host.is_sync and not (self._failure or self._missing_for_good()):
            self._host.acknowledge(push)

    def _missing_for_good(self) -> Error | None:
        """Return the error for a worker that has gone, and has left no push for this round."""
        for rank, error in self._host.departures.items():
            if rank not in self._queues:
                return error
        return None

    def advance(self, rank: int) -> None:
        """Do all that can be done, now that something has changed for this worker."""
        was_ready = self.ready
        self._serve(rank)
        if self.ready and not was_ready:
            self._serve_all()
        while len(self._heads) == self._workers:
            self._apply_round()
            self._serve_all()
        if self._host.departures and self._heads:
            self._check_round()

    def _serve_all(self) -> None:
        for rank in list(self._queues):
            self._serve(rank)

    def _serve(self, rank: int) -> None:
        """Serve a worker's queue until it is empty, or its head must wait."""
        host = self._host
        queue = self._queues.get(rank)
        while queue:
            request = queue[0]
            operation = request.operation
            if operation & PUSH and self._failure:
                self._stranded.add(rank)
                host.fail(request, self._failure)
            elif not request.has_arrived or not (self.ready or operation == INIT):
                return
            elif operation == INIT:
                self._initialise(request)
            elif operation & PUSH and host.is_sync:
                self._heads[rank] = request
                return
            elif operation & PUSH:
                self._apply_alone(request)
                continue
            elif self._failure and rank in self._stranded and not host.knows_of_loss(rank):
                host.fail(request, self._failure)
            elif operation == WAIT:
                host.acknowledge(request)
            elif not host.reply(self, request):
                return
            queue.popleft()
        self._queues.pop(rank, None)

    def _initialise(self, request: Request) -> None:
        if not self.ready:
            self.storage[request.start : request.stop] = request.values
            self.ready = request.stop == self._rows
        self._host.acknowledge(request)

    def _apply_alone(self, push: Request) -> None:
        is_complete = self._apply([push])
        if is_complete:
            self._in_mid_push.discard(push.rank)
        else:
            self._in_mid_push.add(push.rank)

    def _apply_round(self) -> None:
        heads, self._heads = self._heads, {}
        is_complete = self._apply([heads[rank] for rank in range(self._workers)])
        if not is_complete:
            return
        self.rounds += 1
        for queue in self._queues.values():
            for request in queue:
                if not request.is_admitted and request.round == self.rounds:
                    self._admit(request)

    def _apply(self, pushes: list[Request]) -> bool:
        """Apply the heads of some queues, and tell whether that has reached the end of the shard."""
        dense = None
        for push in pushes:
            if push.indices is None:
                dense = push
        self.is_in_mid_round = True
        self._host.apply(self, pushes, dense)
        self.version += 1

        is_complete = dense is None or dense.stop == self._rows
        self.is_in_mid_round = self._host.is_sync and not is_complete
        for push in pushes:
            if push.indices is not None and not is_complete:
                continue  # its other rows belong to the slices that are still to come
            del push.values
            push.operation = PULL if push.operation == PUSHPULL else WAIT
        return is_complete

    def _check_round(self) -> None:
        """Fail the round if a worker that has gone has left no push for it."""
        self._failure = self._missing_for_good()
        if self._failure:
            self._heads = {}
            self._serve_all()

    def remove(self, rank: int) -> None:
        """Forget the requests of a worker that has gone. In sync mode the pushes that have arrived still count."""
        self._in_mid_push.discard(rank)
        kept: deque[Request] = deque()
        is_counting = self._host.is_sync
        for request in self._queues.pop(rank, ()):
            if request.operation & PUSH and not request.has_arrived:
                is_counting = False
            if request.operation & PUSH and is_counting:
                request.operation = PUSH
                kept.append(request)
            else:
                self._host.drop(request)
        if kept:
            self._queues[rank] = kept
        self.advance(rank)

    def fail_waiting(self, error: Error) -> None:
        """Fail all that wait for the first value, which will not come."""
        queues, self._queues = self._queues, {}
        for queue in queues.values():
            for request in queue:
                self._host.fail(request, error)

    def has_unfinished_push(self, rank: int) -> bool:
        """Tell whether a worker in async mode has begun a push that has not been applied to the end."""
        is_queued = any(request.operation & PUSH for request in self._queues.get(rank, ()))
        return is_queued or rank in self._in_mid_push

    def lacks_push_of(self, rank: int) -> bool:
        """Tell whether a loss has kept this worker's last push from being applied."""
        return rank in self._stranded

    def has_round_since(self, time: float) -> bool:
        return bool(self._heads) and self.round_began() <= time

    def round_began(self) -> float:
        """Return when the first push of the open round arrived."""
        return min(push.arrival for push in self._heads.values())

    def awaited(self) -> list[int]:
        """Return the workers without whom the requests that are queued cannot go on."""
        if not self.ready:
            return [0] if self._queues else []
        if not self._heads:
            return []
        return [rank for rank in range(self._workers) if rank not in self._heads]
