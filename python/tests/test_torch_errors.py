"""Through torch.distributed, an error names a global rank."""

from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch_ranks import on, run

import p2pd


def fail_in_subgroup(rank):
    group = dist.new_group([0, 2])
    found = []
    if rank == 0:
        late = dist.irecv(torch.zeros(1), 2, group)
        for call in (
            lambda: late.wait(timedelta(milliseconds=10)),
            lambda: dist.all_reduce(torch.ones(1), group=group),
        ):
            with pytest.raises(p2pd.Error) as raised:
                call()
            found.append((type(raised.value), raised.value.rank, raised.value.node))
            assert "rank 1 of this group is global rank 2" in str(raised.value)
    elif rank == 2:
        work = dist.all_reduce(torch.ones(2), group=group, async_op=True)
        with pytest.raises(p2pd.Error) as raised:
            work.wait()
        found.append((type(raised.value), raised.value.rank, raised.value.node))
    dist.barrier()
    return found


def test_an_error_in_a_subgroup_has_the_global_rank(nodes):
    a, b = nodes
    assert run(on(a, a, b), fail_in_subgroup) == [
        [(p2pd.TimeoutError, 2, "b"), (p2pd.MismatchError, 2, "b")],
        [],
        [(p2pd.MismatchError, 0, "a")],
    ]
