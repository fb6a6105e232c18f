//! The faults that a sentinel reports about a node.

use std::fmt;

use crate::{Endpoint, IneligibleReason};

/// A fault of a node that replies to pings. It appears in the `trouble` field and events.
#[derive(Clone, Debug, PartialEq, Eq, Hash, thiserror::Error)]
pub enum Diagnostic {
    /// The node rejects a command that the sentinel needs.
    #[error("{command} is refused: {error}")]
    CommandRejected {
        /// The name of the command.
        command: &'static str,
        /// The node's error reply.
        error: String,
    },
    /// The server requires a password, but has no `masterauth`.
    #[error("masterauth is not set, so it cannot log in to a master")]
    MasterAuthMissing,
    /// The replica has no link to a healthy master.
    #[error("it cannot connect or log in to the master; see its log, masteruser and masterauth")]
    ReplicationLinkDown,
    /// The replica has stopped applying the replication stream, for the reason that it reports.
    #[error("replication is halted: {0}")]
    ReplicationHalted(String),
    /// The server does not belong to the group.
    #[error("{0}, so it is neither promoted nor reconfigured")]
    Foreign(ForeignReason),
    /// The server cannot be promoted, for the reason that it reports.
    #[error("it cannot be master: {}", .0.to_string().replace(char::is_control, " "))]
    Ineligible(IneligibleReason),
}

impl Diagnostic {
    /// Separates the items of a reply field that is a list.
    pub const SEPARATOR: &str = "; ";
}

/// Why the server at a known address does not belong to a protected group.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ForeignReason {
    /// It has the id of another group.
    OtherGroup,
    /// An operator has removed it with `GROUP LEAVE`.
    LeftGroup,
    /// It has unrelated data, or replicates from an unknown server.
    UnrelatedData,
}

impl ForeignReason {
    /// Returns the reason if the `trouble` field of a sentinel's reply lists a [`Diagnostic::Foreign`].
    pub fn find_in(trouble_field: &str) -> Option<Self> {
        let is_listed = |reason: &Self| {
            let text = Diagnostic::Foreign(*reason).to_string();
            trouble_field.split(Diagnostic::SEPARATOR).any(|item| item == text)
        };
        [Self::OtherGroup, Self::LeftGroup, Self::UnrelatedData].into_iter().find(is_listed)
    }
}

impl fmt::Display for ForeignReason {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::OtherGroup => "it belongs to another protected group",
            Self::LeftGroup => "it has left the group",
            Self::UnrelatedData => "it has other data or another master (REPLICAOF the master makes it join)",
        })
    }
}

/// Why a request from a sentinel to a node has failed.
#[derive(Clone, Debug, PartialEq, Eq, Hash, thiserror::Error)]
pub enum CallError {
    /// A connection error, a timeout, or a reply that a healthy node would not send.
    #[error("{0}")]
    Unavailable(String),
    /// The node is running, but rejects this sentinel's credentials with this error.
    #[error("{0}")]
    LoginRefused(String),
    /// The request was not sent, because the sender of a hello may not be given the sentinels' password.
    #[error("it has neither logged in here nor proved that it knows sentinel-pass or requirepass")]
    Unauthenticated,
}

/// Why the sender of a hello has not confirmed it.
#[derive(Clone, Debug, PartialEq, Eq, Hash, thiserror::Error)]
pub enum HelloError {
    /// Its configuration epoch is beyond the valid range.
    #[error("its config epoch is out of range")]
    InvalidEpoch,
    /// It reports this master, although the current one is healthy and no server replicates from this one.
    #[error("it reports the master {0}, which no server of the group follows")]
    UnknownMaster(Endpoint),
    /// It does not monitor the group.
    #[error("it does not monitor this group")]
    UnknownGroup,
    /// The request to it has failed.
    #[error(transparent)]
    CallFailed(CallError),
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn foreign_reason_is_found_among_other_diagnostics() {
        let other = Diagnostic::ReplicationLinkDown.to_string();
        assert_eq!(ForeignReason::find_in(&other), None);
        let field =
            format!("{other}; it has left the group, so it is neither promoted nor reconfigured; {other}");
        assert_eq!(ForeignReason::find_in(&field), Some(ForeignReason::LeftGroup));
    }
}
