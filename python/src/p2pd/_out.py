"""The tensors that a fetch fills in place."""

from collections.abc import Mapping
from typing import Any

from . import _payload, _publish, _shards
from ._errors import InvalidError, MismatchError
from ._payload import Payload
from ._piece import Entry


class Out:
    def __init__(self, out: Any, keys: list[str] | None) -> None:
        state = _publish.state_of(out)
        self.tensors = state if keys is None else {key: state[key] for key in keys if key in state}
        self.boxes = {name: _shards.box(value) for name, value in self.tensors.items() if _shards.is_sharded(value)}
        self.payload = Payload({name: _local(value) for name, value in self.tensors.items()}, True)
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
