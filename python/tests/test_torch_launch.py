"""Whole jobs under torchrun: the examples, a restart, and PyTorch's own tests."""

import os
import re
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import ROOT, learns, output
from torch_ranks import await_end

from netlab import Lab, address

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
ALONE = ["--standalone", "--local-addr=127.0.0.1"]
BRIEFLY = ["--steps=10", "--width=64"]


def launch(command, variables):
    return output(*command, env=os.environ | variables, timeout=150)


@pytest.mark.slow
def test_the_fsdp2_example(bare):
    """The tests of the package run the one for DDP."""
    printed = launch([*TORCHRUN, *ALONE, ROOT / "examples" / "fsdp2.py", *BRIEFLY], bare)
    assert learns(printed)
    assert printed.count("p2pd:") == 1


@pytest.mark.slow
@pytest.mark.usefixtures("namespaces")
def test_the_hsdp_example_on_two_hosts(binary, bare):
    def node(host):
        place = ["--nnodes=2", f"--node-rank={host - 1}", f"--master-addr={address(1)}"]
        command = lab.on(host, *TORCHRUN, *place, ROOT / "examples" / "hsdp.py", *BRIEFLY)
        return launch(command, {"P2PD_BINARY": str(binary), "GLOO_SOCKET_IFNAME": "eth1"})

    with Lab("open", binary) as lab, ThreadPoolExecutor() as pool:
        printed = "".join(pool.map(node, (1, 2)))
    assert learns(printed)
    assert printed.count("p2pd:") == 1


def test_a_restarted_job_starts_afresh(bare, tmp_path):
    script = """
        import os, signal, torch, torch.distributed as dist, p2pd.torch
        from torch_ranks import daemon_pid

        dist.init_process_group("p2pd")
        life = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
        os.write(1, f"daemon {daemon_pid()}\\n".encode())
        dist.barrier()
        if dist.get_rank() == 1:
            dist.isend(torch.tensor([life]), 0)
            if not life:
                os.kill(os.getpid(), signal.SIGKILL)
        dist.all_reduce(x := torch.ones(100_000))
        if dist.get_rank() == 0:
            dist.recv(note := torch.tensor([-1]), 1)
            print("sum", x.unique().item(), "from life", note.item())
        dist.barrier()
    """
    (tmp_path / "job.py").write_text(textwrap.dedent(script))
    command = [*TORCHRUN, *ALONE, "--max-restarts=1", tmp_path / "job.py"]
    printed = launch(command, bare | {"PYTHONPATH": os.pathsep.join(sys.path)})
    assert "sum 2.0 from life 1" in printed
    await_end(*(daemons := re.findall(r"^daemon (\d+)", printed, re.MULTILINE)))
    assert len(daemons) == 4


def test_the_scripts_exit_handler_still_has_its_group(bare):
    script = """
        import atexit, torch, torch.distributed as dist

        atexit.register(lambda: print("reduced", dist.all_reduce(torch.ones(1))))
        import p2pd.torch
        dist.init_process_group("p2pd", store=dist.HashStore(), rank=0, world_size=1)
    """
    assert "reduced None" in launch([sys.executable, "-c", textwrap.dedent(script)], bare)


@pytest.mark.slow
def test_some_of_pytorchs_own_tests(bare):
    some = "test_(all_gather|all_gather_coalesced_simple|all_reduce_sum_async|barrier|all_gather_object_subgroup"
    some += "|scatter_complex|DistributedDataParallelCPU|ddp_logging_data_cpu|send_recv_any_source|reduce_max)$"
    printed = launch([sys.executable, ROOT / "python" / "tests" / "pytorch_suite.py", some], bare)
    assert "p2pd {'passed': 10}" in printed
