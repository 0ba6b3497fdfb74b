"""The examples of an earlier commit run unchanged, as the programs that users have made from them must."""

import os
import re
import subprocess
import sys

import pytest
from harness import ROOT, learns, missing, output

COMMIT = "c05bae1"
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
MODEL = ["--width=64", "--depth=1"]
CHECKSUM = r"version (\d+), checksum (-?\d+)"

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def examples(tmp_path_factory):
    archive = subprocess.run(["git", "archive", COMMIT, "examples"], cwd=ROOT, capture_output=True, check=False)
    if archive.returncode:
        missing(f"it needs a clone that has commit {COMMIT}")
    folder = tmp_path_factory.mktemp(COMMIT)
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return folder / "examples"


def train(script, variables):
    command = [*TORCHRUN, "--nproc-per-node=2", script, "--steps=10", *MODEL]
    return output(*command, env=os.environ | variables, cwd=script.parent, timeout=150)


@pytest.mark.parametrize("name", ["ddp.py", "fsdp2.py", "hsdp.py"])
def test_a_model_learns(examples, bare, name):
    assert learns(train(examples / name, bare))


def test_the_profile_finds_the_slow_rank(examples, bare):
    printed = train(examples / "profile_ddp.py", bare)
    assert "for rank 1 on node" in printed
    assert (examples / "traces/p2pd.trace.json").exists()


def test_the_worker_gets_the_trainers_last_weights(examples, site):
    a, b = site.pair()
    worker = site.spawn([sys.executable, examples / "sync_worker.py", *MODEL], b, stdout=subprocess.PIPE)
    printed = train(examples / "sync_trainer.py", {"P2PD_SOCKET": str(a.socket)})
    published = dict(re.findall(CHECKSUM, printed))
    assert len(published) == 10

    for line in worker.stdout:
        version, checksum = re.search(CHECKSUM, line).groups()
        assert checksum == published[version]
        if version == max(published, key=int):
            return
    pytest.fail("the worker has ended")
