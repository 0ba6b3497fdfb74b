"""How one rank, or several together, make a version."""

import struct
from collections.abc import Callable, Mapping
from typing import Any

from . import _errors, _shards, _wire
from ._errors import AbortedError, Error, InvalidError
from ._group import Group
from ._payload import Payload
from ._window import Errand, again

# What a rank tells the others: a number, or else the name of an error's class and its text.
_OUTCOME = struct.Struct(f"<Q32s{_wire.MAX_REASON // 4}s")


def state_of(weights: Any) -> Mapping[str, Any]:
    state = weights.state_dict() if hasattr(weights, "state_dict") else weights
    if not isinstance(state, Mapping):
        raise InvalidError(f"weights must be a dict of tensors or a module, not a {type(weights).__name__}")
    return state


def alone(errand: Errand, state: Mapping[str, Any]) -> int:
    entries, payload = _describe(state)

    def attempt() -> int:
        handle, draft = errand.ask("draft", entries=entries)
        try:
            errand.move(handle, 0, payload, into_store=True)
            return int(errand.ask("commit", drafts=[draft])[1])
        finally:
            errand.release(handle)

    return again(attempt)


def together(errand: Errand, state: Mapping[str, Any], group: Group) -> int:
    """Each rank writes a draft, and rank 0 commits them all. Every rank gets the same number or the same error."""
    handles = []

    def write() -> int:
        entries, payload = _describe(state)
        handle, draft = errand.ask("draft", entries=entries)
        handles.append(handle)
        errand.move(handle, 0, payload, into_store=True)
        return int(draft["id"])

    def commit(outcomes: bytearray) -> int:
        ids = [_unpack(outcome) for outcome in _OUTCOME.iter_unpack(outcomes)]
        drafts = [{"node": node, "id": draft} for node, draft in zip(group.nodes, ids, strict=True)]
        return int(errand.ask("commit", drafts=drafts)[1])

    def attempt() -> int:
        outcomes, verdict = bytearray(_OUTCOME.size * group.size), bytearray(_OUTCOME.size)
        try:
            group.gather(outcomes, _pack(write, f" (on rank {group.rank})"), 0, timeout=errand.left())
            if group.rank == 0:
                verdict[:] = _pack(lambda: commit(outcomes), "")
            group.broadcast(verdict, 0, timeout=errand.left())
        except Error as error:
            # Only a verdict may make a rank begin again, or the others would not.
            kind = Error if isinstance(error, AbortedError) else type(error)
            raise kind(f"{errand.description}: {error}") from None
        finally:
            while handles:
                errand.release(handles.pop())
        return _unpack(_OUTCOME.unpack(verdict))

    return again(attempt)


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
            local[name], boxes[name] = _shards.local(value), _shards.box(value)
    entries: list[dict[str, Any]] = []
    seen: dict[Any, str] = {}
    for name, piece in zip(list(local), Payload(local, False).pieces, strict=True):
        kind, dtype, shape, size = piece.entry
        entry = {"name": name, "kind": kind, "dtype": dtype, "shape": shape, "size": size}
        if name in boxes:
            entry |= {"shape": tuple(state[name].shape), "start": boxes[name], "extent": shape}
        # A rank whose shard is empty cannot see a tie, so shards are not tied.
        elif piece.dense and size and (first := seen.setdefault((piece.entry, piece.bounds()), name)) != name:
            entry |= {"same_as": first, "size": 0}
            del local[name]
        entries.append(entry)
    return entries, Payload(local, False)
