"""What the daemons spend, in processor time and in frames, and how that grows."""

import contextlib
import os
import re
import statistics
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import p2pd
from endurance import MIB, pair
from go_ranks import GoJob
from netlab import Cluster, Lab, LoopbackCluster
from report import Report

FEW, MANY = 5_000, 50_000
MESSAGE_SIZE = 256  # gorank/flood.go has the same
ALL_REDUCES = 100
# The last acknowledgement of a send leaves within this time. Heartbeats begin only after a second of silence.
SETTLING_SECONDS = 0.2


def _frames_sent(cluster: Cluster) -> Counter[str]:
    """Return the frames of all daemons by kind, once the links are at rest."""
    time.sleep(SETTLING_SECONDS)
    sent: Counter[str] = Counter()
    for host in cluster.daemons:
        counters = re.findall(r'^p2pd_link_frames_sent_total{kind="(\w+)"} (\S+)', cluster.metrics(host), re.MULTILINE)
        sent.update({kind: int(float(count)) for kind, count in counters})
    if not sent["chunk"]:
        raise RuntimeError("the daemons have counted no chunks in p2pd_link_frames_sent_total")
    return sent


def frames(binary: Path, turns: int, report: Report) -> None:
    """Count what both daemons send for a lone message, on links that are already open."""
    data, counts = os.urandom(MIB), []
    with Lab("open", binary) as lab:
        cluster = Cluster(lab).start()
        sender, receiver = pair(cluster, "frames")

        def send() -> None:
            out = bytearray(MIB)
            for future in (receiver.irecv(0, out=out), sender.isend(data, 1)):
                future.wait()
            if out != data:
                raise RuntimeError("wrong data arrived")

        send()
        before = _frames_sent(cluster)
        for _ in range(turns):
            send()
            after = _frames_sent(cluster)
            counts.append(after - before)
            before = after

    for kind in before:
        report.figure(f"of the kind {kind}", statistics.median(count[kind] for count in counts), "frames")
    overhead = statistics.median(count.total() - count["chunk"] for count in counts)
    report.at_most("frames other than data", overhead, 4)


def _processor_seconds(cluster: Cluster) -> float:
    return sum(map(cluster.processor_seconds, cluster.daemons))


def _cost_per_message(cluster: Cluster, job: GoJob, in_flight: int) -> float:
    """Send MANY messages, so many at a time, and return the daemons' processor seconds for each."""
    job.size = in_flight * MESSAGE_SIZE
    before = _processor_seconds(cluster)
    job.begin(MANY // in_flight)
    job.end()
    return (_processor_seconds(cluster) - before) / MANY


def in_flight(binary: Path, turns: int, report: Report) -> None:
    costs: dict[int, list[float]] = {FEW: [], MANY: []}
    with Lab("open", binary) as lab:
        cluster = Cluster(lab).start()
        job = GoJob(cluster, "flood", size=FEW * MESSAGE_SIZE)
        job.warm_up()
        for _ in range(turns):
            for count, seconds in costs.items():
                seconds.append(_cost_per_message(cluster, job, count))

    medians = {count: statistics.median(seconds) for count, seconds in costs.items()}
    for count, median in medians.items():
        report.figure(f"a message, with {count:,} in flight", median * 1e6, "µs")
    report.at_most(f"cost of a message, {MANY:,} / {FEW:,} in flight", medians[MANY] / medians[FEW], 1.3)


def _all_reduce(groups: list[p2pd.Group]) -> None:
    tensors = [np.full(1, rank, np.float32) for rank in range(len(groups))]
    futures = [group.iall_reduce(tensor) for group, tensor in zip(groups, tensors, strict=True)]
    for future in futures:
        future.wait()
    if any(tensor[0] != sum(range(len(groups))) for tensor in tensors):
        raise RuntimeError("an all-reduce has a wrong result")


def _cost_of_all_reduces(cluster: Cluster, turns: int) -> float:
    """Return the processor seconds that all the daemons spend on ALL_REDUCES, one after another."""
    size = len(cluster.daemons)
    with contextlib.ExitStack() as connections, ThreadPoolExecutor(size) as pool:
        daemons = [connections.enter_context(p2pd.connect(cluster.socket(node))) for node in cluster.daemons]
        groups = list(pool.map(lambda rank: daemons[rank].group("nodes", rank, size, timeout=120), range(size)))
        for _ in range(ALL_REDUCES // 10):
            _all_reduce(groups)

        seconds = []
        for _ in range(turns):
            before = _processor_seconds(cluster)
            for _ in range(ALL_REDUCES):
                _all_reduce(groups)
            seconds.append(_processor_seconds(cluster) - before)
    return statistics.median(seconds)


def nodes(binary: Path, turns: int, report: Report) -> None:
    seconds = {}
    for count in (2, 16, 32):
        with Lab("open", binary, hosts=1) as lab:
            seconds[count] = _cost_of_all_reduces(LoopbackCluster(lab, count).start(), turns)
        report.figure(f"{ALL_REDUCES} all-reduces on {count} daemons", seconds[count] * 1e3, "ms")
    for count in (16, 32):
        report.figure(f"{count} daemons / 2", seconds[count] / seconds[2], "")
