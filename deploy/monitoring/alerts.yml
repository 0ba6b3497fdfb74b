# Prometheus rules for p2pd. Only P2pdDown depends on the name of the scrape job, which must contain "p2pd".
groups:
  - name: p2pd
    rules:
      - alert: P2pdDown
        expr: up{job=~".*p2pd.*"} == 0
        for: 3m # longer than a restart that peers wait for
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer. Read its daemon's log."

      - alert: P2pdNodeLost
        # A lost node stays listed for a day, so this looks for new ones.
        expr: p2pd_members{state="lost"} > min_over_time(p2pd_members{state="lost"}[30m])
        for: 3m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has lost a node. `p2pd status` names it."

      - alert: P2pdOperationStuck
        expr: p2pd_stream_oldest_operation_age_seconds > 600
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "Rank {{ $labels.rank }} of {{ $labels.group }} has waited for {{ $value | humanizeDuration }}. `p2pd status --group` says for whom."

      - alert: P2pdOperationsFailing
        expr: sum without (operation) (increase(p2pd_operation_errors_total{cause=~"peer_lost|limit|mismatch|failed"}[10m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "Operations on {{ $labels.instance }} have failed with {{ $labels.cause }}."

      - alert: P2pdConnectionStuck
        # PyTorch ends an NCCL job that has waited for ten minutes, and then nothing is left to look at.
        expr: max without (direction) (p2pd_connection_longest_wait_seconds) > 240
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "An NCCL connection of {{ $labels.instance }} has waited for {{ $value | humanizeDuration }}. `p2pd status` there says for whom."

      - alert: P2pdConnectionsFailing
        expr: increase(p2pd_connection_failures_total{cause!="cancelled"}[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "NCCL connections of {{ $labels.instance }} have failed with {{ $labels.cause }}. The job's log has the cause."

      - alert: P2pdElasticJobWaiting
        expr: p2pd_elastic_state{state=~"waiting|no majority"} == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Elastic job {{ $labels.name }} makes no steps on {{ $labels.instance }}: {{ $labels.state }}. `p2pd status` there says why."

      - alert: P2pdElasticJobFoundedTwice
        expr: p2pd_elastic_rivals > 0
        labels: {severity: warning}
        annotations:
          summary: "Two elastic jobs are named {{ $labels.name }}, and will never merge. `p2pd status` on {{ $labels.instance }} says where."

      - alert: P2pdLinksStalling
        expr: |
          sum without (tag, role, transport, interface) (rate(p2pd_link_resent_chunks_total[5m]))
            / sum without (tag, role, transport, interface) (rate(p2pd_link_sent_chunks_total[5m])) > 0.02
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} sends {{ $value | humanizePercentage }} of its chunks to {{ $labels.peer }} twice. Run `p2pd doctor` there."

      - alert: P2pdPacketLoss
        # Over 2% of packets of 1,500 bytes, on a path that carries more than 1 MB a second.
        expr: |
          1500 * sum without (tag, role, transport) (rate(p2pd_link_retransmits_total{role="out"}[5m]))
            / (sum without (tag, role, transport) (rate(p2pd_link_sent_bytes_total{role="out"}[5m])) > 1e6) > 0.02
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The path from {{ $labels.interface }} of {{ $labels.instance }} to {{ $labels.peer }} loses {{ $value | humanizePercentage }} of its packets."

      - alert: P2pdNoPath
        expr: p2pd_peers{path="none"} > 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has no path to {{ $value }} of its peers. `p2pd status` there says which port to open."

      - alert: P2pdRelayingMuch
        # Relaying works, but the bytes cross this node's wire twice.
        expr: rate(p2pd_relay_bytes_total[10m]) > 1e7
        for: 1h
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.instance }} relays {{ $value | humanize }}B a second. `p2pd status` there says for whom, and on those nodes which port to open."

      - alert: P2pdSitesMisnamed
        expr: max by (job) (p2pd_sites_misnamed) > 0
        for: 1h
        labels: {severity: info}
        annotations:
          summary: "Some nodes are far apart, and their --site does not say so. `p2pd doctor` proposes names."

      - alert: P2pdMemoryNearLimit
        # Messages are refused from three quarters of their pool. The other pools are meant to fill.
        expr: p2pd_memory_bytes{pool!~"recordings|store"} / p2pd_memory_limit_bytes > 0.7
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} uses {{ $value | humanizePercentage }} of its memory for {{ $labels.pool }}. Some rank is far ahead of another."

      - alert: P2pdRefusingConnections
        expr: rate(p2pd_refused_connections_total[5m]) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} keeps refusing {{ $labels.listener }} connections. Its log says from where, and why."

      - alert: P2pdVersionsDiffer
        expr: count by (job) (count by (job, version) (p2pd_build_info)) > 1
        for: 2h
        labels: {severity: info}
        annotations:
          summary: "{{ $value }} versions of p2pd are running. An upgrade has not finished."
