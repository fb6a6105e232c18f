//! The large encoding: a hash table from member to score, and a tree that keeps the order.

use std::ops::Range;

use super::ScoredMember;
use super::tree_key::{self, ByElement, ByMember, ByScore, CommonPrefix, TreeKey};
use crate::keyspace::frozen::FrozenValue;
use crate::types::tree::{self, Tree};
use crate::{CompactionStats, ElementIndex, Key, LargeValue, PartCursor, Position, Table};

/// The number of table lookups that are prefetched together.
const PREFETCH_BATCH_LEN: usize = 32;

#[derive(Clone, Default)]
pub struct LargeSortedSet {
    pub table: Table,
    tree: Tree<TreeKey>,
    prefix: CommonPrefix,
}

impl LargeValue for LargeSortedSet {
    fn drop_cost(&self) -> usize {
        self.table.len()
    }

    fn memory_usage(&self, sample_count: usize) -> usize {
        self.table.memory_usage(sample_count) + self.tree.memory_usage()
    }

    fn element_index(&self) -> Option<&dyn ElementIndex> {
        Some(&self.table)
    }

    fn compact(&mut self, cursor: &mut PartCursor, stats: &mut CompactionStats) -> bool {
        let part_index = cursor.next_part();
        self.table.visit_unshared(part_index, |entry| stats.visit(entry))
            | self.tree.compact(part_index, stats, |(), _| {})
    }

    fn freeze(&self) -> Option<FrozenValue> {
        Some(FrozenValue::SortedSet(self.table.create_view()))
    }
}

#[inline]
fn build_search<'a>(table: &'a Table, prefix: &CommonPrefix, position: Position) -> ByElement<'a> {
    ByElement::new(table, prefix, position.hash, table.get_at(position))
}

impl LargeSortedSet {
    /// `elements` must be sorted and have no duplicate members.
    pub fn from_sorted<'a>(elements: impl ExactSizeIterator<Item = ScoredMember<'a>>) -> Self {
        let mut table = Table::with_capacity(elements.len());
        let mut prefix = CommonPrefix::default();
        let add = |(member, score): ScoredMember| {
            (tree_key::add(&mut table, &mut prefix, member.into(), score).1, ())
        };
        Self { tree: elements.map(add).collect(), table, prefix }
    }

    /// `member` must not be in the set.
    #[inline]
    pub fn insert(&mut self, member: Key, score: f64) {
        let (position, tree_key) = tree_key::add(&mut self.table, &mut self.prefix, member, score);
        self.tree.insert_by(tree_key, (), build_search(&self.table, &self.prefix, position));
    }

    #[inline]
    pub fn update_score(&mut self, position: Position, score: f64) {
        let search = build_search(&self.table, &self.prefix, position);
        self.tree.prefetch(ByScore(|other| other < score));
        let (old, ()) = self.tree.remove_by(search).expect("the table and the tree have the same members");
        self.tree.insert_by(old.with_score(score), (), search.with_score(score));
        tree_key::set_score(self.table.get_at_mut(position), score);
    }

    #[inline]
    pub fn remove(&mut self, position: Position) {
        self.tree.remove_by(build_search(&self.table, &self.prefix, position));
        self.table.remove_at(position);
    }

    pub fn remove_range(&mut self, mut ranks: Range<usize>) {
        while !ranks.is_empty() {
            let batch = ranks.end - ranks.len().min(PREFETCH_BATCH_LEN)..ranks.end;
            let mut hashes = [0; PREFETCH_BATCH_LEN];
            let hashes = &mut hashes[..batch.len()];
            hashes
                .iter_mut()
                .zip(self.tree.range(batch.clone()))
                .for_each(|(hash, item)| *hash = item.0.hash());
            self.table.prefetch(hashes.iter().copied());
            ranks.end = batch.start;
            for (rank, &hash) in batch.zip(&*hashes).rev() {
                if let Some((tree_key, ())) = self.tree.remove_at(rank) {
                    self.table.remove_at(tree_key.find(&self.table, hash).0);
                }
            }
        }
        // A priority queue pops from the low end, so the next element is likely to be removed soon.
        if let (0, Some((next, ()))) = (ranks.start, self.tree.get(0)) {
            self.table.prefetch_bucket(next.hash());
        }
    }

    /// A member's rank and score.
    #[inline]
    pub fn find_rank(&self, member: Key) -> Option<(usize, f64)> {
        let entry = self.table.get(member)?;
        Some((
            self.tree.find_rank_by(ByElement::new(&self.table, &self.prefix, member.hash, entry)),
            tree_key::decode_scored_member(entry).1,
        ))
    }

    #[inline]
    pub fn find_rank_by_score(&self, is_before: impl Fn(f64) -> bool) -> usize {
        self.tree.find_rank_by(ByScore(is_before))
    }

    #[inline]
    pub fn find_rank_by_member(&self, name: &[u8], is_after: bool) -> usize {
        self.tree.find_rank_by(ByMember::new(&self.table, &self.prefix, name, is_after))
    }

    #[inline]
    pub fn range(&self, ranks: Range<usize>) -> Iter<'_> {
        Iter { table: &self.table, tree_keys: self.tree.range(ranks) }
    }
}

#[derive(Clone)]
pub struct Iter<'a> {
    table: &'a Table,
    pub tree_keys: tree::Iter<'a, TreeKey, ()>,
}

impl<'a> Iter<'a> {
    #[inline]
    pub fn next(&mut self) -> Option<ScoredMember<'a>> {
        self.tree_keys.next().map(|(tree_key, ())| (tree_key.resolve_member(self.table), tree_key.score))
    }

    #[inline]
    pub fn next_back(&mut self) -> Option<ScoredMember<'a>> {
        self.tree_keys.next_back().map(|(tree_key, ())| (tree_key.resolve_member(self.table), tree_key.score))
    }
}
