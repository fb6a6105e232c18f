//! The status that the server reports to sentinels and operators.

use std::collections::BTreeSet;
use std::time::Duration;

use super::leader::LeaderState;
use super::{AofSyncState, LogEvent, Node, Role};
use crate::ProtectionState::{Degraded, Protected, Unprotected, Waiting};
use crate::time::ms;
use crate::{
    GroupConfiguration, IneligibleReason, MembershipStatus, NodeStatus, ProtectionReason, ProtectionStatus,
    SentinelId, VoterCounts,
};

/// Members that respond need no longer than this to seal a generation, unless they cannot.
const SEAL_TIMEOUT: Duration = ms(2500);

impl Node {
    pub(super) fn build_status(&self) -> NodeStatus {
        let server_state = &self.server_state;
        let master_term = self.leader.as_ref().filter(|leader| leader.is_serving()).map(|leader| leader.term);
        NodeStatus {
            probe_id: 0,
            run_id: self.run_id,
            dataset_id: self.dataset_id.filter(|_| !self.is_data_dropped),
            group_id: self.group_id(),
            former_group_id: self.former_group_id,
            bootstrap_request: self
                .bootstrap_request
                .clone()
                .filter(|_| self.aof_sync == AofSyncState::On)
                .map(Box::new),
            is_foreign: self.iter_views().any(|view| view.membership == MembershipStatus::Foreign),
            master_term,
            replicaof: server_state.replicaof.clone().filter(|_| self.role == Role::Unmanaged),
            replication_ids: server_state.replication_ids.clone(),
            position: self.compute_position(),
            priority: server_state.priority,
            ineligible_reason: self.find_ineligible_reason(),
            is_hung: server_state.is_hung,
            replicas: server_state.replicas.clone(),
            connected_voter_count: self.count_connected_voters(),
            protection: self.get_protection_status(),
            commit_offset: self.commit_offset().unwrap_or(0),
            write_blocker: self.get_write_blocker(),
            commit_point: self.get_commit_point(),
            has_failed: self.leader.as_ref().is_some_and(|leader| leader.has_failed),
            is_degraded: self.is_degraded(),
            former_dataset_ids: self.persistent_state.former_dataset_ids.clone(),
            may_be_divergent: self.persistent_state.may_be_divergent,
            has_started_empty: self.has_started_empty && !self.has_other_sentinels(),
            peers: BTreeSet::from_iter(
                self.iter_peers().filter_map(|(addr, _)| addr).chain(self.get_former_members()),
            )
            .into_iter()
            .cloned()
            .collect(),
            connectivity_query: self.leader.as_ref().and_then(LeaderState::get_connectivity_query),
            connectivity_report: self.build_connectivity_report(),
            node_id: self.node_id(),
            down_verdicts: self.shard_goal.as_ref().map(|_| self.collect_down_verdicts()).unwrap_or_default(),
        }
    }

    /// Whether a sentinel of another group monitors this server, or takes it for the master of a group
    /// without a configuration.
    fn has_other_sentinels(&self) -> bool {
        let is_connected = |id: &SentinelId| {
            self.iter_views().any(|view| view.voter.sentinel_id.as_str().starts_with(id.as_str()))
        };
        self.iter_views().any(|view| view.membership == MembershipStatus::BootstrapMaster)
            || !self.server_state.sentinel_id_prefixes.iter().all(is_connected)
    }

    /// The group's state as this server sees it, with the reason.
    pub fn get_protection_status(&self) -> ProtectionStatus {
        let status = match (self.configuration(), &self.leader) {
            (Some(configuration), Some(leader)) => self.get_master_protection_status(configuration, leader),
            (Some(configuration), None) => self.get_replica_protection_status(configuration),
            (None, _) if self.expected_group_id.is_some() => {
                Waiting.with_reason(ProtectionReason::GroupNotFound)
            }
            (None, _) => Unprotected
                .with_reason(self.find_bootstrap_blocker().unwrap_or(ProtectionReason::Bootstrapping)),
        };
        match status.reason {
            // Their remedies are commands that a cluster node refuses.
            ProtectionReason::GroupNotFound | ProtectionReason::ClonedDirectory
                if self.shard_goal.is_some() =>
            {
                Waiting.with_reason(ProtectionReason::ShardNotFound)
            }
            _ => status,
        }
    }

    fn get_replica_protection_status(&self, configuration: &GroupConfiguration) -> ProtectionStatus {
        if !self.server_state.is_loaded {
            Waiting.with_reason(ProtectionReason::Loading)
        } else if self.is_clone() {
            Waiting.with_reason(ProtectionReason::ClonedDirectory)
        } else if !self.is_master_connected() {
            Waiting.with_reason(match self.iter_views().next() {
                Some(_) => ProtectionReason::NoMasterLink(configuration.master.addr.clone()),
                None => ProtectionReason::GroupNotFound,
            })
        } else {
            let (state, group_reason) = if !configuration.version.is_active {
                (Unprotected, ProtectionReason::Bootstrapping)
            } else if configuration.replicas.is_empty() {
                (Degraded, ProtectionReason::SoleMember)
            } else {
                (Protected, ProtectionReason::None)
            };
            let own_reason = self
                .ineligible_reason
                .clone()
                .filter(|reason| state == Protected || matches!(reason, IneligibleReason::MissingModule(_)));
            state.with_reason(own_reason.map_or(group_reason, ProtectionReason::IneligibleReplica))
        }
    }

    fn get_master_protection_status(
        &self,
        configuration: &GroupConfiguration,
        leader: &LeaderState,
    ) -> ProtectionStatus {
        let minority = (!self.has_voter_majority()).then(|| VoterCounts {
            connected_count: self.count_connected_voters(),
            total_count: configuration.voters.len(),
            is_shard: configuration.slots.is_some(),
        });
        let has_timed_out = |started_at| {
            self.server_state.is_protection_enabled && self.clock.now >= started_at + SEAL_TIMEOUT
        };
        let sync_timeout = configuration.sync_timeout;
        let reduced_state = if configuration.version.is_active { Degraded } else { Unprotected };
        if leader.is_suspended {
            let failed_member =
                configuration.replicas.iter().find(|member| !leader.is_healthy(member.run_id));
            let member = failed_member.map(|member| member.addr.clone());
            Waiting.with_reason(ProtectionReason::RemovalBlocked { member, minority })
        } else if !leader.is_serving() {
            Waiting.with_reason(ProtectionReason::Promoting)
        } else if let Some(counts) = minority
            && leader.get_reconfiguration_start(configuration).is_some_and(has_timed_out)
        {
            reduced_state.with_reason(ProtectionReason::ReconfigurationBlocked(counts))
        } else if configuration.replicas.is_empty()
            && let Some(replica) =
                leader.replicas.values().find(|replica| replica.is_round_trip_too_high(sync_timeout))
            && let Some(member) = replica.last_response.as_ref().and_then(|response| response.member.as_ref())
        {
            reduced_state.with_reason(ProtectionReason::RoundTripTooHigh {
                replica: member.addr.clone(),
                sync_timeout,
            })
        } else if configuration.replicas.is_empty()
            && let Some(reason) = self.describe_missing_module(leader)
        {
            reduced_state.with_reason(reason)
        } else if !configuration.version.is_active {
            let blocker = self.find_activation_blocker(configuration, configuration.replicas.len());
            Unprotected.with_reason(blocker.unwrap_or(ProtectionReason::Bootstrapping))
        } else if configuration.replicas.is_empty() {
            Degraded.with_reason(ProtectionReason::SoleMember)
        } else if let Some(counts) = minority {
            Degraded.with_reason(ProtectionReason::NoVoterMajority(counts))
        } else {
            Protected.with_reason(ProtectionReason::None)
        }
    }

    fn describe_missing_module(&self, leader: &LeaderState) -> Option<ProtectionReason> {
        leader.replicas.values().filter(|replica| replica.link.is_some()).find_map(|replica| {
            let module_name = replica.find_missing_module(&self.server_state.module_names)?.clone();
            let member = replica.last_response.as_ref()?.member.as_ref()?;
            Some(ProtectionReason::MissingModule { replica: member.addr.clone(), module_name })
        })
    }

    pub(super) fn log_protection(&mut self) {
        let is_standalone =
            self.links.is_empty() && self.group_id().is_none() && self.last_logged_protection.is_none();
        if self.dataset_id.is_none() || is_standalone {
            return;
        }
        let status = self.get_protection_status();
        if self.last_logged_protection.replace(status.clone()) != self.last_logged_protection {
            let is_shard_starting = self.shard_goal.is_some()
                && matches!(status.reason, ProtectionReason::ShardNotFound | ProtectionReason::Promoting);
            let is_connecting =
                is_shard_starting || self.follower.is_some() && self.iter_views().next().is_some();
            self.log(LogEvent::ProtectionChanged { status, is_connecting });
        }
    }
}
