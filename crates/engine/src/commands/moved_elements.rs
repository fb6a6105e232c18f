//! A copy of the elements that a command moves, because two keys cannot be borrowed for writing at once.

use std::ops::Range;

use smallvec::SmallVec;

/// Elements in one buffer, each with a `T`, such as its score.
#[derive(Default)]
pub struct MovedElements<T> {
    bytes: SmallVec<u8, 256>,
    items: SmallVec<(Range<usize>, T), 16>,
}

impl<T: Copy> MovedElements<T> {
    pub fn push(&mut self, element: &[u8], payload: T) {
        let start = self.bytes.len();
        self.bytes.extend(element);
        self.items.push((start..self.bytes.len(), payload));
    }

    pub fn len(&self) -> usize {
        self.items.len()
    }

    pub fn reverse(&mut self) {
        self.items.reverse();
    }

    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&[u8], T)> {
        self.items.iter().map(|(range, payload)| (&self.bytes[range.clone()], *payload))
    }

    /// Keeps the elements for which `predicate` returns true. It is called once for each, in order.
    pub fn retain(&mut self, mut predicate: impl FnMut(&[u8], T) -> bool) {
        self.items.retain(|(range, payload)| predicate(&self.bytes[range.clone()], *payload));
    }
}
