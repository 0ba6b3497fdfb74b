"""For how long a DDP job pauses when its daemons are restarted under it, one after the other."""

import statistics
import time
from pathlib import Path

from netlab import Cluster, Lab, address
from report import Report
from training import Training

STEPS = 6


def pause(binary: Path, turns: int, report: Report) -> None:
    with Lab("cloud", binary) as lab:
        cluster = Cluster(lab).start()
        job = Training(lab, cluster, STEPS)
        job.warm_up()
        usual = statistics.median(job.run(STEPS))
        pauses = []
        for turn in range(2 * turns):
            host = 1 + turn % 2
            job.begin(STEPS)
            time.sleep(usual * (1 + turn / turns / 2))  # so that the turns meet every part of a step
            cluster.daemons[host].terminate()
            cluster.daemons[host].wait()
            cluster.serve(host, f"--join={address(1)}:{cluster.gossip_port}")
            pauses.append(sum(job.end()) - STEPS * usual)
        job.stop()
    report.figure("a step", usual, "s")
    report.figure("median pause", statistics.median(pauses), "s")
    report.at_most("longest pause, s", max(pauses), 3)
