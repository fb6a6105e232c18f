//! A large list: a deque of chunks.

use std::collections::VecDeque;
use std::ops::Range;

use super::End;
use super::chunk::Chunk;
use super::run::{Boundary, EncodedElement, RunBuffer};
use crate::memory::{pool_arc, round_to_size_class};
use crate::types::EncodingLimits;
use crate::{CompactionStats, LargeValue, PartCursor};

/// The number of chunks in one part of a compaction.
const COMPACTION_PART_LEN: usize = 32;

/// The limits of a chunk. A single element may exceed `max_size`.
#[derive(Clone, Copy)]
pub struct ChunkLimit {
    max_len: usize,
    max_size: usize,
}

impl ChunkLimit {
    #[inline]
    pub fn new(limits: &EncodingLimits) -> Self {
        let (len, size) = match limits.max_list_size {
            len @ 0.. => (len.max(1) as usize, 8192),
            level => (usize::MAX, 2048 << level.unsigned_abs().min(5)),
        };
        // A full chunk and its header fill a size class.
        Self { max_len: len, max_size: size - pool_arc::HEADER_LEN }
    }

    #[inline]
    pub fn allows(self, len: usize, size: usize) -> bool {
        len <= self.max_len && size <= self.max_size
    }
}

#[derive(Clone)]
pub struct LargeList {
    /// No chunk is empty.
    pub chunks: VecDeque<Chunk>,
    pub len: usize,
}

impl LargeValue for LargeList {
    fn drop_cost(&self) -> usize {
        self.chunks.len()
    }

    fn memory_usage(&self, sample_count: usize) -> usize {
        // Sample evenly, because the chunks at the ends are smaller than the others.
        let sampled = self.chunks.iter().step_by((self.chunks.len() / sample_count.max(1)).max(1));
        let sampled_count = sampled.len().max(1);
        let bytes: usize = sampled.map(Chunk::memory_usage).sum();
        round_to_size_class(self.chunks.capacity() * size_of::<Chunk>())
            + bytes / sampled_count * self.chunks.len()
    }

    fn compact(&mut self, cursor: &mut PartCursor, stats: &mut CompactionStats) -> bool {
        let chunks = self.chunks.iter_mut().skip(cursor.next_part() * COMPACTION_PART_LEN);
        let has_more = chunks.len() > COMPACTION_PART_LEN;
        chunks.take(COMPACTION_PART_LEN).for_each(|chunk| chunk.compact(stats));
        has_more
    }
}

impl LargeList {
    pub fn new(run: &[u8], len: usize) -> Self {
        Self { chunks: (len > 0).then(|| Chunk::new(run, len, End::Back, 0)).into_iter().collect(), len }
    }

    /// The chunk that holds an element, and the element's index in it.
    #[inline]
    pub fn locate(&self, index: usize) -> (usize, usize) {
        let (origin, _) = End::find_nearest(index, self.len);
        let mut remaining = if origin == End::Front { index } else { self.len - 1 - index };
        let contains_index =
            |chunk: &Chunk| remaining.checked_sub(chunk.len).map(|excess| remaining = excess).is_none();
        let mut chunks = self.chunks.iter();
        let chunk_index = if origin == End::Front {
            chunks.position(contains_index)
        } else {
            chunks.rposition(contains_index)
        };
        let chunk_index = chunk_index.expect("the index is within the list");
        (
            chunk_index,
            if origin == End::Front { remaining } else { self.chunks[chunk_index].len - 1 - remaining },
        )
    }

    #[inline]
    pub fn end_chunk_mut(&mut self, end: End) -> Option<&mut Chunk> {
        if end == End::Front { self.chunks.front_mut() } else { self.chunks.back_mut() }
    }

    #[inline]
    pub fn push(&mut self, end: End, element: &EncodedElement, chunk_limit: ChunkLimit) {
        let size = element.size();
        let has_capacity = |chunk: &mut Chunk| {
            chunk.spare_capacity(end) >= size && chunk_limit.allows(chunk.len + 1, chunk.size() + size)
        };
        self.len += 1;
        if !self.end_chunk_mut(end).is_some_and(has_capacity) && !self.reserve(end, size, chunk_limit) {
            let chunk = Chunk::from_element(element, end);
            return if end == End::Front {
                self.chunks.push_front(chunk)
            } else {
                self.chunks.push_back(chunk)
            };
        }
        let chunk = self.end_chunk_mut(end).expect("reserve succeeded, so the list has a chunk");
        let boundary = Boundary::at_end(chunk.run(), end);
        chunk.replace(boundary..boundary, element);
        chunk.len += 1;
    }

    /// Returns false if the element belongs in a new chunk.
    #[cold]
    fn reserve(&mut self, end: End, size: usize, chunk_limit: ChunkLimit) -> bool {
        // Spare capacity matters less in a longer list, so its chunks grow in larger steps.
        let growth_bytes = 256 * self.chunks.len();
        let Some(chunk) = self.end_chunk_mut(end) else { return false };
        // A queue that nearly fills its chunk would reallocate it every few pushes.
        let is_nearly_full =
            chunk.capacity() >= chunk_limit.max_size && chunk.size() > chunk_limit.max_size / 2;
        if is_nearly_full || !chunk_limit.allows(chunk.len + 1, chunk.size() + size) {
            chunk.shrink_to_fit();
            return false;
        }
        let requested_bytes = (size + growth_bytes).min(size.saturating_mul(chunk_limit.max_len - chunk.len));
        chunk.set_spare_capacity(end, requested_bytes.min(chunk_limit.max_size - chunk.size()));
        true
    }

    /// Removes `element_count` elements, which the list must have, at an end.
    #[inline]
    pub fn discard(&mut self, end: End, mut element_count: usize) {
        self.len -= element_count;
        while element_count > 0
            && let Some(chunk) = self.end_chunk_mut(end)
        {
            if chunk.len > element_count {
                return chunk.discard(end, element_count);
            }
            element_count -= chunk.len;
            _ = if end == End::Front { self.chunks.pop_front() } else { self.chunks.pop_back() };
            self.shrink_deque();
        }
    }

    /// Replaces `replaced_count` elements, zero or one, at `index` with `element`. `index` must be in range.
    pub fn splice(
        &mut self,
        index: usize,
        replaced_count: usize,
        element: &EncodedElement,
        chunk_limit: ChunkLimit,
    ) {
        let (chunk_index, index) = self.locate(index);
        self.len += 1 - replaced_count;
        let chunk = &mut self.chunks[chunk_index];
        let start = chunk.seek_boundary(index);
        let end = start.skip(chunk.run(), End::Front, replaced_count);
        let size = chunk.size() + element.size() - (end.offset - start.offset);
        if chunk_limit.allows(chunk.len + 1 - replaced_count, size) {
            chunk.replace(start..end, element);
            chunk.len += 1 - replaced_count;
            if chunk.is_sparse() {
                self.compact_chunks(chunk_index..chunk_index + 1, chunk_limit);
            }
            return;
        }
        chunk.remove_range(start..end);
        chunk.len -= replaced_count;
        let tail = chunk.split_off(index);
        self.chunks.insert(chunk_index + 1, Chunk::from_element(element, End::Back));
        self.chunks.insert(chunk_index + 2, tail);
        self.compact_chunks(chunk_index..chunk_index + 3, chunk_limit);
    }

    /// `index` must be in range.
    pub fn remove_at(&mut self, index: usize, chunk_limit: ChunkLimit) {
        let (chunk_index, index) = self.locate(index);
        let chunk = &mut self.chunks[chunk_index];
        let start = chunk.seek_boundary(index);
        chunk.remove_range(start..start.skip(chunk.run(), End::Front, 1));
        chunk.len -= 1;
        self.len -= 1;
        self.compact_chunks(chunk_index..chunk_index + 1, chunk_limit);
    }

    pub fn remove(
        &mut self,
        element: &EncodedElement,
        origin: End,
        max_count: usize,
        chunk_limit: ChunkLimit,
    ) -> usize {
        let mut removed_count = 0;
        let mut changed_range: Option<Range<usize>> = None;
        for step in 0..self.chunks.len() {
            let chunk_index = if origin == End::Front { step } else { self.chunks.len() - 1 - step };
            let chunk = &mut self.chunks[chunk_index];
            let element_count = chunk.remove_matches(chunk.len, element, origin, max_count - removed_count);
            if element_count > 0 {
                chunk.len -= element_count;
                removed_count += element_count;
                let previous_range = changed_range.unwrap_or(chunk_index..chunk_index);
                changed_range =
                    Some(previous_range.start.min(chunk_index)..previous_range.end.max(chunk_index + 1));
            }
            if removed_count == max_count {
                break;
            }
        }
        self.len -= removed_count;
        if let Some(changed_range) = changed_range {
            self.compact_chunks(changed_range, chunk_limit);
        }
        removed_count
    }

    /// Drops empty chunks, merges small ones and shrinks sparse ones, in and next to the range
    /// `changed_range`.
    fn compact_chunks(&mut self, changed_range: Range<usize>, chunk_limit: ChunkLimit) {
        let first = changed_range.start.saturating_sub(1);
        let end = self.chunks.len().min(changed_range.end + 1);
        let mut write_index = first;
        for chunk_index in first..end {
            let Chunk { len, .. } = self.chunks[chunk_index];
            if len == 0 {
                continue;
            }
            let fits = |last: &Chunk| {
                chunk_limit.allows(last.len + len, last.size() + self.chunks[chunk_index].size() - 1)
            };
            if write_index > first && fits(&self.chunks[write_index - 1]) {
                let next = self.chunks[chunk_index].clone();
                self.chunks[write_index - 1].append(next.run());
                self.chunks[write_index - 1].len += len;
            } else {
                self.chunks.swap(write_index, chunk_index);
                write_index += 1;
            }
        }
        self.chunks.drain(write_index..end);
        let sparse = self.chunks.range_mut(first..write_index).filter(|chunk| chunk.is_sparse());
        sparse.for_each(Chunk::shrink_to_fit);
        self.shrink_deque();
    }

    fn shrink_deque(&mut self) {
        if self.chunks.capacity() > 4 * (self.chunks.len() + 1) {
            self.chunks.shrink_to(2 * self.chunks.len());
        }
    }
}
