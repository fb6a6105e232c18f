//! Failure detection: a node is down for this sentinel (SDOWN), and the master for a quorum (ODOWN).

use std::time::Duration;

use super::context::Context;
use super::probing::track_disk_failure;
use super::request_timer::RequestTimer;
use super::topology::{NodeKind, Topology};
use super::{Call, MasterDownRequest, MasterDownResponse, Reply, Request, Vote};
use crate::time::ms;
use crate::{Endpoint, Epoch, NodeEvent, Time};

/// A master that reports the replica role gets two hello periods for the announcement of its successor.
const WRONG_ROLE_GRACE_PERIOD: Duration = ms(4000);
/// How long another sentinel's report that the master is down counts towards the quorum.
const DOWN_REPORT_TTL: Duration = ms(2500);
/// The other sentinels detect a failure at about the same time, so the first retries are fast.
const MIN_ASK_PERIOD: Duration = ms(5);

/// The exchange of `SENTINEL IS-MASTER-DOWN-BY-ADDR` with one other sentinel.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct MasterDownPoll {
    timer: RequestTimer,
    /// When the last request was sent, if the response was that the master is down.
    reported_down_at: Option<Time>,
    vote: Vote,
}

impl MasterDownPoll {
    pub fn reports_master_down(&self) -> bool {
        self.reported_down_at.is_some()
    }

    /// The latest vote that the sentinel has reported.
    pub fn vote(&self) -> &Vote {
        &self.vote
    }

    pub fn expedite(&mut self) {
        self.timer.expedite();
    }

    pub fn discard_report(&mut self) {
        self.reported_down_at = None;
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct FailureDetector {
    odown_since: Option<Time>,
    /// The master that was sent `SCRIPT KILL` for its current `BUSY` state.
    script_killed_on: Option<Endpoint>,
}

impl FailureDetector {
    /// Since when a quorum has found the master down.
    pub fn odown_since(&self) -> Option<Time> {
        self.odown_since
    }

    pub fn handle_master_switch(&mut self) {
        self.odown_since = None;
    }

    pub fn update_odown(&mut self, cx: &mut Context, topology: &mut Topology) {
        let sdown_since = topology.master().link.down_since;
        let mut sentinel_count = usize::from(sdown_since.is_some());
        for poll in topology.peers.values_mut().map(|peer| &mut peer.master_down_poll) {
            poll.reported_down_at.take_if(|sent_at| {
                sdown_since.is_none_or(|since| *sent_at < since)
                    || cx.poll_deadline(*sent_at + DOWN_REPORT_TTL)
            });
            sentinel_count += usize::from(poll.reports_master_down());
        }
        let quorum = topology.options.quorum;
        let is_odown = sdown_since.is_some() && sentinel_count >= quorum;
        if is_odown && self.odown_since.is_none() {
            self.odown_since = Some(cx.now());
            topology.publish(cx, NodeEvent::OdownEntered { sentinel_count, quorum });
        } else if !is_odown && self.odown_since.take().is_some() {
            topology.publish(cx, NodeEvent::OdownExited);
        }
    }

    /// Sends `SCRIPT KILL` once to a master that is down with `BUSY`. That ends a script that has not written.
    pub fn kill_blocking_script(&mut self, cx: &mut Context, topology: &mut Topology) {
        let is_busy = topology.master().link.ping_error().is_some_and(|error| error.starts_with("BUSY"));
        if !is_busy || !topology.is_master_down() {
            self.script_killed_on = None;
        } else if self.script_killed_on.as_ref() != Some(&topology.master_address) {
            self.script_killed_on = Some(topology.master_address.clone());
            topology.master_mut().link.expedite_ping();
            topology.send_request(cx, NodeKind::Server, topology.master_address.clone(), Request::KillScript);
        }
    }
}

/// Determines for each node whether this sentinel finds it down.
pub(super) fn update_sdown(cx: &mut Context, topology: &mut Topology) {
    let down_after = topology.options.down_after;
    let disk_failure_since =
        track_disk_failure(cx.now(), topology).filter(|since| cx.poll_deadline(*since + down_after));
    let master = topology.master();
    let wrong_role_since = Some(master.info.role_since().max(topology.master_since)).filter(|since| {
        master.info.upstream().is_some()
            && master.link.login_error().is_none()
            && cx.poll_deadline(*since + down_after + WRONG_ROLE_GRACE_PERIOD)
    });
    let reboot = master.info.rebooted_at().zip(topology.options.reboot_down_after);
    let is_master_faulty = wrong_role_since.is_some()
        || disk_failure_since.is_some()
        || topology.has_master_failed()
        || reboot.is_some_and(|(rebooted_at, timeout)| cx.poll_deadline(rebooted_at + timeout));
    let failing_since =
        [master.link.unanswered_since(), disk_failure_since, wrong_role_since].into_iter().flatten().min();
    let detection_time = cx.now().duration_since(failing_since.unwrap_or(cx.now()));

    let is_protected = topology.is_protected();
    let options = topology.options;
    let servers = topology.servers.iter_mut().map(|(address, server)| {
        let is_master = *address == topology.master_address;
        // A command that has exceeded `busy-reply-threshold` may still complete.
        let timeout = if is_master && server.control.status().is_some_and(|status| status.is_hung) {
            options.extended_down_after
        } else {
            server.link.compute_down_after(&options)
        };
        let is_faulty = is_protected && server.control.is_connection_refused()
            || server.link.diagnostics.is_foreign()
            || is_master && is_master_faulty;
        (NodeKind::Server, address, timeout, &mut server.link, is_faulty)
    });
    let peers = topology.peers.iter_mut().map(|(address, peer)| {
        (NodeKind::Sentinel, address, peer.link.compute_down_after(&options), &mut peer.link, false)
    });
    let mut changes = Vec::new();
    for (kind, address, timeout, link, is_faulty) in servers.chain(peers) {
        let is_down = link.poll_timeout(cx, timeout) || is_faulty;
        if is_down != link.down_since.is_some() && !(is_down && cx.is_tilted()) {
            link.down_since = is_down.then_some(cx.now());
            changes.push((kind, address.clone(), is_down));
        }
    }
    for (kind, address, is_down) in changes {
        let event = if is_down { NodeEvent::SdownEntered } else { NodeEvent::SdownExited };
        topology.publish_for_node(cx, kind, &address, event);
        if is_down
            && kind == NodeKind::Server
            && address == topology.master_address
            && let Some(history) = cx.histories.get_mut(&topology.name)
        {
            history.set_detection_time(detection_time);
        }
    }
}

/// Asks the other sentinels whether the master is down. `candidacy` is the epoch and start of this
/// sentinel's election, for which the request then also asks for a vote.
pub(super) fn poll_peers(cx: &mut Context, topology: &mut Topology, candidacy: Option<(Epoch, Time)>) {
    let Some(started_at) = candidacy.map(|(_, started_at)| started_at).or(topology.master().link.down_since)
    else {
        return;
    };
    let request = MasterDownRequest {
        master: cx.dns_cache.get_announced_address(&topology.master_address),
        epoch: candidacy.map_or(cx.current_epoch, |(epoch, _)| epoch),
        candidate: candidacy.map(|_| cx.id),
    };
    let mut addresses = Vec::new();
    for (address, peer) in topology.peers.iter_mut().filter(|(_, peer)| peer.link.is_open()) {
        let timer = &mut peer.master_down_poll.timer;
        let period = timer.compute_backoff(started_at, MIN_ASK_PERIOD, cx.timing.max_ask_period);
        if timer.try_start(cx, period) {
            addresses.push(address.clone());
        }
    }
    for address in addresses {
        topology.send_request(cx, NodeKind::Sentinel, address, Request::IsMasterDown(request.clone()));
    }
}

pub(super) fn handle_master_down_reply(
    cx: &mut Context,
    topology: &mut Topology,
    call: &Call,
    request: &MasterDownRequest,
    reply: Option<Reply>,
) {
    let Some(poll) = topology.peers.get_mut(&call.address).map(|peer| &mut peer.master_down_poll) else {
        return;
    };
    poll.timer.finish();
    let Some(Reply::MasterDown(MasterDownResponse { is_down, vote })) = reply else { return };
    if cx.is_same_endpoint(&request.master, &topology.master_address) {
        poll.reported_down_at = is_down.then_some(call.sent_at);
        if vote.epoch > poll.vote.epoch {
            cx.raise_epoch(vote.epoch.min(cx.compute_max_valid_epoch()));
            poll.vote = vote;
        }
    }
}
