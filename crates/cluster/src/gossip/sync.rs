//! Encodes the topology as messages, and merges those.

use std::collections::BTreeSet;
use std::sync::Arc;

use kvd_failover::GroupConfiguration;

use super::message::{BusMessage, Digest};
use crate::topology::{Changes, Topology, hash_configuration, hash_record};
use crate::{NodeId, NodeRecord};

/// Keeps a message far below the size limit of the bus.
const ENTRIES_PER_MESSAGE: usize = 64;
/// A configuration with more slot ranges gets its own message.
const MAX_BATCHED_RANGES: usize = 16;

pub(super) fn build_digest(topology: &Topology) -> BusMessage {
    let configurations = topology.iter_configurations();
    BusMessage::Digest(Box::new(Digest {
        records: topology.iter_records().map(|record| hash_record(record)).collect(),
        configurations: configurations.map(|known| hash_configuration(known)).collect(),
        slots_hash: topology.compute_slots_hash(),
    }))
}

/// Everything that the sender of `digest` lacks, or has in another version.
pub(super) fn build_digest_response(topology: &Topology, digest: Digest) -> Vec<BusMessage> {
    let known_hashes = BTreeSet::from_iter(digest.records.into_iter().chain(digest.configurations));
    let mut messages = encode_updates(
        topology.iter_records().filter(|record| !known_hashes.contains(&hash_record(record))),
        topology.iter_configurations().filter(|known| !known_hashes.contains(&hash_configuration(known))),
    );
    if digest.slots_hash != topology.compute_slots_hash() {
        messages.push(BusMessage::Slots(topology.slots().clone()));
    }
    messages.push(BusMessage::Synced);
    messages
}

/// The current values of `changes`, each with the node from which it came.
pub(super) struct Updates<'a> {
    records: Vec<(&'a Arc<NodeRecord>, Option<NodeId>)>,
    configurations: Vec<(&'a Arc<GroupConfiguration>, Option<NodeId>)>,
}

impl<'a> Updates<'a> {
    pub fn collect(topology: &'a Topology, changes: &Changes) -> Self {
        let records = changes.records.iter();
        let configurations = changes.configurations.iter();
        Updates {
            records: records.filter_map(|(id, sender)| Some((topology.get_record(*id)?, *sender))).collect(),
            configurations: configurations
                .filter_map(|(id, sender)| Some((topology.get_configuration(*id)?, *sender)))
                .collect(),
        }
    }

    pub fn encode_for(&self, recipient: NodeId) -> Vec<BusMessage> {
        let records = self.records.iter().filter(|(_, sender)| *sender != Some(recipient));
        let configurations = self.configurations.iter().filter(|(_, sender)| *sender != Some(recipient));
        encode_updates(records.map(|(record, _)| *record), configurations.map(|(value, _)| *value))
    }
}

fn encode_updates<'a>(
    records: impl Iterator<Item = &'a Arc<NodeRecord>>,
    configurations: impl Iterator<Item = &'a Arc<GroupConfiguration>>,
) -> Vec<BusMessage> {
    let records = Vec::from_iter(records.cloned());
    let mut messages =
        Vec::from_iter(records.chunks(ENTRIES_PER_MESSAGE).map(|chunk| BusMessage::Records(chunk.to_vec())));
    let is_small = |configuration: &Arc<GroupConfiguration>| {
        configuration.slots.as_ref().is_none_or(|slots| slots.count_ranges() <= MAX_BATCHED_RANGES)
    };
    let (small, large): (Vec<_>, Vec<_>) = configurations.cloned().partition(is_small);
    let batches = small.chunks(ENTRIES_PER_MESSAGE).chain(large.chunks(1));
    messages.extend(batches.map(|batch| BusMessage::Configurations(batch.to_vec())));
    messages
}
