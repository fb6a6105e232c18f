//! The leases that a replica has granted.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::{RunId, Time};

/// The lease of each master that this process has responded to.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(in crate::node) struct GrantedLeases {
    leases: BTreeMap<RunId, GrantedLease>,
    /// When this process started, while a master may rely on a lease of the previous one.
    restarted_at: Option<Time>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
struct GrantedLease {
    expires_at: Time,
    /// From the last heartbeat. Each acknowledgement grants this much.
    duration: Duration,
    /// The last response to a master of release 0.1.0. Its lease is the configuration's `sync_timeout`, even if
    /// that is raised later.
    untimed_grant_at: Option<Time>,
}

impl GrantedLeases {
    pub fn new(started_at: Time) -> Self {
        GrantedLeases { leases: BTreeMap::new(), restarted_at: Some(started_at) }
    }

    /// Call it once a master serves with this process as a member. It has fenced every earlier master, and needs
    /// this process's lease itself.
    pub fn discard_previous_process(&mut self) {
        self.restarted_at = None;
    }

    /// Records a response to a heartbeat that requests a lease of `duration`.
    pub fn grant(&mut self, master_run_id: RunId, now: Time, duration: Option<Duration>) {
        self.leases.retain(|_, lease| now < lease.expires_at || lease.untimed_grant_at.is_some());
        let lease = self.leases.entry(master_run_id).or_default();
        lease.duration = duration.unwrap_or_default();
        lease.untimed_grant_at = duration.is_none().then_some(now);
        self.renew(master_run_id, now);
    }

    /// Records an acknowledgement.
    pub fn renew(&mut self, master_run_id: RunId, now: Time) {
        if let Some(lease) = self.leases.get_mut(&master_run_id) {
            lease.expires_at = lease.expires_at.max(now + lease.duration);
        }
    }

    /// Records a response to a lease request.
    pub fn extend(&mut self, master_run_id: RunId, expires_at: Time) {
        let lease = self.leases.entry(master_run_id).or_default();
        lease.expires_at = lease.expires_at.max(expires_at);
    }

    pub fn retain(&mut self, may_be_in_use: impl Fn(RunId) -> bool) {
        self.leases.retain(|master_run_id, _| may_be_in_use(*master_run_id));
    }

    /// When the last of them expires.
    pub fn get_expiry(&self, sync_timeout: Duration) -> Time {
        let get_expiry = |lease: &GrantedLease| {
            lease.untimed_grant_at.map_or(lease.expires_at, |granted_at| granted_at + sync_timeout)
        };
        let previous_expiry =
            self.restarted_at.map_or(Time::ZERO, |restarted_at| restarted_at + sync_timeout);
        self.leases.values().map(get_expiry).fold(previous_expiry, Time::max)
    }
}
