//! The storage of a tree node: a short copy-on-write vector in one allocation.

use crate::CompactionStats;
use crate::memory::pool_arc::PoolArc;
use crate::memory::prefetch;

/// Its capacity follows its length closely, so a half-full node wastes no memory.
#[derive(Clone)]
pub struct Chunk<T> {
    /// The first `len` are filled.
    slots: PoolArc<Option<T>>,
    len: u8,
}

#[inline(always)]
pub fn unwrap_slot<T>(slot: &Option<T>) -> &T {
    slot.as_ref().expect("slots below the length are filled")
}

impl<T: Clone> Chunk<T> {
    /// Allocates at least `len + 1` slots. The caller fills the first `len`.
    fn with_len(len: usize) -> Self {
        Self {
            slots: PoolArc::from_fn(PoolArc::<Option<T>>::round_up_len(len + 1), |_| None),
            len: len as u8,
        }
    }

    /// `items` yields exactly `len` items.
    pub fn new(len: usize, items: impl Iterator<Item = T>) -> Self {
        let mut chunk = Self::with_len(len);
        chunk.slots_mut().iter_mut().zip(items).for_each(|(slot, item)| *slot = Some(item));
        chunk
    }

    /// Moves the items out of two slices of filled slots.
    fn from_parts(first: &mut [Option<T>], second: &mut [Option<T>]) -> Self {
        let mut chunk = Self::with_len(first.len() + second.len());
        let (front, back) = chunk.filled_mut().split_at_mut(first.len());
        front.swap_with_slice(first);
        back.swap_with_slice(second);
        chunk
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.len.into()
    }

    #[inline]
    pub fn slots(&self) -> &[Option<T>] {
        &self.slots[..self.len()]
    }

    #[inline]
    pub fn iter(&self) -> impl Iterator<Item = &T> {
        self.slots().iter().map(unwrap_slot)
    }

    #[inline]
    pub fn get(&self, index: usize) -> &T {
        unwrap_slot(&self.slots[index])
    }

    #[inline]
    pub fn get_mut(&mut self, index: usize) -> &mut T {
        self.slots_mut()[index].as_mut().expect("slots below the length are filled")
    }

    /// Prefetches all cache lines at once. A binary search would otherwise miss on them serially.
    #[inline]
    pub fn prefetch(&self) {
        let start = self.slots.as_ptr().cast::<u8>();
        (0..size_of_val(self.slots()) + 63).step_by(64).for_each(|line| prefetch(start.wrapping_add(line)));
    }

    #[inline]
    fn slots_mut(&mut self) -> &mut [Option<T>] {
        self.slots.make_mut()
    }

    /// Iterates over the items, or over none if a clone shares them.
    pub fn iter_mut_if_unshared(&mut self) -> impl Iterator<Item = &mut T> {
        self.slots.get_mut_if_unshared().unwrap_or_default().iter_mut().flatten()
    }

    pub fn compact(&mut self, stats: &mut CompactionStats) {
        stats.visit_chunk(&mut self.slots);
    }

    fn filled_mut(&mut self) -> &mut [Option<T>] {
        let len = self.len();
        &mut self.slots_mut()[..len]
    }

    fn reallocate(&mut self) {
        *self = Self::from_parts(self.filled_mut(), &mut []);
    }

    #[inline]
    pub fn insert(&mut self, index: usize, item: T) {
        let len = self.len();
        if len == self.slots.len() {
            self.reallocate();
        }
        let moved = &mut self.slots_mut()[index..=len];
        moved.rotate_right(1);
        moved[0] = Some(item);
        self.len += 1;
    }

    #[inline]
    pub fn remove(&mut self, index: usize) -> T {
        let len = self.len();
        let moved = &mut self.slots_mut()[index..len];
        let item = moved[0].take().expect("slots below the length are filled");
        moved.rotate_left(1);
        self.len -= 1;
        if self.slots.len() > len + len / 2 + 4 {
            self.reallocate();
        }
        item
    }

    /// Removes and returns the upper half.
    pub fn split(&mut self) -> Self {
        let half = self.len() / 2;
        let (lower, upper) = self.filled_mut().split_at_mut(half);
        let lower = Self::from_parts(lower, &mut []);
        let upper = Self::from_parts(upper, &mut []);
        *self = lower;
        upper
    }

    pub fn append(&mut self, mut other: Self) {
        *self = Self::from_parts(self.filled_mut(), other.filled_mut());
    }

    pub fn memory_usage(&self) -> usize {
        self.slots.memory_usage()
    }
}
