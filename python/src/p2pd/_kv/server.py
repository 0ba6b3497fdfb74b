"""A server of a key-value store. It lets workers in, answers their commands, and knows when its work is over."""

import enum
import functools
import logging
import math
import os
from collections.abc import Callable
from pathlib import Path
from time import monotonic
from typing import TYPE_CHECKING, Any

from .._arguments import DEFAULT_TIMEOUT, integer, seconds
from .._errors import Error, InvalidError, MismatchError, PeerLostError, RefusedError, TimeoutError
from .._group import Group
from .._operation import Join, explain
from . import protocol
from .arrays import Array
from .checkpoint import Checkpoints
from .host import ShardHost, UpdateFailed
from .joining import Membership
from .layout import Catalog, Spec
from .link import Link
from .loop import Loop
from .optimizer import as_update
from .profile import ServerSpans
from .protocol import COMMAND, GOODBYE, LONG_WAIT, RESULT, SERVER, VERSION, Entry, name_workers
from .shard import Shard
from .update import Update, Updater

if TYPE_CHECKING:
    from torch.optim import Optimizer

_TICK = 0.25
# How long a server that stops waits for the workers to hear why.
_GOODBYE_WAIT = 3.0

_log = logging.getLogger("p2pd")


class State(enum.Enum):
    """A rank is AWAITED until a worker says hello. In async mode another may do so after LOST. FINISHED is final."""

    AWAITED = enum.auto()
    PRESENT = enum.auto()
    FINISHED = enum.auto()
    LOST = enum.auto()


class _Worker:
    """What a server knows of one rank."""

    def __init__(self, rank: int) -> None:
        self.rank = rank
        self.state = State.AWAITED
        self.node: str | None = None
        self.join: Join | None = None  # while the server waits for a worker to claim the rank
        self.link: Link | None = None  # from then on, even before its hello
        self.refusal = ""  # why the last attempt to form the group failed
        self.departure: Error | None = None
        self.declarations: dict[int, list[Spec]] = {}  # its inits that wait for worker 0's, by id


class KVServer:
    """What `Daemon.kvserver` returns. It does nothing until `serve` is called."""

    def __init__(self, membership: Membership, index: int) -> None:
        self._membership = membership
        self._daemon = membership.daemon
        self._index = integer("index", index, 0, membership.servers - 1)
        self._loop = Loop(self._daemon._channel)
        spans = ServerSpans(self._daemon._spans, membership.name, self._index, membership.workers)
        self._host = ShardHost(self._index, membership.workers, membership.servers, spans)
        self._shards = self._host.shards
        self._catalog = Catalog(membership.servers)  # only server 0's is whole
        self._update: Update | None = None
        self._checkpoints = Checkpoints(self)
        # What workers may ask for beyond the store's own commands. Each takes and returns JSON values.
        self._commands: dict[str, Callable[[Any], Any]] = {}
        self._commands["save"] = self._checkpoints.run_command
        self._commands["set_learning_rate"] = self._set_learning_rate

        self._workers = [_Worker(rank) for rank in range(membership.workers)]
        self._mode: str | None = None  # that of the first worker
        self._has_served = False
        self._last_change = 0.0  # when a worker last came or went
        self._next_tick = 0.0

    @property
    def name(self) -> str:
        """The store's name."""
        return self._membership.name

    @property
    def index(self) -> int:
        """Which of the servers this is."""
        return self._index

    @property
    def workers(self) -> int:
        """The number of workers."""
        return self._membership.workers

    @property
    def servers(self) -> int:
        """The number of servers."""
        return self._membership.servers

    def serve(
        self,
        update: "Update | Optimizer | None" = None,
        *,
        checkpoints: str | os.PathLike[str] | None = None,
        grace: float = 30.0,
        timeout: float | None = DEFAULT_TIMEOUT,
    ) -> None:
        """Serve the workers on this thread, and return when they have left.

        `update(key, pushed, weight)` changes `weight` in place, given the sum of a round's pushes, or in async mode
        one push. Without it, the sum replaces the value. It sees only this server's rows of a large key, and only
        the pushed rows of a push by rows. If it has a parameter `part`, that gets a `KVPart` which says which rows.
        A `KVOptimizer` is such an update. `checkpoints` is the folder in which `KVStore.save` has this server save.

        While no worker is connected, the server waits `timeout` seconds for those that have yet to come, and `grace`
        seconds for the replacement of one that was lost.
        """
        grace, timeout = seconds(grace, "grace"), seconds(timeout)
        if self._has_served:
            raise InvalidError("a server serves only once")
        self._update = as_update(update)
        self._host.updater = Updater(self._update)
        self._checkpoints.restore(self._update)
        self._has_served = True

        try:
            with self._checkpoints.serving(None if checkpoints is None else Path(checkpoints)):
                self._run(grace, timeout)
        except UpdateFailed as failure:
            cause = failure.__cause__
            assert isinstance(cause, Exception)
            self._stop(f"its update of key {failure.args[0]!r} raised {explain(cause)}")
            raise cause from cause.__cause__
        except BaseException as error:
            self._stop(explain(error) if isinstance(error, Exception) else type(error).__name__)
            raise
        self._stop("its workers have left")

    def save(self, folder: str | os.PathLike[str], *, timeout: float | None = DEFAULT_TIMEOUT) -> None:
        """Write this server's keys, and its update's `state_dict()` if it has one, to a file in a folder.

        Call it after `serve`, or from another thread, which waits until no key is in the middle of a round.
        `KVStore.save` has all servers save at the same round.
        """
        self._checkpoints.save(Path(folder), seconds(timeout))

    def load(self, folder: str | os.PathLike[str], *, update_state: bool = True) -> None:
        """Begin from a checkpoint. `serve` gives the update its saved state, unless `update_state` is False."""
        if self._has_served or self._checkpoints.origin:
            raise InvalidError("a server loads only once, and before it serves")
        self._checkpoints.load(Path(folder), update_state)

    def __repr__(self) -> str:
        return f"<p2pd.KVServer {self.name!r}, server {self._index} of {self.servers}>"

    def _run(self, grace: float, timeout: float) -> None:
        self._last_change = monotonic()
        while True:
            if monotonic() >= self._next_tick:
                self._next_tick = monotonic() + _TICK
                self._tick()
            self._loop.turn(_TICK)
            self._checkpoints.serve_requests()
            for worker in self._workers:
                if worker.link:
                    worker.link.flush()
            if not self._host.links and self._is_over(grace, timeout):
                return

    def _tick(self) -> None:
        for worker in self._workers:
            self._listen(worker)

        self._host.show_stuck_rounds(monotonic() - LONG_WAIT)

        # Tell `p2pd status` who is late. Otherwise it takes a server's receives for idle ones.
        late = self._host.late_workers(monotonic() - LONG_WAIT)
        if any(worker.declarations for worker in self._workers):
            late.add(0)
        for rank, link in self._host.links.items():
            link.group._stand_by(rank not in late)

    def _is_over(self, grace: float, timeout: float) -> bool:
        """Decide whether to go on waiting, when no worker is here. Raise if the job has failed."""
        alone = monotonic() - self._last_change
        awaited = [worker for worker in self._workers if worker.state is State.AWAITED]
        lost = [worker.departure for worker in self._workers if worker.state is State.LOST and worker.departure]
        has_finisher = any(worker.state is State.FINISHED for worker in self._workers)
        description = f"server {self._index} of store {self.name!r}"

        if lost and self._mode == "sync":
            if awaited and alone < grace:  # they should hear of the loss too
                return False
            raise protocol.within(description, next(e for e in self._host.departures.values() if e in lost))
        if awaited:
            if alone < timeout:
                return False
            ranks = [worker.rank for worker in awaited]
            refusal = next((f". The last attempt failed: {w.refusal}" for w in awaited if w.refusal), "")
            text = f"{description}: timed out after {timeout:g} s waiting for {name_workers(ranks)}{refusal}"
            raise TimeoutError(text, rank=ranks[0])
        if lost and alone < grace:
            return False
        if lost and not has_finisher:
            raise protocol.within(f"{description}: every worker was lost, and none was replaced", lost[0])
        return True

    def _stop(self, reason: str) -> None:
        """Tell the workers that are still here why this server goes, and leave their groups."""
        links = [worker.link for worker in self._workers if worker.link]
        joins = [worker.join for worker in self._workers if worker.join]
        try:
            for join in joins:
                self._loop.channel.abandon(join.number)
            # The loop cannot be run again: an exception may have left a shard half changed.
            goodbyes = [link.send_last([GOODBYE, 0, reason[:2000], 0], _GOODBYE_WAIT) for link in links]
            for goodbye in goodbyes:
                self._loop.channel.serve(goodbye)
        finally:
            for link in links:
                link.close()
            self._host.pool.release_idle()

    def _listen(self, worker: _Worker) -> None:
        """Wait for a worker to claim this rank.

        One that comes after a finished worker belongs to the next job of this name, and is left to wait for that
        job's server. In sync mode, one that comes after a lost worker is only told that it cannot take its place.
        """
        if not (worker.join or worker.link or worker.state is State.FINISHED):
            worker.join = self._membership.join(worker.rank, self._index, SERVER)
            self._loop.start(worker.join, math.inf, functools.partial(self._joined, worker, worker.join))

    def _joined(self, worker: _Worker, op: Join) -> None:
        worker.join = None
        error = op.error
        if not error:
            group = Group(self._loop.channel, self._daemon, op.result, SERVER)
            on_entry, on_loss = functools.partial(self._take, worker), functools.partial(self._lose, worker)
            worker.link = Link(self._loop, group, on_entry, on_loss, functools.partial(self._host.resume, worker.rank))
            return

        has_rival = isinstance(error, RefusedError) and error.rank == SERVER
        has_had_workers = self._mode is not None
        if has_rival and not has_had_workers:
            raise RefusedError(f"store {self.name!r} has a server {self._index} already: {error}", node=error.node)
        if not isinstance(error, (RefusedError, PeerLostError)):
            raise error
        # A stranger with another token must not end the job. The next tick tries again.
        if worker.refusal != str(error):
            _log.warning("server %d of store %r cannot meet worker %d: %s", self._index, self.name, worker.rank, error)
        worker.refusal = str(error)

    def _take(self, worker: _Worker, entry: Entry, payload: Array | None) -> None:
        operation = entry[0]
        if operation < COMMAND:
            self._host.take(worker.rank, entry, payload)
        elif operation == COMMAND:
            self._run_command(worker, entry[1], entry[2], entry[3])
        elif entry[2] is None:
            self._part(worker, State.FINISHED, "has left the store")
        else:
            self._part(worker, State.LOST, f"has failed: {entry[2]}")

    def _lose(self, worker: _Worker, error: Error) -> None:
        if not isinstance(error, PeerLostError):
            raise error
        assert worker.link
        departure = worker.link.departure(error)
        if departure.is_orderly:
            self._part(worker, State.FINISHED, "has left the store")
        else:
            self._part(worker, State.LOST, departure.cause)

    def _part(self, worker: _Worker, state: State, how: str) -> None:
        assert worker.link
        worker.link.close()
        worker.link = None
        self._next_tick = 0.0  # it listens for the rank again, unless the job has ended with this
        if worker.state is not State.PRESENT:  # it was refused
            return

        worker.state = state
        worker.declarations.clear()
        text = f"worker {worker.rank} on node {worker.node!r} {how}"
        worker.departure = PeerLostError(text, rank=worker.rank, node=worker.node)
        self._last_change = monotonic()
        if self._mode == "async":
            self._warn_of_departure(worker)
        self._host.remove(worker.rank, worker.departure if self._mode == "sync" else None)
        self._answer_declarations()

    def _warn_of_departure(self, worker: _Worker) -> None:
        """In async mode the others go on, so no call of theirs raises to tell of it."""
        if worker.state is State.LOST:
            _log.warning("store %r: %s. Another may take its rank", self.name, worker.departure)

        keys = [key for key, shard in self._shards.items() if shard.has_unfinished_push(worker.rank)]
        if keys:
            _log.warning(
                "store %r: worker %d went in the middle of a push, so server %d has applied none or only part of "
                "that push to %.500s",
                self.name,
                worker.rank,
                self._index,
                ", ".join(map(repr, keys)),
            )

    def _run_command(self, worker: _Worker, number: int, name: str, arguments: Any) -> None:
        assert worker.link
        if name == "declare":
            self._declare(worker, number, [Spec.parse(fields) for fields in arguments])
            return
        if name == "define":  # a failure here ends the server, since the items that follow need their shards
            for fields in arguments:
                self._define(Spec.parse(fields))
            worker.link.post([RESULT, number, None, 0])
            return

        try:
            answer = [RESULT, number, self._result_of(worker, name, arguments), 0]
        except Error as error:
            answer = protocol.failure(number, error)
        except Exception as error:  # noqa: BLE001 - it is the asker's failure, and the server goes on
            answer = protocol.failure(number, Error(f"server {self._index}: {explain(error)}", node=self._daemon.node))
        worker.link.post(answer)

    def _result_of(self, worker: _Worker, name: str, arguments: Any) -> Any:
        match name:
            case "hello":
                return self._welcome(worker, arguments)
            case "look_up":
                return self._catalog.specs.get(arguments)
            case "diagnose":
                return self._diagnose(worker, arguments)
            case "acknowledge_loss":
                self._host.told_of_loss.add(worker.rank)
                return None
            case _:
                return self._commands[name](arguments)

    def _welcome(self, worker: _Worker, hello: dict[str, Any]) -> dict[str, Any]:
        assert worker.link
        own = {"version": VERSION, "workers": self.workers, "servers": self.servers}
        for setting, value in own.items():
            if hello[setting] != value:
                text = f"this worker has {setting}={hello[setting]}, but server {self._index} has {setting}={value}"
                raise MismatchError(text, node=self._daemon.node)
        if self._mode not in (None, hello["mode"]):
            raise MismatchError(f"this worker has mode={hello['mode']!r}, but the first had mode={self._mode!r}")
        if self._mode == "sync" and worker.departure:
            raise RefusedError(f"{worker.departure}, and only in async mode can another take its rank")

        self._mode = hello["mode"]
        self._host.is_sync = self._mode == "sync"
        self._host.links[worker.rank] = worker.link
        worker.state, worker.node, worker.departure = State.PRESENT, worker.link.node, None
        self._last_change = monotonic()
        return {"takes_slices": self._host.updater.takes_slices, "origin": self._checkpoints.origin}

    def _set_learning_rate(self, arguments: dict[str, Any]) -> None:
        setter = getattr(self._update, "set_learning_rate", None)
        if setter is None:
            raise InvalidError(f"the update of server {self._index} has no set_learning_rate, as a KVOptimizer does")
        setter(arguments["rate"], arguments["keys"])

    def _define(self, spec: Spec) -> Shard | None:
        """Take note of a key that has its place, and return this server's shard of it, if it has one."""
        self._catalog.add(spec)
        return self._host.define(spec)

    def _declare(self, worker: _Worker, number: int, specs: list[Spec]) -> None:
        """Worker 0's init says what a key is. Those of the others wait for it, and are checked against it."""
        if worker.rank == 0 and not self._mismatch(specs):
            self._catalog.place(specs)
        worker.declarations[number] = specs
        self._answer_declarations()

    def _mismatch(self, specs: list[Spec]) -> Error | None:
        for spec in specs:
            known = self._catalog.specs.get(spec.key, spec)
            if (known.dtype, known.shape) != (spec.dtype, spec.shape):
                return MismatchError(f"key {spec.key!r} is {known.show()} in the store, but {spec.show()} here")
        return None

    def _answer_declarations(self) -> None:
        known = self._catalog.specs
        for worker in self._workers:
            for number, specs in list(worker.declarations.items()):
                assert worker.link
                is_complete = all(spec.key in known for spec in specs)
                error = self._mismatch(specs) or (None if is_complete else self._host.departures.get(0))
                if error:
                    worker.link.post(protocol.failure(number, error))
                elif is_complete:
                    worker.link.post([RESULT, number, [known[spec.key] for spec in specs], 0])
                else:
                    continue
                del worker.declarations[number]

    def _diagnose(self, asker: _Worker, keys: list[Any]) -> dict[str, Any]:
        """Say whom a worker's requests for these keys wait for."""
        for specs in asker.declarations.values():
            missing = next(spec.key for spec in specs if spec.key not in self._catalog.specs)
            return self._blame([0], f"to init key {missing!r}")
        for shard in filter(None, map(self._shards.get, keys)):
            others = [rank for rank in shard.awaited() if rank != asker.rank]
            if others:
                return self._blame(others, f"to {'push' if shard.ready else 'init'} key {shard.spec.key!r}")
        return {"text": "waits for no other worker: the values are still on their way", "rank": None}

    def _blame(self, ranks: list[int], purpose: str) -> dict[str, Any]:
        first = self._workers[ranks[0]]
        if first.departure:
            whereabouts = str(first.departure)
        elif first.state is State.AWAITED:
            whereabouts = f"worker {first.rank} has not opened the store"
        else:
            whereabouts = f"worker {first.rank} is on node {first.node!r}"
        text = f"waits for {name_workers(ranks)} {purpose} ({whereabouts})"
        return {"text": text, "rank": first.rank, "node": first.node}
