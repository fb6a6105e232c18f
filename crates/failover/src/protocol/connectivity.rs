//! How a master that has lost its replicas learns whether they still reach each other.
//!
//! The master puts a query in its status, and the sentinels relay it to the replicas. Those connect to each
//! other, and put a report in their statuses, which the sentinels relay to the master. Every time in a report
//! is that of a query, so the master can tell its age from its own clock.

use serde::{Deserialize, Serialize};

use crate::{RunId, Term, Time};

/// A master's request for a [`ConnectivityReport`] from each replica.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct ConnectivityQuery {
    /// The master's term.
    pub term: Term,
    /// On the master's clock.
    pub sent_at: Time,
}

/// A replica's response to a [`ConnectivityQuery`].
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct ConnectivityReport {
    /// The latest query that it has received.
    pub query: ConnectivityQuery,
    /// The replicas that it has a link to, each with the `sent_at` of the latest query that it had received.
    pub peers: Vec<(RunId, Time)>,
    /// It could serve at once, and a majority of the voters reaches it.
    pub is_promotable: bool,
}

/// A replica that a sentinel has a control link to, and that may be a member.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct ReachableReplica {
    /// The replica's process.
    pub run_id: RunId,
    /// From its last status.
    pub report: Option<ConnectivityReport>,
}
