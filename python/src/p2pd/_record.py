"""What a client remembers of each rank, so that it can outlive the daemon."""

import base64
import json
from typing import Any

from . import _wire

# A group's record of what it has sent to each rank counts its collectives under this key.
EVERYONE = -1


class Record:
    """One rank's. The channel's lock guards it."""

    def __init__(self, number: int, name: str, token: str, rank: int, nonce: bytes, formed: dict[str, Any]) -> None:
        self.number, self.name = number, name
        self._fixed = {**formed, "name": _wire.as_sent(name), "token": _wire.as_sent(token), "rank": rank}
        self._fixed["nonce"] = base64.b64encode(nonce).decode()
        # By rank, the number of the last message sent, matched, and given to a daemon that crashed.
        self.sent: dict[int, int] = {}
        self.matched: dict[int, int] = {}
        self.doubtful: dict[int, int] = {}
        self.gone: dict[int, dict[str, Any]] = {}
        # Of the collectives, the one up to which the daemon had ended all, and the last that may have given output.
        self.ended = self.written = 0
        self.starter: int | None = None  # the thread that started the last collective
        self.left = False  # it has been closed, which the daemon has yet to confirm
        self.fault = ""  # why this rank may start no more collectives

    def resume(self) -> bytes:
        peers = [
            {"rank": rank, "matched": self.matched.get(rank, 0), "doubtful": self.doubtful.get(rank, 0)}
            for rank in (self.matched.keys() | self.doubtful.keys()) - {EVERYONE}
        ]
        changing = {"ended": self.ended, "written": self.written, "peers": peers, "gone": list(self.gone.values())}
        return _wire.resume(self.number, json.dumps(self._fixed | changing | {"left": self.left}))
