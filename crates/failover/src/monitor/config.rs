//! What a [`Monitor`](super::Monitor) is configured with.

use std::time::Duration;

use crate::time::ms;
use crate::{Endpoint, GroupConfiguration};

/// The settings of a sentinel at its start.
#[derive(Clone, Debug, Default)]
pub struct MonitorConfig {
    /// The groups to monitor.
    pub groups: Vec<GroupDefinition>,
    /// Announce host names instead of their IP addresses.
    pub announce_hostnames: bool,
}

/// A `sentinel monitor` line with its options.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct GroupDefinition {
    /// The name of the group.
    pub name: String,
    /// The address of the master, unless the stored state has another.
    pub master: Endpoint,
    /// The options that `SENTINEL SET` can change.
    pub options: GroupOptions,
}

/// The thresholds and timeouts of one group.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct GroupOptions {
    /// How many sentinels must find the master down.
    pub quorum: usize,
    /// How long a node may fail to reply before it is down.
    pub down_after: Duration,
    /// Replaces `down_after` while the group is protected.
    pub protected_down_after: Duration,
    /// Replaces `protected_down_after` where that could be too short: for a master that is busy, for a distant
    /// node, and in the waits that protect data.
    pub extended_down_after: Duration,
    /// The timeout of each step of a failover.
    pub failover_timeout: Duration,
    /// How many replicas may sync with a new master at a time.
    pub parallel_syncs: usize,
    /// How long a master that has restarted may load its data before it is down.
    pub reboot_down_after: Option<Duration>,
}

impl GroupOptions {
    /// Redis Sentinel's default, for groups in which an unnecessary failover loses writes.
    pub const DEFAULT_DOWN_AFTER: Duration = ms(30_000);
    /// A stall of 500 ms, a ping period and a retransmission together are shorter.
    pub const DEFAULT_PROTECTED_DOWN_AFTER: Duration = ms(1000);
    /// The default of [`GroupOptions::extended_down_after`].
    pub const DEFAULT_EXTENDED_DOWN_AFTER: Duration = ms(5000);

    /// Applies `down-after-milliseconds`. A value that is set replaces all three defaults.
    pub fn with_down_after(self, setting: Option<Duration>) -> Self {
        GroupOptions {
            down_after: setting.unwrap_or(Self::DEFAULT_DOWN_AFTER),
            protected_down_after: setting.unwrap_or(Self::DEFAULT_PROTECTED_DOWN_AFTER),
            extended_down_after: setting.unwrap_or(Self::DEFAULT_EXTENDED_DOWN_AFTER),
            ..self
        }
    }

    /// Returns the options in effect under `configuration`, which is `None` in an unprotected group.
    pub(super) fn resolve(self, configuration: Option<&GroupConfiguration>) -> Self {
        match configuration.map(|configuration| configuration.version.is_active) {
            None => GroupOptions { extended_down_after: self.down_after, ..self },
            // Under a pending configuration, a failover can still lose writes.
            Some(false) => GroupOptions { down_after: self.extended_down_after, ..self },
            Some(true) => GroupOptions { down_after: self.protected_down_after, ..self },
        }
    }
}
