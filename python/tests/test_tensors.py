"""Any dense array moves bit for bit."""

import array
import math
import random
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
import torch
from harness import form, memory_of, until

import p2pd

TORCH_DTYPES = "bool uint8 int16 uint32 int64 float16 bfloat16 float32 float64 complex32 complex64 complex128"
TORCH_DTYPES += " float8_e4m3fn float8_e5m2"
NUMPY_DTYPES = [
    *["bool", "int8", "uint64", "float16", "float32", "longdouble", "complex128", ">f4", "datetime64[ns]", "S7", "U3"],
    ml_dtypes.bfloat16,
    ml_dtypes.float8_e4m3fn,
    [("id", "<i2"), ("at", "<f8", (3,)), ("inner", [("flag", "u1")])],
]
SHAPES = [(), (0,), (3, 0, 2), (5,), (301, 1009)]
pytestmark = pytest.mark.filterwarnings("ignore:ComplexHalf")


def noise(size, seed=0):
    return np.random.default_rng(seed).integers(0, 256, size, dtype=np.uint8)


def random_array(shape, dtype):
    """Every bit pattern, NaN payloads and booleans other than 0 and 1 included."""
    if isinstance(dtype, torch.dtype):
        raw = torch.from_numpy(noise((math.prod(shape) + 1) * dtype.itemsize))
        return raw.view(dtype)[1:].reshape(shape)
    return np.ndarray(shape, dtype, noise(math.prod(shape) * np.dtype(dtype).itemsize + 1))


def bits(x):
    if isinstance(x, torch.Tensor):
        x = torch.view_as_real(x) if x.is_complex() else x
        x = x.detach().view(getattr(torch, f"int{8 * x.itemsize}")).numpy()
    return x.view(f"V{x.itemsize}").tobytes()


def cross(ranks, x, **options):
    sending = ranks[0].isend(x, 1)
    y = ranks[1].recv(0, **options)
    sending.result()
    return y


@pytest.mark.parametrize("dtype", [getattr(torch, name) for name in TORCH_DTYPES.split()] + NUMPY_DTYPES, ids=str)
def test_every_dtype_and_shape_arrives_as_the_same_kind_of_array(ranks, dtype):
    for shape in SHAPES:
        x = random_array(shape, dtype)
        for source in (x, x.T) if len(shape) == 2 else (x,):
            y = cross(ranks, source)
            assert (type(y), y.dtype, y.shape) == (type(source), source.dtype, source.shape)
            assert bits(y) == bits(source)
    assert cross(ranks, x[::-1].copy() if isinstance(x, np.ndarray) else x, out=y.T).shape == x.shape
    assert bits(y.T) == bits(x[::-1] if isinstance(x, np.ndarray) else x)


def random_view(rng, base, shape):
    """Return a view of that shape with shuffled axes and gaps."""
    order = rng.sample(range(len(shape)), len(shape))
    steps = [rng.choice([1, 2] if isinstance(base, torch.Tensor) else [1, 2, -1]) for _ in shape]
    outer = [shape[axis] * abs(step) for axis, step in zip(order, steps, strict=True)]
    view = base[: math.prod(outer)].reshape(outer)[tuple(slice(None, None, step) for step in steps)]
    axes = [order.index(axis) for axis in range(len(shape))]
    return view.permute(axes) if isinstance(view, torch.Tensor) else view.transpose(axes)


@pytest.mark.parametrize("seed", range(12))
def test_any_strides_as_source_and_destination(ranks, seed):
    rng = random.Random(seed)
    shape = rng.choice([(70001,), (257, 311), (37, 41, 43), (3, 5, 7, 1009)])
    dtype = rng.choice(["int8", "float32", "complex128"])
    source, target = (
        random_array((16 * math.prod(shape),), rng.choice([dtype, getattr(torch, dtype)])) for _ in range(2)
    )
    x = random_view(rng, source[7:] if len(shape) < 4 else source, shape)
    expected = np.asarray(target).copy()
    state = rng.getstate()
    out = random_view(rng, target, shape)
    rng.setstate(state)
    mirror = random_view(rng, torch.from_numpy(expected) if isinstance(target, torch.Tensor) else expected, shape)
    np.asarray(mirror).view(f"V{x.itemsize}")[...] = np.asarray(x).view(f"V{x.itemsize}")
    # The odd piece in front makes chunks begin in the middle of elements.
    cross(ranks, {"odd": b"abc", "x": x}, out={"odd": bytearray(3), "x": out})
    assert bits(target) == bits(expected)


def test_buffers_come_back_as_buffers(ranks):
    big = noise(1 << 20).tobytes()
    assert [cross(ranks, x) for x in (b"", b"abc", bytearray(big), memoryview(big)[::3])] == [
        b"",
        b"abc",
        big,
        big[::3],
    ]
    assert cross(ranks, array.array("f", [1.5, 2])).tolist() == [1.5, 2]
    out = array.array("d", [0, 0])
    cross(ranks, np.array([3.0, 4.0]), out=out)
    assert out.tolist() == [3, 4]


def test_tensors_with_history_and_lazy_views_move_their_values(ranks):
    weight = torch.nn.Parameter(torch.randn(200, 300, dtype=torch.complex64))
    for x in (weight, weight.T * 2, weight.conj(), weight[:1].expand(500, 300), np.float32(2.5)):
        assert (cross(ranks, x) == x).all()
    with torch.inference_mode():
        inferred = torch.zeros_like(weight)
    for out in (torch.nn.Parameter(torch.zeros_like(weight)), inferred):
        cross(ranks, weight.T, out=out.T)
        assert torch.equal(out, weight)


def test_autograd_notices_that_a_saved_tensor_was_received_into(ranks):
    saved = torch.ones(3)
    loss = (torch.ones(3, requires_grad=True) * saved).sum()
    cross(ranks, torch.zeros(3), out=saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_state_dict_travels_as_one_message_and_fills_a_model_by_name(ranks):
    def model():
        return torch.nn.Sequential(torch.nn.Linear(300, 400), torch.nn.BatchNorm1d(400))

    sent, other = model().state_dict(), model()
    received = cross(ranks, sent)
    cross(ranks, sent, out=dict(reversed(other.state_dict().items())))
    assert list(received) == list(sent)
    assert all(torch.equal(sent[k], received[k]) and torch.equal(sent[k], other.state_dict()[k]) for k in sent)
    assert cross(ranks, {}) == {}
    assert list(cross(ranks, {'"é\n\ud800': b"", "": b""})) == ['"é\n\ud800', ""]


def test_shared_tensors_need_no_staging_and_their_memory_is_given_back(site):
    a, b = site.pair()
    ranks = form("job", a, b)
    x, y = p2pd.empty((1000, 1000), torch.bfloat16).normal_(), p2pd.empty(2_000_000, "bfloat16")
    cross(ranks, x[10:], out=y[5000:995000])
    assert bits(x[10:]) == bits(y[5000:995000])
    assert (a.shared_regions(), b.shared_regions()) == (1, 1)
    del x, y
    until(lambda: a.shared_regions() + b.shared_regions() == 0, "the daemons to unmap them")


def test_a_tensor_larger_than_4_gib_crosses_in_bounded_memory(site):
    nodes = site.pair("--encrypt=false")
    rows, width = 4100, 1 << 20
    # Each row starts one byte later in the noise, so every row differs and the source takes no memory.
    x = np.lib.stride_tricks.as_strided(noise(rows + width), (rows, width), (1, 1))
    y = cross(form("job", *nodes), x)
    assert y.nbytes > 2**32
    assert all(np.array_equal(x[row], y[row]) for row in range(rows))
    for node in nodes:
        assert memory_of(node.process, "RssShmem") <= 128 << 20
        assert memory_of(node.process, "VmHWM") <= 256 << 20


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        (3.5, "cannot move this float"),
        ({"a": object()}, "'a': cannot move this object"),
        (np.array([None]), "holds pointers"),
        (np.ma.array([1]), "lose its mask"),
        (torch.eye(2).to_sparse(), "dense"),
        (torch.empty(2, device="meta"), "dense"),
    ],
)
def test_what_is_not_a_dense_array_is_refused(ranks, value, cause):
    with pytest.raises(p2pd.InvalidError, match=cause):
        ranks[0].send(value, 1)


def test_a_destination_that_cannot_hold_the_data_is_refused_before_anything_is_consumed(ranks):
    sending = ranks[0].isend(b"ab", 1)
    for options in (
        {"out": b"xx"},
        {"out": np.broadcast_to(np.uint8(0), 2)},
        {"out": torch.zeros(1, dtype=torch.uint8).expand(2)},
        {"out": torch.zeros(4, dtype=torch.uint8).unfold(0, 2, 1)},
        {"device": "nonsense"},
    ):
        with pytest.raises(p2pd.InvalidError):
            ranks[1].recv(0, **options)
    assert (ranks[1].recv(0, device="cpu"), sending.result()) == (b"ab", None)


def test_numpy_and_torch_are_not_imported_until_used(nodes):
    script = f"""
import sys, p2pd
group = p2pd.connect({str(nodes[0].socket)!r}).group("alone", 0, 1)
group.isend(bytes(100_000), 0)
print(len(group.recv(0)), {{"numpy", "torch"}} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "100000 set()\n"
