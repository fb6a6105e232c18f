//! Runs the waits of a clean shutdown in a group.

use std::sync::Arc;

use kvd_failover::Time;
use kvd_failover::node::{Input, Node, Shutdown};

use super::read_clock;
use crate::Server;

impl Server {
    /// Gives up the master's role and the membership, so that the group does not wait for this server after
    /// it stops.
    pub async fn leave_group_for_shutdown(self: &Arc<Self>) {
        self.run_shutdown_step(Shutdown::leave_members).await;
    }

    /// Syncs the AOF and the state file, so that the next process is a recovered member even after a reboot.
    pub async fn sync_before_shutdown(self: &Arc<Self>) {
        self.run_shutdown_step(Shutdown::sync_data).await;
    }

    /// For a shutdown that has failed or was aborted.
    pub fn cancel_shutdown(self: &Arc<Self>) {
        self.update_node(|state| state.node.cancel_shutdown());
    }

    async fn run_shutdown_step(self: &Arc<Self>, start: fn(&mut Node, Time) -> Shutdown) {
        let mut shutdown = self.update_node(|state| start(&mut state.node, read_clock()));
        loop {
            let node_updated = self.failover.node_updated.notified();
            if shutdown.advance(&mut self.failover.node_state.lock().node, read_clock()) {
                return self.handle_node_input(Input::ServerChanged);
            }
            let _ =
                tokio::time::timeout(shutdown.deadline().duration_since(read_clock()), node_updated).await;
        }
    }
}
