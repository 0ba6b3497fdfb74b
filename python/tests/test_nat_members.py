"""Membership where only one port of one host can be dialled. Flags are defaults unless shown."""

import contextlib
import os
import signal
import socket
import time

import pytest
import torch.distributed as dist
from harness import until
from jobs import grow
from test_torch_own_restarts import kill_daemon, own_node, wrapped
from test_torch_placement import init, on_a_host, summed
from torch_ranks import daemon_pid, run

import nat
import p2pd
from netlab import Cluster, Lab, address

pytestmark = pytest.mark.usefixtures("namespaces")
STORE_PORT, OPEN_PORT = 29500, 29501


class Host:
    """What jobs.grow needs of a node."""

    def __init__(self, daemon):
        self.connect = lambda: daemon


def names(cluster, host, kind="members"):
    return sorted(member["name"] for member in cluster.status(host)[kind] or [])


def only_open(lab, host, *ports):
    """Let nothing in but TCP to these ports, and the answers to what the host has sent over TCP."""
    rules = ["iif lo accept", f"tcp dport {{ {', '.join(map(str, ports))} }} accept", "tcp flags & ack != 0 accept"]
    chain = "add table ip wall; add chain ip wall in { type filter hook input priority 0; policy drop; }"
    lab.run(host, "nft", "; ".join([chain, *(f"add rule ip wall in {rule}" for rule in rules)]))


def test_hosts_behind_nat_with_one_private_address_send_fetch_and_form_an_elastic_job(binary):
    with Lab("twins", binary, hosts=4) as lab, contextlib.ExitStack() as clients:
        only_open(lab, 1, 7460)
        cluster = nat.start(lab)
        daemons = [clients.enter_context(p2pd.connect(cluster.socket(host))) for host in cluster.daemons]
        assert nat.wrong_sends(nat.form(daemons, "job"), 1 << 20) == 0
        assert nat.wrong_fetches(daemons, 1 << 20) == 0
        for job in grow([Host(daemon) for daemon in daemons[1:]], "elastic", None, None, None):
            job.close()
        assert not [host for host in cluster.daemons if "was lost" in cluster.log(host)]


@pytest.mark.slow
def test_one_forwarded_port_is_enough_though_its_node_does_not_know_of_it(binary):
    with Lab("nat", binary, hosts=4) as lab, contextlib.ExitStack() as clients:
        cluster = Cluster(lab)
        cluster.serve(2)
        for host in (3, 4):
            cluster.serve(host, f"--join={address(2)}:40002")
        cluster.await_members()
        daemons = [clients.enter_context(p2pd.connect(cluster.socket(host))) for host in cluster.daemons]
        assert nat.wrong_sends(nat.form(daemons, "job"), 1 << 20) == 0


@pytest.mark.slow
@pytest.mark.parametrize("port", [7460, 7461])
def test_a_bare_host_is_enough_whichever_of_its_ports_is_open(binary, port):
    with Lab("open", binary, hosts=3) as lab, contextlib.ExitStack() as clients:
        only_open(lab, 1, port)
        for host in (2, 3):
            only_open(lab, host, OPEN_PORT)
        cluster = nat.start(lab)
        daemons = [clients.enter_context(p2pd.connect(cluster.socket(host))) for host in cluster.daemons]
        assert nat.wrong_sends(nat.form(daemons, "job"), 1 << 20) == 0


@pytest.mark.slow
def test_no_member_flaps_when_a_nat_changes_its_address(binary):
    with Lab("nat", binary, hosts=4) as lab:
        cluster = nat.start(lab)
        time.sleep(10)
        lab.netlab("move", 3, "198.18.1.33")
        time.sleep(20)
        assert not [cluster.log(host) for host in cluster.daemons if "was lost" in cluster.log(host)]


@pytest.mark.slow
@pytest.mark.parametrize("host", [1, 3], ids=["the seed", "a hidden node"])
def test_a_node_is_missed_and_found_again_after_a_split_and_after_a_crash(binary, host):
    with Lab("nat", binary, hosts=4) as lab:
        cluster = nat.start(lab)
        lab.netlab("cut", host, 1)
        until(lambda: f"h{host}" in names(cluster, 2, "lost"), "the loss")
        until(lambda: names(cluster, host) == [f"h{host}"], "it to be alone")
        lab.netlab("heal", host, 1)
        cluster.await_members()

        cluster.daemons[host].kill()
        cluster.daemons[host].wait()
        cluster.serve(host, *([f"--join={address(1)}"] if host != 1 else []))
        cluster.await_members()
        until(lambda: cluster.status(2)["members"] == cluster.status(host)["members"], "its new run to be known")
        with contextlib.ExitStack() as clients:
            daemons = [clients.enter_context(p2pd.connect(cluster.socket(each))) for each in cluster.daemons]
            assert nat.wrong_sends(nat.form(daemons, "job"), 1 << 20) == 0


@pytest.mark.slow
def test_of_two_hidden_nodes_with_one_name_and_one_address_the_later_stops(binary):
    with Lab("twins", binary, hosts=3) as lab:
        cluster = Cluster(lab)
        cluster.serve(1)
        cluster.serve(2, f"--join={address(1)}")
        cluster.await_members()
        before = cluster.status(1)["members"]
        cluster.serve(3, f"--join={address(1)}", "--name=h2")
        assert cluster.daemons[3].wait(60) != 0
        assert 'is named "h2" already' in cluster.log(3)
        assert cluster.daemons[2].poll() is None
        assert cluster.status(1)["members"][1]["incarnation"] == before[1]["incarnation"]


def in_a_job(rank, _, master, size, body, *args):
    host = master if rank else "127.0.0.1"  # A NAT does not lead back to its own host.
    init(rank, f"tcp://{host}:{STORE_PORT}", size)
    result = body(rank, *args)
    dist.barrier()
    return result


def own_job(lab, hosts, master, body, *args, of_rank_0=None):
    variables = [{"P2PD_BINARY": str(lab.binary), "HOST": f"{lab.name}-{host}", **nat.NO_DNS} for host in hosts]
    variables[0] |= of_rank_0 or {}
    return run(variables, on_a_host, in_a_job, master, len(hosts), body, *args, backend=None)


def forward(lab, *ports):
    """Have host 2's NAT pass these ports on, under the same numbers."""
    lab.run("router2", "nft", f"add rule ip nat in iifname eth1 tcp dport {{ {', '.join(ports)} }} dnat to 198.19.2.2")


def with_a_subgroup(rank):
    summed(rank)
    hidden = dist.new_group([1, 2])
    if rank:
        summed(rank, hidden)


def test_a_job_with_its_own_daemons_needs_one_port_beside_the_stores(binary, bare):
    with Lab("nat", binary, hosts=4) as lab:
        forward(lab, str(STORE_PORT), str(OPEN_PORT))
        own_job(lab, (2, 3, 4), address(2), with_a_subgroup, of_rank_0={"P2PD_LINK_PORT": str(OPEN_PORT)})


def killed_in_turn(rank):
    summed(rank)
    for victims in ([1], [0], [0, 1, 2]):
        dist.barrier()
        if rank in victims:
            os.kill(daemon_pid(), signal.SIGKILL)
        summed(rank)
    summed(rank, dist.new_group())


@pytest.mark.slow
@pytest.mark.parametrize(
    "of_rank_0",
    [{"P2PD_LINK_PORT": str(OPEN_PORT)}, {"P2PD_LINK_PORT": "7460", "P2PD_ADVERTISE": f"{address(2)}:40002"}],
    ids=["the same number", "another number"],
)
def test_own_daemons_come_back_behind_a_forwarded_port(binary, bare, of_rank_0):
    with Lab("nat", binary, hosts=4) as lab:
        forward(lab, str(STORE_PORT), str(OPEN_PORT))
        own_job(lab, (2, 3, 4), address(2), killed_in_turn, of_rank_0=of_rank_0)


def losing_its_ports(rank, gate):
    summed(rank)
    with contextlib.ExitStack() as taken:
        if rank == 0:
            node = own_node()
            gate.touch()
            kill_daemon()
            for old in (node["addresses"][0], node["gossip"][0]):
                squatter = taken.enter_context(socket.socket(type=socket.SOCK_DGRAM))
                squatter.bind(("", int(old.rpartition(":")[2])))
            gate.unlink()
        summed(rank)


@pytest.mark.slow
def test_hidden_daemons_find_the_one_that_can_be_dialled_on_its_spare_port(binary, bare, tmp_path):
    gate = tmp_path / "gate"
    gated = wrapped(binary, tmp_path, f"while [[ -e {gate} ]]; do sleep 0.02; done")
    with Lab("nat", binary, hosts=3) as lab:
        own_job(lab, (1, 2, 3), address(1), losing_its_ports, gate, of_rank_0={"P2PD_BINARY": gated})
