//! Checks a snapshot one value at a time, so that it need not fit in memory.

use std::fs::File;
use std::hash::{BuildHasher, RandomState};
use std::io::{BufRead, BufReader, Seek};
use std::path::Path;

use kvd_engine::Libraries;
use kvd_storage::Entry;
use kvd_storage::rdb::{ModuleAuxRecord, RdbError, RdbErrorKind, Reader, Record, ValueOptions, Version};
use siphasher::sip128::SipHasher13;

use super::progress::run_with_progress;
use super::report::{FileKind, Finding, RdbMetadata, RepairAction, Report, Status};
use super::summary::Summary;
use super::{Options, aof, to_file_error};
use crate::Error;

/// A damaged file may declare any number of keys.
const MAX_RESERVED_KEYS: u64 = 1 << 22;

/// Everything other than keys that was read from a snapshot.
#[derive(Default)]
pub struct SnapshotContents {
    pub metadata: RdbMetadata,
    pub functions: Vec<Vec<u8>>,
    pub module_aux: Vec<ModuleAuxRecord>,
    /// The oldest RDB version that can hold the keys.
    pub required_version: Version,
    /// The offset at which the last valid record ends, after decompression.
    pub end_offset: u64,
    /// The error that stopped the read, if any.
    pub error: Option<RdbError>,
    /// The number of bytes in the file after the snapshot.
    trailing_len: u64,
    is_followed_by_commands: bool,
}

/// Calls `visit` with the database index and entry of each key before the first error. Also returns the file
/// size.
pub fn read_snapshot(
    path: &Path,
    options: &Options,
    visit: impl FnMut(u64, &Entry),
) -> Result<(SnapshotContents, u64), Error> {
    let file = File::open(path).map_err(to_file_error(path))?;
    let len = file.metadata().map_err(to_file_error(path))?.len();
    let mut contents = SnapshotContents::default();
    let result = run_with_progress(path, len, options.progress, |progress| {
        let mut source = BufReader::with_capacity(1 << 20, progress.wrap_read(file));
        read_records(&mut source, &mut contents, visit)?;
        contents.trailing_len = source.stream_position().map_or(0, |offset| len.saturating_sub(offset));
        Ok(contents.is_followed_by_commands = matches!(source.fill_buf(), Ok([b'*' | b'#', ..])))
    });
    match result {
        Err(RdbError { kind: RdbErrorKind::Io(cause), .. }) => Err(to_file_error(path)(cause)),
        result => Ok((SnapshotContents { error: result.err(), ..contents }, len)),
    }
}

fn read_records(
    source: &mut dyn BufRead,
    contents: &mut SnapshotContents,
    mut visit: impl FnMut(u64, &Entry),
) -> Result<(), RdbError> {
    let mut reader = Reader::new(source, ValueOptions::default())?;
    contents.metadata.rdb_version = Some(reader.version().to_string());
    let mut db = 0;
    // A 128-bit hash identifies a key, and takes less memory than most keys.
    let mut key_hashes = foldhash::HashSet::default();
    let seed = RandomState::new().hash_one(());
    loop {
        match reader.next_record()? {
            Record::Key(entry, _) | Record::Expired(entry) => {
                if !key_hashes.insert(SipHasher13::new_with_keys(seed, db).hash(entry.key()).as_u128()) {
                    return Err(RdbError::duplicate_key(contents.end_offset, entry.key()));
                }
                contents.required_version = contents.required_version.max(Version::for_entry(&entry));
                visit(db, &entry);
            }
            Record::Select(db_index) => db = db_index,
            Record::Aux(name, value) => contents.metadata.apply_aux_field(&name, &value),
            Record::Function(source) => contents.functions.push(source),
            Record::ModuleAux(aux) => contents.module_aux.push(*aux),
            Record::SizeHint(key_count) => key_hashes.reserve(key_count.min(MAX_RESERVED_KEYS) as usize),
            Record::Empty => {}
            Record::End => return Ok(contents.end_offset = reader.offset()),
        }
        contents.end_offset = reader.offset();
    }
}

pub fn build_finding(path: &Path, error: &RdbError) -> Finding {
    let status = if error.kind.is_unsupported() { Status::Unsupported } else { Status::Damaged };
    Finding {
        status,
        file: path.into(),
        offset: Some(error.offset),
        message: error.to_string(),
        repair_action: RepairAction::None,
    }
}

pub fn check_snapshot(path: &Path, options: &Options) -> Result<Report, Error> {
    let mut summary = Summary::new(options.top);
    let (contents, len) = read_snapshot(path, options, |db, entry| summary.add(db, entry))?;
    if contents.is_followed_by_commands && path.extension().is_none_or(|extension| extension != "rdb") {
        return aof::check_aof(path, None, options);
    }
    summary.library_count = contents.functions.len();
    let mut report = Report::new(path, FileKind::Snapshot, vec![(path.into(), len)], summary);
    report.metadata = contents.metadata;
    if let Some(error) = &contents.error {
        let mut finding = build_finding(path, error);
        if finding.status == Status::Damaged && report.summary.key_count > 0 {
            finding.repair_action = RepairAction::Salvage {
                functions: contents.functions,
                module_aux: contents.module_aux,
                version: contents.required_version,
            };
        }
        report.finding = Some(finding);
    } else if let Err(error) = Libraries::load(contents.functions, 0) {
        report.finding = Some(Finding::for_file(
            Status::Unsupported,
            path,
            format!("cannot load a function library: {error}"),
        ));
    } else if contents.trailing_len > 0 {
        report.notes.push(format!(
            "{} bytes follow the snapshot's end, and a server ignores them",
            contents.trailing_len
        ));
    }
    Ok(report)
}
