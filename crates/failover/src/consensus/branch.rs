//! The branches of a group's history.
//!
//! A forced promotion needs no agreement, so the servers that do not know of it may continue, or be forced too.
//! Each forced promotion therefore starts a branch. When two branches meet, the one with the lower generation is
//! discarded, with the writes that its masters have acknowledged.
//!
//! A generation holds its branch, because release 0.1.0 drops unknown fields when it forwards a configuration.
//! From the highest decimal digits to the lowest, it has the number of forced promotions so far, a tag that
//! identifies the last one, and the number of generations since. So no later generation changes the order of two
//! branches.

use super::{ConfigurationVersion, GroupConfiguration};
use crate::RunId;

const GENERATIONS_PER_BRANCH: u64 = 1_000_000;
const TAG_COUNT: u64 = 1_000_000;

impl ConfigurationVersion {
    /// Identifies the branch. It is zero before the first forced promotion.
    pub fn get_branch_id(&self) -> u64 {
        self.generation / GENERATIONS_PER_BRANCH
    }

    fn count_forced_promotions(&self) -> u64 {
        self.get_branch_id() / TAG_COUNT
    }

    /// Starts the branch of a forced promotion of `run_id`.
    pub(crate) fn to_new_branch(self, run_id: RunId) -> Self {
        let mix_byte = |hash: u64, byte: u8| crate::next_random(&mut (hash ^ u64::from(byte)));
        let tag = run_id.as_str().bytes().fold(self.get_branch_id(), mix_byte) % TAG_COUNT;
        let branch_id = (self.count_forced_promotions() + 1) * TAG_COUNT + tag;
        Self { generation: branch_id.saturating_mul(GENERATIONS_PER_BRANCH), creator_run_id: run_id, ..self }
    }

    /// Whether neither branch can descend from the other.
    fn is_conflicting_with(&self, other: &Self) -> bool {
        self.get_branch_id() != other.get_branch_id()
            && self.count_forced_promotions() == other.count_forced_promotions()
    }

    /// Whether this later version is known to be on the branch of `earlier`, or on one that was forced from it.
    fn is_known_descendant_of(&self, earlier: &Self) -> bool {
        earlier.count_forced_promotions() == 0
            || self.get_branch_id() == earlier.get_branch_id()
            || self.get_branch_id() == earlier.to_new_branch(self.creator_run_id).get_branch_id()
    }
}

impl GroupConfiguration {
    /// Returns this configuration or `received`, if the other one supersedes it without knowing of its forced
    /// promotion. An old configuration that may be an ancestor of this one is not returned.
    pub(crate) fn find_discarded_branch<'a>(&'a self, received: &'a Self) -> Option<&'a Self> {
        if received.supersedes(self) {
            (!received.version.is_known_descendant_of(&self.version)).then_some(self)
        } else {
            (self.supersedes(received) && self.version.is_conflicting_with(&received.version))
                .then_some(received)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn branches_keep_their_order_and_show_their_ancestry() {
        let [first_run_id, second_run_id] = ["a", "b"].map(|text| RunId::parse(text).unwrap());
        // Release 0.1.0 adds 1000 for a forced promotion.
        let root = ConfigurationVersion {
            generation: 1001,
            is_active: true,
            creator_run_id: first_run_id,
            sequence: 7,
        };
        let mut branches = [first_run_id, second_run_id].map(|run_id| root.to_new_branch(run_id));
        branches.sort();
        let [loser, winner] = branches;
        let later_loser = ConfigurationVersion { generation: loser.generation + 1000, ..loser };
        assert!(root < loser && later_loser < winner);
        assert!(winner.is_conflicting_with(&later_loser) && !winner.is_known_descendant_of(&later_loser));
        assert!(!later_loser.is_conflicting_with(&loser) && later_loser.is_known_descendant_of(&loser));
        assert!(!winner.is_conflicting_with(&root) && winner.is_known_descendant_of(&root));

        let forced_again = later_loser.to_new_branch(first_run_id);
        assert!(forced_again > winner);
        assert!(forced_again.is_known_descendant_of(&loser) && !forced_again.is_known_descendant_of(&winner));
        let last_version = ConfigurationVersion { generation: u64::MAX, ..root };
        assert_eq!(last_version.to_new_branch(first_run_id).generation, u64::MAX);
    }
}
