//! Plans which slots to move. It does no I/O.
//!
//! A plan depends only on the current owners, so an interrupted run continues with the rest of its plan.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use kvd_slots::{SLOT_COUNT, SlotSet};

/// A handover copies its slots before the source frees them, so this bounds the extra memory, and the work
/// that a failover undoes.
const MAX_SLOTS_PER_MOVE: usize = 1024;

/// Shards are identified by their indexes.
#[derive(Debug, PartialEq)]
pub(super) struct SlotMove {
    /// `None` for unassigned slots.
    pub source: Option<usize>,
    pub target: usize,
    pub slots: SlotSet,
}

/// Returns the number of slots that each shard has in an even distribution. The largest keep the remainder.
pub(super) fn compute_even_counts(shards: &[SlotSet]) -> Vec<usize> {
    let mut indexes = Vec::from_iter(0..shards.len());
    indexes.sort_by_key(|&index| Reverse(shards[index].len()));
    let mut counts = vec![SLOT_COUNT / shards.len(); shards.len()];
    indexes[..SLOT_COUNT % shards.len()].iter().for_each(|&index| counts[index] += 1);
    counts
}

/// Returns the number of slots that each shard has once the smallest have taken those of the removed shards, and
/// `extra_count` others.
pub(super) fn compute_drained_counts(
    shards: &[SlotSet],
    is_removed: impl Fn(usize) -> bool,
    extra_count: usize,
) -> Vec<usize> {
    let (removed, remaining): (Vec<_>, Vec<_>) = (0..shards.len()).partition(|&index| is_removed(index));
    let mut smallest =
        BinaryHeap::from_iter(remaining.into_iter().map(|index| Reverse((shards[index].len(), index))));
    for _ in 0..extra_count + removed.into_iter().map(|index| shards[index].len()).sum::<usize>() {
        if let Some(mut shard) = smallest.peek_mut() {
            shard.0.0 += 1;
        }
    }
    let mut counts = vec![0; shards.len()];
    smallest.into_iter().for_each(|Reverse((count, index))| counts[index] = count);
    counts
}

/// Returns the fewest moves that give each shard its `expected_counts`. A shard gives up its highest slots.
pub(super) fn plan_moves(
    shards: &[SlotSet],
    unassigned: &SlotSet,
    expected_counts: &[usize],
) -> Vec<SlotMove> {
    let surplus =
        shards.iter().zip(expected_counts).enumerate().flat_map(|(index, (slots, &expected_count))| {
            slots.iter().skip(expected_count).map(move |slot| (Some(index), slot))
        });
    let mut available = unassigned.iter().map(|slot| (None, slot)).chain(surplus);
    let mut moves = Vec::new();
    for (target, (slots, expected_count)) in shards.iter().zip(expected_counts).enumerate() {
        let received = Vec::from_iter(available.by_ref().take(expected_count.saturating_sub(slots.len())));
        for group in received.chunk_by(|left, right| left.0 == right.0) {
            let source = group[0].0;
            let chunks = group.chunks(if source.is_some() { MAX_SLOTS_PER_MOVE } else { SLOT_COUNT });
            moves.extend(chunks.map(|chunk| SlotMove {
                source,
                target,
                slots: chunk.iter().map(|&(_, slot)| slot).collect(),
            }));
        }
    }
    moves
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Applies only the first move of each plan, as if every run were interrupted. Returns the number of moved slots.
    fn apply_plans(shards: &mut [SlotSet], compute_counts: impl Fn(&[SlotSet]) -> Vec<usize>) -> usize {
        let mut moved_count = 0;
        while let Some(SlotMove { source: Some(source), target, slots }) =
            plan_moves(shards, &SlotSet::default(), &compute_counts(shards)).into_iter().next()
        {
            shards[source] = shards[source].difference(&slots);
            shards[target] = shards[target].union(&slots);
            moved_count += slots.len();
        }
        moved_count
    }

    #[test]
    fn new_shard_receives_only_its_share_in_one_range_from_each() {
        let mut shards = ["0-5461", "5462-10922", "10923-16383", ""].map(|slots| slots.parse().unwrap());
        assert_eq!(apply_plans(&mut shards, compute_even_counts), 4096);
        assert_eq!(shards[3].to_string(), "4096-5461 9558-10922 15019-16383");
    }

    #[test]
    fn removed_shard_fills_the_smallest_and_no_other_slot_moves() {
        let mut shards =
            ["0-9999", "10000-10999", "11000-13383", "13384-16383"].map(|slots| slots.parse().unwrap());
        assert_eq!(
            apply_plans(&mut shards, |shards| compute_drained_counts(shards, |index| index == 3, 0)),
            3000
        );
        assert_eq!(shards.each_ref().map(SlotSet::len), [10000, 3192, 3192, 0]);
    }

    #[test]
    fn unassigned_slots_form_one_range_for_each_shard() {
        let shards = vec![SlotSet::default(); 3];
        let moves = plan_moves(&shards, &SlotSet::all(), &compute_even_counts(&shards));
        let ranges = Vec::from_iter(moves.iter().map(|slot_move| slot_move.slots.to_string()));
        assert_eq!(ranges, ["0-5461", "5462-10922", "10923-16383"]);
    }
}
