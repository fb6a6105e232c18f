//! Lists. A small one is a count and a [`run`] inside its entry, a large one a deque of such runs.

mod chunk;
mod large;
mod run;

use std::collections::vec_deque;
use std::ops::Range;

use ref_cast::RefCast;

use self::chunk::Chunk;
use self::large::ChunkLimit;
pub(crate) use self::large::LargeList;
use self::run::{Boundary, EncodedElement, RunBuffer};
use super::{Element, EncodingLimits, ValueType};
use crate::{Entry, Kind};

/// A push or pop at the front of a packed list moves all of it, which is cheap up to this size.
const MAX_PACKED_BYTES: usize = 2048;
/// The bytes of a packed list's count.
const COUNT_BYTES: usize = 2;

/// One end of a list.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum End {
    /// The head, which is Redis's left.
    Front,
    /// The tail, which is Redis's right.
    Back,
}

impl End {
    /// The other end.
    #[inline]
    pub fn opposite(self) -> Self {
        if self == Self::Front { Self::Back } else { Self::Front }
    }

    /// Returns the end nearest to the boundary before element `index` of `len`, and the distance in elements.
    #[inline]
    fn find_nearest(index: usize, len: usize) -> (Self, usize) {
        if index <= len / 2 { (Self::Front, index) } else { (Self::Back, len - index) }
    }
}

/// A list value.
#[derive(Debug, Clone, RefCast)]
#[repr(transparent)]
pub struct List(Entry);

/// The entry of a list that is packed.
struct PackedList<'a>(&'a mut Entry);

impl RunBuffer for PackedList<'_> {
    #[inline]
    fn run(&self) -> &[u8] {
        &self.0.packed().unwrap_or_default()[COUNT_BYTES..]
    }

    #[inline]
    fn splice(&mut self, range: Range<usize>, len: usize) -> &mut [u8] {
        self.0.splice(COUNT_BYTES + range.start..COUNT_BYTES + range.end, len)
    }
}

impl PackedList<'_> {
    #[inline]
    fn set_len(&mut self, len: usize) {
        self.0.packed_mut().unwrap_or_default()[..COUNT_BYTES].copy_from_slice(&(len as u16).to_le_bytes());
    }
}

/// Builds a list from front to back. A list that stays packed takes a single allocation.
pub(crate) struct ListBuilder<'a> {
    key: &'a [u8],
    limits: &'a EncodingLimits,
    run: &'a mut Vec<u8>,
    len: usize,
    /// Set once the elements no longer fit the packed encoding.
    large_list: Option<List>,
}

impl<'a> ListBuilder<'a> {
    pub fn new(key: &'a [u8], limits: &'a EncodingLimits, scratch: &'a mut Vec<u8>) -> Self {
        run::EMPTY.clone_into(scratch);
        Self { key, limits, run: scratch, len: 0, large_list: None }
    }

    #[inline]
    pub fn push(&mut self, element: &[u8]) {
        if self.large_list.is_none() {
            let encoded = EncodedElement::new(element);
            if fits_packed(self.len + 1, self.run.len() + encoded.size(), ChunkLimit::new(self.limits)) {
                self.len += 1;
                return encoded.append_to(self.run);
            }
            self.large_list = Some(self.build_packed());
        }
        self.large_list.iter_mut().for_each(|list| list.push(End::Back, element, self.limits));
    }

    fn build_packed(&self) -> List {
        List(Entry::from_parts(Kind::List, self.key, (self.len as u16).to_le_bytes(), self.run))
    }

    pub fn finish(mut self) -> List {
        self.large_list.take().unwrap_or_else(|| self.build_packed())
    }
}

impl ValueType for List {
    const KIND: Kind = Kind::List;

    fn empty(key: &[u8]) -> Self {
        Self(Entry::new(Kind::List, key, &[0; COUNT_BYTES + run::EMPTY.len()]))
    }

    fn into_entry(self) -> Entry {
        self.0
    }

    #[inline]
    fn should_delete_key(&self) -> bool {
        self.is_empty()
    }
}

impl List {
    /// The run and its length, if the list is packed.
    #[inline]
    fn packed(&self) -> Option<(&[u8], usize)> {
        let (element_count, run) = self.0.packed()?.split_first_chunk()?;
        Some((run, u16::from_le_bytes(*element_count).into()))
    }

    #[inline]
    fn large(&self) -> &LargeList {
        self.0.large().expect("a list is packed or large")
    }

    /// Converts to the large encoding if necessary.
    #[inline]
    fn large_mut(&mut self) -> &mut LargeList {
        if let Some((run, len)) = self.packed() {
            self.0.set_large(LargeList::new(run, len));
        }
        self.0.large_mut().expect("a list is packed or large")
    }

    /// Frees the excess memory of a large list that has become short.
    #[inline]
    fn shrink(&mut self) {
        let chunks = &self.large().chunks;
        if chunks.len() > 2 {
            return;
        }
        // The threshold is well below the limit, so that the encoding does not oscillate.
        if chunks.iter().map(Chunk::size).sum::<usize>() <= MAX_PACKED_BYTES / 4 {
            self.repack();
        } else if chunks.iter().any(Chunk::is_sparse) {
            self.large_mut()
                .chunks
                .iter_mut()
                .filter(|chunk| chunk.is_sparse())
                .for_each(Chunk::shrink_to_fit);
        }
    }

    #[cold]
    fn repack(&mut self) {
        let mut entry = Self::empty(b"").0;
        let mut packed = PackedList(&mut entry);
        self.large().chunks.iter().for_each(|chunk| packed.append(chunk.run()));
        packed.set_len(self.len());
        self.0.set_packed(entry.packed().unwrap_or_default());
    }

    /// The number of elements.
    #[inline]
    pub fn len(&self) -> usize {
        self.packed().map_or_else(|| self.large().len, |(_, len)| len)
    }

    /// Whether the list has no elements.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The name that OBJECT ENCODING returns.
    pub fn encoding(&self) -> &'static str {
        if self.packed().is_some() || self.large().chunks.len() <= 1 { "listpack" } else { "quicklist" }
    }

    /// Iterates from front to back.
    pub fn iter(&self) -> ListIter<'_> {
        self.iter_from(End::Front, 0)
    }

    /// Iterates from `origin` to the other end, skipping the first `skip_count` elements.
    #[inline]
    pub fn iter_from(&self, origin: End, skip_count: usize) -> ListIter<'_> {
        let remaining_count = self.len().saturating_sub(skip_count);
        let index = if origin == End::Front { skip_count } else { remaining_count.saturating_sub(1) };
        let (run, len, index, chunks) = match self.packed() {
            _ if remaining_count == 0 => (run::EMPTY, 0, 0, Default::default()),
            Some((run, len)) => (run, len, index, Default::default()),
            None => {
                let large = self.large();
                let (chunk_index, index) = large.locate(index);
                let remaining_chunks =
                    if origin == End::Front { chunk_index + 1..large.chunks.len() } else { 0..chunk_index };
                (
                    large.chunks[chunk_index].run(),
                    large.chunks[chunk_index].len,
                    index,
                    large.chunks.range(remaining_chunks),
                )
            }
        };
        let boundary = if origin == End::Front { index } else { len.min(index + 1) };
        let remaining_in_run = if origin == End::Front { len - boundary } else { boundary };
        ListIter {
            run,
            boundary: Boundary::seek(run, len, boundary),
            origin,
            remaining_in_run,
            remaining_count,
            chunks,
        }
    }

    /// Returns the element at `index` from the front.
    pub fn get(&self, index: usize) -> Option<Element<'_>> {
        self.iter_from(End::Front, index).next()
    }

    /// Adds `element` at `end`.
    #[inline]
    pub fn push(&mut self, end: End, element: &[u8], limits: &EncodingLimits) {
        let element = EncodedElement::new(element);
        let chunk_limit = ChunkLimit::new(limits);
        match self.packed() {
            Some((run, len)) if fits_packed(len + 1, run.len() + element.size(), chunk_limit) => {
                let boundary = Boundary::at_end(run, end);
                let mut packed = PackedList(&mut self.0);
                packed.replace(boundary..boundary, &element);
                packed.set_len(len + 1);
            }
            _ => self.large_mut().push(end, &element, chunk_limit),
        }
    }

    /// Removes up to `element_count` elements at `end`, and passes each to `visit` first.
    #[inline]
    pub fn pop(&mut self, end: End, element_count: usize, mut visit: impl FnMut(&[u8])) {
        if let Some((run, len)) = self.packed() {
            let element_count = element_count.min(len);
            let boundaries = visit_end(run, end, element_count, &mut visit);
            let mut packed = PackedList(&mut self.0);
            packed.remove_range(boundaries);
            return packed.set_len(len - element_count);
        }
        let large = self.large_mut();
        let mut remaining_count = element_count;
        while remaining_count > 0
            && let Some(chunk) = large.end_chunk_mut(end)
        {
            let element_count = remaining_count.min(chunk.len);
            let boundaries = visit_end(chunk.run(), end, element_count, &mut visit);
            remaining_count -= element_count;
            if element_count < chunk.len {
                chunk.remove_range(boundaries);
                chunk.len -= element_count;
                large.len -= element_count;
            } else {
                large.discard(end, element_count);
            }
        }
        self.shrink();
    }

    /// Like [`List::pop`], but drops entire chunks without reading them.
    pub fn discard(&mut self, end: End, element_count: usize) {
        if element_count == 0 {
            return;
        }
        if self.packed().is_some() {
            return self.pop(end, element_count, |_| ());
        }
        let large = self.large_mut();
        large.discard(end, element_count.min(large.len));
        self.shrink();
    }

    /// Inserts `element` before `index`. Panics if `index` is greater than the length.
    pub fn insert(&mut self, index: usize, element: &[u8], limits: &EncodingLimits) {
        match index {
            0 => self.push(End::Front, element, limits),
            _ if index == self.len() => self.push(End::Back, element, limits),
            _ => self.splice(index, 0, element, limits),
        }
    }

    /// Replaces the element at `index`. Panics if `index` is out of range.
    pub fn set(&mut self, index: usize, element: &[u8], limits: &EncodingLimits) {
        self.splice(index, 1, element, limits);
    }

    fn splice(&mut self, index: usize, replaced_count: usize, element: &[u8], limits: &EncodingLimits) {
        let element = EncodedElement::new(element);
        let chunk_limit = ChunkLimit::new(limits);
        if let Some((run, old_len)) = self.packed() {
            let start = Boundary::seek(run, old_len, index);
            let end = start.skip(run, End::Front, replaced_count);
            let len = old_len + 1 - replaced_count;
            if fits_packed(len, run.len() + element.size() - (end.offset - start.offset), chunk_limit) {
                let mut packed = PackedList(&mut self.0);
                packed.replace(start..end, &element);
                return packed.set_len(len);
            }
        }
        self.large_mut().splice(index, replaced_count, &element, chunk_limit);
        if chunk_limit.allows(self.len(), 0) {
            self.shrink();
        }
    }

    /// Removes the element at `index`. Panics if `index` is out of range.
    pub fn remove_at(&mut self, index: usize, limits: &EncodingLimits) {
        if let Some((run, len)) = self.packed() {
            let start = Boundary::seek(run, len, index);
            let end = start.skip(run, End::Front, 1);
            let mut packed = PackedList(&mut self.0);
            packed.remove_range(start..end);
            return packed.set_len(len - 1);
        }
        self.large_mut().remove_at(index, ChunkLimit::new(limits));
        self.shrink();
    }

    /// Removes up to `max_count` occurrences of `element`, searching from `origin`. Returns the number
    /// removed.
    pub fn remove(
        &mut self,
        element: &[u8],
        origin: End,
        max_count: usize,
        limits: &EncodingLimits,
    ) -> usize {
        let element = EncodedElement::new(element);
        if let Some((_, len)) = self.packed() {
            let mut packed = PackedList(&mut self.0);
            let removed_count = packed.remove_matches(len, &element, origin, max_count);
            packed.set_len(len - removed_count);
            return removed_count;
        }
        let removed_count = self.large_mut().remove(&element, origin, max_count, ChunkLimit::new(limits));
        self.shrink();
        removed_count
    }

    /// Returns the indexes of `element` among the `max_scanned` elements nearest to `origin`, in search
    /// order.
    pub fn find_positions(
        &self,
        element: &[u8],
        origin: End,
        max_scanned: usize,
    ) -> impl Iterator<Item = usize> {
        let element = EncodedElement::new(element);
        let len = self.len();
        let mut elements = self.iter_from(origin, 0);
        elements.remaining_count = max_scanned.min(len);
        let total_count = elements.remaining_count;
        std::iter::from_fn(move || {
            while !elements.find_in_run(&element)? {}
            let scanned_count = total_count - elements.remaining_count;
            Some(if origin == End::Front { scanned_count - 1 } else { len - scanned_count })
        })
    }
}

#[inline]
fn fits_packed(len: usize, size: usize, chunk_limit: ChunkLimit) -> bool {
    size <= MAX_PACKED_BYTES && chunk_limit.allows(len, size)
}

/// Visits `element_count` elements at one end of `run`, and returns the boundaries around them.
#[inline]
fn visit_end(run: &[u8], end: End, element_count: usize, visit: &mut impl FnMut(&[u8])) -> Range<Boundary> {
    let outer = Boundary::at_end(run, end);
    let mut inner = outer;
    (0..element_count).for_each(|_| visit(&inner.step(run, end).to_element()));
    outer.range_to(inner, end)
}

/// An iterator over a list's elements, in either direction.
#[derive(Clone)]
pub struct ListIter<'a> {
    run: &'a [u8],
    boundary: Boundary,
    origin: End,
    remaining_in_run: usize,
    remaining_count: usize,
    /// The chunks that follow `run`.
    chunks: vec_deque::Iter<'a, Chunk>,
}

impl ListIter<'_> {
    /// Advances to the next chunk if `run` is exhausted. Returns `None` at the end.
    #[inline(always)]
    fn refill(&mut self) -> Option<()> {
        if self.remaining_in_run == 0 {
            let chunk = if self.origin == End::Front { self.chunks.next() } else { self.chunks.next_back() }?;
            self.run = chunk.run();
            self.remaining_in_run = chunk.len;
            self.boundary = Boundary::at_end(self.run, self.origin);
        }
        (self.remaining_count > 0).then_some(())
    }

    /// Advances past the next occurrence of `element`, or else to the end of the run. Returns whether it was
    /// found.
    fn find_in_run(&mut self, element: &EncodedElement) -> Option<bool> {
        self.refill()?;
        let element_count = self.remaining_count.min(self.remaining_in_run);
        let scanned_count = self.boundary.advance_past(self.run, self.origin, element_count, element);
        let steps = scanned_count.map_or(element_count, |scanned_count| scanned_count + 1);
        self.remaining_count -= steps;
        self.remaining_in_run -= steps;
        Some(scanned_count.is_some())
    }
}

impl<'a> Iterator for ListIter<'a> {
    type Item = Element<'a>;

    #[inline(always)]
    fn next(&mut self) -> Option<Element<'a>> {
        self.refill()?;
        self.remaining_count -= 1;
        self.remaining_in_run -= 1;
        Some(self.boundary.step(self.run, self.origin).to_element())
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        (self.remaining_count, Some(self.remaining_count))
    }
}

impl ExactSizeIterator for ListIter<'_> {}

#[cfg(test)]
mod tests;
