//! A run: concatenated list elements, traversable in both directions at one byte of overhead each.
//!
//! ```text
//! link | body | link | body | link
//! ```
//!
//! An element's tag gives the encoding and size of its body. A link is the XOR of the tags on its two sides,
//! with zero beyond the ends, so either tag can be computed from the link and the other tag.

use std::ops::Range;

use super::End;
use crate::types::element::{Element, compute_integer_width, read_integer};

/// Tags up to this one are the length of a string. The next eight denote integers of 1 to 8 bytes.
const MAX_SHORT_TAG: u8 = 246;
/// A string with its length in four bytes on either side.
const LONG_TAG: u8 = u8::MAX;

const STRIDE: usize = 8;

/// The run without elements.
pub const EMPTY: &[u8] = &[0];

/// An element in its stored encoding. Equal elements have equal encodings.
#[derive(Debug, Clone, Copy)]
pub struct EncodedElement<'a> {
    tag: u8,
    text: &'a [u8],
    integer: [u8; 8],
}

impl<'a> EncodedElement<'a> {
    #[inline]
    pub fn new(text: &'a [u8]) -> Self {
        match kvd_resp::parse_i64(text) {
            Some(integer) => Self {
                tag: MAX_SHORT_TAG + compute_integer_width(integer) as u8,
                text,
                integer: integer.to_le_bytes(),
            },
            None if text.len() <= MAX_SHORT_TAG.into() => {
                Self { tag: text.len() as u8, text, integer: [0; 8] }
            }
            None => Self { tag: LONG_TAG, text, integer: [0; 8] },
        }
    }

    #[inline]
    fn content(&self) -> &[u8] {
        if is_integer(self.tag) { &self.integer[..usize::from(self.tag - MAX_SHORT_TAG)] } else { self.text }
    }

    /// The bytes that the element adds to a run.
    #[inline]
    pub fn size(&self) -> usize {
        self.content().len() + if self.tag == LONG_TAG { 9 } else { 1 }
    }

    /// Calls `visit` with the parts of a run that holds only this element.
    pub fn with_run<R>(&self, visit: impl FnOnce(&[&[u8]]) -> R) -> R {
        let len = (self.text.len() as u32).to_le_bytes();
        let length_field = if self.tag == LONG_TAG { &len[..] } else { &[] };
        visit(&[&[self.tag], length_field, self.content(), length_field, &[self.tag]])
    }

    /// Adds the element at the back of a run.
    #[inline]
    pub fn append_to(&self, run: &mut Vec<u8>) {
        let end = run.len();
        run[end - 1] ^= self.tag;
        run.resize(end + self.size(), self.tag);
        self.write_body(&mut run[end..end + self.size() - 1]);
    }

    #[inline]
    fn write_body(&self, out: &mut [u8]) {
        if self.tag != LONG_TAG {
            return out.copy_from_slice(self.content());
        }
        let len = (self.text.len() as u32).to_le_bytes();
        out[..4].copy_from_slice(&len);
        out[4..4 + self.text.len()].copy_from_slice(self.text);
        out[4 + self.text.len()..].copy_from_slice(&len);
    }
}

#[inline]
fn is_integer(tag: u8) -> bool {
    tag > MAX_SHORT_TAG && tag != LONG_TAG
}

/// An element borrowed from a run.
#[derive(Debug, Clone, Copy)]
pub struct StoredElement<'a> {
    tag: u8,
    content: &'a [u8],
}

impl<'a> StoredElement<'a> {
    #[inline]
    pub fn to_element(self) -> Element<'a> {
        if is_integer(self.tag) {
            Element::from_integer(read_integer(self.content))
        } else {
            Element::Bytes(self.content)
        }
    }

    #[inline]
    pub fn matches(self, other: &EncodedElement) -> bool {
        // Elements often share a prefix, so comparing the first and last bytes avoids most `memcmp` calls.
        self.tag == other.tag && {
            let stored = self.content;
            let expected = other.content();
            stored.last() == expected.last() && stored.first() == expected.first() && stored == expected
        }
    }
}

/// A position between two elements.
#[derive(Debug, Clone, Copy)]
pub struct Boundary {
    /// The offset of the link.
    pub offset: usize,
    /// The tag on the link's front side.
    previous_tag: u8,
}

impl Boundary {
    #[inline]
    pub fn at_end(run: &[u8], end: End) -> Self {
        match end {
            End::Front => Self { offset: 0, previous_tag: 0 },
            End::Back => Self { offset: run.len() - 1, previous_tag: run[run.len() - 1] },
        }
    }

    /// The boundary before element `index` of `len`, reached from the nearest end.
    #[inline]
    pub fn seek(run: &[u8], len: usize, index: usize) -> Self {
        let (origin, step_count) = End::find_nearest(index, len);
        Self::at_end(run, origin).skip(run, origin, step_count)
    }

    #[inline]
    pub fn skip(mut self, run: &[u8], origin: End, step_count: usize) -> Self {
        for _ in 0..step_count / STRIDE {
            if !self.try_skip_stride(run, origin) {
                (0..STRIDE).for_each(|_| _ = self.step(run, origin));
            }
        }
        (0..step_count % STRIDE).for_each(|_| _ = self.step(run, origin));
        self
    }

    /// Skips [`STRIDE`] elements if they have the same tag. Their links are then zero and evenly spaced, so
    /// the loads do not depend on each other.
    #[inline]
    fn try_skip_stride(&mut self, run: &[u8], origin: End) -> bool {
        let size = 1 + usize::from(if is_integer(self.previous_tag) {
            self.previous_tag - MAX_SHORT_TAG
        } else {
            self.previous_tag
        });
        let (start, target) = match origin {
            End::Front => (self.offset, self.offset + STRIDE * size),
            End::Back => (self.offset.wrapping_sub(STRIDE * size), self.offset.wrapping_sub(STRIDE * size)),
        };
        let stride_bytes = run.get(start..).and_then(|remaining| remaining.get(..STRIDE * size));
        let is_uniform = self.previous_tag != LONG_TAG
            && stride_bytes
                .is_some_and(|bytes| (0..STRIDE).fold(0, |links, index| links | bytes[index * size]) == 0);
        if is_uniform {
            self.offset = target;
        }
        is_uniform
    }

    /// Advances over one element, away from `origin`. Panics if there is none.
    #[inline(always)]
    pub fn step<'a>(&mut self, run: &'a [u8], origin: End) -> StoredElement<'a> {
        let read_long_len =
            |offset: usize| u32::from_le_bytes([0, 1, 2, 3].map(|index| run[offset + index])) as usize;
        let tag = if origin == End::Front { run[self.offset] ^ self.previous_tag } else { self.previous_tag };
        let (len, length_field) = match (tag, origin) {
            (..=MAX_SHORT_TAG, _) => (tag.into(), 0),
            (LONG_TAG, End::Front) => (read_long_len(self.offset + 1), 4),
            (LONG_TAG, End::Back) => (read_long_len(self.offset - 4), 4),
            _ => (usize::from(tag - MAX_SHORT_TAG), 0),
        };
        let size = 1 + len + 2 * length_field;
        let link = if origin == End::Front { self.offset } else { self.offset - size };
        *self = match origin {
            End::Front => Self { offset: link + size, previous_tag: tag },
            End::Back => Self { offset: link, previous_tag: run[link] ^ tag },
        };
        StoredElement { tag, content: &run[link + 1 + length_field..][..len] }
    }

    /// Advances past the first occurrence of `element` among the next `element_count` elements, and returns
    /// how many preceded it. If there is none, advances past them all.
    #[inline]
    pub fn advance_past(
        &mut self,
        run: &[u8],
        origin: End,
        element_count: usize,
        element: &EncodedElement,
    ) -> Option<usize> {
        let mut boundary = *self;
        // One loop per direction, so that the loop body does not branch on it.
        let skipped_count = match origin {
            End::Front => (0..element_count).position(|_| boundary.step(run, End::Front).matches(element)),
            End::Back => (0..element_count).position(|_| boundary.step(run, End::Back).matches(element)),
        };
        *self = boundary;
        skipped_count
    }

    /// The range between two boundaries, of which `self` is nearer to `origin`.
    #[inline]
    pub fn range_to(self, other: Self, origin: End) -> Range<Self> {
        if origin == End::Front { self..other } else { other..self }
    }
}

/// The memory that holds a run.
pub trait RunBuffer {
    fn run(&self) -> &[u8];

    /// Makes `range` of the run `len` bytes long, and returns it to be filled.
    fn splice(&mut self, range: Range<usize>, len: usize) -> &mut [u8];

    /// Replaces the elements between two boundaries with `element`.
    #[inline]
    fn replace(&mut self, Range { start, end }: Range<Boundary>, element: &EncodedElement) {
        let next_tag = self.run()[end.offset] ^ end.previous_tag;
        let size = element.size();
        let out = self.splice(start.offset..end.offset + 1, size + 1);
        out[0] = start.previous_tag ^ element.tag;
        element.write_body(&mut out[1..size]);
        out[size] = element.tag ^ next_tag;
    }

    /// Removes the elements between two boundaries. `start` stays valid.
    #[inline]
    fn remove_range(&mut self, Range { start, end }: Range<Boundary>) {
        let next_tag = self.run()[end.offset] ^ end.previous_tag;
        self.splice(start.offset..end.offset + 1, 1)[0] = start.previous_tag ^ next_tag;
    }

    /// Adds the elements of another run at the back.
    fn append(&mut self, other: &[u8]) {
        let last = Boundary::at_end(self.run(), End::Back);
        let out = self.splice(last.offset..last.offset + 1, other.len());
        out.copy_from_slice(other);
        out[0] ^= last.previous_tag;
    }

    /// Removes up to `max_count` occurrences of `element`, searching from `origin`. Returns the number
    /// removed.
    fn remove_matches(
        &mut self,
        len: usize,
        element: &EncodedElement,
        origin: End,
        max_count: usize,
    ) -> usize {
        let mut boundary = Boundary::at_end(self.run(), origin);
        let mut removed_count = 0;
        let mut remaining_count = len;
        while remaining_count > 0 && removed_count < max_count {
            let run = self.run();
            let Some(skipped_count) = boundary.advance_past(run, origin, remaining_count, element) else {
                break;
            };
            let found = boundary.skip(run, origin.opposite(), 1).range_to(boundary, origin);
            boundary = found.start;
            self.remove_range(found);
            remaining_count -= skipped_count + 1;
            removed_count += 1;
        }
        removed_count
    }
}
