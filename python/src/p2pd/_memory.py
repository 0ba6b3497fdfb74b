"""The memory that one connection has shared with its daemon."""

from collections.abc import Callable

from . import _wire
from ._operation import Operation
from ._payload import Payload
from ._shm import Region, region_holding


class Memory:
    """The channel's lock guards it."""

    def __init__(
        self, write: Callable[[bytes, int], None], later: Callable[[Callable[[], None]], None], regions: int
    ) -> None:
        self._max_regions = regions  # further tensors are staged like any other
        self._write = write
        self._later = later
        self._staging: dict[int, Region] = {}
        self._mapped: set[int] = set()

    def place(self, op: Operation, payload: Payload, staging: int) -> _wire.Place:
        """Say where the daemon finds a payload, and first share that memory if it has not been."""
        address = payload.address()
        region = region_holding(address, payload.size)
        if region and (region.number in self._mapped or len(self._mapped) < self._max_regions):
            if region.number not in self._mapped:
                self._map(region)
                self._mapped.add(region.number)
                region.on_free.append(lambda number: self._later(lambda: self._unmap(number)))
            op.region = region
            return _wire.SHARED, region.number, address - region.address
        if staging not in self._staging:
            region = Region(_wire.STAGING_SIZE, staging)
            self._map(region)
            self._staging[staging] = region
        return _wire.STAGED, 0, 0

    def slot(self, staging: int, offset: int) -> int:
        return self._staging[staging].address + offset

    def _map(self, region: Region) -> None:
        self._write(_wire.map_region(region.number, region.size, region.use), region.fd)

    def _unmap(self, number: int) -> None:
        self._write(_wire.unmap_region(number), -1)
        self._mapped.discard(number)

    def close(self) -> None:
        while self._staging:
            self._staging.popitem()[1].free()
