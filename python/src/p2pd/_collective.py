"""A collective in flight."""

import threading

from . import _call, _native
from ._call import Call
from ._errors import AbortedError
from ._operation import Operation
from ._record import Record


class Collective(Operation):
    _record: Record
    caller: int | None = None  # the thread that called it, if it was called through PyTorch

    def __init__(self, record: Record, call: Call) -> None:
        self._record, self._kind = record, call.kind
        self.value, self.payload = call.out, call
        self.gpu = call.source.gpu or call.target.gpu

    def describe(self) -> str:
        return f"{_call.NAMES[self._kind]} in group {self._record.name!r}"

    def start(self, client: int, timeout: float) -> None:
        record, call = self._record, self.payload
        if record.fault:
            raise self.failure(AbortedError, record.fault)
        if call:
            record.starter = threading.get_ident()
            start = _native.collective_cuda if self.gpu else _native.collective
            start(client, self.number, record.number, call.pack(), timeout)
