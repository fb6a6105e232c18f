//! The node records, shard configurations and slot owners that a node knows. Each merges by version, so nodes
//! that have received the same updates in any order agree.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use kvd_failover::{GroupConfiguration, SlotAssignments, SlotOwner};
use kvd_slots::SlotSet;

use crate::{NodeId, NodeRecord, ShardId, compute_stable_hash};

/// What the other nodes say about a node.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Health {
    /// None finds it down.
    Up,
    /// Some do: `fail?`.
    Suspected,
    /// A majority of its shard's reachable voters does, or none is reachable: `fail`.
    Failed,
}

/// A shard exists for as long as it has a node.
#[derive(Debug, Default)]
pub(crate) struct Shard {
    pub node_ids: BTreeSet<NodeId>,
    pub configuration: Option<Arc<GroupConfiguration>>,
}

/// What has changed, each with the node from which the change came.
#[derive(Debug, Default)]
pub(crate) struct Changes {
    pub records: BTreeMap<NodeId, Option<NodeId>>,
    pub configurations: BTreeMap<ShardId, Option<NodeId>>,
    /// The shards whose configuration or records have changed.
    pub shard_ids: BTreeSet<ShardId>,
    /// A node has joined or left, or has another shard or address.
    pub has_membership_change: bool,
    pub has_removal: bool,
    pub has_slot_change: bool,
}

impl Changes {
    pub fn is_empty(&self) -> bool {
        self.shard_ids.is_empty() && !self.has_slot_change
    }
}

#[derive(Debug, Default)]
pub(crate) struct Topology {
    /// Includes the tombstones of removed nodes.
    records: BTreeMap<NodeId, Arc<NodeRecord>>,
    shards: BTreeMap<ShardId, Shard>,
    /// The highest version of each slot. It outlives the configuration that decided it.
    slots: SlotAssignments,
    node_count: usize,
    /// How many records have each down report.
    report_counts: BTreeMap<(NodeId, u64), usize>,
    /// The XOR of the hashes of all versions in `records` and `shards`.
    versions_hash: u64,
    slots_hash: std::cell::OnceCell<u64>,
    changes: Changes,
}

pub(crate) fn hash_record(record: &NodeRecord) -> u64 {
    let version = &record.version;
    let run_id = version.run_id.as_ref().map_or("", |run_id| run_id.as_str());
    let numbers = [version.generation, version.is_removed.into(), version.sequence];
    compute_stable_hash(&[record.id.as_str(), run_id], &numbers)
}

pub(crate) fn hash_configuration(configuration: &GroupConfiguration) -> u64 {
    let version = &configuration.version;
    let ids = [configuration.group_id.as_str(), version.creator_run_id.as_str()];
    compute_stable_hash(&ids, &[version.generation, version.sequence])
}

impl Topology {
    /// Also returns a tombstone.
    pub fn get_record(&self, id: NodeId) -> Option<&Arc<NodeRecord>> {
        self.records.get(&id)
    }

    pub fn get_node(&self, id: NodeId) -> Option<&Arc<NodeRecord>> {
        self.get_record(id).filter(|record| !record.version.is_removed)
    }

    /// Includes the tombstones.
    pub fn iter_records(&self) -> impl Iterator<Item = &Arc<NodeRecord>> {
        self.records.values()
    }

    /// In the order of their ids.
    pub fn iter_nodes(&self) -> impl Iterator<Item = &Arc<NodeRecord>> {
        self.iter_records().filter(|record| !record.version.is_removed)
    }

    pub fn node_count(&self) -> usize {
        self.node_count
    }

    pub fn shards(&self) -> &BTreeMap<ShardId, Shard> {
        &self.shards
    }

    pub fn iter_shard_nodes(&self, id: ShardId) -> impl Iterator<Item = &Arc<NodeRecord>> {
        self.shards.get(&id).into_iter().flat_map(|shard| &shard.node_ids).map(|id| &self.records[id])
    }

    pub fn get_configuration(&self, id: ShardId) -> Option<&Arc<GroupConfiguration>> {
        self.shards.get(&id)?.configuration.as_ref()
    }

    pub fn iter_configurations(&self) -> impl Iterator<Item = &Arc<GroupConfiguration>> {
        self.shards.values().filter_map(|shard| shard.configuration.as_ref())
    }

    /// The node of the configuration's master, unless it has left the shard. Without a configuration, the
    /// node that would bootstrap one.
    pub fn find_master(&self, id: ShardId) -> Option<&Arc<NodeRecord>> {
        match self.get_configuration(id) {
            Some(configuration) => {
                self.get_node(configuration.master.node_id?).filter(|record| record.shard_id == id)
            }
            None => self.iter_shard_nodes(id).max_by_key(|record| record.stored_master_epoch),
        }
    }

    pub fn slots(&self) -> &SlotAssignments {
        &self.slots
    }

    /// A slot is unassigned if its owner has no node left.
    pub fn find_owner_shard(&self, owner: &SlotOwner) -> Option<ShardId> {
        owner.shard_id.filter(|id| self.shards.contains_key(id))
    }

    pub fn collect_assigned_slots(&self) -> SlotSet {
        self.slots.select(|owner| self.find_owner_shard(owner).is_some())
    }

    pub fn get_config_epoch(&self, id: ShardId) -> u64 {
        match self.get_configuration(id) {
            Some(configuration) => configuration.compute_config_epoch(),
            None => self.find_master(id).and_then(|master| master.stored_master_epoch).unwrap_or(0),
        }
    }

    pub fn compute_health(&self, node: &NodeRecord) -> Health {
        if !self.is_suspected(node) {
            return Health::Up;
        }
        let reachable_voters = self.iter_voters(node.shard_id).filter(|voter| !self.is_suspected(voter));
        let verdicts = Vec::from_iter(reachable_voters.map(|voter| voter.reports_down(node)));
        let down_count = verdicts.iter().filter(|is_down| **is_down).count();
        if 2 * down_count > verdicts.len() || verdicts.is_empty() {
            Health::Failed
        } else {
            Health::Suspected
        }
    }

    /// How many nodes report `node` as down.
    pub fn get_report_count(&self, node: &NodeRecord) -> usize {
        self.report_counts.get(&(node.id, node.version.sequence)).copied().unwrap_or(0)
    }

    fn is_suspected(&self, node: &NodeRecord) -> bool {
        self.get_report_count(node) > 0
    }

    fn iter_voters(&self, id: ShardId) -> impl Iterator<Item = &Arc<NodeRecord>> {
        let voters = self.get_configuration(id).into_iter().flat_map(|configuration| &configuration.voters);
        voters.filter_map(|voter| self.get_node(voter.sentinel_id.into()))
    }

    /// Equal on two nodes if their topologies are equal.
    pub fn compute_hash(&self) -> u64 {
        self.versions_hash ^ self.compute_slots_hash()
    }

    pub fn compute_slots_hash(&self) -> u64 {
        *self.slots_hash.get_or_init(|| {
            self.slots.iter().fold(0, |hash, (range, owner)| {
                let shard_id = owner.shard_id.as_ref().map_or("", ShardId::as_str);
                compute_stable_hash(&[shard_id], &[hash, (*range.end()).into(), owner.version])
            })
        })
    }

    pub fn take_changes(&mut self) -> Changes {
        std::mem::take(&mut self.changes)
    }

    pub fn has_changes(&self) -> bool {
        !self.changes.is_empty()
    }

    /// Stores `record` unless it is outdated.
    pub fn merge_record(&mut self, record: Arc<NodeRecord>, sender: Option<NodeId>) {
        if self.records.get(&record.id).is_some_and(|existing| existing.version >= record.version) {
            return;
        }
        let previous = self.records.insert(record.id, record.clone());
        self.versions_hash ^= hash_record(&record) ^ previous.as_deref().map_or(0, hash_record);
        self.count_reports(previous.as_deref(), &record);
        let get_shard_id = |record: &NodeRecord| (!record.version.is_removed).then_some(record.shard_id);
        let previous_shard_id = previous.as_deref().and_then(get_shard_id);
        let shard_id = get_shard_id(&record);
        if previous_shard_id != shard_id {
            previous_shard_id.inspect(|&id| self.remove_from_shard(id, record.id));
            shard_id.inspect(|&id| self.add_to_shard(id, record.id));
        }
        let changes = &mut self.changes;
        changes.records.insert(record.id, sender);
        changes.shard_ids.extend(previous_shard_id.into_iter().chain([record.shard_id]));
        changes.has_removal |= record.version.is_removed;
        changes.has_membership_change |= previous_shard_id != shard_id
            || previous.is_none_or(|previous| previous.address != record.address);
    }

    fn count_reports(&mut self, previous: Option<&NodeRecord>, record: &NodeRecord) {
        record.down_reports.iter().for_each(|report| *self.report_counts.entry(*report).or_default() += 1);
        for report in previous.iter().flat_map(|previous| &previous.down_reports) {
            match self.report_counts.entry(*report).and_modify(|count| *count -= 1) {
                Entry::Occupied(entry) if *entry.get() == 0 => _ = entry.remove(),
                _ => {}
            }
        }
    }

    fn add_to_shard(&mut self, id: ShardId, node_id: NodeId) {
        self.shards.entry(id).or_default().node_ids.insert(node_id);
        self.node_count += 1;
    }

    fn remove_from_shard(&mut self, id: ShardId, node_id: NodeId) {
        let Some(shard) = self.shards.get_mut(&id) else { return };
        shard.node_ids.remove(&node_id);
        self.node_count -= 1;
        if shard.node_ids.is_empty() {
            self.versions_hash ^= shard.configuration.as_deref().map_or(0, hash_configuration);
            self.shards.remove(&id);
        }
    }

    /// Whether `configuration` is of a known shard, and later than the known one.
    pub fn is_newer_configuration(&self, configuration: &GroupConfiguration) -> bool {
        configuration.slots.is_some()
            && self.shards.get(&configuration.group_id).is_some_and(|shard| {
                shard.configuration.as_ref().is_none_or(|existing| configuration.supersedes(existing))
            })
    }

    /// Stores a decided `configuration` unless it is outdated. Its slot assignments count in any case.
    pub fn merge_configuration(&mut self, configuration: Arc<GroupConfiguration>, sender: Option<NodeId>) {
        if let Some(slots) = &configuration.slots {
            self.merge_slots(&slots.assignments);
        }
        if !self.is_newer_configuration(&configuration) {
            return;
        }
        let id = configuration.group_id;
        self.versions_hash ^= hash_configuration(&configuration);
        let previous = self.shards.get_mut(&id).and_then(|shard| shard.configuration.replace(configuration));
        self.versions_hash ^= previous.as_deref().map_or(0, hash_configuration);
        self.changes.configurations.insert(id, sender);
        self.changes.shard_ids.insert(id);
    }

    pub fn merge_slots(&mut self, slots: &SlotAssignments) {
        if self.slots.merge(slots) {
            self.slots_hash.take();
            self.changes.has_slot_change = true;
        }
    }
}
