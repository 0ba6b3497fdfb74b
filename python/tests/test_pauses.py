"""A whole job is stopped for longer than the grace, as a scheduler's suspend does it, and goes on."""

import signal
import subprocess
import time
from types import SimpleNamespace

import pytest
from harness import form, freeze, until

import p2pd

GRACE = 2
FLAGS = f"--grace={GRACE}s", f"--restart-wait={GRACE}s"


def suspend(*processes, seconds=GRACE + 1):
    """The first is stopped last and goes on first, so it is sure to find the others silent."""
    for process in reversed(processes):
        freeze(process)
    time.sleep(seconds)
    processes[0].send_signal(signal.SIGCONT)
    time.sleep(0.2)
    for process in processes[1:]:
        process.send_signal(signal.SIGCONT)


def ranks_on(nodes, script):
    """Start a script as each node's rank of one group."""
    opening = "import numpy as np, sys; daemon = p2pd.connect(); rank = {}; group = daemon.group('job', rank, {})"
    return [node.trainer(f"\n        {opening.format(rank, len(nodes))}{script}") for rank, node in enumerate(nodes)]


def tell(*trainers):
    for trainer in trainers:
        print(file=trainer.stdin, flush=True)


def expect(line, *trainers):
    assert [trainer.stdout.readline().strip() for trainer in trainers] == [line] * len(trainers)


def test_all_that_is_under_way_goes_on(site):
    a, b = site.pair(*FLAGS)
    script = """
        data = np.arange(1 << 21)
        if rank == 1:
            daemon.publish("weights", {"w": data})
        group.barrier()
        print("ready")
        sys.stdin.readline()
        sending, receiving = group.isend(data, 1 - rank), group.irecv(1 - rank)
        summing = group.iall_reduce(data, out=np.empty_like(data))
        from concurrent.futures import ThreadPoolExecutor
        with ThreadPoolExecutor() as pool:
            fetching = pool.submit(daemon.fetch, "weights")
            forming = pool.submit(daemon.group, "second", rank, 2)
            print("begun")
            forming.result().barrier()
            assert np.array_equal(fetching.result()["w"], data)
        sending.result()
        assert np.array_equal(receiving.result(), data)
        assert np.array_equal(summing.result(), 2 * data)
        print("done")
    """
    trainers = ranks_on([a, b], script)
    expect("ready", *trainers)
    freeze(b.process)  # so that none of it can end before the pause
    tell(*trainers)
    expect("begun", *trainers)
    time.sleep(0.1)
    suspend(a.process, b.process, *trainers)
    expect("done", *trainers)
    assert "lost" not in a.log() + b.log()


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL])
def test_a_restart_that_is_under_way_goes_on(site, how):
    a, b = site.pair(*FLAGS)
    script = """
        group.barrier()
        print("ready")
        sys.stdin.readline()
        print(group.all_reduce(np.array([rank + 1]))[0])
    """
    trainers = ranks_on([a, b], script)
    expect("ready", *trainers)
    command = b.cli("recv", site.folder / "got", "--from=a")  # for the Go client
    until(lambda: len(b.status()["groups"]) == 2, "the command to wait")
    b.stop(how)
    time.sleep(0.3)  # an idle client looks five times a second
    suspend(trainers[1], command, trainers[0], a.process)
    b.start()
    tell(*trainers)
    expect("3", *trainers)
    a.run("send", site.key, "--to=b")
    assert command.wait() == 0


def test_a_node_that_died_during_the_pause_is_lost_after_the_grace(site):
    a, b = site.pair(*FLAGS)
    waiting = form("job", a, b)[0].irecv(1)
    freeze(a.process)
    b.stop(signal.SIGKILL)
    suspend(a.process, seconds=1)
    with pytest.raises(p2pd.PeerLostError, match=f"out of reach for {GRACE}s: its daemon is not running"):
        waiting.result()
    until(lambda: a.status()["lost"], "gossip's verdict")
    b.start()  # its client can then leave at once


@pytest.mark.slow
def test_gossip_gives_a_suspect_its_time_after_a_pause(site):
    a, b = site.pair("--log-level=debug")
    freeze(b.process)
    until(lambda: "Suspect b has failed" in a.log(), "the suspicion")
    suspend(a.process, seconds=5)
    until(lambda: "Marking b as failed" in a.log(), "memberlist's verdict")
    b.process.send_signal(signal.SIGCONT)
    time.sleep(5)  # The verdict is held back for 4 s. No log line is sure to show that b has overturned it.
    assert "node left or was lost" not in a.log()


@pytest.mark.slow
def test_a_jobs_own_daemon_waits_for_its_first_client_through_a_pause(site):
    place = SimpleNamespace(socket=f"@p2pd-{site.folder.name}")
    flags = [f"--private={site.folder.name}", f"--key-file={site.key}", "--bind=127.0.0.1", "--log-level=info"]
    daemon = site.spawn([site.binary, "serve", *flags], place, stdout=subprocess.PIPE)
    assert "ready" in daemon.stdout.readline()
    suspend(daemon, seconds=11)
    p2pd.connect(place.socket).close()
    assert daemon.wait() == 0


@pytest.mark.slow
def test_a_cancellation_that_is_under_way_does_not_make_the_daemon_look_frozen(site):
    a, _ = site.pair()
    script = """
        import threading
        receiving = group.irecv(0)
        print("ready")
        sys.stdin.readline()
        threading.Timer(0.2, print, ["cancelling"]).start()
        print(receiving.cancel(), daemon.status()["node"])
    """
    (trainer,) = ranks_on([a], script)
    expect("ready", trainer)
    freeze(a.process)
    tell(trainer)
    expect("cancelling", trainer)
    suspend(trainer, a.process, seconds=6)
    expect("True a", trainer)
