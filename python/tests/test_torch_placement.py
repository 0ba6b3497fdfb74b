"""Which daemons a PyTorch job uses: deployed ones, or its own."""

import ctypes
import logging.handlers
import os
import signal
import socket
import time
from datetime import timedelta
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from harness import Node, until
from torch_ranks import Job, await_end, daemon_pid, on, run

import p2pd
from netlab import NOBODY, Lab


def finding(node):
    """The variables of a rank that finds this node's daemon without being told to."""
    runtime = node.site.folder / node.name
    (runtime / "p2pd").mkdir(parents=True, exist_ok=True)
    (runtime / "p2pd" / "p2pd.sock").symlink_to(node.socket)
    return {"XDG_RUNTIME_DIR": str(runtime)}


def summed(rank, group=None):
    dist.all_reduce(x := torch.ones(300_000), group=group)
    assert (x == dist.get_world_size(group)).all()
    return daemon_pid(group)


def init(rank, init_method, size=2, backend="p2pd", timeout=60):
    dist.init_process_group(backend, init_method, timedelta(seconds=timeout), size, rank)


def bound_to_a_device(rank, init_method):
    with mock.patch("torch.accelerator.device_count", return_value=1):
        dist.init_process_group("p2pd", init_method, timedelta(seconds=60), 2, rank, device_id=torch.device("cuda:0"))
        dist.new_group([0])
    summed(rank)


def test_a_job_may_name_its_device(nodes):
    run(on(*nodes), bound_to_a_device, backend=None)


def logged(rank, init_method, size):
    logging.getLogger("p2pd").addHandler(log := logging.handlers.BufferingHandler(100))
    init(rank, init_method, size)
    pid = summed(rank)
    assert summed(rank, dist.new_group()) == pid
    return pid, [record.getMessage() for record in log.buffer]


def placed(variables):
    """Return the daemon of each rank, and all that the job logged."""
    pids, logs = zip(*run(variables, logged, len(variables), backend=None), strict=True)
    return list(pids), [line for log in logs for line in log]


def refused(rank, init_method):
    with pytest.raises(p2pd.DaemonError) as raised:
        init(rank, init_method)
    return str(raised.value)


def test_deployed_daemons_of_one_cluster_are_used_in_silence(site, bare):
    a, b = site.pair()
    assert placed([bare | finding(a), bare | finding(b)]) == ([a.process.pid, b.process.pid], [])


def test_with_no_daemon_a_job_starts_one_says_so_once_and_leaves_nothing(bare, tmp_path):
    folders = dict.fromkeys(("HOME", "XDG_CONFIG_HOME", "XDG_RUNTIME_DIR"), str(tmp_path))
    pids, (line,) = placed([bare | folders] * 3)
    assert len(set(pids)) == 1
    assert "writes to torch's store while the job starts could get in: P2PD_KEY_FILE" in line
    await_end(*pids)
    assert not list(tmp_path.iterdir())


def test_a_daemon_on_only_some_hosts_is_not_used(site, bare):
    node = Node(site, "a")
    pids, (line,) = placed([bare | finding(node), bare])
    assert pids[0] == pids[1] != node.process.pid
    assert "rank 1: no daemon is listening" in line


def test_daemons_of_two_clusters_are_not_used(site, bare):
    a, b = Node(site, "a"), Node(site, "b")
    pids, (line,) = placed([bare | finding(a), bare | finding(b)])
    assert not set(pids) & {a.process.pid, b.process.pid}
    assert "not in one cluster" in line


def waiting_for_the_other_job(rank, folder):
    pid = summed(rank)
    (folder / f"{pid}-{rank}").touch()
    until(lambda: len(list(folder.iterdir())) == 4, "the other job")
    return summed(rank)


def test_two_jobs_on_one_host_each_have_their_own(bare, tmp_path):
    jobs = [Job([bare] * 2, waiting_for_the_other_job, tmp_path) for _ in range(2)]
    (a, also_a), (b, also_b) = (job.results() for job in jobs)
    assert a == also_a != b == also_b
    await_end(a, b)


def outliving(rank, folder):
    pid = summed(rank)
    started_it = Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].split()[1] == str(os.getpid())
    dist.all_gather_object(starters := [None] * 3, started_it)
    survivors = dist.new_group([r for r in range(3) if not starters[r]])
    if not started_it:
        with pytest.raises(p2pd.PeerLostError):
            dist.recv(torch.zeros(1), starters.index(True))
        (folder / str(rank)).write_text(str(summed(rank, survivors)))
        dist.barrier(survivors)
        if not os.fork():  # like a DataLoader's worker, it has the socket and outlives the rank
            until((folder / "over").exists, "the test to end")
            os._exit(0)
    os.kill(os.getpid(), signal.SIGKILL)


def test_it_outlives_the_rank_that_started_it_and_ends_when_all_are_killed(bare, tmp_path):
    job = Job([bare] * 3, outliving, tmp_path)
    until(lambda: all(process.exitcode == -signal.SIGKILL for process in job.processes), "the ranks to die")
    first, second = (int(file.read_text()) for file in tmp_path.iterdir())
    assert first == second
    await_end(first)
    (tmp_path / "over").touch()
    job.results(killed=range(3))


def again_and_again(rank, init_method):
    store = dist.FileStore(init_method.removeprefix("file://"))
    for _ in range(4):
        dist.init_process_group("p2pd", store=store, rank=rank, world_size=2)
        summed(rank)
        dist.destroy_process_group()


def test_a_store_with_the_keys_of_an_earlier_group_serves_again(bare):
    run([bare] * 2, again_and_again, backend=None)


def test_a_key_file_takes_the_place_of_the_warning(site, bare):
    _, (line,) = placed([bare | {"P2PD_KEY_FILE": str(site.key)}] * 2)
    assert line.endswith("They use the key in P2PD_KEY_FILE.")


@pytest.mark.parametrize(
    ("first", "second", "cause"),
    [
        ({}, {"P2PD_SOCKET": "/nowhere/p2pd.sock"}, "rank 1: P2PD_SOCKET is set, but no p2pd daemon is listening"),
        ({"P2PD_KEY_FILE": "/nowhere/key"}, None, "/nowhere/key"),
        ({"P2PD_LINKS": "many"}, None, "P2PD_LINKS"),
        ({"P2PD_BINARY": "/nowhere/p2pd"}, None, "install the package with pip, or set P2PD_BINARY"),
    ],
)
def test_every_rank_is_told_of_a_bad_setting(bare, first, second, cause):
    errors = run([bare | first, bare | (first if second is None else second)], refused, backend=None)
    assert all(cause in error for error in errors), errors


def one_is_missing(rank, init_method):
    with pytest.raises(p2pd.TimeoutError, match=r"timed out after 2 s waiting for rank 2$"):
        init(rank, init_method, size=3, timeout=2)


def test_a_rank_that_never_comes_is_named(nodes):
    run(on(*nodes), one_is_missing, backend=None)


def within_gloo(rank):
    pair = dist.new_group([0, 2], backend="p2pd")
    dist.all_reduce(torch.ones(1))
    return summed(rank, pair) if rank != 1 else None


def test_a_group_of_p2pd_works_inside_a_gloo_job(bare):
    first, _, second = run([bare] * 3, within_gloo, backend="gloo")
    assert first == second
    await_end(first)


def in_groups(rank, groups):
    """Return this rank's daemon in each of the groups that it is in. Each list of them forms at the same time."""
    pids = []
    for together in groups:
        formed = [(ranks, dist.new_group(ranks, backend="p2pd")) for ranks in together]
        pids += [summed(rank, group) for ranks, group in formed if rank in ranks]
        dist.barrier()
    return pids


def test_groups_of_a_gloo_job_share_a_daemon_though_they_have_no_rank_in_common(bare):
    pids = run([bare] * 4, in_groups, [[[0, 1], [2, 3]], [[0, 2], [1, 3]]], backend="gloo")
    (pid,) = {pid for of_rank in pids for pid in of_rank}
    await_end(pid)


def in_groups_of_gloo(rank, init_method, groups):
    os.environ["GLOO_SOCKET_IFNAME"] = "eth1"
    init(rank, init_method, 4, "gloo")
    return in_groups(rank, groups)


@pytest.mark.usefixtures("namespaces")
@pytest.mark.parametrize(
    ("hosts", "groups", "daemons"),
    [
        pytest.param((1, 1, 2, 2), [[[0, 2], [1, 3]]], 2, id="the same hosts at once"),
        pytest.param((1, 2, 2, 3), [[[2, 3]], [[0, 1]]], 3, id="a host with a key that is not the first"),
        pytest.param((1, 1, 2, 2), [[[0, 1], [2, 3]], [[0, 2], [1, 3]]], 3, id="hosts with different keys"),
    ],
)
def test_groups_of_a_gloo_job_share_daemons_across_hosts(binary, bare, hosts, groups, daemons):
    with Lab("open", binary, hosts=max(hosts)) as lab:
        variables = [{"P2PD_BINARY": str(binary), "HOST": f"{lab.name}-{host}"} for host in hosts]
        results = run(variables, on_a_host, in_groups_of_gloo, groups, backend=None)
        pids = {pid for of_rank in results for pid in of_rank}
        assert len(pids) == daemons
        await_end(*pids)


def on_a_host(rank, init_method, body, *args):
    with open(f"/run/netns/{os.environ['HOST']}") as namespace:
        assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0
    return body(rank, init_method, *args)


def links_of(rank, init_method):
    pid, log = logged(rank, init_method, 4)
    daemon = dist.group.WORLD._get_backend(torch.device("cpu"))._group._owner
    transports = {link["transport"] for link in daemon.status()["links"] if link["role"] == "out"}
    dist.barrier()
    return pid, len(log), transports


@pytest.mark.usefixtures("namespaces")
def test_each_host_gets_one_daemon_which_obeys_the_variables(binary, bare):
    with Lab("open", binary, hosts=3) as lab:
        variables = [{"P2PD_BINARY": str(binary), "HOST": f"{lab.name}-{host}"} for host in (1, 2, 3, 1)]
        results = run([each | {"P2PD_TRANSPORT": "quic"} for each in variables], on_a_host, links_of, backend=None)
        pids, lines, transports = zip(*results, strict=True)
        assert (len(set(pids)), pids[0], sum(lines), transports) == (3, pids[3], 1, ({"quic"},) * 4)
        await_end(*pids)

        errors = run([each | {"P2PD_NAME": "twin"} for each in variables[:2]], on_a_host, refused, backend=None)
        assert all("two hosts both call their node 'twin'" in error for error in errors), errors

        lab.run(1, "nft", "add table ip w; add chain ip w in { type filter hook input priority 0; }")
        lab.run(1, "nft", "add rule ip w in meta l4proto tcp reject with tcp reset")
        errors = run(variables[:2], on_a_host, refused, backend=None)
        assert all("name it there in P2PD_LINK_PORT" in error for error in errors), errors


@pytest.mark.usefixtures("namespaces")
def test_another_user_cannot_attach_to_an_abstract_socket(site):
    name = f"@p2pd-test-{time.time_ns()}"
    Node(site, "a", f"--socket={name}")
    p2pd.connect(name).close()
    if not (child := os.fork()):
        try:
            os.setuid(NOBODY)
            with socket.socket(socket.AF_UNIX) as connection:
                connection.connect("\0" + name[1:])
                os._exit(len(connection.recv(1)))  # one that is let in is told that it sent no hello
        finally:
            os._exit(2)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 0
