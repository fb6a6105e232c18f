//! Selects the next master of a protected group, or finds the obstacle that prevents it.
//!
//! In order of preference:
//!
//! 1. A member whose process is still running. It has every acknowledged write in memory.
//! 2. A restarted member whose data is confirmed by another member or by the commit point.
//! 3. The server with the most data, if an operator forces it or if waiting cannot recover more.

use std::cmp::Reverse;
use std::time::Duration;

use super::{FailoverRequest, GroupView, ServerView};
use crate::consensus::DatasetComparison;
use crate::time::ms;
use crate::{
    Clock, Endpoint, ForceCommand, GroupConfiguration, Member, NodeStatus, Obstacle, PromotionMode, Time,
};

/// When all servers restart at once, those that start later have this long to report their data.
const RESTART_GRACE_PERIOD: Duration = ms(700);

/// The selected server.
pub(super) struct Successor<'a> {
    pub address: Endpoint,
    pub status: &'a NodeStatus,
    pub mode: PromotionMode,
    /// It is known to have every acknowledged write.
    pub is_in_sync: bool,
}

/// A server that has loaded its data.
#[derive(Clone, Copy)]
struct Candidate<'a> {
    address: &'a Endpoint,
    status: &'a NodeStatus,
    link_opened_at: Time,
}

impl<'a> Candidate<'a> {
    fn from_server(server: &ServerView<'a>) -> Option<Self> {
        let status = server.status.filter(|status| status.dataset_id.is_some())?;
        Some(Candidate { address: server.address, status, link_opened_at: server.link_opened_at })
    }

    fn into_successor(self, mode: PromotionMode, is_in_sync: bool) -> Successor<'a> {
        Successor { address: self.address.clone(), status: self.status, mode, is_in_sync }
    }
}

/// One run of the selection rules.
pub(super) struct Selector<'a> {
    group: &'a GroupView<'a>,
    configuration: &'a GroupConfiguration,
    is_forced: bool,
    target: Option<&'a Endpoint>,
    candidates: Vec<Candidate<'a>>,
}

impl<'a> Selector<'a> {
    pub fn new(group: &'a GroupView<'a>, request: Option<&'a FailoverRequest>) -> Self {
        Selector {
            group,
            configuration: group.configuration,
            is_forced: request.is_some_and(|request| request.is_forced),
            target: request.and_then(|request| request.target.as_ref()),
            candidates: group.servers.iter().filter_map(Candidate::from_server).collect(),
        }
    }

    /// Treats a server whose status is not current as unreachable.
    pub fn with_current_statuses_only(self) -> Self {
        let current_servers = self.group.servers.iter().filter(|server| server.is_status_current);
        Selector { candidates: current_servers.filter_map(Candidate::from_server).collect(), ..self }
    }

    pub fn select(&self, clock: &mut Clock) -> Result<Successor<'a>, Obstacle> {
        let mut successor = self.select_by_data(clock)?;
        let lacks_voters = lacks_voter_majority(self.configuration, successor.status);
        if self.is_forced {
            let bypasses_voters = lacks_voters || successor.status.ineligible_reason.is_some();
            successor.mode =
                if bypasses_voters { PromotionMode::ForcedWithoutQuorum } else { PromotionMode::Forced };
        } else if lacks_voters && self.group.is_master_down() {
            let voter_count = successor.status.connected_voter_count;
            return Err(build_voter_obstacle(self.group, voter_count, Some(successor.address)));
        }
        Ok(successor)
    }

    fn select_by_data(&self, clock: &mut Clock) -> Result<Successor<'a>, Obstacle> {
        let is_eligible =
            |candidate: &Candidate| is_eligible(self.group, *candidate, self.is_forced, self.target);
        let eligible = Vec::from_iter(self.candidates.iter().copied().filter(is_eligible));
        if let Some(member) = find_best_running_member(self.configuration, &eligible) {
            return Ok(member.into_successor(PromotionMode::InSync, true));
        }
        if let Some(successor) = self.select_restarted_member(clock, &eligible)? {
            return Ok(successor);
        }
        let most_advanced = eligible.iter().copied().max_by_key(|Candidate { status, .. }| {
            (status.position, Reverse((get_priority_rank(status), status.run_id)))
        });
        // In a switchover, the master first adds the target as a member.
        let is_switchover_target = self.target.is_some() && !self.group.is_master_down();
        if let Some(candidate) = most_advanced.filter(|_| self.is_forced || is_switchover_target) {
            return Ok(candidate.into_successor(PromotionMode::InSync, false));
        }
        if let Some(candidate) = self.select_during_bootstrap(clock, &eligible)? {
            return Ok(candidate.into_successor(PromotionMode::BestEffort, false));
        }
        self.check_no_data_is_missing(clock)?;
        let candidate = most_advanced.filter(|_| self.target.is_none()).ok_or(Obstacle::NoEligibleServer)?;
        let is_ineligible_and_ahead = |other: &Candidate| {
            other.status.ineligible_reason.is_some() && other.status.position > candidate.status.position
        };
        if let Some(other) = self.iter_enrolled().find(is_ineligible_and_ahead) {
            let force_command = build_force_command(self.group);
            return Err(Obstacle::BestServerIneligible { server: other.address.clone(), force_command });
        }
        Ok(candidate.into_successor(PromotionMode::BestEffort, false))
    }

    fn iter_enrolled(&self) -> impl Iterator<Item = Candidate<'a>> {
        self.candidates.iter().copied().filter(|candidate| self.group.voter.is_enrolled(candidate.status))
    }

    fn select_restarted_member(
        &self,
        clock: &mut Clock,
        eligible: &[Candidate<'a>],
    ) -> Result<Option<Successor<'a>>, Obstacle> {
        if !self.is_forced && !self.group.is_master_down() {
            return Ok(None);
        }
        let servers = self.iter_enrolled().map(|candidate| candidate.status).collect();
        let comparison = DatasetComparison { configuration: self.configuration, servers };
        let Some(candidate) = find_best_restarted_server(&comparison, eligible) else { return Ok(None) };
        let is_confirmed = match self.confirm_data(clock, &comparison, candidate) {
            Ok(()) => true,
            Err(_) if self.is_forced => false,
            Err(obstacle) => return Err(obstacle),
        };
        // It may not be a member, but have all of a member's data and more.
        let is_member = has_member_data(self.configuration, candidate.status);
        let mode = if is_member { PromotionMode::InSync } else { PromotionMode::BestEffort };
        Ok(Some(candidate.into_successor(mode, is_confirmed)))
    }

    /// Fails while the files of `candidate` may have been rolled back, and waiting could reveal that.
    fn confirm_data(
        &self,
        clock: &mut Clock,
        comparison: &DatasetComparison,
        candidate: Candidate,
    ) -> Result<(), Obstacle> {
        let missing_members = self.list_member_addresses(|member| self.find_member_status(member).is_none());
        let final_offset = self.group.voter.get_final_commit_offset();
        let delay = if missing_members.is_empty() && !comparison.is_behind_any_member(candidate.status) {
            // With a sole member, a server that has not reported yet may have more data than it.
            let has_all_servers = self.candidates.len() == self.group.servers.len();
            if has_all_servers || !self.configuration.replicas.is_empty() {
                Duration::ZERO
            } else {
                RESTART_GRACE_PERIOD
            }
        } else if comparison.is_confirmed_by_two_members(candidate.status)
            || !self.configuration.version.is_active
        {
            RESTART_GRACE_PERIOD
        } else if final_offset.is_some_and(|offset| candidate.status.position.offset >= offset) {
            self.group.down_after.max(RESTART_GRACE_PERIOD)
        } else {
            let force_command = build_force_command(self.group);
            return Err(Obstacle::UnconfirmedData {
                server: candidate.address.clone(),
                missing_members,
                force_command,
            });
        };
        if clock.poll_deadline(candidate.link_opened_at + delay) {
            Ok(())
        } else {
            Err(Obstacle::AwaitingRestarts)
        }
    }

    fn list_member_addresses(&self, predicate: impl Fn(&Member) -> bool) -> Vec<Endpoint> {
        self.configuration
            .members()
            .filter(|member| predicate(member))
            .map(|member| member.addr.clone())
            .collect()
    }

    /// Returns the status of the server that has the directory of `member`, or else its address.
    fn find_member_status(&self, member: &Member) -> Option<&'a NodeStatus> {
        let has_address =
            |candidate: &Candidate| self.group.dns_cache.is_same_endpoint(candidate.address, &member.addr);
        let directory_owner =
            self.iter_enrolled().find(|candidate| candidate.status.has_directory_of(member));
        directory_owner.or_else(|| self.iter_enrolled().find(has_address)).map(|candidate| candidate.status)
    }

    /// Under a pending configuration, as in an unprotected group, any server with the group's data is
    /// promoted once the master has not replied for `down_after`.
    fn select_during_bootstrap(
        &self,
        clock: &mut Clock,
        eligible: &[Candidate<'a>],
    ) -> Result<Option<Candidate<'a>>, Obstacle> {
        let master = &self.group.master;
        let Some(unanswered_since) =
            master.unanswered_since.filter(|_| !self.configuration.version.is_active)
        else {
            return Ok(None);
        };
        let has_master_data = |status: &NodeStatus| {
            status.replication_ids.iter().any(|id| Some(id.as_str()) == master.replication_id)
        };
        let best_candidate = (eligible.iter().copied())
            .filter(|Candidate { status, .. }| {
                has_master_data(status) || self.group.voter.has_group_data(status)
            })
            .max_by_key(|Candidate { status, .. }| (has_master_data(status), status.position.offset));
        if best_candidate.is_some() && !clock.poll_deadline(unanswered_since + self.group.down_after) {
            return Err(Obstacle::AwaitingMaster);
        }
        Ok(best_candidate)
    }

    /// Fails while an unreachable server may have more data than the candidates.
    fn check_no_data_is_missing(&self, clock: &mut Clock) -> Result<(), Obstacle> {
        let has_lost_writes = |status: &NodeStatus| !has_member_data(self.configuration, status);
        let members = self
            .list_member_addresses(|member| !self.find_member_status(member).is_some_and(has_lost_writes));
        if !members.is_empty() {
            return Err(Obstacle::AwaitingMembers {
                members,
                force_command: build_force_command(self.group),
            });
        }
        let may_have_more_data = |server: &&ServerView| {
            let is_same = |address: &Endpoint| self.group.dns_cache.is_same_endpoint(address, server.address);
            !server.is_excluded
                && !self
                    .iter_enrolled()
                    .any(|candidate| is_same(candidate.address) && has_lost_writes(candidate.status))
                && !self.configuration.members().any(|member| is_same(&member.addr))
        };
        let non_members = self.group.servers.iter().filter(may_have_more_data);
        let non_members = Vec::from_iter(non_members.map(|server| server.address.clone()));
        let down_since = self.group.master.down_since.unwrap_or(clock.now);
        if non_members.is_empty() || clock.poll_deadline(down_since + self.group.failover_timeout) {
            return Ok(());
        }
        Err(Obstacle::AwaitingNonMembers(non_members))
    }
}

fn is_eligible(group: &GroupView, candidate: Candidate, is_forced: bool, target: Option<&Endpoint>) -> bool {
    let GroupView { configuration, voter, .. } = group;
    let Candidate { address, status, .. } = candidate;
    let is_forced_target = is_forced && target == Some(address);
    let was_never_enrolled = status.group_id.is_none() && status.former_group_id.is_none();
    // A master that has lost both a member and its voters can continue only by FORCE.
    let can_succeed_itself =
        is_forced && group.is_master_waiting() && lacks_voter_majority(configuration, status);
    (voter.is_enrolled(status) || is_forced_target && was_never_enrolled)
        && (status.run_id != configuration.master.run_id || can_succeed_itself)
        && target.is_none_or(|target| target == address)
        && (is_forced || status.ineligible_reason.is_none())
        && (status.priority > 0 || is_forced_target || has_master_dataset(configuration, status))
}

/// `server` is the one to which only `voter_count` voters are connected, or `None` for the coordinator's owner.
pub(super) fn build_voter_obstacle(
    group: &GroupView,
    voter_count: usize,
    server: Option<Endpoint>,
) -> Obstacle {
    let majority_size = group.configuration.majority_size();
    Obstacle::TooFewVoters { voter_count, majority_size, server, force_command: build_force_command(group) }
}

fn build_force_command(group: &GroupView) -> ForceCommand {
    let candidates = group.servers.iter().filter_map(Candidate::from_server);
    let needs_target = !candidates.clone().any(|candidate| is_eligible(group, candidate, true, None));
    let target = candidates
        .filter(|candidate| needs_target && is_eligible(group, *candidate, true, Some(candidate.address)))
        .max_by_key(|Candidate { address, status, .. }| {
            (group.voter.is_enrolled(status), status.position, *address == group.master.address)
        });
    ForceCommand {
        group: group.configuration.slots.is_none().then(|| group.name.to_owned()),
        target: target.map(|target| target.address.clone()),
        is_target_unenrolled: target.is_some_and(|target| !group.voter.is_enrolled(target.status)),
    }
}

/// Whether the server is a member, or has restarted with a member's dataset id.
fn has_member_data(configuration: &GroupConfiguration, status: &NodeStatus) -> bool {
    configuration.has_member(status.run_id)
        || status.dataset_id.is_some_and(|id| configuration.has_dataset(id))
}

fn has_master_dataset(configuration: &GroupConfiguration, status: &NodeStatus) -> bool {
    status.dataset_id == Some(configuration.master.dataset_id)
}

fn lacks_voter_majority(configuration: &GroupConfiguration, status: &NodeStatus) -> bool {
    status.connected_voter_count < configuration.majority_size()
}

/// A lower rank is better, and priority 0 has the highest.
fn get_priority_rank(status: &NodeStatus) -> u32 {
    status.priority.wrapping_sub(1)
}

fn find_best_running_member<'a>(
    configuration: &GroupConfiguration,
    eligible: &[Candidate<'a>],
) -> Option<Candidate<'a>> {
    let members =
        eligible.iter().copied().filter(|candidate| configuration.has_member(candidate.status.run_id));
    members.min_by_key(|Candidate { status, .. }| {
        let lacks_voters = lacks_voter_majority(configuration, status);
        (lacks_voters, status.is_degraded, get_priority_rank(status), Reverse(status.position), status.run_id)
    })
}

/// Among the servers with the most data, prefers members, and then the former master.
fn find_best_restarted_server<'a>(
    comparison: &DatasetComparison<'a>,
    eligible: &[Candidate<'a>],
) -> Option<Candidate<'a>> {
    let configuration = comparison.configuration;
    let most_complete =
        comparison.find_most_complete(&Vec::from_iter(eligible.iter().map(|candidate| candidate.status)));
    let candidates = eligible.iter().copied().filter(|candidate| most_complete.contains(&candidate.status));
    candidates.min_by_key(|Candidate { status, .. }| {
        (
            lacks_voter_majority(configuration, status),
            !has_member_data(configuration, status),
            !has_master_dataset(configuration, status),
            get_priority_rank(status),
            status.run_id,
        )
    })
}
