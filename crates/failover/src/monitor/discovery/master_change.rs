//! The rules for accepting a master that another node reports.

use crate::monitor::HelloPayload;
use crate::monitor::context::Context;
use crate::monitor::topology::Topology;
use crate::{Endpoint, Epoch, is_loopback_host};

/// A new master that discovery has found in an unprotected group.
#[must_use]
pub(in crate::monitor) enum MasterChange {
    /// Another sentinel has promoted this server in this epoch.
    Announced(Endpoint, Epoch),
    /// The `sentinel monitor` line names a replica of this server.
    Upstream(Endpoint),
}

/// Whether the master in `payload` takes precedence over the current one.
pub(super) fn is_newer_master(cx: &Context, topology: &Topology, payload: &HelloPayload) -> bool {
    // Only a forced failover can share its epoch with another. Any fixed order breaks that tie.
    let wins_tie = || {
        let get_address = |master| cx.dns_cache.get_socket_address(master);
        payload.config_epoch > 0 && get_address(&payload.master) > get_address(&topology.master_address)
    };
    payload.config_epoch > topology.config_epoch
        || payload.config_epoch == topology.config_epoch && wins_tie()
}

fn is_master_healthy(topology: &Topology) -> bool {
    let master = topology.master();
    master.link.is_usable() && master.info.latest().is_some_and(|info| info.upstream.is_none())
}

/// A healthy master is never replaced by an unknown server from which no known server replicates.
pub(super) fn is_plausible_master(cx: &Context, topology: &Topology, address: &Endpoint) -> bool {
    !is_master_healthy(topology)
        || topology.find_server(cx, address).is_some()
        || topology.servers.values().any(|server| server.info.get_link_to(cx, address).is_some())
}

/// Whether the servers' `INFO` shows that the server at `address` has replaced the master.
pub(super) fn is_confirmed_by_servers(cx: &Context, topology: &Topology, address: &Endpoint) -> bool {
    let info = topology.find_server(cx, address).and_then(|key| topology.servers[key].info.current());
    info.is_some_and(|info| {
        topology.was_promoted(info) && !is_master_healthy(topology)
            || info.upstream.is_none() && topology.master().info.get_link_to(cx, address).is_some()
    })
}

/// Whether a pending hello has a newer master, and its sender is a known sentinel that is unreachable.
pub(in crate::monitor) fn may_be_stale(cx: &Context, topology: &Topology) -> bool {
    topology.pending_hellos.iter_payloads().any(|payload| {
        topology.peers.values().any(|peer| peer.id == payload.id && !peer.link.is_usable())
            && is_newer_master(cx, topology, payload)
    })
}

/// Returns the server from which the configured master replicates, unless a failover or a group
/// configuration has chosen the master.
pub(in crate::monitor) fn find_upstream_master(cx: &Context, topology: &Topology) -> Option<Endpoint> {
    if topology.config_epoch > 0 || topology.is_protected() {
        return None;
    }
    let Endpoint { host, port } = &topology.master().info.current()?.upstream.as_ref()?.master;
    let replica_host = &topology.master_address.host;
    // For a replica on another host, a loopback address refers to that host.
    let host = if is_loopback_host(host) && !is_loopback_host(replica_host) { replica_host } else { host };
    // This also rejects the host `?` and the port 0 of a server that waits for its role.
    let master = Endpoint::parse(host, &port.to_string())?;
    // Replicas that replicate from each other have no master.
    let is_replica =
        topology.find_server(cx, &master).is_some_and(|key| topology.servers[key].info.upstream().is_some());
    (!is_replica).then_some(master)
}
