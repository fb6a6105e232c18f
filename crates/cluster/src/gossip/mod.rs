//! Spreads the topology. Each change is flooded over the links to a few neighbors. Hashes in the pings reveal
//! what the flood has missed, and digests repair it.

mod handshake;
mod message;
mod neighbors;
mod sync;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use kvd_failover::{Endpoint, LinkId, Revision, Time};

use self::handshake::{IdentityCheck, Meet};
pub use self::message::BusMessage;
pub(crate) use self::message::{ClaimResponse, DirectMessage};
use self::neighbors::Neighbors;
use self::sync::Updates;
use crate::context::Context;
use crate::topology::Changes;
use crate::{Action, LinkKind, NodeId, NodeRecord, ms};

const PING_PERIOD: Duration = ms(1000);
/// It also limits the handshake.
const IDLE_TIMEOUT: Duration = ms(3000);
/// While the topology keeps changing, hashes differ all the time. A digest is then sent after this many pings.
const MAX_MISMATCH_COUNT: u32 = 10;
/// In a large cluster, changes are collected for this long per node, so that they share messages.
const FLOOD_DELAY_PER_NODE: Duration = Duration::from_micros(20);

/// An established gossip link, for `CLUSTER LINKS`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct GossipLinkStatus {
    /// The node at the other end.
    pub node_id: NodeId,
    /// Whether this node has opened it.
    pub is_outgoing: bool,
    /// When it was opened.
    pub opened_at: Time,
}

/// Why this node has opened a link.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Target {
    Neighbor(NodeId),
    Meet,
    Probe,
}

#[derive(Debug, Default)]
struct Link {
    /// `None` if the other end has opened it.
    target: Option<(Target, Endpoint)>,
    local_ip: String,
    /// Known once both hellos have been sent.
    peer_id: Option<NodeId>,
    /// For an incoming meet: the revision of nodes.conf that the response waits for, and the sender's id.
    pending_meet: Option<(Revision, NodeId)>,
    opened_at: Time,
    last_received_at: Time,
    /// The two hashes at the last ping if they differed, and for how many pings they have.
    mismatch: Option<((u64, u64), u32)>,
}

#[derive(Debug, Default)]
pub(crate) struct Gossip {
    links: BTreeMap<LinkId, Link>,
    neighbors: Neighbors,
    meets: Vec<Meet>,
    identity_check: IdentityCheck,
    /// The nodes whose whole topology this process has received.
    synced_node_ids: BTreeSet<NodeId>,
    unsent_changes: Changes,
    flooded_at: Time,
    pinged_at: Time,
    /// The local address of its links.
    local_ip: Option<String>,
    last_denial: Option<String>,
}

impl Gossip {
    pub fn has_link(&self, id: LinkId) -> bool {
        self.links.contains_key(&id)
    }

    /// The neighbors that have been unreachable for long. Reporting them reveals a failure that has also taken
    /// every monitor of their shard.
    pub fn iter_unreachable_ids(&self, cx: &Context) -> impl Iterator<Item = NodeId> + use<'_> {
        let (now, timeout) = (cx.now(), cx.settings.node_timeout.max(IDLE_TIMEOUT));
        let is_unreachable = move |id: &NodeId, since: Time| {
            now >= since + timeout && self.links.values().all(|link| link.peer_id != Some(*id))
        };
        let neighbors = self.neighbors.by_id.iter();
        neighbors.filter_map(move |(id, neighbor)| is_unreachable(id, neighbor.failing_since?).then_some(*id))
    }

    pub fn synced_node_ids(&self) -> &BTreeSet<NodeId> {
        &self.synced_node_ids
    }

    pub fn has_unsent_changes(&self) -> bool {
        !self.unsent_changes.records.is_empty() || !self.unsent_changes.configurations.is_empty()
    }

    pub fn list_links(&self) -> Vec<GossipLinkStatus> {
        let build_status = |link: &Link| {
            let is_outgoing = link.target.is_some();
            Some(GossipLinkStatus { node_id: link.peer_id?, is_outgoing, opened_at: link.opened_at })
        };
        self.links.values().filter_map(build_status).collect()
    }

    pub fn accept_link(&mut self, cx: &mut Context, now: Time, local_ip: String) -> LinkId {
        let id = cx.allocate_link_id();
        self.links.insert(id, Link { local_ip, opened_at: now, last_received_at: now, ..Link::default() });
        cx.clock.arm_timer(now + IDLE_TIMEOUT);
        id
    }

    fn open_link(&mut self, cx: &mut Context, target: Target, address: Endpoint) -> LinkId {
        let id = self.accept_link(cx, cx.now(), String::new());
        self.links.entry(id).and_modify(|link| link.target = Some((target, address.clone())));
        cx.actions.push_back(Action::Connect(id, LinkKind::Gossip, address));
        id
    }

    pub fn handle_closed(&mut self, now: Time, id: LinkId) {
        if let Some(Link { target: Some((Target::Neighbor(node_id), _)), .. }) = self.links.remove(&id) {
            self.neighbors.record_failure(now, node_id);
        }
    }

    fn close_link(&mut self, cx: &mut Context, id: LinkId) {
        cx.actions.push_back(Action::Close(id));
        self.handle_closed(cx.now(), id);
    }

    fn close_links(&mut self, cx: &mut Context, predicate: impl Fn(&Context, &Link) -> bool) {
        for id in Vec::from_iter(self.links.iter().filter(|(_, link)| predicate(cx, link)).map(|(id, _)| *id))
        {
            self.close_link(cx, id);
        }
    }

    /// Closes every link, because this node has a new identity.
    pub fn reset(&mut self, cx: &mut Context) {
        self.close_links(cx, |_, _| true);
        self.cancel_meets(cx);
        *self = Gossip { local_ip: self.local_ip.take(), ..Gossip::default() };
    }

    /// Excludes a stall of this process from the timeouts.
    pub fn extend_timeouts(&mut self, stall: Duration) {
        self.links.values_mut().for_each(|link| link.last_received_at = link.last_received_at + stall);
    }

    /// Returns false if there is no link to `node_id` yet. One is then opened.
    pub fn send_direct(&mut self, cx: &mut Context, node_id: NodeId, message: DirectMessage) -> bool {
        self.request_link(cx, node_id);
        let link_id =
            self.links.iter().rev().find(|(_, link)| link.peer_id == Some(node_id)).map(|(id, _)| *id);
        cx.actions.extend(link_id.map(|id| Action::Send(id, BusMessage::Direct(message))));
        link_id.is_some()
    }

    pub fn request_link(&mut self, cx: &mut Context, node_id: NodeId) {
        if !self.neighbors.by_id.contains_key(&node_id) {
            cx.clock.arm_timer(cx.now());
        }
        self.neighbors.add_temporary(cx.now(), node_id);
    }

    /// Returns a direct message with its sender.
    pub fn handle_message(
        &mut self,
        cx: &mut Context,
        id: LinkId,
        message: BusMessage,
    ) -> Option<(NodeId, DirectMessage)> {
        let link = self.links.get_mut(&id)?;
        link.last_received_at = cx.now();
        match (link.peer_id, message) {
            (None, BusMessage::Hello(hello)) => self.handle_hello(cx, id, *hello),
            (None, BusMessage::Refusal(refusal)) => self.handle_refusal(cx, id, refusal),
            (Some(_), BusMessage::Ping(hash)) => {
                let hashes = (hash, cx.topology.compute_hash());
                let count = link.mismatch.map_or(1, |(_, count)| count + 1);
                let is_stable = link.mismatch.is_some_and(|(previous, _)| previous == hashes);
                link.mismatch = (hashes.0 != hashes.1).then_some((hashes, count));
                if link.mismatch.take_if(|_| is_stable || count >= MAX_MISMATCH_COUNT).is_some() {
                    cx.actions.push_back(Action::Send(id, sync::build_digest(&cx.topology)));
                }
            }
            (Some(_), BusMessage::Digest(digest)) => {
                let messages = sync::build_digest_response(&cx.topology, *digest);
                cx.actions.extend(messages.into_iter().map(|message| Action::Send(id, message)));
            }
            (Some(peer_id), BusMessage::Synced) => self.handle_synced(id, peer_id),
            (Some(peer_id), BusMessage::Records(records)) => {
                if !records.into_iter().all(|record| self.merge_record(cx, record, peer_id)) {
                    self.close_link(cx, id);
                }
            }
            (Some(peer_id), BusMessage::Configurations(configurations)) => {
                for configuration in configurations {
                    if cx.topology.is_newer_configuration(&configuration) {
                        cx.topology.merge_configuration(configuration, Some(peer_id));
                    }
                }
            }
            (Some(_), BusMessage::Slots(slots)) => cx.topology.merge_slots(&slots),
            (Some(peer_id), BusMessage::Direct(message)) => return Some((peer_id, message)),
            _ => self.close_link(cx, id),
        }
        None
    }

    /// Returns false if `record` is invalid.
    fn merge_record(&mut self, cx: &mut Context, record: Arc<NodeRecord>, sender: NodeId) -> bool {
        if cx.topology.get_record(record.id).is_some_and(|known| known.version >= record.version) {
            return true;
        }
        if !record.is_valid() {
            return false;
        }
        if record.id == cx.node_id {
            self.handle_own_record(cx, &record);
            return true;
        }
        // Any change gives the record a new sequence number.
        if record.reports_down(cx.own_record()) {
            cx.update_own_record(|own_record| own_record.version.sequence += 1);
        }
        cx.topology.merge_record(record, Some(sender));
        true
    }

    pub fn handle_changes(&mut self, changes: &Changes) {
        self.unsent_changes.records.extend(&changes.records);
        self.unsent_changes.configurations.extend(&changes.configurations);
        self.unsent_changes.has_removal |= changes.has_removal;
        if changes.has_membership_change {
            self.neighbors.invalidate();
        }
    }

    /// Sends the pending changes. Then it closes the links of removed nodes, which have learned of that.
    pub fn flood_changes(&mut self, cx: &mut Context) {
        let delay = FLOOD_DELAY_PER_NODE * cx.topology.node_count() as u32;
        if !self.has_unsent_changes() || delay >= ms(1) && !cx.clock.poll_deadline(self.flooded_at + delay) {
            return;
        }
        self.flooded_at = cx.now();
        let changes = std::mem::take(&mut self.unsent_changes);
        let updates = Updates::collect(&cx.topology, &changes);
        let link_ids =
            BTreeMap::from_iter(self.links.iter().filter_map(|(id, link)| Some((link.peer_id?, *id))));
        for (peer_id, id) in link_ids {
            cx.actions
                .extend(updates.encode_for(peer_id).into_iter().map(|message| Action::Send(id, message)));
        }
        if changes.has_removal {
            self.close_links(cx, |cx, link| {
                link.peer_id.is_some_and(|id| cx.is_removed() || cx.topology.get_node(id).is_none())
            });
        }
    }

    pub fn advance(&mut self, cx: &mut Context) {
        let now = cx.now();
        self.advance_identity_check(cx);
        self.advance_meets(cx);
        self.answer_meets(cx);
        if cx.clock.poll_deadline(self.pinged_at + PING_PERIOD) {
            self.pinged_at = now;
            cx.clock.arm_timer(now + PING_PERIOD);
            self.close_links(cx, |_, link| now >= link.last_received_at + IDLE_TIMEOUT);
            self.close_unused_links(cx);
            let hash = cx.topology.compute_hash();
            let established_links = self.links.iter().filter(|(_, link)| link.peer_id.is_some());
            cx.actions.extend(established_links.map(|(id, _)| Action::Send(*id, BusMessage::Ping(hash))));
        }
        if self.is_identity_confirmed() && !cx.is_removed() {
            self.neighbors.advance(cx);
            self.connect_to_neighbors(cx);
        }
    }

    fn close_unused_links(&mut self, cx: &mut Context) {
        let neighbor_ids = BTreeSet::from_iter(self.neighbors.by_id.keys().copied());
        self.close_links(
            cx,
            |_, link| matches!(link.target, Some((Target::Neighbor(id), _)) if !neighbor_ids.contains(&id)),
        );
    }

    /// A link in either direction is enough.
    fn connect_to_neighbors(&mut self, cx: &mut Context) {
        let is_linked = |id: NodeId| {
            self.links.values().any(|link| match link.target {
                Some((Target::Neighbor(target_id), _)) => target_id == id,
                _ => link.peer_id == Some(id),
            })
        };
        let mut targets = Vec::new();
        for (&id, neighbor) in self.neighbors.by_id.iter().filter(|(id, _)| !is_linked(**id)) {
            if let Some(node) =
                cx.topology.get_node(id).filter(|_| cx.clock.poll_deadline(neighbor.connect_at))
            {
                targets.push((id, node.address.select_bus_endpoint(neighbor.failure_count)));
            }
        }
        for (id, address) in targets {
            self.open_link(cx, Target::Neighbor(id), address);
        }
    }
}
