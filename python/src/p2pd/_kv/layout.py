"""Which server holds which rows of a key.

A large key is cut along its first axis into one shard for each server. A small one is a single shard.
"""

import math
from typing import Any, NamedTuple

from .arrays import storage_dtype
from .protocol import Key

# A key of this many bytes is spread over the servers.
LARGE_KEY = 1 << 20
# A shard crosses in slices of about this size, so that the first is on its way back while later ones still come.
SLICE = 16 << 20


class Spec(NamedTuple):
    """What a key is. Its fields are JSON values."""

    key: Key
    kind: str  # "numpy" or "torch"
    dtype: str
    shape: tuple[int, ...]
    first_server: int = 0  # the one that holds the first shard; the next shards are on the next servers

    @classmethod
    def parse(cls, fields: list[Any]) -> "Spec":
        key, kind, dtype, shape, first_server = fields
        return cls(key, kind, dtype, tuple(shape), first_server)

    @property
    def rows(self) -> int:
        """A scalar counts as one row."""
        return self.shape[0] if self.shape else 1

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * storage_dtype(self.dtype).itemsize

    def bounds(self, servers: int) -> list[tuple[int, int, int]]:
        """Return the server of each shard, its first row, and the row after its last."""
        is_large = self.rows * self.row_bytes >= LARGE_KEY
        count = min(servers, self.rows) if is_large else 1
        edges = _cut(self.rows, count)
        return [((self.first_server + shard) % servers, start, stop) for shard, (start, stop) in enumerate(edges)]

    def slices(self, rows: int) -> list[tuple[int, int]]:
        """Return the slices in which a shard of so many rows crosses."""
        rows_in_slice = max(SLICE // max(self.row_bytes, 1), 1)
        return _cut(rows, max(math.ceil(rows / rows_in_slice), 1))

    def show(self) -> str:
        return f"{self.dtype} {list(self.shape)}"


def _cut(rows: int, count: int) -> list[tuple[int, int]]:
    return [(rows * part // count, rows * (part + 1) // count) for part in range(count)]


class Catalog:
    """Every key of a store. Server 0 keeps it and tells the workers, so they all agree on where a key is."""

    def __init__(self, servers: int) -> None:
        self.specs: dict[Key, Spec] = {}
        self._loads = [0] * servers  # in bytes

    def place(self, specs: list[Spec]) -> None:
        """Give each new key to the server that holds least. Taking the largest first leaves the servers most even."""
        new = [spec for spec in specs if spec.key not in self.specs]
        for spec in sorted(new, key=lambda spec: -spec.rows * spec.row_bytes):
            emptiest = self._loads.index(min(self._loads))
            self.add(spec._replace(first_server=emptiest))

    def add(self, spec: Spec) -> None:
        """Note a key that has its place already. It may be repeated."""
        if spec.key in self.specs:
            return
        self.specs[spec.key] = spec
        for server, start, stop in spec.bounds(len(self._loads)):
            self._loads[server] += (stop - start) * spec.row_bytes
