# Prometheus alert rules. They expect the jobs to be named kvd and kvsentinel, and groups to have unique names.
groups:
  - name: kvd
    rules:
      - alert: KvdDown
        expr: up{job=~"kvd|kvsentinel"} == 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job }} on {{ $labels.instance }} cannot be scraped"
      - alert: KvdMasterDown
        expr: min by (group) (kvsentinel_master_down) == 1
        for: 15s
        labels: {severity: critical}
        annotations:
          summary: "Group {{ $labels.group }} has no master, and no failover has replaced it"
      - alert: KvdGroupNotWritable
        expr: max by (group) (kvsentinel_master_writable) == 0 unless min by (group) (kvsentinel_master_down) == 1
        for: 15s
        labels: {severity: critical}
        annotations:
          summary: "The master of group {{ $labels.group }} does not accept writes; kvsentinel status shows the cause"
      - alert: KvdNoQuorum
        expr: max by (group) (kvsentinel_sentinels_usable - kvsentinel_sentinels_needed) < 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "Group {{ $labels.group }} has too few sentinels to fail over"
      - alert: KvdNoReplicaReady
        expr: max by (group) (kvsentinel_replicas_ready) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "Group {{ $labels.group }} has no replica that can be promoted"
      - alert: KvdSentinelsDisagree
        expr: count by (group) (count by (group, node) (kvsentinel_node_up{role="master"})) > 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "The sentinels of group {{ $labels.group }} report different masters"
      - alert: KvdProtectionLost
        expr: max by (group) (kvsentinel_protected) == 0 and max by (group) (max_over_time(kvsentinel_protected[1d])) == 1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "Group {{ $labels.group }} is no longer protected, so a failover may lose writes"
      - alert: KvdGroupDegraded
        expr: max by (group) (kvsentinel_degraded) == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "Group {{ $labels.group }} cannot fail over; the status page shows the cause"
      - alert: KvdGroupWaiting
        expr: max by (group) (kvsentinel_waiting) == 1
        for: 15s
        labels: {severity: critical}
        annotations:
          summary: "Group {{ $labels.group }} has stopped serving to avoid data loss"
      - alert: KvdNodeDown
        expr: min by (group, node) (kvsentinel_node_up) == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "A sentinel of group {{ $labels.group }} cannot reach {{ $labels.node }}"
      - alert: KvdNodeTroubled
        expr: max by (group, node) (kvsentinel_node_troubled) == 1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.node }} in group {{ $labels.group }} has a fault; the status page shows the diagnostic"
      - alert: KvdFailoverPaused
        expr: max by (group) (kvsentinel_paused) == 1
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "Failover of group {{ $labels.group }} has been paused for an hour"
      - alert: KvdFailoverHappened
        expr: max by (group) (delta(kvsentinel_epoch[10m])) > 0
        labels: {severity: info}
        annotations:
          summary: "Group {{ $labels.group }} has a new master"
      - alert: KvdMasterRefusesWrites
        expr: kvd_writable == 0 and kvd_master == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "The master {{ $labels.instance }} does not accept writes; its /health/master shows the cause"
      - alert: KvdEngineStuck
        expr: kvd_engine_responsive == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "A command or script is blocking {{ $labels.instance }}"
      - alert: KvdReplicaLinkDown
        expr: kvd_master_link_up == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The replica {{ $labels.instance }} has no link to its master"
      - alert: KvdReplicaLagging
        expr: kvd_replica_lag_bytes > 64 * 1024 * 1024
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The replica {{ $labels.replica }} is over 64 MiB behind"
      - alert: KvdPersistenceFailing
        expr: kvd_snapshot_ok == 0 or kvd_aof_write_ok == 0 or kvd_aof_rewrite_ok == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot write its data to disk"
      - alert: KvdMemoryNearLimit
        expr: (kvd_memory_used_bytes - kvd_memory_exempt_bytes) / (kvd_memory_limit_bytes > 0) > 0.9 unless kvd_keys_evicted_total > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is above 90% of maxmemory, and evicts nothing"
      - alert: KvdClientsNearLimit
        expr: kvd_clients / kvd_clients_limit > 0.9
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is above 90% of maxclients"
      - alert: KvdCertificateExpiring
        expr: (kvd_tls_certificate_remaining_seconds or kvsentinel_tls_certificate_remaining_seconds) < 14 * 86400
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The certificate of {{ $labels.instance }} expires within two weeks"
      - alert: KvdClusterDown
        expr: count by (job) (kvd_cluster_ok == 0) > 0
        for: 15s
        labels: {severity: critical}
        annotations:
          summary: "Cluster nodes of job {{ $labels.job }} serve no keys; kvd cluster status shows the cause"
      - alert: KvdClusterSlotsFailed
        expr: max by (job) (kvd_cluster_slots_failed) > 0
        for: 15s
        labels: {severity: critical}
        annotations:
          summary: "A shard of job {{ $labels.job }} has no master, and no failover has replaced it"
      - alert: KvdShardNotProtected
        expr: max by (shard) (kvd_shard_protected) == 0 and max by (shard) (kvd_shard_slots) > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "Shard {{ $labels.shard }} cannot fail over; kvd cluster status shows the cause"
      - alert: KvdClusterNodeDown
        expr: max by (job) (kvd_cluster_nodes_failed) > 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "A cluster node of job {{ $labels.job }} is down"
      - alert: KvdClusterFilesFailing
        expr: kvd_cluster_files_ok == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot write nodes.conf or its cluster state file"
      - alert: KvdBackupTooOld
        expr: >-
          time() - (max by (job, group) (kvd_last_backup_timestamp_seconds)
          or min by (job, group) (kvd_backup_expected_timestamp_seconds)) > 26 * 3600
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.group }} has had no good backup for 26 hours"
      - alert: KvdArchiveStalled
        # An archiver may first have to take a backup, so its first segment has an hour.
        expr: >-
          time() - (max by (job, group) (kvd_last_archive_timestamp_seconds)
          or min by (job, group) (kvd_archive_expected_timestamp_seconds) + 3300) > 300
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "The writes of {{ $labels.group }} have not been archived for 5 minutes"
      - alert: KvdArchiveGap
        expr: time() - max by (job, group) (kvd_last_archive_gap_timestamp_seconds) < 3600
        labels: {severity: info}
        annotations:
          summary: "The archive of {{ $labels.group }} has a new gap; backup --list shows it"
