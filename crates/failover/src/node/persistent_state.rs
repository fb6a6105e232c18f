//! What a server stores about its group.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::{
    AofId, BootId, DatasetId, DirectoryId, Endpoint, Epoch, GroupConfiguration, Member, ReplicationId,
    ShardSlots, Term,
};

/// The contents of a server's group state file.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct PersistentState {
    /// The latest configuration that it has applied or forced.
    #[serde(rename = "record")]
    pub configuration: Option<GroupConfiguration>,
    /// Identifies its data.
    #[serde(rename = "copy")]
    pub dataset_id: Option<DatasetId>,
    /// The AOF that holds the data.
    #[serde(rename = "log")]
    pub aof_id: Option<AofId>,
    /// The boot of the kernel whose page cache has the unsynced part of the AOF.
    #[serde(rename = "boot")]
    pub boot_id: Option<BootId>,
    /// Every write that it has acknowledged is synced.
    pub is_synced: bool,
    /// The replication id of the last master that it replicated from or was, and that master's epoch.
    #[serde(rename = "stream")]
    pub stream_epoch: Option<(ReplicationId, Epoch)>,
    /// The generation that it has sealed, and the term whose master it will not replace in that generation.
    #[serde(rename = "renounced")]
    pub seal: Option<(u64, Term)>,
    /// The dataset ids that it had before it lost writes. They show which member's directory this is.
    #[serde(rename = "former_copies", default)]
    pub former_dataset_ids: Vec<DatasetId>,
    /// The directory's id at the time when the server was added to the group.
    #[serde(rename = "directory", default)]
    pub directory_id: Option<DirectoryId>,
    /// The replicas that it has proposed as members while it was master, and that `configuration` does not
    /// name.
    #[serde(rename = "candidates", default)]
    pub proposed_members: Vec<Member>,
    /// The addresses of the last few servers that were removed as members. They hold nearly all of the data.
    #[serde(rename = "departed", default)]
    pub former_member_addrs: Vec<Endpoint>,
    /// The group has had a recovery or a forced promotion since this server last replicated from a master.
    #[serde(default)]
    pub may_be_divergent: bool,
    /// In the current term, it lost writes while it was syncing every write, as an only member does.
    #[serde(default)]
    pub has_lost_synced_writes: bool,
    /// After a clean shutdown: an offset that the AOF reaches.
    #[serde(default)]
    pub stop_offset: Option<u64>,
    /// See [`Node::get_clock_offset_ms`](super::Node::get_clock_offset_ms).
    #[serde(default)]
    pub clock_offset_ms: i64,
    /// The next revision of its shard's slots, which it may have proposed as master of the current term.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub proposed_slots: Option<Arc<ShardSlots>>,
}
