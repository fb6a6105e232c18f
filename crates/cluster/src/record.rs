//! What a node says about itself.

use std::collections::BTreeMap;

use kvd_failover::{Endpoint, RunId};
use serde::{Deserialize, Serialize};

use crate::{NodeId, ShardId};

pub(crate) const NODE_ID_LEN: usize = 40;
const MAX_TEXT_LEN: usize = 255;
const MAX_ATTRIBUTES: usize = 32;
/// Until a node has a link to another one, only its own host can be assumed to reach it.
const FALLBACK_HOST: &str = "127.0.0.1";

/// How clients and other nodes reach a node.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct NodeAddress {
    /// `cluster-announce-ip`, or else the local address of a bus link. Empty while there has been none.
    pub ip: String,
    /// `cluster-announce-hostname`, or empty.
    pub hostname: String,
    /// The port for clients without TLS, or 0.
    pub port: u16,
    /// The port for clients with TLS, or 0.
    pub tls_port: u16,
    /// The port of the bus.
    pub bus_port: u16,
    /// Further fields under their names in nodes.conf, such as `nodename` and [`NodeAddress::ZONE`].
    pub attributes: BTreeMap<String, String>,
}

impl NodeAddress {
    /// The attribute that names the node's failure domain.
    pub const ZONE: &str = "availability-zone";

    /// Whether `text` can be a field of an address in `CLUSTER NODES`.
    pub fn is_valid_field(text: &str) -> bool {
        let is_valid_char = |char: char| !char.is_whitespace() && !char.is_control() && !",=@".contains(char);
        text.len() <= MAX_TEXT_LEN && text.chars().all(is_valid_char)
    }

    pub(crate) fn is_valid(&self) -> bool {
        let is_valid_host = |host: &str| host.is_empty() || Endpoint::parse(host, "1").is_some();
        let mut fields = self.attributes.iter().flat_map(|(name, value)| [name, value]);
        is_valid_host(&self.ip)
            && is_valid_host(&self.hostname)
            && self.attributes.len() <= MAX_ATTRIBUTES
            && fields.all(|field| Self::is_valid_field(field))
    }

    pub(crate) fn to_endpoint(&self, port: u16) -> Endpoint {
        Endpoint::new(if self.ip.is_empty() { FALLBACK_HOST } else { &self.ip }, port)
    }

    /// The port for clients. If it has only one, that is returned whatever `prefers_tls` is.
    pub fn get_client_port(&self, prefers_tls: bool) -> u16 {
        if self.tls_port != 0 && (prefers_tls || self.port == 0) { self.tls_port } else { self.port }
    }

    /// The address by which messages name the node.
    pub fn to_client_endpoint(&self) -> Endpoint {
        self.to_endpoint(self.get_client_port(false))
    }

    /// The address of the bus.
    pub fn to_bus_endpoint(&self) -> Endpoint {
        self.to_endpoint(self.bus_port)
    }

    /// Every second attempt uses the host name, because the node may have restarted with another IP address.
    pub(crate) fn select_bus_endpoint(&self, failure_count: u32) -> Endpoint {
        match self.hostname.is_empty() || failure_count.is_multiple_of(2) {
            true => self.to_bus_endpoint(),
            false => Endpoint::new(&self.hostname, self.bus_port),
        }
    }
}

/// Orders the records of one node, by its fields in the order of their declaration.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct RecordVersion {
    /// Increases with each `CLUSTER RESET`.
    pub generation: u64,
    /// The node was removed from the cluster in this generation.
    pub is_removed: bool,
    /// Increases with each change. It is 0 in a record from nodes.conf.
    pub sequence: u64,
    /// The process that wrote the record.
    pub run_id: Option<RunId>,
}

/// A node's entry in the topology. Only that node changes it, except that any node can mark it as removed.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct NodeRecord {
    /// The id from `CLUSTER MYID`.
    pub id: NodeId,
    /// Orders its records.
    pub version: RecordVersion,
    /// The shard of which it is a server.
    pub shard_id: ShardId,
    /// How to reach it.
    pub address: NodeAddress,
    /// Its epoch in nodes.conf, if that lists it as a master. It counts only while the shard has no known
    /// configuration.
    pub stored_master_epoch: Option<u64>,
    /// On a master: the nodes that are to be its shard's voters.
    pub voter_ids: Vec<NodeId>,
    /// The nodes that it finds down, each with the sequence number of its record. A node refutes a
    /// report by increasing that number, so the reports of a node that has failed do not last.
    pub down_reports: Vec<(NodeId, u64)>,
}

impl NodeRecord {
    pub(crate) fn new(id: NodeId, generation: u64, shard_id: ShardId, address: NodeAddress) -> Self {
        NodeRecord {
            id,
            version: RecordVersion { generation, is_removed: false, sequence: 0, run_id: None },
            shard_id,
            address,
            stored_master_epoch: None,
            voter_ids: Vec::new(),
            down_reports: Vec::new(),
        }
    }

    /// Whether nodes.conf can store it.
    pub(crate) fn is_valid(&self) -> bool {
        self.id.as_str().len() == NODE_ID_LEN && self.address.is_valid()
    }

    pub(crate) fn to_tombstone(&self) -> Self {
        let mut record =
            NodeRecord::new(self.id, self.version.generation, self.shard_id, self.address.clone());
        record.version.is_removed = true;
        record
    }

    pub(crate) fn reports_down(&self, node: &NodeRecord) -> bool {
        self.down_reports.contains(&(node.id, node.version.sequence))
    }
}
