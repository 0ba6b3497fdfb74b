"""A collective in flight."""

import threading

from . import _call, _native
from ._call import Call
from ._errors import AbortedError
from ._operation import Operation
from ._record import Record

# A shorter wait is taken for polling, and does not ask the daemon who is late.
_MIN_EXPLAINED = 0.1
# Asking prolongs a wait by at most its own length, and by at most this.
_MAX_EXPLAINING = 1.0


class Collective(Operation):
    _record: Record
    caller: int | None = None  # the thread that called it, if it was called through PyTorch

    def __init__(self, record: Record, call: Call) -> None:
        self._record, self._kind = record, call.kind
        self.value, self.payload = call.out, call
        self.gpu = call.source.gpu or call.target.gpu

    def describe(self) -> str:
        return f"{_call.NAMES[self._kind]} in group {self._record.name!r}"

    def awaited_rank(self, waited: float) -> int | None:
        if waited < _MIN_EXPLAINED or not self.channel:
            return None
        status = self.channel.local_status(min(waited, _MAX_EXPLAINING))
        if not status or self.done:  # once it has ended, the answer may be about a later collective
            return None

        own = (self._record.name, self._record.inspect().rank)
        late = [rank["late_rank"] for rank in status["groups"] if (rank["name"], rank["rank"]) == own]
        return late[0] if len(late) == 1 else None

    def start(self, client: int, timeout: float) -> None:
        record, call = self._record, self.payload
        if record.fault:
            raise self.failure(AbortedError, record.fault)
        if call:
            record.starter = threading.get_ident()
            start = _native.collective_cuda if self.gpu else _native.collective
            start(client, self.number, record.number, call.pack(), timeout)
