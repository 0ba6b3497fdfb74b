"""The manifests before a real API server, which enforces Pod Security."""

import json
import shutil

import pytest
import yaml
from harness import ROOT, until
from kubernetes_cluster import ApiServer

from netlab import Lab

MANIFESTS = ROOT / "deploy" / "kubernetes"
PROGRAMS = ["etcd", "kube-apiserver", "kubectl", "openssl"]
ENFORCE = "pod-security.kubernetes.io/enforce"
# Enough of the Prometheus Operator's definition for a PodMonitor to be stored. Its fields are not checked.
POD_MONITORS = """
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: podmonitors.monitoring.coreos.com}
spec:
  group: monitoring.coreos.com
  scope: Namespaced
  names: {kind: PodMonitor, plural: podmonitors}
  versions:
    - name: v1
      served: true
      storage: true
      schema: {openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}}
"""

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not all(map(shutil.which, PROGRAMS)), reason=f"it needs {PROGRAMS}")]


class Server(ApiServer):
    def refusal(self, namespace, workload):
        """Return why a pod of the workload would be refused, or nothing."""
        template = json.loads(self.run("get", workload, "--namespace", namespace, "--output=json"))["spec"]["template"]
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "trial"}, "spec": template["spec"]}
        return self.attempt("create", "-n", namespace, "--dry-run=server", "-f-", given=json.dumps(pod)).stderr

    def refusal_at(self, level, namespace, workload):
        self.run("label", "--overwrite", "namespace", namespace, f"{ENFORCE}={level}")
        return until(lambda: f'"{level}:' in (text := self.refusal(namespace, workload)) and text, "the new level")


@pytest.fixture(scope="module")
def server(namespaces, binary):
    with Lab("open", binary, hosts=1) as lab:
        server = Server(lab)
        server.start()
        yield server


def apply(server, folder):
    server.run("apply", "--filename", folder / "namespace.yaml")
    server.run("apply", "--kustomize", folder, "--dry-run=server", "--validate=strict")
    server.run("apply", "--kustomize", folder)


def admitted(server, namespace, workload):
    return until(lambda: server.refusal(namespace, workload) == "", f"a pod of {workload} to be admitted")


def test_the_daemons_pods_are_admitted_at_the_stated_level_and_not_at_baseline(server, tmp_path):
    apply(server, MANIFESTS)
    admitted(server, "p2pd", "daemonset/p2pd")
    daemons = json.loads(server.run("get", "daemonset/p2pd", "--namespace=p2pd", "--output=json"))
    settings = daemons["spec"]["template"]["spec"]["volumes"][1]["projected"]
    assert settings["defaultMode"] == 0o440
    secret = settings["sources"][1]["secret"]
    (key := tmp_path / "key").write_text("a key")
    server.run("-n", "p2pd", "create", "secret", "generic", "p2pd-key", f"--from-file={key}")  # as the manual says
    stored = json.loads(server.run("get", "secret", secret["name"], "--namespace=p2pd", "--output=json"))
    assert [item["key"] for item in secret["items"]] == list(stored["data"])
    server.run("get", "configmap", settings["sources"][0]["configMap"]["name"], "--namespace=p2pd")
    refusal = server.refusal_at("baseline", "p2pd", "daemonset/p2pd")
    assert all(reason in refusal for reason in ("host namespaces", "hostPath"))


def test_both_options_apply(server, tmp_path):
    folder = shutil.copytree(MANIFESTS, tmp_path / "kubernetes")
    kustomization = folder / "kustomization.yaml"
    kustomization.write_text(kustomization.read_text().replace("# - options/", "- options/"))
    server.run("apply", "-f-", given=POD_MONITORS)
    until(lambda: server.attempt("get", "podmonitors").returncode == 0, "the definition")
    apply(server, folder)
    admitted(server, "p2pd", "daemonset/p2pd")
    daemons, monitor = yaml.safe_load(server.run("get", "daemonset,podmonitor", "-n", "p2pd", "-o", "yaml"))["items"]
    template = daemons["spec"]["template"]
    inits = {init["name"]: init for init in template["spec"]["initContainers"]}
    assert list(inits) == ["sysctl", "own-socket-folder", "offer-nccl-plugin"]
    assert inits["offer-nccl-plugin"]["image"] == template["spec"]["containers"][0]["image"]
    assert monitor["spec"]["selector"]["matchLabels"] == template["metadata"]["labels"]


@pytest.mark.parametrize(
    ("example", "volumes"), [("example", 'volume "p2pd" uses'), ("example-nccl", 'volumes "p2pd", "nodes-plugin" use')]
)
def test_only_its_host_paths_keep_an_example_from_the_restricted_level(server, example, volumes):
    apply(server, MANIFESTS / example)
    admitted(server, f"p2pd-{example}", "job/ddp")
    refusal = server.refusal_at("restricted", f"p2pd-{example}", "job/ddp")
    assert refusal.strip().endswith(f'latest": restricted volume types ({volumes} restricted volume type "hostPath")')
