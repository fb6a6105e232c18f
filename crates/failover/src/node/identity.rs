//! Identifies this process's data: a member's, a member's that has lost writes, or a clone of a member's
//! directory.

use std::time::Duration;

use super::{LogEvent, Node, OffsetSource};
use crate::time::ms;
use crate::{DatasetId, DirectoryId, Endpoint, GroupConfiguration, Heartbeat, Member, MembershipStatus};

const MAX_FORMER_DATASET_IDS: usize = 8;
const MAX_FORMER_MEMBERS: usize = 2;
/// A master cannot commit for this many times `sync-timeout` with a member whose process has exited.
const CLONE_DETECTION_TIMEOUT_FACTOR: u32 = 4;
const MIN_CLONE_DETECTION_TIME: Duration = ms(2000);

impl Node {
    /// Whether the data may have acknowledged writes that the master lacks. If so, it must be preserved
    /// before a full sync replaces it.
    pub fn must_preserve_data(&self) -> bool {
        // The configuration that has superseded this server's may also have ended protection.
        let Some(configuration) = self.configuration.as_ref().filter(|_| self.server_state.has_keys) else {
            return false;
        };
        // Every master since the last recovery started with all committed writes.
        self.persistent_state.may_be_divergent
            || configuration.is_enabled()
                && self.compute_position().epoch.is_none_or(|epoch| epoch < configuration.recovery_epoch)
    }

    /// A forced generation that knows nothing of this server's epochs may reuse them, or use lower ones. A
    /// bootstrap may have been aborted without this server's knowledge, for an unprotected failover.
    pub(super) fn record_divergence(&mut self, next: &GroupConfiguration) {
        self.persistent_state.may_be_divergent |= self.configuration.as_ref().is_some_and(|previous| {
            previous.recovery_epoch != next.recovery_epoch
                || previous.version.get_branch_id() != next.version.get_branch_id()
                || previous.term() != next.term() && next.epoch <= previous.epoch
                || previous.term() != next.term()
                    && !previous.version.is_active
                    && !previous.has_same_generation(next)
        });
    }

    pub(super) fn advance_identity(&mut self) {
        let is_clone = self.is_clone();
        if is_clone {
            self.clear_membership_history();
        }
        if !is_clone || self.is_added_explicitly() {
            self.persistent_state.directory_id = self.server_state.directory_id;
        }
        if self.dataset_id.is_none() && self.server_state.is_loaded {
            self.select_dataset_id();
        }
        self.check_commit_point();
        self.has_started_empty &= self.group_id().is_none();
    }

    /// The data keeps its dataset id if no acknowledged write can have been lost since the previous process.
    fn select_dataset_id(&mut self) {
        let persistent_state = &mut self.persistent_state;
        let is_same_aof =
            persistent_state.aof_id.is_some() && persistent_state.aof_id == self.server_state.aof_id;
        self.dataset_id = persistent_state.dataset_id;
        self.has_started_empty = !self.server_state.has_keys;
        let stop_offset = persistent_state.stop_offset.take();
        if self.dataset_id.is_none()
            || !is_same_aof
            || !persistent_state.is_synced && persistent_state.boot_id != Some(self.boot_id)
        {
            self.replace_dataset_id();
        } else if let Some(offset) = stop_offset {
            self.require_offset(offset, OffsetSource::Shutdown);
        }
    }

    pub(super) fn record_former_members(&mut self, next: &GroupConfiguration) {
        let previous_members = self
            .configuration
            .iter()
            .filter(|previous| previous.group_id == next.group_id)
            .flat_map(GroupConfiguration::members);
        let member_addrs =
            previous_members.filter(|member| member.run_id != self.run_id).map(|member| &member.addr);
        let mut addresses = Vec::new();
        for addr in member_addrs.chain(&self.persistent_state.former_member_addrs) {
            if !next.members().any(|member| member.addr == *addr) && !addresses.contains(addr) {
                addresses.push(addr.clone());
            }
        }
        addresses.truncate(MAX_FORMER_MEMBERS);
        self.persistent_state.former_member_addrs = addresses;
    }

    /// If this was the only member and has lost writes: the former members, which the group must wait for.
    pub(super) fn get_former_members(&self) -> &[Endpoint] {
        let has_lost_writes = |configuration: &GroupConfiguration| {
            configuration.replicas.is_empty()
                && self.has_directory_of(&configuration.master)
                && !self.is_in_sync()
        };
        if self.configuration().is_some_and(has_lost_writes) {
            &self.persistent_state.former_member_addrs
        } else {
            &[]
        }
    }

    fn replace_dataset_id(&mut self) {
        let previous = self.dataset_id.replace(DatasetId::generate(&mut self.seed));
        let persistent_state = &mut self.persistent_state;
        persistent_state.has_lost_synced_writes |= std::mem::take(&mut persistent_state.is_synced);
        persistent_state.former_dataset_ids.extend(previous);
        let is_in_configuration = |dataset_id: &DatasetId| {
            persistent_state
                .configuration
                .as_ref()
                .is_some_and(|configuration| configuration.has_dataset(*dataset_id))
        };
        if persistent_state.former_dataset_ids.len() > MAX_FORMER_DATASET_IDS
            && let Some(index) = persistent_state
                .former_dataset_ids
                .iter()
                .position(|dataset_id| !is_in_configuration(dataset_id))
        {
            persistent_state.former_dataset_ids.remove(index);
        }
    }

    pub(super) fn clear_membership_history(&mut self) {
        self.persistent_state.former_dataset_ids.clear();
        self.persistent_state.proposed_members.clear();
        self.persistent_state.former_member_addrs.clear();
        if self.dataset_id.is_none() {
            self.persistent_state.dataset_id = None;
        }
    }

    /// A restarted member whose data ends before a sentinel's commit point was truncated or restored.
    fn check_commit_point(&mut self) {
        let Some(configuration) = self
            .configuration()
            .filter(|configuration| !configuration.has_member(self.run_id) && self.is_in_sync())
        else {
            return;
        };
        let commit_points = self.iter_views().filter_map(|view| view.commit_point);
        let commit_offset =
            commit_points.filter(|point| point.term == configuration.term()).map(|point| point.offset).max();
        if let Some(commit_offset) = commit_offset {
            self.require_offset(commit_offset, OffsetSource::CommitPoint);
        }
    }

    fn require_offset(&mut self, expected_offset: u64, source: OffsetSource) {
        let offset = self.server_state.offset;
        if offset < expected_offset {
            self.log(LogEvent::DataRolledBack { offset, expected_offset, source });
            self.replace_dataset_id();
        }
    }

    /// Whether this process runs on the data directory of `member`, even if it has lost writes.
    pub(super) fn has_directory_of(&self, member: &Member) -> bool {
        member.shares_directory_with(self.dataset_id, &self.persistent_state.former_dataset_ids)
    }

    /// Whether `dir` is a copy of another server's directory, and has not been added to the group.
    pub(super) fn is_clone(&self) -> bool {
        self.persistent_state
            .directory_id
            .zip(self.server_state.directory_id)
            .is_some_and(|(stored_id, actual_id)| stored_id != actual_id)
            && self.persistent_state.configuration.is_some()
    }

    /// Whether an operator or a sentinel has added this server to the group, and not only its state file.
    fn is_added_explicitly(&self) -> bool {
        self.server_state.last_master.is_some()
            || self.get_requested_master().is_some()
            || self.iter_views().any(|view| view.membership == MembershipStatus::InGroup)
    }

    /// Whether the configuration names another process with this directory. Either that process has just
    /// exited, or this disk is an image of its disk.
    pub(super) fn may_be_disk_image(&self) -> bool {
        let is_original = |member: &Member| member.run_id != self.run_id && self.has_directory_of(member);
        self.configuration().is_some_and(|configuration| configuration.members().any(is_original))
            && !self.is_added_explicitly()
    }

    /// An image has the original's directory id. It is detected because the master still commits with the
    /// original.
    pub(super) fn check_for_disk_image(&mut self, heartbeat: &Heartbeat, sync_timeout: Duration) {
        let may_be_image = heartbeat.is_committing && self.may_be_disk_image();
        self.original_alive_since =
            may_be_image.then(|| self.original_alive_since.unwrap_or(heartbeat.sent_at));
        let detection_time = MIN_CLONE_DETECTION_TIME.max(sync_timeout * CLONE_DETECTION_TIMEOUT_FACTOR);
        if self
            .original_alive_since
            .is_some_and(|started_at| heartbeat.sent_at >= started_at + detection_time)
        {
            self.persistent_state.directory_id = Some(DirectoryId::generate(&mut self.seed));
            self.replace_dataset_id();
        }
    }
}
