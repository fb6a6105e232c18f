//! The events about one server or sentinel of a group.

use super::{AbortReason, DataLoss, Diagnostic, HelloError, Obstacle};
use crate::{Endpoint, Epoch, SentinelId, VoterInfo};

/// The node that a [`NodeEvent`] is about.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct EventSubject {
    /// The name of the node's group.
    pub group: String,
    /// The address of the group's master.
    pub master: Endpoint,
    /// Which node of the group it is.
    pub role: NodeRole,
}

/// Identifies a node within its group.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum NodeRole {
    /// The master.
    Master,
    /// The server at this address, which is not the master.
    Replica(Endpoint),
    /// The sentinel with this id and address.
    Sentinel(SentinelId, Endpoint),
}

impl EventSubject {
    /// Formats the start of a message, which Redis calls the instance details.
    pub(super) fn format<'a>(&'a self, format_address: impl Fn(&'a Endpoint) -> String) -> String {
        let group = format!("{} {}", self.group, format_address(&self.master));
        match &self.role {
            NodeRole::Master => format!("master {group}"),
            NodeRole::Replica(address) => format!("slave {address} {} @ {group}", format_address(address)),
            NodeRole::Sentinel(id, address) => format!("sentinel {id} {} @ {group}", format_address(address)),
        }
    }
}

/// What has happened to an [`EventSubject`].
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum NodeEvent {
    /// This sentinel has started to monitor the group.
    MonitoringStarted {
        /// How many sentinels must find the master down.
        quorum: usize,
    },
    /// `SENTINEL REMOVE` has removed the group.
    MonitoringStopped,
    /// `SENTINEL SET` has changed an option. The text is its name and value.
    OptionChanged(String),
    /// `SENTINEL RESET` has removed the group's replicas and sentinels.
    Reset,
    /// `SENTINEL PAUSE` has disabled automatic failover.
    Paused,
    /// `SENTINEL RESUME` has enabled automatic failover.
    Resumed,
    /// `SENTINEL FORGET` has removed the node.
    Forgotten,

    /// A server was discovered, or the master has changed.
    ReplicaAdded,
    /// A sentinel was discovered.
    SentinelAdded,
    /// The sentinel with this id has replaced the subject at its address.
    SentinelReplaced(SentinelId),
    /// The sentinel with this id has moved to this address.
    SentinelMoved(SentinelId, Endpoint),
    /// The sentinel at this address has this id, which is also this sentinel's.
    DuplicateId(SentinelId, Endpoint),
    /// A hello from this address could not be verified.
    HelloUnconfirmed(Endpoint, HelloError),
    /// The subject has announced a newer master.
    ConfigUpdateReceived,

    /// The server has a new run id.
    Rebooted,
    /// The server reports another role than before.
    RoleChanged {
        /// It reports the master role.
        is_master: bool,
        /// That is the role that this sentinel has for it.
        is_expected: bool,
    },
    /// This sentinel finds the node down.
    SdownEntered,
    /// This sentinel no longer finds the node down.
    SdownExited,
    /// A quorum finds the master down.
    OdownEntered {
        /// How many sentinels do, including this one.
        sentinel_count: usize,
        /// How many are required.
        quorum: usize,
    },
    /// A quorum no longer finds the master down.
    OdownExited,
    /// The node has rejected the login with this error.
    LoginRefused(String),
    /// The node accepts the login again.
    LoginAccepted,
    /// The node replies, but has this fault.
    DiagnosticRaised(Diagnostic),
    /// The node no longer has this fault.
    DiagnosticCleared(Diagnostic),

    /// An operator has sent `SENTINEL FAILOVER`.
    FailoverRequested {
        /// The command had `FORCE`.
        is_forced: bool,
    },
    /// This sentinel has started an election.
    ElectionStarted,
    /// This sentinel has won the election.
    ElectedLeader,
    /// The leader has started to select the new master.
    SelectionStarted,
    /// The leader has selected the subject as the new master.
    ReplicaSelected,
    /// Promoting the subject may lose acknowledged writes.
    DataLoss(DataLoss),
    /// The subject was master after a forced promotion, which another forced promotion has superseded.
    BranchDiscarded {
        /// The epoch in which it was master.
        epoch: Epoch,
    },
    /// The leader waits for the subject to reach the paused master's offset.
    CatchUpStarted,
    /// The master has paused writes for a switchover.
    WritesPaused,
    /// The subject has ended that pause.
    WritesResumed,
    /// The leader has sent the promotion command.
    PromotionSent,
    /// The leader waits for the subject to report the master role.
    PromotionAwaited,
    /// The subject has been promoted.
    Promoted,
    /// A protected group has no master, and cannot fail over yet.
    FailoverWaiting(Obstacle),
    /// The failover has ended without a new master.
    FailoverAborted(AbortReason),

    /// The leader has started to point the replicas at the new master.
    ReconfigurationStarted,
    /// The leader has sent `SLAVEOF` to the subject.
    ReconfigurationSent,
    /// The leader has sent it regardless of `parallel-syncs`, because `failover-timeout` has expired.
    ReconfigurationSentAfterTimeout,
    /// The subject is syncing with the new master.
    ReconfigurationInProgress,
    /// The subject has synced with the new master.
    ReconfigurationDone,
    /// The subject has not applied `SLAVEOF` in time.
    ReconfigurationTimedOut,
    /// `failover-timeout` has expired before all replicas were reconfigured.
    FailoverTimedOut,
    /// The failover is complete.
    FailoverEnded,
    /// A server that reported the master role was sent `SLAVEOF`.
    ConvertedToReplica,
    /// A replica of another master was sent `SLAVEOF`.
    ReplicaConfigFixed,
    /// The server has rejected `SLAVEOF` with this error.
    RoleChangeFailed(String),

    /// The group has become protected.
    ProtectionStarted,
    /// The group is no longer protected.
    ProtectionEnded,
    /// The subject has become a member.
    MemberAdded,
    /// The subject is no longer a member.
    MemberRemoved,
    /// The group configuration has this new voter.
    VoterAdded(VoterInfo),
    /// The group configuration no longer has this voter.
    VoterRemoved(VoterInfo),
}

impl NodeEvent {
    /// The pub/sub channel of the event.
    pub fn name(&self) -> &'static str {
        match self {
            Self::MonitoringStarted { .. } => "+monitor",
            Self::MonitoringStopped => "-monitor",
            Self::OptionChanged(_) => "+set",
            Self::Reset => "+reset-master",
            Self::Paused => "+paused",
            Self::Resumed => "-paused",
            Self::Forgotten => "+forget",
            Self::ReplicaAdded => "+slave",
            Self::SentinelAdded => "+sentinel",
            Self::SentinelReplaced(_) => "-dup-sentinel",
            Self::SentinelMoved(..) => "+sentinel-address-switch",
            Self::DuplicateId(..) => "+duplicate-id",
            Self::HelloUnconfirmed(..) => "+hello-unconfirmed",
            Self::ConfigUpdateReceived => "+config-update-from",
            Self::Rebooted => "+reboot",
            Self::RoleChanged { is_expected: true, .. } => "+role-change",
            Self::RoleChanged { is_expected: false, .. } => "-role-change",
            Self::SdownEntered => "+sdown",
            Self::SdownExited => "-sdown",
            Self::OdownEntered { .. } => "+odown",
            Self::OdownExited => "-odown",
            Self::LoginRefused(_) => "+login-refused",
            Self::LoginAccepted => "-login-refused",
            Self::DiagnosticRaised(_) => "+trouble",
            Self::DiagnosticCleared(_) => "-trouble",
            Self::FailoverRequested { .. } => "+failover-requested",
            Self::ElectionStarted => "+try-failover",
            Self::ElectedLeader => "+elected-leader",
            Self::SelectionStarted => "+failover-state-select-slave",
            Self::ReplicaSelected => "+selected-slave",
            Self::DataLoss(_) | Self::BranchDiscarded { .. } => "+data-loss",
            Self::CatchUpStarted => "+failover-state-wait-catch-up",
            Self::WritesPaused => "+writes-paused",
            Self::WritesResumed => "-writes-paused",
            Self::PromotionSent => "+failover-state-send-slaveof-noone",
            Self::PromotionAwaited => "+failover-state-wait-promotion",
            Self::Promoted => "+promoted-slave",
            Self::FailoverWaiting(_) => "+failover-waiting",
            Self::FailoverAborted(reason) => reason.event_name(),
            Self::ReconfigurationStarted => "+failover-state-reconf-slaves",
            Self::ReconfigurationSent => "+slave-reconf-sent",
            Self::ReconfigurationSentAfterTimeout => "+slave-reconf-sent-be",
            Self::ReconfigurationInProgress => "+slave-reconf-inprog",
            Self::ReconfigurationDone => "+slave-reconf-done",
            Self::ReconfigurationTimedOut => "-slave-reconf-sent-timeout",
            Self::FailoverTimedOut => "+failover-end-for-timeout",
            Self::FailoverEnded => "+failover-end",
            Self::ConvertedToReplica => "+convert-to-slave",
            Self::ReplicaConfigFixed => "+fix-slave-config",
            Self::RoleChangeFailed(_) => "-slaveof-failed",
            Self::ProtectionStarted => "+protected",
            Self::ProtectionEnded => "-protected",
            Self::MemberAdded => "+member",
            Self::MemberRemoved => "-member",
            Self::VoterAdded(_) => "+voter",
            Self::VoterRemoved(_) => "-voter",
        }
    }

    /// Formats the part of the message that directly follows the subject.
    pub(super) fn format_arguments(&self) -> Option<String> {
        Some(match self {
            Self::MonitoringStarted { quorum } => format!("quorum {quorum}"),
            Self::OptionChanged(change) => change.clone(),
            Self::SentinelMoved(id, address) => format!("ip {} port {} for {id}", address.host, address.port),
            Self::RoleChanged { is_master: true, .. } => "new reported role is master".into(),
            Self::RoleChanged { is_master: false, .. } => "new reported role is slave".into(),
            _ => return None,
        })
    }

    /// Formats the part of the message that follows `#`.
    pub(crate) fn format_comment(&self) -> Option<String> {
        Some(match self {
            Self::SentinelReplaced(id) => format!("replaced by {id}"),
            Self::DuplicateId(id, address) => format!("sentinel {address} has this sentinel's id, {id}"),
            Self::HelloUnconfirmed(sender, error) => format!("{sender}: {error}"),
            Self::OdownEntered { sentinel_count, quorum } => format!("quorum {sentinel_count}/{quorum}"),
            Self::LoginRefused(error) | Self::RoleChangeFailed(error) => error.clone(),
            Self::DiagnosticRaised(diagnostic) | Self::DiagnosticCleared(diagnostic) => {
                diagnostic.to_string()
            }
            Self::FailoverRequested { is_forced: true } => "forced".into(),
            Self::FailoverRequested { is_forced: false } => "planned".into(),
            Self::DataLoss(loss) => loss.to_string(),
            Self::BranchDiscarded { epoch } => format!(
                "it was master in epoch {epoch} after a FORCE, which another FORCE has superseded; the writes \
                 that were acknowledged since its FORCE may be lost, and the servers that have them preserve a copy"
            ),
            Self::FailoverWaiting(obstacle) => obstacle.to_string(),
            Self::FailoverAborted(reason) => return reason.format_details(),
            Self::VoterAdded(voter) | Self::VoterRemoved(voter) => {
                format!("{} at {}", voter.sentinel_id, voter.addr)
            }
            _ => return None,
        })
    }
}
