"""What a fetch returns."""

import collections
import functools
import json
import logging
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

from . import _jobs, _payload
from ._errors import AbortedError, Error, InvalidError, LostError, MismatchError, PeerLostError
from ._operation import Operation
from ._out import Contents, Fit, Out
from ._payload import Payload, piece_of
from ._piece import Entry
from ._store import Errand, Read, Span, WholeRead, again, batches

# The least time that a copy from the daemon gets, so that a short timeout does not tear a model.
_COPY_PATIENCE = 300.0
_TORN = "out may hold parts of two versions"
_ELSEWHERE = "; if it was published to a PyTorch job's own daemons, only that job sees it"

T = TypeVar("T")

_wait_explained = threading.Event()


def _explain_wait(errand: Errand) -> None:
    """Log, once in a process, that a name is unknown. The fetch would say so only at its timeout."""
    if _wait_explained.is_set():
        return
    try:
        _, found = Errand(errand.channel, "list", errand.name, errand.token, errand.left()).ask("list")
        unknown = "no node holds a version of this name under this token" + (_jobs.hint() or _ELSEWHERE)
        cause = found.get("doubt") or ("" if found["versions"] else unknown)
    except PeerLostError as error:
        cause = str(error)
    except Error:
        return  # the fetch itself meets this too
    if cause:
        _wait_explained.set()
        logging.getLogger("p2pd").warning("p2pd: %s is still waiting: %s", errand.description, cause)


class Wish(NamedTuple):
    """Which version a fetch wants, and which of its tensors. They are the fields of an `open`."""

    newer_than: int
    version: int
    tensors: dict[str, Any]

    def fields(self) -> dict[str, Any]:
        return {"newer_than": self.newer_than, "version": self.version, **self.tensors}


class Opened:
    """A version that the daemon holds for this client."""

    def __init__(self, errand: Errand, wish: Wish, asked: Operation | None = None) -> None:
        """`asked` is an `open` for the wish that has ended, if the caller has made one."""
        self.errand, self._wish, self._asked, self._handle = errand, wish, asked, 0
        self._is_pinned = bool(wish.version)
        self._choose(wish.newer_than, wish.version)

    def _choose(self, newer_than: int, version: int) -> None:
        opened = again(lambda: self._read_description(self._open(newer_than, version)))
        self.version: int = opened["version"]
        self.entries: dict[str, Entry] = {}
        self.starts: dict[str, int] = {}
        self._equals = {e["name"]: e.get("same_as", e["name"]) for e in opened["entries"]}
        self._others = opened.get("others", [])
        self.metadata = {} if opened.get("metadata") is None else opened["metadata"]
        end = 0
        for e in opened["entries"]:
            self.entries[e["name"]] = (e.get("kind", ""), e["dtype"], tuple(e["shape"] or ()), e["size"])
            self.starts[e["name"]], end = end, end + e["size"]

    def _open(self, newer_than: int, version: int) -> Any:
        errand = self.errand
        op, self._asked = self._asked, None
        if op is None:
            op = errand.question("open", **self._wish._replace(newer_than=newer_than, version=version).fields())
            errand.run(op, None if newer_than or version else lambda: _explain_wait(errand))
        elif op.error:
            raise op.error

        self._handle, opened = op.number, op.result
        if cause := opened.get("lost"):
            error = LostError(f"{errand.description}: {cause}", node=opened.get("lost_node"))
            error.version = opened["version"]
            raise error
        return opened

    def _read_description(self, opened: Any) -> Any:
        """Complete an answer that no frame could hold."""
        if "long" not in opened:
            return opened
        text = bytearray(opened["long"]["size"])
        self.errand.restart(max(self.errand.timeout, _COPY_PATIENCE))
        self.errand.run(Read(self.errand, self._handle, [Span(opened["long"]["offset"], [piece_of(text, True)])]))
        return json.loads(text)

    def read(self, start: int, value: Any) -> None:
        spans = [Span(start, Payload(value, True).pieces)]

        def copy(handle: int) -> None:
            for batch in batches(spans):
                self.errand.run(Read(self.errand, handle, batch))

        self._copy(copy)

    def _copy(self, copy: Callable[[int], None]) -> None:
        """If the daemon restarts meanwhile, its node fetches the same version again."""
        tried = 0

        def attempt() -> None:
            nonlocal tried
            if tried == self._handle:  # or else another thread has opened it again
                self._open(0, self.version)
            tried = self._handle
            copy(tried)

        self.errand.restart(max(self.errand.timeout, _COPY_PATIENCE))
        again(attempt)

    def _this_or_newer(self, take: Callable[[], T]) -> T:
        """If the version has gone with a daemon, take a newer one in its place, unless the caller has named it."""
        while True:
            try:
                return take()
            except LostError:
                if self._is_pinned or not self._is_superseded():
                    raise
            self._choose(self.version, 0)

    def _is_superseded(self) -> bool:
        _, found = self.errand.ask("list")
        return any(held["version"] > self.version for held in found["versions"])

    def allocate(self, device: Any) -> dict[str, Any]:
        def take() -> dict[str, Any]:
            tensors = {name: _payload.allocate_one(*entry[:3], device) for name, entry in self.entries.items()}
            self.read(0, tensors)
            return tensors

        return self._this_or_newer(take)

    def _fit(self, out: Out) -> Fit:
        try:
            return out.fit(Contents(self.version, self.entries, self.starts, self._equals, self._others))
        except MismatchError as error:
            raise MismatchError(f"{self.errand.description}: {error}") from None

    def fill(self, out: Out) -> Fit:
        """Check all of `out` before any of it is written, and write all of it before any signal is handled."""
        copies: list[WholeRead] = []

        def copy(fit: Fit, handle: int) -> None:
            copies.append(WholeRead(self.errand, handle, fit.stages))
            copies[-1].run()

        def take() -> Fit:
            fit = self._fit(out)
            self._copy(functools.partial(copy, fit))
            return fit

        try:
            return self._this_or_newer(take)
        except BaseException as error:
            torn = any(each.has_written for each in copies) and not copies[-1].is_whole
            if torn and isinstance(error, Error):
                # A worker that waits out timeouts and lost versions must not serve on after this.
                raise AbortedError(f"{error}; {_TORN}", node=error.node) from error
            if torn:  # the daemon has stalled or gone, and then the caller was interrupted
                raise error from AbortedError(f"{self.errand.description}: the copy could not be finished; {_TORN}")
            raise


class Weights(Mapping[str, Any]):
    """What `Daemon.fetch` returns: the tensors of one version, by name.

    If it is lazy, each is copied out of the daemon when it is asked for, so `items()` yields them one at a time.
    The daemon then holds the version until this is closed or dropped.

    After `strict=False`, `missing_keys` are the tensors of `out` that were not filled, and `unexpected_keys` those of
    the version that `out` does not have.
    """

    def __init__(self, opened: Opened, tensors: dict[str, Any] | None, device: Any, owner: object) -> None:
        self._opened, self._tensors, self._device = opened, tensors, device
        self._names = opened.entries if tensors is None else tensors
        self._owner = owner if tensors is None else None  # the connection stays open while this needs it
        self._closed = False
        self.missing_keys: list[str] = []
        self.unexpected_keys: list[str] = []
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

    @property
    def metadata(self) -> Any:
        """What the publisher gave as `metadata`, or an empty dict."""
        return self._opened.metadata

    def __getitem__(self, key: str) -> Any:
        if self._tensors is not None:
            return self._tensors[key]
        if self._closed:
            raise InvalidError(f"version {self.version} of {self.name!r} was fetched lazily, and has been closed")
        tensor = _payload.allocate_one(*self._opened.entries[key][:3], self._device)
        self._opened.read(self._opened.starts[key], tensor)
        return tensor

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __contains__(self, key: object) -> bool:
        return key in self._names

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
