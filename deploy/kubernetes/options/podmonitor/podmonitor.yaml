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
      # The dashboard's rates need two samples in a window, which may be as short as a minute.
      interval: 15s
      relabelings:
        - {sourceLabels: [__meta_kubernetes_pod_node_name], targetLabel: instance}
