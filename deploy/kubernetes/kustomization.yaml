apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: p2pd
resources:
  - namespace.yaml
  - quota.yaml
  - seeds.yaml
  - daemonset.yaml
# Its name changes with its content, so an edit restarts the daemons one by one.
configMapGenerator:
  - name: p2pd
    files: [p2pd.toml]
images:
  - name: p2pd
    newName: registry.example/p2pd
    newTag: 0.1.0
components:
  # - options/sysctl      # allows BBR and larger buffers on every node, from a privileged init container
  # - options/podmonitor  # needs the Prometheus Operator
