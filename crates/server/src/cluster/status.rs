//! This node's view of the cluster for operators: `CLUSTER STATUS`, the counts of `CLUSTER INFO`, and metrics.

use std::sync::atomic::Ordering::Relaxed;

use kvd_cluster::{ClusterView, Health, NodeAddress, NodeId, NodeView, ShardView};
use kvd_engine::Engine;
use kvd_failover::{Handover, Member, ProtectionState};
use kvd_runtime::http::Metrics;
use kvd_slots::SlotSet;
use serde_json::{Value, json};

use super::address::NODE_NAME;
use crate::Server;

/// The version of the reply to `CLUSTER STATUS`. New fields do not change it.
const STATUS_FORMAT: u32 = 1;

/// Assesses shards from their configurations and their nodes' health, so it needs no link to them.
pub struct ShardAssessor<'a> {
    /// In ascending order.
    up_node_ids: Vec<NodeId>,
    view: &'a ClusterView,
}

impl<'a> ShardAssessor<'a> {
    pub fn new(view: &'a ClusterView) -> Self {
        let up_nodes = view.iter_nodes().filter(|(_, node)| node.health == Health::Up);
        let mut up_node_ids = Vec::from_iter(up_nodes.map(|(_, node)| node.record.id));
        up_node_ids.sort_unstable();
        Self { up_node_ids, view }
    }

    fn is_up(&self, node_id: NodeId) -> bool {
        self.up_node_ids.binary_search(&node_id).is_ok()
    }

    /// Returns the state of `shard`, and its reason.
    pub fn assess_protection(&self, shard: &ShardView) -> (ProtectionState, &'static str) {
        use ProtectionState::{Degraded, Protected, Unprotected, Waiting};
        let Some(master) = shard.master().filter(|_| get_master_health(shard) != Health::Failed) else {
            return (Waiting, "its master is down, or has restarted");
        };
        let Some(configuration) = &shard.configuration else {
            return (Waiting, "its configuration is not known");
        };
        let is_surviving = |&node_id: &NodeId| node_id != master.record.id && self.is_up(node_id);
        if !configuration.version.is_active {
            (Unprotected, "no replica has been a member yet")
        } else if !list_member_ids(shard).iter().any(is_surviving) {
            (Degraded, "no replica is a member")
        } else if configuration.voters.len() == 1 {
            (Degraded, "it has one voter, and a failover needs three nodes in the cluster")
        } else if list_voter_ids(shard).into_iter().filter(is_surviving).count()
            < configuration.majority_size()
        {
            (Degraded, "too few of its voters are up to replace the master")
        } else {
            (Protected, "")
        }
    }

    /// Whether the master of `shard` has selected a running node that is not a voter yet.
    pub fn is_changing_voters(&self, shard: &ShardView) -> bool {
        let voter_ids = list_voter_ids(shard);
        let mut selected_ids = shard.master().into_iter().flat_map(|master| &master.record.voter_ids);
        voter_ids.is_empty() || selected_ids.any(|id| self.is_up(*id) && !voter_ids.contains(id))
    }

    /// Counts the shards that have slots and are in `state`.
    pub fn count_shards(&self, state: ProtectionState) -> usize {
        let shards = self.view.shards.iter().filter(|shard| !shard.slots.is_empty());
        shards.filter(|shard| self.assess_protection(shard).0 == state).count()
    }
}

fn list_member_ids(shard: &ShardView) -> Vec<NodeId> {
    let members = shard.configuration.iter().flat_map(|configuration| configuration.members());
    members.filter(|member| !has_restarted(shard, member)).filter_map(|member| member.node_id).collect()
}

/// Membership belongs to a process, so a node that is up may have lost it.
fn has_restarted(shard: &ShardView, member: &Member) -> bool {
    let node = shard.nodes.iter().find(|node| Some(node.record.id) == member.node_id);
    node.and_then(|node| node.record.version.run_id).is_some_and(|run_id| run_id != member.run_id)
}

/// A shard without a master counts as failed, and so does one whose master has restarted.
fn get_master_health(shard: &ShardView) -> Health {
    let is_lost =
        shard.configuration.as_ref().is_some_and(|configuration| has_restarted(shard, &configuration.master));
    shard.master().filter(|_| !is_lost).map_or(Health::Failed, |master| master.health)
}

fn list_voter_ids(shard: &ShardView) -> Vec<NodeId> {
    let voters = shard.configuration.iter().flat_map(|configuration| &configuration.voters);
    voters.map(|voter| voter.sentinel_id.into()).collect()
}

/// Counts the slots whose master has `health`.
pub fn count_slots(view: &ClusterView, health: Health) -> usize {
    view.shards.iter().filter(|shard| get_master_health(shard) == health).map(|shard| shard.slots.len()).sum()
}

pub fn count_nodes(view: &ClusterView, health: Health) -> usize {
    view.iter_nodes().filter(|(_, node)| node.health == health).count()
}

pub fn collect_assigned_slots(view: &ClusterView) -> SlotSet {
    view.shards.iter().flat_map(|shard| shard.slots.ranges()).collect()
}

/// The shard of the node whose view this is.
pub fn get_own_shard(view: &ClusterView) -> &ShardView {
    view.shards.iter().find(|shard| shard.id == view.shard_id).expect("a view has its node's shard")
}

fn describe_node(node: &NodeView, member_ids: &[NodeId]) -> Value {
    let address = &node.record.address;
    json!({
        "id": node.record.id,
        "ip": address.ip,
        "hostname": address.hostname,
        "port": address.port,
        "tls_port": address.tls_port,
        "bus_port": address.bus_port,
        "name": address.attributes.get(NODE_NAME),
        "zone": address.attributes.get(NodeAddress::ZONE),
        "role": if node.is_master { "master" } else { "replica" },
        "health": match node.health {
            Health::Up => "up",
            Health::Suspected => "suspected",
            Health::Failed => "failed",
        },
        "is_member": member_ids.contains(&node.record.id),
    })
}

fn describe_shard(assessor: &ShardAssessor, shard: &ShardView) -> Value {
    let (protection, reason) = assessor.assess_protection(shard);
    let member_ids = list_member_ids(shard);
    let slots = shard.configuration.as_ref().and_then(|configuration| configuration.slots.as_deref());
    let describe_handover = |handover: &Handover| json!({ "id": handover.id, "slots": handover.slots, "peer_shard_id": handover.peer_shard_id });
    json!({
        "id": shard.id,
        "slots": shard.slots,
        "slot_count": shard.slots.len(),
        "config_epoch": shard.config_epoch,
        "master_id": shard.master().map(|master| master.record.id),
        "protection": protection.to_string(),
        "protection_reason": reason,
        "obstacle": shard.obstacle.as_ref().map(ToString::to_string),
        "member_ids": member_ids,
        "voter_ids": list_voter_ids(shard),
        "is_changing_voters": assessor.is_changing_voters(shard),
        "exports": Vec::from_iter(slots.iter().flat_map(|slots| &slots.exports).map(describe_handover)),
        "imports": Vec::from_iter(slots.iter().flat_map(|slots| &slots.imports).map(describe_handover)),
        "nodes": Vec::from_iter(shard.nodes.iter().map(|node| describe_node(node, &member_ids))),
    })
}

/// Returns each range of the slots that the configuration of `shard` gives to it, with its version.
fn describe_slot_versions(shard: &ShardView) -> Vec<Value> {
    let slots = shard.configuration.iter().filter_map(|configuration| configuration.slots.as_deref());
    let assignments = slots.flat_map(|slots| slots.assignments.iter_slots(&shard.slots));
    let own_ranges = assignments.filter(|(_, owner)| owner.shard_id == Some(shard.id));
    own_ranges
        .map(|(range, owner)| json!({ "slots": SlotSet::from(range), "version": owner.version }))
        .collect()
}

impl Server {
    /// Whether this node's shard has exactly `slots`, and takes part in no handover.
    pub fn owns_exactly(&self, slots: &SlotSet) -> bool {
        let view = self.build_cluster_view();
        let shard = get_own_shard(&view);
        let mut decided_slots =
            shard.configuration.iter().filter_map(|configuration| configuration.slots.as_deref());
        shard.slots == *slots
            && decided_slots.all(|slots| slots.exports.is_empty() && slots.imports.is_empty())
    }

    pub(super) fn build_cluster_status(&self, engine: &Engine) -> Value {
        let view = self.build_cluster_view();
        let assessor = ShardAssessor::new(&view);
        let (protection, write_blocker) = self.failover.get_local_status();
        json!({
            "format": STATUS_FORMAT,
            "node_id": view.node_id,
            "shard_id": view.shard_id,
            "state": if view.is_down { "fail" } else { "ok" },
            "is_removed": view.is_removed,
            "current_epoch": view.compute_current_epoch(),
            "unassigned_slots": SlotSet::all().difference(&collect_assigned_slots(&view)),
            "local": {
                "slot_versions": describe_slot_versions(get_own_shard(&view)),
                "protection": protection.state.to_string(),
                "protection_reason": protection.reason.to_string(),
                "write_blocker": write_blocker.map(|blocker| blocker.to_string()),
                "key_count": engine.db().keyspace().key_count(),
                "replication_offset": self.replication.get_status().received_offset,
                "is_loading": engine.is_loading(),
                "file_error": self.cluster().file_errors.lock().get_first(),
            },
            "shards": Vec::from_iter(view.shards.iter().map(|shard| describe_shard(&assessor, shard))),
        })
    }

    /// Whether this is a cluster node with `cluster_state:fail`.
    pub fn is_cluster_down(&self) -> bool {
        self.cluster.is_some() && self.build_cluster_view().is_down
    }

    /// Whether this is a cluster master with slots, and no member would take them before it stops.
    pub fn would_leave_slots_unserved(&self, may_switch_over: bool) -> bool {
        self.cluster.is_some()
            && self.failover.get_master_term().is_some()
            && !get_own_shard(&self.build_cluster_view()).slots.is_empty()
            && !(may_switch_over && self.failover.count_member_replicas().is_some_and(|count| count > 0))
    }

    /// A node reports only its own shard in detail, so the number of series grows linearly with the cluster.
    pub fn add_cluster_metrics(&self, metrics: &mut Metrics) {
        let Some(driver) = &self.cluster else { return };
        let view = self.build_cluster_view();
        let shard = get_own_shard(&view);
        let (protection, _) = ShardAssessor::new(&view).assess_protection(shard);
        let slots = shard.configuration.as_ref().and_then(|configuration| configuration.slots.as_deref());
        let has_state = |state| usize::from(protection == state);
        let unassigned_slots = SlotSet::all().difference(&collect_assigned_slots(&view));
        let has_file_error = driver.file_errors.lock().get_first().is_some();
        #[rustfmt::skip]
        let node_gauges = [
            ("cluster_ok", "Whether cluster_state is ok.", usize::from(!view.is_down)),
            ("cluster_nodes", "Nodes that this node knows, including itself.", view.iter_nodes().count()),
            ("cluster_nodes_failed", "Nodes that a majority of their voters finds down.", count_nodes(&view, Health::Failed)),
            ("cluster_slots_unassigned", "Slots without an owner.", unassigned_slots.len()),
            ("cluster_slots_failed", "Slots whose master is down.", count_slots(&view, Health::Failed)),
            ("cluster_files_ok", "Whether the last writes of nodes.conf and the cluster state file succeeded.", usize::from(!has_file_error)),
        ];
        #[rustfmt::skip]
        let shard_gauges = [
            ("shard_slots", "Slots of this node's shard.", shard.slots.len()),
            ("shard_protected", "Whether the shard could fail over without losing a write.", has_state(ProtectionState::Protected)),
            ("shard_degraded", "Whether the shard serves and loses nothing, but could not fail over.", has_state(ProtectionState::Degraded)),
            ("shard_waiting", "Whether the shard has no master.", has_state(ProtectionState::Waiting)),
            ("shard_handovers", "Handovers from or to the shard.", slots.map_or(0, |slots| slots.exports.len() + slots.imports.len())),
        ];
        node_gauges
            .into_iter()
            .for_each(|(name, help, value)| metrics.add_gauge(name, help, &[], value as f64));
        for (name, help, value) in shard_gauges {
            metrics.add_gauge(name, help, &[("shard", shard.id.as_str())], value as f64);
        }
        let help = "Times that pub/sub messages for other nodes were dropped because a queue was full.";
        let overflow_count = driver.publisher.overflow_count.load(Relaxed);
        metrics.add_sample("cluster_publish_overflows_total", help, &[], overflow_count as f64);
    }
}
