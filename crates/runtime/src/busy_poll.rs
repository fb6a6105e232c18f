//! Busy-polls on the I/O thread while a single write waits for the members' acknowledgements.
//!
//! Waking an idle core takes as long as a replica needs for a write. The polling thread yields to all others,
//! and backs off if the members take longer than `MAX_POLL_DURATION`.

use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::{CommitBarrier, CommitLimit, Daemon};

const MAX_POLL_DURATION: Duration = Duration::from_micros(150);
/// The backoff after an unsuccessful poll doubles with each consecutive failure.
const MIN_BACKOFF: Duration = Duration::from_millis(1);
const MAX_BACKOFF: Duration = Duration::from_secs(1);

impl Daemon {
    /// Starts busy-polling if a write waits for the members. Call it after a batch, while the load is light.
    #[inline]
    pub(crate) fn request_busy_poll(&self) {
        if self.barrier.get_limit(CommitLimit::Members) < self.barrier.stream_end() {
            self.busy_poll_signal.notify_waiters();
        }
    }

    pub(crate) async fn run_busy_poller(self: Arc<Self>) {
        let mut backoff = MIN_BACKOFF;
        loop {
            self.busy_poll_signal.notified().await;
            if busy_poll(&self.barrier).await {
                backoff = MIN_BACKOFF;
            } else {
                tokio::time::sleep(backoff).await;
                backoff = MAX_BACKOFF.min(backoff * 2);
            }
        }
    }
}

/// Returns whether the members caught up in time.
async fn busy_poll(barrier: &CommitBarrier) -> bool {
    let stream_end = barrier.stream_end();
    let started_at = Instant::now();
    loop {
        // The runtime polls the sockets, without sleeping, before this task resumes.
        tokio::task::yield_now().await;
        // On a busy machine, yielding can take longer than sleeping would have.
        let is_within_limit = started_at.elapsed() <= MAX_POLL_DURATION;
        if !is_within_limit || barrier.get_limit(CommitLimit::Members) >= stream_end {
            return is_within_limit;
        }
        std::thread::yield_now();
    }
}
