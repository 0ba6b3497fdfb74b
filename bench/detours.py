"""Sends between two hosts that cannot simply dial each other: in reverse, through a relay, and as a relay dies."""

import os
import signal
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from contenders import TENSOR, Job, Rank, free_port
from endurance import pair, pauses
from netlab import Cluster, Lab, address
from report import Report
from speed import measure

RELAYS = (3, 4)


def block(cluster: Cluster, source: int, target: int) -> None:
    """Drop the connections that one host opens to a cluster's link port on another, as a firewall would."""
    rule = f"ip saddr {address(source)} tcp dport {cluster.link_port} drop"
    cluster.lab.run(target, "nft", f"table ip wall {{ chain in {{ type filter hook input priority 0; {rule}; }}; }}")


def parted(lab: Lab) -> Cluster:
    """Start a cluster in which hosts 1 and 2 cannot dial each other."""
    cluster = Cluster(lab)
    block(cluster, 1, 2)
    block(cluster, 2, 1)
    return cluster.start(address(RELAYS[0]))


class Send(Job):
    """From host 1 to host 2, however many others there are."""

    def launch(self, options: Sequence[str], env: Mapping[str, str]) -> list[Rank]:
        assert self.cluster
        group = free_port()
        return [
            self.spawn(
                rank + 1,
                [sys.executable, self.script, "p2pd", rank, "--group", group, *options],
                {"P2PD_SOCKET": str(self.cluster.socket(rank + 1)), **env},
            )
            for rank in (0, 1)
        ]


def reverse(binary: Path, turns: int, report: Report) -> None:
    for profile, rounds in (("cloud", 1), ("open", 4)):
        with Lab(profile, binary) as lab:
            direct, walled = Cluster(lab).start(), Cluster(lab)
            block(walled, 1, 2)
            clusters = {f"{profile}, direct": direct, f"{profile}, in reverse": walled.start()}
            jobs = {name: Job(lab, cluster, rounds=rounds) for name, cluster in clusters.items()}
            plain, reversed_ = measure(jobs, turns, report).values()
        report.at_least(f"{profile}, in reverse / direct", reversed_ / plain, 0.95)


def relayed(binary: Path, turns: int, report: Report) -> None:
    for profile, name in (("open", "1 Gbit/s"), ("cloud", "cloud")):
        with Lab(profile, binary, hosts=3) as lab:
            if profile == "open":
                lab.limit("1gbit")
            jobs = {f"{name}, direct": Send(lab, Cluster(lab).start()), f"{name}, relayed": Send(lab, parted(lab))}
            direct, through = measure(jobs, turns, report).values()
            if lab.sent_bytes(RELAYS[0]) < turns * TENSOR:
                raise RuntimeError("the data did not pass the relay")
        report.at_least(f"{name}, relayed / direct", through / direct, 0.85)


def relay_lost(binary: Path, turns: int, report: Report) -> None:
    """Of two relays, the one that carries the control link is lost a quarter of the way through a transfer."""
    faults: dict[str, Callable[[Cluster, int], None]] = {
        "killed": lambda cluster, host: cluster.daemons[host].kill(),
        "frozen": lambda cluster, host: cluster.daemons[host].send_signal(signal.SIGSTOP),
        "cut off": lambda cluster, host: cluster.lab.netlab("cut", host, 1),
    }
    data = os.urandom(TENSOR // 2)
    for name, fault in faults.items():
        stall = max(_stall(binary, data, fault) for _ in range(turns))
        report.at_most(f"longest stall with a relay {name}, seconds", stall, 3)


def _stall(binary: Path, data: bytes, fault: Callable[[Cluster, int], None]) -> float:
    with Lab("open", binary, hosts=max(RELAYS)) as lab:
        lab.limit("1gbit")
        cluster = parted(lab)
        sender, receiver = pair(cluster, "relayed")
        out = bytearray(len(data))
        arrival, departure = receiver.irecv(0, out=out), sender.isend(data, 1)
        while lab.sent_bytes(1) < len(data) // 4:
            time.sleep(0.01)

        links = cluster.status(1)["links"]
        relay = next(link["relay"] for link in links if link["peer"] == "h2" and link["role"] == "control")
        fault(cluster, int(relay.removeprefix("h")))
        stall = max(pauses(departure, memoryview(out)))
        arrival.wait()
        departure.wait()
        if out != data:
            raise RuntimeError("wrong data arrived")
        return stall
