//! The inputs and outputs of a [`Node`](super::Node).

use std::time::Duration;

use super::{LogEvent, PersistentState, Role};
use crate::{
    AofId, DirectoryId, Endpoint, IneligibleReason, LinkId, Message, ReplicationId, RunId, SentinelId, Time,
    WriteBlocker,
};

/// The state of the server around the node. The caller samples it for every input, after it has applied the
/// last [`CommitWatermark`](super::CommitWatermark).
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct ServerState {
    /// The data set has been loaded.
    pub is_loaded: bool,
    /// The `replicaof` setting.
    pub replicaof: Option<Endpoint>,
    /// The `replicaof` setting before the server became [`Role::Idle`].
    pub last_master: Option<Endpoint>,
    /// The process at the other end of the replication link, from the handshake on.
    pub upstream_run_id: Option<RunId>,
    /// The link has finished its sync, so the data comes from `upstream_run_id`.
    pub is_link_up: bool,
    /// The replication ids of the data: the current one, then the previous one.
    pub replication_ids: Vec<ReplicationId>,
    /// The end offset of the replication stream.
    pub offset: u64,
    /// The offset up to which the AOF is written, and also synced if every write is. `u64::MAX` without an
    /// AOF.
    pub aof_offset: u64,
    /// Whether the keyspace has any key.
    pub has_keys: bool,
    /// No group can have the loaded keys, or reach this server. So it need not wait for a sentinel at its start.
    pub cannot_be_enrolled: bool,
    /// Identifies the AOF for as long as it has no gap. `None` if there is none, or it cannot be trusted.
    pub aof_id: Option<AofId>,
    /// `appendfsync always`.
    pub is_fsync_always: bool,
    /// Why the server must not be master or member. A failure of the AOF takes precedence over other causes.
    pub ineligible_reason: Option<IneligibleReason>,
    /// The engine has been unresponsive for longer than `busy-reply-threshold`.
    pub is_hung: bool,
    /// How long an AOF write, or an fsync that acknowledgements wait for, has made no progress.
    pub disk_stall: Duration,
    /// How long a client's command or script has held the engine. Applying the master's stream does not count.
    pub engine_stall: Duration,
    /// Why the engine would reject or pause a client's write if this were the master. The node adds the
    /// causes that it knows: a failed AOF, a stalled disk, a busy engine, loading, and not committing.
    pub write_blocker: Option<WriteBlocker>,
    /// Identifies `dir`. A copy of the directory has another id; a reboot or a move of its volume keeps it.
    pub directory_id: Option<DirectoryId>,
    /// This host's wall clock, since 1970, without [`Node::get_clock_offset_ms`](super::Node::get_clock_offset_ms).
    pub wall_clock_ms: i64,
    /// The connected replicas.
    pub replicas: Vec<Endpoint>,
    /// A replica has sent its run id, so it could become a member.
    pub has_kvd_replica: bool,
    /// The first characters of the id of each sentinel, of any implementation, that subscribes to hello
    /// messages here.
    pub sentinel_id_prefixes: Vec<SentinelId>,
    /// `replica-priority`.
    pub priority: u32,
    /// `lossless-failover`. Only the master's value is used.
    pub is_protection_enabled: bool,
    /// `sync-timeout`.
    pub sync_timeout: Duration,
    /// `sync-read-lease`.
    pub read_lease: Duration,
    /// Since the last input, a reply has needed the lease.
    pub has_served_read: bool,
    /// The engine has applied [`ClientAccess::PauseWrites`], `offset` includes every earlier write, and
    /// the reply to each has been sent.
    pub are_replies_drained: bool,
    /// `sync-max-members`.
    pub max_members: usize,
    /// Replicas that are much slower than the fastest become members only to reach this count, which includes
    /// the master.
    pub min_members: usize,
    /// The names of the loaded modules.
    pub module_names: Vec<String>,
}

/// The kind of process that opened a control link.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum LinkInitiator {
    /// A sentinel.
    Sentinel,
    /// Another server.
    Replica,
}

/// An event for [`Node::handle`](super::Node::handle).
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Input {
    /// A message has arrived on a link.
    Received(LinkId, Message),
    /// A link from [`Action::Connect`] is open. The address is this server's own, as the other end would
    /// reach it: the announced host and port, or else the socket's local IP and the listening port.
    Opened(LinkId, Endpoint),
    /// A link has closed, or could not be opened.
    Closed(LinkId),
    /// The replication link from this process has closed.
    ReplicaDisconnected(RunId),
    /// [`Action::Store`] is complete.
    Stored,
    /// [`Action::SetRole`] is complete.
    RoleApplied,
    /// The AOF is synced, and from now on no write is acknowledged before it is synced too.
    AofSynced,
    /// A reply waits for a lease that extends beyond this time.
    LeaseAwaited(Time),
    /// The time from `next_deadline` has come.
    Deadline,
    /// The [`ServerState`] has changed.
    ServerChanged,
}

/// What the node asks its caller to do.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Action {
    /// Open a control link. Messages may be sent on it at once.
    Connect(LinkId, Endpoint),
    /// Send a message on a link.
    Send(LinkId, Message),
    /// Close a link.
    Close(LinkId),
    /// Write and sync the state file, retrying until that succeeds. No other is issued before
    /// [`Input::Stored`].
    Store(Box<PersistentState>),
    /// Change the replication role. No other is issued before [`Input::RoleApplied`].
    SetRole(Role),
    /// The replication link may be half-open: reconnect it, unless it is in a full sync.
    ReconnectReplication,
    /// Start to sync every write, which [`Input::AofSynced`] confirms, or stop.
    SyncEveryWrite(bool),
    /// Write a line to the log.
    Log(LogEvent),
}

/// Which of its clients' data commands the server runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ClientAccess {
    /// All of them.
    Open,
    /// Reads. Writes wait.
    PauseWrites,
    /// None yet. It reports itself as master, and will shortly know whether it is.
    PauseAll,
    /// None. It does not report itself as master. A change to this closes its clients' connections.
    Reject,
}

/// How a `PSYNC` may be answered.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum SyncPermission {
    /// With a partial or a full sync.
    Allowed,
    /// With a partial resync only, although this server has no master.
    PartialOnly,
    /// With an error.
    Denied,
}
