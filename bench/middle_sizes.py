"""The sizes that trainers send most. There, round trips and setting up count for as much as bandwidth."""

import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path

from contenders import Job
from netlab import Cluster, Lab
from report import Report
from sweep import GO, GO_SHARED, MIB, PYTHON, contender, contenders, take_turns
from tables import TUNED, WORKS, size_name


def _compare(
    lab: Lab, names: Sequence[str], sizes: Sequence[int], turns: int, report: Report
) -> Iterator[tuple[str, dict[str, float]]]:
    """Yield, for a send and an all-reduce of each size, its label and each contender's seconds."""
    cluster = Cluster(lab).start()
    for work, label in WORKS.items():
        jobs = contenders(names, cluster, work)
        for size in sizes:
            seconds = take_turns(jobs, size, turns)
            report.point(work, size, seconds)
            yield f"{label}, {size_name(size)}", seconds
        for job in jobs.values():
            job.stop()


def against_tuned_peers(profile: str, binary: Path, turns: int, report: Report) -> None:
    sizes = (MIB, 4 * MIB, 16 * MIB, 64 * MIB)
    with Lab(profile, binary) as lab:
        for label, seconds in _compare(lab, (GO, GO_SHARED, *TUNED), sizes, turns, report):
            best = min(seconds[peer] for peer in TUNED)
            report.at_least(f"{label}, p2pd / the best tuned peer", best / seconds[GO], 0.95)


def first_round(job: Job, cluster: Cluster, size: int) -> float:
    """Return the seconds of a new job's first round, and stop both the job and its new daemons."""
    job.size = size
    job.run(0)  # so that no rank is still starting
    seconds = job.run(1)[0]
    job.stop()
    cluster.stop()
    return seconds


def first_transfer(binary: Path, turns: int, report: Report) -> None:
    """Both clients allocate their staging in their first transfer, so the target is for memory that needs none."""
    for profile in ("open", "cloud", "wan"):
        times: dict[str, list[float]] = {name: [] for name in (PYTHON, GO_SHARED, "Gloo")}
        with Lab(profile, binary, loss=0.001) as lab:
            for _ in range(turns):
                for name, seconds in times.items():
                    cluster = Cluster(lab).start()
                    seconds.append(first_round(contender(name, cluster, "send"), cluster, MIB))

        medians = {name: statistics.median(seconds) for name, seconds in times.items()}
        for name, median in medians.items():
            report.figure(f"{profile}, {name}", median * 1e3, "ms")
        report.at_most(f"{profile}, time, p2pd / Gloo", medians[GO_SHARED] / medians["Gloo"], 2)
