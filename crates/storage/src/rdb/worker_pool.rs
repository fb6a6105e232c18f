//! The worker threads that decode values during a load.

use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread::{Builder, Scope, available_parallelism};

/// With more workers, the thread that reads and inserts is the bottleneck.
const MAX_THREADS: usize = 3;
const JOBS_PER_THREAD: usize = 6;

struct Worker<Job, Output> {
    job_sender: Sender<Job>,
    result_receiver: Receiver<Output>,
}

/// Distributes jobs round-robin, and returns their results in submission order.
pub struct WorkerPool<Job, Output> {
    workers: Vec<Worker<Job, Output>>,
    submitted_count: usize,
    received_count: usize,
}

impl<Job: Send, Output: Send> WorkerPool<Job, Output> {
    pub fn empty() -> Self {
        Self { workers: Vec::new(), submitted_count: 0, received_count: 0 }
    }

    /// Spawns one worker for each core except the caller's. Workers that fail to spawn are omitted.
    pub fn spawn<'scope>(
        scope: &'scope Scope<'scope, '_>,
        run_job: impl Fn(Job) -> Output + Copy + Send + 'scope,
    ) -> Self
    where
        Job: 'scope,
        Output: 'scope,
    {
        let worker_count =
            available_parallelism().map_or(0, |core_count| core_count.get() - 1).min(MAX_THREADS);
        let workers = (0..worker_count).filter_map(|_| {
            let (job_sender, job_receiver) = channel();
            let (result_sender, result_receiver) = channel();
            let run = move || {
                let _ = job_receiver.into_iter().try_for_each(|job| result_sender.send(run_job(job)));
                crate::memory::flush_thread_state();
            };
            Builder::new()
                .name("load".into())
                .spawn_scoped(scope, run)
                .ok()
                .map(|_| Worker { job_sender, result_receiver })
        });
        Self { workers: workers.collect(), ..Self::empty() }
    }

    pub fn has_capacity(&self) -> bool {
        self.submitted_count - self.received_count < self.workers.len() * JOBS_PER_THREAD
    }

    /// Call only while [`Self::has_capacity`].
    pub fn submit(&mut self, job: Job) {
        self.workers[self.submitted_count % self.workers.len()]
            .job_sender
            .send(job)
            .expect("a worker runs until its job channel closes");
        self.submitted_count += 1;
    }

    /// Returns the next result. Returns `None` if no job is outstanding, or if the result is not ready and
    /// `should_block` is false.
    pub fn receive(&mut self, should_block: bool) -> Option<Output> {
        let result_receiver = (self.received_count < self.submitted_count)
            .then(|| &self.workers[self.received_count % self.workers.len()].result_receiver)?;
        let output = if should_block {
            result_receiver.recv().expect("every job has a result")
        } else {
            result_receiver.try_recv().ok()?
        };
        self.received_count += 1;
        Some(output)
    }
}
