"""The key-value store beside MXNet's, with two workers and two servers. A speed is one worker's bytes over the time
of the slower worker's pushpull."""

import statistics
from pathlib import Path

import numpy as np

from contenders import TENSOR, Contender, Iperf, race
from kv_jobs import MxnetStore, P2pdStore
from kv_rank import SERVERS, WORKERS
from netlab import Cluster, Lab
from report import Report
from speed import measure

SMALL_KEYS, SMALL_SIZE = 1000, 4 << 10
# MXNet's processes share the cores, so more threads only get in each other's way.
ONE_THREAD = {"OMP_NUM_THREADS": "1"}
# Ten rounds of float32, with values of about 1, whose last bit is worth 1e-7.
ROUNDING = 1e-5


def cloud(hosts: int, binary: Path, turns: int, report: Report) -> None:
    """With four hosts or with two, each must send as many bytes as the key has. So iperf3's speed is the bound."""
    with Lab("cloud", binary, hosts=hosts) as lab:
        ours = P2pdStore(lab, Cluster(lab).start(), "sgd", rounds=2)
        contenders: dict[str, Contender] = {
            "p2pd": ours,
            "iperf3": Iperf(lab, seconds=1),
            "MXNet": MxnetStore(lab, "sgd"),
            "MXNet, tuned": MxnetStore(lab, "sgd", "--keys=32", env=ONE_THREAD),
        }
        s = measure(contenders, turns, report)
    report.figure("a round on the wire alone", TENSOR * 8 / s["iperf3"] / 1e9, "s")
    report.figure("the daemons' processor time in a round", statistics.median(ours.daemon_seconds), "s")
    report.figure("p2pd / MXNet, tuned", s["p2pd"] / s["MXNet, tuned"], "times")
    report.at_least("p2pd / what the wire allows", s["p2pd"] / s["iperf3"], 0.8)
    report.at_least("p2pd / MXNet", s["p2pd"] / s["MXNet"], 3)


def slow_wire(binary: Path, turns: int, report: Report) -> None:
    """The processor keeps up with this wire, so the speed shows how well the replies overlap the pushes."""
    with Lab("open", binary, hosts=WORKERS + SERVERS) as lab:
        lab.limit("1gbit")
        s = measure(
            {"p2pd": P2pdStore(lab, Cluster(lab).start(), "sgd"), "iperf3": Iperf(lab, seconds=1)}, turns, report
        )
    report.at_least("p2pd / what the wire allows", s["p2pd"] / s["iperf3"], 0.8)


def small_keys(binary: Path, turns: int, report: Report) -> None:
    with Lab("open", binary, hosts=WORKERS + SERVERS) as lab:
        cluster = Cluster(lab).start()
        for work, label in {"sum": "sum", "sgd": "SGD"}.items():
            options, size = (work, f"--keys={SMALL_KEYS}"), SMALL_KEYS * SMALL_SIZE
            jobs = {
                "p2pd": P2pdStore(lab, cluster, *options, size=size, rounds=3),
                "MXNet": MxnetStore(lab, *options, size=size, rounds=3),
                "MXNet, tuned": MxnetStore(lab, *options, size=size, rounds=3, env=ONE_THREAD),
            }
            race(jobs, turns)
            times = {name: statistics.median(job.seconds) for name, job in jobs.items()}
            for name, seconds in times.items():
                report.figure(f"{label}, {name}", seconds * 1e3, "ms")
            best = min(times["MXNet"], times["MXNet, tuned"])
            report.at_least(f"{label}, speed, p2pd / the faster MXNet", best / times["p2pd"], 1)


def values(binary: Path, _turns: int, report: Report) -> None:
    with Lab("open", binary, hosts=WORKERS + SERVERS) as lab:
        paths = [str(lab.folder / f"{store}-{{}}.npz") for store in ("p2pd", "mxnet")]
        jobs = [
            P2pdStore(lab, Cluster(lab).start(), "train", f"--values={paths[0]}"),
            MxnetStore(lab, "train", f"--values={paths[1]}"),
        ]
        for job in jobs:
            job.end()
            job.stop()
        ours, theirs = ([dict(np.load(path.format(rank))) for rank in range(WORKERS)] for path in paths)

    for name in theirs[0]:
        difference = np.max([np.abs(a[name] - b[name]).max() for a in ours for b in theirs])
        report.at_most(f"{name}, largest difference from MXNet, millionths", float(difference) * 1e6, ROUNDING * 1e6)
