"""torch.distributed's sends and receives."""

import math

from torch import Tensor

from .._modes import unobserved
from .._operation import Operation
from ._caller import waits_at_once
from ._member import Member, awaited, bare, only
from ._order import part_of
from ._work import Work

_unobserved_bare = unobserved(bare)


class Transfers(Member):
    """The names and arguments are those of c10d's Backend."""

    def send(self, tensors: list[Tensor], dstRank: int, tag: int, waits: bool = False) -> Work:
        op = self._group._send(awaited(only(tensors)), dstRank, tag)
        return self._transfer(op, [], waits or waits_at_once())

    def recv(self, tensors: list[Tensor], srcRank: int, tag: int, waits: bool = False) -> Work:
        return self._transfer(self._receive(tensors, srcRank, tag), tensors, waits or waits_at_once())

    def recv_anysource(self, tensors: list[Tensor], tag: int) -> Work:
        return self._transfer(self._receive(tensors, None, tag), tensors, False)

    def _receive(self, tensors: list[Tensor], source: int | None, tag: int) -> Operation:
        return self._group._recv(source, tag, _unobserved_bare(awaited(only(tensors))), None)

    def _transfer(self, op: Operation, outputs: list[Tensor], waits: bool) -> Work:
        assert op.payload
        order, pieces = self._transfer_order, op.payload.pieces
        # Waking the background thread would take longer than a small message does.
        if waits and not pieces[0].ready and order.is_clear():
            order.channel.run(op, self._timeout)
            return self._ended
        order.submit([part_of(op, pieces)], math.inf)
        return self._hand_over([op], outputs, self._timeout, None)
