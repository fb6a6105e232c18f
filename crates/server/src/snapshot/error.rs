//! Why a snapshot cannot be saved, loaded or received.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use kvd_storage::rdb::RdbError;
use tokio::task::JoinError;

/// Why a snapshot was not saved. Every request that shares the snapshot gets a clone.
#[derive(Debug, Clone, thiserror::Error)]
pub enum SaveError {
    #[error("cannot save {}: {cause}", .path.display())]
    Io { path: PathBuf, cause: Arc<io::Error> },
    #[error("the snapshot thread has stopped")]
    WorkerStopped,
    #[error(
        "no snapshot is taken, as this replica has dropped its data for a full sync that is not complete"
    )]
    DataDropped,
    #[error("BGSAVE CANCEL has cancelled the snapshot")]
    Cancelled,
}

/// Why the contents of an intact snapshot cannot be used.
#[derive(Debug, thiserror::Error)]
pub enum InstallError {
    #[error("a function library does not load: {0}")]
    Library(#[from] kvd_engine::Error),
    #[error(transparent)]
    ModuleData(#[from] kvd_modules::ModuleDataError),
}

/// Why the snapshot file was not loaded.
#[derive(Debug, thiserror::Error)]
pub enum LoadError {
    #[error("{}: {cause}", .path.display())]
    Open { path: PathBuf, cause: io::Error },
    #[error("{}: {cause}", .path.display())]
    Read { path: PathBuf, cause: Box<RdbError> },
    #[error(transparent)]
    Install(#[from] InstallError),
    #[error("there is no snapshot file (dbfilename) in dir")]
    NoFile,
    #[error(transparent)]
    Save(#[from] SaveError),
    #[error("the data has changed since it was saved, so it was not reloaded")]
    DataChanged,
    #[error(transparent)]
    Task(#[from] JoinError),
}

/// Why the snapshot of a full sync was not received.
#[derive(Debug, thiserror::Error)]
pub enum ReceiveError {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error("cannot load the master's snapshot: {0}")]
    Read(Box<RdbError>),
    #[error("the master sent '{}' instead of a snapshot", .0.escape_ascii())]
    InvalidHeader(Vec<u8>),
    #[error("the master's snapshot does not end at its announced length or marker")]
    InvalidEnd,
    #[error(
        "the full sync does not fit in memory beside the old data, and the master has not removed this replica \
         from the members within {seconds} s (repl-timeout is {seconds} s), so that data cannot be dropped",
        seconds = .0.as_secs()
    )]
    StillMember(Duration),
    #[error("the snapshot does not fit beside the old data within {0}")]
    NoHeadroom(super::Headroom),
    #[error("this server's master has changed during the full sync")]
    Cancelled,
    #[error(transparent)]
    Task(#[from] JoinError),
}
