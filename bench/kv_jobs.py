"""Two workers and two servers in the lab, as a contender: p2pd's key-value store, or MXNet's."""

import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from contenders import Job, Rank, free_port
from kv_rank import SERVERS, WORKERS
from netlab import Cluster, Lab, address

HERE = Path(__file__).resolve().parent
MXNET_ENVIRONMENT = HERE.parent / ".tools" / "mxnet"
# MXNet's last release uses names that NumPy 1.24 removed, and NumPy 1.23 has no wheel for a Python newer than 3.11.
MXNET_PYTHON, MXNET_PACKAGES = "3.11", ("mxnet==1.9.1", "numpy==1.23.5")


def mxnet_python() -> Path:
    """Return an interpreter that has MXNet, which is installed on first use."""
    python, installed = MXNET_ENVIRONMENT / "bin" / "python", MXNET_ENVIRONMENT / "installed"
    if not installed.exists():
        uv = [sys.executable, "-m", "uv", "--quiet"]
        subprocess.run([*uv, "venv", "--allow-existing", "--python", MXNET_PYTHON, MXNET_ENVIRONMENT], check=True)
        subprocess.run([*uv, "pip", "install", "--python", python, *MXNET_PACKAGES], check=True)
        installed.touch()
    return python


class StoreJob(Job):
    """Workers are on the first two hosts and servers on the last two, which are the same in a lab of two."""

    script = HERE / "kv_rank.py"

    def __init__(self, lab: Lab, cluster: Cluster | None, *options: str, **rest: Any) -> None:
        self._worker_hosts = range(1, WORKERS + 1)
        self._server_hosts = range(lab.hosts - SERVERS + 1, lab.hosts + 1)
        self._services: list[Rank] = []
        super().__init__(lab, cluster, *options, **rest)

    def combine(self, by_rank: list[list[float]]) -> list[float]:
        return list(map(max, *by_rank))

    def stop(self) -> None:
        # All are frozen first, or the last to die would complain of losing the others.
        processes = self.ranks + self._services
        for process in processes:
            process.send_signal(signal.SIGSTOP)
        for process in processes:
            process.kill()
            process.communicate()


class P2pdStore(StoreJob):
    def __init__(self, lab: Lab, cluster: Cluster, *options: str, **rest: Any) -> None:
        super().__init__(lab, cluster, *options, **rest)
        self.daemon_seconds: list[float] = []  # of each turn: the processor time of all daemons, for one round

    def take_turn(self) -> None:
        before = self._processor_seconds()
        super().take_turn()
        self.daemon_seconds.append((self._processor_seconds() - before) / self.rounds)

    def _processor_seconds(self) -> float:
        assert self.cluster
        return sum(map(self.cluster.processor_seconds, self.cluster.daemons))

    def launch(self, options: Sequence[str], env: Mapping[str, str]) -> list[Rank]:
        group = f"--group={free_port()}"

        def start(role: str, rank: int, host: int) -> Rank:
            assert self.cluster
            command = [sys.executable, self.script, role, rank, *options, group]
            return self.spawn(host, command, {"P2PD_SOCKET": str(self.cluster.socket(host)), **env})

        self._services = [start("server", index, host) for index, host in enumerate(self._server_hosts)]
        return [start("worker", rank, host) for rank, host in enumerate(self._worker_hosts)]


class MxnetStore(StoreJob):
    """It also has a scheduler, on host 1, which carries no tensors."""

    def __init__(self, lab: Lab, *options: str, store: str = "dist_sync", **rest: Any) -> None:
        super().__init__(lab, None, *options, f"--store={store}", **rest)

    def launch(self, options: Sequence[str], env: Mapping[str, str]) -> list[Rank]:
        python = mxnet_python()
        variables = {
            "DMLC_PS_ROOT_URI": address(1),
            "DMLC_PS_ROOT_PORT": str(free_port()),
            "DMLC_NUM_WORKER": str(WORKERS),
            "DMLC_NUM_SERVER": str(SERVERS),
            "DMLC_INTERFACE": "eth1",
            **env,
        }

        def start(role: str, host: int, *arguments: object) -> Rank:
            return self.spawn(host, [python, *arguments], variables | {"DMLC_ROLE": role})

        services = [("scheduler", 1), *(("server", host) for host in self._server_hosts)]
        self._services = [start(role, host, "-c", "import mxnet") for role, host in services]
        workers = enumerate(self._worker_hosts)
        return [start("worker", host, self.script, "worker", rank, *options) for rank, host in workers]
