"""What is published to a job's own daemons, and workers outside that job."""

import os
import re

import pytest
import torch.distributed as dist
from torch_ranks import run

import p2pd
import p2pd.torch
from p2pd import _store


def publish_and_look_from_outside(_rank, log, outside):
    own = p2pd.torch.daemon()
    for step in range(2):
        own.publish("m", {"w": bytes([step])})
    with pytest.raises(p2pd.TimeoutError, match=r"this daemon is a job's own.*p2pd serve"):
        own.fetch("of another job", timeout=0.5)
    (socket,) = re.findall(r"went to the job's own daemons.*p2pd serve.*socket=(\S+)", log.read_text())

    with pytest.raises(p2pd.DaemonError, match=f"runs its own daemon, at .*{socket}.*P2PD_SOCKET"):
        p2pd.connect()
    with p2pd.connect(outside) as worker, pytest.raises(p2pd.TimeoutError, match=f"own daemon, at .*{socket}"):
        worker.fetch("m", timeout=0.5)
    with p2pd.connect(socket) as worker:  # as they advise
        return worker.fetch("m")["w"]


def with_log(rank, init_method, log, outside):
    os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT), 2)
    dist.init_process_group("p2pd", init_method, rank=rank, world_size=1)
    return publish_and_look_from_outside(rank, log, outside)


def test_both_ends_say_why_a_worker_outside_the_job_finds_nothing(bare, nodes, tmp_path):
    assert run([bare], with_log, tmp_path / "log", nodes[0].socket, backend=None) == [b"\1"]


def test_a_fetch_that_waits_long_for_an_unknown_name_says_so_once(nodes, monkeypatch, caplog):
    monkeypatch.setattr(_store, "_SLOW", 0.05)
    monkeypatch.setattr(p2pd._weights, "_wait_explained", type(p2pd._weights._wait_explained)())
    worker = nodes[1].connect()
    for _ in range(2):
        with pytest.raises(p2pd.TimeoutError, match=r"own daemon.*p2pd serve"):
            worker.fetch("unknown", timeout=1)
    (message,) = caplog.messages
    assert re.search("fetch 'unknown' is still waiting: no node holds.*own daemon", message)
