//! Which replicas a master keeps as members.
//!
//! Writes wait for a replica from before it is added until after it is removed, so every member holds every
//! acknowledged write.

mod connectivity;
mod isolation;
mod progress;
mod voters;

use std::cmp::Reverse;
use std::time::Duration;

pub(super) use self::isolation::IsolationCheck;
pub use self::progress::ReplicaFault;
pub(super) use self::progress::ReplicaProgress;
use self::progress::{CONTROL_LINK_ROUND_TRIPS, JoinState};
use super::leader::{LeaderPhase, LeaderState};
use super::{LogEvent, Node};
use crate::time::ms;
use crate::{ConfigurationVersion, GroupConfiguration, Member, RunId};

/// A replica is slow if its latency is over twice the lowest plus this. The zones of one region are within
/// it.
const SLOW_MARGIN: Duration = ms(10);
/// How long a member may be slow, so that a burst of writes does not cost it its membership.
const SLOW_TIMEOUT: Duration = ms(2000);
/// While the master's own disk has stalled for this long, replicas do not count as lagging.
const MASTER_STALL_THRESHOLD: Duration = ms(50);

impl LeaderState {
    /// The sort key of a replica. The better candidate for master has the smaller key.
    pub fn compute_rank(&self, run_id: RunId) -> (bool, bool, u32) {
        let is_slow = self.replicas.get(&run_id).is_some_and(|replica| replica.is_slow);
        (
            !self.is_switchover_target(run_id),
            is_slow,
            self.get_last_response(run_id).map_or(u32::MAX, |response| response.priority),
        )
    }

    pub fn is_healthy(&self, run_id: RunId) -> bool {
        self.replicas.get(&run_id).is_some_and(|replica| replica.fault.is_none())
    }

    pub fn get_fault(&self, run_id: RunId) -> Option<ReplicaFault> {
        self.replicas.get(&run_id).map_or(Some(ReplicaFault::LinkClosed), |replica| replica.fault)
    }

    fn is_switchover_target(&self, run_id: RunId) -> bool {
        self.switchover.as_ref().is_some_and(|switchover| switchover.target == run_id)
    }

    fn count_healthy_members(&self, configuration: &GroupConfiguration) -> usize {
        1 + configuration.replicas.iter().filter(|member| self.is_healthy(member.run_id)).count()
    }
}

impl Node {
    pub(super) fn advance_members(&mut self, configuration: &GroupConfiguration, leader: &mut LeaderState) {
        // A blocked write to the AOF may also block the thread that sends to the replicas.
        if self.server_state.disk_stall >= MASTER_STALL_THRESHOLD {
            leader.replicas.values_mut().for_each(|replica| replica.restart_stream_timeout(self.clock.now));
        }
        self.measure_latencies(configuration, leader);
        self.update_faults(configuration, leader);
        self.advance_isolation_check(configuration, leader);
        self.admit_replica(configuration, leader);
        self.record_proposed_members(configuration, leader);
    }

    /// A recovery without the voters must know every server that may have become a member.
    fn record_proposed_members(&mut self, configuration: &GroupConfiguration, leader: &LeaderState) {
        let joining = leader.replicas.values().filter(|replica| replica.join_state.is_some());
        let joining = joining.filter_map(|replica| replica.last_response.as_ref()?.member.as_ref());
        let proposed =
            self.configuration_change.proposed_value().into_iter().flat_map(GroupConfiguration::members);
        let candidates = proposed.chain(joining).filter(|member| !configuration.has_member(member.run_id));
        self.persistent_state.proposed_members = candidates.cloned().collect();
        self.persistent_state.proposed_members.dedup();
    }

    fn measure_latencies(&self, configuration: &GroupConfiguration, leader: &mut LeaderState) {
        let now = self.clock.now;
        let end_offset = self.server_state.offset;
        let is_available =
            |(run_id, replica): &(&RunId, &ReplicaProgress)| match configuration.has_member(**run_id) {
                true => replica.fault.is_none() && replica.last_response.is_some(),
                false => replica.can_join(now, end_offset, configuration.sync_timeout),
            };
        let min_latency =
            leader.replicas.iter().filter(is_available).map(|(_, replica)| replica.get_latency()).min();
        for (run_id, replica) in &mut leader.replicas {
            let is_slow =
                min_latency.is_some_and(|min_latency| replica.get_latency() > 2 * min_latency + SLOW_MARGIN);
            replica.slow_since = is_slow.then(|| replica.slow_since.unwrap_or(now));
            let timeout = if configuration.has_member(*run_id) { SLOW_TIMEOUT } else { Duration::ZERO };
            replica.is_slow = replica.slow_since.is_some_and(|started_at| now >= started_at + timeout);
        }
    }

    fn update_faults(&mut self, configuration: &GroupConfiguration, leader: &mut LeaderState) {
        let now = self.clock.now;
        let required_run_ids = Vec::from_iter(
            leader.iter_required_replicas(configuration, self.configuration_change.proposed_value()),
        );
        leader
            .replicas
            .retain(|run_id, replica| required_run_ids.contains(run_id) || !replica.is_obsolete(now));
        let has_other_fault = |member: &&Member| {
            leader.get_fault(member.run_id).is_some_and(|fault| fault != ReplicaFault::Slow)
        };
        let mut member_count =
            configuration.members().count() - configuration.replicas.iter().filter(has_other_fault).count();
        let target = leader.switchover.as_ref().map(|switchover| switchover.target);
        for (run_id, replica) in &mut leader.replicas {
            let member = configuration.replicas.iter().find(|member| member.run_id == *run_id);
            let mut fault = replica.find_fault(
                &mut self.clock,
                configuration.sync_timeout,
                leader.expected_round_trip,
                &self.server_state.module_names,
            );
            if member.is_none() && !required_run_ids.contains(run_id) {
                // For a replica that is no member, `can_join` judges the lag.
                fault.take_if(|fault| *fault == ReplicaFault::BehindOtherMember);
            } else if member.is_some()
                && fault.is_none()
                && target != Some(*run_id)
                && member_count > self.server_state.min_members
                && replica.is_slow
            {
                fault = Some(ReplicaFault::Slow);
                member_count -= 1;
            }
            let previous = std::mem::replace(&mut replica.fault, fault);
            if let (None, Some(fault), true) = (previous, fault, required_run_ids.contains(run_id)) {
                replica.start_rejoin_backoff(now);
                if let Some(member) = member.filter(|_| !self.keeps_member_with(fault)) {
                    let sync_timeout = configuration.sync_timeout;
                    self.log(LogEvent::RemovingMember { addr: member.addr.clone(), fault, sync_timeout });
                }
            }
            replica.join_state = match replica.join_state {
                _ if fault.is_some() || member.is_some() => None,
                Some(JoinState::Started(started_at)) if now > started_at => {
                    Some(JoinState::AwaitingOffset(self.server_state.offset))
                }
                join_state => join_state,
            };
        }
    }

    /// A master that accepts no more writes gains nothing by removing a member that still grants leases. If
    /// it stays, that member can be promoted as soon as it is eligible, and confirms the master's data after
    /// a restart.
    pub(super) fn keeps_member_with(&self, fault: ReplicaFault) -> bool {
        match fault {
            ReplicaFault::Leaving => self.is_leaving,
            fault => self.ineligible_reason.is_some() && fault.allows_reads(),
        }
    }

    fn admit_replica(&mut self, configuration: &GroupConfiguration, leader: &mut LeaderState) {
        // Without a majority of the voters the master cannot add a replica, so writes must not wait for one.
        if !leader.is_fenced || !self.has_voter_majority() {
            return leader.replicas.values_mut().for_each(|replica| replica.join_state = None);
        }
        let now = self.clock.now;
        let end_offset = self.server_state.offset;
        let accepts_slow = leader.count_healthy_members(configuration) < self.server_state.min_members;
        let is_needed = |run_id: RunId| {
            let healthy_members =
                configuration.replicas.iter().filter(|member| leader.is_healthy(member.run_id));
            let better_count = healthy_members
                .filter(|member| leader.compute_rank(member.run_id) <= leader.compute_rank(run_id))
                .count();
            better_count + 1 < self.server_state.max_members
                && (!leader.replicas[&run_id].is_slow || accepts_slow || leader.is_switchover_target(run_id))
        };
        // Only one replica joins at a time.
        let change = match leader.replicas.iter().find(|(_, replica)| replica.join_state.is_some()) {
            Some((run_id, _)) => (!is_needed(*run_id)).then_some((*run_id, None)),
            None => {
                let is_candidate = |(run_id, replica): &(&RunId, &ReplicaProgress)| {
                    !configuration.has_member(**run_id)
                        && replica.can_join(now, end_offset, configuration.sync_timeout)
                        && is_needed(**run_id)
                };
                let candidates = leader.replicas.iter().filter(is_candidate).map(|(run_id, _)| *run_id);
                candidates
                    .min_by_key(|run_id| leader.compute_rank(*run_id))
                    .map(|run_id| (run_id, Some(JoinState::Started(now))))
            }
        };
        if let Some((run_id, join_state)) = change {
            leader.replicas.entry(run_id).and_modify(|replica| replica.join_state = join_state);
        }
        if leader.replicas.values().any(|replica| replica.join_state.is_some() && !replica.has_joined()) {
            self.clock.arm_timer(now + ms(1));
        }
    }

    pub(super) fn build_master_proposal(
        &self,
        configuration: &GroupConfiguration,
    ) -> Option<GroupConfiguration> {
        let leader = self.leader.as_ref().filter(|leader| leader.phase == LeaderPhase::Serving)?;
        let joined = leader.replicas.values().filter(|replica| replica.has_joined());
        let joined = joined.filter_map(|replica| replica.last_response.as_ref()?.member.as_ref());
        let is_stored = |member: &&Member| {
            self.iter_persistent_states()
                .all(|persistent_state| persistent_state.proposed_members.contains(member))
        };
        let joined = joined.filter(is_stored);
        let is_isolated = leader.defers_removals() && joined.clone().next().is_none();
        if is_isolated && let Some(proposal) = leader.build_transfer_proposal(configuration) {
            return Some(proposal);
        }
        let is_retained = |member: &&Member| {
            is_isolated || leader.get_fault(member.run_id).is_none_or(|fault| self.keeps_member_with(fault))
        };
        let mut replicas = Vec::from_iter(configuration.replicas.iter().filter(is_retained).chain(joined));
        while replicas.len() >= self.server_state.max_members.max(1) {
            let get_rank = |run_id| (!leader.is_healthy(run_id), leader.compute_rank(run_id));
            let worst_index = (0..replicas.len())
                .min_by_key(|index| Reverse((get_rank(replicas[*index].run_id), *index)))?;
            replicas.remove(worst_index);
        }
        // An earlier master's lease may be as long as the current `sync_timeout`.
        let sync_timeout =
            if leader.is_fenced { self.server_state.sync_timeout } else { configuration.sync_timeout };
        let is_active = configuration.version.is_active
            || self.find_activation_blocker(configuration, replicas.len()).is_none();
        let voters = self.propose_voters(configuration);
        let slots = self.propose_slots();
        let master_addr = self.shard_goal.as_ref().map_or(&configuration.master.addr, |goal| &goal.address);
        if replicas.iter().copied().eq(&configuration.replicas)
            && (sync_timeout, is_active) == (configuration.sync_timeout, configuration.version.is_active)
            && voters.is_none()
            && slots.is_none()
            && *master_addr == configuration.master.addr
        {
            return self
                .build_switchover_proposal(configuration)
                .filter(|_| leader.reconfiguration.is_none());
        }
        let next_configuration = configuration.to_next_version();
        Some(GroupConfiguration {
            version: ConfigurationVersion { is_active, ..next_configuration.version },
            master: Member { addr: master_addr.clone(), ..next_configuration.master },
            slots: slots.or(next_configuration.slots),
            replicas: replicas.into_iter().cloned().collect(),
            sync_timeout,
            voters: voters.unwrap_or(next_configuration.voters),
            ..next_configuration
        })
    }
}
