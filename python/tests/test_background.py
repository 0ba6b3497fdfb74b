"""The thread that serves operations for which nobody waits."""

import queue
import threading

from harness import PATIENCE, form, until

from p2pd import _channel


def test_an_operation_that_starts_just_as_an_idle_wait_ends_is_served_before_the_next(site):
    a, b = form("job", *site.pair())
    jobs, idle_wait_ended, started = a._channel._jobs, threading.Event(), threading.Event()
    long_waits_with_work = []

    class Jobs:
        put, empty = jobs.put, jobs.empty

        def get(self, timeout):
            if timeout == _channel._IDLE_TICK and jobs.empty() and a._channel.operations:
                long_waits_with_work.append(timeout)
            try:
                return jobs.get(timeout=timeout)
            except queue.Empty:
                idle_wait_ended.set()
                started.wait(PATIENCE)
                raise

    a._channel._jobs = Jobs()
    assert idle_wait_ended.wait(PATIENCE)
    receiving = a.irecv(1)
    started.set()
    b.send(b"x", 0)
    until(receiving.done, "the receive to end")
    assert not long_waits_with_work


def test_new_operations_do_not_send_it_back_to_doze_while_nobody_waits(site):
    a, _ = form("job", *site.pair())
    channel = a._channel
    a.irecv(1)
    until(lambda: channel._leader.get(None) == channel._thread.ident, "the background thread to lead")
    for _ in range(100):
        a.irecv(1)
        assert not channel._dozing
