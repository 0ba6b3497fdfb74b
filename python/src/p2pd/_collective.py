"""A collective in flight."""

import threading
from collections.abc import Sequence
from typing import Any

from . import _call, _native
from ._call import Call
from ._errors import AbortedError
from ._operation import Operation
from ._piece import Piece
from ._record import Record


class Collective(Operation):
    def __init__(self, record: Record, call: Call) -> None:
        self._record, self._kind = record, call.kind
        self._call: Call | None = call

    def describe(self) -> str:
        return f"{_call.NAMES[self._kind]} in group {self._record.name!r}"

    def start(self, client: int, timeout: float) -> None:
        record, call = self._record, self._call
        if record.fault:
            raise self.failure(AbortedError, record.fault)
        if call:
            record.starter = threading.get_ident()
            _native.collective(client, self.number, record.number, call.pack(), timeout)

    def answer(self, client: int) -> Any:
        call = self._call
        return call.out if call else None

    def pieces(self) -> Sequence[Piece]:
        call = self._call
        return (*call.source.parts(), *call.target.parts()) if call else ()

    def release(self) -> None:
        self._call = None
