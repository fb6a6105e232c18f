//! Determines whether the server at an address belongs to the group. A foreign server is not touched.

use super::poll_bootstrap_readiness;
use crate::monitor::ServerInfo;
use crate::monitor::context::Context;
use crate::monitor::failover::Failover;
use crate::monitor::probing::{DiagnosticKind, set_diagnostic};
use crate::monitor::topology::Topology;
use crate::{Diagnostic, Endpoint, ForeignReason, MembershipStatus, NodeStatus};

/// Classifies the kvd at `address`.
pub(super) fn classify_server(
    cx: &mut Context,
    topology: &Topology,
    failover: &Failover,
    address: &Endpoint,
) -> MembershipStatus {
    let Some(configuration) = topology.configuration() else {
        let is_bootstrap_master = *address == topology.master_address
            && (topology.voter.state().acknowledged_bootstrap.is_some()
                || poll_bootstrap_readiness(cx, topology, failover));
        return if is_bootstrap_master {
            MembershipStatus::BootstrapMaster
        } else {
            MembershipStatus::Unprotected
        };
    };
    let Some(status) = topology.get_status(address) else { return MembershipStatus::Unknown };
    if topology.voter.is_enrolled(status) {
        return MembershipStatus::InGroup;
    }
    if status.group_id.is_some() || status.former_group_id == Some(configuration.group_id) {
        return MembershipStatus::Foreign;
    }
    if status.dataset_id.is_none() {
        return MembershipStatus::Unknown;
    }
    let has_foreign_keys = status.position.has_keys && !is_rebuilt_master(cx, topology, address, status);
    // Only FORCE selects a server that is not enrolled.
    let can_enrol = failover.promotion_target() == Some(address)
        || topology.voter.has_group_data(status)
        || is_unattached(cx, topology, status.replicaof.as_ref(), has_foreign_keys, &status.replicas);
    if can_enrol { MembershipStatus::InGroup } else { MembershipStatus::Foreign }
}

/// Whether the server is a master that was rebuilt with its original config file, and that accepted writes
/// before any sentinel reached it.
fn is_rebuilt_master(cx: &Context, topology: &Topology, address: &Endpoint, status: &NodeStatus) -> bool {
    let mut masters = cx.histories[&topology.name].iter_former_masters().chain([&topology.master_address]);
    status.has_started_empty && masters.any(|master| cx.is_same_endpoint(master, address))
}

/// Whether enrolling a server would take it from no other group, and destroy no unrelated data.
fn is_unattached(
    cx: &Context,
    topology: &Topology,
    master: Option<&Endpoint>,
    has_keys: bool,
    replicas: &[Endpoint],
) -> bool {
    let is_known = |address: &Endpoint| topology.find_server(cx, address).is_some();
    master.map_or_else(|| !has_keys && replicas.iter().all(is_known), is_known)
}

/// Whether a Redis or Valkey server with `info` belongs to the group.
fn is_related(cx: &Context, topology: &Topology, info: &ServerInfo) -> bool {
    let is_group_id =
        |id: &str| topology.voter.state().replication_ids.iter().any(|known_id| known_id.as_str() == id);
    let master = info.upstream.as_ref().map(|upstream| &upstream.master);
    is_group_id(&info.replication_id)
        || is_group_id(&info.previous_replication_id)
        || is_unattached(cx, topology, master, info.has_keys || info.is_loading, &info.replicas)
}

/// Raises or clears [`Diagnostic::Foreign`] for each server.
pub(in crate::monitor) fn update_foreign_servers(
    cx: &mut Context,
    topology: &mut Topology,
    failover: &Failover,
) {
    let mut changes = Vec::new();
    for (address, server) in &topology.servers {
        let reason = if !topology.is_protected() {
            None
        } else if let Some(info) = server.info.latest().filter(|info| !info.supports_protection) {
            (!is_related(cx, topology, info)).then_some(ForeignReason::UnrelatedData)
        } else if let Some(status) = server.control.status() {
            (classify_server(cx, topology, failover, address) == MembershipStatus::Foreign).then_some(
                match status {
                    NodeStatus { group_id: Some(_), .. } => ForeignReason::OtherGroup,
                    NodeStatus { former_group_id: Some(_), .. } => ForeignReason::LeftGroup,
                    _ => ForeignReason::UnrelatedData,
                },
            )
        } else {
            continue;
        };
        if reason.is_some() != server.link.diagnostics.is_foreign() {
            changes.push((address.clone(), reason));
        }
    }
    for (address, reason) in changes {
        set_diagnostic(cx, topology, &address, DiagnosticKind::Foreign, reason.map(Diagnostic::Foreign));
    }
}
