//! Sorted sets, ordered by score and then by member. No score may be NaN.
//!
//! Every kind of range is converted to a range of ranks, which both encodings find by binary search.

mod large;
mod small;
mod tree_key;

use std::ops::Range;

use rand::RngExt;
use ref_cast::RefCast;

pub(crate) use self::large::LargeSortedSet;
use self::small::PackedSortedSet;
pub(crate) use self::tree_key::decode_scored_member;
use super::{EncodingLimits, ValueType};
use crate::{Entry, Key, Kind, Prng};

/// A member and its score.
pub type ScoredMember<'a> = (&'a [u8], f64);

/// A sorted set value.
#[derive(Debug, Clone, RefCast)]
#[repr(transparent)]
pub struct SortedSet(Entry);

#[derive(Clone)]
enum Encoding<'a, L> {
    Small(PackedSortedSet<'a>),
    Large(L),
}

fn fits_packed(member: &[u8], limits: &EncodingLimits) -> bool {
    member.len() <= limits.max_sorted_set_value_len.min(small::MAX_MEMBER_LEN)
}

impl ValueType for SortedSet {
    const KIND: Kind = Kind::SortedSet;

    fn empty(key: &[u8]) -> Self {
        Self(Entry::new(Kind::SortedSet, key, &small::EMPTY))
    }

    fn into_entry(self) -> Entry {
        self.0
    }

    fn should_delete_key(&self) -> bool {
        self.is_empty()
    }
}

impl SortedSet {
    /// Sorts `elements` by score, and then by member.
    pub fn sort<M: AsRef<[u8]>>(elements: &mut [(M, f64)]) {
        elements.sort_unstable_by(|(a, a_score), (b, b_score)| {
            (a_score + 0.0).total_cmp(&(b_score + 0.0)).then_with(|| a.as_ref().cmp(b.as_ref()))
        });
    }

    /// Builds a set in linear time. `elements` must be sorted and have no duplicate members. For other input,
    /// use [`SortedSet::insert`].
    pub fn from_sorted<'a>(
        key: &[u8],
        elements: impl ExactSizeIterator<Item = ScoredMember<'a>> + Clone,
        limits: &EncodingLimits,
    ) -> Self {
        if elements.len() <= limits.max_sorted_set_entries
            && elements.clone().all(|(member, _)| fits_packed(member, limits))
            && let Some(entry) = small::build(key, elements.clone())
        {
            return Self(entry);
        }
        let mut set = Self::empty(key);
        set.0.set_large(LargeSortedSet::from_sorted(elements));
        set
    }

    #[inline]
    fn as_encoding(&self) -> Encoding<'_, &LargeSortedSet> {
        match self.0.packed() {
            Some(payload) => Encoding::Small(PackedSortedSet::new(payload)),
            None => Encoding::Large(self.0.large().expect("a sorted set is packed or large")),
        }
    }

    /// Converts to the large encoding if necessary.
    #[inline]
    fn large_mut(&mut self) -> &mut LargeSortedSet {
        if let Some(payload) = self.0.packed() {
            self.0.set_large(LargeSortedSet::from_sorted(PackedSortedSet::new(payload)));
        }
        self.0.large_mut().expect("a sorted set is packed or large")
    }

    /// The number of members.
    #[inline]
    pub fn len(&self) -> usize {
        match self.as_encoding() {
            Encoding::Small(small) => small.len(),
            Encoding::Large(large) => large.table.len(),
        }
    }

    /// Whether the set has no members.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The name that OBJECT ENCODING returns.
    pub fn encoding(&self) -> &'static str {
        if self.0.packed().is_some() { "listpack" } else { "skiplist" }
    }

    /// Returns the score of `member`.
    #[inline]
    pub fn get_score(&self, member: &[u8]) -> Option<f64> {
        match self.as_encoding() {
            Encoding::Small(small) => Some(small.find(member)?.1),
            Encoding::Large(large) => Some(decode_scored_member(large.table.get(member.into())?).1),
        }
    }

    /// Returns the rank and score of `member`.
    #[inline]
    pub fn get_rank(&self, member: &[u8]) -> Option<(usize, f64)> {
        match self.as_encoding() {
            Encoding::Small(small) => small.find(member).map(|(position, score)| (position.rank, score)),
            Encoding::Large(large) => large.find_rank(member.into()),
        }
    }

    /// Returns the number of leading elements whose score satisfies `is_before`.
    #[inline]
    pub fn find_rank_by_score(&self, is_before: impl Fn(f64) -> bool) -> usize {
        match self.as_encoding() {
            Encoding::Small(small) => small.partition_point(|(_, score)| is_before(score)).rank,
            Encoding::Large(large) => large.find_rank_by_score(is_before),
        }
    }

    /// How many members are less than `name` or, with `is_after`, equal to it. Meaningful only if all scores are equal.
    #[inline]
    pub fn find_rank_by_member(&self, name: &[u8], is_after: bool) -> usize {
        match self.as_encoding() {
            Encoding::Small(small) => {
                small
                    .partition_point(|(member, _)| if is_after { member <= name } else { member < name })
                    .rank
            }
            Encoding::Large(large) => large.find_rank_by_member(name, is_after),
        }
    }

    /// Iterates over all elements, in order.
    pub fn iter(&self) -> ScoredIter<'_> {
        self.range(0..self.len())
    }

    /// Iterates over the elements with these `ranks`. Panics if `ranks` is out of bounds.
    #[inline]
    pub fn range(&self, ranks: Range<usize>) -> ScoredIter<'_> {
        ScoredIter(match self.as_encoding() {
            Encoding::Small(small) => Encoding::Small(small.range(ranks)),
            Encoding::Large(large) => Encoding::Large(large.range(ranks)),
        })
    }

    /// Like [`crate::Table::scan`]. All elements of a packed set are visited, whatever the cursor.
    pub fn scan<'a>(&'a self, cursor: u64, mut visit: impl FnMut(ScoredMember<'a>)) -> u64 {
        match self.as_encoding() {
            Encoding::Small(small) => small.for_each(visit),
            Encoding::Large(large) => {
                return large.table.scan(cursor, |entry| visit(decode_scored_member(entry)));
            }
        }
        0
    }

    /// Returns a uniformly random element.
    pub fn choose_random(&self, rng: &mut Prng) -> Option<ScoredMember<'_>> {
        match self.as_encoding() {
            Encoding::Small(small) => {
                let rank = rng.random_range(0..small.len().max(1));
                small.clone().range(rank..small.len()).next()
            }
            Encoding::Large(large) => large.table.choose_random(rng).map(decode_scored_member),
        }
    }

    /// Adds a member or changes its score. Returns whether it is new.
    #[inline]
    pub fn insert(&mut self, member: &[u8], score: f64, limits: &EncodingLimits) -> bool {
        let Ok((old, _)) = self.update(member, limits, |_| Ok::<_, !>(Some(score)));
        old.is_none()
    }

    /// Sets the score of `member` to the result of `change`, which receives the current score. `None` leaves
    /// the set unchanged. Returns the argument and the result of `change`.
    #[inline]
    pub fn update<E>(
        &mut self,
        member: &[u8],
        limits: &EncodingLimits,
        change: impl FnOnce(Option<f64>) -> Result<Option<f64>, E>,
    ) -> Result<(Option<f64>, Option<f64>), E> {
        match self.as_encoding() {
            Encoding::Small(small) => {
                let (position, old) = small.find(member).unzip();
                let new = change(old)?;
                match (position, new.filter(|_| new != old)) {
                    (Some(position), Some(score)) if self.has_capacity() => {
                        small::update_score(&mut self.0, position, member, score);
                    }
                    (Some(_), Some(score)) => {
                        self.large_mut();
                        self.insert(member, score, limits);
                    }
                    (None, Some(score)) => self.insert_new(member, score, limits),
                    (_, None) => {}
                }
                Ok((old, new))
            }
            Encoding::Large(large) => {
                let member = Key::new(member);
                let found = large.table.find(member);
                let (position, old) =
                    found.map(|(position, entry)| (position, decode_scored_member(entry).1)).unzip();
                let new = change(old)?;
                match (position, new.filter(|_| new != old)) {
                    (Some(position), Some(score)) => self.large_mut().update_score(position, score),
                    (None, Some(score)) => self.large_mut().insert(member, score),
                    (_, None) => {}
                }
                Ok((old, new))
            }
        }
    }

    /// Whether the set is packed, and its entry has capacity for one more element of any size.
    #[inline]
    fn has_capacity(&self) -> bool {
        self.0.packed().is_some_and(|payload| payload.len() + small::MAX_ELEMENT_SIZE <= Entry::MAX_PACKED)
    }

    #[inline]
    fn insert_new(&mut self, member: &[u8], score: f64, limits: &EncodingLimits) {
        if self.has_capacity() && self.len() < limits.max_sorted_set_entries && fits_packed(member, limits) {
            small::insert(&mut self.0, member, score);
        } else {
            self.large_mut().insert(member.into(), score);
        }
    }

    /// Removes `member`. Returns whether it was in the set.
    #[inline]
    pub fn remove(&mut self, member: &[u8]) -> bool {
        match self.as_encoding() {
            Encoding::Small(small) => small
                .find(member)
                .map(|(position, _)| small::remove(&mut self.0, position.rank..position.rank + 1))
                .is_some(),
            Encoding::Large(large) => {
                let position = large.table.find(member.into()).map(|(position, _)| position);
                position.map(|position| self.large_mut().remove(position)).is_some()
            }
        }
    }

    /// Removes the elements with these `ranks`. Panics if `ranks` is out of bounds.
    pub fn remove_range(&mut self, ranks: Range<usize>) {
        if self.0.packed().is_some() {
            small::remove(&mut self.0, ranks);
        } else if !ranks.is_empty() {
            self.large_mut().remove_range(ranks);
        }
    }
}

/// Elements in order, from either end.
#[derive(Clone)]
pub struct ScoredIter<'a>(Encoding<'a, large::Iter<'a>>);

impl<'a> Iterator for ScoredIter<'a> {
    type Item = ScoredMember<'a>;

    #[inline]
    fn next(&mut self) -> Option<ScoredMember<'a>> {
        match &mut self.0 {
            Encoding::Small(small) => small.next(),
            Encoding::Large(large) => large.next(),
        }
    }

    #[inline]
    fn size_hint(&self) -> (usize, Option<usize>) {
        match &self.0 {
            Encoding::Small(small) => small.size_hint(),
            Encoding::Large(large) => large.tree_keys.size_hint(),
        }
    }
}

impl DoubleEndedIterator for ScoredIter<'_> {
    #[inline]
    fn next_back(&mut self) -> Option<Self::Item> {
        match &mut self.0 {
            Encoding::Small(small) => small.next_back(),
            Encoding::Large(large) => large.next_back(),
        }
    }
}

impl ExactSizeIterator for ScoredIter<'_> {}

#[cfg(test)]
mod tests;
