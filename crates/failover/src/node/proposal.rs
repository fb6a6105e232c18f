//! Runs the Paxos proposer for the next version of the configuration.

use std::time::Duration;

use super::Node;
use crate::time::ms;
use crate::{
    AcceptorId, ConfigurationVersion, GroupConfiguration, PaxosRequest, PaxosResponse, Proposer,
    ProposerStatus, Time,
};

/// A preempted proposer waits a random part of this, doubled for each retry, so that one of the competing
/// proposers succeeds. The first retry is immediate, since a voter that has restarted rejects the first rounds.
const INITIAL_BACKOFF: Duration = ms(20);

/// The state of the Paxos instance for the version after the known configuration.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct ConfigurationChange {
    /// The value that this server is to propose for the next version.
    pub proposal: Option<GroupConfiguration>,
    proposer: Proposer,
    retry_count: u32,
    retry_at: Time,
}

impl ConfigurationChange {
    pub fn proposed_value(&self) -> Option<&GroupConfiguration> {
        self.proposer.proposed_value()
    }

    pub fn request(&self) -> Option<&PaxosRequest> {
        self.proposer.request()
    }
}

impl Node {
    pub(super) fn handle_paxos_response(
        &mut self,
        acceptor_id: AcceptorId,
        base_version: ConfigurationVersion,
        response: PaxosResponse,
    ) {
        if self.configuration().is_some_and(|configuration| configuration.version == base_version) {
            self.configuration_change.proposer.handle_response(acceptor_id, response);
        }
    }

    pub(super) fn advance_configuration_change(&mut self) {
        let Some(configuration) = self.configuration() else { return };
        let proposal = if self.leader.is_some() {
            self.build_master_proposal(configuration)
        } else {
            self.build_promotion_proposal(configuration)
        };
        // A value that was proposed may still be decided, so the instance is run to its end. So is one in
        // which another proposer's value adds this server.
        let is_undecided =
            self.iter_views().any(|view| view.undecided_base_version == Some(configuration.version));
        let is_idle =
            proposal.is_none() && self.configuration_change.proposed_value().is_none() && !is_undecided;
        if is_idle || self.is_forcing_configuration() || self.has_sealed_generation() {
            self.configuration_change.proposal = proposal;
            return self.configuration_change.proposer.cancel_round();
        }
        let configuration = configuration.clone();
        let is_ready = |proposal: &GroupConfiguration| !proposal.requires_synced_master() || self.is_synced();
        let ready_proposal = proposal.clone().filter(is_ready);
        let change = &mut self.configuration_change;
        change.proposal = proposal;
        match change.proposer.advance(&configuration) {
            ProposerStatus::Idle if self.clock.poll_deadline(change.retry_at) => {
                change.proposer.prepare(&configuration, self.run_id)
            }
            ProposerStatus::Idle | ProposerStatus::Waiting => {}
            ProposerStatus::Prepared => {
                ready_proposal.into_iter().for_each(|proposal| change.proposer.propose(proposal))
            }
            ProposerStatus::Preempted => {
                let jitter = (crate::next_random(&mut self.seed) % 1024) as u32;
                let max_backoff = INITIAL_BACKOFF * ((1 << change.retry_count.min(6)) / 2);
                change.retry_at = self.clock.now + max_backoff * jitter / 1024;
                change.retry_count += 1;
                self.clock.arm_timer(change.retry_at);
            }
            ProposerStatus::Decided(configuration) => {
                if self.hold_switchover_decision(&configuration) {
                    return;
                }
                self.learn_configuration(*configuration);
                self.clock.next_deadline = self.clock.now;
            }
        }
    }
}
