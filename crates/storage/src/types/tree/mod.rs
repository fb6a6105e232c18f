//! A copy-on-write B+ tree with subtree counts, so that it finds an item by key or by rank.
//!
//! The caller defines the order: a search takes a predicate that is true for all keys before some position
//! and false for the others, as [`slice::partition_point`] does. Clones share nodes until they write to them.

mod chunk;
mod node;

use std::ops::Range;

use self::chunk::{Chunk, unwrap_slot};
use self::node::{ByRank, BySearch, Child, MAX_WIDTH, Node, PartitionPoint, Seek};
use crate::CompactionStats;

/// The number of items in one part of a compaction.
const COMPACTION_PART_LEN: usize = 256;

/// A search within one node, which may be faster than a binary search with a predicate.
pub trait Search<K> {
    /// Returns the number of `items` that precede the target position.
    fn find_position<T>(&mut self, items: &[T], key: impl Fn(&T) -> &K) -> usize;
}

/// A counted B+ tree. Branches hold clones of some keys, so keys should be cheap to clone. Values are cloned
/// only with a shared leaf.
#[derive(Clone)]
pub struct Tree<K, V = ()> {
    root: Node<K, V>,
    len: usize,
}

impl<K: Clone, V: Clone> Default for Tree<K, V> {
    fn default() -> Self {
        Self { root: Node::Leaf(Chunk::new(0, std::iter::empty())), len: 0 }
    }
}

impl<K: Clone, V: Clone> Tree<K, V> {
    /// The number of items.
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Returns the number of keys for which `is_before` is true.
    #[inline]
    pub fn find_rank(&self, is_before: impl FnMut(&K) -> bool) -> usize {
        self.find_rank_by(PartitionPoint(is_before))
    }

    /// Returns the number of items that precede the position that `search` finds.
    #[inline]
    pub fn find_rank_by(&self, search: impl Search<K>) -> usize {
        let mut rank = 0;
        let (_, index) = self.root.find(BySearch(search), |skipped| {
            rank += skipped.iter().map(|child| unwrap_slot(child).item_count).sum::<usize>();
        });
        rank + index
    }

    /// Starts loading the leaf where a search will end.
    #[inline]
    pub fn prefetch(&self, search: impl Search<K>) {
        let mut node = &self.root;
        let mut seek = BySearch(search);
        loop {
            match node {
                Node::Branch(children) => node = &children.get(seek.find_in_branch(children)).node,
                Node::Leaf(items) => return items.prefetch(),
            }
        }
    }

    /// Returns the first item for which `is_before` is false.
    #[inline]
    pub fn seek(&self, is_before: impl FnMut(&K) -> bool) -> Option<&(K, V)> {
        self.find_item(BySearch(PartitionPoint(is_before)))
    }

    /// Like [`Tree::seek`], with a mutable value.
    #[inline]
    pub fn seek_mut(&mut self, is_before: impl FnMut(&K) -> bool) -> Option<(&K, &mut V)> {
        self.root.find_mut(BySearch(PartitionPoint(is_before))).map(|(key, value)| (&*key, value))
    }

    /// Returns the item with the zero-based `rank`.
    #[inline]
    pub fn get(&self, rank: usize) -> Option<&(K, V)> {
        self.find_item(ByRank(rank))
    }

    /// Like [`Tree::get`], with a mutable value.
    #[inline]
    pub fn get_mut(&mut self, rank: usize) -> Option<(&K, &mut V)> {
        self.root.find_mut(ByRank(rank)).map(|(key, value)| (&*key, value))
    }

    #[inline]
    fn find_item(&self, seek: impl Seek<K, V>) -> Option<&(K, V)> {
        let (items, index) = self.root.find(seek, |_| {});
        items.slots().get(index)?.as_ref()
    }

    /// Inserts an item after all keys for which `is_before` is true.
    #[inline]
    pub fn insert(&mut self, key: K, value: V, is_before: impl FnMut(&K) -> bool) {
        self.insert_by(key, value, PartitionPoint(is_before));
    }

    /// Inserts an item at the position that `search` finds.
    #[inline]
    pub fn insert_by(&mut self, key: K, value: V, search: impl Search<K>) {
        self.insert_item(BySearch(search), (key, value));
    }

    /// Adds an item after all others.
    #[inline]
    pub fn push(&mut self, key: K, value: V) {
        self.insert_item(ByRank(self.len), (key, value));
    }

    #[inline]
    fn insert_item(&mut self, mut seek: impl Seek<K, V>, item: (K, V)) {
        self.root.insert(&mut seek, item);
        self.len += 1;
        if self.root.width() > MAX_WIDTH {
            let mut lower = Child::new(std::mem::replace(&mut self.root, Self::default().root));
            let upper = lower.split();
            self.root = Node::Branch(Chunk::new(2, [lower].into_iter().chain(upper)));
        }
    }

    /// Removes the item that [`Tree::seek`] finds.
    #[inline]
    pub fn remove(&mut self, is_before: impl FnMut(&K) -> bool) -> Option<(K, V)> {
        self.remove_by(PartitionPoint(is_before))
    }

    /// Removes the item at the position that `search` finds.
    #[inline]
    pub fn remove_by(&mut self, search: impl Search<K>) -> Option<(K, V)> {
        self.remove_item(BySearch(search))
    }

    /// Removes the item with the zero-based `rank`.
    #[inline]
    pub fn remove_at(&mut self, rank: usize) -> Option<(K, V)> {
        self.remove_item(ByRank(rank))
    }

    #[inline]
    fn remove_item(&mut self, mut seek: impl Seek<K, V>) -> Option<(K, V)> {
        let (item, _) = self.root.remove(&mut seek)?;
        self.len -= 1;
        if let Node::Branch(children) = &mut self.root
            && children.len() == 1
        {
            self.root = children.remove(0).node;
        }
        Some(item)
    }

    /// Iterates over all items, in order.
    pub fn iter(&self) -> Iter<'_, K, V> {
        self.range(0..self.len)
    }

    /// The items with these ranks. Ranks past the end are ignored.
    #[inline]
    pub fn range(&self, ranks: Range<usize>) -> Iter<'_, K, V> {
        Iter { root: &self.root, ranks: ranks.start..ranks.end.min(self.len), front: &[], back: &[] }
    }

    /// Like [`Tree::get_mut`], but returns `None` instead of copying a shared node.
    pub fn get_mut_if_unshared(&mut self, rank: usize) -> Option<&mut V> {
        self.root.get_mut_if_unshared(ByRank(rank))
    }

    /// Compacts the unshared nodes of one part, and calls `compact_value` with their values. Returns whether another
    /// part follows.
    pub fn compact(
        &mut self,
        part_index: usize,
        stats: &mut CompactionStats,
        compact_value: impl Fn(&mut V, &mut CompactionStats),
    ) -> bool {
        let ranks = part_index * COMPACTION_PART_LEN..(part_index + 1) * COMPACTION_PART_LEN;
        let has_more = ranks.end < self.len;
        if ranks.start <= self.len {
            self.root.compact(ranks, stats, &compact_value);
        }
        has_more
    }

    /// An estimate of the nodes' heap bytes, without what keys and values point to.
    pub fn memory_usage(&self) -> usize {
        self.root.memory_usage()
    }
}

/// Builds a tree from sorted items.
impl<K: Clone, V: Clone> FromIterator<(K, V)> for Tree<K, V> {
    fn from_iter<I: IntoIterator<Item = (K, V)>>(items: I) -> Self {
        let items: Vec<_> = items.into_iter().collect();
        let len = items.len();
        let mut level = build_level(items, Node::Leaf);
        while level.len() > 1 {
            level = build_level(level, Node::Branch);
        }
        level.pop().map_or_else(Self::default, |root| Self { root: root.node, len })
    }
}

/// Distributes `items` evenly over the fewest nodes that can hold them.
fn build_level<T: Clone, K: Clone, V: Clone>(
    items: Vec<T>,
    build_node: fn(Chunk<T>) -> Node<K, V>,
) -> Vec<Child<K, V>> {
    let mut items = items.into_iter();
    let remaining_nodes = (1..=items.len().div_ceil(MAX_WIDTH)).rev();
    remaining_nodes
        .map(|remaining_nodes| {
            let width = items.len() / remaining_nodes;
            Child::new(build_node(Chunk::new(width, items.by_ref().take(width))))
        })
        .collect()
}

/// Items in order, from either end.
#[derive(Clone)]
pub struct Iter<'a, K, V> {
    root: &'a Node<K, V>,
    ranks: Range<usize>,
    /// The unvisited items of the current leaf at each end. The next leaf is found from the root.
    front: &'a [Option<(K, V)>],
    back: &'a [Option<(K, V)>],
}

impl<'a, K: Clone, V: Clone> Iterator for Iter<'a, K, V> {
    type Item = &'a (K, V);

    #[inline]
    fn next(&mut self) -> Option<Self::Item> {
        let rank = self.ranks.next()?;
        if self.front.is_empty() {
            let (items, index) = self.root.find(ByRank(rank), |_| {});
            self.front = &items.slots()[index..];
        }
        self.front.split_off_first()?.as_ref()
    }

    #[inline]
    fn size_hint(&self) -> (usize, Option<usize>) {
        self.ranks.size_hint()
    }
}

impl<K: Clone, V: Clone> DoubleEndedIterator for Iter<'_, K, V> {
    #[inline]
    fn next_back(&mut self) -> Option<Self::Item> {
        let rank = self.ranks.next_back()?;
        if self.back.is_empty() {
            let (items, index) = self.root.find(ByRank(rank), |_| {});
            self.back = &items.slots()[..=index];
        }
        self.back.split_off_last()?.as_ref()
    }
}

impl<K: Clone, V: Clone> ExactSizeIterator for Iter<'_, K, V> {}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn compaction_visits_each_unshared_value_once() {
        let mut tree: Tree<usize, u8> = (0..1000).map(|key| (key, 0)).collect();
        let compact_all = |tree: &mut Tree<usize, u8>| {
            let stats = &mut CompactionStats::default();
            (0..).find(|&part_index| !tree.compact(part_index, stats, |value, _| *value += 1));
        };
        compact_all(&mut tree);
        assert_eq!(tree.get_mut_if_unshared(999), Some(&mut 1));
        let cloned = tree.clone();
        compact_all(&mut tree);
        assert_eq!(tree.get_mut_if_unshared(999), None);
        assert!(tree.iter().chain(cloned.iter()).all(|&(_, value)| value == 1));
    }

    proptest! {
        #![proptest_config(crate::build_proptest_config())]

        #[test]
        fn tree_matches_a_sorted_vector(start in 0..600u16, steps in vec((0..7u8, 0..700u16), 0..600)) {
            let mut model: Vec<(u16, usize)> = (0..start).map(|key| (key, 0)).collect();
            let mut tree: Tree<u16, usize> = model.iter().copied().collect();
            let mut cloned = (tree.clone(), model.clone());
            for (value, (step, key)) in steps.into_iter().enumerate() {
                let is_before = |other: &u16| *other < key;
                let rank = model.partition_point(|(other, _)| is_before(other));
                prop_assert_eq!(tree.find_rank(is_before), rank);
                prop_assert_eq!((tree.seek(is_before), tree.get(rank)), (model.get(rank), model.get(rank)));
                match step {
                    0 | 1 => {
                        tree.insert(key, value, is_before);
                        model.insert(rank, (key, value));
                    }
                    2 => {
                        model.push((model.last().map_or(0, |last| last.0 + 1), value));
                        tree.push(model[model.len() - 1].0, value);
                    }
                    3 => prop_assert_eq!(tree.remove(is_before), (rank < model.len()).then(|| model.remove(rank))),
                    4 if rank < model.len() => {
                        *tree.seek_mut(is_before).unwrap().1 += 1;
                        *tree.get_mut(rank).unwrap().1 += 1;
                        model[rank].1 += 2;
                    }
                    5 => cloned = (tree.clone(), model.clone()),
                    _ => {
                        let expected = model.iter().skip(rank).take(20);
                        prop_assert!(tree.range(rank..rank + 20).eq(expected.clone()));
                        prop_assert!(tree.range(rank..rank + 20).rev().eq(expected.rev()));
                    }
                }
            }
            prop_assert!(tree.iter().eq(&model));
            while !model.is_empty() {
                let rank = usize::from(start) % model.len();
                prop_assert_eq!(tree.remove_at(rank), Some(model.remove(rank)));
                prop_assert_eq!(tree.find_rank(|key| *key < start), model.partition_point(|item| item.0 < start));
            }
            prop_assert!(tree.len() == 0 && tree.remove_at(0).is_none());
            prop_assert!(cloned.0.iter().eq(&cloned.1));
        }
    }
}
