//! Which nodes a master selects as its shard's voters.

use std::collections::BTreeMap;
use std::time::Duration;

use kvd_failover::Time;

use crate::context::Context;
use crate::record::RecordVersion;
use crate::{NodeAddress, NodeId, NodeRecord, compute_stable_hash, ms};

const MAX_VOTERS: usize = 5;
/// With fewer nodes, no choice of voters tolerates a failure. The master is then the only one.
const MIN_VOTERS: usize = 3;
/// A voter that is not connected for this long is replaced.
const ABSENCE_TIMEOUT: Duration = ms(10_000);
/// An absent node is tried again after this time, or as soon as its record changes.
const ABSENCE_TTL: Duration = ms(600_000);
/// While a cluster grows, the voters change at most this often per node.
const SELECTION_INTERVAL_PER_NODE: Duration = ms(2);

#[derive(Debug, Default)]
pub(crate) struct VoterSelection {
    is_outdated: bool,
    selected_at: Time,
    /// The selected nodes that are not connected, and since when.
    disconnected_since: BTreeMap<NodeId, Time>,
    /// The nodes that are passed over, with their records' versions at that time.
    absent_nodes: BTreeMap<NodeId, (RecordVersion, Time)>,
}

impl VoterSelection {
    pub fn invalidate(&mut self) {
        self.is_outdated = true;
    }

    /// Publishes the selection in this node's record. A master that has restarted does so too, since it may need
    /// new voters to recover.
    pub fn advance(&mut self, cx: &mut Context) {
        let is_master = cx.configuration().is_some_and(|known| known.master.node_id == Some(cx.node_id));
        if !is_master {
            *self = VoterSelection { is_outdated: true, ..VoterSelection::default() };
            if !cx.own_record().voter_ids.is_empty() {
                cx.update_own_record(|record| record.voter_ids.clear());
            }
            return;
        }
        self.update_absent_nodes(cx);
        let interval = SELECTION_INTERVAL_PER_NODE * cx.topology.node_count() as u32;
        if self.is_outdated && cx.clock.poll_deadline(self.selected_at + interval) {
            self.is_outdated = false;
            self.selected_at = cx.now();
            let voter_ids = self.select_voters(cx);
            cx.update_own_record(|record| record.voter_ids = voter_ids);
        }
    }

    fn update_absent_nodes(&mut self, cx: &mut Context) {
        let now = cx.now();
        let is_connected = |id: &NodeId| cx.status.monitor_ids.contains(id);
        let absent_count = self.absent_nodes.len();
        self.absent_nodes.retain(|id, (version, since)| {
            let is_unchanged = cx.topology.get_node(*id).is_some_and(|node| node.version == *version);
            is_unchanged && now < *since + ABSENCE_TTL && !is_connected(id)
        });
        self.is_outdated |= self.absent_nodes.len() != absent_count;
        let voter_ids = cx.own_record().voter_ids.iter();
        let disconnected_ids =
            voter_ids.filter(|id| !is_connected(id) && !self.absent_nodes.contains_key(id));
        self.disconnected_since = disconnected_ids
            .map(|id| (*id, self.disconnected_since.get(id).copied().unwrap_or(now)))
            .collect();
        for (id, since) in &self.disconnected_since {
            if let Some(node) =
                cx.topology.get_node(*id).filter(|_| cx.clock.poll_deadline(*since + ABSENCE_TIMEOUT))
            {
                self.absent_nodes.insert(*id, (node.version, now));
                self.is_outdated = true;
            }
        }
    }

    /// Rendezvous hashing spreads the load. Each voter is from the zone, and then the host, that has the fewest
    /// so far. The shard's own nodes come last, because its voters are needed when those fail.
    fn select_voters(&self, cx: &Context) -> Vec<NodeId> {
        let node_count = cx.topology.node_count();
        if node_count < MIN_VOTERS {
            return vec![cx.node_id];
        }
        let shard_id = cx.shard_id();
        let compute_weight =
            |node: &NodeRecord| compute_stable_hash(&[shard_id.as_str(), node.id.as_str()], &[]);
        let mut candidates =
            Vec::from_iter(cx.topology.iter_nodes().map(|node| (&**node, compute_weight(node))));
        let mut voters: Vec<&NodeRecord> = Vec::new();
        let odd_node_count = node_count - usize::from(node_count.is_multiple_of(2));
        while voters.len() < MAX_VOTERS.min(odd_node_count) {
            let get_rank = |(node, weight): &(&NodeRecord, u64)| {
                let zone = node.address.attributes.get(NodeAddress::ZONE);
                (
                    self.absent_nodes.contains_key(&node.id),
                    voters
                        .iter()
                        .filter(|voter| voter.address.attributes.get(NodeAddress::ZONE) == zone)
                        .count(),
                    voters.iter().filter(|voter| voter.address.ip == node.address.ip).count(),
                    node.shard_id == shard_id,
                    *weight,
                )
            };
            let Some(index) = (0..candidates.len()).min_by_key(|index| get_rank(&candidates[*index])) else {
                break;
            };
            voters.push(candidates.swap_remove(index).0);
        }
        let mut voter_ids = Vec::from_iter(voters.iter().map(|voter| voter.id));
        voter_ids.sort();
        voter_ids
    }
}
