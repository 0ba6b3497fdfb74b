"""A store that a rank hosts itself, for groups that must not depend on the job's first store staying up."""

import socket
import time
from datetime import timedelta
from typing import NamedTuple

import torch.distributed as dist

from .._daemon import Daemon
from .._errors import PeerLostError, TimeoutError
from .._torch_internals import Store, TCPStore
from ._meeting import pauses

# Long enough for a lost SYN to be sent again. An address with no way to it costs this much.
_CONNECT_TIMEOUT = 2.0


class Location(NamedTuple):
    hosts: list[str]  # each names the same machine, and any may be out of a peer's reach
    port: int


def host(daemon: Daemon | None, timeout: float) -> tuple[Store, Location]:
    """Start a store on a free port. It serves for as long as it is held."""
    store = TCPStore("localhost", 0, is_master=True, wait_for_workers=False, timeout=timedelta(seconds=timeout))
    addresses = _addresses_of(daemon) if daemon else []
    return store, Location([*addresses, socket.gethostname()], store.port)


def reach(location: Location, timeout: float) -> Store:
    """Connect to the store of a new group's rank 0. It was there before anyone heard of it, so a refusal is final."""
    what = f"rank 0's store, on port {location.port} of {' or '.join(location.hosts)}"
    candidates = list(location.hosts)
    for _ in pauses(time.monotonic() + timeout):
        for address in candidates.copy():
            try:
                return _connect(address, location.port, timeout)
            except (ConnectionRefusedError, socket.gaierror):
                candidates.remove(address)
            except (OSError, dist.DistError):
                continue
        if not candidates:
            text = f"forming a p2pd group: cannot reach {what}: it has ended, or that name is unknown"
            raise PeerLostError(text, rank=0)
    raise TimeoutError(f"forming a p2pd group: timed out after {timeout:g} s waiting for {what}", rank=0)


def _connect(address: str, port: int, timeout: float) -> Store:
    # TCPStore would go on trying a port that refuses it, so a plain connection goes first.
    socket.create_connection((address, port), _CONNECT_TIMEOUT).close()
    store = TCPStore(address, port, wait_for_workers=False, timeout=timedelta(seconds=_CONNECT_TIMEOUT))
    store.set_timeout(timedelta(seconds=timeout))
    return store


def _addresses_of(daemon: Daemon) -> list[str]:
    node = next(member for member in daemon.status(local=True)["members"] if member["name"] == daemon.node)
    return [address.rpartition(":")[0].strip("[]") for address in node["gossip"]]
