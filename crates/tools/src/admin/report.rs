//! The merged view of one group from all its sentinels. These types define `status --json`.

use std::fmt::{self, Display};

use kvd_config::Endpoint;
use kvd_failover::{ProtectionState, WriteBlocker};
use serde::{Serialize, Serializer};

use super::fields::{ReplyCode, ReplyFields};
use super::finding::Finding;
use super::survey::GroupView;
use crate::{Error, NodeError};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Role {
    Master,
    #[default]
    Replica,
    Sentinel,
}

impl Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Role::Master => "master",
            Role::Replica => "replica",
            Role::Sentinel => "sentinel",
        })
    }
}

/// Ordered from best to worst. The discriminant is the exit code of `status`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Health {
    #[default]
    Healthy = 0,
    Degraded = 1,
    NoMaster = 2,
    NoSentinel = 3,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum NodeState {
    #[default]
    Up,
    /// The node does not reply, but is not yet flagged as down.
    Unreachable,
    Down,
    #[serde(rename = "login-refused")]
    AuthenticationFailed,
    /// A foreign server: it replies, but does not belong to the group.
    #[serde(rename = "stranger")]
    Foreign,
    /// A master that replies, but does not serve clients.
    Waiting,
    /// A replica that has stopped applying its master's stream.
    Halted,
}

impl Display for NodeState {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            NodeState::Up => "up",
            NodeState::Unreachable => "unreachable",
            NodeState::Down => "down",
            NodeState::AuthenticationFailed => "auth failed",
            NodeState::Foreign => "foreign",
            NodeState::Waiting => "waiting",
            NodeState::Halted => "halted",
        })
    }
}

/// The address of each sentinel that knows a node, and the fields that it reports for that node.
#[derive(Default)]
pub(crate) struct Observations(pub Vec<(Endpoint, ReplyFields)>);

impl Observations {
    pub fn filter_observers(&self, predicate: impl Fn(&ReplyFields) -> bool) -> Vec<&Endpoint> {
        self.0.iter().filter(|(_, node)| predicate(node)).map(|(observer, _)| observer).collect()
    }

    pub fn find_field(&self, field: &str) -> Option<&str> {
        self.0.iter().find_map(|(_, node)| node.get(field))
    }

    pub fn max_down_ms(&self) -> Option<u64> {
        self.0.iter().filter_map(|(_, node)| node.get_number("s-down-time")).max()
    }

    /// The state that a majority of the observers report.
    pub fn compute_state(&self) -> NodeState {
        let is_majority =
            |predicate: fn(&ReplyFields) -> bool| 2 * self.filter_observers(predicate).len() > self.0.len();
        if is_majority(ReplyFields::is_foreign) {
            NodeState::Foreign
        } else if is_majority(|node| node.has_flag("s_down") && !node.is_reachable()) {
            NodeState::Down
        } else if is_majority(|node| node.get("login-refused").is_some()) {
            NodeState::AuthenticationFailed
        } else if is_majority(|node| !node.is_reachable()) {
            NodeState::Unreachable
        } else {
            NodeState::Up
        }
    }
}

#[derive(Default, Serialize)]
pub(crate) struct Server {
    #[serde(serialize_with = "serialize_endpoint")]
    pub address: Endpoint,
    pub role: Role,
    pub state: NodeState,
    pub down_ms: Option<u64>,
    /// The role that the server last reported.
    pub reported_role: Option<Role>,
    #[serde(rename = "follows")]
    pub upstream: Option<String>,
    /// Whether it streams from the group's master.
    #[serde(rename = "linked")]
    pub is_linked: bool,
    pub offset: Option<u64>,
    pub lag_bytes: Option<u64>,
    #[serde(rename = "member")]
    pub is_member: Option<bool>,
    pub priority: Option<u64>,
    /// It is declared asynchronous or delayed.
    #[serde(rename = "asynchronous")]
    pub is_asynchronous: bool,
    /// This and the next two are known only for an asynchronous replica.
    pub delay_seconds: Option<u64>,
    pub lag_ms: Option<u64>,
    pub round_trip_ms: Option<f64>,
    pub version: Option<String>,
    #[serde(skip)]
    pub observations: Observations,
    #[serde(skip)]
    pub info: ReplyFields,
}

impl Server {
    pub fn iter_attached_replicas(&self) -> impl Iterator<Item = ReplyFields> {
        self.info.iter_attached_replicas()
    }

    /// Whether this server's `INFO` lists `replica` as attached.
    pub fn has_replica(&self, replica: &Endpoint) -> bool {
        self.iter_attached_replicas().any(|replica_entry| replica_entry.get_address() == *replica)
    }

    pub fn is_delayed(&self) -> bool {
        self.observations.find_field("mode") == Some("delayed") || self.delay_seconds > Some(0)
    }

    pub fn get_halt_cause(&self) -> Option<&str> {
        self.info.get("replication_halted")
    }

    pub fn has_aof_error(&self) -> bool {
        matches!(self.state, NodeState::Up | NodeState::Waiting)
            && self.info.get_text("aof_last_write_status") == "err"
    }

    pub fn is_candidate(&self) -> bool {
        self.state == NodeState::Up
            && !self.has_aof_error()
            && self.is_linked
            && self.priority != Some(0)
            && self.is_member != Some(false)
    }
}

#[derive(Default, Serialize)]
pub(crate) struct Sentinel {
    #[serde(serialize_with = "serialize_endpoint")]
    pub address: Endpoint,
    pub id: Option<String>,
    pub state: NodeState,
    pub down_ms: Option<u64>,
    /// Why `view` is `None`.
    #[serde(serialize_with = "serialize_error")]
    pub error: Option<NodeError>,
    #[serde(rename = "voter")]
    pub is_voter: bool,
    #[serde(rename = "paused")]
    pub is_paused: bool,
    pub master: Option<String>,
    pub epoch: Option<u64>,
    pub version: Option<String>,
    #[serde(skip)]
    pub connected_address: Option<Endpoint>,
    #[serde(skip)]
    pub view: Option<GroupView>,
    #[serde(skip)]
    pub is_kvsentinel: bool,
    #[serde(skip)]
    pub is_tilted: bool,
    #[serde(skip)]
    pub observations: Observations,
}

/// The state of one group, and the findings about it.
#[derive(Default, Serialize)]
pub(crate) struct Report {
    pub name: String,
    pub health: Health,
    /// The master's address, or `None` if it does not serve.
    pub master: Option<String>,
    /// The master would acknowledge a write now.
    #[serde(rename = "writable")]
    pub is_writable: bool,
    /// The code of the cause, if the master is known to reject or delay writes.
    pub write_blocker: Option<ReplyCode<WriteBlocker>>,
    pub epoch: u64,
    pub protection: ReplyCode<ProtectionState>,
    pub protection_reason: Option<String>,
    pub can_fail_over: bool,
    /// The reasons why `can_fail_over` is false.
    #[serde(rename = "obstacles")]
    pub failover_blockers: Vec<String>,
    #[serde(rename = "paused")]
    pub is_paused: bool,
    pub quorum: usize,
    #[serde(rename = "votes_needed")]
    pub required_votes: usize,
    #[serde(rename = "votes_available")]
    pub available_votes: usize,
    pub down_after_ms: Option<u64>,
    #[serde(rename = "sync_members")]
    pub member_count: Option<u64>,
    pub commit_offset: Option<u64>,
    /// The first is the master.
    pub servers: Vec<Server>,
    pub sentinels: Vec<Sentinel>,
    pub findings: Vec<Finding>,
}

fn serialize_endpoint<S: Serializer>(address: &Endpoint, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(address)
}

pub(super) fn serialize_error<S: Serializer>(
    error: &Option<NodeError>,
    serializer: S,
) -> Result<S::Ok, S::Error> {
    error.as_ref().map(NodeError::to_string).serialize(serializer)
}

impl Report {
    /// The master that the sentinels report, whether or not it serves.
    pub fn reported_master(&self) -> &Server {
        &self.servers[0]
    }

    pub fn replicas(&self) -> &[Server] {
        &self.servers[1..]
    }

    pub fn views(&self) -> impl Iterator<Item = (&Sentinel, &GroupView)> {
        self.sentinels.iter().filter_map(|sentinel| Some((sentinel, sentinel.view.as_ref()?)))
    }

    /// The sentinels that report a different master.
    pub fn iter_disagreeing_views(&self) -> impl Iterator<Item = (&Sentinel, &GroupView)> {
        self.views().filter(|(_, view)| {
            !self
                .reported_master()
                .observations
                .0
                .iter()
                .any(|(_, master)| master.is_same_server(&view.master))
        })
    }

    pub fn to_no_master_error(&self) -> Error {
        Error::NoMaster { group: self.name.clone(), problems: self.format_problems() }
    }

    pub fn format_problems(&self) -> String {
        let problems = self.findings.iter().filter(|finding| finding.is_problem());
        Vec::from_iter(problems.map(|finding| &*finding.message)).join("; ")
    }
}
