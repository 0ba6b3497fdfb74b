"""What Kubernetes and systemd are told to do with a daemon that is stuck, and when memory runs out."""

import re

import yaml
from harness import ROOT, output

MANIFESTS = ROOT / "deploy" / "kubernetes"
POD = yaml.safe_load((MANIFESTS / "daemonset.yaml").read_text())["spec"]["template"]["spec"]
UNIT = dict(re.findall(r"^(\w+)=(.*)$", (ROOT / "deploy/systemd/p2pd.service").read_text(), re.MULTILINE))
# For the supervisor to notice the end and start a daemon, and for a peer to dial that.
START = 8
# The kubelet kills no container sooner after SIGTERM.
LEAST_TERMINATION = 2
# What the kubelet gives to pods of the class system-node-critical.
CRITICAL_OOM_SCORE_ADJ = -997


def default(binary, flag):
    return int(re.search(rf"--{flag} .*\(default (\d+)s\)", output(binary, "serve", "--help"))[1])


def unit_seconds(key):
    return int(UNIT[key].removesuffix("s"))


def test_the_kubelet_replaces_a_stuck_daemon_within_its_peers_grace(binary):
    probe = POD["containers"][0]["livenessProbe"]
    period, timeout = probe["periodSeconds"], probe["timeoutSeconds"]
    # It sticks just after a probe has passed. Each later one begins at the next period, or when the last has timed out.
    noticed = period + (probe["failureThreshold"] - 1) * max(period, timeout) + timeout
    termination = probe.get("terminationGracePeriodSeconds", POD["terminationGracePeriodSeconds"])
    assert noticed + max(termination, LEAST_TERMINATION) + START < default(binary, "grace")


def test_systemd_replaces_a_stuck_daemon_within_its_peers_grace(binary):
    abort = unit_seconds("TimeoutAbortSec" if "TimeoutAbortSec" in UNIT else "TimeoutStopSec")
    assert unit_seconds("WatchdogSec") + abort + unit_seconds("RestartSec") + START < default(binary, "grace")


def test_both_leave_a_daemon_that_is_stopped_on_purpose_its_time_to_drain(binary):
    assert min(POD["terminationGracePeriodSeconds"], unit_seconds("TimeoutStopSec")) > default(binary, "drain-timeout")


def test_the_oom_killer_takes_the_daemon_last():
    # No other class counts, however high. The only other way is a Guaranteed pod, which needs a CPU limit.
    assert POD["priorityClassName"] == "system-node-critical"
    (scope,) = yaml.safe_load((MANIFESTS / "quota.yaml").read_text())["spec"]["scopeSelector"]["matchExpressions"]
    assert scope["values"] == [POD["priorityClassName"]]
    assert int(UNIT["OOMScoreAdjust"]) == CRITICAL_OOM_SCORE_ADJ
