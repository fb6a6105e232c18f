//! Connections beyond `maxclients`, which are reserved for replicas, sentinels and operators.
//!
//! Such a connection is pending until its first requests identify it. Any other request, or a timeout,
//! gets Redis's error. A pending client is never unrestricted, so other clients pay for no extra check.

use std::collections::VecDeque;

use kvd_resp::{Args, Reply};

use crate::dispatch::table::CommandId;
use crate::session::manager::SessionManager;
use crate::{ClientId, ClientKind, Error, Result};

/// Redis's reply to a connection beyond `maxclients`.
pub const MAX_CLIENTS_ERROR: &str = "ERR max number of clients reached";
/// `CLIENT SETNAME` with this name identifies an operator.
pub const OPERATOR_CLIENT_NAME: &str = "kvd-operator";

const MAX_PENDING_COUNT: usize = 128;
const MAX_RESERVED_COUNT: usize = 128;
const FIRST_REQUEST_TIMEOUT_MILLIS: u64 = 500;
/// Allows for the round trips of a login.
const IDENTIFICATION_TIMEOUT_MILLIS: u64 = 3000;
/// Bounds the output of a pending connection.
const MAX_PENDING_CHECK_COUNT: u8 = 32;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum ConnectionSlot {
    /// It counts towards `maxclients`.
    #[default]
    Regular,
    Pending {
        check_count: u8,
        is_identified: bool,
    },
    Reserved,
    /// It is being closed.
    Rejected,
}

impl ConnectionSlot {
    pub fn is_admitted(self) -> bool {
        matches!(self, Self::Regular | Self::Reserved)
    }
}

#[derive(Default)]
pub(crate) struct ReservedPool {
    /// The oldest is first.
    pending: VecDeque<ClientId>,
    reserved: Vec<ClientId>,
    /// The clients whose slot is not [`ConnectionSlot::Regular`].
    client_count: usize,
}

impl ReservedPool {
    /// Call it when a client leaves `slot`.
    pub fn release(&mut self, id: ClientId, slot: ConnectionSlot) {
        if slot != ConnectionSlot::Regular {
            self.client_count -= 1;
            self.pending.retain(|&other_id| other_id != id);
            self.reserved.retain(|&other_id| other_id != id);
        }
    }
}

impl SessionManager<'_> {
    pub(crate) fn is_at_maxclients(&self) -> bool {
        self.sessions.clients.len() - self.sessions.clients.reserved_pool.client_count
            >= self.cx.settings.maxclients
    }

    /// How many sockets the limit on open files allows beyond `maxclients`.
    fn count_extra_sockets(&self) -> usize {
        self.platform.process.get_socket_limit().saturating_sub(self.cx.settings.maxclients)
    }

    fn set_slot(&mut self, id: ClientId, slot: ConnectionSlot) {
        let client = &mut self.sessions.clients[id];
        let old_slot = std::mem::replace(&mut client.slot, slot);
        client.update_unrestricted();
        let pool = &mut self.sessions.clients.reserved_pool;
        pool.release(id, old_slot);
        pool.client_count += usize::from(slot != ConnectionSlot::Regular);
        match slot {
            ConnectionSlot::Pending { .. } => pool.pending.push_back(id),
            ConnectionSlot::Reserved => pool.reserved.push(id),
            ConnectionSlot::Regular | ConnectionSlot::Rejected => {}
        }
        self.stats.connection_count += u64::from(slot.is_admitted());
        self.stats.rejected_connections += u64::from(slot == ConnectionSlot::Rejected);
    }

    /// Displaces the oldest pending connections, so that idle ones cannot exclude a new one.
    pub(crate) fn add_pending_client(&mut self, id: ClientId) {
        let socket_count =
            self.count_extra_sockets().saturating_sub(self.sessions.clients.reserved_pool.reserved.len());
        while self.sessions.clients.reserved_pool.pending.len()
            >= (socket_count / 2).clamp(1, MAX_PENDING_COUNT)
        {
            self.reject_pending_client(self.sessions.clients.reserved_pool.pending[0]);
        }
        self.set_slot(id, ConnectionSlot::Pending { check_count: 0, is_identified: false });
    }

    fn reject_pending_client(&mut self, id: ClientId) {
        self.set_slot(id, ConnectionSlot::Rejected);
        let mut reply = Reply::default();
        reply.write_error(MAX_CLIENTS_ERROR);
        self.sessions.clients[id].close_with_reply(reply.bytes);
    }

    pub(crate) fn expire_pending_clients(&mut self) {
        for id in self.sessions.clients.reserved_pool.pending.clone() {
            let timeout_millis = match self.sessions.clients[id].slot {
                ConnectionSlot::Pending { check_count: 0, .. } => FIRST_REQUEST_TIMEOUT_MILLIS,
                _ => IDENTIFICATION_TIMEOUT_MILLIS,
            };
            if !self.try_admit_client(id)
                && self.cx.db.now.abs_diff(self.sessions.clients[id].connected_at) > timeout_millis
            {
                self.reject_pending_client(id);
            }
        }
    }

    /// Gives a pending client a regular slot that has become free, or else a reserved one if it qualifies.
    fn try_admit_client(&mut self, id: ClientId) -> bool {
        let client = &self.sessions.clients[id];
        let is_eligible = matches!(client.slot, ConnectionSlot::Pending { is_identified: true, .. })
            && self.acl.is_authenticated(client);
        if !self.is_at_maxclients() {
            self.set_slot(id, ConnectionSlot::Regular);
        } else if is_eligible && self.free_reserved_slot() {
            self.set_slot(id, ConnectionSlot::Reserved);
        }
        self.sessions.clients[id].slot.is_admitted()
    }

    /// If the reserve is full, closes its least recently used connection that is not a replication or
    /// control link. Returns whether a slot is free.
    fn free_reserved_slot(&mut self) -> bool {
        let reserved = &self.sessions.clients.reserved_pool.reserved;
        if reserved.len() < (self.count_extra_sockets() / 4 * 3).clamp(1, MAX_RESERVED_COUNT) {
            return true;
        }
        let candidates =
            reserved.iter().copied().filter(|&id| self.sessions.clients[id].kind == ClientKind::Normal);
        let Some(id) = candidates.min_by_key(|&id| self.sessions.clients[id].last_active_at) else {
            return false;
        };
        tracing::warn!(
            "closing idle connection {}: maxclients ({}) is reached, and all {} reserved connections are in use",
            self.sessions.clients[id].peer.address,
            self.cx.settings.maxclients,
            reserved.len()
        );
        self.sessions.clients.reserved_pool.reserved.retain(|&other_id| other_id != id);
        self.sessions.close_client(self.cx, id);
        true
    }

    /// Fails, and closes the connection, if the running client is pending and may not make this request.
    pub(crate) fn check_slot(&mut self, command: Option<CommandId>, args: Args) -> Result {
        let id = self.cx.client_id();
        if let ConnectionSlot::Pending { check_count, is_identified } = self.sessions.clients[id].slot {
            let name =
                command.map_or(&args[0], |command| self.table.entry(command).canonical_name().as_bytes());
            let is_auth = name.eq_ignore_ascii_case(b"auth");
            let is_identified = is_identified || is_identifying_request(name, args);
            self.sessions.clients[id].slot =
                ConnectionSlot::Pending { check_count: check_count + 1, is_identified };
            let can_continue =
                is_auth || (is_identified && !self.acl.is_authenticated(&self.sessions.clients[id]));
            if !self.try_admit_client(id) && !(can_continue && check_count < MAX_PENDING_CHECK_COUNT) {
                self.set_slot(id, ConnectionSlot::Rejected);
                self.cx.close_after_reply();
            }
        }
        if self.sessions.clients[id].slot == ConnectionSlot::Rejected {
            Err(Error::new(MAX_CLIENTS_ERROR))
        } else {
            Ok(())
        }
    }
}

/// Whether this is how a replica, a sentinel or an operator starts. `name` is the canonical name.
fn is_identifying_request(name: &[u8], args: Args) -> bool {
    let has_subcommand = |expected: &[u8]| args.get(1).is_some_and(|arg| arg.eq_ignore_ascii_case(expected));
    match &name.to_ascii_lowercase()[..] {
        b"replconf" | b"psync" | b"sync" => true,
        b"group" => has_subcommand(b"link"),
        b"client" if has_subcommand(b"setname") => args
            .get(2)
            .is_some_and(|name| name == OPERATOR_CLIENT_NAME.as_bytes() || is_sentinel_link_name(name)),
        _ => false,
    }
}

/// `sentinel-ID-PURPOSE`, as both kvsentinel and Redis Sentinel name their connections.
fn is_sentinel_link_name(name: &[u8]) -> bool {
    name.strip_prefix(b"sentinel-").is_some_and(|suffix| suffix.contains(&b'-'))
}
