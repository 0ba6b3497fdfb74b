"""How one rank, or several together, make a version."""

import array
import collections
import contextlib
import hashlib
import itertools
import struct
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from . import _errors, _payload, _shards, _wire
from ._errors import AbortedError, Error, InvalidError
from ._group import Group
from ._payload import Payload
from ._window import Errand, again

# What a rank tells the others: a number, or else the name of an error's class and its text.
_OUTCOME = struct.Struct(f"<Q32s{_wire.MAX_REASON // 4}s")

# Each rank counts its calls, failed ones too, so that the shards of one step never meet those of another.
_calls_by_group: "weakref.WeakKeyDictionary[Group, Iterator[int]]" = weakref.WeakKeyDictionary()
_calls_by_label: dict[str, Iterator[int]] = collections.defaultdict(itertools.count)


def state_of(weights: Any) -> Mapping[str, Any]:
    state = weights.state_dict() if hasattr(weights, "state_dict") else weights
    if not isinstance(state, Mapping):
        raise InvalidError(f"weights must be a dict of tensors or a module, not this {type(weights).__name__}")
    return state


def count_call(group: Group) -> int:
    if not isinstance(group, Group):
        raise InvalidError(f"group must be what Daemon.group returns, not this {type(group).__name__}")
    return next(_calls_by_group.setdefault(group, itertools.count()))


def alone(errand: Errand, state: Mapping[str, Any]) -> int:
    entries, payload = _describe(state)

    def attempt() -> int:
        handle, draft = errand.ask("draft", entries=entries)
        errand.move(handle, 0, payload, into_store=True)
        return int(errand.ask("commit", drafts=[draft])[1])

    return _with_drafts(errand, attempt)


def _with_drafts(errand: Errand, attempt: Callable[[], int]) -> int:
    def released() -> int:
        try:
            version = attempt()
            errand.release()
        except BaseException:  # unlike `finally`, this covers an interrupt of the release
            errand.release()
            raise
        return version

    return again(released)


def in_group(errand: Errand, weights: Any, group: Group, call: int) -> int:
    while not _in_step(errand, group, call):
        pass
    return _together(errand, weights, group)


def over_meshes(errand: Errand, state: Mapping[str, Any], ranks: list[int], join: Callable[..., Group]) -> int:
    """Form a group for this one call. `join` is `Daemon.group`."""
    # The token goes into the group's name too, or jobs that share a name would refuse each other.
    label = f"publish/{errand.name}/{hashlib.sha256(repr((ranks, errand.token)).encode()).hexdigest()[:12]}"
    call, place = next(_calls_by_label[label]), ranks.index(_shards.own_rank())
    while True:
        with join(label, place, len(ranks), token=errand.token, timeout=errand.left()) as group:
            if _in_step(errand, group, call):
                return _together(errand, state, group)


@contextlib.contextmanager
def _as_part_of(errand: Errand) -> Iterator[None]:
    try:
        yield
    except Error as error:
        # Only a verdict may make a rank begin again, or the others would not.
        kind = Error if isinstance(error, AbortedError) else type(error)
        raise kind(f"{errand.description}: {error}") from None


def _in_step(errand: Errand, group: Group, call: int) -> bool:
    """Tell whether all ranks are in the same call. One that is behind fails, as the others' call has."""
    calls = array.array("q", [0] * group.size)
    with _as_part_of(errand):
        group.all_gather(calls, array.array("q", [call]), timeout=errand.left())
    if call < max(calls):
        raise AbortedError(f"{errand.description}: rank {calls.index(max(calls))} has given this call up already")
    return call == min(calls)


def _together(errand: Errand, weights: Any, group: Group) -> int:
    """Each rank writes a draft, and rank 0 commits them all. Every rank gets the same number or the same error."""
    foreign: list[Exception] = []

    def write() -> int:
        try:
            entries, payload = _describe(state_of(weights))
            handle, draft = errand.ask("draft", entries=entries)
            errand.move(handle, 0, payload, into_store=True)
        except Error:
            raise
        except Exception as error:
            foreign.append(error)
            raise Error(f"{errand.description}: {error!r}") from error
        return int(draft["id"])

    def commit(outcomes: bytearray) -> int:
        ids = [_unpack(outcome) for outcome in _OUTCOME.iter_unpack(outcomes)]
        drafts = [{"node": node, "id": draft} for node, draft in zip(group.nodes, ids, strict=True)]
        return int(errand.ask("commit", drafts=drafts)[1])

    def attempt() -> int:
        outcomes, verdict = bytearray(_OUTCOME.size * group.size), bytearray(_OUTCOME.size)
        with _as_part_of(errand):
            group.gather(outcomes, _pack(write, f" (on rank {group.rank})"), 0, timeout=errand.left())
            if group.rank == 0:
                verdict[:] = _pack(lambda: commit(outcomes), "")
            group.broadcast(verdict, 0, timeout=errand.left())
        if foreign:
            raise foreign.pop()
        return _unpack(_OUTCOME.unpack(verdict))

    return _with_drafts(errand, attempt)


def _pack(step: Callable[[], int], where: str) -> bytes:
    try:
        return _OUTCOME.pack(step(), b"", b"")
    except Error as error:
        return _OUTCOME.pack(0, type(error).__name__.encode(), _wire.as_sent(f"{error}{where}").encode())


def _unpack(outcome: tuple[Any, ...]) -> int:
    number, (kind, text) = outcome[0], (field.rstrip(b"\0").decode(errors="replace") for field in outcome[1:])
    if kind:
        raise {known.__name__: known for known in _errors.Error.__subclasses__()}.get(kind, Error)(text)
    return int(number)


def _describe(state: Mapping[str, Any]) -> tuple[list[dict[str, Any]], Payload]:
    """Return the entries, and the bytes that this rank writes. Tied weights are written once."""
    boxes, local = {}, {}
    for name, value in state.items():
        if not _shards.is_sharded(value):
            local[name] = value
        elif _shards.is_first_copy(name, value):
            local[name], boxes[name] = _shards.local(value), (_shards.box(value), tuple(value.shape))
    whole = Payload(local, False)
    entries, ties = [], _payload.ties(whole)
    for name, (kind, dtype, shape, size) in whole.entries().items():
        entry = {"name": name, "kind": kind, "dtype": dtype, "shape": shape, "size": size}
        if name in boxes:
            entry |= {"start": boxes[name][0], "shape": boxes[name][1], "extent": shape}
        if (first := ties[name]) != name and boxes.get(first) == boxes.get(name):
            entry |= {"same_as": first, "size": 0}
            del local[name]
        entries.append(entry)
    return entries, Payload(local, False)
