//! The subcommands of `kvd` and `kvsentinel`.
//!
//! Each public module has clap options and a `run` function that the binaries call.

pub mod admin;
mod backup;
pub mod check;
mod cleanup_process;
pub mod cli;
pub mod cluster;
mod configure;
mod connect;
pub mod demo;
mod error;
pub mod manual;
mod output;
mod replay;
pub mod restore;
mod session;

use std::io;

use tokio::signal::unix::{SignalKind, signal};

pub use self::backup::{BackupError, ManifestError};
pub use self::error::{Error, InputError, NodeError};
use self::output::{escape_control_chars, escape_line, join_with_commas, print_line};

/// Whether this process has inherited an ignored SIGHUP, as it does from `nohup`.
fn is_hangup_ignored() -> bool {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let mask =
        status.lines().find_map(|line| u128::from_str_radix(line.strip_prefix("SigIgn:")?.trim(), 16).ok());
    mask.is_some_and(|mask| mask & (1 << (SignalKind::hangup().as_raw_value() - 1)) != 0)
}

/// Installs handlers for SIGINT, SIGTERM and SIGHUP now. The future completes at the first signal.
fn listen_for_shutdown_signal() -> Result<impl Future<Output = ()>, Error> {
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    let mut hangup = (!is_hangup_ignored()).then(|| signal(SignalKind::hangup())).transpose()?;
    Ok(async move {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
            Some(()) = async { hangup.as_mut()?.recv().await } => {}
        }
    })
}

fn build_runtime() -> io::Result<tokio::runtime::Runtime> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()
}

fn block_on<T>(future: impl Future<Output = Result<T, Error>>) -> Result<T, Error> {
    build_runtime()?.block_on(future)
}
