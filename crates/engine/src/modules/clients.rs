//! What a module can learn about clients, and send to them.

use crate::commands::client::parse_printable_name;
use crate::session::pubsub::SubscriptionKind;
use crate::{Client, ClientId, Engine, Result};

/// The state of a client that [`Client`] does not expose.
#[derive(Clone, Copy)]
pub struct ClientDetails<'a> {
    /// The client.
    pub client: &'a Client,
    /// The name of its user. A master's link and an internal client have none.
    pub user_name: Option<&'a [u8]>,
    /// It has subscriptions.
    pub is_subscribed: bool,
    /// It waits for a key or a task.
    pub is_blocked: bool,
    /// It has enabled CLIENT TRACKING.
    pub is_tracking: bool,
    /// It is between MULTI and the end of EXEC.
    pub is_in_transaction: bool,
    /// It has sent READONLY.
    pub reads_from_replicas: bool,
    /// It has sent MONITOR.
    pub is_monitor: bool,
    /// It has authenticated, or needs no password.
    pub is_authenticated: bool,
    /// It runs a module's calls, and has no connection.
    pub is_internal: bool,
    /// It is connected through a Unix socket.
    pub is_unix: bool,
}

impl Engine {
    /// Finds the client whose CLIENT ID is `number`.
    pub fn find_client_by_number(&self, number: u64) -> Option<ClientId> {
        let running_id =
            (self.cx.is_in_command() && self.client().number == number).then(|| self.cx.client_id());
        self.sessions.clients.find_by_number(number).or(running_id)
    }

    /// Describes the registered client `id`.
    pub fn get_client_details(&self, id: ClientId) -> ClientDetails<'_> {
        let client = &self.sessions.clients[id];
        ClientDetails {
            client,
            user_name: client.user.as_ref().map(|user| &user.name[..]),
            is_subscribed: client.is_subscribed(),
            is_blocked: client.is_waiting(),
            is_tracking: client.tracking.is_some(),
            is_in_transaction: client.transaction.is_some()
                || (id == self.cx.client_id() && self.cx.is_in_transaction()),
            reads_from_replicas: client.reads_from_replicas,
            is_monitor: client.is_monitor,
            is_authenticated: self.acl.is_authenticated(client),
            is_internal: client.is_internal,
            is_unix: client.peer.is_unix(),
        }
    }

    /// Names the registered client `id`, as CLIENT SETNAME does.
    pub fn set_client_name(&mut self, id: ClientId, name: &[u8]) -> Result {
        self.sessions.clients[id].name = parse_printable_name(name, "Client names")?;
        Ok(())
    }

    /// Publishes `message` without replicating it, and returns the number of local receivers.
    pub fn publish_for_module(&mut self, is_sharded: bool, channel: &[u8], message: &[u8]) -> usize {
        if self.cx.is_replaying() {
            return 0;
        }
        let kind = if is_sharded { SubscriptionKind::Shard } else { SubscriptionKind::Channel };
        let receiver_count =
            self.sessions.subscribers.publish(kind, channel, message, &mut self.sessions.clients);
        let is_broadcast = self.router.is_some() && !self.cx.is_from_master();
        if let Some(listener) = self.host.listener().filter(|_| is_broadcast) {
            listener.on_publish(self, is_sharded, channel, message);
        }
        receiver_count
    }
}
