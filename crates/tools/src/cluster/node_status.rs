//! What only kvd's `CLUSTER STATUS` tells about a node and its shard.

use serde::Deserialize;

#[derive(Deserialize)]
struct StatusReply {
    node_id: String,
    is_removed: bool,
    local: LocalStatus,
    shards: Vec<ShardStatus>,
}

#[derive(Deserialize)]
struct LocalStatus {
    file_error: Option<String>,
}

#[derive(Deserialize)]
struct ShardStatus {
    #[serde(rename = "obstacle")]
    failover_blocker: Option<String>,
    voter_ids: Vec<String>,
    is_changing_voters: bool,
    nodes: Vec<NodeEntry>,
}

#[derive(Deserialize)]
struct NodeEntry {
    id: String,
    zone: Option<String>,
}

/// A node's description of itself and of its shard.
#[derive(Default)]
pub(crate) struct NodeStatus {
    /// The cluster has removed it, and it has not been reset yet.
    pub is_removed: bool,
    pub zone: Option<String>,
    /// Why it cannot write its cluster files.
    pub file_error: Option<String>,
    /// Why the shard's master has not been replaced.
    pub failover_blocker: Option<String>,
    pub voter_ids: Vec<String>,
    pub is_changing_voters: bool,
}

impl NodeStatus {
    pub fn parse(json: &[u8]) -> Option<Self> {
        let StatusReply { node_id, is_removed, local, shards } = serde_json::from_slice(json).ok()?;
        let find_own_shard = |ShardStatus { failover_blocker, voter_ids, is_changing_voters, nodes }| {
            let zone = nodes.into_iter().find(|node| node.id == node_id)?.zone;
            Some(Self { zone, failover_blocker, voter_ids, is_changing_voters, ..Self::default() })
        };
        Some(Self {
            is_removed,
            file_error: local.file_error,
            ..shards.into_iter().find_map(find_own_shard).unwrap_or_default()
        })
    }
}
