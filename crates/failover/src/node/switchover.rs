//! A switchover: the master proposes the next master, and keeps serving until that is decided. It then pauses
//! writes until all are acknowledged to their clients, and only then applies and announces the decision.
//!
//! The pause only avoids writes of unknown outcome. Safety depends on the next master being a member, as in any
//! failover.

use std::time::Duration;

use super::{LogEvent, Node};
use crate::time::ms;
use crate::{
    Endpoint, Epoch, GroupConfiguration, LinkId, Message, Rejection, RunId, Term, Time, WriteBlocker,
};

const DEFAULT_TIMEOUT: Duration = ms(3000);
/// A busy engine, or a client that does not read its replies, must not prolong the pause.
const REPLY_DRAIN_TIMEOUT: Duration = ms(5);
/// A master with a failing disk may never send its last writes to the members.
const INELIGIBLE_DRAIN_TIMEOUT: Duration = ms(250);

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Switchover {
    pub target: RunId,
    requester: Option<Requester>,
    started_at: Time,
    timeout: Duration,
    /// The end of the stream when it started. A target that lags behind this is not proposed.
    start_offset: Option<u64>,
    can_propose: bool,
    is_decided: bool,
    writes_paused_at: Option<Time>,
    /// Since when writes have been paused and committed.
    committed_since: Option<Time>,
    is_drained: bool,
}

/// The sentinel that has requested a switchover.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Requester {
    link: LinkId,
    /// The epoch in which it was elected.
    epoch: Epoch,
}

impl Switchover {
    pub fn is_pausing_writes(&self) -> bool {
        self.writes_paused_at.is_some()
    }

    pub fn is_draining(&self) -> bool {
        !self.can_propose || self.is_pausing_writes() && !self.is_drained
    }
}

impl Node {
    /// Starts a switchover to the replica at `target_addr`, or else to the best member.
    pub fn start_switchover(
        &mut self,
        target_addr: Option<&Endpoint>,
        timeout: Option<Duration>,
    ) -> Result<(), Rejection> {
        let replicas = self.leader.iter().flat_map(|leader| leader.replicas.values());
        let mut members = replicas
            .filter(|replica| replica.fault.is_none())
            .filter_map(|replica| replica.last_response.as_ref()?.member.as_ref());
        let target = target_addr.map(|addr| {
            let member = members.find(|member| member.addr == *addr);
            member.map(|member| member.run_id).ok_or_else(|| Rejection::UnknownTarget(addr.clone()))
        });
        self.begin_switchover_to(target.transpose()?, None, timeout.unwrap_or(DEFAULT_TIMEOUT))
    }

    /// Whether this master has started a switchover that has not ended.
    pub fn is_switchover_in_progress(&self) -> bool {
        self.leader.as_ref().is_some_and(|leader| leader.switchover.is_some())
    }

    /// Returns whether one was in progress. If it has been proposed, it may still take effect.
    pub fn abort_switchover(&mut self) -> bool {
        self.leader.as_mut().and_then(|leader| leader.switchover.take()).is_some()
    }

    pub(super) fn handle_switchover_request(
        &mut self,
        link: LinkId,
        term: Term,
        epoch: Epoch,
        target: Option<RunId>,
    ) {
        if self.configuration().is_some_and(|configuration| configuration.term() == term)
            && let Err(reason) =
                self.begin_switchover_to(target, Some(Requester { link, epoch }), DEFAULT_TIMEOUT)
        {
            self.send(link, Message::Rejected(reason));
        }
    }

    fn begin_switchover_to(
        &mut self,
        target: Option<RunId>,
        requester: Option<Requester>,
        timeout: Duration,
    ) -> Result<(), Rejection> {
        let has_voter_majority = self.has_voter_majority();
        let started_at = self.clock.now;
        let (Some(configuration), Some(leader)) = (&self.configuration, &mut self.leader) else {
            return Err(Rejection::NotMaster);
        };
        if let Some(switchover) = &leader.switchover {
            // A sentinel always names a target, and sees which server becomes master.
            let is_satisfied = requester.is_some() || target.is_none_or(|target| target == switchover.target);
            return if is_satisfied { Ok(()) } else { Err(Rejection::OtherSwitchover) };
        }
        let is_ready =
            |run_id: &RunId| leader.is_healthy(*run_id) && leader.get_last_response(*run_id).is_some();
        let members = configuration.replicas.iter().map(|member| member.run_id).filter(is_ready);
        let is_degraded =
            |run_id: &RunId| leader.get_last_response(*run_id).is_some_and(|response| response.is_degraded);
        let best_member =
            members.min_by_key(|run_id| (is_degraded(run_id), leader.compute_rank(*run_id), *run_id));
        let target = target.or(best_member).filter(is_ready).ok_or(Rejection::NoHealthyTarget)?;
        // Without the voters, every member must seal the generation, and this server must write its state
        // file.
        let can_bypass_voters = requester.is_none()
            && self.ineligible_reason.is_none()
            && configuration.version.is_active
            && configuration.has_member(target)
            && configuration.replicas.iter().all(|member| leader.can_seal(member));
        if !has_voter_majority && !can_bypass_voters {
            return Err(Rejection::NoVoterMajority);
        }
        leader.switchover = Some(Switchover {
            target,
            requester,
            started_at,
            timeout,
            start_offset: None,
            can_propose: false,
            is_decided: false,
            writes_paused_at: None,
            committed_since: None,
            is_drained: false,
        });
        Ok(())
    }

    pub(super) fn advance_switchover(&mut self, configuration: &GroupConfiguration) {
        if self.configuration_change.proposed_value().is_none() && !self.is_switchover_in_progress() {
            self.start_automatic_switchover(configuration);
        }
        let Some(mut switchover) = self.leader.as_mut().and_then(|leader| leader.switchover.take()) else {
            return;
        };
        let Some(leader) = &self.leader else { return };
        let is_stalled = leader.stalled_since.is_some();
        let failure = if !leader.is_healthy(switchover.target) {
            Some(Rejection::TargetFailed)
        } else {
            let has_timed_out = self.clock.poll_deadline(switchover.started_at + switchover.timeout);
            has_timed_out.then_some(Rejection::TimedOut(switchover.timeout))
        };
        let Some(failure) = failure.clone().filter(|_| !switchover.is_decided) else {
            self.drain_writes(configuration, &mut switchover);
            // A master that has been replaced can remove no member, so it does not wait for a failed one.
            switchover.is_drained |= switchover.is_decided && (is_stalled || failure.is_some());
            return self.leader.iter_mut().for_each(|leader| leader.switchover = Some(switchover.clone()));
        };
        self.log(LogEvent::SwitchoverAborted(failure.clone()));
        if let Some(requester) = switchover.requester {
            self.send(requester.link, Message::Rejected(failure));
        }
    }

    fn drain_writes(&mut self, configuration: &GroupConfiguration, switchover: &mut Switchover) {
        let now = self.clock.now;
        let commit_offset = self.commit_watermark().offset;
        let end_offset = self.server_state.offset;
        let is_ineligible = self.ineligible_reason.is_some();
        // A forced reconfiguration takes effect as soon as it is stored.
        let pauses_first = is_ineligible
            || !self.has_voter_majority()
            || self.leader.as_ref().is_some_and(|leader| leader.reconfiguration.is_some());
        let is_member = configuration.has_member(switchover.target);
        let is_pausing = switchover.is_decided || is_member && pauses_first;
        switchover.writes_paused_at = is_pausing.then(|| switchover.writes_paused_at.unwrap_or(now));
        switchover.committed_since =
            (is_pausing && commit_offset >= end_offset).then(|| switchover.committed_since.unwrap_or(now));
        let mut has_elapsed = |start: Option<Time>, timeout| {
            start.is_some_and(|start| self.clock.poll_deadline(start + timeout))
        };
        switchover.is_drained = switchover.committed_since.is_some() && self.server_state.are_replies_drained
            || has_elapsed(switchover.committed_since, REPLY_DRAIN_TIMEOUT)
            || is_ineligible && has_elapsed(switchover.writes_paused_at, INELIGIBLE_DRAIN_TIMEOUT);
        let has_caught_up = is_member && commit_offset >= *switchover.start_offset.get_or_insert(end_offset);
        switchover.can_propose = if pauses_first { switchover.is_drained } else { has_caught_up };
    }

    /// Call it with a decided configuration. Returns whether it is this master's switchover, whose last writes are
    /// still to be acknowledged.
    pub(super) fn hold_switchover_decision(&mut self, decided: &GroupConfiguration) -> bool {
        let switchover = self.leader.as_mut().and_then(|leader| leader.switchover.as_mut());
        let Some(switchover) = switchover
            .filter(|switchover| switchover.target == decided.master.run_id && !switchover.is_drained)
        else {
            return false;
        };
        if !std::mem::replace(&mut switchover.is_decided, true) {
            self.clock.next_deadline = self.clock.now;
        }
        true
    }

    /// Switches over to a member that could serve if this server cannot, or to a replica that was sent
    /// `REPLICAOF NO ONE`.
    fn start_automatic_switchover(&mut self, configuration: &GroupConfiguration) {
        let Some(leader) = &self.leader else { return };
        let is_ready =
            |run_id: &RunId| leader.replicas.get(run_id).is_some_and(|replica| replica.is_promotable());
        let members = configuration.replicas.iter().map(|member| member.run_id).filter(is_ready);
        let requires_switchover = self.ineligible_reason.is_some()
            || self.server_state.write_blocker == Some(WriteBlocker::SnapshotFailed);
        let successor = members
            .filter(|_| requires_switchover)
            .min_by_key(|run_id| (leader.compute_rank(*run_id), *run_id));
        let mut responses = leader.replicas.values().filter_map(|replica| replica.last_response.as_ref());
        let request = responses.find_map(|response| {
            let id = response.promotion_request_id.filter(|id| !leader.handled_request_ids.contains(id))?;
            (response.member.is_some() || configuration.has_member(response.run_id))
                .then_some((response.run_id, id))
        });
        if let Some(target) = successor {
            let _ = self.begin_switchover_to(Some(target), None, DEFAULT_TIMEOUT);
        } else if let Some((target, id)) = request
            && self.begin_switchover_to(Some(target), None, DEFAULT_TIMEOUT).is_ok()
        {
            self.leader.iter_mut().for_each(|leader| _ = leader.handled_request_ids.insert(id));
        }
    }

    pub(super) fn build_switchover_proposal(
        &self,
        configuration: &GroupConfiguration,
    ) -> Option<GroupConfiguration> {
        let leader = self.leader.as_ref()?;
        let switchover = leader.switchover.as_ref().filter(|switchover| switchover.can_propose)?;
        let master = configuration.replicas.iter().find(|member| member.run_id == switchover.target)?.clone();
        let mut replicas =
            Vec::from_iter(configuration.members().filter(|member| member.run_id != master.run_id).cloned());
        // An ineligible server would stall the next master. It stays only if that master would be the only
        // member, and is not syncing every write yet.
        if self.ineligible_reason.is_some() && replicas.len() > 1 {
            replicas.retain(|member| member.run_id != self.run_id);
        }
        let epoch = configuration
            .epoch
            .saturating_add(1)
            .max(switchover.requester.map_or(0, |requester| requester.epoch));
        Some(GroupConfiguration { epoch, master, replicas, ..configuration.to_next_version() })
    }
}
