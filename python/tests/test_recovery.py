"""What a client holds lets collectives outlive a daemon that is killed."""

import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from harness import PATIENCE, Node, form, freeze, until

import p2pd


def finish_on_one_node(a, b):
    """Return both ranks, and the future of an all-reduce that has ended on b while a's daemon was frozen."""
    early, late = form("job", a, b)
    pending = early.iall_reduce(np.full(1, 1.0))
    until(lambda: b.connect().status("job")["diagnoses"][0]["ranks"][0]["pending"], "its call")
    freeze(a.process)
    assert late.all_reduce(np.full(1, 2.0)) == 3
    return early, late, pending


@pytest.mark.parametrize("both", [False, True])
def test_a_small_collective_that_another_node_has_finished_is_finished_after_a_crash(site, both):
    a, b = site.pair()
    early, late, pending = finish_on_one_node(a, b)
    if both:
        b.restart(signal.SIGKILL)
    a.restart(signal.SIGKILL)
    assert pending.wait(PATIENCE) == 3
    for future in [early.iall_reduce(np.ones(1)), late.iall_reduce(np.ones(1))]:
        assert future.wait(PATIENCE) == 2


def test_a_rank_that_closes_stays_until_the_others_have_the_last_result(site):
    a, b = site.pair()
    _, late, pending = finish_on_one_node(a, b)
    with ThreadPoolExecutor() as pool:
        closing = pool.submit(late.close)
        a.restart(signal.SIGKILL)
        assert pending.wait(PATIENCE) == 3
        closing.result(PATIENCE)


def test_it_does_not_stay_for_a_daemon_that_never_answers(site):
    a, b = site.pair()
    _, late, _ = finish_on_one_node(a, b)
    late.close()
    until(lambda: not b.connect().status()["groups"], "the rank to leave")
    a.restart(signal.SIGKILL)


@pytest.mark.parametrize("makers", [(np.empty, np.empty), (np.empty, p2pd.empty, p2pd.empty)], ids=["staged", "mixed"])
def test_a_reduction_in_place_on_one_node_is_exact_after_a_kill_in_its_middle(site, makers):
    node = Node(site, "a")
    ranks = form("job", *[node] * len(makers))
    arrays = [make(24 << 20, np.int32) for make in makers]
    for array in arrays:
        array[:] = 1
    futures = [rank.iall_reduce(array, timeout=PATIENCE) for rank, array in zip(ranks, arrays, strict=True)]
    while arrays[-1][1 << 20] == 1 and not futures[-1].done():
        pass
    node.restart(signal.SIGKILL)
    for future in futures:
        assert (future.wait() == len(ranks)).all()
