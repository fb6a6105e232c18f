//! A small set of strings: a marker, a count, then the members in insertion order.

use std::ops::Range;

use crate::Entry;
use crate::types::EncodingLimits;
use crate::types::packed::{self, Items};

/// The first payload byte. In an integer set, that byte is the nonzero width.
pub const MARKER: u8 = 0;
pub const EMPTY: [u8; 3] = [MARKER, 0, 0];

#[derive(Debug, Clone, Copy)]
pub struct StringSet<'a> {
    pub len: usize,
    pub bytes: &'a [u8],
}

impl<'a> StringSet<'a> {
    #[inline]
    pub fn new(payload: &'a [u8]) -> Self {
        Self { len: u16::from_le_bytes([payload[1], payload[2]]).into(), bytes: &payload[EMPTY.len()..] }
    }

    #[inline]
    pub fn iter(self) -> Items<'a> {
        Items::new(self.bytes)
    }

    /// Returns the range of `member` in `bytes`.
    #[inline]
    pub fn find(self, member: &[u8]) -> Option<Range<usize>> {
        let mut items = self.iter();
        // Members often share a prefix, so comparing the last byte first avoids most `memcmp` calls.
        items.find(|item| item.len() == member.len() && item.last() == member.last() && *item == member)?;
        Some(items.offset() - packed::encoded_len(member)..items.offset())
    }
}

/// Whether `len` members of `size` bytes in total are within `limits`.
#[inline]
pub fn fits_packed(len: usize, max_len: usize, size: usize, limits: &EncodingLimits) -> bool {
    len <= limits.max_set_entries
        && max_len <= limits.max_set_value_len
        && EMPTY.len() + size <= Entry::MAX_PACKED
}

/// Replaces a range of [`StringSet::bytes`] with `members`. `len` is the resulting member count.
#[inline]
pub fn splice(entry: &mut Entry, range: Range<usize>, members: &[&[u8]], len: usize) {
    packed::splice(entry, EMPTY.len() + range.start..EMPTY.len() + range.end, members);
    entry.packed_mut().unwrap_or_default()[1..EMPTY.len()].copy_from_slice(&(len as u16).to_le_bytes());
}
