//! Snapshots to disk and to replicas: SAVE, BGSAVE, `save` rules and loading.

mod error;
mod load;
mod memory_guard;
mod memory_limits;
mod old_data;
mod old_data_copy;
mod receive;
mod replica_sink;
mod sink;
mod throttle;
mod worker;
mod write_behind;

use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use kvd_config::SaveRule;
use kvd_engine::{Command, DaemonCommand, Engine, Error, Info, Result, Role, TICK_INTERVAL, parse};
use kvd_net::unix_millis;
use kvd_resp::Args;
use kvd_runtime::StartError;
use parking_lot::Mutex;
use tokio::sync::oneshot;

pub use self::error::{InstallError, ReceiveError, SaveError};
pub use self::load::{install_snapshot, load_snapshot_at_startup, lock_snapshot_name, reload_snapshot};
pub use self::memory_limits::{Headroom, SystemLimits};
use self::old_data::OldData;
pub use self::receive::{OldDataPolicy, receive_snapshot};
use self::sink::CancelToken;
pub use self::sink::{SnapshotContents, TransferRequest};
use self::worker::SnapshotJob;
pub use self::write_behind::WriteBehind;
use crate::Server;

/// How long `save` rules wait after a failure.
const RETRY_DELAY_SECONDS: u64 = 5;

#[rustfmt::skip]
pub const COMMANDS: &[DaemonCommand<Server>] = &[
    Command::daemon("save", 1, save).admin().no_script().no_multi().doc("", "Saves a snapshot, and replies when it is on disk."),
    Command::daemon("bgsave", -1, bgsave).admin().no_script().doc("[SCHEDULE | CANCEL]", "Starts to save a snapshot, or cancels that."),
    Command::daemon("lastsave", 1, lastsave).allow_loading_and_stale().fast().dangerous().doc("", "Returns the Unix time of the last successful save."),
];

/// Times are Unix seconds.
#[derive(Default)]
struct SaveStatus {
    /// Saves that are queued or running.
    pending_count: usize,
    /// Set while a save for BGSAVE or a `save` rule is queued or running.
    background_save_token: Option<CancelToken>,
    started_at: Option<Instant>,
    saved_at: u64,
    attempted_at: u64,
    /// The engine's change count when the saved snapshot began.
    saved_changes: u64,
    last_duration: Option<Duration>,
    save_count: u64,
    /// The snapshots, for files and replicas, that some patch releases of Redis and Valkey misread.
    ambiguous_length_count: u64,
    loaded_key_count: usize,
    expired_key_count: u64,
}

/// The snapshot thread's job queue, and the status of saves.
pub struct Snapshots {
    jobs: mpsc::Sender<SnapshotJob>,
    status: Mutex<SaveStatus>,
    old_data: OldData,
}

impl Snapshots {
    pub fn new() -> (Self, mpsc::Receiver<SnapshotJob>) {
        let (jobs, queue) = mpsc::channel();
        let status = SaveStatus { saved_at: unix_millis() / 1000, ..SaveStatus::default() };
        (Self { jobs, status: status.into(), old_data: OldData::default() }, queue)
    }

    /// Queues a save, whose snapshot begins later. The future may be dropped.
    pub fn queue_save(&self) -> impl Future<Output = std::result::Result<(), SaveError>> + use<> {
        let (sender, receiver) = oneshot::channel();
        self.status.lock().pending_count += 1;
        let _ = self.jobs.send(SnapshotJob::Save(sender, CancelToken::default()));
        async { receiver.await.unwrap_or(Err(SaveError::WorkerStopped)) }
    }

    /// Queues a save that BGSAVE CANCEL can stop. No other save may be pending.
    fn queue_background_save(&self) {
        let mut status = self.status.lock();
        status.pending_count += 1;
        let cancel_token = status.background_save_token.insert(CancelToken::default()).clone();
        let _ = self.jobs.send(SnapshotJob::Save(oneshot::channel().0, cancel_token));
    }

    /// Queues a snapshot for a replica.
    pub fn queue_transfer(&self, transfer: TransferRequest) {
        let _ = self.jobs.send(SnapshotJob::Send(transfer));
    }

    /// Commands replayed from the AOF do not count towards `save` rules.
    pub fn reset_change_count(&self, engine: &Engine) {
        self.status.lock().saved_changes = engine.db().change_count();
    }

    fn is_saving(&self) -> bool {
        self.status.lock().pending_count > 0
    }

    fn should_save(&self, engine: &Engine) -> bool {
        let status = self.status.lock();
        let now = engine.db().now() / 1000;
        let change_count = engine.db().change_count() - status.saved_changes;
        let elapsed_seconds = now.saturating_sub(status.saved_at);
        let can_retry =
            !engine.admission().has_save_failed() || now.abs_diff(status.attempted_at) >= RETRY_DELAY_SECONDS;
        // A master that refuses writes might never meet a rule.
        let is_blocked = engine.role() == Role::Master && engine.is_blocked_by_failed_save();
        let is_met = |rule: &SaveRule| change_count >= rule.changes && elapsed_seconds >= rule.seconds;
        status.pending_count == 0
            && can_retry
            && !engine.is_loading()
            && (is_blocked || engine.settings().save.iter().any(is_met))
    }

    pub fn write_info(&self, engine: &Engine, info: &mut Info) {
        let status = self.status.lock();
        let to_seconds =
            |duration: Option<Duration>| duration.map_or(-1, |duration| duration.as_secs() as i64);
        info.add_integer("async_loading", 0);
        info.add_integer("rdb_changes_since_last_save", engine.db().change_count() - status.saved_changes);
        info.add_integer("rdb_bgsave_in_progress", u8::from(status.pending_count > 0));
        info.add_integer("rdb_last_save_time", status.saved_at);
        info.add_field(
            "rdb_last_bgsave_status",
            if engine.admission().has_save_failed() { "err" } else { "ok" },
        );
        info.add_integer("rdb_last_bgsave_time_sec", to_seconds(status.last_duration));
        info.add_integer(
            "rdb_current_bgsave_time_sec",
            to_seconds(status.started_at.map(|started_at| started_at.elapsed())),
        );
        info.add_field("rdb_required_version", engine.db().keyspace().find_rdb_version());
        info.add_integer("rdb_ambiguous_snapshots", status.ambiguous_length_count);
        info.add_integer("rdb_saves", status.save_count);
        info.add_integer("rdb_last_load_keys_expired", status.expired_key_count);
        info.add_integer("rdb_last_load_keys_loaded", status.loaded_key_count);
    }
}

/// Starts the snapshot thread, and the task that checks the `save` rules.
pub fn start_snapshot_worker(
    server: &Arc<Server>,
    jobs: mpsc::Receiver<SnapshotJob>,
) -> std::result::Result<(), StartError> {
    let worker_server = server.clone();
    let server = server.clone();
    let thread = std::thread::Builder::new().name("snapshot".into());
    thread
        .spawn(move || worker::run_worker(&worker_server, &jobs))
        .map_err(|error| StartError::new("start threads", error))?;
    tokio::spawn(async move {
        loop {
            tokio::time::sleep(TICK_INTERVAL * 5).await;
            let engine = server.daemon.engine.lock().await;
            if server.is_data_dropped() {
                continue;
            }
            server.snapshots.old_data.close_outdated_copy(&engine);
            if server.snapshots.should_save(&engine) {
                server.snapshots.queue_background_save();
            }
        }
    });
    Ok(())
}

const ALREADY_SAVING: Error = Error::new("ERR Background save already in progress");

fn save(server: &Arc<Server>, engine: &mut Engine, _: Args) -> Result {
    if server.snapshots.is_saving() {
        return Err(ALREADY_SAVING);
    }
    crate::reply_when_done(engine, server.snapshots.queue_save())
}

fn bgsave(server: &Arc<Server>, engine: &mut Engine, args: Args) -> Result {
    match (args.get(1).map(parse::to_keyword).as_deref(), args.len()) {
        (None | Some(b"schedule"), ..=2) => {}
        (Some(b"cancel"), 2) => return cancel_background_save(server, engine),
        _ => return Err(Error::SYNTAX),
    }
    if server.snapshots.is_saving() {
        return Err(ALREADY_SAVING);
    } else if server.is_data_dropped() {
        return Err(kvd_engine::err!("{}", SaveError::DataDropped));
    }
    server.snapshots.queue_background_save();
    let status = if engine.can_block() { "Background saving started" } else { "Background saving scheduled" };
    engine.reply().write_status(status);
    Ok(())
}

fn cancel_background_save(server: &Server, engine: &mut Engine) -> Result {
    let status = server.snapshots.status.lock();
    match &status.background_save_token {
        Some(token) if status.pending_count == 1 => token.cancel(),
        _ if status.pending_count > 0 => {
            return Err(Error::new("ERR This save cannot be cancelled, because another operation needs it"));
        }
        _ => return Err(Error::new("ERR Background saving is currently not in progress or scheduled")),
    }
    engine.reply().write_status("Background saving cancelled");
    Ok(())
}

fn lastsave(server: &Arc<Server>, engine: &mut Engine, _: Args) -> Result {
    engine.reply().write_int(server.snapshots.status.lock().saved_at as i64);
    Ok(())
}
