//! Reads the history of an AOF in order, without running its commands.
//!
//! Generations overlap, because writes go to the old and the new file during a rewrite. Each is read up to the
//! position at which the next one starts.

use std::fs::File;
use std::io::{BufRead, BufReader, Seek};
use std::path::Path;
use std::time::Duration;

use indicatif::ProgressBar;
use kvd_resp::{Args, Limits, RequestBatch, parse_u64};
use kvd_storage::aof::{
    AofError, CommandBatch, Corruption, ReadError, Reader, ReaderItem, Stamp, StreamPosition, WriteTime,
};
use kvd_storage::rdb::{self, RdbError, Record, ValueOptions};

use super::RestoreError;
use super::source::Generation;
use super::time::{CoveredRange, UnixNanos};
use super::timeline::{Location, Point, PositionKind, Timeline};
use crate::check::progress::run_with_progress;

/// A command of the history. Those of a transaction share its time and offset.
pub struct RecordedCommand<'a> {
    pub args: Args<'a>,
    pub db: usize,
    pub time: Option<UnixNanos>,
    /// `None` in the patch of a rewind.
    pub offset: Option<u64>,
    /// A later rewind or full sync has discarded it.
    pub is_dropped: bool,
}

pub struct ScanOptions<'a> {
    /// What the progress bar names.
    pub source_path: &'a Path,
    pub progress_interval: Duration,
    /// Treats dropped writes like any other.
    pub includes_dropped: bool,
}

pub struct ScanResult {
    pub ranges: Vec<CoveredRange>,
    /// Each has ended one generation early.
    pub problems: Vec<RestoreError>,
}

/// What precedes the stream in an incremental file.
#[derive(Default)]
struct FileHeader {
    /// The end of the RDB, in a single-file AOF.
    commands_offset: u64,
    position: Option<(StreamPosition, Option<Stamp>)>,
    /// The offset from which a later sync has dropped this file's stream.
    dropped_from: Option<u64>,
}

struct GenerationHeader {
    /// The base's creation time.
    base_time: Option<WriteTime>,
    /// One for each incremental file.
    files: Vec<FileHeader>,
}

/// Returns the RDB's `ctime`. It reads only the auxiliary fields, unless `reads_keys` is set.
pub(super) fn read_creation_time(
    source: &mut dyn BufRead,
    reads_keys: bool,
) -> Result<Option<u64>, RdbError> {
    let mut reader = rdb::Reader::new(source, ValueOptions::default())?;
    let mut seconds = None;
    loop {
        match reader.next_record()? {
            Record::Aux(name, value) => seconds = parse_u64(&value).filter(|_| name == b"ctime").or(seconds),
            Record::End => return Ok(seconds),
            _ if reads_keys => {}
            _ => return Ok(seconds),
        }
    }
}

/// Returns the position that precedes the file's stream. An error is reported when the file is scanned.
fn find_first_position(file: File, commands_offset: u64) -> Option<(StreamPosition, Option<Stamp>)> {
    let mut reader = Reader::new(file, commands_offset).ok()?;
    loop {
        match reader.next_item().ok()?? {
            ReaderItem::Position(position, stamp) => return Some((position, stamp)),
            ReaderItem::Commands(batch) if batch.is_local => {}
            ReaderItem::Commands(_) => return None,
        }
    }
}

fn read_header(generation: &Generation, includes_dropped: bool) -> Result<GenerationHeader, AofError> {
    let read_first_file = || -> Result<_, ReadError> {
        let mut source = BufReader::new(generation.open_file(0)?);
        if !rdb::has_signature(source.fill_buf()?) {
            return Ok((None, 0));
        }
        let is_preamble = generation.first_incremental_index == 0;
        let seconds = read_creation_time(&mut source, is_preamble).map_err(ReadError::Snapshot)?;
        Ok((seconds.map(WriteTime::Seconds), source.stream_position()?))
    };
    let (base_time, rdb_len) =
        read_first_file().map_err(|cause| AofError { path: generation.paths[0].clone(), cause })?;
    let read_file_header = |index| {
        let commands_offset = if index == 0 { rdb_len } else { 0 };
        let mut position =
            generation.open_file(index).ok().and_then(|file| find_first_position(file, commands_offset));
        if includes_dropped && let Some((_, Some(stamp))) = &mut position {
            stamp.dropped_from = None;
        }
        FileHeader { commands_offset, position, dropped_from: None }
    };
    let files = (generation.first_incremental_index..generation.paths.len()).map(read_file_header).collect();
    Ok(GenerationHeader { base_time, files })
}

/// A sync drops a tail that may have begun several rewrites earlier.
fn mark_dropped_tails(headers: &mut [Result<GenerationHeader, AofError>]) {
    let mut dropped_from = None;
    for file in headers.iter_mut().flatten().flat_map(|header| &mut header.files).rev() {
        file.dropped_from = dropped_from;
        dropped_from = match file.position {
            Some((_, Some(stamp))) if stamp.follows_gap => stamp.dropped_from,
            Some(_) => dropped_from,
            None => None,
        };
    }
}

struct Scanner<'a, P, C> {
    timeline: Timeline<P>,
    visit_command: C,
    progress: &'a ProgressBar,
    requests: RequestBatch,
    location: Location,
    db: usize,
    /// The position at which the next generation continues this one.
    next_start: Option<StreamPosition>,
    has_reached_next: bool,
}

impl<P: FnMut(&Point), C: FnMut(&RecordedCommand)> Scanner<'_, P, C> {
    fn check_next_start(&mut self) {
        self.has_reached_next |= self.next_start.as_ref().is_some_and(|start| self.timeline.is_at(start));
    }

    fn scan_generation(
        &mut self,
        generation: &Generation,
        header: &GenerationHeader,
    ) -> Result<(), RestoreError> {
        let mut kind =
            PositionKind::GenerationStart { is_reached: std::mem::take(&mut self.has_reached_next) };
        if header.files.first().is_none_or(|file| file.position.is_none()) {
            self.location.file_index = generation.first_incremental_index;
            self.timeline.dropped_from = None;
            self.timeline.handle_base(header.base_time, self.location);
        }
        for (file_index, file) in (generation.first_incremental_index..).zip(&header.files) {
            self.location = Location { file_index, command_bytes: 0, ..self.location };
            if !self.scan_file(generation, file, kind, header.base_time)? {
                break;
            }
            kind = PositionKind::FileStart;
        }
        Ok(())
    }

    /// Returns false if the next generation has the remaining commands.
    fn scan_file(
        &mut self,
        generation: &Generation,
        header: &FileHeader,
        first_kind: PositionKind,
        base_time: Option<WriteTime>,
    ) -> Result<bool, RestoreError> {
        let file_index = self.location.file_index;
        let path = &generation.paths[file_index];
        let to_error = |cause| RestoreError::from(AofError { path: path.clone(), cause });
        let reader =
            generation.open_file(file_index).and_then(|file| Reader::new(file, header.commands_offset));
        let mut reader = reader.map_err(|error| to_error(error.into()))?;
        self.db = 0;
        self.timeline.dropped_from = header.dropped_from;
        let mut first_stamp = header.position.as_ref().map(|(_, stamp)| *stamp);
        while let Some(item) = reader.next_item().map_err(to_error)? {
            match item {
                ReaderItem::Position(position, stamp) => {
                    let (kind, stamp) =
                        first_stamp.take().map_or((PositionKind::Other, stamp), |stamp| (first_kind, stamp));
                    let is_base = matches!(kind, PositionKind::GenerationStart { .. });
                    if !is_base && self.timeline.has_same_id(&position) && !self.timeline.is_at(&position) {
                        let (offset, expected_offset) = (position.offset, self.timeline.get_offset());
                        return Err(RestoreError::MissingWrites {
                            path: path.clone(),
                            offset,
                            expected_offset,
                        });
                    }
                    let default_time = base_time.filter(|_| is_base);
                    self.timeline.handle_position((&position, stamp), kind, default_time, self.location);
                    self.check_next_start();
                }
                ReaderItem::Commands(batch) => {
                    if !self.scan_batch(batch).map_err(to_error)? {
                        return Ok(false);
                    }
                }
            }
        }
        match reader.into_end_state().torn_tail {
            Some(torn_tail) if torn_tail.dropped_bytes > 0 && file_index + 1 < generation.paths.len() => {
                let cause = Corruption::TruncatedBeforeLastFile;
                Err(to_error(ReadError::Corrupt { offset: torn_tail.offset, cause }))
            }
            _ => Ok(true),
        }
    }

    /// Returns false if the next generation has the remaining commands.
    fn scan_batch(&mut self, batch: CommandBatch) -> Result<bool, ReadError> {
        self.progress.inc(batch.end - batch.start);
        if !batch.is_local && batch.stream_offset.is_none() {
            self.timeline.clear_replication_id();
        }
        let build_error = || ReadError::Corrupt { offset: batch.start, cause: Corruption::MalformedCommand };
        let end_bytes = self.location.command_bytes + batch.bytes.len() as u64;
        self.requests.get_input().extend_from_slice(batch.bytes);
        let (mut unit_len, mut unit_time, mut is_in_transaction) = (0, None, false);
        while self.location.command_bytes < end_bytes {
            if self.requests.parse(Limits::NONE).is_err() || self.requests.is_empty() {
                return Err(build_error());
            }
            if !batch.is_local && !is_in_transaction {
                if self.has_reached_next {
                    return Ok(false);
                }
                unit_time = self.timeline.begin_unit(batch.time);
            }
            let args = self.requests.get(0);
            let is_named =
                |name: &str| args.get(0).is_some_and(|arg| arg.eq_ignore_ascii_case(name.as_bytes()));
            is_in_transaction = is_named("multi") || is_in_transaction && !is_named("exec");
            if is_named("select") {
                self.db = args.get(1).and_then(parse_u64).ok_or_else(build_error)? as usize;
            }
            (self.visit_command)(&RecordedCommand {
                args,
                db: self.db,
                time: unit_time,
                offset: (!batch.is_local).then(|| self.timeline.get_offset()),
                is_dropped: !batch.is_local && self.timeline.is_dropped(),
            });
            let len = self.requests.get_raw_bytes(0).len() as u64;
            self.requests.consume(1);
            self.location.command_bytes += len;
            unit_len += len;
            if !batch.is_local && !is_in_transaction {
                self.timeline.end_unit(batch.time, unit_time, std::mem::take(&mut unit_len), self.location);
                self.check_next_start();
            }
        }
        if is_in_transaction && !batch.is_local { Err(build_error()) } else { Ok(true) }
    }
}

/// Visits each point at which a restore can stop, and each command after it.
pub fn scan_history(
    generations: &[Generation],
    options: &ScanOptions,
    visit_point: impl FnMut(&Point),
    visit_command: impl FnMut(&RecordedCommand),
) -> ScanResult {
    let mut headers = Vec::from_iter(
        generations.iter().map(|generation| read_header(generation, options.includes_dropped)),
    );
    mark_dropped_tails(&mut headers);
    let total_bytes =
        generations.iter().map(|generation| generation.count_bytes(generation.first_incremental_index)).sum();
    run_with_progress(options.source_path, total_bytes, options.progress_interval, |progress| {
        let mut scanner = Scanner {
            timeline: Timeline::new(visit_point),
            visit_command,
            progress,
            requests: RequestBatch::default(),
            location: Location::default(),
            db: 0,
            next_start: None,
            has_reached_next: false,
        };
        let mut problems = Vec::new();
        let mut headers = headers.into_iter().enumerate().peekable();
        while let Some((generation_index, header)) = headers.next() {
            let next_position =
                headers.peek().and_then(|(_, next)| next.as_ref().ok()?.files.first()?.position.clone());
            scanner.next_start = next_position
                .filter(|(_, stamp)| stamp.is_none_or(|stamp| !stamp.follows_gap))
                .map(|(position, _)| position);
            scanner.location = Location { generation_index, ..Location::default() };
            scanner.requests = RequestBatch::default();
            let result = header
                .map_err(RestoreError::from)
                .and_then(|header| scanner.scan_generation(&generations[generation_index], &header));
            problems.extend(result.err());
        }
        ScanResult { ranges: scanner.timeline.finish(), problems }
    })
}
