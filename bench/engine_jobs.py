"""UCX, Mooncake's transfer engine and NIXL over TCP, as contenders. Each is installed on first use."""

import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from contenders import Job, Rank, free_port
from mpi import Mpi
from netlab import Lab, address

HERE = Path(__file__).resolve().parent
TOOLS = HERE.parent / ".tools"
UCX_RELEASE = "1.22.0"
# NIXL's wheel is named for CUDA and asks for PyTorch, but needs neither for ordinary memory.
PACKAGES = ("mooncake-transfer-engine-non-cuda==0.3.13.post1", "nixl-cu12==1.5.2", "numpy")
LARGEST = 256 << 20
# The hosts share a kernel, so UCX might otherwise find shared memory between them.
_TCP_ONLY = {"UCX_TLS": "tcp"}


def ucx_libraries() -> Path:
    """Return the folder of conda-forge's UCX. The one that comes with Debian's Open MPI is years older."""
    prefix = TOOLS / f"ucx-{UCX_RELEASE}"
    if not (prefix / "installed").exists():
        create = ["micromamba", "create", "--quiet", "--yes", "--override-channels", "--channel", "conda-forge"]
        subprocess.run([*create, "--prefix", prefix, f"ucx={UCX_RELEASE}"], check=True)
        (prefix / "installed").touch()
    return prefix / "lib"


def engines_python() -> Path:
    """Return an interpreter that has Mooncake and NIXL."""
    environment = TOOLS / "engines"
    python, installed = environment / "bin" / "python", environment / "installed"
    wanted = " ".join(PACKAGES)
    if not installed.exists() or installed.read_text() != wanted:
        uv = [sys.executable, "-m", "uv", "--quiet"]
        subprocess.run([*uv, "venv", "--allow-existing", "--python", sys.executable, environment], check=True)
        subprocess.run([*uv, "pip", "install", "--no-deps", "--python", python, *PACKAGES], check=True)
        installed.write_text(wanted)
    return python


def _interfaces(lab: Lab) -> str:
    return ",".join(f"eth{rail}" for rail in range(1, lab.rails + 1))


def ucx(lab: Lab, work: str, settings: Mapping[str, str]) -> Mpi:
    """Start Open MPI's ranks with UCX in place of its own transport."""
    variables = {"LD_LIBRARY_PATH": ucx_libraries(), "UCX_NET_DEVICES": _interfaces(lab), **_TCP_ONLY, **settings}
    tuning = {
        "pml": "ucx",
        "btl": "self",
        # Open MPI takes UCX only for RDMA, unless it is told otherwise.
        "pml_ucx_tls": "any",
        "pml_ucx_devices": "any",
        "mca_base_env_list": ";".join(f"{name}={value}" for name, value in variables.items()),
    }
    return Mpi(lab, work, 4, tuning=tuning)


class Engine(Job):
    """Mooncake or NIXL. Given rails, it cuts each tensor into a part for each entry, and sends it on that rail."""

    script = HERE / "engine_rank.py"

    def __init__(
        self, lab: Lab, engine: str, rails: Sequence[int] = (), settings: Mapping[str, str] | None = None
    ) -> None:
        self._engine, self._rails = engine, rails
        super().__init__(lab, None, env=settings)

    def _stripes(self, host: int) -> list[str]:
        stripes = [(address(host, rail), f"eth{rail}") for rail in self._rails]
        # Untuned, Mooncake has the fastest rail and NIXL chooses among all.
        stripes = stripes or [(address(host), _interfaces(self.lab))]
        return [word for stripe in stripes for word in ("--stripe", *stripe)]

    def launch(self, options: Sequence[str], env: Mapping[str, str]) -> list[Rank]:
        command = [engines_python(), self.script, self._engine, "--meet", address(1), free_port(), "--largest", LARGEST]
        variables = {"MC_LOG_LEVEL": "ERROR", "NIXL_LOG_LEVEL": "ERROR", **_TCP_ONLY, **env}
        return [self.spawn(rank + 1, [*command, rank, *self._stripes(rank + 1)], variables) for rank in (0, 1)]
