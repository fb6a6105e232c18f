//! The files of a delay log. A segment is one line of JSON, and then records of the stream.

use std::fs::{File, OpenOptions};
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use crc_fast::CrcAlgorithm;
use serde::{Deserialize, Serialize};

const FORMAT_VERSION: u32 = 1;
const MAX_HEADER_BYTES: u64 = 1024;
/// The time and the length as 64 bits each, and a checksum of 32 bits, all little-endian.
const RECORD_HEADER_BYTES: usize = 20;
pub const SEGMENT_EXTENSION: &str = "log";
pub const SNAPSHOT_EXTENSION: &str = "rdb";

/// How a segment's first position follows from the previous segment.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum SegmentKind {
    /// It continues the stream, perhaps under another replication id.
    Stream,
    /// A snapshot replaces the data.
    Snapshot,
    /// The same, and the data may have acknowledged writes that the snapshot lacks.
    DivergentSnapshot,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct SegmentHeader {
    pub id: String,
    pub start_offset: u64,
    /// When it was created, in Unix milliseconds.
    pub time_ms: u64,
    pub kind: SegmentKind,
}

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    format: u32,
    #[serde(flatten)]
    content: T,
}

/// The part of the stream that one file has, under one replication id.
#[derive(Debug, Clone)]
pub struct Segment {
    pub sequence: u64,
    pub path: PathBuf,
    pub header: SegmentHeader,
    pub header_len: u64,
    pub file_len: u64,
    pub end_offset: u64,
    /// The size of its snapshot file, or 0 if it has none.
    pub snapshot_len: u64,
}

/// Complete units that arrived together.
pub struct Record {
    pub time_ms: u64,
    pub units: Vec<u8>,
}

pub fn build_path(directory: &Path, sequence: u64, extension: &str) -> PathBuf {
    directory.join(format!("{sequence:010}.{extension}"))
}

pub fn create_file(path: &Path) -> io::Result<File> {
    OpenOptions::new().write(true).create(true).truncate(true).mode(0o600).open(path)
}

fn compute_checksum(fields: &[u8], units: &[u8]) -> [u8; 4] {
    let mut digest = crc_fast::Digest::new(CrcAlgorithm::Crc32Iscsi);
    digest.update(fields);
    digest.update(units);
    (digest.finalize() as u32).to_le_bytes()
}

impl Segment {
    pub fn create(directory: &Path, sequence: u64, header: SegmentHeader) -> io::Result<Self> {
        let path = build_path(directory, sequence, SEGMENT_EXTENSION);
        let mut line = serde_json::to_vec(&Versioned { format: FORMAT_VERSION, content: &header })?;
        line.push(b'\n');
        create_file(&path)?.write_all(&line)?;
        Ok(Self::new(sequence, path, header, line.len() as u64, line.len() as u64))
    }

    /// Returns `None` if the header is damaged. `end_offset` is not known yet.
    pub fn open(directory: &Path, sequence: u64) -> io::Result<Option<Self>> {
        let path = build_path(directory, sequence, SEGMENT_EXTENSION);
        let file = File::open(&path)?;
        let mut line = Vec::new();
        BufReader::new((&file).take(MAX_HEADER_BYTES)).read_until(b'\n', &mut line)?;
        let Ok(Versioned::<serde_json::Value> { format, content }) = serde_json::from_slice(&line) else {
            return Ok(None);
        };
        if format != FORMAT_VERSION {
            return Err(io::Error::other(format!(
                "{} has format version {format}, and this release reads version {FORMAT_VERSION}",
                path.display()
            )));
        }
        let file_len = file.metadata()?.len();
        let header = serde_json::from_value(content).ok().filter(|_| line.ends_with(b"\n"));
        Ok(header.map(|header| Self::new(sequence, path, header, line.len() as u64, file_len)))
    }

    fn new(sequence: u64, path: PathBuf, header: SegmentHeader, header_len: u64, file_len: u64) -> Self {
        let snapshot_len = path.with_extension(SNAPSHOT_EXTENSION).metadata().map_or(0, |file| file.len());
        Self { sequence, end_offset: header.start_offset, path, header, header_len, file_len, snapshot_len }
    }

    pub fn has_snapshot(&self) -> bool {
        self.header.kind != SegmentKind::Stream
    }

    pub fn get_snapshot_path(&self) -> PathBuf {
        self.path.with_extension(SNAPSHOT_EXTENSION)
    }

    /// Opens the file for appending, and discards whatever follows `file_len`.
    pub fn open_writer(&self) -> io::Result<File> {
        let file = OpenOptions::new().append(true).open(&self.path)?;
        file.set_len(self.file_len)?;
        Ok(file)
    }

    /// After an error, `writer` must not be used again.
    pub fn append(&mut self, mut writer: &File, time_ms: u64, units: &[u8]) -> io::Result<()> {
        let mut header = [0; RECORD_HEADER_BYTES];
        header[..8].copy_from_slice(&time_ms.to_le_bytes());
        header[8..16].copy_from_slice(&(units.len() as u64).to_le_bytes());
        let checksum = compute_checksum(&header[..16], units);
        header[16..].copy_from_slice(&checksum);
        writer.write_all(&header)?;
        writer.write_all(units)?;
        self.file_len += (RECORD_HEADER_BYTES + units.len()) as u64;
        self.end_offset += units.len() as u64;
        Ok(())
    }

    /// The position of its first record.
    pub fn get_start(&self) -> RecordPosition {
        RecordPosition { file_offset: self.header_len, stream_offset: self.header.start_offset }
    }

    pub fn open_reader(&self, position: RecordPosition) -> io::Result<RecordReader> {
        let mut file = File::open(&self.path)?;
        file.seek(SeekFrom::Start(position.file_offset))?;
        Ok(RecordReader { file: BufReader::new(file), file_len: self.file_len, position })
    }

    /// Returns the position of the first record that ends after `offset`, or else of the end of the intact
    /// records. Also returns the time at which the bytes before `offset` had arrived.
    pub fn find_record(&self, offset: u64) -> io::Result<(RecordPosition, u64)> {
        let mut reader = self.open_reader(self.get_start())?;
        let (mut position, mut time_ms) = (reader.position, self.header.time_ms);
        while position.stream_offset < offset
            && let Some(record) = reader.read_record()?
        {
            time_ms = record.time_ms;
            if reader.position.stream_offset > offset {
                break;
            }
            position = reader.position;
        }
        Ok((position, time_ms))
    }
}

/// Where a record begins.
#[derive(Debug, Clone, Copy)]
pub struct RecordPosition {
    pub file_offset: u64,
    pub stream_offset: u64,
}

pub struct RecordReader {
    file: BufReader<File>,
    file_len: u64,
    /// The position of the next record.
    pub position: RecordPosition,
}

impl RecordReader {
    /// Returns `None` at the end of the file, and at a record that is incomplete or damaged.
    pub fn read_record(&mut self) -> io::Result<Option<Record>> {
        let body_offset = self.position.file_offset + RECORD_HEADER_BYTES as u64;
        let Some(remaining_len) = self.file_len.checked_sub(body_offset) else { return Ok(None) };
        let (mut time, mut len, mut checksum) = ([0; 8], [0; 8], [0; 4]);
        for field in [&mut time[..], &mut len, &mut checksum] {
            self.file.read_exact(field)?;
        }
        let units_len = u64::from_le_bytes(len);
        if units_len > remaining_len {
            return Ok(None);
        }
        let mut units = vec![0; units_len as usize];
        self.file.read_exact(&mut units)?;
        if checksum != compute_checksum([time, len].as_flattened(), &units) {
            return Ok(None);
        }
        self.position = RecordPosition {
            file_offset: body_offset + units_len,
            stream_offset: self.position.stream_offset + units_len,
        };
        Ok(Some(Record { time_ms: u64::from_le_bytes(time), units }))
    }
}
