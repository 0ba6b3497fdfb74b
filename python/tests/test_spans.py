"""Spans that programs add to recordings."""

import ctypes
import json
import mmap
import os
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import pytest
from harness import Node, freeze, until

import p2pd

ODD_TEXT = '"}, </script>\\\n\x1b[31m名'


def read(profile, folder):
    """Return the spans of a dump in order, each with the names of its process and row, and all its slices."""
    events = json.loads(profile.dump(folder)[0].read_bytes().decode())["traceEvents"]
    names = {
        event["tid"]: event["args"]["name"] for event in events if event["name"] in ("process_name", "thread_name")
    }
    slices = sorted((event for event in events if event["ph"] == "X"), key=lambda event: event["ts"])
    spans = [{**s, "process": names[s["pid"]], "row": names[s["tid"]]} for s in slices if s["cat"] == "span"]
    return spans, slices


def counts(profile):
    return {span["name"]: span["count"] for span in profile.summary()["spans"]}


def encloses(outer, inner, slack=0.001):
    return outer["ts"] - slack <= inner["ts"] and inner["ts"] + inner["dur"] <= outer["ts"] + outer["dur"] + slack


def test_spans_nest_on_their_threads_rows_and_enclose_the_operations_in_them(nodes, ranks, tmp_path):
    daemon = nodes[1].connect()

    def load():
        with daemon.span("load"):
            pass

    with nodes[0].connect().profile(all_nodes=True) as profile:
        with daemon.span("step", number=np.int64(3), name="x") as step:
            with daemon.span("exchange"):
                sending = ranks[0].isend(np.ones(1 << 18), 1)
                ranks[1].recv(0)
                sending.wait()
                nodes[1].connect().status()  # The daemon has then ended the receive too.
            loader = threading.Thread(target=load, name="loader")
            loader.start()
            loader.join()
            step.args["loss"] = 0.5
        (step, exchange, loaded), slices = read(profile, tmp_path)
        slack = profile.nodes["b"]["clock_error_seconds"]

    assert step["args"] == {"number": 3, "name": "x", "loss": 0.5}
    assert step["process"].endswith(f"(pid {os.getpid()}) on b")
    assert step["tid"] == exchange["tid"] != loaded["tid"]
    assert loaded["row"].startswith("loader (")
    assert encloses(step, exchange)
    assert encloses(exchange, next(s for s in slices if s["name"] == "recv"))
    total = profile.summary()["spans"][0]
    slack += profile.nodes["b"]["clock_error_seconds"]  # Each export compares the clocks anew.
    assert (total["name"], total["node"], total["pid"], total["count"]) == ("step", "b", os.getpid(), 1)
    assert total["total"] == pytest.approx(step["dur"] / 1e6, abs=slack + 1e-6)


def test_a_recording_holds_exactly_the_spans_that_were_under_way_while_it_ran(nodes):
    daemon, other = nodes[0].connect(), nodes[0].connect()

    def mark(name):
        with daemon.span(name):
            pass

    long_ago = time.monotonic()
    mark("before")
    assert not daemon.recording
    with daemon.span("across the start"):
        profile = other.profile()
    assert daemon.recording
    daemon.add_span("over before the start", long_ago, long_ago)
    profile.pause()
    assert not daemon.recording
    mark("paused")
    profile.resume()
    for made in range(1, 21):
        mark("just before a summary")
        assert counts(profile)["just before a summary"] == made
    with daemon.span("across the stop"):
        profile.stop()
    mark("after")
    assert counts(profile) == {"across the start": 1, "just before a summary": 20, "across the stop": 1}
    profile.close()


class Unprintable:
    def __str__(self):
        raise RuntimeError


def test_any_text_and_args_stay_text(nodes, tmp_path):
    daemon = nodes[0].connect()
    cycle = []
    cycle.append(cycle)
    nodes[0].run("profile", "start")
    try:
        with daemon.profile() as profile:
            with daemon.span(ODD_TEXT, **{ODD_TEXT: ODD_TEXT, "large": 2**70}):
                pass
            with daemon.span("名" * 100, nan=float("nan"), cycle=cycle, odd=Unprintable(), long="x" * 9999, kept=1):
                pass
            with pytest.raises(KeyError), daemon.span("zero \0 and half \ud800"):
                raise KeyError
        printed = nodes[0].run("profile", "summary")
    finally:
        nodes[0].run("profile", "discard")

    (odd, long, failed), _ = read(profile, tmp_path)
    assert (odd["name"], odd["args"]) == (ODD_TEXT, {ODD_TEXT: ODD_TEXT, "large": 2**70})
    assert long["name"].rstrip("\ufffd") == "名" * 42
    assert long["args"] == {"nan": "nan", "cycle": "[[...]]", "odd": "<Unprintable>", "long": "x" * 64 + "…", "kept": 1}
    assert (failed["name"], failed["args"]) == (r"zero \x00 and half \ud800", {"error": "KeyError"})
    assert r"\n\x1b[31m名" in printed
    assert "\x1b" not in printed


def test_mistakes_fail_even_while_nothing_records(nodes):
    daemon, now = nodes[0].connect(), time.monotonic()
    for start, end in ((time.time(), time.time()), (now, now - 1), (float("nan"), now), (None, now)):
        with pytest.raises(p2pd.InvalidError, match=r"time\.monotonic"):
            daemon.add_span("wait", start, end)
    with pytest.raises(p2pd.InvalidError, match="name must be a string"):
        daemon.span(7)


def test_too_many_spans_are_counted_and_leave_room_for_operations(nodes, ranks, caplog):
    daemon = nodes[0].connect()
    with daemon.profile(buffer=64 << 10) as profile:
        for _ in range(1000):
            with daemon.span("many"):
                pass
        assert counts(profile)["many"] + profile.nodes["a"]["dropped"] == 1000
        assert profile.nodes["a"]["dropped"] == profile.nodes["a"]["dropped_spans"] > 0
        assert "dropped spans, and nothing else" in caplog.text
        assert "is full" not in caplog.text
        sending = ranks[0].isend(np.ones(4), 1)
        ranks[1].recv(0)
        sending.wait()
        assert profile.summary()["operations"][0]["count"] == 1


def test_periodic_dumps_have_each_span_once_and_make_room_for_more(nodes, tmp_path):
    daemon = nodes[0].connect()
    profile = daemon.profile(buffer=64 << 10, dump_to=tmp_path, every=3600)
    with profile:
        for batch in range(3):  # Each takes most of the room for spans.
            for number in range(150):
                with daemon.span("step", number=150 * batch + number):
                    pass
            profile.files += profile._drain()
    merged = tmp_path / "merged.json"
    nodes[0].run("profile", "merge", *profile.files[:3], "-o", merged)
    events = json.loads(merged.read_text())["traceEvents"]
    assert [event["args"]["number"] for event in events if event["name"] == "step"] == list(range(450))
    profile.close()


HEADER, RING, WRITTEN = 4 << 10, 1 << 20, 64


def claim_too_much(buffer):
    ctypes.c_int64.from_address(buffer + WRITTEN).value = 1 << 40


def write_nonsense(buffer):
    ctypes.memset(buffer + HEADER, 0xFF, RING)
    ctypes.c_int64.from_address(buffer + WRITTEN).value = RING


def free_the_pages(buffer):
    """The file is sealed against shrinking, so this is the nearest to truncating it."""
    assert ctypes.CDLL(None).madvise(ctypes.c_void_p(buffer), ctypes.c_size_t(HEADER + RING), mmap.MADV_REMOVE) == 0


@pytest.mark.parametrize(
    ("spoil", "reason"), [(claim_too_much, "span buffer"), (write_nonsense, "span buffer"), (free_the_pages, "hole")]
)
def test_a_client_that_has_spoilt_its_buffer_is_dropped_alone(nodes, spoil, reason):
    daemon, broken = nodes[0].connect(), nodes[0].connect()
    with daemon.profile() as profile, daemon.span("sound"):
        spoil(ctypes.addressof(broken._spans.horizon))
        until(lambda: broken._channel.ended, "the daemon to drop it")
    with pytest.raises(p2pd.DaemonError, match=reason):
        broken.status()
    assert counts(profile) == {"sound": 1}


def test_spans_go_on_through_a_frozen_a_dead_and_a_new_daemon(site):
    node = Node(site, "a")
    daemon, late = node.connect(), node.connect()

    def add(client, count):
        for _ in range(count):
            with client.span("work", padding="x" * 900):
                pass

    profile = daemon.profile()
    add(daemon, 1)
    freeze(node.process)
    add(daemon, 2000)  # more than the client's buffer holds
    node.process.send_signal(signal.SIGCONT)
    assert 1000 < counts(profile)["work"] == 2001 - profile.nodes["a"]["dropped"] < 2001

    node.stop(signal.SIGKILL)
    until(lambda: not daemon.recording, "the client to miss its daemon")
    add(daemon, 1)
    add(late, 1)
    node.start()
    with daemon.profile() as profile:
        until(lambda: late.recording, "the other client to return")
        add(daemon, 1)
        add(late, 1)
        assert [span["count"] for span in profile.summary()["spans"]] == [2]
    daemon.close()
    add(daemon, 1)


CHILD = """
import os, sys, time, p2pd
daemon = p2pd.connect(sys.argv[1])
with daemon.span("child", clock=time.monotonic()):
    if os.fork() == 0:
        with daemon.span("forked"):
            pass
        os._exit(0)
    os.wait()
os.kill(os.getpid(), 9)
"""


@pytest.mark.parametrize("ahead", [0, 86400])
def test_the_last_span_of_a_killed_process_is_in_place_whatever_its_clock(nodes, tmp_path, ahead):
    prefix = ["unshare", "--fork", "--time", f"--monotonic={ahead}"] if ahead else []
    if prefix and subprocess.run([*prefix, "true"], check=False, capture_output=True).returncode:
        pytest.skip("this user cannot make a time namespace")
    daemon = nodes[0].connect()
    with daemon.profile() as profile, daemon.span("parent"):
        began = time.monotonic()
        daemon.add_span("began", began, began)
        subprocess.run([*prefix, sys.executable, "-c", CHILD, str(nodes[0].socket)], check=False, timeout=60)

    (parent, mark, child), _ = read(profile, tmp_path)
    assert (child["name"], child["pid"] != parent["pid"]) == ("child", True)
    # The child read its clock just before its span began.
    read_at = mark["ts"] + (child["args"]["clock"] - ahead - began) * 1e6
    assert read_at - 100 <= child["ts"]
    assert encloses(parent, child)
