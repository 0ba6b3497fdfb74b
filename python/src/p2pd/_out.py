"""The tensors that a fetch fills in place."""

import math
from collections.abc import Mapping
from ctypes import memmove
from typing import Any

from . import _payload, _publish, _shards
from ._errors import InvalidError, MismatchError
from ._payload import Payload
from ._piece import Entry, Piece
from ._window import Span


class Out:
    def __init__(self, out: Any, keys: list[str] | None) -> None:
        state = _publish.state_of(out)
        if not state:
            raise InvalidError("out is empty, so there is nothing to fill")
        self.tensors = state if keys is None else {key: state[key] for key in keys if key in state}
        local, finder = {name: _local(value) for name, value in self.tensors.items()}, _shards.Boxes()
        self.boxes = {
            name: finder.start_of(value, local[name])
            for name, value in self.tensors.items()
            if _shards.is_sharded(value)
        }
        self.payload = Payload(local, True)
        if hasattr(out, "parameters") and hasattr(out, "buffers"):
            _check_live(out, self.payload.value)

    def check(self, entries: dict[str, Entry], equals: Mapping[str, str], version: int) -> None:
        """Raise how it differs from a version. `equals` names, for each entry, the first that has the same bytes."""
        expected, ties = self.payload.entries(), _payload.ties(self.payload)
        for name in self.boxes:
            whole = self.tensors[name]
            expected[name] = (*expected[name][:2], tuple(whole.shape), whole.numel() * whole.element_size())
        sources: dict[str, str] = {}
        for name in entries:
            if name in ties and equals[other := sources.setdefault(ties[name], name)] != equals[name]:
                raise MismatchError(f"{other!r} and {name!r} share memory in out, but differ in version {version}")
        # Checkpoints leave out all but one of the names of a tied weight.
        expected = {name: entry for name, entry in expected.items() if name in entries or ties[name] not in sources}
        _payload.compare(entries, expected, f"version {version}", "out")

    def spans(self, entries: dict[str, Entry], starts: Mapping[str, int]) -> list[Span]:
        """Return what to read of a version that fits, and where it goes."""
        payload = self.payload
        payload.reorder(list(entries))
        if not self.boxes:
            return [Span(0, payload.size, payload.write)]
        pieces = zip(payload.names, payload.pieces, strict=True)
        return [_span(starts[name], entries[name], self.boxes.get(name), p) for name, p in pieces if p.entry[3]]


def _span(start: int, whole: Entry, box: tuple[int, ...] | None, target: Piece) -> Span:
    """Of a shard's tensor, read only the rows that the shard is in."""
    if not box:
        return Span(start, target.entry[3], target.write)
    shape, extent = whole[2], target.entry[2]
    row = whole[3] // shape[0]
    copy = target.write if extent[1:] == shape[1:] else _Cutter(shape, box, target).write
    return Span(start + box[0] * row, extent[0] * row, copy)


class _Cutter:
    """Gathers whole rows, and then cuts a shard out of them."""

    def __init__(self, shape: tuple[int, ...], box: tuple[int, ...], target: Piece) -> None:
        self._box, self._target = box, target
        extent, size = target.entry[2:]
        self._bytes_shape = (extent[0], *shape[1:], size // math.prod(extent))
        self._rows: Any = None

    def write(self, offset: int, length: int, source: int) -> None:
        if offset == 0:
            self._rows = _payload.library("torch").allocate("uint8", self._bytes_shape, None)
        memmove(self._rows.data_ptr() + offset, source, length)
        if offset + length < self._rows.nbytes:
            return
        shard, self._rows = self._rows, None
        for dim in range(1, len(self._box)):
            shard = shard.narrow(dim, self._box[dim], self._target.entry[2][dim])
        shard = shard.contiguous()
        self._target.write(0, shard.nbytes, shard.data_ptr())


def _local(value: Any) -> Any:
    return _shards.local(value) if _shards.is_sharded(value) else value


def _check_live(module: Any, state: Mapping[str, Any]) -> None:
    def storage(tensor: Any) -> int:
        return int(tensor.untyped_storage().data_ptr())

    live = {storage(_local(tensor)) for tensor in (*module.parameters(), *module.buffers())}
    for name, value in state.items():
        if not hasattr(value, "untyped_storage") or (value.numel() and storage(value) not in live):
            raise InvalidError(
                f"out.state_dict() gives a copy for {name!r}, and filling that would not change the module: "
                "fetch without out, and call load_state_dict"
            )
