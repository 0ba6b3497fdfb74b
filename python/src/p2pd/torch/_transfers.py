"""torch.distributed's sends and receives."""

import math

from torch import Tensor

from .._operation import Operation
from ._caller import waits_at_once
from ._member import Member, bare, only
from ._work import Work


class Transfers(Member):
    """The names and arguments are those of c10d's Backend."""

    def send(self, tensors: list[Tensor], dst: int, tag: int, waits: bool = False) -> Work:
        return self._transfer(self._group._send(only(tensors), dst, tag), [], waits or waits_at_once())

    def recv(self, tensors: list[Tensor], src: int, tag: int, waits: bool = False) -> Work:
        return self._transfer(self._group._recv(src, tag, bare(only(tensors)), None), tensors, waits or waits_at_once())

    def recv_anysource(self, tensors: list[Tensor], tag: int) -> Work:
        return self._transfer(self._group._recv(None, tag, bare(only(tensors)), None), tensors, False)

    def _transfer(self, op: Operation, outputs: list[Tensor], waits: bool) -> Work:
        assert op.payload
        order, pieces = self._transfer_order, op.payload.pieces
        # Waking the background thread would take longer than a small message does.
        if waits and not pieces[0].ready and order.is_clear():
            order.channel.run(op, self._timeout)
            return self._ended
        order.submit(op, math.inf, pieces, None)
        return self._hand_over([op], outputs, self._timeout, None)
