apiVersion: batch/v1
kind: Job
metadata:
  name: ddp
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  backoffLimit: 0
  template:
    metadata:
      labels:
        app.kubernetes.io/name: ddp
    spec:
      subdomain: ddp
      restartPolicy: Never
      automountServiceAccountToken: false
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: ddp
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        runAsGroup: 1000
        # The socket's group.
        supplementalGroups: [7460]
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: train
          image: p2pd-example
          command: [python, ddp.py]
          env:
            - {name: P2PD_SOCKET, value: /run/p2pd/p2pd.sock}
            - {name: MASTER_ADDR, value: ddp-0.ddp}
            - {name: MASTER_PORT, value: "29500"}
            - {name: WORLD_SIZE, value: "2"}
            - name: RANK
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
            # Otherwise PyTorch takes every core of the node, the daemon's too.
            - {name: OMP_NUM_THREADS, value: "1"}
            # PyTorch asks for the user's name, and the image has none for this uid.
            - {name: USER, value: trainer}
          resources:
            requests: {cpu: "1", memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            # The folder, not the socket: a restart makes a new one.
            - {name: p2pd, mountPath: /run/p2pd, readOnly: true}
      volumes:
        - name: p2pd
          hostPath: {path: /run/p2pd, type: Directory}
