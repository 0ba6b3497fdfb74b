"""Python values as JSON and back, with their types. Unlike with a pickle, a peer cannot make this run code.

A *tree* is dicts, lists and tuples whose leaves are plain values, and slots where tensors belong.
docs/socket-protocol.md lists the JSON of each.
"""

import contextlib
import dataclasses
import functools
import math
import re
import sys
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from typing import Any

from ._errors import InvalidError

Path = tuple[Any, ...]
"""The keys and indices that lead to a place in a state."""

# Each level takes a few of Python's 1,000 frames, at both ends.
MAX_DEPTH = 100

_PLAIN = frozenset([type(None), bool, int, float, complex, str, bytes])
_COLLECTIONS: dict[str, type] = {"tuple": tuple, "set": set, "frozenset": frozenset}
_DICTS: dict[str, type] = {"dict": dict, "counter": Counter, "ordered": OrderedDict}
_SLOT_KINDS = ("", "numpy", "buffer", "bytes")
_SURROGATE = re.compile("[\ud800-\udfff]")
_NUMPY_NUMBER = re.compile(r"[<>|][biufc]\d+|[<>]m8(\[\w+\])?")


@dataclasses.dataclass(frozen=True)
class Slot:
    """Where a tensor belongs. `kind`, unless it is empty, is what the tensor comes back as."""

    name: str
    kind: str = ""


# ---- Places ----


def has_surrogates(text: str) -> bool:
    """Tell whether a string holds what UTF-8 cannot."""
    return not text.isascii() and _SURROGATE.search(text) is not None


def _is_wide(number: int) -> bool:
    """Python refuses to print a very long int in decimal."""
    return number.bit_length() > 64


def _label(key: Any) -> str:
    text = hex(key) if type(key) is int and _is_wide(key) else str(key)
    return text.encode(errors="backslashreplace").decode() if has_surrogates(text) else text


def name_of(path: Path) -> str:
    """Return a place's name, such as "optimizer.state.0.exp_avg"."""
    return ".".join(map(_label, path))


def place(path: Path) -> str:
    """Return what an error calls a place."""
    return repr(name_of(path)) if path else "the state"


# ---- Walking ----


is_container: Callable[[type], bool] = functools.lru_cache(maxsize=256)(
    lambda kind: issubclass(kind, (Mapping, list, tuple))
)


def items_of(container: Any) -> Iterable[tuple[Any, Any]]:
    return container.items() if isinstance(container, Mapping) else enumerate(container)


def is_plain(value: Any, depth: int = 0) -> bool:
    """Tell whether it is made of numbers, strings and the like, with no tensor or other object among them."""
    if type(value) in _PLAIN:
        return True
    if not isinstance(value, (Mapping, list, tuple, set, frozenset)):
        return _is_numpy_scalar(value)
    items = value.values() if isinstance(value, Mapping) else value
    return depth < MAX_DEPTH and all(is_plain(item, depth + 1) for item in items)


def _is_numpy_scalar(value: Any) -> bool:
    numpy = sys.modules.get("numpy")
    return numpy is not None and isinstance(value, (numpy.number, numpy.bool_))


def check_depth(path: Path) -> None:
    if len(path) >= MAX_DEPTH:
        raise InvalidError(f"{place(path[:5])} is nested more than {MAX_DEPTH} levels deep")


def map_leaves(value: Any, change: Callable[[Path, Any], Any], path: Path = (), above: tuple[int, ...] = ()) -> Any:
    """Return a copy in which each leaf is what `change` makes of it. `above` has the ids of the containers around."""
    if not is_container(type(value)):
        return change(path, value)
    if id(value) in above:
        first = path[: len(path) - len(above) + above.index(id(value))]
        raise InvalidError(f"{place(path)} leads back to {place(first)}, and a state cannot contain itself")
    check_depth(path)

    above = (*above, id(value))
    if not isinstance(value, Mapping):
        items = [map_leaves(item, change, (*path, index), above) for index, item in enumerate(value)]
        return tuple(items) if isinstance(value, tuple) else items
    copy = empty_like(value)
    for key, item in value.items():
        if not is_plain(key, len(path)):
            raise InvalidError(f"{place(path)} has a key that is a {type(key).__name__}: use numbers or strings")
        copy[key] = map_leaves(item, change, (*path, key), above)
    return copy


def empty_like(mapping: Mapping[Any, Any]) -> dict[Any, Any]:
    """Return an empty dict that keeps what crosses of a mapping's class."""
    empty: Any = _DICTS[_tag_of(mapping)]()
    if module_versions(mapping) is not None:
        empty._metadata = module_versions(mapping)
    return empty  # type: ignore[no-any-return]


def module_versions(mapping: Any) -> Any:
    """Return the `_metadata` of a module's state_dict, by which `load_state_dict` knows old layouts, or None."""
    return vars(mapping).get("_metadata") if isinstance(mapping, OrderedDict) else None


def _tag_of(mapping: Mapping[Any, Any]) -> str:
    if isinstance(mapping, OrderedDict):
        return "ordered"
    return "counter" if isinstance(mapping, Counter) else "dict"


def updated(old: Any, new: Any) -> Any:
    """Return what takes a value's place. The program may hold a dict or list by another name, so that is changed."""
    if isinstance(old, MutableMapping) and isinstance(new, dict):
        old.clear()
        old.update(new)
        return old
    if isinstance(old, list) and isinstance(new, list):
        old[:] = new
        return old
    return new


# ---- JSON ----


def encode(tree: Any) -> Any:
    """Return a tree as JSON values."""
    kind = type(tree)
    if kind in _PLAIN:
        return _encode_plain(tree)
    if kind is Slot:
        return {"tensor": [tree.name, tree.kind] if tree.kind else tree.name}
    if _is_numpy_scalar(tree):
        return {"numpy": [tree.dtype.str, tree.tobytes().hex()]}
    if isinstance(tree, Mapping):
        encoded = {_tag_of(tree): [[encode(key), encode(item)] for key, item in tree.items()]}
        versions = module_versions(tree)
        return encoded if versions is None else {"module": [encoded, _encode_versions(versions)]}

    items = [encode(item) for item in tree]
    return next(({tag: items} for tag, kind in _COLLECTIONS.items() if isinstance(tree, kind)), items)


def _encode_plain(value: Any) -> Any:
    kind = type(value)
    if kind is str and has_surrogates(value):  # JSON would join two of them into one character
        return {"str": value.encode(errors="surrogatepass").hex()}
    if kind is int and _is_wide(value):
        return {"int": hex(value)}
    if kind is float and not math.isfinite(value):
        return {"float": str(value)}
    if kind is complex:
        return {"complex": str(value)}
    if kind is bytes:
        return {"bytes": value.hex()}
    return value


def _encode_versions(versions: Any) -> Any:
    """A model has an entry for each of its modules, and nearly always just a number in it. That form is kept short."""
    with contextlib.suppress(AttributeError, KeyError, TypeError):
        numbers = {name: entry["version"] for name, entry in versions.items() if len(entry) == 1}
        is_short = len(numbers) == len(versions) and "".join(numbers).isascii()
        if is_short and set(map(type, numbers.values())) <= {int}:
            return {"versions": numbers}
    return encode(map_leaves(versions, _only_plain, ("_metadata",)))


def _only_plain(path: Path, value: Any) -> Any:
    if not is_plain(value):
        raise InvalidError(f"{place(path)} is a {type(value).__name__}: use numbers or strings")
    return value


def decode(encoded: Any) -> Any:
    """Return the tree that `encode` was given. Whatever else a peer may have sent raises ValueError."""
    try:
        return _decode(encoded, 0)
    except (AttributeError, ImportError, LookupError, TypeError, OverflowError) as error:
        raise ValueError(f"{type(error).__name__}: {error}") from None


def _decode(encoded: Any, depth: int) -> Any:
    if type(encoded) not in (list, dict):
        return encoded
    if type(encoded) is list:
        return _decode_all(encoded, depth)

    ((tag, content),) = encoded.items()
    if tag in _DICTS:
        return _DICTS[tag](dict(_decode_item(pair, depth) for pair in content))
    if tag in _COLLECTIONS:
        items = _decode_all(content, depth)
        if tag != "tuple" and not is_plain(items):
            raise ValueError("a set holds a tensor")
        return _COLLECTIONS[tag](items)
    if tag == "module":
        state = OrderedDict(_decode_item(pair, depth) for pair in content[0]["ordered"])
        state._metadata = _decode_versions(content[1], depth)  # type: ignore[attr-defined]
        return state
    return _decode_leaf(tag, content)


def _decode_all(items: list[Any], depth: int) -> list[Any]:
    if depth > MAX_DEPTH:
        raise ValueError(f"it is nested more than {MAX_DEPTH} levels deep")
    return [_decode(item, depth + 1) for item in items]


def _decode_item(pair: list[Any], depth: int) -> tuple[Any, Any]:
    key, item = _decode_all(pair, depth)
    if not is_plain(key):
        raise ValueError("a key holds a tensor")
    return key, item


def _decode_versions(encoded: Any, depth: int) -> Any:
    if "versions" in encoded:
        return OrderedDict((name, {"version": int(number)}) for name, number in encoded["versions"].items())
    (versions,) = _decode_all([encoded], depth)
    if not is_plain(versions):
        raise ValueError("a module's _metadata holds a tensor")
    return versions


def _decode_leaf(tag: str, content: Any) -> Any:
    match tag, content:
        case "tensor", str():
            return Slot(content)
        case "tensor", [str(name), kind] if kind in _SLOT_KINDS:
            return Slot(name, kind)
        case "numpy", [str(dtype), str(digits)] if _NUMPY_NUMBER.fullmatch(dtype):
            import numpy as np  # noqa: PLC0415

            return np.frombuffer(bytes.fromhex(digits), dtype)[0]
        case _, str() if tag in _FROM_TEXT:
            return _FROM_TEXT[tag](content)
    raise ValueError(f"{tag[:40]!r} is no kind of value, or has the wrong content")


_FROM_TEXT: dict[str, Callable[[str], Any]] = {
    "bytes": bytes.fromhex,
    "complex": complex,
    "float": float,
    "int": lambda digits: int(digits, 16),
    "str": lambda digits: bytes.fromhex(digits).decode(errors="surrogatepass"),
}
