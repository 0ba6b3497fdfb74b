"""A message's arrays: how they are described to the other end, and their bytes end to end."""

import bisect
import ctypes
import functools
import importlib.util
import itertools
import json
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from . import _buffer, _wire
from ._errors import InvalidError, LimitError, MismatchError
from ._piece import Entry, Piece

_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


def library(name: str) -> Any:
    """Import the code for "numpy" or "torch", and with it the library."""
    return importlib.import_module(f"{__package__}._{name}")


def _find_piece_maker(kind: type) -> Callable[[Any, bool], Piece]:
    # A value can only be of a library that its maker has imported.
    torch, numpy = sys.modules.get("torch"), sys.modules.get("numpy")
    maker: Callable[[Any, bool], Piece] = _buffer.piece
    if kind is Concatenation:
        maker = _Joined
    elif torch and issubclass(kind, torch.Tensor):
        maker = library("torch").piece
    elif numpy and issubclass(kind, (numpy.ndarray, numpy.generic)):
        maker = library("numpy").piece
    return maker


_piece_maker: Callable[[type], Callable[[Any, bool], Piece]] = functools.lru_cache(maxsize=256)(_find_piece_maker)


def piece_of(value: Any, writable: bool) -> Piece:
    return _piece_maker(type(value))(value, writable)


@functools.lru_cache(maxsize=1024)
def _describe_one(entry: Entry) -> bytes:
    return _encode({"batch": False, "tensors": [("", *entry)]}).encode()


class Payload:
    """One array, or a dict of them."""

    __slots__ = ("_ends", "batch", "names", "pieces", "size", "value")

    def __init__(self, value: Any, writable: bool) -> None:
        self.value = value
        self.batch = isinstance(value, Mapping)
        if self.batch:
            self.names = list(value)
            self.pieces = [_named_piece(name, item, writable) for name, item in value.items()]
            self._measure()
        else:
            piece = piece_of(value, writable)
            self.names, self.pieces, self.size = [""], [piece], piece.entry[3]
            self._ends = [self.size]

    def _measure(self) -> None:
        self._ends = list(itertools.accumulate([piece.entry[3] for piece in self.pieces]))
        self.size = self._ends[-1] if self._ends else 0

    def describe(self) -> bytes:
        if not self.batch:
            return _describe_one(self.pieces[0].entry)
        tensors = [(name, *piece.entry) for name, piece in zip(self.names, self.pieces, strict=True)]
        meta = _encode({"batch": True, "tensors": tensors}).encode()
        if len(meta) > _wire.MAX_META:
            raise LimitError(f"the names and shapes of {len(tensors)} tensors take more than 4 MiB: send smaller dicts")
        return meta

    def address(self) -> int:
        """Return where all the bytes lie in order, or 0 if they do not."""
        return self.pieces[0].address if len(self.pieces) == 1 else 0

    def _spans(self, offset: int, length: int) -> Iterator[tuple[Piece, int, int, int]]:
        index, done = bisect.bisect_right(self._ends, offset), 0
        while done < length:
            piece, left = self.pieces[index], self._ends[index] - offset - done
            if count := min(left, length - done):
                yield piece, piece.entry[3] - left, count, done
            index, done = index + 1, done + count

    def read(self, offset: int, length: int, target: int) -> None:
        for piece, start, count, done in self._spans(offset, length):
            piece.read(start, count, target + done)

    def write(self, offset: int, length: int, source: int) -> None:
        for piece, start, count, done in self._spans(offset, length):
            piece.write(start, count, source + done)

    def to_bytes(self) -> bytes:
        if address := self.address():
            return ctypes.string_at(address, self.size)
        gathered = ctypes.create_string_buffer(self.size)
        self.read(0, self.size, ctypes.addressof(gathered))
        return gathered.raw

    def fill(self, data: bytes) -> None:
        if address := self.address():
            ctypes.memmove(address, data, self.size)
        else:
            self.write(0, self.size, _buffer.address_of(data))

    def fit(self, meta: bytes) -> None:
        """Order the arrays as the sender's are, or raise how they differ."""
        batch, sent = _parse(meta)
        if batch != self.batch:
            form = {True: "a dict", False: "one tensor"}
            raise MismatchError(f"the send has {form[batch]}, but the receive expects {form[self.batch]}")
        compare(sent, self.entries(), "the send", "the receive", shapes=batch)
        self.reorder(list(sent))

    def entries(self) -> dict[str, Entry]:
        return {name: piece.entry for name, piece in zip(self.names, self.pieces, strict=True)}

    def reorder(self, names: list[str]) -> None:
        pieces = dict(zip(self.names, self.pieces, strict=True))
        self.names, self.pieces = names, [pieces[name] for name in names]
        self._measure()


def ties(payload: Payload) -> dict[str, str]:
    """Return, for each array, the name of the first that is the very same memory."""
    firsts: dict[Any, str] = {}
    return {
        name: firsts.setdefault((piece.entry, piece.bounds()), name) if piece.dense and piece.entry[3] else name
        for name, piece in zip(payload.names, payload.pieces, strict=True)
    }


def compare(given: dict[str, Entry], expected: dict[str, Entry], giver: str, taker: str, shapes: bool = True) -> None:
    """Raise how two sets of arrays differ."""
    for name, entry in given.items():
        own = expected.get(name)
        if own is None:
            raise MismatchError(f"{giver} has {name!r}, but {taker} does not")
        if (entry[1], entry[3]) != (own[1], own[3]) or (shapes and entry[2] != own[2]):
            named = f" for {name!r}" if shapes else ""
            raise MismatchError(f"{giver} has {_show(entry)}{named}, but {taker} expects {_show(own)}")
    for name in expected:
        if name not in given:
            raise MismatchError(f"{taker} expects {name!r}, but {giver} does not have it")


class Concatenation(list[Any]):
    """Arrays of one dtype, which a collective takes as one, end to end."""

    @property
    def itemsize(self) -> int:
        return int(self[0].itemsize)


class _Joined(Piece):
    __slots__ = ()

    dense = False

    def __init__(self, arrays: Concatenation, writable: bool) -> None:
        payload = Payload({str(index): array for index, array in enumerate(arrays)}, writable)
        dtypes = sorted({piece.entry[1] for piece in payload.pieces})
        if len(dtypes) != 1:
            raise InvalidError(f"a list's tensors must have one dtype, but this has {' and '.join(dtypes) or 'none'}")
        super().__init__(("", dtypes[0], (), payload.size), payload, 0)

    def parts(self) -> list[Piece]:
        return list(self.owner.pieces)

    def read(self, offset: int, length: int, target: int) -> None:
        self.owner.read(offset, length, target)

    def write(self, offset: int, length: int, source: int) -> None:
        self.owner.write(offset, length, source)


def _named_piece(name: Any, value: Any, writable: bool) -> Piece:
    if not isinstance(name, str):
        raise InvalidError(f"a dict's keys must be strings, not {name!r}")
    try:
        return piece_of(value, writable)
    except InvalidError as error:
        raise InvalidError(f"{name!r}: {error}") from None


def _show(entry: Entry) -> str:
    return f"{entry[1]} {list(entry[2])} ({entry[3]} bytes)"


def _parse(meta: bytes) -> tuple[bool, dict[str, Entry]]:
    described = json.loads(meta)
    entries = {name: (kind, dtype, tuple(shape), size) for name, kind, dtype, shape, size in described["tensors"]}
    return bool(described["batch"]), entries


def allocate(meta: bytes, device: Any) -> Payload:
    """Make arrays of the kinds, dtypes and shapes that the sender described."""
    batch, entries = _parse(meta)
    arrays = {name: allocate_one(entry, device) for name, entry in entries.items()}
    return Payload(arrays if batch else arrays[""], True)


@functools.lru_cache(maxsize=256)
def _numpy_has(dtype: str) -> bool:
    return importlib.util.find_spec("numpy") is not None and library("numpy").dtype_named(dtype) is not None


def allocate_one(entry: Entry, device: Any) -> Any:
    kind, dtype, shape, _ = entry
    if kind == "buffer" and device is None and (made := _buffer.allocate(dtype, shape)) is not None:
        return made
    # A Go client's tensors are of no kind: they become NumPy's where it has the dtype.
    if kind == "torch" or device is not None or (kind == "" and not _numpy_has(dtype)):
        return library("torch").allocate(dtype, shape, device)
    return library("numpy").allocate(dtype, shape)
