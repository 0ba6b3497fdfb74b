"""The class that torch.distributed is given."""

from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import Backend as _TorchBackend

from ._collectives import Collectives, bare, only
from ._meeting import Meeting
from ._placement import form
from ._work import Work

NAME = "p2pd"
# A group's name in errors and in `p2pd status` lists its global ranks, if they are few.
_MAX_LISTED = 8


class Operations(Collectives):
    def send(self, tensors: list[Tensor], dst: int, tag: int) -> Work:
        return self._transfer(self._group._send(bare(only(tensors)), dst, tag), [])

    def recv(self, tensors: list[Tensor], src: int | None, tag: int) -> Work:
        return self._transfer(self._group._recv(src, tag, bare(only(tensors)), None), tensors)

    def recv_anysource(self, tensors: list[Tensor], tag: int) -> Work:
        return Operations.recv(self, tensors, None, tag)

    def getBackendName(self) -> str:
        return NAME


class Backend(Operations, _TorchBackend):
    def __init__(self, store: dist.Store, rank: int, size: int, timeout: timedelta, name: str) -> None:
        _TorchBackend.__init__(self, rank, size)
        self._take_part(form(Meeting(store, rank, size, timeout.total_seconds()), name), timeout)


def create(opts: Any, _options: object) -> Any:
    ranks = opts.global_ranks_in_group
    listed = str(ranks).replace(" ", "") if 0 < len(ranks) <= _MAX_LISTED else ""
    return Backend(opts.store, opts.group_rank, opts.group_size, opts.timeout, f"torch-{opts.group_id}{listed}")
