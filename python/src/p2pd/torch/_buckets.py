"""DDP's gradient buckets move to memory that the daemon shares, where they are reduced with no copy.

Moving a storage keeps its views and breaks raw pointers. So only DDP's own are moved, in their first reduction.
"""

import contextlib
import os
import weakref
from typing import Any

import torch

from .._empty import empty
from .._errors import LimitError
from . import _caller

_LEAST_BYTES = 512 << 10
_MOST_BUCKETS = 128  # each holds a descriptor
_moved: "weakref.WeakSet[torch.UntypedStorage]" = weakref.WeakSet()


def share_if_bucket(tensor: torch.Tensor) -> None:
    if tensor.nbytes < _LEAST_BYTES or not tensor.is_cpu or tensor.dim() != 1 or not _caller.is_reducer():
        return
    storage: Any = tensor.untyped_storage()
    # One that NumPy has a view of is not resizable.
    movable = storage.resizable() and not storage.is_shared() and hasattr(storage, "_swap_data_ptr_")
    wanted = storage not in _moved and len(_moved) < _MOST_BUCKETS and os.environ.get("DDP_DISABLE_COMM_MEM") != "1"
    if movable and wanted and storage.nbytes() == tensor.nbytes:
        with contextlib.suppress(LimitError):  # then it is staged
            storage._swap_data_ptr_(empty(tensor.nbytes, torch.uint8).untyped_storage().copy_(storage))
            _moved.add(storage)
