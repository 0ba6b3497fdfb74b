"""A worker's handle on a key-value store. It checks each call in the caller's thread, before anything is sent."""

import atexit
import contextlib
import json
import math
import operator
import sys
import threading
import weakref
from collections.abc import Sequence
from time import monotonic, sleep
from typing import Any

import numpy as np

from .._arguments import DEFAULT_TIMEOUT, Deadline, integer, seconds
from .._errors import DaemonError, Error, InvalidError, RefusedError, TimeoutError
from .._future import Future
from .._group import Group
from .._operation import Join, explain
from .._profile import Folder, Profile, start_request
from . import arrays
from .arrays import Array
from .calls import Call, KnownKey
from .checkpoint import check_origins, save_all
from .dispatcher import Dispatcher
from .future import CallFuture
from .joining import Membership
from .layout import Spec
from .optimizer import checked_rate
from .profile import shared_name
from .protocol import INIT, PULL, PUSH, PUSHPULL, VERSION, WORKER, Key

Keys = Key | Sequence[Key]

_MAX_KEY = 1 << 10
_LISTS = (list, tuple, range)
# How long a program that ends with an exception waits for the servers to hear of it.
_EXIT_WAIT = 5.0
# How long a worker in async mode waits for a rank that is taken, and how often it asks. A large process ends slowly.
_TAKEOVER_WAIT = 10.0
_TAKEOVER_PAUSE = 0.05

# Each is kept alive by its thread until its store has been closed.
_dispatchers: weakref.WeakSet[Dispatcher] = weakref.WeakSet()


class KVStore:
    """What `Daemon.kvstore` returns. It is safe to use from several threads.

    A key is an int or a string, and its value is a NumPy array or a PyTorch tensor. Given a list of keys, a call
    takes lists for `value`, `out` and `rows` too, and returns a list. The arrays of a call that returns a future
    must be left alone until that is done. Calls on one key take effect in the order in which they were made.
    """

    def __init__(self, membership: Membership, rank: int, mode: str, timeout: float) -> None:
        if mode not in ("sync", "async"):
            raise InvalidError(f'mode must be "sync" or "async", not {mode!r}')
        self._membership = membership
        self._daemon = membership.daemon
        self._rank = integer("rank", rank, 0, membership.workers - 1)
        self._mode = mode
        self._keys: dict[Key, KnownKey] = {}
        self._keys_lock = threading.Lock()
        self._server_nodes: list[str] = []
        self._is_sliced = True  # unless a server's update must see its whole shard at once

        self._dispatcher = Dispatcher(self._daemon._channel, membership.servers)
        _dispatchers.add(self._dispatcher)
        try:
            self._meet_servers(timeout)
        except BaseException as error:
            self._leave(_farewell(error), timeout)
            raise

    @property
    def name(self) -> str:
        """The store's name."""
        return self._membership.name

    @property
    def rank(self) -> int:
        """This worker's rank."""
        return self._rank

    @property
    def workers(self) -> int:
        """The number of workers."""
        return self._membership.workers

    @property
    def servers(self) -> int:
        """The number of servers."""
        return self._membership.servers

    @property
    def mode(self) -> str:
        """Either "sync" or "async"."""
        return self._mode

    def init(self, key: Keys, value: Any, *, timeout: float | None = DEFAULT_TIMEOUT) -> None:
        """Create a key with worker 0's value, and wait until the servers have that.

        Of the other workers' values, only the shape and dtype count. A key that has a value already keeps it.
        """
        self._run(self._init_call("init", key, value, None, timeout))

    def iinit(self, key: Keys, value: Any, *, timeout: float | None = DEFAULT_TIMEOUT) -> Future[None]:
        """Start an `init`. The key can be used at once."""
        return self._start(self._init_call("init", key, value, None, timeout))

    def push(self, key: Keys, value: Any, *, rows: Any = None, timeout: float | None = DEFAULT_TIMEOUT) -> None:
        """Send a value, such as a gradient. With `rows`, it has only those rows, and repeated ones are summed.

        In sync mode this returns once the servers hold the push for the current round, without waiting for the
        other workers' pushes. In async mode it returns once the push has been applied.
        """
        self._run(self._data_call(PUSH, key, value, None, rows, timeout))

    def ipush(
        self, key: Keys, value: Any, *, rows: Any = None, timeout: float | None = DEFAULT_TIMEOUT
    ) -> Future[None]:
        """Start a `push`."""
        return self._start(self._data_call(PUSH, key, value, None, rows, timeout))

    def pull(self, key: Keys, out: Any = None, *, rows: Any = None, timeout: float | None = DEFAULT_TIMEOUT) -> Any:
        """Return a key's value, which includes this worker's last push. With `out`, that is filled and returned.

        With `rows`, the result is `value[rows]`: those rows in the order asked, repeats included.
        """
        return self._run(self._data_call(PULL, key, None, out, rows, timeout))

    def ipull(
        self, key: Keys, out: Any = None, *, rows: Any = None, timeout: float | None = DEFAULT_TIMEOUT
    ) -> Future[Any]:
        """Start a `pull`."""
        return self._start(self._data_call(PULL, key, None, out, rows, timeout))

    def pushpull(
        self, key: Keys, value: Any, out: Any = None, *, rows: Any = None, timeout: float | None = DEFAULT_TIMEOUT
    ) -> Any:
        """Push, and pull into `out`, in less time than the two calls take. Without `out`, `value` is overwritten."""
        return self._run(self._data_call(PUSHPULL, key, value, out, rows, timeout))

    def ipushpull(
        self, key: Keys, value: Any, out: Any = None, *, rows: Any = None, timeout: float | None = DEFAULT_TIMEOUT
    ) -> Future[Any]:
        """Start a `pushpull`."""
        return self._start(self._data_call(PUSHPULL, key, value, out, rows, timeout))

    def broadcast(self, key: Keys, value: Any, out: Any = None, *, timeout: float | None = DEFAULT_TIMEOUT) -> Any:
        """Do an `init`, and pull into `out`, so that all workers start alike. Without `out`, `value` is overwritten."""
        return self._run(self._init_call("broadcast", key, value, out, timeout))

    def ibroadcast(
        self, key: Keys, value: Any, out: Any = None, *, timeout: float | None = DEFAULT_TIMEOUT
    ) -> Future[Any]:
        """Start a `broadcast`."""
        return self._start(self._init_call("broadcast", key, value, out, timeout))

    def set_learning_rate(
        self, rate: float, key: Keys | None = None, *, timeout: float | None = DEFAULT_TIMEOUT
    ) -> None:
        """Give the servers' `KVOptimizer` a new rate for some keys, or for all, from this worker's next push on."""
        arguments: dict[str, Any] = {"rate": checked_rate(rate), "keys": None}
        if key is not None:
            names = key if isinstance(key, _LISTS) else [key]
            call = Call(f"set_learning_rate in store {self.name!r}", seconds(timeout))
            arguments["keys"] = [self._known(name, call).spec.key for name in names]
        self._settle(timeout)
        self._ask_servers("set_learning_rate", arguments, timeout)

    def save(self, name: str, *, timeout: float | None = DEFAULT_TIMEOUT) -> None:
        """Have every server save, once this worker's pushes have been applied. One worker's call is enough.

        The checkpoint is a folder of this name, inside the one that each server's `serve` got as `checkpoints`.
        """
        save_all(self, name, timeout)

    def profile(
        self,
        *,
        all_nodes: bool = False,
        dump_to: Folder | None = None,
        every: float | None = None,
        format: str = "perfetto",
        buffer: int | None = None,
        duration: float | None = None,
        operations_only: bool = False,
        timeout: float | None = DEFAULT_TIMEOUT,
    ) -> Profile:
        """Start to record the nodes of every server and of this worker, or all nodes, as `Daemon.profile` does.

        The servers add spans for each key: its wait for the last worker's push, and its update.
        """
        nodes = None if all_nodes else {self._daemon.node, *self._server_nodes}
        start = start_request(nodes, all_nodes, buffer, duration, operations_only)
        start["shared_as"] = shared_name(self.name, self._membership.token)
        return Profile(self._daemon._channel, self._daemon, start, dump_to, every, format, seconds(timeout))

    def join_profile(self, *, timeout: float | None = DEFAULT_TIMEOUT) -> Profile:
        """Return the newest recording that any worker has started with `profile`, to pause, resume, stop or dump it.

        It lasts until its starter closes it or exits.
        """
        shared_as = shared_name(self.name, self._membership.token)
        join = {"action": "join", "nodes": self._server_nodes, "shared_as": shared_as}
        return Profile(
            self._daemon._channel,
            self._daemon,
            join,
            dump_to=None,
            every=None,
            format="perfetto",
            timeout=seconds(timeout),
        )

    def close(self, *, timeout: float | None = DEFAULT_TIMEOUT) -> None:
        """Wait for the calls in flight that push, cancel the others, and leave the store. It may be repeated."""
        self._leave(None, seconds(timeout))

    def __enter__(self) -> "KVStore":  # noqa: PYI034
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        has_finished = error is None or (isinstance(error, SystemExit) and not error.code)
        self._leave(None if has_finished else _farewell(error), DEFAULT_TIMEOUT)

    def __repr__(self) -> str:
        return f"<p2pd.KVStore {self.name!r}, worker {self._rank} of {self.workers}, {self._mode}>"

    def _meet_servers(self, timeout: float) -> None:
        """Server 0 comes first. So if workers disagree on the mode, it alone decides which of them are let in."""
        deadline = Deadline(timeout)
        description = f"open key-value store {self.name!r} as worker {self._rank}"
        hello = {"version": VERSION, "workers": self.workers, "servers": self.servers, "mode": self._mode}
        origins = []
        for server in range(self.servers):
            try:
                group = self._claim_rank(server, deadline)
            except TimeoutError:
                raise TimeoutError(
                    f"{description}: timed out after {timeout:g} s waiting for server {server}. It is not serving, "
                    f"or has another name for the store, or counts fewer than {self._rank + 1} workers, "
                    "or still serves a job in which this rank has finished"
                ) from None
            except Error as error:
                raise type(error)(f"{description}: {error}", node=error.node) from None
            self._server_nodes.append(group.nodes[1 - WORKER])
            (welcome,) = self._ask(Call(description, deadline.left()), [server], "hello", hello)
            self._is_sliced = self._is_sliced and welcome["takes_slices"]
            origins.append(welcome["origin"])
        check_origins(origins)

    def _claim_rank(self, server: int, deadline: Deadline) -> Group:
        """A worker that has been killed holds its rank until its process has ended, so a replacement tries again."""
        give_up_at = monotonic() + min(_TAKEOVER_WAIT, deadline.left())
        while True:
            try:
                return self._join(self._membership.join(self._rank, server, WORKER), deadline)
            except RefusedError as error:
                may_take_over = self._mode == "async" and error.rank == WORKER
                if not may_take_over or monotonic() + _TAKEOVER_PAUSE >= give_up_at:
                    raise
            sleep(_TAKEOVER_PAUSE)

    def _join(self, op: Join, deadline: Deadline) -> Group:
        channel = self._daemon._channel
        try:
            channel.run(op, deadline.left())
            group = Group(channel, self._daemon, op.result, WORKER)
            self._dispatcher.attach(group)
        except BaseException:
            channel.abandon(op.number)  # it may have formed just as the wait was interrupted
            raise
        return group

    def _leave(self, farewell: str | None, timeout: float) -> None:
        call = Call(f"close key-value store {self.name!r}", timeout)
        try:
            self._dispatcher.close(call, farewell)
            call.wait(math.inf)
        except KeyboardInterrupt as error:
            self._dispatcher.close(Call(call.description, 0), _farewell(error))
            raise
        if call.error:
            raise call.error

    def _start(self, call: Call) -> Future[Any]:
        try:
            self._dispatcher.submit(call)
            return CallFuture(self._dispatcher, call)
        except BaseException:
            self._withdraw(call)
            raise

    def _run(self, call: Call) -> Any:
        try:
            self._dispatcher.submit(call)
            call.wait(math.inf)
        except BaseException:
            self._withdraw(call)
            raise
        return self._dispatcher.outcome(call)

    def _withdraw(self, call: Call) -> None:
        """End a call whose caller is about to raise, and wait until nothing touches its arrays."""
        self._dispatcher.cancel(call)
        call.wait(math.inf)

    def _ask(self, call: Call, servers: list[int], name: str, arguments: Any) -> list[Any]:
        try:
            self._dispatcher.ask(call, servers, name, arguments)
            call.wait(math.inf)
        except BaseException:
            self._withdraw(call)
            raise
        return list(self._dispatcher.outcome(call))

    def _ask_servers(self, name: str, arguments: Any, timeout: float | None) -> list[Any]:
        """Have every server run one of its `_commands`, between two updates, and return their results."""
        try:
            arguments = json.loads(json.dumps(arguments))
        except (TypeError, ValueError) as error:
            raise InvalidError(f"{name}: {error}") from None
        call = Call(f"{name} in store {self.name!r}", seconds(timeout))
        return self._ask(call, list(range(self.servers)), name, arguments)

    def _settle(self, timeout: float | None) -> None:
        """Wait until all of this worker's pushes have been applied."""
        call = Call(f"wait for pushes to store {self.name!r}", seconds(timeout))
        for key in list(self._keys.values()):
            if not key.refusal:
                call.add_wait(key)
        self._run(call)

    def _new_call(self, verb: str, keys: list[Any], timeout: float | None) -> Call:
        what = f"key {keys[0]!r:.80}" if len(keys) == 1 else f"{len(keys)} keys"
        return Call(f"{verb} of {what} in store {self.name!r}", seconds(timeout))

    def _init_call(self, verb: str, key: Any, value: Any, out: Any, timeout: float | None) -> Call:
        is_list = isinstance(key, _LISTS)
        keys = [_checked_key(name) for name in (key if is_list else [key])]
        _check_distinct(keys)
        values, outs = _listed("value", value, keys, is_list), _listed("out", out, keys, is_list)
        call = self._new_call(verb, keys, timeout)
        call.pushes = self._rank == 0

        for position, name in enumerate(keys):
            try:
                known = self._add_init(call, name, values[position])
                if verb == "broadcast":
                    outs[position] = values[position] if outs[position] is None else outs[position]
                    call.add_dense(PULL, known, None, _target(call, known, outs[position], known.spec.shape))
            except InvalidError as error:
                raise InvalidError(f"{verb} of key {name!r}: {error}") from None

        if verb == "broadcast":
            call.value = outs if is_list else outs[0]
        for known in call.declared:
            known.init = call
            self._keys[known.spec.key] = known
        return call

    def _add_init(self, call: Call, name: Key, value: Any) -> KnownKey:
        kind, dtype, shape = arrays.describe(value)
        known = self._keys.get(name)
        if known and known.init and not (known.init.error or known.refusal):
            raise InvalidError("this worker has initialised the key already")
        if not known or known.refusal or (known.spec.dtype, known.spec.shape) != (dtype, shape):
            known = KnownKey(Spec(name, kind, dtype, shape), self.servers, self._is_sliced)

        call.declared.append(known)
        if self._rank == 0:
            call.add_dense(INIT, known, arrays.readable(value, kind, dtype), None)
        else:
            call.add_wait(known)
        return known

    def _data_call(self, operation: int, key: Any, value: Any, out: Any, rows: Any, timeout: float | None) -> Call:
        verb = {PUSH: "push", PULL: "pull", PUSHPULL: "pushpull"}[operation]
        is_list = isinstance(key, _LISTS)
        keys = list(key) if is_list else [key]
        values, outs = _listed("value", value, keys, is_list), _listed("out", out, keys, is_list)
        row_lists = _listed("rows", rows, keys, is_list)
        call = self._new_call(verb, keys, timeout)
        call.pushes = operation != PULL

        results = []
        for name, one_value, one_out, one_rows in zip(keys, values, outs, row_lists, strict=True):
            try:
                results.append(self._add_data(call, operation, self._known(name, call), one_value, one_out, one_rows))
            except InvalidError as error:
                raise InvalidError(f"{verb} of key {name!r:.80}: {error}") from None
        if call.pushes:
            _check_distinct(keys)
        if operation != PUSH:
            call.value = results if is_list else results[0]
        return call

    def _add_data(self, call: Call, operation: int, key: KnownKey, value: Any, out: Any, rows: Any) -> Any:
        """Add one key's items to a call, and return the array that they will fill."""
        spec = key.spec
        shape = spec.shape
        if operation != PULL and arrays.is_sparse(value):
            if operation != PUSH or rows is not None:
                raise InvalidError("a sparse tensor can only be given to push, and with no rows=")
            _check_fit("the value", value, spec, shape)
            rows, value = arrays.split_sparse(value)
        if rows is not None:
            if not shape:
                raise InvalidError("the key is a scalar, which has no rows")
            rows = arrays.row_indices(rows, shape[0])
            shape = rows.shape + shape[1:]

        source = target = None
        if operation != PULL:
            source = arrays.readable(value, _check_fit("the value", value, spec, shape), spec.dtype)
        if operation == PULL and out is None:
            target = np.empty(shape, key.storage_dtype)
            out = arrays.presenter(spec.kind, spec.dtype)(target)
        elif operation != PUSH:
            out = value if out is None else out
            target = _target(call, key, out, shape)

        if rows is None:
            call.add_dense(operation, key, source, target)
        else:
            call.add_rows(operation, key, rows, source, target)
        return out

    def _known(self, name: Any, call: Call) -> KnownKey:
        """Return a key. One that this worker has not initialised is looked up, in case another has."""
        if type(name) is not str and type(name) is not int:
            name = _checked_key(name)
        known = self._keys.get(name)
        if known and not known.refusal:
            return known

        (fields,) = self._ask(Call(call.description, call.timeout), [0], "look_up", _checked_key(name))
        if fields is None:
            raise InvalidError(f"store {self.name!r} has no such key: call init first")
        known = KnownKey(Spec.parse(fields), self.servers, self._is_sliced)
        self._dispatcher.place(known)
        with self._keys_lock:
            # Another thread may have looked it up too. Calls keep their order only if they share one KnownKey.
            if name not in self._keys or self._keys[name].refusal:
                self._keys[name] = known
            return self._keys[name]


def _checked_key(key: Any) -> Key:
    if isinstance(key, str) and len(key) <= _MAX_KEY:
        return str.__str__(key)
    if not isinstance(key, bool):
        with contextlib.suppress(TypeError):
            return operator.index(key)
    raise InvalidError(f"a key must be an int or a string of at most {_MAX_KEY} characters, not {key!r:.80}")


def _check_distinct(keys: list[Any]) -> None:
    if len(set(keys)) < len(keys):
        repeated = next(key for key in keys if keys.count(key) > 1)
        raise InvalidError(f"key {repeated!r} is in the list twice")


def _listed(name: str, given: Any, keys: list[Any], is_list: bool) -> list[Any]:
    """Return an argument as a list with one element for each key."""
    if not is_list or given is None:
        return [given] * len(keys)
    if not isinstance(given, (list, tuple)):
        raise InvalidError(f"with a list of keys, {name} must be a list too, not a {type(given).__name__}")
    if len(given) != len(keys):
        raise InvalidError(f"there are {len(keys)} keys, but {name} has {len(given)} elements")
    return list(given)


def _check_fit(role: str, array: Any, spec: Spec, shape: tuple[int, ...]) -> str:
    """Check an array's dtype and shape, and return its kind."""
    kind, own_dtype, own_shape = arrays.describe(array)
    if own_dtype != spec.dtype or own_shape != shape:
        needed = f"the key is {spec.show()}" if shape == spec.shape else f"these rows are {spec.dtype} {list(shape)}"
        raise InvalidError(f"{role} is {own_dtype} {list(own_shape)}, but {needed}")
    return kind


def _target(call: Call, key: KnownKey, out: Any, shape: tuple[int, ...]) -> Array:
    kind = _check_fit("out", out, key.spec, shape)
    return arrays.writable(out, kind, key.spec.dtype, call.finishers)


def _farewell(error: BaseException | None) -> str:
    """Return what the servers, and through them the other workers, are told of why this worker left."""
    text = explain(error) if isinstance(error, Exception) else type(error).__name__
    return text[:500]


@atexit.register
def _report_uncaught_exception() -> None:
    """Tell the servers of stores that are still open. The connection is closed next, which they take for success."""
    error = getattr(sys, "last_value", None)
    if error is None or hasattr(sys, "ps1"):  # at a prompt, an exception ends nothing
        return
    for dispatcher in list(_dispatchers):
        call = Call("close a key-value store", 0)
        with contextlib.suppress(DaemonError):  # a forked child has no stores of its own
            dispatcher.close(call, _farewell(error))
            call.wait(monotonic() + _EXIT_WAIT)
