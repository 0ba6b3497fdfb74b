"""The tensors that a fetch fills in place."""

import math
from collections.abc import Mapping
from typing import Any

from . import _payload, _publish, _shards
from ._errors import InvalidError, MismatchError
from ._payload import Payload
from ._piece import Entry, Piece
from ._store import Span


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
        pieces = dict(zip(self.payload.names, self.payload.pieces, strict=True))
        if not self.boxes:
            return [Span(0, [pieces[name] for name in entries])]
        return [_span(starts[name], whole, self.boxes.get(name), pieces[name]) for name, whole in entries.items()]


def _span(start: int, whole: Entry, box: tuple[int, ...] | None, target: Piece) -> Span:
    """`box` is where a shard starts in its tensor."""
    if not box:
        return Span(start, [target])
    shape = whole[2]
    strides = tuple(target.form.itemsize * math.prod(shape[dim + 1 :]) for dim in range(len(shape)))
    return Span(start + sum(index * stride for index, stride in zip(box, strides, strict=True)), [target], strides)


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
