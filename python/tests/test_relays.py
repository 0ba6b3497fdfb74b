"""Two daemons of a flat cluster that lose the path between them, in namespaces."""

import os

import pytest
from harness import form_over, until

import p2pd
from netlab import Cluster, Lab, address

pytestmark = pytest.mark.usefixtures("namespaces")
DATA = os.urandom(4 << 20)


def test_a_cut_path_is_relayed_by_the_members_that_are_willing_until_it_heals(binary):
    with Lab("open", binary, hosts=4) as lab:
        cluster = Cluster(lab)
        for host in (1, 2, 3, 4):
            cluster.serve(host, f"--join={address(3)}", f"--relay={str(host != 4).lower()}")
        cluster.await_members()
        first, second = form_over("job", [p2pd.connect(cluster.socket(host)) for host in (1, 2)])

        def relays_of_a_send():
            sending = first.isend(DATA, 1)
            assert second.irecv(0).result(60) == DATA
            sending.result(60)
            links = [link for link in cluster.status(1)["links"] if link["peer"] == "h2"]
            return {link["relay"] for link in links if link["role"] != "in"}

        assert relays_of_a_send() == {""}
        wall = f"chain in {{ type filter hook input priority 0; ip saddr {address(1)} drop; }}"
        lab.run(2, "nft", f"table ip wall {{ {wall}; }}")
        assert relays_of_a_send() - {""} == {"h3"}
        assert cluster.status(3)["relay"]["bytes"] >= len(DATA)
        assert cluster.status(4)["relay"]["bytes"] == 0

        lab.run(2, "nft", "delete table ip wall")
        until(lambda: relays_of_a_send() == {""}, "the direct path to take over")
