//! A sorted map on top of [`Tree`].

use std::borrow::Borrow;
use std::ops::{Deref, RangeInclusive};

use crate::CompactionStats;
use crate::types::tree::{Iter, Tree};

#[derive(Clone)]
pub struct SortedMap<K, V>(Tree<K, V>);

impl<K: Clone, V: Clone> Default for SortedMap<K, V> {
    fn default() -> Self {
        Self(Tree::default())
    }
}

impl<K, V> Deref for SortedMap<K, V> {
    type Target = Tree<K, V>;

    fn deref(&self) -> &Tree<K, V> {
        &self.0
    }
}

impl<K: Clone + Ord, V: Clone> SortedMap<K, V> {
    /// The keys of `items` must be distinct and ascending.
    pub fn from_sorted(items: impl Iterator<Item = (K, V)>) -> Self {
        let mut tree = Tree::default();
        items.for_each(|(key, value)| tree.push(key, value));
        Self(tree)
    }

    #[inline]
    pub fn get<Q: Ord + ?Sized>(&self, key: &Q) -> Option<&V>
    where
        K: Borrow<Q>,
    {
        let (found_key, value) = self.0.seek(|other| other.borrow() < key)?;
        (found_key.borrow() == key).then_some(value)
    }

    #[inline]
    pub fn get_mut<Q: Ord + ?Sized>(&mut self, key: &Q) -> Option<(&K, &mut V)>
    where
        K: Borrow<Q>,
    {
        self.0.seek_mut(|other| other.borrow() < key).filter(|(found_key, _)| (*found_key).borrow() == key)
    }

    /// `key` must not be in the map.
    #[inline]
    pub fn insert(&mut self, key: K, value: V) {
        self.0.insert(key.clone(), value, |other| *other < key);
    }

    #[inline]
    pub fn remove<Q: Ord + ?Sized>(&mut self, key: &Q) -> Option<V>
    where
        K: Borrow<Q>,
    {
        self.get(key)?;
        self.0.remove(|other| other.borrow() < key).map(|(_, value)| value)
    }

    pub fn get_mut_if_unshared(&mut self, rank: usize) -> Option<&mut V> {
        self.0.get_mut_if_unshared(rank)
    }

    /// [`Tree::compact`], without what the values point to.
    pub fn compact(&mut self, part_index: usize, stats: &mut CompactionStats) -> bool {
        self.0.compact(part_index, stats, |_, _| {})
    }

    pub fn range(&self, keys: RangeInclusive<K>) -> Iter<'_, K, V> {
        self.0.range(self.0.find_rank(|key| key < keys.start())..self.0.find_rank(|key| key <= keys.end()))
    }
}
