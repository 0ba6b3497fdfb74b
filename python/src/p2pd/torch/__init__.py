"""The "p2pd" backend of torch.distributed. Importing this registers it.

import p2pd.torch
torch.distributed.init_process_group("p2pd")
"""

import torch.distributed as dist

from . import _backend

__all__: list[str] = []


def _register() -> None:
    """Also the package's entry point, through which recent releases of PyTorch find the backend with no import."""
    dist.Backend.register_backend(_backend.NAME, _backend.create, extended_api=True, devices=["cpu", "cuda"])


_register()
