"""The errors, one per kind of failure."""

import builtins


class Error(RuntimeError):
    """The base of every error that p2pd raises. Scripts written for Gloo or NCCL catch RuntimeError.

    `rank` is the rank at fault: the one that died, was late, gave up or disagreed. `node` is the name of the node at
    fault, as `p2pd status` shows it. Each is None if the failure has none, as with a wrong argument.
    """

    def __init__(self, *args: object, rank: int | None = None, node: str | None = None) -> None:
        super().__init__(*args)
        self.rank = rank
        self.node = node

    def __init_subclass__(cls) -> None:
        if cls.__module__ == __name__:
            cls.__module__ = "p2pd"  # tracebacks show the name that users can import


Error.__module__ = "p2pd"


class TimeoutError(Error, builtins.TimeoutError):
    """A wait ran past its timeout."""


class CancelledError(Error):
    """This client cancelled the operation, or closed its group."""


class MismatchError(Error, ValueError):
    """A receive's `out` does not fit the send, or ranks disagree on a collective. All get it; nothing is written."""


class PeerLostError(Error):
    """The other rank has left or died, or its node is out of reach."""


class AbortedError(Error):
    """The other rank cancelled, timed out or failed after the match; or a fetch failed while it was filling `out`."""


class RefusedError(Error):
    """The group would not have this rank: it is taken, or the size or token differs."""


class LostError(Error):
    """A published version can no longer be had. Its number is `version`, so that a worker can wait for the next."""

    version = 0


class LimitError(Error):
    """A stated limit was reached."""


class InvalidError(Error, ValueError, TypeError):
    """An argument makes no sense. Nothing was sent or consumed, but a collective counts and fails on every rank."""


class DaemonError(Error, ConnectionError):
    """The daemon cannot be found or reached, or the connection to it has ended."""
