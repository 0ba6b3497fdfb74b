"""CUDA tensors of every form arrive exactly, through p2pd's own API."""

import pytest
import torch
from gpus import TIMEOUT, await_peer, connected, keep_stream_busy, run, side_stream, tell_peer

pytestmark = pytest.mark.slow

# With no memory that may be pinned, the copies are from pageable memory.
both_kinds_of_memory = pytest.mark.parametrize("variables", [{}, {"P2PD_PINNED_MIB": "0"}], ids=["pinned", "pageable"])


def samples(device):
    """Return the same tensors on every rank."""
    numbers = torch.randn(1031, 2053, generator=torch.Generator().manual_seed(0)).to(device)
    return {
        "whole": numbers,
        "transposed": numbers.clone().T,
        "every third": numbers.clone()[1::3, 5::3],
        "unaligned": numbers.mul(20).to(torch.int8).flatten()[3:],
        "channels last": numbers[:24, :35].reshape(2, 3, 4, 35).contiguous(memory_format=torch.channels_last),
        "bfloat16": numbers.bfloat16(),
        "complex": torch.complex(numbers[0], numbers[1]),
        "bool": numbers > 0,
        "scalar": numbers[0, 0].clone(),
        "empty": numbers[:0].clone(),
        "on the CPU": numbers[7].cpu().clone(),
    }


def blanks(device):
    """Return tensors with the samples' strides."""
    return {name: tensor.zero_() for name, tensor in samples(device).items()}


def assert_equal(actual, expected):
    torch.testing.assert_close(dict(actual), expected, rtol=0, atol=0, check_device=False)


def exchanging(rank, device):
    with connected(rank) as (_, group), side_stream():
        expected = samples(device)
        if rank:
            late = blanks(device)
            keep_stream_busy()
            for name, tensor in late.items():
                tensor.copy_(expected[name])
            for message in (late, late, late, *late.values(), expected["whole"][0].expand(3, -1)):
                group.send(message, 0, timeout=TIMEOUT)
            return

        assert_equal(group.recv(1, out=blanks(device), timeout=TIMEOUT), expected)
        for place in (device, torch.device("cpu")):
            made = group.recv(1, device=place, timeout=TIMEOUT)
            assert {tensor.device for tensor in made.values()} == {place}
            assert_equal(made, expected)
        assert_equal({name: group.recv(1, out=out, timeout=TIMEOUT) for name, out in blanks(device).items()}, expected)

        # The elements between those of a strided tensor stay as they were.
        whole = torch.zeros(3, 2053, 2, device=device)
        group.recv(1, out=whole[:, :, 1], timeout=TIMEOUT)
        assert torch.equal(whole[:, :, 1], expected["whole"][0].expand(3, -1))
        assert not whole[:, :, 0].any()


@both_kinds_of_memory
def test_strided_tensors_and_dicts_arrive_exactly(nodes, variables):
    run(nodes, exchanging, variables=variables)


def syncing_weights(rank, device):
    with connected(rank) as (daemon, group), side_stream():
        expected, weights = samples(device), blanks(device)
        if rank == 0:
            keep_stream_busy()
            for name, tensor in weights.items():
                tensor.copy_(expected[name])
            daemon.publish(group.name, weights, timeout=TIMEOUT)
            weights["whole"].zero_()  # The version must have its own copy by now.
            await_peer()
            return

        daemon.fetch(group.name, out=weights, timeout=TIMEOUT)
        assert_equal(weights, expected)
        for is_lazy in (False, True):
            made = dict(daemon.fetch(group.name, device=device, lazy=is_lazy, timeout=TIMEOUT))
            assert {tensor.device for tensor in made.values()} == {device}
            assert_equal(made, expected)
        tell_peer()


@both_kinds_of_memory
def test_weights_are_published_from_the_gpu_and_fetched_onto_it(nodes, variables):
    run(nodes, syncing_weights, variables=variables)


def casting_weights(rank, device):
    def cast(state, dtype):
        return {name: tensor.to(dtype) if tensor.is_floating_point() else tensor for name, tensor in state.items()}

    with connected(rank) as (daemon, group), side_stream():
        expected, weights = samples(device), blanks(device)
        if rank == 0:
            keep_stream_busy()
            for name, tensor in weights.items():
                tensor.copy_(expected[name])
            daemon.publish(group.name, weights, dtype=torch.bfloat16, timeout=TIMEOUT)
            await_peer()
            return

        keep_stream_busy()
        daemon.fetch(group.name, out=weights, cast=True, timeout=TIMEOUT)
        assert_equal(cast(weights, torch.float32), cast(cast(expected, torch.bfloat16), torch.float32))
        tell_peer()


def test_weights_are_cast_as_they_leave_the_gpu_and_as_they_come(nodes):
    run(nodes, casting_weights)
