//! Which sentinels a master keeps as voters.

use std::time::Duration;

use crate::node::Node;
use crate::node::leader::LeaderState;
use crate::time::ms;
use crate::{GroupConfiguration, MembershipStatus, VoterInfo};

/// The fewest voters that tolerate the failure of one.
const MIN_VOTERS: usize = 3;
const MAX_VOTERS: usize = 31;
/// How long several voters may be disconnected before they are removed.
const MISSING_VOTERS_TIMEOUT: Duration = ms(10_000);

impl Node {
    pub(in crate::node) fn record_missing_voters(
        &self,
        configuration: &GroupConfiguration,
        leader: &mut LeaderState,
    ) {
        let are_missing = self.count_connected_voters() + 1 < configuration.voters.len();
        leader.voters_missing_since =
            are_missing.then(|| leader.voters_missing_since.unwrap_or(self.clock.now));
    }

    /// The voters of the next version, if they are to change.
    pub(in crate::node) fn propose_voters(
        &self,
        configuration: &GroupConfiguration,
    ) -> Option<Vec<VoterInfo>> {
        if let Some(goal) = &self.shard_goal {
            return self.propose_shard_voters(configuration, &goal.voter_ids);
        }
        let mut connected = self.iter_views().filter(|view| view.membership == MembershipStatus::InGroup);
        if connected.all(|view| configuration.voters.contains(&view.voter))
            && self.count_connected_voters() == configuration.voters.len()
        {
            return None;
        }
        let connected = self.collect_connected_voters(MembershipStatus::InGroup);
        let is_same = |a: &VoterInfo, b: &VoterInfo| a.sentinel_id == b.sentinel_id || a.addr == b.addr;
        let mut voters = configuration.voters.clone();
        voters.retain(|voter| {
            self.is_acceptor_connected(voter.acceptor_id)
                || !self.is_voter_removed(voter)
                    && !connected.iter().any(|new_voter| {
                        !configuration.has_acceptor(new_voter.acceptor_id) && is_same(new_voter, voter)
                    })
        });
        for new_voter in connected {
            if let Some(existing) =
                voters.iter_mut().find(|existing| existing.acceptor_id == new_voter.acceptor_id)
            {
                existing.addr = new_voter.addr;
            } else if voters.len() < MAX_VOTERS
                && !voters.iter().any(|existing| existing.sentinel_id == new_voter.sentinel_id)
            {
                voters.push(new_voter);
                self.remove_redundant_voter(&mut voters);
            }
        }
        self.remove_redundant_voter(&mut voters);
        let missing_since = self.leader.as_ref().and_then(|leader| leader.voters_missing_since);
        if missing_since.is_some_and(|started_at| self.clock.now >= started_at + MISSING_VOTERS_TIMEOUT)
            && self.count_connected_voters() >= self.compute_full_voter_count()
        {
            voters.retain(|voter| self.is_acceptor_connected(voter.acceptor_id));
        }
        (!voters.is_empty() && voters != configuration.voters).then_some(voters)
    }

    /// An even number of voters tolerates no more failures than one fewer, so a disconnected one is removed.
    /// This is how a new sentinel replaces one that had another id and address.
    fn remove_redundant_voter(&self, voters: &mut Vec<VoterInfo>) {
        if voters.len().is_multiple_of(2)
            && voters.len() > self.get_quorum().max(MIN_VOTERS)
            && let Some(index) =
                voters.iter().position(|voter| !self.is_acceptor_connected(voter.acceptor_id))
        {
            voters.remove(index);
        }
    }

    /// The connected sentinels, if there are enough of them to replace the missing voters. A partition alone
    /// never causes that.
    pub(in crate::node) fn find_replacement_voters(
        &self,
        configuration: &GroupConfiguration,
    ) -> Option<Vec<VoterInfo>> {
        if self.has_voter_majority() {
            return None;
        }
        let remaining_voter_count =
            configuration.voters.iter().filter(|voter| !self.is_voter_removed(voter)).count();
        let voters = self.collect_connected_voters(MembershipStatus::InGroup);
        // Redundant voters that were never removed must not block a full set of new sentinels.
        let has_new_voter = voters.iter().any(|voter| !configuration.has_acceptor(voter.acceptor_id));
        (voters.len() > remaining_voter_count / 2
            || has_new_voter && voters.len() >= self.compute_full_voter_count())
        .then_some(voters)
    }

    /// Whether a majority of the voters is connected.
    pub(in crate::node) fn has_voter_majority(&self) -> bool {
        self.configuration()
            .is_some_and(|configuration| self.count_connected_voters() >= configuration.majority_size())
    }

    pub(in crate::node) fn get_quorum(&self) -> usize {
        self.iter_views().map(|view| view.quorum).max().unwrap_or(1)
    }

    /// The smallest number of voters of which the quorum is a majority, and that tolerates a failure.
    fn compute_full_voter_count(&self) -> usize {
        (2 * self.get_quorum()).saturating_sub(1).max(MIN_VOTERS)
    }

    fn is_voter_removed(&self, voter: &VoterInfo) -> bool {
        self.iter_views().any(|view| view.removed_acceptor_ids.contains(&voter.acceptor_id))
            || self
                .leader
                .as_ref()
                .is_some_and(|leader| leader.resigned_acceptor_ids.contains(&voter.acceptor_id))
    }
}
