"""Real kernels' networks, in namespaces: odd topologies, cuts and partitions. Flags are defaults unless shown."""

import os
import subprocess
import sys
import time

import numpy as np
import pytest
from harness import form_over, until
from trap import Trap

import p2pd
from netlab import Cluster, Lab, address

pytestmark = pytest.mark.usefixtures("namespaces")
DATA = os.urandom(24 << 20)


@pytest.fixture
def lab(binary, request):
    profile, hosts = getattr(request, "param", ("open", 2))
    with Lab(profile, binary, hosts) as lab:
        yield lab


rails = pytest.mark.parametrize("lab", [("rails", 2)], indirect=True, ids=["rails"])


def sh(lab, host, script):
    lab.run(host, "sh", "-ec", script)


def drop(lab, host, rule):
    chain = "add table inet cut; add chain inet cut in { type filter hook input priority 0; }"
    lab.run(host, "nft", f"{chain}; add rule inet cut in {rule} drop")


class Job:
    def __init__(self, cluster, name="job", hosts=(1, 2)):
        self.ranks = form_over(name, [p2pd.connect(cluster.socket(host)) for host in hosts])

    def begin(self, data=DATA, src=0):
        sending, receiving = self.ranks[src].isend(data, 1 - src), self.ranks[1 - src].irecv(src)

        def finish():
            sending.result(60)
            assert receiving.result(60) == data

        return finish

    def both_ways(self):
        self.begin()()
        self.begin(src=1)()


def out_links(cluster, host=1):
    return [link for link in cluster.status(host)["links"] if link["role"] == "out"]


def slow_down(lab):
    """Make the rails the limit. Where the processor is, the scheduler may rightly leave the slowest rail out."""
    for rail in (1, 2, 3):
        lab.netlab("rate", 1, rail, "100mbit")


def carried(lab, rail, job):
    before = lab.sent_bytes(1, rail)
    job.begin()()
    return lab.sent_bytes(1, rail) - before > 2 << 20


@rails
def test_every_rail_is_used_and_a_silent_cut_costs_only_speed(lab):
    slow_down(lab)
    job = Job(Cluster(lab).start())
    assert all(carried(lab, rail, job) for rail in (1, 2, 3))
    trap = Trap(lab)
    job.begin()()
    assert trap.has_sprung()
    job.both_ways()
    trap.remove()
    until(lambda: carried(lab, 1, job), "the rail to be used again")


@pytest.mark.parametrize("lab", [("rails", 3)], indirect=True, ids=["rails"])
def test_a_rail_cut_in_the_middle_of_a_collective_changes_no_bit(lab):
    ranks = Job(Cluster(lab).start(), hosts=(1, 2, 3, 1)).ranks
    inputs = [np.random.default_rng(rank).standard_normal(12 << 20, "float32") for rank in range(4)]

    def all_reduce():
        futures = [g.iall_reduce(inputs[g.rank], out=np.empty_like(inputs[0])) for g in ranks]
        return {future.result(60).tobytes() for future in futures}

    seen = all_reduce()
    trap = Trap(lab)
    seen |= all_reduce()
    assert trap.has_sprung()
    assert len(seen) == 1


@rails
def test_losing_the_path_that_gossip_uses_ends_nothing(lab):
    cluster = Cluster(lab).start()
    waiting = (job := Job(cluster)).ranks[0].irecv(1, tag=9)
    job.both_ways()
    for host in (1, 2):
        drop(lab, host, f"th dport {cluster.gossip_port}")
        drop(lab, host, "tcp flags == syn")  # Gossip can then open no tunnel, while the open links go on.
    until(lambda: cluster.status(1)["lost"] and cluster.status(2)["lost"], "gossip's verdict")
    Job(cluster, "new").both_ways()
    job.ranks[1].send(b"alive", 0, tag=9)
    assert waiting.result() == b"alive"
    lab.netlab("cut", 1, 1)
    for host in (1, 2):
        sh(lab, host, "nft delete table inet cut")
    cluster.await_members()  # over the other rails


@rails
def test_a_rail_that_was_down_from_the_start_is_used_once_it_is_up(lab):
    lab.netlab("cut", 1, 2)
    sh(lab, 1, "ip link set eth3 down")
    job = Job(Cluster(lab).start())
    job.both_ways()
    lab.netlab("heal", 1, 2)
    sh(lab, 1, "ip link set eth3 up")
    until(lambda: carried(lab, 2, job) and carried(lab, 3, job), "both rails to be used")


@rails
@pytest.mark.parametrize("transport", ["tcp", "quic"])
def test_links_that_are_reset_or_rejected_mid_transfer_lose_nothing(lab, transport):
    job = Job(Cluster(lab, f"--transport={transport}").start())
    job.both_ways()
    trap = Trap(lab, reset=True)
    job.begin(DATA * 4)()
    assert trap.has_sprung()
    job.both_ways()


def test_a_daemon_that_starts_before_its_interface_is_up_stays_a_member(lab):
    sh(lab, 2, "ip link set eth1 down")
    cluster = Cluster(lab)
    for host in (1, 2):
        cluster.serve(host, f"--join={address(1)}")
    until(lambda: "cannot join" in cluster.log(2), "the first attempt")
    sh(lab, 2, "ip link set eth1 up")
    cluster.await_members()
    until(lambda: address(2) in str(cluster.status(1)["members"]), "its new address")
    Job(cluster).both_ways()
    settled = len(cluster.log(1))
    time.sleep(10)  # long enough for a probe to fail and a suspicion to run out
    assert "was lost" not in cluster.log(1)[settled:]


@rails
def test_interface_patterns_include_and_exclude(lab):
    cluster = Cluster(lab, "--interface=eth*", "--interface=^eth2").start()
    before = lab.sent_bytes(1, 2)
    Job(cluster).both_ways()
    assert {link["interface"] for link in cluster.status(1)["links"]} == {"eth1", "eth3"}
    assert lab.sent_bytes(1, 2) - before < 10_000


@rails
def test_interfaces_in_one_subnet_are_all_used(lab):
    for host in (1, 2):
        for rail in (2, 3):
            sh(lab, host, f"ip addr flush dev eth{rail}; ip addr add 198.18.1.{10 * rail + host}/24 dev eth{rail}")
            sh(lab, "switch", f"ip link set h{host}r{rail} master rail1")
    slow_down(lab)
    job = Job(Cluster(lab).start())
    job.both_ways()
    # Every interface answers ARP for every address. A peer that asks first may hold the wrong one for 5 s.
    until(lambda: all(carried(lab, rail, job) for rail in (1, 2, 3)), "every interface to be used")


@pytest.mark.parametrize("lab", [("open", 3)], indirect=True, ids=["three hosts"])
def test_a_partition_is_waited_out_or_named_and_then_heals(lab):
    cluster = Cluster(lab, "--grace=4s").start()
    job = Job(cluster, hosts=(2, 3))
    lab.netlab("cut", 3, 1)
    finish = job.begin()
    until(lambda: "out of reach" in str(cluster.status(2)["problems"]), "status to say so")
    lab.netlab("heal", 3, 1)
    finish()

    lab.netlab("cut", 3, 1)
    for future, peer in ((job.ranks[0].isend(DATA, 1), "h3"), (job.ranks[1].irecv(0), "h2")):
        with pytest.raises(p2pd.PeerLostError, match=f'node "{peer}" .* out of reach for 4s'):
            future.result(60)
    until(lambda: [len(cluster.status(host)["lost"]) for host in (1, 2, 3)] == [1, 1, 2], "gossip to split")
    lab.netlab("heal", 3, 1)
    cluster.await_members(timeout=30)
    Job(cluster, "again", hosts=(2, 3)).both_ways()


def test_a_trainer_killed_mid_transfer_is_named(lab):
    cluster = Cluster(lab).start()
    lab.netlab("rate", 1, 1, "100mbit")
    script = "import p2pd; p2pd.connect().group('job', 0, 2).send(bytes(1 << 28), 1)"
    trainer = lab.spawn(1, sys.executable, "-c", script, env={"P2PD_SOCKET": str(cluster.socket(1))})
    receiving = p2pd.connect(cluster.socket(2)).group("job", 1, 2).irecv(0)
    until(lambda: lab.sent_bytes(1) > 3 << 20, "the transfer to be under way")
    trainer.kill()
    with pytest.raises(p2pd.PeerLostError, match='rank 0 on node "h1" died'):
        receiving.result(timeout=5)


def test_another_job_and_a_small_message_overtake_a_bulk_transfer(lab):
    cluster = Cluster(lab).start()
    bulk, other = Job(cluster, "bulk"), Job(cluster, "other")
    lab.netlab("rate", 1, 1, "300mbit")
    before, finish = lab.sent_bytes(1), bulk.begin(DATA * 6)
    until(lambda: lab.sent_bytes(1) - before > 3 << 20, "the transfer to be under way")
    other.begin(b"ping")()
    other.begin()()
    assert lab.sent_bytes(1) - before < 4 * len(DATA)
    finish()


def test_a_bridge_with_the_same_address_on_every_host_misleads_nobody(lab):
    for host in (1, 2):
        sh(lab, host, "ip link add docker0 up type bridge; ip addr add 198.19.0.1/16 dev docker0")
    cluster = Cluster(lab, "--advertise=198.19.0.1").start()  # the worst case: it is the address that gossip knows
    Job(cluster).both_ways()
    assert {link["interface"] for link in cluster.status(1)["links"]} == {"eth1"}
    assert (cluster.status(1)["problems"], cluster.status(1)["lost"]) == ([], [])


@pytest.mark.parametrize("lab", [("open", 3)], indirect=True, ids=["three hosts"])
def test_ipv6_only_and_mixed_hosts_with_a_1280_byte_mtu(lab):
    for host in (1, 2, 3):
        sh(lab, host, f"ip link set eth1 mtu 1280; ip addr add 2001:db8::{host}/64 dev eth1 nodad")
    for host in (2, 3):
        sh(lab, host, "ip -4 addr flush dev eth1")
    cluster = Cluster(lab, "--transport=tcp,quic").start(seed="[2001:db8::1]")
    for hosts in ((1, 2), (2, 3)):
        Job(cluster, str(hosts), hosts).both_ways()
    assert {link["transport"] for link in out_links(cluster, 2) if link["sent_bytes"]} == {"tcp", "quic"}


def test_a_node_behind_a_forwarded_port_is_reached_at_what_it_advertises(lab):
    # Host 1 has only a public address. Host 2's private one is no use to it, and the switch forwards two ports.
    sh(lab, 1, "ip addr flush dev eth1; ip addr add 203.0.113.1/24 dev eth1; ip route add default via 203.0.113.254")
    sh(lab, 2, "ip addr flush dev eth1; ip addr add 10.9.0.2/24 dev eth1; ip route add default via 10.9.0.254")
    sh(
        lab,
        "switch",
        """
        ip link set h1r1 nomaster; ip addr add 203.0.113.254/24 dev h1r1; ip addr add 198.51.100.2/32 dev h1r1
        ip link set h2r1 nomaster; ip addr add 10.9.0.254/24 dev h2r1; sysctl -qw net.ipv4.ip_forward=1
        nft 'add table ip nat; add chain ip nat in { type nat hook prerouting priority -100; }
             add chain ip nat out { type nat hook postrouting priority 100; }
             add chain ip nat raw { type filter hook prerouting priority -300; }
             add rule ip nat raw iifname h1r1 ip daddr 10.9.0.2 drop
             add rule ip nat in iifname h1r1 meta l4proto { tcp, udp } th dport 9000 dnat to 10.9.0.2:7460
             add rule ip nat in iifname h1r1 meta l4proto { tcp, udp } th dport 9001 dnat to 10.9.0.2:7461
             add rule ip nat out oifname h1r1 snat to 198.51.100.2'
        """,
    )
    cluster = Cluster(lab)
    cluster.serve(1)
    cluster.serve(2, "--join=203.0.113.1", "--advertise=198.51.100.2:9000:9001")
    cluster.await_members()
    Job(cluster).both_ways()
    assert {link["remote"] for link in out_links(cluster)} == {"198.51.100.2:9000"}


def test_with_udp_blocked_tcp_carries_on_and_status_says_why(lab):
    drop(lab, 2, "udp dport 7460")
    cluster = Cluster(lab, "--transport=tcp,quic").start()
    Job(cluster).begin()()
    until(lambda: "UDP port 7460 seems to be blocked" in str(cluster.status(1)["problems"]), "the diagnosis")


@pytest.mark.parametrize("lab", [("wan", 2)], indirect=True, ids=["wan"])
def test_a_long_path_gets_bbr_or_status_says_how_to_allow_it(lab):
    cluster = Cluster(lab).start()
    Job(cluster).begin(DATA[: 4 << 20])()
    allowed = "bbr" in lab.run(1, "cat", "/proc/sys/net/ipv4/tcp_allowed_congestion_control")
    assert ({link["congestion"] for link in out_links(cluster)} == {"bbr"}) == allowed
    assert ("tcp_allowed_congestion_control" in str(cluster.status(1)["problems"])) != allowed


@pytest.mark.parametrize("lab", [("open", 3)], indirect=True, ids=["three hosts"])
def test_a_seed_given_by_name_is_resolved_again(lab):
    hosts = lab.folder / "hosts"
    hosts.write_text(f"{address(3)} seed.test\n")
    cluster = Cluster(lab)
    cluster.serve(1)
    cluster.serve(2, "--join=seed.test", wrap=["sh", "-c", f'mount --bind {hosts} /etc/hosts && exec "$@"', "sh"])
    until(lambda: "connection refused" in cluster.log(2), "the first attempt")
    hosts.write_text(f"{address(1)} seed.test\n")
    cluster.await_members()


@pytest.mark.parametrize("lab", [("open", 3)], indirect=True, ids=["three hosts"])
def test_a_second_node_with_a_name_in_use_stops_and_harms_no_job(lab):
    for host in (1, 2, 3):  # the worst case: gossip knows all by one address
        sh(lab, host, "ip link add docker0 up type bridge; ip addr add 198.19.0.1/16 dev docker0")
    cluster = Cluster(lab, "--advertise=198.19.0.1", f"--join={address(1)}")
    for host in (1, 2):
        cluster.serve(host)
    cluster.await_members()
    job = Job(cluster)
    lab.netlab("cut", 3, 1)
    cluster.serve(3, "--name=h2")
    until(lambda: "msg=ready" in cluster.log(3), "the second h2")
    script = "import p2pd; p2pd.connect().group('other', 0, 2)"
    lab.spawn(3, sys.executable, "-c", script, env={"P2PD_SOCKET": str(cluster.socket(3))}, stderr=subprocess.DEVNULL)
    until(lambda: cluster.status(3)["groups"], "its trainer")
    lab.netlab("heal", 3, 1)
    assert cluster.daemons[3].wait(60) == 1
    assert f'a live node at {address(2)}:7461 is named "h2" already' in cluster.log(3)
    job.both_ways()
