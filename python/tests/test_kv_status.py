"""What `p2pd status` says of a key-value store, which has a group for each worker and server."""

import os
import re

import numpy as np
from harness import until
from kvstores import Cluster, sgd


def test_a_store_is_one_row_that_names_the_late_worker(site):
    a, b = site.pair()
    observer = a.connect()

    def store_once(state):
        def store():
            [found] = observer.status()["cluster"]["groups"]
            return found["state"] == state and found

        return until(store, f"the store to be {state}")

    with Cluster([a, b], sgd, workers=3, servers=2) as cluster:
        ones = np.ones(4, np.float32)
        first, late, third = cluster.workers(["w"], [ones])
        idle = store_once("idle")
        assert (idle["name"], idle["groups"], idle["size"]) == (cluster.name, 6, 5)

        pushes = [worker.ipushpull("w", ones, out=ones.copy()) for worker in (first, third)]
        row = rf"{cluster.name} +key-value store +5 +a b +held up \S+ by worker 1 \(pid {os.getpid()}\) on b\n"
        until(lambda: re.search(row, b.run("status")), "the late worker")

        late.pushpull("w", ones, out=ones.copy())
        for push in pushes:
            push.wait()
        assert store_once("idle")["held_up_by"] == []
