"""Fetches on two sites of three hosts each. The bytes between the sites are counted at the routers."""

import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import p2pd
from netlab import Cluster, Lab
from report import Report

SIZE = 64 << 20
PUBLISHER, NEIGHBOUR, ABROAD = 1, 3, (2, 4, 6)


class _Fetches:
    """Versions of random bytes, which no link can compress."""

    def __init__(self, cluster: Cluster) -> None:
        self._lab = cluster.lab
        self.daemons = {host: p2pd.connect(cluster.socket(host)) for host in cluster.daemons}
        self._name, self._data = "", b""

    def publish(self, seed: int) -> None:
        """Use a name of its own, so that no node has a version to start from."""
        if self._name:
            self.daemons[PUBLISHER].delete(self._name)
        self._name, self._data = f"version {seed}", np.random.default_rng(seed).bytes(SIZE)
        self.daemons[PUBLISHER].publish(self._name, {"w": self._data})

    def fetch(self, *hosts: int) -> tuple[float, float]:
        """Return how many versions' worth has crossed between the sites, and the seconds that it took."""
        before, start = self._lab.crossed_bytes(), time.perf_counter()
        with ThreadPoolExecutor(len(hosts)) as pool:
            fetched = list(pool.map(lambda host: self.daemons[host].fetch(self._name), hosts))
        seconds = time.perf_counter() - start
        if any(weights["w"] != self._data for weights in fetched):
            raise RuntimeError("a worker fetched wrong data")
        return (self._lab.crossed_bytes() - before) / SIZE, seconds


def across_sites(binary: Path, turns: int, report: Report) -> None:
    with Lab("sites", binary, hosts=6) as lab:
        fetches = _Fetches(Cluster(lab).start())
        together, alone, later, at_home = [], [], [], []
        for turn in range(turns):
            fetches.publish(2 * turn)
            together.append(fetches.fetch(*ABROAD))
            at_home.append(fetches.fetch(NEIGHBOUR))

            fetches.publish(2 * turn + 1)
            alone.append(fetches.fetch(ABROAD[0]))
            later.append(fetches.fetch(ABROAD[1]))
        for daemon in fetches.daemons.values():
            daemon.close()

    for name, rows in {"one worker": alone, "three workers": together, "one whose site holds it": later}.items():
        report.figure(name, statistics.median(seconds for _, seconds in rows), "s")
    shared = [crossed for crossed, _ in together]
    report.figure("crossed for one worker", statistics.median(crossed for crossed, _ in alone), "versions")
    report.figure("crossed for three", statistics.median(shared), "versions")
    report.at_most("three workers: versions that cross, at worst", max(shared), 1.1)
    report.at_most("one whose site holds it: % that crosses, at worst", 100 * max(c for c, _ in later + at_home), 0.5)
