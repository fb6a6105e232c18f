//! Reads the replication stream back from the files.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use kvd_storage::aof::{CommandBatch, Reader, WriteTime};
use parking_lot::Mutex;

use super::Aof;

/// The distance between the entries of an index.
const INDEX_INTERVAL_BYTES: u64 = 1024 * 1024;
/// The approximate maximum size of one read.
pub(super) const MAX_READ_BYTES: u64 = 1024 * 1024;

pub(super) fn get_unix_micros(units: &CommandBatch) -> Option<u64> {
    if let Some(WriteTime::Micros(unix_micros)) = units.time { Some(unix_micros) } else { None }
}

/// One position in an incremental file, as a file offset and a stream offset.
#[derive(Debug, Clone, Copy)]
pub struct OffsetPair {
    pub file_offset: u64,
    pub stream_offset: u64,
}

/// A sparse index of the positions at which spans begin.
#[derive(Default)]
pub struct OffsetIndex(Vec<OffsetPair>);

impl OffsetIndex {
    pub fn record(&mut self, offsets: OffsetPair) {
        if self
            .0
            .last()
            .is_none_or(|last_entry| offsets.file_offset >= last_entry.file_offset + INDEX_INTERVAL_BYTES)
        {
            self.0.push(offsets);
        }
    }
}

/// An open incremental file, which stays readable after a rewrite has removed it.
pub struct Segment {
    pub file: File,
    pub path: PathBuf,
    index: Mutex<OffsetIndex>,
    written_len: AtomicU64,
    /// Set once this one no longer grows.
    pub successor: OnceLock<Arc<Segment>>,
}

impl Segment {
    pub fn new(file: File, path: PathBuf, index: OffsetIndex) -> Arc<Self> {
        Arc::new(Self { file, path, index: index.into(), written_len: 0.into(), successor: OnceLock::new() })
    }

    pub fn record_span_start(&self, start: OffsetPair) {
        self.index.lock().record(start);
    }

    pub fn set_written_len(&self, len: u64) {
        self.written_len.store(len, Ordering::Release);
    }

    fn create_reader(self: &Arc<Self>, offset: u64) -> Option<StreamReader> {
        let entries = &self.index.lock().0;
        let next_span =
            entries[entries.partition_point(|offsets| offsets.stream_offset <= offset).checked_sub(1)?];
        Some(StreamReader { segment: self.clone(), next_span, offset })
    }
}

/// Reads the stream from the AOF. It keeps the files from its offset on open, and their disk space in use,
/// across rewrites. Use and drop it only where blocking is allowed.
#[derive(Clone)]
pub struct StreamReader {
    segment: Arc<Segment>,
    next_span: OffsetPair,
    offset: u64,
}

impl Aof {
    /// `None` if the files do not reach back to `offset`. It does not block.
    pub fn create_reader(&self, offset: u64) -> Option<StreamReader> {
        self.state
            .lock()
            .current
            .as_ref()
            .filter(|current| offset <= current.end.stream_offset)?
            .segment
            .create_reader(offset)
    }
}

impl StreamReader {
    /// Returns the next bytes. They are empty at the end of the written data, or once the AOF no longer uses
    /// these files.
    pub fn read(&mut self) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        self.read_spans(|span, _| bytes.extend_from_slice(span)).map(|()| bytes)
    }

    /// Like [`Self::read`], but passes each span to `visit`, with its time in Unix microseconds if it has one.
    pub fn read_spans(&mut self, mut visit: impl FnMut(&[u8], Option<u64>)) -> io::Result<()> {
        loop {
            let successor = self.segment.successor.get().cloned();
            let start_offset = self.offset;
            self.read_segment(&mut visit)?;
            let Some(successor) = successor.filter(|_| self.offset == start_offset) else { return Ok(()) };
            *self = successor.create_reader(self.offset).ok_or_else(|| {
                io::Error::other(format!("the AOF does not continue at stream offset {}", self.offset))
            })?;
        }
    }

    fn read_segment(&mut self, visit: &mut impl FnMut(&[u8], Option<u64>)) -> io::Result<()> {
        let len = self.segment.written_len.load(Ordering::Acquire);
        let source = SharedFileReader { file: &self.segment.file, position: 0, len };
        let mut reader =
            Reader::with_stream_offset(source, self.next_span.file_offset, self.next_span.stream_offset)?;
        let end_offset = self.offset + MAX_READ_BYTES;
        while self.offset < end_offset
            && let Some(units) = reader.next_batch().map_err(io::Error::other)?
        {
            if !units.is_checksummed {
                return Err(io::Error::other(format!(
                    "{} has no checksum at offset {}: another process has modified it",
                    self.segment.path.display(),
                    units.start
                )));
            } else if let Some(start) = units.stream_offset {
                if let Some(bytes @ [_, ..]) = units.bytes.get((self.offset - start) as usize..) {
                    visit(bytes, get_unix_micros(&units));
                }
                self.next_span =
                    OffsetPair { file_offset: units.end, stream_offset: start + units.bytes.len() as u64 };
                self.offset = self.offset.max(self.next_span.stream_offset);
            }
        }
        Ok(())
    }
}

/// Reads the first `len` bytes of a file without moving its shared cursor.
struct SharedFileReader<'a> {
    file: &'a File,
    position: u64,
    len: u64,
}

impl Read for SharedFileReader<'_> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        self.file.read_at(out, self.position).inspect(|&len| self.position += len as u64)
    }
}

impl Seek for SharedFileReader<'_> {
    fn seek(&mut self, target: SeekFrom) -> io::Result<u64> {
        self.position = match target {
            SeekFrom::Start(position) => position,
            SeekFrom::End(delta) => self.len.saturating_add_signed(delta),
            SeekFrom::Current(delta) => self.position.saturating_add_signed(delta),
        };
        Ok(self.position)
    }
}

#[cfg(test)]
mod tests {
    use kvd_config::Settings;
    use kvd_storage::aof::{Span, SpanKind, Stamp};

    use super::*;
    use crate::aof::directory::AofDirectory;
    use crate::aof::incremental_file::{IncrementalFile, StreamBytes};

    #[test]
    fn stream_is_readable_from_any_offset_and_across_a_rewrite() {
        let dir = tempfile::tempdir().unwrap();
        let directory = Arc::new(
            AofDirectory::open(&Settings { dir: dir.path().into(), ..Settings::default() }).unwrap(),
        );
        let stream = Vec::from_iter((0..3_000_000u32).map(|number| (number % 251) as u8));
        let write_segment = |name: &str, start: usize, end: usize| {
            let segment = Segment::new(
                AofDirectory::create_file(&dir.path().join(name)).unwrap(),
                name.into(),
                OffsetIndex::default(),
            );
            let mut file = IncrementalFile::new(
                segment.clone(),
                directory.clone(),
                OffsetPair { file_offset: 0, stream_offset: start as u64 },
            );
            file.append_select(3);
            for (index, units) in stream[start..end].chunks(70_000).enumerate() {
                let shared = units.to_vec().into();
                let data =
                    if index % 3 == 0 { StreamBytes::Shared(&shared) } else { StreamBytes::Copied(units) };
                // A batch that has failed goes back before what was added meanwhile.
                let failed_batch = (index % 2 == 0).then(|| file.take_batch());
                file.append_stream(Span::from_bytes(units, SpanKind::Stream), data, Stamp::at(1), true);
                failed_batch
                    .into_iter()
                    .for_each(|batch| file.finish_batch(batch, Err(io::Error::other("full"))));
            }
            let batch = file.take_batch();
            let result = batch.write();
            file.finish_batch(batch, result);
            segment
        };
        let old_segment = write_segment("old", 100, 2_500_000);
        assert!(old_segment.successor.set(write_segment("new", 2_000_000, stream.len())).is_ok());
        assert!(old_segment.create_reader(99).is_none());
        for offset in [100, 101, 70_100, 1_500_000, 2_499_999, 2_500_000] {
            let mut reader = old_segment.create_reader(offset as u64).unwrap();
            let chunks =
                std::iter::from_fn(|| Some(reader.read().unwrap()).filter(|bytes| !bytes.is_empty()));
            assert!(Vec::from_iter(chunks).concat() == stream[offset..], "{offset}");
        }
    }
}
