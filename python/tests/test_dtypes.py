"""Every dtype that safetensors writes, on every way between files and tensors."""

import pytest
import safetensors
import safetensors.torch
import torch


def can_be_saved(dtype):
    try:
        safetensors.TensorSpec(dtype=str(dtype).removeprefix("torch."), shape=[0], data_ptr=0, data_len=0)
    except safetensors.SafetensorError:
        return False
    return True


@pytest.fixture(scope="module")
def tensors():
    """The library is asked which dtypes it has, so that one that it adds fails here."""
    dtypes = {d for d in vars(torch).values() if isinstance(d, torch.dtype) and can_be_saved(d)}
    assert {torch.float4_e2m1fn_x2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz, torch.float8_e8m0fnu} < dtypes
    generator = torch.Generator().manual_seed(1)
    made = {}
    for dtype in sorted(dtypes, key=str):
        for rows in (3, 0):
            top = 2 if dtype is torch.bool else 256
            raw = torch.randint(top, (rows, 5 * dtype.itemsize), dtype=torch.uint8, generator=generator)
            made[f"{dtype}.{rows}"] = raw.view(dtype)
    return made


def contents(tensors):
    return {name: (t.dtype, t.shape, t.view(torch.uint8).tolist()) for name, t in tensors.items()}


def blank(tensors):
    return {name: torch.zeros_like(t.view(torch.uint8)).view(t.dtype) for name, t in tensors.items()}


def test_from_python_to_a_file(nodes, tensors, tmp_path):
    with nodes[0].connect() as trainer:
        trainer.publish("to-file", tensors)
    nodes[1].run("fetch", "to-file", tmp_path)
    assert contents(safetensors.torch.load_file(tmp_path / "model.safetensors")) == contents(tensors)


def test_from_a_file_to_python_and_to_another_file(nodes, tensors, tmp_path):
    safetensors.torch.save_file(tensors, tmp_path / "all.safetensors")
    nodes[0].run("publish", "from-file", tmp_path / "all.safetensors")
    with nodes[1].connect() as worker:
        assert contents(worker.fetch("from-file")) == contents(tensors)
        out = blank(tensors)
        worker.fetch("from-file", out=out)
        assert contents(out) == contents(tensors)
    nodes[1].run("fetch", "from-file", tmp_path / "keys.safetensors", *(f"--tensor={name}" for name in tensors))
    assert contents(safetensors.torch.load_file(tmp_path / "keys.safetensors")) == contents(tensors)


def test_from_a_file_to_a_file(nodes, tensors, tmp_path):
    safetensors.torch.save_file(tensors, tmp_path / "sent.safetensors")
    sender = nodes[0].cli("send", tmp_path / "sent.safetensors", "--to=b")
    assert f"{len(tensors)} tensors" in nodes[1].run("recv", tmp_path / "copy", "--from=a")
    assert sender.wait() == 0
    assert (tmp_path / "copy").read_bytes() == (tmp_path / "sent.safetensors").read_bytes()


def test_from_rank_to_rank_with_any_strides(ranks, tensors):
    sending = ranks[0].isend({name: t.T for name, t in tensors.items()}, 1)
    transposed = ranks[1].recv(0)
    sending.result()
    out = blank(tensors)
    sending = ranks[0].isend(transposed, 1)
    ranks[1].recv(0, out={name: t.T for name, t in out.items()})
    sending.result()
    assert contents(out) == contents(tensors)
