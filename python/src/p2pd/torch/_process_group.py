"""p2pd as a ProcessGroup, for PyTorch before 2.16.

There a Backend in Python is impossible, or its Work cannot say whether it is done or whence a message came.
"""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from .._torch_internals import PrefixStore, Store, with_private_names
from . import _caller
from ._forms import EveryForm
from ._member import DEVICES, Member
from ._transfers import Transfers


@with_private_names
class ProcessGroup(EveryForm, Transfers, dist.ProcessGroup):  # type: ignore[misc]
    supports_coalescing = supports_shrinking = supports_time_estimate = False
    supports_splitting = True

    def __init__(self, store: Store, rank: int, size: int, timeout: timedelta, name: str) -> None:
        dist.ProcessGroup.__init__(self, rank, size)
        self._store, self._group_name, self._group_desc = store, "", ""
        self._take_part(store, rank, size, timeout, name)

    # The base class keeps or does all of these in its backends, and this has none.

    @property
    def device_types(self) -> list[torch.device]:
        return list(map(torch.device, DEVICES))

    def backend_for(self, device: torch.device) -> Any:
        return _TakesTimeouts(self) if _caller.is_setting_timeout() else self

    def supports_tensor_alloc(self, device: torch.device) -> bool:
        return False

    def has_hooks(self) -> bool:
        return False

    def split_group(
        self,
        ranks: Sequence[int],
        timeout: timedelta | None = None,
        opts: Any = None,
        group_name: str | None = None,
        group_desc: str | None = None,
        device_types: object = None,
    ) -> "ProcessGroup | None":
        if self.rank() not in ranks:
            return None
        name = group_name or f"{self._group_name}:split:{list(ranks)}"
        store = PrefixStore(f"{name}/", self._store)
        timeout = timeout or timedelta(seconds=self._timeout)
        part = ProcessGroup(store, list(ranks).index(self.rank()), len(ranks), timeout, "torch-split")
        part._group_name, part._group_desc = name, group_desc or f"{self._group_desc}:split"
        return part

    def merge_remote_group(
        self,
        store: Store,
        size: int,
        timeout: timedelta = dist.default_pg_timeout,
        group_name: str | None = None,
        group_desc: str | None = None,
    ) -> "ProcessGroup":
        rank = store.add("p2pd/merged ranks", 1) - 1
        merged = ProcessGroup(store, rank, size, timeout, "torch-merged")
        merged._group_name = group_name or f"{self._group_name}:merge"
        merged._group_desc = group_desc or f"{self._group_desc}:merge"
        return merged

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


@with_private_names
class _TakesTimeouts:
    """Passes for Gloo while a timeout is set: PyTorch before 2.14 then ignores every backend but Gloo and NCCL."""

    __class__ = getattr(dist, "ProcessGroupGloo", object)  # type: ignore[arg-type,assignment]

    def __init__(self, member: Member) -> None:
        self._member = member

    def set_timeout(self, timeout: timedelta) -> None:
        self._member.set_timeout(timeout)
