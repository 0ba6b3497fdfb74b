"""A worker's thread, and the ways in which callers hand work to it and wait for the result.

All state that changes is this thread's. Callers only post jobs to it, so Ctrl-C cannot catch that state half changed.
"""

import functools
import logging
import math
import os
import threading
from time import monotonic
from typing import Any

from .._channel import Channel
from .._errors import CancelledError, DaemonError, Error, PeerLostError, TimeoutError
from .._group import Group
from .._operation import explain
from .arrays import Job
from .calls import Call, KnownKey
from .loop import Loop
from .overdue import DIAGNOSIS_WAIT, Diagnosis, Watchdog
from .protocol import GOODBYE
from .traffic import Traffic

# How long a worker that leaves waits for the servers to hear its goodbye.
_GOODBYE_WAIT = 3.0
_TICK = 0.25


class Dispatcher:
    def __init__(self, channel: Channel, servers: int) -> None:
        self._loop = Loop(channel)
        self._traffic = Traffic(self._loop, servers)
        self._watchdog = Watchdog(self._traffic)

        self._closing: Call | None = None
        self._farewell: str | None = None
        self._is_in_haste = False
        self._leave_at = math.inf  # set once the goodbyes have been sent
        self._has_ended = False
        self._process = os.getpid()
        threading.Thread(target=self._work, name="p2pd-kvstore", daemon=True).start()

    # These are for the callers' threads.

    @property
    def is_open(self) -> bool:
        """Whether the servers have yet to hear how this worker ends. A forked child has no stores of its own."""
        if os.getpid() != self._process:
            return False
        return not (self._closing or self._traffic.failure or self._loop.channel.ended)

    def attach(self, group: Group) -> None:
        """Take over the group that is shared with the next server."""
        self._loop.post(functools.partial(self._traffic.attach, group))

    def submit(self, call: Call) -> None:
        self._hand_over(functools.partial(self._traffic.begin_items, call))

    def run(self, call: Call) -> Any:
        """Submit a call, wait for it, and return its value."""
        return self._complete(call, functools.partial(self._traffic.begin_items, call))

    def ask(self, call: Call, servers: list[int], name: str, arguments: Any) -> list[Any]:
        """Give these servers a command, and return their results."""
        begin = functools.partial(self._traffic.begin_command, call, servers, name, arguments)
        return list(self._complete(call, begin))

    def place(self, key: KnownKey) -> None:
        """Take up a key whose spec has come from server 0."""
        self._hand_over(functools.partial(self._traffic.place, [key], [key.spec]))

    def cancel(self, call: Call) -> None:
        self._hand_over(functools.partial(self._traffic.cancel, call))

    def withdraw(self, call: Call) -> None:
        """End a call whose caller is about to raise, and wait until nothing touches its arrays."""
        self.cancel(call)
        call.wait(math.inf)

    def diagnose(self, call: Call, timeout: float) -> TimeoutError | None:
        """Return whom a call waits for, if the servers say so in time. The call goes on."""
        answered = threading.Event()
        asked: list[Diagnosis] = []

        def ask() -> None:
            if call.done or self._traffic.failure:
                answered.set()
            else:
                asked.append(Diagnosis(self._traffic, call, answered.set))

        self._hand_over(ask)
        answered.wait(timeout)
        is_conclusive = answered.is_set() or timeout >= DIAGNOSIS_WAIT  # a shorter silence proves nothing
        return asked[0].finding() if asked and is_conclusive else None

    def close(self, call: Call, farewell: str | None) -> None:
        """Leave the servers. Without a `farewell`, which says what went wrong, first let the pushes in flight end."""
        is_in_haste = self._loop.channel.is_leaving_in_haste()  # only the caller's thread knows of a Ctrl-C
        self._hand_over(functools.partial(self._begin_close, call, farewell, is_in_haste))

    def outcome(self, call: Call) -> Any:
        """Return the value of a call that is done, or raise its error."""
        if isinstance(call.error, PeerLostError):
            self._hand_over(functools.partial(self._traffic.acknowledge_loss, call.error))
        if call.error:
            raise call.error
        return call.value

    def _complete(self, call: Call, begin: Job) -> Any:
        try:
            self._hand_over(begin)
            call.wait(math.inf)
        except BaseException:
            self.withdraw(call)
            raise
        return self.outcome(call)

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
                wake_at = min(self._traffic.next_deadline, self._leave_at)
                self._loop.turn(min(wake_at - monotonic(), _TICK))
                self._watchdog.check()
                self._continue_close()
                self._traffic.flush()
            except Exception as error:  # such as a MemoryError. Callers must not be left waiting
                logging.getLogger("p2pd").exception("a key-value store has failed")
                self._traffic.fail_all(Error(explain(error)))

        for link in self._traffic.links:
            if self._is_in_haste:
                link.abandon()
            else:
                link.close()
        while self._traffic.calls:  # their transfers have just been cancelled
            self._loop.turn(_TICK)
        self._has_ended = True
        if self._closing:
            self._traffic.end(self._closing)
        self._loop.drain()

    def _begin_close(self, call: Call, farewell: str | None, is_in_haste: bool) -> None:
        self._is_in_haste |= is_in_haste
        if self._has_ended:
            call.end()
        elif self._closing:
            self._closing.callbacks.append(call.end)
            self._farewell = self._farewell or farewell
        else:
            self._closing, self._farewell = call, farewell
            self._traffic.is_closing = True

    def _continue_close(self) -> None:
        if not self._closing or self._leave_at < math.inf:
            return
        is_pushing = any(call.pushes for call in self._traffic.calls)
        if is_pushing and not self._farewell:
            if monotonic() < self._closing.deadline:
                return
            self._farewell = "it closed the store before its pushes were through"
            self._closing.error = TimeoutError(f"{self._closing.description}: timed out waiting for pushes in flight")

        farewell = self._farewell or (self._traffic.failure and str(self._traffic.failure))
        self._traffic.fail_all(CancelledError("the store has been closed"))
        for link in self._traffic.links:
            link.post([GOODBYE, 0, farewell, 0])
        self._leave_at = monotonic() + _GOODBYE_WAIT

    def _is_ready_to_leave(self) -> bool:
        """A server leaves the group when it has heard the goodbye. The end of the connection needs none."""
        are_all_closed = not any(link.is_open for link in self._traffic.links)
        if self._leave_at < math.inf:
            return are_all_closed or monotonic() >= self._leave_at
        return are_all_closed and self._traffic.failure is not None
