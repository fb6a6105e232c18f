//! The two threads that may block on the disk. One writes and one syncs, so a slow fsync delays no write.

use std::sync::Arc;
use std::time::{Duration, Instant};

use kvd_config::Fsync;
use nix::fcntl::{PosixFadviseAdvice, posix_fadvise};
use parking_lot::MutexGuard;

use super::incremental_file::IncrementalFile;
use super::inline_write::WriteTimer;
use super::stream_reader::Segment;
use super::{Aof, AofState};

const WRITE_RETRY_DELAY: Duration = Duration::from_millis(100);
const SYNC_PERIOD: Duration = Duration::from_secs(1);
/// Redis counts an fsync as delayed from here on.
const SLOW_SYNC_THRESHOLD: Duration = Duration::from_secs(2);

/// This many synced bytes stay in the page cache, for replicas that are behind.
const CACHED_BYTES: u64 = 64 << 20;

/// Evicts all but the last `CACHED_BYTES` of the synced data from the page cache. The AOF is seldom read
/// back, and reusing pages is cheaper than allocating new ones.
fn release_cache(segment: Arc<Segment>, synced_len: u64) {
    if let Ok(len @ 1..) = synced_len.saturating_sub(CACHED_BYTES).try_into() {
        let _ = posix_fadvise(&segment.file, 0, len, PosixFadviseAdvice::POSIX_FADV_DONTNEED);
    }
}

impl AofState {
    pub(super) fn find_file(&mut self, segment: &Arc<Segment>) -> Option<&mut IncrementalFile> {
        self.iter_files_mut().find(|file| Arc::ptr_eq(&file.segment, segment))
    }

    /// Returns the file that has waited longest among those that need a sync.
    fn find_file_to_sync(&mut self) -> Option<&mut IncrementalFile> {
        let syncs_always = self.syncs_always();
        let is_periodic = self.fsync != Fsync::No && !(self.skips_sync_during_rewrite && self.next.is_some());
        let should_sync = |file: &&mut IncrementalFile| {
            file.needs_sync(syncs_always)
                || is_periodic && file.is_dirty() && file.synced_at.elapsed() >= SYNC_PERIOD
        };
        self.iter_files_mut().filter(should_sync).min_by_key(|file| file.synced_at)
    }
}

impl Aof {
    pub(super) fn run_writer(&self) {
        let mut state = self.state.lock();
        loop {
            // An inline write that is in flight wakes this thread when it ends.
            let is_idle = state.write_progress_at.is_none();
            let segments = state.iter_files_mut().filter(|file| is_idle && file.needs_write());
            let segments = Vec::from_iter(segments.map(|file| file.segment.clone()));
            if segments.is_empty() {
                self.writer_wakeup.wait(&mut state);
            }
            let mut has_failed = false;
            for segment in &segments {
                let Some(batch) = state.find_file(segment).map(IncrementalFile::take_batch) else { continue };
                let timer = WriteTimer::start();
                state.write_progress_at = Some(timer.started_at);
                let report_progress = || self.state.lock().write_progress_at = Some(Instant::now());
                let write = || (batch.write_with_progress(report_progress), timer.stop());
                let (result, disabled_until) = MutexGuard::unlocked(&mut state, write);
                state.write_progress_at = None;
                has_failed = has_failed || result.is_err();
                state.inline_disabled_until = state.inline_disabled_until.max(disabled_until);
                if let Some(file) = state.find_file(segment) {
                    file.finish_batch(batch, result);
                }
                self.publish_state(&mut state);
            }
            // Closing a file that has been removed can take long.
            MutexGuard::unlocked(&mut state, || {
                drop(segments);
                std::thread::sleep(if has_failed { WRITE_RETRY_DELAY } else { Duration::ZERO });
            });
        }
    }

    pub(super) fn run_syncer(&self) {
        let mut state = self.state.lock();
        loop {
            let Some(file) = state.find_file_to_sync() else {
                let remaining_times =
                    state.iter_files_mut().map(|file| SYNC_PERIOD.saturating_sub(file.synced_at.elapsed()));
                let delay = remaining_times.filter(|delay| !delay.is_zero()).min().unwrap_or(SYNC_PERIOD / 2);
                self.syncer_wakeup.wait_for(&mut state, delay);
                continue;
            };
            let segment = file.segment.clone();
            let written_position = file.written;
            let started_at = Instant::now();
            file.synced_at = started_at;
            state.sync_started_at = Some(started_at);
            let result = MutexGuard::unlocked(&mut state, || segment.file.sync_data());
            state.sync_started_at = None;
            state.slow_sync_count += u64::from(started_at.elapsed() >= SLOW_SYNC_THRESHOLD);
            let mut final_batch = None;
            match (state.find_file(&segment), result) {
                (Some(file), Ok(())) => file.synced = written_position,
                // The kernel may have dropped the pages, and would report the next fsync as a success.
                (Some(file), Err(error)) => {
                    final_batch = Some(
                        file.mark_sync_failed(format!("cannot sync {}: {error}", segment.path.display())),
                    );
                }
                (None, _) => {}
            }
            self.publish_state(&mut state);
            MutexGuard::unlocked(&mut state, || {
                final_batch.map(|batch| batch.write());
                release_cache(segment, written_position.file_offset);
            });
        }
    }
}
