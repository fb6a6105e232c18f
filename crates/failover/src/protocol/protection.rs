//! Whether the guarantees of a protected group apply, and why not.

use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::reason::impl_text_conversions;
use crate::{Endpoint, IneligibleReason, SentinelId};

/// The state of a group, and its reason.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct ProtectionStatus {
    /// The value of `protection` in `INFO replication`.
    pub state: ProtectionState,
    /// The value of `protection_reason`.
    pub reason: ProtectionReason,
}

impl fmt::Display for ProtectionStatus {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self.reason.to_string() {
            reason if reason.is_empty() => write!(f, "{}", self.state),
            reason => write!(f, "{}: {reason}", self.state),
        }
    }
}

/// Whether the guarantees of a protected group apply.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum ProtectionState {
    /// No guarantee applies.
    Unprotected,
    /// The guarantees apply, and a member could be promoted.
    Protected,
    /// The master serves and loses nothing, but the group could not fail over.
    Degraded,
    /// The group does not serve, because that could lose data.
    Waiting,
}

impl ProtectionState {
    /// This state with `reason`.
    pub fn with_reason(self, reason: ProtectionReason) -> ProtectionStatus {
        ProtectionStatus { state: self, reason }
    }
}

impl fmt::Display for ProtectionState {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            ProtectionState::Unprotected => "unprotected",
            ProtectionState::Protected => "protected",
            ProtectionState::Degraded => "degraded",
            ProtectionState::Waiting => "waiting",
        })
    }
}

/// Why a group is in its [`ProtectionState`]. It crosses a control link as its text.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, thiserror::Error)]
#[serde(from = "String", into = "String")]
pub enum ProtectionReason {
    /// There is nothing to report.
    #[error("")]
    None,

    // Before the configuration is active.
    /// The server is in no group, and replicates from this master.
    #[error("no sentinel has enrolled it; its master, {0}, is a replica or is not protected")]
    NotEnrolled(Endpoint),
    /// `lossless-failover no`.
    #[error("lossless-failover is off on the master")]
    Disabled,
    /// No sentinel has opened a control link.
    #[error("no kvsentinel watches the master")]
    NoSentinel,
    /// A sentinel takes another server for the master.
    #[error("not every sentinel reports this server as the master")]
    DisputedMaster,
    /// The sentinel at this address, which the others know, has opened no control link.
    #[error("sentinel {0} is not a kvsentinel or cannot reach the master; replace it, or SENTINEL FORGET it")]
    UnlinkedSentinel(Endpoint),
    /// The sentinel with this id prefix subscribes to hello messages, and has opened no control link.
    #[error("sentinel {0} is not a kvsentinel")]
    ClassicSentinel(SentinelId),
    /// Fewer sentinels than the quorum are connected.
    #[error("the quorum is {quorum}, but the number of kvsentinels is {sentinel_count}")]
    TooFewSentinels {
        /// The highest quorum that a sentinel reports.
        quorum: usize,
        /// The number of connected sentinels.
        sentinel_count: usize,
    },
    /// No replica could become a member.
    #[error("the master has no replica that is a kvd")]
    NoKvdReplica,
    /// The master must not be a member.
    #[error(transparent)]
    IneligibleMaster(IneligibleReason),
    /// The configuration is pending until a replica has joined.
    #[error("no replica is a member yet")]
    NoReplicaMember,
    /// The configuration is pending until the voter at this address has stored it.
    #[error(
        "sentinel {0} has not confirmed the group configuration; if it is permanently down, SENTINEL FORGET it"
    )]
    UnconfirmedVoter(Endpoint),
    /// Nothing blocks the bootstrap.
    #[error("protection is being set up")]
    Bootstrapping,

    // On a replica.
    /// The data set is being loaded.
    #[error("it is loading")]
    Loading,
    /// The server runs on a copy of another's directory.
    #[error(
        "its directory is a copy of that of a server in a protected group, so it stays out of that group; send \
         GROUP LEAVE to run it alone, or REPLICAOF with the master's address to add it"
    )]
    ClonedDirectory,
    /// The group is protected, but this replica must not be a member.
    #[error("this server cannot be a member: {0}")]
    IneligibleReplica(IneligibleReason),
    /// No heartbeat arrives from the master at this address.
    #[error("it has no link to its master, {0}")]
    NoMasterLink(Endpoint),
    /// Neither the master nor a sentinel is connected.
    #[error(
        "it belongs to a protected group, and has found neither its master nor its sentinels; if their addresses \
         have changed, send it REPLICAOF with the address of another server of the group; if the group no longer \
         exists, send GROUP LEAVE"
    )]
    GroupNotFound,
    /// In a cluster: the server has no configuration of its shard, or no voter has confirmed the stored one.
    #[error("it has yet to receive the configuration of its shard")]
    ShardNotFound,

    // On a master.
    /// The promotion has not completed.
    #[error("it is being promoted")]
    Promoting,
    /// No replica is a member.
    #[error("the master is the only member, as no replica is in sync")]
    SoleMember,
    /// No replica is a member, and one cannot join because of its round trip.
    #[error(
        "the master is the only member: the round trip to replica {replica} is over 60% of sync-timeout ({} ms)",
        sync_timeout.as_millis()
    )]
    RoundTripTooHigh {
        /// The replica's address.
        replica: Endpoint,
        /// The master's `sync-timeout`.
        sync_timeout: Duration,
    },
    /// No replica is a member, and one cannot join because it lacks a module.
    #[error("the master is the only member: replica {replica} lacks the module '{module_name}'")]
    MissingModule {
        /// The replica's address.
        replica: Endpoint,
        /// The name of one of the master's modules.
        module_name: String,
    },
    /// The master could not change the configuration.
    #[error("{0}, which is no majority")]
    NoVoterMajority(VoterCounts),
    /// The master cannot commit, and cannot remove the member that it waits for.
    #[error(
        "{} does not acknowledge, and cannot be removed: {}",
        member.as_ref().map_or("a new member".into(), |addr| format!("member {addr}")),
        minority.map_or("a disk is slow or failing".into(), |counts| counts.to_string())
    )]
    RemovalBlocked {
        /// The member's address. `None` for a replica that is being added.
        member: Option<Endpoint>,
        /// Set if no majority of the voters is connected.
        minority: Option<VoterCounts>,
    },
    /// The members do not seal the generation. Only a forced failover replaces the voters.
    #[error(
        "{0}, and the members cannot replace the voters while a change of master is undecided; if the other voters \
         are permanently down, use {command}",
        command = if .0.is_shard { "CLUSTER FAILOVER TAKEOVER" } else { "SENTINEL FAILOVER with FORCE" }
    )]
    ReconfigurationBlocked(VoterCounts),

    /// A reason that was received from another process.
    #[error("{0}")]
    Text(String),
}

impl_text_conversions!(ProtectionReason);

/// How many of a configuration's voters are connected to the master.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct VoterCounts {
    /// The number of connected voters.
    pub connected_count: usize,
    /// The number of voters.
    pub total_count: usize,
    /// Whether the voters are nodes of a cluster, and not sentinels.
    pub is_shard: bool,
}

impl fmt::Display for VoterCounts {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let voters = if self.is_shard { "voters" } else { "voting sentinels" };
        write!(f, "only {} of the {} {voters} are linked", self.connected_count, self.total_count)
    }
}
