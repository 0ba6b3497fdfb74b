"""Publish and fetch, with real weights. Every fetched tensor is compared with what was published."""

import itertools
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

import model
import p2pd
from netlab import Cluster, Lab
from report import Report

# Adam's first steps move every element by the whole learning rate.
WARM_UP_STEPS = 3
FETCHERS = 5


def _changed(a: model.Weights, b: model.Weights) -> int:
    return sum(int((a[name].view(torch.int16) != b[name].view(torch.int16)).sum()) for name in a)


def _fetch(workers: list[p2pd.Daemon], name: str, published: model.Weights) -> float:
    """Return the seconds until all have the newest version."""
    outs = [{key: torch.zeros_like(tensor) for key, tensor in published.items()} for _ in workers]
    with ThreadPoolExecutor(len(workers)) as pool:
        start = time.perf_counter()
        list(pool.map(lambda worker, out: worker.fetch(name, out=out), workers, outs))
        seconds = time.perf_counter() - start
    if any(_changed(published, out) for out in outs):
        raise RuntimeError("a worker fetched wrong data")
    return seconds


def difference(binary: Path, turns: int, report: Report) -> None:
    with Lab("open", binary) as lab:
        lab.limit("1gbit")
        cluster = Cluster(lab).start()
        with p2pd.connect(cluster.socket(1)) as trainer, p2pd.connect(cluster.socket(2)) as worker:
            steps = itertools.islice(model.training(), WARM_UP_STEPS, WARM_UP_STEPS + turns + 1)
            trainer.publish("model", previous := next(steps))
            size, whole = model.size(previous), _fetch([worker], "model", previous)
            rows = []
            for weights in steps:
                before, start = lab.sent_bytes(1) + lab.sent_bytes(2), time.perf_counter()
                trainer.publish("model", weights)
                publish, fetch = time.perf_counter() - start, _fetch([worker], "model", weights)
                wire = lab.sent_bytes(1) + lab.sent_bytes(2) - before
                rows.append((200 * _changed(previous, weights) / size, 100 * wire / size, publish, fetch))
                previous = weights
    changed, on_wire, publish, fetch = map(statistics.median, zip(*rows, strict=True))
    report.figure("publish", publish, "s")
    report.figure("fetch at 1 Gbit/s, whole", whole, "s")
    report.figure("fetch at 1 Gbit/s, difference", fetch, "s")
    report.at_least("elements that a step changed, %", changed, 2.8)
    report.at_most("bytes on the wire, both ways, % of the model", on_wire, 8)


def fan_out(binary: Path, turns: int, report: Report) -> None:
    weights = model.weights(torch.bfloat16)
    with Lab("open", binary, hosts=1 + FETCHERS) as lab:
        lab.limit("500mbit")
        cluster = Cluster(lab).start()
        trainer, *workers = daemons = [p2pd.connect(cluster.socket(host)) for host in cluster.daemons]
        seconds: dict[int, list[float]] = {1: [], FETCHERS: []}
        uplink: dict[int, list[float]] = {1: [], FETCHERS: []}
        for turn, count in itertools.product(range(turns), seconds):
            name = f"{count}, turn {turn}"  # a name of its own, so that no node has a version to start from
            trainer.publish(name, weights)
            before = lab.sent_bytes(1)
            seconds[count].append(_fetch(workers[:count], name, weights))
            uplink[count].append((lab.sent_bytes(1) - before) / model.size(weights))
            trainer.delete(name)
        for daemon in daemons:
            daemon.close()
    for count, times in seconds.items():
        report.figure(f"{count} fetching", statistics.median(times), "s")
        report.figure(f"the publisher sent to {count}", statistics.median(uplink[count]), "of the model")
    one, many = map(statistics.median, seconds.values())
    report.at_most(f"time for {FETCHERS} / time for one", many / one, 1.6)
