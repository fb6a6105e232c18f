//! The nodes of a tree, and how they split and merge.

use std::ops::Range;

use super::Search;
use super::chunk::{Chunk, unwrap_slot};
use crate::CompactionStats;

/// Tests use small nodes, to get deep trees from few items.
pub const MAX_WIDTH: usize = if cfg!(test) { 8 } else { 48 };
const MIN_WIDTH: usize = MAX_WIDTH / 4;

#[derive(Clone)]
pub enum Node<K, V> {
    Leaf(Chunk<(K, V)>),
    Branch(Chunk<Child<K, V>>),
}

#[derive(Clone)]
pub struct Child<K, V> {
    /// The key of the last item in the subtree. Never a key that was removed.
    pub last_key: K,
    pub item_count: usize,
    pub node: Node<K, V>,
}

/// A position between two items, located one tree level at a time.
pub trait Seek<K, V> {
    fn find_in_branch(&mut self, children: &Chunk<Child<K, V>>) -> usize;
    fn find_in_leaf(&mut self, items: &Chunk<(K, V)>) -> usize;
}

/// The position with the given rank.
pub struct ByRank(pub usize);

impl<K: Clone, V: Clone> Seek<K, V> for ByRank {
    #[inline]
    fn find_in_branch(&mut self, children: &Chunk<Child<K, V>>) -> usize {
        let mut index = 0;
        while index + 1 < children.len() && self.0 >= children.get(index).item_count {
            self.0 -= children.get(index).item_count;
            index += 1;
        }
        index
    }

    #[inline]
    fn find_in_leaf(&mut self, items: &Chunk<(K, V)>) -> usize {
        self.0.min(items.len())
    }
}

/// The position after all keys for which a predicate is true.
pub struct PartitionPoint<F>(pub F);

impl<K, F: FnMut(&K) -> bool> Search<K> for PartitionPoint<F> {
    #[inline]
    fn find_position<T>(&mut self, items: &[T], key: impl Fn(&T) -> &K) -> usize {
        items.partition_point(|item| self.0(key(item)))
    }
}

/// The position that a [`Search`] finds.
pub struct BySearch<S>(pub S);

impl<K: Clone, V: Clone, S: Search<K>> Seek<K, V> for BySearch<S> {
    #[inline]
    fn find_in_branch(&mut self, children: &Chunk<Child<K, V>>) -> usize {
        // A position after all other children is in the last child.
        self.0.find_position(&children.slots()[..children.len() - 1], |child| &unwrap_slot(child).last_key)
    }

    #[inline]
    fn find_in_leaf(&mut self, items: &Chunk<(K, V)>) -> usize {
        items.prefetch();
        self.0.find_position(items.slots(), |item| &unwrap_slot(item).0)
    }
}

impl<K: Clone, V: Clone> Child<K, V> {
    /// `node` must not be empty.
    pub fn new(node: Node<K, V>) -> Self {
        let item_count = match &node {
            Node::Leaf(items) => items.len(),
            Node::Branch(children) => children.iter().map(|child| child.item_count).sum(),
        };
        Self { last_key: node.last_key().clone(), item_count, node }
    }

    /// Removes and returns the upper half, if the node is wider than `MAX_WIDTH`.
    #[inline]
    pub fn split(&mut self) -> Option<Self> {
        let upper = Self::new(self.node.split()?);
        self.item_count -= upper.item_count;
        self.last_key = self.node.last_key().clone();
        Some(upper)
    }

    fn append(&mut self, other: Self) {
        match (&mut self.node, other.node) {
            (Node::Leaf(items), Node::Leaf(other_items)) => items.append(other_items),
            (Node::Branch(children), Node::Branch(other_items)) => children.append(other_items),
            _ => unreachable!("all leaves are at the same depth"),
        }
        self.item_count += other.item_count;
        self.last_key = other.last_key;
    }
}

impl<K: Clone, V: Clone> Node<K, V> {
    #[inline]
    pub fn width(&self) -> usize {
        match self {
            Self::Leaf(items) => items.len(),
            Self::Branch(children) => children.len(),
        }
    }

    fn last_key(&self) -> &K {
        match self {
            Self::Leaf(items) => &items.get(items.len() - 1).0,
            Self::Branch(children) => &children.get(children.len() - 1).last_key,
        }
    }

    #[inline]
    fn split(&mut self) -> Option<Self> {
        (self.width() > MAX_WIDTH).then(|| match self {
            Self::Leaf(items) => Self::Leaf(items.split()),
            Self::Branch(children) => Self::Branch(children.split()),
        })
    }

    /// Returns the leaf that contains a position, and the index in it. `on_skipped` receives the preceding
    /// children at each level.
    #[inline]
    pub fn find(
        &self,
        mut seek: impl Seek<K, V>,
        mut on_skipped: impl FnMut(&[Option<Child<K, V>>]),
    ) -> (&Chunk<(K, V)>, usize) {
        let mut node = self;
        loop {
            match node {
                Self::Leaf(items) => return (items, seek.find_in_leaf(items)),
                Self::Branch(children) => {
                    let index = seek.find_in_branch(children);
                    on_skipped(&children.slots()[..index]);
                    node = &children.get(index).node;
                }
            }
        }
    }

    pub fn find_mut(&mut self, mut seek: impl Seek<K, V>) -> Option<&mut (K, V)> {
        match self {
            Self::Leaf(items) => {
                let index = seek.find_in_leaf(items);
                (index < items.len()).then(|| items.get_mut(index))
            }
            Self::Branch(children) => children.get_mut(seek.find_in_branch(children)).node.find_mut(seek),
        }
    }

    /// Returns whether the item is now the last. The caller splits this node if it grew too wide.
    pub fn insert(&mut self, seek: &mut impl Seek<K, V>, item: (K, V)) -> bool {
        match self {
            Self::Leaf(items) => {
                let index = seek.find_in_leaf(items);
                items.insert(index, item);
                index + 1 == items.len()
            }
            Self::Branch(children) => {
                let index = seek.find_in_branch(children);
                let is_last_child = index + 1 == children.len();
                let child = children.get_mut(index);
                let is_last = child.node.insert(seek, item);
                child.item_count += 1;
                if is_last {
                    child.last_key = child.node.last_key().clone();
                }
                if let Some(upper) = child.split() {
                    children.insert(index + 1, upper);
                }
                is_last && is_last_child
            }
        }
    }

    /// Removes the item after a position. Returns it, and whether it was the last. The caller merges this
    /// node if it became too narrow.
    pub fn remove(&mut self, seek: &mut impl Seek<K, V>) -> Option<((K, V), bool)> {
        match self {
            Self::Leaf(items) => {
                let index = seek.find_in_leaf(items);
                let len = items.len();
                (index < len).then(|| (items.remove(index), index + 1 == len))
            }
            Self::Branch(children) => {
                let index = seek.find_in_branch(children);
                let is_last_child = index + 1 == children.len();
                let child = children.get_mut(index);
                let (item, was_last) = child.node.remove(seek)?;
                child.item_count -= 1;
                if was_last {
                    child.last_key = child.node.last_key().clone();
                }
                if child.node.width() < MIN_WIDTH {
                    merge(children, index.saturating_sub(1));
                }
                Some((item, was_last && is_last_child))
            }
        }
    }

    /// Returns the value with `rank`, unless a clone shares a node on the path to it.
    pub fn get_mut_if_unshared(&mut self, mut rank: ByRank) -> Option<&mut V> {
        match self {
            Self::Leaf(items) => items.iter_mut_if_unshared().nth(rank.0).map(|(_, value)| value),
            Self::Branch(children) => {
                let index = rank.find_in_branch(children);
                children.iter_mut_if_unshared().nth(index)?.node.get_mut_if_unshared(rank)
            }
        }
    }

    /// Compacts the unshared nodes that hold `ranks`, and calls `compact_value` with the values in them.
    pub fn compact(
        &mut self,
        mut ranks: Range<usize>,
        stats: &mut CompactionStats,
        compact_value: &impl Fn(&mut V, &mut CompactionStats),
    ) {
        match self {
            Self::Leaf(items) => {
                items.compact(stats);
                let items = items.iter_mut_if_unshared().take(ranks.end).skip(ranks.start);
                items.for_each(|(_, value)| compact_value(value, stats));
            }
            Self::Branch(children) => {
                children.compact(stats);
                for Child { node, item_count, .. } in children.iter_mut_if_unshared() {
                    if ranks.start < ranks.end.min(*item_count) {
                        node.compact(ranks.clone(), stats, compact_value);
                    }
                    ranks = ranks.start.saturating_sub(*item_count)..ranks.end.saturating_sub(*item_count);
                }
            }
        }
    }

    /// Heap bytes of the nodes, extrapolated from the middle child at each level.
    pub fn memory_usage(&self) -> usize {
        match self {
            Self::Leaf(items) => items.memory_usage(),
            Self::Branch(children) => {
                let middle = children.get(children.len() / 2);
                let item_count: usize = children.iter().map(|child| child.item_count).sum();
                let scale = item_count as f64 / middle.item_count as f64;
                children.memory_usage() + (middle.node.memory_usage() as f64 * scale) as usize
            }
        }
    }
}

/// Merges child `index` with the next one, and splits the result again if it is too wide.
#[cold]
fn merge<K: Clone, V: Clone>(children: &mut Chunk<Child<K, V>>, index: usize) {
    let next = children.remove(index + 1);
    let child = children.get_mut(index);
    child.append(next);
    if let Some(upper) = child.split() {
        children.insert(index + 1, upper);
    }
}
