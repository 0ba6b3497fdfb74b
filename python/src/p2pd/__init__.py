"""Send and receive tensors through this node's p2pd daemon.

    with p2pd.connect() as daemon:
        group = daemon.group("job-7", rank=0, size=2)
        group.send(x, dst=1, tag=3)
        y = group.recv(src=1, tag=3)
        group.all_reduce(x)
        daemon.publish("policy", model.state_dict())

NumPy and PyTorch are imported only when one of their arrays has to be made.
"""

import importlib
from typing import TYPE_CHECKING

from ._daemon import Daemon, connect
from ._elastic import Elastic
from ._empty import empty
from ._errors import (
    AbortedError,
    CancelledError,
    DaemonError,
    Error,
    InvalidError,
    LimitError,
    LostError,
    MismatchError,
    PeerLostError,
    RefusedError,
    TimeoutError,
)
from ._fetched import Weights
from ._future import Future
from ._group import Group
from ._profile import Profile
from ._spans import Span

# These import NumPy, so they are loaded on first use.
_LAZY = {"KVOptimizer": "._kv.optimizer", "KVPart": "._kv.update", "KVServer": "._kv.server", "KVStore": "._kv.worker"}

if TYPE_CHECKING:
    from ._kv.optimizer import KVOptimizer
    from ._kv.server import KVServer
    from ._kv.update import KVPart
    from ._kv.worker import KVStore
else:

    def __getattr__(name: str) -> type:
        if name not in _LAZY:
            raise AttributeError(f"module 'p2pd' has no attribute {name!r}")
        return getattr(importlib.import_module(_LAZY[name], __name__), name)


__all__ = [
    "AbortedError",
    "CancelledError",
    "Daemon",
    "DaemonError",
    "Elastic",
    "Error",
    "Future",
    "Group",
    "InvalidError",
    "KVOptimizer",
    "KVPart",
    "KVServer",
    "KVStore",
    "LimitError",
    "LostError",
    "MismatchError",
    "PeerLostError",
    "Profile",
    "RefusedError",
    "Span",
    "TimeoutError",
    "Weights",
    "connect",
    "empty",
]
