"""The "p2pd" backend of torch.distributed. Importing this registers it.

import p2pd.torch
torch.distributed.init_process_group("p2pd")
"""

import sys
from typing import Any

import torch
import torch.distributed as dist

from .._errors import InvalidError
from ._backend import Backend
from ._member import NAME
from ._process_group import ProcessGroup

__all__: list[str] = []

_RELEASE = tuple(map(int, torch.__version__.split(".")[:2]))
_OLDEST, _FIRST_WITH_BACKENDS, _FIRST_WITH_WHOLE_WORK = (2, 11), (2, 14), (2, 16)
# A group's name in errors and in `p2pd status` lists its global ranks, if they are few.
_MAX_LISTED = 8


def _create(opts: Any, _options: object) -> Any:
    if _RELEASE < _OLDEST:
        raise InvalidError(f"the p2pd backend needs PyTorch 2.11 or later, not {torch.__version__}")
    kind: Any = Backend
    if _RELEASE < _FIRST_WITH_WHOLE_WORK:
        # A ProcessGroup would silently replace the other backends. Only the caller's own variable tells of them.
        backends = sys._getframe(1).f_locals["backend_config"].get_device_backend_map()
        if set(backends.values()) == {NAME}:
            kind = ProcessGroup
        elif _RELEASE < _FIRST_WITH_BACKENDS:
            raise InvalidError("one group of p2pd and another backend needs PyTorch 2.14: use new_group(backend='p2pd')")
    ranks = opts.global_ranks_in_group
    listed = str(ranks).replace(" ", "") if 0 < len(ranks) <= _MAX_LISTED else ""
    return kind(opts.store, opts.group_rank, opts.group_size, opts.timeout, f"torch-{opts.group_id}{listed}")


def _register() -> None:
    """Also the package's entry point, through which PyTorch 2.14 and later find the backend with no import."""
    dist.Backend.register_backend(NAME, _create, extended_api=True, devices=["cpu", "cuda"])


_register()
