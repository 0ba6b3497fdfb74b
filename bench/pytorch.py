"""p2pd as a backend of torch.distributed: the same work as from its own client, and DDP."""

import statistics
from pathlib import Path

from collectives import HERE, OPERATIONS, Collective
from contenders import Iperf, Job, race
from netlab import Cluster, Lab
from report import Report
from speed import compare_delays, delays, measure

TORCH = "--torch"
GRADIENTS = 102_061_056
CUDA_TENSOR = 256 << 20


class Ddp(Job):
    script = HERE / "ddp_rank.py"

    def __init__(self, lab: Lab, cluster: Cluster | None, steps: int, gloo_interfaces: int = 1) -> None:
        env = {"GLOO_SOCKET_IFNAME": ",".join(["eth1"] * gloo_interfaces)}
        super().__init__(lab, cluster, size=GRADIENTS, rounds=steps, env=env)


def _reductions(lab: Lab, cluster: Cluster, rounds: int, target: float, turns: int, report: Report) -> None:
    for operation in OPERATIONS:
        contenders = {
            f"p2pd, {operation}": Collective(lab, cluster, operation, TORCH, rounds=4),
            f"Gloo, {operation}": Collective(lab, None, operation, rounds=rounds),
        }
        ours, gloo = measure(contenders, turns, report).values()
        report.at_least(f"{operation}, p2pd / Gloo", ours / gloo, target)


def cloud(binary: Path, turns: int, report: Report) -> None:
    with Lab("cloud", binary) as lab:
        cluster = Cluster(lab).start()
        s = measure({"p2pd": Job(lab, cluster, TORCH), "iperf3": Iperf(lab)}, turns, report)
        report.at_least("send, p2pd / iperf3", s["p2pd"] / s["iperf3"], 0.9)
        _reductions(lab, cluster, 1, 6, turns, report)


def unshaped(binary: Path, turns: int, report: Report) -> None:
    with Lab("open", binary) as lab:
        plain, encrypted = Cluster(lab, "--encrypt=false").start(), Cluster(lab).start()
        contenders = {
            "p2pd, plain": Job(lab, plain, TORCH, rounds=4),
            "Gloo": Job(lab, None, rounds=4),
            "p2pd, encrypted": Job(lab, encrypted, TORCH, rounds=4),
        }
        s = measure(contenders, turns, report)
        report.at_least("send, plain / Gloo", s["p2pd, plain"] / s["Gloo"], 1.2)
        report.at_least("send, encrypted / Gloo", s["p2pd, encrypted"] / s["Gloo"], 0.6)
        _reductions(lab, plain, 4, 1, turns, report)


def latency(binary: Path, turns: int, report: Report) -> None:
    with Lab("open", binary) as lab:
        both = (Cluster(lab).start(), None)
        compare_delays("round trip", [Job(lab, each, TORCH, size=4, rounds=500) for each in both], turns, report)
        jobs = [Job(lab, each, TORCH, "--both-ways", size=4, rounds=200) for each in both]
        delays("isend and irecv", jobs, turns, report)
        jobs = [Collective(lab, each, "all_reduce", TORCH, size=4, rounds=200) for each in both]
        compare_delays("all_reduce", jobs, turns, report)


def _steps(jobs: dict[str, Ddp], target: float, turns: int, report: Report) -> None:
    race(jobs, turns)
    rates = {name: 1 / statistics.median(job.seconds) for name, job in jobs.items()}
    for name, rate in rates.items():
        report.figure(name, rate, "steps a second")
    report.at_least("p2pd / Gloo", rates["p2pd"] / rates["Gloo"], target)


def ddp_cloud(binary: Path, turns: int, report: Report) -> None:
    with Lab("cloud", binary) as lab:
        jobs = {
            "p2pd": Ddp(lab, Cluster(lab).start(), 4),
            "Gloo": Ddp(lab, None, 2),
            "Gloo, interface listed 8 times": Ddp(lab, None, 4, gloo_interfaces=8),
        }
        _steps(jobs, 3, turns, report)


def ddp_unshaped(binary: Path, turns: int, report: Report) -> None:
    with Lab("open", binary) as lab:
        jobs = {"p2pd": Ddp(lab, Cluster(lab, "--encrypt=false").start(), 6), "Gloo": Ddp(lab, None, 6)}
        _steps(jobs, 1, turns, report)


def cuda(binary: Path, turns: int, report: Report) -> None:
    """The ranks share one GPU, which slows NCCL."""
    with Lab("open", binary) as lab:
        plain, work = Cluster(lab, "--encrypt=false").start(), ("all_reduce", "--cuda")
        contenders = {
            "p2pd": Collective(lab, plain, *work, TORCH, size=CUDA_TENSOR, rounds=4),
            "Gloo": Collective(lab, None, *work, size=CUDA_TENSOR, rounds=4),
            "NCCL": Collective(lab, None, *work, "--nccl", size=CUDA_TENSOR, rounds=4),
        }
        s = measure(contenders, turns, report)
    report.at_least("p2pd / Gloo", s["p2pd"] / s["Gloo"], 3)
    report.at_least("p2pd / NCCL over sockets", s["p2pd"] / s["NCCL"], 2)
