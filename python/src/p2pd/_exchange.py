"""How a newcomer takes the state from the members that hold it, over a step's group.

docs/elastic-reference.md has the messages.

    manifests  each source describes its state, and the newcomer checks that its own fits the first source's
    slices     the newcomer asks each source for a few, and for another as each arrives, so fast ones send more
    hashes     the first source, which is the reference, hashes every slice meanwhile. So does the second
    repair     a slice that is not as the reference has it is taken from the reference

After an error, transfers may still be in flight. The caller closes the group, which ends them.
"""

import functools
import json
import logging
import queue
import struct
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from . import _slices
from ._arguments import Deadline
from ._channel import Channel
from ._errors import AbortedError, Error
from ._future import Future
from ._group import Group
from ._operation import Hash
from ._slices import Slice
from ._state import Manifest, State, entries_of

_log = logging.getLogger("p2pd")

# The tags are the lowest, which programs are the least likely to use.
_MANIFEST, _HASHES, _REQUEST, _SLICE = range(-(2**63), -(2**63) + 4)
# Any other request is a slice's index.
_DONE = -1

# More would add nothing to what one newcomer can take in, and each is held up until it has finished.
MAX_SOURCES = 8
_HASHERS = 2
# A source is asked for one more slice at a time with each that it delivers, so a slow one never has many to finish.
_FIRST_WINDOW, _MAX_WINDOW = 2, 4
_NAMES_SHOWN = 5


class _Side:
    """What both sides have: transfers in flight, each with what follows it."""

    def __init__(self, channel: Channel, group: Group, deadline: Deadline) -> None:
        self._channel, self._group, self._deadline = channel, group, deadline
        self._in_flight = 0
        self._ended: queue.SimpleQueue[tuple[Future[Any], Callable[[Any], None] | None]] = queue.SimpleQueue()

    def _send(self, message: Any, rank: int, tag: int) -> None:
        self._track(self._group.isend(message, rank, tag, timeout=self._deadline.left()), None)

    def _receive(self, rank: int, tag: int, out: Any, then: Callable[[Any], None]) -> None:
        self._track(self._group.irecv(rank, tag, out=out, timeout=self._deadline.left()), then)

    def _track(self, future: Future[Any], then: Callable[[Any], None] | None) -> None:
        self._in_flight += 1
        future.add_done_callback(lambda _: self._ended.put((future, then)))

    def _handle_next(self) -> None:
        """Wait for any transfer to end. Each has a timeout, so one will."""
        future, then = self._ended.get()
        self._in_flight -= 1
        result = future.result()
        if then:
            then(result)

    def _handle_all(self) -> None:
        while self._in_flight:
            self._handle_next()

    def _hash(self, hashed: Slice) -> int:
        op = Hash(hashed.parts)
        self._channel.run(op, self._deadline.left())
        return int(op.result)


class Source(_Side):
    _slices: list[Slice]

    def serve(self, state: State, sources: Sequence[int], newcomers: Sequence[int]) -> None:
        """Return once every newcomer has the whole state."""
        manifest = json.dumps(state.manifest()).encode()
        for rank in newcomers:
            self._send(manifest, rank, _MANIFEST)
            self._await_request(rank)
        self._slices = _slices.cut(state.pieces())

        if self._group.rank in sources[:_HASHERS]:
            hashes = self._hash_between_requests()
            for rank in newcomers:
                self._send(hashes, rank, _HASHES)
        self._handle_all()

    def _hash_between_requests(self) -> bytes:
        hashes = []
        for each in self._slices:
            while not self._ended.empty():
                self._handle_next()
            hashes.append(self._hash(each))
        return struct.pack(f"<{len(hashes)}Q", *hashes)

    def _await_request(self, rank: int) -> None:
        self._receive(rank, _REQUEST, _request(0), lambda request: self._answer(rank, request[0]))

    def _answer(self, rank: int, index: int) -> None:
        if index == _DONE:
            return
        if not 0 <= index < len(self._slices):
            node = self._group.nodes[rank]
            raise AbortedError(f"the newcomer on node {node!r} gave up taking the state", rank=rank, node=node)
        self._send(self._slices[index].parts, rank, _SLICE)
        self._await_request(rank)


class Newcomer(_Side):
    _slices: list[Slice]
    _hashes: list[int | None]  # of the slices as this member has them now, where that is known
    _wanted: deque[int]  # the slices that no source has been asked for yet
    _windows: dict[int, int]

    def take(self, state: State, sources: Sequence[int], had_state: bool) -> None:
        """Make the state equal to the first source's. Of one that this member had before, much may be right already."""
        reference = sources[0]
        manifests = self._receive_manifests(sources)
        manifest = manifests[reference]
        targets = state.fit(manifest)
        self._slices = _slices.cut(targets)
        self._hashes = [None] * len(self._slices)

        # The lists come while the slices do, since hashing a large state takes a while.
        lists = [self._group.irecv(rank, _HASHES, timeout=self._deadline.left()) for rank in sources[:_HASHERS]]
        wanted: Sequence[int] = range(len(self._slices))
        if had_state:
            self._hash_all()
            wanted = self._unlike(lists[0])
        alike = [rank for rank in sources if _layout(manifests[rank]) == _layout(manifest)]
        self._pull(wanted, alike)

        unexpected = self._unlike(lists[0])
        self._pull(unexpected, [reference])
        if _slices.may_overlap(targets):
            self._hash_all()
        if wrong := self._unlike(lists[0]):
            raise Error(
                f"{_some(self._names(wrong))} came from node {self._group.nodes[reference]!r} with the wrong hash: "
                "a program changes its state during regroup, or tensors overlap here that do not there",
                rank=reference,
                node=self._group.nodes[reference],
            )

        disputed = self._unlike(lists[-1])
        for rank in sources:
            self._send(_request(_DONE), rank, _REQUEST)
        self._handle_all()
        state.load(manifest)

        self._warn(reference, _differences(manifest, manifests.values()) or self._names([*unexpected, *disputed]))

    def _receive_manifests(self, sources: Sequence[int]) -> dict[int, Manifest]:
        futures = {rank: self._group.irecv(rank, _MANIFEST, timeout=self._deadline.left()) for rank in sources}
        return {rank: json.loads(bytes(self._result(future))) for rank, future in futures.items()}

    def _result(self, future: Future[Any]) -> Any:
        return future.result(float("inf"))  # the operation has the deadline

    def _pull(self, indices: Iterable[int], sources: Sequence[int]) -> None:
        self._wanted = deque(indices)
        self._windows = dict.fromkeys(sources, _FIRST_WINDOW)
        for _ in range(_FIRST_WINDOW):
            for rank in sources:
                self._ask(rank)
        self._handle_all()

    def _ask(self, rank: int) -> None:
        if not self._wanted:
            return
        index = self._wanted.popleft()
        self._send(_request(index), rank, _REQUEST)
        self._receive(rank, _SLICE, self._slices[index].parts, functools.partial(self._arrived, rank, index))

    def _arrived(self, rank: int, index: int, _parts: object) -> None:
        self._ask(rank)
        if self._windows[rank] < _MAX_WINDOW:
            self._windows[rank] += 1
            self._ask(rank)
        self._hashes[index] = self._hash(self._slices[index])

    def _hash_all(self) -> None:
        self._hashes = [self._hash(each) for each in self._slices]

    def _unlike(self, hash_list: Future[Any]) -> list[int]:
        """Return the slices that this member does not have as a source does."""
        theirs = [number for (number,) in struct.iter_unpack("<Q", bytes(self._result(hash_list)))]
        return [index for index, own in enumerate(self._hashes) if theirs[index : index + 1] != [own]]

    def _names(self, indices: Iterable[int]) -> set[str]:
        return {name for index in indices for name in self._slices[index].names}

    def _warn(self, reference: int, differing: set[str]) -> None:
        if differing:
            _log.warning(
                "the members of group %r hold states that differ, somewhere in %s; this member took the oldest's, "
                "on node %r",
                self._group.name,
                _some(differing),
                self._group.nodes[reference],
            )


def _request(index: int) -> memoryview:
    return memoryview(bytearray(struct.pack("q", index))).cast("q")


def _layout(manifest: Manifest) -> dict[str, object]:
    return {name: entry[1:] for name, entry in entries_of(manifest).items()}


def _differences(manifest: Manifest, others: Iterable[Manifest]) -> set[str]:
    """Return the names of what is not described alike in all."""

    def described(each: Manifest) -> dict[str, object]:
        return {**_layout(each), **each.get("values", {}), **each.get("objects", {})}

    ours = described(manifest)
    return {name for theirs in map(described, others) for name in ours | theirs if ours.get(name) != theirs.get(name)}


def _some(names: set[str]) -> str:
    shown = ", ".join(map(repr, sorted(names)[:_NAMES_SHOWN]))
    return shown if len(names) <= _NAMES_SHOWN else f"{shown} and {len(names) - _NAMES_SHOWN} more"
