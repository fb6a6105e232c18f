//! The errors of operators' commands.

/// Why an operator's command was rejected. `Display` writes the error reply, which is Redis's where it has one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum MonitorError {
    /// No group has that name.
    #[error("ERR No such master with that name")]
    UnknownGroup,
    /// A group with that name is already monitored.
    #[error("ERR Duplicate master name.")]
    DuplicateGroup,
    /// This sentinel is already running a failover of the group.
    #[error("INPROG Failover already in progress")]
    FailoverInProgress,
    /// No server can be promoted.
    #[error("NOGOODSLAVE No suitable replica to promote")]
    NoGoodReplica,
    /// The group has no node at that address.
    #[error("ERR No such replica or sentinel in that group")]
    UnknownNode,
    /// The command does not apply to the master.
    #[error("ERR That node is the master")]
    IsMaster,
    /// `SENTINEL FORGET` applies only to a node that is unreachable.
    #[error("ERR That node still answers; stop it first")]
    NodeReachable,
}

impl MonitorError {
    /// Parses a sentinel's error reply.
    pub fn from_reply(reply: &str) -> Option<Self> {
        use MonitorError::*;

        [
            UnknownGroup,
            DuplicateGroup,
            FailoverInProgress,
            NoGoodReplica,
            UnknownNode,
            IsMaster,
            NodeReachable,
        ]
        .into_iter()
        .find(|error| error.to_string() == reply)
    }
}
