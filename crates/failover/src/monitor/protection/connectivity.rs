//! Relays a master's [`ConnectivityQuery`] to the replicas, and their reports to the master.

use crate::monitor::failover::Failover;
use crate::monitor::topology::Topology;
use crate::{ConnectivityQuery, Endpoint, ReachableReplica};

/// The master is sent its own query too, as a confirmation.
pub(super) fn get_connectivity_query(topology: &Topology) -> Option<ConnectivityQuery> {
    topology.master().control.status()?.connectivity_query
}

/// Returns `None` unless `recipient` is the master. A paused sentinel lists no replica, so that it does not help
/// to move the role.
pub(super) fn list_reachable_replicas(
    topology: &Topology,
    failover: &Failover,
    recipient: &Endpoint,
) -> Option<Vec<ReachableReplica>> {
    topology.configuration().filter(|_| *recipient == topology.master_address)?;
    let statuses = topology.iter_replicas().filter_map(|(_, server)| server.control.status());
    Some(topology.voter.list_reachable_replicas(statuses.filter(|_| !failover.is_paused())))
}
