"""What a publish needs of a torch process group, whatever its backend. Importing this imports PyTorch."""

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
    key = f"p2pd/publish/{_pairing.digest((global_ranks(group), group.size()))}"
    return _pairing.digest(store.compare_set(key, "", secrets.token_hex()))


def global_ranks(group: dist.ProcessGroup) -> list[int]:
    """Return none for a group that was made by hand, which torch.distributed does not know."""
    try:
        return dist.get_process_group_ranks(group)
    except (KeyError, ValueError):
        return []


def record_of(group: dist.ProcessGroup) -> Record | None:
    """Return what tells of a rank that has died, if the group's backend is p2pd."""
    record = getattr(_torch_internals.cpu_backend_of(group), "_record", None)
    return record if isinstance(record, Record) else None
