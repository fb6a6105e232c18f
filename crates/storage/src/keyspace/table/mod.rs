//! The hash table behind databases and large collections.
//!
//! It uses extendible hashing: a directory maps the top bits of a hash to a segment, and a full segment grows
//! or splits independently, so no insert or removal rebuilds more than a few segments. All segments fill up
//! at about the same time, so each grows by at most 25%. Clones share segments until they write to them.

mod bucket;
mod segment;
mod traversal;

use std::sync::LazyLock;

use siphasher::sip::SipHasher13;
use smallvec::SmallVec;

use self::bucket::Bucket;
use self::segment::{MAX_WIDTH, SLOT_STRIDE, Segment, compute_max_entries, compute_width};
pub(crate) use self::traversal::WalkCursor;
use crate::keyspace::frozen::SliceViews;
use crate::memory::shared_slice::SHARED_STATE_BYTES;
use crate::memory::{prefetch, round_to_size_class};
use crate::{ElementIndex, Entry, NEVER};

/// SCAN reveals the order of hashes to clients, so the hash function is keyed and cryptographically strong.
static HASHER: LazyLock<SipHasher13> = LazyLock::new(|| SipHasher13::new_with_key(&rand::random()));

/// A key with its hash, so that several lookups hash it once.
#[derive(Debug, Clone, Copy)]
pub struct Key<'a> {
    /// The key.
    pub bytes: &'a [u8],
    /// Its hash, under this process's random key.
    pub hash: u64,
}

impl<'a> Key<'a> {
    /// Hashes `bytes`.
    #[inline]
    pub fn new(bytes: &'a [u8]) -> Self {
        Self { bytes, hash: HASHER.hash(bytes) }
    }
}

impl<'a> From<&'a [u8]> for Key<'a> {
    #[inline]
    fn from(bytes: &'a [u8]) -> Self {
        Self::new(bytes)
    }
}

/// Most keys are short enough that calling `memcmp` costs more than comparing them.
#[inline(always)]
fn are_equal(left: &[u8], right: &[u8]) -> bool {
    match left.len() {
        len if len != right.len() => false,
        8..=16 => {
            left.first_chunk::<8>() == right.first_chunk() && left.last_chunk::<8>() == right.last_chunk()
        }
        17..=32 => {
            left.first_chunk::<16>() == right.first_chunk() && left.last_chunk::<16>() == right.last_chunk()
        }
        _ => left == right,
    }
}

/// The threshold is far enough below the maximum load that alternating inserts and removals do not cause
/// repeated rebuilds.
#[inline]
fn is_sparse(segment: &Segment) -> bool {
    usize::from(segment.len) + 4 < compute_max_entries(segment.width()) / 2
}

/// The location of an entry. Valid until the next insert or removal.
#[derive(Debug, Clone, Copy)]
pub struct Position {
    pub(crate) hash: u64,
    segment: u32,
    slot: u32,
}

/// The slot in which a prefetch found a candidate entry. A stale or wrong hint only costs time.
#[derive(Debug, Clone, Copy)]
pub struct SlotHint {
    segment: u32,
    slot: u32,
}

impl SlotHint {
    /// A hint that matches no slot.
    pub const NONE: Self = Self { segment: u32::MAX, slot: 0 };
}

/// A hash table of entries, by their keys. In cluster mode there are 16,384 of them, so one with a single segment
/// allocates only that segment.
#[derive(Debug, Clone)]
pub struct Table {
    /// Indexes into `segments`, by the top bits of a hash. It is empty if there is only one segment.
    directory: Box<[u32]>,
    segments: SmallVec<Segment, 1>,
    len: usize,
    earliest_deadline: u64,
    /// The total over all segments.
    bucket_count: u32,
    rebuild_count: u32,
}

/// A point-in-time view of a table's entries.
pub struct TableView {
    segments: SliceViews<Bucket>,
    len: usize,
}

impl TableView {
    pub fn len(&self) -> usize {
        self.len
    }

    /// Visits every entry. A second call visits none.
    pub fn drain(&self, mut visit: impl FnMut(&Entry)) {
        let prefetch_entries = |bucket: &Bucket| bucket.entries().for_each(Entry::prefetch);
        self.segments.drain(prefetch_entries, |bucket| bucket.entries().for_each(&mut visit));
    }
}

impl ElementIndex for Table {
    fn prefetch_bucket(&self, hash: u64) {
        Table::prefetch_bucket(self, hash);
    }

    fn prefetch_entry(&self, hash: u64) {
        Table::prefetch_entry(self, hash);
    }
}

impl Default for Table {
    fn default() -> Self {
        Self::with_capacity(0)
    }
}

impl Table {
    /// Creates a table for about `capacity` entries, at 9 to 11 bytes each. Do not pass a count from
    /// unvalidated input.
    pub fn with_capacity(capacity: usize) -> Self {
        let depth = capacity.div_ceil(compute_max_entries(MAX_WIDTH)).next_power_of_two().ilog2() as u8;
        let width = compute_width(capacity >> depth);
        let compute_start = |index: u32| u64::from(index).unbounded_shl((64 - depth).into());
        let indexes = 0..1 << depth;
        Self {
            directory: if depth == 0 { Box::default() } else { indexes.clone().collect() },
            segments: indexes.map(|index| Segment::new(compute_start(index), depth, width)).collect(),
            len: 0,
            earliest_deadline: NEVER,
            bucket_count: (width << depth) as u32,
            rebuild_count: 0,
        }
    }

    /// The number of entries.
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether the table has no entries.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The number of hash bits that index the directory.
    #[inline]
    fn depth(&self) -> u8 {
        self.directory.len().max(1).ilog2() as u8
    }

    #[inline]
    fn compute_directory_index(&self, hash: u64) -> usize {
        ((u128::from(hash) * self.directory.len() as u128) >> 64) as usize
    }

    #[inline]
    fn find_segment_index(&self, hash: u64) -> usize {
        self.directory.get(self.compute_directory_index(hash)).map_or(0, |&index| index as usize)
    }

    #[inline(always)]
    fn find_segment(&self, hash: u64) -> &Segment {
        &self.segments[self.find_segment_index(hash)]
    }

    /// The first stage of prefetching a key: loads its bucket.
    #[inline(always)]
    pub fn prefetch_bucket(&self, hash: u64) {
        let segment = self.find_segment(hash);
        let home_bucket = segment.buckets().as_ptr().wrapping_add(segment.compute_home_index(hash));
        prefetch(home_bucket);
        // Entries that overflow their home bucket are usually in the next one.
        prefetch(home_bucket.wrapping_add(1));
    }

    /// The second stage of prefetching a key: reads the bucket and loads the candidate entry.
    #[inline(always)]
    pub fn prefetch_entry(&self, hash: u64) -> SlotHint {
        let index = self.find_segment_index(hash);
        self.segments[index].find(hash, |_| true).map_or(SlotHint::NONE, |(slot, entry)| {
            entry.prefetch();
            SlotHint { segment: index as u32, slot: slot as u32 }
        })
    }

    /// Like [`Table::find`], but checks the hinted slot first, which halves the work if the key is still
    /// there.
    #[inline(always)]
    pub fn find_with_hint(
        &self,
        key: Key,
        SlotHint { segment, slot }: SlotHint,
    ) -> Option<(Position, &Entry)> {
        let bucket = self
            .segments
            .get(segment as usize)
            .and_then(|segment| segment.buckets().get(slot as usize / SLOT_STRIDE));
        match bucket.and_then(|bucket| bucket.slots.get(slot as usize % SLOT_STRIDE)?.as_ref()) {
            Some(entry) if are_equal(entry.key(), key.bytes) => {
                Some((Position { hash: key.hash, segment, slot }, entry))
            }
            _ => self.find(key),
        }
    }

    /// Runs both prefetch stages for several keys, so that their cache misses overlap.
    #[inline]
    pub fn prefetch(&self, hashes: impl Iterator<Item = u64> + Clone) {
        hashes.clone().for_each(|hash| self.prefetch_bucket(hash));
        hashes.for_each(|hash| _ = self.prefetch_entry(hash));
    }

    /// Returns the position and entry of `key`.
    #[inline(always)]
    pub fn find(&self, key: Key) -> Option<(Position, &Entry)> {
        self.find_by(key.hash, |entry| are_equal(entry.key(), key.bytes))
    }

    /// Finds an entry by its key's hash. `is_match` may also be called on entries with other hashes.
    #[inline(always)]
    pub fn find_by(&self, hash: u64, is_match: impl Fn(&Entry) -> bool) -> Option<(Position, &Entry)> {
        let segment = self.find_segment_index(hash);
        let (slot, entry) = self.segments[segment].find(hash, is_match)?;
        Some((Position { hash, segment: segment as u32, slot: slot as u32 }, entry))
    }

    /// [`Table::find_by`] for an entry that is known to exist. `is_match` is called only if there are several
    /// candidates.
    #[inline(always)]
    pub(crate) fn find_existing(
        &self,
        hash: u64,
        is_match: impl Fn(&Entry) -> bool,
    ) -> Option<(Position, &Entry)> {
        let first = self.find_by(hash, |_| true)?;
        let is_only_candidate = self.find_by(hash, |other| !std::ptr::eq(other, first.1)).is_none();
        if is_only_candidate { Some(first) } else { self.find_by(hash, is_match) }
    }

    /// Returns the entry of `key`.
    #[inline]
    pub fn get(&self, key: Key) -> Option<&Entry> {
        Some(self.find(key)?.1)
    }

    /// Returns the entry at a position.
    #[inline(always)]
    pub fn get_at(&self, Position { segment, slot, .. }: Position) -> &Entry {
        let bucket = &self.segments[segment as usize].buckets()[slot as usize / SLOT_STRIDE];
        bucket.slots[slot as usize % SLOT_STRIDE].as_ref().expect("a Position refers to an occupied slot")
    }

    /// Returns the entry at a position, whose key must not change. After setting an expiry, call
    /// [`Table::register_deadline`].
    #[inline(always)]
    pub fn get_at_mut(&mut self, Position { segment, slot, .. }: Position) -> &mut Entry {
        let bucket = self.segments[segment as usize].bucket_mut(slot as usize / SLOT_STRIDE);
        bucket.slots[slot as usize % SLOT_STRIDE].as_mut().expect("a Position refers to an occupied slot")
    }

    /// Ensures that [`Table::sweep_expired`] visits the entry at `position` once `deadline` has passed.
    #[inline]
    pub fn register_deadline(&mut self, position: Position, deadline: u64) {
        let segment = &mut self.segments[position.segment as usize];
        segment.earliest_deadline = segment.earliest_deadline.min(deadline);
        self.earliest_deadline = self.earliest_deadline.min(deadline);
    }

    /// No entry expires before this time.
    #[inline]
    pub fn earliest_deadline(&self) -> u64 {
        self.earliest_deadline
    }

    /// Adds an entry whose key is not in the table, given that key's hash.
    #[inline]
    pub fn insert_new(&mut self, hash: u64, entry: Entry) -> Position {
        self.len += 1;
        let position = self.insert_into_segment(hash, entry);
        self.earliest_deadline =
            self.earliest_deadline.min(self.segments[position.segment as usize].earliest_deadline);
        position
    }

    #[inline(always)]
    fn insert_into_segment(&mut self, hash: u64, entry: Entry) -> Position {
        let mut index = self.find_segment_index(hash);
        while usize::from(self.segments[index].len) >= compute_max_entries(self.segments[index].width()) {
            self.grow(index);
            index = self.find_segment_index(hash);
        }
        let slot = self.segments[index].insert(hash, entry);
        Position { hash, segment: index as u32, slot: slot as u32 }
    }

    /// Makes room for `capacity` entries if the table has one segment, and would not be sparse afterwards.
    #[inline]
    pub(super) fn grow_early(&mut self, capacity: usize) {
        let is_needed =
            capacity > compute_max_entries(self.bucket_count as usize) && self.directory.is_empty();
        if is_needed && capacity <= compute_max_entries(MAX_WIDTH).min(self.len * 3 / 2) {
            self.rebuild(0, Segment::new(0, 0, compute_width(capacity)));
        }
    }

    /// Removes and returns the entry at a position.
    #[inline]
    pub fn remove_at(&mut self, Position { hash, segment, slot }: Position) -> Entry {
        let segment = &mut self.segments[segment as usize];
        let entry = segment.remove(hash, slot as usize);
        self.len -= 1;
        if is_sparse(segment) {
            while self.shrink(self.find_segment_index(hash)) {}
        }
        entry
    }

    /// Removes and returns the entry of `key`.
    #[inline]
    pub fn remove(&mut self, key: Key) -> Option<Entry> {
        Some(self.remove_at(self.find(key)?.0))
    }

    /// Unlike a clone, a view makes a writer copy only the bucket that it changes.
    pub(crate) fn create_view(&self) -> TableView {
        TableView { segments: self.segments.iter().map(Segment::create_view).collect(), len: self.len }
    }

    /// Heap bytes, without the entries.
    pub fn overhead_bytes(&self) -> usize {
        let segment_capacity = if self.segments.spilled() { self.segments.capacity() } else { 0 };
        let allocation_sizes = [size_of_val(&*self.directory), segment_capacity * size_of::<Segment>()];
        self.bucket_count as usize * size_of::<Bucket>()
            + self.segments.len() * SHARED_STATE_BYTES
            + allocation_sizes.into_iter().filter(|&size| size > 0).map(round_to_size_class).sum::<usize>()
    }

    /// Heap bytes, with the size of the entries estimated from the first `sample_count`.
    pub fn memory_usage(&self, sample_count: usize) -> usize {
        Self::estimate_total_memory(std::iter::once(self), sample_count)
    }

    /// [`Table::memory_usage`] of several `tables`, with one sample for all of them.
    pub fn estimate_total_memory<'a>(
        tables: impl Iterator<Item = &'a Self> + Clone,
        sample_count: usize,
    ) -> usize {
        let entries = tables.clone().flat_map(Self::iter).take(sample_count);
        let sampled_bytes: usize = entries.map(|entry| entry.memory_usage(sample_count)).sum();
        let len: usize = tables.clone().map(Self::len).sum();
        tables.map(Self::overhead_bytes).sum::<usize>()
            + (sampled_bytes as f64 / sample_count.min(len).max(1) as f64 * len as f64) as usize
    }

    #[cold]
    fn grow(&mut self, index: usize) {
        let Segment { start, depth, len, .. } = self.segments[index];
        let len = usize::from(len);
        if len < compute_max_entries(MAX_WIDTH) {
            return self.rebuild(index, Segment::new(start, depth, compute_width(len + 1)));
        }
        if depth == self.depth() {
            let indexes = if depth == 0 { &[0] } else { &*self.directory };
            self.directory = indexes.iter().flat_map(|&index| [index; 2]).collect();
        }
        // If the split is uneven, the fuller half grows as the entries are reinserted.
        let width = compute_width(len / 2 + 1);
        let mut upper = Segment::new(start | 1 << (63 - depth), depth + 1, width);
        upper.generation = self.rebuild_count.wrapping_add(1);
        self.bucket_count += width as u32;
        self.segments.push(upper);
        self.update_directory(self.segments.len() - 1);
        self.rebuild(index, Segment::new(start, depth + 1, width));
    }

    /// Merges a segment with its sibling if the result is at most 75% full, and otherwise narrows the segment
    /// if it is sparse. Returns whether they merged.
    #[cold]
    fn shrink(&mut self, index: usize) -> bool {
        let Segment { start, depth, len, .. } = self.segments[index];
        let add_headroom = |len: u16| usize::from(len) * 4 / 3;
        let last_bit = 1u64.unbounded_shl((64 - depth).into());
        let sibling = self.find_segment_index(start ^ last_bit);
        let merged_capacity = add_headroom(len + self.segments[sibling].len);
        if depth == 0
            || self.segments[sibling].depth != depth
            || merged_capacity > compute_max_entries(MAX_WIDTH)
        {
            if is_sparse(&self.segments[index]) {
                self.rebuild(index, Segment::new(start, depth, compute_width(add_headroom(len))));
            }
            return false;
        }
        let merged_index = index.min(sibling);
        let removed_index = index.max(sibling);
        let removed = self.segments.swap_remove(removed_index);
        if removed_index < self.segments.len() {
            self.update_directory(removed_index);
        }
        self.bucket_count -= removed.width() as u32;
        self.rebuild(
            merged_index,
            Segment::new(start & !last_bit, depth - 1, compute_width(merged_capacity)),
        );
        removed.drain(|hash, entry| _ = self.segments[merged_index].insert(hash, entry));
        if self.segments.iter().all(|segment| segment.depth < self.depth()) {
            let indexes = if self.segments.len() == 1 { &[] } else { &*self.directory };
            self.directory = indexes.iter().copied().step_by(2).collect();
            self.segments.shrink_to_fit();
        }
        true
    }

    /// Replaces a segment, and reinserts its entries through the updated directory.
    fn rebuild(&mut self, index: usize, replacement: Segment) {
        let old = std::mem::replace(&mut self.segments[index], replacement);
        self.bucket_count = self.bucket_count + self.segments[index].width() as u32 - old.width() as u32;
        self.update_directory(index);
        self.rebuild_count = self.rebuild_count.wrapping_add(1);
        self.segments[index].generation = self.rebuild_count;
        old.drain(|hash, entry| _ = self.insert_into_segment(hash, entry));
    }

    /// Points the directory at a segment.
    fn update_directory(&mut self, index: usize) {
        let Segment { start, depth, .. } = self.segments[index];
        let first_index = self.compute_directory_index(start);
        let index_count = self.directory.len() >> depth;
        self.directory[first_index..][..index_count].fill(index as u32);
    }
}

#[cfg(test)]
mod tests;
