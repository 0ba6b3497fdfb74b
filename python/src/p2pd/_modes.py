"""Hides p2pd's own tensor operations from the caller's PyTorch modes. Importing this imports PyTorch.

A mode that saw them could record or replace them: selective activation checkpointing would replay them in backward,
in place of the model's operations.
"""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from ._torch_internals import count_dispatch_modes, count_function_modes, no_modes

P = ParamSpec("P")
T = TypeVar("T")


def unobserved(function: Callable[P, T]) -> Callable[P, T]:
    """Run the function with no dispatch mode or function mode."""

    @functools.wraps(function)
    def call(*args: P.args, **named: P.kwargs) -> T:
        if not (count_dispatch_modes() or count_function_modes()):
            return function(*args, **named)
        with no_modes():
            return function(*args, **named)

    return call
