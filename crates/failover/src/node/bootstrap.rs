//! Bootstraps a group's first configuration.
//!
//! There are three steps, and the group can fail over at each. Every sentinel acknowledges the bootstrap. The
//! master installs a pending configuration in which it is the only member. The configuration becomes active
//! once a replica is a member.

use super::{AofSyncState, Node};
use crate::{
    BootstrapRequest, ConfigurationVersion, GroupConfiguration, GroupId, Member, MembershipStatus,
    ProtectionReason, SentinelId, VoterInfo,
};

impl Node {
    /// Every sentinel must acknowledge, so that none is in the middle of an unprotected failover.
    pub(super) fn advance_bootstrap(&mut self) {
        if self.group_id().is_some() {
            return;
        }
        if self.is_awaiting_enrolment || self.find_bootstrap_blocker().is_some() {
            return self.bootstrap_request = None;
        }
        let Some(master) = self.to_member() else { return };
        let request = self.bootstrap_request.take().unwrap_or_else(|| {
            let attempt_id = GroupId::generate(&mut self.seed);
            BootstrapRequest {
                attempt_id,
                abort_configuration: self
                    .build_initial_configuration(attempt_id, master.clone())
                    .to_aborted(),
            }
        });
        let attempt_id = self.bootstrap_request.insert(request).attempt_id;
        if self.iter_sentinels().all(|sentinel| sentinel.acknowledged_bootstrap_id == Some(attempt_id))
            && self.aof_sync == AofSyncState::On
        {
            self.force_configuration(self.build_initial_configuration(attempt_id, master));
        }
    }

    /// Reuses the group id of a disabled configuration, so that servers that missed the disabling can take
    /// part again.
    fn build_initial_configuration(&self, attempt_id: GroupId, master: Member) -> GroupConfiguration {
        let disabled_configuration = self.configuration.as_ref();
        let generation = disabled_configuration
            .map_or(0, |configuration| configuration.version.generation)
            .saturating_add(1);
        let epochs = self
            .iter_views()
            .map(|view| view.config_epoch)
            .chain(disabled_configuration.map(|configuration| configuration.epoch));
        let epoch = epochs.max().unwrap_or(0);
        GroupConfiguration {
            group_id: disabled_configuration.map_or(attempt_id, |configuration| configuration.group_id),
            version: ConfigurationVersion {
                generation,
                is_active: false,
                creator_run_id: self.run_id,
                sequence: 1,
            },
            epoch,
            master,
            replicas: Vec::new(),
            voters: self.collect_connected_voters(MembershipStatus::BootstrapMaster),
            sync_timeout: self.server_state.sync_timeout,
            // An unprotected failover may have lost writes of an earlier epoch.
            recovery_epoch: epoch,
            slots: None,
        }
    }

    /// Why the next version of a pending configuration, with `replica_count` other members, cannot be active.
    pub(super) fn find_activation_blocker(
        &self,
        configuration: &GroupConfiguration,
        replica_count: usize,
    ) -> Option<ProtectionReason> {
        if replica_count == 0 && self.server_state.max_members > 1 {
            return Some(ProtectionReason::NoReplicaMember);
        }
        if configuration.slots.is_some() {
            return (replica_count == 0).then_some(ProtectionReason::NoReplicaMember);
        }
        // A voter that has not stored the configuration may still abort the bootstrap.
        let has_stored = |voter: &&VoterInfo| {
            self.iter_sentinels().any(|sentinel| sentinel.has_stored(voter, configuration))
        };
        let missing_voter = configuration.voters.iter().find(|voter| !has_stored(voter))?;
        Some(ProtectionReason::UnconfirmedVoter(missing_voter.addr.clone()))
    }

    /// Why this server, which is in no group, does not bootstrap one.
    pub(super) fn find_bootstrap_blocker(&self) -> Option<ProtectionReason> {
        let voters = self.collect_connected_voters(MembershipStatus::BootstrapMaster);
        let is_voter =
            |id: &SentinelId| voters.iter().any(|voter| voter.sentinel_id.as_str().starts_with(id.as_str()));
        let missing_sentinel =
            self.iter_views().flat_map(|view| &view.other_sentinels).find(|(id, _)| !is_voter(id));
        let quorum = self.get_quorum();
        Some(if let Some(master) = &self.server_state.replicaof {
            ProtectionReason::NotEnrolled(master.clone())
        } else if !self.server_state.is_protection_enabled {
            ProtectionReason::Disabled
        } else if self.iter_views().next().is_none() {
            ProtectionReason::NoSentinel
        } else if self.iter_views().any(|view| view.membership != MembershipStatus::BootstrapMaster) {
            ProtectionReason::DisputedMaster
        } else if let Some((_, addr)) = missing_sentinel {
            ProtectionReason::UnlinkedSentinel(addr.clone())
        } else if let Some(id) = self.server_state.sentinel_id_prefixes.iter().find(|id| !is_voter(id)) {
            ProtectionReason::ClassicSentinel(*id)
        } else if voters.len() < quorum {
            ProtectionReason::TooFewSentinels { quorum, sentinel_count: voters.len() }
        } else if !self.server_state.has_kvd_replica {
            ProtectionReason::NoKvdReplica
        } else {
            ProtectionReason::IneligibleMaster(self.ineligible_reason.clone()?)
        })
    }
}
