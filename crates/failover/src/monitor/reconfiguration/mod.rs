//! Changes servers' roles with `SLAVEOF`: by the leader after a failover, and by any sentinel as a repair.

mod repair;
mod replicas;

pub(super) use self::repair::{MasterAddressPoll, repair_roles};
pub(super) use self::replicas::ReplicaReconfiguration;
use super::context::Context;
use super::topology::{NodeKind, Server, Topology};
use super::{Reply, Request};
use crate::{CallError, Endpoint, NodeEvent, Time};

/// The state of assigning one server its role.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct RoleAssignment {
    sent_at: Option<Time>,
    /// Since when the server has been seen not to replicate from the master.
    misconfigured_since: Option<Time>,
}

impl RoleAssignment {
    /// When the server was last assigned a role.
    pub fn sent_at(&self) -> Option<Time> {
        self.sent_at
    }

    /// Restarts the delay before a repair.
    pub fn clear_misconfiguration(&mut self) {
        self.misconfigured_since = None;
    }
}

/// In a protected group, a kvd takes its role from the configuration, and a foreign server is not touched.
fn accepts_role_commands(topology: &Topology, server: &Server) -> bool {
    !topology.is_protected() || server.info.is_not_kvd() && !server.link.diagnostics.is_foreign()
}

/// Makes the server at `address` a replica of `master`, or a master if that is `None`, and requests its `INFO`.
pub(super) fn assign_role(
    cx: &mut Context,
    topology: &mut Topology,
    address: &Endpoint,
    master: Option<Endpoint>,
) {
    let Some(server) = topology.servers.get_mut(address) else { return };
    server.role_assignment = RoleAssignment { sent_at: Some(cx.now()), misconfigured_since: None };
    server.info.invalidate();
    if accepts_role_commands(topology, &topology.servers[address]) {
        topology.send_request(cx, NodeKind::Server, address.clone(), Request::ReplicaOf(master));
    }
}

/// Makes the server at `address` a replica of the group's master, and publishes `event`.
pub(super) fn point_at_master(
    cx: &mut Context,
    topology: &mut Topology,
    address: &Endpoint,
    event: NodeEvent,
) {
    let master = cx.dns_cache.get_announced_address(&topology.master_address);
    assign_role(cx, topology, address, Some(master));
    topology.publish_for_server(cx, address, event);
}

/// Only reports an error, since the next `INFO` shows the effect. A lost connection is expected: each
/// sentinel's command closes the connections of the others.
pub(super) fn handle_role_reply(
    cx: &mut Context,
    topology: &Topology,
    address: &Endpoint,
    result: Result<Reply, CallError>,
) {
    if let Ok(Reply::Rejected(error)) | Err(CallError::LoginRefused(error)) = result {
        topology.publish_for_server(cx, address, NodeEvent::RoleChangeFailed(error));
    }
}
