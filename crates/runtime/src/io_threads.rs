//! The I/O threads. Each is a separate runtime, with its own sockets and batches.
//!
//! One unsaturated thread serves clients with the fewest wake-ups and the largest batches. So the others are
//! active only while the load needs them, and connections move between threads.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use kvd_config::Settings;
use kvd_engine::{EngineMode, TrafficCounters};
use nix::time::ClockId;
use tokio::runtime::{Builder, Handle, Runtime};

use crate::Daemon;
use crate::execution_batch::ExecutionBatch;
use crate::thread_scaler::{LoadSample, ThreadScaler};

/// With more threads, the engine is the bottleneck.
const MAX_DEFAULT_THREADS: usize = 8;
const SCALING_PERIOD: Duration = Duration::from_millis(200);

/// Aligned so that no two threads write to one cache line.
#[repr(align(128))]
pub(crate) struct IoThread {
    pub runtime: Handle,
    pub batch: ExecutionBatch,
}

pub(crate) struct IoThreads {
    pub threads: Vec<IoThread>,
    active_count: AtomicUsize,
}

/// By default half of the cores, which leaves the others to the kernel's networking, the AOF and snapshots.
pub(crate) fn get_thread_count(settings: &Settings, mode: EngineMode) -> usize {
    let get_core_count = || std::thread::available_parallelism().map_or(1, usize::from);
    match settings.io_threads {
        0 if mode == EngineMode::Server => (get_core_count() / 2).clamp(1, MAX_DEFAULT_THREADS),
        thread_count => thread_count.max(1),
    }
}

impl IoThreads {
    /// The first runtime also runs every task that is not a client's connection.
    pub fn start(thread_count: usize, is_always_active: bool) -> io::Result<(Self, Vec<Runtime>)> {
        // A long script calls `block_in_place`, which a current-thread runtime does not support.
        let build_runtime =
            |_| Builder::new_multi_thread().worker_threads(1).thread_name("io").enable_all().build();
        let runtimes: Vec<_> = (0..thread_count).map(build_runtime).collect::<io::Result<_>>()?;
        let to_io_thread = |runtime: &Runtime| IoThread {
            runtime: runtime.handle().clone(),
            batch: ExecutionBatch::default(),
        };
        let active_count = if is_always_active { thread_count } else { 1 }.into();
        Ok((Self { threads: runtimes.iter().map(to_io_thread).collect(), active_count }, runtimes))
    }

    #[inline]
    pub fn active_count(&self) -> usize {
        self.active_count.load(Relaxed)
    }
}

impl Daemon {
    pub(crate) async fn scale_io_threads(self: Arc<Self>) {
        let IoThreads { threads, active_count } = &self.io_threads;
        if self.io_threads.active_count() == threads.len() {
            return;
        }
        let read_busy_times = || {
            let busy_time =
                threads.iter().map(|thread| thread.runtime.metrics().worker_total_busy_duration(0)).sum();
            let cpu_time = ClockId::CLOCK_PROCESS_CPUTIME_ID.now().map_or(Duration::ZERO, Duration::from);
            [busy_time, cpu_time, Duration::from_nanos(self.process.engine_nanos.load(Relaxed))]
        };
        let TrafficCounters { bytes_read, bytes_written } = &self.process.traffic;
        let read_traffic = || bytes_read.load(Relaxed) + bytes_written.load(Relaxed);
        let mut scaler = ThreadScaler::default();
        loop {
            let times_before = read_busy_times();
            let traffic_before = read_traffic();
            let started_at = Instant::now();
            tokio::time::sleep(SCALING_PERIOD).await;
            let times_after = read_busy_times();
            let elapsed = started_at.elapsed();
            let [busy_time, cpu_time, engine_time] = std::array::from_fn(|index| {
                times_after[index].saturating_sub(times_before[index]).div_duration_f64(elapsed)
            });
            let throughput = read_traffic().saturating_sub(traffic_before) as f64 / elapsed.as_secs_f64();
            // CPU time caps the load: another thread would not help one that is runnable but has no core.
            active_count.store(
                scaler.choose_thread_count(
                    threads.len(),
                    LoadSample { cpu_load: busy_time.min(cpu_time), engine_load: engine_time, throughput },
                ),
                Relaxed,
            );
        }
    }
}
