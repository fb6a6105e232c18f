//! The state of a cluster, merged from all of its nodes. It does no I/O.

use std::collections::BTreeMap;

use kvd_config::Endpoint;
use kvd_slots::SlotSet;
use serde::Serialize;

use super::diagnosis::diagnose;
use super::node_status::NodeStatus;
use super::topology::{ClusterNode, Topology};
use crate::NodeError;
use crate::admin::fields::ReplyFields;
use crate::admin::finding::Finding;

/// The discriminant is the exit code of `status`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Health {
    Healthy = 0,
    Degraded = 1,
    /// Some slots are not served.
    Down = 2,
}

/// The replies of one node to a survey.
pub(crate) struct NodeResponse {
    pub info: ReplyFields,
    pub cluster_info: ReplyFields,
    pub status: NodeStatus,
    pub topology: Topology,
}

#[derive(Serialize)]
pub(crate) struct NodeReport {
    pub id: String,
    pub address: String,
    pub role: &'static str,
    /// `up`, `down` if the cluster also finds it down, or `unreachable`.
    pub state: &'static str,
    #[serde(rename = "member")]
    pub is_member: bool,
    #[serde(rename = "linked")]
    pub is_linked: bool,
    pub lag_bytes: Option<u64>,
    pub version: Option<String>,
    #[serde(skip)]
    pub entry: ClusterNode,
    #[serde(skip)]
    pub error: Option<NodeError>,
    /// Empty if it has not replied, as are `cluster_info` and `status`.
    #[serde(skip)]
    pub info: ReplyFields,
    #[serde(skip)]
    pub cluster_info: ReplyFields,
    #[serde(skip)]
    pub status: NodeStatus,
    /// Whether it lists other nodes, roles or slots than the seed does.
    #[serde(skip)]
    pub has_other_topology: bool,
    #[serde(skip)]
    pub has_open_slot: bool,
}

impl NodeReport {
    fn build(entry: &ClusterNode, response: Result<NodeResponse, NodeError>, topology: &Topology) -> Self {
        let own_topology = response.as_ref().ok().map(|response| &response.topology);
        let has_other_topology = own_topology.is_some_and(|own| !own.has_same_layout(topology));
        let has_open_slot = own_topology.is_some_and(|own| own.own_node().has_open_slot);
        let error = response.as_ref().err().cloned();
        let (info, cluster_info, status) = response
            .map(|response| (response.info, response.cluster_info, response.status))
            .unwrap_or_default();
        Self {
            id: entry.id.clone(),
            address: entry.address.to_string(),
            role: if entry.is_master() { "master" } else { "replica" },
            state: match error {
                None => "up",
                Some(_) if entry.has_flag("fail") || entry.has_flag("fail?") => "down",
                Some(_) => "unreachable",
            },
            is_member: info.get("sync_member") == Some("1"),
            is_linked: info.get("master_link_status") == Some("up"),
            lag_bytes: None,
            version: info.find_version(),
            entry: entry.clone(),
            error,
            info,
            cluster_info,
            status,
            has_other_topology,
            has_open_slot,
        }
    }

    pub fn is_up(&self) -> bool {
        self.error.is_none()
    }
}

#[derive(Serialize)]
pub(crate) struct ShardReport {
    /// The address of the master, if one serves.
    pub master: Option<String>,
    pub slots: SlotSet,
    pub slot_count: usize,
    #[serde(rename = "keys")]
    pub key_count: Option<u64>,
    pub protection: Option<String>,
    pub protection_reason: Option<String>,
    pub write_blocker: Option<String>,
    pub voter_ids: Vec<String>,
    /// The first is the master, unless the cluster knows none.
    pub nodes: Vec<NodeReport>,
}

impl ShardReport {
    fn build(mut nodes: Vec<NodeReport>) -> Self {
        nodes.sort_by_key(|node| !node.entry.is_master());
        let master_offset = nodes[0].info.get_number("master_repl_offset");
        for replica in nodes[1..].iter_mut().filter(|replica| replica.is_linked) {
            let offsets = master_offset.zip(replica.info.get_number("slave_repl_offset"));
            replica.lag_bytes = offsets.map(|(master_offset, offset)| master_offset.saturating_sub(offset));
        }
        let NodeReport { info, entry, address, .. } = &nodes[0];
        let is_serving = entry.is_master()
            && info.get("role") == Some("master")
            && info.get("protection") != Some("waiting");
        // If the master is down, its replicas know why it has not been replaced.
        let NodeReport { info: known_info, status, .. } =
            nodes.iter().find(|node| node.is_up()).unwrap_or(&nodes[0]);
        Self {
            master: is_serving.then(|| address.clone()),
            slots: entry.slots.clone(),
            slot_count: entry.slots.len(),
            key_count: is_serving.then(|| info.count_keys()),
            protection: known_info.get("protection").map(Into::into),
            protection_reason: status
                .failover_blocker
                .clone()
                .or(known_info.get("protection_reason").map(Into::into)),
            voter_ids: status.voter_ids.clone(),
            write_blocker: info.get("write_blocker").map(Into::into),
            nodes,
        }
    }

    /// If the running nodes have only nodes.conf, returns one of them and a node that it waits for, because that
    /// may have the shard's configuration. No promotion is possible meanwhile.
    pub fn find_awaited_node(&self) -> Option<(&NodeReport, &NodeReport)> {
        let find_node = |is_up| self.nodes.iter().find(|node| node.is_up() == is_up);
        find_node(true).zip(find_node(false)).filter(|_| self.master.is_none() && self.voter_ids.is_empty())
    }

    /// The entry of the master, even if that is down.
    pub fn first_node(&self) -> &ClusterNode {
        &self.nodes[0].entry
    }

    /// The address by which messages name the shard.
    pub fn address(&self) -> &Endpoint {
        &self.first_node().address
    }

    pub fn iter_replicas(&self) -> impl Iterator<Item = &NodeReport> {
        self.nodes.iter().filter(|node| !node.entry.is_master())
    }

    pub fn has_node(&self, id: &str) -> bool {
        self.nodes.iter().any(|node| node.id == id)
    }
}

#[derive(Serialize)]
pub(crate) struct ClusterReport {
    pub health: Health,
    pub unassigned_slots: SlotSet,
    /// In the order of their slots.
    pub shards: Vec<ShardReport>,
    pub findings: Vec<Finding>,
    #[serde(skip)]
    pub topology: Topology,
}

impl ClusterReport {
    /// `responses` is keyed by node id.
    pub fn build(
        topology: Topology,
        mut responses: BTreeMap<String, Result<NodeResponse, NodeError>>,
    ) -> Self {
        let mut nodes_by_master: BTreeMap<&String, Vec<NodeReport>> = BTreeMap::new();
        for node in &topology.nodes {
            let response = responses.remove(&node.id).unwrap_or(Err(NodeError::Unresponsive));
            let master_id = node.master_id.as_ref().unwrap_or(&node.id);
            nodes_by_master.entry(master_id).or_default().push(NodeReport::build(node, response, &topology));
        }
        let mut shards = Vec::from_iter(nodes_by_master.into_values().map(ShardReport::build));
        shards.sort_by_key(|shard| (shard.slots.is_empty(), shard.slots.first(), shard.address().clone()));
        let unassigned_slots = topology.find_unassigned_slots();
        let mut report =
            Self { health: Health::Healthy, unassigned_slots, shards, findings: Vec::new(), topology };
        diagnose(&mut report);
        report
    }

    pub fn iter_nodes(&self) -> impl Iterator<Item = &NodeReport> {
        self.shards.iter().flat_map(|shard| &shard.nodes)
    }

    pub fn find_shard(&self, node_id: &str) -> Option<&ShardReport> {
        self.shards.iter().find(|shard| shard.has_node(node_id))
    }

    /// Whether every node that replies has the same topology.
    pub fn is_converged(&self) -> bool {
        !self.iter_nodes().any(|node| node.has_other_topology)
    }

    pub fn format_problems(&self) -> String {
        let problems = self.findings.iter().filter(|finding| finding.is_problem());
        match Vec::from_iter(problems.map(|finding| finding.message.as_str())).join("; ") {
            text if text.is_empty() => "see `kvd cluster status`".into(),
            text => text,
        }
    }
}
