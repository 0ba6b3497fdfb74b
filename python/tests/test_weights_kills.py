"""Fetches and publishes whose daemons are killed under them."""

import contextlib
import random
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from harness import TIMEOUT, Node, form_over, freeze, series, until
from test_weights import HOOKED

import p2pd
from p2pd import _publishers

SIZE = 16 << 20

# Its copy into `out` stops at the next slice after each line that it reads, but for the last.
WORKER = f"""
    {HOOKED}
    memory, goes_on = bytearray({SIZE}), False

    def stop():
        global goes_on
        if not goes_on:
            print("copying")
            goes_on = sys.stdin.readline() == "finish\\n"

    try:
        print(p2pd.connect().fetch("m", out=dict(w=hooked(memory, stop)), **OPTIONS).version, set(memory))
    except p2pd.Error as error:
        print(type(error).__name__, error)
"""


def copying(node, **options):
    worker = node.trainer(WORKER.replace("OPTIONS", repr(options)))
    assert worker.stdout.readline() == "copying\n"
    return worker


def outcome(worker):
    return worker.communicate("finish\n")[0].strip()


def publish(node, value):
    with p2pd.connect(node.socket) as daemon:
        return daemon.publish("m", {"w": bytes([value]) * SIZE})


def three(site):
    """Return three nodes, of which the first is the seed of the others."""
    a, b = site.pair()
    c = Node(site, "c", f"--join={a.gossip}")
    until(lambda: all(len(node.status()["members"]) == 3 for node in (a, b, c)), "the three to meet")
    return a, b, c


def test_a_copy_ends_with_its_own_version_however_often_the_daemon_is_killed(site):
    a, b = site.pair()
    version = publish(a, 1)
    worker = copying(b)
    publish(a, 2)
    for _ in range(5):
        b.restart(signal.SIGKILL)
        # The slices that the last daemon had delivered come first.
        while not b.status()["store"]["used_bytes"]:
            print(file=worker.stdin, flush=True)
            assert worker.stdout.readline() == "copying\n"
    assert outcome(worker) == f"{version} {{1}}"


def test_a_copy_goes_on_from_a_node_that_is_slow_to_rejoin(site):
    a, b, c = three(site)
    version = publish(c, 1)
    worker = copying(b)
    freeze(c.process)
    for node in (a, b):
        node.stop(signal.SIGKILL)
    for node in (a, b):
        node.start()
    until(lambda: len(b.status()["members"]) == 2, "the two that know nothing to meet")
    threading.Timer(0.5, c.process.send_signal, [signal.SIGCONT]).start()
    assert outcome(worker) == f"{version} {{1}}"


@pytest.mark.slow
def test_a_copy_whose_version_is_gone_takes_a_newer_one_if_it_may(site):
    a, b = site.pair("--store-keep=1")
    version = publish(a, 1)
    any_version, that_version = copying(b), copying(b, version=version)
    b.stop(signal.SIGKILL)
    newer = publish(a, 2)
    b.start()
    assert outcome(any_version) == f"{newer} {{2}}"
    assert outcome(that_version).startswith(f"AbortedError fetch 'm': version {version} is lost")


def test_a_wait_for_the_next_version_outlives_both_daemons(site):
    a, b = site.pair()
    first = publish(a, 1)
    waiting = b.cli("fetch", "m", site.folder / "fetched", f"--newer-than={first}")
    with ThreadPoolExecutor(1) as pool:
        fetching = pool.submit(b.connect().fetch, "m", newer_than=first, timeout=TIMEOUT)
        until(lambda: series(b)["p2pd_clients"] == 2, "both workers")
        for node in (b, a):
            node.restart(signal.SIGKILL)
        second = publish(a, 2)
        assert (fetching.result().version, set(fetching.result()["w"])) == (second, {2})
    assert waiting.wait() == 0, waiting.stderr.read()
    assert (site.folder / "fetched").read_bytes().endswith(bytes([2]) * SIZE)


@contextlib.contextmanager
def killing(nodes, seed):
    """Kill one or more of the nodes again and again, at any moment. It yields a list of the kills so far."""
    dice, kills, over = random.Random(seed), [], threading.Event()

    def strike():
        while not over.wait(dice.uniform(0.05, 1.2)):
            victims = dice.sample(nodes, dice.randint(1, len(nodes)))
            for node in victims:
                node.stop(signal.SIGKILL)
            time.sleep(dice.choice([0, 0.3]))
            for node in victims:
                node.start()
            kills.append(victims)

    with ThreadPoolExecutor(1) as pool:
        striking = pool.submit(strike)
        try:
            yield kills
        finally:
            over.set()
        striking.result()


@pytest.mark.slow
def test_fetches_are_exact_while_their_daemon_and_a_source_are_killed(site):
    a, b, c = three(site)
    trainer, relay, worker = (node.connect() for node in (c, a, b))
    out = {"w": np.zeros(SIZE // 2, np.int64)}
    with killing([a, b], seed=1) as kills, ThreadPoolExecutor(1) as pool:
        while len(kills) < 25:
            wanted = np.arange(len(out["w"])) * random.getrandbits(60)
            version = trainer.publish("m", {"w": wanted}, timeout=TIMEOUT)
            relaying = pool.submit(relay.fetch, "m", newer_than=version - 1, timeout=TIMEOUT)
            assert worker.fetch("m", newer_than=version - 1, out=out, timeout=TIMEOUT).version == version
            assert np.array_equal(out["w"], wanted)
            assert np.array_equal(relaying.result()["w"], wanted)


@pytest.fixture
def publish_part(site, monkeypatch):
    """Return a function that publishes a rank's part. Rank 1 is silent in their group until rank 0 gives up."""
    daemons = [node.connect() for node in site.pair()]
    groups = form_over("trainers", daemons)
    exchange, first_has_given_up = _publishers._exchange_sizes, threading.Event()

    def exchange_in_turn(group, own_size, timeout):
        if group.rank == 1:
            assert first_has_given_up.wait(TIMEOUT)
        try:
            return exchange(group, own_size, timeout)
        finally:
            first_has_given_up.set()

    def publish_part(rank, step):
        version = daemons[rank].publish("m", {str(rank): bytes([step])}, group=groups[rank], timeout=TIMEOUT)
        fetched = daemons[rank].fetch("m", version=version)
        return [fetched[name][0] for name in "01"]

    monkeypatch.setattr(_publishers, "_exchange_sizes", exchange_in_turn)
    monkeypatch.setattr(_publishers, "_FIRST_EXCHANGE_TIMEOUT", 0.2)
    return publish_part


def test_ranks_form_their_group_again_if_one_is_silent_in_it(publish_part):
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(publish_part, range(2), [7, 7])) == [[7, 7], [7, 7]]


def test_a_rank_that_joins_again_is_not_paired_with_the_next_call_of_one_that_gave_up(publish_part, monkeypatch):
    join_after = _publishers.Publishers._join_after

    def only_rank_0_joins(self, task, error):
        if self.rank == 1:
            raise _publishers._restated(task, error)
        return join_after(self, task, error)

    def two_steps(rank):
        with pytest.raises(p2pd.Error):
            publish_part(rank, 1)
        return publish_part(rank, 2)

    monkeypatch.setattr(_publishers.Publishers, "_join_after", only_rank_0_joins)
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(two_steps, range(2))) == [[2, 2], [2, 2]]


@pytest.mark.slow
def test_ranks_publish_together_while_their_daemons_are_killed(site):
    _, b, c = three(site)
    daemons = [node.connect() for node in (b, c)]
    groups = form_over("trainers", daemons)

    def publish_part(rank):
        part = {str(rank): bytes(SIZE)}
        return daemons[rank].publish("m", part, group=groups[rank], metadata={"step": step}, timeout=TIMEOUT)

    step = last = 0
    with killing([b, c], seed=2) as kills, ThreadPoolExecutor(2) as pool:
        while len(kills) < 25:
            first, second = pool.map(publish_part, range(2))
            assert first == second > last
            step, last = step + 1, first
