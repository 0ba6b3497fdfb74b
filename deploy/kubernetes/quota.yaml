# Some clusters, such as GKE's, admit critical pods only to a namespace that has a quota for them.
apiVersion: v1
kind: ResourceQuota
metadata:
  name: p2pd
spec:
  hard: {pods: "100000"}
  scopeSelector:
    matchExpressions:
      - {scopeName: PriorityClass, operator: In, values: [system-node-critical]}
