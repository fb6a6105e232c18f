//! A queue of lines, and the thread that writes them to one destination.

use std::io;
use std::sync::Arc;
use std::time::Instant;

use parking_lot::{Condvar, Mutex, MutexGuard};
use tracing::Level;

use super::line::LogLine;

/// While this many bytes are queued, further lines are counted and dropped.
const MAX_QUEUED_BYTES: usize = 1 << 20;

#[derive(Default)]
struct Queue {
    lines: Vec<LogLine>,
    queued_bytes: usize,
    dropped_count: u64,
    is_writing: bool,
}

#[derive(Clone, Default)]
pub struct Sink {
    queue: Arc<Mutex<Queue>>,
    queue_changed: Arc<Condvar>,
}

impl Sink {
    pub fn start(name: &str, write: impl Fn(&[LogLine]) + Send + 'static) -> io::Result<Self> {
        let sink = Self::default();
        let thread_sink = sink.clone();
        std::thread::Builder::new().name(name.into()).spawn(move || thread_sink.write_queued_lines(write))?;
        Ok(sink)
    }

    fn write_queued_lines(&self, write: impl Fn(&[LogLine])) {
        let mut queue = self.queue.lock();

        loop {
            self.queue_changed.wait_while(&mut queue, |queue| queue.lines.is_empty());
            let Queue { mut lines, dropped_count, .. } =
                std::mem::replace(&mut *queue, Queue { is_writing: true, ..Queue::default() });
            if dropped_count > 0 {
                let message = format!(
                    "{dropped_count} lines were dropped, as the log could not be written fast enough"
                );
                lines.push(LogLine::new(Level::WARN, message));
            }
            MutexGuard::unlocked(&mut queue, || write(&lines));
            queue.is_writing = false;
            self.queue_changed.notify_all();
        }
    }

    pub fn push(&self, line: LogLine) {
        let mut queue = self.queue.lock();
        if queue.queued_bytes >= MAX_QUEUED_BYTES {
            queue.dropped_count += 1;
        } else {
            queue.queued_bytes += line.get_memory_size();
            queue.lines.push(line);
            self.queue_changed.notify_all();
        }
    }

    pub fn flush(&self, deadline: Instant) {
        let is_busy = |queue: &mut Queue| queue.is_writing || !queue.lines.is_empty();
        self.queue_changed.wait_while_until(&mut self.queue.lock(), is_busy, deadline);
    }
}
