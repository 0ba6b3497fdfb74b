"""Collectives on two sites of three hosts each, whose ranks alternate between the sites."""

import statistics
from pathlib import Path

from collectives import TENSOR, Collective
from contenders import Contender, Job
from mpi import Mpi
from netlab import Cluster, Lab, address
from report import Report
from speed import measure

HOSTS = 6
SLOW_LINK = 0.2  # Gbit/s each way, headers included
WARM_UP = 4 << 20


class Counted(Contender):
    """A job whose bytes between the sites are counted at the routers."""

    def __init__(self, job: Job) -> None:
        super().__init__()
        self.job, self.speeds = job, job.speeds
        self.crossed: list[int] = []

    @property
    def tensors_crossed(self) -> float:
        return statistics.median(self.crossed) / TENSOR

    def warm_up(self) -> None:
        """Open the connections with a small tensor, since the peers take a quarter of a minute for a whole one."""
        self.job.size = WARM_UP
        self.job.warm_up()
        self.job.size = TENSOR

    def take_turn(self) -> None:
        before = self.job.lab.crossed_bytes()
        self.job.take_turn()
        self.crossed.append(self.job.lab.crossed_bytes() - before)
        self.congestion = self.job.congestion

    def stop(self) -> None:
        self.job.stop()


def _named_cluster(lab: Lab) -> Cluster:
    cluster = Cluster(lab)
    for host in range(1, HOSTS + 1):
        cluster.serve(host, f"--join={address(1)}:{cluster.gossip_port}", f"--site={'odd' if host % 2 else 'even'}")
    cluster.await_members()
    return cluster


def all_reduce(binary: Path, turns: int, report: Report) -> None:
    with Lab("sites", binary, hosts=HOSTS) as lab:
        contenders = {
            "p2pd": Counted(Collective(lab, _named_cluster(lab), "all_reduce", "--random-bits")),
            "Gloo": Counted(Collective(lab, None, "all_reduce", "--random-bits")),
            "Open MPI": Counted(Mpi(lab, "all_reduce", TENSOR)),
        }
        speeds = measure(contenders, turns, report)

    # At the least, the tensor crosses once each way.
    excess = {name: contender.tensors_crossed / 2 for name, contender in contenders.items()}
    for peer in ("Gloo", "Open MPI"):
        report.figure(f"{peer}, bytes across / the least", excess[peer], "")
    report.at_most("p2pd, bytes across / the least", excess["p2pd"], 1.1)
    report.at_least("p2pd / the slow link", speeds["p2pd"] / SLOW_LINK, 0.85)


def broadcast(binary: Path, turns: int, report: Report) -> None:
    """No site has a name here, so the nodes must go by their round trips."""
    with Lab("sites", binary, hosts=HOSTS) as lab:
        contenders = {
            "p2pd": Counted(Collective(lab, Cluster(lab).start(), "broadcast", "--random-bits")),
            "Gloo": Counted(Collective(lab, None, "broadcast", "--random-bits")),
        }
        measure(contenders, turns, report)
    report.figure("Gloo, bytes across / the least", contenders["Gloo"].tensors_crossed, "")
    report.at_most("p2pd, bytes across / the least", contenders["p2pd"].tensors_crossed, 1.1)
