//! The messages on a gossip link. A link delivers in order until it closes.

use std::sync::Arc;
use std::time::Duration;

use kvd_failover::{GroupConfiguration, SlotAssignments};
use kvd_slots::SlotSet;
use serde::{Deserialize, Serialize};

use crate::{HandoverId, NodeRecord, ShardId};

/// A message on a gossip link.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum BusMessage {
    /// The first message in each direction. The end that has opened the link sends first.
    Hello(Box<Hello>),
    /// Sent instead of a hello, before the link is closed.
    Refusal(Refusal),
    /// Keeps the link open. It has the hash of the sender's topology.
    Ping(u64),
    /// Asks for every record and configuration that it does not list, and then for `Synced`.
    Digest(Box<Digest>),
    /// Everything that a digest has asked for has been sent.
    Synced,
    /// New node records.
    Records(Vec<Arc<NodeRecord>>),
    /// Decided configurations. The records of their shards precede them.
    Configurations(Vec<Arc<GroupConfiguration>>),
    /// The highest version of every slot that the sender knows.
    Slots(SlotAssignments),
    /// Between two masters.
    Direct(DirectMessage),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Hello {
    pub purpose: Purpose,
    pub record: Arc<NodeRecord>,
    /// What the sender knows of the recipient, so that a restarted node learns its last sequence number.
    pub recipient_record: Option<Arc<NodeRecord>>,
    /// Of two processes with one node id, the one with less exits.
    pub uptime: Duration,
    pub topology_hash: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Purpose {
    /// The two nodes know each other.
    Gossip,
    /// `CLUSTER MEET`. The recipient checks that no slot would change its owner.
    Meet { slots: SlotAssignments, assigned_slots: SlotSet },
    /// The sender checks whether another process has its node id.
    Probe,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Refusal {
    /// The sender does not know the recipient, or cannot take part yet.
    Unknown,
    /// This tombstone is that of one of the two.
    Removed(Arc<NodeRecord>),
    /// A meet would change the owner of this slot.
    SlotConflict(u16),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Digest {
    /// A hash of the id and the version of each.
    pub records: Vec<u64>,
    pub configurations: Vec<u64>,
    pub slots_hash: u64,
}

/// A request is repeated until it is answered.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum DirectMessage {
    /// Asks whether the slots of the claim with this id are free.
    ClaimQuery(u64),
    /// From a master that had not been replaced when the query arrived.
    ClaimResponse(Box<ClaimResponse>),
    /// Asks the owner of the slots to hand them over to the sender.
    ExportRequest(HandoverId, SlotSet),
    /// Why it does not.
    ExportRefusal(HandoverId, String),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ClaimResponse {
    pub claim_id: u64,
    pub configuration: Arc<GroupConfiguration>,
    pub slots: SlotAssignments,
    /// The shards that the sender knows. Each must respond too.
    pub shard_ids: Vec<ShardId>,
}
