//! Why a transfer fails.

use std::io;
use std::time::Duration;

use kvd_engine::{FilterError, ImportError, WriteRejection};

use super::frame::FrameError;
use crate::aof::AofFailure;
use crate::cluster::bus::LinkError;
use crate::replication::CursorOverrun;
use crate::snapshot::Headroom;

pub type Result<T = (), E = TransferError> = std::result::Result<T, E>;

/// The text is shown on both sides, so it names the source or the target.
#[derive(Debug, thiserror::Error)]
pub enum TransferError {
    #[error("the handover has ended")]
    Stopped,
    #[error("the target has deleted, disabled or restricted the ACL user of the transfer link")]
    Revoked,
    #[error("cannot open a transfer link to the target: {0}")]
    Connect(LinkError),
    #[error("cannot start a thread: {0}")]
    Thread(io::Error),
    #[error(transparent)]
    Frame(#[from] FrameError),
    #[error("a frame on the transfer link is out of sequence")]
    UnexpectedFrame,
    #[error("the transfer has made no progress for {0:?} (repl-timeout)")]
    TimedOut(Duration),
    /// The text of the target's error.
    #[error("{0}")]
    Remote(String),
    #[error("the {0} is no longer master")]
    NotMaster(&'static str),
    #[error(transparent)]
    Filter(#[from] FilterError),
    #[error(transparent)]
    Import(#[from] ImportError),
    #[error("the target accepts no writes: {0}")]
    WritesRejected(WriteRejection),
    #[error("the target is out of memory: the keys would exceed {0}")]
    OutOfMemory(Headroom),
    #[error("the target cannot sync its AOF: {0}")]
    Aof(AofFailure),
    #[error(
        "the target cannot catch up: the unsent writes exceed {0} bytes (client-output-buffer-limit replica)"
    )]
    LagLimit(u64),
    #[error("the target cannot catch up: the unsent writes have not decreased for {0:?}")]
    NotConverging(Duration),
    #[error("the target has not committed the last writes in time, in {0} attempts to block the slots")]
    SlowCommit(u32),
}

impl From<CursorOverrun> for TransferError {
    fn from(overrun: CursorOverrun) -> Self {
        Self::LagLimit(overrun.limit_bytes)
    }
}
