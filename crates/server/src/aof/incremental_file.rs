//! An incremental file that is being appended to: its write queue, and how far it is written and synced.

use std::io;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::time::Instant;

use bytes::Bytes;
use kvd_storage::aof::{Annotation, AnnotationLine, Span, SpanKind, Stamp};

use super::AofFailure;
use super::directory::AofDirectory;
use super::stream_reader::{OffsetPair, Segment};

/// While no reply waits for the file, it is written in batches of this size.
const BACKGROUND_WRITE_BYTES: usize = 256 * 1024;
/// The size of one write(2), so that progress distinguishes a large batch from a stalled disk.
const MAX_WRITE_BYTES: usize = 1024 * 1024;
const MAX_RETAINED_CAPACITY: usize = 512 * 1024;

/// Complete units of the replication stream.
#[derive(Clone, Copy)]
pub enum StreamBytes<'a> {
    Copied(&'a [u8]),
    /// Copying a large value would double its memory, and keep the AOF locked for long.
    Shared(&'a Bytes),
}

impl StreamBytes<'_> {
    pub fn bytes(&self) -> &[u8] {
        match self {
            Self::Copied(bytes) => bytes,
            Self::Shared(bytes) => bytes,
        }
    }
}

/// Bytes in order: shared chunks, and then a tail that can grow.
#[derive(Default)]
struct WriteQueue {
    chunks: Vec<Bytes>,
    tail: Vec<u8>,
}

impl WriteQueue {
    fn len(&self) -> usize {
        self.chunks.iter().map(Bytes::len).sum::<usize>() + self.tail.len()
    }

    fn push_shared(&mut self, chunk: Bytes) {
        self.chunks.extend([std::mem::take(&mut self.tail).into(), chunk]);
    }
}

pub struct IncrementalFile {
    pub segment: Arc<Segment>,
    pub directory: Arc<AofDirectory>,
    /// A manifest may list it, so replies wait for it.
    pub is_required: bool,
    /// The total size of the AOF's files before this one.
    pub preceding_bytes: u64,
    /// The bytes just before `end` that are not being written yet.
    queued: WriteQueue,
    pub end: OffsetPair,
    pub written: OffsetPair,
    pub synced: OffsetPair,
    pub synced_at: Instant,
    /// The file offset up to which a sync was requested.
    requested_sync_offset: u64,
    last_timestamp: Option<u64>,
    pub failure: Option<AofFailure>,
}

/// Bytes that are being written to a file.
pub struct WriteBatch {
    pub segment: Arc<Segment>,
    bytes: WriteQueue,
    end: OffsetPair,
}

impl WriteBatch {
    /// A retry after a failure writes the same bytes at the same offset, so a partial write does no harm.
    pub fn write(&self) -> io::Result<()> {
        self.write_with_progress(|| {})
    }

    /// Calls `report_progress` after each write(2).
    pub fn write_with_progress(&self, mut report_progress: impl FnMut()) -> io::Result<()> {
        let mut offset = self.end.file_offset - self.bytes.len() as u64;
        let chunks = self.bytes.chunks.iter().map(|chunk| &chunk[..]).chain([&self.bytes.tail[..]]);
        for chunk in chunks.flat_map(|chunk| chunk.chunks(MAX_WRITE_BYTES)) {
            self.segment.file.write_all_at(chunk, offset)?;
            offset += chunk.len() as u64;
            report_progress();
        }
        Ok(())
    }
}

impl IncrementalFile {
    /// The file is on disk up to `end`.
    pub fn new(segment: Arc<Segment>, directory: Arc<AofDirectory>, end: OffsetPair) -> Self {
        segment.set_written_len(end.file_offset);
        segment.record_span_start(end);
        Self {
            segment,
            directory,
            is_required: false,
            preceding_bytes: 0,
            queued: WriteQueue::default(),
            end,
            written: end,
            synced: end,
            synced_at: Instant::now(),
            requested_sync_offset: 0,
            last_timestamp: None,
            failure: None,
        }
    }

    fn append_with(&mut self, write: impl FnOnce(&mut Vec<u8>)) {
        if self.has_sync_failed() {
            return;
        }
        let old_len = self.queued.tail.len();
        write(&mut self.queued.tail);
        self.end.file_offset += (self.queued.tail.len() - old_len) as u64;
    }

    pub fn append_annotation(&mut self, annotation: Annotation, stamp: Option<Stamp>) {
        let offset = self.end.file_offset;
        let unsynced_bytes = self.end.file_offset - self.synced.file_offset;
        self.append_with(|out| AnnotationLine { annotation, unsynced_bytes, stamp }.write(offset, out));
    }

    fn append_span(&mut self, span: Span, data: StreamBytes, stamp: Option<Stamp>) {
        self.append_annotation(Annotation::Span(span), stamp);
        match data {
            StreamBytes::Shared(bytes) if !self.has_sync_failed() => {
                self.queued.push_shared(bytes.clone());
                self.end.file_offset += span.len;
            }
            _ => self.append_with(|out| out.extend_from_slice(data.bytes())),
        }
    }

    /// A reader starts each file in database 0, wherever the stream is.
    pub fn append_select(&mut self, db: usize) {
        let mut select = Vec::new();
        kvd_resp::encode_request(&mut select, ["SELECT", &db.to_string()]);
        self.append_span(Span::from_bytes(&select, SpanKind::Local), StreamBytes::Copied(&select), None);
    }

    /// `has_timestamps` adds Redis's annotation whenever the second has changed.
    pub fn append_stream(&mut self, span: Span, data: StreamBytes, stamp: Stamp, has_timestamps: bool) {
        let seconds = stamp.unix_micros / 1_000_000;
        if has_timestamps && self.last_timestamp.replace(seconds) != Some(seconds) {
            self.append_with(|out| out.extend_from_slice(format!("#TS:{seconds}\r\n").as_bytes()));
        }
        self.append_span(span, data, Some(stamp));
        self.end.stream_offset += span.len;
        self.segment.record_span_start(self.end);
    }

    pub fn unwritten_bytes(&self) -> usize {
        if self.has_sync_failed() { 0 } else { (self.end.file_offset - self.written.file_offset) as usize }
    }

    fn has_sync_failed(&self) -> bool {
        matches!(self.failure, Some(AofFailure::Sync(_)))
    }

    pub fn needs_write(&self) -> bool {
        let is_urgent = self.is_required || self.requested_sync_offset > self.written.file_offset;
        !self.has_sync_failed() && self.queued.len() >= if is_urgent { 1 } else { BACKGROUND_WRITE_BYTES }
    }

    pub fn request_sync(&mut self) {
        self.requested_sync_offset = self.end.file_offset;
    }

    pub fn is_dirty(&self) -> bool {
        !self.has_sync_failed() && self.written.file_offset > self.synced.file_offset
    }

    pub fn needs_sync(&self, syncs_always: bool) -> bool {
        self.is_dirty()
            && (syncs_always && self.is_required || self.requested_sync_offset > self.synced.file_offset)
    }

    pub fn take_batch(&mut self) -> WriteBatch {
        WriteBatch { segment: self.segment.clone(), bytes: std::mem::take(&mut self.queued), end: self.end }
    }

    pub fn finish_batch(&mut self, WriteBatch { mut bytes, end, .. }: WriteBatch, result: io::Result<()>) {
        match result {
            _ if self.has_sync_failed() => {}
            Ok(()) => {
                self.written = end;
                self.failure = None;
                self.segment.set_written_len(end.file_offset);
                if self.queued.tail.is_empty() && bytes.tail.capacity() <= MAX_RETAINED_CAPACITY {
                    bytes.tail.clear();
                    self.queued.tail = bytes.tail;
                }
            }
            Err(error) => {
                self.directory.history.report_write_error(&error);
                self.queued.chunks.drain(..).for_each(|chunk| bytes.push_shared(chunk));
                bytes.tail.append(&mut self.queued.tail);
                self.queued = bytes;
                self.failure =
                    Some(AofFailure::Write(format!("cannot write {}: {error}", self.segment.path.display())));
            }
        }
    }

    /// Stops using the file after a failed fsync. Returns its last bytes, which tell a restart not to append
    /// to it.
    pub fn mark_sync_failed(&mut self, cause: String) -> WriteBatch {
        self.append_annotation(Annotation::Discontinuity, None);
        self.failure = Some(AofFailure::Sync(cause));
        self.take_batch()
    }
}
