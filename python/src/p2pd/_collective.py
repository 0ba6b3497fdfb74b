"""A collective in flight."""

import ctypes
import threading
from typing import TYPE_CHECKING

from . import _buffer, _call, _wire
from ._call import Call
from ._errors import AbortedError
from ._operation import Operation
from ._piece import Piece, overlap
from ._record import EVERYONE, Record

if TYPE_CHECKING:
    from ._channel import Channel

_UNUSED = (_wire.STAGED, 0, 0)


class Collective(Operation):
    def __init__(self, record: Record, call: Call) -> None:
        self.group, self._record, self._kind = record.number, record, call.kind
        self._call: Call | None = call
        self._inline = call.in_size <= _wire.MAX_INLINE and call.out_size <= _wire.MAX_INLINE
        self._final: Piece | None = None  # if set, where the result is copied at the end
        self._work = 0

    def describe(self) -> str:
        return f"{_call.NAMES[self._kind]} in group {self._record.name!r}"

    def _untangle(self, call: Call) -> bool:
        """Return whether the input and the output still overlap.

        The daemon reads a range before it writes its own result there, so that is safe if the
        smaller is this rank's block of the larger. Any other overlap costs a copy of the smaller.
        """
        source, target = call.source, call.target
        if not (call.in_size and call.out_size and overlap(source, target)):
            return False
        in_start, out_start = source.bounds()[0], target.bounds()[0]
        gathers = call.kind in (_call.ALL_GATHER, _call.GATHER)
        shift = in_start - out_start if gathers else out_start - in_start
        alike = (source.dense and target.dense) or source is target
        if alike and shift == call.own_offset and call.kind != _call.ALL_TO_ALL:
            return True
        copy = _buffer.piece(bytearray(min(call.in_size, call.out_size)), True)
        if call.out_size < call.in_size:
            self._final, call.target = target, copy
        else:
            source.read(0, call.in_size, copy.address)
            call.source = copy
        return False

    def request(self, channel: "Channel") -> bytes:
        call, memory = self._call, channel.memory
        assert call
        if self._record.fault:
            raise self.failure(AbortedError, self._record.fault)
        overlapping = not self._inline and self._untangle(call)
        self._take_number()
        source, target, work, held, data = _UNUSED, _UNUSED, 0, False, b""
        if not self._inline:
            area = memory.lend_work_area(self)
            work, self._work = area.number, area.address
            # A link may still be reading an input when its result arrives, so one that overlaps the output is staged.
            # But an all-reduce's result proves that the input at that place has landed.
            if not overlapping or call.kind == _call.ALL_REDUCE:
                source = memory.shared(self, call.source.address, call.in_size) or source
            target = memory.shared(self, call.target.address, call.out_size) or target
        elif channel.inline_bytes + (size := max(call.in_size, call.out_size)) > _wire.COLLECTIVE_BUDGET:
            held = True
        else:
            data, self.inline_size = _input_of(call), size
        agreed = (call.kind, call.reduction, call.root, call.element, call.size)
        sizes = (call.blocks, call.sends, call.receives)
        places = (source, target, work, held, data)
        return _wire.collective(self.number, self.group, self.collective, agreed, call.dtype, sizes, *places)

    def _take_number(self) -> None:
        self._record.starter = threading.get_ident()
        self.collective = self._record.sent[EVERYONE] = self._record.sent.get(EVERYONE, 0) + 1

    def abstain(self, channel: "Channel", reason: str) -> None:
        if not self.collective:
            self._take_number()
        channel.write(_wire.abstain(self.group, self.collective, reason))

    def has_begun(self, orderly: bool) -> bool:
        return self.posted and not (orderly or self._inline)

    def on_frame(self, channel: "Channel", kind: int, buffer: bytes, at: int) -> None:
        call = self._call
        assert call
        if kind == _wire.STAGE:
            ticket, offset, length, slot, drain = _wire.parse_stage(buffer, at)
            move = call.target.write if drain else call.source.read
            self.copy(channel, ticket, move, offset, length, self._work + slot)
            return
        if kind == _wire.PULL:
            channel.write(_wire.push(self.number, _input_of(call)))
            return
        if data := _wire.parse_result(buffer, at):
            if call.target.address:
                ctypes.memmove(call.target.address, data, call.out_size)
            else:
                call.target.write(0, call.out_size, _buffer.address_of(data))
        self.result = call.out
        channel.finish(self, None)

    def on_done(self, channel: "Channel", code: int, text: str) -> None:
        if code == _wire.OK and (call := self._call):
            if self._final:
                self._final.write(0, call.out_size, call.target.address)
            self.result = call.out
        super().on_done(channel, code, text)

    def release(self, channel: "Channel") -> None:
        if self.done and not self.error and self.collective > self._record.written:
            self._record.written = self.collective
        super().release(channel)
        self._call = self._final = None
        if not self._inline:
            channel.memory.return_work_area(self)


def _input_of(call: Call) -> bytes:
    if call.source.address:
        return ctypes.string_at(call.source.address, call.in_size)
    gathered = ctypes.create_string_buffer(call.in_size)
    if call.in_size:
        call.source.read(0, call.in_size, ctypes.addressof(gathered))
    return gathered.raw
