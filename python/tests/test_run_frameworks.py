"""Training frameworks under `p2pd run`, with scripts that do not name p2pd. `make test-frameworks` installs them."""

import os
import re
import socket

import pytest
from harness import ROOT, Node, output, series

PYTHON = ROOT / ".tools" / "frameworks" / "bin" / "python"
SCRIPTS = ROOT / "python" / "tests" / "frameworks"
TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
DEEPSPEED = ["-m", "deepspeed.launcher.runner", "--num_accelerators=2", "--master_addr=127.0.0.1"]
# What two ranks must reduce in all: six steps of gradients, for models of more than 16,000 parameters.
GRADIENTS = 2 * 6 * 16_000 * 4

pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(900),
    pytest.mark.skipif(not PYTHON.exists(), reason="it needs what `make test-frameworks` installs"),
]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def command_for(framework):
    """Each is started in its usual way. Lightning needs no launcher."""
    launchers = {"lightning": [], "deepspeed": [*DEEPSPEED, f"--master_port={free_port()}"]}
    return [PYTHON, *launchers.get(framework, TORCHRUN), SCRIPTS / f"with_{framework}.py"]


def losses_of(command, folder, **variables):
    """Return each rank's. A rank counts only if it says that it is one of two, on Gloo."""
    folder.mkdir()
    variables |= {"HF_HUB_OFFLINE": "1", "DS_ACCELERATOR": "cpu", "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    printed = output(*command, cwd=folder, env=os.environ | variables)
    return [re.findall(rf"^rank {rank} of 2 on gloo: (\S+)$", printed, re.MULTILINE) for rank in (0, 1)]


def bytes_carried(node):
    return sum(value for name, value in series(node).items() if name.startswith("p2pd_operation_bytes_total"))


@pytest.mark.parametrize("framework", ["trainer", "accelerate", "lightning", "deepspeed"])
def test_a_framework_trains_to_gloos_losses(framework, site, tmp_path):
    on_gloo = losses_of(command_for(framework), tmp_path / "gloo", GLOO_SOCKET_IFNAME="lo")
    assert all(len(set(losses)) >= 6 for losses in on_gloo)

    # Gloo itself would fail for lack of this interface.
    node = Node(site, "a")
    variables = {"P2PD_SOCKET": str(node.socket), "GLOO_SOCKET_IFNAME": "missing"}
    on_p2pd = losses_of([site.binary, "run", "--", *command_for(framework)], tmp_path / "p2pd", **variables)
    assert on_p2pd == on_gloo
    assert bytes_carried(node) > GRADIENTS
