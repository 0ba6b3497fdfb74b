"""Through torch.distributed, too, a collective that one rank has entered counts on every rank, or the group stops."""

import _thread
import functools
import operator
import signal
import time
from collections import Counter
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from interrupter import Interrupter
from torch_ranks import on, run

import p2pd.torch

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


def ones(*shape):
    return torch.ones(shape)


def sum_of(value, group=None):
    dist.all_reduce(x := torch.tensor(value), group=group)
    return x.item()


def gather_coalesced(*sizes):
    with dist._coalescing_manager():
        for size in sizes:
            dist.all_gather_into_tensor(ones(size), ones(1))


# What rank 0 calls, what rank 1 calls, and what both errors say.
MISTAKES = [
    (
        lambda: dist.all_to_all_single(ones(4), ones(4), [2, 2], [2, 2]),
        lambda: dist.all_to_all_single(ones(4), ones(4), [2, 2], [1, 2]),
        "do not cut 4 rows",
    ),
    (lambda: dist.all_reduce(ones(2)), lambda: dist.all_reduce(ones(1).expand(2)), "elements share memory"),
    (lambda: dist.all_reduce(ones(1)), lambda: dist.all_reduce(ones(1), dist.ReduceOp.BAND), "makes no sense"),
    (lambda: gather_coalesced(2, 2, 2), lambda: gather_coalesced(2, 3, 2), "out has 3 elements, not 2"),
    (lambda: gather_coalesced(2, 2, 2), lambda: gather_coalesced(2, 2), "of 3 coalesced calls.* of 2 coalesced calls"),
    (lambda: gather_coalesced(2), lambda: gather_coalesced(2, 2), "all_gather of 1 float32.* of 2 coalesced calls"),
    (
        lambda: dist.all_reduce(ones(2).to_sparse()),
        lambda: dist.all_reduce(ones(2).to_sparse(), dist.ReduceOp.MAX),
        "can only be summed",
    ),
    (
        lambda: dist.all_reduce(ones(2).to_sparse()),
        lambda: dist.all_reduce(ones(2).int().to_sparse()),
        "differ in dtype or shape",
    ),
]


def one_rank_errs(rank, behind_others):
    x = ones(100_000)
    for number, (*calls, cause) in enumerate(MISTAKES):
        # The second has to wait for the first, so the mistake is made while it has no number yet.
        works = [dist.all_reduce(x.fill_(1), async_op=True), dist.all_reduce(x, async_op=True)] if behind_others else []
        with pytest.raises(p2pd.Error, match=cause):
            calls[rank]()
        assert sum_of(number) == 2 * number
        assert all(work.wait() for work in works)
        assert x[0] == (4 if behind_others else 1)


@pytest.mark.parametrize("behind_others", [False, True])
def test_a_mistake_on_one_rank_fails_the_call_on_both_and_the_next_is_right(nodes, behind_others):
    run(on(*nodes), one_rank_errs, behind_others)


def sizes_of_the_wrong_type():
    dist.all_to_all_single(ones(2), ones(2), [1, 1], [0.5, 1.5])


def a_signal_that_is_pending():
    """No Python code runs between these two calls."""
    signal.signal(signal.SIGUSR1, signal.default_int_handler)
    interrupt = functools.partial(_thread.interrupt_main, signal.SIGUSR1)
    list(map(operator.methodcaller("__call__"), [interrupt, dist.group.WORLD.barrier]))


def ends_in_the_bindings(rank, call):
    with pytest.raises((TypeError, p2pd.InvalidError, KeyboardInterrupt) if rank else p2pd.AbortedError):
        call() if rank else sum_of(1)
    return sum_of(10)


@pytest.mark.parametrize("call", [sizes_of_the_wrong_type, a_signal_that_is_pending])
def test_a_call_that_ends_on_its_way_from_the_group_to_the_backend_counts(nodes, call):
    assert run(on(*nodes), ends_in_the_bindings, call, timeout=10) == [20, 20]


def errs_behind_a_callback(rank):
    x = ones(1)

    def callback(_):
        time.sleep(0.1)
        dist.all_reduce(x)

    if rank == 0:
        dist.recv(ones(1), 1)
    future = dist.all_reduce(ones(1), async_op=True).get_future().then(callback)
    if rank == 1:
        dist.send(ones(1), 0)
    with pytest.raises(p2pd.Error, match="makes no sense"):
        dist.all_reduce(ones(1), dist.ReduceOp.BAND if rank else dist.ReduceOp.SUM)
    future.wait()
    return x.item(), sum_of(5)


def test_a_mistake_takes_its_place_after_the_collectives_of_earlier_callbacks(nodes):
    assert run(on(*nodes), errs_behind_a_callback) == [(2, 10)] * 2


CALLS = {
    "blocking": lambda group, x: dist.all_reduce(x, group=group),
    "asynchronous": lambda group, x: dist.all_reduce(x, group=group, async_op=True).wait(),
    "coalesced": lambda group, x: group.allreduce_coalesced([x, ones(1).int()]).wait(),
    "sparse": lambda group, x: dist.all_reduce(x.to_sparse(), group=group),
}


def interrupted_at_each_point(rank, form):
    interrupter, endings, ended = Interrupter(), Counter(), False
    referee, group = dist.new_group(backend="gloo"), dist.new_group()
    while not ended:
        call = functools.partial(CALLS[form], group, ones(1))
        try:
            ended = interrupter.run(p2pd.torch.daemon(), call) if rank else call()
        except p2pd.AbortedError:
            assert rank == 0
        ended = sum_of(int(rank and ended), referee)  # so rank 0's call has ended with no further call of rank 1's
        try:
            assert sum_of(10.0, group) == 20, interrupter.point
            endings["went on"] += 1
        except p2pd.AbortedError:
            # A call that was waiting when the group stopped has the cause, and only the next one has the remedy.
            with pytest.raises(p2pd.AbortedError, match="must be joined again"):
                sum_of(10.0, group)
            dist.destroy_process_group(group)
            group = dist.new_group()
    return endings["went on"]


@pytest.mark.parametrize("form", CALLS)
def test_an_interrupt_at_each_point_of_a_call_keeps_the_ranks_in_step(nodes, form):
    first, second = run(on(*nodes), interrupted_at_each_point, form, timeout=20)
    assert first == second > 50


def refused_by_pytorch(rank):
    if rank:
        with pytest.raises(TypeError):
            dist.all_reduce("no tensor")
    return sum_of(10 if rank else 1)


def test_a_call_that_pytorch_refuses_before_it_reaches_the_group_counts_no_more_than_on_gloo(nodes):
    assert run(on(*nodes), refused_by_pytorch) == run(on(*nodes), refused_by_pytorch, backend="gloo") == [11, 11]


def interrupted_irecv(rank):
    def interrupt(*_):
        raise KeyboardInterrupt

    x = torch.full((1,), float(rank))
    if rank == 0:
        with mock.patch.object(p2pd.torch._transfers, "Work", interrupt), pytest.raises(KeyboardInterrupt):
            dist.irecv(torch.zeros(1), 1)
    dist.barrier()
    (dist.send if rank else dist.recv)(x, 1 - rank)
    return x.item()


def test_an_interrupted_irecv_takes_no_message(nodes):
    assert run(on(*nodes), interrupted_irecv) == [1, 1]
