//! The Paxos proposer.

use std::collections::BTreeMap;

use super::{Acceptor, Ballot, GroupConfiguration, PaxosRequest, PaxosResponse};
use crate::{AcceptorId, RunId};

/// A server's Paxos state for the version after a configuration. It is reset with each version.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Proposer {
    highest_round: u64,
    request: Option<PaxosRequest>,
    /// The state of each acceptor, from its latest response in this round.
    acceptors: BTreeMap<AcceptorId, Acceptor>,
    proposed_value: Option<GroupConfiguration>,
}

/// The result of [`Proposer::advance`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ProposerStatus {
    /// No round is in progress. Call [`Proposer::prepare`].
    Idle,
    /// No majority has responded yet.
    Waiting,
    /// A majority has promised, and none of it has accepted a value. Call [`Proposer::propose`].
    Prepared,
    /// An acceptor has promised a higher ballot, which ends the round.
    Preempted,
    /// A majority has accepted this value.
    Decided(Box<GroupConfiguration>),
}

impl Proposer {
    /// Starts phase 1 with a new ballot, for the version after `base`.
    pub fn prepare(&mut self, base: &GroupConfiguration, run_id: RunId) {
        self.highest_round = self.highest_round.saturating_add(1);
        let ballot = Ballot { round: self.highest_round, run_id };
        self.request = Some(PaxosRequest::Prepare { base_version: base.version, ballot });
        self.acceptors.clear();
    }

    /// The request to send to every voter.
    pub fn request(&self) -> Option<&PaxosRequest> {
        self.request.as_ref()
    }

    /// This server's own value, once it has been sent. It may be decided at any time, even without this
    /// server's knowledge.
    pub fn proposed_value(&self) -> Option<&GroupConfiguration> {
        self.proposed_value.as_ref()
    }

    /// Starts phase 2 with this server's own value.
    pub fn propose(&mut self, value: GroupConfiguration) {
        self.proposed_value = Some(value.clone());
        self.send_accept(value);
    }

    /// Ends the current round. A value that was proposed may still be decided.
    pub fn cancel_round(&mut self) {
        self.request = None;
        self.acceptors.clear();
    }

    /// Records an acceptor's response to a request for this version.
    pub fn handle_response(&mut self, acceptor_id: AcceptorId, response: PaxosResponse) {
        let acceptor = Acceptor::from(response);
        self.highest_round = self.highest_round.max(acceptor.promised.map_or(0, |ballot| ballot.round));
        // A response from a closed link may arrive after a later one from the next link.
        let get_order_key = |acceptor: &Acceptor| (acceptor.promised, acceptor.accepted_ballot());
        let previous = self.acceptors.get(&acceptor_id);
        let is_newer = previous.is_none_or(|previous| get_order_key(previous) < get_order_key(&acceptor));
        if self.request.is_some() && is_newer {
            self.acceptors.insert(acceptor_id, acceptor);
        }
    }

    /// Counts the responses of the voters of `base`. After phase 1, it starts phase 2 with the accepted value
    /// of the highest ballot, if there is one.
    pub fn advance(&mut self, base: &GroupConfiguration) -> ProposerStatus {
        let Some(request) = &self.request else { return ProposerStatus::Idle };
        let ballot = Some(request.ballot());
        let mut acceptors = base.voters.iter().filter_map(|voter| self.acceptors.get(&voter.acceptor_id));
        let promises = acceptors.clone().filter(|acceptor| acceptor.promised == ballot);
        let acceptances = acceptors.clone().filter(|acceptor| acceptor.accepted_ballot() == ballot);
        match request {
            PaxosRequest::Prepare { .. } if promises.clone().count() >= base.majority_size() => {
                let accepted = promises.filter_map(|acceptor| acceptor.accepted.as_ref());
                let highest_value = accepted.max_by_key(|(ballot, _)| ballot).map(|(_, value)| value);
                let Some(value) = highest_value.or(self.proposed_value.as_ref()) else {
                    return ProposerStatus::Prepared;
                };
                self.send_accept(value.clone());
                ProposerStatus::Waiting
            }
            PaxosRequest::Accept { value, .. } if acceptances.count() >= base.majority_size() => {
                ProposerStatus::Decided(value.clone())
            }
            _ if acceptors.any(|acceptor| acceptor.promised > ballot) => {
                self.cancel_round();
                ProposerStatus::Preempted
            }
            _ => ProposerStatus::Waiting,
        }
    }

    fn send_accept(&mut self, value: GroupConfiguration) {
        if let Some(request) = &mut self.request {
            *request = PaxosRequest::Accept {
                base_version: request.base_version(),
                ballot: request.ballot(),
                value: value.into(),
            };
        }
    }
}
