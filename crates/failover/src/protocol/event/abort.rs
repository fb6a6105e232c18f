//! Why a failover was aborted, or may have lost writes.

use std::fmt;

use super::Obstacle;
use crate::{Endpoint, Rejection};

/// Why a failover has ended without a new master.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum AbortReason {
    /// The election has timed out, or another candidate has won it.
    NotElected,
    /// The master is no longer down.
    MasterRecovered,
    /// An operator has sent `SENTINEL PAUSE`.
    Paused,
    /// No replica of an unprotected group can be promoted.
    NoCandidate,
    /// No server of a protected group can be promoted.
    Blocked(Obstacle),
    /// The selected server has not become master in time.
    PromotionTimeout,
    /// The server has rejected the promotion or switchover request, for this reason.
    Rejected(Rejection),
    /// The master has not replied to `CLIENT PAUSE` in time.
    PauseTimeout,
    /// The master has rejected `CLIENT PAUSE` with this error.
    PauseRejected(String),
    /// This target of a switchover has stopped replying.
    TargetUnreachable(Endpoint),
    /// The target of a switchover has not reached the master's offset in time.
    TargetLagging {
        /// The address of the target.
        target: Endpoint,
        /// How far it was behind.
        lag_bytes: u64,
    },
    /// This target of a switchover has no replication link to the master.
    TargetNotSynced(Endpoint),
    /// The master has restarted during a switchover, and so accepts writes again.
    MasterRestarted,
    /// The target of a switchover has not become master while the write pause was certain to last.
    SwitchoverTimeout,
}

impl AbortReason {
    const EVENT_PREFIX: &str = "-failover-abort-";

    pub(super) fn event_name(&self) -> &'static str {
        match self {
            Self::NotElected => "-failover-abort-not-elected",
            Self::MasterRecovered => "-failover-abort-master-back",
            Self::Paused => "-failover-abort-paused",
            Self::NoCandidate | Self::Blocked(_) => "-failover-abort-no-good-slave",
            Self::PromotionTimeout | Self::MasterRestarted | Self::SwitchoverTimeout => {
                "-failover-abort-slave-timeout"
            }
            Self::Rejected(_) => "-failover-abort-declined",
            Self::PauseTimeout => "-failover-abort-master-timeout",
            Self::PauseRejected(_) => "-failover-abort-not-paused",
            Self::TargetUnreachable(_) | Self::TargetLagging { .. } | Self::TargetNotSynced(_) => {
                "-failover-abort-slave-behind"
            }
        }
    }

    /// The end of the event's name, such as `not-elected`.
    pub(crate) fn code(&self) -> &'static str {
        &self.event_name()[Self::EVENT_PREFIX.len()..]
    }

    /// Returns `None` if the event's name says everything.
    pub(super) fn format_details(&self) -> Option<String> {
        let details = match self {
            Self::NotElected
            | Self::MasterRecovered
            | Self::Paused
            | Self::NoCandidate
            | Self::PromotionTimeout => {
                return None;
            }
            Self::Blocked(obstacle) => obstacle.to_string(),
            Self::Rejected(rejection) => rejection.to_string().replace(char::is_control, " "),
            Self::PauseTimeout => "the master did not reply to CLIENT PAUSE; FORCE skips the pause".into(),
            Self::PauseRejected(error) => {
                format!("the master refused to pause ({error}); FORCE skips the pause")
            }
            Self::TargetUnreachable(target) => format!("{target} stopped replying"),
            Self::TargetLagging { target, lag_bytes } => {
                format!("{target} was still {lag_bytes} bytes behind")
            }
            Self::TargetNotSynced(target) => format!("{target} did not sync with the master in time"),
            Self::MasterRestarted => "the master restarted, which ended its pause".into(),
            Self::SwitchoverTimeout => "the target was not promoted in time".into(),
        };
        Some(details).filter(|details| !details.is_empty())
    }
}

impl fmt::Display for AbortReason {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.format_details().unwrap_or_else(|| self.code().into()))
    }
}

/// A warning that the server that is being promoted may lack acknowledged writes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct DataLoss {
    /// Why it is promoted anyway.
    pub cause: DataLossCause,
    /// The server's replication offset. Any later write is lost.
    pub offset: u64,
}

/// Why a server that may lack acknowledged writes is promoted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum DataLossCause {
    /// The master failed before the bootstrap was complete.
    NotYetProtected,
    /// Every member has lost writes.
    AllMembersLostWrites,
    /// An operator has forced the promotion of a server that is not known to be in sync.
    ForcedOutOfSync,
    /// An operator has forced the promotion without a majority of the voters.
    ForcedWithoutQuorum,
}

impl fmt::Display for DataLoss {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let cause = match self.cause {
            DataLossCause::NotYetProtected => "the group was not yet protected",
            DataLossCause::AllMembersLostWrites => "no member kept its data",
            DataLossCause::ForcedOutOfSync => "it is not a member that is known to be in sync",
            DataLossCause::ForcedWithoutQuorum => "the voters cannot confirm that it is still a member",
        };
        write!(f, "{cause}; any writes after its offset {} are lost", self.offset)
    }
}
