"""PyTorch's tensors as storage, and back. Importing this imports PyTorch."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from .._errors import InvalidError
from .._modes import unobserved


@unobserved
def readable(tensor: torch.Tensor) -> np.ndarray[Any, Any]:
    try:
        if tensor.dtype is torch.bfloat16:
            tensor = tensor.view(torch.uint16)
        is_plain = tensor.is_cpu and not (tensor.requires_grad or tensor.is_conj() or tensor.is_neg())
        return tensor.numpy(force=not is_plain)
    except (RuntimeError, TypeError) as error:
        raise InvalidError(f"the tensor must be dense and hold its own data: {error}") from None


@unobserved
def writable(tensor: torch.Tensor, finishers: list[Callable[[], object]]) -> np.ndarray[Any, Any]:
    if tensor.is_conj() or tensor.is_neg():
        raise InvalidError("a conjugated or negated view cannot be filled")
    if not tensor.is_inference():
        torch.autograd.graph.increment_version(tensor)  # so that autograd refuses a value that it had saved
    if not tensor.is_cuda:
        if not tensor.is_cpu:
            raise InvalidError(f"a tensor must be on the CPU or on a CUDA device, not on {tensor.device}")
        return readable(tensor)

    staged = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
    stream = torch.cuda.current_stream(tensor.device)

    def copy_to_gpu() -> None:
        # This runs on the store's thread, but must follow the caller's kernels that still read the old values.
        with torch.cuda.stream(stream), torch.inference_mode():
            tensor.copy_(staged)

    finishers.append(copy_to_gpu)
    return readable(staged)


@unobserved
def present(storage: np.ndarray[Any, Any], dtype: str) -> torch.Tensor:
    tensor = torch.from_numpy(storage)
    return tensor.view(torch.bfloat16) if dtype == "bfloat16" else tensor
