# Tests of the alerts in docs/, for .ci/alerts.
rule_files: ["*.rules"]
evaluation_interval: 15s
tests:
  - name: the quorum is lost, and no stream stalls because every watch required a leader
    interval: 15s
    input_series:
      - {series: 'watchstream_members{instance="a"}', values: 3x40}
      - {series: 'watchstream_unwell_members{instance="a"}', values: 0x3 3x20 0x15}
      - {series: 'watchstream_stalled_streams{instance="a"}', values: 0x40}
    alert_rule_test:
      - {alertname: EtcdQuorumLost, eval_time: 90s}
      - alertname: EtcdQuorumLost
        eval_time: 150s
        exp_alerts:
          - exp_labels: {severity: page, instance: a}
            exp_annotations:
              summary: No member of etcd has a leader, as far as this client can tell. Check etcd's quorum and the network.
      - {alertname: EtcdQuorumLost, eval_time: 7m}

  - name: the same for a Watcher that checks no member while it has no watch, and whose callers keep trying
    interval: 15s
    input_series:
      - {series: 'watchstream_members{instance="a"}', values: 0x40}
      - {series: 'watchstream_unwell_members{instance="a"}', values: 0x40}
      - {series: 'watchstream_ended_watches_total{instance="a",reason="no_leader"}', values: 0+5x40}
    alert_rule_test:
      - alertname: EtcdQuorumLost
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: page, instance: a}
            exp_annotations:
              summary: No member of etcd has a leader, as far as this client can tell. Check etcd's quorum and the network.

  - name: one member is cut off and ends its watches once, or no member is being checked
    interval: 15s
    input_series:
      - {series: 'watchstream_members{instance="a"}', values: 3x40}
      - {series: 'watchstream_unwell_members{instance="a"}', values: 1x40}
      - {series: 'watchstream_ended_watches_total{instance="a",reason="no_leader"}', values: 0x3 100x36}
      - {series: 'watchstream_members{instance="b"}', values: 0x40}
      - {series: 'watchstream_unwell_members{instance="b"}', values: 0x40}
    alert_rule_test:
      - {alertname: EtcdQuorumLost, eval_time: 105s}
      - {alertname: EtcdQuorumLost, eval_time: 2m}
      - {alertname: EtcdQuorumLost, eval_time: 5m}
