"""Links through the lab's NATs, which forget, move, and hide hosts with the same address. No node relays."""

import os
import signal
import time

import pytest
from harness import form_over, until

import p2pd
from netlab import Cluster, Lab, address

pytestmark = pytest.mark.usefixtures("namespaces")
DATA = os.urandom(16 << 20)
SEED = f"--join={address(1)}"
FORWARDED = f"--advertise={address(2)}:40002"


@pytest.fixture
def lab(binary, request):
    profile, hosts = getattr(request, "param", ("nat", 2))
    with Lab(profile, binary, hosts) as lab:
        yield lab


def start(lab, *flags_of_host_2):
    cluster = Cluster(lab, "--relay=false")
    for host in range(1, lab.hosts + 1):
        cluster.serve(host, SEED, *(flags_of_host_2 if host == 2 else ()))
    cluster.await_members()
    return cluster


def pair(cluster, *hosts):
    return form_over(f"pair{hosts}", [p2pd.connect(cluster.socket(host)) for host in hosts])


def begin(ranks, src):
    sending, receiving = ranks[src].isend(DATA, 1 - src), ranks[1 - src].irecv(src)

    def finish():
        sending.result(60)
        assert receiving.result(60) == DATA

    return finish


def both_ways(ranks):
    begin(ranks, 0)()
    begin(ranks, 1)()


def data_links(cluster, host):
    return [link for link in cluster.status(host)["links"] if link["role"] != "control"]


def kinds_from(cluster, host, peer):
    return {link["path"] for link in data_links(cluster, host) if link["role"] == "out" and link["peer"] == peer}


def interrupt(lab, ranks, fault):
    """Let a fault strike while data goes both ways between hosts 1 and 2."""
    lab.limit("100mbit")
    before = lab.sent_bytes(1)
    transfers = [begin(ranks, src) for src in (0, 1)]
    until(lambda: lab.sent_bytes(1) - before > 1 << 20, "the transfer to begin")
    for host in (1, 2):
        lab.netlab("rate", host, 1, "1mbit")
    assert lab.sent_bytes(1) - before < len(DATA)
    fault()
    lab.limit("2gbit")
    for finish in transfers:
        finish()


@pytest.mark.parametrize(
    "flags", [pytest.param([], id="closed"), pytest.param([FORWARDED], id="forwarded", marks=pytest.mark.slow)]
)
def test_transfers_survive_a_new_address_of_the_nat(lab, flags):
    cluster = start(lab, *flags)
    ranks = pair(cluster, 1, 2)
    both_ways(ranks)
    assert kinds_from(cluster, 1, "h2") == {"direct" if flags else "reverse"}

    interrupt(lab, ranks, lambda: lab.netlab("move", 2, address(102)))
    both_ways(ranks)
    assert "reverse" in kinds_from(cluster, 1, "h2")


@pytest.mark.slow
def test_idle_links_outlast_a_nat_that_forgets_in_four_seconds(lab):
    settings = ("timeout_established=4", "loose=0")
    lab.run("router2", "sysctl", "-qw", *(f"net.netfilter.nf_conntrack_tcp_{setting}" for setting in settings))
    cluster = start(lab)
    ranks = pair(cluster, 1, 2)
    both_ways(ranks)
    before = {link["remote"]: link["received_bytes"] for link in data_links(cluster, 1)}

    time.sleep(10)
    both_ways(ranks)
    after = data_links(cluster, 1)
    assert any(link["remote"] in before and link["received_bytes"] > before[link["remote"]] for link in after)


@pytest.mark.slow
@pytest.mark.parametrize("lab", [("twins", 3)], indirect=True, ids=["twins"])
def test_a_forwarded_port_is_dialled_and_calls_back_although_both_have_one_private_address(lab):
    cluster = start(lab, FORWARDED)
    both_ways(pair(cluster, 2, 3))
    assert kinds_from(cluster, 3, "h2") == {"direct"}
    assert kinds_from(cluster, 2, "h3") == {"reverse"}


@pytest.mark.slow
@pytest.mark.parametrize("lab", [("twins", 3)], indirect=True, ids=["twins"])
def test_with_no_path_a_shared_address_is_not_blamed(lab):
    cluster = start(lab)
    with pytest.raises(p2pd.Error, match="cannot dial") as failure:
        both_ways(pair(cluster, 2, 3))
    assert "belongs to" not in str(failure.value)
    assert "not running" not in str(failure.value)


@pytest.mark.slow
@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL], ids=["stopped", "killed"])
@pytest.mark.parametrize("hosts", [(1,), (2,), (1, 2)], ids=["holder", "hidden", "both"])
def test_transfers_survive_a_restart_on_either_side_of_the_nat(lab, hosts, how):
    cluster = start(lab)
    ranks = pair(cluster, 1, 2)
    both_ways(ranks)

    def restart():
        for host in hosts:
            cluster.daemons[host].send_signal(how)
        for host in hosts:
            cluster.daemons[host].wait()
            cluster.serve(host, SEED)

    interrupt(lab, ranks, restart)
    both_ways(ranks)


@pytest.mark.slow
@pytest.mark.parametrize("lab", [("rails", 2)], indirect=True, ids=["rails"])
def test_links_dialled_in_reverse_use_every_rail(lab):
    lab.run(2, "nft", "table ip wall { chain in { type filter hook input priority 0; tcp dport 7460 drop; }; }")
    for rail in (1, 2, 3):
        lab.netlab("rate", 1, rail, "100mbit")
    ranks = pair(start(lab), 1, 2)

    def every_rail_carries():
        before = {rail: lab.sent_bytes(1, rail) for rail in (1, 2, 3)}
        begin(ranks, 0)()
        return all(lab.sent_bytes(1, rail) - sent > len(DATA) // 8 for rail, sent in before.items())

    until(every_rail_carries, "every rail to be used")
