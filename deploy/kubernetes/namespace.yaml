apiVersion: v1
kind: Namespace
metadata:
  name: p2pd
  labels:
    # Baseline forbids the host's network and host paths.
    pod-security.kubernetes.io/enforce: privileged
