//! Forced reconfiguration: a new generation without the voters, by agreement of every member.
//!
//! The voters can only promote a member. So they can change nothing once every member has sealed the
//! generation: a sealed member proposes no promotion, and applies no configuration of that generation with
//! another master. Only the master requests seals, or the next process on its directory (see `recovery`), so
//! at most one new generation results.

use std::time::Duration;

use super::Node;
use super::leader::LeaderState;
use super::membership::ReplicaFault;
use crate::time::ms;
use crate::{GroupConfiguration, Member, Term, Time};

/// How long the voters have to connect before the members continue without them.
pub(super) const VOTER_CONNECT_TIMEOUT: Duration = ms(500);

/// A master's attempt to start a new generation without its voters.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum ForcedReconfiguration {
    /// Waits for the voters since this time.
    Pending(Time),
    /// The replicas are being asked to seal this generation. That cannot be undone, so the attempt is never
    /// cancelled.
    Sealing { generation: u64, started_at: Time },
}

impl ForcedReconfiguration {
    /// When sealing started, if it is for the generation of `configuration`.
    pub fn get_start_time(self, configuration: &GroupConfiguration) -> Option<Time> {
        match self {
            ForcedReconfiguration::Sealing { generation, started_at }
                if generation == configuration.version.generation =>
            {
                Some(started_at)
            }
            _ => None,
        }
    }
}

impl LeaderState {
    /// Whether `member` has sealed `generation`, or the next process on its directory if it has restarted.
    fn has_member_sealed(&self, member: &Member, generation: u64) -> bool {
        let is_unavailable = !self.is_healthy(member.run_id);
        let mut responses = self.replicas.values().filter_map(|replica| replica.last_response.as_ref());
        member.run_id == self.term.master_run_id
            || responses.any(|response| {
                response.sealed_generation == Some(generation)
                    && (response.run_id == member.run_id
                        || is_unavailable && response.dataset_ids.contains(&member.dataset_id))
            })
    }

    /// A replica of release 0.1.0, which sends no `wall_clock_ms`, applies a change of master even after it
    /// has sealed. With such a replica, no change of master may be undecided.
    pub fn can_replicas_defer_configurations(&self) -> bool {
        self.replicas
            .values()
            .filter_map(|replica| replica.last_response.as_ref())
            .all(|response| response.wall_clock_ms.is_some())
    }

    pub fn can_seal(&self, member: &Member) -> bool {
        self.get_fault(member.run_id).is_none_or(ReplicaFault::allows_reads)
    }
}

impl Node {
    /// Replaces lost voters, disables protection, or completes a clean shutdown while no majority is
    /// connected.
    pub(super) fn advance_forced_reconfiguration(&mut self, configuration: &GroupConfiguration) {
        if self.is_forcing_configuration() {
            return;
        }
        let is_disabling = !self.server_state.is_protection_enabled;
        let new_voters =
            if is_disabling { Some(Vec::new()) } else { self.find_replacement_voters(configuration) };
        let is_urgent = is_disabling || !self.has_voter_majority() && self.has_planned_change(configuration);
        let Some(leader) = &mut self.leader else { return };
        let sealing = ForcedReconfiguration::Sealing {
            generation: configuration.version.generation,
            started_at: self.clock.now,
        };
        leader.reconfiguration = match leader.reconfiguration {
            Some(reconfiguration) if reconfiguration.get_start_time(configuration).is_some() => {
                Some(reconfiguration)
            }
            _ if is_urgent => Some(sealing),
            _ if new_voters.is_none() => None,
            Some(ForcedReconfiguration::Pending(started_at))
                if self.clock.poll_deadline(started_at + VOTER_CONNECT_TIMEOUT) =>
            {
                Some(sealing)
            }
            Some(ForcedReconfiguration::Pending(_)) => leader.reconfiguration,
            _ => Some(ForcedReconfiguration::Pending(self.clock.now)),
        };
        if leader.get_reconfiguration_start(configuration).is_some()
            && self.is_sealed_by_all_members(configuration)
        {
            let mut next_configuration = self
                .build_switchover_proposal(configuration)
                .filter(|_| !is_disabling)
                .unwrap_or_else(|| configuration.to_next_version());
            next_configuration.version.is_active |=
                self.configuration_change.proposed_value().is_some_and(|proposed| proposed.version.is_active);
            if next_configuration.master.run_id == self.run_id && !is_disabling {
                next_configuration.replicas.retain(|member| !self.is_leaving_member(member));
                if next_configuration.requires_synced_master() && !self.is_synced() {
                    return;
                }
            }
            let voters = new_voters.unwrap_or_else(|| configuration.voters.clone());
            self.force_configuration(next_configuration.into_next_generation(self.run_id, voters));
        }
    }

    /// Whether a member is shutting down or a switchover is ready, and nothing would delay that once the
    /// members have sealed. Until it completes, they cannot replace the master.
    fn has_planned_change(&self, configuration: &GroupConfiguration) -> bool {
        let Some(leader) = self.leader.as_ref().filter(|_| configuration.version.is_active) else {
            return false;
        };
        self.ineligible_reason.is_none()
            && configuration.replicas.iter().all(|member| leader.can_seal(member))
            && (configuration.replicas.iter().any(|member| self.is_leaving_member(member))
                || self.build_switchover_proposal(configuration).is_some())
    }

    fn is_leaving_member(&self, member: &Member) -> bool {
        let fault = self.leader.as_ref().and_then(|leader| leader.get_fault(member.run_id));
        fault == Some(ReplicaFault::Leaving) && !self.keeps_member_with(ReplicaFault::Leaving)
    }

    fn is_sealed_by_all_members(&self, configuration: &GroupConfiguration) -> bool {
        let Some(leader) = &self.leader else { return false };
        let proposed = self.configuration_change.proposed_value();
        let mut members =
            configuration.replicas.iter().chain(proposed.into_iter().flat_map(GroupConfiguration::members));
        let has_proposed_switchover =
            proposed.is_some_and(|proposed| proposed.term() != configuration.term());
        (!has_proposed_switchover || leader.can_replicas_defer_configurations())
            && members.all(|member| leader.has_member_sealed(member, configuration.version.generation))
    }

    pub(super) fn has_sealed_generation(&self) -> bool {
        self.configuration().is_some_and(|configuration| {
            self.persistent_state.seal == Some((configuration.version.generation, configuration.term()))
        })
    }

    /// The generation that this server has sealed, once that is in its state file.
    pub(super) fn get_stored_seal(&self) -> Option<u64> {
        let stored_seal = self.stored_state.seal.filter(|_| self.has_sealed_generation());
        stored_seal
            .filter(|_| self.stored_state.seal == self.persistent_state.seal)
            .map(|(generation, _)| generation)
    }

    /// A request can arrive after the generation that resulted from it. Nothing would release a seal of that one.
    pub(super) fn seal_generation(&mut self, requested_generation: Option<u64>) {
        if let Some(configuration) = self.configuration().filter(|_| !self.is_forcing_configuration())
            && requested_generation.is_none_or(|generation| generation == configuration.version.generation)
        {
            self.persistent_state.seal = Some((configuration.version.generation, configuration.term()));
        }
    }

    /// Whether this server must not apply `configuration`, because it has sealed that generation.
    pub(super) fn is_blocked_by_seal(&self, configuration: &GroupConfiguration) -> bool {
        self.has_sealed_generation()
            && configuration.is_enabled()
            && self.configuration().is_some_and(|current| {
                current.has_same_generation(configuration) && current.term() != configuration.term()
            })
    }

    /// Call it with proof that the seal will not be used: the master that requested it is in `term` now, or a
    /// member is master in `term` and so has not sealed.
    pub(super) fn apply_deferred_configuration(&mut self, term: Term) {
        if let Some(configuration) =
            self.deferred_configuration.take_if(|configuration| configuration.term() == term)
        {
            self.persistent_state.seal = None;
            self.learn_configuration(configuration);
        }
    }
}
