//! Why a backup, an archiver or a restore failed.

use kvd_config::Endpoint;
use kvd_slots::SlotSet;
use kvd_storage::rdb::RdbError;

use crate::{Error, join_with_commas};

/// Why a manifest is unusable.
#[derive(Debug, thiserror::Error)]
pub enum ManifestError {
    #[error("its manifest is damaged: {0}")]
    Syntax(#[from] serde_json::Error),
    #[error("its manifest does not match its checksum")]
    Checksum,
    #[error("its manifest has format version {0}, which this release does not read")]
    UnsupportedFormat(u32),
    #[error("its manifest is that of backup {0}")]
    OtherId(String),
}

/// Why a backup, an archiver or a restore failed.
#[derive(Debug, thiserror::Error)]
pub enum BackupError {
    #[error("{repository}: {cause}")]
    Storage { repository: String, cause: Box<object_store::Error> },
    #[error("cannot set up the S3 client for {repository}: {cause}")]
    InvalidClient { repository: String, cause: String },
    #[error("the repository {0:?} is neither a directory nor s3://BUCKET/PREFIX")]
    InvalidRepository(String),
    #[error("set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY for {0}, or pass --instance-credentials")]
    NoCredentials(String),
    #[error("the name {0:?} is not 1 to 128 letters, digits, '.', '_' or '-'; pass another to --name")]
    InvalidName(String),
    #[error("{repository} has backups under the names {}; pass one of them to --name", join_with_commas(.names))]
    AmbiguousName { repository: String, names: Vec<String> },
    #[error("{0} has no complete backup")]
    NoBackup(String),
    #[error(
        "the last backup in {0} is of another group or cluster with this name. Pass another --name, or --take-over \
         if this one has replaced it"
    )]
    OtherSource(String),
    #[error("{file} is damaged: {problem}")]
    Damaged { file: String, problem: &'static str },
    #[error("{file} is no valid snapshot: {cause}")]
    InvalidSnapshot { file: String, cause: Box<RdbError> },
    #[error("the master {0} does not serve")]
    NotServing(Endpoint),
    #[error("{0} is not kvd 0.2.0 or later, so it supports backups but no archive and no restore")]
    UnsupportedServer(Endpoint),
    #[error("{0} has not caught up with its master")]
    Lagging(Endpoint),
    #[error("a failover has dropped writes that are in the snapshot of {0}")]
    SnapshotDropped(Endpoint),
    #[error("the master has not committed the writes that are in the snapshot of {0}")]
    SnapshotUncommitted(Endpoint),
    #[error("no shard has the slots {0}")]
    UnassignedSlots(SlotSet),
    #[error("the slots {0} have moved during every attempt")]
    SlotsMoving(SlotSet),
    #[error("there is no backup {0:?}; see --list")]
    UnknownBackup(String),
    #[error("the backup {id} is unusable: {problem}. Pass an earlier one to --backup")]
    UnusableBackup { id: String, problem: String },
    #[error("{target} cannot be restored. These periods can: {windows}")]
    NotCovered { target: String, windows: String },
    #[error(
        "the archive has a gap after {0}, and later writes cannot be restored. Pass that time to --until"
    )]
    GapAtEnd(String),
    #[error(
        "offset {offset} occurs in several histories, after the backups {ids}. Pass one of them to --backup, or a \
         time to --until"
    )]
    AmbiguousOffset { offset: u64, ids: String },
    #[error("each shard has its own offsets, so --until must be a time")]
    OffsetInCluster,
    #[error("--backup and --name need a repository, and {0} is none")]
    NotRepository(String),
    #[error("nothing was changed, as the restore was not confirmed; without a terminal, pass --yes")]
    NotConfirmed,
    #[error("{0}. No data was replaced")]
    NotRestored(Box<Error>),
    #[error(
        "{cause}. The restore is INCOMPLETE: {uncertain} may have the old or the new data, and {restored_count} \
         other shards have the new data. Run it again"
    )]
    Incomplete { cause: Box<Error>, uncertain: String, restored_count: usize },
    #[error("the data is restored, but these replicas have not synced it yet: {}", join_with_commas(.0))]
    ReplicasNotSynced(Vec<Endpoint>),
    #[error("nothing was changed, as slots have moved meanwhile")]
    LayoutChanged,
    #[error("interrupted by a signal")]
    Interrupted,
    #[error("the last segments were not stored within {0:?} of the signal")]
    FlushTimeout(std::time::Duration),
}
