//! The packed encoding: sorted elements, with their sizes in a separate array so that they can be read from
//! either end.
//!
//! ```text
//! count: 2 | (score length: 1, member length: 1) each | (score, member) each
//! ```
//!
//! A score is a big-endian `f64` without its trailing zero bytes: two or three bytes for a small integer.

use std::ops::Range;

use super::ScoredMember;
use crate::{Entry, Kind};

pub const EMPTY: [u8; HEADER_LEN] = [0; HEADER_LEN];
pub const MAX_MEMBER_LEN: usize = u8::MAX as usize;
/// The most bytes that an element takes.
pub const MAX_ELEMENT_SIZE: usize = 2 + 8 + MAX_MEMBER_LEN;

const HEADER_LEN: usize = 2;

type ElementSizes = [u8; 2];

#[inline]
fn sum_sizes(sizes: &[ElementSizes]) -> usize {
    sizes.as_flattened().iter().map(|&size| u32::from(size)).sum::<u32>() as usize
}

/// The position of an element, or its insertion point.
#[derive(Clone, Copy)]
pub struct ElementPosition {
    pub rank: usize,
    offset: usize,
}

/// A range of elements, which is also an iterator over them.
#[derive(Clone)]
pub struct PackedSortedSet<'a> {
    payload: &'a [u8],
    sizes: &'a [ElementSizes],
    /// The payload range that holds their scores and members.
    start: usize,
    end: usize,
}

impl<'a> PackedSortedSet<'a> {
    #[inline]
    pub fn new(payload: &'a [u8]) -> Self {
        let start = HEADER_LEN + 2 * usize::from(u16::from_le_bytes([payload[0], payload[1]]));
        Self { payload, sizes: payload[HEADER_LEN..start].as_chunks().0, start, end: payload.len() }
    }

    #[inline]
    pub fn range(self, ranks: Range<usize>) -> Self {
        let start = sum_sizes(&self.sizes[..ranks.start]);
        let end = sum_sizes(&self.sizes[ranks.end..]);
        Self { sizes: &self.sizes[ranks], start: self.start + start, end: self.end - end, ..self }
    }

    #[inline]
    fn read_score(&self, offset: usize, len: u8) -> f64 {
        let bits = match self.payload[offset..].first_chunk() {
            Some(bytes) => u64::from_be_bytes(*bytes),
            None => (0..8).fold(0, |bits, index| {
                bits << 8 | u64::from(*self.payload.get(offset + index).unwrap_or(&0))
            }),
        };
        f64::from_bits(bits & !u64::MAX.unbounded_shr(8 * u32::from(len)))
    }

    #[inline]
    fn read_element(&self, offset: usize, [score_len, member_len]: ElementSizes) -> ScoredMember<'a> {
        (
            &self.payload[offset + usize::from(score_len)..][..member_len.into()],
            self.read_score(offset, score_len),
        )
    }

    #[inline]
    pub fn find(&self, member: &[u8]) -> Option<(ElementPosition, f64)> {
        let mut end = self.start;
        for (rank, &[score_len, member_len]) in self.sizes.iter().enumerate() {
            let offset = end;
            end += usize::from(score_len) + usize::from(member_len);
            // Members tend to share a prefix and a length, so the last byte rules most of them out.
            if usize::from(member_len) == member.len()
                && member.last().is_none_or(|&last| last == self.payload[end - 1])
                && self.payload[end - member.len()..end] == *member
            {
                return Some((ElementPosition { rank, offset }, self.read_score(offset, score_len)));
            }
        }
        None
    }

    /// Returns the position after the elements for which `is_before` is true.
    #[inline]
    pub fn partition_point(&self, is_before: impl Fn(ScoredMember) -> bool) -> ElementPosition {
        let mut low = ElementPosition { rank: 0, offset: self.start };
        let mut high = self.sizes.len();
        while low.rank < high {
            let middle = low.rank.midpoint(high);
            let offset = low.offset + sum_sizes(&self.sizes[low.rank..middle]);
            if is_before(self.read_element(offset, self.sizes[middle])) {
                low = ElementPosition { rank: middle + 1, offset: offset + sum_sizes(&[self.sizes[middle]]) };
            } else {
                high = middle;
            }
        }
        low
    }
}

impl<'a> Iterator for PackedSortedSet<'a> {
    type Item = ScoredMember<'a>;

    #[inline]
    fn next(&mut self) -> Option<ScoredMember<'a>> {
        let sizes = *self.sizes.split_off_first()?;
        let offset = self.start;
        self.start += sum_sizes(&[sizes]);
        Some(self.read_element(offset, sizes))
    }

    #[inline]
    fn size_hint(&self) -> (usize, Option<usize>) {
        (self.sizes.len(), Some(self.sizes.len()))
    }
}

impl DoubleEndedIterator for PackedSortedSet<'_> {
    #[inline]
    fn next_back(&mut self) -> Option<Self::Item> {
        let sizes = *self.sizes.split_off_last()?;
        self.end -= sum_sizes(&[sizes]);
        Some(self.read_element(self.end, sizes))
    }
}

impl ExactSizeIterator for PackedSortedSet<'_> {}

#[inline]
fn parse_entry(entry: &Entry) -> PackedSortedSet<'_> {
    PackedSortedSet::new(entry.packed().expect("the set is packed"))
}

#[inline]
fn payload_mut(entry: &mut Entry) -> &mut [u8] {
    entry.packed_mut().expect("the set is packed")
}

#[inline]
fn compute_sizes_offset(rank: usize) -> usize {
    HEADER_LEN + 2 * rank
}

/// Returns the score's bytes, and how many of them to store. As in Redis, this encoding has no negative zero.
#[inline]
fn encode_score(score: f64) -> ([u8; 8], usize) {
    let bits = (score + 0.0).to_bits();
    (bits.to_be_bytes(), 8 - bits.trailing_zeros() as usize / 8)
}

/// `elements` must be sorted. Returns `None` if they do not fit in an entry.
pub fn build<'a>(
    key: &[u8],
    elements: impl ExactSizeIterator<Item = ScoredMember<'a>> + Clone,
) -> Option<Entry> {
    let element_count = elements.len();
    let start = compute_sizes_offset(elements.len());
    let len =
        start + elements.clone().map(|(member, score)| encode_score(score).1 + member.len()).sum::<usize>();
    let fill = |payload: &mut [u8]| {
        payload[..HEADER_LEN].copy_from_slice(&(element_count as u16).to_le_bytes());
        let mut next = start;
        for (rank, (member, score)) in elements.enumerate() {
            let (score, score_len) = encode_score(score);
            payload[compute_sizes_offset(rank)..][..2]
                .copy_from_slice(&[score_len as u8, member.len() as u8]);
            payload[next..][..score_len].copy_from_slice(&score[..score_len]);
            payload[next + score_len..][..member.len()].copy_from_slice(member);
            next += score_len + member.len();
        }
    };
    (len + MAX_ELEMENT_SIZE <= Entry::MAX_PACKED).then(|| Entry::from_fn(Kind::SortedSet, key, len, fill))
}

/// The member is new, and the caller has checked that it fits.
#[inline]
pub fn insert(entry: &mut Entry, member: &[u8], score: f64) {
    let small = parse_entry(entry);
    let element_count = small.len() as u16;
    let end = small.end;
    let ElementPosition { rank, offset } =
        small.partition_point(|other| (other.1, other.0) < (score, member));
    let (score, score_len) = encode_score(score);
    let sizes = compute_sizes_offset(rank);
    let len = score_len + member.len();
    entry.splice(end..end, 2 + len);
    let payload = payload_mut(entry);
    payload.copy_within(offset..end, offset + 2 + len);
    payload.copy_within(sizes..offset, sizes + 2);
    payload[..HEADER_LEN].copy_from_slice(&(element_count + 1).to_le_bytes());
    payload[sizes..][..2].copy_from_slice(&[score_len as u8, member.len() as u8]);
    payload[offset + 2..][..score_len].copy_from_slice(&score[..score_len]);
    payload[offset + 2 + score_len..][..member.len()].copy_from_slice(member);
}

/// Sets the score of the member at `old_position`, and moves it to its new rank.
#[inline]
pub fn update_score(entry: &mut Entry, old_position: ElementPosition, member: &[u8], score: f64) {
    let small = parse_entry(entry);
    let new_position = small.partition_point(|other| (other.1, other.0) < (score, member));
    let old_score_len = usize::from(small.sizes[old_position.rank][0]);
    let len = old_score_len + member.len();
    let payload = payload_mut(entry);
    let (rank, offset) = if new_position.rank <= old_position.rank {
        payload[compute_sizes_offset(new_position.rank)..compute_sizes_offset(old_position.rank + 1)]
            .rotate_right(2);
        payload[new_position.offset..old_position.offset + len].rotate_right(len);
        (new_position.rank, new_position.offset)
    } else {
        payload[compute_sizes_offset(old_position.rank)..compute_sizes_offset(new_position.rank)]
            .rotate_left(2);
        payload[old_position.offset..new_position.offset].rotate_left(len);
        (new_position.rank - 1, new_position.offset - len)
    };
    let (score, score_len) = encode_score(score);
    payload[compute_sizes_offset(rank)] = score_len as u8;
    entry.splice(offset..offset + old_score_len, score_len).copy_from_slice(&score[..score_len]);
}

#[inline]
pub fn remove(entry: &mut Entry, ranks: Range<usize>) {
    let small = parse_entry(entry);
    let element_count = (small.len() - ranks.len()) as u16;
    let PackedSortedSet { start, end, .. } = small.range(ranks.clone());
    let payload = payload_mut(entry);
    payload[..HEADER_LEN].copy_from_slice(&element_count.to_le_bytes());
    payload.copy_within(compute_sizes_offset(ranks.end)..start, compute_sizes_offset(ranks.start));
    entry.splice(start - 2 * ranks.len()..end, 0);
}
