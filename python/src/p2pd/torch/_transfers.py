"""torch.distributed's sends and receives."""

from torch import Tensor

from ._member import Member, bare, only
from ._work import Work


class Transfers(Member):
    """The names and arguments are those of c10d's Backend."""

    def send(self, tensors: list[Tensor], dst: int, tag: int) -> Work:
        return self._transfer(self._group._send(bare(only(tensors)), dst, tag), [])

    def recv(self, tensors: list[Tensor], src: int | None, tag: int) -> Work:
        return self._transfer(self._group._recv(src, tag, bare(only(tensors)), None), tensors)

    def recv_anysource(self, tensors: list[Tensor], tag: int) -> Work:
        return self.recv(tensors, None, tag)
