"""What a person sees of a job that is stuck."""

import json
import os
import re
import secrets
import shutil
import subprocess

import numpy as np
import pytest
from harness import form, form_over, freeze, missing, output, until

import p2pd


def test_status_and_a_timeout_name_a_frozen_trainer(site):
    a, b = site.pair()
    trainer = b.trainer("g = p2pd.connect().group('job', 1, 2); f = g.irecv(0); print(); input()")
    group = a.connect().group("job", 0, 2)
    trainer.stdout.readline()
    freeze(trainer)
    group.isend(np.ones(1 << 20), 1)
    cause = f'rank 0 waits for rank 1; rank 1 (pid {trainer.pid}) on node "b" has not answered its daemon for'
    until(lambda: cause in a.run("status"), "the diagnosis")
    view = b.run("status", "--group", "job")
    assert re.search(r"0 +a +\d+ +waits for 1 +1 +send #1 to rank 1, queued for [\d.]+m?s", view), view
    assert re.search(rf"1 +b +{trainer.pid} +frozen \(cause\)", view), view
    with pytest.raises(p2pd.TimeoutError, match=re.escape(cause)):
        group.recv(1, timeout=0.5)
    assert 'has a rank in group "other"' in a.cli("status", "--group", "other").communicate()[1]


def test_status_says_who_has_not_joined(site):
    a, b = site.pair()
    b.trainer("p2pd.connect().group('job', 1, 3)")
    [diagnosis] = until(lambda: json.loads(a.run("status", "--group=job", "--json"))["diagnoses"], "the claim")
    assert [rank["state"] for rank in diagnosis["ranks"]] == ["missing", "joining", "missing"]
    assert diagnosis["cause"] == "the group is waiting for ranks 0 and 2 to join"


def test_a_description_is_checked_cut_and_shown_as_text(site):
    a, b = site.pair()
    daemon = a.connect()
    with pytest.raises(p2pd.InvalidError, match="description must be a string"):
        daemon.group("job", 0, 1, description=7)
    with daemon.group("job", 0, 1, description="\x1b\0\ud800" + "é" * 500):
        [group] = until(lambda: b.connect().status()["cluster"]["groups"], "the group")
        assert group["description"] == "\x1b\0\ufffd" + "é" * 125
        assert group["ranks"] == [{"rank": 0, "role": "", "node": "a", "pid": os.getpid()}]
        assert r"job    \x1b\x00" in b.run("status")


def test_commands_find_the_daemons_of_a_users_jobs(site, bare):
    jobs, clients = [secrets.token_hex(8) for _ in range(2)], []
    for job in jobs:
        command = [site.binary, "serve", f"--private={job}", f"--key-file={site.key}"]
        with subprocess.Popen(["setsid", "-f", *command], env=os.environ | bare, stderr=subprocess.PIPE) as starter:
            assert starter.stderr.read() == b""
        site.clients.append(p2pd.connect(f"@p2pd-{job}"))
        clients.append(site.clients[-1].group(f"of {job}", 0, 1))
    assert set(re.findall(r"a job's own at @p2pd-(\w+)", output(site.binary, "status"))) == set(jobs)
    for job in jobs:
        assert f"Group of {job}" in output(site.binary, "top", "--group", f"of {job}", "--interval=1ms")
    refusal = subprocess.run([site.binary, "profile", "start"], capture_output=True, text=True, check=False).stderr
    assert all(f"--socket @p2pd-{job}" in refusal for job in jobs)


def test_top_does_not_keep_a_jobs_daemon_alive(site, bare):
    job = secrets.token_hex(8)
    command = [site.binary, "serve", f"--private={job}", f"--key-file={site.key}"]
    with subprocess.Popen(command, env=os.environ | bare, stderr=subprocess.PIPE) as daemon:
        assert daemon.stderr.read() == b""
        rank = p2pd.connect(f"@p2pd-{job}")
        with subprocess.Popen([site.binary, "top", "--frames=6000", "--interval=10ms"], stdout=subprocess.PIPE) as top:
            assert top.stdout.readline()
            rank.close()
            assert top.communicate()[0].count(b"p2pd") < 5000
        assert daemon.wait() == 0


def test_top_draws_bars_fits_its_window_and_gives_it_back(site):
    if not shutil.which("tmux"):
        missing("it needs tmux")
    a, b = site.pair("--links=4")
    ranks = form("job\x1b[2J", a, b)

    def tmux(*words):
        return output("tmux", "-u", "-f", os.devnull, "-S", site.folder / "tmux", *words)

    def screen_under_load():
        send = ranks[0].isend(np.ones(1 << 20), 1)
        ranks[1].recv(0)
        send.wait()
        return tmux("capture-pane", "-p")

    command = f"echo before; {site.binary} top --socket {a.socket} --interval 0.1; echo ended with $?; read line"
    tmux("new-session", "-d", "-x", "80", "-y", "30", command)
    try:
        summed = until(lambda: re.search(r"(?s).*\n +b +tcp lo +[4-8] .*bit/s █.*", screen_under_load()), "one bar")[0]
        assert len(re.findall("bit/s [█·]", summed)) == 1
        tmux("send-keys", "l")
        view = until(lambda: re.search(r"(?s).*(\n +b +\d +out .*bit/s █.*){4}", screen_under_load()), "four bars")[0]
        assert r"job\x1b[2J" in view
        tmux("resize-window", "-x", "60", "-y", "8")
        assert until(
            lambda: re.match(r"(?s)node a, .*more lines; l sums links by peer, q quits\n$", tmux("capture-pane", "-p")),
            "a short view",
        )
        tmux("send-keys", "q")
        until(lambda: "before\nended with 0" in tmux("capture-pane", "-p", "-S", "-"), "the shell's screen")
    finally:
        tmux("kill-server")


def test_a_timeout_leads_through_a_group_that_timed_out_just_before(site):
    a, b = site.pair()
    middle = b.connect()
    first, second = form_over("first", [a.connect(), middle]), form_over("second", [middle, a.connect()])
    with pytest.raises(p2pd.TimeoutError):
        second[0].barrier(timeout=0.4)
    with pytest.raises(p2pd.TimeoutError, match='in group "second", as its rank 0; there, rank 0 waits for rank 1'):
        first[0].barrier(timeout=0.6)
