"""Which of the ranks' calls of `publish` make one version. Nothing here does I/O.

The ranks that are in a call meet, and each shows the others its `Call`. If nothing tells them apart, they publish.
Otherwise the earlier call fails, and the later waits for that rank's next. With no sign of which is which, all fail.

How many calls a rank has made does not tell them apart: one that has skipped a step has made fewer ever after.
"""

import collections
import dataclasses
import enum
import hashlib
import math
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ._errors import AbortedError, Error, MismatchError

# How many of its failed calls a rank remembers, so that one which is late with them can be told.
_MAX_GIVEN_UP = 256
_MAX_NAMES = 256
# Metadata that is more steps ahead than this is taken for a mistake.
_MAX_SKIPPED = 16
_MAX_COUNTERS = 256
_MAX_SHOWN = 200
_NUMBER = re.compile(r"\d+(?:\.\d+)?(?:e[-+]\d+)?")


def digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode(errors="backslashreplace")).hexdigest()[:16]


@dataclasses.dataclass
class Call:
    """One rank's. It crosses as JSON."""

    # What must be the same on all ranks. All but the name are digests.
    name: str = ""
    token: str = ""
    metadata: str = ""
    layout: str = ""  # the names, dtypes and shapes of the DTensors that all ranks hold

    # Signs of the rank's step. Healthy ranks can differ in them, so `_comparable` decides whether they count.
    collectives: int | None = 0  # how many it has started in its group, or None if another thread starts them
    edits: int = 0  # how often it has changed those DTensors in place since the last call that the ranks agreed on
    edit_pattern: str = ""  # a digest of which of them it has changed, and in what proportions

    skeleton: str = ""  # a digest. If the ranks' differ, they are merged
    shown: str = ""  # the start of the metadata
    counters: list[float] = dataclasses.field(default_factory=list)  # the whole numbers in the metadata
    refusal: list[str] | None = None  # the class and the text of the error of the rank's own checks

    # What came before it. `Series` fills these in.
    number: int = 0
    owed: int = 0  # the number of the last call that ended before the others could hear of it
    given_up: list[str] = dataclasses.field(default_factory=list)  # the identities of calls since the last success
    counters_before: list[float] | None = None
    name_published: int = 0  # the number of the last call of this name that the ranks agreed on
    edits_count: bool = False  # edits have been a good sign of the step so far, and the metadata gives no new one
    has_waited: bool = False

    def set_metadata(self, text: str) -> None:
        self.metadata, self.shown = digest(text), text[:_MAX_SHOWN]
        self.counters = list(filter(float.is_integer, map(float, _NUMBER.findall(text))))[:_MAX_COUNTERS]

    def identity(self) -> str:
        edits = self.edits if self.edits_count else 0
        return digest((self.name, self.token, self.metadata, self.layout, self.collectives, edits))


class Series:
    """What a rank remembers of its calls with one set of ranks."""

    def __init__(self) -> None:
        self._number = self._owed = 0
        self._given_up = collections.deque[str](maxlen=_MAX_GIVEN_UP)
        self._counters: list[float] | None = None
        self._agreed_metadata = ""
        self._published: dict[str, int] = {}  # by name, the oldest first
        self._trusts_edits = False
        # By name, how often each DTensor had been changed at the last call, and at the last that was agreed on.
        self._edits: Mapping[str, int] = {}
        self._agreed_edits: Mapping[str, int] = {}
        self._agreed_number = 0

    def owe(self, calls: int) -> None:
        """Count calls that ended before they got as far as `begin`."""
        if calls:
            self._number = self._owed = self._number + calls

    def begin(self, call: Call, edits: Mapping[str, int]) -> None:
        self._number += 1
        call.number, call.given_up = self._number, list(self._given_up)
        call.counters_before = self._counters
        call.name_published = self._published.get(call.name, 0)
        # Ranks that show the same new metadata are at the same step, whatever calls they have made.
        is_new = call.shown and call.metadata != self._agreed_metadata
        call.owed = 0 if is_new else self._owed
        call.edits_count = self._trusts_edits and not is_new
        self._describe_edits(call, edits)
        if not call.refusal:
            self._counters = call.counters

    def _describe_edits(self, call: Call, edits: Mapping[str, int]) -> None:
        self._edits = edits
        recent = {name: count - self._agreed_edits.get(name, 0) for name, count in edits.items()}
        call.edits = sum(recent.values())
        unit = math.gcd(*recent.values()) or 1
        proportions = sorted((name, count // unit) for name, count in recent.items())
        # A rank that was interrupted as the others agreed counts from an earlier call than they do.
        call.edit_pattern = digest((self._agreed_number, proportions))

    def give_up(self, call: Call, *, owed: bool) -> None:
        """If it is `owed`, the others may yet come to make this call, and it must fail for them too."""
        self._given_up.append(call.identity())
        if owed:
            self._owed = call.number
        if call.has_waited:  # the others did not catch up, so if it was ahead in edits, that was no matter of steps
            self._trusts_edits = False

    def agree(self, calls: Sequence[Call]) -> None:
        self._number = self._agreed_number = max(call.number for call in calls)
        self._given_up.clear()
        self._agreed_metadata = calls[0].metadata
        self._agreed_edits = self._edits
        self._trusts_edits = len({call.edits for call in calls}) == 1
        self._published.pop(calls[0].name, None)
        self._published[calls[0].name] = self._number
        if len(self._published) > _MAX_NAMES:
            del self._published[next(iter(self._published))]


class Earlier(enum.IntEnum):
    """Whether one rank's call comes before another's."""

    NO = 0
    LIKELY = 1
    CERTAINLY = 2


class Verdict(NamedTuple):
    """What becomes of a rank's call when the ranks' calls differ."""

    error: Error
    # Unless this is NO, the call waits for the ranks whose calls are earlier, and fails only if they do not come.
    others_earlier: Earlier


def judge(calls: Sequence[Call], rank: int) -> Verdict | None:
    """Return None if the calls make a version, which is so for all ranks or for none."""
    calls = _comparable(calls)
    own = calls[rank]
    differences = [_difference(own, call, other) for other, call in enumerate(calls)]
    difference = next(filter(None, differences), "")
    owed = max(call.owed for call in calls)
    if not difference and owed < min(call.number for call in calls):
        return None

    # Ranks that make the same call share its fate, so what any of them remembers counts.
    distinct = list({repr(call): call for call in calls}.values())
    step = (own.identity(), own.number <= owed)
    ours = [call for call in distinct if (call.identity(), call.number <= owed) == step]
    error: Error = MismatchError(difference or "some rank's call is of an earlier step")
    if difference:
        error.rank = differences.index(difference)
    lateness, ahead = max(((_earlier(our, call), call) for our in ours for call in distinct), key=lambda pair: pair[0])
    if lateness is Earlier.CERTAINLY and not own.has_waited:
        other = calls.index(ahead)
        error = AbortedError(
            f"rank {other} has already abandoned this publish, after a timeout or an error", rank=other
        )
    if lateness:
        return Verdict(error, Earlier.NO)
    return Verdict(error, max(_earlier(call, our) for our in ours for call in distinct))


def _comparable(calls: Sequence[Call]) -> Sequence[Call]:
    """Return the calls without those signs of a step that differ for some other reason."""
    if any(call.collectives is None for call in calls):
        calls = [dataclasses.replace(call, collectives=0) for call in calls]
    if len({call.edits for call in calls}) > 1 and not _edits_are_steps(calls):
        calls = [dataclasses.replace(call, edits=0) for call in calls]
    return calls


def _edits_are_steps(calls: Sequence[Call]) -> bool:
    """Tell whether the ranks have made the same changes, some of them more times over."""
    if not all(call.edits_count for call in calls) or len({call.edit_pattern for call in calls}) > 1:
        return False
    if any(call.given_up for call in calls):
        return True
    # The rank that is behind is at its first call since they agreed, so the others have made a multiple of its edits.
    fewest = min(call.edits for call in calls)
    return fewest > 0 and all(call.edits % fewest == 0 for call in calls)


def _difference(own: Call, call: Call, rank: int) -> str:
    if call.name != own.name:
        return f"rank {rank} is publishing {call.name!r}"
    if call.token != own.token:
        return f"rank {rank} gave another token"
    if call.metadata != own.metadata:
        return (
            f"metadata must be equal on all ranks: this has {own.shown or 'none'}, rank {rank} {call.shown or 'none'}"
        )
    if call.layout != own.layout:
        return f"rank {rank} has DTensors of other names, dtypes or shapes"
    if call.collectives != own.collectives:
        return f"rank {rank} has started {call.collectives} of the group's collectives, and this {own.collectives}"
    if call.edits != own.edits:
        return (
            f"rank {rank} seems to be at another step: it has changed the DTensors {call.edits} times since the last "
            f"version, and this {own.edits}; if that is meant, give the step as metadata"
        )
    return ""


def _was_given_up(call: Call, other: Call) -> bool:
    """Tell whether the other rank has made this very call, and gone on to a different one."""
    identity = call.identity()
    return identity != other.identity() and other.given_up.count(identity) > call.given_up.count(identity)


def _is_earlier(call: Call, other: Call) -> bool:
    has_started_fewer = (call.collectives or 0) < (other.collectives or 0)
    return call.number <= other.owed or has_started_fewer or _was_given_up(call, other)


def _earlier(call: Call, other: Call) -> Earlier:
    if _is_earlier(call, other):
        return Earlier.CERTAINLY
    if _is_earlier(other, call) or _seems_earlier(other, call) or call.identity() == other.identity():
        return Earlier.NO
    if call.has_waited and call.number < other.number:  # the other rank has gone on, and not to this call
        return Earlier.CERTAINLY
    return Earlier.LIKELY if _seems_earlier(call, other) else Earlier.NO


def _seems_earlier(call: Call, other: Call) -> bool:
    if call.metadata != other.metadata:
        return _counts_towards(call, other)
    if call.name != other.name:  # names are taken to come in turn
        return 0 < call.name_published < other.name_published
    return call.layout == other.layout and call.edits < other.edits


def _counts_towards(call: Call, other: Call) -> bool:
    """Tell whether some number in the metadata, going on as it has, soon reaches the other's."""
    if len(call.counters) != len(other.counters):
        return False
    gaps = [theirs - ours for ours, theirs in zip(call.counters, other.counters, strict=True)]
    if call.counters_before is None or len(call.counters_before) != len(gaps):
        return any(gap > 0 for gap in gaps)
    strides = [now - before for now, before in zip(call.counters, call.counters_before, strict=True)]
    return any(stride and 0 < gap / stride <= _MAX_SKIPPED for gap, stride in zip(gaps, strides, strict=True))
