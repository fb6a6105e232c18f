//! Progress reports and blocking work for the backup tools.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use indicatif::DecimalBytes;
use tokio::time::Instant;

use super::error::BackupError;
use crate::{Error, escape_line};

pub(super) const PROGRESS_INTERVAL: Duration = Duration::from_secs(2);

/// The bytes that a step has processed.
#[derive(Clone, Default)]
pub(super) struct Progress(Arc<AtomicU64>);

impl Progress {
    pub fn add_bytes(&self, len: usize) {
        self.0.fetch_add(len as u64, Relaxed);
    }

    /// Prints a line to stderr at each interval, until `step` completes.
    pub async fn report_during<T>(
        &self,
        action: &str,
        total_bytes: Option<u64>,
        step: impl Future<Output = T>,
    ) -> T {
        let started_at = Instant::now();
        let mut step = std::pin::pin!(step);
        loop {
            if let Ok(result) = tokio::time::timeout(PROGRESS_INTERVAL, &mut step).await {
                return result;
            }
            let bytes = self.0.load(Relaxed);
            let rate = DecimalBytes((bytes as f64 / started_at.elapsed().as_secs_f64()) as u64);
            let total = total_bytes.map(|total_bytes| format!(" of {}", DecimalBytes(total_bytes)));
            log_line(format_args!(
                "{action}: {}{}, {rate}/s",
                DecimalBytes(bytes),
                total.unwrap_or_default()
            ));
        }
    }
}

/// Prints a line to stderr. Unlike `eprintln!`, it does not panic if that is closed.
pub(super) fn log_line(line: impl std::fmt::Display) {
    use std::io::Write;
    let _ = writeln!(std::io::stderr(), "{}", escape_line(line));
}

/// Runs `work` on a new thread. Unlike tokio's blocking tasks, that does not delay an exit after a signal.
pub(crate) async fn run_blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, Error> + Send + 'static,
) -> Result<T, Error> {
    let (sender, receiver) = tokio::sync::oneshot::channel();
    std::thread::Builder::new().stack_size(8 << 20).spawn(move || drop(sender.send(work())))?;
    receiver.await.map_err(std::io::Error::other)?
}

/// Drops `step` when `signal` completes, so that its temporary files are removed.
pub(crate) async fn run_until_signal<T>(
    signal: impl Future<Output = ()>,
    step: impl Future<Output = Result<T, Error>>,
) -> Result<T, Error> {
    tokio::select! {
        result = step => result,
        () = signal => Err(BackupError::Interrupted.into()),
    }
}
