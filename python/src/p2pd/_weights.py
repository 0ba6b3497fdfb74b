"""What a fetch returns."""

import collections
import threading
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

from . import _payload
from ._errors import AbortedError, Error, InvalidError, LostError, MismatchError
from ._out import Out
from ._payload import Payload
from ._piece import Entry
from ._window import Errand, again

# The least time that a copy from the daemon gets, so that a short timeout does not tear a model.
_COPY_PATIENCE = 300.0


class Opened:
    """A version that the daemon holds for this client."""

    def __init__(self, errand: Errand, keys: list[str] | None, **wish: int) -> None:
        self.errand, self._keys, self._handle = errand, keys, 0
        self._lock = threading.Lock()
        opened = self._open(**wish)
        self.version: int = opened["version"]
        self.entries: dict[str, Entry] = {}
        self.starts: dict[str, int] = {}
        self._equals = {e["name"]: e.get("same_as", e["name"]) for e in opened["entries"]}
        end = 0
        for e in opened["entries"]:
            self.entries[e["name"]] = (e.get("kind", ""), e["dtype"], tuple(e["shape"] or ()), e["size"])
            self.starts[e["name"]], end = end, end + e["size"]

    def _open(self, **wish: int) -> Any:
        self._handle, opened = self.errand.ask("open", keys=self._keys, **wish)
        if cause := opened.get("lost"):
            error = LostError(f"{self.errand.description}: {cause}")
            error.version = opened["version"]
            raise error
        return opened

    def read(self, start: int, payload: Payload) -> None:
        """If the daemon restarts meanwhile, its node fetches the same version again."""
        opened = True

        def attempt() -> None:
            nonlocal opened
            if not opened:
                self._open(version=self.version)
            opened = False
            self.errand.move(self._handle, start, payload, into_store=False)

        with self._lock:
            self.errand.extend(_COPY_PATIENCE)
            again(attempt)

    def allocate(self, device: Any) -> dict[str, Any]:
        tensors = {name: _payload.allocate_one(entry, device) for name, entry in self.entries.items()}
        self.read(0, Payload(tensors, True))
        return tensors

    def fill(self, out: Out) -> dict[str, Any]:
        """Check all of `out` before any of it is written."""
        try:
            out.check(self.entries, self._equals, self.version)
        except MismatchError as error:
            raise MismatchError(f"{self.errand.description}: {error}") from None
        try:
            if not out.boxes:
                out.payload.reorder(list(self.entries))
                self.read(0, out.payload)
            for name in self.entries if out.boxes else ():
                self._fill_one(name, out.payload.value[name], out.boxes.get(name))
        except Error as error:  # a worker that waits out timeouts and lost versions must not serve on after this
            raise AbortedError(f"{error}; out may hold parts of two versions") from error
        return {name: out.tensors[name] for name in self.entries}

    def _fill_one(self, name: str, target: Any, box: tuple[int, ...] | None) -> None:
        """Read only the rows that a shard is in."""
        _, dtype, shape, _ = self.entries[name]
        if not box:
            self.read(self.starts[name], Payload(target, True))
        elif target.numel():
            rows = _payload.library("torch").allocate(dtype, (target.shape[0], *shape[1:]), None)
            self.read(self.starts[name] + box[0] * rows[0].nbytes, Payload(rows, True))
            for dim in range(1, len(shape)):
                rows = rows.narrow(dim, box[dim], target.shape[dim])
            target.copy_(rows)


class Weights(Mapping[str, Any]):
    """What `Daemon.fetch` returns: the tensors of one version, by name.

    If it is lazy, each is copied out of the daemon when it is asked for, so `items()` yields them one at a time.
    The daemon then holds the version until this is closed or dropped.
    """

    def __init__(self, opened: Opened, tensors: dict[str, Any] | None, device: Any, owner: object) -> None:
        self._opened, self._tensors, self._device = opened, tensors, device
        self._owner = owner if tensors is None else None  # the connection stays open while this needs it
        self._closed = False
        self._release = weakref.finalize(self, opened.errand.channel.later, opened.errand.release)
        self._release.atexit = False
        if tensors is not None:
            self.close()

    @property
    def name(self) -> str:
        """The name that was fetched."""
        return self._opened.errand.name

    @property
    def version(self) -> int:
        """The version's number, for the next `newer_than`."""
        return self._opened.version

    def __getitem__(self, key: str) -> Any:
        if self._tensors is not None:
            return self._tensors[key]
        if self._closed:
            raise InvalidError(f"version {self.version} of {self.name!r} was fetched lazily, and has been closed")
        tensor = _payload.allocate_one(self._opened.entries[key], self._device)
        self._opened.read(self._opened.starts[key], Payload(tensor, True))
        return tensor

    def __iter__(self) -> Iterator[str]:
        return iter(self._opened.entries)

    def __len__(self) -> int:
        return len(self._opened.entries)

    def __contains__(self, key: object) -> bool:
        return key in self._opened.entries

    def close(self) -> None:
        """Let the daemon give the version up. It may be repeated, and matters only if this is lazy."""
        self._closed, self._owner = True, None
        if self._release.detach():
            self._opened.errand.release()

    def __reduce__(self) -> tuple[Any, ...]:
        """It is saved as a state dict is."""
        return collections.OrderedDict, (), None, None, iter(self.items())

    def __enter__(self) -> "Weights":  # noqa: PYI034
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<p2pd.Weights {self.name!r}, version {self.version}, {len(self)} tensors>"
