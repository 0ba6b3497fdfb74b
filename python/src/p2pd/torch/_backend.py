"""p2pd as a c10d Backend, which PyTorch 2.14 and later let Python implement."""

import os
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d
from torch._C._distributed_c10d import Store

from .._counting import Attempt, counted
from ._caller import waits_at_once
from ._forms import FORMS, EveryForm
from ._member import DEVICES, NAME
from ._transfers import Transfers


class Backend(EveryForm, Transfers, c10d.Backend):  # type: ignore[misc,unused-ignore]
    supports_splitting = True

    def __init__(self, store: Store, rank: int, size: int, timeout: timedelta, name: str) -> None:
        c10d.Backend.__init__(self, rank, size)
        self._take_part(store, rank, size, timeout, name)

    def split(self, store: Store, ranks: list[int], opts: Any) -> "Backend | None":
        if self._group.rank not in ranks:
            return None
        return Backend(store, ranks.index(self._group.rank), len(ranks), opts._timeout, "torch-split")

    def perform_nocolor_split(self, _device: object) -> None:
        """A rank that is left out of a new group has nothing to do."""

    def merge(self, store: Store, opts: Any, rank: int, size: int) -> "Backend":
        return Backend(store, rank, size, opts._timeout, "torch-merged")


class Named(dist.ProcessGroup):
    """Stands in for the group that PyTorch made, which would give its backend's name as "custom", as in DDP's logs.

    It also counts a collective that ends in PyTorch's C++, on its way to the backend: the bindings refuse some
    arguments, and a signal's handler can run there.
    """

    def __init__(self, backend: Backend, made: dist.ProcessGroup) -> None:
        super().__init__(made.get_group_store(), backend.rank(), backend.size())
        self._backend, self._channel, self._record = backend, backend._channel, backend._record
        self._unchecked = os.environ.get("TORCH_DIST_NAN_CHECK") != "1"  # that check is a hook in the dispatcher
        self.bound_device_id = made.bound_device_id
        self._set_default_backend(self.BackendType.CUSTOM)
        for device in DEVICES:
            self._register_backend(torch.device(device), self.BackendType.CUSTOM, backend)

    def getBackendName(self) -> str:
        return NAME

    def _give_up(self, attempt: Attempt, error: BaseException) -> None:
        if attempt.passed_to is not self._record:
            self._backend._give_up(attempt, error)

    # The way through PyTorch's dispatcher costs a blocking small message a third of its time.

    def send(self, tensors: Any, *args: Any, **named: Any) -> Any:
        if self._unchecked and waits_at_once() and _unobserved(tensors[0]):
            return self._backend.send(tensors, args[0], args[1], waits=True)
        return super().send(tensors, *args, **named)

    def recv(self, tensors: Any, *args: Any, **named: Any) -> Any:
        if waits_at_once() and _unobserved(tensors[0]):
            return self._backend.recv(tensors, args[0], args[1], waits=True)
        return super().recv(tensors, *args, **named)


def _inherited(name: str) -> Callable[..., Any]:
    method = getattr(dist.ProcessGroup, name)

    def call(self: Named, *args: Any, **named: Any) -> Any:
        return method(self, *args, **named)

    # C++ would call the override again, unless pybind11 sees that a function of the method's name is the caller.
    call.__code__ = call.__code__.replace(co_name=name)
    return call


# Not under their earlier names too: C++ tries both, so the two overrides would call each other.
for _name in FORMS:
    if hasattr(dist.ProcessGroup, _name):
        setattr(Named, _name, counted(_inherited(_name)))


def _unobserved(tensor: torch.Tensor) -> bool:
    """Tell that no subclass, mode or profiler would see the call in the dispatcher."""
    return type(tensor) is torch.Tensor and not (
        torch._C._len_torch_dispatch_stack() or torch._C._autograd._profiler_enabled()
    )
