"""Compression under every kind of transfer, through real daemons."""

import filecmp
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import safetensors.torch
import torch
from harness import form, form_over, until

import p2pd
from netlab import Cluster, Lab


def weights(seed, count=3 << 20):
    return (torch.randn(count, generator=torch.Generator().manual_seed(seed)) * 0.02).bfloat16()


def bits(tensor):
    return tensor.view(torch.uint8).numpy().tobytes()


def saved(node):
    return node.status()["compression"]["saved_bytes"]


@pytest.mark.parametrize("flag", ["--encrypt=false", "--transport=quic"])
def test_sends_files_and_collectives_shrink_and_stay_exact(site, tmp_path, flag):
    a, b = site.pair("--compress=on", flag)
    ranks = form("job", a, b)
    every_pattern = torch.arange(-(2**15), 2**15).to(torch.int16).view(torch.bfloat16)
    tensors = {"odd": torch.ones(3, dtype=torch.uint8), "w": weights(0), "nans": every_pattern, "f": weights(1).float()}

    def send():
        sending = ranks[0].isend(tensors, 1)
        assert {k: bits(v) for k, v in ranks[1].recv(0).items()} == {k: bits(v) for k, v in tensors.items()}
        sending.result()

    def send_a_file():
        safetensors.torch.save_file(tensors, tmp_path / "sent.safetensors")
        receiving = b.cli("recv", tmp_path / "copy", "--from=a")
        a.run("send", tmp_path / "sent.safetensors", "--to=b")
        assert receiving.wait() == 0
        assert filecmp.cmp(tmp_path / "sent.safetensors", tmp_path / "copy", shallow=False)

    def all_reduce():
        addends = [weights(2), weights(3)]
        total = addends[0] + addends[1]
        with ThreadPoolExecutor() as pool:
            list(pool.map(lambda rank, tensor: rank.all_reduce(tensor), ranks, addends))
        assert bits(addends[0]) == bits(addends[1]) == bits(total)

    for transfer in (send, send_a_file, all_reduce):
        before = saved(a)
        transfer()
        assert saved(a) - before > 0.2 * tensors["w"].nbytes, transfer.__name__


@pytest.mark.slow  # auto needs idle processors, which other tests leave none of
def test_auto_stays_off_for_short_bursts_on_a_fast_wire(site):
    a, b = site.pair()
    ranks, tensor = form("job", a, b), weights(0, 1 << 19)
    with ThreadPoolExecutor() as pool:
        for _ in range(300):
            list(pool.map(lambda rank: rank.all_reduce(tensor.clone()), ranks))
            time.sleep(0.005)  # a trainer's own work, in which the processors look spare
    assert a.status()["compression"]["original_bytes"] < 0.05 * 300 * tensor.nbytes


@pytest.mark.slow
@pytest.mark.usefixtures("namespaces")
def test_auto_starts_on_a_slow_wire_unless_the_receiver_is_off(binary):
    tensor = weights(0, 16 << 20)
    with Lab("open", binary, hosts=3) as lab:
        lab.limit("500mbit")
        cluster = Cluster(lab)
        for host, mode in enumerate(("auto", "auto", "off"), 1):
            cluster.serve(host, f"--join=198.18.1.1:{cluster.gossip_port}", f"--compress={mode}")
        cluster.await_members()
        ranks = form_over("job", [p2pd.connect(cluster.socket(host)) for host in cluster.daemons])

        def share_on_the_wire(rank):
            before, sending = lab.sent_bytes(1), ranks[0].isend(tensor, rank)
            assert bits(ranks[rank].recv(0)) == bits(tensor)
            sending.result()
            return (lab.sent_bytes(1) - before) / tensor.nbytes

        until(lambda: share_on_the_wire(1) < 0.75, "compression to start")
        assert min(share_on_the_wire(2) for _ in range(3)) >= 1
