//! Why a replica's link to its master fails.

use std::io;
use std::time::Duration;

use super::delay::DelayError;
use super::unit_splitter::SplitError;
use crate::snapshot::{InstallError, ReceiveError};

/// Why an attempt to replicate ended. The log line that shows it names the master.
#[derive(Debug, thiserror::Error)]
pub enum LinkError {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error("cannot connect within {} s", .0.as_secs())]
    ConnectTimeout(Duration),
    #[error("the master did not reply to {request} within {seconds} s (repl-timeout is {seconds} s)", seconds = .timeout.as_secs())]
    ReplyTimeout { request: &'static str, timeout: Duration },
    #[error("the master sent nothing for {} s (repl-timeout is {} s)", .idle_time.as_secs(), .timeout.as_secs())]
    IdleTimeout { idle_time: Duration, timeout: Duration },
    #[error("the master read no acknowledgement for {seconds} s (repl-timeout is {seconds} s)", seconds = .0.as_secs())]
    AckTimeout(Duration),
    #[error("the master refuses masterauth: {0}")]
    LoginRefused(String),
    #[error("the master refuses to sync: {0}")]
    SyncRefused(String),
    #[error("the server's run id differs from the master's in the group configuration")]
    UnexpectedRunId,
    #[error("the master cannot complete the rewind: {0}")]
    RewindRefused(String),
    #[error("the master's reply to PSYNC is neither FULLRESYNC nor an applicable CONTINUE or REWIND")]
    InvalidPsyncReply,
    #[error("the master closed the connection")]
    ClosedByMaster,
    #[error("this server closed the connection")]
    ClosedLocally,
    #[error("this server's master has changed")]
    MasterChanged,
    #[error(transparent)]
    Snapshot(#[from] ReceiveError),
    #[error(transparent)]
    Install(#[from] InstallError),
    #[error("the master's stream selects a database that this server lacks (databases is {0})")]
    TooFewDatabases(usize),
    #[error(transparent)]
    Stream(#[from] SplitError),
    #[error(transparent)]
    Delay(#[from] DelayError),
}

impl LinkError {
    /// Whether another attempt would only repeat the failure, so that replication must halt.
    pub fn is_permanent(&self) -> bool {
        match self {
            Self::Snapshot(ReceiveError::Read(error)) => error.kind.is_unsupported(),
            Self::Install(_) | Self::TooFewDatabases(_) | Self::Stream(_) => true,
            _ => false,
        }
    }
}
