"""What torch.profiler shows of the backend."""

import ctypes
import time

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch_ranks import RELEASE, on, run


def named(profile, prefix):
    return [event for event in profile.events() if event.name.startswith(prefix)]


def every_kind(rank):
    model = DistributedDataParallel(torch.nn.Linear(2, 2))
    with torch.profiler.profile() as profile:
        (dist.send, dist.recv)[rank](torch.ones(1), 1 - rank)
        dist.broadcast(torch.ones(1), 0)
        dist.all_reduce(torch.ones(2).to_sparse())
        model(torch.ones(2)).sum().backward()
        dist.barrier(async_op=True).get_future().wait()
    return [[event.name for event in named(profile, prefix)] for prefix in ("p2pd:", "c10d::")]


def test_each_call_has_a_span(nodes):
    sender, receiver = run(on(*nodes), every_kind)
    rest = ["p2pd:broadcast", "p2pd:sparse_all_reduce", "p2pd:all_reduce", "p2pd:barrier"]
    assert (sender[0], receiver[0]) == (["p2pd:send", *rest], ["p2pd:recv", *rest])
    if RELEASE >= (2, 16):  # before that, a ProcessGroup in Python bypasses the dispatcher
        assert (sender[1][0], receiver[1][0]) == ("c10d::send", "c10d::recv_")


def in_flight(rank, ending):
    if rank:
        dist.recv(torch.ones(1), 0)
        return dist.all_reduce(torch.ones(1))
    with torch.profiler.profile() as profile:
        work = dist.all_reduce(torch.ones(1), async_op=True)
        with torch.profiler.record_function("during"):
            time.sleep(0)
        dist.send(torch.ones(1), 1)
        work.wait() if ending == "wait" else work.get_future().wait()
        with torch.profiler.record_function("after"):
            time.sleep(0)
    span, during, after = (named(profile, name)[0] for name in ("p2pd:all_reduce", "during", "after"))
    assert span.is_async
    assert span.time_range.start < during.time_range.start
    assert during.time_range.end < span.time_range.end < after.time_range.start
    return None


@pytest.mark.parametrize("ending", ["wait", "future"])
def test_a_span_lasts_from_the_call_to_the_end(nodes, ending):
    run(on(*nodes), in_flight, ending)


def outliving(rank):
    x = torch.ones(1)
    if rank:
        dist.recv(torch.ones(1), 0)
    with torch.profiler.profile():
        work = dist.all_reduce(x, async_op=True)
    if not rank:
        dist.send(torch.ones(1), 1)
    work.wait()
    return x.item()


def test_a_collective_may_outlive_the_profiler(nodes):
    assert run(on(*nodes), outliving) == [2, 2]


M_MMAP_THRESHOLD = -3


def ending_under_the_next_profiler(rank):
    tensors = torch.zeros(1000, 1)
    if rank:
        dist.barrier()
        for _ in tensors:
            dist.send(torch.ones(1), 0)
        return
    # The profiler's records then have mappings of their own, so that a write to a freed one crashes.
    ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 16 << 10)
    with torch.profiler.profile() as first:
        works = [dist.irecv(tensor, 1) for tensor in tensors]
    with torch.profiler.profile() as second:
        dist.barrier()
        for work in works:
            work.wait()
    assert tensors.all()
    assert [span.is_async for span in named(first, "p2pd:recv")] == [True] * len(tensors)
    assert not named(second, "p2pd:recv")


def test_a_receive_may_end_under_the_next_profiler(nodes):
    run(on(*nodes), ending_under_the_next_profiler)
