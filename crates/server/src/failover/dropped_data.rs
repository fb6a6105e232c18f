//! Tells the node when a replica drops its data for a full sync, and when it has data again.

use std::sync::Arc;

use crate::Server;

impl Server {
    /// Returns whether the data may be dropped now. If so, call [`Server::report_data_loaded`] later.
    pub fn request_data_drop(self: &Arc<Self>) -> bool {
        self.update_node(|state| state.node.try_drop_data())
    }

    pub fn report_data_lost(self: &Arc<Self>) {
        self.update_node(|state| state.node.handle_data_lost());
    }

    pub fn report_data_loaded(self: &Arc<Self>) {
        self.update_node(|state| state.node.handle_data_loaded());
    }
}
