//! Compares the data sets of restarted members.
//!
//! A restarted server keeps its dataset id unless it detects that a write may be missing. It cannot detect
//! files that were truncated or restored from a backup, so the id alone proves nothing.

use super::{GroupConfiguration, Member};
use crate::{NodeStatus, ReplicationPosition};

/// The statuses of a group's servers that are reachable and have loaded their data.
pub(crate) struct DatasetComparison<'a> {
    pub configuration: &'a GroupConfiguration,
    pub servers: Vec<&'a NodeStatus>,
}

impl<'a> DatasetComparison<'a> {
    /// The candidates with the most data, provided that they have every write of the best candidate with a
    /// member's dataset id.
    pub fn find_most_complete(&self, candidates: &[&'a NodeStatus]) -> Vec<&'a NodeStatus> {
        let members = candidates.iter().filter(|status| self.has_member_dataset(status));
        let Some(member) = members.max_by_key(|status| self.get_position(status)) else { return Vec::new() };
        let mut most_complete = Vec::from_iter(
            candidates.iter().copied().filter(|status| self.has_all_writes_of(status, member)),
        );
        let max_position = most_complete.iter().map(|status| self.get_position(status)).max();
        most_complete.retain(|status| Some(self.get_position(status)) == max_position);
        most_complete
    }

    /// Whether `server` has all the data of two members, which are on different disks.
    pub fn is_confirmed_by_two_members(&self, server: &NodeStatus) -> bool {
        let is_confirming = |member: &&Member| {
            self.servers.iter().any(|other| {
                other.dataset_id == Some(member.dataset_id) && self.has_all_writes_of(server, other)
            })
        };
        self.configuration.members().filter(is_confirming).count() >= 2
    }

    /// Whether a reachable member has data that `server` lacks.
    pub fn is_behind_any_member(&self, server: &NodeStatus) -> bool {
        self.servers.iter().any(|other| {
            let is_ahead = self.get_position(other) > self.get_position(server);
            is_ahead
                && (self.has_member_dataset(other) || self.has_all_writes_of(other, server))
                && self.configuration.members().any(|member| other.has_directory_of(member))
        })
    }

    /// Whether `server` has every committed write that `other` has.
    pub fn has_all_writes_of(&self, server: &NodeStatus, other: &NodeStatus) -> bool {
        let position = self.get_position(server);
        let other_position = self.get_position(other);
        if server.replication_ids.first() == other.replication_ids.first() {
            position.offset >= other_position.offset
        } else if self.has_member_dataset(server) && self.has_member_dataset(other) {
            // A later master started with every committed write, so any further writes were never committed.
            position >= other_position
        } else {
            // Data that was rolled back past a change of master has no known epoch.
            let is_later = position.epoch == Some(self.configuration.epoch)
                || other
                    .replication_ids
                    .first()
                    .is_some_and(|replication_id| server.replication_ids.contains(replication_id))
                || other_position.epoch.is_some() && other_position.epoch < position.epoch;
            let is_in_group_history = !server.may_be_divergent
                && position.epoch.is_some_and(|epoch| epoch <= self.configuration.epoch);
            is_later && is_in_group_history && position.offset >= other_position.offset
        }
    }

    fn has_member_dataset(&self, status: &NodeStatus) -> bool {
        status.dataset_id.is_some_and(|dataset_id| self.configuration.has_dataset(dataset_id))
    }

    /// A server stores the epoch of a replication id shortly after it starts to replicate, so another server
    /// with the same id may know a later epoch.
    fn get_position(&self, status: &NodeStatus) -> ReplicationPosition {
        let same_stream_servers = self
            .servers
            .iter()
            .filter(|other| other.replication_ids.first() == status.replication_ids.first());
        let epoch =
            same_stream_servers.map(|other| other.position.epoch).fold(status.position.epoch, Option::max);
        ReplicationPosition { epoch, offset: status.position.offset, has_keys: false }
    }
}
