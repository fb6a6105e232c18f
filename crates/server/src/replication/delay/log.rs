//! The delay log: the stream that a delayed replica has received, and how much of it is applied.
//!
//! The applied position is not stored here. After a restart it is the position of the loaded data.

use std::collections::BTreeSet;
use std::fs::{self, DirBuilder, File};
use std::io::{self, BufWriter, ErrorKind, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use kvd_resp::encode_request;

use super::DelayError;
use super::segment::{
    RecordPosition, SEGMENT_EXTENSION, SNAPSHOT_EXTENSION, Segment, SegmentHeader, SegmentKind, build_path,
    create_file,
};
use crate::replication::Position;
use crate::replication::unit_splitter::UnitSplitter;

const MAX_SEGMENT_BYTES: u64 = 64 << 20;
/// Space is released by whole segments, so a segment is at most this fraction of the limit.
const MIN_SEGMENT_COUNT: u64 = 16;
/// About this much is applied under one hold of the engine lock.
const BATCH_BYTES: usize = 256 * 1024;

/// How far the log may be applied. Both bounds are inclusive.
#[derive(Debug, Clone, Copy)]
pub struct ApplyLimit {
    /// The time of arrival, in Unix milliseconds.
    pub time_ms: u64,
    pub offset: u64,
}

/// The position of the applied data in the log.
#[derive(Debug, Clone, Copy)]
pub struct Cursor {
    sequence: u64,
    /// The first record that is not completely applied.
    record: RecordPosition,
    pub offset: u64,
    /// When the last applied bytes arrived.
    pub time_ms: u64,
}

/// The next change to the data.
pub enum Change {
    Units(Vec<u8>),
    /// The start of a segment, with its replication id and perhaps a snapshot.
    Segment(Segment),
}

/// The sizes and positions of a log that is not empty.
#[derive(Debug, Clone, Copy)]
pub struct LogSummary {
    pub size: u64,
    pub end_offset: u64,
    /// Including the snapshots.
    pub unapplied_bytes: u64,
    pub has_unapplied_snapshot: bool,
    pub applied_time_ms: Option<u64>,
}

pub struct DelayLog {
    directory: PathBuf,
    segments: Vec<Segment>,
    next_sequence: u64,
    /// `None` if the log is empty, or [`Self::seek`] has not been called since it was opened.
    cursor: Option<Cursor>,
    /// The last segment's file.
    writer: Option<File>,
    /// The files and directories that have changed since the last fsync.
    unsynced_paths: BTreeSet<PathBuf>,
}

pub fn create_directory(directory: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(directory)
}

pub fn remove_file_if_present(path: &Path) -> io::Result<()> {
    fs::remove_file(path)
        .or_else(|error| if error.kind() == ErrorKind::NotFound { Ok(()) } else { Err(error) })
}

fn remove_segment_files(segment: &Segment) -> io::Result<()> {
    remove_file_if_present(&segment.path)?;
    remove_file_if_present(&segment.get_snapshot_path())
}

impl DelayLog {
    /// Opens the log in `directory`, which need not exist.
    pub fn open(directory: PathBuf) -> io::Result<Self> {
        let mut sequences = BTreeSet::new();
        for entry in directory.is_dir().then(|| fs::read_dir(&directory)).transpose()?.into_iter().flatten() {
            sequences.extend(entry?.path().file_stem().and_then(|stem| stem.to_str()?.parse::<u64>().ok()));
        }
        let mut segments = Vec::new();
        for &sequence in &sequences {
            let path = build_path(&directory, sequence, SEGMENT_EXTENSION);
            match path.try_exists()?.then(|| Segment::open(&directory, sequence)).transpose()?.flatten() {
                Some(segment) => segments.push(segment),
                None => {
                    tracing::warn!("removing the incomplete segment {}", path.display());
                    remove_file_if_present(&path)?;
                    remove_file_if_present(&path.with_extension(SNAPSHOT_EXTENSION))?;
                }
            }
        }
        for index in 0..segments.len() {
            let next = segments.get(index + 1).filter(|next| !next.has_snapshot());
            let next_offset = next.map(|next| next.header.start_offset);
            let segment = &mut segments[index];
            if let Some(next_offset) = next_offset.filter(|&offset| offset >= segment.header.start_offset) {
                segment.end_offset = next_offset;
            } else {
                let (end, _) = segment.find_record(u64::MAX)?;
                segment.file_len = end.file_offset;
                segment.end_offset = end.stream_offset;
            }
        }
        let next_sequence = sequences.last().map_or(1, |sequence| sequence.saturating_add(1));
        Ok(Self {
            directory,
            segments,
            next_sequence,
            cursor: None,
            writer: None,
            unsynced_paths: BTreeSet::new(),
        })
    }

    pub fn get_cursor(&self) -> Option<Cursor> {
        self.cursor
    }

    /// Call it when the change that came with `cursor` is applied.
    pub fn set_cursor(&mut self, cursor: Cursor) {
        self.cursor = Some(cursor);
    }

    /// The cursor's segment and the later ones, or all if there is no cursor.
    fn get_remaining_segments(&self) -> &[Segment] {
        let sequence = self.cursor.map_or(0, |cursor| cursor.sequence);
        &self.segments[self.segments.partition_point(|segment| segment.sequence < sequence)..]
    }

    fn is_snapshot_unapplied(&self, segment: &Segment) -> bool {
        segment.has_snapshot() && self.cursor.is_none_or(|cursor| cursor.sequence < segment.sequence)
    }

    fn get_unapplied_start(&self, segment: &Segment) -> u64 {
        let cursor = self.cursor.filter(|cursor| cursor.sequence == segment.sequence);
        cursor.map_or(segment.header.start_offset, |cursor| cursor.offset)
    }

    /// Returns the replication id and the offset at the log's end.
    pub fn get_end(&self) -> Option<(&str, u64)> {
        self.segments.last().map(|segment| (&*segment.header.id, segment.end_offset))
    }

    /// Returns the sequence of the last segment, and its end offset.
    pub fn get_end_location(&self) -> Option<(u64, u64)> {
        self.segments.last().map(|segment| (segment.sequence, segment.end_offset))
    }

    /// Whether the cursor is before `end`, an earlier result of [`Self::get_end_location`].
    pub fn is_unapplied(&self, end: Option<(u64, u64)>) -> bool {
        self.cursor.is_some_and(|cursor| Some((cursor.sequence, cursor.offset)) < end)
    }

    pub fn get_size(&self) -> u64 {
        self.segments.iter().map(|segment| segment.file_len + segment.snapshot_len).sum()
    }

    pub fn summarize(&self) -> Option<LogSummary> {
        let count_unapplied_bytes = |segment: &Segment| {
            let snapshot_len = if self.is_snapshot_unapplied(segment) { segment.snapshot_len } else { 0 };
            snapshot_len + segment.end_offset.saturating_sub(self.get_unapplied_start(segment))
        };
        let segments = self.get_remaining_segments();
        Some(LogSummary {
            size: self.get_size(),
            end_offset: self.segments.last()?.end_offset,
            unapplied_bytes: segments.iter().map(count_unapplied_bytes).sum(),
            has_unapplied_snapshot: segments.iter().any(|segment| self.is_snapshot_unapplied(segment)),
            applied_time_ms: self.cursor.map(|cursor| cursor.time_ms),
        })
    }

    /// Returns the size at which the log is full. `max_size` is `replica-delay-max-size`.
    pub fn compute_limit(&self, max_size: u64) -> io::Result<u64> {
        let stats = nix::sys::statvfs::statvfs(kvd_atomic_file::get_directory(&self.directory))?;
        // The AOF needs some of the free space too.
        let free_bytes = u128::from(stats.blocks_available()) * u128::from(stats.fragment_size());
        let disk_limit = u64::try_from((free_bytes + u128::from(self.get_size())) / 2).unwrap_or(u64::MAX);
        Ok(if max_size == 0 { disk_limit } else { disk_limit.min(max_size) })
    }

    /// Returns whether the log continues the data at `position`.
    pub fn seek(&mut self, position: &Position) -> io::Result<bool> {
        if let Some(cursor) = self.cursor {
            let segment = &self.get_remaining_segments()[0];
            return Ok(segment.header.id == position.id && cursor.offset == position.offset);
        }
        let has_position = |segment: &&Segment| {
            segment.header.id == position.id
                && (segment.header.start_offset..=segment.end_offset).contains(&position.offset)
        };
        if let Some(segment) = self.segments.iter().rfind(has_position) {
            let (record, time_ms) = segment.find_record(position.offset)?;
            self.cursor =
                Some(Cursor { sequence: segment.sequence, record, offset: position.offset, time_ms });
        }
        Ok(self.cursor.is_some())
    }

    /// Starts an empty log at the data's `position`. It does nothing to any other log.
    pub fn begin_at(&mut self, position: &Position, time_ms: u64) -> io::Result<()> {
        if self.segments.is_empty() {
            create_directory(&self.directory)?;
            self.unsynced_paths.insert(kvd_atomic_file::get_directory(&self.directory).into());
            let id = position.id.clone();
            self.push_segment(SegmentHeader {
                id,
                start_offset: position.offset,
                time_ms,
                kind: SegmentKind::Stream,
            })?;
            self.seek(position)?;
        }
        Ok(())
    }

    fn push_segment(&mut self, header: SegmentHeader) -> io::Result<()> {
        let segment = Segment::create(&self.directory, self.next_sequence, header)?;
        self.unsynced_paths.extend([segment.path.clone(), self.directory.clone()]);
        self.segments.push(segment);
        self.next_sequence += 1;
        self.writer = None;
        Ok(())
    }

    /// Adds a segment whose snapshot is the synced file at `snapshot_path`.
    pub fn append_snapshot(&mut self, header: SegmentHeader, snapshot_path: &Path) -> Result<(), DelayError> {
        self.get_end().ok_or(DelayError::Closed)?;
        let path = build_path(&self.directory, self.next_sequence, SNAPSHOT_EXTENSION);
        fs::rename(snapshot_path, &path)?;
        Ok(self.push_segment(header).inspect_err(|_| drop(fs::remove_file(&path)))?)
    }

    /// Continues the stream in a new segment, under `id`.
    pub fn start_segment(&mut self, id: String, time_ms: u64) -> Result<(), DelayError> {
        let (_, start_offset) = self.get_end().ok_or(DelayError::Closed)?;
        Ok(self.push_segment(SegmentHeader { id, start_offset, time_ms, kind: SegmentKind::Stream })?)
    }

    /// Appends complete `units`. `limit` only selects the size of the segments.
    pub fn append(&mut self, units: &[u8], time_ms: u64, limit: u64) -> Result<(), DelayError> {
        let last = self.segments.last().ok_or(DelayError::Closed)?;
        if last.file_len - last.header_len > MAX_SEGMENT_BYTES.min(limit / MIN_SEGMENT_COUNT) {
            self.start_segment(last.header.id.clone(), time_ms)?;
        }
        let last = self.segments.last_mut().ok_or(DelayError::Closed)?;
        let writer = self.writer.take().map_or_else(|| last.open_writer(), Ok)?;
        last.append(&writer, time_ms, units)?;
        self.writer = Some(writer);
        if !self.unsynced_paths.contains(&last.path) {
            self.unsynced_paths.insert(last.path.clone());
        }
        Ok(())
    }

    pub fn take_unsynced_paths(&mut self) -> BTreeSet<PathBuf> {
        std::mem::take(&mut self.unsynced_paths)
    }

    /// Returns the next change within `limit`, and the cursor after it.
    pub fn read_next(&self, limit: ApplyLimit) -> Result<Option<(Change, Cursor)>, DelayError> {
        let (Some(mut cursor), [segment, later_segments @ ..]) = (self.cursor, self.get_remaining_segments())
        else {
            return Ok(None);
        };
        if cursor.offset == segment.end_offset {
            let Some(next) = later_segments.first() else { return Ok(None) };
            let SegmentHeader { start_offset: offset, time_ms, .. } = next.header;
            let is_damaged =
                if next.has_snapshot() { next.snapshot_len == 0 } else { offset != cursor.offset };
            if is_damaged {
                return Err(DelayError::Damaged { path: next.path.clone(), offset });
            }
            // A snapshot may come from another history, whose offsets are unrelated to `limit`.
            let is_within_limit = time_ms <= limit.time_ms
                && (limit.offset == u64::MAX || (cursor.offset..=limit.offset).contains(&offset));
            let time_ms = if next.has_snapshot() { time_ms } else { cursor.time_ms };
            let next_cursor = Cursor { sequence: next.sequence, record: next.get_start(), offset, time_ms };
            return Ok(is_within_limit.then(|| (Change::Segment(next.clone()), next_cursor)));
        }
        let mut reader = segment.open_reader(cursor.record)?;
        let mut batch = Vec::new();
        while batch.len() < BATCH_BYTES && cursor.offset < segment.end_offset.min(limit.offset) {
            let record = match reader.read_record()? {
                Some(record) if record.time_ms > limit.time_ms => break,
                Some(record) if reader.position.stream_offset > cursor.offset => record,
                _ if !batch.is_empty() => break,
                _ => return Err(DelayError::Damaged { path: segment.path.clone(), offset: cursor.offset }),
            };
            let mut units = &record.units[(cursor.offset - cursor.record.stream_offset) as usize..];
            let is_partial = reader.position.stream_offset > limit.offset;
            if is_partial {
                units = truncate_to_units(&units[..(limit.offset - cursor.offset) as usize]);
            } else {
                cursor.record = reader.position;
            }
            batch.extend_from_slice(units);
            cursor.offset += units.len() as u64;
            cursor.time_ms = if units.is_empty() { cursor.time_ms } else { record.time_ms };
            if is_partial {
                break;
            }
        }
        Ok((!batch.is_empty()).then_some((Change::Units(batch), cursor)))
    }

    /// Returns the last unapplied point that the log shares with a master that has `branch_points`.
    pub fn find_common_point(&self, branch_points: &[Position]) -> Option<(Cursor, usize)> {
        for segment in self.get_remaining_segments().iter().rev() {
            let point = branch_points.iter().find(|point| point.id == segment.header.id);
            if let Some(point) = point.filter(|point| point.offset >= self.get_unapplied_start(segment)) {
                let offset = point.offset.min(segment.end_offset);
                let (record, time_ms) = segment.find_record(offset).ok()?;
                return Some((Cursor { sequence: segment.sequence, record, offset, time_ms }, point.db));
            } else if segment.has_snapshot() {
                break;
            }
        }
        None
    }

    /// Whether the log has any bytes after `point`.
    pub fn has_bytes_after(&self, point: Cursor) -> bool {
        self.get_end().is_some_and(|(_, end_offset)| end_offset > point.offset)
    }

    /// Discards everything after `point`, which must not be before the cursor.
    pub fn truncate(&mut self, point: Cursor) -> Result<(), DelayError> {
        self.writer = None;
        while let Some(segment) = self.segments.last().filter(|segment| segment.sequence > point.sequence) {
            remove_segment_files(segment)?;
            self.segments.pop();
        }
        let segment = self.segments.last_mut().ok_or(DelayError::Closed)?;
        let kept_len = (point.offset - point.record.stream_offset) as usize;
        let mut kept_units = Vec::new();
        if kept_len > 0 {
            let record = segment.open_reader(point.record)?.read_record()?;
            kept_units = record.map(|record| record.units).unwrap_or_default();
            kept_units.truncate(kept_len);
        }
        segment.file_len = point.record.file_offset;
        segment.end_offset = point.record.stream_offset;
        let writer = segment.open_writer()?;
        if !kept_units.is_empty() {
            segment.append(&writer, point.time_ms, &kept_units)?;
        }
        // After a power failure, the discarded bytes must not precede those of the new master.
        writer.sync_data()?;
        File::open(&self.directory)?.sync_all()?;
        // The cursor may have been inside the record that was shortened.
        if let Some(cursor) = self.cursor.as_mut().filter(|cursor| cursor.sequence == point.sequence)
            && cursor.offset == segment.end_offset
        {
            cursor.record = RecordPosition { file_offset: segment.file_len, stream_offset: cursor.offset };
        }
        Ok(())
    }

    /// Writes everything after `start`, where database `db` is selected, to `target` as plain AOFs and
    /// snapshots. Without a `start`, it writes the whole log.
    pub fn export(&self, start: Option<Cursor>, db: usize, target: &Path) -> io::Result<()> {
        let build_target_path = |part: usize, extension| target.join(format!("unapplied-{part}.{extension}"));
        let finish_file = |file: BufWriter<File>| file.into_inner()?.sync_data();
        let mut part = 1;
        let mut output = BufWriter::new(create_file(&build_target_path(part, "aof"))?);
        let mut select_request = Vec::new();
        encode_request(&mut select_request, ["SELECT", db.to_string().as_str()]);
        output.write_all(&select_request)?;
        let mut last_seconds = 0;
        for segment in self.segments.iter().filter(|s| start.is_none_or(|start| s.sequence >= start.sequence))
        {
            let start = start.filter(|start| start.sequence == segment.sequence);
            if start.is_none() && segment.snapshot_len > 0 {
                part += 1;
                fs::hard_link(segment.get_snapshot_path(), build_target_path(part, "rdb"))?;
                let next_output = BufWriter::new(create_file(&build_target_path(part, "aof"))?);
                finish_file(std::mem::replace(&mut output, next_output))?;
            }
            let mut reader = segment.open_reader(start.map_or(segment.get_start(), |start| start.record))?;
            let mut skipped_len = start.map_or(0, |start| start.offset - start.record.stream_offset) as usize;
            while let Some(record) = reader.read_record()? {
                let seconds = record.time_ms / 1000;
                if std::mem::replace(&mut last_seconds, seconds) != seconds {
                    write!(output, "#TS:{seconds}\r\n")?;
                }
                output.write_all(record.units.get(std::mem::take(&mut skipped_len)..).unwrap_or_default())?;
            }
        }
        finish_file(output)
    }

    /// Whether [`Self::release`] would free any space.
    pub fn can_release(&self) -> bool {
        let remaining_segments = self.get_remaining_segments();
        self.cursor.is_some()
            && (remaining_segments.len() < self.segments.len() || remaining_segments[0].snapshot_len > 0)
    }

    /// Removes the files that precede `durable`, an earlier cursor whose data is on disk.
    pub fn release(&mut self, durable: Cursor) -> io::Result<()> {
        while let Some(segment) = self.segments.first().filter(|segment| segment.sequence < durable.sequence)
        {
            remove_segment_files(segment)?;
            self.segments.remove(0);
        }
        if let Some(segment) =
            self.segments.first_mut().filter(|segment| segment.sequence == durable.sequence)
        {
            remove_file_if_present(&segment.get_snapshot_path())?;
            segment.snapshot_len = 0;
        }
        Ok(())
    }

    /// Removes all segments.
    pub fn clear(&mut self) -> io::Result<()> {
        self.cursor = None;
        self.writer = None;
        std::mem::take(&mut self.segments).iter().rev().try_for_each(remove_segment_files)
    }
}

/// Returns the complete units at the start of `bytes`.
fn truncate_to_units(bytes: &[u8]) -> &[u8] {
    let mut splitter = UnitSplitter::default();
    splitter.input_mut().extend_from_slice(bytes);
    let _ = splitter.split_input();
    &bytes[..splitter.complete_units.len()]
}

#[cfg(test)]
mod tests {
    use super::*;

    const NO_LIMIT: ApplyLimit = ApplyLimit { time_ms: u64::MAX, offset: u64::MAX };
    /// The length of each command that [`encode_units`] writes.
    const UNIT_LEN: u64 = 20;

    fn encode_units(keys: &str) -> Vec<u8> {
        let mut units = Vec::new();
        keys.split(' ').for_each(|key| encode_request(&mut units, ["DEL", key]));
        units
    }

    fn create_position(id: &str, unit_count: u64) -> Position {
        Position { id: id.into(), offset: unit_count * UNIT_LEN, db: 0 }
    }

    /// Creates a log with the records `a b` at time 10, and `c d e` at time 20.
    fn create_log(directory: &Path, limit: u64) -> DelayLog {
        let mut log = DelayLog::open(directory.join("log")).unwrap();
        log.begin_at(&create_position("old", 0), 0).unwrap();
        log.append(&encode_units("a b"), 10, limit).unwrap();
        log.append(&encode_units("c d e"), 20, limit).unwrap();
        log
    }

    fn read_units(log: &mut DelayLog, limit: ApplyLimit) -> Vec<u8> {
        let mut units = Vec::new();
        while let Some((change, cursor)) = log.read_next(limit).unwrap() {
            if let Change::Units(batch) = change {
                units.extend(batch);
            }
            log.set_cursor(cursor);
        }
        units
    }

    #[test]
    fn limits_stop_at_whole_units() {
        for size_limit in [0, u64::MAX] {
            let directory = tempfile::tempdir().unwrap();
            let log = &mut create_log(directory.path(), size_limit);
            assert_eq!(read_units(log, ApplyLimit { time_ms: 19, ..NO_LIMIT }), encode_units("a b"));
            assert_eq!(
                read_units(log, ApplyLimit { offset: 4 * UNIT_LEN - 1, ..NO_LIMIT }),
                encode_units("c")
            );
            assert_eq!(log.summarize().unwrap().unapplied_bytes, 2 * UNIT_LEN);
            assert_eq!(read_units(log, NO_LIMIT), encode_units("d e"));
        }
    }

    #[test]
    fn reopened_log_continues_from_the_data_and_drops_a_torn_record() {
        let directory = tempfile::tempdir().unwrap();
        let mut log = create_log(directory.path(), 0);
        log.append(&encode_units("f"), 30, u64::MAX).unwrap();
        let last = log.segments.last().unwrap();
        File::options().write(true).open(&last.path).unwrap().set_len(last.file_len - 1).unwrap();

        let mut log = DelayLog::open(log.directory).unwrap();
        assert!(!log.seek(&create_position("other", 3)).unwrap());
        assert!(log.seek(&create_position("old", 3)).unwrap());
        log.append(&encode_units("g"), 40, u64::MAX).unwrap();
        assert_eq!(read_units(&mut log, NO_LIMIT), encode_units("d e g"));
    }

    #[test]
    fn damaged_record_is_reported() {
        let directory = tempfile::tempdir().unwrap();
        let log = create_log(directory.path(), 0);
        let mut bytes = fs::read(&log.segments[0].path).unwrap();
        *bytes.last_mut().unwrap() ^= 1;
        fs::write(&log.segments[0].path, bytes).unwrap();
        assert!(matches!(log.read_next(NO_LIMIT), Err(DelayError::Damaged { offset: 0, .. })));
    }

    #[test]
    fn tail_that_the_new_master_lacks_is_exported_and_truncated() {
        for applied_count in [1, 3] {
            let directory = tempfile::tempdir().unwrap();
            let log = &mut create_log(directory.path(), u64::MAX);
            read_units(log, ApplyLimit { offset: applied_count * UNIT_LEN, ..NO_LIMIT });
            assert!(log.find_common_point(&[create_position("old", 0)]).is_none());
            let (point, db) = log.find_common_point(&[create_position("old", 3)]).unwrap();
            log.export(Some(point), db, directory.path()).unwrap();
            assert!(
                fs::read(directory.path().join("unapplied-1.aof"))
                    .unwrap()
                    .ends_with(&[b"SELECT\r\n$1\r\n0\r\n".to_vec(), encode_units("d e")].concat())
            );
            log.truncate(point).unwrap();
            log.append(&encode_units("x"), 30, u64::MAX).unwrap();
            let expected = encode_units(if applied_count == 1 { "b c x" } else { "x" });
            assert_eq!(read_units(log, NO_LIMIT), expected);
        }
    }
}
