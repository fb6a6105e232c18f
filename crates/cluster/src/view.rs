//! The cluster as commands show it.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write;
use std::sync::Arc;

use kvd_failover::{GroupConfiguration, Obstacle};
use kvd_slots::SlotSet;

use crate::context::Context;
use crate::monitor::Monitors;
use crate::{Health, NodeId, NodeRecord, ShardId};

/// The cluster at one instant, as one node knows it.
#[derive(Clone, Debug)]
pub struct ClusterView {
    /// The id of that node.
    pub node_id: NodeId,
    /// The id of its shard.
    pub shard_id: ShardId,
    /// In the order of their ids.
    pub shards: Vec<ShardView>,
    /// `cluster_state:fail`.
    pub is_down: bool,
    /// That node was removed from the cluster, and waits for `CLUSTER RESET`.
    pub is_removed: bool,
}

/// One shard of a [`ClusterView`].
#[derive(Clone, Debug)]
pub struct ShardView {
    /// The id from `CLUSTER MYSHARDID`.
    pub id: ShardId,
    /// The master comes first.
    pub nodes: Vec<NodeView>,
    /// The slots that it owns.
    pub slots: SlotSet,
    /// The epoch that clients see. It rises when the shard fails over or gains a slot.
    pub config_epoch: u64,
    /// Its members and voters, if they are known.
    pub configuration: Option<Arc<GroupConfiguration>>,
    /// Why its master has not been replaced. Only the shard's own nodes and its voters know that.
    pub obstacle: Option<Obstacle>,
}

/// One node of a [`ShardView`].
#[derive(Clone, Debug)]
pub struct NodeView {
    /// Its id and address.
    pub record: Arc<NodeRecord>,
    /// Whether it is its shard's master.
    pub is_master: bool,
    /// Whether it is down.
    pub health: Health,
    /// How many nodes find it down.
    pub report_count: usize,
}

impl ShardView {
    /// `None` while its master has been removed, and not replaced.
    pub fn master(&self) -> Option<&NodeView> {
        self.nodes.first().filter(|node| node.is_master)
    }
}

impl ClusterView {
    pub(crate) fn build(cx: &Context, monitors: &Monitors, is_down: bool) -> Self {
        let topology = &cx.topology;
        let mut slots_by_shard: BTreeMap<_, SlotSet> = BTreeMap::new();
        for (range, owner) in topology.slots().iter() {
            slots_by_shard.entry(owner.shard_id).or_default().insert(range);
        }
        let own_shard_id = cx.shard_id();
        let mut shard_ids = BTreeSet::from_iter(topology.shards().keys().copied());
        shard_ids.insert(own_shard_id);
        let build_shard = |id: ShardId| {
            let master_id = topology.find_master(id).map(|master| master.id);
            let own_tombstone =
                topology.get_record(cx.node_id).filter(|_| cx.is_removed() && id == own_shard_id);
            let build_node = |record: &Arc<NodeRecord>| NodeView {
                record: record.clone(),
                is_master: Some(record.id) == master_id || !topology.shards().contains_key(&id),
                health: topology.compute_health(record),
                report_count: topology.get_report_count(record),
            };
            let mut nodes =
                Vec::from_iter(topology.iter_shard_nodes(id).chain(own_tombstone).map(build_node));
            nodes.sort_by_key(|node| !node.is_master);
            ShardView {
                id,
                nodes,
                slots: slots_by_shard.remove(&Some(id)).unwrap_or_default(),
                config_epoch: topology.get_config_epoch(id),
                configuration: topology.get_configuration(id).cloned(),
                obstacle: monitors.get_obstacle(id).cloned(),
            }
        };
        let shards = shard_ids.into_iter().map(build_shard).collect();
        ClusterView {
            node_id: cx.node_id,
            shard_id: own_shard_id,
            shards,
            is_down,
            is_removed: cx.is_removed(),
        }
    }

    /// Every node with its shard.
    pub fn iter_nodes(&self) -> impl Iterator<Item = (&ShardView, &NodeView)> {
        self.shards.iter().flat_map(|shard| shard.nodes.iter().map(move |node| (shard, node)))
    }

    /// The node with `id`, and its shard.
    pub fn find_node(&self, id: NodeId) -> Option<(&ShardView, &NodeView)> {
        self.iter_nodes().find(|(_, node)| node.record.id == id)
    }

    /// `cluster_current_epoch`.
    pub fn compute_current_epoch(&self) -> u64 {
        self.shards.iter().map(|shard| shard.config_epoch).max().unwrap_or(0)
    }

    /// The line of `node` in `CLUSTER NODES`, without its line end. `unix_ms` is shown as the time of the last
    /// pong of a node that is up.
    pub fn format_node(&self, shard: &ShardView, node: &NodeView, prefers_tls: bool, unix_ms: u64) -> String {
        let hostname = &node.record.address.hostname;
        let suffix = if hostname.is_empty() { String::new() } else { format!(",{hostname}") };
        self.format_line(shard, node, node.record.address.get_client_port(prefers_tls), &suffix, unix_ms)
    }

    pub(crate) fn format_line(
        &self,
        shard: &ShardView,
        node: &NodeView,
        port: u16,
        address_suffix: &str,
        unix_ms: u64,
    ) -> String {
        let NodeRecord { id, address, .. } = &*node.record;
        let is_myself = *id == self.node_id;
        let (health_flag, link_state) = match node.health {
            Health::Suspected if !is_myself => (",fail?", "disconnected"),
            Health::Failed if !is_myself => (",fail", "disconnected"),
            _ => ("", "connected"),
        };
        let master = shard.master().filter(|_| !node.is_master);
        let mut line = format!(
            "{id} {}:{port}@{}{address_suffix} {}{}{health_flag} {} 0 {} {} {link_state}",
            address.ip,
            address.bus_port,
            if is_myself { "myself," } else { "" },
            if node.is_master { "master" } else { "slave" },
            master.map_or("-", |master| master.record.id.as_str()),
            if is_myself || node.health != Health::Up { 0 } else { unix_ms },
            shard.config_epoch,
        );
        if node.is_master && !shard.slots.is_empty() {
            let _ = write!(line, " {}", shard.slots);
        }
        line
    }
}
