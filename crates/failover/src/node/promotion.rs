//! Promotion at a sentinel's request.

use std::time::Duration;

use super::Node;
use crate::time::ms;
use crate::{
    GroupConfiguration, IneligibleReason, LinkId, MembershipStatus, Message, PromoteRequest, PromotionMode,
    Rejection, Time,
};

/// A sentinel repeats a request that still applies. An old one must not take effect when a partition ends.
const PROMOTE_REQUEST_TTL: Duration = ms(1000);

/// A sentinel's request that this server become master.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct PendingPromotion {
    pub request: PromoteRequest,
    /// The link on which a rejection is sent.
    pub link: LinkId,
    pub received_at: Time,
}

impl Node {
    pub(super) fn advance_promotion(&mut self) {
        let Some(PendingPromotion { request, link, received_at }) = self.pending_promotion.clone() else {
            return;
        };
        // A master that has lost a member and its voters can be forced like any other server.
        let is_redundant = self.leader.is_some() && request.mode != PromotionMode::ForcedWithoutQuorum;
        if self.clock.poll_deadline(received_at + PROMOTE_REQUEST_TTL) || is_redundant {
            self.pending_promotion = None;
        } else if let Some(rejection) = self.find_promotion_rejection(&request) {
            self.pending_promotion = None;
            self.send(link, Message::Rejected(rejection));
        } else if let Some(configuration) = self.configuration().filter(|_| !self.is_forcing_configuration())
            && request.mode == PromotionMode::ForcedWithoutQuorum
            && let Some(proposal) = self
                .build_promotion_proposal(configuration)
                .filter(|proposal| !proposal.requires_synced_master() || self.is_synced())
        {
            self.force_configuration(GroupConfiguration {
                voters: self.collect_connected_voters(MembershipStatus::InGroup),
                ..proposal
            });
        }
    }

    pub(super) fn build_promotion_proposal(
        &self,
        configuration: &GroupConfiguration,
    ) -> Option<GroupConfiguration> {
        let PendingPromotion { request, .. } = self
            .pending_promotion
            .as_ref()
            .filter(|PendingPromotion { request, .. }| self.find_promotion_rejection(request).is_none())?;
        // The other members can stay only if this server holds every acknowledged write.
        let is_healthy = |run_id| self.leader.as_ref().is_none_or(|leader| leader.is_healthy(run_id));
        let is_retained = |run_id| {
            self.is_in_sync()
                && run_id != self.run_id
                && request.live_run_ids.contains(&run_id)
                && is_healthy(run_id)
        };
        let epoch = request.epoch.max(configuration.epoch.saturating_add(1));
        let is_confirmed_member =
            configuration.has_member(self.run_id) && request.mode != PromotionMode::ForcedWithoutQuorum;
        let mut next_configuration = configuration.to_next_version();
        if request.mode == PromotionMode::ForcedWithoutQuorum
            || request.mode == PromotionMode::Forced && !self.is_in_sync()
        {
            next_configuration.version = next_configuration.version.to_new_branch(self.run_id);
        }
        Some(GroupConfiguration {
            epoch,
            recovery_epoch: if is_confirmed_member { configuration.recovery_epoch } else { epoch },
            master: self.to_member()?,
            replicas: configuration.members().filter(|member| is_retained(member.run_id)).cloned().collect(),
            ..next_configuration
        })
    }

    fn find_promotion_rejection(&self, request: &PromoteRequest) -> Option<Rejection> {
        let Some(configuration) = self.configuration() else { return Some(Rejection::NotInGroup) };
        match request.mode {
            _ if request.term != configuration.term() => Some(Rejection::TermChanged),
            _ if self.is_data_dropped => Some(Rejection::Ineligible(IneligibleReason::DataDropped)),
            PromotionMode::ForcedWithoutQuorum => self
                .collect_connected_voters(MembershipStatus::InGroup)
                .is_empty()
                .then_some(Rejection::NoSentinel),
            // The sentinel reports a loss only if it expected one on `base_version`.
            PromotionMode::BestEffort | PromotionMode::Forced
                if request.base_version != configuration.version && !self.is_in_sync() =>
            {
                Some(Rejection::MembersChanged)
            }
            // The sentinel has compared a restarted server's data with that of the members that it knew.
            PromotionMode::InSync
                if request.base_version != configuration.version
                    && !configuration.has_member(self.run_id) =>
            {
                Some(Rejection::MembersChanged)
            }
            PromotionMode::Forced if !self.has_sealed_generation() => None,
            PromotionMode::InSync if !self.is_in_sync() => Some(Rejection::NotMember),
            _ => self.find_ineligible_reason().map(Rejection::Ineligible),
        }
    }

    /// Why no sentinel should promote this server.
    pub(super) fn find_ineligible_reason(&self) -> Option<IneligibleReason> {
        self.ineligible_reason
            .clone()
            .or(self.is_leaving.then_some(IneligibleReason::ShuttingDown))
            .or_else(|| self.has_sealed_generation().then_some(IneligibleReason::Sealed))
    }

    /// Whether it is a member or a recovered member.
    pub(super) fn is_in_sync(&self) -> bool {
        self.configuration().zip(self.dataset_id).is_some_and(|(configuration, dataset_id)| {
            configuration.has_member(self.run_id) || configuration.has_dataset(dataset_id)
        })
    }

    pub(super) fn is_promotion_forced(&self) -> bool {
        self.pending_promotion.as_ref().is_some_and(|PendingPromotion { request, .. }| {
            matches!(request.mode, PromotionMode::Forced | PromotionMode::ForcedWithoutQuorum)
        })
    }
}
