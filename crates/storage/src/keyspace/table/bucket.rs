//! One cache line of a table.

use crate::Entry;

pub const SLOT_COUNT: usize = 9;

const LOW_BITS: u64 = 0x0101_0101_0101_0101;

/// Nine entries, each with a tag: one byte of its hash, so that a lookup rarely reads a non-matching entry.
#[derive(Debug, Clone, Default)]
#[repr(C, align(64))]
pub struct Bucket {
    /// Zero where a slot is empty.
    tags: [u8; SLOT_COUNT],
    /// Counts the entries that probed past this bucket because it was full. Once saturated, it stays so.
    overflow_count: u8,
    pub slots: [Option<Entry>; SLOT_COUNT],
}

const _: () = assert!(size_of::<Bucket>() == 64);

#[inline]
pub fn compute_tag(hash: u64) -> u8 {
    (hash as u8).max(1)
}

impl Bucket {
    /// The slots that have this tag.
    #[inline]
    pub fn find_matching_slots(&self, tag: u8) -> impl Iterator<Item = usize> + use<> {
        let [first @ .., last] = self.tags;
        let differences = u64::from_le_bytes(first) ^ (LOW_BITS * u64::from(tag));
        let low_seven_bits = LOW_BITS * 0x7f;
        let equal_bits = !(((differences & low_seven_bits) + low_seven_bits) | differences) & (LOW_BITS << 7);
        // The lowest bit of each byte for eight slots, and the top bit for the ninth.
        let mut matches = equal_bits >> 7 | u64::from(last == tag) << 63;
        std::iter::from_fn(move || {
            let slot = (matches != 0).then(|| (matches.trailing_zeros() as usize + 1) / 8);
            matches &= matches.wrapping_sub(1);
            slot
        })
    }

    #[inline]
    pub fn entries(&self) -> impl Iterator<Item = &Entry> + Clone {
        self.slots.iter().flatten()
    }

    /// Stores `entry` in `slot`, which must be empty.
    #[inline]
    pub fn put(&mut self, slot: usize, tag: u8, entry: Entry) {
        // Store a full word: the next search loads one, and store forwarding would fail after a one-byte
        // store.
        let [first @ .., last] = &mut self.tags;
        *first = (u64::from_le_bytes(*first) | u64::from(tag).unbounded_shl(8 * slot as u32)).to_le_bytes();
        *last |= tag * u8::from(slot == SLOT_COUNT - 1);
        self.slots[slot] = Some(entry);
    }

    #[inline]
    pub fn take(&mut self, slot: usize) -> Option<Entry> {
        self.tags[slot] = 0;
        self.slots[slot].take()
    }

    #[inline]
    pub fn has_overflowed(&self) -> bool {
        self.overflow_count != 0
    }

    #[inline]
    pub fn adjust_overflow_count(&mut self, delta: i8) {
        if self.overflow_count != u8::MAX {
            self.overflow_count = self.overflow_count.wrapping_add_signed(delta);
        }
    }
}
