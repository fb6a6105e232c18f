//! Replication on Redis's wire protocol.
//!
//! The engine appends to one backlog. A task for each replica ([`sender`]) sends from it and takes
//! acknowledgements without ever waiting for the engine. On a replica, a thread ([`receiver`]) reads
//! the master's stream and passes the same bytes on. It may run ahead of the engine ([`apply`]).

mod apply;
mod asynchronous;
mod batching;
mod catch_up_limit;
mod commands;
mod data_position;
mod delay;
mod error;
mod flow_control;
mod full_sync;
mod handshake;
mod history;
mod hooks;
mod info;
mod master_usage;
mod receiver;
mod replica_format;
mod rewind;
mod roles;
mod sender;
mod stream_cursor;
mod stream_receiver;
mod stream_source;
mod unit_splitter;
mod wait;

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use kvd_config::{BufferLimit, Endpoint, Settings};
use kvd_engine::{ClientKind, Engine, Role, StreamApplier, StreamMode};
use kvd_failover::RunId;
use kvd_runtime::{CommitBarrier, CommitLimit, StartError};
use kvd_storage::backlog::Backlog;
use parking_lot::Mutex;
use tokio::sync::{Notify, watch};

use self::asynchronous::{LagMeter, ReplicaMode};
pub use self::catch_up_limit::CatchUpLimit;
pub use self::commands::COMMANDS;
pub use self::data_position::DataPosition;
pub use self::delay::COMMANDS as DELAY_COMMANDS;
use self::delay::Delay;
pub use self::handshake::get_announced_port;
use self::history::History;
pub use self::history::Position;
pub use self::hooks::{FailoverHooks, ReplicaAdmission, ReplicaLink};
pub use self::replica_format::ReplicaFormat;
pub use self::rewind::TAIL_AUX_FIELD;
pub use self::stream_cursor::{CursorOverrun, StreamCursor};
use crate::Server;
use crate::aof::{Aof, StreamBytes};

/// The capacity that the engine's stream buffer keeps between appends.
const MAX_RETAINED_CAPACITY: usize = 256 * 1024;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum ReplicaPhase {
    WaitingForSnapshot,
    Syncing,
    Online,
}

/// A master's state for one connected replica.
struct Replica {
    host: String,
    port: u16,
    format: ReplicaFormat,
    mode: ReplicaMode,
    /// `None` unless it is a kvd.
    run_id: Option<RunId>,
    /// The log has reported that it cannot hold the data.
    is_reported_incompatible: bool,
    phase: ReplicaPhase,
    /// False for a client that takes only a snapshot, such as a backup.
    has_stream: bool,
    /// The offset of the next byte to send. `source` keeps all bytes from here on.
    sent_offset: Option<u64>,
    source: stream_source::StreamSource,
    /// `None` until it has loaded its snapshot.
    acknowledged_offset: Option<u64>,
    /// How far it has synced its AOF, for WAITAOF.
    synced_offset: Option<u64>,
    last_received_at: Instant,
    flow_control: flow_control::FlowControl,
    /// Wakes its sender: there is more to send, or it was dropped.
    wakeup: Arc<Notify>,
}

impl Replica {
    fn get_endpoint(&self) -> Endpoint {
        Endpoint { host: self.host.clone(), port: self.port }
    }
}

/// The state of a replica's link, as ROLE names it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum LinkState {
    Connect,
    Connecting,
    Sync,
    Connected,
}

/// A replica's state for its link to the master.
struct Upstream {
    state: LinkState,
    last_received_at: Instant,
    /// `None` if it has never been up.
    down_since: Option<Instant>,
    /// The applied offset, while the backlog reaches further.
    unapplied_from: Option<u64>,
    acks_every_batch: bool,
    /// Why replication has halted.
    halt_reason: Option<String>,
    /// The full sync that ends the halt needs no REPLICAOF.
    reconnects_after_halt: bool,
    /// The requests for a rewind since the link was last up.
    rewind_attempt_count: u32,
}

#[derive(Default)]
struct SyncCounts {
    full_syncs: u64,
    partial_syncs: u64,
    refused_partial_syncs: u64,
    served_rewinds: u64,
    /// As a replica.
    completed_rewinds: u64,
    rewound_bytes: u64,
}

struct ReplicationState {
    history: History,
    /// By client number.
    replicas: BTreeMap<u64, Replica>,
    upstream: Upstream,
    /// What this server's settings declare.
    declared_mode: ReplicaMode,
    lag_meter: LagMeter,
    /// Replicas have been asked to acknowledge up to the first offset, and to sync their AOFs up to the
    /// second.
    ack_requested_offsets: [u64; 2],
    sync_counts: SyncCounts,
    backlog_size: u64,
    buffer_limit: BufferLimit,
    timeout: Duration,
    /// The length of the last append.
    last_append_len: u64,
    /// While a replica is far behind, the stream may grow only up to here.
    write_limit: Option<u64>,
    /// This process has had a replica or a master. Until then only the AOF gets the stream, and the backlog
    /// is empty.
    is_shared: bool,
    /// Replicas may reconnect after a restart, so the backlog is kept even if `is_shared` is false.
    expects_replicas: bool,
    /// On a master or a former one: the offset after which the next master may lack the stream.
    tail_start: Option<u64>,
    retained_stream: Option<rewind::RetainedStream>,
    /// The id of each [`StreamCursor`], and the offset of the next byte that it reads.
    cursor_offsets: Vec<(u64, u64)>,
}

/// A server's replication state, as a master and as a replica.
pub struct Replication {
    state: Mutex<ReplicationState>,
    /// The master to follow. It changes only under the engine's lock.
    master: watch::Sender<Option<Endpoint>>,
    master_usage: master_usage::MasterUsage,
    /// Notified when a replica acknowledges or disconnects.
    replica_progress: Notify,
    /// Taken only under the engine's lock.
    applier: Mutex<StreamApplier>,
    hooks: OnceLock<Arc<dyn FailoverHooks>>,
    barrier: Arc<CommitBarrier>,
    aof: Arc<Aof>,
    stream_appended: Notify,
    throttle_started: Notify,
    unapplied_added: Notify,
    chunk_applied: Notify,
    retry_signal: Notify,
    ack_signal: Notify,
    mode_changed: Notify,
    pub delay: Delay,
}

pub fn start_replication(server: &Arc<Server>) -> Result<(), StartError> {
    // A long script in the stream calls `block_in_place`, which a current-thread runtime does not support.
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(1)
        .thread_name("replica-link")
        .enable_all()
        .build();
    let runtime = Box::leak(Box::new(runtime.map_err(|error| StartError::new("start threads", error))?));
    delay::start_delay(server, runtime.handle())?;
    tokio::spawn(asynchronous::run_lag_probes(server.clone()));
    runtime.spawn(receiver::run_replica_link(server.clone()));
    tokio::spawn(batching::run_batching(server.clone()));
    tokio::spawn(apply::run_catch_up(server.clone()));
    tokio::spawn(flow_control::run_flow_control(server.clone()));
    tokio::spawn(ping_replicas(server.clone()));
    Ok(())
}

/// Keeps idle links below the replicas' `repl-timeout`, expires the retained stream, and reports incompatible
/// replicas.
async fn ping_replicas(server: Arc<Server>) {
    for elapsed_seconds in 1..u64::MAX {
        tokio::time::sleep(Duration::from_secs(1)).await;
        let mut engine = server.daemon.engine.lock().await;
        server.expire_retained_stream(&engine);
        server.replication.report_incompatible_replicas(&engine);
        // During a pause the offset must not advance, so that replicas can reach it.
        let should_ping =
            elapsed_seconds % engine.settings().repl_ping_replica_period == 0 && !engine.is_paused();
        if should_ping
            && (server.dataset.has_archivers() || !server.replication.state.lock().replicas.is_empty())
        {
            engine.db_mut().stream_mut().append_control_command(&["PING"]);
        }
    }
}

impl Replication {
    pub fn new(engine: &mut Engine, barrier: Arc<CommitBarrier>, aof: Arc<Aof>) -> Self {
        let master = engine.settings().replicaof.clone();
        engine.set_role(if master.is_some() { Role::Replica { is_link_up: false } } else { Role::Master });
        let upstream = Upstream {
            state: LinkState::Connect,
            last_received_at: Instant::now(),
            down_since: None,
            unapplied_from: None,
            acks_every_batch: false,
            halt_reason: None,
            reconnects_after_halt: false,
            rewind_attempt_count: 0,
        };
        let state = ReplicationState {
            history: History::new(engine.generate_id(), None),
            replicas: BTreeMap::new(),
            upstream,
            declared_mode: ReplicaMode::from_settings(engine.settings()),
            lag_meter: LagMeter::default(),
            ack_requested_offsets: [0; 2],
            sync_counts: SyncCounts::default(),
            backlog_size: 0,
            buffer_limit: BufferLimit::default(),
            timeout: Duration::ZERO,
            last_append_len: 0,
            write_limit: None,
            is_shared: false,
            expects_replicas: false,
            tail_start: None,
            retained_stream: None,
            cursor_offsets: Vec::new(),
        };
        let replication = Self {
            state: state.into(),
            master: watch::Sender::new(master),
            master_usage: Default::default(),
            replica_progress: Notify::new(),
            applier: Mutex::default(),
            hooks: OnceLock::new(),
            barrier,
            aof,
            stream_appended: Notify::new(),
            throttle_started: Notify::new(),
            unapplied_added: Notify::new(),
            chunk_applied: Notify::new(),
            retry_signal: Notify::new(),
            ack_signal: Notify::new(),
            mode_changed: Notify::new(),
            delay: Delay::new(engine.settings()),
        };
        replication.apply_settings(engine.settings());
        replication
    }

    pub fn apply_settings(&self, settings: &Settings) {
        self.delay.apply_settings(settings);
        let mut state = self.state.lock();
        state.backlog_size = settings.repl_backlog_size as u64;
        state.buffer_limit = settings.client_output_buffer_limit.replica;
        state.timeout = Duration::from_secs(settings.repl_timeout);
        state.trim_backlog();
    }

    /// `repl-timeout`.
    pub fn get_timeout(&self) -> Duration {
        self.state.lock().timeout
    }

    /// Call it under the engine lock, whose release writes the AOF.
    pub fn append(&self, bytes: &mut Vec<u8>) {
        self.append_to(&mut self.state.lock(), bytes);
    }

    /// Appends `bytes` to the backlog and the AOF. Call [`Aof::write_appended`] once `state` is unlocked.
    fn append_to(&self, state: &mut ReplicationState, bytes: &mut Vec<u8>) {
        self.update_tail_start(state);
        let Some(backlog) = &mut state.history.backlog else {
            return bytes.clear();
        };
        let start_offset = backlog.end();
        state.last_append_len = bytes.len() as u64;
        let is_unapplied = state.upstream.unapplied_from.is_some();
        if bytes.len() > MAX_RETAINED_CAPACITY {
            backlog.append(bytes);
            let chunks = Vec::from_iter(backlog.read(start_offset).into_iter().flatten());
            self.aof.append(chunks.iter().map(StreamBytes::Shared), is_unapplied);
        } else {
            self.aof.append([StreamBytes::Copied(bytes)], is_unapplied);
        }
        state.is_shared |= !state.replicas.is_empty() || state.upstream.state == LinkState::Connected;
        if !state.is_shared && !state.expects_replicas && state.cursor_offsets.is_empty() {
            *backlog = Backlog::with_start_offset(start_offset + state.last_append_len);
            bytes.clear();
            bytes.shrink_to(MAX_RETAINED_CAPACITY);
            return;
        }
        backlog.append(bytes);
        for replica in state.replicas.values_mut().filter(|replica| replica.sent_offset == Some(start_offset))
        {
            replica.flow_control.last_progress_at = Instant::now();
        }
        self.update_flow_control(state);
        if state.replicas.is_empty() {
            return;
        }
        if state.upstream.state != LinkState::Connected
            && self.barrier.get_limit(CommitLimit::Members) != u64::MAX
        {
            self.aof.defer_write();
        }
        self.stream_appended.notify_one();
    }

    /// Returns the stream position of the engine's data, or `None` if no stream is recorded.
    pub fn get_position(&self, engine: &Engine) -> Option<Position> {
        let db = if engine.role() == Role::Master {
            engine.db().stream().selected_db().unwrap_or(0)
        } else {
            self.applier.lock().db
        };
        let state = self.state.lock();
        (state.history.backlog.is_some() && state.upstream.halt_reason.is_none()).then(|| Position {
            id: state.history.id.clone(),
            offset: engine.db().stream().offset(),
            db,
        })
    }

    /// Continues at the given position of another stream. Call it after the data has been replaced.
    pub fn adopt_stream(&self, engine: &mut Engine, Position { id, offset, db }: Position) {
        self.drop_replicas(engine);
        engine.db_mut().restart_stream_at(offset);
        let mut state = self.state.lock();
        state.history = History::new(id, Some(offset));
        state.ack_requested_offsets = [0; 2];
        state.is_shared = true;
        state.tail_start = None;
        state.retained_stream = None;
        state.upstream.unapplied_from = None;
        state.upstream.halt_reason = None;
        drop(state);
        self.applier.lock().db = db;
    }

    /// The same data continues under a new `id`. Replicas learn it by reconnecting, and resume.
    fn branch_stream(&self, engine: &mut Engine, id: String) {
        self.drop_replicas(engine);
        let db = self.applier.lock().db;
        let state = &mut *self.state.lock();
        state.history.branch(id, engine.db().stream().offset(), db);
        self.append_ids_to_aof(state);
    }

    pub fn reset_replication_id(&self, engine: &mut Engine) {
        let state = &mut *self.state.lock();
        state.history.id = engine.generate_id();
        state.history.previous = None;
        state.history.branch_points.clear();
        self.append_ids_to_aof(state);
    }

    fn drop_replicas(&self, engine: &mut Engine) {
        engine.sessions().close_clients(|client| client.kind == ClientKind::Replica);
        self.state.lock().replicas.clear();
        self.replica_progress.notify_waiters();
    }

    pub fn cancel_full_syncs(&self, engine: &mut Engine) {
        let syncing_clients: Vec<u64> = {
            let replicas = &self.state.lock().replicas;
            replicas
                .keys()
                .copied()
                .filter(|client_number| replicas[client_number].phase != ReplicaPhase::Online)
                .collect()
        };
        engine.sessions().close_clients(|client| syncing_clients.contains(&client.number));
    }

    fn ensure_backlog(&self, state: &mut ReplicationState, engine: &mut Engine) {
        if state.history.backlog.is_none() {
            // The data has changed without advancing the offset, so the old id does not identify it.
            state.history = History::new(engine.generate_id(), Some(engine.db().stream().offset()));
            let stream_mode =
                if engine.role() == Role::Master { StreamMode::Recording } else { StreamMode::Off };
            engine.db_mut().stream_mut().set_mode(stream_mode);
            self.append_ids_to_aof(state);
        }
    }

    /// Starts the stream for a replica at the engine's current offset. Returns false if the replica has
    /// disconnected.
    pub fn begin_full_sync(&self, client_number: u64, engine: &mut Engine) -> bool {
        let state = &mut *self.state.lock();
        let offset = engine.db().stream().offset();
        let Some(replica) = state.replicas.get_mut(&client_number) else { return false };
        replica.phase = ReplicaPhase::Syncing;
        replica.sent_offset = replica.has_stream.then_some(offset);
        state.is_shared = true;
        self.ensure_backlog(state, engine);
        engine.db_mut().stream_mut().reset_selected_db();
        true
    }
}

impl ReplicationState {
    fn end_offset(&self) -> u64 {
        self.history.backlog.as_ref().map_or(0, |backlog| backlog.end())
    }

    fn trim_backlog(&mut self) {
        let cursor_offset = if self.cursor_offsets.is_empty() { None } else { self.find_cursor_offset() };
        let rewind_offsets = self.iter_rewind_offsets();
        if let Some(backlog) = &mut self.history.backlog {
            let needed_offsets = self
                .replicas
                .values()
                .filter_map(|replica| replica.sent_offset.filter(|_| !replica.source.is_aof()))
                .chain(self.upstream.unapplied_from)
                .chain(cursor_offset)
                .chain(rewind_offsets);
            backlog.trim(needed_offsets.fold(backlog.end().saturating_sub(self.backlog_size), u64::min));
        }
    }

    fn iter_online_replicas(&self) -> impl Iterator<Item = &Replica> {
        self.replicas.values().filter(|replica| replica.phase == ReplicaPhase::Online)
    }
}
