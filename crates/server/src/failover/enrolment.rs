//! Finds out whether a group can be waiting for a server that starts without a state file.

use std::sync::Arc;

use kvd_engine::Engine;

use crate::Server;

impl Server {
    /// Call it once the data is loaded. Sentinels enrol a master with keys only if it has one of their group's
    /// replication ids. `has_replication_id` is false if the loaded files have none.
    pub fn check_enrolment(self: &Arc<Self>, engine: &Engine, has_replication_id: bool) {
        let has_private_data = !has_replication_id && engine.db().keyspace().key_count() > 0;
        let is_unreachable = engine.settings().get_main_port() == 0;
        let cannot_be_enrolled = self.cluster.is_none() && (has_private_data || is_unreachable);
        // A server that is enrolled already waits for its group in any case.
        if cannot_be_enrolled && !self.failover.is_in_group() {
            let cause =
                if is_unreachable { "it has no TCP port" } else { "its snapshot has no replication id" };
            tracing::info!(
                "no group can be waiting for this server, so it does not wait for a sentinel: {cause}"
            );
        }
        self.update_node(|state| state.observed.cannot_be_enrolled = cannot_be_enrolled);
    }
}
