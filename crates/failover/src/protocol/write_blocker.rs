//! The reasons for which a master acknowledges no write.

use std::fmt;

use serde::{Deserialize, Serialize};

/// Why a master would not acknowledge a write now.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum WriteBlocker {
    /// A write or an fsync of the AOF is blocked.
    DiskStalled,
    /// The AOF cannot be written or synced.
    AofFailed,
    /// The last snapshot failed, and `stop-writes-on-bgsave-error` is on.
    SnapshotFailed,
    /// `maxmemory` is reached, and no key can be evicted.
    OutOfMemory,
    /// `min-replicas-to-write` is not met.
    TooFewReplicas,
    /// `CLIENT PAUSE`, or a shutdown.
    Paused,
    /// A command or script holds the engine.
    Busy,
    /// The data set is being loaded.
    Loading,
    /// It waits for a member, for the voters or for its promotion.
    NotCommitting,
    /// A cause that only a later release knows.
    #[serde(other)]
    Unknown,
}

impl WriteBlocker {
    /// The name in replies, JSON and metrics.
    pub fn as_code(self) -> &'static str {
        match self {
            WriteBlocker::DiskStalled => "disk-stalled",
            WriteBlocker::AofFailed => "aof-failed",
            WriteBlocker::SnapshotFailed => "snapshot-failed",
            WriteBlocker::OutOfMemory => "out-of-memory",
            WriteBlocker::TooFewReplicas => "too-few-replicas",
            WriteBlocker::Paused => "paused",
            WriteBlocker::Busy => "busy",
            WriteBlocker::Loading => "loading",
            WriteBlocker::NotCommitting => "not-committing",
            WriteBlocker::Unknown => "unknown",
        }
    }
}

impl fmt::Display for WriteBlocker {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.as_code())
    }
}
