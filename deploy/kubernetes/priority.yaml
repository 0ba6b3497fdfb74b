apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata:
  name: p2pd
value: 1000000000
description: No job may displace the daemon that the node's other jobs depend on.
