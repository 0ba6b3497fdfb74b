import contextlib
import os
import subprocess
import tempfile

import pytest
from harness import ROOT, Site, form, missing, until

import p2pd


@pytest.fixture(scope="session")
def binary(tmp_path_factory):
    path = tmp_path_factory.mktemp("bin") / "p2pd"
    subprocess.run(
        ["go", "build", "-o", path, "./cmd/p2pd"], cwd=ROOT, env={**os.environ, "CGO_ENABLED": "0"}, check=True
    )
    # A PyTorch rank runs the command even with deployed daemons, and the package's own copy may be stale.
    with pytest.MonkeyPatch.context() as environment:
        environment.setenv("P2PD_BINARY", str(path))
        yield path


@contextlib.contextmanager
def new_site(binary):
    # pytest's own folders can be too long for a socket.
    with tempfile.TemporaryDirectory(prefix="p2pd") as folder, contextlib.closing(Site(binary, folder)) as site:
        yield site


@pytest.fixture
def site(binary):
    with new_site(binary) as site:
        yield site


@pytest.fixture(scope="module")
def nodes(binary):
    with new_site(binary) as site:
        yield site.pair()


@pytest.fixture
def ranks(nodes, request):
    groups = form(request.node.name[:200], *nodes)
    yield groups
    while clients := nodes[0].site.clients:
        clients.pop().close()


@pytest.fixture
def ends(nodes):
    """A trainer's connection and a worker's. What they have published is deleted afterwards."""
    trainer, worker = (node.connect() for node in nodes)
    yield trainer, worker
    for name in {version["name"] for version in trainer.versions()}:
        trainer.delete(name)
    until(lambda: not trainer.status()["store"]["used_bytes"] + worker.status()["store"]["used_bytes"], "empty stores")
    trainer.close()
    worker.close()


@pytest.fixture
def bare(binary):
    """The variables of a PyTorch rank that finds no daemon, and so starts the job's own."""
    with contextlib.suppress(p2pd.DaemonError), p2pd.connect():
        missing("it needs a machine with no daemon of yours")
    return {"P2PD_BINARY": str(binary), "P2PD_BIND": "127.0.0.1"}


@pytest.fixture(scope="session")
def namespaces():
    if subprocess.run(["unshare", "--net", "--mount", "true"], capture_output=True, check=False).returncode:
        missing("it needs root, for namespaces")
