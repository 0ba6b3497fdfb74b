"""`publish(dtype=)` and `fetch(cast=True)`."""

import array
import signal
import warnings

import ml_dtypes
import numpy as np
import pytest
import torch
from test_weights import HOOKED, same, tied

import p2pd
from p2pd import _cast, _native


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(_cast, "BLOCK_SIZE", 4096)


def samples():
    torch.manual_seed(0)
    edges = [0.0, -0.0, 1e-40, 65520.0, 1.00390625, 1.01171875, 3.4e38, float("inf")]
    return {
        "edges": torch.tensor(edges),
        "rows": torch.randn(70, 50, requires_grad=True),
        "count": torch.tensor(2**40 + 1),
        "long rows": torch.randn(2, 3, 2500, dtype=torch.float64),
        "turned": torch.randn(90, 70).T,
        "mask": torch.tensor([True, False, True]),
        "half": torch.randn(3).half(),
        "scalar": torch.tensor(0.1),
        "empty": torch.empty(0, 2),
        "complex": torch.randn(2, dtype=torch.complex64),
    }


def cast(state, dtype):
    return {name: (t.to(dtype) if t.is_floating_point() else t).detach() for name, t in state.items()}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64, torch.float8_e4m3fn])
def test_a_cast_on_either_side_gives_the_bits_of_torch(ends, small_blocks, dtype):
    trainer, worker = ends
    source = samples()
    expected = cast(source, dtype)
    trainer.publish("m", source, dtype=dtype)
    assert same(worker.fetch("m"), expected)

    trainer.publish("m", source)
    with torch.inference_mode():
        out = {name: torch.zeros_like(tensor) for name, tensor in expected.items()}
    out["rows"] = torch.zeros(70, 50, dtype=dtype, requires_grad=True)
    assert not out["turned"].is_contiguous()
    worker.fetch("m", out=out, cast=True)
    assert same(cast(out, dtype), expected)


def test_numpy_arrays_and_buffers_are_cast_too(ends, small_blocks):
    trainer, worker = ends
    turned = np.random.default_rng(0).normal(size=(70, 90)).T
    source = {"turned": turned, "huge": np.float32(1e30), "buffer": array.array("f", [0.1]), "bytes": b"abc"}
    for dtype, expected in [(np.float16, np.float16), ("bfloat16", ml_dtypes.bfloat16), (torch.float32, np.float32)]:
        trainer.publish("m", source, dtype=dtype)
        got = worker.fetch("m")
        assert got["turned"].tobytes() == turned.astype(expected).tobytes()
        assert (np.asarray(got["buffer"]).dtype, got["bytes"]) == (expected, b"abc")

    out = {"turned": torch.zeros(90, 70).bfloat16(), "huge": np.zeros((), np.float16), "buffer": array.array("d", [0])}
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        worker.fetch("m", out=out | {"bytes": bytearray(3)}, cast=True)
    assert torch.equal(out["turned"], torch.tensor(turned).float().bfloat16())
    assert (out["huge"], out["buffer"][0]) == (np.inf, np.float32(0.1))


def test_tied_weights_stay_tied(ends):
    trainer, worker = ends
    source = tied(1)
    trainer.publish("m", source, dtype=torch.bfloat16)
    assert trainer.versions("m")[0]["bytes"] < 0.51 * source[0].weight.nbytes
    for dtype in (torch.bfloat16, torch.float32):
        live = tied(2).to(dtype)
        worker.fetch("m", out=live, cast=True)
        assert same(live.state_dict(), cast(cast(source.state_dict(), torch.bfloat16), dtype))


def test_what_cannot_be_cast_is_refused_before_anything_is_written(ends):
    trainer, worker = ends
    trainer.publish("m", {"a": torch.ones(2), "b": torch.ones(2)})
    a = torch.zeros(2).half()
    for b, options, words in [
        (a.clone(), {}, "expects float16.*give cast=True"),
        (torch.zeros(2, dtype=torch.int32), {"cast": True}, "only floating dtypes are cast"),
        (torch.zeros(3).half(), {"cast": True}, r"expects float16 \[3\] \(6 bytes\)$"),
    ]:
        with pytest.raises(p2pd.MismatchError, match=words):
            worker.fetch("m", out={"a": a, "b": b}, **options)
    assert not a.any()

    for dtype in (torch.int8, "complex64", "bf16", 3):
        with pytest.raises(p2pd.InvalidError, match="dtype"):
            trainer.publish("m", {"a": a}, dtype=dtype)
    with pytest.raises(p2pd.InvalidError, match="need out="):
        worker.fetch("m", cast=True)


def test_a_cast_makes_no_whole_copy_and_no_signal_finds_it_half_done(nodes):
    worker = nodes[0].trainer("""
        import signal, tracemalloc, numpy as np
        daemon, seen = p2pd.connect(), set()
        source, out = np.ones(12 << 20), np.zeros(12 << 20, np.float64)
        tracemalloc.start()
        daemon.publish("storm", {"w": source}, dtype=np.float32)
        signal.signal(signal.SIGALRM, lambda *_: seen.add((int(out[0]), int(out[-1]))))
        signal.setitimer(signal.ITIMER_REAL, 1e-4, 1e-3)
        daemon.fetch("storm", out={"w": out}, cast=True)
        signal.setitimer(signal.ITIMER_REAL, 0)
        daemon.delete("storm")
        print(sorted(seen), tracemalloc.get_traced_memory()[1] < 26 << 20)
    """)
    assert worker.communicate()[0] == "[(0, 0), (1, 1)] True\n"


def interrupt_third_read(monkeypatch, interruption):
    """Do something between two blocks of a cast."""
    real, numbers = _native.store_read, []

    def store_read(client, number, *arguments):
        numbers.append(number)
        if len(numbers) == 3:
            interruption()
        return real(client, number, *arguments)

    monkeypatch.setattr(_native, "store_read", store_read)


def test_a_cast_goes_on_after_a_restart_and_says_so_if_it_cannot(site, small_blocks, monkeypatch):
    a, b = site.pair()
    source, out = np.arange(5000.0), np.zeros(5000, np.float32)
    a.connect().publish("m", {"w": source})
    worker = b.connect()
    interrupt_third_read(monkeypatch, lambda: b.restart(signal.SIGKILL))
    worker.fetch("m", out={"w": out}, cast=True)
    assert np.array_equal(out, source)

    interrupt_third_read(monkeypatch, worker._channel.abort)
    with pytest.raises(p2pd.AbortedError, match="out may hold parts"):
        worker.fetch("m", out={"w": out}, cast=True)


def test_a_cast_goes_together_with_tensors_on_a_gpu(nodes):
    worker = nodes[0].trainer(f"""
        {HOOKED}; from standin import on_gpu; import numpy as np
        daemon, ramp = p2pd.connect(), np.arange(2000)
        daemon.publish("gpu", dict(a=on_gpu(ramp), b=ramp / 1, c=on_gpu(-ramp)), dtype="float16")
        a, b, c = np.zeros(2000, int), np.zeros(2000), np.zeros(2000, int)
        daemon.fetch("gpu", out=dict(a=on_gpu(a), b=b, c=on_gpu(c)), cast=True)
        daemon.delete("gpu")
        print(all(np.array_equal(each, ramp) for each in (a, b, -c)))
    """)
    assert worker.communicate()[0] == "True\n"
