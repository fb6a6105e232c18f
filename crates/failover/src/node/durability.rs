//! The state file, and when the AOF is synced for every write. Both decide whether the next process is a
//! recovered member.

use super::{Action, Node, PersistentState, Role};
use crate::GroupConfiguration;

/// Whether every write waits for an fsync of the AOF.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum AofSyncState {
    Off,
    Starting,
    On,
}

impl Node {
    /// Whether every write that it has acknowledged or will acknowledge is synced, and the state file says
    /// so.
    pub fn is_synced(&self) -> bool {
        let is_stored =
            |state: &PersistentState| state.is_synced && (state.stop_offset.is_some() || !self.is_stopping);
        self.aof_sync == AofSyncState::On && self.iter_persistent_states().all(is_stored)
    }

    /// Whether each write waits for an fsync of the AOF.
    pub fn syncs_every_write(&self) -> bool {
        self.aof_sync != AofSyncState::Off
    }

    pub(super) fn advance_durability(&mut self) {
        self.persistent_state.dataset_id = self.dataset_id;
        self.persistent_state.aof_id = self.server_state.aof_id;
        self.persistent_state.boot_id = Some(self.boot_id);
        // Outside a group, a replica uses its master's expiry times unchanged.
        if self.group_id().is_none() && self.server_state.is_link_up {
            self.persistent_state.clock_offset_ms = 0;
        }
        let end_offset = self.server_state.offset.min(self.server_state.aof_offset);
        self.persistent_state.stop_offset =
            self.is_stopping.then(|| self.persistent_state.stop_offset.unwrap_or(end_offset));
        let requires_sync = self.requires_sync();
        self.persistent_state.is_synced =
            requires_sync && (self.persistent_state.is_synced || self.aof_sync == AofSyncState::On);
        // Writes are synced for as long as any version of the state file may say so.
        let is_sync_enabled = requires_sync || self.iter_persistent_states().any(|state| state.is_synced);
        match (self.aof_sync, is_sync_enabled) {
            (AofSyncState::Off, true) => self.aof_sync = AofSyncState::Starting,
            (AofSyncState::On, false) => self.aof_sync = AofSyncState::Off,
            _ => return self.record_stream_epoch(),
        }
        self.actions.push_back(Action::SyncEveryWrite(is_sync_enabled));
    }

    /// An only member must not lose acknowledged writes in a power cut.
    fn requires_sync(&self) -> bool {
        let Some(configuration) = self.configuration() else { return self.bootstrap_request.is_some() };
        let is_only_member_of = |configuration: &GroupConfiguration| {
            configuration.requires_synced_master() && Some(configuration.master.dataset_id) == self.dataset_id
        };
        let is_recovered_member = !configuration.has_member(self.run_id) && self.is_in_sync();
        self.is_stopping
            || self.server_state.is_fsync_always
            || is_recovered_member
            || self.is_recovering
            || self.is_promotion_forced()
            || self.has_sealed_generation() && !self.is_master_connected()
            || [
                Some(configuration),
                self.configuration_change.proposed_value(),
                self.configuration_change.proposal.as_ref(),
            ]
            .into_iter()
            .flatten()
            .any(is_only_member_of)
    }

    fn record_stream_epoch(&mut self) {
        let term = match self.role {
            Role::Master(term) => term,
            Role::Replica(term, _)
                if self.server_state.is_link_up
                    && self.server_state.upstream_run_id == Some(term.master_run_id) =>
            {
                term
            }
            Role::Unmanaged if self.configuration().is_none() && self.server_state.is_link_up => {
                // Protection has ended. The data is the master's once it has left its last stream in the group.
                let last_stream_id = self.persistent_state.stream_epoch.map(|(id, _)| id);
                self.persistent_state.may_be_divergent &=
                    self.server_state.replication_ids.first() == last_stream_id.as_ref();
                return;
            }
            _ => return,
        };
        if self.pending_role.is_none() {
            self.persistent_state.may_be_divergent &=
                self.configuration().is_some_and(|configuration| configuration.term() != term);
            self.persistent_state.stream_epoch =
                self.server_state.replication_ids.first().map(|replication_id| (*replication_id, term.epoch));
        }
    }

    /// A server that has never been in a group writes no state file.
    pub(super) fn persist_state(&mut self) {
        let is_in_group =
            self.persistent_state.configuration.is_some() || self.stored_state.configuration.is_some();
        if is_in_group && self.storing_state.is_none() && self.persistent_state != self.stored_state {
            self.storing_state = Some(self.persistent_state.clone());
            self.store_started_at = self.clock.now;
            self.actions.push_back(Action::Store(self.persistent_state.clone().into()));
        }
    }

    /// Installs `configuration` without Paxos. It is applied once it is in the state file.
    pub(super) fn force_configuration(&mut self, mut configuration: GroupConfiguration) {
        // The voters may have decided these slots, and another shard may have acted on that.
        configuration.slots = self.persistent_state.proposed_slots.clone().or(configuration.slots);
        self.persistent_state.configuration = Some(configuration);
        self.persistent_state.proposed_members.clear();
    }

    pub(super) fn is_forcing_configuration(&self) -> bool {
        self.persistent_state.configuration != self.configuration
    }

    pub(super) fn handle_state_stored(&mut self) {
        let Some(stored) = self.storing_state.take() else { return };
        self.stored_state = stored;
        if let Some(configuration) = self.stored_state.configuration.clone()
            && self.is_forcing_configuration()
            && self.stored_state.configuration == self.persistent_state.configuration
        {
            self.apply_configuration(configuration);
        }
    }

    /// Whether the state file has the current term and dataset id, so that the next process would know them.
    pub(super) fn has_stored_term(&self) -> bool {
        let get_term_key =
            |configuration: &GroupConfiguration| (configuration.group_id, configuration.term());
        self.stored_state.configuration.as_ref().map(get_term_key)
            == self.configuration.as_ref().map(get_term_key)
            && (self.stored_state.dataset_id, self.stored_state.boot_id)
                == (self.dataset_id, Some(self.boot_id))
    }

    /// The state to store, the stored state, and the one that is being written.
    pub(super) fn iter_persistent_states(&self) -> impl Iterator<Item = &PersistentState> {
        [&self.persistent_state, &self.stored_state].into_iter().chain(&self.storing_state)
    }
}
