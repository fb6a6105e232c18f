//! Runs the requests of several connections under one acquisition of the engine lock.
//!
//! Without pipelining, most of a request's cost outside the kernel is cache misses, the lock and the clock.
//! In a batch the misses of different clients overlap, and the other costs are paid once.

use std::future::poll_fn;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::task::Poll;

use parking_lot::Mutex;

use crate::connection::SharedConnection;
use crate::{CommitBarrier, Daemon, EngineGuard};

/// A batch with this many requests starts at once, while they are still in the CPU cache.
const MAX_BATCH_REQUESTS: usize = 512;
/// For the same reason, this many bytes of requests start a batch, and this many bytes of replies are sent
/// before it continues.
const MAX_BATCH_BYTES: usize = 64 * 1024;

/// After this many consecutive batches of one connection, the load counts as light.
const LIGHT_LOAD_BATCH_COUNT: usize = 16;

/// The connections that wait for the next batch, and the totals of their requests.
#[derive(Default)]
struct PendingRequests {
    connections: Vec<Arc<SharedConnection>>,
    request_count: usize,
    byte_count: usize,
}

#[derive(Default)]
pub(crate) struct ExecutionBatch {
    pending: Mutex<PendingRequests>,
    single_connection_streak: AtomicUsize,
}

impl Daemon {
    /// The task that joins first, or that fills the batch, runs it. The other tasks need not wake.
    pub(crate) async fn join_batch(
        &self,
        thread_index: usize,
        connection: Arc<SharedConnection>,
        request_count: usize,
        byte_count: usize,
    ) {
        let batch = &self.io_threads.threads[thread_index].batch;
        let (is_first, is_full) = {
            let mut pending = batch.pending.lock();
            pending.connections.push(connection);
            pending.request_count += request_count;
            pending.byte_count += byte_count;
            let is_full =
                pending.request_count >= MAX_BATCH_REQUESTS || pending.byte_count >= MAX_BATCH_BYTES;
            (pending.connections.len() == 1, is_full)
        };
        if is_first && !is_full {
            yield_to_ready_tasks().await;
        }
        if is_first || is_full {
            self.run_batch(batch).await;
        }
    }

    async fn run_batch(&self, batch: &ExecutionBatch) {
        let mut connections = std::mem::take(&mut *batch.pending.lock()).connections;
        // Tokio polls the task that it woke last first. This puts requests back in the order of their arrival.
        let rotation = connections.len().min(1);
        connections.rotate_left(rotation);
        let mut pending = &connections[..];
        let is_single_threaded = self.io_threads.active_count() == 1;
        while !pending.is_empty() {
            let engine = match (!is_single_threaded).then(|| self.engine.spin_for_lock()).flatten() {
                Some(engine) => engine,
                None => self.engine.lock_for_client().await,
            };
            pending = &pending[run_connections(&self.barrier, engine, pending)..];
        }
        let streak = if connections.len() > 1 {
            0
        } else {
            LIGHT_LOAD_BATCH_COUNT.min(batch.single_connection_streak.load(Relaxed) + 1)
        };
        batch.single_connection_streak.store(streak, Relaxed);
        if streak == LIGHT_LOAD_BATCH_COUNT && is_single_threaded {
            self.request_busy_poll();
        }
    }
}

/// Runs connections until their replies reach `MAX_BATCH_BYTES`. Returns how many have run.
fn run_connections(
    barrier: &CommitBarrier,
    mut engine: EngineGuard,
    connections: &[Arc<SharedConnection>],
) -> usize {
    let mut guards: Vec<_> = connections.iter().map(|connection| connection.lock()).collect();
    engine.begin_batch();
    guards
        .iter_mut()
        .flat_map(|guard| guard.as_mut())
        .for_each(|connection| connection.register_for_prefetch(&mut engine));
    let mut completed_count = 0;
    let mut output_bytes = 0;
    while completed_count < guards.len() && output_bytes < MAX_BATCH_BYTES {
        if let Some(connection) = guards[completed_count].as_mut() {
            connection.run_requests(&mut engine);
            output_bytes += connection.unsent_bytes();
        }
        completed_count += 1;
    }
    drop(engine);
    let has_valid_lease = barrier.has_valid_lease();
    guards[..completed_count]
        .iter_mut()
        .flat_map(|guard| guard.as_mut())
        .for_each(|connection| connection.leave_batch(has_valid_lease));
    completed_count
}

/// Goes to the back of the queue of tasks that are ready. Unlike `yield_now`, it costs no system call.
pub async fn yield_to_ready_tasks() {
    let mut has_yielded = false;
    poll_fn(|context| {
        if std::mem::replace(&mut has_yielded, true) {
            return Poll::Ready(());
        }
        context.waker().wake_by_ref();
        Poll::Pending
    })
    .await;
}
