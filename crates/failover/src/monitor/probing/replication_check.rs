//! Detects a server that cannot replicate now, or could not after a failover.

use std::time::Duration;

use super::{DiagnosticKind, set_diagnostic};
use crate::monitor::context::Context;
use crate::monitor::request_timer::RequestTimer;
use crate::monitor::topology::{NodeKind, Topology};
use crate::monitor::{Reply, Request, UpstreamLinkState};
use crate::time::ms;
use crate::{CallError, Diagnostic, Endpoint, ProtectionState, Time};

const MASTER_AUTH_PERIOD: Duration = ms(2000);
/// A replica that has had no link for this long is not merely reconnecting.
const LINK_TIMEOUT: Duration = ms(3000);

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(in crate::monitor) struct ReplicationCheck {
    /// Since when the server has had no link to a healthy master.
    unlinked_since: Option<Time>,
    master_auth_timer: RequestTimer,
    /// This process has `masterauth` or needs none, so it is not asked again.
    is_master_auth_verified: bool,
}

impl ReplicationCheck {
    pub(super) fn handle_reboot(&mut self) {
        self.master_auth_timer = RequestTimer::default();
        self.is_master_auth_verified = false;
    }
}

pub(in crate::monitor) fn check_replication(cx: &mut Context, topology: &mut Topology) {
    request_master_auth(cx, topology);
    check_halts(cx, topology);
    check_links(cx, topology);
}

fn request_master_auth(cx: &mut Context, topology: &mut Topology) {
    let mut addresses = Vec::new();
    for (address, server) in &mut topology.servers {
        let check = &mut server.replication_check;
        let is_needed =
            server.link.is_open() && server.info.latest().is_some() && !check.is_master_auth_verified;
        if is_needed && check.master_auth_timer.try_start(cx, MASTER_AUTH_PERIOD) {
            addresses.push(address.clone());
        }
    }
    for address in addresses {
        topology.send_request(cx, NodeKind::Server, address, Request::IsMasterAuthMissing);
    }
}

pub(in crate::monitor) fn handle_master_auth_reply(
    cx: &mut Context,
    topology: &mut Topology,
    address: &Endpoint,
    result: Result<Reply, CallError>,
) {
    let Some(server) = topology.servers.get_mut(address) else { return };
    server.replication_check.master_auth_timer.finish();
    let Ok(reply) = result else { return };
    let is_missing = reply == Reply::Boolean(true);
    server.replication_check.is_master_auth_verified |= !is_missing;
    set_diagnostic(
        cx,
        topology,
        address,
        DiagnosticKind::MasterAuth,
        is_missing.then_some(Diagnostic::MasterAuthMissing),
    );
}

fn check_halts(cx: &mut Context, topology: &mut Topology) {
    let mut changes = Vec::new();
    for (address, server) in &topology.servers {
        let halt = server.info.replication_halt().filter(|_| server.link.is_usable());
        if halt.is_some() != server.link.diagnostics.contains(DiagnosticKind::ReplicationHalted) {
            changes
                .push((address.clone(), halt.map(|halt| Diagnostic::ReplicationHalted(halt.cause.clone()))));
        }
    }
    for (address, diagnostic) in changes {
        set_diagnostic(cx, topology, &address, DiagnosticKind::ReplicationHalted, diagnostic);
    }
}

fn check_links(cx: &mut Context, topology: &mut Topology) {
    let master = topology.master();
    let is_master_healthy = master.link.is_usable() && master.info.upstream().is_none();
    let listed_replicas =
        master.info.latest().filter(|_| is_master_healthy).map(|info| info.replicas.clone());
    let mut changes = Vec::new();
    for (address, server) in &mut topology.servers {
        let is_waiting = server.control.status().is_some_and(|status| {
            status.dataset_id.is_some()
                && status.master_term.is_none()
                && status.protection.state == ProtectionState::Waiting
        });
        let upstream = server.info.get_link_to(cx, &topology.master_address);
        // A replica that is syncing has no link either, but its master lists it.
        let is_unlinked = server.link.is_usable()
            && server.info.replication_halt().is_none()
            && (is_waiting || upstream.is_some_and(|upstream| upstream.link_state != UpstreamLinkState::Up))
            && listed_replicas.as_ref().is_some_and(|replicas| {
                !replicas.iter().any(|replica| cx.is_same_endpoint(replica, address))
            });
        let check = &mut server.replication_check;
        check.unlinked_since = is_unlinked.then(|| check.unlinked_since.unwrap_or(cx.now()));
        let has_timed_out = check.unlinked_since.is_some_and(|since| cx.poll_deadline(since + LINK_TIMEOUT));
        if has_timed_out != server.link.diagnostics.contains(DiagnosticKind::ReplicationLink) {
            changes.push((address.clone(), has_timed_out.then_some(Diagnostic::ReplicationLinkDown)));
        }
    }
    for (address, diagnostic) in changes {
        set_diagnostic(cx, topology, &address, DiagnosticKind::ReplicationLink, diagnostic);
    }
}
