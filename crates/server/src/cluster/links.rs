//! The core's links: gossip in both directions, and voter links to the servers that this node monitors.

use std::io;
use std::sync::Arc;

use kvd_cluster::{BusMessage, Input};
use kvd_failover::{Endpoint, LinkId, Message};
use kvd_net::{Client, ControlLink};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

use super::bus::{LinkError, LinkKind};
use super::{ClusterState, address};
use crate::Server;
use crate::failover::read_clock;

/// Dropping it closes the link, once the queued messages are sent.
pub enum LinkSender {
    Gossip(UnboundedSender<BusMessage>),
    Voter(UnboundedSender<Message>),
}

impl Server {
    pub(super) fn open_cluster_link(
        self: &Arc<Self>,
        state: &mut ClusterState,
        link: LinkId,
        kind: kvd_cluster::LinkKind,
        address: Endpoint,
    ) {
        let (server, runtime) = (self.clone(), &self.cluster().runtime);
        let sender = match kind {
            kvd_cluster::LinkKind::Gossip => {
                let (sender, outgoing) = unbounded_channel();
                runtime.spawn(server.run_outgoing_link(
                    link,
                    LinkKind::Gossip,
                    address,
                    outgoing,
                    Input::Received,
                ));
                LinkSender::Gossip(sender)
            }
            kvd_cluster::LinkKind::Voter(node_id) => {
                let (sender, outgoing) = unbounded_channel();
                let kind = LinkKind::Voter(node_id);
                runtime.spawn(server.run_outgoing_link(
                    link,
                    kind,
                    address,
                    outgoing,
                    Input::ReceivedControl,
                ));
                LinkSender::Voter(sender)
            }
        };
        state.links.insert(link, sender);
    }

    async fn run_outgoing_link<M: Serialize + DeserializeOwned>(
        self: Arc<Self>,
        link: LinkId,
        kind: LinkKind,
        address: Endpoint,
        outgoing: UnboundedReceiver<M>,
        to_input: fn(LinkId, M) -> Input,
    ) {
        let final_input = match self.log_in_to_bus(&address, kind).await {
            Ok(client) => {
                let source_ip = client.local_address().map(|address| address.ip().to_canonical());
                let local_ip =
                    source_ip.map(|ip| address::select_listening_ip(ip, &self.daemon.config().settings));
                if let Ok(local_ip) = local_ip
                    && !outgoing.is_closed()
                {
                    self.handle_cluster_input(Input::Opened(link, local_ip.to_string()));
                    let deliver = |message| self.handle_cluster_input(to_input(link, message));
                    if let Err(error) = ControlLink::from(client).relay_messages(outgoing, deliver).await {
                        tracing::debug!("the link to the cluster bus at {address} ended: {error}");
                    }
                }
                Input::Closed(link)
            }
            Err(LinkError::NodeAbsent) => Input::Refused(link),
            Err(LinkError::Denied(reason)) => Input::Denied(link, reason),
            Err(LinkError::Io(_)) => Input::Closed(link),
        };
        self.end_cluster_link(link, final_input);
    }

    pub(super) fn open_link_to_self(self: &Arc<Self>, state: &mut ClusterState, link: LinkId) {
        let (sender, outgoing) = unbounded_channel();
        state.links.insert(link, LinkSender::Voter(sender));
        let server = self.clone();
        self.cluster().runtime.spawn(async move {
            server.handle_cluster_input(Input::Opened(link, String::new()));
            let deliver = |message| server.handle_cluster_input(Input::ReceivedControl(link, message));
            server.serve_local_voter(outgoing, deliver).await;
            server.end_cluster_link(link, Input::Closed(link));
        });
    }

    /// Moves an accepted gossip link to the cluster's thread, and runs until it closes or `revocation` completes.
    pub(super) async fn serve_gossip_link(
        self: &Arc<Self>,
        client: Client,
        revocation: impl Future<Output = ()> + Send + 'static,
    ) -> io::Result<()> {
        let server = self.clone();
        let relay = async move {
            let local_ip = client.local_address()?.ip().to_canonical().to_string();
            let mut connection = ControlLink::from(client);
            connection.socket = connection.socket.move_to_this_runtime()?;
            let (sender, outgoing) = unbounded_channel();
            let link = {
                let state = &mut *server.cluster().state.lock();
                let link = state.core.accept_link(read_clock(), local_ip);
                state.links.insert(link, LinkSender::Gossip(sender));
                server.step_cluster(state, Input::Deadline);
                link
            };
            let deliver = |message| server.handle_cluster_input(Input::Received(link, message));
            let result = tokio::select! {
                biased;
                () = revocation => Ok(()),
                result = connection.relay_messages(outgoing, deliver) => result,
            };
            server.end_cluster_link(link, Input::Closed(link));
            result
        };
        self.cluster().runtime.spawn(relay).await?
    }

    fn end_cluster_link(self: &Arc<Self>, link: LinkId, input: Input) {
        let state = &mut *self.cluster().state.lock();
        if state.links.remove(&link).is_some() {
            self.step_cluster(state, input);
        }
    }
}
