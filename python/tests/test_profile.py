"""Remote profiling from Python and from the command line."""

import gc
import gzip
import json
import signal
import sys
import time

import numpy as np
import pytest
from harness import ROOT, Node, form, form_over, freeze, learns, output, until

import p2pd

BACKLOG = 32
ODD_NAME = '"rank": 7 </script>\\\n\x1b[31m名'


def events(path, phase, name=None):
    trace = json.loads(path.read_text())
    return [event for event in trace["traceEvents"] if event["ph"] == phase and name in (None, event["name"])]


def back_up(daemon, ranks):
    """Rank 0 has all its sends waiting before rank 1 receives the first."""
    sends = [ranks[0].isend(np.ones(1 << 16), 1) for _ in range(BACKLOG)]
    until(lambda: daemon.status(ranks[0].name)["groups"][0]["queued"] == BACKLOG, "the backlog")
    for send in sends:
        ranks[1].recv(0)
        send.wait()


def test_a_known_backlog_shows_in_the_trace_and_the_summary(nodes, ranks, tmp_path):
    daemon = nodes[0].connect()
    with daemon.profile(all_nodes=True, dump_to=tmp_path) as profile:
        back_up(daemon, ranks)
    lengths = [event["args"]["length"] for event in events(profile.files[0], "C", f"queue: rank 0 of {ranks[0].name}")]
    assert lengths == [*range(1, BACKLOG + 1), *reversed(range(BACKLOG))]
    summary = profile.summary(queue_limit=BACKLOG)
    sender, receiver = (queue for queue in summary["queues"] if "group" in queue)
    assert (sender["count"], sender["min"], sender["mean"], sender["max"], receiver["max"]) == (64, 0, 16, 32, 1)
    assert 0 < sender["seconds_at_limit"] < summary["seconds"]
    assert 0 < sender["time_weighted_mean"] < BACKLOG
    assert profile.summary("a")["queues"][0]["seconds_at_limit"] == 0
    on_links = [queue for queue in summary["queues"] if "tag" in queue]
    assert (
        sum(queue["count"] for queue in on_links) >= 2 * sum(link["chunks"] for link in summary["links"]) >= 2 * BACKLOG
    )
    assert sum(link["bytes"] for link in summary["links"]) >= BACKLOG * 8 << 16


def test_hta_finds_the_same_queue_lengths(site, tmp_path):
    from hta.trace_analysis import TraceAnalysis  # noqa: PLC0415 - it is slow to import

    a, b = site.pair()
    daemons = [node.connect() for node in (a, b, b)]
    world, pair = form_over(ODD_NAME, daemons), form_over("pair", [daemons[2], daemons[0]])
    with daemons[0].profile(all_nodes=True) as profile:
        back_up(daemons[2], pair)
        for size in (1, 1 << 18):  # the small ones start within a microsecond of their submission
            for future in [rank.iall_reduce(np.ones(size)) for rank in world for _ in range(20)]:
                future.wait()
        world[1].irecv(0)
        until(lambda: daemons[1].status(ODD_NAME)["groups"][0]["queued"], "one that never starts")
    (tmp_path / "hta").mkdir()
    (tmp_path / "hta/p2pd-rank-9.json.gz").touch()
    files = profile.dump(tmp_path / "hta", format="hta")
    assert sorted(file.name for file in (tmp_path / "hta").iterdir()) == [
        f"p2pd-rank-{rank}.json.gz" for rank in range(3)
    ]
    [trace] = profile.dump(tmp_path)
    assert "ncclKernel" not in trace.read_text()
    assert events(trace, "X", "reduce")
    exported = json.loads(gzip.decompress(files[0].read_bytes()))
    kernel = next(e for e in exported["traceEvents"] if e["name"] == "ncclKernel_all_reduce")
    assert (kernel["args"]["operation"], kernel["args"]["group"]) == ("all_reduce", ODD_NAME)

    analysis = TraceAnalysis(trace_dir=str(tmp_path / "hta"))
    series, table = analysis.get_queue_length_time_series([0, 1, 2]), analysis.get_queue_length_summary([0, 1, 2])
    queues = [queue for queue in profile.summary()["queues"] if "group" in queue]
    assert len(queues) == len(table) == 5
    names = {
        "count": "count",
        "mean": "mean",
        "std": "std",
        "min": "min",
        "25%": "p25",
        "50%": "p50",
        "75%": "p75",
        "max": "max",
    }
    for queue in queues:
        theirs = series[queue["hta_rank"]].query(f"stream == {queue['hta_stream']}")
        ours = events(trace, "C", f"queue: rank {queue['rank']} of {queue['group']}")
        assert list(theirs["queue_length"]) == [event["args"]["length"] for event in ours]
        their_times, our_times = list(theirs["ts"] - theirs["ts"].min()), [e["ts"] - ours[0]["ts"] for e in ours]
        # Each dump compares another node's clock anew, which stretches its times a little.
        stretch = 1 if queue["node"] == "a" else their_times[-1] / our_times[-1]
        assert stretch == pytest.approx(1, abs=0.1)
        assert their_times == pytest.approx([stretch * time for time in our_times], abs=len(ours))
        row = table.loc[queue["hta_rank"], queue["hta_stream"]]["queue_length"]
        assert dict(row) == pytest.approx({name: queue[field] for name, field in names.items()})
    kinds = analysis.get_gpu_kernel_breakdown(visualize=False)[0].set_index("kernel_type")["percentage"]
    assert kinds["COMMUNICATION"] == 100


def await_callers(daemon, group, callers):
    """Wait until each of these ranks is known, on the daemon's node, to have been waiting for a while."""

    def waiting():
        [diagnosis] = daemon.status(group)["diagnoses"]
        return [number for number, rank in enumerate(diagnosis["ranks"]) if rank["state"] == "waiting"]

    until(lambda: waiting() == callers, f"ranks {callers} to wait")


def test_one_node_alone_can_name_the_rank_that_others_waited_for(nodes):
    ranks = form("slow", nodes[0], nodes[1], nodes[1], nodes[1])
    daemon, prompt = nodes[0].connect(), [0, 1, 3]
    with daemon.profile() as here, daemon.profile(["a", "b"]) as both:
        for _ in range(3):
            barriers = [ranks[rank].ibarrier() for rank in prompt]
            await_callers(daemon, "slow", prompt)
            ranks[2].barrier()
            for barrier in barriers:
                barrier.wait()
    assert [(s["rank"], s["node"]) for s in (here.summary()["straggler"], both.summary()["straggler"])] == [
        (2, ""),
        (2, "b"),
    ]


def test_the_summary_of_a_stuck_collective_names_who_has_not_called(site):
    a, b = site.pair()
    ranks = form("stuck", a, b, b)
    daemon = a.connect()
    with daemon.profile(all_nodes=True) as profile:
        ranks[0].ibarrier()
        ranks[1].ibarrier()
        await_callers(daemon, "stuck", [0, 1])
    assert profile.summary()["straggler"]["rank"] == 2


def test_a_merged_trace_has_each_transfer_inside_the_call_that_made_it(nodes, ranks, tmp_path):
    import torch  # noqa: PLC0415

    with nodes[1].connect().profile(all_nodes=True, dump_to=tmp_path) as profile, torch.profiler.profile() as theirs:
        for _ in range(3):
            receive = ranks[1].irecv(0)
            with torch.profiler.record_function("step"):
                time.sleep(0.005)
                ranks[0].send(torch.ones(1 << 20), 1)
                time.sleep(0.005)
            receive.wait()
    theirs.export_chrome_trace(str(tmp_path / "torch.json.gz"))
    nodes[0].run(
        "profile", "merge", tmp_path / "torch.json.gz", *profile.files, "-o", merged := tmp_path / "merged.json"
    )
    slack = 1e6 * profile.nodes["a"]["clock_error_seconds"]
    steps, sends = events(merged, "X", "step"), events(merged, "X", "send")
    assert len(steps) == 3
    for step, send in zip(steps, sends, strict=True):
        assert step["ts"] - slack < send["ts"] < send["ts"] + send["dur"] < step["ts"] + step["dur"] + slack


def test_periodic_dumps_lose_nothing(nodes, ranks, tmp_path):
    with nodes[0].connect().profile("b", dump_to=tmp_path, every=0.02) as profile:
        sent = 0
        while len(profile.files) < 3 or sent < 100:
            receive = ranks[1].irecv(0)
            ranks[0].send(b"x", 1)
            receive.wait()
            sent += 1
    received = [event["args"] for file in profile.files for event in events(file, "X", "recv")]
    assert [args["number"] for args in received if args["result"] == "ok"] == list(range(1, sent + 1))
    assert [file.parent.name for file in profile.files[:2]] == ["0001", "0002"]


def test_a_recording_ends_with_whoever_started_it(site):
    a, b = site.pair("--grace=1s")
    trainer = a.trainer("p = p2pd.connect().profile(all_nodes=True); input()")
    forgotten = a.connect().profile("b")
    until(lambda: len(b.status()["recordings"]) == 2, "both")
    trainer.kill()
    del forgotten
    gc.collect()
    until(lambda: not b.status()["recordings"], "both to end")
    a.run("profile", "start", "--all")
    a.process.kill()
    until(lambda: not b.status()["recordings"], "the lease to run out")


def test_the_command_names_an_unreachable_node_and_gives_the_rest(site, tmp_path):
    a, b = site.pair()
    c = Node(site, "c", f"--join={a.gossip}")
    until(lambda: all(len(node.status()["members"]) == 3 for node in (a, b, c)), "the third")
    ranks = form(ODD_NAME, a, b)
    assert a.run("profile", "start", "--all").count(" recording ") == 3
    assert "b     paused" in a.run("profile", "pause", "--node", "b")
    back_up(a.connect(), ranks)
    a.run("profile", "resume")
    freeze(c.process)
    commands = [a.cli("profile", *words) for words in (["summary"], ["dump", tmp_path])]
    (table, _), (wrote, warning) = (command.communicate() for command in commands)
    assert 'Node "c" is missing' in table
    assert 'Node "c" is missing' in warning
    assert "\x1b" not in table
    assert wrote == f"wrote {tmp_path}/p2pd.trace.json\n"
    assert len(events(tmp_path / "p2pd.trace.json", "X", "send")) == BACKLOG
    c.process.send_signal(signal.SIGCONT)
    assert a.run("profile", "stop").count(" stopped ") == 3
    [sends] = json.loads(a.run("profile", "summary", "--json"))["operations"]
    assert (sends["operation"], sends["count"]) == ("send", BACKLOG)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"nodes": []}, "nodes must be"),
        ({"nodes": 3}, "nodes must be"),
        ({"nodes": "all"}, 'no node "all"'),
        ({"every": 1}, "needs dump_to"),
        ({"format": "pdf"}, "perfetto or hta"),
        ({"duration": 0}, "above 0"),
        ({"duration": float("inf")}, "at most a year"),
        ({"buffer": "1MiB"}, "buffer must be an integer"),
    ],
)
def test_bad_options_are_named(nodes, options, cause):
    with pytest.raises(p2pd.InvalidError, match=cause):
        nodes[0].connect().profile(**options)


@pytest.mark.slow
def test_the_example_finds_its_slow_rank(bare, tmp_path, monkeypatch):
    for name, value in bare.items():
        monkeypatch.setenv(name, value)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    example = [ROOT / "examples/profile_ddp.py", "--steps=20", "--width=32"]
    printed = output(*torchrun, "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", *example, cwd=tmp_path)
    assert learns(printed)
    assert "for rank 1 on node" in printed
    assert ": 0 times" not in printed
    assert len(events(tmp_path / "traces/p2pd.trace.json", "X", "all_reduce")) >= 40
