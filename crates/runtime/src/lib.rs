//! What both daemons run on: connections, I/O threads, the commit barrier, the process, logging and HTTP.
//!
//! A daemon calls [`Daemon::run`] with its own commands. Inside, it sets the engine's host and calls
//! [`Daemon::listen`]; from then on clients are served.

#![warn(missing_docs)]

mod busy_poll;
mod children;
mod commit_barrier;
mod config_check;
mod connection;
mod daemon;
mod daemonize;
mod descriptors;
mod execution_batch;
pub mod http;
mod io_threads;
mod listeners;
mod logging;
mod peer;
mod permissions;
mod process;
mod reply_queue;
mod shared_engine;
mod systemd;
mod thread_scaler;

pub use self::children::ChildProcess;
pub use self::commit_barrier::{CommitBarrier, CommitLimit, read_boot_time};
pub use self::connection::DetachedConnection;
pub use self::daemon::{Daemon, StartError, exit_with_error, subscribe_to_termination};
pub use self::execution_batch::yield_to_ready_tasks;
pub use self::logging::flush as flush_log;
pub use self::peer::describe_peer;
pub use self::shared_engine::{EngineGuard, SharedEngine};
