"""A DDP job whose trainers and daemons are all stopped for longer than the grace."""

import os
import signal
import time

import pytest
import torch
import torch.distributed as dist
from harness import until
from test_torch_placement import on_a_host
from test_torch_restarts import train
from torch_ranks import Job, daemon_pid, on

from netlab import Lab

GRACE = 2
PAUSE = GRACE + 1


def train_twice(rank, init_method, folder):
    dist.init_process_group("p2pd", init_method, rank=rank, world_size=2)

    def disturbed(steps):
        if steps == 5:
            (folder / f"daemon-{daemon_pid()}").touch()
        dist.broadcast(over := torch.tensor([(folder / "calm").exists()]), 0)
        return not over

    steps, first = train(rank, disturbed)
    return first, train(rank, lambda done: done < steps)[1]


def train_through_a_pause(variables, folder, *body):
    job = Job(variables, *body, folder, backend=None)
    try:
        until(lambda: len(list(folder.glob("daemon-*"))) == 2, "training to begin")
        daemons = [int(mark.name.removeprefix("daemon-")) for mark in folder.glob("daemon-*")]
        everyone = [*daemons, *(process.pid for process in job.processes)]
        for pid in everyone:
            os.kill(pid, signal.SIGSTOP)
            time.sleep(0.1)  # so that those who are left wait for it
        time.sleep(PAUSE)
        for pid in reversed(everyone):
            os.kill(pid, signal.SIGCONT)
            time.sleep(0.1)
    finally:
        (folder / "calm").touch()
        results = job.results()
    assert len({digest for digests in results for digest in digests}) == 1


@pytest.mark.slow
def test_ddp_has_the_same_bits_with_deployed_daemons(site):
    train_through_a_pause(on(*site.pair(f"--grace={GRACE}s")), site.folder, train_twice)


@pytest.mark.usefixtures("namespaces", "bare")
def test_ddp_has_the_same_bits_with_its_own_daemons(binary, tmp_path):
    with Lab("open", binary) as lab:
        shared = {"P2PD_BINARY": str(binary), "P2PD_GRACE": f"{GRACE}s"}
        variables = [shared | {"HOST": f"{lab.name}-{host}"} for host in (1, 2)]
        train_through_a_pause(variables, tmp_path, on_a_host, train_twice)
