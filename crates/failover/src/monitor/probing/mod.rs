//! Sends the periodic `PING`, `INFO` and hello to each node, and records the replies.

mod diagnostics;
mod info_cache;
mod link;
mod replication_check;
mod writability;

use std::time::Duration;

pub(super) use self::diagnostics::{
    DiagnosticKind, Diagnostics, handle_subscription, record_acl_error, set_diagnostic,
};
pub(super) use self::info_cache::InfoCache;
pub(super) use self::link::Link;
pub(super) use self::replication_check::{ReplicationCheck, check_replication, handle_master_auth_reply};
pub(super) use self::writability::{
    Writability, find_write_blocker, is_responsive, poll_min_replicas, track_disk_failure,
};
use super::context::Context;
use super::topology::{NodeKind, Topology};
use super::{Call, HelloPayload, Reply, Request};
use crate::time::ms;
use crate::{CallError, Endpoint, NodeEvent};

const MIN_PING_PERIOD: Duration = ms(10);
/// The periods just after a change of master. They grow to those of [`Timing`](crate::Timing).
const MIN_INFO_PERIOD: Duration = ms(50);
const MIN_HELLO_PERIOD: Duration = ms(200);
/// The `INFO` period for the target of a switchover, while writes are paused.
const CATCH_UP_INFO_PERIOD: Duration = ms(5);
/// How late a ping may be sent, and still count as having followed the previous reply without a gap.
const PING_TOLERANCE: Duration = ms(50);
/// The servers of a protected group reconnect to each other within this time after a change of master. Probes would
/// compete with that for the CPU, and the control links report every status meanwhile.
const PROBE_DELAY_AFTER_SWITCH: Duration = ms(25);

/// Sends each periodic request whose period has elapsed.
pub(super) fn send_probes(cx: &mut Context, topology: &mut Topology, catch_up_target: Option<&Endpoint>) {
    if topology.is_protected() && !cx.poll_deadline(topology.master_since + PROBE_DELAY_AFTER_SWITCH) {
        return;
    }
    let mut requests = Vec::new();
    for (address, server) in &mut topology.servers {
        let period = if catch_up_target == Some(address) {
            CATCH_UP_INFO_PERIOD
        } else {
            server.info.timer.compute_backoff(topology.master_since, MIN_INFO_PERIOD, cx.timing.info_period)
        };
        if server.link.is_open() && server.info.timer.try_start(cx, period) {
            requests.push((NodeKind::Server, address.clone(), Request::Info));
        }
    }

    let is_protected = topology.is_protected();
    let down_after = topology.options.down_after;
    let fast_period = (down_after / 10).max(MIN_PING_PERIOD).min(cx.timing.max_ping_period);
    // Once the master is late, a failover may need to know which other nodes have failed.
    let is_master_late =
        topology.master().link.unanswered_since.is_some_and(|since| cx.now() >= since + fast_period);
    let default_period =
        if is_master_late { fast_period } else { down_after.clamp(fast_period, cx.timing.max_ping_period) };
    let peers =
        topology.peers.iter_mut().map(|(address, peer)| (NodeKind::Sentinel, address, &mut peer.link));
    let servers =
        topology.servers.iter_mut().map(|(address, server)| (NodeKind::Server, address, &mut server.link));
    for (kind, address, link) in peers.chain(servers) {
        let hello_period =
            link.hello_timer.compute_backoff(topology.master_since, MIN_HELLO_PERIOD, cx.timing.hello_period);
        if link.is_open() && !link.diagnostics.is_foreign() && link.hello_timer.try_start(cx, hello_period) {
            link.hello_pending_since.get_or_insert(cx.now());
            let payload =
                HelloPayload::new(cx, &topology.name, &topology.master_address, topology.config_epoch);
            requests.push((kind, address.clone(), Request::Hello(payload)));
        }
        let was_unanswered = link.unanswered_since.is_some();
        if link.try_start_ping(
            cx,
            if *address == topology.master_address { fast_period } else { default_period },
        ) {
            // The timeout runs from the last reply, so that the ping period does not lengthen an outage.
            if is_protected && !was_unanswered && cx.now() < link.last_reply_at + fast_period + PING_TOLERANCE
            {
                link.unanswered_since = Some(cx.now().min(link.last_reply_at + PING_TOLERANCE));
            }
            requests.push((kind, address.clone(), Request::Ping));
        }
        // Sets the deadline for a ping that was just started.
        link.poll_timeout(cx, down_after);
    }
    for (kind, address, request) in requests {
        topology.send_request(cx, kind, address, request);
    }
}

pub(super) fn handle_ping_reply(
    cx: &mut Context,
    topology: &mut Topology,
    call: &Call,
    error: Option<CallError>,
) {
    let kind = NodeKind::from_call(call);
    let Some(link) = topology.get_link_mut(kind, &call.address) else { return };
    let was_open = link.is_open();
    let had_login_error = link.login_error().is_some();
    link.finish_ping(cx.now(), error);
    let has_reopened = link.is_open() && !was_open;
    if has_reopened {
        link.hello_pending_since = None;
        link.expedite_hello();
    }
    let event = match (had_login_error, link.login_error()) {
        (false, Some(error)) => Some(NodeEvent::LoginRefused(error.into())),
        (true, None) => Some(NodeEvent::LoginAccepted),
        _ => None,
    };
    if let Some(event) = event {
        topology.publish_for_node(cx, kind, &call.address, event);
    }
    if has_reopened && let Some(server) = topology.servers.get_mut(&call.address) {
        server.info.invalidate();
    }
}

pub(super) fn handle_hello_reply(cx: &Context, topology: &mut Topology, call: &Call) {
    if let Some(link) = topology.get_link_mut(NodeKind::from_call(call), &call.address) {
        link.hello_timer.finish();
        link.hello_pending_since.take_if(|_| cx.now() < call.sent_at + call.timeout);
    }
}

/// Returns the replicas that the reply lists, if it is the master's.
pub(super) fn handle_info_reply(
    cx: &mut Context,
    topology: &mut Topology,
    address: &Endpoint,
    reply: Option<Reply>,
) -> Vec<Endpoint> {
    // In a protected group, the process at the master's address may not be the master.
    let is_unverified =
        topology.has_master_failed() || topology.is_protected() && topology.get_status(address).is_none();
    let Some(server) = topology.servers.get_mut(address) else { return Vec::new() };
    let Some(Reply::Info(info)) = reply else {
        server.info.fail_request();
        return Vec::new();
    };
    let is_master = info.upstream.is_none();
    let is_expected_master = *address == topology.master_address;
    // A kvd that waits for its role reports the master port 0.
    if let Some(upstream) = info.upstream.as_ref().filter(|upstream| upstream.master.port != 0) {
        cx.resolve_host(&upstream.master);
    }
    let mut replicas = Vec::new();
    if is_master && is_expected_master && !is_unverified {
        replicas.clone_from(&info.replicas);
        if topology.master_replication_id.as_ref() != Some(&info.replication_id) {
            topology.master_replication_id = Some(info.replication_id.clone());
            cx.mark_dirty();
        }
    }
    server.writability.read_info(&info);
    let changes = server.info.finish_request(cx.now(), *info, is_expected_master);
    if changes.has_rebooted {
        server.writability.handle_reboot();
        server.replication_check.handle_reboot();
        topology.publish_for_server(cx, address, NodeEvent::Rebooted);
    }
    if changes.has_new_role {
        let event = NodeEvent::RoleChanged { is_master, is_expected: is_master == is_expected_master };
        topology.publish_for_server(cx, address, event);
    }
    replicas
}

/// The server may have exited, restarted or changed its role, so it is probed at once.
pub(super) fn handle_link_lost(topology: &mut Topology, address: &Endpoint) {
    if let Some(server) = topology.servers.get_mut(address).filter(|server| server.link.is_open()) {
        server.link.expedite_ping();
        server.info.invalidate();
    }
}
