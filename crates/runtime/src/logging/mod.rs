//! The log: lines of text or JSON, on standard output or in `logfile`, and in syslog.
//!
//! Logging never blocks on a destination, so it is safe anywhere, also with the engine locked.

mod line;
mod sink;

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::net::UnixDatagram;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicU8, Ordering::Relaxed};
use std::time::{Duration, Instant};

use kvd_config::{LogFormat, LogLevel, Settings};
use parking_lot::Mutex;
use tracing::{Event, Level, Metadata, Subscriber};
use tracing_subscriber::filter::dynamic_filter_fn;
use tracing_subscriber::layer::Context;
use tracing_subscriber::prelude::*;

use self::line::LogLine;
use self::sink::Sink;
use crate::StartError;

const SYSLOG_SOCKET: &str = "/dev/log";
/// How long an exit waits for a destination that is blocked.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(2);

static MIN_LEVEL: AtomicU8 = AtomicU8::new(LogLevel::Notice as u8);
static FORMAT: Mutex<LogFormat> = Mutex::new(LogFormat::Text);
/// Whether the log goes to a file or to syslog.
static IS_REDIRECTED: AtomicBool = AtomicBool::new(false);
static SINKS: OnceLock<Vec<Sink>> = OnceLock::new();

/// Applies the settings that can change at run time.
pub fn apply_settings(settings: &Settings) {
    MIN_LEVEL.store(settings.loglevel as u8, Relaxed);
    *FORMAT.lock() = settings.log_format;
}

fn to_log_level(level: Level) -> LogLevel {
    match level {
        Level::TRACE => LogLevel::Debug,
        Level::DEBUG => LogLevel::Verbose,
        Level::INFO => LogLevel::Notice,
        Level::WARN | Level::ERROR => LogLevel::Warning,
    }
}

fn is_enabled(event: &Metadata) -> bool {
    to_log_level(*event.level()) as u8 >= MIN_LEVEL.load(Relaxed) && event.target().starts_with("kvd")
}

struct SinkLayer;

impl<S: Subscriber> tracing_subscriber::Layer<S> for SinkLayer {
    fn on_event(&self, event: &Event, _: Context<S>) {
        let line = LogLine::from_event(event);
        SINKS.get().into_iter().flatten().for_each(|sink| sink.push(line.clone()));
    }
}

pub fn get_log_path(settings: &Settings) -> Option<PathBuf> {
    settings.logfile.as_ref().map(|file| settings.dir.join(file))
}

pub fn to_start_error(settings: &Settings, error: io::Error) -> StartError {
    StartError::new(format_args!("log to {}", get_log_path(settings).unwrap_or_default().display()), error)
}

fn open_log_file(path: &Path) -> io::Result<File> {
    File::options().create(true).append(true).mode(0o640).open(path)
}

/// The file is opened for each write, so that it can be rotated without a signal.
fn write_lines(file: Option<&Path>, lines: &[LogLine]) {
    let format = *FORMAT.lock();
    let text: String = lines.iter().map(|line| line.format_line(format) + "\n").collect();
    if file
        .is_none_or(|path| open_log_file(path).and_then(|mut file| file.write_all(text.as_bytes())).is_err())
    {
        let _ = io::stdout().write_all(text.as_bytes());
    }
}

fn start_syslog_sink(settings: &Settings) -> io::Result<Sink> {
    let socket = UnixDatagram::unbound()?;
    let facility = settings.syslog_facility;
    let ident = String::from_utf8_lossy(&settings.syslog_ident).into_owned();
    // The socket is not connected, so the syslog daemon may start late or restart.
    let send_line = move |line: &LogLine| {
        _ = socket.send_to(line.format_for_syslog(facility, &ident).as_bytes(), SYSLOG_SOCKET)
    };
    Sink::start("syslog", move |lines| lines.iter().for_each(&send_line))
}

pub fn init_logging(settings: &Settings) -> io::Result<()> {
    apply_settings(settings);
    let file = get_log_path(settings);
    file.as_deref().map(open_log_file).transpose()?;
    IS_REDIRECTED.store(file.is_some() || settings.syslog_enabled, Relaxed);
    let mut sinks = vec![Sink::start("log", move |lines| write_lines(file.as_deref(), lines))?];
    sinks.extend(settings.syslog_enabled.then(|| start_syslog_sink(settings)).transpose()?);
    let _ = SINKS.set(sinks);

    let print_panic = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        print_panic(log_fatal_error(panic));
    }));
    let layer = SinkLayer.with_filter(dynamic_filter_fn(|event, _| is_enabled(event)));
    tracing::subscriber::set_global_default(tracing_subscriber::registry().with(layer))
        .map_err(io::Error::other)
}

/// Logs the cause of an exit, and flushes. The caller prints it on standard error.
pub fn log_fatal_error<T: std::fmt::Display>(cause: T) -> T {
    if IS_REDIRECTED.load(Relaxed) {
        tracing::error!("{cause}");
    }
    flush();
    cause
}

/// Waits up to `FLUSH_TIMEOUT` for all lines to be written. Call it before the process exits.
pub fn flush() {
    let deadline = Instant::now() + FLUSH_TIMEOUT;
    SINKS.get().into_iter().flatten().for_each(|sink| sink.flush(deadline));
}
