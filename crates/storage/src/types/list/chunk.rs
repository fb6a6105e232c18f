//! One run of a large list, with spare capacity at its ends.

use std::ops::Range;

use super::End;
use super::run::{Boundary, EncodedElement, RunBuffer};
use crate::CompactionStats;
use crate::memory::pool_arc::PoolArc;

#[derive(Clone)]
pub struct Chunk {
    /// Shared between clones of the list until one of them writes.
    bytes: PoolArc<u8>,
    used_range: Range<usize>,
    /// The number of elements.
    pub len: usize,
}

impl Chunk {
    /// Copies `run`, with at least `spare_capacity` free bytes at `end`.
    pub fn new(run: &[u8], len: usize, end: End, spare_capacity: usize) -> Self {
        Self::from_parts(&[run], len, end, spare_capacity)
    }

    pub fn from_element(element: &EncodedElement, end: End) -> Self {
        element.with_run(|parts| Self::from_parts(parts, 1, end, 0))
    }

    fn from_parts(parts: &[&[u8]], len: usize, end: End, spare_capacity: usize) -> Self {
        let size: usize = parts.iter().map(|part| part.len()).sum();
        let capacity = PoolArc::<u8>::round_up_len(size + spare_capacity);
        let start = if end == End::Front { capacity - size } else { 0 };
        Self { bytes: PoolArc::from_parts(capacity, start, parts), used_range: start..start + size, len }
    }

    /// Heap bytes.
    pub fn memory_usage(&self) -> usize {
        self.bytes.memory_usage()
    }

    pub fn compact(&mut self, stats: &mut CompactionStats) {
        stats.visit_chunk(&mut self.bytes);
    }

    #[inline]
    pub fn size(&self) -> usize {
        self.used_range.end - self.used_range.start
    }

    #[inline]
    pub fn capacity(&self) -> usize {
        self.bytes.len()
    }

    #[inline]
    pub fn spare_capacity(&self, end: End) -> usize {
        if end == End::Front { self.used_range.start } else { self.capacity() - self.used_range.end }
    }

    /// Reallocates the run with about `spare_capacity` free bytes at `end`.
    pub fn set_spare_capacity(&mut self, end: End, spare_capacity: usize) {
        *self = Self::new(self.run(), self.len, end, spare_capacity);
    }

    #[inline]
    pub fn is_sparse(&self) -> bool {
        self.capacity() > 1024 + 2 * self.size()
    }

    pub fn shrink_to_fit(&mut self) {
        if PoolArc::<u8>::round_up_len(self.size()) < self.capacity() {
            self.set_spare_capacity(End::Back, 0);
        }
    }

    #[inline]
    pub fn seek_boundary(&self, index: usize) -> Boundary {
        Boundary::seek(self.run(), self.len, index)
    }

    /// Removes `element_count` elements at an end.
    pub fn discard(&mut self, end: End, element_count: usize) {
        let inner_boundary =
            self.seek_boundary(if end == End::Front { element_count } else { self.len - element_count });
        self.remove_range(Boundary::at_end(self.run(), end).range_to(inner_boundary, end));
        self.len -= element_count;
    }

    /// Keeps the elements before `index`, and returns the rest.
    pub fn split_off(&mut self, index: usize) -> Self {
        let mut tail = self.clone();
        tail.discard(End::Front, index);
        self.discard(End::Back, self.len - index);
        tail.shrink_to_fit();
        self.shrink_to_fit();
        tail
    }
}

impl RunBuffer for Chunk {
    #[inline]
    fn run(&self) -> &[u8] {
        &self.bytes[self.used_range.clone()]
    }

    /// Shifts the shorter side if it has spare capacity. A splice at either end shifts nothing.
    #[inline]
    fn splice(&mut self, range: Range<usize>, len: usize) -> &mut [u8] {
        let growth = len.saturating_sub(range.len());
        let mut side = if range.start < self.size() - range.end { End::Front } else { End::Back };
        if self.spare_capacity(side) < growth {
            if self.spare_capacity(side.opposite()) >= growth {
                side = side.opposite();
            } else {
                self.set_spare_capacity(side, growth);
            }
        }
        let Range { start, end } = self.used_range;
        let (moved_range, destination, fill_offset) = match side {
            End::Front => {
                self.used_range.start = start + range.len() - len;
                (start..start + range.start, self.used_range.start, self.used_range.start + range.start)
            }
            End::Back => {
                self.used_range.end = end + len - range.len();
                (start + range.end..end, start + range.start + len, start + range.start)
            }
        };
        let bytes = self.bytes.make_mut();
        if !moved_range.is_empty() && moved_range.start != destination {
            bytes.copy_within(moved_range, destination);
        }
        &mut bytes[fill_offset..fill_offset + len]
    }
}
