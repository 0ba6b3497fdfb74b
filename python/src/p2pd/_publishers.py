"""The ranks that publish together, and how they meet for each call.

They form a group for that one call. The caller's own group would not do: the publish of a rank that is a step behind
would meet some other collective there, and make that fail too.
"""

import array
import collections
import contextlib
import dataclasses
import itertools
import json
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from time import monotonic
from typing import Any

from . import _errors, _pairing, _shards
from ._errors import AbortedError, Error, InvalidError, PeerLostError, TimeoutError
from ._group import Group
from ._operation import Join
from ._pairing import Call, Earlier, Series, Verdict
from ._record import Record
from ._store import StoreTask, token_or_default

# A call that waits for others which may never come gives them this long, and twice the time since its rank's last call.
_LEAST_JOIN_TIMEOUT = 5.0
# Ranks that have formed their group begin to exchange their calls at once. They wait this long for each other at first.
_FIRST_EXCHANGE_TIMEOUT = 3.0
# If that fails they join again, and wait this long, which allows for the restart of a daemon.
_REJOIN_TIMEOUT = 60.0
# How often a rank that waits for the others looks whether one has left the caller's group.
_CHECK_INTERVAL = 0.1
_MAX_LABEL = 200

Step = Callable[[Group, list[Call]], int]


class Publishers:
    """One rank's view of them."""

    def __init__(
        self,
        label: str,
        rank: int,
        size: int,
        token: str,
        record: Record | None = None,
        counts_collectives: bool = True,
    ) -> None:
        """`record` is that of the caller's group, if it gave one."""
        self.rank, self._record, self._counts_collectives = rank, record, counts_collectives
        self._place = (label, rank, size, token)
        self._last_ended: float | None = None
        self._is_exchanging = False  # If a call fails meanwhile, the others may join again to wait for it.
        self._joins: weakref.WeakKeyDictionary[StoreTask, Join] = weakref.WeakKeyDictionary()  # each call's last
        self.series = Series()
        self.global_ranks: Sequence[int] = ()  # if they are ranks of torch.distributed: those that errors report

    def publish(self, task: StoreTask, call: Call, edits: Mapping[str, int], write: Step) -> int:
        """Wait until all ranks are in the same call, and then return what `write` does with their group and calls."""
        call.collectives = self._count_collectives()
        self.series.begin(call, edits)
        self._is_exchanging = False
        agreed = False

        def agree(group: Group, calls: list[Call]) -> int:
            nonlocal agreed
            agreed = True
            self.series.agree(calls)
            return write(group, calls)

        try:
            return self._meet_until_agreed(task, call, agree)
        except BaseException as error:
            self._leave(task)
            if not agreed:
                self.series.give_up(call, owed=self._is_exchanging or not isinstance(error, Error))
            _errors.use_global_rank(error, self.global_ranks)
            raise
        finally:
            self._last_ended = monotonic()

    def refuse(self, task: StoreTask, error: BaseException) -> None:
        """Make a call that this rank will not make fail on the others: now if they come soon, or else at its next."""
        call = Call(refusal=describe_error(error))
        self.series.begin(call, {})
        told = False
        try:
            if isinstance(error, Exception):  # an interrupt must not wait
                with contextlib.suppress(Error), self._join(task, self._join_timeout()) as group:
                    own = _encode(call)
                    sizes = _exchange_sizes(group, len(own), min(self._join_timeout(), task.left()))
                    _exchange_calls(group, own, sizes, task.left())
                    told = True
        finally:
            self._leave(task)
            self.series.give_up(call, owed=not told)

    def _count_collectives(self) -> int | None:
        """Return how many the caller's group has started, unless another thread starts them, at its own pace."""
        if self._record is None or not self._counts_collectives:
            return 0
        started: int = self._record.inspect().collectives
        return started if self._record.starter in (None, threading.get_ident()) else None

    def _meet_until_agreed(self, task: StoreTask, call: Call, agree: Step) -> int:
        verdict: Verdict | None = None
        while True:
            group, calls = self._meet(task, call, verdict)
            with group:
                _raise_refusal(task, group, calls)
                verdict = _pairing.judge(calls, group.rank)
                if verdict is None:
                    return agree(group, calls)
                if verdict.error.rank is not None:
                    verdict.error.node = group.nodes[verdict.error.rank]
            if not verdict.others_earlier:
                raise _failure(task, verdict)
            call.has_waited = True

    def _meet(self, task: StoreTask, call: Call, verdict: Verdict | None) -> tuple[Group, list[Call]]:
        """Return the ranks' group, which is open, and their calls."""
        group = self._join_again(task, verdict)
        self._is_exchanging = True
        own = _encode(call)
        group, sizes = self._await_sizes(task, group, len(own))
        with as_part_of(task):
            calls = _exchange_calls(group, own, sizes, task.left())
        self._is_exchanging = False
        return group, calls

    def _await_sizes(self, task: StoreTask, group: Group, own_size: int) -> tuple[Group, list[int]]:
        """Return the sizes of the ranks' calls, and the group in which they came.

        A daemon that is killed just as the group forms may not have told its rank, which then goes on waiting to join.
        So the others leave a group in which a rank stays silent, and all form it again. That is safe only at this
        step: this rank has not sent its call, so no rank can have acted on it.
        """
        timeout = _FIRST_EXCHANGE_TIMEOUT
        while True:
            try:
                return group, _exchange_sizes(group, own_size, min(timeout, task.left()))
            except (TimeoutError, AbortedError, PeerLostError) as error:
                group.close()
                group = self._join_after(task, error)
            except Error as error:
                raise _restated(task, error) from None
            timeout *= 2

    def _join_after(self, task: StoreTask, error: Error) -> Group:
        """Join again after an exchange has failed, or raise why it did."""
        if task.left() > 0:
            with contextlib.suppress(TimeoutError):
                return self._join(task, _REJOIN_TIMEOUT)
        raise _restated(task, error) from None

    def _join_again(self, task: StoreTask, verdict: Verdict | None) -> Group:
        """`verdict` is that of the last meeting, if there was one."""
        guessed = verdict is not None and verdict.others_earlier is Earlier.LIKELY
        try:
            return self._join(task, self._join_timeout() if guessed else task.left())
        except (TimeoutError, PeerLostError):
            if verdict is None:
                raise
            raise _failure(task, verdict) from None

    def _join(self, task: StoreTask, timeout: float) -> Group:
        op = self._joins[task] = Join(*self._place)
        with as_part_of(task):
            self._check_group()
            task.channel.start(op, min(timeout, task.left()))
            self._await_ranks(task, op)
        return Group(task.channel, self, op.result, self.rank)

    def _leave(self, task: StoreTask) -> None:
        """Free the rank for the next call, wherever this one was cut short. It may be repeated."""
        if task in self._joins:
            task.channel.withdraw(self._joins[task])
            task.channel.abandon(self._joins[task].number)

    def _await_ranks(self, task: StoreTask, op: Join) -> None:
        while not op.done:
            self._check_group()
            task.channel.serve(op, monotonic() + _CHECK_INTERVAL)
        if op.error:
            raise op.error

    def _join_timeout(self) -> float:
        step_time = 0.0 if self._last_ended is None else monotonic() - self._last_ended
        return _LEAST_JOIN_TIMEOUT + 2 * step_time

    def _check_group(self) -> None:
        """Raise if a rank of the caller's group will never come."""
        if self._record is None:
            return
        if self._record.left:
            raise InvalidError("the group is closed")
        gone = self._record.first_gone()
        if gone:
            raise gone


_by_group: "weakref.WeakKeyDictionary[Group, Publishers]" = weakref.WeakKeyDictionary()
_by_torch_group: "weakref.WeakKeyDictionary[Any, dict[tuple[int, int, str], Publishers]]" = weakref.WeakKeyDictionary()
_by_label: dict[str, Publishers] = {}
_last_by_name: dict[tuple[str, str], Publishers] = {}
# Calls that ended before it was known who else makes them, by name and token, or under None if those were unusable.
_untold: "collections.Counter[tuple[str, str] | None]" = collections.Counter()


def of_group(group: Any, token: str | None) -> Publishers:
    """`token` is the one that the publish was given."""
    distributed = sys.modules.get("torch.distributed")
    if distributed and isinstance(group, distributed.ProcessGroup):
        return _of_torch_group(group, token_or_default(token))
    if distributed and isinstance(group, int) and group == distributed.GroupMember.NON_GROUP_MEMBER:
        raise InvalidError("this rank is not in the process group that it gave: only the group's ranks call publish")
    if not isinstance(group, Group):
        raise InvalidError(
            f"group must be what Daemon.group returns or a torch process group, not this {type(group).__name__}"
        )

    if group not in _by_group:
        record = group._record
        label = f"publish/{group.name[:_MAX_LABEL]}/{record.epoch:x}"
        _by_group[group] = Publishers(label, group.rank, group.size, record.token, record)
    return _by_group[group]


def _of_torch_group(group: Any, token: str) -> Publishers:
    known = _by_torch_group.setdefault(group, {})
    place = (group.rank(), group.size(), token)  # a group that is reconfigured changes the first two
    if place not in known:
        from . import _torch_groups  # noqa: PLC0415 - it imports PyTorch

        label = f"publish/torch/{_torch_groups.identity(group)}"
        # The backend starts collectives from its own threads too, so their count says nothing of a rank's step.
        known[place] = Publishers(label, *place, _torch_groups.record_of(group), counts_collectives=False)
        known[place].global_ranks = _torch_groups.global_ranks(group)
    return known[place]


def of_meshes(task: StoreTask, ranks: list[int]) -> Publishers:
    """`ranks` are those of torch.distributed."""
    name = (task.name, task.token)
    # The token goes into the label too, or jobs that share a name would refuse each other.
    label = f"publish/{task.name[:_MAX_LABEL]}/{_pairing.digest((name, ranks))}"
    if label not in _by_label:
        _by_label[label] = Publishers(label, ranks.index(_shards.own_rank()), len(ranks), task.token)
        _by_label[label].global_ranks = ranks
    publishers = _last_by_name[name] = _by_label[label]
    publishers.series.owe(_untold.pop(name, 0) + _untold.pop(None, 0))
    return publishers


def last_of(task: StoreTask) -> Publishers | None:
    """Return the ranks with which this one last published DTensors under the name."""
    return _last_by_name.get((task.name, task.token))


def note_untold(task: StoreTask | None) -> None:
    """Count a call for whichever ranks this one next publishes DTensors with: under its name, or with None, any."""
    _untold[(task.name, task.token) if task else None] += 1


@contextlib.contextmanager
def as_part_of(task: StoreTask) -> Iterator[None]:
    """Name the publish in the errors of its group."""
    try:
        yield
    except Error as error:
        raise _restated(task, error) from None


def _restated(task: StoreTask, error: Error) -> Error:
    # Only a verdict may make a rank begin again, or the others would not.
    kind = Error if isinstance(error, AbortedError) else type(error)
    return _errors.restated(error, f"{task.description}: {error}", kind)


def describe_error(error: BaseException) -> list[str]:
    """Return what another rank needs for `error_from`."""
    text = str(error) if isinstance(error, Error) else repr(error)
    return [type(error).__name__ if isinstance(error, Error) else "Error", text[:1000]]


def error_from(kind: str, text: str, rank: int | None, node: str | None) -> Error:
    kinds = {known.__name__: known for known in _errors.Error.__subclasses__()}
    return kinds.get(kind, Error)(text, rank=rank, node=node)


def _failure(task: StoreTask, verdict: Verdict) -> Error:
    return _errors.restated(verdict.error, f"{task.description}: {verdict.error}")


def _raise_refusal(task: StoreTask, group: Group, calls: list[Call]) -> None:
    for rank, call in enumerate(calls):
        if call.refusal:
            kind, text = call.refusal
            raise error_from(kind, f"{task.description}: {text} (on rank {rank})", rank, group.nodes[rank])


def _encode(call: Call) -> bytes:
    return json.dumps(dataclasses.asdict(call)).encode()


def _exchange_sizes(group: Group, own_size: int, timeout: float) -> list[int]:
    sizes = array.array("q", [0] * group.size)
    group.all_gather(sizes, array.array("q", [own_size]), timeout=timeout)
    return sizes.tolist()


def _exchange_calls(group: Group, own: bytes, sizes: list[int], timeout: float) -> list[Call]:
    texts = group.all_gather(bytearray(sum(sizes)), own, counts=sizes, timeout=timeout)
    bounds = itertools.pairwise([0, *itertools.accumulate(sizes)])
    return [Call(**json.loads(texts[start:end])) for start, end in bounds]
