//! The Paxos acceptor.

use serde::{Deserialize, Serialize};

use super::{Ballot, GroupConfiguration, PaxosRequest, PaxosResponse};

/// A voter's Paxos state for the version after the configuration that it knows. It is reset with each
/// version.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Acceptor {
    /// The highest ballot that it has promised. Requests with a lower one are rejected.
    pub promised: Option<Ballot>,
    /// The last value that it has accepted, and the ballot of that request.
    pub accepted: Option<(Ballot, GroupConfiguration)>,
}

impl Acceptor {
    /// Applies a prepare or accept request. Returns whether the state changed.
    pub fn handle_request(&mut self, request: PaxosRequest) -> bool {
        if Some(request.ballot()) < self.promised {
            return false;
        }
        let updated = match request {
            PaxosRequest::Prepare { ballot, .. } => {
                Acceptor { promised: Some(ballot), accepted: self.accepted.clone() }
            }
            PaxosRequest::Accept { ballot, value, .. } => {
                Acceptor { promised: Some(ballot), accepted: Some((ballot, *value)) }
            }
        };
        std::mem::replace(self, updated) != *self
    }

    /// The response to the last request. It may be sent only once this state is on disk.
    pub fn to_response(&self) -> PaxosResponse {
        self.clone().into()
    }

    pub(super) fn accepted_ballot(&self) -> Option<Ballot> {
        self.accepted.as_ref().map(|(ballot, _)| *ballot)
    }
}
