//! A page: a few members of a large set in one allocation, at two bytes of overhead each.
//!
//! ```text
//! slot 0 | slot 1 | slot 2 | member 2 | member 1 | member 0
//! ```
//!
//! A slot holds one byte of the member's hash, and its length. The member count is stored outside the page.

use crate::memory::prefetch;
use crate::{Entry, Key, Kind};

pub const MAX_MEMBERS: usize = 64;
pub const MAX_MEMBER_LEN: usize = 96;

const SLOT_SIZE: usize = 2;

#[inline]
fn encode_slot(key: Key) -> [u8; SLOT_SIZE] {
    // The low bits chose the page.
    [(key.hash >> 56) as u8, key.bytes.len() as u8]
}

/// Reads a page's members in the order of their slots.
#[derive(Debug, Clone, Default)]
pub struct Page<'a> {
    slots: &'a [[u8; SLOT_SIZE]],
    members: &'a [u8],
}

/// Where a member is in its page.
#[derive(Debug, Clone, Copy)]
pub struct MemberPosition {
    index: usize,
    /// The total length of the members that are stored after it.
    trailing_bytes: usize,
}

impl<'a> Page<'a> {
    #[inline]
    pub fn new(entry: Option<&'a Entry>, len: usize) -> Self {
        let payload = entry.and_then(Entry::packed).unwrap_or_default();
        let (slots, members) = payload.split_at(len * SLOT_SIZE);
        Self { slots: slots.as_chunks().0, members }
    }

    #[inline]
    pub fn find(&self, key: Key) -> Option<MemberPosition> {
        let expected_slot = encode_slot(key);
        let mut trailing_bytes = 0;
        for (index, &slot) in self.slots.iter().enumerate() {
            let position = MemberPosition { index, trailing_bytes };
            if slot == expected_slot && self.get_member(position) == key.bytes {
                return Some(position);
            }
            trailing_bytes += usize::from(slot[1]);
        }
        None
    }

    #[inline]
    pub fn locate_member(&self, index: usize) -> MemberPosition {
        MemberPosition {
            index,
            trailing_bytes: self.slots[..index].iter().map(|slot| usize::from(slot[1])).sum(),
        }
    }

    #[inline]
    pub fn get_member(&self, MemberPosition { index, trailing_bytes }: MemberPosition) -> &'a [u8] {
        let end = self.members.len() - trailing_bytes;
        &self.members[end - usize::from(self.slots[index][1])..end]
    }
}

impl<'a> Iterator for Page<'a> {
    type Item = &'a [u8];

    #[inline]
    fn next(&mut self) -> Option<&'a [u8]> {
        let &[_, len] = self.slots.split_off_first()?;
        self.members.split_off(self.members.len() - usize::from(len)..)
    }
}

/// Prefetches all cache lines of a typical page, so that loading its members does not wait for its slots.
#[inline]
pub fn prefetch_page(entry: &Entry) {
    (0..6).for_each(|line| prefetch(entry.address().wrapping_add(64 * line)));
}

/// Builds a page of `keys`. Returns `None` if `keys` is empty.
pub fn build(keys: &[Key]) -> Option<Entry> {
    let mut entry = (!keys.is_empty()).then(|| Entry::new(Kind::Set, b"", b""))?;
    let size = keys.iter().map(|key| SLOT_SIZE + key.bytes.len()).sum();
    let (slots, mut members) = entry.splice(0..0, size).split_at_mut(keys.len() * SLOT_SIZE);
    for (out, &key) in slots.as_chunks_mut().0.iter_mut().zip(keys) {
        *out = encode_slot(key);
        members.split_off_mut(members.len() - key.bytes.len()..)?.copy_from_slice(key.bytes);
    }
    Some(entry)
}

/// Adds a member to a page that has `len` others.
#[inline]
pub fn push(entry: &mut Entry, len: usize, key: Key) {
    let out = entry.splice(len * SLOT_SIZE..len * SLOT_SIZE, SLOT_SIZE + key.bytes.len());
    out[..SLOT_SIZE].copy_from_slice(&encode_slot(key));
    out[SLOT_SIZE..].copy_from_slice(key.bytes);
}

#[inline]
pub fn remove(entry: &mut Entry, MemberPosition { index, trailing_bytes }: MemberPosition) {
    let payload = entry.packed_mut().unwrap_or_default();
    let end = payload.len() - trailing_bytes;
    let start = end - usize::from(payload[index * SLOT_SIZE + 1]);
    payload.copy_within((index + 1) * SLOT_SIZE..start, index * SLOT_SIZE);
    entry.splice(start - SLOT_SIZE..end, 0);
}
