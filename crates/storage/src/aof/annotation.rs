//! The annotation lines that kvd writes between the commands of an AOF.
//!
//! A line is `#KVD1 kind fields... unsynced_bytes [stamp...] checksum`. The checksum covers the line's text and
//! its file offset, so a copy of a line inside a value, or a line that was moved, fails verification. Every
//! release ignores the fields that it does not know after `unsynced_bytes`.

use crc_fast::CrcAlgorithm;
use kvd_resp::parse_u64;

/// The format version of annotation lines and of the manifest.
pub const FORMAT_VERSION: u64 = 1;

pub(super) const PREFIX: &[u8] = b"#KVD";

/// Redis rejects a file with a longer annotation line.
pub(super) const MAX_LINE_LEN: usize = 1023;

/// Returns the CRC32C of `bytes`.
#[inline]
pub fn compute_checksum(bytes: &[u8]) -> u32 {
    crc_fast::checksum(CrcAlgorithm::Crc32Iscsi, bytes) as u32
}

/// The origin of the commands in a [`Span`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum SpanKind {
    /// The next bytes of the replication stream.
    Stream,
    /// The next bytes of the replication stream, written by a replica before it applied them.
    Unapplied,
    /// Commands that are not part of the replication stream.
    Local,
}

/// Describes the complete commands and transactions that follow an annotation line.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Span {
    /// The origin of the commands.
    pub kind: SpanKind,
    /// The length of the commands, in bytes.
    pub len: u64,
    /// The CRC32C of the commands.
    pub checksum: u32,
}

impl Span {
    /// Computes the length and checksum of `bytes`.
    #[inline]
    pub fn from_bytes(bytes: &[u8], kind: SpanKind) -> Self {
        Self { kind, len: bytes.len() as u64, checksum: compute_checksum(bytes) }
    }
}

/// The position in the replication stream that corresponds to a point in the AOF.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct StreamPosition {
    /// The replication id.
    pub replication_id: String,
    /// The replication offset.
    pub offset: u64,
    /// The previous replication id, and the offset up to which both histories are identical.
    pub previous: Option<(String, u64)>,
    /// A random id that stays the same for as long as the AOF has lost no write.
    pub continuity_id: u64,
}

/// The contents of an annotation line.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Annotation {
    /// Checksummed commands follow.
    Span(Span),
    /// The replication position at this point of the file.
    Position(StreamPosition),
    /// The server shut down cleanly here, after syncing all of its writes.
    Closed,
    /// Earlier data may be missing: the AOF was repaired, or an fsync failed.
    Discontinuity,
}

/// When a span or a position was appended. Only a position has the fields other than the time.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Stamp {
    /// The writer's wall clock.
    pub unix_micros: u64,
    /// Since the previous span, there may have been writes that the files lack, or have with a later time.
    pub follows_gap: bool,
    /// The times of the spans that follow are those at which a replica received them.
    pub is_replica: bool,
    /// In a file's first position: the master lacks the earlier files' stream from this offset on.
    pub dropped_from: Option<u64>,
    /// The master had written up to this offset when the link came up, so the gap lasts until then.
    pub master_offset: Option<u64>,
}

impl Stamp {
    /// Creates a stamp that has only a time.
    #[inline]
    pub fn at(unix_micros: u64) -> Self {
        Self { unix_micros, ..Self::default() }
    }

    fn write(self, out: &mut Vec<u8>) {
        push_number(out, self.unix_micros);
        if self.follows_gap {
            out.extend_from_slice(b" gap");
        }
        if self.is_replica {
            out.extend_from_slice(b" replica");
        }
        if let Some(offset) = self.dropped_from {
            out.extend_from_slice(b" dropped");
            push_number(out, offset);
        }
        if let Some(offset) = self.master_offset {
            out.extend_from_slice(b" master");
            push_number(out, offset);
        }
    }

    fn parse<'a>(mut fields: impl Iterator<Item = &'a [u8]>) -> Option<Self> {
        let mut stamp = Self::at(parse_u64(fields.next()?)?);
        while let Some(field) = fields.next() {
            match field {
                b"gap" => stamp.follows_gap = true,
                b"replica" => stamp.is_replica = true,
                b"dropped" => stamp.dropped_from = fields.next().and_then(parse_u64),
                b"master" => stamp.master_offset = fields.next().and_then(parse_u64),
                _ => {}
            }
        }
        Some(stamp)
    }
}

/// An annotation, and how much of the file had been synced when it was written.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct AnnotationLine {
    /// The contents of the line.
    pub annotation: Annotation,
    /// How many bytes directly before the line were not yet synced. A power failure cannot affect earlier
    /// bytes.
    pub unsynced_bytes: u64,
    /// `None` for commands outside the replication stream, and in the files of kvd 0.1.0.
    pub stamp: Option<Stamp>,
}

fn push_number(out: &mut Vec<u8>, number: u64) {
    out.push(b' ');
    out.extend_from_slice(itoa::Buffer::new().format(number).as_bytes());
}

fn encode_hex(number: u32) -> [u8; 8] {
    std::array::from_fn(|index| b"0123456789abcdef"[(number >> (28 - 4 * index)) as usize & 15])
}

fn compute_line_checksum(text: &[u8], offset: u64) -> [u8; 8] {
    encode_hex(compute_checksum(text) ^ offset as u32 ^ (offset >> 32) as u32)
}

impl AnnotationLine {
    /// Appends the line to `out`. `offset` is the line's offset in its file.
    pub fn write(&self, offset: u64, out: &mut Vec<u8>) {
        self.write_padded(offset, 0, out);
    }

    /// Like [`Self::write`], but pads the line with spaces to at least `len` bytes.
    pub(super) fn write_padded(&self, offset: u64, len: usize, out: &mut Vec<u8>) {
        let start = out.len();
        out.extend_from_slice(b"#KVD1 ");
        match &self.annotation {
            Annotation::Span(span) => {
                out.push(match span.kind {
                    SpanKind::Stream => b'S',
                    SpanKind::Unapplied => b'A',
                    SpanKind::Local => b'L',
                });
                push_number(out, span.len);
                out.push(b' ');
                out.extend_from_slice(&encode_hex(span.checksum));
            }
            Annotation::Position(StreamPosition { replication_id, offset, previous, continuity_id }) => {
                let (previous, end) = previous.as_ref().map_or(("-", 0), |(id, end)| (id, *end));
                out.extend_from_slice(
                    format!("P {replication_id} {offset} {previous} {end} {continuity_id:x}").as_bytes(),
                );
            }
            Annotation::Closed => out.push(b'C'),
            Annotation::Discontinuity => out.push(b'D'),
        }
        push_number(out, self.unsynced_bytes);
        if let Some(stamp) = self.stamp {
            stamp.write(out);
        }
        out.resize((out.len() + 1).max((start + len).saturating_sub(10)), b' ');
        let line_checksum = compute_line_checksum(&out[start..], offset);
        out.extend_from_slice(&line_checksum);
        out.extend_from_slice(b"\r\n");
    }

    /// Parses the line at the start of `bytes`, which is at `offset` in its file. Returns the line and its
    /// length, or `None` if its checksum or format is invalid.
    pub fn parse(bytes: &[u8], offset: u64) -> Option<(Self, usize)> {
        let mut fields = Self::verify_checksum(bytes, offset)?;
        let len = fields.len() + 10;
        fields = fields.strip_prefix(b"#KVD1 ")?;
        let mut fields = fields.split(|&byte| byte == b' ');
        let mut next_field = || fields.next();
        let parse_hex = |field| u64::from_str_radix(str::from_utf8(field).ok()?, 16).ok();
        let parse_text = |field: &[u8]| String::from_utf8(field.to_vec()).ok();
        let annotation = match next_field()? {
            kind_byte @ (b"S" | b"A" | b"L") => Annotation::Span(Span {
                kind: match kind_byte {
                    b"S" => SpanKind::Stream,
                    b"A" => SpanKind::Unapplied,
                    _ => SpanKind::Local,
                },
                len: parse_u64(next_field()?)?,
                checksum: parse_hex(next_field()?)? as u32,
            }),
            b"P" => {
                let id = parse_text(next_field()?)?;
                let offset = parse_u64(next_field()?)?;
                let previous =
                    Some((parse_text(next_field()?)?, parse_u64(next_field()?)?)).filter(|(id, _)| id != "-");
                Annotation::Position(StreamPosition {
                    replication_id: id,
                    offset,
                    previous,
                    continuity_id: parse_hex(next_field()?)?,
                })
            }
            b"C" => Annotation::Closed,
            b"D" => Annotation::Discontinuity,
            _ => return None,
        };
        let unsynced_bytes = parse_u64(next_field()?)?;
        Some((Self { annotation, unsynced_bytes, stamp: Stamp::parse(fields) }, len))
    }

    /// Returns the line's text without its checksum, if the checksum matches. Every format version has this
    /// checksum.
    pub(super) fn verify_checksum(bytes: &[u8], offset: u64) -> Option<&[u8]> {
        let end = memchr::memchr(b'\n', &bytes[..bytes.len().min(MAX_LINE_LEN)])?;
        let (text, stored_checksum) = bytes[..end].strip_suffix(b"\r")?.split_last_chunk::<8>()?;
        (text.starts_with(PREFIX) && *stored_checksum == compute_line_checksum(text, offset)).then_some(text)
    }
}
