"""Lost peers, timeouts, Ctrl-C and mistakes, as a PyTorch script sees them."""

import os
import signal
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from harness import Node
from torch.nn.parallel import DistributedDataParallel
from torch_ranks import daemon_pid, on, run

import p2pd


def backward(model):
    model(torch.ones(1, 200)).sum().backward()


WAITS = {
    "all_reduce": lambda model, x: dist.all_reduce(x),
    "wait": lambda model, x: dist.all_reduce(x, async_op=True).wait(),
    "future": lambda model, x: dist.all_reduce(x, async_op=True).get_future().wait(),
    "recv": lambda model, x: dist.recv(x, 1),
    "ddp": lambda model, x: backward(model),
}


def losing_a_peer(rank, wait):
    model = DistributedDataParallel(torch.nn.Linear(200, 200))
    dist.barrier()
    if rank:
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(RuntimeError, match=r'rank 1 .*node "b".* died'):
        WAITS[wait](model, torch.ones(100_000))


@pytest.mark.parametrize("wait", WAITS)
def test_a_lost_peer_is_named(nodes, wait):
    run(on(*nodes), losing_a_peer, wait, killed=[1])


def losing_the_daemon(rank):
    if rank:
        with pytest.raises(p2pd.DaemonError):
            dist.recv(torch.zeros(1), 0)
        return
    x = torch.ones(100_000)
    future = [dist.all_reduce(x, async_op=True) for _ in range(50)][-1].get_future()
    os.kill(daemon_pid(), signal.SIGKILL)
    with pytest.raises(RuntimeError, match="the daemon has died"):
        future.wait()


def test_a_lost_daemon_fails_the_future_of_a_collective_that_had_not_started(site):
    run(on(*[Node(site, "a", "--grace=1s")] * 2), losing_the_daemon)


def interrupted(rank, wait):
    model, note = DistributedDataParallel(torch.nn.Linear(200, 200)), torch.zeros(1)
    if rank:
        return dist.recv(note, 0)
    threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):  # noqa: PT012
        try:
            WAITS[wait](model, torch.ones(100_000))
        finally:
            time.sleep(0)  # after a wait in C++, Python raises it here
    return dist.send(note, 1)


@pytest.mark.parametrize("wait", WAITS)
def test_ctrl_c_interrupts_any_wait(nodes, wait):
    run(on(*nodes), interrupted, wait)


def child_is_interrupted(rank):
    if rank:
        dist.recv(torch.zeros(1), 0)
    future = dist.all_reduce(torch.ones(1), async_op=True).get_future()
    if not (child := os.fork()):
        try:
            os.kill(os.getpid(), signal.SIGINT)
        finally:
            os._exit(0)
    os.waitpid(child, 0)
    if not rank:
        dist.send(torch.zeros(1), 1)
    return future.wait()[0].item()


def test_ctrl_c_in_a_forked_child_leaves_the_parent_alone(nodes):
    assert run(on(*nodes), child_is_interrupted) == [2, 2]


def timing_out(rank):
    short, x = dist.new_group(), torch.zeros(1)
    short._get_backend(x.device).set_timeout(timedelta(seconds=1))  # forming it may take longer
    if rank == 0:
        early = dist.irecv(x, 1, short, tag=1)
        with pytest.raises(p2pd.TimeoutError, match=r"timed out after 1 s: rank 1 .*, rank 2 .* have not called it"):
            dist.all_reduce(torch.ones(1), group=short)
        with pytest.raises(p2pd.TimeoutError, match=r"receive from rank 2 .* timed out after 1 s"):
            dist.recv(torch.ones(1), 2, short)
    dist.barrier()
    if rank == 0:
        assert early.wait()
        assert x.item() == 5
    elif rank == 1:
        dist.send(x + 5, 0, short, tag=1)


def test_timeouts_name_who_is_missing_and_spare_a_receive_that_nobody_waits_for(nodes):
    run(on(*nodes, nodes[0]), timing_out)


def aborting(rank):
    doomed, x = dist.new_group(), torch.ones(100_000)
    if rank == 0:
        works = [dist.all_reduce(x, group=doomed, async_op=True) for _ in range(2)] + [dist.irecv(x, 1, doomed)]
        doomed.abort()
        for work in works:
            with pytest.raises(p2pd.CancelledError):
                work.wait()
    dist.barrier()
    if rank == 1:
        with pytest.raises((p2pd.PeerLostError, p2pd.AbortedError), match="rank 0"):
            dist.all_reduce(x, group=doomed)
    assert (x == 1).all()


def test_abort_ends_what_is_in_flight(nodes):
    run(on(*nodes), aborting)


def cancelling_before_the_start(rank):
    x, note = torch.ones(100_000), torch.zeros(1)
    if rank == 1:
        dist.recv(torch.zeros(1), 0)
        dist.all_reduce(x)
        with pytest.raises(p2pd.AbortedError):
            dist.all_reduce(x)
    else:
        first, second = dist.all_reduce(x, async_op=True), dist.all_reduce(x, async_op=True)
        threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            second.wait()
        dist.send(torch.zeros(1), 1)
        first.wait()
    dist.all_reduce(note := note + 1)
    return x[0].item(), note.item()


def test_a_collective_that_never_started_keeps_its_place_in_the_order(nodes):
    assert run(on(*nodes), cancelling_before_the_start) == [(2, 2)] * 2


def leaving_early(rank):
    time.sleep(0.3 * rank)
    dist.all_reduce(x := torch.ones(1 << 20), async_op=True)
    dist.destroy_process_group()
    return x.unique().tolist()


def test_shutdown_lets_collectives_end(nodes):
    assert run(on(*nodes), leaving_early) == [[2], [2]]


def mistakes(rank):
    x = torch.ones(4)
    for call, cause in [
        (lambda: dist.all_reduce(x, dist.ReduceOp.BAND), "band makes no sense for float32"),
        (lambda: dist.all_gather([x.clone()], x), "each of the 2 ranks, not 1"),
        (lambda: dist.all_gather_into_tensor(torch.ones(7), x), "out has 7 elements, not 8"),
        (lambda: dist.all_to_all_single(torch.ones(3, 2), torch.ones(3, 2)), "3 rows do not divide among 2"),
        (lambda: dist.all_to_all_single(x.clone(), x, [2, 2], [1, 2]), r"\[1, 2\] do not cut 4 rows"),
    ]:
        with pytest.raises(p2pd.InvalidError, match=cause):
            call()
    with pytest.raises(p2pd.MismatchError):
        dist.all_reduce(torch.ones(1 + rank))
    dist.all_reduce(x)
    return x.tolist()


def test_mistakes_are_explained_and_the_group_goes_on(nodes):
    assert run(on(*nodes), mistakes) == [[2] * 4] * 2
