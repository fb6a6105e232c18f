//! The handovers in which this master takes part: when each step is taken, and what the shell is told.

use std::collections::VecDeque;
use std::time::Duration;

use kvd_failover::{ShardSlots, Term, Time};
use kvd_slots::SlotSet;

use super::rules::SlotRules;
use super::{HandoverDirection, HandoverError, HandoverState, HandoverStatus, TransferOffer};
use crate::context::Context;
use crate::gossip::{DirectMessage, Gossip};
use crate::{Action, HandoverId, LogEvent, NodeId, RequestError, ShardId, ms};

const START_TIMEOUT: Duration = ms(5000);
const REQUEST_RESEND_PERIOD: Duration = ms(250);
const MAX_ENDED_HANDOVERS: usize = 1000;

#[derive(Debug)]
struct Job {
    status: HandoverStatus,
    /// The terms of the two masters. The job fails if either changes before the end marker.
    own_term: Term,
    peer_term: Term,
    peer_shard_id: ShardId,
    /// Set for an import whose offer has not arrived: when to ask the source for it.
    request_at: Option<Time>,
}

#[derive(Debug, Default)]
pub(crate) struct Handovers {
    jobs: Vec<Job>,
    ended: VecDeque<HandoverStatus>,
}

impl Job {
    fn set_state(&mut self, now: Time, state: HandoverState) {
        self.status.state = state;
        self.status.updated_at = now;
    }

    /// Once the target is ready, only the source's decision ends a handover.
    fn fail(&mut self, now: Time, error: HandoverError) {
        if matches!(self.status.state, HandoverState::Pending | HandoverState::Transferring) {
            self.set_state(now, HandoverState::Failed(error));
        }
    }

    fn is_export(&self) -> bool {
        self.status.direction == HandoverDirection::Export
    }

    /// Derives the state from the decided configurations.
    fn advance(&mut self, cx: &mut Context) {
        let now = cx.now();
        let HandoverStatus { id, slots, state, started_at, .. } = self.status.clone();
        let own_slots =
            cx.configuration().and_then(|configuration| configuration.slots.clone()).unwrap_or_default();
        let is_decided = if self.is_export() { own_slots.has_export(id) } else { own_slots.has_import(id) };
        let is_own_term =
            cx.configuration().is_some_and(|configuration| configuration.term() == self.own_term);
        let is_peer_term = cx
            .topology
            .get_configuration(self.peer_shard_id)
            .is_some_and(|peer| peer.term() == self.peer_term);
        let (assignments, target_id) = match self.status.direction {
            HandoverDirection::Export => (&own_slots.assignments, self.peer_shard_id),
            HandoverDirection::Import => (cx.topology.slots(), cx.shard_id()),
        };
        let is_released = assignments.iter_slots(&slots).all(|(_, owner)| owner.shard_id == Some(target_id));
        match state {
            HandoverState::Completed | HandoverState::Failed(_) => {}
            HandoverState::Committing if is_released => self.set_state(now, HandoverState::Completed),
            _ if !is_own_term => self.set_state(now, HandoverState::Failed(HandoverError::MasterChanged)),
            HandoverState::Transferring | HandoverState::Committing if !is_decided => {
                self.set_state(now, HandoverState::Failed(HandoverError::Aborted))
            }
            _ if !is_peer_term => self.fail(now, HandoverError::MasterChanged),
            HandoverState::Pending if is_decided => self.start_transfer(cx),
            HandoverState::Pending if cx.clock.poll_deadline(started_at + START_TIMEOUT) => {
                self.fail(now, HandoverError::TimedOut)
            }
            _ => {}
        }
    }

    fn start_transfer(&mut self, cx: &mut Context) {
        let HandoverStatus { id, slots, peer_node_id, .. } = self.status.clone();
        let action = match (self.status.direction, cx.configuration(), cx.topology.get_node(peer_node_id)) {
            (HandoverDirection::Export, Some(configuration), Some(target)) => {
                let offer = TransferOffer { id, slots, configuration: configuration.clone().into() };
                Action::StartExport(offer.into(), target.address.to_bus_endpoint())
            }
            (HandoverDirection::Export, ..) => return self.fail(cx.now(), HandoverError::MasterChanged),
            (HandoverDirection::Import, ..) => Action::StartImport(id, slots),
        };
        cx.deferred_actions.push(action);
        self.set_state(cx.now(), HandoverState::Transferring);
    }
}

impl Handovers {
    pub fn iter_statuses(&self) -> impl Iterator<Item = &HandoverStatus> {
        self.ended.iter().chain(self.jobs.iter().map(|job| &job.status))
    }

    fn find_job(&mut self, id: HandoverId) -> Option<&mut Job> {
        self.jobs.iter_mut().find(|job| job.status.id == id)
    }

    /// The slots of the imports that may have been released, which includes those of an earlier master.
    pub fn collect_arriving_slots(&self, own_slots: &ShardSlots) -> SlotSet {
        let is_before_end_marker = |id: HandoverId| {
            self.iter_statuses().any(|status| status.id == id && status.state != HandoverState::Committing)
        };
        let imports = own_slots.imports.iter().filter(|import| !is_before_end_marker(import.id));
        imports.flat_map(|import| import.slots.ranges()).collect()
    }

    fn add_job(
        &mut self,
        cx: &Context,
        id: HandoverId,
        slots: SlotSet,
        direction: HandoverDirection,
        peer_shard_id: ShardId,
    ) -> Result<&mut Job, RequestError> {
        let own_term = cx.master_configuration().ok_or(RequestError::NotMaster)?.term();
        let peer = cx.topology.get_configuration(peer_shard_id);
        let (peer_term, peer_node_id) = peer
            .and_then(|peer| Some((peer.term(), peer.master.node_id?)))
            .ok_or(RequestError::PeerHasNoMaster)?;
        if let Some(slot) = self.jobs.iter().find_map(|job| job.status.slots.intersection(&slots).first()) {
            return Err(RequestError::SlotMoving(slot));
        }
        let status = HandoverStatus::new(cx.now(), id, slots, direction, peer_node_id);
        Ok(self.jobs.push_mut(Job { status, own_term, peer_term, peer_shard_id, request_at: None }))
    }

    pub fn start_export(
        &mut self,
        cx: &Context,
        id: HandoverId,
        slots: SlotSet,
        target_id: NodeId,
    ) -> Result<(), RequestError> {
        let target = cx.topology.get_node(target_id).ok_or(RequestError::UnknownNode(target_id))?;
        let first_slot = slots.first().ok_or(RequestError::NoSlots)?;
        if let Some(slot) = slots.difference(&cx.topology.slots().select_shard(cx.shard_id())).first() {
            return Err(RequestError::SlotNotOwned(slot));
        } else if target.shard_id == cx.shard_id() {
            return Err(RequestError::SlotOwnedByTarget(first_slot));
        }
        self.add_job(cx, id, slots, HandoverDirection::Export, target.shard_id).map(drop)
    }

    pub fn start_import(&mut self, cx: &Context, id: HandoverId, slots: SlotSet) -> Result<(), RequestError> {
        let (range, owner) = cx.topology.slots().iter_slots(&slots).next().ok_or(RequestError::NoSlots)?;
        let source_id =
            cx.topology.find_owner_shard(&owner).ok_or(RequestError::SlotUnassigned(*range.start()))?;
        if source_id == cx.shard_id() {
            return Err(RequestError::SlotOwnedByTarget(*range.start()));
        } else if let Some(slot) = slots.difference(&cx.topology.slots().select_shard(source_id)).first() {
            return Err(RequestError::SeveralSources(slot));
        }
        self.add_job(cx, id, slots, HandoverDirection::Import, source_id)?.request_at = Some(cx.now());
        Ok(())
    }

    pub fn handle_export_request(
        &mut self,
        cx: &mut Context,
        gossip: &mut Gossip,
        sender: NodeId,
        id: HandoverId,
        slots: SlotSet,
    ) {
        let state = self.iter_statuses().find(|status| status.id == id).map(|status| status.state.clone());
        let refusal = match state {
            Some(HandoverState::Failed(error)) => Some(error.to_string()),
            Some(_) => None,
            None => self.start_export(cx, id, slots, sender).err().map(|error| error.to_string()),
        };
        if let Some(reason) = refusal {
            gossip.send_direct(cx, sender, DirectMessage::ExportRefusal(id, reason));
        }
    }

    pub fn handle_offer(&mut self, cx: &mut Context, offer: TransferOffer) {
        let TransferOffer { id, slots, configuration } = offer;
        let (source_id, peer_node_id) =
            (configuration.group_id, configuration.master.node_id.unwrap_or(cx.node_id));
        let mut exports = configuration.slots.iter().flat_map(|slots| &slots.exports);
        let is_valid = exports.any(|export| export.id == id && export.slots == slots);
        cx.topology.merge_configuration(configuration, None);
        let has_ended = self.ended.iter().any(|status| status.id == id);
        let error = match self.find_job(id) {
            Some(job) if is_valid && job.status.slots == slots => return job.request_at = None,
            Some(_) => return,
            None if !is_valid || has_ended => HandoverError::Cancelled,
            None => match self.add_job(cx, id, slots.clone(), HandoverDirection::Import, source_id) {
                Ok(_) => return,
                Err(error) => HandoverError::Transfer(format!("the target refuses it: {error}")),
            },
        };
        let mut status = HandoverStatus::new(cx.now(), id, slots, HandoverDirection::Import, peer_node_id);
        status.state = HandoverState::Failed(error);
        cx.deferred_actions.push(Action::StopTransfer(status.into()));
    }

    pub fn handle_ready(&mut self, now: Time, id: HandoverId) {
        if let Some(job) = self.find_job(id).filter(|job| job.status.state == HandoverState::Transferring) {
            job.set_state(now, HandoverState::Committing);
        }
    }

    /// Fails the handover `id`, or all of them.
    pub fn fail(&mut self, now: Time, id: Option<HandoverId>, error: &HandoverError) {
        let jobs = self.jobs.iter_mut().filter(|job| id.is_none_or(|id| id == job.status.id));
        jobs.for_each(|job| job.fail(now, error.clone()));
    }

    pub fn advance(&mut self, cx: &mut Context, gossip: &mut Gossip) {
        for job in &mut self.jobs {
            job.advance(cx);
            if job.request_at.is_some_and(|request_at| cx.clock.poll_deadline(request_at)) {
                let message = DirectMessage::ExportRequest(job.status.id, job.status.slots.clone());
                let is_sent = job.status.state == HandoverState::Pending
                    && gossip.send_direct(cx, job.status.peer_node_id, message);
                let request_at = cx.now() + if is_sent { REQUEST_RESEND_PERIOD } else { super::POLL_PERIOD };
                cx.clock.arm_timer(*job.request_at.insert(request_at));
            }
        }
        let has_ended =
            |job: &mut Job| matches!(job.status.state, HandoverState::Completed | HandoverState::Failed(_));
        for Job { status, .. } in self.jobs.extract_if(.., has_ended) {
            cx.log(LogEvent::HandoverEnded(status.clone().into()));
            cx.deferred_actions.push(Action::StopTransfer(status.clone().into()));
            self.ended.push_back(status);
        }
        self.ended.drain(..self.ended.len().saturating_sub(MAX_ENDED_HANDOVERS));
    }

    /// Makes the changes to `next` that the handovers need.
    pub fn update_slots(&self, cx: &Context, rules: SlotRules, current: &ShardSlots, next: &mut ShardSlots) {
        rules.end_aborted_imports(next, |id| cx.topology.get_configuration(id).map(|source| &**source));
        rules.end_orphaned_imports(next, |id| !cx.topology.shards().contains_key(&id));
        // Only the master that started an export can release it.
        next.exports
            .retain(|export| self.jobs.iter().any(|job| job.is_export() && job.status.id == export.id));
        for job in &self.jobs {
            let HandoverStatus { id, slots, state, direction, .. } = &job.status;
            match (direction, state, cx.topology.get_configuration(job.peer_shard_id)) {
                (HandoverDirection::Export, HandoverState::Pending, _) => {
                    rules.add_export(current, next, *id, slots, job.peer_shard_id);
                }
                (HandoverDirection::Export, HandoverState::Committing, _) => {
                    rules.release_export(current, next, *id)
                }
                (HandoverDirection::Import, HandoverState::Pending, Some(source))
                    if job.request_at.is_none() =>
                {
                    rules.add_import(next, *id, source);
                }
                _ => {}
            }
        }
    }
}
