apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: p2pd
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: p2pd
  updateStrategy:
    type: RollingUpdate
    # The old pod must let go of the ports and the socket first.
    rollingUpdate: {maxUnavailable: 1, maxSurge: 0}
  # Time for a daemon to learn that its key is wrong, which stops the update at that node.
  minReadySeconds: 15
  template:
    metadata:
      labels:
        app.kubernetes.io/name: p2pd
      annotations:
        # Without this, `kubectl exec` and `kubectl logs` first print which container they chose.
        kubectl.kubernetes.io/default-container: p2pd
    spec:
      hostNetwork: true
      dnsPolicy: ClusterFirstWithHostNet
      # No job may displace the daemon. Only this class also makes the OOM killer take it last.
      priorityClassName: system-node-critical
      nodeSelector:
        kubernetes.io/os: linux
      tolerations:
        - operator: Exists
      automountServiceAccountToken: false
      enableServiceLinks: false
      # Above the daemon's drain-timeout.
      terminationGracePeriodSeconds: 30
      securityContext:
        runAsNonRoot: true
        runAsUser: 7460
        runAsGroup: 7460
        fsGroup: 7460
        seccompProfile: {type: RuntimeDefault}
      initContainers:
        # The kubelet makes the folder for root, and fsGroup does not apply to host paths.
        - name: own-socket-folder
          image: busybox:1.37
          command: [chown, "7460:7460", /run/p2pd]
          securityContext:
            runAsNonRoot: false
            runAsUser: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL], add: [CHOWN]}
          volumeMounts:
            - {name: socket, mountPath: /run/p2pd}
        # Jobs find the NCCL plugin beside the socket. They may read the folder, and only the daemon's user may write.
        - name: offer-nccl-plugin
          image: p2pd
          args: [install-library, /usr/lib/libnccl-net-p2pd.so, /run/p2pd]
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: socket, mountPath: /run/p2pd}
      containers:
        - name: p2pd
          image: p2pd
          args:
            - serve
            - --config=/etc/p2pd/p2pd.toml
            - --key-file=/etc/p2pd/key
            - --socket=/run/p2pd/p2pd.sock
            - --socket-group=7460
            # The node's name, not the pod's: ranks outlive a restart only if it stays the same.
            - --name=$(NODE_NAME)
            - --advertise=$(NODE_IP)
            - --join=p2pd-seeds.$(NAMESPACE).svc
          env:
            - {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            - {name: NODE_IP, valueFrom: {fieldRef: {fieldPath: status.hostIP}}}
            - {name: NAMESPACE, valueFrom: {fieldRef: {fieldPath: metadata.namespace}}}
          ports:
            - {name: link, containerPort: 7460}
            - {name: link-udp, containerPort: 7460, protocol: UDP}
            - {name: gossip, containerPort: 7461}
            - {name: gossip-udp, containerPort: 7461, protocol: UDP}
            - {name: http, containerPort: 7462}
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            # By then the seeds have been tried.
            initialDelaySeconds: 5
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 2
          # A stuck daemon is gone within 17 s, so that the next is up before its peers' grace of 30 s ends.
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            initialDelaySeconds: 5
            periodSeconds: 3
            timeoutSeconds: 3
            failureThreshold: 4
            # It cannot drain, so the pod's 30 s would be wasted on it.
            terminationGracePeriodSeconds: 2
          # No CPU limit: throttling one daemon stalls every rank of a collective.
          resources:
            requests: {cpu: 500m, memory: 512Mi}
            # 2Gi above store-limit in p2pd.toml.
            limits: {memory: 8Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: socket, mountPath: /run/p2pd}
            - {name: settings, mountPath: /etc/p2pd, readOnly: true}
      volumes:
        - name: socket
          hostPath: {path: /run/p2pd, type: DirectoryOrCreate}
        - name: settings
          projected:
            defaultMode: 0440
            sources:
              - configMap: {name: p2pd}
              - secret:
                  name: p2pd-key
                  items: [{key: key, path: key}]
