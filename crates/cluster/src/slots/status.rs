//! What a handover shows to the shell and to operators.

use std::sync::Arc;

use kvd_failover::{GroupConfiguration, Time};
use kvd_slots::SlotSet;
use serde::{Deserialize, Serialize};

use crate::{HandoverId, NodeId};

/// The first message on a transfer link.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TransferOffer {
    /// Identifies the handover on both sides.
    pub id: HandoverId,
    /// The slots to move.
    pub slots: SlotSet,
    /// A decided configuration of the source that has the export.
    pub configuration: Arc<GroupConfiguration>,
}

/// Which side of a handover this node is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HandoverDirection {
    /// The source.
    Export,
    /// The target.
    Import,
}

/// How far a handover has got.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum HandoverState {
    /// This side has yet to decide its export or import.
    Pending,
    /// Keys are being sent.
    Transferring,
    /// The target has every key, and the source is deciding the release.
    Committing,
    /// The slots belong to the target.
    Completed,
    /// The slots stay with the source.
    Failed(HandoverError),
}

/// Why a handover has failed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[expect(missing_docs, reason = "each message describes its variant")]
pub enum HandoverError {
    #[error("it was cancelled")]
    Cancelled,
    #[error("the master of the source or of the target has changed")]
    MasterChanged,
    #[error("the source has aborted it, or no longer owns the slots")]
    Aborted,
    #[error(
        "it could not start in time; check that both shards have a master and a majority of their voters"
    )]
    TimedOut,
    #[error("the source refuses it: {0}")]
    Refused(String),
    #[error("{0}")]
    Transfer(String),
}

/// A handover in which this process takes or took part.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HandoverStatus {
    /// Identifies it on both sides.
    pub id: HandoverId,
    /// The slots to move.
    pub slots: SlotSet,
    /// Which side this node is.
    pub direction: HandoverDirection,
    /// The master on the other side.
    pub peer_node_id: NodeId,
    /// How far it has got.
    pub state: HandoverState,
    /// When it was requested or offered.
    pub started_at: Time,
    /// When `state` last changed.
    pub updated_at: Time,
}

impl HandoverStatus {
    pub(super) fn new(
        now: Time,
        id: HandoverId,
        slots: SlotSet,
        direction: HandoverDirection,
        peer_node_id: NodeId,
    ) -> Self {
        let state = HandoverState::Pending;
        HandoverStatus { id, slots, direction, peer_node_id, state, started_at: now, updated_at: now }
    }
}
