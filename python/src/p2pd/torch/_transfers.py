"""torch.distributed's sends and receives."""

import inspect
import math
import sys

import torch.distributed as dist
from torch import Tensor

from .._operation import Operation
from ._member import Member, bare, only
from ._work import Work

# These call isend or irecv and wait at once, but do not tell the backend so, as the collectives do.
_BLOCKING = {id(inspect.unwrap(function).__code__) for function in (dist.send, dist.recv)}


def caller_waits() -> bool:
    """Knowing it saves waking the background thread, which takes longer than a small message."""
    try:
        return id(sys._getframe(3).f_code) in _BLOCKING
    except ValueError:  # the stack is not that deep
        return False


class Transfers(Member):
    """The names and arguments are those of c10d's Backend."""

    def send(self, tensors: list[Tensor], dst: int, tag: int, waits: bool = False) -> Work:
        return self._transfer(self._group._send(only(tensors), dst, tag), [], waits or caller_waits())

    def recv(self, tensors: list[Tensor], src: int, tag: int, waits: bool = False) -> Work:
        return self._transfer(self._group._recv(src, tag, bare(only(tensors)), None), tensors, waits or caller_waits())

    def recv_anysource(self, tensors: list[Tensor], tag: int) -> Work:
        return self._transfer(self._group._recv(None, tag, bare(only(tensors)), None), tensors, False)

    def _transfer(self, op: Operation, outputs: list[Tensor], waits: bool) -> Work:
        assert op.payload
        order, pieces = self._order, op.payload.pieces
        if waits and not pieces[0].ready and order.is_clear():
            order.channel.run(op, self._timeout)
            return self._ended
        order.submit(op, math.inf, pieces, None)
        return self._hand_over([op], outputs, self._timeout)
