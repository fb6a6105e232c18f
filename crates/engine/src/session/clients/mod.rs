//! The engine's state for each connection.

mod eviction;
mod info;
pub(crate) mod limits;
mod mailbox;
pub(crate) mod slots;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::{Index, IndexMut};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use kvd_config::Settings;
use kvd_resp::Reply;
use slab::Slab;

use crate::CommitDependency;
use crate::Context;
use crate::acl::User;
use crate::commands::Fieldsets;
use crate::db::WatchedKeys;
use crate::dispatch::table::CommandId;
use crate::session::blocking::WaitState;
use crate::session::tracking::TrackingOptions;
use crate::session::transaction::Transaction;
use eviction::EvictionTrigger;
pub use mailbox::{Mailbox, MailboxUpdate, TrafficCounters};
use slots::{ConnectionSlot, ReservedPool};

/// A client's handle. It is valid until the client disconnects, and is then reused.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ClientId(usize);

/// The endpoints of a connection, as CLIENT LIST prints them.
#[derive(Debug, Clone, Default)]
pub struct PeerInfo {
    /// The remote address, as `host:port`.
    pub address: String,
    /// The local address, as `host:port`.
    pub local_address: String,
    /// The socket's file descriptor.
    pub file_descriptor: i32,
    /// Whether the connection is on loopback or a Unix socket.
    pub is_local: bool,
    /// Whether the connection uses TLS.
    pub is_tls: bool,
    /// The user names in the client's verified TLS certificate.
    pub certificate_user_names: Vec<String>,
    /// The client's verified TLS certificate, as DER.
    pub certificate: Option<Box<[u8]>>,
}

impl PeerInfo {
    /// A Unix socket's address is its path and the port 0.
    pub(crate) fn is_unix(&self) -> bool {
        self.address.ends_with(":0")
    }

    /// Returns the remote IP address of a TCP connection, without brackets.
    pub(crate) fn get_ip(&self) -> Option<&str> {
        let (host, _) = self.address.rsplit_once(':').filter(|_| !self.is_unix())?;
        Some(host.trim_matches(['[', ']']))
    }
}

/// What is at the other end of a connection.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum ClientKind {
    /// An application or an operator.
    #[default]
    Normal,
    /// This server's master. Its commands bypass admission and get no replies.
    Master,
    /// A replica, after PSYNC or SYNC.
    Replica,
    /// A control link of the failover protocol, from a sentinel or a replica.
    Control,
}

/// The state of CLIENT REPLY.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum ReplyMode {
    #[default]
    On,
    Off,
    /// The number of further commands whose replies are discarded.
    Skip(u8),
}

/// The options that a replica has sent with REPLCONF before PSYNC.
#[derive(Debug, Clone, Default)]
pub struct ReplicaHandshake {
    /// `ip-address`: the host that it announces.
    pub host: Option<String>,
    /// `listening-port`.
    pub port: u16,
    /// `capa eof`: it can detect the end of a snapshot by a marker.
    pub supports_eof_marker: bool,
    /// The run id, which only a kvd replica sends.
    pub run_id: Option<Vec<u8>>,
    /// The shard id, which only a kvd replica in cluster mode sends.
    pub shard_id: Option<Vec<u8>>,
    /// `version`: the major and minor version of Valkey that it is, or that a kvd replica claims.
    pub valkey_version: Option<(u32, u32)>,
    /// `rdb-only`: it requests a snapshot without the stream.
    pub is_rdb_only: bool,
    /// `rdb-filter-only`: set if it requests no keys, to whether it requests functions.
    pub functions_only_filter: Option<bool>,
    /// `kvd-branch-points`: the replication id in the reply.
    pub reported_replication_id: Option<String>,
}

/// Ends a wait with the given error, or with its timeout reply for `None`. Returns false if the wait had
/// already ended.
type UnblockCallback = Box<dyn FnOnce(Option<crate::Error>) -> bool + Send>;

/// The engine's state for one connection.
#[derive(Default)]
pub struct Client {
    /// The value of CLIENT ID. It is never reused.
    pub number: u64,
    /// The connection's endpoints.
    pub peer: PeerInfo,
    /// Change it with [`crate::SessionManager::set_client_kind`].
    pub kind: ClientKind,
    /// Shared with the connection's task.
    pub mailbox: Arc<Mailbox>,
    /// The index of the selected database.
    pub db: usize,
    /// The stream offset after this client's last write.
    pub write_offset: u64,
    /// The options received with REPLCONF.
    pub handshake: ReplicaHandshake,
    /// Set by a daemon's blocking command, for CLIENT UNBLOCK.
    pub unblock: Option<UnblockCallback>,
    /// Messages that are not yet posted to the mailbox. Its protocol version is the client's.
    pub(crate) outbox: Reply,
    pub(crate) outbox_depends_on_data: bool,
    pub(crate) is_queued_for_delivery: bool,
    /// Output was dropped because of the output limit, so the connection must be closed.
    pub(crate) has_output_overflow: bool,
    pub(crate) is_resumed: bool,
    pub(crate) is_closed: bool,
    pub(crate) slot: ConnectionSlot,
    pub(crate) is_authenticated: bool,
    /// It is admitted and authenticated, as a user with all permissions.
    pub(crate) is_unrestricted: bool,
    /// `None` for a master's link.
    pub(crate) user: Option<Arc<User>>,
    /// Set if a module has authenticated it, and has asked to be notified when that ends.
    pub(crate) authentication_guard: Option<crate::AuthenticationGuard>,
    /// It runs a module's code, has no connection, and is neither listed nor counted.
    pub(crate) is_internal: bool,
    pub(crate) is_monitor: bool,
    pub(crate) is_no_evict: bool,
    pub(crate) is_no_touch: bool,
    /// It has sent CLIENT IMPORT-SOURCE ON.
    pub(crate) is_import_source: bool,
    /// It has sent READONLY.
    pub(crate) reads_from_replicas: bool,
    /// It has sent CLIENT CAPA redirect.
    pub(crate) supports_redirect: bool,
    pub(crate) reply_mode: ReplyMode,
    pub(crate) name: String,
    pub(crate) library_name: String,
    pub(crate) library_version: String,
    pub(crate) connected_at: u64,
    pub(crate) last_active_at: u64,
    /// The bytes that the socket had read and written at `last_traffic_at`.
    pub(crate) last_traffic_bytes: u64,
    /// The time of the last tick at which the connection was not idle.
    pub(crate) last_traffic_at: u64,
    pub(crate) over_soft_limit_since: Option<u64>,
    pub(crate) last_command: Option<CommandId>,
    pub(crate) command_count: u64,
    /// The length of the read buffer at the last run.
    pub(crate) input_len: usize,
    /// The capacity of the read buffer at the last run.
    pub(crate) input_capacity: usize,
    pub(crate) transaction: Option<Transaction>,
    pub(crate) watched: WatchedKeys,
    /// Defined by HIMPORT PREPARE.
    pub(crate) fieldsets: Option<Box<Fieldsets>>,
    /// Indexed by [`crate::session::pubsub::SubscriptionKind`].
    pub(crate) subscriptions: [BTreeSet<Vec<u8>>; 3],
    /// The estimated memory of `subscriptions`.
    pub(crate) subscription_bytes: usize,
    pub(crate) wait_state: Option<WaitState>,
    pub(crate) tracking: Option<TrackingOptions>,
}

impl Client {
    /// The value of CLIENT SETNAME, or an empty string.
    pub fn name(&self) -> &str {
        &self.name
    }

    fn is_listed(&self) -> bool {
        !self.is_closed && !self.is_internal && self.slot.is_admitted()
    }

    #[inline]
    pub(crate) fn is_subscribed(&self) -> bool {
        self.subscriptions.iter().any(|names| !names.is_empty())
    }

    /// Whether the running command's reply is sent.
    pub(crate) fn expects_reply(&self) -> bool {
        self.reply_mode == ReplyMode::On
    }

    pub(crate) fn is_waiting(&self) -> bool {
        self.wait_state.is_some() || self.mailbox.has_task()
    }

    /// Called on every tick. A client that is blocked, sending a large request or reading a large reply is
    /// not idle.
    fn sample_traffic(&mut self, now: u64) {
        let TrafficCounters { bytes_read, bytes_written } = &self.mailbox.traffic;
        let traffic_bytes = bytes_read.load(Relaxed) + bytes_written.load(Relaxed);
        if traffic_bytes != self.last_traffic_bytes
            || self.is_monitor
            || self.is_subscribed()
            || self.is_waiting()
        {
            self.last_traffic_bytes = traffic_bytes;
            self.last_traffic_at = now;
        }
    }

    pub(crate) fn get_last_activity_time(&self) -> u64 {
        self.last_active_at.max(self.last_traffic_at)
    }

    /// Returns the CLIENT ID that receives its invalidations: 0 for itself, and -1 without tracking.
    pub(crate) fn get_tracking_redirect(&self) -> i64 {
        self.tracking.as_ref().map_or(-1, |options| options.redirect.unwrap_or(0) as i64)
    }

    /// Returns the memory that closing the connection would free.
    pub(crate) fn estimate_memory(&self) -> usize {
        let prefixes = self.tracking.iter().flat_map(|options| &options.prefixes);
        size_of::<Self>()
            + self.mailbox.get_input_bytes()
            + self.mailbox.count_pending_bytes()
            + self.name.len()
            + self.library_name.len()
            + self.library_version.len()
            + self.subscription_bytes
            + self.watched.estimate_bytes()
            + prefixes.map(|prefix| estimate_indexed_name_bytes(prefix)).sum::<usize>()
            + self.fieldsets.as_deref().map_or(0, Fieldsets::estimate_bytes)
            + self.transaction.as_ref().map_or(0, Transaction::estimate_bytes)
            + self.wait_state.as_ref().map_or(0, WaitState::estimate_bytes)
    }

    /// Requests that the connection close and discard its unsent output.
    pub(crate) fn close(&mut self) {
        self.close_with_reply(Vec::new());
    }

    /// Like [`Self::close`], but a non-empty `final_reply` is sent after the earlier replies.
    pub(crate) fn close_with_reply(&mut self, final_reply: Vec<u8>) {
        self.is_closed = true;
        self.outbox.bytes = Vec::new();
        self.mailbox.post_update(|update| {
            update.is_closed = true;
            update.bytes = final_reply;
        });
    }
}

/// Estimates the memory of a channel, key or prefix that is stored in a client and in an index of clients.
pub(crate) fn estimate_indexed_name_bytes(name: &[u8]) -> usize {
    const OVERHEAD_BYTES: usize = 128;
    2 * name.len() + OVERHEAD_BYTES
}

/// All connected clients, and the delivery of their messages.
#[derive(Default)]
pub(crate) struct Clients {
    slab: Slab<Client>,
    by_number: BTreeMap<u64, ClientId>,
    last_number: u64,
    internal_count: usize,
    idle_internal_ids: Vec<ClientId>,
    reserved_pool: ReservedPool,
    /// The clients whose outbox must be posted to the mailbox.
    pending_delivery_ids: Vec<ClientId>,
    /// The hard limit of `client-output-buffer-limit pubsub`, or 0 for none.
    pubsub_hard_limit: u64,
    /// Set while writing messages that need not wait at the commit barrier.
    pub are_messages_data_independent: bool,
    pub eviction_trigger: EvictionTrigger,
}

impl Clients {
    pub fn add(&mut self, client: Client) -> ClientId {
        self.last_number += 1;
        let id = ClientId(self.slab.insert(Client { number: self.last_number, ..client }));
        self.by_number.insert(self.last_number, id);
        id
    }

    pub fn remove(&mut self, id: ClientId) -> Client {
        self.pending_delivery_ids.retain(|&other_id| other_id != id);
        self.reserved_pool.release(id, self.slab[id.0].slot);
        let client = self.slab.remove(id.0);
        if client.is_internal {
            self.internal_count -= 1;
        } else {
            self.by_number.remove(&client.number);
        }
        client
    }

    /// Returns an idle internal client, which has all permissions. Pass it to [`Self::release_internal`], or
    /// unregister it if it may have session state.
    pub fn acquire_internal(&mut self, now: u64) -> ClientId {
        self.idle_internal_ids.pop().unwrap_or_else(|| {
            self.last_number += 1;
            self.internal_count += 1;
            ClientId(self.slab.insert(Client {
                number: self.last_number,
                peer: PeerInfo { file_descriptor: -1, ..PeerInfo::default() },
                connected_at: now,
                last_active_at: now,
                is_internal: true,
                is_authenticated: true,
                is_unrestricted: true,
                ..Client::default()
            }))
        })
    }

    /// Keeps the internal client `id` for reuse.
    pub fn release_internal(&mut self, id: ClientId) {
        let client = &mut self[id];
        client.user = None;
        client.is_unrestricted = true;
        client.reads_from_replicas = false;
        client.last_command = None;
        self.idle_internal_ids.push(id);
    }

    pub fn len(&self) -> usize {
        self.slab.len() - self.internal_count
    }

    pub fn find_by_number(&self, number: u64) -> Option<ClientId> {
        self.find_including_closed(number).filter(|&id| !self[id].is_closed)
    }

    pub fn find_including_closed(&self, number: u64) -> Option<ClientId> {
        self.by_number.get(&number).copied()
    }

    /// Yields the clients in connection order, without those that are closing or not yet admitted.
    pub fn iter(&self) -> impl Iterator<Item = (ClientId, &Client)> {
        self.by_number.values().map(|&id| (id, &self[id])).filter(|(_, client)| client.is_listed())
    }

    /// Yields the clients of [`Self::iter`] in any order, which is faster.
    pub fn iter_unordered(&self) -> impl Iterator<Item = &Client> {
        self.slab.iter().map(|(_, client)| client).filter(|client| client.is_listed())
    }

    /// Returns the ids of the clients of [`Self::iter`] that satisfy `predicate`.
    pub fn collect_ids(&self, predicate: impl Fn(&Client) -> bool) -> Vec<ClientId> {
        self.iter().filter(|(_, client)| predicate(client)).map(|(id, _)| id).collect()
    }

    pub fn apply_settings(&mut self, settings: &Settings) {
        self.pubsub_hard_limit = settings.client_output_buffer_limit.pubsub.hard_bytes;
        self.eviction_trigger.apply_settings(settings);
    }

    /// Records that a key that client `id` watches was modified.
    pub fn mark_dirty(&mut self, id: ClientId) {
        self[id].watched.is_dirty = true;
    }

    /// Moves the running client's messages to its output, so that they stay in order with its replies.
    #[inline]
    pub fn drain_outbox(&mut self, cx: &mut Context) {
        if self.has_pending_deliveries() {
            let client = &mut self[cx.client_id()];
            if std::mem::take(&mut client.outbox_depends_on_data) && !client.outbox.bytes.is_empty() {
                cx.db.pending_writes.depend_on_stream();
            }
            cx.reply.bytes.append(&mut client.outbox.bytes);
        }
    }

    pub fn sample_traffic(&mut self, now: u64) {
        self.slab.iter_mut().for_each(|(_, client)| client.sample_traffic(now));
    }

    /// Returns the buffer for messages to client `id`. They follow the reply to the running command.
    #[inline]
    pub fn get_outbox(&mut self, id: ClientId) -> &mut Reply {
        let client = &mut self.slab[id.0];
        client.outbox_depends_on_data |= !self.are_messages_data_independent;
        if !std::mem::replace(&mut client.is_queued_for_delivery, true) {
            self.pending_delivery_ids.push(id);
        }
        &mut client.outbox
    }

    /// Like [`Self::get_outbox`], for a subscriber or monitor. Returns `None` once the outbox alone exceeds
    /// the hard limit.
    #[inline]
    pub fn get_subscriber_outbox(&mut self, id: ClientId) -> Option<&mut Reply> {
        let client = &mut self.slab[id.0];
        client.has_output_overflow |= self.pubsub_hard_limit > 0
            && limits::subtract_exempt_bytes(client.outbox.bytes.len()) > self.pubsub_hard_limit;
        (!client.has_output_overflow).then(|| self.get_outbox(id))
    }

    /// Lets a blocked or paused connection continue.
    pub fn resume(&mut self, id: ClientId) {
        self.get_outbox(id);
        self[id].is_resumed = true;
    }

    #[inline]
    pub fn has_pending_deliveries(&self) -> bool {
        !self.pending_delivery_ids.is_empty()
    }

    /// Posts every outbox to its mailbox. Returns how many clients were closed for exceeding their output
    /// limit.
    pub fn deliver_messages(&mut self, dependency: CommitDependency, settings: &Settings, now: u64) -> u64 {
        let mut closed_count = 0;
        for id in self.pending_delivery_ids.drain(..) {
            let client = &mut self.slab[id.0];
            client.is_queued_for_delivery = false;
            closed_count += u64::from(client.enforce_output_limit(settings, client.outbox.bytes.len(), now));
            let mut bytes = std::mem::take(&mut client.outbox.bytes);
            self.eviction_trigger.add_traffic(bytes.len());
            let is_resumed = std::mem::take(&mut client.is_resumed);
            let depends_on_data = std::mem::take(&mut client.outbox_depends_on_data) && !bytes.is_empty();
            if !client.is_closed && (is_resumed || !bytes.is_empty()) {
                client.mailbox.post_update(|update| {
                    if update.bytes.is_empty() {
                        update.bytes = bytes
                    } else {
                        update.bytes.append(&mut bytes)
                    }
                    update.dependency = update.dependency.max(dependency.filter(|_| depends_on_data));
                    update.is_resumed |= is_resumed;
                });
            }
        }
        closed_count
    }
}

impl Index<ClientId> for Clients {
    type Output = Client;

    #[inline]
    fn index(&self, id: ClientId) -> &Client {
        &self.slab[id.0]
    }
}

impl IndexMut<ClientId> for Clients {
    #[inline]
    fn index_mut(&mut self, id: ClientId) -> &mut Client {
        &mut self.slab[id.0]
    }
}
