"""Hides p2pd's own tensor operations from the caller's PyTorch modes. Importing this imports PyTorch.

Copies run on whichever thread is waiting, and their number depends on timing. A mode that saw them could record or
replace them: selective activation checkpointing would replay them in backward, in place of the model's operations.
"""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch

P = ParamSpec("P")
T = TypeVar("T")


def unobserved(function: Callable[P, T]) -> Callable[P, T]:
    """Run the function with no dispatch mode or function mode."""

    @functools.wraps(function)
    def call(*args: P.args, **named: P.kwargs) -> T:
        if not (torch._C._len_torch_dispatch_stack() or torch._C._len_torch_function_stack()):
            return function(*args, **named)
        with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
            return function(*args, **named)

    return call
