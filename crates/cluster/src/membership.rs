//! This node's identity and shard, and the commands that change who belongs to the cluster.

use std::sync::Arc;
use std::time::Duration;

use kvd_failover::node::{ShardGoal, ShardRequest};
use kvd_failover::{Revision, ShardSlots, SlotAssignments, SlotOwner, Time};
use kvd_slots::SlotSet;

use crate::context::Context;
use crate::gossip::Gossip;
use crate::monitor::Monitors;
use crate::request::REQUEST_TIMEOUT;
use crate::topology::Topology;
use crate::{Action, Health, LogEvent, NodeId, NodeRecord, RequestError, RequestId, ShardId, ms};

/// A shard that is down cannot replace a voter, so a removal waits only this long.
const VOTER_REPLACEMENT_TIMEOUT: Duration = ms(2000);
const RELEASE_POLL_PERIOD: Duration = ms(10);
const JOIN_TIMEOUT_CAUSE: &str = "the shard has not accepted this node";
/// Before it bootstraps its shard from nodes.conf, a node asks half of the others, but at most this many.
const MAX_BOOTSTRAP_PEERS: usize = 3;

/// What a request waits for, besides the write of nodes.conf.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Step {
    Store,
    /// No shard is to have this node as a voter or a member.
    Forget(NodeId),
    /// The same for this node, which then gets a new identity.
    Reset {
        is_hard: bool,
        /// The server has checked that a master has no keys.
        was_master: bool,
    },
    /// The targets of its exports are to have decided that they own the slots. It then joins this shard.
    Replicate(ShardId),
    /// The same, before it gets a new shard.
    LeaveShard,
    /// It is to serve as master of its own shard.
    Bootstrap,
    /// It is to have the configuration of the shard that it has joined.
    Join,
}

#[derive(Debug)]
struct PendingRequest {
    id: RequestId,
    step: Step,
    started_at: Time,
    revision: Revision,
}

#[derive(Debug, Default)]
pub(crate) struct Membership {
    /// The node acts on its id and shard only once nodes.conf has this revision.
    identity_revision: Revision,
    requests: Vec<PendingRequest>,
    /// The slots with keys. `None` while the data is loading.
    loaded_slots: Option<SlotSet>,
    /// The shard that a removed node's server is put in. It never gets a configuration.
    placeholder_shard_id: Option<ShardId>,
    sent_goal: Option<ShardGoal>,
}

impl Membership {
    pub fn handle_loaded(&mut self, slots: SlotSet) {
        self.loaded_slots = Some(slots);
    }

    pub fn store_identity(&mut self, cx: &mut Context) {
        self.identity_revision = cx.nodes_file.request_write();
        cx.state_revisions.mark_dirty();
        cx.log(LogEvent::IdentityChanged { node_id: cx.node_id, shard_id: cx.shard_id() });
    }

    pub fn is_identity_stored(&self, cx: &Context) -> bool {
        cx.nodes_file.is_stored(self.identity_revision)
    }

    fn add_request(&mut self, cx: &mut Context, id: RequestId, step: Step) {
        let revision = cx.nodes_file.request_write();
        self.requests.push(PendingRequest { id, step, started_at: cx.now(), revision });
    }

    /// Answers the request once nodes.conf is up to date.
    pub fn save(&mut self, cx: &mut Context, id: RequestId) {
        self.add_request(cx, id, Step::Store);
    }

    pub fn forget(&mut self, cx: &mut Context, id: RequestId, node_id: NodeId) -> Result<(), RequestError> {
        let node = cx.topology.get_record(node_id).ok_or(RequestError::UnknownNode(node_id))?.clone();
        let is_master = cx.topology.find_master(node.shard_id).is_some_and(|master| master.id == node_id);
        let is_up = cx.topology.compute_health(&node) == Health::Up;
        if node_id == cx.node_id {
            return Err(RequestError::ForgetsItself);
        } else if is_master && is_up && node.shard_id == cx.shard_id() {
            return Err(RequestError::ForgetsItsMaster);
        } else if is_master && is_up && has_slots(&cx.topology, node.shard_id) {
            return Err(RequestError::NodeHasSlots(node_id));
        }
        cx.topology.merge_record(node.to_tombstone().into(), None);
        self.add_request(cx, id, Step::Forget(node_id));
        Ok(())
    }

    pub fn reset(&mut self, cx: &mut Context, id: RequestId, is_hard: bool) -> Result<(), RequestError> {
        let own_slots = cx.master_configuration().and_then(|configuration| configuration.slots.as_ref());
        if let Some(slot) = own_slots.and_then(|slots| slots.collect_imported_slots().first()) {
            return Err(RequestError::SlotMoving(slot));
        }
        self.add_request(cx, id, Step::Reset { is_hard, was_master: cx.is_listed_as_master() });
        Ok(())
    }

    pub fn replicate(
        &mut self,
        cx: &mut Context,
        id: RequestId,
        master_id: NodeId,
    ) -> Result<(), RequestError> {
        let master = cx.topology.get_node(master_id).ok_or(RequestError::UnknownNode(master_id))?;
        if master_id == cx.node_id {
            return Err(RequestError::ReplicatesItself);
        } else if cx.is_removed() {
            return Err(RequestError::NodeRemoved(cx.node_id));
        } else if cx.topology.find_master(master.shard_id).is_none_or(|actual| actual.id != master_id) {
            return Err(RequestError::ReplicatesReplica);
        }
        if master.shard_id != cx.shard_id() {
            check_can_leave_shard(cx)?;
        }
        self.add_request(cx, id, Step::Replicate(master.shard_id));
        Ok(())
    }

    pub fn leave_shard(&mut self, cx: &mut Context, id: RequestId) -> Result<(), RequestError> {
        if cx.is_removed() {
            return Err(RequestError::NodeRemoved(cx.node_id));
        }
        self.add_request(cx, id, Step::LeaveShard);
        Ok(())
    }

    pub fn advance_requests(&mut self, cx: &mut Context, gossip: &mut Gossip, monitors: &mut Monitors) {
        for id in gossip.take_completed_meets() {
            self.save(cx, id);
        }
        for mut request in std::mem::take(&mut self.requests) {
            let result = self.advance_request(cx, gossip, monitors, &mut request);
            let is_stored = cx.nodes_file.is_stored(request.revision);
            match result {
                Err(error) => cx.respond(request.id, Err(error)),
                Ok(true) if is_stored => cx.respond(request.id, Ok(())),
                _ if cx.clock.poll_deadline(request.started_at + REQUEST_TIMEOUT) => {
                    let cause = match request.step {
                        _ if !is_stored => "nodes.conf was not written",
                        Step::Replicate(shard_id) if !can_join_shard(cx, shard_id) => JOIN_TIMEOUT_CAUSE,
                        Step::Replicate(_) | Step::LeaveShard => "its shard has not removed this member",
                        _ => JOIN_TIMEOUT_CAUSE,
                    };
                    cx.respond(request.id, Err(RequestError::TimedOut(cause)))
                }
                _ => self.requests.push(request),
            }
        }
    }

    /// Returns whether the request has taken effect.
    fn advance_request(
        &mut self,
        cx: &mut Context,
        gossip: &mut Gossip,
        monitors: &mut Monitors,
        request: &mut PendingRequest,
    ) -> Result<bool, RequestError> {
        let is_late = cx.clock.poll_deadline(request.started_at + VOTER_REPLACEMENT_TIMEOUT);
        match request.step {
            Step::Store => return Ok(true),
            Step::Bootstrap => return Ok(cx.master_configuration().is_some() && cx.status.is_serving),
            Step::Join => return Ok(cx.configuration().is_some()),
            Step::Forget(node_id) => {
                return Ok(is_late || !is_needed_by_a_shard(&cx.topology, node_id));
            }
            Step::Reset { was_master: false, .. } if !cx.is_removed() && cx.is_listed_as_master() => {
                return Err(RequestError::BecameMaster);
            }
            Step::Reset { .. } | Step::Replicate(_) | Step::LeaveShard
                if !is_late && has_unconfirmed_release(cx) => {}
            Step::Reset { .. } if !cx.is_removed() => {
                cx.topology.merge_record(cx.own_record().to_tombstone().into(), None);
                cx.clock.arm_timer(cx.now());
            }
            Step::Reset { is_hard, .. }
                if !gossip.has_unsent_changes() && (is_late || !monitors.is_voter()) =>
            {
                gossip.reset(cx);
                monitors.reset(cx);
                self.replace_identity(cx, is_hard);
                // A removed node does not update its record.
                gossip.update_own_address(cx);
                request.step = Step::Bootstrap;
                request.revision = self.identity_revision;
            }
            Step::Reset { .. } => {}
            Step::Replicate(shard_id) if can_join_shard(cx, shard_id) => {
                if shard_id != cx.shard_id() {
                    if !self.is_released(cx)? {
                        return Ok(false);
                    }
                    self.change_shard(cx, shard_id);
                }
                request.step = Step::Join;
                request.revision = self.identity_revision;
                cx.clock.arm_timer(cx.now());
            }
            Step::Replicate(_) => {}
            Step::LeaveShard if cx.is_listed_as_master() => return Err(RequestError::BecameMaster),
            Step::LeaveShard if !self.is_released(cx)? => {}
            Step::LeaveShard => {
                let shard_id = ShardId::generate(&mut cx.seed);
                self.change_shard(cx, shard_id);
                request.step = Step::Bootstrap;
                request.revision = self.identity_revision;
            }
        }
        Ok(false)
    }

    /// Whether the shard no longer depends on this node. A member may have proposed its own promotion, which only
    /// a later decision rules out, so it waits until the shard has removed it.
    fn is_released(&self, cx: &mut Context) -> Result<bool, RequestError> {
        check_can_leave_shard(cx)?;
        if !has_slots(&cx.topology, cx.shard_id()) || cx.status.stream_offset.is_none() {
            return Ok(true);
        }
        cx.clock.arm_timer(cx.now() + RELEASE_POLL_PERIOD);
        let is_member = cx.configuration().is_some_and(|configuration| {
            configuration.members().any(|member| member.node_id == Some(cx.node_id))
        });
        Ok(!is_member && self.sent_goal.as_ref().is_some_and(|goal| goal.is_leaving))
    }

    fn is_leaving_shard(&self, cx: &Context) -> bool {
        let is_departure = |request: &PendingRequest| match request.step {
            Step::Replicate(shard_id) => shard_id != cx.shard_id(),
            step => step == Step::LeaveShard,
        };
        self.requests.iter().any(is_departure) && !cx.is_listed_as_master()
    }

    fn change_shard(&mut self, cx: &mut Context, shard_id: ShardId) {
        cx.update_own_record(|record| {
            record.shard_id = shard_id;
            record.stored_master_epoch = None;
        });
        self.store_identity(cx);
    }

    fn replace_identity(&mut self, cx: &mut Context, is_hard: bool) {
        let previous = cx.own_record().clone();
        if is_hard {
            cx.node_id = NodeId::generate(&mut cx.seed);
        }
        let generation = previous.version.generation.saturating_add(1);
        let mut record =
            NodeRecord::new(cx.node_id, generation, ShardId::generate(&mut cx.seed), previous.address);
        record.version.run_id = Some(cx.run_id);
        cx.topology = Topology::default();
        cx.topology.merge_record(record.into(), None);

        self.placeholder_shard_id = None;
        self.store_identity(cx);
    }

    /// Tells the `Node` which shard to be in.
    pub fn update_goal(&mut self, cx: &mut Context, gossip: &mut Gossip) {
        if self.sent_goal.is_some() && !self.is_identity_stored(cx) {
            return;
        }
        if cx.is_removed() && self.placeholder_shard_id.is_none() {
            self.placeholder_shard_id = Some(ShardId::generate(&mut cx.seed));
            cx.log(LogEvent::Removed);
        }
        let initial_slots = self.build_initial_slots(cx, gossip);
        let record = cx.own_record();
        let goal = ShardGoal {
            node_id: cx.node_id,
            address: record.address.to_endpoint(cx.settings.replication_port),
            shard_id: self.placeholder_shard_id.unwrap_or(record.shard_id),
            is_leaving: self.is_leaving_shard(cx),
            initial_slots,
            voter_ids: record.voter_ids.clone(),
        };
        if self.sent_goal.as_ref() != Some(&goal) {
            self.sent_goal = Some(goal.clone());
            cx.actions.push_back(Action::UpdateNode(ShardRequest::SetGoal(goal.into())));
        }
    }

    /// A node bootstraps its shard if it is new, or if nodes.conf is all that is left of the shard. A master
    /// that has restarted empty must not, so every other node of the shard is asked first.
    fn build_initial_slots(&self, cx: &mut Context, gossip: &mut Gossip) -> Option<Arc<ShardSlots>> {
        let shard_id = cx.shard_id();
        if cx.topology.get_configuration(shard_id).is_some()
            || cx.is_removed()
            || !self.is_identity_stored(cx)
        {
            return None;
        }
        let peer_ids =
            cx.topology.iter_shard_nodes(shard_id).map(|node| node.id).filter(|id| *id != cx.node_id);
        let unsynced_ids = Vec::from_iter(peer_ids.filter(|id| !gossip.synced_node_ids().contains(id)));
        unsynced_ids.iter().for_each(|id| gossip.request_link(cx, *id));
        let required_peer_count = (cx.topology.node_count() / 2).min(MAX_BOOTSTRAP_PEERS);
        if !unsynced_ids.is_empty()
            || gossip.synced_node_ids().len() < required_peer_count
            || !cx.is_listed_as_master()
        {
            return None;
        }
        let loaded_slots = self.loaded_slots.as_ref()?;
        let mut slots = cx.topology.slots().select_shard(shard_id);
        // After a reset, the keys are those of its former shard.
        if cx.is_alone() && cx.own_record().version.generation == 0 {
            slots = slots.union(loaded_slots);
        }
        let mut assignments = SlotAssignments::default();
        assignments.assign(&slots, SlotOwner { version: 1, shard_id: Some(shard_id) });
        let config_epoch = cx.own_record().stored_master_epoch.unwrap_or(0);
        Some(ShardSlots { assignments, config_epoch, ..ShardSlots::default() }.into())
    }
}

/// Whether the shard owns, imports or claims a slot.
fn has_slots(topology: &Topology, id: ShardId) -> bool {
    let slots = topology.get_configuration(id).and_then(|configuration| configuration.slots.as_ref());
    slots.is_some_and(|slots| !slots.imports.is_empty() || !slots.claims.is_empty())
        || !topology.slots().select_shard(id).is_empty()
}

/// A shard that this process has left must remove it as a member first, since its data may have been replaced.
fn can_join_shard(cx: &Context, id: ShardId) -> bool {
    let configuration = cx.topology.get_configuration(id);
    configuration.is_some_and(|configuration| id == cx.shard_id() || !configuration.has_member(cx.run_id))
}

/// Joining another shard replaces this node's data, so its shard's slots must not depend on that.
fn check_can_leave_shard(cx: &Context) -> Result<(), RequestError> {
    if !has_slots(&cx.topology, cx.shard_id()) {
        Ok(())
    } else if cx.is_listed_as_master() {
        Err(RequestError::NotEmpty)
    } else if !cx.status.has_live_master && cx.status.stream_offset.is_some() {
        Err(RequestError::MayHaveOnlyCopy)
    } else {
        Ok(())
    }
}

fn is_needed_by_a_shard(topology: &Topology, id: NodeId) -> bool {
    topology.iter_configurations().any(|configuration| {
        configuration.voters.iter().any(|voter| voter.sentinel_id == id.into())
            || configuration.members().any(|member| member.node_id == Some(id))
    })
}

/// Whether this shard's configuration may be the only durable record of a release.
fn has_unconfirmed_release(cx: &Context) -> bool {
    let Some(own_slots) = cx.configuration().and_then(|configuration| configuration.slots.as_ref()) else {
        return false;
    };
    own_slots.assignments.iter().any(|(range, owner)| {
        let target = owner.shard_id.and_then(|id| cx.topology.get_configuration(id)?.slots.as_ref());
        target.is_some_and(|slots| {
            slots.assignments.iter_within(&range).any(|(_, known)| known.version < owner.version)
        })
    })
}
