"""An elastic job's state, taken apart into named tensors, plain values and objects.

A holder describes its state in a manifest. A newcomer checks that its own fits that, receives into its tensors, and
then loads the rest.
"""

from collections.abc import Mapping, MutableMapping
from typing import Any

from . import _nested, _payload, _values
from ._errors import InvalidError, MismatchError
from ._piece import Entry, Piece
from ._values import Path, Slot, name_of

Manifest = dict[str, Any]

_THEIRS, _OURS = "the job's state", "this member's state"


class State:
    """The tensors of modules, dicts and lists are fixed: every member must have the same.

    Those of an object, such as an optimizer, are not. It may make them on its first step, so a newcomer has none yet.
    """

    def __init__(self, state: Any, writable: bool) -> None:
        self._writable = writable
        self._tensors: dict[str, Any] = {}
        self._pieces: dict[str, Piece] = {}
        self._values: dict[str, Any] = {}  # encoded
        self._places: dict[str, tuple[Any, Any]] = {}  # each value's container, and its key there
        self._objects: dict[str, Any] = {}
        self._modules: list[tuple[Any, Any]] = []  # each with its state_dict

        if isinstance(state, (Mapping, list, tuple)):
            self._add_items((), state)
        elif state is not None:
            self._add((), state)
        self._fixed = set(self._tensors)

        self._described_objects = {name: self._describe(name, each) for name, each in self._objects.items()}
        self._ties = self._find_ties()

    # ---- Taking apart ----

    def _add(self, path: Path, value: Any) -> None:
        if _values.is_container(type(value)):
            self._add_items(path, value)
        elif not (_nested.has_state_dict(value) and hasattr(value, "load_state_dict")):
            self._add_tensor(name_of(path), value)
        elif _nested.is_module(value):
            items = value.state_dict()
            self._modules.append((value, items))
            self._add_items(path, items)
        else:
            self._check_unused(name_of(path))
            self._objects[name_of(path)] = value

    def _add_items(self, path: Path, container: Any) -> None:
        _values.check_depth(path)
        for key, item in _values.items_of(container):
            if _values.is_plain(item):
                self._add_value((*path, key), container)
            else:
                self._add((*path, key), item)

    def _add_value(self, path: Path, container: Any) -> None:
        name, key = name_of(path), path[-1]
        self._check_unused(name)
        if not isinstance(container, (MutableMapping, list)):
            raise InvalidError(f"{name!r} is in a {type(container).__name__}, so it cannot be replaced: use a dict")
        self._values[name] = self._encode(path, container[key])
        self._places[name] = (container, key)

    def _describe(self, name: str, holder: Any) -> dict[str, Any]:
        return {"type": type(holder).__name__, "state": self._encode((name,) if name else (), holder.state_dict())}

    def _encode(self, path: Path, value: Any) -> Any:
        return _values.encode(_values.map_leaves(value, self._to_slot, path))

    def _to_slot(self, path: Path, leaf: Any) -> Any:
        if _values.is_plain(leaf):
            return leaf
        self._add_tensor(name_of(path), leaf)
        return Slot(name_of(path))

    def _add_tensor(self, name: str, tensor: Any) -> None:
        self._check_unused(name)
        try:
            self._pieces[name] = _payload.piece_of(tensor, self._writable)
        except InvalidError as error:
            where = f"{name!r} in the state" if name else "the state"
            raise InvalidError(
                f"{where}: {error}. A state may also hold modules, plain values, and objects with state_dict "
                "and load_state_dict"
            ) from None
        self._tensors[name] = tensor

    def _check_unused(self, name: str) -> None:
        if name in self._tensors or name in self._values or name in self._objects:
            raise InvalidError(f"two things in the state have the name {name!r}")

    def _find_ties(self) -> dict[str, str]:
        """Return, for each tensor that is the very same memory as an earlier one, that one's name."""
        firsts: dict[object, str] = {}
        ties = {}
        for name in sorted(self._pieces, key=lambda name: (name not in self._fixed, name)):
            piece = self._pieces[name]
            strides = None if piece.dense else getattr(piece, "strides", None)
            first = firsts.setdefault((piece.entry[1:], piece.address, strides), name)
            if first != name and piece.entry[3]:
                ties[name] = first
        return ties

    # ---- A holder ----

    def manifest(self) -> Manifest:
        tensors = [
            {"name": name, **dict(zip(("kind", "dtype", "shape", "size"), piece.entry, strict=True))}
            for name, piece in self.pieces().items()
        ]
        return {"tensors": tensors, "ties": self._ties, "values": self._values, "objects": self._described_objects}

    def pieces(self) -> dict[str, Piece]:
        """Return the tensors that cross, in their order. A tied one crosses once."""
        return {name: self._pieces[name] for name in sorted(self._pieces) if name not in self._ties}

    # ---- A newcomer ----

    def fit(self, manifest: Manifest) -> dict[str, Piece]:
        """Return where a manifest's tensors go, or raise how it differs. This changes nothing of the user's."""
        self._check(manifest)
        targets = {}
        for name, entry in entries_of(manifest).items():
            own = self._pieces.get(name)
            if own is None or own.entry[1:] != entry[1:] or name in self._ties:
                self._tensors[name] = _payload.allocate_one(*entry[:3], None)
                own = _payload.piece_of(self._tensors[name], True)
            targets[name] = own
        return targets

    def _check(self, manifest: Manifest) -> None:
        values, objects, ties = (manifest.get(key, {}) for key in ("values", "objects", "ties"))
        trees = [_values.decode(described["state"]) for described in objects.values()]
        of_objects = {slot.name for slot in _nested.slots_in(trees).values()}

        entries = entries_of(manifest)
        entries |= {name: entries[first] for name, first in ties.items()}
        theirs = {name: entry for name, entry in entries.items() if name not in of_objects}
        ours = {name: piece.entry for name, piece in self._pieces.items() if name in self._fixed}
        try:
            _payload.compare(theirs, ours, _THEIRS, _OURS)
            _compare_kinds(_kinds(values, objects), _kinds(self._values, self._described_objects))
        except MismatchError as error:
            if any(name.endswith("param_groups") for name in values | self._values):
                raise MismatchError(f"{error}: put the optimizer itself in the state, not its state_dict()") from None
            raise

        for name in ours:
            if name in ties and self._ties.get(name) != ties[name]:
                raise MismatchError(f"{name!r} is tied to {ties[name]!r} in {_THEIRS}, but not in {_OURS}")
            if name in self._ties and name not in ties:
                raise MismatchError(f"{name!r} is tied to {self._ties[name]!r} in {_OURS}, but not in the job's")

    def load(self, manifest: Manifest) -> None:
        """Put the values and objects in place, once the tensors have been filled."""
        tensors = self._tensors | {name: self._tensors[first] for name, first in manifest.get("ties", {}).items()}
        for name, encoded in manifest.get("values", {}).items():
            container, key = self._places[name]
            container[key] = _values.updated(container[key], _values.decode(encoded))
        # A module's state_dict may hold copies and extra state. Loading the tensors that are its own copies nothing.
        for module, items in self._modules:
            module.load_state_dict(items)
        for name, each in self._objects.items():
            items = _nested.put_together(_values.decode(manifest["objects"][name]["state"]), tensors)
            try:
                each.load_state_dict(items)
            except (ValueError, KeyError) as error:
                raise MismatchError(f"{name!r} cannot load what {_THEIRS} has for it: {error}") from error


def entries_of(manifest: Manifest) -> dict[str, Entry]:
    return {t["name"]: (t.get("kind", ""), t["dtype"], tuple(t["shape"] or ()), t["size"]) for t in manifest["tensors"]}


def _kinds(values: Mapping[str, Any], objects: Mapping[str, Any]) -> dict[str, str]:
    kinds = dict.fromkeys(values, "a plain value")
    return kinds | {name: f"an object of class {described['type']}" for name, described in objects.items()}


def _compare_kinds(theirs: Mapping[str, str], ours: Mapping[str, str]) -> None:
    for name in sorted(theirs.keys() | ours.keys()):
        if theirs.get(name) != ours.get(name):
            given, expected = theirs.get(name, "no value or object"), ours.get(name, "none")
            raise MismatchError(f"{_THEIRS} has {given} for {name!r}, but {_OURS} has {expected}")
