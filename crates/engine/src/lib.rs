//! The engine: the command table, the handlers, and the state that they work on.
//!
//! It performs no I/O. A daemon parses a [`Pipeline`], locks the [`Engine`], calls [`Engine::run_pipeline`], and
//! calls [`Engine::flush_effects`] before it unlocks. The engine reaches the process through [`Platform`], and
//! the daemon through [`Host`].
//!
//! | Module | Responsibility |
//! |---|---|
//! | `dispatch` | The path of a request: lookup, prefetch, admission, the handler's call |
//! | `commands` | The handlers and their table entries |
//! | `db` | Keys, and all state that belongs to a key: expiry, eviction, watchers, blocked clients, replication |
//! | `session` | Connections: clients, blocking, transactions, pub/sub, tracking |
//! | `acl`, `scripting`, `stats` | Users, Lua scripts and statistics, each with its commands |
//! | `cluster` | The routes of hash slots, and what happens to keys and clients when they change |
//! | `modules` | The hooks and operations through which loaded modules use the engine |
//! | `rewind` | The patch that turns a diverged replica's data into its master's |
//! | [`stream_effect`] | What each command of a replication stream changes |
//! | `handover` | The commands that move the keys of slots to another master |
//! | `support` | Which commands of another server's clients the table has |
//! | `maintenance` | Background work between commands |

#![warn(missing_docs)]

mod acl;
mod cluster;
mod commands;
mod db;
mod dispatch;
mod engine;
mod error;
mod glob;
mod handover;
mod host;
mod maintenance;
mod modules;
pub mod parse;
mod platform;
mod rewind;
mod scripting;
mod session;
mod stats;
pub mod stream_effect;
mod stream_scanner;
mod support;

pub use acl::{NodeLogin, Users, UsersError, hash_password};
pub use cluster::{NodeAddress, Route, Routing};
pub use commands::collections;
pub use commands::digest::{ModuleDigest, compute_value_digest};
pub use commands::info::Info;
pub use db::{
    Change, CommitDependency, Db, ExpiryClock, KeyspaceEvent, OpenKeyOptions, ReplicationStream, StreamMode,
};
pub use dispatch::Flow;
pub use dispatch::admission::{
    Admission, AdmissionMode, AofStatus, Role, SnapshotStatus, VisibleRole, WriteRejection,
};
pub use dispatch::apply::{ApplyError, StreamApplier};
pub use dispatch::command::{Command, CommandFlags, DaemonCommand, KeyAccess};
pub use dispatch::context::Attachment;
pub(crate) use dispatch::context::Context;
pub use dispatch::pipeline::Pipeline;
pub use dispatch::rename::RenameError;
pub use dispatch::table::CommandTable;
pub use dispatch::unsupported::{UNSUPPORTED_FEATURES, UnsupportedFeature, find_unsupported_feature};
pub use engine::{Engine, EngineMode};
pub use error::{Error, Result};
pub use glob::Glob;
pub use handover::{FilterError, ImportApplier, ImportError, SlotSnapshot, WriteFilter};
pub use host::{DaemonHandlers, EventListener, Host, InfoSource, ReplicationSink, split_commands};
pub use maintenance::TICK_INTERVAL;
pub use modules::events::{
    BackgroundScope, BlockError, BlockRequest, CommandOutcome, CommandResult, DEMOTION_REPLY, EventInterest,
    KeyNotification, LoadingPhase, LoadingSource, ModuleEventHandler, PersistencePhase, PostNotificationJob,
    RemovalCause, ReplicationState, ServerEvent, WaitResult,
};
pub use modules::{
    AuthenticationGuard, AuthenticationOutcome, CallError, CallErrorKind, CallOptions, CallOutcome, CallUser,
    ClientDetails, DenialReason, ExecutionState, KeyLookupError, LoadRequest, ModuleAuthenticator,
    ModuleCommand, ModuleHost, ModuleInfo, ModuleInfoSource, ModuleKeys, ModuleScope, ModuleSettings,
    UserHandle, UserKey,
};
pub use platform::{
    ApplySettingsError, Clock, ConfigStore, Platform, ProcessStats, RewriteConfigError, Scheduler, Task,
};
pub use rewind::{FetchedValue, PatchBuilder, RewindError, TailScanner};
pub use scripting::Libraries;
pub use session::clients::slots::{MAX_CLIENTS_ERROR, OPERATOR_CLIENT_NAME};
pub use session::clients::{
    Client, ClientId, ClientKind, Mailbox, MailboxUpdate, PeerInfo, ReplicaHandshake, TrafficCounters,
};
pub use session::manager::SessionManager;
pub use support::{CommandUsage, KVSENTINEL_NAME_SUFFIX, parse_release};

/// The Redis release whose commands and replies clients may expect.
pub const REDIS_VERSION: &str = "8.12.0";
/// This program's own version.
pub const KVD_VERSION: &str = env!("CARGO_PKG_VERSION");

/// For keys that clients choose, where clients cannot observe the iteration order and so cannot infer the seed.
type FastMap<K, V> = std::collections::HashMap<K, V, foldhash::fast::RandomState>;
