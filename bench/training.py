"""Steps of DDP and FSDP2, as ratios to Gloo."""

import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path

from collectives import HERE
from contenders import Job, Rank, race
from netlab import Cluster, Lab
from report import Report

GRADIENTS = 102_061_056


class Training(Job):
    script = HERE / "training_rank.py"

    def __init__(self, lab: Lab, cluster: Cluster | None, steps: int, *options: str, gloo_interfaces: int = 1) -> None:
        env = {"GLOO_SOCKET_IFNAME": ",".join(["eth1"] * gloo_interfaces)}
        super().__init__(lab, cluster, *options, size=GRADIENTS, rounds=steps, env=env)

    def finish(self) -> None:
        """Let the ranks end by themselves, at the end of their input."""
        for rank in self.ranks:
            rank.communicate()


class UnchangedTraining(Training):
    """The ranks ask for "gloo", and are started by `p2pd run`."""

    def spawn(self, host: int, command: Sequence[object], env: Mapping[str, str]) -> Rank:
        interpreter, script, _backend, *arguments = command
        wrapped = [self.lab.binary, "run", "--", interpreter, script, "gloo", *arguments]
        # Gloo itself would fail for lack of this interface.
        return super().spawn(host, wrapped, {**env, "GLOO_SOCKET_IFNAME": "missing"})


def _compare(jobs: dict[str, Training], targets: dict[str, float], turns: int, report: Report) -> None:
    race(jobs, turns)
    rates = {name: 1 / statistics.median(job.seconds) for name, job in jobs.items()}
    for name, rate in rates.items():
        report.figure(name, rate, "steps a second")
    for name, target in targets.items():
        report.at_least(f"{name} / Gloo", rates[name] / rates["Gloo"], target)


def ddp_cloud(binary: Path, turns: int, report: Report) -> None:
    with Lab("cloud", binary) as lab:
        jobs = {
            "p2pd": Training(lab, Cluster(lab).start(), 4),
            "Gloo": Training(lab, None, 2),
            "Gloo, interface listed 8 times": Training(lab, None, 4, gloo_interfaces=8),
        }
        _compare(jobs, {"p2pd": 3}, turns, report)


def ddp_under_run(binary: Path, turns: int, report: Report) -> None:
    """Two jobs take the same steps from the same seeds, on the same daemons."""
    with Lab("cloud", binary) as lab:
        cluster = Cluster(lab).start()
        digests = [lab.folder / "named", lab.folder / "unchanged"]
        named = Training(lab, cluster, 4, f"--digest={digests[0]}")
        unchanged = UnchangedTraining(lab, cluster, 4, f"--digest={digests[1]}")

        # `race` would kill the ranks before they have written their digests.
        for job in (named, unchanged):
            job.warm_up()
        for job in (named, unchanged, unchanged, named) * turns:  # so that neither always goes first
            job.take_turn()
        for job in (named, unchanged):
            job.finish()
        wanted, got = (digest.read_text().split() for digest in digests)

    named_rate, unchanged_rate = (1 / statistics.median(job.seconds) for job in (named, unchanged))
    report.figure('"p2pd"', named_rate, "steps a second")
    report.figure('"gloo" under p2pd run', unchanged_rate, "steps a second")
    report.at_least('under p2pd run / "p2pd"', unchanged_rate / named_rate, 0.97)
    report.at_most("parameters whose bits differ", sum(a != b for a, b in zip(wanted, got, strict=True)), 0)


def ddp_unshaped(binary: Path, turns: int, report: Report) -> None:
    with Lab("open", binary) as lab:
        jobs = {
            "p2pd, plain": Training(lab, Cluster(lab, "--encrypt=false").start(), 4),
            "Gloo": Training(lab, None, 4),
            "p2pd, encrypted": Training(lab, Cluster(lab).start(), 4),
        }
        _compare(jobs, {"p2pd, plain": 1, "p2pd, encrypted": 0.85}, turns, report)


def fsdp_unshaped(binary: Path, turns: int, report: Report) -> None:
    with Lab("open", binary) as lab:
        jobs = {
            "p2pd, plain": Training(lab, Cluster(lab, "--encrypt=false").start(), 3, "--fsdp"),
            "Gloo": Training(lab, None, 3, "--fsdp"),
        }
        _compare(jobs, {"p2pd, plain": 1}, turns, report)
