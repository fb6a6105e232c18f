//! `ADDSLOTS` and `DELSLOTS`, one request at a time.
//!
//! A master first decides a claim, and then asks every other shard's master for its configuration. Of two shards
//! that claim one slot, at least one therefore sees the other's claim, and withdraws.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use kvd_failover::{ShardSlots, Term, Time};
use kvd_slots::SlotSet;

use super::POLL_PERIOD;
use crate::context::Context;
use crate::gossip::{ClaimResponse, DirectMessage, Gossip};
use crate::request::REQUEST_TIMEOUT;
use crate::{NodeId, RequestError, RequestId, ShardId, ms};

const QUERY_RESEND_PERIOD: Duration = ms(250);

#[derive(Debug)]
enum Step {
    /// The request has not been checked yet.
    Queued,
    /// The claim is to be decided, and then confirmed.
    Confirming(Confirmation),
    /// The new owner is to be decided.
    Assigning,
}

#[derive(Debug, Default)]
struct Confirmation {
    claim_id: u64,
    /// The shards that the responses have named.
    required_shard_ids: BTreeSet<ShardId>,
    confirmed_shard_ids: BTreeSet<ShardId>,
    query_at: BTreeMap<ShardId, Time>,
    error: Option<RequestError>,
}

#[derive(Debug)]
struct SlotRequest {
    id: RequestId,
    slots: SlotSet,
    is_addition: bool,
    started_at: Time,
    /// The term in which it was checked.
    term: Option<Term>,
    step: Step,
}

#[derive(Debug, Default)]
pub(crate) struct Claims {
    requests: VecDeque<SlotRequest>,
    /// The unanswered query of each other master: its claim id, and when it arrived.
    queries: BTreeMap<NodeId, (u64, Time)>,
}

impl Claims {
    pub fn add_request(&mut self, now: Time, id: RequestId, slots: SlotSet, is_addition: bool) {
        self.requests.push_back(SlotRequest {
            id,
            slots,
            is_addition,
            started_at: now,
            term: None,
            step: Step::Queued,
        });
    }

    pub fn handle_query(&mut self, now: Time, sender: NodeId, claim_id: u64) {
        if self.queries.get(&sender).is_none_or(|(known_id, _)| *known_id != claim_id) {
            self.queries.insert(sender, (claim_id, now));
        }
    }

    pub fn handle_response(&mut self, cx: &mut Context, response: ClaimResponse) {
        let Some(SlotRequest { slots, step: Step::Confirming(confirmation), .. }) = self.requests.front_mut()
        else {
            return;
        };
        if response.claim_id != confirmation.claim_id {
            return;
        }
        let mut claims = response.configuration.slots.iter().map(|other| other.claims.intersection(slots));
        let busy_slot = claims.find_map(|slots| slots.first());
        confirmation.error = confirmation.error.take().or(busy_slot.map(RequestError::SlotBusy));
        confirmation.confirmed_shard_ids.insert(response.configuration.group_id);
        confirmation.required_shard_ids.extend(response.shard_ids);
        cx.topology.merge_slots(&response.slots);
        cx.topology.merge_configuration(response.configuration, None);
    }

    /// `is_idle` is true if no change of the slots is waiting for its decision.
    pub fn advance(&mut self, cx: &mut Context, gossip: &mut Gossip, is_idle: bool) {
        self.answer_queries(cx, gossip);
        while let Some(request) = self.requests.front_mut() {
            let Some(result) = request.advance(cx, gossip, is_idle).transpose() else { break };
            cx.respond(request.id, result);
            self.requests.pop_front();
        }
    }

    /// A lease that extends beyond a query's arrival shows that no later master had decided a claim by then.
    fn answer_queries(&mut self, cx: &mut Context, gossip: &mut Gossip) {
        self.queries.retain(|sender, (claim_id, received_at)| {
            let is_current = cx.status.is_serving && cx.status.lease_deadline > *received_at;
            if let Some(configuration) = cx.master_configuration().filter(|_| is_current) {
                let response = ClaimResponse {
                    claim_id: *claim_id,
                    configuration: configuration.clone().into(),
                    slots: cx.topology.slots().clone(),
                    shard_ids: cx.topology.shards().keys().copied().collect(),
                };
                gossip.send_direct(cx, *sender, DirectMessage::ClaimResponse(response.into()));
                return false;
            }
            cx.clock.arm_timer(cx.now() + POLL_PERIOD);
            cx.now() < *received_at + REQUEST_TIMEOUT
        });
    }

    /// Makes the changes to `next` that the first request needs.
    pub fn update_slots(&self, cx: &Context, next: &mut ShardSlots) {
        next.claims = SlotSet::default();
        match self.requests.front() {
            Some(SlotRequest { slots, step: Step::Confirming(_), .. }) => next.claims = slots.clone(),
            Some(SlotRequest { slots, is_addition, step: Step::Assigning, .. }) => {
                let owner = is_addition.then_some(cx.shard_id());
                next.assignments.assign_next_version(slots, owner, cx.topology.slots());
            }
            _ => {}
        }
    }
}

impl SlotRequest {
    /// Returns `Ok(None)` while the request has to wait.
    fn advance(
        &mut self,
        cx: &mut Context,
        gossip: &mut Gossip,
        is_idle: bool,
    ) -> Result<Option<()>, RequestError> {
        let is_late = cx.clock.poll_deadline(self.started_at + REQUEST_TIMEOUT);
        let timeout_error = RequestError::TimedOut("the shard's voters have decided nothing");
        let configuration = cx.master_configuration().filter(|_| cx.status.is_serving);
        let Some((term, own_slots)) =
            configuration.and_then(|known| Some((known.term(), known.slots.clone()?)))
        else {
            return match cx.is_listed_as_master() && !cx.is_removed() && self.term.is_none() {
                true if is_late => Err(timeout_error),
                true => Ok(None),
                false => Err(RequestError::NotMaster),
            };
        };
        if *self.term.get_or_insert(term) != term {
            return Err(RequestError::NotMaster);
        }
        let shard_id = cx.shard_id();
        let owned_slots = own_slots.assignments.select_shard(shard_id);
        let is_done = match self.is_addition {
            true => self.slots.difference(&owned_slots).is_empty(),
            false => !self.slots.intersects(&owned_slots),
        };
        match self.step {
            Step::Assigning if is_done => return Ok(Some(())),
            // The slot map may have changed since the last check.
            _ if is_idle || matches!(self.step, Step::Confirming(_)) => self.check_slots(cx, &own_slots)?,
            _ => {}
        }
        if is_idle && matches!(self.step, Step::Queued) {
            self.step = match self.is_addition && cx.topology.shards().len() > 1 {
                true => {
                    let claim_id = kvd_failover::next_random(&mut cx.seed);
                    Step::Confirming(Confirmation { claim_id, ..Confirmation::default() })
                }
                false => Step::Assigning,
            };
        }
        if let Step::Confirming(confirmation) = &mut self.step
            && is_idle
            && own_slots.claims == self.slots
        {
            match confirmation.advance(cx, gossip)? {
                None => self.step = Step::Assigning,
                Some(id) if is_late => {
                    let node = cx.topology.iter_shard_nodes(id).next();
                    let name =
                        node.map_or(id.to_string(), |node| node.address.to_client_endpoint().to_string());
                    return Err(RequestError::ClaimUnconfirmed(name));
                }
                Some(_) => {}
            }
        }
        if is_late { Err(timeout_error) } else { Ok(None) }
    }

    fn check_slots(&self, cx: &Context, own_slots: &ShardSlots) -> Result<(), RequestError> {
        let find_slot = |slots: &SlotSet| self.slots.intersection(slots).first();
        let assigned_slots = cx.topology.collect_assigned_slots();
        let handovers = own_slots.exports.iter().chain(&own_slots.imports);
        let moving_slots = SlotSet::from_iter(handovers.flat_map(|handover| handover.slots.ranges()));
        let error = if self.is_addition {
            find_slot(&assigned_slots).map(RequestError::SlotBusy)
        } else {
            let foreign_slots = self.slots.difference(&own_slots.assignments.select_shard(cx.shard_id()));
            let unassigned_slot = self.slots.difference(&assigned_slots).first();
            unassigned_slot
                .map(RequestError::SlotUnassigned)
                .or(foreign_slots.first().map(RequestError::SlotNotOwned))
        };
        error.or(find_slot(&moving_slots).map(RequestError::SlotMoving)).map_or(Ok(()), Err)
    }
}

impl Confirmation {
    /// Sends the queries that are due. Returns a shard that has yet to confirm.
    fn advance(&mut self, cx: &mut Context, gossip: &mut Gossip) -> Result<Option<ShardId>, RequestError> {
        if let Some(error) = self.error.take() {
            return Err(error);
        }
        // A shard whose last node this one has seen leave need not respond.
        let removed_records = cx.topology.iter_records().filter(|record| record.version.is_removed);
        let removed_ids = BTreeSet::from_iter(removed_records.map(|record| record.shard_id));
        let named_ids = self.required_shard_ids.difference(&removed_ids);
        let shard_ids = cx.topology.shards().keys().chain(named_ids).copied();
        let missing_ids = BTreeSet::from_iter(
            shard_ids.filter(|id| *id != cx.shard_id() && !self.confirmed_shard_ids.contains(id)),
        );
        if missing_ids.iter().any(|id| !cx.topology.shards().contains_key(id)) {
            // That shard may have ended since. Then the next responses do not name it.
            *self = Confirmation { claim_id: self.claim_id.wrapping_add(1), ..Confirmation::default() };
            let retry_at = cx.now() + QUERY_RESEND_PERIOD;
            self.query_at = cx.topology.shards().keys().map(|id| (*id, retry_at)).collect();
            cx.clock.arm_timer(retry_at);
            return Ok(missing_ids.first().copied());
        }
        for id in &missing_ids {
            let query_at = self.query_at.entry(*id).or_default();
            if cx.clock.poll_deadline(*query_at) {
                let master_id = cx.topology.find_master(*id).map(|master| master.id);
                let is_sent = master_id
                    .is_some_and(|id| gossip.send_direct(cx, id, DirectMessage::ClaimQuery(self.claim_id)));
                *query_at = cx.now() + if is_sent { QUERY_RESEND_PERIOD } else { POLL_PERIOD };
                cx.clock.arm_timer(*query_at);
            }
        }
        Ok(missing_ids.first().copied())
    }
}
