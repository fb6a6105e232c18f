//! Whether this server can commit writes, and what it reports if it cannot.

use std::time::Duration;

use super::leader::{LeaderState, OffsetSample};
use super::{ClientAccess, Node};
use crate::time::ms;
use crate::{CommitPoint, GroupConfiguration, IneligibleReason, WriteBlocker};

/// Longer than a replica's disk timeout, since a switchover closes the clients' connections.
const MASTER_DISK_TIMEOUT: Duration = ms(1000);
const STATE_FILE_TIMEOUT: Duration = ms(2000);
/// An engine that is busy for longer would delay a promotion.
const BUSY_THRESHOLD: Duration = ms(100);
/// How long a master may be unable to serve, while a member could, before it asks to be replaced.
const FAILURE_TIMEOUT: Duration = ms(2000);
/// After this long without a write, the sentinels are sent the exact commit offset.
const IDLE_THRESHOLD: Duration = ms(200);

impl Node {
    /// Why a write that is sent to this server now would not be acknowledged. `None` on a replica.
    pub fn get_write_blocker(&self) -> Option<WriteBlocker> {
        let server_state = &self.server_state;
        if self.leader.is_none() && (self.group_id().is_some() || server_state.replicaof.is_some()) {
            None
        } else if !server_state.is_loaded {
            Some(WriteBlocker::Loading)
        } else if server_state.disk_stall >= MASTER_DISK_TIMEOUT {
            Some(WriteBlocker::DiskStalled)
        } else if self.has_aof_failed() {
            Some(WriteBlocker::AofFailed)
        } else if server_state.write_blocker.is_some() {
            server_state.write_blocker
        } else if server_state.is_hung || server_state.engine_stall >= MASTER_DISK_TIMEOUT {
            Some(WriteBlocker::Busy)
        } else {
            let is_blocked = |leader: &LeaderState| {
                !leader.is_serving() || leader.client_access() == ClientAccess::Reject || leader.is_blocked
            };
            self.leader.as_ref().is_some_and(is_blocked).then_some(WriteBlocker::NotCommitting)
        }
    }

    /// What to add to this host's wall clock to get the clock of the stored expiry times. Apply it at the
    /// start and after every input.
    pub fn get_clock_offset_ms(&self) -> i64 {
        self.persistent_state.clock_offset_ms
    }

    pub(super) fn advance_health(&mut self) {
        let sync_timeout = self
            .configuration()
            .map_or(self.server_state.sync_timeout, |configuration| configuration.sync_timeout);
        let disk_timeout =
            if self.leader.is_some() { MASTER_DISK_TIMEOUT.max(4 * sync_timeout) } else { sync_timeout };
        let store_timeout = STATE_FILE_TIMEOUT.max(4 * sync_timeout);
        let is_store_stalled =
            self.storing_state.is_some() && self.clock.now >= self.store_started_at + store_timeout;
        // A missing module comes first, because it may be why replication has halted.
        self.ineligible_reason = if let Some(name) = self.find_missing_module() {
            Some(IneligibleReason::MissingModule(name.clone()))
        } else if self.server_state.ineligible_reason.is_some() {
            self.server_state.ineligible_reason.clone()
        } else if self.shard_goal.as_ref().is_some_and(|goal| goal.is_leaving) {
            Some(IneligibleReason::LeavingShard)
        } else if self.server_state.disk_stall > disk_timeout {
            Some(IneligibleReason::AofStalled(disk_timeout))
        } else {
            is_store_stalled.then_some(IneligibleReason::StateFileStalled(store_timeout))
        };
    }

    fn has_aof_failed(&self) -> bool {
        matches!(self.server_state.ineligible_reason, Some(IneligibleReason::AofFailed(_)))
    }

    /// Whether its promotion would be slow, or it would reject writes afterwards. Any other member is
    /// preferred.
    pub(super) fn is_degraded(&self) -> bool {
        self.server_state.engine_stall >= BUSY_THRESHOLD
            || self.server_state.is_hung
            || self.has_aof_failed()
            || self.server_state.write_blocker == Some(WriteBlocker::SnapshotFailed)
    }

    /// If a promotion or a switchover from a failing disk is stuck, the sentinels are asked to promote
    /// another member.
    pub(super) fn update_failure_state(
        &mut self,
        configuration: &GroupConfiguration,
        leader: &mut LeaderState,
        is_waiting: bool,
    ) {
        let is_replaceable = configuration.replicas.iter().any(|member| {
            leader
                .replicas
                .get(&member.run_id)
                .is_some_and(|replica| replica.link.is_some() && replica.is_promotable())
        });
        let is_failing =
            if leader.accepts_replicas() { self.ineligible_reason.is_some() } else { is_waiting };
        leader.failing_since = is_failing.then(|| leader.failing_since.unwrap_or(self.clock.now));
        leader.has_failed = is_replaceable
            && leader
                .failing_since
                .is_some_and(|started_at| self.clock.poll_deadline(started_at + FAILURE_TIMEOUT));
    }

    pub(super) fn record_write_activity(&self, leader: &mut LeaderState) {
        if leader.last_write.offset != self.server_state.offset {
            leader.last_write = OffsetSample { offset: self.server_state.offset, sampled_at: self.clock.now };
        }
    }

    /// The offset that every member has on its disk.
    pub(super) fn get_commit_point(&self) -> Option<CommitPoint> {
        let leader = self.leader.as_ref().filter(|leader| leader.is_serving())?;
        let offset = self.commit_offset()?.min(self.server_state.aof_offset);
        let is_idle = offset == self.server_state.offset
            && self.clock.now >= leader.last_write.sampled_at + IDLE_THRESHOLD;
        Some(CommitPoint { term: leader.term, offset, is_idle })
    }
}
