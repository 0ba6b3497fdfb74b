"""p2pd as a ProcessGroup, for PyTorch before 2.16.

There a Backend in Python is impossible, or its Work cannot say whether it is done or whence a message came.
A ProcessGroup's methods are called straight from Python, so this does what the C++ bindings otherwise do.
"""

from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d
from torch._C._distributed_c10d import Store

from ._collectives import Collectives
from ._member import DEVICES
from ._transfers import Transfers
from ._work import Work

_SPLIT = -1
# Each collective's options, how deep in lists each of its tensor arguments lies, and its earlier name.
_SIGNATURES = {
    "allreduce": (c10d.AllreduceOptions, [1], None),
    "allreduce_coalesced": (c10d.AllreduceCoalescedOptions, [1], None),
    "reduce": (c10d.ReduceOptions, [1], None),
    "reduce_scatter": (c10d.ReduceScatterOptions, [1, 2], None),
    "reduce_scatter_single": (c10d.ReduceScatterOptions, [0, 0], "_reduce_scatter_base"),
    "reduce_scatter_single_coalesced": (c10d.ReduceScatterOptions, [1, 1], "reduce_scatter_tensor_coalesced"),
    "broadcast": (c10d.BroadcastOptions, [1], None),
    "allgather": (c10d.AllgatherOptions, [2, 1], None),
    "allgather_coalesced": (c10d.AllgatherOptions, [2, 1], None),
    "all_gather_single": (c10d.AllgatherOptions, [0, 0], "_allgather_base"),
    "all_gather_single_coalesced": (c10d.AllgatherOptions, [1, 1], "allgather_into_tensor_coalesced"),
    "gather": (c10d.GatherOptions, [2, 1], None),
    "gather_single": (c10d.GatherOptions, [0, 0], None),
    "scatter": (c10d.ScatterOptions, [1, 2], None),
    "alltoall": (c10d.AllToAllOptions, [1, 1], None),
    "all_to_all_single": (c10d.AllToAllOptions, [0, 0, _SPLIT, _SPLIT], "alltoall_base"),
    "barrier": (c10d.BarrierOptions, [], None),
}


class ProcessGroup(Collectives, Transfers, dist.ProcessGroup):  # type: ignore[misc]
    supports_splitting = supports_coalescing = False

    def __init__(self, store: Store, rank: int, size: int, timeout: timedelta, name: str) -> None:
        dist.ProcessGroup.__init__(self, rank, size)
        self._store, self._group_name, self._group_desc = store, "", ""
        self._take_part(store, rank, size, timeout, name)

    # The base class keeps or does all of these in its backends, and this has none.

    @property
    def _device_types(self) -> list[torch.device]:
        # While it makes the group, PyTorch 2.15 takes any device to mean a backend for its flight recorder.
        return list(map(torch.device, DEVICES)) if self in dist.distributed_c10d._world.pg_map else []

    def _get_backend(self, device: torch.device) -> Any:
        return self

    def get_group_store(self) -> Store:
        return self._store

    def getGroupName(self) -> str:
        return self._group_name

    def setGroupName(self, name: str) -> None:
        self._group_name = name

    def getGroupDesc(self) -> str:
        return self._group_desc

    def setGroupDesc(self, description: str) -> None:
        self._group_desc = description

    def _start_coalescing(self, device: torch.device) -> None:
        self.start_coalescing()

    def _end_coalescing(self, device: torch.device) -> Work:
        return self.end_coalescing()


def _nested(value: Any, depth: int) -> Any:
    """Put a bare tensor, or a list of them, in as many lists as the full form has."""
    if depth == _SPLIT:
        return list(value)
    if depth == 0:
        return value.trigger_wait() if hasattr(value, "trigger_wait") else value  # a functional collective's result
    if isinstance(value, torch.Tensor) or (depth == 2 and value and isinstance(value[0], torch.Tensor)):
        value = [value]
    return [_nested(item, depth - 1) for item in value]


def _options(kind: Any, given: tuple[Any, ...]) -> Any:
    """The short forms pass a root, a reduction or a timeout in place of options."""
    if given and isinstance(given[0], kind):
        return given[0]
    opts = kind()
    for value in given:
        if value is not None:
            setattr(opts, {int: "rootRank", timedelta: "timeout"}.get(type(value), "reduceOp"), value)
    return opts


def _with_short_forms(method: Callable[..., Any], kind: Any, depths: list[int]) -> Callable[..., Any]:
    def call(self: ProcessGroup, *args: Any, **named: Any) -> Any:
        given = (*args, *named.values())
        return method(self, *map(_nested, given, depths), _options(kind, given[len(depths) :]))

    return call


for _name, (_kind, _depths, _earlier_name) in _SIGNATURES.items():
    for _alias in filter(None, (_name, _earlier_name)):
        setattr(ProcessGroup, _alias, _with_short_forms(getattr(Collectives, _name), _kind, _depths))
