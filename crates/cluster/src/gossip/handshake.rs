//! Who may gossip with this node: the nodes that it knows or that know it, those that `CLUSTER MEET` introduces, and no second
//! process with its own id.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::Duration;

use kvd_failover::{Endpoint, LinkId, SlotAssignments, Time};
use kvd_slots::{Slot, SlotSet};

use super::message::{BusMessage, Hello, Purpose, Refusal};
use super::{Gossip, Target, sync};
use crate::context::Context;
use crate::{Action, LogEvent, NodeId, NodeRecord, RequestError, RequestId, ms};

/// As in Redis, a meet with a node that has yet to start succeeds, and completes later.
const MEET_RESPONSE_DELAY: Duration = ms(1000);
const MEET_TIMEOUT: Duration = ms(15_000);
const MEET_RETRY_DELAY: Duration = ms(100);
const PROBE_TIMEOUT: Duration = ms(1000);
/// How long the result of a probe of an address is valid.
const PROBE_TTL: Duration = ms(10_000);

#[derive(Debug)]
pub(super) struct Meet {
    /// `None` once it has been answered.
    request_id: Option<RequestId>,
    address: Endpoint,
    started_at: Time,
    attempt: Option<(LinkId, Time)>,
    result: Option<Result<(), RequestError>>,
}

/// Checks that no process with this node's id runs on an address that the cluster has for it.
#[derive(Debug, Default)]
pub(super) struct IdentityCheck {
    /// The link of a probe that has not ended.
    probe: Option<(LinkId, Time)>,
    probed_at: BTreeMap<Endpoint, Time>,
}

impl Gossip {
    /// Until it is, this node neither gossips nor votes.
    pub fn is_identity_confirmed(&self) -> bool {
        self.identity_check.probe.is_none()
    }

    /// Returns whether `address` has to be probed.
    pub fn probe_address(&mut self, cx: &mut Context, address: Endpoint) -> bool {
        let now = cx.now();
        self.identity_check.probed_at.retain(|_, probed_at| now < *probed_at + PROBE_TTL);
        if self.is_identity_confirmed()
            && self.identity_check.probed_at.insert(address.clone(), now).is_none()
        {
            self.identity_check.probe = Some((self.open_link(cx, Target::Probe, address), now));
        }
        !self.is_identity_confirmed()
    }

    pub(super) fn advance_identity_check(&mut self, cx: &mut Context) {
        let Some((id, started_at)) = self.identity_check.probe else { return };
        if self.has_link(id) && cx.clock.poll_deadline(started_at + PROBE_TIMEOUT) {
            self.close_link(cx, id);
        }
        if !self.has_link(id) {
            self.identity_check.probe = None;
        }
    }

    /// Handles a record with this node's id that is later than its own.
    pub(super) fn handle_own_record(&mut self, cx: &mut Context, record: &NodeRecord) {
        let address = record.address.to_bus_endpoint();
        if record.version.is_removed {
            let mut tombstone = cx.own_record().to_tombstone();
            tombstone.version = record.version;
            cx.topology.merge_record(tombstone.into(), None);
        } else if address == cx.own_record().address.to_bus_endpoint() || !self.probe_address(cx, address) {
            // An earlier process wrote it.
            cx.update_own_record(|own_record| own_record.version = record.version);
        }
    }

    pub fn start_meet(&mut self, now: Time, request_id: RequestId, address: Endpoint) {
        self.meets.push(Meet {
            request_id: Some(request_id),
            address,
            started_at: now,
            attempt: None,
            result: None,
        });
    }

    pub(super) fn cancel_meets(&mut self, cx: &mut Context) {
        for request_id in self.meets.drain(..).filter_map(|meet| meet.request_id) {
            cx.respond(request_id, Err(RequestError::Superseded));
        }
    }

    /// Takes the requests of the meets that have succeeded. They are answered once nodes.conf has the result.
    pub fn take_completed_meets(&mut self) -> Vec<RequestId> {
        self.meets
            .extract_if(.., |meet| meet.result == Some(Ok(())))
            .filter_map(|meet| meet.request_id)
            .collect()
    }

    pub(super) fn advance_meets(&mut self, cx: &mut Context) {
        for mut meet in std::mem::take(&mut self.meets) {
            if meet.result.is_none() && cx.clock.poll_deadline(meet.started_at + MEET_TIMEOUT) {
                meet.result = Some(Err(RequestError::Unreachable(meet.address.clone())));
            }
            if let Some(Err(error)) = meet.result {
                cx.log(LogEvent::MeetFailed(meet.address, error.clone()));
                meet.request_id.inspect(|id| cx.respond(*id, Err(error)));
                continue;
            }
            if let Some(id) =
                meet.request_id.take_if(|_| cx.clock.poll_deadline(meet.started_at + MEET_RESPONSE_DELAY))
            {
                cx.respond(id, Ok(()));
            }
            let is_due = meet.attempt.is_none_or(|(id, attempted_at)| {
                !self.has_link(id) && cx.clock.poll_deadline(attempted_at + MEET_RETRY_DELAY)
            });
            if is_due && meet.result.is_none() && self.is_identity_confirmed() {
                meet.attempt = Some((self.open_link(cx, Target::Meet, meet.address.clone()), cx.now()));
            }
            self.meets.push(meet);
        }
    }

    fn finish_meet(&mut self, link_id: LinkId, result: Result<(), RequestError>) {
        if let Some(meet) =
            self.meets.iter_mut().find(|meet| meet.attempt.is_some_and(|(id, _)| id == link_id))
        {
            meet.result.get_or_insert(result);
        }
    }

    pub fn handle_opened(&mut self, cx: &mut Context, id: LinkId, local_ip: String) {
        let Some(link) = self.links.get_mut(&id) else { return };
        link.local_ip.clone_from(&local_ip);
        let (purpose, recipient_id) = match link.target {
            Some((Target::Neighbor(node_id), _)) => (Purpose::Gossip, Some(node_id)),
            Some((Target::Meet, _)) => {
                let assigned_slots = cx.topology.collect_assigned_slots();
                (Purpose::Meet { slots: cx.topology.slots().clone(), assigned_slots }, None)
            }
            _ => (Purpose::Probe, None),
        };
        if purpose != Purpose::Probe {
            self.learn_local_ip(cx, local_ip);
        }
        send_hello(cx, id, purpose, recipient_id);
    }

    pub fn handle_denied(&mut self, cx: &mut Context, id: LinkId, reason: String) {
        if let Some((target, address)) = self.links.get(&id).and_then(|link| link.target.clone()) {
            if target == Target::Meet {
                self.finish_meet(id, Err(RequestError::LinkDenied(address, reason)));
            } else if self.last_denial.replace(reason.clone()).as_ref() != Some(&reason) {
                cx.log(LogEvent::LinkDenied(address, reason));
            }
        }
        self.handle_closed(cx.now(), id);
    }

    /// The first address stays, unless it is a loopback address and a later one is not.
    fn learn_local_ip(&mut self, cx: &mut Context, ip: String) {
        let is_loopback = |ip: &str| ip.parse().is_ok_and(|ip: IpAddr| ip.is_loopback());
        if self.local_ip.as_ref().is_none_or(|known_ip| is_loopback(known_ip) && !is_loopback(&ip)) {
            self.local_ip = Some(ip);
            self.update_own_address(cx);
        }
    }

    /// Until a link shows this node's IP address, the one from nodes.conf stays.
    pub fn update_own_address(&self, cx: &mut Context) {
        let mut address = cx.settings.address.clone();
        if address.ip.is_empty() {
            address.ip = self.local_ip.as_ref().unwrap_or(&cx.own_record().address.ip).clone();
        }
        cx.update_own_record(|record| record.address = address);
    }

    pub(super) fn handle_hello(&mut self, cx: &mut Context, id: LinkId, hello: Hello) {
        let Some(link) = self.links.get(&id) else { return };
        let (target, local_ip) = (link.target.clone(), link.local_ip.clone());
        let peer_id = hello.record.id;
        if peer_id == cx.node_id {
            return self.handle_own_hello(cx, id, &hello, target.is_none());
        }
        let is_expected = match &target {
            Some((Target::Neighbor(node_id), _)) => *node_id == peer_id,
            Some((Target::Probe, _)) => false,
            Some((Target::Meet, _)) | None => hello.record.is_valid(),
        };
        if let Some(refusal) = self.find_refusal(cx, &hello, target.is_none()).filter(|_| is_expected) {
            self.finish_meet(id, Err(RequestError::NodeRemoved(peer_id)));
            cx.actions.push_back(Action::Send(id, BusMessage::Refusal(refusal)));
            return self.close_link(cx, id);
        } else if !is_expected {
            return self.close_link(cx, id);
        }
        self.learn_local_ip(cx, local_ip);
        for record in hello.recipient_record.into_iter().chain([hello.record]) {
            self.merge_record(cx, record, peer_id);
        }
        if target.is_none() && matches!(hello.purpose, Purpose::Meet { .. }) {
            let revision = cx.nodes_file.request_write();
            self.links.entry(id).and_modify(|link| link.pending_meet = Some((revision, peer_id)));
            return;
        } else if target.is_none() {
            send_hello(cx, id, Purpose::Gossip, Some(peer_id));
        }
        self.establish_link(cx, id, peer_id, Some(hello.topology_hash));
    }

    /// A meet is answered once nodes.conf has its sender. Otherwise a restart could leave this node alone, and free
    /// to claim the cluster's slots.
    pub(super) fn answer_meets(&mut self, cx: &mut Context) {
        let stored_meets = self.links.iter_mut().filter_map(|(id, link)| {
            let (_, peer_id) =
                link.pending_meet.take_if(|(revision, _)| cx.nodes_file.is_stored(*revision))?;
            Some((*id, peer_id))
        });
        for (id, peer_id) in Vec::from_iter(stored_meets) {
            send_hello(cx, id, Purpose::Gossip, Some(peer_id));
            self.establish_link(cx, id, peer_id, None);
        }
    }

    fn establish_link(&mut self, cx: &mut Context, id: LinkId, peer_id: NodeId, peer_hash: Option<u64>) {
        self.links.entry(id).and_modify(|link| link.peer_id = Some(peer_id));
        self.neighbors.by_id.entry(peer_id).and_modify(|neighbor| {
            neighbor.failure_count = 0;
            neighbor.failing_since = None;
        });
        if peer_hash == Some(cx.topology.compute_hash()) {
            self.handle_synced(id, peer_id);
        } else {
            cx.actions.push_back(Action::Send(id, sync::build_digest(&cx.topology)));
        }
    }

    pub(super) fn handle_synced(&mut self, id: LinkId, peer_id: NodeId) {
        self.synced_node_ids.insert(peer_id);
        self.finish_meet(id, Ok(()));
        if let Some((target @ Target::Meet, _)) =
            self.links.get_mut(&id).and_then(|link| link.target.as_mut())
        {
            *target = Target::Neighbor(peer_id);
        }
    }

    /// The hello is from this process itself, or from one that runs on a copy of its files.
    fn handle_own_hello(&mut self, cx: &mut Context, id: LinkId, hello: &Hello, is_incoming: bool) {
        let is_same_process = hello.record.version.run_id == Some(cx.run_id);
        if is_incoming {
            send_hello(cx, id, Purpose::Probe, None);
        }
        if !is_same_process && cx.now().duration_since(cx.started_at) < hello.uptime {
            cx.actions.push_back(Action::ExitAsDuplicate(hello.record.address.to_bus_endpoint()));
        }
        self.finish_meet(id, if is_same_process { Ok(()) } else { Err(RequestError::DuplicateId) });
        self.close_link(cx, id);
    }

    fn find_refusal(&self, cx: &Context, hello: &Hello, is_incoming: bool) -> Option<Refusal> {
        let known_record = cx.topology.get_record(hello.record.id);
        let tombstone =
            known_record.filter(|known| known.version.is_removed && known.version >= hello.record.version);
        if let Some(tombstone) = tombstone {
            return Some(Refusal::Removed(tombstone.clone()));
        }
        let is_known =
            known_record.is_some_and(|known| known.version.generation == hello.record.version.generation);
        // This node's nodes.conf may be older than the sender's arrival.
        let knows_recipient = hello.recipient_record.as_ref().is_some_and(|record| {
            (record.id, record.version.generation) == (cx.node_id, cx.own_record().version.generation)
        });
        match &hello.purpose {
            _ if !is_incoming => None,
            _ if cx.is_removed() => Some(Refusal::Removed(cx.own_record().clone().into())),
            _ if !self.is_identity_confirmed() => Some(Refusal::Unknown),
            Purpose::Gossip | Purpose::Meet { .. } if is_known => None,
            Purpose::Gossip if knows_recipient => None,
            Purpose::Meet { slots, assigned_slots } => {
                find_slot_conflict(cx, slots, assigned_slots).map(Refusal::SlotConflict)
            }
            Purpose::Gossip | Purpose::Probe => Some(Refusal::Unknown),
        }
    }

    pub(super) fn handle_refusal(&mut self, cx: &mut Context, id: LinkId, refusal: Refusal) {
        let is_member = matches!(self.links[&id].target, Some((Target::Neighbor(_), _)));
        match refusal {
            Refusal::Unknown => {}
            Refusal::SlotConflict(slot) => self.finish_meet(id, Err(RequestError::SlotConflict(slot))),
            Refusal::Removed(tombstone) => {
                self.finish_meet(id, Err(RequestError::NodeRemoved(tombstone.id)));
                // If every address has changed, only a meet can tell this node of its own removal.
                if (is_member || tombstone.id == cx.node_id) && tombstone.version.is_removed {
                    self.merge_record(cx, tombstone, cx.node_id);
                }
            }
        }
        self.close_link(cx, id);
    }
}

fn send_hello(cx: &mut Context, id: LinkId, purpose: Purpose, recipient_id: Option<NodeId>) {
    let hello = Hello {
        purpose,
        record: cx.own_record().clone().into(),
        recipient_record: recipient_id.and_then(|id| cx.topology.get_record(id)).cloned(),
        uptime: cx.now().duration_since(cx.started_at),
        topology_hash: cx.topology.compute_hash(),
    };
    cx.actions.push_back(Action::Send(id, BusMessage::Hello(hello.into())));
}

/// Returns a slot that would lose its owner if the two slot maps were merged.
fn find_slot_conflict(
    cx: &Context,
    other_slots: &SlotAssignments,
    other_assigned_slots: &SlotSet,
) -> Option<Slot> {
    cx.topology.slots().iter_pairs(other_slots).find_map(|(range, owner, other_owner)| match owner {
        _ if owner.shard_id == other_owner.shard_id => None,
        _ if owner < other_owner => cx.topology.find_owner_shard(&owner).map(|_| *range.start()),
        _ => other_assigned_slots.intersection(&range.into()).first(),
    })
}
