//! The server's control links: from sentinels and replicas, and to its master.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use kvd_failover::node::{Input, LinkInitiator};
use kvd_failover::{Endpoint, LinkId, Message};
use kvd_net::{Client, ControlLink};
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};

use super::{NodeState, read_clock};
use crate::Server;

const LOGIN_RETRY_DELAY: Duration = Duration::from_millis(500);

impl Server {
    /// Runs on the control thread, until the link breaks or `closed` completes.
    pub(super) async fn serve_link(
        self: Arc<Self>,
        mut connection: ControlLink,
        initiator: LinkInitiator,
        closed: impl Future<Output = ()>,
    ) -> io::Result<()> {
        connection.socket = connection.socket.move_to_this_runtime()?;
        let (link, receiver) = self.accept_link(initiator);
        let result = tokio::select! {
            result = self.relay_messages(link, connection, receiver) => result,
            () = closed => Ok(()),
        };
        self.handle_link_closed(link);
        result
    }

    /// Returns the new link's id, and the messages to send on it.
    pub(super) fn accept_link(
        self: &Arc<Self>,
        initiator: LinkInitiator,
    ) -> (LinkId, UnboundedReceiver<Message>) {
        let (sender, receiver) = unbounded_channel();
        self.update_node(|state| {
            let link = state.node.accept_link(read_clock(), initiator);
            state.links.insert(link, sender);
            (link, receiver)
        })
    }

    pub(super) fn open_link(self: &Arc<Self>, state: &mut NodeState, link: LinkId, addr: Endpoint) {
        let server = self.clone();
        let (sender, receiver) = unbounded_channel();
        let (user, password) = state.observed.credentials.clone();
        let (announced_host, port) = state.observed.announced_address.clone();
        state.links.insert(link, sender);
        self.failover.control_runtime.spawn(async move {
            let connect = async {
                let mut client =
                    Client::connect(&server.daemon.create_dialer(), &addr.host, addr.port).await?;
                let host = announced_host.unwrap_or(client.local_address()?.ip().to_canonical().to_string());
                let login_error = client.authenticate(&user, &password).await?;
                let connection = ControlLink::open(client, "replica").await?;
                io::Result::Ok(
                    connection
                        .map(|connection| (connection, host))
                        .map_err(|error| login_error.unwrap_or(error.0)),
                )
            };
            let connection = tokio::select! {
                connection = connect => connection,
                () = server.failover.wait_for_state(|state| !state.links.contains_key(&link)) => return,
            };
            match connection {
                Ok(Ok((connection, host))) => {
                    server.handle_node_input(Input::Opened(link, Endpoint { host, port }));
                    let _ = server.relay_messages(link, connection, receiver).await;
                }
                Ok(Err(login_error)) => server.back_off_after_login_error(&addr, &login_error).await,
                Err(_) => {}
            }
            server.handle_link_closed(link);
        });
    }

    /// Each attempt is a failed login in the master's log.
    async fn back_off_after_login_error(&self, master: &Endpoint, login_error: &str) {
        let message =
            format!("master {master} refuses this replica; see masteruser and masterauth: {login_error}");
        if self.failover.node_state.lock().observed.last_login_error.replace(message.clone()).as_ref()
            != Some(&message)
        {
            tracing::warn!("{message}");
        }
        tokio::time::sleep(LOGIN_RETRY_DELAY).await;
    }

    async fn relay_messages(
        self: &Arc<Self>,
        link: LinkId,
        connection: ControlLink,
        receiver: UnboundedReceiver<Message>,
    ) -> io::Result<()> {
        connection
            .relay_messages(receiver, |message| self.handle_node_input(Input::Received(link, message)))
            .await
    }

    pub(super) fn handle_link_closed(self: &Arc<Self>, link: LinkId) {
        let state = &mut *self.failover.node_state.lock();
        state.links.remove(&link);
        self.step_node(state, Input::Closed(link));
    }
}
