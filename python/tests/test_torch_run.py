"""Jobs that ask for Gloo or NCCL, under `p2pd run`."""

import logging
import os
import re
import subprocess
import sys
import sysconfig
import textwrap
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from harness import ROOT, learns, output
from torch._C._distributed_c10d import FakeProcessGroup
from torch.distributed.device_mesh import init_device_mesh
from torch_ranks import RELEASE, await_end, on, run

import _p2pd_run
import p2pd.torch

# Gloo itself would fail for lack of this interface.
NO_GLOO = {"GLOO_SOCKET_IFNAME": "missing"}
ONE_RANK = """
import torch, torch.distributed as dist
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
dist.all_reduce(torch.ones(1))
print("reduced on", dist.get_backend())
"""


def enter_run():
    """Do in a rank what `import torch` does under `p2pd run`."""
    os.environ.update(NO_GLOO, P2PD_RUN=os.devnull)
    _p2pd_run.install()


def sum_over(group):
    dist.all_reduce(total := torch.ones(1), group=group)
    return total.item()


def _every_way_to_a_group(rank, store):
    enter_run()
    names = []
    for backend in ("gloo", "cpu:gloo", *([None] if RELEASE >= (2, 16) else [])):
        dist.init_process_group(backend, f"{store}-{backend}".replace("cpu:", "cpu-"), world_size=2, rank=rank)
        assert dist.get_backend_config() == str(dist.BackendConfig(backend or "undefined"))
        names.append(dist.get_backend())

        alone = dist.new_group([1], backend="gloo")
        assert sum_over(alone) == 1 if rank else alone == dist.GroupMember.NON_GROUP_MEMBER
        named = dist.new_group(backend="gloo")
        assert (dist.get_backend(named), named.name()) == ("gloo", "gloo")
        dist.monitored_barrier(named)
        mesh = init_device_mesh("cpu", (1, 2))
        assert [sum_over(group) for group in (None, dist.new_group(), named, *mesh.get_all_groups())] == [2, 2, 2, 1, 2]
        if RELEASE >= (2, 16):
            half = dist.split_group(split_ranks=[[0], [1]])
            assert (sum_over(half), dist.get_backend(half)) == (1, dist.get_backend())

        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
        model(torch.tensor([2.0 * rank])).backward()
        assert model.module.weight.grad.item() == 1
        dist.destroy_process_group()
    return names


def test_groups_run_on_p2pd_under_the_name_that_they_asked_for(nodes):
    for names in run(on(*nodes), _every_way_to_a_group, backend=None):
        assert names == ["gloo", "cpu:gloo", "undefined"][: len(names)]


def _beside_nccl(rank, store, backend):
    sockets = []

    def stand_in(_store, rank, size, _timeout):
        sockets.append(os.environ["P2PD_NCCL_SOCKET"])  # NCCL may connect as soon as it is made.
        return FakeProcessGroup._create_internal(rank, size)

    dist.Backend.register_backend("nccl", stand_in, devices=["cuda"])
    enter_run()
    dist.init_process_group(backend, store, world_size=2, rank=rank)
    assert (dist.get_backend(), dist.get_backend_config()) == (backend, str(dist.BackendConfig(backend)))

    with p2pd.connect(sockets[0]) as plugin:
        assert sum_over(dist.new_group(backend="gloo")) == 2
        assert plugin.node == p2pd.torch.daemon().node
    if "gloo" in backend:
        assert sum_over(None) == 2
    return sockets[0]


@pytest.mark.skipif(RELEASE < (2, 16), reason="the stand-in for NCCL needs it")
@pytest.mark.parametrize("backend", ["nccl", "cuda:nccl,cpu:gloo"])
def test_the_plugin_and_gloo_groups_share_the_jobs_own_daemon(bare, backend):
    (name,) = set(run([bare] * 2, _beside_nccl, backend, backend=None))
    assert name.startswith("@p2pd-")


def _mixed_group(rank, store):
    enter_run()
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    warnings = []
    logging.getLogger("p2pd").addFilter(lambda record: warnings.append(record.getMessage()))
    dist.Backend.register_backend(
        "idle", lambda _, rank, size, __: FakeProcessGroup._create_internal(rank, size), devices=["cuda"]
    )
    dist.init_process_group("cpu:gloo,cuda:idle", store, world_size=2, rank=rank)
    assert sum_over(None) == 2
    return warnings


@pytest.mark.skipif(RELEASE >= (2, 14), reason="from then on such a group can have p2pd")
def test_a_mixed_group_that_cannot_have_p2pd_says_so():
    for (warning,) in run([{}] * 2, _mixed_group, backend=None):
        assert "stays on Gloo" in warning


def _gloo_by_hand(_rank, _store):
    enter_run()
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    warnings = []
    logging.getLogger("p2pd").addFilter(lambda record: warnings.append(record.getMessage()))
    for _ in range(2):
        dist.ProcessGroupGloo(dist.HashStore(), 0, 1).allreduce([torch.ones(1)]).wait()
    return warnings


def test_a_group_that_stays_on_gloo_is_warned_of_once():
    ((warning,),) = run([{}], _gloo_by_hand, backend=None)
    assert "stays on Gloo" in warning


def under_run(binary, bare, *command, **variables):
    return output(binary, "run", "--", *command, env=os.environ | bare | NO_GLOO | variables, cwd=ROOT)


def test_the_command_reaches_a_childs_pytorch_with_no_autoloading(binary, bare):
    printed = under_run(
        binary, bare, "timeout", "150", sys.executable, "-c", ONE_RANK, TORCH_DEVICE_BACKEND_AUTOLOAD="0"
    )
    assert "reduced on gloo" in printed
    assert printed.count("p2pd:") == 1


@pytest.mark.slow
def test_the_example_in_the_guide(binary, bare):
    command = re.search(r"^\$ p2pd run -- (.*)", (ROOT / "docs" / "run.md").read_text(), re.MULTILINE)[1]
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    printed = under_run(binary, bare, *command.split(), PATH=path, PET_LOCAL_ADDR="127.0.0.1")
    assert learns(printed)
    (line,) = re.findall("^p2pd:.*", printed, re.MULTILINE)
    assert line.endswith("so set P2PD_KEY_FILE if strangers can reach that.")


@pytest.mark.slow
@pytest.mark.parametrize("method", ["spawn", "fork", "forkserver"])
def test_ranks_that_a_script_starts_share_a_daemon_that_ends_with_them(binary, bare, tmp_path, method):
    script = f"""
        import os, sys, torch, torch.distributed as dist

        def main(rank):
            dist.init_process_group("gloo", "file://{tmp_path}/store", world_size=2, rank=rank)
            dist.all_reduce(total := torch.ones(1))
            from torch_ranks import daemon_pid
            os.write(1, f"sum {{total.item()}} through {{daemon_pid()}}\\n".encode())
            dist.destroy_process_group()

        if __name__ == "__main__":
            torch.multiprocessing.start_processes(main, nprocs=2, start_method="{method}")
            assert "p2pd" not in sys.modules
    """
    (tmp_path / "job.py").write_text(textwrap.dedent(script))
    printed = under_run(binary, bare, sys.executable, tmp_path / "job.py", PYTHONPATH=os.pathsep.join(sys.path))
    first, second = re.findall(r"^sum 2.0 through (\d+)", printed, re.MULTILINE)
    assert first == second
    await_end(first)


@pytest.mark.slow
def test_a_python_that_lacks_the_package_does_not_go_on_with_gloo(binary, bare, tmp_path):
    output(sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv")
    (packages,) = tmp_path.glob("venv/lib/*/site-packages")
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if "p2pd" not in entry.name:
            (packages / entry.name).symlink_to(entry)

    interpreter = tmp_path / "venv" / "bin" / "python"
    done = subprocess.run(
        [binary, "run", interpreter, "-c", ONE_RANK], env=bare, capture_output=True, text=True, check=False
    )
    assert done.returncode == 1
    assert f"{interpreter} lacks the Python package p2pd-tensor" in done.stderr
    assert "made no PyTorch process group" not in done.stderr
