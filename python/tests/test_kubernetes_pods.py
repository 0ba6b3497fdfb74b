"""The manifests' own commands, users and seeds, on hosts of the lab. The test plays the kubelet."""

import contextlib
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from harness import PATIENCE, ROOT, learns, needs, output, until

from netlab import Lab, address

MANIFESTS = ROOT / "deploy" / "kubernetes"
DNS_HOST = 1
PROBE = "import http.client as h, sys; c = h.HTTPConnection(*sys.argv[1:3]); c.request('GET', sys.argv[3]); print(c.getresponse().status)"  # noqa: E501


def manifest(name):
    return yaml.safe_load((MANIFESTS / name).read_text())


DAEMON = manifest("daemonset.yaml")["spec"]["template"]["spec"]
JOB = manifest("example/job.yaml")["spec"]["template"]["spec"]
NAMESPACE = manifest("kustomization.yaml")["namespace"]


def variables(container, fields):
    return {v["name"]: v.get("value") or fields[v["valueFrom"]["fieldRef"]["fieldPath"]] for v in container["env"]}


def as_user(pod, *options):
    user = pod["securityContext"]
    groups = ",".join(map(str, user.get("supplementalGroups", [user["runAsGroup"]])))
    ids = [f"--reuid={user['runAsUser']}", f"--regid={user['runAsGroup']}", f"--groups={groups}"]
    return ["setpriv", *ids, "--no-new-privs", *options]


class Pod:
    """The daemon's pod: the binary and its volumes in an empty root, with its own process numbers."""

    def __init__(self, lab, host, key):
        self.lab, self.host = lab, host
        self.root = lab.folder / f"root{host}"
        self.socket_folder = self.root / "run/p2pd"
        (self.container,) = DAEMON["containers"]
        self._lay_out(key)
        (init,) = DAEMON["initContainers"]
        kept = "".join(f",+{name.lower()}" for name in init["securityContext"]["capabilities"]["add"])
        output("setpriv", f"--bounding-set=-all{kept}", *init["command"][:-1], f"{self.root}{init['command'][-1]}")
        fields = {"spec.nodeName": f"node-{host}", "status.hostIP": address(host), "metadata.namespace": NAMESPACE}
        env = variables(self.container, fields)
        args = [re.sub(r"\$\((\w+)\)", lambda name: env[name[1]], arg) for arg in self.container["args"]]
        user = DAEMON["securityContext"]
        enter = ["unshare", "--pid", "--kill-child", "--mount-proc", f"--root={self.root}"]
        demote = [f"--setuid={user['runAsUser']}", f"--setgid={user['runAsGroup']}"]
        self._log = lab.folder / f"pod{host}.log"
        with self._log.open("w") as log:
            lab.spawn(host, *enter, *demote, "/p2pd", *args, env=env, stderr=log)
        until(lambda: "msg=ready" in self.log(), "the daemon")

    def _lay_out(self, key):
        for folder in ("proc", "run/p2pd", "etc/p2pd"):
            (self.root / folder).mkdir(parents=True)
        os.link(self.lab.binary, self.root / "p2pd")
        resolver = (
            f"nameserver {address(DNS_HOST)}\nsearch {NAMESPACE}.svc.cluster.local svc.cluster.local cluster.local\n"
        )
        (self.root / "etc/resolv.conf").write_text(resolver + "options ndots:5\n")
        (settings,) = (volume["projected"] for volume in DAEMON["volumes"] if "projected" in volume)
        for source, name in ((key, "key"), (MANIFESTS / "p2pd.toml", "p2pd.toml")):
            copy = shutil.copy(source, self.root / "etc/p2pd" / name)
            os.chown(copy, 0, DAEMON["securityContext"]["fsGroup"])
            os.chmod(copy, settings["defaultMode"])

    def log(self):
        return self._log.read_text()

    def passes(self, probe):
        get = self.container[probe]["httpGet"]
        (port,) = (port["containerPort"] for port in self.container["ports"] if port["name"] == get["port"])
        return self.lab.run(self.host, sys.executable, "-c", PROBE, address(self.host), port, get["path"]) == "200\n"

    def members(self):
        status = output(self.lab.binary, "status", "--json", "--socket", self.socket_folder / "p2pd.sock")
        return sorted(member["name"] for member in json.loads(status)["members"])

    def neighbour(self, user, *command, rank=0):
        """Start a command with the example job's variables and its read-only volume."""
        (container,) = JOB["containers"]
        (volume,) = container["volumeMounts"]
        env = variables(container, {"metadata.annotations['batch.kubernetes.io/job-completion-index']": str(rank)})
        (hosts := self.lab.folder / f"hosts{self.host}").write_text(f"{address(1)} {env['MASTER_ADDR']}\n")
        mounts = f"mount -t tmpfs run /run; mount --mkdir --bind -o ro {self.socket_folder} {volume['mountPath']}"
        enter = ["sh", "-ec", f'{mounts}; mount --bind {hosts} /etc/hosts; exec "$@"', "sh"]  # ip netns exec unshares
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        return self.lab.spawn(self.host, *enter, *user, *command, env=env, cwd=ROOT / "examples", **pipes)


def printed(process):
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(2 * PATIENCE)
    process.kill()
    text = process.communicate()[0]
    assert process.returncode == 0, text
    return text


@pytest.fixture(scope="module")
def lab(namespaces, binary):
    needs("dnsmasq")
    with Lab("open", binary, hosts=4) as lab:
        lab.folder.chmod(0o1777)
        seeds = manifest("seeds.yaml")
        assert seeds["spec"]["publishNotReadyAddresses"]
        name = f"{seeds['metadata']['name']}.{NAMESPACE}.svc.cluster.local"
        records = [f"--host-record={name},{address(host)}" for host in (1, 2, 3, 4)]
        alone = ["--conf-file=/dev/null", "--no-resolv", "--no-hosts", "--local=/#/"]
        dns = lab.spawn(DNS_HOST, "dnsmasq", "--no-daemon", *alone, *records, stderr=subprocess.PIPE)
        with dns.stderr:
            assert "started" in dns.stderr.readline()
            yield lab


@pytest.fixture(scope="module")
def pods(lab):
    first = Pod(lab, 1, lab.key)
    assert first.passes("readinessProbe"), "the first node must be ready alone"
    second = Pod(lab, 2, lab.key)
    until(lambda: first.members() == second.members() == ["node-1", "node-2"], "the two to meet")
    return first, second


def test_clients_under_another_uid_move_a_file_if_they_are_in_the_group(lab, pods):
    (sent := lab.folder / "sent").write_bytes(os.urandom(4 << 20))
    sending = pods[0].neighbour(as_user(JOB), lab.binary, "send", sent, "--to=node-2")
    printed(pods[1].neighbour(as_user(JOB), lab.binary, "recv", lab.folder / "got", "--from=node-1"))
    printed(sending)
    assert (lab.folder / "got").read_bytes() == sent.read_bytes()
    outsider = as_user({"securityContext": {**JOB["securityContext"], "supplementalGroups": [1]}})
    assert "permission denied" in pods[0].neighbour(outsider, lab.binary, "status").communicate()[0]


def test_nodes_with_the_same_wrong_key_are_not_ready_and_the_others_stay_so(lab, pods):
    output(lab.binary, "keygen", wrong := lab.folder / "wrong")
    strangers = []
    for host in (3, 4):
        strangers.append(Pod(lab, host, wrong))
        until(lambda: "different cluster keys" in strangers[-1].log(), "the stranger to try its seeds")
        assert not any(pod.passes("readinessProbe") for pod in strangers)
    assert strangers[1].members() == ["node-3", "node-4"]
    assert all(pod.passes("livenessProbe") for pod in strangers)  # a restart would not help
    until(lambda: all("different cluster keys" in pod.log() for pod in pods), "the others to try the strangers")
    assert all(pod.passes("readinessProbe") for pod in pods)


@pytest.mark.slow
def test_the_example_job_trains(pods):
    # This Python may lie where only root can read. Reading does not open a socket.
    user = as_user(JOB, "--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search")
    _, *arguments = JOB["containers"][0]["command"]
    ranks = [pod.neighbour(user, sys.executable, *arguments, rank=rank) for rank, pod in enumerate(pods)]
    first, _ = map(printed, ranks)
    assert learns(first)
    assert "its own daemon" not in first


def test_the_pods_memory_has_room_for_a_full_store():
    store = re.search(r'^store-limit = "(\d+)GiB"', (MANIFESTS / "p2pd.toml").read_text(), re.MULTILINE)
    assert DAEMON["containers"][0]["resources"]["limits"]["memory"] == f"{int(store[1]) + 2}Gi"


def test_the_sysctl_option_sets_what_the_file_does():
    lines = (ROOT / "deploy/systemd/sysctl.conf").read_text().splitlines()
    settings = [line.replace(" = ", "=") for line in lines if not line.startswith("#")]
    (init,) = manifest("options/sysctl/daemonset.yaml")["spec"]["template"]["spec"]["initContainers"]
    assert init["args"] == settings
    assert all(Path("/proc/sys", *setting.split("=")[0].split(".")).exists() for setting in settings)
