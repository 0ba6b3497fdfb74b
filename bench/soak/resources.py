"""Whether the processes that live through a soak stay the same size.

Under load the figures follow the number of links and the tensors in flight, which would hide a slow leak.
So they are taken in rests: the jobs keep their groups and take no steps, and the data links close.
"""

import os
import re
import sys
import time
from pathlib import Path

from .faults import STEADY_HOSTS, victims
from .jobs import Failure, rest_file
from .watch import Watch

IDLE = 3  # the daemons' --idle, in seconds
# The growth that is not yet a leak. Neither allocator returns all that is free, and a work area is lent on demand.
SLACK = {"private MiB": 16, "shared MiB": 32, "mappings": 24, "descriptors": 3, "goroutines": 6, "threads": 2}
_SCRAPE = "import http.client as h; c = h.HTTPConnection('127.0.0.1', 7462, 5); c.request('GET', '/metrics'); "
_SCRAPE += "print(c.getresponse().read().decode())"

Figures = dict[str, int]


def _number(name: str, text: str) -> int:
    return int(re.findall(rf"^{name}\s+(\d+)", text, re.MULTILINE)[0])


def _figures(pid: int) -> Figures:
    status, maps = (Path(f"/proc/{pid}/{name}").read_text() for name in ("status", "maps"))
    # Shared memory counts as mapped: how much of the staging is resident only says how busy it has ever been.
    shared = re.findall(r"^(\w+)-(\w+) ...s ", maps, re.MULTILINE)
    return {
        "private MiB": _number("RssAnon:", status) >> 10,
        "shared MiB": sum(int(end, 16) - int(start, 16) for start, end in shared) >> 20,
        "mappings": maps.count("\n"),
        "descriptors": len(os.listdir(f"/proc/{pid}/fd")),
    }


class Resources:
    def __init__(self, watch: Watch) -> None:
        self._watch = watch
        self.rests: list[dict[str, Figures]] = []

    def rest(self) -> None:
        watch, cluster = self._watch, self._watch.cluster
        trainers = [trainer for job in watch.jobs for trainer in job.trainers]

        def quiet() -> bool:
            watch.excuse_silence()
            if time.monotonic() < max(trainer.heard for trainer in trainers) + IDLE:
                return False
            return all(link["role"] == "control" for host in STEADY_HOSTS for link in cluster.status(host)["links"])

        rest_file(cluster).touch()
        watch.until(quiet, "the jobs to rest and their data links to close")
        self.rests.append(self._measure())
        watch.note(f"rest: {self.rests[-1]}")
        rest_file(cluster).unlink()
        watch.recover(watch.jobs)  # so that a hang just before the last rest is not taken for resting

    def _measure(self) -> dict[str, Figures]:
        cluster, found = self._watch.cluster, {}
        for host in STEADY_HOSTS:
            figures = _figures(cluster.daemons[host].pid)
            metrics = cluster.lab.run(host, sys.executable, "-c", _SCRAPE)
            found[f"daemon h{host}"] = figures | {"goroutines": _number("go_goroutines", metrics)}
        for job in self._watch.jobs:
            for rank, trainer in enumerate(job.trainers):
                if rank not in victims(job):
                    pid = trainer.process.pid
                    found[trainer.name] = _figures(pid) | {"threads": len(os.listdir(f"/proc/{pid}/task"))}
        return found

    def judge(self) -> None:
        """Print the highest figures of the first third of the rests beside those of the last rest, and compare."""
        early, leaks = self.rests[: max(1, len(self.rests) // 3)], []
        print(f"{'early -> last':20}" + "".join(f"{name:>13}" for name in SLACK))
        for process, last in self.rests[-1].items():
            first = {name: max(rest[process][name] for rest in early) for name in last}
            cells = {name: f"{first[name]} -> {last[name]}" for name in last}
            print(f"{process:20}" + "".join(f"{cells.get(name, ''):>13}" for name in SLACK).rstrip())
            leaks += [f"{process}, {name} {cells[name]}" for name in last if last[name] > first[name] + SLACK[name]]
        if leaks:
            raise Failure("leak: " + "; ".join(leaks))
