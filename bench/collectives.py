"""Collectives, as ratios to Gloo, Open MPI and iperf3. Speeds are the tensor's size over the slowest rank's time."""

import statistics
import subprocess
from pathlib import Path

from contenders import Contender, Iperf, Job
from netlab import Cluster, Lab, address
from report import Report
from speed import compare_delays, measure

HERE = Path(__file__).resolve().parent
TENSOR = 64 << 20
OPERATIONS = ("all_reduce", "reduce_scatter")


class Collective(Job):
    script = HERE / "collective_rank.py"

    def __init__(self, lab: Lab, cluster: Cluster | None, *options: str, size: int = TENSOR, rounds: int = 1) -> None:
        super().__init__(lab, cluster, *options, f"--ranks={lab.hosts}", size=size, rounds=rounds)
        self.least_sent = size // 2

    def combine(self, by_rank: list[list[float]]) -> list[float]:
        return list(map(max, *by_rank))


class Mpi(Contender):
    """Open MPI over TCP. It is started for each turn, since idle ranks spin."""

    def __init__(self, lab: Lab, operation: str, rounds: int = 1) -> None:
        super().__init__()
        self.lab, self.rounds, program = lab, rounds, lab.folder / "mpi_rank"
        subprocess.run(["mpicc", "-O2", "-o", program, HERE / "mpi_rank.c"], check=True)
        settings = {
            "plm_rsh_agent": HERE / "lab" / "mpi-agent",
            "plm_rsh_no_tree_spawn": 1,
            "oob_tcp_if_include": "eth1",
            "pml": "ob1",
            "btl": "tcp,self",
            "btl_tcp_if_include": ",".join(f"eth{rail}" for rail in range(1, lab.rails + 1)),
            "mpi_yield_when_idle": 1,  # the hosts share their cores
        }
        hosts = ",".join(address(host) for host in range(1, lab.hosts + 1))
        self.command: list[object] = [
            "env",
            f"LAB={lab.name}",
            "mpirun",
            "--allow-run-as-root",
            "--bind-to",
            "none",
            "-H",
            hosts,
        ]
        self.command += [word for setting in settings.items() for word in ("--mca", *setting)]
        self.command += [program, operation, TENSOR, rounds]

    def take_turn(self) -> None:
        before = self.lab.sent_bytes(2)
        self.speeds += [TENSOR * 8 / float(seconds) / 1e9 for seconds in self.lab.run(1, *self.command).split()]
        if self.lab.sent_bytes(2) - before < TENSOR // 2 * self.rounds:
            raise RuntimeError("Open MPI's bytes did not cross the interfaces")
        self.congestion = self.lab.default_congestion()


def _against_both(
    lab: Lab, cluster: Cluster, rounds: tuple[int, int], target: float, turns: int, report: Report
) -> None:
    ours, theirs = rounds
    for operation in OPERATIONS:
        contenders = {
            f"p2pd, {operation}": Collective(lab, cluster, operation, rounds=ours),
            f"Gloo, {operation}": Collective(lab, None, operation, rounds=theirs),
            f"Open MPI, {operation}": Mpi(lab, operation, theirs),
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
