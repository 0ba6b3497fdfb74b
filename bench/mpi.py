"""Open MPI over TCP, as a contender."""

import os
import subprocess
import tempfile
from collections.abc import Mapping
from pathlib import Path

from contenders import Job, Rank
from netlab import Lab

HERE = Path(__file__).resolve().parent


class Mpi(Job):
    """One mpirun stands for all the ranks."""

    def __init__(
        self, lab: Lab, work: str, size: int, rounds: int = 1, tuning: Mapping[str, object] | None = None
    ) -> None:
        self._work, self._tuning = work, tuning or {}
        super().__init__(lab, None, size=size, rounds=rounds)
        self.share_sent = 1 if work == "send" else 0.5

    def launch(self, *_: object) -> list[Rank]:
        lab, program = self.lab, self.lab.folder / "mpi_rank"
        if not program.exists():
            subprocess.run(["mpicc", "-O3", "-o", program, HERE / "mpi_rank.c"], check=True)
        settings = {
            "plm_rsh_agent": HERE / "lab" / "mpi-agent",
            "plm_rsh_no_tree_spawn": 1,
            "oob_tcp_if_include": "eth1",
            "pml": "ob1",
            "btl": "tcp,self",
            "btl_tcp_if_include": ",".join(f"eth{rail}" for rail in range(1, lab.rails + 1)),
            "mpi_yield_when_idle": 1,  # the hosts share their cores
            **self._tuning,
        }
        hosts = ",".join(lab.address(host) for host in range(1, lab.hosts + 1))
        command = ["mpirun", "--allow-run-as-root", "--bind-to", "none", "-H", hosts]
        mca = [word for setting in settings.items() for word in ("--mca", *setting)]
        # A FIFO for each, since mpirun's --stdin all leaves the local rank with nothing.
        folder = Path(tempfile.mkdtemp(dir=lab.folder))
        fifos = [folder / str(rank) for rank in range(lab.hosts)]
        for fifo in fifos:
            os.mkfifo(fifo)
        self._orders = [os.open(fifo, os.O_RDWR) for fifo in fifos]
        return [self.spawn(1, [*command, *mca, program, self._work, *fifos], {"LAB": lab.name})]

    def begin(self, rounds: int) -> None:
        for orders in self._orders:
            os.write(orders, f"{rounds} {self.size}\n".encode())

    def stop(self) -> None:
        """Killing mpirun would leave its ranks behind."""
        while self._orders:
            os.close(self._orders.pop())
        self.ranks[0].communicate()
