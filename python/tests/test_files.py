"""`p2pd send` and `p2pd recv` with a real model, a full disk and a terminal."""

import filecmp
import hashlib
import os
import pty
import signal
import subprocess
import time
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
import safetensors.numpy
from harness import freeze, missing, until


@pytest.fixture(scope="session")
def model():
    try:
        return Path(huggingface_hub.hf_hub_download("sentence-transformers/all-MiniLM-L6-v2", "model.safetensors"))
    except OSError as error:
        missing(f"the model cannot be downloaded: {error}")


@pytest.mark.parametrize("transport", ["tcp", "quic", "tcp,quic"])
def test_a_published_model_arrives_with_the_same_hash(site, model, tmp_path, transport):
    a, b = site.pair(f"--transport={transport}")
    ends = [a.cli("send", model, "--to=b"), b.cli("recv", tmp_path, "--from=a")]
    for end in ends:
        assert "1 file, 104 tensors" in end.communicate()[0]
    assert os.listdir(tmp_path) == ["model.safetensors"]
    assert len({hashlib.sha256(path.read_bytes()).digest() for path in (model, tmp_path / model.name)}) == 1
    used = {link["transport"] for link in a.status()["links"] if link["role"] == "out" and link["sent_bytes"]}
    assert used == set(transport.split(","))


@pytest.mark.usefixtures("namespaces")
def test_a_full_disk_is_named_at_both_ends_and_the_old_file_stays(nodes, tmp_path):
    (tmp_path / "big").write_bytes(bytes(2 << 20))
    (disk := tmp_path / "disk").mkdir()
    script = (
        f'mount -t tmpfs -o size=1m none {disk}; cd {disk}; echo old >big; "$@"; code=$?; ls -A; cat big; exit $code'
    )
    receiver = nodes[1].cli("recv", "big", "--from=a", wrap=["unshare", "--mount", "sh", "-c", script, "sh"])
    sender = nodes[0].cli("send", tmp_path / "big", "--to=b")
    outputs = [end.communicate() for end in (receiver, sender)]
    assert (outputs[0][0], receiver.returncode, sender.returncode) == ("big\nold\n", 1, 1)
    for _, error in outputs:
        assert error.endswith("writing big: no space left on device\n")
        assert error.count("\n") == 1


def test_a_long_transfer_shows_a_bar_on_a_terminal_and_no_file_until_it_is_whole(nodes, tmp_path):
    with (tmp_path / "big").open("wb") as file:
        file.truncate(300 << 20)
    screen, terminal = pty.openpty()
    site = nodes[0].site
    receiver = site.spawn(
        [site.binary, "recv", tmp_path / "copy", "--from=a"], nodes[1], stdout=subprocess.DEVNULL, stderr=terminal
    )
    os.close(terminal)
    sender = nodes[0].cli("send", tmp_path / "big", "--to=b")
    freeze(sender)

    def has_begun():
        """The sender runs only in short bursts, so that it cannot finish between two looks."""
        sender.send_signal(signal.SIGCONT)
        time.sleep(0.005)
        freeze(sender)
        return any("have arrived" in str(g) and ": 0 of" not in str(g) for g in nodes[1].status()["groups"])

    until(has_begun, "some bytes")
    with pytest.raises(subprocess.TimeoutExpired):
        receiver.wait(0.5)
    assert not (tmp_path / "copy").exists()
    sender.send_signal(signal.SIGCONT)
    assert (receiver.wait(), sender.communicate()[1]) == (0, "")
    assert b"/300 MiB" in os.read(screen, 1 << 16)
    os.close(screen)


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_a_folder_with_half_a_million_tensors_arrives_every_way(nodes, tmp_path):
    a, b = nodes
    names = [f"model.layers.{i // 128}.mlp.experts.{i % 128}.gate_proj.weight" for i in range(500_000)]
    values = np.arange(len(names), dtype=np.int32)
    (tmp_path / "source").mkdir()
    original = tmp_path / "source/model.safetensors"
    safetensors.numpy.save_file(dict(zip(names, values[:, None], strict=True)), original)

    a.run("publish", "experts", original.parent)
    b.run("fetch", "experts", tmp_path / "fetched")
    sender = a.cli("send", original.parent, "--to=b")
    b.run("recv", tmp_path / "received", "--from=a")
    assert "500000 tensors" in sender.communicate()[0].replace(",", "")
    for copy in ("fetched", "received"):
        assert filecmp.cmp(original, tmp_path / copy / original.name, shallow=False)
    with b.connect() as worker:
        assert worker.fetch("experts", keys=names[-1:])[names[-1]].tolist() == [499_999]
