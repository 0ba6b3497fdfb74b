"""examples/train.sbatch, and the srun line of docs/run.md, under a real Slurm."""

import re

import pytest
from harness import ROOT, learns, needs, until
from slurm import NODES, PROGRAMS, start_slurm

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("namespaces")]

SCRIPT = "examples/train.sbatch"
STARTUP = 150  # seconds, in which six processes import PyTorch


@pytest.fixture
def slurm(binary, request):
    needs(*PROGRAMS)
    with start_slurm(binary, getattr(request, "param", "linuxproc")) as slurm:
        yield slurm


def await_empty_nodes(slurm):
    until(lambda: not any(map(slurm.user_processes, NODES)), "the job's processes to end")


def await_success(job):
    until(job.has_ended, "the job to end", STARTUP)
    assert job.state() == "COMPLETED", job.printed()
    assert learns(job.printed())


def await_first_step(job):
    until(lambda: "step 1:" in job.printed() or job.has_ended(), "the first step", STARTUP)
    assert job.state() == "RUNNING", job.printed()


def count_daemons(slurm):
    return [sum("p2pd serve" in command for command in slurm.user_processes(node)) for node in NODES]


def test_the_script_trains_on_two_nodes_without_root(slurm):
    job = slurm.submit(SCRIPT)
    await_success(job)
    assert "They use the key in P2PD_KEY_FILE" in job.printed()
    assert min(map(slurm.lab.sent_bytes, NODES)) > 50 << 20  # 50 steps, each with 1.8 MiB of gradients
    await_empty_nodes(slurm)


# With linuxproc Slurm signals the daemons too. With pgid it does not know of them, so they must end by themselves.
@pytest.mark.parametrize("slurm", ["linuxproc", "pgid"], indirect=True)
def test_scancel_leaves_no_process_behind(slurm):
    job = slurm.submit(SCRIPT, "--steps=100000")
    await_first_step(job)
    assert count_daemons(slurm) == [1, 1]

    slurm.run("scancel", job.number)
    until(job.has_ended, "the job to end")
    assert job.state() == "CANCELLED"
    await_empty_nodes(slurm)


def test_the_srun_line_of_the_manual_puts_an_unchanged_job_on_p2pd(slurm):
    [line] = re.findall(r"^srun .*p2pd run .*", (ROOT / "docs/run.md").read_text(), re.MULTILINE)
    for theirs, ours in {"a.example": "h1", "per-node 8": "per-node 1", "train.py": "examples/unchanged.py"}.items():
        assert theirs in line
        line = line.replace(theirs, ours)

    job = slurm.submit("--nodes=2", "--ntasks-per-node=1", f"--wrap={line}")
    await_first_step(job)
    assert count_daemons(slurm) == [1, 1]
    await_success(job)
    await_empty_nodes(slurm)
