"""One connection's operations, and the threads that take turns at serving them.

A thread that waits for an operation reads the socket itself if no other is reading, so a blocking call costs no
switch of threads. That thread is the leader. It alone copies payloads and ends operations, so no copy outlives its
operation. A background thread leads while operations are in flight and nobody waits,
after it has given their callers a moment to begin.

When the daemon restarts or dies there is an outage, in which nobody leads and the background thread connects again.
"""

import contextlib
import logging
import math
import queue
import socket
import threading
from collections.abc import Callable
from time import monotonic, sleep

from . import _socket, _wire
from ._counting import reason_of
from ._errors import DaemonError, Error, InvalidError
from ._memory import Memory
from ._operation import Operation
from ._outage import Outage
from ._patience import Patience
from ._record import EVERYONE, Record
from ._shm import Region
from ._stream import Stream

# How often a leader looks up from the socket: a timeout may be this late.
_TICK = 0.02
# A waiter yields the processor for this long before it sleeps. Waking an idle core, above all
# in a virtual machine, takes longer than a small message does.
_SPIN = 400e-6
# How long the daemon gets to confirm a cancellation. It spends up to 2 seconds asking the peer.
_CONFIRM_TIMEOUT = 5.0
# How often an idle connection looks whether its daemon has gone, since other ranks may be waiting for it to be back.
_IDLE_TICK = 0.2
# How long the background thread leaves a new operation to its caller, who often waits for it at once.
_DOZE = 1e-3
# A leader's turn that takes this long has had a pause in it, as after SIGSTOP.
_PAUSE = 1.0
_CLOSED = "the connection was closed"
_REENTERED = "a signal handler cannot use the connection whose call it interrupted: connect again, or set a flag"
_FROZEN = f"the daemon has not answered for {_CONFIRM_TIMEOUT:g} s: it is frozen or overloaded"


def _begin_to_doze() -> None:
    """Stands among the jobs to shorten the background thread's wait."""


class Channel:
    def __init__(self, attached: _socket.Attached) -> None:
        self._attached = attached
        self._stream = Stream(attached.connection)
        self._parting: tuple[float, set[int], set[int]] | None = None  # what a daemon that will restart said last
        self._outage: Outage | None = None
        # This guards writing, the memory and the table of operations. It is never held across a wait.
        self.lock = threading.RLock()
        self.memory = Memory(self, attached.regions)
        self.operations: dict[int, Operation] = {}
        self.groups: dict[int, Record] = {}
        self.inline_bytes = 0
        self._last_number = 0
        self._next_due = math.inf
        self._last_turn = 0.0
        self._cause: str | None = None  # why the connection has ended, or is ending
        self._closing = self.ended = False

        # A dict in place of a lock: a thread that is interrupted at any point can still tell whether it holds it.
        self._leader: dict[None, int] = {}
        # Each waits on a queue of its own, because an interrupt can leave a Condition broken.
        self._followers: dict[int, queue.SimpleQueue[None]] = {}
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._serving: set[int] = set()
        self._in_background = self._dozing = False
        self._thread = threading.Thread(target=self._work, name="p2pd", daemon=True)
        self._thread.start()

    def write(self, frame: bytes) -> None:
        with self.lock:
            if not self.ended and not self._stream.broken:
                self._stream.write(frame)
                if self._stream.backlog:
                    self.serve_in_background()

    def share(self, region: Region) -> None:
        """Give the daemon a region, unless it has it. The lock is held, and a frame that uses it is written next."""
        if region.number not in self._stream.regions and not self._stream.broken:
            self._stream.share(region)

    def unshare(self, number: int) -> None:
        if number in self._stream.regions:  # a daemon that has restarted may never have had it
            self._stream.regions.remove(number)
            self.write(_wire.unmap_region(number))

    def interrupted(self) -> bool:
        """Tell whether the caller is a signal handler that runs in the middle of this thread's own call."""
        return threading.get_ident() in self._serving or self.lock._is_owned()  # type: ignore[attr-defined]

    def start(self, op: Operation, timeout: float) -> None:
        if self.interrupted():
            raise op.failure(InvalidError, _REENTERED)
        op.timeout, op.due = timeout, monotonic() + timeout
        with self.lock:
            if op.done:  # cancelled while it waited for its turn
                return
            if self._cause or self._closing:
                raise op.failure(DaemonError, self._cause or _CLOSED)
            op.number = self._last_number = self._last_number + 1
            try:
                frame = op.frame = op.request(self)
                self.operations[op.number] = op
                self.inline_bytes += op.inline_size
                if op.due < self._next_due:  # noqa: PLR1730 - this is on the path of every message
                    self._next_due = op.due
                op.posted = True
                self.write(frame)
                if self._stream.broken:
                    op.posted = False
            except BaseException as error:
                op.abstain(self, reason_of(error))
                if op.number in self.operations:
                    self.cancel(op)
                else:
                    op.release(self)
                raise

    def run(self, op: Operation, timeout: float) -> None:
        """Start an operation and wait for it. An interrupt is raised only once the operation is over."""
        try:
            self.start(op, timeout)
            self.serve(op)
        except BaseException:
            self.withdraw(op)
            raise
        if op.error:
            raise op.error

    def withdraw(self, op: Operation) -> None:
        """End an operation whose caller is about to raise, if it was started."""
        if op.number in self.operations:
            self.cancel(op)
            self.serve(op)

    def abstain(self, record: Record, reason: str) -> None:
        """Use up the group's next collective, which fails on the other ranks."""
        if self.interrupted():
            raise InvalidError(_REENTERED)
        with self.lock:
            number = record.sent[EVERYONE] = record.sent.get(EVERYONE, 0) + 1
            self.write(_wire.abstain(record.number, number, reason))

    def cancel(self, op: Operation, code: int = _wire.CANCELLED, reason: str = "") -> None:
        with self.lock:
            if not op.done and not op.given_up:
                self.write(_wire.cancel(op.number, code, reason))
                self.expect_end(op, code)

    def limit(self, op: Operation, timeout: float) -> None:
        """Give a deadline to an operation that has none."""
        with self.lock:
            if op.due == math.inf:
                op.timeout, op.due = timeout, monotonic() + timeout
                self._next_due = min(self._next_due, op.due)

    def expect_end(self, op: Operation, code: int = _wire.CANCELLED) -> None:
        """Take it that the daemon is frozen unless it ends the operation soon."""
        with self.lock:
            op.given_up, op.due = code, monotonic() + _CONFIRM_TIMEOUT
            self._next_due = min(self._next_due, op.due)
        self.serve_in_background()

    def finish(self, op: Operation, error: Error | None) -> None:
        """The operation leaves the table last, so that this is done again if it is interrupted."""
        with self.lock:
            if not op.done:
                op.error, op.done = error, True
            op.release(self)
            if op.callbacks:
                self._queue_callbacks(op)
            if self.operations.get(op.number) is op:
                self.inline_bytes -= op.inline_size
                del self.operations[op.number]
        if self._followers:
            self._notify()

    def _queue_callbacks(self, op: Operation) -> None:
        while op.callbacks:
            callback, op.callbacks = op.callbacks[0], op.callbacks[1:]
            self._jobs.put(callback)  # not through `later`, at whose start an interrupt would lose it

    def serve(self, op: Operation, until: float = math.inf) -> None:
        """Lead or follow until the operation has ended, or the time has come."""
        if self.interrupted():
            raise op.failure(InvalidError, _REENTERED)
        self._serve(lambda: op.done, until, monotonic() + _SPIN)

    def _serve(self, finished: Callable[[], bool], until: float = math.inf, spin_until: float = 0.0) -> None:
        me = threading.get_ident()
        try:
            self._serving.add(me)
            self._lead_or_follow(me, finished, until, spin_until)
        finally:
            self._serving.discard(me)
            if self._leader.get(None) == me:
                del self._leader[None]
                if self._followers:
                    self._notify()

    def _lead_or_follow(self, me: int, finished: Callable[[], bool], until: float, spin_until: float) -> None:
        while not finished() and not self.ended:
            wait = _TICK if until == math.inf else min(_TICK, max(0.0, until - monotonic()))
            if self._outage:
                self._bide(me, wait)
            elif self._leader.setdefault(None, me) != me:
                self._follow(me, finished, wait)
            elif not finished() and not self.ended and not self._outage:
                self._lead(wait, spin_until)
            if not wait:
                return

    def _follow(self, me: int, finished: Callable[[], bool], wait: float) -> None:
        try:
            bell = self._followers[me] = queue.SimpleQueue()
            if self._leader and not finished():
                bell.get(timeout=wait)
        except queue.Empty:
            pass
        finally:
            self._followers.pop(me, None)

    def _notify(self) -> None:
        for bell in self._followers.copy().values():
            bell.put(None)

    def _lead(self, wait: float, spin_until: float) -> None:
        if self._stream.backlog:
            with self.lock:
                self._stream.flush()
        try:
            heard = self._stream.read(wait * 1000, spin_until, self._act)
        except (EOFError, ConnectionResetError):
            # The daemon closes its end only after it has let go of this client's memory.
            self._lose_daemon()
            return
        now = monotonic()
        if now - self._last_turn > _PAUSE:
            self._restart_confirmations(now)
        self._last_turn = now
        if now >= self._next_due:
            self._expire(now, heard)

    def _restart_confirmations(self, now: float) -> None:
        """Time in which this process did not run says nothing about the daemon."""
        with self.lock:
            for op in self._select(lambda op: bool(op.given_up)):
                op.due = now + _CONFIRM_TIMEOUT

    def _act(self, kind: int, buffer: bytes, at: int) -> None:
        if kind == _wire.FATAL or kind >= _wire.GONE:
            self._take_notice(kind, buffer, at)
            return
        op = self.operations.get(_wire.OP.unpack_from(buffer, at)[0])
        if op is None:
            return
        if op.done:  # its finish was interrupted
            self.finish(op, op.error)
        elif kind == _wire.DONE:
            op.on_done(self, *_wire.parse_done(buffer, at))
        elif not op.own_error:
            try:
                op.on_frame(self, kind, buffer, at)
            except Exception as error:  # noqa: BLE001 - it becomes the operation's error, at both ends
                op.reject(self, error)

    def _take_notice(self, kind: int, buffer: bytes, at: int) -> None:
        if kind == _wire.FATAL:
            self._cause = self._cause or f"the daemon closed the connection: {_wire.parse_text(buffer, at)}"
        elif kind == _wire.PARTING:
            self._parting = _wire.parse_parting(buffer, at)
        elif kind == _wire.GONE:
            group, rank, orderly, cause, cut = _wire.parse_gone(buffer, at)
            if rank == _wire.OWN_RANK:
                with self.lock:
                    self.groups.pop(group, None)
            elif record := self.groups.get(group):
                record.gone[rank] = {"rank": rank, "orderly": orderly, "cause": cause, "cut": cut}

    def _lose_daemon(self) -> None:
        everything = set(self.groups)
        wait, unfinished, doubtful = self._parting or (self._attached.grace, everything, everything)
        cause = f"the daemon has {'stopped' if self._parting else 'died'} on node {self._attached.node!r}"
        with self.lock:
            if self._cause or not wait:
                self._end(cause, released=True)
                return
            self._stream.broken = True
            self._outage = Outage(self, self._attached.path, cause, wait, unfinished, doubtful)
        self.serve_in_background()

    def _bide(self, me: int, wait: float) -> None:
        """Take one turn of an outage. No signal handler interrupts the background thread, so that alone acts."""
        if me != self._thread.ident or not (outage := self._outage):
            self.serve_in_background()
        elif cause := outage.step(self._cause):
            self._end(cause, released=True)
        if self._outage:
            sleep(wait)

    def adopt(self, attached: _socket.Attached) -> None:
        """End an outage. The lock is held until the new daemon has been told everything."""
        self._stream.close()
        self._attached, self._stream = attached, Stream(attached.connection)
        self._parting = self._outage = None

    def _select(self, wanted: Callable[[Operation], bool]) -> list[Operation]:
        return list(filter(wanted, self.operations.values()))

    def _expire(self, now: float, heard: bool) -> None:
        with self.lock:
            for op in self._select(lambda op: op.due <= now and not op.given_up):
                self.cancel(op, _wire.TIMED_OUT)
            soonest = min((op.due for op in self.operations.values()), default=math.inf)
            self._next_due = max(soonest, now + _TICK / 2)
        if soonest <= now and not heard:
            self._end(_FROZEN, released=False)

    def _end(self, cause: str, released: bool) -> None:
        with self.lock:
            self._cause = self._cause or cause
            for op in list(self.operations.values()):
                for region in () if released else op.regions:
                    region.detach()
                self.finish(op, op.failure(DaemonError, self._cause))
            self.ended, self._outage = True, None
            self._stream.close()
            self.memory.close()
        self._jobs.put(None)

    def settle(self, reason: str, group: int | None = None) -> None:
        """Cancel operations and wait for them. Just leaving would give their two ends different outcomes."""
        with self.lock:
            pending = self._select(lambda op: op.number != 0 and group in (None, op.group))
            for op in pending:
                self.cancel(op, reason=reason)
        for op in pending:
            self.serve(op)

    def leave(self, group: int) -> None:
        with self.lock:
            if record := self.groups.get(group):
                record.left = True
            self.write(_wire.leave(group))

    def close_when_idle(self) -> None:
        """Close once the operations in flight have ended, now that nobody can start another."""
        with self.lock:
            if op := next(iter(self.operations.values()), None):
                op.callbacks += (self.close_when_idle,)
                return
        self.close()

    def close(self) -> None:
        """Leave every group, and wait for the daemon to close its end."""
        if self.interrupted():
            self.later(self.close)
            return
        self._closing = True
        self.settle(_CLOSED)
        # Other ranks would wait for these until the daemon has heard that they leave, so it gets a while to come back.
        for group in list(self.groups):
            self.leave(group)
        patience = Patience(_CONFIRM_TIMEOUT, longest_turn=_PAUSE)
        self._serve(lambda: not self.groups or patience.spent())
        closing = Closing()
        self._cause = self._cause or _CLOSED
        with self.lock:
            if self.ended:
                return
            self.operations[closing.number] = closing
            self.expect_end(closing)
            if self.groups:  # it has had its time
                closing.due = self._next_due = monotonic()
        self._serve(lambda: not self._stream.backlog)
        with self.lock, contextlib.suppress(OSError):  # the daemon may have closed first
            self._stream.socket.shutdown(socket.SHUT_WR)
        self._serve(lambda: False)

    def stop(self) -> None:
        """Close, and let the callbacks run. A thread that outlives the interpreter in C++ code aborts the process."""
        self.close()
        self._thread.join(_CONFIRM_TIMEOUT)

    def abandon(self) -> None:
        """Leave the connection to the parent of this forked process. No other thread exists, and no lock is sound."""
        self.lock, self._followers, self._serving = threading.RLock(), {}, set()
        if not self.ended:
            self._cause = "the connection belongs to the process that forked this one: connect again"
            for op in self.operations.values():
                op.callbacks = ()
            self._end(self._cause, released=True)

    def later(self, job: Callable[[], None]) -> None:
        """Run job on the background thread. This takes no lock, so a finalizer may call it."""
        self._jobs.put(job)

    def serve_in_background(self) -> None:
        if not self._in_background:
            self._in_background = True
            self._jobs.put(None)

    def serve_unless_awaited(self) -> None:
        """Serve in the background after a moment: a switch of threads takes longer than a small message does."""
        if not (self._in_background or self._dozing):
            self._dozing = True
            self._jobs.put(_begin_to_doze)

    def _has_work(self) -> bool:
        return bool(self.operations or self._stream.backlog or self._outage)

    def _look_up(self) -> None:
        with self.lock:
            news = not self.ended and self._stream.has_news()
        if news:
            self._serve(self._has_work, monotonic() + _TICK)

    def _callers_keep_up(self, last_number: int) -> bool:
        """Tell whether operations have been started since that one, and a caller is waiting."""
        return self._last_number != last_number and len(self._serving) > (self._thread.ident in self._serving)

    def _next_job(self) -> Callable[[], None] | None:
        while True:
            last_number = self._last_number
            try:
                if (job := self._jobs.get(timeout=_DOZE if self._dozing else _IDLE_TICK)) is not _begin_to_doze:
                    return job
                self._dozing = True  # a timeout just before may have ended the doze that was asked for
            except queue.Empty:
                if not (self._dozing and self._callers_keep_up(last_number)):
                    self._in_background, self._dozing = True, False
                    return self._look_up
            if self.ended:
                return None

    def _work(self) -> None:
        while not (self.ended and self._jobs.empty()):
            job = self._next_job()
            try:
                if job:
                    job()
            except Exception:
                logging.getLogger("p2pd").exception("a future's callback failed")
            del job  # it may hold the last reference to a tensor
            self._take_turn()

    def _take_turn(self) -> None:
        last_number = self._last_number
        self._serve(lambda: not self._has_work() or not self._jobs.empty() or self._callers_keep_up(last_number))
        with self.lock:
            self._dozing = self._dozing or self._callers_keep_up(last_number)
            self._in_background = self._has_work() and not self._dozing
            if self._in_background and self._jobs.empty():
                self._jobs.put(None)


class Closing(Operation):
    """Stands in the table for the end of the connection, so that a frozen daemon is noticed."""

    def describe(self) -> str:
        return "close"
