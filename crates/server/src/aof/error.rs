//! Why the AOF cannot be written or loaded.

use std::io;
use std::path::PathBuf;

use kvd_storage::aof::AofError;
use tokio::task::JoinError;

/// Why the AOF cannot take writes. The text names the file and the system's error.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum AofFailure {
    /// A write failed. It is retried until it succeeds.
    #[error("{0}")]
    Write(String),
    /// An fsync or a required rewrite failed, so the files may lack data. Only a rewrite clears this.
    #[error("{0}")]
    Sync(String),
}

/// Why a server cannot use the AOF that it finds at startup.
#[derive(Debug, thiserror::Error)]
pub enum AofLoadError {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error(transparent)]
    Read(AofError),
    #[error("{0}. `kvd check --repair` keeps the data before that offset")]
    Corrupt(AofError),
    #[error(
        "{} has a torn tail of {byte_count} bytes at offset {offset}, and aof-load-truncated is 'no'. \
         `kvd check --repair` truncates it",
        .path.display()
    )]
    TornTail { path: PathBuf, byte_count: u64, offset: u64 },
    #[error(
        "{} belongs to a server with another dbfilename. Give each server its own dir or appenddirname. \
         If it was this server, remove {}",
        .directory.display(),
        .fingerprint_path.display()
    )]
    OtherServer { directory: PathBuf, fingerprint_path: PathBuf },
    #[error(
        "CONFIG SET dir moved the AOF out of {}. Set dir to the new location, or remove this directory to \
         start without the AOF",
        .0.display()
    )]
    Moved(PathBuf),
    #[error(
        "{} has AOF files but no {manifest_name}. Restore the manifest, or remove the directory to start \
         without them",
        .directory.display()
    )]
    MissingManifest { directory: PathBuf, manifest_name: String },
    #[error(
        "{snapshot} is not known to belong with this AOF. To start from the snapshot, remove {aof}. To start \
         from the AOF, remove {snapshot}",
        snapshot = .snapshot_path.display(),
        aof = .aof_path.display()
    )]
    ForeignSnapshot { snapshot_path: PathBuf, aof_path: PathBuf },
}

/// Why `DEBUG LOADAOF` fails.
#[derive(Debug, thiserror::Error)]
pub enum AofReloadError {
    #[error("only a master with appendonly 'yes' can reload its AOF, and not while it is loading")]
    NotAllowed,
    #[error("the AOF has no files yet")]
    NoFiles,
    #[error(transparent)]
    Flush(#[from] AofFailure),
    #[error(transparent)]
    Task(#[from] JoinError),
}
