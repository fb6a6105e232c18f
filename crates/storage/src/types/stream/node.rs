//! A run of consecutive entries in one buffer.
//!
//! ```text
//! entry = 2 * milliseconds since the base     | sequence | values...
//!       | 2 * milliseconds since the base + 1 | sequence | field count | (name, value)...
//! ```
//!
//! The numbers are varints. If an entry has the base ID's millisecond, its sequence is also relative to the
//! base. The first layout is for entries whose fields have the node's [`FieldNames`].
//!
//! While a clone shares a node's buffers, a removed entry stays in them as a tombstone. An index counts only the
//! live entries, and a slot also counts the tombstones.

use std::ops::Range;

use triomphe::Arc;

use super::Id;
use super::buffer::Buffer;
use crate::CompactionStats;
use crate::memory::{prefetch, round_to_size_class};
use crate::types::packed::{self, Items};

/// Field names, stored once for all the entries that have them.
#[derive(Clone)]
pub(crate) struct FieldNames {
    packed: Arc<[u8]>,
    len: usize,
}

impl FieldNames {
    /// `packed` is in the encoding of [`packed::push`].
    pub fn new(packed: &[u8]) -> Self {
        Self { packed: packed.into(), len: Items::new(packed).count() }
    }

    pub fn len(&self) -> usize {
        self.len
    }

    #[inline]
    pub fn iter(&self) -> Items<'_> {
        Items::new(&self.packed)
    }

    pub(super) fn ptr_eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.packed, &other.packed)
    }
}

#[derive(Clone)]
pub(crate) struct Node {
    /// The ID of the first entry ever added to the node.
    base: Id,
    names: FieldNames,
    bytes: Buffer<u8>,
    /// Where each slot's entry starts. Any bytes before the first are those of removed entries.
    entry_offsets: Buffer<u16>,
    /// A bit for each of the first 128 slots. A `u128` would need more alignment than the pool provides.
    tombstone_bits: [u8; 16],
    tombstone_count: u8,
    /// Includes removed entries.
    added_count: u32,
}

impl Node {
    /// No entry starts past this offset.
    pub(super) const MAX_BYTES: usize = u16::MAX as usize;

    pub(super) fn new(base: Id, names: FieldNames, entry_capacity: usize, byte_capacity: usize) -> Self {
        Self {
            base,
            names,
            bytes: Buffer::with_capacity(byte_capacity),
            entry_offsets: Buffer::with_capacity(entry_capacity),
            tombstone_bits: [0; 16],
            tombstone_count: 0,
            added_count: 0,
        }
    }

    #[inline]
    pub fn base(&self) -> Id {
        self.base
    }

    #[inline]
    pub fn names(&self) -> &FieldNames {
        &self.names
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.entry_offsets.len() - usize::from(self.tombstone_count)
    }

    #[inline]
    pub(super) fn added_count(&self) -> usize {
        self.added_count as usize
    }

    #[inline]
    pub(super) fn size(&self) -> usize {
        self.bytes.len()
    }

    /// Whether the delta from the base to `id` fits the encoding.
    #[inline]
    pub(super) fn can_encode(&self, id: Id) -> bool {
        id.ms - self.base.ms <= u64::MAX / 2
    }

    /// Appends an entry whose `items` take `size` bytes when packed. `inline_field_count` is zero if they are
    /// only values.
    #[inline]
    pub(super) fn push<'a>(
        &mut self,
        id: Id,
        inline_field_count: usize,
        size: usize,
        items: impl Iterator<Item = &'a [u8]>,
    ) {
        self.entry_offsets.extend(1)[0] =
            self.bytes.len().try_into().expect("a node over MAX_BYTES is sealed");
        self.added_count = self.added_count.saturating_add(1);
        let elapsed = id.ms - self.base.ms;
        let seq = if elapsed == 0 { id.seq - self.base.seq } else { id.seq };
        let numbers = [2 * elapsed + u64::from(inline_field_count > 0), seq, inline_field_count as u64];
        let numbers = &numbers[..2 + usize::from(inline_field_count > 0)];
        let out = self.bytes.extend(numbers.iter().copied().map(compute_varint_len).sum::<usize>() + size);
        items.fold(numbers.iter().copied().fold(out, write_varint), packed::write);
    }

    #[inline]
    fn tombstones(&self) -> u128 {
        u128::from_le_bytes(self.tombstone_bits)
    }

    fn set_tombstones(&mut self, tombstones: u128) {
        self.tombstone_bits = tombstones.to_le_bytes();
        self.tombstone_count = tombstones.count_ones() as u8;
    }

    /// Returns the slot of the entry at `index`. Both may be one past the last.
    #[inline]
    fn find_slot(&self, index: usize) -> usize {
        if self.tombstone_count == 0 {
            return index;
        }
        let mut slot = index;
        let mut tombstones = self.tombstones();
        while tombstones != 0 && tombstones.trailing_zeros() as usize <= slot {
            tombstones &= tombstones - 1;
            slot += 1;
        }
        slot
    }

    /// Shrinks the buffers if that leaves them less than `min_load_percent` full.
    pub(super) fn remove(&mut self, indexes: Range<usize>, min_load_percent: usize) {
        // This changes only the offsets.
        if indexes.start == 0 && self.tombstone_count == 0 {
            return self.remove_slots(indexes);
        }
        let slots = self.find_slot(indexes.start)..self.find_slot(indexes.end);
        // Tombstones never outnumber the live entries, which bounds the memory that they keep allocated.
        let allows_tombstones =
            slots.end <= u128::BITS as usize && 2 * (self.len() - indexes.len()) >= self.entry_offsets.len();
        if allows_tombstones && self.bytes.slots.is_shared() {
            return self
                .set_tombstones(slots.fold(self.tombstones(), |tombstones, slot| tombstones | 1 << slot));
        }
        self.purge_tombstones();
        self.remove_slots(indexes);
        if 100 * self.bytes.len() < min_load_percent * self.bytes.slots.len() {
            self.shrink();
        }
    }

    #[inline]
    fn purge_tombstones(&mut self) {
        while let Some(slot) = self.tombstones().checked_ilog2() {
            self.set_tombstones(self.tombstones() ^ 1 << slot);
            self.remove_slots(slot as usize..slot as usize + 1);
        }
    }

    fn remove_slots(&mut self, slots: Range<usize>) {
        let get_offset =
            |slot: usize| self.entry_offsets.get(slot).map_or(self.bytes.len(), |&start| start.into());
        let removed_bytes = get_offset(slots.start)..get_offset(slots.end);
        let following_offsets = self.entry_offsets.remove(slots.clone());
        // Bytes at the front are not reclaimed: trimming removes entries there one by one, and soon frees the
        // node.
        if slots.start > 0 {
            following_offsets.iter_mut().for_each(|offset| *offset -= removed_bytes.len() as u16);
            self.bytes.remove(removed_bytes);
        }
    }

    pub(super) fn shrink(&mut self) {
        self.bytes.shrink_to_fit();
        self.entry_offsets.shrink_to_fit();
    }

    pub(super) fn compact(&mut self, stats: &mut CompactionStats) {
        if !self.bytes.slots.is_shared() {
            self.purge_tombstones();
        }
        stats.visit_chunk(&mut self.bytes.slots);
        stats.visit_chunk(&mut self.entry_offsets.slots);
    }

    #[inline]
    fn read_id(&self, start: u16) -> (Id, &[u8]) {
        let mut remaining = &self.bytes[start.into()..];
        let elapsed = read_varint(&mut remaining) / 2;
        let seq = read_varint(&mut remaining);
        (
            Id { ms: self.base.ms + elapsed, seq: if elapsed == 0 { self.base.seq + seq } else { seq } },
            remaining,
        )
    }

    /// How many entries precede `id`.
    #[inline]
    pub(super) fn find_position(&self, id: Id) -> usize {
        let is_before = |start: &u16| self.read_id(*start).0 < id;
        if id <= self.base {
            return 0;
        }
        // Without a prefetch, the first steps of the search would miss the cache serially.
        for octile in 1..8 {
            let start = self
                .entry_offsets
                .get(self.entry_offsets.len() * octile / 8)
                .map_or(0, |&start| start.into());
            prefetch(self.bytes.as_ptr().wrapping_add(start));
        }
        match self.entry_offsets.last() {
            Some(last) if is_before(last) => self.len(),
            _ if self.tombstone_count == 0 => self.entry_offsets.partition_point(is_before),
            _ => {
                let slot = self.entry_offsets.partition_point(is_before);
                let following_slots = u128::MAX.unbounded_shl(slot as u32);
                slot - (self.tombstones() & !following_slots).count_ones() as usize
            }
        }
    }

    #[inline]
    pub fn records(&self, indexes: Range<usize>) -> impl DoubleEndedIterator<Item = Record<'_>> {
        let slots = self.find_slot(indexes.start)..self.find_slot(indexes.end);
        let is_live =
            |slot: usize| self.tombstone_count == 0 || self.tombstones().unbounded_shr(slot as u32) & 1 == 0;
        let offsets = self.entry_offsets.get(slots.clone()).unwrap_or_default().iter().enumerate();
        offsets.filter(move |(index, _)| is_live(slots.start + index)).map(|(_, &start)| {
            let (id, mut remaining) = self.read_id(start);
            let (remaining_count, names) = match self.bytes[usize::from(start)] % 2 {
                0 => (self.names.len, Some(self.names.iter())),
                _ => (read_varint(&mut remaining) as usize, None),
            };
            Record { id, fields: Fields { remaining_count, names, items: Items::new(remaining) } }
        })
    }

    pub(super) fn memory_usage(&self) -> usize {
        let names = round_to_size_class(8 + self.names.packed.len()) / Arc::count(&self.names.packed);
        names + self.bytes.slots.memory_usage() + self.entry_offsets.slots.memory_usage()
    }
}

#[inline]
fn compute_varint_len(number: u64) -> usize {
    (number | 1).ilog2() as usize / 7 + 1
}

/// Writes `number` at the start of `out`, and returns the rest of `out`.
#[inline]
fn write_varint(out: &mut [u8], mut number: u64) -> &mut [u8] {
    let mut len = 0;
    while number >= 0x80 {
        out[len] = number as u8 | 0x80;
        number >>= 7;
        len += 1;
    }
    out[len] = number as u8;
    &mut out[len + 1..]
}

#[inline]
fn read_varint(bytes: &mut &[u8]) -> u64 {
    let mut number = 0;
    let mut shift = 0;
    while let Some(&byte) = bytes.split_off_first() {
        number |= u64::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            break;
        }
        shift += 7;
    }
    number
}

/// An entry of a stream.
#[derive(Debug, Clone)]
pub struct Record<'a> {
    /// The entry's ID.
    pub id: Id,
    /// The entry's fields.
    pub fields: Fields<'a>,
}

/// An entry's field names and values, in insertion order.
#[derive(Debug, Clone)]
pub struct Fields<'a> {
    remaining_count: usize,
    names: Option<Items<'a>>,
    items: Items<'a>,
}

impl Fields<'_> {
    pub(crate) fn has_node_names(&self) -> bool {
        self.names.is_some()
    }
}

impl<'a> Iterator for Fields<'a> {
    type Item = (&'a [u8], &'a [u8]);

    #[inline]
    fn next(&mut self) -> Option<Self::Item> {
        self.remaining_count = self.remaining_count.checked_sub(1)?;
        let name = match &mut self.names {
            Some(names) => names.next(),
            None => self.items.next(),
        };
        name.zip(self.items.next())
    }

    #[inline]
    fn size_hint(&self) -> (usize, Option<usize>) {
        (self.remaining_count, Some(self.remaining_count))
    }
}

impl ExactSizeIterator for Fields<'_> {}
