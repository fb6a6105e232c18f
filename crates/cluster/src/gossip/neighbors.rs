//! Which nodes a node keeps gossip links to.

use std::collections::BTreeMap;
use std::time::Duration;

use kvd_failover::Time;

use crate::context::Context;
use crate::{NodeId, ms};

/// Up to this size, every node links to every other one.
const MAX_FULL_MESH_NODES: usize = 16;
/// In a larger cluster, a node links to those at the powers of this distance in the order of the ids.
const DISTANCE_FACTOR: usize = 4;
/// One more link goes to a random node, so that a node whose neighbors have all failed is not cut off.
const ROTATION_PERIOD: Duration = ms(5000);
/// While a large cluster grows, its order changes all the time.
const SELECTION_INTERVAL: Duration = ms(1000);
/// How long a link that was opened for a direct message stays open.
const DIRECT_LINK_TTL: Duration = ms(5000);
const MIN_RETRY_DELAY: Duration = ms(20);
const MAX_RETRY_DELAY: Duration = ms(500);

#[derive(Debug, Default)]
pub(super) struct Neighbor {
    pub failure_count: u32,
    pub connect_at: Time,
    /// Since when no link could be established.
    pub failing_since: Option<Time>,
    /// `Time::MAX` for a neighbor in the order of the ids.
    expires_at: Time,
}

#[derive(Debug, Default)]
pub(super) struct Neighbors {
    pub by_id: BTreeMap<NodeId, Neighbor>,
    is_outdated: bool,
    selected_at: Time,
    rotated_at: Time,
}

impl Neighbors {
    pub fn invalidate(&mut self) {
        self.is_outdated = true;
    }

    /// Keeps a link to `id` for some time.
    pub fn add_temporary(&mut self, now: Time, id: NodeId) {
        let neighbor = self.by_id.entry(id).or_default();
        neighbor.expires_at = neighbor.expires_at.max(now + DIRECT_LINK_TTL);
    }

    pub fn record_failure(&mut self, now: Time, id: NodeId) {
        if let Some(neighbor) = self.by_id.get_mut(&id) {
            neighbor.connect_at =
                now + MAX_RETRY_DELAY.min(MIN_RETRY_DELAY * (1 << neighbor.failure_count.min(8)));
            neighbor.failure_count = neighbor.failure_count.wrapping_add(1);
            neighbor.failing_since.get_or_insert(now);
        }
    }

    pub fn advance(&mut self, cx: &mut Context) {
        let now = cx.now();
        let is_full_mesh = cx.topology.node_count() <= MAX_FULL_MESH_NODES;
        if self.is_outdated && (is_full_mesh || cx.clock.poll_deadline(self.selected_at + SELECTION_INTERVAL))
        {
            self.select_by_distance(cx, is_full_mesh);
        }
        if !is_full_mesh && cx.clock.poll_deadline(self.rotated_at + ROTATION_PERIOD) {
            self.rotated_at = now;
            let index = kvd_failover::next_random(&mut cx.seed) as usize % cx.topology.node_count();
            let node = cx.topology.iter_nodes().nth(index).filter(|node| node.id != cx.node_id);
            node.inspect(|node| self.add_temporary(now, node.id));
        }
        self.by_id.retain(|_, neighbor| neighbor.expires_at > now);
    }

    fn select_by_distance(&mut self, cx: &Context, is_full_mesh: bool) {
        self.is_outdated = false;
        self.selected_at = cx.now();
        let mut ids =
            Vec::from_iter(cx.topology.iter_nodes().map(|node| node.id).filter(|id| *id != cx.node_id));
        let next_index = ids.partition_point(|id| *id < cx.node_id);
        ids.rotate_left(next_index);
        self.by_id.retain(|id, _| cx.topology.get_node(*id).is_some());
        for neighbor in self.by_id.values_mut().filter(|neighbor| neighbor.expires_at == Time::MAX) {
            neighbor.expires_at = cx.now();
        }
        let get_next_distance =
            |distance: &usize| Some(if is_full_mesh { distance + 1 } else { distance * DISTANCE_FACTOR });
        for id in
            std::iter::successors(Some(1), get_next_distance).map_while(|distance| ids.get(distance - 1))
        {
            self.by_id.entry(*id).or_default().expires_at = Time::MAX;
        }
    }
}
