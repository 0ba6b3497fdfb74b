"""NVIDIA's own libnccl under `p2pd run`, between two hosts that have no daemon. bench/nccl/rank.c plays the GPU."""

import shutil
import subprocess
import sys

import pytest
from harness import output, until
from installed_plugin import assert_nccl_all_reduces_through_p2pd

import nccl_ranks
from netlab import Lab, address

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("namespaces", "bare")]

# PyTorch's own NCCL backend cannot be made without a GPU, so an idle one has its name.
PYTORCH_RANK = """
import ctypes, sys, torch, torch.distributed as dist
from torch._C._distributed_c10d import FakeProcessGroup

stand_in = lambda store, rank, size, timeout: FakeProcessGroup._create_internal(rank, size)
dist.Backend.register_backend("nccl", stand_in, devices=["cuda"])
dist.init_process_group("nccl", rank=int(sys.argv[2]), world_size=2)

arguments = [argument.encode() for argument in sys.argv[1:]]
sys.exit(ctypes.CDLL(sys.argv[1]).main(len(arguments), (ctypes.c_char_p * len(arguments))(*arguments)))
"""


@pytest.fixture
def lab(binary):
    with Lab("open", binary) as lab:
        shutil.copy(nccl_ranks.PLUGIN, lab.folder)  # beside the binary, as in the package
        yield lab


def assert_it_runs_and_leaves_nothing(lab, command, **settings):
    def start(rank, arguments, variables, **files):
        env = variables | settings | {"NCCL_SOCKET_IFNAME": "eth1", "P2PD_BINARY": str(lab.binary)}
        return lab.spawn(rank + 1, lab.binary, "run", *command, *arguments, env=env, **files)

    def processes_on(host):
        return subprocess.check_output(["ip", "netns", "pids", f"{lab.name}-{host}"])

    assert_nccl_all_reduces_through_p2pd(start)
    until(lambda: not processes_on(1) and not processes_on(2), "the job's daemons to end")


def test_any_program_gets_daemons_with_join(lab):
    command = [f"--join={address(1)}", "--", nccl_ranks.built() / "rank"]
    assert_it_runs_and_leaves_nothing(lab, command, P2PD_KEY_FILE=str(lab.key))


def test_pytorchs_ranks_get_daemons_with_no_setting(lab):
    output("make", "build/rank.so", cwd=nccl_ranks.SOURCES)
    command = ["--", sys.executable, "-c", PYTORCH_RANK, nccl_ranks.built() / "rank.so"]
    assert_it_runs_and_leaves_nothing(lab, command, MASTER_ADDR=address(1), MASTER_PORT="29500")
