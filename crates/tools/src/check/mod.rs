//! `kvd check`: verifies, summarises and repairs snapshots and AOFs.

mod aof;
pub(crate) mod progress;
mod repair;
mod report;
mod snapshot;
mod summary;
pub(crate) mod targets;
mod writes;

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

pub(crate) use self::report::RdbMetadata;
use self::report::{Report, Status};
use self::targets::Target;
use crate::connect::parse_seconds;
use crate::replay::DEFAULT_DATABASE_COUNT;
use crate::{Error, print_line};

const AFTER_HELP: &str = "\
Exit codes:
  0  All files are valid, or were repaired
  1  A file is damaged, or has data that kvd cannot load
  2  The check or the repair could not run
  3  The only problem is an AOF's torn tail, which a server truncates at startup

Examples:
  kvd check /var/lib/kvd
  kvd check backup.rdb --top 50 --json
  kvd check /var/lib/kvd --flushes --key cart:17
  kvd check /var/lib/kvd/appendonlydir --repair";

/// Why a check or a repair could not run.
#[derive(Debug, thiserror::Error)]
pub enum CheckError {
    #[error("{}: the path is neither a file nor a directory", .0.display())]
    UnsupportedFileType(PathBuf),
    #[error("{}: the directory has no .rdb, .aof or .manifest file, and no subdirectory with a manifest", .0.display())]
    NoDataFiles(PathBuf),
    #[error("{}: a server is using this directory; stop it before a repair", .0.display())]
    DirectoryInUse(PathBuf),
    #[error("{}: cannot back up the original files, so nothing was changed: {cause}", directory.display())]
    Backup { directory: PathBuf, cause: io::Error },
}

/// The arguments of `kvd check`.
#[derive(clap::Args)]
#[command(after_help = AFTER_HELP)]
pub struct Options {
    /// A snapshot, a single-file AOF, a manifest, an AOF directory or a server's data directory
    path: PathBuf,
    /// Discard the damaged data and everything after it. The original files are backed up first
    #[arg(long)]
    repair: bool,
    /// Print the report as JSON
    #[arg(long)]
    json: bool,
    /// The number of largest keys to list
    #[arg(long, value_name = "COUNT", default_value_t = 10)]
    top: usize,
    /// The interval between progress updates on stderr; 0 disables them
    #[arg(long, value_name = "SECONDS", default_value = "2", value_parser = parse_seconds)]
    progress: Duration,
    /// The number of databases that an AOF may use
    #[arg(long, value_name = "COUNT", default_value_t = DEFAULT_DATABASE_COUNT, value_parser = clap::value_parser!(u32).range(1..=1 << 20))]
    databases: u32,
    #[command(flatten)]
    listing: writes::ListOptions,
}

/// Runs the check, and returns the exit code that `--help` documents.
pub fn run(options: &Options) -> ExitCode {
    let mut reports = Vec::new();
    let result = if options.listing.is_requested() {
        writes::list_writes(options).map(|is_complete| (!is_complete).then_some(Status::Damaged))
    } else {
        check_all(options, &mut reports).map(|()| reports.iter().map(Report::status).max())
    };
    if options.json && (result.is_err() || !options.listing.is_requested()) {
        print_line(report::format_json(&reports, result.as_ref().err()));
    }
    match result {
        Ok(None | Some(Status::Valid)) => ExitCode::SUCCESS,
        Ok(Some(Status::Damaged | Status::Unsupported)) => ExitCode::from(1),
        Ok(Some(Status::TornTail)) => ExitCode::from(3),
        Err(error) => {
            let _ = writeln!(io::stderr(), "kvd check: {error}");
            ExitCode::from(2)
        }
    }
}

fn check_all(options: &Options, reports: &mut Vec<Report>) -> Result<(), Error> {
    let targets = targets::find_targets(&options.path)?;
    let _locks = options.repair.then(|| repair::lock_directories(&targets)).transpose()?;
    for target in &targets {
        let mut report = check_target(target, options)?;
        if options.repair
            && let Some(repair) = repair::repair_files(&report, options)?
        {
            report = Report { repair: Some(repair), ..check_target(target, options)? };
        }
        if !options.json {
            print_line(format_args!("{}{report}", if reports.is_empty() { "" } else { "\n" }));
        }
        reports.push(report);
    }
    Ok(())
}

fn check_target(target: &Target, options: &Options) -> Result<Report, Error> {
    match target {
        Target::Snapshot(path) => snapshot::check_snapshot(path, options),
        Target::SingleFileAof(path) => aof::check_aof(path, None, options),
        Target::Manifest(path) => aof::check_manifest(path, options),
    }
}

pub(crate) fn to_file_error(path: &std::path::Path) -> impl Fn(io::Error) -> Error {
    |cause| Error::File { path: path.into(), cause }
}
