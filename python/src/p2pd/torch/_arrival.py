"""Shows in `p2pd status` which ranks have not called `new_group`.

The ranks of a new group meet in torch's store, which the daemon cannot see, and join its group only once all have come.
So a rank that is kept waiting claims its place in a stand-in. That never carries data, and status lists what it lacks.
"""

import contextlib
import weakref
from time import monotonic

from .._errors import Error
from .._group import Group
from .._label import Label
from .._operation import Join

# Most groups form sooner than this, and cost the daemons nothing more.
_PATIENCE = 0.5
_ID_LENGTH = 8

# This has one group at most. Every rank of the job is in it, so it gives them all one token and one name.
_default_group: "weakref.WeakSet[Group]" = weakref.WeakSet()


def remember(default_group: Group) -> None:
    _default_group.clear()
    _default_group.add(default_group)


class Arrival:
    """One rank's wait for the others of a new group. It does nothing unless the job's default group is on p2pd."""

    def __init__(self, name: str, rank: int, size: int, description: str, timeout: float) -> None:
        self._name, self._rank, self._size = name, rank, size
        self._label, self._timeout = Label(description), timeout
        self._due = monotonic() + _PATIENCE
        self._job = next(iter(_default_group), None)
        self._claim: Join | None = None

    def note_delay(self) -> None:
        """Call this again and again while waiting."""
        job = self._job
        if job is None or job._record.left or self._claim or monotonic() < self._due:
            return
        name = f"{self._name}-{job.name[-_ID_LENGTH:]}"
        self._claim = Join(name, self._rank, self._size, job._record.token, self._label)
        with contextlib.suppress(Error):  # the group can form without being seen
            job._channel.start(self._claim, self._timeout)

    def close(self) -> None:
        """End the wait. It may be repeated."""
        job, self._job = self._job, None
        if job and self._claim:
            job._channel.abandon(self._claim.number)
