//! The lines that a node writes to its log.

use std::fmt;

use kvd_failover::{DataLoss, Endpoint, Obstacle};
use kvd_slots::SlotSet;

use crate::{HandoverDirection, HandoverState, HandoverStatus, NodeId, RequestError, ShardId};

/// Something that an operator should be able to find in the log.
#[derive(Clone, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "each message describes its variant")]
pub enum LogEvent {
    IdentityChanged { node_id: NodeId, shard_id: ShardId },
    Removed,
    MeetFailed(Endpoint, RequestError),
    LinkDenied(Endpoint, String),
    NodeDown(NodeId, Endpoint),
    NodeUp(NodeId, Endpoint),
    Promoting { shard_id: ShardId, successor: Endpoint, data_loss: Option<DataLoss> },
    FailoverBlocked(ShardId, Box<Obstacle>),
    SlotsSuperseded(SlotSet),
    HandoverEnded(Box<HandoverStatus>),
}

impl LogEvent {
    /// Whether it is logged as a warning.
    pub fn is_warning(&self) -> bool {
        match self {
            Self::IdentityChanged { .. } | Self::NodeUp(..) => false,
            Self::Promoting { data_loss, .. } => data_loss.is_some(),
            Self::HandoverEnded(status) => status.state != HandoverState::Completed,
            _ => true,
        }
    }
}

impl fmt::Display for LogEvent {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::IdentityChanged { node_id, shard_id } => {
                write!(f, "this is cluster node {node_id}, in shard {shard_id:.8}")
            }
            Self::Removed => f.write_str(
                "this node was removed from the cluster, and serves nothing until CLUSTER RESET and CLUSTER MEET",
            ),
            Self::MeetFailed(address, error) => write!(f, "CLUSTER MEET with {address} has failed: {error}"),
            Self::LinkDenied(address, reason) => write!(f, "the bus at {address} refuses this node: {reason}"),
            Self::NodeDown(id, address) => write!(f, "node {id:.8} at {address} is down"),
            Self::NodeUp(id, address) => write!(f, "node {id:.8} at {address} is up again"),
            Self::Promoting { shard_id, successor, data_loss } => {
                write!(f, "promoting {successor} to master of shard {shard_id:.8}")?;
                data_loss.iter().try_for_each(|data_loss| write!(f, "; writes may be lost: {data_loss}"))
            }
            Self::FailoverBlocked(shard_id, obstacle) => write!(f, "shard {shard_id:.8} waits: {obstacle}"),
            Self::SlotsSuperseded(slots) => write!(
                f,
                "another shard has a later version of slots {slots}; this node keeps their keys, and hides them"
            ),
            Self::HandoverEnded(status) => {
                let HandoverStatus { slots, peer_node_id, .. } = &**status;
                match status.direction {
                    HandoverDirection::Export => write!(f, "the export of slots {slots} to node {peer_node_id:.8}")?,
                    HandoverDirection::Import => write!(f, "the import of slots {slots} from node {peer_node_id:.8}")?,
                }
                match &status.state {
                    HandoverState::Failed(error) => write!(f, " has failed: {error}"),
                    _ => f.write_str(" is complete"),
                }
            }
        }
    }
}
