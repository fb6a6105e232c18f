//! Reads the commands of one AOF file, and classifies its errors.
//!
//! A crash can truncate a file. A power failure can also zero any sector that was not synced, and leave valid
//! sectors after it. Both are torn tails, which can be repaired. Any other error is corruption, and so is any
//! error in bytes that a later annotation line records as synced.

use std::io::{self, Read, Seek};

use super::annotation::{
    Annotation, AnnotationLine, MAX_LINE_LEN, PREFIX, Span, SpanKind, Stamp, StreamPosition, compute_checksum,
};
use super::plain::{AtomicUnit, ParseError, parse_unit};
use super::window::Window;
use super::{Corruption, ReadError};

const SECTOR_SIZE: u64 = 512;

/// The approximate size of a batch of commands that no span covers.
const PLAIN_BATCH_BYTES: usize = 64 * 1024;

/// Complete commands and transactions in RESP, without annotations.
#[derive(Debug, Clone, Copy)]
pub struct CommandBatch<'a> {
    /// The commands.
    pub bytes: &'a [u8],
    /// The file offset at which the batch starts, including its annotation line.
    pub start: u64,
    /// The file offset at which the batch ends.
    pub end: u64,
    /// Whether a span's checksum covered the commands.
    pub is_checksummed: bool,
    /// The replication offset of the first command, if the batch is part of a known replication stream.
    pub stream_offset: Option<u64>,
    /// Whether the commands are in a [`SpanKind::Local`] span.
    pub is_local: bool,
    /// When the commands were appended, if the file has that.
    pub time: Option<WriteTime>,
}

/// A Unix time in the AOF.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum WriteTime {
    /// From a span's [`Stamp`].
    Micros(u64),
    /// From Redis's `#TS` annotation, which is rounded down.
    Seconds(u64),
}

/// What [`Reader::next_item`] returns.
#[derive(Debug)]
pub enum ReaderItem<'a> {
    /// The next commands.
    Commands(CommandBatch<'a>),
    /// An [`Annotation::Position`], and its stamp.
    Position(StreamPosition, Option<Stamp>),
}

/// An incomplete end of a file. [`super::repair_torn_tail`] must remove it before anything is appended.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct TornTail {
    /// The end of the last complete command or transaction.
    pub offset: u64,
    /// The number of bytes after `offset`. Zero if the file ends between two commands of a span.
    pub dropped_bytes: u64,
    /// The offset of the incomplete span's annotation line, and the line that replaces it.
    pub(super) replacement_line: Option<(u64, Vec<u8>)>,
}

/// The state at the end of an AOF file.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct EndState {
    /// The replication position of the data. `None` if another program wrote last, or after a discontinuity.
    pub stream_position: Option<StreamPosition>,
    /// Set if the file needs a repair.
    pub torn_tail: Option<TornTail>,
    /// Whether the writer shut down cleanly, and nothing was appended afterwards.
    pub is_closed: bool,
    /// Whether an [`Annotation::Discontinuity`] follows the last replication position.
    pub has_discontinuity: bool,
    /// The file offset from which all commands are ones that a replica may not have applied.
    pub unapplied_offset: Option<u64>,
}

/// Reads one AOF file in batches of commands.
pub struct Reader<R> {
    window: Window<R>,
    position: u64,
    end_state: EndState,
    plain_commands: Vec<u8>,
    /// The last `#TS` annotation, unless a stamp has followed it.
    timestamp: Option<u64>,
}

/// The location of a batch: in the window at `window_offset`, or else in `plain_commands`.
struct BatchLocation {
    window_offset: Option<u64>,
    /// `None` outside a span.
    kind: Option<SpanKind>,
    time: Option<WriteTime>,
}

/// An item that does not borrow the reader.
enum ItemLocation {
    Batch(BatchLocation),
    Position(StreamPosition, Option<Stamp>),
}

impl<R: Read + Seek> Reader<R> {
    /// Creates a reader for the commands from the file offset `start` on.
    pub fn new(source: R, start: u64) -> io::Result<Self> {
        Ok(Self {
            window: Window::new(source)?,
            position: start,
            end_state: EndState::default(),
            plain_commands: Vec::new(),
            timestamp: None,
        })
    }

    /// Like [`Self::new`], where the file offset `start` corresponds to the replication offset `offset`.
    pub fn with_stream_offset(source: R, start: u64, offset: u64) -> io::Result<Self> {
        let end_state = EndState {
            stream_position: Some(StreamPosition { offset, ..StreamPosition::default() }),
            ..EndState::default()
        };
        Ok(Self { end_state, ..Self::new(source, start)? })
    }

    /// Returns the end state, which is valid once [`Self::next_batch`] has returned `None`.
    pub fn into_end_state(self) -> EndState {
        self.end_state
    }

    /// Returns the next batch, or `None` at the end of the file or at a torn tail.
    pub fn next_batch(&mut self) -> Result<Option<CommandBatch<'_>>, ReadError> {
        loop {
            match self.locate_item()? {
                Some((start, ItemLocation::Batch(location))) => {
                    return Ok(Some(self.build_batch(start, location)?));
                }
                Some((_, ItemLocation::Position(..))) => {}
                None => return Ok(None),
            }
        }
    }

    /// Like [`Self::next_batch`], but also returns the positions between the batches.
    pub fn next_item(&mut self) -> Result<Option<ReaderItem<'_>>, ReadError> {
        Ok(match self.locate_item()? {
            Some((start, ItemLocation::Batch(location))) => {
                Some(ReaderItem::Commands(self.build_batch(start, location)?))
            }
            Some((_, ItemLocation::Position(position, stamp))) => Some(ReaderItem::Position(position, stamp)),
            None => None,
        })
    }

    /// Returns the next item, and the file offset at which it starts.
    fn locate_item(&mut self) -> Result<Option<(u64, ItemLocation)>, ReadError> {
        while self.position < self.window.len {
            let start = self.position;
            self.plain_commands.clear();
            if let Some(location) = self.read_next()? {
                return Ok(Some((start, location)));
            }
        }
        Ok(None)
    }

    fn build_batch(&mut self, start: u64, location: BatchLocation) -> io::Result<CommandBatch<'_>> {
        let is_local = location.kind == Some(SpanKind::Local);
        let end = self.position;
        let bytes = match location.window_offset {
            Some(offset) => &self.window.read_at(offset, end - offset)?[..(end - offset) as usize],
            None => &self.plain_commands,
        };
        let stream_offset =
            self.end_state.stream_position.as_mut().filter(|_| !is_local).map(|stream_position| {
                let next_offset = stream_position.offset.saturating_add(bytes.len() as u64);
                std::mem::replace(&mut stream_position.offset, next_offset)
            });
        Ok(CommandBatch {
            bytes,
            start,
            end,
            is_checksummed: location.window_offset.is_some(),
            stream_offset,
            is_local,
            time: location.time,
        })
    }

    fn read_next(&mut self) -> Result<Option<ItemLocation>, ReadError> {
        let start = self.position;
        let bytes = self.window.read_at(start, MAX_LINE_LEN as u64)?;
        if !bytes.starts_with(PREFIX) {
            return Ok(self.read_plain()?.map(ItemLocation::Batch));
        }
        let Some((line, len)) = AnnotationLine::parse(bytes, start) else {
            if AnnotationLine::verify_checksum(bytes, start).is_some() {
                return Err(ReadError::UnsupportedFormat(start));
            }
            let text_len =
                bytes.iter().take(MAX_LINE_LEN).take_while(|&&byte| byte != b'\n' && byte != 0).count();
            return self
                .handle_parse_error(start + text_len as u64, Corruption::AnnotationChecksum)
                .map(|()| None);
        };
        self.position += len as u64;
        self.end_state.is_closed = line.annotation == Annotation::Closed;
        self.end_state.unapplied_offset = match line.annotation {
            Annotation::Span(Span { kind: SpanKind::Unapplied, .. }) => {
                self.end_state.unapplied_offset.or(Some(start))
            }
            Annotation::Span(_) | Annotation::Position(_) => None,
            Annotation::Closed | Annotation::Discontinuity => self.end_state.unapplied_offset,
        };
        self.timestamp = self.timestamp.filter(|_| line.stamp.is_none());
        match line.annotation {
            Annotation::Span(span) => {
                return Ok(Some(ItemLocation::Batch(self.read_span(start, span, line)?)));
            }
            Annotation::Position(stream_position) => {
                self.end_state.stream_position = Some(stream_position.clone());
                self.end_state.has_discontinuity = false;
                return Ok(Some(ItemLocation::Position(stream_position, line.stamp)));
            }
            Annotation::Discontinuity => {
                self.end_state.stream_position = None;
                self.end_state.has_discontinuity = true;
            }
            Annotation::Closed => {}
        }
        Ok(None)
    }

    fn read_span(
        &mut self,
        start: u64,
        span: Span,
        span_line: AnnotationLine,
    ) -> Result<BatchLocation, ReadError> {
        let kind = Some(span.kind);
        let time = span_line.stamp.map(|stamp| WriteTime::Micros(stamp.unix_micros));
        let time = time.or(self.timestamp.map(WriteTime::Seconds));
        let body_offset = self.position;
        let end = self.position.saturating_add(span.len);
        if end <= self.window.len
            && compute_checksum(&self.window.read_at(body_offset, span.len)?[..span.len as usize])
                == span.checksum
        {
            self.position = end;
            return Ok(BatchLocation { window_offset: Some(body_offset), kind, time });
        }
        let checksum_error = ReadError::corrupt(start, Corruption::SpanChecksum);
        let synced_offset = self.find_synced_offset(body_offset)?;
        let hole_offset = self.find_hole(body_offset, end)?;
        if synced_offset.is_some_and(|synced_end| synced_end > start || hole_offset.is_none()) {
            return Err(checksum_error);
        }
        let end_offset = hole_offset.unwrap_or(self.window.len);
        let mut has_select = false;
        let mut is_incomplete = false;
        while self.position < end && !is_incomplete {
            match self.read_unit(end_offset)? {
                Ok(unit) => has_select |= unit.has_select,
                Err(ParseError::Incomplete) if end_offset < end => is_incomplete = true,
                Err(_) => return Err(checksum_error),
            }
        }
        // Redis may have truncated the span and appended its own commands, which start with a SELECT.
        let is_overwritten = has_select && self.position > end;
        if !is_incomplete && !is_overwritten {
            return Err(checksum_error);
        }
        let mut line = Vec::new();
        if has_select || self.plain_commands.len() as u64 != self.position - body_offset {
            self.end_state.stream_position = None;
            line = format!("#{}\r\n", " ".repeat((body_offset - start) as usize - 3)).into();
        } else {
            let annotation = Annotation::Span(Span::from_bytes(&self.plain_commands, span.kind));
            AnnotationLine { annotation, ..span_line }.write_padded(
                start,
                (body_offset - start) as usize,
                &mut line,
            );
        }
        let offset = if is_overwritten { self.window.len } else { self.position };
        self.end_state.torn_tail = Some(TornTail {
            offset,
            dropped_bytes: self.window.len - offset,
            replacement_line: Some((start, line)),
        });
        self.window.len = offset;
        Ok(BatchLocation { window_offset: None, kind, time })
    }

    fn read_plain(&mut self) -> Result<Option<BatchLocation>, ReadError> {
        let start = self.position;
        let len = self.window.len;
        let time = self.timestamp.map(WriteTime::Seconds);
        while self.position < len && self.plain_commands.len() < PLAIN_BATCH_BYTES {
            let error_offset = match self.read_unit(len)? {
                Ok(AtomicUnit { timestamp: Some(seconds), .. }) => {
                    self.timestamp = Some(seconds);
                    break;
                }
                Ok(_) => continue,
                Err(_) if self.position > start => break,
                Err(ParseError::Incomplete) => len,
                Err(ParseError::Malformed(distance)) => start + distance as u64,
            };
            return self.handle_parse_error(error_offset, Corruption::MalformedCommand).map(|()| None);
        }
        if self.plain_commands.is_empty() {
            return Ok(None);
        }
        self.end_state.stream_position = None;
        self.end_state.is_closed = false;
        self.end_state.unapplied_offset = None;
        Ok(Some(BatchLocation { window_offset: None, kind: None, time }))
    }

    /// Appends the next unit to `plain_commands`, if it ends at or before `end_offset`.
    fn read_unit(&mut self, end_offset: u64) -> io::Result<Result<AtomicUnit, ParseError>> {
        let remaining_bytes = (end_offset - self.position) as usize;
        let mut min_len = 1;
        loop {
            let bytes = self.window.read_at(self.position, min_len)?;
            match parse_unit(&bytes[..bytes.len().min(remaining_bytes)], &mut self.plain_commands) {
                Err(ParseError::Incomplete) if bytes.len() < remaining_bytes => {
                    min_len = bytes.len() as u64 * 2
                }
                result => return Ok(result.inspect(|unit| self.position += unit.len as u64)),
            }
        }
    }

    /// Handles a parse error at `error_offset` in the unit at the current position. Ends the file if the
    /// error is a torn tail, and fails otherwise.
    fn handle_parse_error(&mut self, error_offset: u64, cause: Corruption) -> Result<(), ReadError> {
        let offset = self.position;
        let len = self.window.len;
        // The error may be in a CRLF whose CR is intact.
        let zeros_start =
            error_offset + u64::from(self.window.read_at(error_offset, 1)?.first() == Some(&b'\r'));
        let zeros_end = self.find_zeros_end(zeros_start)?;
        let synced_offset = self.find_synced_offset(offset + 1)?;
        // Only kvd's annotations can show that zeros in the middle of a file were never synced.
        let is_annotated = self.end_state.stream_position.is_some() || synced_offset.is_some();
        let is_hole = is_annotated
            && zeros_end > zeros_start
            && zeros_end >= (zeros_start + 1).next_multiple_of(SECTOR_SIZE);
        if synced_offset.is_some_and(|synced_end| synced_end > offset || !is_hole)
            || !is_hole && zeros_end < len
        {
            return Err(ReadError::corrupt(offset, cause));
        }
        let replacement_line =
            self.end_state.torn_tail.take().and_then(|torn_tail| torn_tail.replacement_line);
        self.end_state.torn_tail = Some(TornTail { offset, dropped_bytes: len - offset, replacement_line });
        self.end_state.is_closed = false;
        self.window.len = offset;
        Ok(())
    }

    fn find_zeros_end(&mut self, start_offset: u64) -> io::Result<u64> {
        let end =
            self.window.find(start_offset, u64::MAX, |chunk| chunk.iter().position(|&byte| byte != 0))?;
        Ok(end.unwrap_or(self.window.len))
    }

    /// Returns the start of the first run of zeros in `start_offset..end_offset` that could be lost sectors.
    fn find_hole(&mut self, mut start_offset: u64, end_offset: u64) -> io::Result<Option<u64>> {
        while let Some(start) =
            self.window.find(start_offset, end_offset, |chunk| memchr::memchr(0, chunk))?
        {
            start_offset = self.find_zeros_end(start)?;
            if start_offset - start >= SECTOR_SIZE || start_offset == self.window.len {
                return Ok(Some(start));
            }
        }
        Ok(None)
    }

    /// Returns the highest offset that any valid annotation line from `start_offset` on records as synced.
    fn find_synced_offset(&mut self, mut start_offset: u64) -> io::Result<Option<u64>> {
        let mut synced_end = None;
        while let Some(start) =
            self.window.find(start_offset, u64::MAX, |chunk| memchr::memchr(b'#', chunk))?
        {
            let bytes = self.window.read_at(start, MAX_LINE_LEN as u64)?;
            if let Some((line, _)) =
                bytes.starts_with(PREFIX).then(|| AnnotationLine::parse(bytes, start)).flatten()
            {
                synced_end = synced_end.max(Some(start.saturating_sub(line.unsynced_bytes)));
            }
            start_offset = start + 1;
        }
        Ok(synced_end)
    }
}
