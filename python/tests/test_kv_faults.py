"""What a key-value store does when its workers, servers and daemons fail, disagree or are late."""

import os
import signal
import sys
import threading
import time

import numpy as np
import pytest
from harness import TIMEOUT, Node, freeze, until
from kvstores import Cluster, add, add_slices, in_thread

import p2pd
from p2pd._kv.protocol import DENSE, PUSH

LARGE = (600, 1000)  # as float32, too large on each of two servers to ride in a batch
SHAPES = [(3,), LARGE]
NEEDS_MONITORING = [pytest.mark.slow, pytest.mark.skipif(sys.version_info < (3, 12), reason="needs sys.monitoring")]


def filled(shape, value):
    return np.full(shape, value, "f4")


def values(array):
    return np.unique(array).tolist()


def start_worker(cluster, rank, script):
    """Run a worker in a process of its own, and return that once it has run the script."""
    process = cluster.nodes[rank % 2].trainer(
        f"""
        import numpy as np
        kv = p2pd.connect().kvstore({cluster.name!r}, {rank}, mode={cluster.mode!r}, **{cluster.counts})
        {script}
        print("ready")
        input()
        """
    )
    assert process.stdout.readline() == "ready\n"
    return process


def test_in_sync_mode_a_killed_worker_is_named_and_its_last_push_counts(nodes):
    keys = ["small", "large"]
    with Cluster(nodes, add_slices) as cluster:
        kv = cluster.worker(0)
        kv.init(keys, [filled(shape, 0) for shape in SHAPES])
        victim = start_worker(cluster, 1, "kv.push('small', np.ones(3, 'f4'))")
        kv.push("large", filled(LARGE, 1))
        waiting = kv.ipull("large")
        victim.kill()

        with pytest.raises(p2pd.PeerLostError, match=r"pull of key 'large' .* worker 1 on node 'b' died") as caught:
            waiting.result(TIMEOUT)
        assert (caught.value.rank, caught.value.node) == (1, "b")
        assert values(kv.pushpull("small", filled(3, 1))) == [2]
        for key, shape in zip(keys, SHAPES, strict=True):
            with pytest.raises(p2pd.PeerLostError, match="worker 1"):
                kv.push(key, filled(shape, 1))
        assert [values(value) for value in kv.pull(keys)] == [[2], [0]]

        with pytest.raises(p2pd.RefusedError, match="only in async mode"):
            cluster.worker(1)
        assert [(type(error), error.rank) for error in cluster.finish()] == [(p2pd.PeerLostError, 1)] * 2


def test_a_worker_that_leaves_early_is_named_and_the_servers_end_well(nodes):
    with Cluster(nodes, add) as cluster:
        first, second = cluster.workers(["w"], [filled(3, 0)])
        waiting = second.iinit("never", filled(3, 0))
        cluster.daemons[-2].close()  # the first worker's, whose store is still open
        with pytest.raises(p2pd.PeerLostError, match="worker 0 on node 'a' has left"):
            waiting.result(TIMEOUT)
        with pytest.raises(p2pd.PeerLostError, match="worker 0 on node 'a' has left"):
            second.pushpull("w", filled(3, 1))
        with pytest.raises(p2pd.Error, match="closed"):
            first.pull("w")


def test_the_last_pushes_of_a_worker_that_has_left_count_in_whatever_order_the_others_push(nodes):
    with Cluster(nodes, add, workers=3, servers=1) as cluster:
        first, second, third = cluster.workers(["a", "b"], [filled(3, 0)] * 2)
        first.push(["a", "b"], [filled(3, 1)] * 2)
        first.close()
        for kv, key in [(second, "a"), (third, "b"), (second, "b"), (third, "a")]:
            kv.push(key, filled(3, 1), timeout=TIMEOUT)
        assert values(second.pull(["a", "b"])) == [3]


def test_a_pull_fails_after_a_push_whose_failure_nobody_has_looked_at(nodes):
    with Cluster(nodes, add, servers=1) as cluster:
        first, second = cluster.workers(["w"], [filled(3, 0)])
        second.close()
        until(first.ipush("w", filled(3, 1)).done, "the push to fail")
        with pytest.raises(p2pd.PeerLostError, match="worker 1"):
            first.pull("w")
        assert values(first.pull("w")) == [0]


def test_the_others_are_told_of_the_exception_with_which_a_worker_left(nodes):
    with Cluster(nodes, add) as cluster:
        first, second = cluster.workers(["w"], [filled(3, 0)])
        with pytest.raises(ZeroDivisionError), second:
            _ = 1 / 0
        with pytest.raises(p2pd.PeerLostError, match=r"worker 1 .* has failed: ZeroDivisionError"):
            first.pushpull("w", filled(3, 1))
        assert all(cluster.finish())


def test_an_exception_that_ends_the_connections_with_block_is_a_loss_too(nodes):
    with Cluster(nodes, add, mode="async") as cluster:
        first, _ = cluster.workers(["w"], [filled(3, 1)])
        with pytest.raises(ZeroDivisionError), cluster.daemons[-1]:
            _ = 1 / 0
        replacement = cluster.worker(1, timeout=10)
        first.push("w", filled(3, 1))
        assert values(replacement.pull("w")) == [2]


def test_an_uncaught_exception_is_a_loss_even_without_a_with_block(nodes):
    with Cluster(nodes, add, workers=1, servers=1) as cluster:
        start_worker(cluster, 0, "").stdin.close()
        (error,) = cluster.finish()
    assert isinstance(error, p2pd.PeerLostError)
    assert "worker 0 on node 'a' has failed: EOFError" in str(error)


@pytest.mark.parametrize(
    ("ending", "has_failed"),
    [
        ("sys.exit(1)", True),
        pytest.param("raise SystemExit('no data')", True, marks=NEEDS_MONITORING),
        pytest.param("with contextlib.suppress(SystemExit): sys.exit(1)", False, marks=pytest.mark.slow),
        ("sys.exit(0)", False),
    ],
)
def test_without_a_with_block_the_exit_status_says_whether_a_worker_has_finished(nodes, ending, has_failed):
    with Cluster(nodes, add, workers=1, servers=1, mode="async", grace=0) as cluster:
        worker = nodes[0].trainer(
            f"""
            import contextlib, sys
            kv = p2pd.connect().kvstore({cluster.name!r}, 0, mode="async", **{cluster.counts})
            {ending}
            """
        )
        assert worker.wait(TIMEOUT) == has_failed
        (error,) = cluster.finish()
    assert "worker 0 on node 'a' has failed: SystemExit" in str(error) if has_failed else error is None


def test_an_exit_status_that_python_does_not_show_is_not_passed_over_in_silence(nodes):
    with Cluster(nodes, add, workers=1, servers=1, mode="async", grace=0) as cluster:
        worker = nodes[0].trainer(
            f"""
            import sys
            sys.stderr = sys.stdout
            def main():
                p2pd.connect().kvstore({cluster.name!r}, 0, mode="async", **{cluster.counts})
                return 1
            sys.exit(main())
            """
        )
        printed, _ = worker.communicate(timeout=TIMEOUT)
        (error,) = cluster.finish()
    if sys.version_info >= (3, 12):
        assert (printed, type(error)) == ("", p2pd.PeerLostError)
    else:
        assert "counts as finished even if it has failed" in printed


@pytest.mark.parametrize(("servers", "slice_size"), [(2, 16 << 20), (2, 1 << 20), (1, 1 << 20)])
def test_a_key_that_a_lost_worker_has_left_partly_updated_does_not_pass_for_whole(
    nodes, monkeypatch, tmp_path, servers, slice_size
):
    monkeypatch.setattr("p2pd._kv.layout.SLICE", slice_size)
    keys = ["small", "large"]
    with Cluster(nodes, add_slices, servers=servers, checkpoints=tmp_path) as cluster:
        survivor, victim = cluster.workers(["small", "large"], [filled(3, 0), filled(LARGE, 0)])
        survivor.push(keys, [filled(shape, 1) for shape in SHAPES])
        push = victim._builder.data_call(PUSH, "large", filled(LARGE, 1), None, None, TIMEOUT)
        del push.items[1:]  # it is lost once the first of them has arrived
        victim._dispatcher.run(push)
        with pytest.raises(KeyError), victim:
            raise KeyError
        with pytest.raises(p2pd.PeerLostError, match="worker 1"):
            survivor.pull(keys)

        assert values(survivor.pull("small")) == [0]
        out = [filled(shape, -1) for shape in SHAPES]
        with pytest.raises(p2pd.PeerLostError, match="only some rows of 'large' have had the last round") as caught:
            survivor.pull(keys, out=out)
        assert (caught.value.rank, caught.value.node) == (1, "b")
        assert [values(array) for array in out] == [[0], [0, 2]]
        with pytest.raises(p2pd.Error, match="cannot save: only some rows of key 'large'"):
            survivor.save("rescued")
        assert all(cluster.finish())


@pytest.mark.parametrize("is_announced", [False, True])
def test_in_async_mode_a_server_names_the_key_whose_push_was_cut_short(nodes, monkeypatch, caplog, is_announced):
    """Either the last slice is never spoken of, or the server waits for its payload."""
    monkeypatch.setattr("p2pd._kv.layout.SLICE", 2 << 20)
    with Cluster(nodes, add_slices, servers=1, mode="async", grace=0) as cluster:
        survivor, victim = cluster.workers(["whole", "cut"], [filled(LARGE, 0)] * 2)
        for kv in (survivor, victim):
            kv.push("whole", filled(LARGE, 1))
        if is_announced:
            entry = [PUSH, -1, "cut", 0, 300, DENSE, 300 * 4000]
            victim._dispatcher._loop.post(lambda: victim._dispatcher._traffic.links[0].post(entry))
        else:
            push = victim._builder.data_call(PUSH, "cut", filled(LARGE, 1), None, None, TIMEOUT)
            del push.items[1:]
            victim._dispatcher.run(push)
        with pytest.raises(KeyError), victim:
            raise KeyError
        assert values(survivor.pushpull("cut", filled(LARGE, 1))) == ([1] if is_announced else [1, 2])
    (warning,) = [message for message in caplog.messages if "middle of a push" in message]
    assert "worker 1 went" in warning
    assert warning.endswith("that push to 'cut'")


def test_the_timeout_of_a_futures_result_names_the_late_worker_and_the_call_goes_on(nodes):
    with Cluster(nodes, add, servers=1) as cluster:
        first, second = cluster.workers(["w"], [filled(3, 0)])
        future = first.ipushpull("w", filled(3, 1))

        def error_with_a_rank():
            with pytest.raises(p2pd.TimeoutError, match="still in flight") as caught:
                future.result(0.05)
            return caught.value.rank is not None and caught.value

        error = until(error_with_a_rank, "the server to answer in time")
        assert (error.rank, error.node) == (1, "b")
        assert "waits for worker 1 to push key 'w'" in str(error)
        second.push("w", filled(3, 1))
        assert values(future.result(TIMEOUT)) == [2]


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_a_worker_that_has_finished_waits_for_the_next_job_of_that_name(nodes, mode):
    with Cluster(nodes, add, servers=1, mode=mode) as cluster:
        first, second = cluster.workers(["w"], [filled(3, 1)])
        first.close()
        with pytest.raises(p2pd.TimeoutError, match="a job in which this rank has finished"):
            cluster.worker(0, timeout=0.3)
        early = in_thread(cluster.worker, 0)
        second.close()
        cluster.serving[0].result(TIMEOUT)

        cluster.serving = [in_thread(cluster.daemons[0].kvserver(cluster.name, 0, **cluster.counts).serve)]
        cluster.worker(1)
        assert values(early.result(TIMEOUT).broadcast("w", filled(3, 2))) == [2]


def test_in_async_mode_the_rest_go_on_and_a_replacement_finds_the_values_as_they_are(nodes, monkeypatch):
    keys = ["small", "large"]
    with Cluster(nodes, add_slices, mode="async") as cluster:
        script = f"kv.init({keys}, [np.ones(shape, 'f4') for shape in {SHAPES}])"
        victim = start_worker(cluster, 0, script)
        survivor = cluster.worker(1)
        monkeypatch.setattr("p2pd._kv.opening._TAKEOVER_WAIT", 0)
        with pytest.raises(p2pd.RefusedError, match="already taken"):
            cluster.worker(0)

        # The replacement has been refused once by the time that the victim is killed.
        refused = threading.Event()
        monkeypatch.setattr("p2pd._kv.opening._TAKEOVER_WAIT", TIMEOUT)
        monkeypatch.setattr("p2pd._kv.opening.sleep", lambda pause: (refused.set(), time.sleep(pause)))
        replacing = in_thread(cluster.worker, 0)
        assert refused.wait(TIMEOUT)
        victim.kill()
        survivor.push(keys, [filled(shape, 1) for shape in SHAPES])

        replacement = replacing.result(TIMEOUT)
        found = replacement.broadcast(keys[::-1], [filled(shape, 9) for shape in SHAPES[::-1]])
        assert [values(value) for value in found] == [[2], [2]]
        replacement.push(keys, [filled(shape, 1) for shape in SHAPES])
        assert [values(value) for value in survivor.pull(keys)] == [[3], [3]]


@pytest.mark.parametrize("workers", [1, 2])
def test_an_async_server_gives_up_on_a_replacement_and_fails_only_if_nobody_finished(nodes, workers):
    with Cluster(nodes, workers=workers, servers=1, mode="async", grace=0) as cluster:
        with pytest.raises(KeyError), cluster.workers()[0]:
            raise KeyError
        (error,) = cluster.finish()
    assert "every worker was lost" in str(error) if workers == 1 else error is None


@pytest.mark.parametrize("mode", ["async", pytest.param("sync", marks=pytest.mark.slow)])
def test_each_push_is_applied_exactly_once_across_kills_and_restarts_of_daemons(site, mode):
    nodes = site.pair()
    keys, rounds, limit = ["small", "large", "rows"], [0, 0], [10_000]
    ones = [filled(3, 1), filled(LARGE, 1), filled((2, 1000), 1)]

    def train(kv):
        while rounds[kv.rank] < limit[0]:
            kv.pushpull(keys, ones, out=[one.copy() for one in ones], rows=[None, None, [0, 599]])
            rounds[kv.rank] += 1

    with Cluster(nodes, add_slices, mode=mode) as cluster:
        workers = cluster.workers(keys, [filled(3, 0), filled(LARGE, 0), filled(LARGE, 0)])
        training = [in_thread(train, kv) for kv in workers]
        for node, how in [(nodes[0], signal.SIGKILL), (nodes[1], signal.SIGTERM)]:
            goal = max(rounds) + 2
            until(lambda goal=goal: min(rounds) >= goal, "more rounds")
            node.restart(how)
        limit[0] = max(rounds) + 3
        for thread in training:
            thread.result(TIMEOUT)
        pulled = workers[0].pull(keys)
    assert [values(value) for value in pulled] == [[sum(rounds)], [sum(rounds)], [0, sum(rounds)]]


def start_server(node, name, workers):
    return node.trainer(f"p2pd.connect().kvserver({name!r}, 0, workers={workers}, servers=1).serve()")


@pytest.mark.slow
def test_a_stopped_server_is_named_by_a_timeout_and_a_killed_one_by_every_call(nodes):
    server = start_server(nodes[1], "lost", 1)
    with nodes[0].connect() as daemon, daemon.kvstore("lost", 0, workers=1, servers=1, timeout=TIMEOUT) as kv:
        kv.init("w", filled((4000, 4000), 0))
        freeze(server)
        pushed = filled((4000, 4000), 1)
        with pytest.raises(p2pd.TimeoutError, match="server 0 on node 'b' does not answer"):
            kv.push("w", pushed, timeout=0.05)
        pushed[:] = 9
        server.send_signal(signal.SIGCONT)
        assert values(kv.pull("w")[::50]) == [1]

        freeze(server)
        waiting = kv.ipushpull("w", pushed)
        server.kill()
        for call in (lambda: waiting.result(TIMEOUT), lambda: kv.pull("w")):
            with pytest.raises(p2pd.PeerLostError, match="server 0 on node 'b' died") as caught:
                call()
            assert (caught.value.rank, caught.value.node) == (None, "b")


@pytest.mark.slow
def test_ctrl_c_ends_a_server_and_its_workers_are_told(nodes):
    server = start_server(nodes[0], "interrupted", 2)
    with nodes[1].connect() as daemon, daemon.kvstore("interrupted", 1, workers=2, servers=1) as kv:
        waiting = kv.iinit("w", filled(3, 0))
        server.send_signal(signal.SIGINT)
        with pytest.raises(p2pd.PeerLostError, match="has stopped: KeyboardInterrupt"):
            waiting.result(TIMEOUT)
    assert server.wait(TIMEOUT) == -signal.SIGINT


@pytest.mark.parametrize(
    ("update", "kind", "text"),
    [
        (lambda key, pushed, weight: {}[key], KeyError, "KeyError: 'w'"),
        (lambda key, pushed, weight: weight - pushed, p2pd.InvalidError, "update returned a new array"),
    ],
)
def test_an_update_that_fails_ends_its_server_and_every_worker_hears_why(nodes, update, kind, text):
    with Cluster(nodes, update, servers=1) as cluster:
        futures = [kv.ipushpull("w", filled(3, 1)) for kv in cluster.workers(["w"], [filled(3, 0)])]
        for future in futures:
            with pytest.raises(p2pd.PeerLostError, match=f"server 0 .* its update of key 'w' raised {text}"):
                future.result(TIMEOUT)
        assert type(cluster.finish()[0]) is kind


def test_those_who_disagree_with_the_store_are_kept_out_and_it_goes_on(nodes):
    with Cluster(nodes, add) as cluster:
        first = cluster.worker(0)
        for wrong, text in [
            ({"mode": "async"}, "mode='async', but the first had mode='sync'"),
            ({"workers": 3}, "workers=3, but server 0 has workers=2"),
            ({"servers": 1}, "servers=1, but server 0 has servers=2"),
        ]:
            with pytest.raises(p2pd.MismatchError, match=text):
                cluster.worker(1, **wrong)
        second = cluster.worker(1)
        with pytest.raises(p2pd.RefusedError, match="has a server 1 already"):
            cluster.connect(0).kvserver(cluster.name, 1, **cluster.counts).serve()

        early, behind_it = second.iinit("w", filled(4, 0)), second.ipush("w", filled(4, 1))
        first.init("w", filled(3, 0))
        for future in (early, behind_it):
            with pytest.raises(p2pd.MismatchError, match=r"is float32 \[3\] in the store, but float32 \[4\] here"):
                future.result(TIMEOUT)
        with pytest.raises(p2pd.MismatchError, match=r"but float64 \[3\] here"):
            second.init("w", np.zeros(3))
        second.init("w", filled(3, 0))
        first.push("w", filled(3, 1))
        assert values(second.pushpull("w", filled(3, 1))) == [2]


@pytest.mark.slow
def test_a_wrong_token_is_refused_and_does_not_end_the_server(nodes):
    with nodes[0].connect() as daemon:
        serving = in_thread(daemon.kvserver("secret", 0, workers=1, servers=1, token="right").serve)
        until(lambda: daemon.status()["groups"], "the server to listen")
        with pytest.raises(p2pd.RefusedError, match="token"):
            daemon.kvstore("secret", 0, workers=1, servers=1, token="wrong")
        daemon.kvstore("secret", 0, workers=1, servers=1, token="right").close()
        serving.result(TIMEOUT)


def test_timeouts_at_the_start_say_who_has_not_come(nodes):
    with nodes[0].connect() as daemon:
        with pytest.raises(p2pd.TimeoutError, match="waiting for server 0"):
            daemon.kvstore("no servers", 0, workers=1, servers=1, timeout=0.05)
        with pytest.raises(p2pd.TimeoutError, match="waiting for workers 0, 1"):
            daemon.kvserver("no workers", 0, workers=2, servers=1).serve(timeout=0)


@pytest.mark.parametrize("shape", SHAPES)
def test_a_timeout_names_the_late_worker_and_the_push_still_counts_once(nodes, shape):
    with Cluster(nodes, add_slices) as cluster:
        second = cluster.worker(1)
        with pytest.raises(p2pd.TimeoutError, match=r"worker 0 to init key 'w' \(worker 0 has not opened the store"):
            second.init("w", filled(shape, 0), timeout=0.02)
        first = cluster.worker(0)
        for kv in (first, second):
            kv.init("w", filled(shape, 0))

        # The first of these reaches the servers, the second waits there, and the third is never sent.
        arrays = [filled(shape, value) for value in (1, 10, 100)]
        with pytest.raises(p2pd.TimeoutError, match="will count"):  # its values may still be on their way
            first.pushpull("w", arrays[0], timeout=0.02)
        arrays[0][...] = -1
        shards = [server._shards["w"] for server in cluster.servers if "w" in server._shards]
        until(lambda: all(shard.awaited() for shard in shards), "the first push to arrive")
        for array in arrays[1:]:
            with pytest.raises(p2pd.TimeoutError, match=r"waits for worker 1 to push key 'w'.* will count") as caught:
                first.pushpull("w", array, timeout=0.02)
            assert (caught.value.rank, caught.value.node) == (1, "b")
            array[...] = -1
        assert [values(second.pushpull("w", filled(shape, 0))) for _ in arrays] == [[1], [11], [111]]
        assert values(first.pull("w")) == [111]
        assert [values(array) for array in arrays] == [[-1]] * 3


@pytest.mark.slow
def test_calls_that_are_cancelled_at_any_moment_leave_their_arrays_alone_and_count_once(nodes, monkeypatch):
    monkeypatch.setattr("p2pd._kv.layout.SLICE", 2 << 20)
    shape, random = (2500, 1000), np.random.default_rng(0)
    with Cluster(nodes, add_slices, workers=1, mode="async") as cluster:
        (kv,) = cluster.workers(["w"], [filled(shape, 0)])
        for count in range(1, 9):
            array = filled(shape, 1)
            future = kv.ipushpull("w", array)
            threading.Event().wait(random.uniform(0, 0.02))
            future.cancel()
            array[...] = -1
            pulled = kv.pull("w")
            assert (pulled.min(), pulled.max(), array.max()) == (count, count, -1)


def test_ctrl_c_interrupts_a_worker_and_leaves_the_store_usable(nodes):
    with Cluster(nodes, add, servers=1) as cluster:
        first, second = cluster.workers(["w"], [filled(3, 0)])
        shard = cluster.servers[0]._shards["w"]
        in_thread(lambda: until(shard.awaited, "the push") and os.kill(os.getpid(), signal.SIGINT))
        with pytest.raises(KeyboardInterrupt):
            first.pushpull("w", filled(3, 1))
        second.push("w", filled(3, 1))
        assert values(first.pull("w")) == [2]


def test_after_ctrl_c_a_worker_does_not_wait_to_leave_a_daemon_that_is_dead(site, monkeypatch):
    monkeypatch.setattr("p2pd._kv.dispatcher._GOODBYE_WAIT", 0)
    node = Node(site, "a")
    server = start_server(node, "dead", 1)
    daemon = node.connect()
    kv = daemon.kvstore("dead", 0, workers=1, servers=1)
    kv.init("w", filled(LARGE, 0))
    node.stop(signal.SIGKILL)
    server.kill()
    until(lambda: p2pd._native.away(daemon._channel.client), "the client to notice")

    waits = []
    monkeypatch.setattr(daemon._channel, "leave", waits.append)
    pushing = kv.ipush("w", filled(LARGE, 1))
    with pytest.raises(KeyboardInterrupt), daemon, kv:
        raise KeyboardInterrupt
    assert pushing.done()
    assert not waits


def test_a_server_copies_only_so_many_replies_for_a_worker_that_takes_none(nodes, monkeypatch):
    monkeypatch.setattr("p2pd._kv.host._MAX_BACKLOG", 1 << 20)
    keys = list(range(12))
    with Cluster(nodes, workers=1, servers=1) as cluster:
        (kv,) = cluster.workers(keys, [filled(200_000, key) for key in keys])
        host, resume = cluster.servers[0]._host, threading.Event()
        dispatcher = kv._dispatcher
        pulling = kv.ipull(keys)
        dispatcher._loop.post(lambda: (dispatcher._traffic.flush(), resume.wait(TIMEOUT)))
        until(lambda: len(host._stalled.get(0, ())) == 10, "the server to stop after two replies")
        resume.set()
        assert [values(value) for value in pulling.result(TIMEOUT)] == [[key] for key in keys]
