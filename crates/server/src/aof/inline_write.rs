//! Writes by the thread that has appended, which save a reply two context switches.

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use nix::sys::resource::{UsageWho, getrusage};

use super::incremental_file::WriteBatch;
use super::{Aof, AofState};

/// Larger batches are left to the writer thread.
const MAX_INLINE_BYTES: usize = 256 * 1024;
/// After a write that blocked for this long, the writer thread does all writes for `INLINE_WRITE_BACKOFF`.
const SLOW_WRITE_THRESHOLD: Duration = Duration::from_millis(2);
const INLINE_WRITE_BACKOFF: Duration = Duration::from_secs(1);

/// Distinguishes a write that waits for the disk from one whose thread is preempted.
pub(super) struct WriteTimer {
    pub started_at: Instant,
    sleep_count: Option<i64>,
}

fn count_thread_sleeps() -> Option<i64> {
    getrusage(UsageWho::RUSAGE_THREAD).ok().map(|usage| usage.voluntary_context_switches())
}

impl WriteTimer {
    pub fn start() -> Self {
        Self { started_at: Instant::now(), sleep_count: count_thread_sleeps() }
    }

    /// Call it on the thread that has written. Returns until when inline writes must stop, if the write was slow.
    pub fn stop(self) -> Option<Instant> {
        let now = Instant::now();
        let is_slow = now - self.started_at > SLOW_WRITE_THRESHOLD
            && (self.sleep_count.is_none() || count_thread_sleeps() != self.sleep_count);
        is_slow.then(|| now + INLINE_WRITE_BACKOFF)
    }
}

impl AofState {
    /// Returns a batch for each incremental file that is expected to be written quickly.
    fn take_inline_batches(&mut self, now: Instant) -> [Option<WriteBatch>; 2] {
        let is_fast = self.write_progress_at.is_none()
            && self.sync_started_at.is_none()
            && !self.rewrites.is_syncing
            && self.inline_disabled_until.is_none_or(|deadline| deadline <= now);
        [&mut self.current, &mut self.next].map(|file| {
            let file = file.as_mut().filter(|file| is_fast && file.is_required)?;
            let is_small = (1..=MAX_INLINE_BYTES).contains(&file.unwritten_bytes());
            (is_small && file.needs_write() && file.failure.is_none()).then(|| file.take_batch())
        })
    }
}

impl Aof {
    /// Writes what [`Aof::append`] has queued, or leaves it to the writer thread. The disk may hang, so the caller
    /// must hold no lock.
    #[inline]
    pub fn write_appended(&self) {
        if self.has_appended.load(Relaxed) && self.has_appended.swap(false, Relaxed) {
            self.write_inline();
        }
    }

    /// Leaves the queued bytes to [`Aof::write_deferred`] instead.
    #[inline]
    pub fn defer_write(&self) {
        if self.has_appended.swap(false, Relaxed) {
            self.is_write_deferred.store(true, Relaxed);
        }
    }

    /// Like [`Aof::write_appended`], after [`Aof::defer_write`].
    pub fn write_deferred(&self) {
        if self.is_write_deferred.swap(false, Relaxed) {
            self.write_inline();
        }
    }

    fn write_inline(&self) {
        let now = Instant::now();
        let mut state = self.state.lock();
        let batches = state.take_inline_batches(now);
        if batches.iter().all(Option::is_none) {
            return self.schedule_write(&mut state);
        }
        state.write_progress_at = Some(now);
        drop(state);
        let timer = WriteTimer::start();
        // Declared before the guard, so that a file which was replaced meanwhile is closed after it.
        let mut writes = batches.map(|batch| batch.map(|batch| (batch.write(), batch)));
        let disabled_until = timer.stop();
        let state = &mut *self.state.lock();
        for write in &mut writes {
            if let Some(file) = write.as_ref().and_then(|(_, batch)| state.find_file(&batch.segment))
                && let Some((result, batch)) = write.take()
            {
                file.finish_batch(batch, result);
            }
        }
        state.write_progress_at = None;
        state.inline_disabled_until = state.inline_disabled_until.max(disabled_until);
        self.schedule_write(state);
    }
}
