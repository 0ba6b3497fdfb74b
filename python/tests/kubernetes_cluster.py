"""Kubernetes on hosts of the lab, which have no route out: the control plane on host 1, and a kubelet on each other."""

import contextlib
import json
import os
import resource
import shutil
import subprocess
from pathlib import Path

from harness import output, until

from netlab import address

ISOLATE = Path(__file__).with_name("isolate")
CONTROL_HOST = 1
SANDBOX_IMAGE = "registry.example/pause:1"
# Debian keeps the network plugins in /usr/lib/cni.
PLUGIN_PATH = f"{os.environ['PATH']}:/usr/lib/cni"
# Lowering an OOM score takes CAP_SYS_RESOURCE, which root lacks in some sandboxes. So containerd is told not to try.
CONTAINERD = """
version = 2
disabled_plugins = ["io.containerd.internal.v1.opt"]
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{sandbox}"
restrict_oom_score_adj = true
disable_apparmor = true
cni = {{bin_dir = "{plugins}", conf_dir = "{folder}/cni"}}
"""
# The shell stays as the first process, to reap what the containers leave behind.
NODE = """
hostname "$1"
containerd --config=containerd.toml 2>containerd.log &
timeout 60 sh -c 'until test -S /run/containerd/containerd.sock; do sleep 0.1; done'
for image in "$3"/*.tar; do ctr --namespace=k8s.io images import "$image"; done
kubelet --config=kubelet.json --kubeconfig="$2" --node-ip="$4" &
wait
"""


class ApiServer:
    """etcd and an API server, and kubectl to talk to them."""

    def __init__(self, lab):
        self.lab = lab
        self.kubeconfig = lab.folder / "kubeconfig"

    def start(self):
        folder = self.lab.folder
        output("openssl", "genrsa", "-out", signer := folder / "accounts.key")
        (folder / "tokens").write_text("token,admin,1,system:masters\n")
        self._write_kubeconfig()

        self._spawn(CONTROL_HOST, "etcd", "etcd", f"--data-dir={folder}/etcd/data")
        self._spawn(
            CONTROL_HOST,
            "apiserver",
            "kube-apiserver",
            "--etcd-servers=http://127.0.0.1:2379",
            f"--bind-address={address(CONTROL_HOST)}",
            f"--advertise-address={address(CONTROL_HOST)}",
            f"--cert-dir={folder}/apiserver",
            f"--token-auth-file={folder}/tokens",
            f"--service-account-key-file={signer}",
            f"--service-account-signing-key-file={signer}",
            "--service-account-issuer=test",
            "--service-cluster-ip-range=198.19.0.0/24",
            "--kubelet-preferred-address-types=InternalIP",
            "--disable-admission-plugins=ServiceAccount",  # Only a controller would make the default ones.
            "--allow-privileged",
        )
        until(lambda: self.attempt("get", "--raw=/readyz").returncode == 0, "the API server")

    def _write_kubeconfig(self):
        server = {
            "server": f"https://{address(CONTROL_HOST)}:6443",
            "certificate-authority": f"{self.lab.folder}/apiserver/apiserver.crt",
        }
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "lab", "cluster": server}],
            "users": [{"name": "admin", "user": {"token": "token"}}],
            "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": "admin"}}],
            "current-context": "lab",
        }
        self.kubeconfig.write_text(json.dumps(config))

    def _spawn(self, host, name, *command):
        with (self.lab.folder / f"{name}.log").open("w") as log:
            self.lab.spawn(host, *command, stderr=log)

    def attempt(self, *arguments, given=None):
        access = [f"--kubeconfig={self.kubeconfig}", f"--cache-dir={self.lab.folder}/cache"]
        command = self.lab.on(CONTROL_HOST, "kubectl", *access, *arguments)
        return subprocess.run(command, input=given, env=_bare(), capture_output=True, text=True, check=False)

    def run(self, *arguments, given=None):
        done = self.attempt(*arguments, given=given)
        assert (done.returncode, done.stderr) == (0, ""), done.stdout + done.stderr
        return done.stdout


class Cluster(ApiServer):
    """A whole cluster, each of whose programs runs under `isolate`. Its nodes have the images in a folder."""

    def __init__(self, lab, images):
        super().__init__(lab)
        self._images = images
        self._processes = []
        self.nodes = {f"node-{host}": host for host in range(CONTROL_HOST + 1, lab.hosts + 1)}

    def start(self):
        super().start()
        for program in ("kube-controller-manager", "kube-scheduler"):
            alone = ["--leader-elect=false", "--secure-port=0"]
            self._spawn(CONTROL_HOST, program, program, f"--kubeconfig={self.kubeconfig}", *alone)

        corefile = self.lab.folder / "Corefile"
        corefile.write_text(f".:53 {{\nkubernetes cluster.local {{\nkubeconfig {self.kubeconfig} lab\n}}\n}}\n")
        self._spawn(CONTROL_HOST, "coredns", "coredns", "-conf", corefile)

        for name, host in self.nodes.items():
            self._start_node(name, host)
        until(lambda: self.attempt("get", "nodes", *self.nodes).returncode == 0, "the nodes to register")
        self.run("wait", "--for=condition=Ready", "--timeout=60s", "nodes", *self.nodes)

    def _start_node(self, name, host):
        folder = self.lab.folder / name
        (folder / "cni").mkdir(parents=True)
        pods = f"198.19.{host}.0/24"
        for other in {CONTROL_HOST, *self.nodes.values()} - {host}:
            self.lab.run(other, "ip", "route", "add", pods, "via", address(host))

        addresses = {"type": "host-local", "subnet": pods, "routes": [{"dst": "198.18.0.0/15"}]}
        bridge = {"type": "bridge", "bridge": "cni0", "isGateway": True, "ipam": addresses}
        network = {"cniVersion": "0.4.0", "name": "pods", "plugins": [bridge]}
        (folder / "cni/pods.conflist").write_text(json.dumps(network))

        plugins = Path(shutil.which("host-local", path=PLUGIN_PATH)).parent
        (folder / "containerd.toml").write_text(
            CONTAINERD.format(sandbox=SANDBOX_IMAGE, plugins=plugins, folder=folder)
        )
        (folder / "kubelet.json").write_text(json.dumps(_kubelet_settings(folder)))
        self._spawn(host, name, "bash", "-ec", NODE, "node", name, self.kubeconfig, self._images, address(host))

    def _spawn(self, host, name, *command):
        lab = self.lab
        isolated = [ISOLATE, f"{lab.name}-{host}", f"{lab.name}-{name}", lab.folder / name, *command]
        with (lab.folder / f"{name}.log").open("w") as log:
            process = subprocess.Popen(isolated, env=_bare(), stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        self._processes.append(process)

    def processes_on(self, node):
        """Return the numbers that this process has for those in the node's pods."""
        lists = (path for cgroup in self._cgroups(node) for path in cgroup.glob("kubepods/**/cgroup.procs"))
        return {int(number) for path in lists for number in path.read_text().split()}

    def _cgroups(self, name):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controllers:
                yield from Path(f"/sys/fs/cgroup/{controllers.removeprefix('name=')}{path}").glob(
                    f"{self.lab.name}-{name}"
                )

    def close(self):
        """End each program. The kernel ends all else in its PID namespace, and undoes its mounts."""
        for process in self._processes:
            process.kill()
            process.wait()
        until(self._remove_cgroups, "the cgroups to empty")

    def _remove_cgroups(self):
        for cgroup in list(self._cgroups("*")):
            for folder, _, _ in os.walk(cgroup, topdown=False):
                with contextlib.suppress(OSError):  # It is busy until its last process has ended.
                    os.rmdir(folder)
        return not any(self._cgroups("*"))


def _bare():
    """Return an environment with no proxy and no credentials."""
    return {"PATH": os.environ["PATH"]}


def _kubelet_settings(folder):
    return {
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "containerRuntimeEndpoint": "unix:///run/containerd/containerd.sock",
        "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
        "authorization": {"mode": "AlwaysAllow"},
        "clusterDNS": [address(CONTROL_HOST)],
        "clusterDomain": "cluster.local",
        "resolvConf": "/dev/null",
        "volumePluginDir": f"{folder}/volume-plugins",
        # A changed Secret reaches a pod at the next sync, which is otherwise a minute away.
        "syncFrequency": "2s",
        # The machine is not the kubelet's to change.
        "protectKernelDefaults": True,
        "makeIPTablesUtilChains": False,
        "oomScoreAdj": 0,
        "maxOpenFiles": resource.getrlimit(resource.RLIMIT_NOFILE)[1],
        "failSwapOn": False,
        # The machine's disk may be nearly full, and no image could be pulled again.
        "evictionHard": {"memory.available": "100Mi"},
        "imageGCHighThresholdPercent": 100,
        "localStorageCapacityIsolation": False,
    }
