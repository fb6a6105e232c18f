//! Which fields of INFO become which metrics. A field that INFO leaves out gives no sample.

use std::collections::{BTreeMap, BTreeSet};

use kvd_engine::EngineMode;

use super::metrics::Metrics;

/// The field, the metric and its help.
type MetricMapping = (&'static str, &'static str, &'static str);

#[rustfmt::skip]
const COMMON_FIELDS: &[MetricMapping] = &[
    ("uptime_in_seconds", "uptime_seconds", "Time since the start."),
    ("tls_certificate_expires_in_seconds", "tls_certificate_remaining_seconds", "Time until the certificate expires."),
    ("used_cpu_user", "cpu_user_seconds_total", "CPU time in the program."),
    ("used_cpu_sys", "cpu_system_seconds_total", "CPU time in the kernel."),
    ("connected_clients", "clients", "Connected clients."),
    ("blocked_clients", "clients_blocked", "Clients in a blocking command."),
    ("pubsub_clients", "clients_subscribed", "Clients with a subscription."),
    ("maxclients", "clients_limit", "The maxclients setting."),
    ("total_connections_received", "connections_total", "Connections accepted."),
    ("rejected_connections", "connections_rejected_total", "Connections refused."),
    ("client_output_buffer_limit_disconnections", "slow_clients_closed_total", "Clients closed for unread output."),
    ("evicted_clients", "clients_evicted_total", "Clients closed for maxmemory-clients."),
    ("acl_access_denied_auth", "logins_failed_total", "Refused logins."),
    ("total_commands_processed", "commands_total", "Commands run."),
    ("total_net_input_bytes", "received_bytes_total", "Bytes from clients."),
    ("total_net_output_bytes", "sent_bytes_total", "Bytes to clients."),
    ("sentinel_masters", "groups", "Monitored groups."),
    ("sentinel_tilt", "tilt", "Whether the sentinel is in tilt mode, in which it takes no action."),
];

#[rustfmt::skip]
const SERVER_FIELDS: &[MetricMapping] = &[
    ("used_memory", "memory_used_bytes", "Memory allocated."),
    ("used_memory_rss", "memory_resident_bytes", "Memory that the process occupies."),
    ("mem_not_counted_for_evict", "memory_exempt_bytes", "Memory allocated that does not count towards maxmemory."),
    ("maxmemory", "memory_limit_bytes", "The maxmemory setting; 0 is no limit."),
    ("keyspace_hits", "key_hits_total", "Reads that found their key."),
    ("keyspace_misses", "key_misses_total", "Reads that did not find their key."),
    ("expired_keys", "keys_expired_total", "Keys that expired."),
    ("evicted_keys", "keys_evicted_total", "Keys evicted for maxmemory."),
    ("loading", "loading", "Whether data is being loaded."),
    ("rdb_changes_since_last_save", "snapshot_pending_changes", "Changes since the last snapshot."),
    ("rdb_bgsave_in_progress", "snapshot_in_progress", "Whether a snapshot is being saved."),
    ("rdb_last_save_time", "snapshot_timestamp_seconds", "When the last snapshot was saved, or else the start."),
    ("rdb_last_bgsave_status", "snapshot_ok", "Whether the last snapshot succeeded."),
    ("aof_enabled", "aof_enabled", "Whether the AOF is enabled."),
    ("aof_current_size", "aof_size_bytes", "Size of the AOF."),
    ("aof_history_size", "aof_history_size_bytes", "Size of the replaced AOF files that aof-retention keeps."),
    ("aof_history_start_time", "aof_history_start_timestamp_seconds", "The oldest time that the AOF and its history reach."),
    ("aof_rewrite_in_progress", "aof_rewrite_in_progress", "Whether the AOF is being rewritten."),
    ("aof_last_write_status", "aof_write_ok", "Whether the last write to the AOF succeeded."),
    ("aof_last_bgrewrite_status", "aof_rewrite_ok", "Whether the last rewrite of the AOF succeeded."),
    ("role", "master", "Whether it is a master."),
    ("connected_slaves", "replicas", "Connected replicas."),
    ("master_repl_offset", "replication_offset_bytes", "Length of the replication stream."),
    ("master_link_status", "master_link_up", "Whether a replica's link to its master is up."),
    ("master_sync_in_progress", "full_sync_in_progress", "Whether a replica is receiving a snapshot or a patch."),
    ("replica_asynchronous", "asynchronous", "1 on a replica that is declared asynchronous or delayed."),
    ("replica_lag_ms", "replication_lag_seconds", "The age of the oldest write that an asynchronous replica may lack."),
    ("master_round_trip_ms", "master_round_trip_seconds", "The round trip from an asynchronous replica to its master."),
    ("replica_delay", "delay_seconds", "The replica-delay setting of an asynchronous replica."),
    ("replica_delay_paused", "delay_paused", "Whether a delayed replica is paused."),
    ("replica_delay_unapplied_bytes", "delay_unapplied_bytes", "Bytes that a delayed replica has received and not applied."),
    ("replica_delay_log_bytes", "delay_log_size_bytes", "Size of a delayed replica's log."),
    ("sync_member", "member", "Whether it holds every acknowledged write of a protected group."),
    ("sync_members", "members", "Servers that hold every acknowledged write, including the master."),
    ("failover_epoch", "epoch", "Increases with each change of a protected group's master."),
    ("sync_full", "full_syncs_total", "Full syncs served."),
    ("sync_partial_ok", "partial_syncs_total", "Partial syncs served."),
    ("sync_rewind", "rewinds_total", "Rewinds served."),
];

/// For fields such as `cmdstat_get:calls=3,usec=9`: the name's prefix, the label that takes the remainder of
/// the name, and mappings for the subfields.
#[rustfmt::skip]
const COMPOUND_FIELDS: &[(&str, &str, &[MetricMapping])] = &[
    ("cmdstat_", "command", &[
        ("calls", "command_calls_total", "Calls of a command."),
        ("usec", "command_seconds_total", "Time spent in a command."),
        ("rejected_calls", "command_rejections_total", "Calls refused before they ran."),
        ("failed_calls", "command_failures_total", "Calls that ran and gave an error."),
    ]),
    ("backup_", "group", &[
        ("backup_time", "last_backup_timestamp_seconds", "When the last verified backup was taken."),
        ("archive_time", "last_archive_timestamp_seconds", "The time up to which the writes are archived."),
        ("gap_time", "last_archive_gap_timestamp_seconds", "When the archiver last found that it cannot continue."),
        ("backup_expected_time", "backup_expected_timestamp_seconds", "The first attempt at a backup, until one succeeds."),
        ("archive_expected_time", "archive_expected_timestamp_seconds", "The archiver's first start, until it stores a segment."),
    ]),
    ("errorstat_", "code", &[("count", "errors_total", "Error replies.")]),
    ("db", "db", &[("keys", "keys", "Keys in a database."), ("expires", "keys_expiring", "Keys with a time to live.")]),
];

fn parse_info_fields(info: &str) -> impl Iterator<Item = (&str, &str)> {
    info.lines().filter_map(|line| line.split_once(':'))
}

fn parse_number(value: &str) -> Option<f64> {
    match value {
        "ok" | "up" | "master" => Some(1.0),
        "err" | "down" | "slave" => Some(0.0),
        digits => digits.parse().ok(),
    }
}

fn parse_subfields(value: &str) -> impl Iterator<Item = (&str, &str)> {
    value.split(',').filter_map(|subfield| subfield.split_once('='))
}

fn find_subfield<'a>(value: &'a str, name: &str) -> Option<&'a str> {
    parse_subfields(value).find(|(subfield_name, _)| *subfield_name == name).map(|(_, value)| value)
}

pub(super) fn add_info_metrics(metrics: &mut Metrics, info: &str, mode: EngineMode) {
    let is_server = mode == EngineMode::Server;
    let iter_mappings = || COMMON_FIELDS.iter().chain(SERVER_FIELDS.iter().filter(|_| is_server));
    let offset = parse_info_fields(info)
        .find(|(field, _)| *field == "master_repl_offset")
        .and_then(|(_, value)| parse_number(value))
        .unwrap_or(0.0);
    // Two error codes may be spelled alike, and two replicas may announce one address.
    let mut seen_fields = BTreeSet::new();
    let mut seen_replicas = BTreeSet::new();
    for (field, value) in parse_info_fields(info).filter(|(field, _)| seen_fields.insert(*field)) {
        if let (Some((_, name, help)), Some(value)) =
            (iter_mappings().find(|mapping| mapping.0 == field), parse_number(value))
        {
            metrics.add_sample(name, help, &[], if field.ends_with("_ms") { value / 1e3 } else { value });
        }
        for (prefix, label, mappings) in COMPOUND_FIELDS {
            let Some(label_value) = field.strip_prefix(prefix) else { continue };
            for (key, name, help) in *mappings {
                let Some(value) = find_subfield(value, key).and_then(parse_number) else { continue };
                metrics.add_sample(
                    name,
                    help,
                    &[(label, label_value)],
                    if *key == "usec" { value / 1e6 } else { value },
                );
            }
        }
        if let Some(command) = field.strip_prefix("latency_percentiles_usec_") {
            for (percentile, micros) in parse_subfields(value).collect::<BTreeMap<_, _>>() {
                let labels = [("command", command), ("percentile", percentile.trim_start_matches('p'))];
                let help = "A command's time, over all calls since the statistics were reset.";
                parse_number(micros).inspect(|micros| {
                    metrics.add_sample("command_latency_seconds", help, &labels, micros / 1e6)
                });
            }
        }
        if let [Some(host), Some(port), Some("online"), Some(acknowledged_offset)] =
            ["ip", "port", "state", "offset"].map(|name| find_subfield(value, name))
            && seen_replicas.insert((host, port))
        {
            let lag_bytes = (offset - parse_number(acknowledged_offset).unwrap_or(0.0)).max(0.0);
            let address = format!("{host}:{port}");
            let labels = [("replica", &*address)];
            metrics.add_sample(
                "replica_lag_bytes",
                "Bytes of the stream that a replica has not acknowledged.",
                &labels,
                lag_bytes,
            );
        }
    }
}
