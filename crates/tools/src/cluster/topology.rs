//! The nodes and slots of a cluster, as one node's `CLUSTER NODES` lists them. It does no I/O.

use std::collections::BTreeMap;

use kvd_config::Endpoint;
use kvd_slots::{Slot, SlotSet};

/// One line of `CLUSTER NODES`.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct ClusterNode {
    pub id: String,
    /// The host is the announced host name, if there is one.
    pub address: Endpoint,
    pub ip: String,
    pub bus_port: u16,
    flags: Vec<String>,
    /// `None` for a master, and for a node that knows no master.
    pub master_id: Option<String>,
    pub epoch: u64,
    pub slots: SlotSet,
    /// Whether it marks a slot as migrating or importing. Only a node's own line shows that.
    pub has_open_slot: bool,
}

impl ClusterNode {
    /// A node that does not know its own address yet is given `default_host`.
    fn parse(line: &str, default_host: &str) -> Option<Self> {
        let fields = Vec::from_iter(line.split(' '));
        let [id, address, flags, master_id, _, _, epoch, _, ref slots @ ..] = fields[..] else { return None };
        let mut address_parts = address.split(',');
        let (client_address, bus_port) = address_parts.next()?.split_once('@')?;
        let (ip, port) = client_address.rsplit_once(':')?;
        let ip = if ip.is_empty() { default_host } else { ip.trim_matches(['[', ']']) };
        let host = address_parts.next().filter(|name| !name.is_empty()).unwrap_or(ip);
        let (open_slots, ranges): (Vec<&str>, Vec<&str>) =
            slots.iter().partition(|word| word.starts_with('['));
        Some(Self {
            id: id.into(),
            address: Endpoint::new(host, port.parse().ok()?),
            ip: ip.into(),
            bus_port: bus_port.parse().ok()?,
            flags: flags.split(',').map(Into::into).collect(),
            master_id: (master_id != "-").then(|| master_id.into()),
            epoch: epoch.parse().ok()?,
            slots: ranges.join(" ").parse().ok()?,
            has_open_slot: !open_slots.is_empty(),
        })
    }

    pub fn has_flag(&self, flag: &str) -> bool {
        self.flags.iter().any(|candidate| candidate == flag)
    }

    pub fn is_master(&self) -> bool {
        self.has_flag("master")
    }

    pub fn has_address(&self, address: &Endpoint) -> bool {
        self.address.port == address.port && (self.address.host == address.host || self.ip == address.host)
    }
}

/// One node's view of its cluster.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Topology {
    /// Ordered by their first slot and then by address. Nodes without slots come last.
    pub nodes: Vec<ClusterNode>,
    own_index: usize,
}

impl Topology {
    /// Parses the reply of a node at `host`. Nodes whose handshake is incomplete are omitted.
    pub fn parse(text: &str, host: &str) -> Option<Self> {
        let mut nodes: Vec<_> =
            text.lines().map(|line| ClusterNode::parse(line, host)).collect::<Option<_>>()?;
        nodes.retain(|node| !node.has_flag("handshake"));
        nodes.sort_by_key(|node| (node.slots.first().unwrap_or(Slot::MAX), node.address.clone()));
        Some(Self { own_index: nodes.iter().position(|node| node.has_flag("myself"))?, nodes })
    }

    /// The node that sent the reply.
    pub fn own_node(&self) -> &ClusterNode {
        &self.nodes[self.own_index]
    }

    pub fn find_by_id(&self, id: &str) -> Option<&ClusterNode> {
        self.nodes.iter().find(|node| node.id == id)
    }

    pub fn find_slot_owner(&self, slot: Slot) -> Option<&ClusterNode> {
        self.nodes.iter().find(|node| node.slots.contains(slot))
    }

    pub fn iter_slot_owners(&self) -> impl Iterator<Item = &ClusterNode> {
        self.nodes.iter().filter(|node| !node.slots.is_empty())
    }

    /// Whether both list the same nodes, roles and slots.
    pub fn has_same_layout(&self, other: &Self) -> bool {
        let [own_layout, other_layout] = [self, other].map(|topology| {
            BTreeMap::from_iter(topology.nodes.iter().map(|node| (&node.id, (&node.master_id, &node.slots))))
        });
        own_layout == other_layout
    }

    pub fn find_unassigned_slots(&self) -> SlotSet {
        SlotSet::all().difference(&self.nodes.iter().flat_map(|node| node.slots.ranges()).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parses_host_names_open_slots_and_an_unknown_own_address() {
        let text = "a :7000@17000 myself,master - 0 0 1 connected 5-9 11 [11->-b]\n\
                    b ::1:7001@7101,kv1,shard-id=s master,fail? - 0 0 2 connected 0-4\n\
                    c 10.0.0.3:7002@17002, slave b 0 0 2 disconnected\n\
                    d 10.0.0.4:7003@17003 handshake - 0 0 0 connected\n";
        let topology = Topology::parse(text, "localhost").unwrap();
        let addresses = Vec::from_iter(topology.nodes.iter().map(|node| node.address.to_string()));
        assert_eq!(addresses, ["kv1:7001", "localhost:7000", "10.0.0.3:7002"]);
        assert!(
            topology.own_node().has_open_slot && topology.nodes[0].has_address(&Endpoint::new("::1", 7001))
        );
        assert_eq!(topology.nodes[2].master_id.as_deref(), Some("b"));
        assert_eq!(topology.find_unassigned_slots().to_string(), "10 12-16383");
        assert_eq!(Topology::parse("a b c", "localhost"), None);
    }
}
