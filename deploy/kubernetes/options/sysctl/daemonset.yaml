# The settings of deploy/systemd/sysctl.conf. They are the node's, and last until it boots again.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: p2pd
spec:
  template:
    spec:
      initContainers:
        - name: sysctl
          image: busybox:1.37
          # A node that has not loaded tcp_bbr refuses the first. Its daemon must start all the same.
          command: [sh, -c, 'for setting; do sysctl -w "$setting" || true; done', sh]
          args:
            - net.ipv4.tcp_allowed_congestion_control=reno cubic bbr
            - net.ipv4.tcp_rmem=4096 131072 33554432
            - net.ipv4.tcp_wmem=4096 16384 33554432
            - net.core.rmem_max=7500000
            - net.core.wmem_max=7500000
          securityContext:
            privileged: true
            runAsNonRoot: false
            runAsUser: 0
