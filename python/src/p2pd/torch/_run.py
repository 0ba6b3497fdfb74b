"""Makes the process groups of a job under `p2pd run`. `_p2pd_run.py` sends PyTorch's calls here.

A group that asks for Gloo is made as if it had asked for p2pd, and then gets back the name that it asked for, since
frameworks refuse a name that they do not know. A job on NCCL gets daemons for the plugin.
"""

from collections.abc import Callable
from inspect import BoundArguments
from typing import Any

import torch.distributed as dist

from .. import _torch_internals
from .._daemon import Daemon
from .._torch_internals import PrefixStore
from . import _placement, _secrets
from ._member import NAME
from ._releases import FIRST_WITH_BACKENDS, RELEASE

_GLOO = "gloo"

# A job's own daemon ends with its last client, and the plugin connects only once NCCL first needs the network.
_held_for_plugin: list[Daemon] = []


def make_group(original: Callable[..., Any], call: BoundArguments) -> Any:
    """Stand in for PyTorch's function that makes a group. `call` has the arguments that it was given."""
    asked = call.arguments["backend"]
    config = dist.BackendConfig(asked)
    by_device = _without_gloo(config.get_device_backend_map())

    if not dist.is_initialized():
        _begin_job(call.arguments, set(by_device.values()))
    if by_device == config.get_device_backend_map():
        return original(*call.args, **call.kwargs)

    call.arguments["backend"] = dist.Backend(_spelled(by_device))
    group, store = original(*call.args, **call.kwargs)
    if isinstance(group, dist.ProcessGroup):  # A rank outside the group gets none.
        _torch_internals.rename_backend_of(group, asked, str(config))
        if set(by_device.values()) == {NAME}:
            _torch_internals.answer_to_name(group, _GLOO)
    return group, store


def _without_gloo(by_device: dict[str, Any]) -> dict[str, str]:
    """Put p2pd in Gloo's place. Where PyTorch does not allow that, Gloo stays, and `_p2pd_run.py` warns of it."""
    is_mixed = len(set(by_device.values())) > 1
    if is_mixed and RELEASE < FIRST_WITH_BACKENDS:
        return by_device
    return {device: NAME if backend == _GLOO else backend for device, backend in by_device.items()}


def _spelled(by_device: dict[str, str]) -> str:
    if set(by_device.values()) == {NAME}:
        return NAME

    # PyTorch makes the backends in this order. NCCL may connect at once, so p2pd's must have found the daemons by then.
    devices = sorted(by_device, key=lambda device: by_device[device] != NAME)
    return ",".join(f"{device}:{by_device[device]}" for device in devices)


def _begin_job(arguments: dict[str, Any], backends: set[str]) -> None:
    """Prepare for a new default group. One with NCCL needs daemons, even if it has no backend of p2pd's."""
    _secrets.forget()
    _held_for_plugin.clear()
    if NAME in backends or not any("nccl" in backend for backend in backends):
        return

    store = PrefixStore("p2pd-nccl", arguments["store"])
    timeout = arguments["timeout"].total_seconds()
    _held_for_plugin.append(_placement.find_daemon(store, arguments["group_rank"], arguments["group_size"], timeout))
