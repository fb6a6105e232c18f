//! Reports the progress of a long check on stderr.

use std::io::{self, Write};
use std::path::Path;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};

use super::report::format_size;

/// Runs `read`, which advances the bar by the bytes that it consumes.
///
/// Nothing is printed before the first `interval` has passed, or if it is zero. After that a terminal shows
/// the bar, and any other stderr gets one line per `interval`.
pub fn run_with_progress<T>(
    path: &Path,
    total_bytes: u64,
    interval: Duration,
    read: impl FnOnce(&ProgressBar) -> T,
) -> T {
    let style = ProgressStyle::with_template("{msg}: {percent}% of {decimal_total_bytes} {wide_bar}");
    let bar = &ProgressBar::with_draw_target(Some(total_bytes), ProgressDrawTarget::hidden())
        .with_style(style.expect("the progress template is valid"))
        .with_message(format!("reading {}", path.display()));
    let (stop_sender, stop_receiver) = mpsc::channel::<()>();
    let report_periodically = move || {
        while !interval.is_zero() && stop_receiver.recv_timeout(interval) == Err(RecvTimeoutError::Timeout) {
            let draw_target = ProgressDrawTarget::stderr();
            if !draw_target.is_hidden() {
                bar.set_draw_target(draw_target);
                return bar.tick();
            }
            let percent = bar.position().min(total_bytes) * 100 / total_bytes.max(1);
            let _ = writeln!(io::stderr(), "{}: {percent}% of {}", bar.message(), format_size(total_bytes));
        }
    };
    std::thread::scope(|scope| {
        // The check also works if the thread cannot start. Dropping the sender stops the thread.
        let _ = std::thread::Builder::new().spawn_scoped(scope, report_periodically);
        let _stop_sender = stop_sender;
        let result = read(bar);
        // `result` may keep a clone of the bar.
        bar.finish_and_clear();
        result
    })
}
