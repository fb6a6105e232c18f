# promtool test rules monitoring/alerts.test.yml
# Each case is healthy for ten minutes, in which its alert must not fire, and then has a fault.
rule_files: [alerts.yml]
tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="kvd",instance="a"}', values: 1+0x10 0+0x10}
    alert_rule_test:
      - {alertname: KvdDown, eval_time: 10m}
      - alertname: KvdDown
        eval_time: 18m
        exp_alerts:
          - exp_labels: {job: kvd, instance: a, severity: warning}
            exp_annotations: {summary: "kvd on a cannot be scraped"}
  - interval: 1m
    input_series:
      - {series: 'kvsentinel_master_down{group="g",instance="a"}', values: 1+0x10 1+0x10}
      - {series: 'kvsentinel_master_down{group="g",instance="b"}', values: 0+0x10 1+0x10}
    alert_rule_test:
      - {alertname: KvdMasterDown, eval_time: 10m}
      - alertname: KvdMasterDown
        eval_time: 18m
        exp_alerts:
          - exp_labels: {group: g, severity: critical}
            exp_annotations: {summary: "Group g has no master, and no failover has replaced it"}
  - interval: 1m
    input_series:
      - {series: 'kvsentinel_sentinels_usable{group="g"}', values: 2+0x10 1+0x10}
      - {series: 'kvsentinel_sentinels_needed{group="g"}', values: 2+0x10 2+0x10}
    alert_rule_test:
      - {alertname: KvdNoQuorum, eval_time: 10m}
      - alertname: KvdNoQuorum
        eval_time: 18m
        exp_alerts:
          - exp_labels: {group: g, severity: critical}
            exp_annotations: {summary: "Group g has too few sentinels to fail over"}
  - interval: 1m
    input_series:
      - {series: 'kvsentinel_replicas_ready{group="g"}', values: 1+0x10 0+0x10}
    alert_rule_test:
      - {alertname: KvdNoReplicaReady, eval_time: 10m}
      - alertname: KvdNoReplicaReady
        eval_time: 18m
        exp_alerts:
          - exp_labels: {group: g, severity: critical}
            exp_annotations: {summary: "Group g has no replica that can be promoted"}
  - interval: 1m
    input_series:
      - {series: 'kvsentinel_node_up{group="g",role="master",node="x",instance="a"}', values: 1+0x10 1+0x10}
      - {series: 'kvsentinel_node_up{group="g",role="master",node="y",instance="b"}', values: _x11 1+0x10}
    alert_rule_test:
      - {alertname: KvdSentinelsDisagree, eval_time: 10m}
      - alertname: KvdSentinelsDisagree
        eval_time: 18m
        exp_alerts:
          - exp_labels: {group: g, severity: critical}
            exp_annotations: {summary: "The sentinels of group g report different masters"}
  - interval: 1m
    input_series:
      - {series: 'kvsentinel_protected{group="g"}', values: 1+0x10 0+0x10}
      - {series: 'kvsentinel_protected{group="never"}', values: 0+0x10 0+0x10}
    alert_rule_test:
      - {alertname: KvdProtectionLost, eval_time: 10m}
      - alertname: KvdProtectionLost
        eval_time: 18m
        exp_alerts:
          - exp_labels: {group: g, severity: warning}
            exp_annotations: {summary: "Group g is no longer protected, so a failover may lose writes"}
  - interval: 1m
    input_series:
      - {series: 'kvsentinel_degraded{group="g"}', values: 0+0x10 1+0x10}
    alert_rule_test:
      - {alertname: KvdGroupDegraded, eval_time: 10m}
      - alertname: KvdGroupDegraded
        eval_time: 18m
        exp_alerts:
          - exp_labels: {group: g, severity: critical}
            exp_annotations: {summary: "Group g cannot fail over; the status page shows the cause"}
  - interval: 1m
    input_series:
      - {series: 'kvsentinel_waiting{group="g"}', values: 0+0x10 1+0x10}
    alert_rule_test:
      - {alertname: KvdGroupWaiting, eval_time: 10m}
      - alertname: KvdGroupWaiting
        eval_time: 18m
        exp_alerts:
          - exp_labels: {group: g, severity: critical}
            exp_annotations: {summary: "Group g has stopped serving to avoid data loss"}
  - interval: 1m
    input_series:
      - {series: 'kvsentinel_node_up{group="g",node="x"}', values: 1+0x10 0+0x10}
    alert_rule_test:
      - {alertname: KvdNodeDown, eval_time: 10m}
      - alertname: KvdNodeDown
        eval_time: 18m
        exp_alerts:
          - exp_labels: {group: g, node: x, severity: warning}
            exp_annotations: {summary: "A sentinel of group g cannot reach x"}
  - interval: 1m
    input_series:
      - {series: 'kvsentinel_node_troubled{group="g",node="x"}', values: 0+0x10 1+0x10}
    alert_rule_test:
      - {alertname: KvdNodeTroubled, eval_time: 10m}
      - alertname: KvdNodeTroubled
        eval_time: 18m
        exp_alerts:
          - exp_labels: {group: g, node: x, severity: warning}
            exp_annotations: {summary: "x in group g has a fault; the status page shows the diagnostic"}
  - interval: 1m
    input_series:
      - {series: 'kvsentinel_paused{group="g"}', values: 0+0x10 1+0x70}
    alert_rule_test:
      - {alertname: KvdFailoverPaused, eval_time: 60m}
      - alertname: KvdFailoverPaused
        eval_time: 75m
        exp_alerts:
          - exp_labels: {group: g, severity: warning}
            exp_annotations: {summary: "Failover of group g has been paused for an hour"}
  - interval: 1m
    input_series:
      - {series: 'kvsentinel_epoch{group="g"}', values: 1+0x10 2+0x10}
    alert_rule_test:
      - {alertname: KvdFailoverHappened, eval_time: 10m}
      - alertname: KvdFailoverHappened
        eval_time: 18m
        exp_alerts:
          - exp_labels: {group: g, severity: info}
            exp_annotations: {summary: "Group g has a new master"}
  - interval: 1m
    input_series:
      - {series: 'kvd_writable{instance="a"}', values: 1+0x10 0+0x10}
      - {series: 'kvd_master{instance="a"}', values: 1+0x10 1+0x10}
      - {series: 'kvd_writable{instance="b"}', values: 0+0x10 0+0x10}
      - {series: 'kvd_master{instance="b"}', values: 0+0x10 0+0x10}
    alert_rule_test:
      - {alertname: KvdMasterRefusesWrites, eval_time: 10m}
      - alertname: KvdMasterRefusesWrites
        eval_time: 18m
        exp_alerts:
          - exp_labels: {instance: a, severity: critical}
            exp_annotations: {summary: "The master a does not accept writes; its /health/master shows the cause"}
  - interval: 1m
    input_series:
      - {series: 'kvd_engine_responsive{instance="a"}', values: 1+0x10 0+0x10}
    alert_rule_test:
      - {alertname: KvdEngineStuck, eval_time: 10m}
      - alertname: KvdEngineStuck
        eval_time: 18m
        exp_alerts:
          - exp_labels: {instance: a, severity: critical}
            exp_annotations: {summary: "A command or script is blocking a"}
  - interval: 1m
    input_series:
      - {series: 'kvd_master_link_up{instance="a"}', values: 1+0x10 0+0x10}
    alert_rule_test:
      - {alertname: KvdReplicaLinkDown, eval_time: 10m}
      - alertname: KvdReplicaLinkDown
        eval_time: 18m
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations: {summary: "The replica a has no link to its master"}
  - interval: 1m
    input_series:
      - {series: 'kvd_replica_lag_bytes{replica="x"}', values: 60000000+0x10 70000000+0x10}
    alert_rule_test:
      - {alertname: KvdReplicaLagging, eval_time: 10m}
      - alertname: KvdReplicaLagging
        eval_time: 18m
        exp_alerts:
          - exp_labels: {replica: x, severity: warning}
            exp_annotations: {summary: "The replica x is over 64 MiB behind"}
  - interval: 1m
    input_series:
      - {series: 'kvd_snapshot_ok{instance="a"}', values: 1+0x10 1+0x10}
      - {series: 'kvd_aof_write_ok{instance="a"}', values: 1+0x10 0+0x10}
    alert_rule_test:
      - {alertname: KvdPersistenceFailing, eval_time: 10m}
      - alertname: KvdPersistenceFailing
        eval_time: 18m
        exp_alerts:
          - exp_labels: {instance: a, severity: critical}
            exp_annotations: {summary: "a cannot write its data to disk"}
  - interval: 1m
    input_series:
      - {series: 'kvd_memory_used_bytes{instance="a"}', values: 80+0x10 99+0x10}
      - {series: 'kvd_memory_exempt_bytes{instance="a"}', values: 1+0x10 1+0x10}
      - {series: 'kvd_memory_limit_bytes{instance="a"}', values: 100+0x10 100+0x10}
      - {series: 'kvd_keys_evicted_total{instance="a"}', values: 0+0x10 0+0x10}
      - {series: 'kvd_memory_used_bytes{instance="unlimited"}', values: 80+0x10 99+0x10}
      - {series: 'kvd_memory_exempt_bytes{instance="unlimited"}', values: 1+0x10 1+0x10}
      - {series: 'kvd_memory_limit_bytes{instance="unlimited"}', values: 0+0x10 0+0x10}
      - {series: 'kvd_keys_evicted_total{instance="unlimited"}', values: 0+0x10 0+0x10}
      - {series: 'kvd_memory_used_bytes{instance="cache"}', values: 80+0x10 99+0x10}
      - {series: 'kvd_memory_exempt_bytes{instance="cache"}', values: 1+0x10 1+0x10}
      - {series: 'kvd_memory_limit_bytes{instance="cache"}', values: 100+0x10 100+0x10}
      - {series: 'kvd_keys_evicted_total{instance="cache"}', values: 7+0x10 7+0x10}
    alert_rule_test:
      - {alertname: KvdMemoryNearLimit, eval_time: 10m}
      - alertname: KvdMemoryNearLimit
        eval_time: 18m
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations: {summary: "a is above 90% of maxmemory, and evicts nothing"}
  - interval: 1m
    input_series:
      - {series: 'kvd_clients{instance="a"}', values: 90+0x10 91+0x10}
      - {series: 'kvd_clients_limit{instance="a"}', values: 100+0x10 100+0x10}
    alert_rule_test:
      - {alertname: KvdClientsNearLimit, eval_time: 10m}
      - alertname: KvdClientsNearLimit
        eval_time: 18m
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations: {summary: "a is above 90% of maxclients"}
  - interval: 1m
    input_series:
      - {series: 'kvsentinel_tls_certificate_remaining_seconds{instance="a"}', values: 1300000+0x10 1200000+0x10}
    alert_rule_test:
      - {alertname: KvdCertificateExpiring, eval_time: 10m}
      - alertname: KvdCertificateExpiring
        eval_time: 18m
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations: {summary: "The certificate of a expires within two weeks"}
  - interval: 1m
    input_series:
      - {series: 'kvsentinel_master_writable{group="g",instance="a"}', values: 0+0x10 0+0x10}
      - {series: 'kvsentinel_master_writable{group="g",instance="b"}', values: 1+0x10 0+0x10}
    alert_rule_test:
      - {alertname: KvdGroupNotWritable, eval_time: 10m}
      - alertname: KvdGroupNotWritable
        eval_time: 18m
        exp_alerts:
          - exp_labels: {group: g, severity: critical}
            exp_annotations: {summary: "The master of group g does not accept writes; kvsentinel status shows the cause"}
  - interval: 1m
    input_series:
      - {series: 'kvd_cluster_ok{job="kvd",instance="a"}', values: 1+0x10 0+0x10}
    alert_rule_test:
      - {alertname: KvdClusterDown, eval_time: 10m}
      - alertname: KvdClusterDown
        eval_time: 18m
        exp_alerts:
          - exp_labels: {job: kvd, severity: critical}
            exp_annotations: {summary: "Cluster nodes of job kvd serve no keys; kvd cluster status shows the cause"}
  - interval: 1m
    input_series:
      - {series: 'kvd_cluster_slots_failed{job="kvd",instance="a"}', values: 0+0x10 5461+0x10}
      - {series: 'kvd_cluster_slots_failed{job="kvd",instance="b"}', values: 0+0x10 5461+0x10}
    alert_rule_test:
      - {alertname: KvdClusterSlotsFailed, eval_time: 10m}
      - alertname: KvdClusterSlotsFailed
        eval_time: 18m
        exp_alerts:
          - exp_labels: {job: kvd, severity: critical}
            exp_annotations: {summary: "A shard of job kvd has no master, and no failover has replaced it"}
  - interval: 1m
    input_series:
      - {series: 'kvd_shard_protected{shard="s",instance="a"}', values: 1+0x10 0+0x10}
      - {series: 'kvd_shard_slots{shard="s",instance="a"}', values: 1+0x10 1+0x10}
      - {series: 'kvd_shard_protected{shard="empty",instance="b"}', values: 0+0x10 0+0x10}
      - {series: 'kvd_shard_slots{shard="empty",instance="b"}', values: 0+0x10 0+0x10}
    alert_rule_test:
      - {alertname: KvdShardNotProtected, eval_time: 10m}
      - alertname: KvdShardNotProtected
        eval_time: 18m
        exp_alerts:
          - exp_labels: {shard: s, severity: critical}
            exp_annotations: {summary: "Shard s cannot fail over; kvd cluster status shows the cause"}
  - interval: 1m
    input_series:
      - {series: 'kvd_cluster_nodes_failed{job="kvd",instance="a"}', values: 0+0x10 1+0x10}
    alert_rule_test:
      - {alertname: KvdClusterNodeDown, eval_time: 10m}
      - alertname: KvdClusterNodeDown
        eval_time: 18m
        exp_alerts:
          - exp_labels: {job: kvd, severity: warning}
            exp_annotations: {summary: "A cluster node of job kvd is down"}
  - interval: 1m
    input_series:
      - {series: 'kvd_cluster_files_ok{instance="a"}', values: 1+0x10 0+0x10}
    alert_rule_test:
      - {alertname: KvdClusterFilesFailing, eval_time: 10m}
      - alertname: KvdClusterFilesFailing
        eval_time: 18m
        exp_alerts:
          - exp_labels: {instance: a, severity: critical}
            exp_annotations: {summary: "a cannot write nodes.conf or its cluster state file"}
  - interval: 1m
    input_series:
      - {series: 'kvd_last_backup_timestamp_seconds{job="kvd",group="g",instance="a"}', values: -93000+0x20}
      - {series: 'kvd_last_backup_timestamp_seconds{job="kvd",group="g",instance="b"}', values: -999000+0x20}
      # A server that has joined later knows of no backup.
      - {series: 'kvd_backup_expected_timestamp_seconds{job="kvd",group="g",instance="c"}', values: -999000+0x20}
      - {series: 'kvd_backup_expected_timestamp_seconds{job="kvd",group="never",instance="d"}', values: -93000+0x20}
    alert_rule_test:
      - {alertname: KvdBackupTooOld, eval_time: 10m}
      - alertname: KvdBackupTooOld
        eval_time: 18m
        exp_alerts:
          - exp_labels: {job: kvd, group: g, severity: critical}
            exp_annotations: {summary: "g has had no good backup for 26 hours"}
          - exp_labels: {job: kvd, group: never, severity: critical}
            exp_annotations: {summary: "never has had no good backup for 26 hours"}
  - interval: 1m
    input_series:
      - {series: 'kvd_last_archive_timestamp_seconds{job="kvd",group="g",instance="a"}', values: 0+60x10 600+0x10}
      - {series: 'kvd_archive_expected_timestamp_seconds{job="kvd",group="never",instance="b"}', values: -3000+0x20}
    alert_rule_test:
      - {alertname: KvdArchiveStalled, eval_time: 10m}
      - alertname: KvdArchiveStalled
        eval_time: 18m
        exp_alerts:
          - exp_labels: {job: kvd, group: g, severity: warning}
            exp_annotations: {summary: "The writes of g have not been archived for 5 minutes"}
          - exp_labels: {job: kvd, group: never, severity: warning}
            exp_annotations: {summary: "The writes of never have not been archived for 5 minutes"}
  - interval: 1m
    input_series:
      - {series: 'kvd_last_archive_gap_timestamp_seconds{job="kvd",group="g",instance="a"}', values: -9000+0x10 660+0x10}
    alert_rule_test:
      - {alertname: KvdArchiveGap, eval_time: 10m}
      - alertname: KvdArchiveGap
        eval_time: 18m
        exp_alerts:
          - exp_labels: {job: kvd, group: g, severity: info}
            exp_annotations: {summary: "The archive of g has a new gap; backup --list shows it"}
