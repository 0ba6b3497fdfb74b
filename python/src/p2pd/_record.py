"""What Python keeps of a rank. libp2pd has the rest."""

from . import _native


class Record:
    """Whoever holds it must also hold its channel."""

    def __init__(self, client: int, number: int, name: str, token: str) -> None:
        self._client = client
        self.number, self.name, self.token = number, name, token
        self.starter: int | None = None  # the thread that started the last collective
        self.fault = ""  # why this rank may start no more collectives
        self.left = False

        info = self.inspect()
        self.epoch: int = info.epoch
        self.nodes = tuple(_native.read_text(_native.node, client, number, rank) for rank in range(info.size))

    def inspect(self) -> _native.GroupInfo:
        """Once the rank has left or the connection has ended, it is empty."""
        info = _native.GroupInfo(gone=-1)
        _native.inspect_group(self._client, self.number, info)
        return info

    def first_gone(self) -> str | None:
        """Return a sentence on the first rank that has left or died, if one has."""
        rank = self.inspect().gone
        if rank < 0:
            return None
        cause = _native.read_text(_native.departure, self._client, self.number, rank)
        return f"rank {rank} of group {self.name!r} {cause}"
