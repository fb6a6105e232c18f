//! Control links: the connections on which a protected group runs its protocol.
//!
//! Each sentinel opens one to each server, and each replica one to its master. A link delivers in order until
//! it closes, and neither end waits for its engine. Most messages carry state and are sent again on a new
//! link, so a lost link costs only time.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{
    AcceptorId, ConfigurationVersion, ConnectivityQuery, ConnectivityReport, DatasetId, Endpoint, Epoch,
    GroupConfiguration, GroupId, IneligibleReason, Member, NodeId, PaxosRequest, PaxosResponse,
    ProtectionStatus, ReachableReplica, Rejection, ReplicationId, RequestId, RunId, SentinelId, Term, Time,
    VoterInfo, WriteBlocker,
};

/// Identifies a link within one process. Ids are never reused.
pub type LinkId = u64;

/// A message on a control link.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Message {
    /// In any direction: the latest decided configuration that the sender knows.
    #[serde(rename = "Record")]
    Configuration(Box<GroupConfiguration>),

    // From a sentinel.
    /// How the sentinel sees the group and the recipient.
    #[serde(rename = "Outlook")]
    SentinelView(Box<SentinelView>),
    /// Requests a [`NodeStatus`] with this `probe_id`.
    Probe(u64),
    /// `Promise` or `Accepted`, for this base version. A response is also sent unrequested, to confirm that a
    /// pending configuration is stored.
    #[serde(rename = "Answer")]
    PaxosResponse(ConfigurationVersion, Box<PaxosResponse>),
    /// The sentinel has stored its acknowledgement of this bootstrap attempt.
    #[serde(rename = "Engaged")]
    BootstrapAck(GroupId),
    /// Tells the recipient to become master.
    #[serde(rename = "TakeOver")]
    Promote(PromoteRequest),
    /// Tells the master of this term to switch over in this epoch, to this process or else to the best
    /// member.
    #[serde(rename = "HandOver")]
    Switchover(Term, Epoch, Option<RunId>),
    /// The sentinel no longer monitors the group.
    #[serde(rename = "Resign")]
    VoterResigned,

    // To a sentinel.
    /// The sender's state.
    Status(Box<NodeStatus>),
    /// `Prepare` or `Accept`.
    #[serde(rename = "Motion")]
    PaxosRequest(Box<PaxosRequest>),
    /// Why a promotion or a switchover was rejected.
    #[serde(rename = "Declined")]
    Rejected(Rejection),

    // Between a master and a replica.
    /// From the master.
    Heartbeat(Heartbeat),
    /// From the replica. It grants a lease.
    #[serde(rename = "Pledge")]
    HeartbeatResponse(Box<HeartbeatResponse>),
    /// From the master, to a replica whose responses have a `lease_duration`.
    LeaseRequest(LeaseRenewal),
    /// From the replica. It grants the requested lease.
    LeaseGrant(LeaseRenewal),

    /// Between servers that have no master, or that respond to a [`ConnectivityQuery`].
    #[serde(rename = "Peer")]
    PeerState(Box<PeerState>),
    /// From a server without a master to the server in its `replicaof` setting, if that one has sent no
    /// configuration.
    Enrol(Box<GroupConfiguration>),
}

/// How a sentinel sees the group and the recipient.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct SentinelView {
    /// The sender's identity as a voter.
    pub voter: VoterInfo,
    /// The address at which the sentinel reaches the recipient.
    #[serde(rename = "addr")]
    pub server_addr: Endpoint,
    /// Whether the recipient belongs to the group.
    #[serde(rename = "regard")]
    pub membership: MembershipStatus,
    /// The quorum from `sentinel monitor`.
    pub quorum: usize,
    /// The sentinel's configuration epoch for the group.
    pub config_epoch: Epoch,
    /// The other sentinels that it knows.
    #[serde(rename = "peers")]
    pub other_sentinels: Vec<(SentinelId, Endpoint)>,
    /// The voters that an operator has removed with `SENTINEL FORGET`.
    #[serde(rename = "forgotten")]
    pub removed_acceptor_ids: Vec<AcceptorId>,
    /// For a restarted member: the last commit point that this sentinel received from the master.
    #[serde(default)]
    pub commit_point: Option<CommitPoint>,
    /// The master is down, and this voter has accepted a successor of this version that names the recipient.
    #[serde(rename = "undecided_base", default)]
    pub undecided_base_version: Option<ConfigurationVersion>,
    /// The query in the master's last status.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub connectivity_query: Option<ConnectivityQuery>,
    /// For the master: the replicas that could replace it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reachable_replicas: Option<Vec<ReachableReplica>>,
    /// In a cluster: the term whose master it finds down.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub down_term: Option<Term>,
}

/// A sentinel's verdict on whether a server belongs to its group.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum MembershipStatus {
    /// The group has no configuration, and the server is its undisputed master.
    #[serde(rename = "Founder")]
    BootstrapMaster,
    /// The group has a configuration, and it is not yet known whether the server belongs to it.
    #[serde(rename = "Undecided")]
    Unknown,
    /// The server belongs to the group whose configuration was sent before this message.
    #[serde(rename = "Ours")]
    InGroup,
    /// The group has a configuration, and the server does not belong to it.
    #[serde(rename = "Stranger")]
    Foreign,
    /// The group has no configuration, and the server is not its undisputed master.
    #[serde(rename = "Other")]
    Unprotected,
}

/// A server's state. It is sent on request, and whenever anything but an offset changes.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct NodeStatus {
    /// The number of the last [`Message::Probe`] on this link.
    #[serde(rename = "probe")]
    pub probe_id: u64,
    /// Identifies the process.
    #[serde(rename = "run")]
    pub run_id: RunId,
    /// Identifies its data. `None` while it loads.
    #[serde(rename = "copy")]
    pub dataset_id: Option<DatasetId>,
    /// The group in which it is enrolled.
    #[serde(rename = "group")]
    pub group_id: Option<GroupId>,
    /// The group that it has left with `GROUP LEAVE`.
    #[serde(rename = "left")]
    pub former_group_id: Option<GroupId>,
    /// Set while it asks the sentinels to acknowledge a bootstrap.
    #[serde(rename = "founds")]
    pub bootstrap_request: Option<Box<BootstrapRequest>>,
    /// A sentinel has a configuration of a group to which this server does not belong.
    #[serde(rename = "is_stranger")]
    pub is_foreign: bool,
    /// The term in which it serves as master.
    #[serde(rename = "leads")]
    pub master_term: Option<Term>,
    /// The master that it replicates from, while the group has given it no role.
    #[serde(rename = "follows")]
    pub replicaof: Option<Endpoint>,
    /// The replication ids of its data: the current one, then the previous one.
    #[serde(rename = "streams")]
    pub replication_ids: Vec<ReplicationId>,
    /// How much data it has.
    pub position: ReplicationPosition,
    /// `replica-priority`.
    pub priority: u32,
    /// Why it cannot become master.
    #[serde(rename = "unfit")]
    pub ineligible_reason: Option<IneligibleReason>,
    /// Its engine has been unresponsive for longer than `busy-reply-threshold`.
    pub is_hung: bool,
    /// The replicas that are connected to it.
    pub replicas: Vec<Endpoint>,
    /// How many of the configuration's voters are connected to it.
    #[serde(rename = "attendance")]
    pub connected_voter_count: usize,
    /// The group's state, as this server sees it.
    pub protection: ProtectionStatus,
    /// On a master, the offset that all members have.
    #[serde(rename = "committed")]
    pub commit_offset: u64,
    /// On a master, why it would not acknowledge a write now.
    #[serde(default)]
    pub write_blocker: Option<WriteBlocker>,
    /// Set only by a master that serves.
    #[serde(default)]
    pub commit_point: Option<CommitPoint>,
    /// It is the configuration's master and cannot serve, while another member could.
    #[serde(default)]
    pub has_failed: bool,
    /// Its promotion would be slow, or it would reject writes afterwards.
    #[serde(rename = "is_impaired", default)]
    pub is_degraded: bool,
    /// The dataset ids that it had before it lost writes.
    #[serde(rename = "former_copies", default)]
    pub former_dataset_ids: Vec<DatasetId>,
    /// Its data may come from a master that a forced promotion has replaced. Its epoch is then not
    /// comparable.
    #[serde(default)]
    pub may_be_divergent: bool,
    /// It started without data, and has since been in no group and monitored by no other sentinels.
    #[serde(rename = "started_empty", default)]
    pub has_started_empty: bool,
    /// While it has no master: the group's other servers that it is connected to, or that may have more data.
    #[serde(default)]
    pub peers: Vec<Endpoint>,
    /// Set by a master while no other member responds.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub connectivity_query: Option<ConnectivityQuery>,
    /// Set by a replica while a sentinel relays its master's query.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub connectivity_report: Option<ConnectivityReport>,
    /// Its id in a cluster.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub node_id: Option<NodeId>,
    /// In a cluster: the voters that find the master down.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub down_verdicts: Vec<SentinelId>,
}

impl NodeStatus {
    /// Whether the server runs on the data directory of `member`, even if it has lost writes.
    pub(crate) fn has_directory_of(&self, member: &Member) -> bool {
        member.shares_directory_with(self.dataset_id, &self.former_dataset_ids)
    }
}

/// An offset that every member has on its disk. A restarted member with less has been rolled back.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct CommitPoint {
    /// The term of the master that reported it.
    #[serde(rename = "reign")]
    pub term: Term,
    /// The replication offset.
    pub offset: u64,
    /// The replication stream ends at `offset`. The master reports at once when that changes.
    pub is_idle: bool,
}

/// What servers without a master send each other.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct PeerState {
    /// The sender's status.
    pub status: NodeStatus,
    /// The term of the sender's configuration.
    #[serde(rename = "reign")]
    pub term: Term,
    /// The sender's address, if it knows it.
    pub sender: Option<Endpoint>,
    /// The address at which the sender reached the recipient, if it opened the link.
    pub recipient: Option<Endpoint>,
    /// It could be master after a forced reconfiguration.
    #[serde(rename = "is_fit")]
    pub is_eligible: bool,
    /// It was sent `REPLICAOF NO ONE`.
    #[serde(rename = "requests_role")]
    pub requests_promotion: bool,
    /// It has the master's data directory and prepares a forced reconfiguration, so the members are to seal
    /// the generation.
    #[serde(rename = "asks_to_renounce")]
    pub requests_seal: bool,
    /// The generation of the sender's configuration. Release 0.1.0 sends none.
    #[serde(default)]
    pub generation: Option<u64>,
    /// The generation that it has sealed. It then syncs every write, as an only member must.
    #[serde(rename = "renounced")]
    pub sealed_generation: Option<u64>,
}

/// A master's request that its sentinels acknowledge the start of protection.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct BootstrapRequest {
    /// Identifies the attempt. An acknowledgement of an earlier one may have been withdrawn.
    #[serde(rename = "attempt")]
    pub attempt_id: GroupId,
    /// The configuration that a sentinel applies to abort the bootstrap, if the master fails before it has
    /// sent the first one.
    #[serde(rename = "annulment")]
    pub abort_configuration: GroupConfiguration,
}

/// How much data a server has. A greater position has more.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct ReplicationPosition {
    /// The epoch of the last master that it replicated from or was, if known.
    pub epoch: Option<Epoch>,
    /// The replication offset.
    pub offset: u64,
    /// Whether the keyspace has any key.
    pub has_keys: bool,
}

/// Tells a server to become master.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct PromoteRequest {
    /// The term that the promotion ends.
    #[serde(rename = "reign")]
    pub term: Term,
    /// The version on which the sentinel based its choice.
    #[serde(rename = "base")]
    pub base_version: ConfigurationVersion,
    /// The epoch of the election, so that configuration epochs keep increasing.
    pub epoch: Epoch,
    /// What allows the promotion.
    #[serde(rename = "warrant")]
    pub mode: PromotionMode,
    /// The members that the sentinel considers alive, and that stay members.
    #[serde(rename = "keep")]
    pub live_run_ids: Vec<RunId>,
}

/// What allows a promotion.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum PromotionMode {
    /// The server is a member or a recovered member, and verifies that itself.
    #[serde(rename = "Whole")]
    InSync,
    /// Every member of exactly `base_version` has restarted and lost writes, or that version is pending.
    #[serde(rename = "NoneWhole")]
    BestEffort,
    /// `SENTINEL FAILOVER FORCE`.
    #[serde(rename = "Operator")]
    Forced,
    /// `SENTINEL FAILOVER FORCE` without a majority of the voters. The server starts a new generation.
    #[serde(rename = "OperatorAlone")]
    ForcedWithoutQuorum,
}

/// Sent by a master to each replica, five times per `sync-timeout`.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Heartbeat {
    /// The sender's term.
    #[serde(rename = "reign")]
    pub term: Term,
    /// On the master's clock.
    #[serde(rename = "sent")]
    pub sent_at: Time,
    /// False while the master still fetches the previous master's last writes.
    #[serde(rename = "feeds")]
    pub accepts_replicas: bool,
    /// The master prepares a forced reconfiguration, so the replica is to seal the generation.
    #[serde(rename = "asks_to_renounce")]
    pub requests_seal: bool,
    /// The generation of the sender's configuration. Release 0.1.0 sends none.
    #[serde(default)]
    pub generation: Option<u64>,
    /// No replica applies a change of master after it has sealed, so one that has proposed its own promotion
    /// may seal too.
    #[serde(rename = "replicas_defer_records", default)]
    pub replicas_defer_configurations: bool,
    /// Every member responds to the master.
    #[serde(default)]
    pub is_committing: bool,
    /// The longest round trip to any member. The next master uses it until it has measured its own.
    #[serde(rename = "round_trip", default, deserialize_with = "crate::time::deserialize_timeout")]
    pub max_round_trip: Duration,
    /// What the replica must add to its wall clock to get the master's expiry clock, once that is measured.
    #[serde(default = "get_default_clock_offset")]
    pub clock_offset_ms: Option<i64>,
    /// The lease that the response and each later acknowledgement are to grant. A master of release 0.1.0 sends
    /// none, and expects `sync-timeout` from the response.
    #[serde(default)]
    pub lease_duration: Option<Duration>,
    /// The names of the master's modules, which every member must have.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub module_names: Vec<String>,
    /// In a cluster, the master's shard. A process that changes its shard can have the same term in both.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub shard_id: Option<GroupId>,
}

/// A request for a lease between two heartbeats, and its grant.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct LeaseRenewal {
    /// The master's term.
    pub term: Term,
    /// When the request was sent, on the master's clock. The lease starts at this time.
    pub sent_at: Time,
    /// How long the replica must not serve as master itself.
    pub duration: Duration,
}

/// A master of release 0.1.0 has no expiry clock but its wall clock.
fn get_default_clock_offset() -> Option<i64> {
    Some(0)
}

/// A replica's response to a heartbeat. The replica has stored the term, and replicates from no earlier
/// master.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct HeartbeatResponse {
    /// The term of the heartbeat.
    #[serde(rename = "reign")]
    pub term: Term,
    /// Copied from the heartbeat. The lease starts at this time.
    #[serde(rename = "sent")]
    pub sent_at: Time,
    /// Copied from the heartbeat.
    #[serde(default)]
    pub lease_duration: Option<Duration>,
    /// The replica's process.
    #[serde(rename = "run")]
    pub run_id: RunId,
    /// The replica as a member. `None` until a sentinel has told it its address.
    pub member: Option<Member>,
    /// How much data it has.
    pub position: ReplicationPosition,
    /// `replica-priority`, or zero if it must not be a member.
    pub priority: u32,
    /// The generation that it has sealed: it will not replace this master within that generation.
    #[serde(rename = "renounced")]
    pub sealed_generation: Option<u64>,
    /// With `sealed_generation`: its current and former dataset ids.
    #[serde(rename = "copies", default)]
    pub dataset_ids: Vec<DatasetId>,
    /// Its wall clock, since 1970.
    #[serde(default)]
    pub wall_clock_ms: Option<i64>,
    /// The offset of the expiry clock that it has stored.
    #[serde(default)]
    pub clock_offset_ms: i64,
    /// It is shutting down, and waits to be removed.
    #[serde(default)]
    pub is_leaving: bool,
    /// See [`NodeStatus::is_degraded`].
    #[serde(rename = "is_impaired", default)]
    pub is_degraded: bool,
    /// Identifies a pending `REPLICAOF NO ONE`.
    #[serde(rename = "role_request", default)]
    pub promotion_request_id: Option<RequestId>,
    /// The names of its modules. Release 0.1.0 has none, and does not compare them with the master's.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub module_names: Vec<String>,
}
