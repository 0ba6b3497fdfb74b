"""How each contender is measured in the lab. Speeds are in Gbit/s of payload, in one direction."""

import dataclasses
import itertools
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from netlab import Lab, address

RANK = Path(__file__).with_name("rank.py")
IPERF_FLOWS = 8
_RUN_TIMEOUT = 600
_ports = itertools.count(20000)


@dataclasses.dataclass(frozen=True)
class Work:
    size: int = 256 << 20
    rounds: int = 7
    warmup: int = 1
    options: tuple[str, ...] = ()


@dataclasses.dataclass
class Timing:
    size: int
    seconds: list[float]
    congestion: str

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)

    @property
    def speed(self) -> float:
        return self.size * 8 / self.median / 1e9


@dataclasses.dataclass
class Speed:
    speed: float
    congestion: str


class Job:
    """Two ranks, on hosts 1 and 2."""

    def __init__(self, lab: Lab, backend: str, work: Work) -> None:
        self.lab, self.backend, self.work = lab, backend, work
        self._sent_before = lab.sent_bytes(1)
        port = str(next(_ports))
        # Gloo takes its address from the hostname unless it is told the interface; on rails it gets the fastest.
        env = {"MASTER_ADDR": address(1), "MASTER_PORT": port, "GLOO_SOCKET_IFNAME": "eth1", "TORCH_CPP_LOG_LEVEL": "ERROR"}
        options = ["--group", port, "--size", work.size, "--rounds", work.rounds, "--warmup", work.warmup, *work.options]
        self.ranks = [
            lab.spawn(rank + 1, sys.executable, RANK, backend, rank, *options, env=env, stdout=subprocess.PIPE)
            for rank in (0, 1)
        ]

    def await_round(self) -> None:
        """Return as a round starts. The work needs --announce."""
        assert self.ranks[0].stdout
        if not self.ranks[0].stdout.readline():
            raise RuntimeError("the job has ended")

    def stop(self) -> None:
        for rank in self.ranks:
            rank.kill()
        for rank in self.ranks:
            rank.communicate()

    def finish(self) -> Timing:
        lab, work = self.lab, self.work
        outputs = [rank.communicate(timeout=_RUN_TIMEOUT)[0] for rank in self.ranks]
        if any(rank.returncode for rank in self.ranks):
            raise RuntimeError(f"{self.backend} failed")
        crossed, payload = lab.sent_bytes(1) - self._sent_before, work.size * (work.warmup + work.rounds)
        if crossed < payload:
            raise RuntimeError(f"{self.backend} sent {payload} bytes, but only {crossed} crossed the interfaces")
        if self.backend == "gloo":  # it sets none
            congestion = lab.run(1, "cat", "/proc/sys/net/ipv4/tcp_congestion_control").strip()
        else:
            links = lab.status(1)["links"]
            links = [link for link in links if link["role"] == "out"] or links
            congestion = f"{len(links)} x " + "+".join(sorted({link["congestion"] for link in links}))
        return Timing(work.size, json.loads(outputs[0].splitlines()[-1]), congestion)


def gloo(lab: Lab, work: Work) -> Timing:
    return Job(lab, "gloo", work).finish()


def p2pd(lab: Lab, work: Work, flags: Sequence[str] = ()) -> Timing:
    lab.start_cluster(flags)
    try:
        return Job(lab, "p2pd", work).finish()
    finally:
        lab.stop_cluster()


def iperf3(lab: Lab, rail: int = 1, both_ways: bool = False, seconds: int = 4) -> Speed:
    """Return what the receiver counted after a second's warm-up; both ways, the mean of the two directions."""
    clients = []
    for source, target in [(1, 2), (2, 1)][: 1 + both_ways]:
        port = next(_ports)
        lab.spawn(target, "iperf3", "--server", "--one-off", "--port", port, stdout=subprocess.DEVNULL)
        deadline = time.monotonic() + 10
        while not lab.run(target, "ss", "-Hltn", f"sport = {port}") and time.monotonic() < deadline:
            time.sleep(0.02)
        options = ["--port", port, "--parallel", IPERF_FLOWS, "--time", seconds, "--omit", 1, "--json"]
        clients.append((source, ["iperf3", "--client", address(target, rail), *options]))
    running = [lab.spawn(source, *command, stdout=subprocess.PIPE) for source, command in clients]
    ends = [json.loads(client.communicate(timeout=_RUN_TIMEOUT)[0])["end"] for client in running]
    speed = statistics.mean(end["sum_received"]["bits_per_second"] for end in ends) / 1e9
    return Speed(speed, f"{IPERF_FLOWS} x {ends[0]['sender_tcp_congestion']}")
