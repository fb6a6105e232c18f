//! Schedules AOF rewrites, applies the AOF's settings, and writes its INFO fields.

use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::time::{Duration, Instant};

use kvd_config::Settings;
use kvd_engine::{AofStatus, Command, DaemonCommand, Engine, Error, Info, Result, TICK_INTERVAL};
use kvd_resp::Args;

use super::directory::{get_aof_directory, read_disk_space};
use super::{Aof, AofFailure, AofState};
use crate::Server;

#[rustfmt::skip]
pub const COMMANDS: &[DaemonCommand<Server>] = &[
    Command::daemon("bgrewriteaof", 1, bgrewriteaof).admin().no_script().doc("", "Starts a rewrite of the AOF."),
];

/// The delay after a failed rewrite doubles, from this minimum to one of the two maximums.
const MIN_RETRY_DELAY: Duration = Duration::from_millis(100);
const MAX_RETRY_DELAY_WHILE_FAILING: Duration = Duration::from_secs(5);
const MAX_RETRY_DELAY: Duration = Duration::from_mins(10);

/// Under heavy writes, a small data set would be rewritten without a pause. So for this multiple of a rewrite's
/// duration, the AOF may grow by `MAX_POSTPONED_BYTES` more before the next one, if the disk has `MIN_FREE_BYTES`.
const POSTPONEMENT_FACTOR: u32 = 9;
const MAX_POSTPONED_BYTES: u64 = 256 << 20;
const MIN_FREE_BYTES: u64 = 4 << 30;

#[derive(Default)]
pub struct RewriteStatus {
    is_requested: bool,
    started_at: Option<Instant>,
    pub is_syncing: bool,
    /// The size of the base, by which growth is measured.
    pub base_bytes: u64,
    last_duration: Option<Duration>,
    completed_count: u64,
    consecutive_failures: u32,
    pub failure: Option<String>,
    pub retry_at: Option<Instant>,
    postponed_until: Option<Instant>,
}

impl RewriteStatus {
    /// Call it at `now`, after a rewrite that took `duration`.
    fn postpone_next(&mut self, now: Instant, duration: Duration, free_bytes: u64) {
        self.postponed_until = (free_bytes >= MIN_FREE_BYTES).then(|| now + duration * POSTPONEMENT_FACTOR);
    }

    /// Whether an AOF of `total_bytes` has grown enough for an automatic rewrite.
    fn has_grown(&self, total_bytes: u64, settings: &Settings, now: Instant) -> bool {
        let is_postponed = self.postponed_until.is_some_and(|deadline| now < deadline);
        let total_bytes = total_bytes.saturating_sub(if is_postponed { MAX_POSTPONED_BYTES } else { 0 });
        let base_bytes = self.base_bytes.max(1);
        let percentage = settings.auto_aof_rewrite_percentage;
        percentage > 0
            && total_bytes > settings.auto_aof_rewrite_min_size
            && u128::from(total_bytes.saturating_sub(base_bytes)) * 100
                >= u128::from(base_bytes) * u128::from(percentage)
    }
}

fn bgrewriteaof(server: &Arc<Server>, engine: &mut Engine, _: Args) -> Result {
    let aof = &server.aof;
    let state = &mut *aof.state.lock();
    if !state.is_enabled {
        return Err(Error::new("ERR There is no AOF to rewrite, as appendonly is 'no'"));
    } else if state.is_rewriting() && engine.can_block() {
        return Err(Error::new("ERR Background append only file rewriting already in progress"));
    }
    state.rewrites.is_requested = true;
    aof.scheduler_wakeup.notify_one();
    let progress = if engine.can_block() { "started" } else { "scheduled" };
    engine.reply().write_status(format!("Background append only file rewriting {progress}"));
    Ok(())
}

impl AofState {
    pub(super) fn get_total_bytes(&self) -> u64 {
        self.current.as_ref().map_or(0, |current| current.preceding_bytes + current.written.file_offset)
    }

    fn get_disk_wait(&self) -> Duration {
        self.write_progress_at
            .into_iter()
            .chain(self.sync_started_at)
            .min()
            .map_or(Duration::ZERO, |started_at| started_at.elapsed())
    }

    fn is_rewriting(&self) -> bool {
        self.rewrites.is_requested || self.rewrites.started_at.is_some() || self.next.is_some()
    }

    pub(super) fn needs_new_files(&self) -> bool {
        self.current.as_ref().is_none_or(|current| matches!(current.failure, Some(AofFailure::Sync(_))))
    }

    fn should_start_rewrite(&self, settings: &Settings) -> bool {
        let has_grown = self.rewrites.has_grown(self.get_total_bytes(), settings, Instant::now());
        let has_moved =
            self.directory.as_ref().is_some_and(|directory| directory.path != get_aof_directory(settings));
        let can_retry = self.rewrites.retry_at.is_none_or(|retry_at| retry_at <= Instant::now());
        self.is_enabled
            && self.next.is_none()
            && self.rewrites.started_at.is_none()
            && (self.rewrites.is_requested || can_retry && (self.needs_new_files() || has_grown || has_moved))
    }
}

impl Server {
    pub(super) async fn run_rewrite_scheduler(self: Arc<Self>) {
        let mut snapshot_name = self.daemon.config().settings.dbfilename.clone();
        loop {
            {
                let mut engine = self.daemon.engine.lock().await;
                let mut state = self.aof.state.lock();
                engine.admission_mut().set_aof_status(AofStatus::from_failure(state.get_failure()));
                let settings = engine.settings();
                if state.should_start_rewrite(settings) && !engine.is_loading() && !self.is_data_dropped() {
                    state.rewrites.is_requested = false;
                    state.rewrites.started_at = Some(Instant::now());
                    let server = self.clone();
                    let settings = settings.clone();
                    tokio::spawn(async move { server.rewrite_and_report(settings).await });
                }
                if snapshot_name != settings.dbfilename
                    && let Some(directory) = state.directory.clone()
                {
                    snapshot_name.clone_from(&settings.dbfilename);
                    let path = settings.dir.join(&snapshot_name);
                    let log_warning = |error: &io::Error| tracing::warn!("{error}");
                    tokio::task::spawn_blocking(move || {
                        directory.record_fingerprints(&path, None).inspect_err(log_warning)
                    });
                }
            }
            let _ = tokio::time::timeout(TICK_INTERVAL, self.aof.scheduler_wakeup.notified()).await;
        }
    }

    pub(super) async fn rewrite_and_report(self: &Arc<Self>, settings: Settings) -> io::Result<()> {
        let started_at = Instant::now();
        let directory = get_aof_directory(&settings);
        let result = self.rewrite_aof(settings).await;
        let disk_space = tokio::task::spawn_blocking(move || read_disk_space(&directory)).await;
        let free_bytes = disk_space.ok().flatten().map_or(0, |[_, available_bytes]| available_bytes);
        let state = &mut *self.aof.state.lock();
        let max_delay = if state.needs_new_files() { MAX_RETRY_DELAY_WHILE_FAILING } else { MAX_RETRY_DELAY };
        let rewrites = &mut state.rewrites;
        rewrites.started_at = None;
        rewrites.last_duration = Some(started_at.elapsed());
        match &result {
            Ok(()) => {
                tracing::info!(
                    "rewrote the AOF in {:.3?}; its base file has {} bytes",
                    started_at.elapsed(),
                    rewrites.base_bytes
                );
                rewrites.postpone_next(Instant::now(), started_at.elapsed(), free_bytes);
                rewrites.completed_count += 1;
                rewrites.consecutive_failures = 0;
                rewrites.failure = None;
                rewrites.retry_at = None;
            }
            Err(error) if error.kind() == ErrorKind::Interrupted => {
                rewrites.retry_at = Some(Instant::now() + TICK_INTERVAL)
            }
            Err(error) => {
                state.directory.iter().for_each(|directory| directory.history.report_write_error(error));
                let delay = max_delay.min(MIN_RETRY_DELAY * (1 << rewrites.consecutive_failures.min(16)));
                tracing::error!(
                    "cannot rewrite the AOF: {error}; the next automatic attempt waits at least {delay:?}"
                );
                rewrites.failure = Some(error.to_string());
                rewrites.retry_at = Some(Instant::now() + delay);
                rewrites.consecutive_failures += 1;
            }
        }
        self.aof.publish_state(state);
        result
    }

    /// Call it after CONFIG SET.
    pub fn apply_aof_settings(&self, engine: &mut Engine) {
        let aof = &self.aof;
        let should_enable = engine.settings().appendonly;
        aof.apply_settings(engine.settings());
        let mut state = aof.state.lock();
        // Startup applies the setting again after it has loaded the data.
        if !state.has_started || state.is_enabled == should_enable {
            return;
        }
        state.is_enabled = should_enable;
        state.is_enforced = false;
        state.continuity_id = rand::random();
        state.rewrites.is_requested = should_enable;
        state.rewrites.failure = None;
        engine.admission_mut().set_aof_status(AofStatus::Ok);
        aof.detach_files(&mut state);
        drop(state);
        if aof.is_awaiting_snapshot() {
            tracing::info!("appendonly is 'no': saving a snapshot, after which the AOF's files are removed");
            drop(self.snapshots.queue_save());
        }
    }
}

impl Aof {
    /// The age of the write or fsync that is in flight.
    pub fn get_disk_wait(&self) -> Duration {
        self.state.lock().get_disk_wait()
    }

    pub fn write_info(&self, info: &mut Info) {
        let state = self.state.lock();
        let rewrites = &state.rewrites;
        let to_seconds = |time: Option<Duration>| time.map_or(-1, |time| time.as_secs() as i64);
        let to_status = |has_failed| if has_failed { "err" } else { "ok" };
        let is_scheduled = state.is_enabled && state.needs_new_files() && !state.is_rewriting();
        self.load_progress.write_info(info);
        info.add_field("aof_enabled", u8::from(state.is_enabled));
        info.add_field("aof_rewrite_in_progress", u8::from(state.is_rewriting()));
        info.add_field("aof_rewrite_scheduled", u8::from(is_scheduled));
        info.add_field("aof_last_rewrite_time_sec", to_seconds(rewrites.last_duration));
        info.add_field(
            "aof_current_rewrite_time_sec",
            to_seconds(rewrites.started_at.map(|started_at| started_at.elapsed())),
        );
        info.add_field("aof_last_bgrewrite_status", to_status(rewrites.failure.is_some()));
        info.add_field("aof_rewrites", rewrites.completed_count);
        info.add_field("aof_rewrites_consecutive_failures", rewrites.consecutive_failures);
        info.add_field("aof_last_write_status", to_status(state.get_failure().is_some()));
        if state.is_enabled {
            info.add_field("aof_current_size", state.get_total_bytes());
            info.add_field("aof_base_size", rewrites.base_bytes);
            info.add_field("aof_pending_rewrite", u8::from(is_scheduled));
            info.add_field(
                "aof_buffer_length",
                state.current.as_ref().map_or(0, |current| current.unwritten_bytes()),
            );
            info.add_field("aof_pending_bio_fsync", u8::from(state.sync_started_at.is_some()));
            info.add_field("aof_delayed_fsync", state.slow_sync_count);
            info.add_field("aof_disk_wait_ms", state.get_disk_wait().as_millis() as u64);
            state.directory.iter().for_each(|directory| directory.history.write_info(info));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rewrite_is_postponed_for_a_limited_time_and_size() {
        const MIB: u64 = 1 << 20;
        let ended_at = Instant::now();
        for (free_bytes, elapsed_seconds, total_bytes, is_expected) in [
            (MIN_FREE_BYTES, 8, 455 * MIB, false),
            (MIN_FREE_BYTES, 8, 456 * MIB, true),
            (MIN_FREE_BYTES, 9, 199 * MIB, false),
            (MIN_FREE_BYTES, 9, 200 * MIB, true),
            (MIN_FREE_BYTES - 1, 0, 200 * MIB, true),
        ] {
            let mut status = RewriteStatus { base_bytes: 100 * MIB, ..RewriteStatus::default() };
            status.postpone_next(ended_at, Duration::from_secs(1), free_bytes);
            let now = ended_at + Duration::from_secs(elapsed_seconds);
            let has_grown = status.has_grown(total_bytes, &Settings::default(), now);
            assert_eq!(has_grown, is_expected, "{total_bytes} bytes after {elapsed_seconds} s");
        }
    }
}
