"""The errors, one per kind of failure."""

import builtins
from collections.abc import Sequence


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


def restated(error: Error, text: str, kind: type[Error] | None = None) -> Error:
    """Return an error with another text, and perhaps of another kind, that names the same rank and node."""
    return (kind or type(error))(text, rank=error.rank, node=error.node)


def use_global_rank(error: BaseException, global_ranks: Sequence[int]) -> None:
    """Turn an error's rank in a group into that of `torch.distributed.get_rank`, which is how a launcher names it.

    `global_ranks` has one for each rank of the group. It is empty for a group whose own ranks are those to report.
    """
    if not (isinstance(error, Error) and global_ranks) or error.rank is None or error.rank >= len(global_ranks):
        return
    in_group, error.rank = error.rank, global_ranks[error.rank]
    if error.rank != in_group:
        error.args = (f"{error} (rank {in_group} of this group is global rank {error.rank})",)
