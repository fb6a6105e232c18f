//! A delayed replica: it stores its master's stream in a [`log`] at once, and applies it `replica-delay` later.
//!
//! The engine, the backlog and the AOF have only the applied stream, so to everything else the server is a
//! replica that lags. The link ([`link`]) resumes from the end of the log instead. A full sync is stored in the log
//! too, and a tail that a new master lacks is truncated there, so neither bypasses the delay.
//!
//! All access to the log's files is on the thread of the replica's link.

mod applier;
mod commands;
mod link;
mod log;
mod segment;

use std::fs::{self, File};
use std::io;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use kvd_config::Settings;
use kvd_engine::Info;
use kvd_runtime::StartError;
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::Notify;

pub use self::commands::COMMANDS;
use self::log::{DelayLog, LogSummary, create_directory, remove_file_if_present};
use crate::Server;

/// Its presence in the log's directory means that the replica is paused.
const PAUSE_FILE_NAME: &str = "paused";
/// The snapshot of a full sync, while it is received.
const PARTIAL_SNAPSHOT_NAME: &str = "receiving.tmp";

/// Why the stream cannot be stored or applied.
#[derive(Debug, thiserror::Error)]
pub enum DelayError {
    #[error("cannot use the delay log: {0}")]
    Io(#[from] io::Error),
    #[error(
        "the delay log is at its limit of {limit} bytes (replica-delay-max-size is {max_size}, and the log takes at \
         most half of the free disk space)"
    )]
    Full { limit: u64, max_size: u64 },
    #[error("{} is damaged at replication offset {offset}", path.display())]
    Damaged { path: PathBuf, offset: u64 },
    #[error("the delay log no longer continues this server's data")]
    Closed,
    #[error("cannot load the stored full sync {}: {cause}", path.display())]
    Snapshot { path: PathBuf, cause: String },
}

/// The state that is read without waiting for the disk.
#[derive(Default, Clone)]
struct DelayStatus {
    /// `replica-delay`.
    delay: Duration,
    /// `replica-delay-max-size`.
    max_size: u64,
    /// `None` while the log is empty.
    summary: Option<LogSummary>,
    is_paused: bool,
    is_loading_snapshot: bool,
    store_error: Option<String>,
    apply_error: Option<String>,
    /// After a snapshot could not be stored: the earliest time to request another.
    retry_at: Option<Instant>,
}

impl DelayStatus {
    fn is_active(&self) -> bool {
        !self.delay.is_zero() || self.summary.is_some()
    }

    fn get_unapplied_bytes(&self) -> u64 {
        self.summary.map_or(0, |summary| summary.unapplied_bytes)
    }
}

pub struct Delay {
    directory: PathBuf,
    /// Set by [`start_delay`].
    log: OnceLock<Mutex<DelayLog>>,
    runtime: OnceLock<Handle>,
    status: Mutex<DelayStatus>,
    /// Held while the log's cursor moves, and while unapplied parts of the log are removed. It is taken before
    /// the engine's lock.
    pub(super) cursor_lock: tokio::sync::Mutex<()>,
    settings_changed: Notify,
}

/// Call it once the data is loaded. `runtime` is that of the replica's link.
pub(super) fn start_delay(server: &Arc<Server>, runtime: &Handle) -> Result<(), StartError> {
    let delay = &server.replication.delay;
    let _ = fs::remove_file(delay.directory.join(PARTIAL_SNAPSHOT_NAME));
    let log = DelayLog::open(delay.directory.clone())
        .map_err(|error| StartError::new(format_args!("open {}", delay.directory.display()), error))?;
    delay.status.lock().summary = log.summarize();
    delay.log.get_or_init(|| log.into());
    delay.runtime.get_or_init(|| runtime.clone());
    runtime.spawn(applier::run_applier(server.clone()));
    runtime.spawn(applier::run_log_maintenance(server.clone()));
    Ok(())
}

impl Delay {
    pub fn new(settings: &Settings) -> Self {
        let directory = settings.dir.join(settings.dbfilename.with_extension("delay"));
        let is_paused = directory.join(PAUSE_FILE_NAME).exists();
        Self {
            directory,
            log: OnceLock::new(),
            runtime: OnceLock::new(),
            status: DelayStatus { is_paused, ..DelayStatus::default() }.into(),
            cursor_lock: Default::default(),
            settings_changed: Notify::new(),
        }
    }

    pub fn apply_settings(&self, settings: &Settings) {
        let status = &mut *self.status.lock();
        status.delay = Duration::from_secs(settings.replica_delay);
        status.max_size = settings.replica_delay_max_size;
        status.retry_at = None;
        self.settings_changed.notify_waiters();
    }

    /// Whether `replica-delay` is set, or the log of an earlier value remains.
    pub fn is_active(&self) -> bool {
        self.status.lock().is_active()
    }

    /// Whether a promotion would omit received writes that no `DELAY` command has excluded.
    pub fn has_pending_writes(&self) -> bool {
        let status = self.status.lock();
        !status.is_paused && status.get_unapplied_bytes() > 0
    }

    pub fn is_loading_snapshot(&self) -> bool {
        self.status.lock().is_loading_snapshot
    }

    pub fn get_received_offset(&self) -> Option<u64> {
        self.status.lock().summary.map(|summary| summary.end_offset)
    }

    async fn wait_until_active(&self) {
        loop {
            let settings_changed = self.settings_changed.notified();
            if self.is_active() {
                return;
            }
            settings_changed.await;
        }
    }

    fn with_log<T>(&self, operation: impl FnOnce(&mut DelayLog) -> T) -> T {
        let log = &mut *self.log.get().expect("start_delay opens the log before its users start").lock();
        let result = operation(log);
        self.status.lock().summary = log.summarize();
        result
    }

    /// Returns once the state is on disk. A pause takes effect even if that fails.
    fn set_paused(&self, is_paused: bool) -> io::Result<()> {
        self.status.lock().is_paused |= is_paused;
        let path = self.directory.join(PAUSE_FILE_NAME);
        create_directory(&self.directory)?;
        if is_paused { File::create(path).map(drop) } else { remove_file_if_present(&path) }?;
        self.directory.ancestors().take(2).try_for_each(|path| File::open(path)?.sync_all())?;
        self.status.lock().is_paused = is_paused;
        Ok(())
    }

    /// Call it when the log is empty, and the server is no longer a delayed replica.
    fn remove_directory(&self) {
        let _ = fs::remove_dir_all(&self.directory);
        let status = &mut *self.status.lock();
        status.is_paused = false;
        status.store_error = None;
        status.apply_error = None;
    }

    pub fn write_info(&self, info: &mut Info) {
        let status = self.status.lock().clone();
        info.add_field("replica_delay", status.delay.as_secs());
        if !status.is_active() {
            return;
        }
        info.add_field("replica_delay_paused", u8::from(status.is_paused));
        info.add_field("replica_delay_unapplied_bytes", status.get_unapplied_bytes());
        info.add_field("replica_delay_log_bytes", status.summary.map_or(0, |summary| summary.size));
        let has_snapshot = status.summary.is_some_and(|summary| summary.has_unapplied_snapshot);
        info.add_field("replica_delay_full_sync_pending", u8::from(has_snapshot));
        if let Some(time_ms) = status.summary.and_then(|summary| summary.applied_time_ms) {
            info.add_field("replica_delay_applied_until_ms", time_ms);
        }
        if let Some(error) = status.apply_error.or(status.store_error) {
            info.add_field("replica_delay_error", error.replace(char::is_control, " "));
        }
    }
}
