"""The lab from Python: hosts in network namespaces, with unprivileged daemons on them."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

NETLAB = Path(__file__).parent / "lab" / "netlab"
NOBODY = 65534
_STARTUP_TIMEOUT = 30


def address(host: int, rail: int = 1) -> str:
    return f"198.18.{rail}.{host}"


class Lab:
    """Needs root. Leaving it ends every process that it started."""

    def __init__(self, profile: str, binary: Path, hosts: int = 2, loss: float = 0) -> None:
        self.profile, self.hosts = profile, hosts
        self.rails = 3 if profile == "rails" else 1
        self.folder = Path(tempfile.mkdtemp(prefix="p2pd-lab-"))
        self.name = self.folder.name.replace("_", "")
        self._loss = loss
        self._processes: list[subprocess.Popen[str]] = []
        self.clusters = 0
        # The checkout may be somewhere that only root can read.
        self.binary = Path(shutil.copy(binary, self.folder))
        self.key = self.folder / "key"
        subprocess.run([self.binary, "keygen", self.key], check=True, capture_output=True)
        for path in (self.folder, self.key):
            os.chown(path, NOBODY, NOBODY)

    def __enter__(self) -> "Lab":  # noqa: PYI034
        try:
            self.netlab("up", self.profile, self.hosts)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        for process in self._processes:
            process.kill()
            process.wait()
        self.netlab("down")
        shutil.rmtree(self.folder)

    def netlab(self, *arguments: object) -> None:
        environment = {**os.environ, "LAB": self.name, "LOSS": str(self._loss), "TMPDIR": str(self.folder)}
        subprocess.run([NETLAB, *map(str, arguments)], env=environment, check=True)

    def address(self, host: int) -> str:
        """Return a host's first address. In the profile "sites", even hosts have a subnet of their own."""
        return address(host, 2 - host % 2 if self.profile == "sites" else 1)

    def limit(self, rate: str) -> None:
        """Hold every host's first rail to a rate, such as "1gbit"."""
        for host in range(1, self.hosts + 1):
            self.netlab("rate", host, 1, rate)

    def on(self, host: int | str, *command: object) -> list[str]:
        """Return the command line that runs a command on a host, on "switch", or on "routerN"."""
        return ["ip", "netns", "exec", f"{self.name}-{host}", *map(str, command)]

    def run(self, host: int | str, *command: object) -> str:
        return subprocess.run(self.on(host, *command), check=True, stdout=subprocess.PIPE, text=True).stdout

    def spawn(
        self, host: int, *command: object, env: Mapping[str, str] | None = None, **options: Any
    ) -> "subprocess.Popen[str]":
        environment = {**os.environ, **(env or {})}
        process = subprocess.Popen(self.on(host, *command), env=environment, text=True, **options)
        self._processes.append(process)
        return process

    def default_congestion(self) -> str:
        return self.run(1, "cat", "/proc/sys/net/ipv4/tcp_congestion_control").strip()

    def crossed_bytes(self) -> int:
        """Return what the routers of the profile "sites" have sent to each other."""
        counter = "/sys/class/net/eth1/statistics/tx_bytes"
        return sum(int(self.run(router, "cat", counter)) for router in ("router1", "router2"))

    def sent_bytes(self, host: int, rail: int | None = None) -> int:
        """Return what the kernel has counted leaving a host, on one rail or on all."""
        rails = [rail] if rail else range(1, self.rails + 1)
        return sum(
            map(int, self.run(host, "cat", *(f"/sys/class/net/eth{r}/statistics/tx_bytes" for r in rails)).split())
        )


class Cluster:
    """Daemons on a lab's hosts, run as nobody. Several clusters can share a lab: all but the first take other ports."""

    def __init__(self, lab: Lab, *flags: str) -> None:
        self.lab = lab
        self.daemons: dict[int, subprocess.Popen[str]] = {}
        self._number = lab.clusters
        lab.clusters += 1
        self.link_port, self.gossip_port, self._http_port = (7460 + 10 * self._number + i for i in range(3))
        self._flags = [
            f"--link-port={self.link_port}",
            f"--gossip-port={self.gossip_port}",
            f"--http-port={self._http_port}",
            *flags,
        ]

    def start(self, seed: str = address(1)) -> "Cluster":
        for host in range(1, self.lab.hosts + 1):
            self.serve(host, f"--join={seed}:{self.gossip_port}")
        self.await_members()
        return self

    def serve(self, host: int, *flags: str, wrap: Sequence[str] = ()) -> None:
        """Start node hN's daemon."""
        lab = self.lab
        demote = ["setpriv", f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups"]
        command = [lab.binary, "serve", f"--name=h{host}", f"--key-file={lab.key}", f"--socket={self.socket(host)}"]
        with self.socket(host).with_suffix(".log").open("a") as log:
            self.daemons[host] = lab.spawn(
                self._namespace(host), *wrap, *demote, *command, *self._flags, *flags, stderr=log
            )

    def _namespace(self, host: int) -> int:
        return host

    def stop(self) -> None:
        for daemon in self.daemons.values():
            daemon.terminate()
        while self.daemons:
            self.daemons.popitem()[1].wait()

    def socket(self, host: int) -> Path:
        return self.lab.folder / f"{self._number}-{host}.sock"

    def log(self, host: int) -> str:
        return self.socket(host).with_suffix(".log").read_text()

    def status(self, host: int) -> Any:
        command = [str(self.lab.binary), "status", "--json", "--local", "--socket", str(self.socket(host))]
        return json.loads(subprocess.run(command, check=True, capture_output=True).stdout)

    def metrics(self, host: int) -> str:
        fetch = "import sys, urllib.request; sys.stdout.buffer.write(urllib.request.urlopen(sys.argv[1]).read())"
        url = f"http://127.0.0.1:{self._http_port}/metrics"
        return self.lab.run(host, "env", "no_proxy=*", sys.executable, "-c", fetch, url)

    def processor_seconds(self, host: int) -> float:
        """Return the time for which the daemon's threads have run."""
        threads = Path(f"/proc/{self.daemons[host].pid}/task").glob("*/schedstat")
        return sum(int(path.read_text().split()[0]) for path in threads) / 1e9

    def await_members(self, timeout: float = _STARTUP_TIMEOUT) -> None:
        deadline = time.monotonic() + timeout
        for host in self.daemons:
            while True:
                with contextlib.suppress(subprocess.CalledProcessError):
                    if len(self.status(host)["members"]) == len(self.daemons):
                        break
                if time.monotonic() > deadline:
                    raise TimeoutError(f"host {host} does not see every member:\n{self.log(host)}")
                time.sleep(0.05)


class LoopbackCluster(Cluster):
    """Daemons on the loopback addresses of host 1. Dozens of hosts would fill the kernel's one table of neighbours."""

    def __init__(self, lab: Lab, nodes: int) -> None:
        super().__init__(lab)
        self._nodes = nodes

    def start(self, seed: str = "127.0.0.1") -> "Cluster":
        for node in range(1, self._nodes + 1):
            self.serve(node, f"--bind=127.0.0.{node}", f"--join={seed}:{self.gossip_port}")
        self.await_members()
        return self

    def _namespace(self, host: int) -> int:
        return 1
