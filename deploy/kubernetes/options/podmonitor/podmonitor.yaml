apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: p2pd
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: p2pd
  podMetricsEndpoints:
    - port: http
      relabelings:
        - {sourceLabels: [__meta_kubernetes_pod_node_name], targetLabel: instance}
