//! Keeps a control link open to each kvd, probes it for its status, and sends it the voter's messages.

use std::collections::BTreeSet;
use std::time::Duration;

use super::connectivity::{get_connectivity_query, list_reachable_replicas};
use super::membership::classify_server;
use crate::monitor::context::Context;
use crate::monitor::failover::Failover;
use crate::monitor::probing::Link;
use crate::monitor::probing::{DiagnosticKind, set_diagnostic};
use crate::monitor::topology::Topology;
use crate::monitor::{Action, ControlEvent};
use crate::time::ms;
use crate::voter::{Voter, VoterLink};
use crate::{
    Diagnostic, Endpoint, LinkId, MembershipStatus, Message, NodeStatus, PaxosRequest, RevisionTracker,
    SentinelView, Time, VoterInfo,
};

const PROBE_PERIOD: Duration = ms(500);
/// After a partition, a new connection succeeds long before an old one's next retransmission.
const PROBE_TIMEOUT: Duration = ms(1000);
/// TCP, TLS, the login and `GROUP LINK` take a round trip each. The shell retries a lost SYN by itself.
const OPEN_TIMEOUT: Duration = ms(3000);
/// Twice those round trips, since the measured round trip rises slowly.
const OPEN_ROUND_TRIPS: u32 = 8;
/// Well below the 250 ms for which a server that starts without a group id waits to be enrolled.
const RECONNECT_DELAY: Duration = ms(60);
/// A process that exits resets the connections that it has not accepted yet, and refuses only later ones.
const MIN_RECONNECT_DELAY: Duration = ms(1);
/// For a server that is running, but rejects the link.
const DENIED_RECONNECT_DELAY: Duration = ms(500);

/// The control link to one server. A new connection starts with the default value.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(in crate::monitor) struct ControlLink {
    id: Option<LinkId>,
    reconnect_at: Time,
    /// When the last open link closed.
    closed_at: Option<Time>,
    /// The process at the address has exited, and no other has sent a status yet.
    is_connection_refused: bool,
    /// This sentinel's address, as the server would reach it. Set while the link is open.
    local_address: Option<Endpoint>,
    opened_at: Time,
    status: Option<Box<NodeStatus>>,
    /// When the connection attempt started, or the oldest unanswered probe was sent.
    unanswered_since: Option<Time>,
    last_probe_id: u64,
    last_probe_at: Time,
    /// The first probe after the last [`ControlLink::invalidate_status`]. Later ones may be sent before its reply.
    min_current_probe_id: u64,
    is_probe_expedited: bool,
    voter_link: VoterLink,
}

impl ControlLink {
    pub fn status(&self) -> Option<&NodeStatus> {
        self.status.as_deref()
    }

    pub fn is_status_current(&self) -> bool {
        !self.is_probe_expedited
            && self.status().is_some_and(|status| status.probe_id >= self.min_current_probe_id)
    }

    /// Marks the status as stale, and requests a new one.
    pub fn invalidate_status(&mut self) {
        self.is_probe_expedited = true;
    }

    pub fn is_connection_refused(&self) -> bool {
        self.is_connection_refused
    }

    /// Call this when a new configuration shows that a process has the address again.
    pub fn clear_connection_refused(&mut self) {
        self.is_connection_refused = false;
    }

    pub fn local_address(&self) -> Option<&Endpoint> {
        self.local_address.as_ref()
    }

    pub(super) fn open_link_id(&self) -> Option<LinkId> {
        self.id.filter(|_| self.local_address.is_some())
    }

    pub(super) fn opened_at(&self) -> Time {
        self.opened_at
    }

    pub fn has_pending_response(&self) -> bool {
        self.voter_link.has_pending_response()
    }

    /// Excludes a suspension of this process from the timeout.
    pub fn extend_timeout(&mut self, suspension: Duration) {
        self.unanswered_since = self.unanswered_since.map(|since| since + suspension);
    }

    pub fn handle_paxos_request(
        &mut self,
        voter: &mut Voter,
        request: PaxosRequest,
        revisions: &mut RevisionTracker,
    ) {
        if let Some(status) = &self.status {
            voter.handle_paxos_request(&mut self.voter_link, status, request, revisions);
        }
    }

    /// An attempt to open the link may have been lost with the server's host. If the server has since replied to a
    /// ping, its round trip shows how long an attempt needs.
    fn compute_timeout(&self, ping_link: &Link) -> Duration {
        if self.local_address.is_some() {
            PROBE_TIMEOUT
        } else if self.unanswered_since.is_some_and(|since| ping_link.last_reply_at() > since) {
            OPEN_TIMEOUT.min(PROBE_TIMEOUT + ping_link.round_trip_time() * OPEN_ROUND_TRIPS)
        } else {
            OPEN_TIMEOUT
        }
    }

    fn disconnect(&mut self, reconnect_at: Time) {
        *self = ControlLink { reconnect_at, closed_at: self.closed_at, ..ControlLink::default() };
    }

    fn poll_probe(&mut self, cx: &mut Context, link_id: LinkId, period: Duration) {
        if !self.is_probe_expedited && !cx.poll_deadline(self.last_probe_at + period) {
            return;
        }
        self.last_probe_id += 1;
        self.last_probe_at = cx.now();
        if std::mem::take(&mut self.is_probe_expedited) {
            self.min_current_probe_id = self.last_probe_id;
        }
        self.unanswered_since.get_or_insert(cx.now());
        cx.actions.push_back(Action::SendMessage(link_id, Message::Probe(self.last_probe_id)));
        cx.clock.arm_timer(cx.now() + period);
    }
}

/// The links of one group that the shell has been told to open, and not yet to close.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(in crate::monitor) struct ControlLinks {
    link_ids: BTreeSet<LinkId>,
}

impl ControlLinks {
    /// Opens, probes and closes links, and sends what each server has not been sent yet.
    pub fn advance(&mut self, cx: &mut Context, topology: &mut Topology, failover: &Failover) {
        let is_protected = topology.is_protected();
        let ping_period = topology.options.down_after / 10;
        let is_master_late = is_protected && topology.master().link.poll_timeout(cx, ping_period);
        for address in Vec::from_iter(topology.servers.keys().cloned()) {
            let Some(server) = topology.servers.get_mut(&address) else { continue };
            let control = &mut server.control;
            let timeout = control.compute_timeout(&server.link);
            if control.unanswered_since.is_some_and(|since| cx.poll_deadline(since + timeout)) {
                control.disconnect(cx.now());
            }
            let is_kvd = server.info.latest().map_or(is_protected, |info| info.supports_protection);
            if let Some(link_id) = control.open_link_id() {
                let is_urgent = is_master_late && address == topology.master_address;
                control.poll_probe(
                    cx,
                    link_id,
                    if is_urgent { ping_period.min(PROBE_PERIOD) } else { PROBE_PERIOD },
                );
                send_voter_messages(cx, topology, failover, &address, link_id);
            } else if control.id.is_none()
                && is_kvd
                && cx.dns_cache.get_socket_address(&address).is_some()
                && cx.poll_deadline(control.reconnect_at)
            {
                cx.last_link_id += 1;
                control.id = Some(cx.last_link_id);
                control.unanswered_since = Some(cx.now());
                self.link_ids.insert(cx.last_link_id);
                cx.actions.push_back(Action::OpenLink {
                    group: topology.name.clone(),
                    link: cx.last_link_id,
                    address,
                });
                cx.clock.arm_timer(cx.now() + OPEN_TIMEOUT);
            }
        }
        // Several components remove servers, so the links of those are closed here.
        let unused_ids =
            self.link_ids.extract_if(.., |link_id| find_link_owner(topology, *link_id).is_none());
        cx.actions.extend(unused_ids.map(Action::CloseLink));
    }

    /// Tells each server that this voter no longer monitors the group, and closes the links.
    pub fn resign(&self, cx: &mut Context) {
        for link_id in &self.link_ids {
            cx.actions
                .extend([Action::SendMessage(*link_id, Message::VoterResigned), Action::CloseLink(*link_id)]);
        }
    }
}

/// Returns the address of the server that has the link `link_id`.
pub(in crate::monitor) fn find_link_owner(topology: &Topology, link_id: LinkId) -> Option<&Endpoint> {
    topology.servers.iter().find(|(_, server)| server.control.id == Some(link_id)).map(|(address, _)| address)
}

/// Handles the opening or the end of the link to the server at `address`.
pub(in crate::monitor) fn handle_link_event(
    cx: &mut Context,
    topology: &mut Topology,
    address: &Endpoint,
    event: ControlEvent,
) {
    let is_master = *address == topology.master_address;
    let is_failed_master = is_master && topology.has_master_failed();
    let Some(server) = topology.servers.get_mut(address) else { return };
    let control = &mut server.control;
    match event {
        ControlEvent::Opened(local_address) => {
            // A configuration may list an earlier sentinel at this one's address.
            if topology.peers.remove(&local_address).is_some() {
                cx.mark_dirty();
            }
            control.local_address = Some(local_address);
            control.opened_at = cx.now();
            control.unanswered_since = Some(cx.now());
            // The server may have just restarted, so the other requests need not wait for their next retry.
            server.link.expedite_ping();
            set_diagnostic(cx, topology, address, DiagnosticKind::ControlLink, None);
        }
        ControlEvent::ConnectionRefused => {
            control.disconnect(cx.now() + RECONNECT_DELAY);
            control.is_connection_refused = true;
        }
        ControlEvent::Closed if control.local_address.is_some() => {
            // After a suspension of this process, the master may have closed the link as idle, and kept committing.
            if let Some(status) = control.status().filter(|_| is_master && !cx.is_tilted()) {
                topology.voter.handle_master_link_closed(status);
            }
            control.disconnect(cx.now());
            control.closed_at = Some(cx.now());
            control.is_connection_refused = is_failed_master;
        }
        ControlEvent::Closed => {
            let delay =
                control.closed_at.map_or(RECONNECT_DELAY, |closed_at| cx.now().duration_since(closed_at) / 2);
            control.disconnect(cx.now() + delay.clamp(MIN_RECONNECT_DELAY, RECONNECT_DELAY));
        }
        ControlEvent::Denied(error) => {
            control.disconnect(cx.now() + DENIED_RECONNECT_DELAY);
            // The ping reports a failed login.
            let is_login_error = error.starts_with("NOAUTH") || error.starts_with("WRONGPASS");
            let diagnostic =
                (!is_login_error).then_some(Diagnostic::CommandRejected { command: "GROUP LINK", error });
            set_diagnostic(cx, topology, address, DiagnosticKind::ControlLink, diagnostic);
        }
        ControlEvent::Received(_) => {}
    }
}

/// Stores the `status` that the server at `address` has sent.
pub(in crate::monitor) fn record_status(
    cx: &mut Context,
    topology: &mut Topology,
    address: &Endpoint,
    status: Box<NodeStatus>,
) {
    let diagnostic = status.ineligible_reason.clone().map(Diagnostic::Ineligible);
    set_diagnostic(cx, topology, address, DiagnosticKind::Ineligible, diagnostic);
    let is_master =
        topology.configuration().is_some_and(|configuration| configuration.master.run_id == status.run_id);
    let Some(server) = topology.servers.get_mut(address) else { return };
    // A master that is busy with a long command replies to no ping, but has not failed.
    if is_master && !status.is_hung {
        server.link.restart_timeout(cx.now());
    }
    let is_info_unchanged = server.control.status().is_some_and(|previous| {
        previous.replicas == status.replicas
            && previous.master_term == status.master_term
            && previous.protection.state == status.protection.state
    });
    if !is_info_unchanged {
        server.info.invalidate();
    }
    server.control.status = Some(status);
    server.control.unanswered_since = None;
    server.control.is_connection_refused = false;
}

/// Sends the server at `address` the configuration, this sentinel's view and any Paxos response that it lacks.
pub(in crate::monitor) fn send_voter_messages(
    cx: &mut Context,
    topology: &mut Topology,
    failover: &Failover,
    address: &Endpoint,
    link_id: LinkId,
) {
    let Some(view) = build_sentinel_view(cx, topology, failover, address) else { return };
    let Some(control) = topology.servers.get_mut(address).map(|server| &mut server.control) else { return };
    let messages =
        control.voter_link.collect_messages(&topology.voter, control.status.as_deref(), view, &cx.revisions);
    cx.actions.extend(messages.into_iter().map(|message| Action::SendMessage(link_id, message)));
}

fn build_sentinel_view(
    cx: &mut Context,
    topology: &Topology,
    failover: &Failover,
    address: &Endpoint,
) -> Option<SentinelView> {
    let voter = &topology.voter;
    let control = &topology.servers.get(address)?.control;
    let membership = classify_server(cx, topology, failover, address);
    let peers = topology.peers.iter().filter(|_| membership == MembershipStatus::BootstrapMaster);
    let status_while_blocked = control.status().filter(|_| failover.obstacle().is_some());
    Some(SentinelView {
        voter: VoterInfo {
            acceptor_id: voter.state().acceptor_id?,
            sentinel_id: cx.id,
            addr: control.local_address.clone()?,
        },
        server_addr: cx.dns_cache.get_announced_address(address),
        membership,
        quorum: topology.options.quorum,
        config_epoch: topology.config_epoch,
        other_sentinels: peers.map(|(address, peer)| (peer.id, address.clone())).collect(),
        removed_acceptor_ids: voter.removed_acceptor_ids().to_vec(),
        commit_point: control.status().and_then(|status| voter.get_commit_point_for(status)),
        undecided_base_version: status_while_blocked
            .and_then(|status| voter.find_undecided_base_version(status)),
        connectivity_query: get_connectivity_query(topology),
        reachable_replicas: list_reachable_replicas(topology, failover, address),
        down_term: None,
    })
}
