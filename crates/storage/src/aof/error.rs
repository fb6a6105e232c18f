//! The errors of reading an AOF.

use std::io;
use std::path::PathBuf;

use super::FORMAT_VERSION;
use crate::rdb::RdbError;

/// The error with which a [`super::Visitor`] rejects a command.
pub type VisitorError = Box<dyn std::error::Error + Send + Sync>;

/// An error in one file of an AOF.
#[derive(Debug, thiserror::Error)]
#[error("{}: {cause}", path.display())]
pub struct AofError {
    /// The file that could not be read.
    pub path: PathBuf,
    /// The cause.
    pub cause: ReadError,
}

/// The reason why an AOF file cannot be read.
#[derive(Debug, thiserror::Error)]
pub enum ReadError {
    /// Opening or reading the file failed.
    #[error("{0}")]
    Io(#[from] io::Error),
    /// The RDB at the start of the file cannot be loaded.
    #[error("{0}")]
    Snapshot(RdbError),
    /// The file has an error that a crash cannot have caused.
    #[error("corrupt data at offset {offset}: {cause}")]
    Corrupt {
        /// The data before this offset is valid, and ends with a complete command or transaction.
        offset: u64,
        /// The check that failed.
        cause: Corruption,
    },
    /// The annotation line at this offset has a valid checksum, but cannot be parsed.
    #[error(
        "the annotation at offset {0} is from a newer release of kvd: this one reads AOF format {FORMAT_VERSION}"
    )]
    UnsupportedFormat(u64),
    /// The visitor rejected a command.
    #[error("{cause} (at or after offset {offset})")]
    Rejected {
        /// The start of the batch that has the command.
        offset: u64,
        /// The visitor's error.
        cause: VisitorError,
    },
}

/// The check that a corrupt AOF file failed.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub enum Corruption {
    /// An annotation line was modified, or moved to another offset.
    #[error("the annotation line does not match its checksum or its offset")]
    AnnotationChecksum,
    /// The commands of a span were modified.
    #[error("the commands do not match their checksum")]
    SpanChecksum,
    /// Data outside any span is not valid RESP, or is an incomplete transaction.
    #[error("expected a complete command or transaction")]
    MalformedCommand,
    /// A file other than the last has a torn tail.
    #[error("the file is truncated, but it is not the last file of the AOF")]
    TruncatedBeforeLastFile,
}

impl ReadError {
    pub(super) fn corrupt(offset: u64, cause: Corruption) -> Self {
        Self::Corrupt { offset, cause }
    }
}
