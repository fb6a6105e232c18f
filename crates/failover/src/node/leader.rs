//! A master's term: the phases from its promotion to serving, and whether it commits.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::switchover::Switchover;

use super::lease::LeasePolicy;
use super::membership::{IsolationCheck, ReplicaProgress};
use super::reconfiguration::ForcedReconfiguration;
use super::{ClientAccess, Node, Role};
use crate::time::ms;
use crate::{
    AcceptorId, Endpoint, GroupConfiguration, HeartbeatResponse, LinkId, Member, RequestId, RunId, Term, Time,
};

/// How long a new master waits for the other members' offsets, and for progress while it catches up.
const CATCH_UP_TIMEOUT: Duration = ms(100);
/// The round trips that are added to that, for opening a link.
const CATCH_UP_ROUND_TRIPS: u32 = 5;
/// A member's removal normally completes within this time after its timeout.
const REMOVAL_TIMEOUT: Duration = ms(500);
/// A master that cannot commit for this long disconnects its clients, so that they look for another.
const SUSPEND_TIMEOUT: Duration = ms(2000);

/// A master's state for one term.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct LeaderState {
    pub term: Term,
    pub phase: LeaderPhase,
    phase_started_at: Time,
    /// No earlier master can still answer a read.
    pub is_fenced: bool,
    pub lease_policy: LeasePolicy,
    pub replicas: BTreeMap<RunId, ReplicaProgress>,
    pub next_heartbeat_at: Time,
    /// The links up to this id have been sent a heartbeat in this phase.
    pub last_heartbeat_link: LinkId,
    pub stalled_since: Option<Time>,
    pub is_suspended: bool,
    /// An offset that replies wait for, and when the stream ended there.
    pub pending_commit: Option<OffsetSample>,
    /// Replies have waited for longer than a member's removal takes.
    pub is_blocked: bool,
    /// Since when it has been unable to serve.
    pub failing_since: Option<Time>,
    /// It asks the sentinels to replace it.
    pub has_failed: bool,
    /// The end offset of the stream, and when that was first seen.
    pub last_write: OffsetSample,
    /// Used for a member that has not responded yet.
    pub expected_round_trip: Duration,
    pub voters_missing_since: Option<Time>,
    /// The replicas' promotion requests that have been handled.
    pub handled_request_ids: BTreeSet<RequestId>,
    pub switchover: Option<Switchover>,
    pub isolation_check: Option<IsolationCheck>,
    pub reconfiguration: Option<ForcedReconfiguration>,
    /// The voters that have stopped monitoring the group.
    pub resigned_acceptor_ids: BTreeSet<AcceptorId>,
}

/// The end offset of the replication stream at one time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct OffsetSample {
    pub offset: u64,
    pub sampled_at: Time,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) enum LeaderPhase {
    /// The server was master already, and has bootstrapped the group.
    Bootstrapped,
    /// Waits for the other members to report their offsets.
    CollectingOffsets,
    /// Fetches uncommitted writes that only another member has. That member would otherwise need a full sync.
    CatchingUp { source_run_id: RunId, addr: Endpoint, target_offset: u64, last_offset: u64 },
    /// Waits for the role change.
    Promoting,
    /// Accepts replicas and commands.
    Serving,
}

impl LeaderState {
    pub fn new(
        configuration: &GroupConfiguration,
        now: Time,
        is_bootstrap: bool,
        expected_round_trip: Duration,
    ) -> Self {
        LeaderState {
            term: configuration.term(),
            phase: if is_bootstrap { LeaderPhase::Bootstrapped } else { LeaderPhase::CollectingOffsets },
            phase_started_at: now,
            is_fenced: is_bootstrap,
            lease_policy: LeasePolicy::new(now),
            replicas: configuration
                .replicas
                .iter()
                .map(|member| (member.run_id, ReplicaProgress::new(now)))
                .collect(),
            next_heartbeat_at: now,
            last_heartbeat_link: 0,
            stalled_since: None,
            is_suspended: false,
            pending_commit: None,
            is_blocked: false,
            failing_since: None,
            has_failed: false,
            last_write: OffsetSample { offset: 0, sampled_at: now },
            expected_round_trip,
            voters_missing_since: None,
            handled_request_ids: BTreeSet::new(),
            switchover: None,
            isolation_check: None,
            reconfiguration: None,
            resigned_acceptor_ids: BTreeSet::new(),
        }
    }

    pub fn role(&self) -> Role {
        match &self.phase {
            LeaderPhase::CollectingOffsets => Role::Idle,
            LeaderPhase::CatchingUp { source_run_id, addr, .. } => {
                Role::CatchUp(*source_run_id, addr.clone())
            }
            LeaderPhase::Bootstrapped | LeaderPhase::Promoting | LeaderPhase::Serving => {
                Role::Master(self.term)
            }
        }
    }

    /// Whether it may acknowledge writes.
    pub fn is_serving(&self) -> bool {
        self.accepts_replicas() && self.is_fenced
    }

    pub fn accepts_replicas(&self) -> bool {
        matches!(self.phase, LeaderPhase::Bootstrapped | LeaderPhase::Serving)
    }

    pub fn client_access(&self) -> ClientAccess {
        match &self.switchover {
            _ if self.is_suspended => ClientAccess::Reject,
            _ if !self.accepts_replicas() => ClientAccess::PauseAll,
            Some(switchover) if switchover.is_pausing_writes() => ClientAccess::PauseWrites,
            _ => ClientAccess::Open,
        }
    }

    /// Whether a switchover waits for the members to acknowledge the last writes.
    pub fn is_draining(&self) -> bool {
        self.switchover.as_ref().is_some_and(Switchover::is_draining)
    }

    pub fn acknowledge(&mut self, run_id: RunId, offset: u64, stream_end: OffsetSample) {
        if self.accepts_replicas() {
            let replica =
                self.replicas.entry(run_id).or_insert_with(|| ReplicaProgress::new(stream_end.sampled_at));
            replica.acknowledge(offset);
            replica.lease.handle_acknowledgement(offset, stream_end, &self.lease_policy);
        }
    }

    pub fn handle_heartbeat_response(
        &mut self,
        link: LinkId,
        response: HeartbeatResponse,
        now: Time,
        expiry_clock_ms: i64,
    ) {
        if response.term == self.term {
            let replica = self.replicas.entry(response.run_id).or_insert_with(|| ReplicaProgress::new(now));
            replica.handle_heartbeat_response(link, response, now, expiry_clock_ms);
        }
    }

    pub fn handle_link_closed(&mut self, link: LinkId) {
        self.replicas
            .values_mut()
            .for_each(|replica| _ = replica.link.take_if(|replica_link| *replica_link == link));
    }

    pub fn handle_replica_disconnected(&mut self, run_id: RunId, now: Time) {
        self.replicas.entry(run_id).and_modify(|replica| replica.handle_disconnect(now));
    }

    /// Excludes a stall of this process from every timeout.
    pub fn extend_deadlines(&mut self, stall: Duration) {
        self.phase_started_at = self.phase_started_at + stall;
        self.stalled_since = self.stalled_since.map(|started_at| started_at + stall);
        self.pending_commit = self
            .pending_commit
            .map(|sample| OffsetSample { sampled_at: sample.sampled_at + stall, ..sample });
        self.failing_since = self.failing_since.map(|started_at| started_at + stall);
        self.replicas.values_mut().for_each(|replica| replica.extend_deadlines(stall));
        self.isolation_check.iter_mut().for_each(|check| check.extend_deadlines(stall));
    }

    pub fn get_reconfiguration_start(&self, configuration: &GroupConfiguration) -> Option<Time> {
        self.reconfiguration?.get_start_time(configuration)
    }

    pub fn get_last_response(&self, run_id: RunId) -> Option<&HeartbeatResponse> {
        self.replicas.get(&run_id)?.last_response.as_ref()
    }

    fn enter_phase(&mut self, phase: LeaderPhase, now: Time) {
        self.phase = phase;
        self.phase_started_at = now;
        self.last_heartbeat_link = 0;
    }
}

impl Node {
    /// On a master, the offset that every member has.
    pub fn commit_offset(&self) -> Option<u64> {
        self.leader.as_ref().map(|_| self.commit_watermark().offset.min(self.server_state.offset))
    }

    pub(super) fn advance_leader(&mut self) {
        let (Some(configuration), Some(mut leader)) = (self.configuration().cloned(), self.leader.take())
        else {
            return;
        };
        let is_waiting = !self.has_applied_role(&leader.role()) || !self.has_stored_term();
        if is_waiting {
            leader.phase_started_at = self.clock.now;
        } else {
            self.advance_phase(&configuration, &mut leader);
        }
        self.advance_fence(&configuration, &mut leader);
        self.send_heartbeats(&configuration, &mut leader);
        let is_serving = leader.phase == LeaderPhase::Serving && leader.is_fenced;
        if leader.phase == LeaderPhase::Serving {
            self.advance_members(&configuration, &mut leader);
            self.check_commit_progress(&configuration, &mut leader);
        }
        self.update_failure_state(&configuration, &mut leader, is_waiting);
        self.record_write_activity(&mut leader);
        self.record_missing_voters(&configuration, &mut leader);
        self.leader = Some(leader);
        if is_serving {
            self.advance_switchover(&configuration);
            self.advance_forced_reconfiguration(&configuration);
        }
    }

    fn advance_phase(&mut self, configuration: &GroupConfiguration, leader: &mut LeaderState) {
        let now = self.clock.now;
        let local_offset = self.server_state.offset;
        let catch_up_timeout = CATCH_UP_TIMEOUT + leader.expected_round_trip * CATCH_UP_ROUND_TRIPS;
        match &mut leader.phase {
            LeaderPhase::CollectingOffsets => {
                let iter_responses = || {
                    configuration
                        .replicas
                        .iter()
                        .map(|member| (member, leader.get_last_response(member.run_id)))
                };
                if iter_responses().all(|(_, response)| response.is_some())
                    || self.clock.poll_deadline(leader.phase_started_at + catch_up_timeout)
                {
                    let offsets = iter_responses()
                        .filter_map(|(member, response)| Some((response?.position.offset, member)));
                    let most_advanced = offsets
                        .filter(|(offset, _)| *offset > local_offset)
                        .max_by_key(|(offset, _)| *offset);
                    let to_catch_up_phase =
                        |(target_offset, member): (u64, &Member)| LeaderPhase::CatchingUp {
                            source_run_id: member.run_id,
                            addr: member.addr.clone(),
                            target_offset,
                            last_offset: local_offset,
                        };
                    leader.enter_phase(most_advanced.map_or(LeaderPhase::Promoting, to_catch_up_phase), now);
                }
            }
            LeaderPhase::CatchingUp { target_offset, last_offset, .. } => {
                if std::mem::replace(last_offset, local_offset) != local_offset {
                    leader.phase_started_at = now;
                }
                if local_offset >= *target_offset || now >= leader.phase_started_at + catch_up_timeout {
                    leader.enter_phase(LeaderPhase::Promoting, now);
                }
                self.clock.arm_timer(now + ms(1));
            }
            LeaderPhase::Bootstrapped | LeaderPhase::Promoting => {
                leader.replicas.values_mut().for_each(|replica| replica.restart_stream_timeout(now));
                leader.enter_phase(LeaderPhase::Serving, now);
            }
            LeaderPhase::Serving => {}
        }
    }

    /// Suspends a master that cannot commit. The stream and the term continue, so it resumes as soon as it
    /// can commit again.
    fn check_commit_progress(&mut self, configuration: &GroupConfiguration, leader: &mut LeaderState) {
        let is_stalled = leader
            .iter_required_replicas(configuration, self.configuration_change.proposed_value())
            .any(|run_id| {
                leader
                    .get_fault(run_id)
                    .is_some_and(|fault| fault.blocks_writes() && !self.keeps_member_with(fault))
            });
        leader.stalled_since = is_stalled.then(|| leader.stalled_since.unwrap_or(self.clock.now));
        leader.is_suspended = leader
            .stalled_since
            .is_some_and(|started_at| self.clock.poll_deadline(started_at + SUSPEND_TIMEOUT));

        let now = self.clock.now;
        let watermark = leader.compute_watermark(configuration, self.configuration_change.proposed_value());
        let commit_offset = watermark.offset.min(self.server_state.aof_offset);
        let is_pausing_writes = leader.client_access() == ClientAccess::PauseWrites;
        let is_committing = self.is_committing(configuration, leader);
        let is_pending = |end_offset: u64| commit_offset < end_offset || !is_committing || is_pausing_writes;
        let pending_commit = leader.pending_commit.filter(|sample| is_pending(sample.offset));
        let offset = self.server_state.offset;
        leader.pending_commit =
            pending_commit.or(is_pending(offset).then_some(OffsetSample { offset, sampled_at: now }));
        leader.is_blocked = leader
            .pending_commit
            .is_some_and(|sample| now >= sample.sampled_at + configuration.sync_timeout + REMOVAL_TIMEOUT);
    }
}
