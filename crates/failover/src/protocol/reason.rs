//! Why a server cannot be master, and why it rejects a request.
//!
//! A reason crosses a control link as its text, so the set of reasons can change between releases. The
//! receiver gets the `Text` variant, and may only display it.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::Endpoint;

/// Converts a reason to its text and back, for serde.
macro_rules! impl_text_conversions {
    ($name:ident) => {
        impl From<$name> for String {
            fn from(reason: $name) -> String {
                reason.to_string()
            }
        }

        impl From<String> for $name {
            fn from(text: String) -> $name {
                $name::Text(text)
            }
        }
    };
}

pub(super) use impl_text_conversions;

/// Why a server must not be master or member.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, thiserror::Error)]
#[serde(from = "String", into = "String")]
pub enum IneligibleReason {
    /// A write or an fsync of the AOF has failed, with this error message.
    #[error("its AOF is failing: {0}")]
    AofFailed(String),
    /// A write to the AOF has been blocked for longer than this.
    #[error("a write to its AOF has been blocked for over {} ms", .0.as_millis())]
    AofStalled(Duration),
    /// A write of the group state file has failed, with this error message.
    #[error("{0}")]
    StateFileFailed(String),
    /// A write of the group state file has been blocked for longer than this.
    #[error("a write to its group state file has been blocked for over {} ms", .0.as_millis())]
    StateFileStalled(Duration),
    /// It has stopped applying its master's stream, with this error message.
    #[error("{0}")]
    ReplicationHalted(String),
    /// Its master has loaded the module of this name, so it may be unable to apply what it acknowledges.
    #[error("it lacks the master's module '{0}'")]
    MissingModule(String),
    /// It has dropped its data from memory, and has loaded none since.
    #[error("it has dropped its data to make room for a full sync")]
    DataDropped,
    /// A clean shutdown has started.
    #[error("it is shutting down")]
    ShuttingDown,
    /// It is about to join another shard.
    #[error("it is leaving the shard")]
    LeavingShard,
    /// It has sealed the generation of the configuration.
    #[error("it has agreed to its master's forced reconfiguration, which has not completed")]
    Sealed,
    /// A reason that was received from another process.
    #[error("{0}")]
    Text(String),
}

impl_text_conversions!(IneligibleReason);

/// Why a server rejects or aborts a promotion or a switchover.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, thiserror::Error)]
#[serde(from = "String", into = "String")]
pub enum Rejection {
    /// The server has no configuration.
    #[error("it is in no protected group")]
    NotInGroup,
    /// The request is for another term.
    #[error("the master has changed")]
    TermChanged,
    /// The request is based on another version of the configuration.
    #[error("the members have changed")]
    MembersChanged,
    /// The server is neither a member nor a recovered member.
    #[error("it is no longer a member")]
    NotMember,
    /// A forced promotion would have no voters.
    #[error("no sentinel is linked to it")]
    NoSentinel,
    /// The server must not be master.
    #[error(transparent)]
    Ineligible(IneligibleReason),
    /// A switchover was requested from a server that is not master.
    #[error("this server is not the master of a protected group")]
    NotMaster,
    /// No healthy replica has the address of the switchover's target.
    #[error("{0} is not a replica that is in sync")]
    UnknownTarget(Endpoint),
    /// The target of the switchover is not healthy, or there is no healthy member to select.
    #[error("no such replica is in sync")]
    NoHealthyTarget,
    /// A switchover with another target has not ended.
    #[error("a switchover to another replica is in progress")]
    OtherSwitchover,
    /// The switchover needs the voters.
    #[error("no majority of the voters is linked to the master")]
    NoVoterMajority,
    /// The target failed during the switchover.
    #[error("the target replica has failed")]
    TargetFailed,
    /// The switchover did not complete within this timeout.
    #[error("it did not complete within {} ms", .0.as_millis())]
    TimedOut(Duration),
    /// A reason that was received from another process.
    #[error("{0}")]
    Text(String),
}

impl_text_conversions!(Rejection);
