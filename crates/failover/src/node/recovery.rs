//! Recovery without a majority of the voters, once every member is running again.
//!
//! The process that now has the master's data directory performs the forced reconfiguration in place of the
//! master. Every member seals the generation, and the server with the most data is master in the next one.

use std::time::Duration;

use super::reconfiguration::VOTER_CONNECT_TIMEOUT;
use super::{LogEvent, Node};
use crate::consensus::DatasetComparison;
use crate::time::ms;
use crate::{Endpoint, GroupConfiguration, Member, NodeStatus, PeerState, VoterInfo};

/// No other member can confirm an only member's data, so the other servers get this long to report theirs.
const SOLE_MEMBER_DELAY: Duration = ms(1500);

/// A server of the group, and its address.
type Server<'a> = (&'a Endpoint, &'a PeerState);

impl Node {
    pub(super) fn advance_recovery(&mut self) {
        self.is_recovering = false;
        let Some(started_at) = self.discovery.as_ref().map(|discovery| discovery.started_at) else { return };
        let Some(configuration) =
            self.configuration().filter(|configuration| self.can_recover(configuration)).cloned()
        else {
            return;
        };
        let is_sole_member = self.iter_other_members(&configuration).next().is_none();
        if !self.clock.poll_deadline(
            started_at + if is_sole_member { SOLE_MEMBER_DELAY } else { VOTER_CONNECT_TIMEOUT },
        ) {
            return;
        }
        let is_sealed = |state: &PeerState| state.sealed_generation == Some(configuration.version.generation);
        let peers = self.iter_peers().filter(|(_, state)| state.term == configuration.term());
        let peers = Vec::from_iter(peers.filter_map(|(addr, state)| Some((addr?, state))));
        let has_voter_majority =
            |status: &NodeStatus| status.connected_voter_count >= configuration.majority_size();
        // Members that have sealed the generation cannot be promoted in any other way.
        let is_needed = peers.iter().any(|(_, state)| is_sealed(state))
            || !self.has_voter_majority()
                && !peers.iter().any(|(_, state)| has_voter_majority(&state.status));
        let members = Vec::from_iter(
            self.iter_other_members(&configuration).map(|member| find_directory_owner(&peers, member)),
        );
        if !is_needed || members.contains(&None) {
            return;
        }
        let (Some(local_state), Some(local_addr)) = (self.build_peer_state(), self.find_local_addr()) else {
            return;
        };
        let servers = Vec::from_iter([(&local_addr, &local_state)].into_iter().chain(peers.iter().copied()));
        let Some(next_configuration) = self.propose_recovery(&configuration, &servers) else { return };
        let is_ready = (next_configuration.master.run_id != self.run_id || self.is_synced())
            && peers.iter().all(|(_, state)| {
                let is_involved = next_configuration.has_member(state.status.run_id)
                    || self
                        .iter_other_members(&configuration)
                        .any(|member| state.status.has_directory_of(member));
                !is_involved || is_sealed(state)
            });
        self.is_recovering = true;
        if is_ready {
            self.log(LogEvent::RecoveringWithoutVoters);
            self.force_configuration(next_configuration);
        }
    }

    fn can_recover(&self, configuration: &GroupConfiguration) -> bool {
        (configuration.version.is_active || configuration.slots.is_some())
            && configuration.master.run_id != self.run_id
            && self.has_directory_of(&configuration.master)
            && !self.is_forcing_configuration()
            && !self.has_live_master()
            && !self.is_promotion_forced()
    }

    /// Includes the replicas that the master may have added without learning of the decision.
    pub(super) fn iter_other_members<'a>(
        &'a self,
        configuration: &'a GroupConfiguration,
    ) -> impl Iterator<Item = &'a Member> {
        configuration.replicas.iter().chain(&self.persistent_state.proposed_members)
    }

    fn find_local_addr(&self) -> Option<Endpoint> {
        let find_addr_from_peers = || self.iter_peers().find_map(|(_, state)| state.recipient.clone());
        let find_socket_addr = || self.links.values().find_map(|link| link.local_addr.clone());
        self.get_local_addr().or_else(find_addr_from_peers).or_else(find_socket_addr)
    }

    /// The first of `servers` is this one.
    fn propose_recovery(
        &self,
        configuration: &GroupConfiguration,
        servers: &[Server],
    ) -> Option<GroupConfiguration> {
        let new_voters = self.find_replacement_voters(configuration);
        let is_intact = |member: &Member| {
            servers.iter().any(|(_, state)| state.status.dataset_id == Some(member.dataset_id))
        };
        let is_sole_member = self.iter_other_members(configuration).next().is_none();
        // Its directory may be an old disk image, while the group is running and unreachable.
        let has_voter_majority = new_voters.is_some() || self.has_voter_majority();
        if is_sole_member && !has_voter_majority && !servers.iter().any(|(_, state)| state.requests_promotion)
        {
            return None;
        }
        // The master may have removed members without storing that, but it was the only member only while it
        // synced every write.
        let may_have_been_sole_member = is_sole_member || self.persistent_state.has_lost_synced_writes;
        let is_lossless = is_intact(&configuration.master)
            || !may_have_been_sole_member && self.iter_other_members(configuration).all(is_intact);
        // Here no seal keeps the voters from promoting another server. A sentinel would report that promotion,
        // but not on a link that a partition has stalled.
        if (is_sole_member || !is_lossless)
            && new_voters.iter().flatten().any(|voter| !self.is_voter_active(voter.acceptor_id))
        {
            return None;
        }
        // A shard's own nodes monitor it too, so new voters do not show that the old ones are gone. Those may
        // have promoted another server on the other side of a partition.
        if let (Some(voters), false) =
            (new_voters.as_ref().filter(|_| configuration.slots.is_some()), is_lossless)
        {
            let is_connected =
                |old: &&VoterInfo| voters.iter().any(|voter| voter.sentinel_id == old.sentinel_id);
            if configuration.voters.iter().filter(is_connected).count() < configuration.majority_size() {
                return None;
            }
        }
        if is_lossless {
            let members = self.select_members(configuration, servers)?;
            let epochs = self.iter_views().map(|view| view.config_epoch);
            let epoch = epochs.fold(configuration.epoch, Ord::max).saturating_add(1);
            let (master, replicas) = members.split_first()?;
            let master = master.clone();
            let replicas = replicas.to_vec();
            let next_configuration = GroupConfiguration {
                epoch,
                recovery_epoch: epoch,
                master,
                replicas,
                ..configuration.to_next_version()
            };
            return Some(next_configuration.into_next_generation(
                self.run_id,
                new_voters.unwrap_or_else(|| configuration.voters.clone()),
            ));
        }
        // The new voters select the master as after any such loss, and report the loss.
        let mut next_configuration = configuration.to_next_version();
        next_configuration.replicas.retain(|member| !is_intact(member));
        for member in next_configuration.replicas.iter_mut().chain([&mut next_configuration.master]) {
            member.addr = find_directory_owner(servers, member)?.0.clone();
        }
        // Only a new generation releases a member that has sealed this one.
        let is_sealed = servers
            .iter()
            .any(|(_, state)| state.sealed_generation == Some(configuration.version.generation));
        Some(next_configuration.into_next_generation(
            self.run_id,
            new_voters.or_else(|| is_sealed.then(|| configuration.voters.clone()))?,
        ))
    }

    /// The new master, and then the members that have the same data.
    fn select_members(&self, configuration: &GroupConfiguration, servers: &[Server]) -> Option<Vec<Member>> {
        let comparison = DatasetComparison {
            configuration,
            servers: servers.iter().map(|(_, state)| &state.status).collect(),
        };
        let is_eligible = |state: &PeerState| {
            state.is_eligible && (state.status.priority > 0 || state.status.run_id == self.run_id)
        };
        let eligible = servers.iter().filter(|(_, state)| is_eligible(state)).map(|(_, state)| &state.status);
        let most_complete = comparison.find_most_complete(&Vec::from_iter(eligible));
        let mut selected =
            Vec::from_iter(servers.iter().filter(|(_, state)| most_complete.contains(&&state.status)));
        selected.sort_by_key(|(_, PeerState { status, requests_promotion, .. })| {
            (!requests_promotion, status.run_id != self.run_id, status.priority, status.run_id)
        });
        selected.dedup_by_key(|(_, state)| state.status.run_id);
        let master = &selected.first()?.1.status;
        // The configuration may be outdated, so a member that has more data blocks the recovery even if it is
        // ineligible.
        if comparison.is_behind_any_member(master) {
            return None;
        }
        // Any other server may have too long a round trip, and could not be removed until there are voters
        // again.
        selected.retain(|(_, PeerState { status, .. })| {
            let was_member = configuration.members().any(|member| status.has_directory_of(member));
            status.run_id == master.run_id
                || was_member && status.replication_ids.first() == master.replication_ids.first()
        });
        selected.truncate(self.server_state.max_members.max(1));
        let to_member = |(addr, state): &Server| {
            Some(Member {
                run_id: state.status.run_id,
                dataset_id: state.status.dataset_id?,
                addr: (*addr).clone(),
                node_id: state.status.node_id,
            })
        };
        selected.into_iter().map(to_member).collect()
    }
}

fn find_directory_owner<'a>(servers: &[Server<'a>], member: &Member) -> Option<Server<'a>> {
    servers.iter().copied().find(|(_, state)| state.status.has_directory_of(member))
}
