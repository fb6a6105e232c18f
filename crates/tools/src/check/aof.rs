//! Checks an AOF by replaying it.

use std::io;
use std::path::{Path, PathBuf};

use kvd_atomic_file::get_directory;
use kvd_storage::KeyLayout;
use kvd_storage::aof::{self, AofError, Manifest, ManifestError, ReadError};
use kvd_storage::rdb::{RdbError, RdbErrorKind};

use super::progress::run_with_progress;
use super::report::{FileKind, Finding, RepairAction, Report, Status};
use super::summary::Summary;
use super::{Options, snapshot, to_file_error};
use crate::Error;
use crate::replay::Replayer;

pub fn check_manifest(path: &Path, options: &Options) -> Result<Report, Error> {
    let build_failed_report = |finding| Report {
        finding: Some(finding),
        ..Report::new(path, FileKind::Aof, Vec::new(), Summary::new(0))
    };
    match Manifest::read(path) {
        Ok(manifest) => {
            match manifest
                .resolve_paths(get_directory(path))
                .iter()
                .find(|file| matches!(file.try_exists(), Ok(false)))
            {
                Some(file) => Ok(build_failed_report(Finding::for_file(
                    Status::Damaged,
                    file,
                    "the file is in the manifest, but does not exist",
                ))),
                None => check_aof(path, Some(&manifest), options),
            }
        }
        Err(ManifestError::Io(cause)) if cause.kind() != io::ErrorKind::InvalidData => {
            Err(to_file_error(path)(cause))
        }
        Err(error) => Ok(build_failed_report(Finding::for_file(Status::Damaged, path, error))),
    }
}

/// If `manifest` is `None`, `path` is a single-file AOF.
pub fn check_aof(path: &Path, manifest: Option<&Manifest>, options: &Options) -> Result<Report, Error> {
    let paths = manifest.map_or(vec![path.into()], |manifest| manifest.resolve_paths(get_directory(path)));
    let get_path_and_size =
        |path: &PathBuf| Ok((path.clone(), path.metadata().map_err(to_file_error(path))?.len()));
    let files = paths.iter().map(get_path_and_size).collect::<Result<Vec<_>, Error>>()?;
    let total_bytes = files.iter().map(|file| file.1).sum();
    let (result, replayer) = run_with_progress(path, total_bytes, options.progress, |progress| {
        let mut replayer = Replayer::new(options.databases as usize, KeyLayout::Single, progress);
        (aof::read_files(&paths, &mut replayer), replayer)
    });
    let Replayer { engine, metadata, unchecksummed_bytes, library_error, module_command, .. } = replayer;

    let mut summary = Summary::new(options.top);
    summary.library_count = engine.collect_library_sources().len();
    for (db, database) in engine.db().keyspace().databases().iter().enumerate() {
        database.iter().for_each(|entry| summary.add(db as u64, entry));
    }
    let mut report = Report { metadata, ..Report::new(path, FileKind::Aof, files, summary) };
    match result {
        Ok(read_summary) => {
            report.finding = read_summary.torn_tail.zip(paths.last()).map(|(torn_tail, file)| {
                let message = format!(
                    "the last write is incomplete; {} bytes from offset {} cannot be loaded",
                    torn_tail.dropped_bytes, torn_tail.offset
                );
                Finding {
                    offset: Some(torn_tail.offset),
                    repair_action: RepairAction::TruncateTail(torn_tail),
                    ..Finding::for_file(Status::TornTail, file, message)
                }
            });
            if read_summary.has_discontinuity {
                report.notes.push("writes may be missing: the AOF was repaired, or an fsync failed".into());
            }
        }
        Err(error) => report.finding = Some(build_finding(error, manifest)?),
    }
    report.finding = library_error
        .map(|cause| Finding::for_file(Status::Unsupported, &paths[0], cause))
        .or(report.finding);
    if let Some(name) = module_command {
        report.notes.push(format!(
            "{name} is a module's command, so the writes from there on were checked but not run, and are not counted"
        ));
    }
    if unchecksummed_bytes > 0 && report.finding.is_none() {
        report.notes.push(format!(
            "{unchecksummed_bytes} bytes of commands have no checksum, because kvd did not write them"
        ));
    }
    Ok(report)
}

fn build_finding(
    AofError { path, cause: read_error }: AofError,
    manifest: Option<&Manifest>,
) -> Result<Finding, Error> {
    let build_at_offset =
        |status, offset| Finding { offset: Some(offset), ..Finding::for_file(status, &path, &read_error) };
    Ok(match read_error {
        ReadError::Corrupt { offset, .. } => Finding {
            repair_action: RepairAction::TruncateAtOffset { offset, manifest: manifest.cloned() },
            ..build_at_offset(Status::Damaged, offset)
        },
        ReadError::UnsupportedFormat(offset) | ReadError::Rejected { offset, .. } => {
            build_at_offset(Status::Unsupported, offset)
        }
        ReadError::Io(cause) | ReadError::Snapshot(RdbError { kind: RdbErrorKind::Io(cause), .. }) => {
            return Err(to_file_error(&path)(cause));
        }
        ReadError::Snapshot(error) => snapshot::build_finding(&path, &error),
    })
}
