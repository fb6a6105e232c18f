//! A master's changes to its shard's slots. It computes the next revision from the current one, and proposes one
//! at a time.

mod claims;
mod epochs;
mod handovers;
mod rules;
mod status;

use std::time::Duration;

use kvd_failover::node::ShardRequest;
use kvd_failover::{ShardSlots, Term};
use kvd_slots::SlotSet;

use self::claims::Claims;
use self::epochs::Epochs;
use self::handovers::Handovers;
pub use self::rules::SlotRules;
pub use self::status::{HandoverDirection, HandoverError, HandoverState, HandoverStatus, TransferOffer};
use crate::context::Context;
use crate::gossip::{DirectMessage, Gossip};
use crate::{Action, LogEvent, NodeId, ShardId, ms};

/// How often a lease or a link is checked while a request waits for it.
const POLL_PERIOD: Duration = ms(10);

#[derive(Debug, Default)]
pub(crate) struct SlotManager {
    pub claims: Claims,
    pub epochs: Epochs,
    pub handovers: Handovers,
    /// The last revision that it has proposed, and in which term. The first terms of two shards can be equal.
    proposal: Option<((ShardId, Term), u64)>,
}

impl SlotManager {
    pub fn handle_message(
        &mut self,
        cx: &mut Context,
        gossip: &mut Gossip,
        sender: NodeId,
        message: DirectMessage,
    ) {
        match message {
            DirectMessage::ClaimQuery(claim_id) => self.claims.handle_query(cx.now(), sender, claim_id),
            DirectMessage::ClaimResponse(response) => self.claims.handle_response(cx, *response),
            DirectMessage::ExportRequest(id, slots) => {
                self.handovers.handle_export_request(cx, gossip, sender, id, slots)
            }
            DirectMessage::ExportRefusal(id, reason) => {
                self.handovers.fail(cx.now(), Some(id), &HandoverError::Refused(reason))
            }
        }
    }

    pub fn collect_arriving_slots(&self, cx: &Context) -> SlotSet {
        let own_slots = cx.master_configuration().and_then(|configuration| configuration.slots.as_ref());
        own_slots.map(|slots| self.handovers.collect_arriving_slots(slots)).unwrap_or_default()
    }

    pub fn advance(&mut self, cx: &mut Context, gossip: &mut Gossip) {
        let configuration = cx.master_configuration().filter(|_| cx.status.is_serving).cloned();
        let current = configuration.as_ref().and_then(|known| Some((known.term(), known.slots.clone()?)));
        let is_idle = current.as_ref().is_some_and(|(term, slots)| {
            self.proposal.is_none_or(|(shard_term, revision)| {
                shard_term != (cx.shard_id(), *term) || revision <= slots.revision
            })
        });
        self.handovers.advance(cx, gossip);
        self.claims.advance(cx, gossip, is_idle);
        self.epochs.advance(cx);
        let (Some(configuration), Some((term, current)), true) = (configuration, current, is_idle) else {
            return;
        };
        let rules = SlotRules { shard_id: configuration.group_id, slot_map: cx.topology.slots() };
        let mut next = ShardSlots::clone(&current);
        let has_gained_slots = rules.adopt_released_slots(&mut next);
        let superseded_slots = rules.drop_superseded_slots(&mut next);
        rules.unassign_unconfirmed_slots(&mut next);
        self.handovers.update_slots(cx, rules, &current, &mut next);
        self.claims.update_slots(cx, &mut next);
        self.epochs.update_slots(cx, &configuration, &mut next, has_gained_slots);
        // After a loss of writes, the stream may end before the last import.
        if let Some(offset) =
            cx.status.stream_offset.filter(|offset| has_gained_slots || *offset < next.min_read_offset)
        {
            next.min_read_offset = offset;
        }
        if !superseded_slots.is_empty() {
            cx.log(LogEvent::SlotsSuperseded(superseded_slots));
        }
        if next != *current {
            next.revision = next.revision.saturating_add(1);
            self.proposal = Some(((configuration.group_id, term), next.revision));
            cx.actions.push_back(Action::UpdateNode(ShardRequest::ProposeSlots(term, next.into())));
        }
    }
}
