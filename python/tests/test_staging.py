"""Staging grows with what is in flight."""

import random

import numpy as np
from harness import RINGS, form, memory_of

MIB = 1 << 20


def test_messages_that_follow_each_other_share_their_pages(site):
    nodes = site.pair()
    a, b = form("job", *nodes)
    for number in range(60):
        sending = a.isend(sent := np.full(MIB, number, np.uint8), 1)
        assert np.array_equal(b.recv(0), sent)
        sending.result()
    assert [memory_of(node.process, "RssShmem") for node in nodes] == [MIB + RINGS] * 2


def test_it_keeps_up_with_messages_that_overlap_and_end_in_any_order(site):
    nodes = site.pair()
    a, b = form("job", *nodes)
    rng, unreceived = random.Random(1), {}
    for tag in range(120):
        sent = np.random.default_rng(tag).bytes(rng.randrange(33 << 10, 2 * MIB))
        unreceived[tag] = sent, a.isend(sent, 1, tag)
        receiving = {
            tag: b.irecv(0, tag, timeout=20) for tag in rng.sample(list(unreceived), rng.randint(0, len(unreceived)))
        }
        for received, future in receiving.items():
            expected, sending = unreceived.pop(received)
            assert future.result() == expected
            sending.result()
    assert all(2 * MIB < memory_of(node.process, "RssShmem") < 48 * MIB for node in nodes)
