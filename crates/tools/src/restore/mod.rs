//! `kvd restore` and `restore-keys`: point-in-time recovery.
//!
//! A restore reads the AOF twice. `scan` feeds the whole history to a `timeline`, in which `search` selects one
//! point. Then that point's generation is replayed up to it, and written as a snapshot.

mod destination;
mod error;
pub(crate) mod keys;
mod module_server;
pub(crate) mod output;
mod prefix;
pub(crate) mod scan;
mod search;
pub(crate) mod source;
mod time;
mod timeline;

use std::fmt::{self, Display};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use kvd_storage::KeyLayout;
use serde::Serialize;

pub use self::error::{RestoreError, UntilProblem};
use self::output::OutputFile;
use self::scan::{RecordedCommand, ScanOptions, scan_history};
use self::search::Search;
use self::source::{Generation, Source};
pub use self::time::{CoveredRange, Moment, UnixNanos, Until};
use self::timeline::{Location, Point};
use crate::admin::Output;
use crate::backup::is_repository;
use crate::backup::restore::SourceOptions;
use crate::backup::task::{run_blocking, run_until_signal};
use crate::check::progress::run_with_progress;
use crate::connect::parse_seconds;
use crate::replay::{DEFAULT_DATABASE_COUNT, Replayer};
use crate::{Error, escape_control_chars, listen_for_shutdown_signal, print_line};

const AFTER_HELP: &str = "\
The source is only read, so its server may be running. `kvd check SOURCE --flushes` and `--key KEY` list
writes with the times and offsets that --until accepts.

Exit codes: 0 written, 1 not written, 2 invalid arguments.

Examples:
  kvd restore /var/lib/kvd --until 2027-01-08T14:30:00Z --output before.rdb
  kvd restore /var/lib/kvd --until 48211 --shift-ttls --output before.rdb";

// The flags that select a moment, and say how to replay up to it. A doc comment here would appear in --help.
#[derive(clap::Args, Clone, Default)]
pub struct ReplayOptions {
    /// Leave out the writes from this RFC 3339 time or replication offset on [default: none]
    #[arg(long, value_name = "TIME|OFFSET")]
    pub until: Option<Until>,
    /// Postpone all expiry times, so that each key has the TTL that it had at that moment
    #[arg(long)]
    pub shift_ttls: bool,
    /// Also accept a moment among the writes that a rewind or a full sync has dropped
    #[arg(long)]
    pub include_dropped: bool,
    /// A module whose commands the AOF has: its path, and any arguments in the same word. Repeat it for each
    #[arg(long, value_name = "PATH")]
    pub loadmodule: Vec<String>,
}

/// The arguments of `kvd restore`.
#[derive(clap::Args)]
#[command(after_help = AFTER_HELP)]
pub struct Options {
    /// A server's data directory, an AOF directory, a manifest, a single-file AOF, a snapshot or a backup repository
    source: PathBuf,
    /// The snapshot to write. It must not exist
    #[arg(long, value_name = "FILE")]
    output: PathBuf,
    #[command(flatten)]
    replay: ReplayOptions,
    /// Print the report as JSON
    #[arg(long)]
    json: bool,
    /// The interval between progress updates on stderr; 0 disables them
    #[arg(long, value_name = "SECONDS", default_value = "2", value_parser = parse_seconds)]
    progress: Duration,
    #[command(flatten)]
    repository: SourceOptions,
}

/// What a restored snapshot has.
#[derive(Debug, Serialize)]
pub struct RestoreReport {
    /// `None` if the AOF has no timestamp there.
    pub time: Option<UnixNanos>,
    pub offset: u64,
    #[serde(rename = "keys")]
    pub key_count: usize,
    /// The keys whose expiry time is between `time` and now.
    #[serde(rename = "expired_keys")]
    pub expired_key_count: usize,
    pub notes: Vec<String>,
}

impl Display for RestoreReport {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} keys, as of {}", self.key_count, Moment { time: self.time, offset: self.offset })?;
        self.notes.iter().try_for_each(|note| write!(f, "\nNote: {note}"))
    }
}

/// The point that a restore stops at.
struct Selection {
    generation: Generation,
    point: Point,
    moment: Moment,
    layout: KeyLayout,
    problems: Vec<RestoreError>,
}

fn select_point(
    source_path: &Path,
    options: &ReplayOptions,
    progress_interval: Duration,
) -> Result<Selection, Error> {
    let Source { mut generations, mut problems } = Source::open(source_path)?;
    if options.until.is_none() {
        generations.drain(..generations.len() - 1);
        problems.clear();
    }
    let mut search = Search::new(options.until);
    let mut layout = KeyLayout::Single;
    // Without a table for each slot, every TRIMSLOTS would visit all keys.
    let select_layout = |command: &RecordedCommand| {
        if command.args.get(0).is_some_and(|name| name.eq_ignore_ascii_case(b"trimslots")) {
            layout = KeyLayout::Slotted;
        }
    };
    let scan_options =
        ScanOptions { source_path, progress_interval, includes_dropped: options.include_dropped };
    let result = scan_history(&generations, &scan_options, |point| search.visit_point(point), select_layout);
    problems.extend(result.problems);
    let ranges = result.ranges;
    match (search.finish(), options.until) {
        (Err(problem), Some(until)) => Err(RestoreError::Until { until, problem, ranges, problems }.into()),
        (Ok((point, moment)), until) if until.is_some() || problems.is_empty() => {
            let generation = generations.swap_remove(point.location.generation_index);
            Ok(Selection { generation, point, moment, layout, problems })
        }
        _ => Err(RestoreError::DamagedEnd { ranges, problems }.into()),
    }
}

fn replay_generation(
    generation: &Generation,
    end: Location,
    layout: KeyLayout,
    progress_interval: Duration,
) -> Result<Replayer, RestoreError> {
    run_with_progress(&generation.paths[0], generation.count_bytes(0), progress_interval, |progress| {
        let mut replayer = Replayer::new(DEFAULT_DATABASE_COUNT as usize, layout, progress);
        prefix::read_prefix(generation, end, &mut replayer)?;
        match (replayer.module_command.take(), replayer.library_error.take()) {
            (Some(name), _) => Err(RestoreError::MissingModule(name)),
            (_, Some(cause)) => Err(RestoreError::FunctionLibrary(cause)),
            _ => Ok(replayer),
        }
    })
}

/// Writes the data that `source` had at `options.until` to `output_file`. It blocks.
pub(crate) fn restore_snapshot(
    source: &Path,
    output_file: OutputFile,
    options: &ReplayOptions,
    progress_interval: Duration,
) -> Result<RestoreReport, Error> {
    let Selection { generation, point, moment, layout, problems } =
        select_point(source, options, progress_interval)?;
    if options.shift_ttls && moment.time.is_none() {
        return Err(RestoreError::UnknownTime.into());
    }
    let replayer = if options.loadmodule.is_empty() {
        replay_generation(&generation, point.location, layout, progress_interval)?
    } else {
        let path = module_server::replay_with_modules(
            &generation,
            point.location,
            &options.loadmodule,
            output_file.get_temporary_directory(),
        )?;
        let end = Location { file_index: 1, ..Location::default() };
        replay_generation(&Generation::from_snapshot(&path), end, KeyLayout::Single, progress_interval)?
    };

    let now_ms = kvd_net::unix_millis();
    let moment_ms = moment.time.map_or(now_ms, UnixNanos::to_millis);
    let ttl_shift_ms = if options.shift_ttls { now_ms.saturating_sub(moment_ms) } else { 0 };
    output_file.write_snapshot(&replayer, moment_ms, ttl_shift_ms)?;

    let keyspace = replayer.engine.db().keyspace();
    let entries = keyspace.databases().iter().flat_map(|database| database.iter());
    let expired_key_count = entries
        .filter(|entry| !options.shift_ttls && entry.is_expired(now_ms) && !entry.is_expired(moment_ms))
        .count();
    let mut notes = Vec::new();
    if expired_key_count > 0 {
        notes.push(format!(
            "{expired_key_count} keys have expired since then, and a server will skip them; --shift-ttls keeps them"
        ));
    }
    if point.is_replica && matches!(options.until, Some(Until::Time(_))) {
        notes.push(
            "this server was a replica then, so its times are later than the master's by its lag".into(),
        );
    }
    notes.extend(
        problems.iter().map(|problem| format!("another part of the history cannot be read: {problem}")),
    );
    let (time, offset) = (moment.time, moment.offset);
    Ok(RestoreReport { time, offset, key_count: keyspace.key_count(), expired_key_count, notes })
}

/// After a signal, the thread that owns the temporary files is abandoned, so they are removed here.
async fn restore_until_signal(options: &Options) -> Result<RestoreReport, Error> {
    let signal = listen_for_shutdown_signal()?;
    let output_file = OutputFile::create(&options.output)?;
    let temporary_directory = output_file.get_temporary_directory().to_owned();
    let (source, replay, interval) = (options.source.clone(), options.replay.clone(), options.progress);
    let restore = run_blocking(move || restore_snapshot(&source, output_file, &replay, interval));
    let result = run_until_signal(signal, restore).await;
    let _ = std::fs::remove_dir_all(temporary_directory);
    result
}

fn write_output(options: &Options, output: Output) -> Result<(), Error> {
    let Options { source, replay, repository, .. } = options;
    if is_repository(source) {
        return crate::block_on(repository.write_snapshot(source, replay, &options.output, output));
    }
    repository.check_unused(source)?;
    let report = crate::block_on(restore_until_signal(options))?;
    if !options.json {
        print_line(escape_control_chars(&format!("{}: {report}", options.output.display())));
    }
    Ok(output.print_json(report))
}

/// Runs `kvd restore`, and returns the exit code that `--help` documents.
pub fn run(options: &Options) -> ExitCode {
    let output = Output { is_json: options.json };
    if let Err(error) = write_output(options, output) {
        output.print_json(serde_json::json!({ "error": error.to_string() }));
        eprintln!("kvd restore: {}", escape_control_chars(&error.to_string()));
        return ExitCode::FAILURE;
    }
    ExitCode::SUCCESS
}
