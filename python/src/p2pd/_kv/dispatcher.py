"""A worker's thread, which sends the items of its calls and takes the answers.

All state that changes is this thread's. Callers only post jobs to it, so Ctrl-C cannot catch that state half changed.
"""

import functools
import itertools
import logging
import math
import os
import threading
from collections.abc import Callable
from time import monotonic
from typing import Any

import numpy as np

from .._channel import Channel
from .._errors import CancelledError, DaemonError, Error, PeerLostError, TimeoutError
from .._group import Group
from .._operation import explain
from . import protocol
from .arrays import Array, Job
from .calls import Call, Item, KnownKey, Lane, Scatter, writes
from .layout import Spec
from .link import MAX_INLINE, Link, Transfer
from .loop import CallbackThread, Loop
from .protocol import COMMAND, DONE, FAILED, GOODBYE, LONG_WAIT, Entry, within

# How many items of one shard may be unanswered. For slices that is 256 MiB.
_WINDOW = 16
# How long a call that has timed out waits for the servers to say why.
_DIAGNOSIS_WAIT = 2.0
# How long a worker that leaves waits for the servers to hear its goodbye.
_GOODBYE_WAIT = 3.0
_TICK = 0.25

Reply = Callable[[Any, Error | None], object]


class Dispatcher:
    def __init__(self, channel: Channel, servers: int) -> None:
        self._loop = Loop(channel)
        self._callbacks = CallbackThread()
        self._servers = servers
        self._links: list[Link] = []
        self._numbers = itertools.count(1)
        self._items: dict[int, Item] = {}  # those that have been sent and not answered
        self._replies: dict[int, Reply] = {}  # the same for commands
        self._calls: set[Call] = set()  # those that are not done
        self._next_deadline = math.inf
        self._next_report = 0.0
        self._failure: Error | None = None  # why no call can succeed any more
        self._knows_of_loss = False

        self._closing: Call | None = None
        self._farewell: str | None = None
        self._leave_at = math.inf  # set once the goodbyes have been sent
        self._has_ended = False
        self._process = os.getpid()
        threading.Thread(target=self._work, name="p2pd-kvstore", daemon=True).start()

    # These are for the callers' threads.

    def attach(self, group: Group) -> None:
        """Take over the group that is shared with the next server."""
        self._loop.post(functools.partial(self._attach, group))

    def submit(self, call: Call) -> None:
        self._hand_over(functools.partial(self._begin_items, call))

    def ask(self, call: Call, servers: list[int], name: str, arguments: Any) -> None:
        """Give these servers a command. The call's value is the list of their results."""
        self._hand_over(functools.partial(self._begin_command, call, servers, name, arguments))

    def place(self, key: KnownKey) -> None:
        """Take up a key whose spec has come from server 0."""
        self._hand_over(functools.partial(self._place, [key], [key.spec]))

    def cancel(self, call: Call) -> None:
        self._hand_over(functools.partial(self._cancel, call))

    def close(self, call: Call, farewell: str | None) -> None:
        """Leave the servers. Without a `farewell`, which says what went wrong, first let the pushes in flight end."""
        self._hand_over(functools.partial(self._begin_close, call, farewell))

    def outcome(self, call: Call) -> Any:
        """Return the value of a call that is done, or raise its error."""
        if isinstance(call.error, PeerLostError):
            self._hand_over(self._acknowledge_loss)
        if call.error:
            raise call.error
        return call.value

    def _hand_over(self, job: Job) -> None:
        if os.getpid() != self._process:
            raise DaemonError("a key-value store belongs to the process that opened it, not to a forked child")
        self._loop.post(job)
        if self._has_ended:
            self._loop.drain()  # by now a job can only fail its own call

    # The rest runs on the dispatcher's thread.

    def _work(self) -> None:
        while not self._is_ready_to_leave():
            try:
                wake_at = min(self._next_deadline, self._leave_at)
                self._loop.turn(min(wake_at - monotonic(), _TICK))
                self._expire()
                self._report_waits()
                self._continue_close()
                self._flush()
            except Exception as error:  # such as a MemoryError. Callers must not be left waiting
                logging.getLogger("p2pd").exception("a key-value store has failed")
                self._break(Error(explain(error)))

        for link in self._links:
            link.close()
        while self._calls:  # their transfers have just been cancelled
            self._loop.turn(_TICK)
        self._has_ended = True
        if self._closing:
            self._end(self._closing)
        self._loop.drain()

    def _flush(self) -> None:
        for link in self._links:
            link.flush()

    def _report_waits(self) -> None:
        """Tell `p2pd status` which servers are late. Otherwise it takes a worker's receives for idle ones."""
        now = monotonic()
        if now < self._next_report:
            return
        self._next_report = now + _TICK

        old = {call for call in self._calls if call.began <= now - LONG_WAIT and not call.error}
        late = {server for call in old for server in call.asked}
        if old:
            late.update(item.lane.server for item in self._items.values() if item.call in old)
        for server, link in enumerate(self._links):
            if link.is_open:
                link.group._stand_by(server not in late)

    def _attach(self, group: Group) -> None:
        if self._failure:
            group.close()
            return
        server = len(self._links)
        on_entry = functools.partial(self._take_answer, server)
        on_loss = functools.partial(self._lose_server, server)
        self._links.append(Link(self._loop, group, on_entry, on_loss, lambda: None))

    def _admit(self, call: Call) -> bool:
        """Tell whether a new call may go ahead. If not, it has been ended."""
        refusal = self._failure or (self._closing and CancelledError("the store has been closed"))
        if refusal:
            call.error = within(call.description, refusal)
            self._end(call)
            return False
        self._calls.add(call)
        self._next_deadline = min(self._next_deadline, call.deadline)
        return True

    def _begin_items(self, call: Call) -> None:
        if not self._admit(call):
            return
        call.unanswered = len(call.items)
        if call.declared:
            self._declare(call)
        refusal = None
        for item in call.items:
            lane = item.lane
            if item.key.refusal:
                refusal = item.key.refusal
            elif lane.held or not self._has_room(lane, item):
                lane.held.append(item)
            else:
                self._send(item)
        if refusal:
            self._abandon(call, refusal)
        self._end_if_done(call)

    def _has_room(self, lane: Lane, item: Item) -> bool:
        """A push waits for the answer to the key's last. That bounds what a server holds for a worker that is ahead."""
        if lane.server < 0 or lane.in_flight >= _WINDOW:
            return False
        return not (lane.pushes and lane.pusher is not item.call and writes(item.operation))

    def _send_held(self, lane: Lane) -> None:
        while lane.held and self._has_room(lane, lane.held[0]):
            self._send(lane.held.popleft())

    def _send(self, item: Item) -> None:
        lane, call, payload = item.lane, item.call, item.payload
        lane.in_flight += 1
        if writes(item.operation):
            lane.pushes += 1
            lane.pusher = call

        number = next(self._numbers)
        self._items[number] = item
        link = self._links[lane.server]
        size = 0 if payload is None else payload.nbytes
        entry = [item.operation, number, item.key.spec.key, item.start, item.stop, item.rows, size]
        item.payload = None
        if payload is None or not size:
            link.post(entry)
        elif size <= MAX_INLINE:
            link.post(entry, payload if payload.flags.c_contiguous else payload.copy())
        else:
            link.post(entry)
            link.flush()
            memory = np.ascontiguousarray(payload).reshape(-1).view(np.uint8)
            item.sending = Transfer(link, number, memory, True, functools.partial(self._transfer_ended, call, None))
            if not call.error:
                call.transfers.add(item.sending)

    def _command(self, server: int, name: str, arguments: Any, reply: Reply | None = None) -> None:
        number = next(self._numbers)
        self._replies[number] = reply or (lambda *_: None)
        self._links[server].post([COMMAND, number, name, arguments, 0])

    def _begin_command(self, call: Call, servers: list[int], name: str, arguments: Any) -> None:
        if not self._admit(call):
            return
        call.value = [None] * len(servers)
        call.unanswered = len(servers)
        call.asked = set(servers)

        def take(position: int, result: Any, error: Error | None) -> None:
            call.value[position] = result
            call.unanswered -= 1
            call.asked.discard(servers[position])
            if error:
                self._abandon(call, error)
            self._end_if_done(call)

        for position, server in enumerate(servers):
            self._command(server, name, arguments, functools.partial(take, position))

    def _declare(self, call: Call) -> None:
        """Ask server 0 where the keys of an init are. Their items are held until it answers."""
        keys = call.declared
        call.unanswered += 1
        call.asked = {0}

        def take(specs: Any, error: Error | None) -> None:
            call.unanswered -= 1
            call.asked = set()
            if error:
                self._refuse(keys, error)
                self._abandon(call, error)
            else:
                self._place(keys, [Spec.parse(spec) for spec in specs])
            self._end_if_done(call)

        self._command(0, "declare", [key.spec for key in keys], take)

    def _place(self, keys: list[KnownKey], specs: list[Spec]) -> None:
        if self._failure:
            return
        held_by: dict[int, list[Spec]] = {}
        for key, spec in zip(keys, specs, strict=True):
            for lane, (server, _, _) in zip(key.lanes, spec.bounds(self._servers), strict=True):
                lane.server = server
                held_by.setdefault(server, []).append(spec)

        for server, held in held_by.items():
            self._command(server, "define", held)
        for key in keys:
            for lane in key.lanes:
                self._send_held(lane)

    def _refuse(self, keys: list[KnownKey], error: Error) -> None:
        unplaced = [key for key in keys if key.lanes[0].server < 0]
        for key in unplaced:
            key.refusal = error
        for key in unplaced:
            for lane in key.lanes:
                while lane.held:
                    self._abandon(lane.held.popleft().call, error)

    def _take_answer(self, server: int, entry: Entry, payload: Array | None) -> None:
        operation, number = entry[0], entry[1]
        if self._failure:
            return
        item = self._items.pop(number, None)
        if item:
            self._answer_item(item, entry, payload)
        elif operation == GOODBYE:
            node = self._links[server].node
            self._break(PeerLostError(f"server {server} on node {node!r} has stopped: {entry[2]}", node=node))
        elif operation == FAILED:
            self._replies.pop(number)(None, protocol.error_of(entry))
        else:
            self._replies.pop(number)(entry[2], None)

    def _answer_item(self, item: Item, entry: Entry, payload: Array | None) -> None:
        call, lane = item.call, item.lane
        if entry[0] != DONE:
            if item.sending:
                item.sending.cancel()
            if entry[0] == FAILED:
                self._abandon(call, protocol.error_of(entry))
        elif payload is None:
            self._receive(item, entry[1], entry[-1])
        elif item.target is not None:
            _fill(item.target, payload)
        item.target = None

        lane.in_flight -= 1
        if writes(item.operation):
            lane.pushes -= 1
            if not lane.pushes:
                lane.pusher = None
        if lane.held:
            self._send_held(lane)
        call.unanswered -= 1
        if not call.unanswered:
            self._end_if_done(call)

    def _acknowledge_loss(self) -> None:
        """A pull fails if it cannot include this worker's last push. A caller that knows why gets what there is."""
        if not (self._knows_of_loss or self._failure):
            self._knows_of_loss = True
            for server in range(len(self._links)):
                self._command(server, "acknowledge_loss", None)

    def _receive(self, item: Item, number: int, size: int) -> None:
        """Take a large reply: straight into the caller's array, if its bytes lie in order."""
        target = item.target
        if isinstance(target, np.ndarray) and target.flags.c_contiguous:
            memory, target = target.reshape(-1).view(np.uint8), None
        else:
            memory = np.empty(size, np.uint8)
        on_end = functools.partial(self._transfer_ended, item.call, target)
        transfer = Transfer(self._links[item.lane.server], number, memory, False, on_end)
        if not item.call.error:
            item.call.transfers.add(transfer)

    def _transfer_ended(self, call: Call, target: Array | Scatter | None, transfer: Transfer) -> None:
        if target is not None and transfer.succeeded and not call.error:
            _fill(target, transfer.memory)
        call.transfers.discard(transfer)
        self._end_if_done(call)

    def _end_if_done(self, call: Call) -> None:
        has_outcome = call.error or not call.unanswered
        if call.done or call.transfers or not has_outcome:
            return
        if not call.error:
            try:
                for finish in call.finishers:
                    finish()
            except RuntimeError as error:
                call.error = Error(f"{call.description}: {explain(error)}")
        self._calls.discard(call)
        self._end(call)

    def _end(self, call: Call) -> None:
        call.end()
        call.run_callbacks(self._callbacks.post)

    def _abandon(self, call: Call, error: Error) -> None:
        """Fail a call, and give the caller its memory back.

        Its items go on, from copies. Were the rest of a push dropped, servers would disagree on this worker's round.
        """
        if call.done or call.error:
            return
        call.error = within(call.description, error)
        self._flush()
        for item in call.items:
            item.target = None
            if item.payload is not None:
                item.payload = None if self._failure or item.key.refusal else item.payload.copy()
        for transfer in call.transfers:
            transfer.detach()
        self._end_if_done(call)

    def _cancel(self, call: Call) -> None:
        if call in self._calls:
            self._abandon(call, CancelledError("cancelled" + _still_counts(call)))
        elif not call.done:  # its caller was interrupted before it could hand it over
            call.error = CancelledError(f"{call.description}: cancelled")
            self._end(call)

    def _expire(self) -> None:
        now = monotonic()
        if now < self._next_deadline:
            return
        for call in [call for call in self._calls if call.deadline <= now]:
            if call.error:
                call.deadline = math.inf
            elif call.diagnosis is None:
                self._diagnose(call)
            else:
                self._time_out(call)
        self._next_deadline = min((call.deadline for call in self._calls), default=math.inf)

    def _diagnose(self, call: Call) -> None:
        """Ask the servers that owe a call an answer what they are waiting for."""
        owed: dict[int, list[Any]] = {server: [] for server in call.asked}
        unanswered = [item for item in self._items.values() if item.call is call]
        unanswered += [item for item in call.items if item.lane.held]
        for item in unanswered:
            owed.setdefault(max(item.lane.server, 0), []).append(item.key.spec.key)
        for server, link in enumerate(self._links):
            if any(transfer.link is link for transfer in call.transfers):
                owed.setdefault(server, [])

        diagnosis = call.diagnosis = dict.fromkeys(sorted(owed))
        call.deadline = monotonic() + _DIAGNOSIS_WAIT

        def take(server: int, result: Any, _: Error | None) -> None:
            diagnosis[server] = result
            if all(diagnosis.values()):
                self._time_out(call)

        for server, keys in owed.items():
            self._command(server, "diagnose", list(dict.fromkeys(keys)), functools.partial(take, server))

    def _time_out(self, call: Call) -> None:
        """Report the most telling answer: a server that waits for a worker, or else one that is silent."""
        findings = []
        for server, answer in (call.diagnosis or {}).items():
            node = self._links[server].node
            if not answer:
                text = f"server {server} on node {node!r} does not answer: it is stopped, out of reach or in an update"
                findings.append((1, text, None, node))
            elif answer["rank"] is None:
                findings.append((2, f"server {server} on node {node!r} {answer['text']}", None, node))
            else:
                findings.append((0, f"server {server} {answer['text']}", answer["rank"], answer["node"]))
        _, text, rank, at_fault = min(findings, key=lambda finding: finding[0], default=(0, "no answer", None, None))
        text = f"timed out after {call.timeout:g} s: {text}{_still_counts(call)}"
        self._abandon(call, TimeoutError(text, rank=rank, node=at_fault))

    def _lose_server(self, server: int, error: Error) -> None:
        link = self._links[server]
        if isinstance(error, PeerLostError):
            cause = link.departure(error).cause
            error = PeerLostError(f"server {server} on node {link.node!r} {cause}", node=link.node)
        else:
            error.rank = None  # it is a rank in the group of two, which the user does not know
        self._break(error)

    def _break(self, error: Error) -> None:
        """Fail every call, now and later."""
        if self._failure:
            return
        self._failure = error
        self._items.clear()
        self._replies.clear()
        for call in list(self._calls):
            for transfer in call.transfers:
                transfer.cancel()
            self._abandon(call, error)

    def _begin_close(self, call: Call, farewell: str | None) -> None:
        if self._has_ended:
            call.end()
        elif self._closing:
            self._closing.callbacks.append(call.end)
            self._farewell = self._farewell or farewell
        else:
            self._closing, self._farewell = call, farewell

    def _continue_close(self) -> None:
        if not self._closing or self._leave_at < math.inf:
            return
        is_pushing = any(call.pushes for call in self._calls)
        if is_pushing and not self._farewell:
            if monotonic() < self._closing.deadline:
                return
            self._farewell = "it closed the store before its pushes were through"
            self._closing.error = TimeoutError(f"{self._closing.description}: timed out waiting for pushes in flight")

        farewell = self._farewell or (self._failure and str(self._failure))
        self._break(CancelledError("the store has been closed"))
        for link in self._links:
            link.post([GOODBYE, 0, farewell, 0])
        self._leave_at = monotonic() + _GOODBYE_WAIT

    def _is_ready_to_leave(self) -> bool:
        """A server leaves the group when it has heard the goodbye. The end of the connection needs none."""
        are_all_closed = not any(link.is_open for link in self._links)
        if self._leave_at < math.inf:
            return are_all_closed or monotonic() >= self._leave_at
        return are_all_closed and self._failure is not None


def _fill(target: Array | Scatter, reply: Array) -> None:
    if isinstance(target, Scatter):
        target.fill(reply)
    else:
        target[...] = np.ndarray(target.shape, target.dtype, reply)


def _still_counts(call: Call) -> str:
    return ". The push goes on and will count, so do not repeat it" if call.pushes and not call.declared else ""
