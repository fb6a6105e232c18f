//! The append-only file (AOF): Redis's multi-part format, with annotation lines that Redis skips.
//!
//! A [`Manifest`] lists a base file, which is an RDB or commands, and the incremental files that follow it.
//! kvd appends commands in spans, each preceded by an [`AnnotationLine`] with its length and checksum.
//! Commands outside any span were written by another program. [`read_files`] reads both kinds, and
//! distinguishes a torn tail, which a crash can cause, from corruption.

mod annotation;
mod error;
mod manifest;
mod plain;
mod reader;
mod window;

use std::fs::{File, OpenOptions};
use std::io::{self, BufRead, BufReader, Seek};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

pub use self::annotation::{
    Annotation, AnnotationLine, FORMAT_VERSION, Span, SpanKind, Stamp, StreamPosition, compute_checksum,
};
pub use self::error::{AofError, Corruption, ReadError, VisitorError};
pub use self::manifest::{
    Manifest, ManifestEntry, ManifestError, ManifestLineError, get_retained_path, list_retained_paths,
};
pub use self::reader::{CommandBatch, EndState, Reader, ReaderItem, TornTail, WriteTime};
use crate::rdb::RdbError;

/// Receives the contents of an AOF, in order. An error stops the read.
pub trait Visitor {
    /// Called at the start of each file. Database 0 is selected at that point.
    fn begin_file(&mut self, _path: &Path) {}

    /// Called if the first file starts with an RDB. Must consume exactly the RDB's bytes from `source`.
    fn visit_snapshot(&mut self, source: &mut dyn BufRead) -> Result<(), RdbError>;

    /// Called for each batch of complete commands.
    fn visit_commands(&mut self, batch: CommandBatch) -> Result<(), VisitorError>;
}

/// Reads the files of a manifest, or a single pre-Redis 7 file, without modifying them. Only the last file
/// may have a torn tail. Returns the end state of the last file.
pub fn read_files(paths: &[PathBuf], visitor: &mut dyn Visitor) -> Result<EndState, AofError> {
    read_files_with(paths, |index| File::open(&paths[index]), visitor)
}

/// Like [`read_files`], where `open_file` returns the file with an index in `paths`, positioned at its start.
pub fn read_files_with(
    paths: &[PathBuf],
    open_file: impl Fn(usize) -> io::Result<File>,
    visitor: &mut dyn Visitor,
) -> Result<EndState, AofError> {
    let mut end_state = EndState::default();
    for (index, path) in paths.iter().enumerate() {
        let add_path = |cause| AofError { path: path.clone(), cause };
        let file = open_file(index).map_err(|error| add_path(error.into()))?;
        end_state = read_file(file, path, index == 0, visitor).map_err(add_path)?;
        if let Some(torn_tail) = end_state
            .torn_tail
            .as_ref()
            .filter(|torn_tail| torn_tail.dropped_bytes > 0 && index + 1 < paths.len())
        {
            return Err(add_path(ReadError::corrupt(torn_tail.offset, Corruption::TruncatedBeforeLastFile)));
        }
    }
    Ok(end_state)
}

fn read_file(
    file: File,
    path: &Path,
    is_first: bool,
    visitor: &mut dyn Visitor,
) -> Result<EndState, ReadError> {
    let mut source = BufReader::with_capacity(1 << 20, file);
    visitor.begin_file(path);
    let header = source.fill_buf()?;
    if is_first && crate::rdb::has_signature(header) {
        visitor.visit_snapshot(&mut source).map_err(ReadError::Snapshot)?;
    }
    let start = source.stream_position()?;
    let mut reader = Reader::new(source.into_inner(), start)?;
    while let Some(batch) = reader.next_batch()? {
        let offset = batch.start;
        visitor.visit_commands(batch).map_err(|cause| ReadError::Rejected { offset, cause })?;
    }
    Ok(reader.into_end_state())
}

/// Truncates the file at `path` after its last complete command or transaction. After a crash during the
/// repair, the file can be repaired again.
pub fn repair_torn_tail(path: &Path, torn_tail: &TornTail) -> io::Result<()> {
    let file = OpenOptions::new().write(true).open(path)?;
    file.set_len(torn_tail.offset)?;
    if let Some((offset, line)) = &torn_tail.replacement_line {
        file.sync_data()?;
        file.write_all_at(line, *offset)?;
    }
    file.sync_data()
}

/// Truncates the file at the `offset` of a [`ReadError::Corrupt`], and appends an
/// [`Annotation::Discontinuity`].
pub fn truncate_at_corruption(path: &Path, offset: u64) -> io::Result<()> {
    let file = OpenOptions::new().write(true).open(path)?;
    let mut line = Vec::new();
    AnnotationLine { annotation: Annotation::Discontinuity, unsynced_bytes: offset, stamp: None }
        .write(offset, &mut line);
    file.set_len(offset)?;
    file.write_all_at(&line, offset)?;
    file.sync_data()
}

#[cfg(test)]
mod property_tests;
#[cfg(test)]
mod tests;
