"""What a publish needs of a torch process group, whatever its backend. Importing this imports PyTorch."""

import contextlib
import secrets

import torch.distributed as dist

from . import _pairing, _torch_internals
from ._record import Record


def identity(group: dist.ProcessGroup) -> str:
    """Return a name that all of a group's ranks get, and no other group's.

    The first rank to ask leaves it in the group's store. A collective would not do, since a rank that is a step behind
    would meet some other collective with it.
    """
    store = _torch_internals.any_store_of(group)
    ranks: list[int] = []
    with contextlib.suppress(KeyError, ValueError):  # torch.distributed does not know a group that was made by hand
        ranks = dist.get_process_group_ranks(group)
    key = f"p2pd/publish/{_pairing.digest((ranks, group.size()))}"
    return _pairing.digest(store.compare_set(key, "", secrets.token_hex()))


def record_of(group: dist.ProcessGroup) -> Record | None:
    """Return what tells of a rank that has died, if the group's backend is p2pd."""
    record = getattr(_torch_internals.cpu_backend_of(group), "_record", None)
    return record if isinstance(record, Record) else None
