"""Versions of as many tensors as mixture-of-experts models have."""

import numpy as np
import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard
from torch_ranks import on, run

import p2pd


def names(count):
    return [f"model.layers.{i // 128}.mlp.experts.{i % 128}.gate_proj.weight" for i in range(count)]


@pytest.mark.parametrize(("count", "room"), [(45_000, "1GiB"), pytest.param(500_000, "3GiB", marks=pytest.mark.slow)])
def test_every_way_to_fetch_takes_them(site, count, room):
    trainer, worker = (node.connect() for node in site.pair(f"--store-limit={room}"))
    keys, values = names(count), np.arange(2 * count).reshape(count, 2)
    trainer.publish("m", dict(zip(keys, values, strict=True)), metadata={"step": 1})

    filled = np.zeros_like(values)
    weights = worker.fetch("m", out=dict(zip(keys, filled, strict=True)))
    assert np.array_equal(filled, values)
    assert weights.metadata == {"step": 1}
    assert np.array_equal(list(worker.fetch("m", keys=keys[:0:-1]).values()), values[:0:-1])
    with worker.fetch("m", lazy=True) as lazy:
        assert list(lazy) == keys
        assert np.array_equal(lazy[keys[-1]], values[-1])


def publish_and_refill(rank, count):
    mesh, keys = init_device_mesh("cpu", (2,)), names(count)

    def shards(rows):
        return {key: DTensor.from_local(row, mesh, [Shard(0)]) for key, row in zip(keys, rows, strict=True)}

    own = torch.arange(2 * count).view(count, 2)[:, rank : rank + 1].contiguous()
    filled = torch.zeros_like(own)
    with p2pd.connect() as daemon:
        daemon.publish("sharded", shards(own))
        daemon.fetch("sharded", out=shards(filled))
    return torch.equal(filled, own)


@pytest.mark.slow
def test_they_may_be_sharded(nodes):
    count = 36_096
    assert run(on(*nodes), publish_and_refill, count) == [True, True]
    assert torch.equal(torch.cat(list(nodes[0].connect().fetch("sharded").values())), torch.arange(2 * count))
