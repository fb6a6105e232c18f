//! Conversions between the types of the config crate and those of the monitor.

use std::time::Duration;

use kvd_config::{GroupSettings, KnownSentinel, SentinelSettings};
use kvd_failover::{GroupDefinition, GroupOptions, SentinelState};

pub(crate) const DEFAULT_DOWN_AFTER: Duration = GroupOptions::DEFAULT_DOWN_AFTER;

pub(crate) fn to_group_definition(group: &GroupSettings) -> GroupDefinition {
    let options = GroupOptions {
        quorum: group.quorum as usize,
        failover_timeout: Duration::from_millis(group.failover_timeout),
        parallel_syncs: group.parallel_syncs as usize,
        reboot_down_after: Some(Duration::from_millis(group.master_reboot_down_after_period))
            .filter(|period| !period.is_zero()),
        ..GroupOptions::default()
    }
    .with_down_after(group.down_after_milliseconds.map(Duration::from_millis));
    GroupDefinition { name: group.name.clone(), master: group.master.clone(), options }
}

/// Converts `state` to the lines that Redis Sentinel keeps in its config file.
pub(crate) fn to_state_lines(state: &SentinelState) -> SentinelSettings {
    let mut lines = SentinelSettings {
        myid: Some(state.id.into()),
        current_epoch: state.current_epoch,
        ..SentinelSettings::default()
    };
    for (name, group_state) in &state.groups {
        let mut group = GroupSettings::new(name, group_state.master.clone(), 1);
        group.config_epoch = group_state.config_epoch;
        group.leader_epoch = group_state.vote.epoch;
        group.known_replica = group_state.replicas.clone();
        let peers = group_state.sentinels.iter().filter(|(id, _)| id.as_str().len() == 40);
        group.known_sentinel = peers
            .map(|(id, addr)| KnownSentinel { endpoint: addr.clone(), id: Some(id.to_string()) })
            .collect();
        lines.groups.push(group);
    }
    lines
}
