//! The lifecycle of connections: registration, changes of user or kind, and closing.

use std::sync::Arc;

use super::Sessions;
use crate::acl::Acl;
use crate::dispatch::context::Context;
use crate::stats::Stats;
use crate::{Client, ClientId, ClientKind, CommandTable, EngineMode, Error, PeerInfo, Pipeline, Platform};

const PROTECTED_MODE_ERROR: Error = Error::new(
    "DENIED This server is in protected mode: it has no password, so it accepts only loopback \
     connections. Set requirepass, or if the network is trusted, set protected-mode to no.",
);

/// Operations on connections. [`crate::Engine::sessions`] borrows it from the engine.
pub struct SessionManager<'a> {
    pub(crate) sessions: &'a mut Sessions,
    pub(crate) cx: &'a mut Context,
    pub(crate) stats: &'a mut Stats,
    pub(crate) acl: &'a Acl,
    pub(crate) table: &'a Arc<CommandTable>,
    pub(crate) platform: &'a Platform,
}

impl SessionManager<'_> {
    /// Registers a connection, or returns the error to send before closing it.
    pub fn register_client(
        &mut self,
        peer: PeerInfo,
        kind: ClientKind,
    ) -> Result<(ClientId, Pipeline), Error> {
        if kind == ClientKind::Normal {
            self.check_protected_mode(&peer)?;
        }
        let id = self.add_client(peer, kind);
        let mut pipeline = Pipeline::new();
        pipeline.update_table(self.table);
        self.sessions.clients[id].update_pipeline_limits(self.acl, &self.cx.settings, &mut pipeline);
        Ok((id, pipeline))
    }

    pub(crate) fn add_client(&mut self, peer: PeerInfo, kind: ClientKind) -> ClientId {
        let is_pending = kind == ClientKind::Normal && self.is_at_maxclients();
        let now = self.platform.clock.unix_millis();
        let mut client = Client { peer, kind, connected_at: now, last_active_at: now, ..Client::default() };
        self.acl.reset_authentication(&mut client);
        self.acl.authenticate_by_certificate(&mut client);
        let id = self.sessions.clients.add(client);
        if is_pending {
            self.add_pending_client(id);
        } else {
            self.stats.connection_count += 1;
        }
        id
    }

    pub(crate) fn check_protected_mode(&mut self, peer: &PeerInfo) -> Result<(), Error> {
        if !peer.is_local && self.is_protected() {
            self.stats.rejected_connections += 1;
            return Err(PROTECTED_MODE_ERROR);
        }
        Ok(())
    }

    /// Whether protected mode applies. Sentinels rarely have a password, so an explicit `bind` exempts them.
    fn is_protected(&self) -> bool {
        let settings = &self.cx.settings;
        settings.protected_mode
            && self.acl.users.is_passwordless()
            && !(self.table.mode == EngineMode::Sentinel && settings.bind.is_explicit)
    }

    /// Removes a client whose connection has ended.
    pub fn unregister_client(&mut self, id: ClientId) {
        self.sessions.remove_waiter(&mut self.cx.db, id);
        self.sessions.reset_session(&mut self.cx.db, id);
        self.sessions.clients.remove(id);
    }

    /// Closes the connections that satisfy `predicate`, and returns their number. The running command's
    /// connection gets its reply first.
    pub fn close_clients(&mut self, predicate: impl Fn(&Client) -> bool) -> usize {
        let client_ids = self.sessions.clients.collect_ids(predicate);
        client_ids.iter().for_each(|&id| self.sessions.close_client(self.cx, id));
        client_ids.len()
    }

    /// Turns the running client into a replication or control link.
    pub fn set_client_kind(&mut self, kind: ClientKind) {
        let id = self.cx.client_id();
        self.sessions.reset_session(&mut self.cx.db, id);
        self.sessions.clients[id].kind = kind;
        self.cx.set_client_kind(kind);
    }

    /// Gives each client the current version of its user. A client is closed if its user was deleted or has
    /// lost the permission for one of its subscriptions.
    pub(crate) fn apply_users(&mut self) {
        for id in self.sessions.clients.collect_ids(|_| true) {
            if !self.acl.refresh_user(self.table, &mut self.sessions.clients[id]) {
                self.sessions.close_client(self.cx, id);
            }
        }
    }

    /// Sends each subscriber of `channel` the message that `get_message` returns for its connection.
    pub fn publish_per_connection(&mut self, channel: &[u8], get_message: impl Fn(&PeerInfo) -> String) {
        self.sessions.subscribers.publish_per_connection(channel, get_message, &mut self.sessions.clients);
    }
}
