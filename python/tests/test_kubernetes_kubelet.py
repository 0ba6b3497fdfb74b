"""The manifests in a cluster of two nodes, each with a real kubelet, containerd and runc."""

import contextlib
import json
import os
import shutil
import signal
import sys
from pathlib import Path

import container_images
import pytest
import yaml
from harness import ROOT, learns, output, until
from installed_plugin import PLUGIN
from kubernetes_cluster import CONTROL_HOST, PLUGIN_PATH, SANDBOX_IMAGE, Cluster

import nccl_ranks
from netlab import Lab, address

MANIFESTS = ROOT / "deploy" / "kubernetes"
PROGRAMS = ["etcd", "kube-apiserver", "kube-controller-manager", "kube-scheduler", "kubelet", "kubectl", "coredns"]
PROGRAMS += ["containerd", "runc", "host-local", "busybox", "openssl"]
ABSENT = [program for program in PROGRAMS if not shutil.which(program, path=PLUGIN_PATH)]
# An image with PyTorch would take gigabytes. The example's pods mount these folders of the machine instead.
PYTHON_FOLDERS = sorted({"/usr", sys.base_prefix, str(Path(sys.prefix).resolve()), str(ROOT)})
# It runs all-reduces until rank 0 finds a file.
STEADY_JOB = """
import os, time, numpy, p2pd
group = p2pd.connect().group("steady", int(os.environ["RANK"]), 2)
print("joined", flush=True)
while not group.broadcast(numpy.array([os.path.exists("/scratch/stop")]), 0)[0]:
    assert (group.all_reduce(numpy.ones(100_000)) == 2).all()
    time.sleep(0.1)
"""

pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(400),  # The first test also waits for the cluster.
    pytest.mark.skipif(bool(ABSENT), reason=f"it needs {ABSENT}"),
    pytest.mark.skipif(not Path("/sys/fs/cgroup/memory").is_dir(), reason="it needs cgroups of version 1"),
]


def save_images(folder, binary):
    context = {
        f"p2pd-linux-{container_images.ARCHITECTURE}": binary,
        f"libnccl-net-p2pd-linux-{container_images.ARCHITECTURE}.so": nccl_ranks.PLUGIN,
    }
    container_images.build(folder / "p2pd.tar", "registry.example/p2pd:0.1.0", ROOT / "deploy/Dockerfile", context)

    busybox = {"/bin/busybox": shutil.which("busybox")}
    commands = {f"/bin/{name}": "busybox" for name in ("chown", "cp", "cmp", "sleep")}
    container_images.save(folder / "busybox.tar", "busybox:1.37", {"Env": ["PATH=/bin"]}, busybox, commands)
    pause = {"User": "65535:65535", "Entrypoint": ["/bin/sleep", "3600"]}
    container_images.save(folder / "pause.tar", SANDBOX_IMAGE, pause, busybox, commands)

    path = f"PATH={Path(sys.prefix).resolve()}/bin:/usr/bin"
    variables = [path, f"PYTHONPATH={ROOT}/python/src", "P2PD_BINARY=/opt/p2pd", "TMPDIR=/scratch"]
    example = {"Env": variables, "WorkingDir": str(ROOT / "examples")}
    links = {f"/{name}": f"usr/{name}" for name in ("bin", "lib", "lib64")}
    name = "registry.example/p2pd-example:0.1.0"
    container_images.save(folder / "example.tar", name, example, {"/opt/p2pd": binary}, links)


def kernel_settings():
    names = ("vm/overcommit_memory", "kernel/panic", "kernel/panic_on_oops", "kernel/hostname", "net/ipv4/ip_forward")
    return {name: Path("/proc/sys", name).read_text() for name in names}


@pytest.fixture(scope="module")
def cluster(namespaces, binary, tmp_path_factory):
    """A cluster on which p2pd has been installed as the manual says."""
    images = tmp_path_factory.mktemp("images")
    save_images(images, binary)
    before = kernel_settings()
    with Lab("open", binary, hosts=3) as lab, contextlib.closing(Cluster(lab, images)) as cluster:
        cluster.start()
        cluster.run("apply", "-f", MANIFESTS / "namespace.yaml")
        cluster.run("-n", "p2pd", "create", "secret", "generic", "p2pd-key", f"--from-file={lab.key}")
        cluster.run("apply", "-k", MANIFESTS)
        await_daemons(cluster)
        yield cluster
    assert kernel_settings() == before


def await_daemons(cluster):
    cluster.run("-n", "p2pd", "rollout", "status", "daemonset/p2pd", "--timeout=120s")


def daemon_pods(cluster):
    pods = json.loads(cluster.run("-n", "p2pd", "get", "pods", "--output=json"))["items"]
    return {pod["spec"]["nodeName"]: pod for pod in pods}


def daemon_container(cluster, node):
    return daemon_pods(cluster)[node]["status"]["containerStatuses"][0]


def daemon_process(cluster, node):
    for number in cluster.processes_on(node):
        with contextlib.suppress(FileNotFoundError):
            if Path(f"/proc/{number}/cmdline").read_text().startswith("/usr/bin/p2pd\0serve"):
                return number
    raise AssertionError(f"{node} runs no daemon")


def on_daemon(cluster, node, verb, *arguments):
    return cluster.run("-n", "p2pd", verb, daemon_pods(cluster)[node]["metadata"]["name"], *arguments)


def members(cluster, node):
    status = json.loads(on_daemon(cluster, node, "exec", "--", "p2pd", "status", "--json"))
    return sorted(member["name"] for member in status["members"])


class Job:
    """An example's job. The test may change `pod` and `container` before it starts."""

    def __init__(self, cluster, example):
        self._cluster = cluster
        self._objects = list(yaml.safe_load_all(cluster.run("kustomize", MANIFESTS / example)))
        (job,) = (item for item in self._objects if item["kind"] == "Job")
        self._namespace = job["metadata"]["namespace"]
        self.pod = job["spec"]["template"]["spec"]
        (self.container,) = self.pod["containers"]

    def mount_python(self):
        for number, folder in enumerate(PYTHON_FOLDERS):
            self.pod["volumes"].append({"name": f"python-{number}", "hostPath": {"path": folder}})
            self.container["volumeMounts"].append({"name": f"python-{number}", "mountPath": folder, "readOnly": True})
        self.pod["volumes"].append({"name": "scratch", "emptyDir": {}})
        self.container["volumeMounts"].append({"name": "scratch", "mountPath": "/scratch"})

    def __enter__(self):
        self._cluster.run("apply", "-f-", given=yaml.safe_dump_all(self._objects))
        until(lambda: len(self.pods()) == 2 and "Pending" not in self._phases(), "the job's pods to start")
        return self

    def __exit__(self, *_):
        self.kubectl("delete", "job/ddp", "--cascade=foreground")

    def kubectl(self, *arguments):
        return self._cluster.run("-n", self._namespace, *arguments)

    def pods(self):
        """Return the pods in the order of their ranks, with which their names begin."""
        return json.loads(self.kubectl("get", "pods", "--output=json"))["items"]

    def _phases(self):
        return [pod["status"]["phase"] for pod in self.pods()]

    def logs(self):
        return [self.kubectl("logs", pod["metadata"]["name"], "-c", "train") for pod in self.pods()]

    def assert_succeeds(self):
        until(lambda: "Failed" in self._phases() or "Running" not in self._phases(), "the job to end", timeout=150)
        assert self._phases() == ["Succeeded", "Succeeded"], self.logs()


@contextlib.contextmanager
def steady_job(cluster):
    """Run all-reduces between the two nodes during the block, and assert that none fails."""
    job = Job(cluster, "example")
    job.mount_python()
    job.container["command"] = ["python", "-c", STEADY_JOB]
    with job:
        assert {pod["spec"]["nodeName"] for pod in job.pods()} == set(cluster.nodes)
        assert until(lambda: all(logs := job.logs()) and logs, "the ranks") == ["joined\n", "joined\n"]
        yield
        job.kubectl("exec", job.pods()[0]["metadata"]["name"], "--", "touch", "/scratch/stop")
        job.assert_succeeds()


def test_the_daemons_find_each_other_and_run_without_privileges(cluster):
    for node in cluster.nodes:
        assert members(cluster, node) == list(cluster.nodes)
        assert daemon_container(cluster, node)["restartCount"] == 0
        status = Path(f"/proc/{daemon_process(cluster, node)}/status").read_text().splitlines()
        confined = {"Uid:\t7460\t7460\t7460\t7460", "CapBnd:\t0000000000000000", "NoNewPrivs:\t1", "Seccomp:\t2"}
        assert confined <= set(status)
    assert " 0 failed" in cluster.run("-n", "p2pd", "exec", "daemonset/p2pd", "--", "p2pd", "doctor")


def test_the_example_job_trains(cluster):
    job = Job(cluster, "example")
    job.mount_python()
    with job:
        job.assert_succeeds()
        first, _ = job.logs()
    assert learns(first)
    assert "its own daemon" not in first


def test_the_nccl_example_gets_the_nodes_plugin(cluster):
    job = Job(cluster, "example-nccl")
    del job.container["resources"]  # The nodes have no GPU.
    job.container["image"] = "busybox:1.37"
    job.container["command"] = ["cmp", f"/usr/lib/{PLUGIN}", f"/run/p2pd/{PLUGIN}"]
    with job:
        job.assert_succeeds()


def test_a_job_outlives_a_rolling_restart(cluster):
    old = {pod["metadata"]["uid"] for pod in daemon_pods(cluster).values()}
    with steady_job(cluster):
        cluster.run("-n", "p2pd", "rollout", "restart", "daemonset/p2pd")
        await_daemons(cluster)
    assert old.isdisjoint(pod["metadata"]["uid"] for pod in daemon_pods(cluster).values())


def test_a_job_outlives_a_stuck_daemon_which_the_kubelet_replaces(cluster):
    with steady_job(cluster):
        os.kill(daemon_process(cluster, "node-2"), signal.SIGSTOP)
        until(lambda: daemon_container(cluster, "node-2")["restartCount"] == 1, "the liveness probe")
        until(lambda: daemon_container(cluster, "node-2")["ready"], "the next daemon")


def test_a_changed_secret_takes_effect_under_a_job_with_no_restart(cluster):
    lab = cluster.lab
    new_key = lab.folder / "new-key"
    output(lab.binary, "keygen", new_key)
    old, new = lab.key.read_text(), new_key.read_text()
    containers = [daemon_container(cluster, node)["containerID"] for node in cluster.nodes]

    with steady_job(cluster):
        for keys in (old + new, new + old, new):
            change_secret(cluster, keys)

    serve = ["serve", "--name=newcomer", f"--key-file={new_key}", f"--socket={lab.folder}/newcomer.sock"]
    lab.spawn(CONTROL_HOST, lab.binary, *serve, f"--join={address(cluster.nodes['node-2'])}")
    until(lambda: all("newcomer" in members(cluster, node) for node in cluster.nodes), "a node with the new key")
    assert [daemon_container(cluster, node)["containerID"] for node in cluster.nodes] == containers


def change_secret(cluster, keys):
    """Replace the Secret as the manual says, and wait until every daemon has read it."""

    def changes():
        return [on_daemon(cluster, node, "logs").count("the keys have changed") for node in cluster.nodes]

    expected = [count + 1 for count in changes()]
    create = ["-n", "p2pd", "create", "secret", "generic", "p2pd-key", "--from-file=key=/dev/stdin"]
    secret = cluster.run(*create, "--dry-run=client", "--output=yaml", given=keys)
    cluster.run("replace", "-f-", given=secret)
    until(lambda: changes() == expected, "the daemons to read the Secret")
