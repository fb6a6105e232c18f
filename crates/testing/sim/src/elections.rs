//! The invariants of a classic election.

use std::collections::BTreeMap;

use kvd_failover::{Epoch, SentinelId, SentinelState, Vote};

use crate::{GROUP, Node};

#[derive(Default)]
pub(crate) struct ElectionChecker {
    leaders: BTreeMap<Epoch, Node>,
    votes: BTreeMap<(Node, Epoch), SentinelId>,
}

impl ElectionChecker {
    pub fn record_leader(&mut self, leader: Node, epoch: Epoch) {
        if let Some(previous_leader) = self.leaders.insert(epoch, leader) {
            panic!("two leaders in epoch {epoch}: {previous_leader:?} and {leader:?}");
        }
    }

    /// Call it before a sentinel counts `vote`.
    pub fn check_vote(&mut self, voter: Node, vote: &Vote, disk: &SentinelState) {
        let Some(leader) = &vote.leader else { return };
        let stored_epoch = disk.groups.get(GROUP).map_or(0, |group| group.vote.epoch);
        assert!(stored_epoch >= vote.epoch, "the vote of {voter:?} in epoch {} is not on disk", vote.epoch);
        let first_vote = self.votes.entry((voter, vote.epoch)).or_insert(*leader);
        assert_eq!(first_vote, leader, "{voter:?} voted twice in epoch {}", vote.epoch);
    }
}
