//! The AOF: a base snapshot, and the replication stream from that snapshot on.
//!
//! Bytes are appended to the current [`IncrementalFile`]. While a rewrite runs they also go to the next one,
//! which no manifest lists until it is complete. So the manifest always names one consistent state.

mod directory;
mod error;
mod flush;
mod history;
mod incremental_file;
mod inline_write;
mod patch_file;
mod positions;
mod replay;
mod retained_reader;
mod rewrite;
mod rewrite_scheduler;
mod snapshot_fingerprints;
mod startup;
mod stream_reader;
mod threads;

use std::io;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed, Ordering::SeqCst};
use std::time::{Duration, Instant};

use kvd_config::{Fsync, Settings};
use kvd_runtime::{CommitBarrier, CommitLimit};
use kvd_storage::aof::{Span, SpanKind};
use parking_lot::{Condvar, Mutex};
use tokio::sync::{Notify, watch};

use self::directory::AofDirectory;
pub use self::directory::identify_directory;
pub use self::error::{AofFailure, AofReloadError};
use self::history::RetentionPolicy;
use self::incremental_file::IncrementalFile;
pub use self::incremental_file::StreamBytes;
pub use self::patch_file::PatchFile;
pub use self::replay::{LoadProgress, reload_aof, replay_complete_aof};
pub use self::retained_reader::RetainedReader;
pub use self::rewrite_scheduler::COMMANDS;
pub use self::snapshot_fingerprints::AofVersion;
pub use self::startup::{load_data, open_aof_files};
pub use self::stream_reader::StreamReader;

/// The current replication id, and the previous one with the offset up to which the two streams are equal.
pub type ReplicationIds = (String, Option<(String, u64)>);

#[derive(Default)]
struct AofState {
    /// The data has been loaded.
    has_started: bool,
    is_enabled: bool,
    /// Replies wait for the AOF. After `appendonly` is switched on, they do not until the first rewrite
    /// completes.
    is_enforced: bool,
    /// The group's state file records that the AOF has every acknowledged write.
    is_required_by_group: bool,
    is_closed: bool,
    /// Incremented whenever the files stop matching the data, which cancels a running rewrite.
    generation: u64,
    directory: Option<Arc<AofDirectory>>,
    current: Option<IncrementalFile>,
    next: Option<IncrementalFile>,
    continuity_id: u64,
    fsync: Fsync,
    syncs_every_write: bool,
    skips_sync_during_rewrite: bool,
    has_timestamps: bool,
    retention: RetentionPolicy,
    /// The stream has come from a master since its id last changed.
    is_replica: bool,
    /// The last position has marked the stream as delayed.
    is_delayed: bool,
    /// The master lacks the stream from this offset on, and no file has recorded that yet.
    dropped_from: Option<u64>,
    /// The master's offset during the last handshake, if it has reported that.
    master_offset: Option<u64>,
    /// When the write that is in flight last made progress, and when the fsync began.
    write_progress_at: Option<Instant>,
    sync_started_at: Option<Instant>,
    inline_disabled_until: Option<Instant>,
    slow_sync_count: u64,
    rewrites: rewrite_scheduler::RewriteStatus,
}

/// The append-only file of a running server.
pub struct Aof {
    /// Never held during a write or an fsync.
    state: Mutex<AofState>,
    barrier: Arc<CommitBarrier>,
    written_offset: AtomicU64,
    synced_offset: AtomicU64,
    buffered_bytes: AtomicUsize,
    /// Bytes were appended, and no write has been requested for them.
    has_appended: AtomicBool,
    is_write_deferred: AtomicBool,
    /// Notified when either offset or the files' state changes.
    changed: Notify,
    failure_sender: watch::Sender<Option<AofFailure>>,
    writer_wakeup: Condvar,
    syncer_wakeup: Condvar,
    scheduler_wakeup: Notify,
    pub load_progress: LoadProgress,
}

impl AofState {
    fn iter_files_mut(&mut self) -> impl Iterator<Item = &mut IncrementalFile> {
        self.current.iter_mut().chain(&mut self.next)
    }

    fn syncs_always(&self) -> bool {
        self.fsync == Fsync::Always || self.syncs_every_write
    }

    fn get_failure(&self) -> Option<AofFailure> {
        match &self.current {
            Some(current) => current.failure.clone(),
            None => self.rewrites.failure.clone().filter(|_| self.is_enforced).map(AofFailure::Sync),
        }
    }
}

impl Aof {
    pub fn new(barrier: Arc<CommitBarrier>) -> Self {
        Self {
            state: Mutex::default(),
            barrier,
            written_offset: u64::MAX.into(),
            synced_offset: 0.into(),
            buffered_bytes: 0.into(),
            has_appended: false.into(),
            is_write_deferred: false.into(),
            changed: Notify::new(),
            failure_sender: watch::Sender::new(None),
            writer_wakeup: Condvar::new(),
            syncer_wakeup: Condvar::new(),
            scheduler_wakeup: Notify::new(),
            load_progress: LoadProgress::default(),
        }
    }

    pub fn is_enabled(&self) -> bool {
        self.state.lock().is_enabled
    }

    /// Changes whenever the files stop receiving the stream. A [`StreamReader`] cannot read past that point.
    pub fn get_generation(&self) -> u64 {
        self.state.lock().generation
    }

    /// The stream offset that would survive a process crash. `u64::MAX` while nothing has to wait for the
    /// AOF.
    pub fn written_offset(&self) -> u64 {
        self.written_offset.load(SeqCst)
    }

    /// The stream offset that would survive a power failure. 0 without a complete AOF.
    pub fn synced_offset(&self) -> u64 {
        self.synced_offset.load(SeqCst)
    }

    /// The bytes that wait to be written.
    pub fn buffered_bytes(&self) -> usize {
        self.buffered_bytes.load(Relaxed)
    }

    /// Waits until `condition` is true. It is checked whenever an offset or the files' state changes.
    pub async fn wait_until(&self, mut condition: impl FnMut(&Self) -> bool) {
        loop {
            let changed = self.changed.notified();
            if condition(self) {
                return;
            }
            changed.await;
        }
    }

    /// Requests an immediate fsync of everything that was appended so far.
    pub fn sync_now(&self) {
        let state = &mut *self.state.lock();
        state.iter_files_mut().for_each(IncrementalFile::request_sync);
        self.writer_wakeup.notify_one();
        self.syncer_wakeup.notify_one();
    }

    /// While this is set, the AOF behaves as with `appendfsync always`.
    pub fn set_sync_every_write(&self, is_set: bool) {
        let state = &mut *self.state.lock();
        state.syncs_every_write = is_set;
        self.publish_state(state);
    }

    /// While this is set, nothing is acknowledged without the AOF, even if `appendonly` has been switched
    /// off.
    pub fn set_required_by_group(&self, is_set: bool) {
        let state = &mut *self.state.lock();
        state.is_required_by_group = is_set;
        self.publish_state(state);
    }

    pub fn subscribe_to_failure(&self) -> watch::Receiver<Option<AofFailure>> {
        self.failure_sender.subscribe()
    }

    /// Identifies one uninterrupted history of the AOF, across restarts, rewrites and full syncs. `None`
    /// without a complete AOF.
    pub fn continuity_id(&self) -> Option<u64> {
        let state = self.state.lock();
        state.is_enforced.then_some(state.continuity_id)
    }

    /// How long a write, or an fsync that acknowledgements wait for, has made no progress.
    pub fn get_stall_duration(&self) -> Duration {
        let state = self.state.lock();
        let sync_started_at = state.sync_started_at.filter(|_| state.syncs_always() && state.is_enforced);
        state
            .write_progress_at
            .into_iter()
            .chain(sync_started_at)
            .min()
            .map_or(Duration::ZERO, |started_at| started_at.elapsed())
    }

    /// Creates the directory `target` with the same AOF in it, by hard links. It blocks.
    pub fn link_files(&self, target: &Path) -> io::Result<()> {
        let directory = self.state.lock().directory.clone();
        directory.ok_or_else(|| io::Error::other("there is no AOF"))?.link_files(target)
    }

    /// Queues complete units of the stream for [`Aof::write_appended`]. `is_unapplied` means that they are not
    /// applied yet.
    #[inline]
    pub fn append<'a>(&self, chunks: impl IntoIterator<Item = StreamBytes<'a>>, is_unapplied: bool) {
        let state = &mut *self.state.lock();
        if state.is_closed || (state.current.is_none() && state.next.is_none()) {
            return;
        }
        let (stamp, has_timestamps) = (positions::create_stamp(), state.has_timestamps);
        for data in chunks.into_iter().filter(|data| !data.bytes().is_empty()) {
            let span = Span::from_bytes(
                data.bytes(),
                if is_unapplied { SpanKind::Unapplied } else { SpanKind::Stream },
            );
            state.iter_files_mut().for_each(|file| file.append_stream(span, data, stamp, has_timestamps));
        }
        self.has_appended.store(true, Relaxed);
    }

    /// Leaves the queued bytes to the writer thread.
    fn schedule_write(&self, state: &mut AofState) {
        if state.iter_files_mut().any(|file| file.needs_write()) {
            self.writer_wakeup.notify_one();
        }
        self.publish_state(state);
    }

    /// Updates the offsets, the commit barrier and the failure from `state`, and wakes the waiters.
    fn publish_state(&self, state: &mut AofState) {
        let (written, synced) = match (&state.current, state.next.as_ref().filter(|next| next.is_required)) {
            (Some(current), next) => {
                let next = next.unwrap_or(current);
                // A file that has just become required may be behind, but replaces the current one only after
                // it has caught up.
                let written = current.written.stream_offset.min(next.written.stream_offset);
                (
                    written,
                    current.synced.stream_offset.min(next.synced.stream_offset).max(self.synced_offset()),
                )
            }
            (None, _) if state.is_enforced || (state.is_required_by_group && state.has_started) => (0, 0),
            (None, _) => (u64::MAX, 0),
        };
        let written = Some(self.written_offset())
            .filter(|&old_offset| old_offset != u64::MAX && state.current.is_some())
            .map_or(written, |old_offset| old_offset.max(written));
        self.written_offset.store(written, SeqCst);
        self.synced_offset.store(synced, SeqCst);
        self.buffered_bytes.store(state.iter_files_mut().map(|file| file.unwritten_bytes()).sum(), Relaxed);
        let syncs_always = state.syncs_always();
        self.barrier
            .set_limit(CommitLimit::Aof, if syncs_always && state.is_enforced { synced } else { written });
        if state.iter_files_mut().any(|file| file.needs_sync(syncs_always)) {
            self.syncer_wakeup.notify_one();
        }
        let failure = state.get_failure();
        if *self.failure_sender.borrow() != failure {
            match &failure {
                Some(failure) => {
                    tracing::error!("the AOF is failing, so no write is acknowledged: {failure}")
                }
                None => tracing::info!("the AOF is no longer failing"),
            }
            self.failure_sender.send_replace(failure);
            self.scheduler_wakeup.notify_one();
        }
        self.changed.notify_waiters();
    }

    fn apply_settings(&self, settings: &Settings) {
        let state = &mut *self.state.lock();
        state.fsync = settings.appendfsync;
        state.has_timestamps = settings.aof_timestamp_enabled;
        state.retention = RetentionPolicy::from_settings(settings);
        state.skips_sync_during_rewrite = settings.no_appendfsync_on_rewrite;
        self.publish_state(state);
        self.scheduler_wakeup.notify_one();
    }

    /// Call it when the data no longer matches the files. Replies wait until a rewrite completes.
    pub fn invalidate(&self) {
        self.detach_files(&mut self.state.lock());
    }

    fn detach_files(&self, state: &mut AofState) {
        state.current = None;
        state.next = None;
        state.generation += 1;
        state.rewrites.retry_at = None;
        self.publish_state(state);
        self.scheduler_wakeup.notify_one();
    }
}
