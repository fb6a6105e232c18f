//! The writes that clients have seen, and the properties that a path has shown so far.

use std::collections::BTreeSet;

use kvd_failover::GroupConfiguration;

use crate::{AGREEMENT, Decisions};

pub const MEMBERS_IN_SYNC: &str = "every member and recovered member has every write that a client has seen";
pub const NO_STALE_READS: &str = "a master that may reply has every write that a client has seen";
pub const SINGLE_MASTER: &str = "no master's lease covers a time at which a later master may reply";
pub const SOLE_MEMBER_IS_DURABLE: &str = "the only member recovers after a restart unless its disk is lost";
pub const BOOTSTRAP_ACKNOWLEDGED: &str =
    "no configuration becomes active while a voter may start a classic failover";
pub const RECOVERY: &str = "the group recovers once faults are cleared";

pub const PROMOTION: &str = "a member is promoted and serves";
pub const CHAINED_PROMOTION: &str = "a master that never served is replaced";
pub const RECOVERED_MEMBER_PROMOTION: &str = "a recovered member is promoted";
pub const STALE_MASTER: &str = "a replaced master still accepts writes";
pub const MEMBER_REMOVAL: &str = "a member is removed";
pub const MEMBER_ADDITION: &str = "a member is added";
pub const CLEAN_SHUTDOWN: &str = "a server completes a clean shutdown";
pub const CATCH_UP: &str = "a new master catches up from another member";
pub const LEASE_CHANGE: &str = "the length of the lease changes";
pub const LEASE_RENEWAL: &str = "a lease is renewed between heartbeats";
pub const VOTER_CHANGE: &str = "the voters change";
pub const FORCED_RECONFIGURATION: &str = "a forced reconfiguration completes";
pub const NEW_MASTER_WITHOUT_VOTERS: &str = "the members agree on another master without the voters";
pub const PROTECTION_DISABLED: &str = "protection ends";
pub const ALL_MEMBERS_LOSE_WRITES: &str = "every member loses writes";
pub const FORCE_REQUIRED: &str = "recovery requires FORCE";

/// A set of writes, one bit each. Later writes have higher bits, so an offset counts the lowest ones.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct WriteSet(u128);

impl WriteSet {
    pub fn offset(self) -> u64 {
        self.0.count_ones().into()
    }

    pub fn includes(self, other: WriteSet) -> bool {
        other.0 & !self.0 == 0
    }

    pub fn truncate(mut self, offset: u64) -> WriteSet {
        while self.offset() > offset {
            self.0 ^= 1 << self.0.ilog2();
        }
        self
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct History {
    write_count: u32,
    /// The writes that were acknowledged, or that a read could have returned.
    pub visible_writes: WriteSet,
    decisions: Decisions,
    /// The data invariants no longer apply: an operator has used FORCE, or every member has lost writes.
    pub is_loss_allowed: bool,
    /// The invariants that were violated and the scenarios that were reached.
    pub observed_properties: BTreeSet<&'static str>,
}

impl History {
    pub fn append_write(&mut self, data: &mut WriteSet) {
        data.0 |= 1u128.checked_shl(self.write_count).expect("a run has at most 128 writes");
        self.write_count += 1;
    }

    pub fn record_visible(&mut self, data: WriteSet) {
        self.visible_writes.0 |= data.0;
    }

    pub fn record_property(&mut self, property: &'static str, is_true: bool) {
        if is_true {
            self.observed_properties.insert(property);
        }
    }

    pub fn latest_configuration(&self) -> Option<&GroupConfiguration> {
        self.decisions.0.last()
    }

    pub fn record_decision(&mut self, new: &GroupConfiguration) {
        if let Some(old) = self.latest_configuration().filter(|old| new.supersedes(old)).cloned() {
            let is_same_term = old.term() == new.term();
            let is_same_generation = old.version.generation == new.version.generation;
            self.record_property(
                RECOVERED_MEMBER_PROMOTION,
                !old.has_member(new.master.run_id) && old.has_dataset(new.master.dataset_id),
            );
            self.record_property(MEMBER_REMOVAL, is_same_term && new.replicas.len() < old.replicas.len());
            self.record_property(MEMBER_ADDITION, is_same_term && new.replicas.len() > old.replicas.len());
            self.record_property(LEASE_CHANGE, old.sync_timeout != new.sync_timeout);
            self.record_property(VOTER_CHANGE, is_same_generation && old.voters != new.voters);
            self.record_property(
                FORCED_RECONFIGURATION,
                !is_same_generation && is_same_term && new.is_enabled(),
            );
            self.record_property(
                NEW_MASTER_WITHOUT_VOTERS,
                !is_same_generation && !is_same_term && !self.is_loss_allowed,
            );
            self.record_property(PROTECTION_DISABLED, !new.is_enabled());
        }
        let is_consistent = self.decisions.insert_if_consistent(new);
        self.record_property(AGREEMENT, !is_consistent);
    }
}
