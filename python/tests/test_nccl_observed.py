"""What status, top, metrics and profiles show of NCCL's connections."""

import json
import signal

import pytest
from harness import Node, freeze, series, until
from replayed import CHANNELS, DEPTH, SLICE, Rank, ring, step

SLICES = 16
BEYOND_A_RING = 128  # slices


def held_up(node, kind, seconds=0):
    """Return the first status whose waits lead to one holdup, of that kind."""

    def look():
        status = node.status()
        holdups = status["holdups"]
        return [holdup["kind"] for holdup in holdups] == [kind] and holdups[0]["seconds"] > seconds and status

    return until(look, f"a holdup that is {kind}")


def ends(status, direction):
    found = [end for end in status["connections"] if end["direction"] == direction]
    assert len(found) == CHANNELS
    return found


def await_waits(node, direction, waits_for):
    def look():
        found = ends(node.status(), direction)
        return all(end["waits_for"] == waits_for for end in found) and found

    return until(look, f"a wait for the {waits_for}")


def test_waits_are_followed_across_nodes_to_a_rank_that_is_late(site):
    a, b = site.pair()
    c = Node(site, "c", f"--join={a.gossip}")
    until(lambda: len(b.status()["members"]) == 3, "the third node")
    first, second, late, fourth = ranks = ring(b, a, c, c)
    step(ranks, SLICES)
    assert a.status()["holdups"] == []

    for rank in (first, second, fourth):
        rank.begin(SLICES)
    status = held_up(a, "idle", seconds=1)
    assert status["holdups"][0]["root"] == late.identity
    for end in await_waits(a, "receive", "process"):
        assert (end["process"], end["peer"], end["state"]) == (second.identity, first.identity, "connected")
        assert (end["queued_requests"], end["queued_bytes"]) == (DEPTH, 0)
        assert end["bytes"] >= end["requests"] * SLICE > SLICES * SLICE
    assert a.connect().status()["holdups"][0]["root"] == late.identity
    bystander = Node(site, "d", f"--join={a.gossip}").connect()
    assert until(lambda: bystander.status()["holdups"], "a node with no rank to say so")[0]["root"] == late.identity
    assert bystander.status(local=True)["holdups"] == []

    chain = f"for {first.name}, which waits for {fourth.name}, which waits for {late.name}; that process waits for no"
    for text in (a.run("status"), a.run("top", "--interval=10ms")):
        assert chain in text
        [row] = (line for line in text.splitlines() if "from rank 0 on b" in line)
        assert row.split()[7] == str(CHANNELS)
        assert f"{CHANNELS * DEPTH} requests, 0 B" in row
        assert row.endswith("for the process")

    late.begin(SLICES)
    for rank in ranks:
        rank.finish()
    assert a.status()["holdups"] == []


def test_a_rank_that_is_stopped_in_a_wait_is_named_by_status_and_by_a_profile(site, tmp_path):
    a, b = site.pair()
    waiter, stopped = ranks = ring(a, b)
    step(ranks, SLICES)  # The profile must leave this out.
    stopped.begin(SLICES)
    await_waits(b, "receive", "process")
    freeze(stopped.process)

    with a.connect().profile(all_nodes=True, operations_only=True, dump_to=tmp_path) as profile:
        waiter.begin(SLICES)
        for node in (a, b):
            # A profile samples a wait, and may miss its two ends. So this lasts well over the second that is asserted.
            [holdup] = held_up(node, "stopped", seconds=2)["holdups"]
            assert holdup["root"] == stopped.identity
        assert f"for {stopped.name}; that process has not polled" in a.run("status")
        assert f"{stopped.name} has not polled" in b.run("status")
        assert series(b)["p2pd_connection_unpolled_seconds"] > 1
        assert series(a)['p2pd_connection_longest_wait_seconds{direction="receive",peer="b"}'] > 1
        unread = [end["queued_bytes"] for end in ends(b.status(), "receive")]
        assert min(unread) >= 2 * SLICE
        stopped.process.send_signal(signal.SIGCONT)
        for rank in ranks:
            rank.finish()
    step(ranks, SLICES)  # And this.

    summary = profile.summary()
    straggler = summary["straggler"]
    assert straggler["process"] == stopped.identity
    assert straggler["seconds"] > max(1, straggler["own_seconds"])
    assert [end["requests"] for end in summary["connections"] if end["process"] == waiter.identity] == [SLICES] * 4
    at_stopped = [end for end in ends_of(summary, stopped) if end["direction"] == "receive"]
    assert all(end["queued_bytes"]["max"] >= end["queued_bytes"]["p90"] >= min(unread) for end in at_stopped)
    assert [end["queued_requests"]["p50"] for end in at_stopped] == [DEPTH] * CHANNELS

    trace = json.loads(profile.files[0].read_text())
    assert [node["ranks"] for node in trace["p2pd"]["nodes"]] == [[0], [1]]
    events = trace["traceEvents"]
    assert sum(event["dur"] for event in events if event["name"] == "waits for the peer") > CHANNELS * 1e6
    counter = f"queued bytes: connection {at_stopped[0]['name']} of rank 1"
    lengths = [event["args"]["length"] for event in events if event["name"].startswith(counter)]
    assert (max(lengths), lengths[-1]) == (at_stopped[0]["queued_bytes"]["max"], 0)


def ends_of(summary, rank):
    return [end for end in summary["connections"] if end["process"] == rank.identity]


def test_a_sender_blames_a_receiver_that_does_not_read(site):
    a, b = site.pair()
    sender, receiver = ranks = ring(a, b, pattern="stream")
    step(ranks, SLICES)
    a.run("profile", "start", "--all")
    sender.begin(BEYOND_A_RING)
    await_waits(a, "send", "process")
    assert "MiB unread" in held_up(a, "idle")["holdups"][0]["cause"]
    assert f"for {receiver.name}, which itself waited 0s" in a.run("profile", "summary")
    a.run("profile", "discard")
    receiver.begin(BEYOND_A_RING)
    for rank in ranks:
        rank.finish()


def test_a_sender_blames_a_network_that_does_not_deliver(site):
    a, b = site.pair()
    sender, _ = ranks = ring(a, b, pattern="stream")
    # The step is short, since its bytes stay in the sender's ring if b freezes before it reports them as read.
    step(ranks, SLICES)

    freeze(b.process)
    with a.connect().profile() as profile:
        sender.begin(BEYOND_A_RING)
        assert all(end["queued_bytes"] > 1 << 20 for end in await_waits(a, "send", "network"))
    summary = profile.summary()
    assert summary["straggler"] is None
    assert [end["network_seconds"] > 0.25 for end in summary["connections"]] == [True] * CHANNELS


def test_a_rank_whose_sender_never_connects_says_so(site):
    node = Node(site, "a")
    rank = Rank(node, 3, "ring")
    status = held_up(node, "absent")
    assert f"{rank.name} has waited" in status["holdups"][0]["cause"]
    assert {end["state"] for end in ends(status, "receive")} == {"connecting"}
    assert "from a sender" in node.run("status")


@pytest.mark.parametrize("how", ["closes", "dies"])
def test_totals_outlast_connections(site, how):
    a, b = site.pair()
    ranks = ring(a, b)
    step(ranks, SLICES)
    assert series(a)['p2pd_connections{state="connected"}'] == 2 * CHANNELS
    step(ranks, SLICES)  # No scrape sees this while the connections are open.
    if how == "dies":
        ranks[1].process.kill()
        until(lambda: not ends_that_send(a), "the senders to fail")
    for rank in ranks:
        rank.process.stdin.close()
    until(lambda: not a.status()["connections"], "the connections to close")

    shown = series(a)
    requests = 2 * SLICES * CHANNELS
    for direction in ("send", "receive"):
        assert shown[f'p2pd_connection_requests_total{{direction="{direction}"}}'] == requests
        assert (
            requests * SLICE
            <= shown[f'p2pd_connection_bytes_total{{direction="{direction}"}}']
            < requests * SLICE * 1.01
        )
    assert shown['p2pd_connections{state="connected"}'] == 0
    assert shown['p2pd_connection_waited_seconds_total{direction="receive",peer="b"}'] > 0
    failures = {name: count for name, count in shown.items() if "connection_failures" in name and count}
    assert failures == ({'p2pd_connection_failures_total{cause="peer_lost"}': CHANNELS} if how == "dies" else {})


def ends_that_send(node):
    return [end for end in node.status()["connections"] if end["direction"] == "send"]


def test_a_restart_is_a_problem_while_it_lasts_and_adds_nothing_to_the_new_totals(site):
    a, b = site.pair()
    ranks = ring(a, b)
    step(ranks, SLICES)
    b.stop()
    awaited = f'node "b" is awaited by {2 * CHANNELS} connections: '
    until(lambda: any(problem.startswith(awaited) for problem in a.status()["problems"]), "the problem")
    assert "reconnecting" in a.run("status")

    b.start()
    until(lambda: series(b)['p2pd_connections{state="connected"}'] == 2 * CHANNELS, "the connections to return")
    step(ranks, SLICES)
    assert series(b)['p2pd_connection_requests_total{direction="send"}'] == SLICES * CHANNELS
    assert a.status()["problems"] == []
