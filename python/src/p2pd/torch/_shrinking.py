"""How the ranks that go on form a group without the rest.

They have daemons and a token already. So they need nothing from the excluded ranks, and nothing from torch's store.
"""

import contextlib
import hashlib
import json
from typing import cast

import torch.distributed as dist

from .. import _torch_internals
from .._daemon import Daemon
from .._errors import InvalidError
from .._group import Group
from .._torch_internals import PrefixStore, TCPStore, root_of
from . import _stores
from ._placement import Placement, join

_NAME_LENGTH = 16


def without(old: Placement, excluded: list[int], parent: dist.ProcessGroup | None, timeout: float) -> Placement:
    """Every rank that is not excluded calls this. They keep their order. `parent` is PyTorch's group for `old`."""
    group = old.group
    kept = [rank for rank in range(group.size) if rank not in excluded]
    if len(kept) + len(excluded) != group.size:
        raise InvalidError(f"the ranks to exclude must be distinct, and from 0 to {group.size - 1}: {excluded}")
    if group.rank not in kept:
        raise InvalidError(f"rank {group.rank} is excluded, so it takes no part in shrinking the group")

    # Ranks that disagree about who goes on ask for different groups, and so time out and never mix.
    digest = hashlib.sha256(f"{group.name} {kept}".encode()).hexdigest()
    name, daemon = f"torch-shrunk-{digest[:_NAME_LENGTH]}", cast("Daemon", group._owner)
    rank, has_cuda_group = kept.index(group.rank), old.cuda_group is not None
    token, description = group._record.token, group._record.label.description
    new, cuda_group = join(daemon, name, rank, len(kept), token, description, has_cuda_group, timeout)

    with contextlib.ExitStack() as on_failure:
        for each in filter(None, (new, cuda_group)):
            on_failure.enter_context(each)
        if parent is not None and _may_lose_store(parent, kept):
            _move_store(parent, new, timeout)
        on_failure.pop_all()
    return Placement(new, cuda_group, old.shares_hosts)


def _may_lose_store(parent: dist.ProcessGroup, kept: list[int]) -> bool:
    """A TCPStore is served by the job's rank 0, or by torchrun on that rank's node."""
    is_over_tcp = isinstance(root_of(_torch_internals.store_of(parent)), TCPStore)
    has_first_rank = parent is dist.group.WORLD or 0 in dist.get_process_group_ranks(parent)[:1]
    return is_over_tcp and not (has_first_rank and 0 in kept)


def _move_store(parent: dist.ProcessGroup, group: Group, timeout: float) -> None:
    """Have the new rank 0 serve an empty store. PyTorch connects to its parent's again as it makes the shrunk group."""
    if group.rank == 0:
        store, location = _stores.host(cast("Daemon", group._owner), timeout)
        for rank in range(1, group.size):
            group.send(json.dumps(location).encode(), rank, timeout=timeout)
    else:
        location = _stores.Location(*json.loads(bytes(group.recv(0, timeout=timeout))))
        store = _stores.reach(location, timeout)
    group.barrier(timeout=timeout)  # so that rank 0 cannot end its store before all have reached it
    _torch_internals.replace_store_of(parent, PrefixStore("shrunk", store))
