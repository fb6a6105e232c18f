//! The storage of a node: a copy-on-write vector that defragmentation can move.

use std::ops::{Deref, Range};

use crate::memory::pool_arc::PoolArc;

#[derive(Clone)]
pub struct Buffer<T> {
    /// The first `len` are in use.
    pub slots: PoolArc<T>,
    len: usize,
}

impl<T: Copy + Default> Buffer<T> {
    pub fn with_capacity(capacity: usize) -> Self {
        Self { slots: PoolArc::from_parts(PoolArc::<T>::round_up_len(capacity), 0, &[]), len: 0 }
    }

    /// Adds `added_len` items, and returns them to be overwritten.
    #[inline]
    pub fn extend(&mut self, added_len: usize) -> &mut [T] {
        let start = self.len;
        if start + added_len > self.slots.len() {
            self.reallocate(PoolArc::<T>::round_up_len((start + added_len).max(2 * start)));
        }
        self.len += added_len;
        &mut self.slots.make_mut()[start..self.len]
    }

    /// Removes `range`, and returns the items that followed it.
    #[inline]
    pub fn remove(&mut self, range: Range<usize>) -> &mut [T] {
        let items = &mut self.slots.make_mut()[..self.len];
        items.copy_within(range.end.., range.start);
        self.len -= range.len();
        &mut items[range.start..self.len]
    }

    pub fn shrink_to_fit(&mut self) {
        if PoolArc::<T>::compute_block_size(self.len) < self.slots.memory_usage() {
            self.reallocate(self.len);
        }
    }

    #[cold]
    fn reallocate(&mut self, capacity: usize) {
        self.slots = PoolArc::from_parts(capacity, 0, &[self]);
    }
}

impl<T> Deref for Buffer<T> {
    type Target = [T];

    #[inline]
    fn deref(&self) -> &[T] {
        &self.slots[..self.len]
    }
}
