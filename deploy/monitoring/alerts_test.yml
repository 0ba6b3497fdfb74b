# promtool test rules alerts_test.yml. Each alert is silent at one time, and fires at another.
rule_files: [alerts.yml]
tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="p2pd",instance="a"}', values: 1x5 0x10}
      - {series: 'up{job="web",instance="b"}', values: 0x15}
    alert_rule_test:
      - {alertname: P2pdDown, eval_time: 8m}
      - alertname: P2pdDown
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: critical, job: p2pd, instance: a}
            exp_annotations: {summary: "a does not answer. Read its daemon's log."}

  - interval: 1m
    input_series:
      - {series: 'p2pd_members{state="lost",instance="a"}', values: 1x10 2x60}
    alert_rule_test:
      - {alertname: P2pdNodeLost, eval_time: 50m}
      - alertname: P2pdNodeLost
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, state: lost, instance: a}
            exp_annotations: {summary: "a has lost a node. `p2pd status` names it."}

  - interval: 1m
    input_series:
      - {series: 'p2pd_stream_oldest_operation_age_seconds{group="job",rank="3"}', values: 0+60x15}
    alert_rule_test:
      - {alertname: P2pdOperationStuck, eval_time: 10m}
      - alertname: P2pdOperationStuck
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: warning, group: job, rank: "3"}
            exp_annotations: {summary: "Rank 3 of job has waited for 12m 0s. `p2pd status --group` says for whom."}

  - interval: 1m
    input_series:
      - {series: 'p2pd_operation_errors_total{instance="a",operation="send",cause="peer_lost"}', values: 0x5 1x10}
      - {series: 'p2pd_operation_errors_total{instance="a",operation="recv",cause="cancelled"}', values: 0+9x15}
    alert_rule_test:
      - {alertname: P2pdOperationsFailing, eval_time: 5m}
      - alertname: P2pdOperationsFailing
        eval_time: 7m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, cause: peer_lost}
            exp_annotations: {summary: "Operations on a have failed with peer_lost."}

  - interval: 1m
    input_series:
      - {series: 'p2pd_connection_longest_wait_seconds{instance="a",peer="b",direction="receive"}', values: 0+60x10}
      - {series: 'p2pd_connection_longest_wait_seconds{instance="a",peer="b",direction="send"}', values: 0+59x10}
      - {series: 'p2pd_connection_longest_wait_seconds{instance="a",peer="c",direction="receive"}', values: 30x10}
    alert_rule_test:
      - {alertname: P2pdConnectionStuck, eval_time: 5m}
      - alertname: P2pdConnectionStuck
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, peer: b}
            exp_annotations: {summary: "An NCCL connection of a has waited for 6m 0s. `p2pd status` there says for whom."}

  - interval: 1m
    input_series:
      - {series: 'p2pd_connection_failures_total{instance="a",cause="peer_lost"}', values: 0x5 4x10}
      - {series: 'p2pd_connection_failures_total{instance="a",cause="cancelled"}', values: 0+9x15}
    alert_rule_test:
      - {alertname: P2pdConnectionsFailing, eval_time: 5m}
      - alertname: P2pdConnectionsFailing
        eval_time: 7m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, cause: peer_lost}
            exp_annotations: {summary: "NCCL connections of a have failed with peer_lost. The job's log has the cause."}

  - interval: 1m
    input_series:
      - {series: 'p2pd_link_resent_chunks_total{instance="a",peer="b",tag="1"}', values: 0+1x10 110+100x30}
      - {series: 'p2pd_link_sent_chunks_total{instance="a",peer="b",tag="1"}', values: 0+1000x41}
    alert_rule_test:
      - {alertname: P2pdLinksStalling, eval_time: 12m}
      - alertname: P2pdLinksStalling
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, peer: b}
            exp_annotations: {summary: "a sends 10% of its chunks to b twice. Run `p2pd doctor` there."}

  - interval: 1m
    input_series:
      - {series: 'p2pd_link_retransmits_total{instance="a",peer="b",interface="eth1",role="out"}', values: 0x10 5000+5000x30}
      - {series: 'p2pd_link_sent_bytes_total{instance="a",peer="b",interface="eth1",role="out"}', values: 0+150000000x41}
      - {series: 'p2pd_link_retransmits_total{instance="a",peer="idle",role="out"}', values: 0+9x41}
      - {series: 'p2pd_link_sent_bytes_total{instance="a",peer="idle",role="out"}', values: 0+9x41}
    alert_rule_test:
      - {alertname: P2pdPacketLoss, eval_time: 12m}
      - alertname: P2pdPacketLoss
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, peer: b, interface: eth1}
            exp_annotations: {summary: "The path from eth1 of a to b loses 5% of its packets."}

  - interval: 1m
    input_series:
      - {series: 'p2pd_memory_bytes{instance="a",pool="transfers"}', values: 10x10 75x10}
      - {series: 'p2pd_memory_limit_bytes{instance="a",pool="transfers"}', values: 100x21}
      - {series: 'p2pd_memory_bytes{instance="a",pool="store"}', values: 90x21}
      - {series: 'p2pd_memory_limit_bytes{instance="a",pool="store"}', values: 100x21}
    alert_rule_test:
      - {alertname: P2pdMemoryNearLimit, eval_time: 10m}
      - alertname: P2pdMemoryNearLimit
        eval_time: 18m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, pool: transfers}
            exp_annotations: {summary: "a uses 75% of its memory for transfers. Some rank is far ahead of another."}

  - interval: 1m
    input_series:
      - {series: 'p2pd_refused_connections_total{instance="a",listener="gossip"}', values: 0+1x15 30+15x20}
    alert_rule_test:
      - {alertname: P2pdRefusingConnections, eval_time: 15m}
      - alertname: P2pdRefusingConnections
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, listener: gossip}
            exp_annotations: {summary: "a keeps refusing gossip connections. Its log says from where, and why."}

  - interval: 1m
    input_series:
      - {series: 'p2pd_build_info{job="p2pd",instance="a",version="1"}', values: 1x130}
      - {series: 'p2pd_build_info{job="p2pd",instance="b",version="2"}', values: 1x130}
    alert_rule_test:
      - {alertname: P2pdVersionsDiffer, eval_time: 1h}
      - alertname: P2pdVersionsDiffer
        eval_time: 125m
        exp_alerts:
          - exp_labels: {severity: info, job: p2pd}
            exp_annotations: {summary: "2 versions of p2pd are running. An upgrade has not finished."}

  - interval: 1m
    input_series:
      - {series: 'p2pd_elastic_state{instance="a",name="j",state="running"}', values: 1x10 0x10}
      - {series: 'p2pd_elastic_state{instance="a",name="j",state="no majority"}', values: 0x10 1x10}
      - {series: 'p2pd_elastic_rivals{instance="a",name="j"}', values: 0x10 1x10}
    alert_rule_test:
      - {alertname: P2pdElasticJobWaiting, eval_time: 13m}
      - alertname: P2pdElasticJobWaiting
        eval_time: 18m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, name: j, state: no majority}
            exp_annotations: {summary: "Elastic job j makes no steps on a: no majority. `p2pd status` there says why."}
      - {alertname: P2pdElasticJobFoundedTwice, eval_time: 10m}
      - alertname: P2pdElasticJobFoundedTwice
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, name: j}
            exp_annotations: {summary: "Two elastic jobs are named j, and will never merge. `p2pd status` on a says where."}

  - interval: 1m
    input_series:
      - {series: 'p2pd_peers{instance="a",path="relayed"}', values: 3x90}
      - {series: 'p2pd_peers{instance="a",path="none"}', values: 0x10 2x80}
      - {series: 'p2pd_relay_bytes_total{instance="a"}', values: 0+1200000000x90}
      - {series: 'p2pd_relay_bytes_total{instance="b"}', values: 0+1000000x90}
      - {series: 'p2pd_sites_misnamed{job="p2pd",instance="a"}', values: 1x90}
      - {series: 'p2pd_sites_misnamed{job="p2pd",instance="b"}', values: 1x90}
    alert_rule_test:
      - {alertname: P2pdNoPath, eval_time: 10m}
      - alertname: P2pdNoPath
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, path: none}
            exp_annotations: {summary: "a has no path to 2 of its peers. `p2pd status` there says which port to open."}
      - {alertname: P2pdRelayingMuch, eval_time: 30m}
      - alertname: P2pdRelayingMuch
        eval_time: 80m
        exp_alerts:
          - exp_labels: {severity: info, instance: a}
            exp_annotations: {summary: "a relays 20MB a second. `p2pd status` there says for whom, and on those nodes which port to open."}
      - {alertname: P2pdSitesMisnamed, eval_time: 30m}
      - alertname: P2pdSitesMisnamed
        eval_time: 80m
        exp_alerts:
          - exp_labels: {severity: info, job: p2pd}
            exp_annotations: {summary: "Some nodes are far apart, and their --site does not say so. `p2pd doctor` proposes names."}
