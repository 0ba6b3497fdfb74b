"""The memory that one connection has shared with its daemon."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from . import _wire
from ._errors import DaemonError, LimitError
from ._operation import Operation
from ._payload import Payload
from ._shm import Region, region_holding

if TYPE_CHECKING:
    from ._channel import Channel

_SLOT_UNIT = 4 << 10
_STAGING_STEP = 256 << 10


class _Staging:
    """The daemon takes the lowest slots, so it stays within the sum of the payloads since staging was last empty."""

    def __init__(self, region: Region) -> None:
        self.region = region
        self.users: set[int] = set()
        self._asked = 0

    def admit(self, op: Operation, size: int) -> None:
        region = self.region
        asked = min(region.size, (self._asked if self.users else 0) + size + -size % _SLOT_UNIT)
        if region.allocated < asked:
            region.allocate(asked + -asked % _STAGING_STEP)
        self._asked, op.staged = asked, True
        self.users.add(op.number)


class _WorkArea:
    def __init__(self, region: Region) -> None:
        self.region = region
        self.group = 0
        self.users: set[int] = set()


class Memory:
    """The channel's lock guards it. A region is noted first and shared at each use, in case that was interrupted."""

    def __init__(self, channel: "Channel", regions: int) -> None:
        self._max_regions = regions  # further tensors are staged like any other
        self._channel = channel
        self._staging: dict[int, _Staging] = {}
        self._admitted: set[int] = set()  # the tensors that count against the limit
        self._work_areas: list[_WorkArea] = []
        self._closed = False

    def place(self, op: Operation, payload: Payload, staging: int) -> _wire.Place:
        """Say where the daemon finds a payload, and first share that memory if it has not been."""
        if place := self.shared(op, payload.address(), payload.size):
            return place
        if staging not in self._staging:
            self._staging[staging] = _Staging(Region(_wire.STAGING_SIZE, staging))
        self._channel.share(self._staging[staging].region)
        self._staging[staging].admit(op, payload.size)
        return _wire.STAGED, 0, 0

    def unstage(self, op: Operation) -> None:
        for staging in self._staging.values():
            staging.users.discard(op.number)

    def shared(self, op: Operation, address: int, size: int) -> _wire.Place | None:
        """Return the place of bytes that lie in an array from `empty`."""
        region = region_holding(address, size)
        if not region or (region.number not in self._admitted and len(self._admitted) >= self._max_regions):
            return None
        if region.number not in self._admitted:
            region.on_free.append(lambda number: self._channel.later(lambda: self._unmap(number)))
            self._admitted.add(region.number)
        self._channel.share(region)
        op.regions += (region,)
        return _wire.SHARED, region.number, address - region.address

    def lend_work_area(self, op: Operation) -> Region:
        """Return the one that serves the operation's group for as long as that has collectives in flight."""
        areas = self._work_areas
        area = next((a for a in areas if a.users and a.group == op.group), None)
        area = area or next((a for a in areas if not a.users), None)
        if area is None:
            if len(areas) == _wire.MAX_WORK_AREAS:
                cause = f"this client has collectives in flight in {len(areas)} groups, which is the limit"
                cause += "; a publish or a fetch that is copying counts as one"
                raise op.failure(LimitError, cause)
            area = _WorkArea(Region(_wire.WORK_SIZE, _wire.WORK))
            areas.append(area)
        self._channel.share(area.region)
        area.group = op.group
        area.users.add(op.number)
        return area.region

    def borrow_work_area(self, borrower: Operation) -> Region:
        """Return one for a caller that copies on its own thread, and which stands for no operation or group."""
        if self._closed:
            raise borrower.failure(DaemonError, "the connection has ended")
        borrower.number = borrower.group = -id(borrower)
        return self.lend_work_area(borrower)

    def return_work_area(self, op: Operation) -> None:
        for area in self._work_areas:
            area.users.discard(op.number)
        if op.number < 0 and self._closed:
            self.close()

    def slot(self, staging: int, offset: int) -> int:
        return self._staging[staging].region.address + offset

    def _unmap(self, number: int) -> None:
        with self._channel.lock:
            self._channel.unshare(number)
            self._admitted.discard(number)

    def share_again(self, regions: int, pending: Iterable[Operation]) -> None:
        """Give a new daemon the staging, the work areas and the tensors in use. It gets others when they next are."""
        used = {region.number: region for op in pending for region in op.regions}
        self._max_regions, self._admitted = regions, set(used)
        areas: list[_Staging | _WorkArea] = [*self._staging.values(), *self._work_areas]
        for region in (*(area.region for area in areas), *used.values()):
            self._channel.share(region)

    def close(self) -> None:
        while self._staging:
            self._staging.popitem()[1].region.free()
        self._closed = True
        for area in list(self._work_areas):
            if all(user >= 0 for user in area.users):  # a borrower's thread may be copying
                self._work_areas.remove(area)
                area.region.free()
