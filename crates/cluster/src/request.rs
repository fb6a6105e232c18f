//! Operators' commands, and why they fail.

use std::time::Duration;

use kvd_failover::{AbortReason, Endpoint};
use kvd_slots::{Slot, SlotSet};

use crate::{HandoverId, NodeId, ms};

/// How long a request may wait for its result.
pub(crate) const REQUEST_TIMEOUT: Duration = ms(5000);

/// Identifies a pending request. The caller chooses it.
pub type RequestId = u64;

/// A command that changes the cluster. Unless it says otherwise, it is answered once it has taken effect.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Request {
    /// `MEET`, with a bus address. If that is unreachable, it succeeds after a second, and the attempts continue.
    Meet(Endpoint),
    /// `FORGET`.
    Forget(NodeId),
    /// `RESET`. The caller refuses it on a master with keys, and removes a replica's keys afterwards.
    Reset {
        /// Whether the node gets a new id.
        is_hard: bool,
    },
    /// `REPLICATE`. The caller refuses it on a master with keys.
    Replicate(NodeId),
    /// `REPLICATE NO ONE`: a replica becomes the master of a new shard without slots, and the caller then removes
    /// its keys.
    LeaveShard,
    /// `ADDSLOTS`.
    AddSlots(SlotSet),
    /// `DELSLOTS`. The keys are hidden, and not removed.
    DeleteSlots(SlotSet),
    /// `SET-CONFIG-EPOCH`.
    SetConfigEpoch(u64),
    /// `BUMPEPOCH`. It changes nothing if this shard already has the highest epoch.
    BumpEpoch,
    /// `FAILOVER`.
    Failover(FailoverMode),
    /// `SAVECONFIG`.
    SaveConfig,
    /// Starts a handover to the shard of this node. It is answered at once, and
    /// [`Action::StopTransfer`](crate::Action::StopTransfer) reports its end.
    Export(HandoverId, SlotSet, NodeId),
    /// Starts a handover from the slots' owner, in the same way.
    Import(HandoverId, SlotSet),
    /// Cancels one handover, or all. One that is past its end marker continues. It is answered at once.
    CancelHandovers(Option<HandoverId>),
}

/// The option of `CLUSTER FAILOVER`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FailoverMode {
    /// The master hands its role over.
    Switchover,
    /// The voters promote this member without the master's help. No write is lost.
    Force,
    /// This node becomes master even if it is no member, or without the voters. Writes may be lost.
    Takeover,
}

/// Why a [`Request`] has failed. Where Redis has the error, this has its text, which tools match.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[expect(missing_docs, reason = "each message describes its variant")]
pub enum RequestError {
    #[error("Unknown node {0}")]
    UnknownNode(NodeId),
    #[error("I tried hard but I can't forget myself...")]
    ForgetsItself,
    #[error("Can't forget my master!")]
    ForgetsItsMaster,
    #[error("node {0} is running and serves slots. Move them to another shard, or fail over, before FORGET")]
    NodeHasSlots(NodeId),
    #[error("Can't replicate myself")]
    ReplicatesItself,
    #[error("I can only replicate a master, not a replica.")]
    ReplicatesReplica,
    #[error("To set a master the node must be empty and without assigned slots.")]
    NotEmpty,
    #[error("this replica has no link to its master, and may have the only copy of its shard's slots")]
    MayHaveOnlyCopy,
    #[error("this node has become master while the request was waiting")]
    BecameMaster,
    #[error("Slot {0} is already busy")]
    SlotBusy(Slot),
    #[error("Slot {0} is already unassigned")]
    SlotUnassigned(Slot),
    #[error("slot {0} does not belong to this node")]
    SlotNotOwned(Slot),
    #[error("slot {0} already belongs to the target")]
    SlotOwnedByTarget(Slot),
    #[error("slot {0} is already being moved")]
    SlotMoving(Slot),
    #[error("the slots must belong to one shard, but slot {0} has another owner or none")]
    SeveralSources(Slot),
    #[error("this node is a replica; send the command to its master")]
    NotMaster,
    #[error("You should send CLUSTER FAILOVER to a replica")]
    NotReplica,
    #[error("Master is down or failed, please use CLUSTER FAILOVER FORCE")]
    MasterDown,
    #[error("the failover is refused: {0}")]
    FailoverAborted(Box<AbortReason>),
    #[error("The user can assign a config epoch only when the node does not know any other node.")]
    NotAlone,
    #[error("Node config epoch is already non-zero")]
    EpochAlreadySet,
    #[error("node {0} was removed from the cluster. Send it CLUSTER RESET, and then CLUSTER MEET")]
    NodeRemoved(NodeId),
    #[error("slot {0} is assigned on both sides. Send CLUSTER RESET or DELSLOTS to one of them first")]
    SlotConflict(Slot),
    #[error("the node at {0} refuses the link: {1}")]
    LinkDenied(Endpoint, String),
    #[error(
        "the master of the shard of {0} has not confirmed that the slots are free. Start it, or FORGET its nodes"
    )]
    ClaimUnconfirmed(String),
    #[error("no slot is given")]
    NoSlots,
    #[error("the other shard has no known master")]
    PeerHasNoMaster,
    #[error("no node has responded at the bus address {0}")]
    Unreachable(Endpoint),
    #[error("the other node has this node's id, so it runs on a copy of its cluster-config-file")]
    DuplicateId,
    #[error("another MEET, RESET, REPLICATE or FAILOVER has superseded this command")]
    Superseded,
    #[error("{0} within {REQUEST_TIMEOUT:?}; the command may still take effect")]
    TimedOut(&'static str),
}
