"""Point-to-point speed, as ratios to Gloo and iperf3."""

import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path

from contenders import Contender, Iperf, Job, race
from go_ranks import GoJob, Probe
from netlab import Cluster, Lab
from report import Report

DICT_TENSORS, DICT_TENSOR_SIZE = 10_000, 16 << 10


def measure(contenders: Mapping[str, Contender], turns: int, report: Report) -> dict[str, float]:
    race(contenders, turns)
    report.speeds(contenders)
    return {name: contender.speed for name, contender in contenders.items()}


def delays(work: str, ours_and_gloo: Sequence[Job], turns: int, report: Report) -> float:
    """Return p2pd's time over Gloo's."""
    jobs = dict(zip(("p2pd", "Gloo"), ours_and_gloo, strict=True))
    race(jobs, 4 * turns)
    times = {name: statistics.median(job.seconds) for name, job in jobs.items()}
    for name, seconds in times.items():
        report.figure(f"{name}, 4-byte {work}", seconds * 1e6, "µs")
    return times["p2pd"] / times["Gloo"]


def compare_delays(work: str, ours_and_gloo: Sequence[Job], turns: int, report: Report) -> None:
    report.at_most(f"{work} time, p2pd / Gloo", delays(work, ours_and_gloo, turns, report), 1.5)


def cloud(binary: Path, turns: int, report: Report) -> None:
    with Lab("cloud", binary) as lab:
        tcp, quic = Cluster(lab).start(), Cluster(lab, "--transport=quic").start()
        total = DICT_TENSORS * DICT_TENSOR_SIZE
        contenders = {
            "p2pd": Job(lab, tcp),
            "iperf3": Iperf(lab),
            "Gloo": Job(lab, None),
            "p2pd, QUIC": Job(lab, quic),
            "p2pd, both ways": Job(lab, tcp, "--both-ways"),
            "iperf3, both ways": Iperf(lab, both_ways=True),
            "p2pd, dict of 10,000": Job(lab, tcp, f"--pieces={DICT_TENSORS}", size=total),
            "p2pd, one tensor of that size": Job(lab, tcp, size=total),
        }
        s = measure(contenders, turns, report)
    report.at_least("p2pd / iperf3", s["p2pd"] / s["iperf3"], 0.9)
    report.figure("p2pd / Gloo", s["p2pd"] / s["Gloo"], "")
    report.at_least("both ways, p2pd / iperf3", s["p2pd, both ways"] / s["iperf3, both ways"], 0.8)
    report.at_least("QUIC / Gloo", s["p2pd, QUIC"] / s["Gloo"], 3)
    report.at_most("time, dict / one tensor", s["p2pd, one tensor of that size"] / s["p2pd, dict of 10,000"], 2)


def unshaped(binary: Path, turns: int, report: Report) -> None:
    with Lab("open", binary) as lab:
        plain, encrypted = Cluster(lab, "--encrypt=false").start(), Cluster(lab).start()
        contenders = {
            "p2pd, plain": Job(lab, plain, rounds=4),
            "Gloo": Job(lab, None, rounds=4),
            "p2pd, encrypted": Job(lab, encrypted, rounds=4),
            "p2pd, plain, p2pd.empty": Job(lab, plain, "--shared", rounds=4),
            "iperf3": Iperf(lab),
        }
        s = measure(contenders, turns, report)
    report.at_least("plain / Gloo", s["p2pd, plain"] / s["Gloo"], 1.2)
    report.at_least("plain with p2pd.empty / iperf3", s["p2pd, plain, p2pd.empty"] / s["iperf3"], 0.7)
    report.at_least("encrypted / Gloo", s["p2pd, encrypted"] / s["Gloo"], 0.6)


def ceiling(binary: Path, turns: int, report: Report) -> None:
    """A send from shared memory, against bare connections that move the same bytes with no daemon."""
    with Lab("open", binary) as lab:
        plain, encrypted = Cluster(lab, "--encrypt=false").start(), Cluster(lab).start()
        contenders = {
            "p2pd, plain": GoJob(plain, "send", "--shared", rounds=3),
            "probe, plain": Probe(lab, "plain", rounds=3),
            "p2pd, encrypted": GoJob(encrypted, "send", "--shared", rounds=3),
            "probe, TLS": Probe(lab, "tls", rounds=3),
            "probe, records": Probe(lab, "records", rounds=3),
        }
        s = measure(contenders, turns, report)
    report.at_least("plain, p2pd / probe", s["p2pd, plain"] / s["probe, plain"], 0.85)
    faster = max(s["probe, TLS"], s["probe, records"])
    report.at_least("encrypted, p2pd / the faster probe", s["p2pd, encrypted"] / faster, 0.85)


def latency(binary: Path, turns: int, report: Report) -> None:
    with Lab("open", binary) as lab:
        both = (Cluster(lab).start(), None)
        ratio = delays("round trip", [Job(lab, each, size=4, rounds=500) for each in both], turns, report)
        report.at_most("round trip time, p2pd / Gloo", ratio, 1.5)
        report.at_most("round trip time, p2pd / Gloo, as a further aim", ratio, 0.5)
        delays("isend and irecv", [Job(lab, each, "--both-ways", size=4, rounds=200) for each in both], turns, report)


def _against_iperf(lab: Lab, cluster: Cluster, iperf: Iperf, target: float, turns: int, report: Report) -> None:
    s = measure({"p2pd": Job(lab, cluster), "iperf3": iperf, "Gloo": Job(lab, None)}, turns, report)
    report.at_least("p2pd / iperf3", s["p2pd"] / s["iperf3"], target)
    report.figure("p2pd / Gloo", s["p2pd"] / s["Gloo"], "")


def rails(binary: Path, turns: int, report: Report) -> None:
    with Lab("rails", binary) as lab:
        _against_iperf(lab, Cluster(lab).start(), Iperf(lab, rails=(1, 2, 3), seconds=1), 0.9, turns, report)


def slow_rail(binary: Path, turns: int, report: Report) -> None:
    """The slowest rail drops to 10 Mbit/s after p2pd has measured it at 500. iperf3 runs on the other two."""
    with Lab("rails", binary) as lab:
        job = Job(lab, Cluster(lab).start())
        job.warm_up()
        for host in (1, 2):
            lab.netlab("rate", host, 3, "10mbit")
        s = measure({"p2pd": job, "iperf3": Iperf(lab, rails=(1, 2), seconds=1)}, turns, report)
    report.at_least("p2pd / iperf3", s["p2pd"] / s["iperf3"], 0.9)


def wan(binary: Path, turns: int, report: Report) -> None:
    with Lab("wan", binary, loss=0.001) as lab:
        _against_iperf(lab, Cluster(lab).start(), Iperf(lab, seconds=3), 0.8, turns, report)


def long_path(profile: str, binary: Path, turns: int, report: Report) -> None:
    with Lab(profile, binary) as lab:
        ours = GoJob(Cluster(lab).start(), "send", size=1 << 30)
        s = measure({"p2pd": ours, "iperf3": Iperf(lab)}, turns, report)
    report.at_least("p2pd / iperf3", s["p2pd"] / s["iperf3"], 0.85)
