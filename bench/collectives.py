"""Collectives, as ratios to Gloo, Open MPI and iperf3. Speeds are the tensor's size over the slowest rank's time."""

import statistics
import subprocess
from pathlib import Path
from typing import Any

from contenders import Iperf, Job
from mpi import Mpi
from netlab import Cluster, Lab
from report import Report
from speed import compare_delays, measure

HERE = Path(__file__).resolve().parent
TENSOR = 64 << 20
OPERATIONS = ("all_reduce", "reduce_scatter")


class Collective(Job):
    script = HERE / "collective_rank.py"

    def __init__(self, lab: Lab, cluster: Cluster | None, *options: str, size: int = TENSOR, **rest: Any) -> None:
        super().__init__(lab, cluster, *options, f"--ranks={lab.hosts}", size=size, **rest)
        self.share_sent = 0.5

    def combine(self, by_rank: list[list[float]]) -> list[float]:
        return list(map(max, *by_rank))


def _against_both(
    lab: Lab, cluster: Cluster, rounds: tuple[int, int], target: float, turns: int, report: Report
) -> None:
    ours, theirs = rounds
    for operation in OPERATIONS:
        contenders = {
            f"p2pd, {operation}": Collective(lab, cluster, operation, rounds=ours),
            f"Gloo, {operation}": Collective(lab, None, operation, rounds=theirs),
            f"Open MPI, {operation}": Mpi(lab, operation, TENSOR, theirs),
        }
        speed, *peers = measure(contenders, turns, report).values()
        report.at_least(f"{operation}, p2pd / the faster peer", speed / max(peers), target)


def cloud(binary: Path, turns: int, report: Report) -> None:
    with Lab("cloud", binary) as lab:
        _against_both(lab, Cluster(lab).start(), (4, 1), 6, turns, report)


def cloud_of_four(binary: Path, turns: int, report: Report) -> None:
    with Lab("cloud", binary, hosts=4) as lab:
        _against_both(lab, Cluster(lab).start(), (3, 1), 4, turns, report)


def unshaped(binary: Path, turns: int, report: Report) -> None:
    with Lab("open", binary) as lab:
        _against_both(lab, Cluster(lab, "--encrypt=false").start(), (6, 6), 1, turns, report)


def rails(binary: Path, turns: int, report: Report) -> None:
    with Lab("rails", binary) as lab:
        ours = Collective(lab, Cluster(lab).start(), "all_reduce", rounds=4)
        s = measure({"p2pd, all_reduce": ours, "iperf3": Iperf(lab, rails=(1, 2, 3), seconds=1)}, turns, report)
    report.at_least("p2pd / iperf3", s["p2pd, all_reduce"] / s["iperf3"], 0.85)


def wan(binary: Path, turns: int, report: Report) -> None:
    with Lab("wan", binary, loss=0.001) as lab:
        ours = Collective(lab, Cluster(lab).start(), "all_reduce", size=256 << 20)
        # An all-reduce loads both directions, which doubles the work of the lab's delay line too.
        peers = {"iperf3": Iperf(lab, seconds=3), "iperf3, both ways": Iperf(lab, both_ways=True, seconds=3)}
        s = measure({"p2pd, all_reduce": ours, **peers}, turns, report)
    report.at_least("p2pd / iperf3", s["p2pd, all_reduce"] / s["iperf3"], 0.85)


def latency(binary: Path, turns: int, report: Report) -> None:
    with Lab("open", binary) as lab:
        jobs = [Collective(lab, cluster, "all_reduce", size=4, rounds=200) for cluster in (Cluster(lab).start(), None)]
        compare_delays("all_reduce", jobs, turns, report)


def kernels(_binary: Path, turns: int, report: Report) -> None:
    speeds: dict[tuple[int, str], list[float]] = {}
    for _ in range(turns):
        command = ["go", "test", "./internal/reduce", "-run=^$", "-bench=Sum", "-benchtime=300ms", "-cpu=1"]
        for line in subprocess.check_output(command, cwd=HERE.parent, text=True).splitlines():
            if line.startswith("BenchmarkSum/"):
                _, size, name = line.split()[0].split("/")
                speeds.setdefault((int(size), name), []).append(float(line.split()[-2]))
    medians = {case: statistics.median(each) for case, each in speeds.items()}
    for (length, name), speed in medians.items():
        if name == "copy":
            report.figure(f"copy of {length >> 10} KiB", speed / 1e3, "GB/s")
        else:
            report.at_least(f"{name} sum / copy", speed / medians[length, "copy"], 0.5)
