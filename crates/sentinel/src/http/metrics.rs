//! A group's metrics.

use kvd_failover::{FailoverOutcome, GroupStatus, ProtectionState};
use kvd_runtime::http::Metrics;

use super::overview::{
    compute_switch_duration_ms, count_promotable_replicas, count_required_sentinels, count_usable_sentinels,
    is_protected, iter_nodes,
};
use crate::asynchronous_replicas::find_info_field;

/// The field of INFO, its units per second, the metric and its help.
#[rustfmt::skip]
const ASYNCHRONOUS_REPLICA_FIELDS: [(&str, f64, &str, &str); 3] = [
    ("replica_lag_ms", 1e3, "replica_lag_seconds", "The age of the oldest write that an asynchronous replica may lack."),
    ("master_round_trip_ms", 1e3, "replica_round_trip_seconds", "The round trip from an asynchronous replica to its master."),
    ("replica_delay", 1.0, "replica_delay_seconds", "The replica-delay setting of an asynchronous replica."),
];

pub(super) fn add_group_metrics(metrics: &mut Metrics, group: &GroupStatus) {
    let labels = [("group", group.name)];
    let from_flag = |is_set: bool| Some(f64::from(is_set));
    let from_count = |count: usize| Some(count as f64);
    let to_seconds = |millis: u64| millis as f64 / 1e3;
    let records = group.failover_history.records();
    let is_last_aborted =
        records.last().is_some_and(|record| matches!(record.outcome, FailoverOutcome::Aborted(_)));
    let last_failover = records.iter().rfind(|record| record.find_switch_step().is_some());
    let last_switch = last_failover.and_then(|record| record.find_switch_step());
    #[rustfmt::skip]
    let gauges = [
        ("master_down", "Whether this sentinel finds the master down.", from_flag(group.master.link.sdown_duration.is_some())),
        ("master_writable", "Whether the master replies, and would acknowledge a write now.", from_flag(group.is_writable)),
        ("failover_in_progress", "Whether this sentinel is running a failover.", from_flag(group.failover_state.is_some())),
        ("paused", "Whether automatic failover is paused on this sentinel.", from_flag(group.is_paused)),
        ("protected", "Whether a failover keeps every acknowledged write.", from_flag(is_protected(group))),
        ("degraded", "Whether a protected group serves, but could not fail over.", from_flag(group.protection.state == ProtectionState::Degraded)),
        ("waiting", "Whether a protected group has stopped serving to avoid data loss.", from_flag(group.protection.state == ProtectionState::Waiting)),
        ("members", "Servers that have every acknowledged write.", from_count(group.count_members())),
        ("epoch", "The configuration epoch, which rises with each change of master.", Some(group.config_epoch as f64)),
        ("sentinels_usable", "Reachable sentinels, including this one.", from_count(count_usable_sentinels(group))),
        ("sentinels_needed", "Sentinels that a failover requires.", from_count(count_required_sentinels(group))),
        ("replicas_ready", "Replicas with a replication link and a priority above 0.", from_count(count_promotable_replicas(group))),
        ("last_attempt_aborted", "Whether the last failover was aborted.", from_flag(is_last_aborted)),
        ("last_failover_timestamp_seconds", "When the master last changed.", last_switch.map(|step| to_seconds(step.unix_time_ms))),
        ("last_failover_duration_seconds", "Time from the last failover's first step to its switch.", last_failover.and_then(compute_switch_duration_ms).map(to_seconds)),
        ("last_failover_detection_seconds", "How long the master had been failing before that first step.", last_failover.map(|record| to_seconds(record.detection_ms))),
    ];
    for (name, help, value) in gauges {
        value.inspect(|&value| metrics.add_gauge(name, help, &labels, value));
    }
    if let Some(blocker) = group.write_blocker {
        let help = "1 while the master reports this cause for not accepting writes.";
        metrics.add_gauge("master_write_blocked", help, &[labels[0], ("cause", blocker.as_code())], 1);
    }
    for node in iter_nodes(group) {
        let address = node.link().addr.to_string();
        let labels = [labels[0], ("node", &address), ("role", node.role())];
        metrics.add_gauge("node_up", "Whether a node replies to this sentinel.", &labels, node.is_up());
        let help = "Whether a node has a fault, such as a rejected login.";
        metrics.add_gauge("node_troubled", help, &labels, !node.format_faults().is_empty());
        // The last INFO of a replica that is down would show a constant lag.
        let Some(info) = node.as_server().and_then(|server| server.info).filter(|_| node.is_up()) else {
            continue;
        };
        for (field, units_per_second, name, help) in ASYNCHRONOUS_REPLICA_FIELDS {
            if let Some(value) = find_info_field(info, field).and_then(|value| value.parse::<f64>().ok()) {
                metrics.add_gauge(name, help, &labels[..2], value / units_per_second);
            }
        }
    }
}
