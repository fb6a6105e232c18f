//! Why an import was refused or failed.

use std::time::Duration;

use kvd_config::Endpoint;
use kvd_engine::CommandUsage;
use kvd_resp::{ProtocolError, quote};
use kvd_slots::SlotSet;
use kvd_storage::rdb::RdbError;
use kvd_storage::types::module::ModuleTypeId;

use crate::{Error, join_with_commas};

/// Why an import was refused or failed. In every case the source has all of its data.
#[derive(Debug, thiserror::Error)]
pub enum ImportError {
    #[error("the source rejects the credentials; check --source-password-file and --source-user: {0}")]
    SourceAuthentication(Box<Error>),
    #[error("{0} is a sentinel; pass it to --from-sentinel")]
    SourceIsSentinel(Endpoint),
    #[error("{0} belongs to both the source and the target")]
    SourceIsTarget(Endpoint),
    #[error(
        "{0} is fenced by an earlier import, so the target may have newer data; to use the source again, pass --unfence"
    )]
    AlreadyFenced(Endpoint),
    #[error("the target is not a kvd cluster: {0} runs other software")]
    TargetNotKvd(Endpoint),
    #[error("no shard of the target owns the slots {0}; run `kvd cluster create` first")]
    UnassignedSlots(SlotSet),
    #[error("the target's master {address} has {key_count} keys; --flush-target deletes them")]
    TargetNotEmpty { address: Endpoint, key_count: u64 },
    #[error(
        "the source's clients use commands that kvd lacks: {}. To proceed anyway, pass them to --ignore-commands",
        join_with_commas(.0)
    )]
    MissingCommands(Vec<CommandUsage>),
    #[error("the source's masters have different function libraries named {0:?}")]
    ConflictingLibraries(String),
    #[error("kvd cannot load a function library of the source: {0}")]
    InvalidLibrary(kvd_engine::Error),
    #[error("standard input is closed, so nothing can confirm the cutover; pass --yes")]
    NoConfirmation,
    #[error("source {address}: {cause}")]
    Source { address: Endpoint, cause: SourceError },
    #[error("the source has failed over or moved slots: its masters were {old_layout}, and are {new_layout}")]
    SourceChanged { old_layout: String, new_layout: String },
    #[error("the source's sentinels disagree on its master, as during a failover")]
    SentinelsDisagree,
    #[error("the target has failed over or moved slots")]
    TargetChanged,
    #[error("target {address} rejects {request}: {reply}")]
    TargetRejected { address: String, request: String, reply: String },
    #[error("the target did not catch up within {0:?} (--max-pause)")]
    PauseTimeout(Duration),
    #[error("verification failed: the source has {source_count} keys, and the target has {target_count}")]
    KeyCountMismatch { source_count: u64, target_count: u64 },
    #[error("verification failed: the key {} differs between the source and the target", quote(.0))]
    ValueMismatch(Vec<u8>),
    #[error("the target has evicted keys; raise its maxmemory")]
    TargetEvicted,
    #[error("another client has read expired keys on the target, which deleted them too early")]
    TargetExpired,
    #[error("a worker thread has stopped")]
    WorkerStopped,
    #[error("the import was interrupted")]
    Interrupted,
}

/// Why one master of the source cannot be copied.
#[derive(Debug, thiserror::Error)]
pub enum SourceError {
    #[error("PSYNC failed: {0}")]
    SyncRefused(String),
    #[error(
        "the replication link failed: {0}. If the server's log reports an output buffer limit, raise `client-output-buffer-limit replica`"
    )]
    Link(#[from] std::io::Error),
    #[error("cannot read its snapshot: {0}")]
    Snapshot(Box<RdbError>),
    #[error("the module of the type {0} has data that belongs to no key, which an import cannot copy")]
    ModuleAuxData(ModuleTypeId),
    #[error("its replication stream is not valid RESP: {0}")]
    Protocol(#[from] ProtocolError),
    #[error("its replication stream has the command {0}, which kvd cannot apply")]
    UnsupportedCommand(String),
    #[error("it ran {0}, which replaces a whole database")]
    DatabaseReplaced(String),
    #[error(
        "it has keys in database {0}, which the target lacks; raise its cluster-databases, or select one database with --db"
    )]
    OtherDatabase(usize),
    #[error("it is moving slots; finish or cancel that resharding first")]
    Resharding,
    #[error("it has the key {} in a slot that it does not own, as during a resharding", quote(.0))]
    ForeignKey(Vec<u8>),
    #[error("it is a replica, as after a failover")]
    NotMaster,
    #[error("it has been promoted, and may have accepted writes")]
    Promoted,
}

impl From<RdbError> for SourceError {
    fn from(error: RdbError) -> Self {
        Self::Snapshot(Box::new(error))
    }
}

impl SourceError {
    pub(super) fn with_address(self, address: &Endpoint) -> Error {
        ImportError::Source { address: address.clone(), cause: self }.into()
    }
}
