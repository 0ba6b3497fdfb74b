"""The contenders that bench/gorank runs: p2pd's Go client, and the probe."""

import functools
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

from contenders import TENSOR, Job, Rank, free_port
from netlab import Cluster, Lab, address

ROOT = Path(__file__).resolve().parents[1]


@functools.cache
def _program() -> Path:
    program = ROOT / "bin" / "gorank"
    subprocess.run(["go", "build", "-o", program, "./bench/gorank"], cwd=ROOT, check=True)
    return program


class GoJob(Job):
    """Two ranks on the Go client, on the given hosts."""

    def __init__(
        self,
        cluster: Cluster,
        work: str,
        *options: str,
        size: int = TENSOR,
        rounds: int = 1,
        hosts: tuple[int, int] = (1, 2),
    ) -> None:
        self._work = work
        self._sockets = {host: cluster.socket(host) for host in hosts}
        super().__init__(cluster.lab, cluster, *options, size=size, rounds=rounds)
        self.share_sent = 0.5 if work == "all_reduce" else 1

    def launch(self, options: Sequence[str], _env: Mapping[str, str]) -> list[Rank]:
        command = [_program(), f"--group={free_port()}", *options, self._work]
        return [
            self.spawn(host, [*command, rank], {"P2PD_SOCKET": str(socket)})
            for rank, (host, socket) in enumerate(self._sockets.items())
        ]

    def combine(self, by_rank: list[list[float]]) -> list[float]:
        return list(map(max, *by_rank)) if self._work == "all_reduce" else by_rank[0]


class Probe(Job):
    """A send over bare connections, in the mode "plain", "tls" or "records"."""

    def __init__(self, lab: Lab, mode: str, rounds: int = 1) -> None:
        super().__init__(lab, None, f"--probe={mode}", rounds=rounds)

    def launch(self, options: Sequence[str], _env: Mapping[str, str]) -> list[Rank]:
        command = [_program(), f"--address={address(2)}:{free_port()}", *options, "send"]
        return [self.spawn(rank + 1, [*command, rank], {}) for rank in (0, 1)]

    def record(self, seconds: list[float]) -> None:
        super().record(seconds)
        self.congestion = "2 x reno"
