//! Failover as state machines: a sentinel, and a data server's part in a protected group.
//!
//! Nothing here owns a socket, a file or a clock, so the daemons and the simulator run the same code.
//!
//! | Module | Its job |
//! |---|---|
//! | `consensus` | The [`GroupConfiguration`], and the Paxos [`Proposer`] and [`Acceptor`] that decide it |
//! | `protocol` | Control [`Message`]s, [`Event`]s and ids |
//! | [`node`] | A data server: bootstrap, leases, membership, promotion and switchover |
//! | [`voter`] | An acceptor with its persistent state |
//! | [`coordinator`] | Selects and promotes a successor, given failure verdicts |
//! | `monitor` | Redis Sentinel's protocol. A [`Monitor`] has a voter and a coordinator for each group. |

#![warn(missing_docs)]

mod consensus;
pub mod coordinator;
mod dns_cache;
mod monitor;
pub mod node;
mod protocol;
mod revision;
mod time;
pub mod voter;

pub use consensus::{
    Acceptor, Ballot, ConfigurationVersion, GroupConfiguration, Handover, Member, PaxosRequest,
    PaxosResponse, Proposer, ProposerStatus, ShardSlots, SlotAssignments, SlotOwner, Term, VoterInfo,
};
pub use coordinator::FailoverRequest;
pub use dns_cache::{DnsCache, is_loopback_host};
pub use kvd_endpoint::Endpoint;
pub use monitor::{
    Action, Call, ControlEvent, FailoverCause, FailoverHistory, FailoverOutcome, FailoverRecord,
    FailoverState, FailoverStep, GroupDefinition, GroupOptions, GroupProtection, GroupProtectionReason,
    GroupState, GroupStatus, HELLO_CHANNEL, Hello, HelloPayload, Input, LinkStatus, MasterDownRequest,
    MasterDownResponse, MasterSwitch, Monitor, MonitorConfig, MonitorError, ParseHistoryError, PeerInfo,
    PeerStatus, ProcessIdentity, ReadinessError, Reply, Request, SentinelState, ServerInfo, ServerStatus,
    Upstream, UpstreamLinkState, Vote, infer_write_blocker,
};
pub use protocol::connectivity::{ConnectivityQuery, ConnectivityReport, ReachableReplica};
pub use protocol::control::{
    BootstrapRequest, CommitPoint, Heartbeat, HeartbeatResponse, LeaseRenewal, LinkId, MembershipStatus,
    Message, NodeStatus, PeerState, PromoteRequest, PromotionMode, ReplicationPosition, SentinelView,
};
pub use protocol::event::{
    AbortReason, CallError, DataLoss, DataLossCause, Diagnostic, Event, EventSubject, ForceCommand,
    ForeignReason, HelloError, NodeEvent, NodeRole, Obstacle,
};
pub use protocol::id::{
    AcceptorId, AofId, BootId, DatasetId, DirectoryId, GroupId, HandoverId, InvalidId, NodeId, ReplicationId,
    RequestId, RunId, SentinelId,
};
pub use protocol::protection::{ProtectionReason, ProtectionState, ProtectionStatus, VoterCounts};
pub use protocol::reason::{IneligibleReason, Rejection};
pub use protocol::write_blocker::WriteBlocker;
pub use revision::{Revision, RevisionTracker};
pub use time::{Clock, Time, Timing};
pub use voter::VoterState;

/// The number of an election. A master has the epoch in which it was promoted, and the highest epoch wins.
pub type Epoch = u64;

/// Advances `seed`, and returns it. A state machine stores only this seed, so that it can be compared and hashed.
pub fn next_random(seed: &mut u64) -> u64 {
    use rand::{RngExt, SeedableRng};
    *seed = rand::rngs::Xoshiro256PlusPlus::seed_from_u64(*seed).random();
    *seed
}
