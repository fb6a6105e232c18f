//! The shards that this node monitors: its own, and those whose master has selected it as a voter.

mod failover;
mod link;
mod selection;
mod shard;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use kvd_failover::node::ShardRequest;
use kvd_failover::{LinkId, Message, Obstacle, Time, VoterState};

pub(crate) use self::selection::VoterSelection;
use self::shard::ShardMonitor;
use crate::context::Context;
use crate::request::REQUEST_TIMEOUT;
use crate::{Action, FailoverMode, LogEvent, NodeId, RequestError, RequestId, ShardId, ms};

/// A master may be about to make a voter of a monitor that it no longer selects.
const UNUSED_MONITOR_TTL: Duration = ms(2000);
/// A report that the node has refuted is repeated after this time.
const REPORT_INTERVAL: Duration = ms(1000);
/// After a stall of this process, a link may have been closed as idle for this long.
const STALL_RECOVERY_TIME: Duration = ms(1000);

/// How a voter link has ended.
pub(crate) enum LinkEnd {
    Closed,
    Refused,
    Denied,
}

#[derive(Debug, Default)]
pub(crate) struct Monitors {
    by_shard: BTreeMap<ShardId, ShardMonitor>,
    reported_at: Time,
    stalled_at: Option<Time>,
    /// A pending `CLUSTER FAILOVER`, and when it arrived.
    failover_request: Option<(RequestId, Time)>,
}

impl Monitors {
    pub fn restore(cx: &mut Context, voters: BTreeMap<ShardId, VoterState>) -> Self {
        let monitors = voters.into_iter().map(|(id, state)| (id, ShardMonitor::start(cx, id, state)));
        let mut monitors = Monitors { by_shard: monitors.collect(), ..Monitors::default() };
        monitors.by_shard.values_mut().for_each(|monitor| monitor.update_from_topology(cx));
        monitors
    }

    pub fn export_voters(&self) -> BTreeMap<ShardId, VoterState> {
        self.by_shard.iter().map(|(id, monitor)| (*id, monitor.voter.export_state())).collect()
    }

    /// Discards every voter, because this node has a new identity.
    pub fn reset(&mut self, cx: &mut Context) {
        std::mem::take(&mut self.by_shard).into_values().for_each(|mut monitor| monitor.close_links(cx));
    }

    pub fn get_obstacle(&self, id: ShardId) -> Option<&Obstacle> {
        self.by_shard.get(&id)?.obstacle()
    }

    /// Whether a shard that could replace this node has it as a voter.
    pub fn is_voter(&self) -> bool {
        let is_needed = |monitor: &ShardMonitor| {
            monitor.voter.is_in_configuration() && monitor.iter_statuses().next().is_some()
        };
        self.by_shard.values().any(is_needed)
    }

    pub fn is_promoting(&self) -> bool {
        self.failover_request.is_some()
    }

    pub fn extend_timeouts(&mut self, now: Time, stall: Duration) {
        self.stalled_at = Some(now);
        self.by_shard.values_mut().for_each(|monitor| monitor.extend_timeouts(stall));
    }

    /// Makes every monitor's rules run, after a change to something that they all read.
    pub fn invalidate(&mut self) {
        self.by_shard.values_mut().for_each(|monitor| monitor.deadline = Time::ZERO);
    }

    /// The caller may change the monitor.
    fn find_link(&mut self, id: LinkId) -> Option<(NodeId, &mut ShardMonitor)> {
        let (node_id, monitor) =
            self.by_shard.values_mut().find_map(|monitor| Some((monitor.find_link_owner(id)?, monitor)))?;
        monitor.deadline = Time::ZERO;
        Some((node_id, monitor))
    }

    pub fn handle_opened(&mut self, now: Time, id: LinkId) {
        if let Some((node_id, monitor)) = self.find_link(id) {
            monitor.servers.entry(node_id).and_modify(|server| server.handle_opened(now));
        }
    }

    pub fn handle_link_end(&mut self, now: Time, id: LinkId, end: LinkEnd) {
        let is_reliable = self.stalled_at.is_none_or(|stalled_at| now >= stalled_at + STALL_RECOVERY_TIME);
        let Some((node_id, monitor)) = self.find_link(id) else { return };
        monitor.handle_closed(now, node_id, is_reliable);
        monitor.servers.entry(node_id).and_modify(|server| match end {
            LinkEnd::Closed => {}
            LinkEnd::Refused => server.is_refused = true,
            LinkEnd::Denied => server.handle_denied(now),
        });
    }

    pub fn handle_message(&mut self, cx: &mut Context, id: LinkId, message: Message) {
        if let Some((node_id, monitor)) = self.find_link(id) {
            monitor.handle_message(cx, node_id, message);
        }
    }

    /// Starts the monitors that these shards need, and updates those that exist.
    pub fn handle_changes(&mut self, cx: &mut Context, shard_ids: &BTreeSet<ShardId>) {
        for &id in shard_ids {
            if !self.by_shard.contains_key(&id) && is_selected(cx, id) {
                self.by_shard.insert(id, ShardMonitor::start(cx, id, VoterState::default()));
            }
            self.by_shard.entry(id).and_modify(|monitor| monitor.update_from_topology(cx));
        }
    }

    /// `is_topology_current` is false while nodes.conf is all that this process knows.
    pub fn advance(&mut self, cx: &mut Context, is_topology_current: bool) {
        self.by_shard.retain(|id, monitor| {
            if !cx.clock.poll_deadline(monitor.deadline) {
                return true;
            }
            let other_deadline = std::mem::replace(&mut cx.clock.next_deadline, Time::MAX);
            let is_used = !is_topology_current
                || monitor.voter.is_in_configuration() && !monitor.servers.is_empty()
                || is_selected(cx, *id);
            monitor.unused_since = (!is_used).then(|| monitor.unused_since.unwrap_or(cx.now()));
            let is_expired =
                monitor.unused_since.is_some_and(|since| cx.clock.poll_deadline(since + UNUSED_MONITOR_TTL));
            if is_expired {
                monitor.close_links(cx);
                cx.state_revisions.mark_dirty();
            } else {
                monitor.advance(cx);
            }
            monitor.deadline = cx.clock.next_deadline;
            cx.clock.arm_timer(other_deadline);
            !is_expired
        });
        self.advance_failover_request(cx);
    }

    /// `unreachable_ids` count only for the nodes that it does not monitor.
    pub fn publish_verdicts(&mut self, cx: &mut Context, unreachable_ids: impl Iterator<Item = NodeId>) {
        let is_monitored =
            |id: &NodeId| self.by_shard.values().any(|monitor| monitor.servers.contains_key(id));
        let servers = self.by_shard.values().flat_map(|monitor| &monitor.servers);
        let down_ids = servers.filter(|(id, server)| server.is_down && **id != cx.node_id).map(|(id, _)| *id);
        let down_ids = down_ids.chain(unreachable_ids.filter(|id| !is_monitored(id)));
        let down_nodes = down_ids.filter_map(|id| cx.topology.get_node(id));
        let reports = Vec::from_iter(down_nodes.map(|node| (node.id, node.version.sequence)));
        if reports == cx.own_record().down_reports || cx.is_removed() {
            return;
        }
        let collect_ids = |reports: &[(NodeId, u64)]| BTreeSet::from_iter(reports.iter().map(|(id, _)| *id));
        let (previous_ids, ids) = (collect_ids(&cx.own_record().down_reports), collect_ids(&reports));
        if previous_ids == ids && !cx.clock.poll_deadline(self.reported_at + REPORT_INTERVAL) {
            return;
        }
        self.reported_at = cx.now();
        cx.update_own_record(|record| record.down_reports = reports);
        for &id in ids.symmetric_difference(&previous_ids).filter(|id| is_monitored(id)) {
            let Some(address) = cx.topology.get_node(id).map(|node| node.address.to_client_endpoint()) else {
                continue;
            };
            cx.log(if ids.contains(&id) {
                LogEvent::NodeDown(id, address)
            } else {
                LogEvent::NodeUp(id, address)
            });
        }
    }

    pub fn request_failover(
        &mut self,
        cx: &mut Context,
        id: RequestId,
        mode: FailoverMode,
    ) -> Result<(), RequestError> {
        let is_master = cx.master_configuration().is_some();
        let monitor = self.by_shard.get_mut(&cx.shard_id()).ok_or(RequestError::NodeRemoved(cx.node_id))?;
        monitor.failover.manual_abort_reason = None;
        monitor.deadline = Time::ZERO;
        match mode {
            _ if is_master && (mode != FailoverMode::Takeover || cx.status.can_commit) => {
                return Err(RequestError::NotReplica);
            }
            FailoverMode::Switchover if !cx.status.has_live_master || monitor.master_down_since.is_some() => {
                return Err(RequestError::MasterDown);
            }
            FailoverMode::Switchover => {
                cx.actions.push_back(Action::UpdateNode(ShardRequest::RequestPromotion))
            }
            FailoverMode::Force | FailoverMode::Takeover => {
                monitor.start_manual_failover(cx, mode == FailoverMode::Takeover)
            }
        }
        if let Some((previous_id, _)) = self.failover_request.replace((id, cx.now())) {
            cx.respond(previous_id, Err(RequestError::Superseded));
        }
        Ok(())
    }

    fn advance_failover_request(&mut self, cx: &mut Context) {
        let Some((id, started_at)) = self.failover_request else { return };
        let monitor = self.by_shard.get_mut(&cx.shard_id());
        let result = match monitor.and_then(|monitor| monitor.failover.manual_abort_reason.take()) {
            _ if cx.master_configuration().is_some() && cx.status.can_commit => Ok(()),
            Some(reason) => Err(RequestError::FailoverAborted(reason.into())),
            None if cx.clock.poll_deadline(started_at + REQUEST_TIMEOUT) => {
                Err(RequestError::TimedOut("this node has not become master"))
            }
            None => return,
        };
        self.failover_request = None;
        cx.respond(id, result);
    }
}

/// Whether this node is to monitor the shard `id`, according to the topology.
fn is_selected(cx: &Context, id: ShardId) -> bool {
    let is_voter = cx.topology.get_configuration(id).is_some_and(|configuration| {
        configuration.voters.iter().any(|voter| voter.sentinel_id == cx.node_id.into())
    });
    let is_requested =
        || cx.topology.find_master(id).is_some_and(|master| master.voter_ids.contains(&cx.node_id));
    !cx.is_removed() && (id == cx.shard_id() || is_voter || is_requested())
}
