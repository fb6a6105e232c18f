//! What the cluster's shell needs from the failover node.

use std::io;
use std::sync::Arc;

use kvd_failover::node::{Input, LinkInitiator, ShardRequest, ShardStatus};
use kvd_failover::{Message, ProtectionStatus, Term, WriteBlocker};
use kvd_net::ControlLink;
use tokio::sync::futures::Notified;
use tokio::sync::mpsc::UnboundedReceiver;

use super::FailoverDriver;
use crate::Server;

impl FailoverDriver {
    pub fn build_shard_status(&self) -> ShardStatus {
        self.node_state.lock().node.build_shard_status()
    }

    /// The term in which this process is master, even if it does not serve yet.
    pub fn get_master_term(&self) -> Option<Term> {
        self.node_state.lock().node.get_master_term()
    }

    pub fn get_local_status(&self) -> (ProtectionStatus, Option<WriteBlocker>) {
        let node = &self.node_state.lock().node;
        (node.get_protection_status(), node.get_write_blocker())
    }

    /// Completes after the node's next input, counted from this call.
    pub fn wait_for_update(&self) -> Notified<'_> {
        self.node_updated.notified()
    }
}

impl Server {
    /// Unless `is_node_started`, the request takes effect with the node's first input.
    pub fn update_shard(self: &Arc<Self>, request: ShardRequest, is_node_started: bool) {
        let state = &mut *self.failover.node_state.lock();
        state.node.handle_shard_request(request);
        if is_node_started {
            self.step_node(state, Input::ServerChanged);
        }
    }

    /// Serves a link from another node's voter on the control thread, until it closes or `revocation` completes.
    pub async fn serve_voter_link(
        self: &Arc<Self>,
        connection: ControlLink,
        revocation: impl Future<Output = ()> + Send + 'static,
    ) -> io::Result<()> {
        let link_future = self.clone().serve_link(connection, LinkInitiator::Sentinel, revocation);
        self.failover.control_runtime.spawn(link_future).await?
    }

    /// Serves a link from this process's own voter, until either side closes it.
    pub async fn serve_local_voter(
        self: &Arc<Self>,
        mut incoming: UnboundedReceiver<Message>,
        mut deliver: impl FnMut(Message),
    ) {
        let (link, mut outgoing) = self.accept_link(LinkInitiator::Sentinel);
        loop {
            tokio::select! {
                message = incoming.recv() => match message {
                    Some(message) => self.handle_node_input(Input::Received(link, message)),
                    None => break,
                },
                message = outgoing.recv() => match message {
                    Some(message) => deliver(message),
                    None => break,
                },
            }
        }
        self.handle_link_closed(link);
    }
}
