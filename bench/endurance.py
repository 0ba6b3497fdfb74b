"""Cases with a bound in place of a peer: a cut rail, a busy neighbour, memory and descriptors."""

import os
import statistics
import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import p2pd
from contenders import TENSOR, Job
from netlab import Cluster, Lab
from report import Report

MIB = 1 << 20
SMALL_TRANSFERS, IN_FLIGHT = 200_000, 256
_POLL = 0.01


def pair(cluster: Cluster, name: str) -> list[p2pd.Group]:
    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(lambda rank: p2pd.connect(cluster.socket(rank + 1)).group(name, rank, 2), (0, 1)))


def pauses(future: p2pd.Future[None], received: "memoryview") -> Iterator[float]:
    """Yield, as a transfer runs, for how long the unbroken start of the receiver's tensor has not grown."""
    page, arrived, since = 4096, 0, time.monotonic()
    while not future.done():
        while arrived < len(received) and received[arrived : arrived + 16] != bytes(16):
            arrived, since = arrived + page, time.monotonic()
        yield time.monotonic() - since
        time.sleep(_POLL)


def cut_rail(binary: Path, turns: int, report: Report) -> None:
    """The fastest rail silently drops everything from the middle of a transfer until 5 s later."""
    data, stalls, returns = os.urandom(TENSOR), [], []
    with Lab("rails", binary) as lab:
        sender, receiver = pair(Cluster(lab).start(), "cut")

        def transfer(cut: bool) -> float:
            out, start, stall = bytearray(TENSOR), lab.sent_bytes(1), 0.0
            futures = receiver.irecv(0, out=out), sender.isend(data, 1)
            while cut and lab.sent_bytes(1) - start < TENSOR // 4:
                time.sleep(_POLL)
            if cut:
                lab.netlab("cut", 1, 1)
                stall = max(pauses(futures[1], memoryview(out)))
            for future in futures:
                future.wait()
            if out != data:
                raise RuntimeError("wrong data arrived")
            return stall

        transfer(cut=False)
        for _ in range(turns):
            stalls.append(transfer(cut=True))
            for _ in range(3):
                transfer(cut=False)
            lab.netlab("heal", 1, 1)
            healed, before = time.monotonic(), lab.sent_bytes(1, 1)
            while lab.sent_bytes(1, 1) - before < 8 * MIB and time.monotonic() < healed + 60:
                sender.isend(memoryview(data)[: 32 * MIB], 1)
                receiver.recv(0)
            returns.append(time.monotonic() - healed)
            transfer(cut=False)
    report.at_most("longest stall, seconds", max(stalls), 1)
    report.at_most("longest time from healing to use, seconds", max(returns), 5)


def beside_bulk(binary: Path, turns: int, report: Report) -> None:
    with Lab("cloud", binary) as lab:
        cluster = Cluster(lab).start()
        bulk, small = Job(lab, cluster, "--stream"), Job(lab, cluster, size=4)
        small.warm_up()
        bulk.warm_up()
        bulk.begin(4 * turns)
        seconds = []
        while not bulk.ended():
            small.begin(50)
            seconds += small.end()
        bulk.record(bulk.end())
    report.speeds({"the bulk transfer": bulk})
    report.figure(f"median of {len(seconds)} round trips", statistics.median(seconds) * 1e3, "ms")
    report.at_most("99th percentile, ms", statistics.quantiles(seconds, n=100)[-1] * 1e3, 5)


def _mebibytes(pid: int, field: str) -> float:
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) / 1024


def _small_transfers(ranks: list[p2pd.Group], count: int) -> None:
    flying: deque[tuple[bytes, p2pd.Future[None], p2pd.Future[bytearray]]] = deque()
    for i in range(count + IN_FLIGHT):
        if i >= IN_FLIGHT:
            data, sending, receiving = flying.popleft()
            if receiving.result() != data:
                raise RuntimeError("wrong data arrived")
            sending.result()
        if i < count:
            data = i.to_bytes(4, "little") * 256
            flying.append((data, ranks[0].isend(data, 1), ranks[1].irecv(0)))


def footprint(binary: Path, turns: int, report: Report) -> None:
    with Lab("open", binary) as lab:
        cluster = Cluster(lab).start()
        pids = [daemon.pid for daemon in cluster.daemons.values()]

        def most(field: str) -> float:
            return max(_mebibytes(pid, field) for pid in pids)

        def descriptors() -> int:
            return sum(len(os.listdir(f"/proc/{pid}/fd")) for pid in pids)

        ranks, idle = pair(cluster, "small"), 2 * turns
        before = cluster.processor_seconds(1)
        time.sleep(idle)
        report.at_most("idle with a group, % of a core", (cluster.processor_seconds(1) - before) / idle * 100, 1)
        report.at_most("idle, resident MiB", most("VmRSS"), 40)

        _small_transfers(ranks, SMALL_TRANSFERS // 10)
        memory, open_files = most("RssAnon"), descriptors()
        _small_transfers(ranks, SMALL_TRANSFERS)
        report.at_most("200,000 small transfers, growth in MiB", most("RssAnon") - memory, 4)
        report.at_most("200,000 small transfers, growth in descriptors", descriptors() - open_files, 0)

        job, peak = Job(lab, cluster, "--both-ways", size=4 * TENSOR), 0.0
        job.begin(turns)
        while not job.ended():
            peak = max(peak, most("RssAnon"))
            time.sleep(_POLL)
        job.end()
        report.at_most("1 GiB both ways, the daemon's anonymous MiB", peak, 256)
        report.at_most("1 GiB both ways, a client's staging MiB", _mebibytes(job.ranks[0].pid, "RssShmem"), 128)
