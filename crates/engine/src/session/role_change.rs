//! Closes connections when the server's role changes. That is the one signal on which all client libraries
//! rediscover the master.

use super::manager::SessionManager;
use crate::{Client, ClientKind, VisibleRole};

/// How long after requesting a role change a connection is exempt from being closed by one.
const REQUEST_TIMEOUT_MS: u64 = 10_000;
/// A connection that is younger than this may be about to send PSYNC or GROUP LINK.
const HANDSHAKE_TIMEOUT_MS: u64 = 1000;

/// The connection that last requested a role change.
#[derive(Debug, Clone, Copy)]
pub(super) struct RoleRequest {
    client_number: u64,
    expires_at: u64,
}

/// Redis Sentinel, Valkey Sentinel and kvsentinel all name their connections this way.
fn is_sentinel(client: &Client) -> bool {
    client.name.starts_with("sentinel-")
        && (client.name.ends_with("-cmd") || client.name.ends_with("-pubsub"))
}

impl SessionManager<'_> {
    /// Keeps the running client's connection open through the role change that it requests.
    pub fn record_role_request(&mut self) {
        let client_number = self.sessions.clients[self.cx.client_id()].number;
        let expires_at = self.cx.db.now + REQUEST_TIMEOUT_MS;
        self.sessions.role_request = Some(RoleRequest { client_number, expires_at });
    }

    /// Closes normal and pub/sub connections, because the server now has `role`.
    ///
    /// A server that starts to serve keeps the connections that a failover depends on: those of sentinels, and
    /// on a new master those of replicas that are still in their handshake.
    pub(crate) fn close_clients_for_role(&mut self, role: VisibleRole) {
        // A cluster's clients are redirected instead. A server that stops serving may miss writes to cached keys.
        if self.cx.settings.cluster_enabled {
            if role == VisibleRole::Unavailable {
                self.close_module_waits(None);
                self.sessions.clients.are_messages_data_independent = true;
                self.sessions.invalidate_tracked_keys();
                self.sessions.clients.are_messages_data_independent = false;
            }
            return;
        }
        if role == VisibleRole::Unavailable {
            self.fail_module_waits();
        }
        let now = self.platform.clock.unix_millis();
        let caller = self.cx.is_in_command().then(|| self.sessions.clients[self.cx.client_id()].number);
        let role_request = self.sessions.role_request.filter(|request| now < request.expires_at);
        let table = self.table;
        let is_requester = |client: &Client| {
            let is_idle = client.wait_state.is_none() && !client.is_subscribed();
            Some(client.number) == caller
                || is_idle && role_request.is_some_and(|request| request.client_number == client.number)
        };
        let is_in_handshake = |client: &Client| {
            let command = client.last_command.map(|id| &*table.entry(id).full_name);
            matches!(command, None | Some("auth" | "replconf"))
                && now < client.connected_at + HANDSHAKE_TIMEOUT_MS
        };
        let is_required_for_failover = |client: &Client| match role {
            VisibleRole::Master => is_sentinel(client) || is_in_handshake(client),
            VisibleRole::Replica => is_sentinel(client),
            VisibleRole::Unavailable => false,
        };
        self.close_clients(|client| {
            client.kind == ClientKind::Normal && !is_requester(client) && !is_required_for_failover(client)
        });
    }
}
