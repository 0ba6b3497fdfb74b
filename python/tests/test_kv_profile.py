"""Profiles of a key-value store's servers."""

import collections

import numpy as np
import pytest
from harness import until
from kvstores import Cluster, add, add_slices, sgd
from test_spans import counts, encloses, read

import p2pd


def push_in_order(workers, key, value, **named):
    """Each push has been received before the next is made."""
    for worker in workers:
        worker.push(key, value, **named)
    workers[-1].pull(key)


def test_each_key_shows_whom_it_waited_for_and_its_update_on_the_clock_of_the_links(nodes, tmp_path):
    value = np.ones(1 << 10, np.float32)
    with Cluster(nodes, sgd, workers=3) as cluster:
        workers = cluster.workers(["w", 7], [value, value])
        with workers[2].profile() as profile:
            push_in_order([workers[1], workers[2], workers[0]], "w", value)
            push_in_order([workers[2], workers[0], workers[1]], 7, value)
            spans, slices = read(profile, tmp_path)
            slack = 1 + 1e6 * profile.nodes["b"]["clock_error_seconds"]

    assert [(span["name"], span["args"]) for span in spans] == [
        ("wait for worker 0", {"key": "w"}),
        ("update 'w'", {"key": "w"}),
        ("wait for worker 1", {"key": 7}),
        ("update 7", {"key": 7}),
    ]
    rows = {(span["row"], span["process"].split()[-1]) for span in spans}
    assert rows == {(f"server {i}, {kind} of {cluster.name}", "ab"[i]) for i in (0, 1) for kind in ("waits", "updates")}
    # The later two pushes left while the key waited.
    starts = [{**s, "dur": 0} for s in slices if s["name"] == "send" and s["args"]["bytes"] > value.nbytes]
    assert sum(encloses(spans[0], start, slack) for start in starts) >= 2


def test_a_worker_pauses_and_resumes_every_server(nodes):
    keys = list(range(100))
    values = [np.ones(4, np.float32)] * len(keys)
    with Cluster(nodes, add, workers=1) as cluster:
        (kv,) = cluster.workers(keys, values)
        kv.pushpull(keys, values, out=[np.empty(4, np.float32) for _ in keys])
        profile = kv.profile()
        for command in (profile.pause, profile.resume, profile.stop, profile.summary):
            kv.push(keys, values)
            kv.pull(keys)
            command()
        spans = profile.summary()["spans"]
        profile.close()
    assert {span["name"]: span["count"] for span in spans} == {f"update {key}": 2 for key in keys}
    assert collections.Counter(span["node"] for span in spans) == {"a": 50, "b": 50}


def test_another_worker_pauses_resumes_and_dumps_a_profile_and_leaves_it_to_its_starter(nodes, tmp_path):
    value = np.ones(4, np.float32)
    with Cluster(nodes, add, servers=1, mode="async") as cluster, Cluster(nodes, workers=1) as strangers:
        other, starter = cluster.workers(["w"], [value])
        earlier, started = other.profile(), starter.profile()
        earlier.pause()
        with pytest.raises(p2pd.InvalidError, match="no recording to join"):
            strangers.worker(0).join_profile()

        joined = other.join_profile()
        assert joined.nodes.keys() == {"a", "b"}  # The second is recorded only as the starter's own.
        for command in (joined.pause, joined.resume, joined.summary):
            other.push("w", value)
            command()
        assert [span["name"] for span in read(joined, tmp_path)[0]] == ["update 'w'"] * 2
        joined.close()

        other.push("w", value)
        assert counts(started) == {"update 'w'": 3}
        joined = other.join_profile()
        started.close()
        with pytest.raises(p2pd.Error, match="does not hold this recording"):
            joined.pause()
        earlier.close()


def test_a_round_that_never_ends_is_in_the_trace_from_its_first_push(nodes, tmp_path):
    keys, values = ["w", "v"], [np.ones(4, np.float32)] * 2
    with Cluster(nodes, add, workers=3, servers=1) as cluster:
        first, _, _ = cluster.workers(keys, values)
        with first.profile() as profile:
            with cluster.daemons[0].span("push"):
                first.push(keys, values)
            until(lambda: counts(profile).get("still waiting for worker 1", 0) >= 2, "the server to tell of its wait")
            (push, *waits), _ = read(profile, tmp_path)
    assert encloses(push, {**waits[0], "dur": 0})
    assert waits[1]["ts"] == pytest.approx(waits[0]["ts"] + waits[0]["dur"], abs=0.01)
    assert waits[1]["args"] == {"key": "w", "late_workers": 2, "waiting_keys": 2}


def test_an_update_names_its_rows_and_in_async_mode_its_worker(nodes, tmp_path):
    key, table = '"\n' * 400, np.ones((1 << 10, 1 << 9), np.float32)
    with Cluster(nodes, add_slices, mode="async") as cluster:
        first, second = cluster.workers([key], [table])
        with first.profile() as profile:
            first.push(key, table)
            second.push(key, table[:3], rows=[1, 2, 3])
            spans, _ = read(profile, tmp_path)
    assert {span["args"].pop("key") for span in spans} == {key[:100]}
    details = [span["args"] for span in spans]
    for expected in (
        {"rows": [0, 512], "worker": 0},
        {"rows": [512, 1024], "worker": 0},
        {"pushed_rows": 3, "worker": 1},
    ):
        assert expected in details
