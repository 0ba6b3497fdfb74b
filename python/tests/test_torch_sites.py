"""The names for sites that a job's log proposes."""

import pytest
from test_torch_placement import logged, on_a_host
from torch_ranks import await_end, run

from netlab import Cluster, Lab

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("namespaces")]
HOSTS = (1, 2, 3, 4, 4)


@pytest.fixture
def lab(binary):
    with Lab("sites", binary, hosts=4) as lab:
        yield lab


def advice(lab, variables_of, hosts=HOSTS):
    """Run a job that forms two groups, and return its daemons and all that its ranks have logged about sites."""
    variables = [{"HOST": f"{lab.name}-{host}"} | variables_of(host) for host in hosts]
    pids, logs = zip(*run(variables, on_a_host, logged, len(hosts), backend=None), strict=True)
    return pids, [line for log in logs for line in log if "site" in line]


def test_a_job_with_its_own_daemons_is_told_once_which_variables_to_set(lab, bare):
    pids, (line,) = advice(lab, lambda _: {})
    odd, even = ("site-1", "site-2") if "site-1 on the hosts of ranks 0, 2" in line else ("site-2", "site-1")
    assert f"P2PD_SITE={odd} on the hosts of ranks 0, 2" in line
    assert f"P2PD_SITE={even} on the hosts of ranks 1, 3" in line
    await_end(*pids)

    pids, lines = advice(lab, lambda host: {"P2PD_SITE": odd if host % 2 else even})
    assert not lines
    await_end(*pids)


def test_a_job_on_deployed_daemons_is_told_their_flags_only_if_it_spans_the_sites(lab):
    cluster = Cluster(lab).start()

    def deployed(host):
        return {"P2PD_SOCKET": str(cluster.socket(host))}

    _, (line,) = advice(lab, deployed)
    assert line.endswith("--site site-1 on h1, h3; --site site-2 on h2, h4.")
    assert not advice(lab, deployed, hosts=(2, 4))[1]
