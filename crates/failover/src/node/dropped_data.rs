//! A replica that drops its data from memory, to make room for a full sync.
//!
//! Until it has data again it reports no dataset id, like a server that is still starting, so no sentinel or
//! peer selects it or compares its data. Its offset and replication ids stay those of the dropped data, which the
//! server reloads if the sync fails.

use super::{Node, Role};
use crate::IneligibleReason;

impl Node {
    /// Returns whether the server may drop its data now. If so, the data counts as dropped until
    /// [`Node::handle_data_loaded`]. Follow it with an input.
    ///
    /// A member need not ask for its removal: the master removes one that does not replicate.
    pub fn try_drop_data(&mut self) -> bool {
        let is_replica =
            self.pending_role.is_none() && matches!(self.role, Role::Replica(..) | Role::Unmanaged);
        let may_become_master = self.leader.is_some()
            || self.pending_promotion.is_some()
            || self.configuration_change.proposed_value().is_some()
            || self.is_forcing_configuration();
        let is_allowed = is_replica && !may_become_master && !self.is_in_sync();
        self.is_data_dropped |= is_allowed;
        is_allowed
    }

    /// Call it when the full sync is complete, or the dropped data is reloaded. Follow it with an input.
    pub fn handle_data_loaded(&mut self) {
        self.is_data_dropped = false;
        self.is_data_lost = false;
    }

    /// Call it when the dropped data cannot be reloaded. Follow it with an input. The server may then be promoted in
    /// a shard without slots, as after `CLUSTER RESET`, and must count its empty keyspace as loaded.
    pub fn handle_data_lost(&mut self) {
        self.is_data_lost = true;
    }

    /// Makes the sampled state describe the dropped data, and not the empty keyspace.
    pub(super) fn adjust_state_for_dropped_data(&mut self) {
        if self.is_data_dropped {
            self.server_state.has_keys = true;
            self.server_state.ineligible_reason.get_or_insert(IneligibleReason::DataDropped);
        }
    }

    /// Whether `role` would make the server a master without its data.
    pub(super) fn lacks_data_for(&self, role: &Role) -> bool {
        let is_master = match role {
            Role::Master(_) => !(self.is_data_lost && self.is_in_shard_without_slots()),
            Role::Unmanaged => self.role != Role::Unmanaged && self.server_state.last_master.is_none(),
            _ => false,
        };
        self.is_data_dropped && is_master
    }
}
