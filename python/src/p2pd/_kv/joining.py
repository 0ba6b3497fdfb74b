"""How a worker or a server claims its rank in the group that it shares with one of the other kind."""

from typing import Any, NamedTuple, Protocol

from .._arguments import integer
from .._channel import Channel
from .._errors import InvalidError
from .._label import Label
from .._operation import Join
from .._spans import Spans
from .protocol import group_name

# A client may be in 4,096 groups. This leaves half of them for its other uses.
_MAX_MEMBERS = 2048
_MAX_NAME = 900
_MAX_TOKEN = 1 << 10


class Connection(Protocol):
    """What a store uses of the `Daemon` that opened it."""

    _channel: Channel

    @property
    def node(self) -> str: ...

    @property
    def _spans(self) -> Spans: ...


class Membership(NamedTuple):
    """What all the workers and servers of a store must agree on."""

    daemon: Connection
    name: str
    workers: int
    servers: int
    token: str

    @classmethod
    def check(cls, daemon: Connection, name: Any, workers: Any, servers: Any, token: Any) -> "Membership":
        if not isinstance(name, str) or not 0 < len(name.encode(errors="replace")) <= _MAX_NAME:
            raise InvalidError(f"name must be a string of 1 to {_MAX_NAME} bytes")
        if not isinstance(token or "", str) or len(token or "") > _MAX_TOKEN:
            raise InvalidError(f"token must be a string of at most {_MAX_TOKEN} bytes")
        workers = integer("workers", workers, 1, _MAX_MEMBERS)
        servers = integer("servers", servers, 1, _MAX_MEMBERS)
        return cls(daemon, name, workers, servers, token or "")

    def join(self, worker: int, server: int, side: int) -> Join:
        """Return the operation that joins as `side`, which is WORKER or SERVER."""
        roles = (f"worker {worker}", f"server {server}")
        label = Label(description="key-value store", family=self.name, roles=roles, standby=True)
        return Join(group_name(self.name, worker, server), side, 2, self.token, label)
