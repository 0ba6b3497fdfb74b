"""Sends and all-reduces of every size through torch.distributed, each with a target as a multiple of Gloo's speed."""

from pathlib import Path

from netlab import Cluster, Lab
from report import Report
from sweep import BACKEND, KIB, LARGEST, MIB, contender, take_turns
from tables import WORKS, lead_name

PLAIN, ENCRYPTED = "plain", "encrypted"
# Shorter than the sweep's, so that a drift of the machine's speed meets every contender alike.
TURN_SECONDS = 0.05

# 33 KiB is just too large to ride inside a frame, and 25 MiB is DDP's bucket. Slow networks get fewer sizes.
_FEW = (4 * KIB, 33 * KIB, 100_004, 256 * KIB, 1_000_004, 4 * MIB, 25 * MIB, LARGEST)
_MORE = (12 * KIB, 64 * KIB, MIB, 128 * MIB)
_MOST = (600 * KIB, 2_500_004, 10 * MIB, 64 * MIB, 300_000_004)
SIZES = {
    "open": sorted(_FEW + _MORE + _MOST),
    "cloud": sorted(_FEW + _MORE),
    "rails": sorted(_FEW + _MORE),
    "wan": sorted(_FEW),
}


def target(profile: str, mode: str, work: str, size: int) -> float:
    if profile == "wan":
        return 0.95
    if profile != "open":
        return 0.8 if size < 256 * KIB else 1
    if mode == ENCRYPTED:
        return 0.75
    return 1.2 if work == "send" and size >= 128 * MIB else 1


def compare(profile: str, binary: Path, turns: int, report: Report) -> None:
    with Lab(profile, binary, loss=0.001) as lab:
        clusters = {ENCRYPTED: Cluster(lab).start()}
        if profile == "open":
            clusters[PLAIN] = Cluster(lab, "--encrypt=false").start()

        for work in WORKS:
            jobs = {mode: contender(BACKEND, cluster, work) for mode, cluster in clusters.items()}
            jobs["Gloo"] = contender("Gloo", clusters[ENCRYPTED], work)
            for size in SIZES[profile]:
                seconds = take_turns(jobs, size, turns if size < 25 * MIB else min(turns, 3), TURN_SECONDS)
                report.point(work, size, seconds)
                for mode in clusters:
                    lead = seconds["Gloo"] / seconds[mode]
                    report.at_least(lead_name(work, size, mode), lead, target(profile, mode, work, size))
            for job in jobs.values():
                job.stop()
