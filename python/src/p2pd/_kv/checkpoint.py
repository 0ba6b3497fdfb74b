"""Saves and loads a server's state: its shards, and the state of its `update` if that has a `state_dict` method.

A checkpoint is a folder with a file for each server. Each file has a *stamp*, which is the same in files that belong
together. Workers compare the servers' stamps when they open the store, so a job cannot resume from a mixture.
"""

import concurrent.futures
import contextlib
import hashlib
import itertools
import json
import queue
import re
import secrets
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

from .. import _values
from .._errors import Error, InvalidError, MismatchError, TimeoutError
from . import arrays
from .arrays import Array
from .checkpoint_file import Draft, read_array, read_header
from .layout import Catalog, Spec
from .protocol import Key
from .shard import Shard
from .update import Update

# A worker gives only a name, so it cannot make a server write outside the folder that the server chose.
_NAME = re.compile(r"\w[\w.=+-]{0,199}", re.ASCII)


class Origin(NamedTuple):
    """The checkpoint that a server has loaded."""

    folder: str
    stamp: str


class Server(Protocol):
    """What saving and loading use of a `KVServer`."""

    _shards: dict[Key, Shard]
    _catalog: Catalog
    _update: Update | None

    @property
    def index(self) -> int: ...

    @property
    def servers(self) -> int: ...

    def _define(self, spec: Spec) -> Shard | None: ...


class Worker(Protocol):
    """What `save_all` uses of a `KVStore`."""

    @property
    def rank(self) -> int: ...

    @property
    def mode(self) -> str: ...

    def _settle(self, timeout: float | None) -> None: ...

    def _ask_servers(self, name: str, arguments: Any, timeout: float | None) -> list[Any]: ...


class Checkpoints:
    """A server's side of it. While the server serves, only `save` may be called from another thread."""

    def __init__(self, server: Server) -> None:
        self.origin: Origin | None = None
        self._server = server
        self._folder: Path | None = None
        self._update_state: Any = None  # what was loaded, until there is an update to take it
        self._drafts: dict[int, Draft] = {}  # by the rank that asked
        # These tell a save from all others: from those of another run, and from the earlier ones of this run.
        self._run_id = secrets.token_hex(8)
        self._save_numbers = itertools.count(1)
        self._committed: dict[Path, int] = {}  # the number of the save that each file is from

        self._lock = threading.Lock()  # so that serving neither begins nor ends while `save` decides who writes
        self._serving_thread: threading.Thread | None = None
        self._requests: queue.SimpleQueue[tuple[Path, concurrent.futures.Future[None]]] = queue.SimpleQueue()

    # ---- Loading ----

    def load(self, folder: Path, with_update_state: bool) -> None:
        server = self._server
        with self._find_file(folder).open("rb") as file:
            header = read_header(file)
            self._check_fit(folder, header)

            for fields in header["keys"]:
                server._define(Spec.parse(fields))
            for key in header["shards"]:
                read_array(file, server._shards[key].storage)
                server._shards[key].ready = True

            if with_update_state:
                tensors = [_read_tensor(file, *description) for description in header["tensors"]]
                self._update_state = _values.map_leaves(
                    _values.decode(header["update"]),
                    lambda _, leaf: tensors[int(leaf.name)] if isinstance(leaf, _values.Slot) else leaf,
                )
        self.origin = Origin(str(folder), header["stamp"])

    def _find_file(self, folder: Path) -> Path:
        """If this server's file is missing, another's may tell why."""
        path = self._path(folder)
        if not path.exists():
            for other in sorted(folder.glob("server-*.kv"))[:1]:
                with other.open("rb") as file:
                    self._check_servers(folder, read_header(file))
        return path

    def _check_fit(self, folder: Path, header: dict[str, Any]) -> None:
        self._check_servers(folder, header)
        if header["index"] != self._server.index:
            raise MismatchError(f"{self._path(folder)} was saved by server {header['index']}, and has been renamed")

    def _check_servers(self, folder: Path, header: dict[str, Any]) -> None:
        if header["servers"] != self._server.servers:
            raise MismatchError(
                f"checkpoint {folder} was saved with servers={header['servers']}, but this store has "
                f"servers={self._server.servers}. To change their number, load it with as many as before, "
                "pull the values, and init a new store with them"
            )

    def restore(self, update: Any) -> None:
        """Give the loaded state to the update. A server with none keeps it, for its own next save."""
        if self._update_state is None or update is None:
            return
        if not hasattr(update, "load_state_dict"):
            raise MismatchError(
                "the checkpoint has the state of an optimizer, but this update has no load_state_dict to take it. "
                "To drop that state, load with update_state=False"
            )
        update.load_state_dict(self._update_state)
        self._update_state = None

    # ---- Saving, by the server's own program ----

    def save(self, folder: Path, timeout: float) -> None:
        """Save on this thread, or have the serving thread do it as soon as no round is partly applied."""
        if self._serving_thread is threading.current_thread():
            raise InvalidError("a server cannot save from its update or a signal handler: use another thread")
        request: concurrent.futures.Future[None] = concurrent.futures.Future()
        with self._lock:
            if self._serving_thread is None:
                self._save_now(folder)
                return
            self._requests.put((folder, request))

        # A save that has begun cannot be cancelled, and is waited for.
        concurrent.futures.wait([request], min(timeout, threading.TIMEOUT_MAX))
        if request.cancel():
            raise TimeoutError(f"save to {folder}: timed out after {timeout:g} s waiting for a round to end")
        request.result()

    @contextlib.contextmanager
    def serving(self, folder: Path | None) -> Iterator[None]:
        """`folder` is where workers may have the server save."""
        with self._lock:
            self._folder, self._serving_thread = folder, threading.current_thread()
        try:
            yield
        finally:
            with self._lock:
                self._serving_thread = None
                self._settle_unfinished()

    def _settle_unfinished(self) -> None:
        while self._drafts:
            self._drafts.popitem()[1].discard()
        while not self._requests.empty():
            self._serve_request()

    def serve_requests(self) -> None:
        while not self._requests.empty() and self._key_in_mid_round() is None:
            self._serve_request()

    def _serve_request(self) -> None:
        folder, future = self._requests.get()
        if not future.set_running_or_notify_cancel():
            return
        try:
            self._save_now(folder)
        except Exception as error:  # noqa: BLE001 - it is the asker's failure, and the server goes on
            future.set_exception(error)
        else:
            future.set_result(None)

    def _save_now(self, folder: Path) -> None:
        key = self._key_in_mid_round()
        if key is not None:
            raise Error(f"cannot save: the server stopped when a round of key {key!r} was only partly applied")

        # Servers save on their own, and can agree only on the keys that they all share.
        shared = [key for key, shard in self._server._shards.items() if self._is_on_every_server(shard.spec)]
        self._write(folder, self._position(shared)).commit()

    # ---- Saving, for a worker: see `save_all` ----

    def run_command(self, arguments: dict[str, Any]) -> Any:
        rank, folder = arguments["rank"], self._folder_named(arguments["name"])
        match arguments["stage"]:
            case "describe":
                position = self._position(list(self._server._shards))
                number = next(self._save_numbers)
                return {"run": self._run_id, "number": number, "position": position, "rounds": self._rounds()}
            case "write":
                self._discard(rank)
                self._check_position(arguments["positions"][self._server.index])
                self._drafts[rank] = self._write(folder, arguments["stamp"])
            case "commit":
                self._commit(rank, folder, arguments["number"])
            case "discard":
                self._discard(rank)
        return None

    def _folder_named(self, name: str) -> Path:
        if self._folder is None:
            raise InvalidError(f"server {self._server.index} has no folder to save in: pass checkpoints= to its serve")
        return self._folder / _checked_name(name)

    def _rounds(self) -> dict[str, int | None]:
        """Return how many rounds each shard has had, or None for one that is in the middle of a round."""
        shards = self._server._shards
        return {repr(key): None if shard.is_in_mid_round else shard.rounds for key, shard in shards.items()}

    def _check_position(self, described: str) -> None:
        if self._key_in_mid_round() is not None or described != self._position(list(self._server._shards)):
            raise Error("a round went on during the save: no other thread of this worker may push meanwhile")

    def _commit(self, rank: int, folder: Path, number: int) -> None:
        if rank not in self._drafts or self._drafts[rank].path != self._path(folder):
            raise Error("another save by this worker has replaced this one: save from one thread at a time")

        # Several workers may save under one name, and reach the servers in any order. All keep the latest of those.
        if number < self._committed.get(folder, 0):
            self._discard(rank)
            return
        self._drafts.pop(rank).commit()
        self._committed[folder] = number

    def _discard(self, rank: int) -> None:
        if rank in self._drafts:
            self._drafts.pop(rank).discard()

    # ---- What both ways share ----

    def _path(self, folder: Path) -> Path:
        return folder / f"server-{self._server.index}.kv"

    def _key_in_mid_round(self) -> Any:
        return next((key for key, shard in self._server._shards.items() if shard.is_in_mid_round), None)

    def _is_on_every_server(self, spec: Spec) -> bool:
        return len(spec.bounds(self._server.servers)) == self._server.servers

    def _position(self, keys: list[Any]) -> str:
        """Return a digest of how far these keys have come. Async mode has no rounds, so there it does not change."""
        rounds = {repr(key): self._server._shards[key].rounds for key in keys}
        return _digest([self.origin and self.origin.stamp, sorted(item for item in rounds.items() if item[1])])

    def _write(self, folder: Path, stamp: str) -> Draft:
        server = self._server
        shards = {key: shard.storage for key, shard in server._shards.items() if shard.ready}
        state_dict = getattr(server._update, "state_dict", None)
        state = state_dict() if state_dict else self._update_state
        skeleton, descriptions, storages = _take_apart(state)
        header = {
            "stamp": stamp,
            "servers": server.servers,
            "index": server.index,
            "keys": list(server._catalog.specs.values()),
            "shards": list(shards),
            "update": skeleton,
            "tensors": descriptions,
        }
        return Draft(self._path(folder), header, [*shards.values(), *storages])


def save_all(store: Worker, name: str, timeout: float | None) -> None:
    """Have every server save. None replaces an earlier file until all have written their new ones."""
    arguments = {"rank": store.rank, "name": _checked_name(name)}

    def ask(stage: str, **more: Any) -> list[Any]:
        return store._ask_servers("save", arguments | more | {"stage": stage}, timeout)

    # In sync mode no round can follow this until this worker pushes again.
    store._settle(timeout)
    described = ask("describe")
    _check_rounds(described)
    positions = [server["position"] for server in described]
    number = described[0]["number"]

    # In sync mode, saves after the same round have the same content. In async mode no two need have.
    stamp = _digest([name, described[0]["run"], positions if store.mode == "sync" else number])
    try:
        ask("write", positions=positions, stamp=stamp)
    except Error as error:
        # A server that is late or gone is not waited for again. Its draft goes when it stops, or at the next save.
        if not isinstance(error, TimeoutError):
            with contextlib.suppress(Error):
                ask("discard")
        raise
    ask("commit", number=number)


def _check_rounds(described: list[Any]) -> None:
    """Refuse to save a key whose rows are from different rounds, since a resumed run could not tell."""
    first_seen: dict[str, int] = {}
    for server in described:
        for key, rounds in server["rounds"].items():
            if rounds is None or rounds != first_seen.setdefault(key, rounds):
                raise Error(
                    f"cannot save: only some rows of key {key} have had the last round. "
                    "A worker was lost in the middle of a push, or another thread of this worker is pushing"
                )


def check_origins(origins: list[Any]) -> None:
    """Refuse servers that have not all loaded the same checkpoint. Each is an `Origin` as JSON, or None."""
    stamps = [origin and Origin(*origin).stamp for origin in origins]
    other = next((server for server, stamp in enumerate(stamps) if stamp != stamps[0]), None)
    if other is not None:
        first, second = (Origin(*origins[server]).folder if origins[server] else "nothing" for server in (0, other))
        raise MismatchError(
            f"server 0 has loaded {first}, and server {other} has loaded {second}. "
            "All must load files that were saved together, after the same round"
        )


def _checked_name(name: Any) -> str:
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise InvalidError(
            f'a checkpoint\'s name is not a path, but letters, digits and "_.=+-", such as "step-100": not {name!r:.80}'
        )
    return name


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:32]


def _take_apart(state: Any) -> tuple[Any, list[Any], list[Array]]:
    """Return a state's skeleton as JSON values, and the description and the storage of each tensor in it."""
    descriptions: list[Any] = []
    storages: list[Array] = []

    def replace(path: _values.Path, leaf: Any) -> Any:
        if _values.is_plain(leaf):
            return leaf
        try:
            kind, dtype, shape = arrays.describe(leaf)
            storages.append(arrays.readable(leaf, kind, dtype))
        except InvalidError as error:
            raise InvalidError(f"cannot save {_values.place(path)} of the update's state_dict: {error}") from None
        descriptions.append([kind, dtype, shape])
        return _values.Slot(str(len(storages) - 1))

    return _values.encode(_values.map_leaves(state, replace)), descriptions, storages


def _read_tensor(file: Any, kind: str, dtype: str, shape: list[int]) -> Any:
    storage = np.empty(shape, arrays.storage_dtype(dtype))
    read_array(file, storage)
    return arrays.presenter(kind, dtype)(storage)
