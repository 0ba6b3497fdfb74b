"""Who is calling, which PyTorch does not tell a backend. If its functions change, the answer no is slow but right."""

import inspect
import sys

import torch.distributed as dist

_BLOCKING = {id(inspect.unwrap(function).__code__) for function in (dist.send, dist.recv)}


def waits_at_once() -> bool:
    """Tell, in a group's send or recv, that isend or irecv was called by its blocking form."""
    try:
        return id(sys._getframe(3).f_code) in _BLOCKING
    except ValueError:  # the stack is not that deep
        return False


def is_named(function: str) -> bool:
    """Tell, in a group's method, that a function of this name called it."""
    return sys._getframe(2).f_code.co_name == function


def is_reducer() -> bool:
    """Tell DDP's reducer, which autograd calls in C++, from a hook in Python."""
    frame = inspect.currentframe()
    while frame and frame.f_globals.get("__package__") == __package__:
        frame = frame.f_back
    # On a GPU, autograd has threads of its own, with no Python below this package.
    return frame is None or frame.f_code.co_name == "_engine_run_backward"
