//! This sentinel's attempt to replace the master: election, selection, promotion and reconfiguration.
//!
//! In a protected group, the [`Coordinator`] does the selection and the promotion.

mod selection;
mod switchover;

use std::time::Duration;

use self::switchover::{CatchUpResult, Switchover};
use super::context::Context;
use super::election::{Election, ElectionResult};
use super::protection::build_group_view;
use super::reconfiguration::{self, ReplicaReconfiguration};
use super::topology::Topology;
use super::{Call, FailoverState, MonitorError, Reply, Vote};
use crate::coordinator::{Coordinator, CoordinatorAction, FailoverRequest, QuorumStatus};
use crate::time::ms;
use crate::{
    AbortReason, CallError, Endpoint, Epoch, LinkId, Message, NodeEvent, Obstacle, ProtectionState,
    Rejection, SentinelId, Time,
};

const PROMOTION_RETRY_PERIOD: Duration = ms(250);

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Failover {
    /// Set by `SENTINEL PAUSE`.
    is_paused: bool,
    attempt: Option<Attempt>,
    election: Election,
    coordinator: Coordinator,
    switchover: Switchover,
    /// The last step, after the master has been replaced and `attempt` has ended.
    reconfiguration: Option<ReplicaReconfiguration>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Attempt {
    epoch: Epoch,
    /// `None` unless an operator has started it.
    request: Option<FailoverRequest>,
    phase: Phase,
    phase_started_at: Time,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
enum Phase {
    /// This sentinel's vote for itself is being written to disk. Unless `is_awaited`, the other sentinels store
    /// their votes at the same time.
    StoringVote {
        is_awaited: bool,
    },
    RequestingVotes,
    /// It is elected, and waits for current offsets.
    Selecting,
    /// It waits for this replica to reach the paused master's offset.
    CatchingUp(Endpoint),
    Promoting(Endpoint),
}

impl Attempt {
    fn is_planned(&self) -> bool {
        self.request.as_ref().is_some_and(|request| !request.is_forced)
    }
}

/// A step of the promotion that involves other components, and so is left to the caller.
#[must_use]
pub(super) enum PromotionStep {
    /// Send a message to the server at this address, on its control link.
    Send(Endpoint, LinkId, Box<Message>),
    /// The server at this address has become master, in this epoch.
    Complete(Endpoint, Epoch),
}

impl Failover {
    pub fn new(vote: Vote, is_paused: bool) -> Self {
        Failover {
            is_paused,
            attempt: None,
            election: Election::new(vote),
            coordinator: Coordinator::default(),
            switchover: Switchover::default(),
            reconfiguration: None,
        }
    }

    pub fn election(&self) -> &Election {
        &self.election
    }

    pub fn obstacle(&self) -> Option<&Obstacle> {
        self.coordinator.obstacle()
    }

    pub fn is_paused(&self) -> bool {
        self.is_paused
    }

    pub fn is_in_progress(&self) -> bool {
        self.attempt.is_some()
    }

    /// Whether no failover is in progress here or, as far as is known, on another sentinel.
    pub fn poll_idle(&self, cx: &mut Context, topology: &Topology) -> bool {
        !self.is_in_progress()
            && !self.switchover.has_paused(&topology.master_address)
            && !self.election.poll_other_leader(cx, topology)
    }

    /// Whether the reconfiguration after this sentinel's failover still includes the server at `address`.
    pub fn is_reconfiguring(&self, address: &Endpoint) -> bool {
        self.reconfiguration.as_ref().is_some_and(|reconfiguration| reconfiguration.contains(address))
    }

    pub fn state(&self) -> Option<FailoverState> {
        Some(match self.attempt.as_ref()?.phase {
            Phase::StoringVote { .. } | Phase::RequestingVotes => FailoverState::Electing,
            Phase::Selecting => FailoverState::Selecting,
            Phase::CatchingUp(_) => FailoverState::CatchingUp,
            Phase::Promoting(_) => FailoverState::Promoting,
        })
    }

    /// The epoch in which this sentinel is requesting votes, and since when.
    pub fn candidacy(&self) -> Option<(Epoch, Time)> {
        let attempt = self.attempt.as_ref().filter(|attempt| attempt.phase == Phase::RequestingVotes)?;
        Some((attempt.epoch, attempt.phase_started_at))
    }

    pub fn catch_up_target(&self) -> Option<&Endpoint> {
        let Phase::CatchingUp(target) = &self.attempt.as_ref()?.phase else { return None };
        Some(target)
    }

    pub fn promotion_target(&self) -> Option<&Endpoint> {
        let Phase::Promoting(target) = &self.attempt.as_ref()?.phase else { return None };
        Some(target)
    }

    /// Whether the attempt is automatic and has sent no promotion yet, so that ending it has no effect.
    fn is_interruptible(&self) -> bool {
        self.attempt.as_ref().is_some_and(|attempt| attempt.request.is_none())
            && self.promotion_target().is_none()
    }

    /// Drops the attempt and the reconfiguration without an event, because they rest on stale state.
    pub fn cancel(&mut self) {
        self.attempt = None;
        self.reconfiguration = None;
        self.election.reset();
        self.coordinator.cancel();
    }

    pub fn handle_master_switch(&mut self) {
        self.coordinator.reset();
    }

    pub fn set_paused(&mut self, cx: &mut Context, topology: &Topology, is_paused: bool) {
        if self.is_paused == is_paused {
            return;
        }
        self.is_paused = is_paused;
        cx.mark_dirty();
        topology.publish(cx, if is_paused { NodeEvent::Paused } else { NodeEvent::Resumed });
        if is_paused && self.is_interruptible() {
            self.abort(cx, topology, AbortReason::Paused);
        }
    }

    /// Handles `SENTINEL FAILOVER`.
    pub fn handle_request(
        &mut self,
        cx: &mut Context,
        topology: &Topology,
        mut request: FailoverRequest,
    ) -> Result<(), MonitorError> {
        // While no server is eligible, automatic attempts follow each other, and must not block FORCE.
        if self.is_in_progress() && !(request.is_forced && self.is_interruptible()) {
            return Err(MonitorError::FailoverInProgress);
        }
        if let Some(target) = &mut request.target {
            *target = topology.find_server(cx, target).ok_or(MonitorError::UnknownNode)?.clone();
            // The master's address is a valid target if a new process has it, or to force a waiting master to serve.
            let is_master_waiting = topology
                .master()
                .control
                .status()
                .is_some_and(|status| status.protection.state == ProtectionState::Waiting);
            if *target == topology.master_address
                && !topology.has_master_failed()
                && !(request.is_forced && is_master_waiting)
            {
                return Err(MonitorError::IsMaster);
            }
        }
        if !poll_candidate(cx, topology, Some(&request)) || is_bootstrapping(topology) {
            return Err(MonitorError::NoGoodReplica);
        }
        topology.publish(cx, NodeEvent::FailoverRequested { is_forced: request.is_forced });
        self.start(cx, topology, Some(request));
        Ok(())
    }

    /// Handles another sentinel's request for a vote. Returns the latest vote, once that is on disk.
    pub fn handle_vote_request(
        &mut self,
        cx: &mut Context,
        topology: &Topology,
        candidate: SentinelId,
        epoch: Epoch,
    ) -> Option<&Vote> {
        // A sentinel that has its own address among its peers must not count its vote twice.
        if candidate == cx.id && self.is_in_progress() {
            return None;
        }
        cx.raise_epoch(epoch.min(cx.compute_max_valid_epoch()));
        // A promotion that has been sent is completed rather than raced by another leader.
        let can_vote = !self.is_paused && self.promotion_target().is_none() && !is_bootstrapping(topology);
        if can_vote && self.election.can_vote_for(cx, topology, candidate, epoch) {
            self.abort(cx, topology, AbortReason::NotElected);
            self.reconfiguration = None;
            self.election.vote_for(cx, topology, candidate, epoch);
        }
        self.election.is_vote_stored(cx).then(|| self.election.vote())
    }

    fn start(&mut self, cx: &mut Context, topology: &Topology, request: Option<FailoverRequest>) {
        // The others wait for the candidate that they vote for, which costs time if its disk has failed.
        let phase = Phase::StoringVote { is_awaited: !topology.is_protected() || !cx.revisions.is_clean() };
        let epoch = self.election.start(cx, topology);
        self.attempt = Some(Attempt { epoch, request, phase, phase_started_at: cx.now() });
        self.reconfiguration = None;
        self.coordinator.cancel();
    }

    fn enter_phase(&mut self, cx: &Context, phase: Phase) {
        if let Some(attempt) = &mut self.attempt {
            attempt.phase = phase;
            attempt.phase_started_at = cx.now();
        }
    }

    fn abort(&mut self, cx: &mut Context, topology: &Topology, reason: AbortReason) {
        let Some(attempt) = self.attempt.take() else { return };
        self.coordinator.cancel();
        self.election.back_off(cx, topology, attempt.epoch);
        topology.publish(cx, NodeEvent::FailoverAborted(reason));
    }

    /// Counts the votes of the current attempt, or starts one. `odown_since` is the failure detector's verdict.
    pub fn advance_election(&mut self, cx: &mut Context, topology: &mut Topology, odown_since: Option<Time>) {
        if !topology.is_master_down() {
            self.election.handle_master_up();
        }
        if odown_since.is_none() && self.is_interruptible() {
            self.abort(cx, topology, AbortReason::MasterRecovered);
        }
        self.count_votes(cx, topology);

        let can_start = !self.is_in_progress()
            && !self.is_paused
            && !is_bootstrapping(topology)
            && topology.is_voter(cx.id);
        let Some(odown_since) = odown_since.filter(|_| can_start) else { return };
        let can_succeed = 1 + topology.iter_usable_peers().count() >= topology.count_required_votes()
            && poll_candidate(cx, topology, None);
        if self.election.poll_candidacy(cx, topology, odown_since, can_succeed) {
            self.start(cx, topology, None);
            self.count_votes(cx, topology);
        }
    }

    fn count_votes(&mut self, cx: &mut Context, topology: &mut Topology) {
        let Some(attempt) = &self.attempt else { return };
        let request = attempt.request.clone();
        if let Phase::StoringVote { is_awaited } = attempt.phase
            && (!is_awaited || self.election.is_vote_stored(cx))
        {
            self.enter_phase(cx, Phase::RequestingVotes);
            topology.peers.values_mut().for_each(|peer| peer.master_down_poll.expedite());
        }
        let Some((epoch, started_at)) = self.candidacy() else { return };
        match self.election.count_votes(cx, topology, epoch, started_at, request.is_some()) {
            ElectionResult::Pending => {}
            ElectionResult::Lost => self.abort(cx, topology, AbortReason::NotElected),
            ElectionResult::Won => {
                topology.publish(cx, NodeEvent::ElectedLeader);
                topology.publish(cx, NodeEvent::SelectionStarted);
                for server in topology.servers.values_mut() {
                    server.info.invalidate();
                    server.control.invalidate_status();
                }
                self.enter_phase(cx, Phase::Selecting);
                if topology.is_protected() {
                    self.coordinator.start(cx.now(), epoch, request);
                }
            }
        }
    }

    /// Advances an attempt that has won its election.
    pub fn advance_promotion(&mut self, cx: &mut Context, topology: &mut Topology) -> Option<PromotionStep> {
        let attempt = self.attempt.clone()?;
        match &attempt.phase {
            Phase::StoringVote { .. } | Phase::RequestingVotes => {}
            Phase::Selecting | Phase::Promoting(_) if topology.is_protected() => {
                return self.advance_coordinator(cx, topology);
            }
            Phase::Selecting => self.select_replica(cx, topology, &attempt),
            Phase::CatchingUp(target) => self.await_catch_up(cx, topology, target),
            Phase::Promoting(target) => return self.await_master_role(cx, topology, &attempt, target),
        }
        None
    }

    fn advance_coordinator(&mut self, cx: &mut Context, topology: &Topology) -> Option<PromotionStep> {
        let timeout = self.election.scale_timeout(cx, topology, Coordinator::INITIAL_PROMOTION_TIMEOUT);
        let group = build_group_view(topology, &cx.dns_cache)?;
        for action in self.coordinator.advance(&mut cx.clock, &group, timeout) {
            match action {
                CoordinatorAction::Selected(address, data_loss) => {
                    topology.publish_for_server(cx, &address, NodeEvent::ReplicaSelected);
                    if let Some(data_loss) = data_loss {
                        topology.publish_for_server(cx, &address, NodeEvent::DataLoss(data_loss));
                    }
                    self.enter_promoting_phase(cx, topology, &address);
                }
                CoordinatorAction::Send(address, link, message) => {
                    return Some(PromotionStep::Send(address, link, message));
                }
                CoordinatorAction::Aborted(reason) => self.abort(cx, topology, reason),
            }
        }
        None
    }

    fn select_replica(&mut self, cx: &mut Context, topology: &mut Topology, attempt: &Attempt) {
        let target = attempt.request.as_ref().and_then(|request| request.target.as_ref());
        if !selection::poll_offsets(cx, topology, target, attempt.phase_started_at) {
            return;
        }
        let Some(replica) = selection::find_best_candidate(cx, topology, target) else {
            return self.abort(cx, topology, AbortReason::NoCandidate);
        };
        topology.publish_for_server(cx, &replica, NodeEvent::ReplicaSelected);
        let is_master_serving = !topology.is_master_down() && topology.master().info.upstream().is_none();
        if is_master_serving && attempt.is_planned() {
            self.switchover.start(cx.now(), topology.master_address.clone());
            topology.publish_for_server(cx, &replica, NodeEvent::CatchUpStarted);
            self.enter_phase(cx, Phase::CatchingUp(replica.clone()));
            self.await_catch_up(cx, topology, &replica);
        } else {
            if !is_master_serving {
                self.switchover.discard_write_pause();
            }
            self.promote_replica(cx, topology, &replica);
        }
    }

    fn await_catch_up(&mut self, cx: &mut Context, topology: &mut Topology, target: &Endpoint) {
        match self.switchover.poll_catch_up(cx, topology, target) {
            CatchUpResult::Pending => {}
            CatchUpResult::Ready => self.promote_replica(cx, topology, target),
            CatchUpResult::Failed(reason) => self.abort(cx, topology, reason),
        }
    }

    fn promote_replica(&mut self, cx: &mut Context, topology: &mut Topology, target: &Endpoint) {
        self.enter_promoting_phase(cx, topology, target);
        reconfiguration::assign_role(cx, topology, target, None);
    }

    fn enter_promoting_phase(&mut self, cx: &mut Context, topology: &Topology, target: &Endpoint) {
        topology.publish_for_server(cx, target, NodeEvent::PromotionSent);
        topology.publish_for_server(cx, target, NodeEvent::PromotionAwaited);
        self.enter_phase(cx, Phase::Promoting(target.clone()));
    }

    fn await_master_role(
        &mut self,
        cx: &mut Context,
        topology: &mut Topology,
        attempt: &Attempt,
        target: &Endpoint,
    ) -> Option<PromotionStep> {
        if attempt.is_planned()
            && let Err(reason) = self.switchover.check_write_pause(cx, topology)
        {
            self.abort(cx, topology, reason);
            reconfiguration::point_at_master(cx, topology, target, NodeEvent::ConvertedToReplica);
            return None;
        }
        match topology
            .servers
            .get(target)
            .filter(|server| !server.link.poll_timeout(cx, topology.options.down_after))
        {
            Some(server) if server.info.is_confirmed_master() => {
                return Some(PromotionStep::Complete(target.clone(), attempt.epoch));
            }
            Some(server)
                if !cx.poll_deadline(attempt.phase_started_at + topology.options.failover_timeout) =>
            {
                let sent_at = server.role_assignment.sent_at().filter(|_| server.info.is_current());
                if sent_at.is_some_and(|sent_at| cx.poll_deadline(sent_at + PROMOTION_RETRY_PERIOD)) {
                    reconfiguration::assign_role(cx, topology, target, None);
                }
            }
            _ => self.abort(cx, topology, AbortReason::PromotionTimeout),
        }
        None
    }

    /// Starts to point the replicas at the master that this sentinel has just promoted.
    pub fn start_reconfiguration(
        &mut self,
        cx: &mut Context,
        topology: &mut Topology,
        reachable_old_master: Option<&Endpoint>,
    ) {
        self.reconfiguration = Some(ReplicaReconfiguration::start(cx, topology, reachable_old_master));
    }

    /// Advances what follows an attempt: the reconfiguration of the replicas, and the end of a write pause.
    pub fn advance_cleanup(&mut self, cx: &mut Context, topology: &mut Topology) {
        self.reconfiguration.take_if(|reconfiguration| reconfiguration.advance(cx, topology).is_break());
        self.switchover.end_write_pause(cx, topology, &self.election, self.attempt.is_some());
    }

    pub fn handle_pause_reply(
        &mut self,
        cx: &mut Context,
        topology: &mut Topology,
        call: &Call,
        result: Result<Reply, CallError>,
    ) {
        let is_catching_up = self.catch_up_target().is_some();
        if let Err(reason) = self.switchover.handle_pause_reply(cx, topology, call, result, is_catching_up) {
            self.abort(cx, topology, reason);
        }
    }

    pub fn handle_unpause_reply(
        &mut self,
        cx: &mut Context,
        topology: &Topology,
        call: &Call,
        result: Result<Reply, CallError>,
    ) {
        self.switchover.handle_unpause_reply(cx, topology, call, result);
    }

    /// Handles a [`Message::Rejected`] from the server at `sender`.
    pub fn handle_rejection(
        &mut self,
        cx: &mut Context,
        topology: &Topology,
        sender: &Endpoint,
        rejection: Rejection,
    ) {
        if let Some(reason) =
            self.coordinator.handle_rejection(cx.now(), topology.configuration(), sender, rejection)
        {
            self.abort(cx, topology, reason);
        }
    }

    /// Determines what a protected group without a master waits for. Returns whether that has changed.
    pub fn update_obstacle(&mut self, cx: &mut Context, topology: &Topology, is_odown: bool) -> bool {
        let Some(group) =
            topology.is_master_down().then(|| build_group_view(topology, &cx.dns_cache)).flatten()
        else {
            return self.coordinator.clear_obstacle();
        };
        let status = QuorumStatus {
            usable_voter_count: topology.count_usable_voters(cx),
            is_paused: self.is_paused,
            quorum: topology.options.quorum,
            is_odown,
        };
        self.coordinator.update_obstacle(&mut cx.clock, &group, status)
    }
}

/// Whether the master may have completed a bootstrap, after which an unprotected failover would lose writes.
fn is_bootstrapping(topology: &Topology) -> bool {
    topology.voter.state().acknowledged_bootstrap.is_some()
}

/// Whether a server could be promoted now. If that depends on a timeout, this arms the timer.
fn poll_candidate(cx: &mut Context, topology: &Topology, request: Option<&FailoverRequest>) -> bool {
    match build_group_view(topology, &cx.dns_cache) {
        Some(group) => Coordinator::select_successor(&mut cx.clock, &group, request).is_ok(),
        None => selection::has_candidate(cx, topology, request.and_then(|request| request.target.as_ref())),
    }
}
