//! The messages of single-decree Paxos.

use serde::{Deserialize, Serialize};

use super::{Acceptor, ConfigurationVersion, GroupConfiguration};
use crate::RunId;

/// A Paxos proposal number. No two processes share a run id, so a proposer need not store its ballots.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Ballot {
    /// Higher than every round that the proposer has seen for this version.
    pub round: u64,
    /// The proposer's process, which breaks ties.
    #[serde(rename = "run")]
    pub run_id: RunId,
}

/// A message from a proposer to the acceptors.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(from = "EncodedRequest", into = "EncodedRequest")]
pub enum PaxosRequest {
    /// Phase 1a: asks for a promise to accept no lower ballot.
    Prepare {
        /// The version whose voters decide its successor.
        base_version: ConfigurationVersion,
        /// The proposal number.
        ballot: Ballot,
    },
    /// Phase 2a: asks to accept `value`.
    Accept {
        /// The version whose voters decide its successor.
        base_version: ConfigurationVersion,
        /// The proposal number.
        ballot: Ballot,
        /// The proposed successor.
        value: Box<GroupConfiguration>,
    },
}

impl PaxosRequest {
    /// The version whose voters decide its successor. It identifies the Paxos instance.
    pub fn base_version(&self) -> ConfigurationVersion {
        let (PaxosRequest::Prepare { base_version, .. } | PaxosRequest::Accept { base_version, .. }) = self;
        *base_version
    }

    /// The proposal number.
    pub fn ballot(&self) -> Ballot {
        let (PaxosRequest::Prepare { ballot, .. } | PaxosRequest::Accept { ballot, .. }) = self;
        *ballot
    }
}

/// A message from an acceptor to a proposer. It reports the acceptor's state, so a response with a higher ballot
/// than the request's is a rejection.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(from = "Acceptor", into = "Acceptor")]
pub enum PaxosResponse {
    /// The acceptor has the base version, and has handled no request for its successor.
    Initial,
    /// Phase 1b: the acceptor will accept no ballot below `ballot`.
    Promise {
        /// The highest ballot that it has promised.
        ballot: Ballot,
        /// The last value that it has accepted, with its ballot.
        last_accepted: Option<(Ballot, GroupConfiguration)>,
    },
    /// Phase 2b: the acceptor has accepted `value`, and has promised no higher ballot.
    Accepted {
        /// The ballot of the accept request.
        ballot: Ballot,
        /// The accepted value.
        value: GroupConfiguration,
    },
}

impl From<Acceptor> for PaxosResponse {
    fn from(Acceptor { promised, accepted }: Acceptor) -> Self {
        match (promised, accepted) {
            (None, _) => PaxosResponse::Initial,
            (Some(promised), Some((ballot, value))) if ballot == promised => {
                PaxosResponse::Accepted { ballot, value }
            }
            (Some(ballot), last_accepted) => PaxosResponse::Promise { ballot, last_accepted },
        }
    }
}

impl From<PaxosResponse> for Acceptor {
    fn from(response: PaxosResponse) -> Self {
        match response {
            PaxosResponse::Initial => Acceptor::default(),
            PaxosResponse::Promise { ballot, last_accepted } => {
                Acceptor { promised: Some(ballot), accepted: last_accepted }
            }
            PaxosResponse::Accepted { ballot, value } => {
                Acceptor { promised: Some(ballot), accepted: Some((ballot, value)) }
            }
        }
    }
}

/// A [`PaxosRequest`] on a control link. Only an accept request has a value.
#[derive(Serialize, Deserialize)]
struct EncodedRequest {
    #[serde(rename = "base")]
    base_version: ConfigurationVersion,
    ballot: Ballot,
    value: Option<Box<GroupConfiguration>>,
}

impl From<EncodedRequest> for PaxosRequest {
    fn from(EncodedRequest { base_version, ballot, value }: EncodedRequest) -> Self {
        match value {
            None => PaxosRequest::Prepare { base_version, ballot },
            Some(value) => PaxosRequest::Accept { base_version, ballot, value },
        }
    }
}

impl From<PaxosRequest> for EncodedRequest {
    fn from(request: PaxosRequest) -> Self {
        match request {
            PaxosRequest::Prepare { base_version, ballot } => {
                EncodedRequest { base_version, ballot, value: None }
            }
            PaxosRequest::Accept { base_version, ballot, value } => {
                EncodedRequest { base_version, ballot, value: Some(value) }
            }
        }
    }
}
