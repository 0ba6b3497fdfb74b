"""Profiles of a key-value store's servers."""

import collections

import numpy as np
from kvstores import Cluster, add, add_slices, sgd
from test_spans import encloses, read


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
