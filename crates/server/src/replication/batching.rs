//! Combines the writes of several clients into one packet for each replica.
//!
//! A packet costs the master and each replica as much as several small writes. So it waits for the clients whose
//! requests have already arrived, but never while the I/O thread is idle.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Replication;
use crate::Server;

/// A batch ends after this many polls of the sockets, this many bytes or this duration.
const MAX_POLL_COUNT: usize = 8;
const MAX_BATCH_BYTES: u64 = 16 * 1024;
const MAX_BATCH_DURATION: Duration = Duration::from_micros(500);

/// Wakes the senders after each batch. Then it writes the AOF, if replies wait for the members in any case, so that
/// the write overlaps their round trip.
pub async fn run_batching(server: Arc<Server>) {
    let replication = &server.replication;
    let mut batch_start = 0;
    loop {
        replication.stream_appended.notified().await;
        replication.wait_for_ready_writes(batch_start).await;
        {
            let state = replication.state.lock();
            batch_start = state.end_offset();
            state.replicas.values().for_each(|replica| replica.wakeup.notify_one());
        }
        kvd_runtime::yield_to_ready_tasks().await;
        server.aof.write_deferred();
    }
}

impl Replication {
    async fn wait_for_ready_writes(&self, batch_start: u64) {
        let started_at = Instant::now();
        for _ in 0..MAX_POLL_COUNT {
            let end_offset = self.barrier.stream_end();
            if end_offset.saturating_sub(batch_start) >= MAX_BATCH_BYTES {
                return;
            }
            // The runtime polls the sockets, without sleeping, before this task resumes.
            tokio::task::yield_now().await;
            // The connections that are ready join an execution batch, and then one of them runs it.
            kvd_runtime::yield_to_ready_tasks().await;
            kvd_runtime::yield_to_ready_tasks().await;
            if self.barrier.stream_end() == end_offset || started_at.elapsed() >= MAX_BATCH_DURATION {
                return;
            }
        }
    }
}
