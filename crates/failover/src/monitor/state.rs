//! The state that a sentinel persists across restarts.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::FailoverHistory;
use crate::voter::VoterState;
use crate::{Endpoint, Epoch, SentinelId};

/// A sentinel's latest vote. It casts no other vote in this epoch or an earlier one.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Vote {
    /// The epoch of the election.
    pub epoch: Epoch,
    /// The candidate that received the vote. `None` if that is unknown, or if no vote was cast.
    pub leader: Option<SentinelId>,
}

/// The contents of a sentinel's state file.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct SentinelState {
    /// This sentinel's id.
    pub id: SentinelId,
    /// The highest epoch that this sentinel has seen.
    pub current_epoch: Epoch,
    /// The state of each monitored group, by name.
    pub groups: BTreeMap<String, GroupState>,
}

impl SentinelState {
    /// Creates the state of a sentinel that has never run.
    pub fn new(id: SentinelId) -> Self {
        SentinelState { id, current_epoch: 0, groups: BTreeMap::new() }
    }
}

/// The persistent state of one monitored group.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct GroupState {
    /// The address of the current master.
    pub master: Endpoint,
    /// The epoch of the failover that promoted `master`. 0 before the first failover.
    pub config_epoch: Epoch,
    /// This sentinel's latest vote in an election.
    pub vote: Vote,
    /// The master's replication id, which identifies the servers that have its data after it has failed.
    #[serde(rename = "history")]
    pub replication_id: Option<String>,
    /// The addresses of the known replicas.
    pub replicas: Vec<Endpoint>,
    /// The addresses of the other known sentinels.
    pub sentinels: BTreeMap<SentinelId, Endpoint>,
    /// Set by `SENTINEL PAUSE`: no automatic failover, vote or reconfiguration.
    #[serde(default, rename = "paused")]
    pub is_paused: bool,
    /// The latest failovers.
    #[serde(default, rename = "failovers")]
    pub failover_history: FailoverHistory,
    /// This sentinel's state as a Paxos voter.
    #[serde(default, rename = "stake")]
    pub voter_state: VoterState,
}

impl GroupState {
    /// Creates a group of which only `master` is known. A group of the same name may have been monitored and
    /// removed before, so every epoch up to `current_epoch` counts as voted in.
    pub fn new(master: Endpoint, current_epoch: Epoch) -> Self {
        GroupState {
            master,
            config_epoch: 0,
            vote: Vote { epoch: current_epoch, leader: None },
            replication_id: None,
            replicas: Vec::new(),
            sentinels: BTreeMap::new(),
            is_paused: false,
            failover_history: FailoverHistory::default(),
            voter_state: VoterState::default(),
        }
    }
}
