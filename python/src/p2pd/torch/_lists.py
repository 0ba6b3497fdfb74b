"""Calls in which each rank has several tensors, as Gloo's all-reduce, broadcast and all-gather allow."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .._errors import InvalidError

_COMBINE: dict[str | None, Callable[[Tensor, Tensor], Tensor]] = {
    "sum": torch.add,
    "prod": torch.mul,
    "min": torch.minimum,
    "max": torch.maximum,
    "band": torch.bitwise_and,
    "bor": torch.bitwise_or,
    "bxor": torch.bitwise_xor,
}


def replicate(outputs: Sequence[Sequence[Tensor]]) -> None:
    """Copy the first list of outputs, which the collective has written, into the others. It runs on a helper thread."""
    with torch.inference_mode():  # they may have been made in that mode
        for replicas in outputs[1:]:
            for replica, original in zip(replicas, outputs[0], strict=True):
                replica.copy_(original)
    await_copies([tensor for replicas in outputs for tensor in replicas])


def await_copies(tensors: Sequence[Tensor]) -> None:
    for device in {tensor.device for tensor in tensors if tensor.is_cuda}:
        torch.cuda.current_stream(device).synchronize()


def check_alike(tensors: Sequence[Tensor]) -> None:
    if len({(tensor.dtype, tensor.shape) for tensor in tensors}) != 1:
        raise InvalidError("a rank needs one tensor, or several of one dtype and shape")


def combined(tensors: Sequence[Tensor], op: str | None) -> Tensor:
    """Reduce one rank's tensors. An average is that of their sums over the ranks, as on Gloo."""
    check_alike(tensors)
    combine = _COMBINE.get(op, torch.add)
    total = tensors[0]
    for tensor in tensors[1:]:
        total = combine(total, tensor)
    return total
