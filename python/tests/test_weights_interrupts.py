"""Signals that come while a fetch fills `out`, or while ranks publish."""

import signal

import pytest
from harness import PATIENCE, freeze
from test_interrupts import at_each_point

import p2pd

# The first slice that is written sends the signals, and each says how much of `out` is new when its handler runs.
WORKER = """
    import os, signal, sys
    from p2pd import _piece

    daemon, out = p2pd.connect(), {"w": bytearray(16 << 20)}
    version = daemon.publish("m", {"w": bytes([1]) * len(out["w"])})
    write = _piece.Piece.write

    def write_first(*args):
        _piece.Piece.write = write
        write(*args)
        print("begun")
        sys.stdin.readline()

    def handler(number, _):
        print(out["w"].count(1) / len(out["w"]))
        raise KeyboardInterrupt if number == signal.SIGINT else SystemExit

    signal.signal(signal.SIGINT, handler)
    signal.signal(signal.SIGTERM, handler)
    _piece.Piece.write = write_first
    try:
        daemon.fetch("m", out=out)
    except BaseException as error:
        print(type(error).__name__, error.__cause__)
    if not error_expected:
        print(daemon.fetch("m").version == version)
"""


def begin(node, error_expected=False):
    worker = node.trainer(WORKER.replace("error_expected", str(error_expected)))
    assert worker.stdout.readline() == "begun\n"
    return worker


@pytest.mark.parametrize(("how", "raised"), [(signal.SIGINT, "KeyboardInterrupt"), (signal.SIGTERM, "SystemExit")])
def test_a_handler_runs_once_out_is_whole(nodes, how, raised):
    worker = begin(nodes[0])
    for _ in range(3):
        worker.send_signal(how)
    assert worker.communicate("\n")[0] == f"1.0\n{raised} None\nTrue\n"


@pytest.mark.slow
def test_a_frozen_daemon_does_not_hold_an_interrupt_back(site):
    node, _ = site.pair()
    worker = begin(node, error_expected=True)
    freeze(node.process)
    worker.send_signal(signal.SIGINT)
    share, outcome = worker.communicate("\n")[0].splitlines()
    assert 0 < float(share) < 1
    assert outcome.startswith("KeyboardInterrupt")
    assert outcome.endswith("out may hold parts of two versions")


@pytest.mark.slow
def test_an_interrupt_at_each_point_of_a_joint_publish_leaves_the_rank_free_for_the_next(nodes):
    with p2pd.connect(nodes[0].socket) as daemon, daemon.group("publishers", 0, 1) as group:

        def publish():
            return daemon.publish("joint", {"w": b""}, group=group, timeout=PATIENCE)

        versions = [publish() for _ in at_each_point(daemon, publish, last=())]
    assert versions == sorted(set(versions))
