//! Keeps a running snapshot from costing writers long pauses, or the server much memory.

use std::io::{self, Write};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use kvd_engine::ProcessStats;

use crate::Server;

const CHECK_INTERVAL: Duration = Duration::from_millis(2);
/// Writes are throttled for this long and then let through, so that a hung disk does not block them.
const MIN_THROTTLE_DURATION: Duration = Duration::from_millis(1);
const MAX_THROTTLE_DURATION: Duration = Duration::from_millis(50);
const UNTHROTTLED_DURATION: Duration = Duration::from_micros(500);

/// The throttle duration doubles with each step of pending copies. A step is the memory in use divided by
/// this, and at least `MIN_STEP_BYTES`.
const STEP_MEMORY_DIVISOR: usize = 128;
const MIN_STEP_BYTES: usize = 1 << 20;
const WARNING_STEP_COUNT: usize = 4;

/// How long the snapshot thread runs without yielding while clients are active.
const TIME_SLICE: Duration = Duration::from_micros(500);
/// Clients count as active for this long after their last request.
const CLIENT_ACTIVITY_WINDOW: Duration = Duration::from_millis(50);

/// Call it on the snapshot thread. If that shares a core with busy clients, it then gets a third of it.
pub fn lower_priority() {
    let _ = rustix::process::nice(3);
}

/// A writer that yields the CPU periodically. If a snapshot shares a core with an I/O thread, the kernel
/// would otherwise let it run for several milliseconds at a time.
pub struct YieldingWriter<W> {
    pub sink: W,
    process: Arc<dyn ProcessStats>,
    slice_started_at: Instant,
    /// The total that had been read from clients at the last check.
    last_bytes_read: u64,
    /// When `last_bytes_read` last changed.
    last_activity_at: Instant,
}

impl<W> YieldingWriter<W> {
    pub fn new(sink: W, process: Arc<dyn ProcessStats>) -> Self {
        Self {
            sink,
            process,
            slice_started_at: Instant::now(),
            last_bytes_read: 0,
            last_activity_at: Instant::now(),
        }
    }

    fn yield_to_clients(&mut self) {
        let bytes_read = self.process.traffic().bytes_read.load(Relaxed);
        if bytes_read != self.last_bytes_read {
            self.last_bytes_read = bytes_read;
            self.last_activity_at = Instant::now();
        }
        if self.last_activity_at.elapsed() < CLIENT_ACTIVITY_WINDOW {
            // After a mere yield, the kernel often picks the same thread again.
            std::thread::sleep(Duration::from_micros(1));
        }
        self.slice_started_at = Instant::now();
    }
}

impl<W: Write> Write for YieldingWriter<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.slice_started_at.elapsed() > TIME_SLICE {
            self.yield_to_clients();
        }
        if bytes.is_empty() { Ok(0) } else { self.sink.write(bytes) }
    }

    fn flush(&mut self) -> io::Result<()> {
        self.sink.flush()
    }
}

/// Runs a snapshot's traversal of the keyspace, and throttles writers meanwhile if necessary.
pub fn run_with_write_throttle<T>(server: &Server, traverse: impl FnOnce() -> T) -> T {
    let (running_sender, finished) = mpsc::channel();
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().name("write-throttle".into());
        if let Err(error) = thread.spawn_scoped(scope, move || throttle_writes(server, &finished)) {
            tracing::warn!("cannot start the thread that throttles writes during a snapshot: {error}");
        }
        let _running_guard = running_sender;
        traverse()
    })
}

/// Throttles writers while they create copies of old values faster than the snapshot writes them.
fn throttle_writes(server: &Server, finished: &mpsc::Receiver<()>) {
    let step_bytes = MIN_STEP_BYTES.max(kvd_storage::memory::used_bytes() / STEP_MEMORY_DIVISOR);
    let sleep_while_running = |duration| finished.recv_timeout(duration) == Err(RecvTimeoutError::Timeout);
    let count_pending_steps =
        || server.daemon.engine.blocking_lock().db().keyspace().pending_copy_bytes() / step_bytes;
    let mut next_delay = CHECK_INTERVAL;
    let mut has_warned = false;
    while sleep_while_running(std::mem::replace(&mut next_delay, CHECK_INTERVAL)) {
        let step_count @ 1.. = count_pending_steps() else { continue };
        if step_count >= WARNING_STEP_COUNT && !std::mem::replace(&mut has_warned, true) {
            tracing::warn!(
                "throttling writes: keys change faster than the snapshot is written, and at least {} bytes of old \
                 values are pending",
                step_count * step_bytes
            );
        }
        server.daemon.barrier.set_throttled(true);
        let started_at = Instant::now();
        let throttle_duration =
            MAX_THROTTLE_DURATION.min(MIN_THROTTLE_DURATION * (1 << (step_count - 1).min(16)));
        while sleep_while_running(MIN_THROTTLE_DURATION)
            && started_at.elapsed() < throttle_duration
            && count_pending_steps() > 0
        {}
        server.daemon.barrier.set_throttled(false);
        next_delay = UNTHROTTLED_DURATION;
    }
}
