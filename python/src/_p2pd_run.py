"""Under `p2pd run`, has PyTorch make its process groups through p2pd. Elsewhere it does nothing.

`import torch` calls `install` through an entry point, and so does the `sitecustomize` of `p2pd run`. Either is enough,
so a job may replace PYTHONPATH or turn off PyTorch's autoloading.

This module lies outside the package, so that a process which makes no group does not import all of p2pd.
"""

import contextlib
import functools
import importlib
import inspect
import logging
import os
import socket
import sys
from typing import Any

# p2pd.torch cannot even be imported with some older releases.
_OLDEST_TORCH = (2, 11)


def install() -> None:
    if os.environ.get("P2PD_RUN"):
        _install_once()


@functools.cache
def _install_once() -> None:
    dist = importlib.import_module("torch.distributed")
    if not dist.is_available():
        return

    c10d = dist.distributed_c10d
    _reroute_groups(c10d)
    if hasattr(c10d, "ProcessGroupGloo"):
        _warn_of_real_gloo(c10d.ProcessGroupGloo)


def _reroute_groups(c10d: Any) -> None:
    """Wrap the one function in which init_process_group, new_group and device meshes all make their groups."""
    original = c10d._new_process_group_helper
    signature = inspect.signature(original)

    @functools.wraps(original)
    def make_group(*args: Any, **named: Any) -> Any:
        _report_use()
        call = signature.bind(*args, **named)

        version = sys.modules["torch"].__version__
        if tuple(map(int, version.split(".")[:2])) >= _OLDEST_TORCH:
            from p2pd.torch import _run  # noqa: PLC0415

            return _run.make_group(original, call)

        if "gloo" in str(c10d.BackendConfig(call.arguments["backend"])):
            raise RuntimeError(f"p2pd run needs PyTorch 2.11 or later to put a Gloo group on p2pd, not {version}")
        return original(*args, **named)

    c10d._new_process_group_helper = make_group


def _warn_of_real_gloo(gloo: Any) -> None:
    """Some code makes Gloo's own class and asks for no backend by name, as torch.distributed.rpc does."""
    construct = gloo.__init__

    def warn_and_construct(self: Any, *args: Any, **named: Any) -> None:
        _warn_once()
        construct(self, *args, **named)

    gloo.__init__ = warn_and_construct


@functools.cache
def _warn_once() -> None:
    logging.getLogger("p2pd").warning(
        "p2pd: this process has made a ProcessGroupGloo that p2pd cannot stand in for, so its traffic stays on Gloo. "
        'That is so if a program makes one itself, and for "cpu:gloo,cuda:nccl" before PyTorch 2.14.'
    )


def _report_use() -> None:
    """Tell each `p2pd run` above this process that it need not warn of a job that has passed it by."""
    for name in filter(None, os.environ.get("P2PD_RUN", "").split(os.pathsep)):
        # It may have ended, be on another host, or have been told so often that its queue is full.
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as keeper:
            keeper.setblocking(False)
            keeper.sendto(b"used", "\0" + name.removeprefix("@"))
