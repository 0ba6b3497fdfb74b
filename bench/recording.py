"""What it costs to record a profile, where the processor is the limit."""

import statistics
from pathlib import Path

import p2pd
from contenders import Job
from netlab import Cluster, Lab
from report import Report

# The cost is far below the noise of one turn, so it takes many short ones.
PAIRS_PER_TURN = 40


def _slowdown(job: Job, daemon: p2pd.Daemon, pairs: int, recording: bool) -> float:
    """Return the median ratio of neighbouring turns' times: one with a recording, if asked for, to one without."""

    def turn(recorded: bool) -> float:
        with daemon.profile(all_nodes=True) as profile:
            if not recorded:
                profile.close()
            seconds = statistics.median(job.run(job.rounds))
        if recorded and not all(node["records"] and not node["dropped"] for node in profile.nodes.values()):
            raise RuntimeError(f"not everything was recorded: {profile.nodes}")
        profile.close()
        return seconds

    ratios = []
    for pair in range(pairs):
        order = (True, False) if pair % 2 else (False, True)
        seconds = {tested: turn(tested and recording) for tested in order}
        ratios.append(seconds[True] / seconds[False])
    return statistics.median(ratios)


def cost(binary: Path, turns: int, report: Report) -> None:
    with Lab("open", binary) as lab:
        cluster, pairs = Cluster(lab, "--encrypt=false").start(), PAIRS_PER_TURN * turns
        bulk, small = Job(lab, cluster, size=64 << 20, rounds=3), Job(lab, cluster, size=4, rounds=200)
        for job in (bulk, small):
            job.warm_up()
        with p2pd.connect(cluster.socket(1)) as daemon:
            report.at_most("throughput lost while recording, %", 100 - 100 / _slowdown(bulk, daemon, pairs, True), 3)
            report.figure("the same with none, as a control", 100 - 100 / _slowdown(bulk, daemon, pairs, False), "%")
            report.figure("4-byte round trip, longer by", 100 * _slowdown(small, daemon, pairs, True) - 100, "%")
