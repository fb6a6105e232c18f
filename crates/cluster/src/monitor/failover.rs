//! Decides when a monitor runs its coordinator.
//!
//! There is no election, since two coordinators at once lose no write. The servers' statuses list the voters that
//! find the master down. Once those are a majority, the first of them acts at once, and the others in turn.

use std::time::Duration;

use kvd_failover::coordinator::{Coordinator, CoordinatorAction, GroupView, MasterView, QuorumStatus};
use kvd_failover::voter::Voter;
use kvd_failover::{AbortReason, DnsCache, Endpoint, FailoverRequest, Obstacle, Rejection, Time};

use super::shard::ShardMonitor;
use crate::context::Context;
use crate::{Action, LogEvent, ms};

/// The delay from one voter to the next, which is longer than a normal failover.
const TURN_DELAY: Duration = ms(150);
const RETRY_DELAY: Duration = ms(50);
/// After every member has lost writes: how long to wait for the shard's other servers.
const NON_MEMBER_TIMEOUT: Duration = ms(60_000);

#[derive(Debug, Default)]
pub(super) struct Failover {
    coordinator: Coordinator,
    is_running: bool,
    /// Since when a majority of the voters has found the master down.
    quorum_since: Option<Time>,
    aborted_at: Option<Time>,
    /// How many attempts have timed out.
    timeout_count: u32,
    /// Set while an operator's attempt runs: whether it may lose writes.
    manual_is_forced: Option<bool>,
    /// Why the last of those has failed.
    pub manual_abort_reason: Option<AbortReason>,
}

impl Failover {
    pub fn obstacle(&self) -> Option<&Obstacle> {
        self.coordinator.obstacle()
    }

    pub fn reset(&mut self) {
        *self = Failover::default();
    }

    pub fn handle_rejection(&mut self, cx: &Context, voter: &Voter, sender: &Endpoint, rejection: Rejection) {
        if let Some(reason) =
            self.coordinator.handle_rejection(cx.now(), voter.configuration(), sender, rejection)
        {
            self.handle_abort(cx.now(), reason);
        }
    }

    fn handle_abort(&mut self, now: Time, reason: AbortReason) {
        self.is_running = false;
        self.aborted_at = Some(now);
        self.timeout_count += u32::from(reason == AbortReason::PromotionTimeout);
        self.manual_abort_reason = self.manual_is_forced.take().map(|_| reason);
    }
}

impl ShardMonitor {
    /// Promotes this node's own server, without the master's help.
    pub fn start_manual_failover(&mut self, cx: &Context, is_forced: bool) {
        let target = self.servers.get(&cx.node_id).map(|server| server.address.clone());
        self.start_attempt(cx.now(), Some(FailoverRequest { is_forced, target }));
        self.failover.manual_is_forced = Some(is_forced);
        self.failover.manual_abort_reason = None;
    }

    fn start_attempt(&mut self, now: Time, request: Option<FailoverRequest>) {
        self.failover.coordinator.start(now, 0, request);
        self.failover.is_running = true;
        self.servers.values_mut().for_each(|server| server.invalidate_status());
    }

    /// This voter's position among those that find the master down, if they are a majority.
    fn find_turn(&self, cx: &Context) -> Option<u32> {
        let majority_size = self.voter.configuration()?.majority_size();
        let verdicts =
            self.iter_statuses().map(|status| &status.down_verdicts).max_by_key(|ids| ids.len())?;
        let index = verdicts.iter().position(|id| *id == cx.node_id.into()).unwrap_or(verdicts.len());
        (self.master_down_since.is_some() && verdicts.len() >= majority_size).then_some(index as u32)
    }

    pub(super) fn advance_failover(&mut self, cx: &mut Context) {
        let now = cx.now();
        let turn = self.find_turn(cx);
        let failover = &mut self.failover;
        let is_manual = failover.manual_is_forced.is_some();
        if self.master_down_since.is_none() && !is_manual {
            return failover.reset_automatic_state();
        }
        failover.quorum_since = turn.map(|_| failover.quorum_since.unwrap_or(now));
        if let (Some(turn), Some(quorum_since), false) = (turn, failover.quorum_since, failover.is_running) {
            let ready_at = failover.aborted_at.map_or(quorum_since, |aborted_at| aborted_at + RETRY_DELAY);
            if cx.clock.poll_deadline(ready_at + TURN_DELAY * turn) {
                self.start_attempt(now, None);
                cx.clock.arm_timer(now);
            }
        }
        self.run_coordinator(cx, is_manual, turn.is_some());
    }

    fn run_coordinator(&mut self, cx: &mut Context, is_manual: bool, has_quorum: bool) {
        let has_master_failed = self.has_master_failed();
        let usable_voter_count = self.iter_statuses().map(|status| status.connected_voter_count).max();
        let Some(mut configuration) = self.voter.configuration().cloned() else { return };
        // The coordinator identifies servers by address, and a member may have restarted with another one.
        for member in configuration.replicas.iter_mut().chain([&mut configuration.master]) {
            if let Some(server) = member.node_id.and_then(|id| self.servers.get(&id)) {
                member.addr = server.address.clone();
            }
        }
        let mut servers = Vec::from_iter(self.servers.values().map(|server| server.to_view()));
        servers.sort_by_key(|server| server.link.is_none());
        // An operator's attempt does without the master, unless that forces its own promotion.
        let ignores_master = is_manual && configuration.master.node_id != Some(cx.node_id);
        for server in servers.iter_mut().filter(|server| *server.address == configuration.master.addr) {
            server.is_down |= ignores_master;
        }
        let view = GroupView {
            name: self.shard_id.as_str(),
            voter: &self.voter,
            configuration: &configuration,
            master: MasterView {
                address: &configuration.master.addr,
                down_since: self.master_down_since.or(ignores_master.then_some(cx.now())),
                // Even a shard that is not protected yet waits for its master, rather than lose writes.
                unanswered_since: None,
                has_failed: has_master_failed,
                replication_id: None,
            },
            servers,
            dns_cache: &DnsCache::default(),
            down_after: cx.settings.node_timeout,
            failover_timeout: NON_MEMBER_TIMEOUT,
        };
        let failover = &mut self.failover;
        let promotion_timeout = Coordinator::INITIAL_PROMOTION_TIMEOUT * (1 << failover.timeout_count.min(3));
        for action in failover.coordinator.advance(&mut cx.clock, &view, promotion_timeout) {
            match action {
                CoordinatorAction::Selected(successor, data_loss) => {
                    cx.log(LogEvent::Promoting { shard_id: self.shard_id, successor, data_loss })
                }
                CoordinatorAction::Send(_, link_id, message) => {
                    cx.actions.push_back(Action::SendControl(link_id, *message))
                }
                CoordinatorAction::Aborted(reason) => {
                    failover.handle_abort(cx.now(), reason);
                    cx.clock.arm_timer(cx.now() + RETRY_DELAY);
                }
            }
        }
        let quorum = configuration.majority_size();
        let status = QuorumStatus {
            // With no server to ask, the obstacle is the missing members.
            usable_voter_count: usable_voter_count.unwrap_or(quorum),
            is_paused: false,
            quorum,
            is_odown: has_quorum || usable_voter_count.is_none(),
        };
        if failover.coordinator.update_obstacle(&mut cx.clock, &view, status)
            && let Some(obstacle) = failover.coordinator.obstacle()
        {
            cx.log(LogEvent::FailoverBlocked(self.shard_id, obstacle.clone().into()));
            cx.clock.arm_timer(cx.now());
            self.voter.store_commit_point(cx.now(), &mut cx.state_revisions);
        }
    }
}

impl Failover {
    fn reset_automatic_state(&mut self) {
        *self = Failover { manual_abort_reason: self.manual_abort_reason.take(), ..Failover::default() };
    }
}
