//! A bounded open-addressed table for all the hashes that share a prefix.

use super::Key;
use super::bucket::{Bucket, SLOT_COUNT, compute_tag};
use crate::memory::round_to_size_class;
use crate::memory::shared_slice::{SharedSlice, SliceView};
use crate::{Entry, NEVER};

/// The most buckets in a segment: 16 KiB, which takes some tens of microseconds to rebuild or copy.
pub const MAX_WIDTH: usize = 256;
/// A slot number is `bucket_index * SLOT_STRIDE + index_in_bucket`.
pub const SLOT_STRIDE: usize = SLOT_COUNT.next_power_of_two();
/// The number of hash bits after the prefix that select the home bucket.
const HOME_BITS: u8 = 16;

/// The maximum load of `width` buckets. Above it, probe chains grow quickly.
pub const fn compute_max_entries(width: usize) -> usize {
    width * 29 / 4
}

/// The fewest buckets that hold `entry_count` entries, rounded up to an allocator size class, and at most
/// `MAX_WIDTH`.
pub fn compute_width(entry_count: usize) -> usize {
    let width = (entry_count * 4).div_ceil(29).clamp(1, MAX_WIDTH);
    round_to_size_class(width * size_of::<Bucket>()) / size_of::<Bucket>()
}

#[derive(Debug, Clone)]
pub struct Segment {
    buckets: SharedSlice<Bucket>,
    /// The first hash that belongs here.
    pub start: u64,
    /// No entry expires before this time.
    pub earliest_deadline: u64,
    /// Changes whenever the segment for these hashes is rebuilt.
    pub generation: u32,
    pub len: u16,
    /// The length of the prefix.
    pub depth: u8,
}

impl Segment {
    pub fn new(start: u64, depth: u8, width: usize) -> Self {
        let buckets = SharedSlice::new((0..width).map(|_| Bucket::default()).collect());
        Self { buckets, start, earliest_deadline: NEVER, generation: 0, len: 0, depth }
    }

    #[inline]
    pub fn width(&self) -> usize {
        self.buckets().len()
    }

    /// The index of the next bucket, wrapping around.
    #[inline]
    fn get_next_index(&self, index: usize) -> usize {
        if index + 1 == self.width() { 0 } else { index + 1 }
    }

    /// The first hash of the next segment; zero after the last.
    pub fn end(&self) -> u64 {
        self.start.wrapping_add(u64::MAX >> self.depth).wrapping_add(1)
    }

    #[inline]
    pub fn buckets(&self) -> &[Bucket] {
        self.buckets.get()
    }

    #[inline(always)]
    pub fn bucket_mut(&mut self, index: usize) -> &mut Bucket {
        self.buckets.item_mut(index)
    }

    pub fn create_view(&self) -> SliceView<Bucket> {
        self.buckets.create_view()
    }

    /// Home buckets are in hash order, which keeps a SCAN cursor valid across resizing.
    #[inline]
    pub fn compute_home_index(&self, hash: u64) -> usize {
        (((hash << self.depth) >> (64 - HOME_BITS)) as usize * self.width()) >> HOME_BITS
    }

    /// The first hash whose home is this bucket. For the one past the last, it is [`Segment::end`].
    pub fn compute_first_hash(&self, home: usize) -> u64 {
        let fraction = (home << HOME_BITS).div_ceil(self.width()) as u64;
        self.start.wrapping_add(fraction << (64 - HOME_BITS - self.depth))
    }

    /// The buckets that may hold entries from `home`, with their indexes.
    #[inline]
    pub fn iter_probe_chain(&self, home: usize) -> impl Iterator<Item = (usize, &Bucket)> {
        let buckets = self.buckets();
        let mut next = Some(home);
        std::iter::from_fn(move || {
            let index = next?;
            let following_index = self.get_next_index(index);
            next = (buckets[index].has_overflowed() && following_index != home).then_some(following_index);
            Some((index, &buckets[index]))
        })
    }

    /// Returns the slot number and the entry.
    #[inline(always)]
    pub fn find(&self, hash: u64, is_match: impl Fn(&Entry) -> bool) -> Option<(usize, &Entry)> {
        let buckets = self.buckets();
        let home = self.compute_home_index(hash);
        let mut index = home;
        loop {
            let bucket = &buckets[index];
            for slot in bucket.find_matching_slots(compute_tag(hash)) {
                if let Some(Some(entry)) = bucket.slots.get(slot)
                    && is_match(entry)
                {
                    return Some((index * SLOT_STRIDE + slot, entry));
                }
            }
            index = self.get_next_index(index);
            if !bucket.has_overflowed() || index == home {
                return None;
            }
        }
    }

    #[inline(always)]
    pub fn insert(&mut self, hash: u64, entry: Entry) -> usize {
        self.earliest_deadline = self.earliest_deadline.min(entry.earliest_deadline());
        self.len += 1;
        let mut index = self.compute_home_index(hash);
        // Terminates, because the table keeps every segment within `compute_max_entries`.
        loop {
            let bucket = self.bucket_mut(index);
            if let Some(slot) = bucket.find_matching_slots(0).next() {
                bucket.put(slot, compute_tag(hash), entry);
                return index * SLOT_STRIDE + slot;
            }
            bucket.adjust_overflow_count(1);
            index = self.get_next_index(index);
        }
    }

    #[inline]
    pub fn remove(&mut self, hash: u64, slot: usize) -> Entry {
        self.len -= 1;
        let mut index = self.compute_home_index(hash);
        while index != slot / SLOT_STRIDE {
            self.bucket_mut(index).adjust_overflow_count(-1);
            index = self.get_next_index(index);
        }
        self.bucket_mut(index).take(slot % SLOT_STRIDE).expect("a Position refers to an occupied slot")
    }

    /// Iterates over all entries, prefetching four buckets ahead.
    pub fn entries(&self) -> impl Iterator<Item = &Entry> + Clone {
        let buckets = self.buckets();
        buckets.iter().enumerate().flat_map(move |(index, bucket)| {
            buckets.get(index + 4).into_iter().flat_map(Bucket::entries).for_each(Entry::prefetch);
            bucket.entries()
        })
    }

    /// Passes each entry and its hash to `on_entry`.
    pub fn drain(mut self, mut on_entry: impl FnMut(u64, Entry)) {
        const BATCH_LEN: usize = 64;
        // First gather the entries, without branching on whether a slot is empty.
        let mut entries = Vec::new();
        let mut len = 0;
        entries.resize_with(usize::from(self.len) + 1, || None);
        for slot in self.buckets.range_mut(0..self.width()).iter_mut().flat_map(|bucket| &mut bucket.slots) {
            std::mem::swap(&mut entries[len], slot);
            len += usize::from(entries[len].is_some());
        }
        // TLB misses overlap only when the prefetches are issued back to back.
        let prefetch_batch =
            |batch: &[Option<Entry>]| batch.iter().take(BATCH_LEN).flatten().for_each(Entry::prefetch);
        prefetch_batch(&entries);
        for start in (0..len).step_by(BATCH_LEN) {
            prefetch_batch(&entries[len.min(start + BATCH_LEN)..]);
            // Hash in a separate loop: the branches of insertion would keep the CPU from overlapping the
            // hashes.
            let mut hashes = [0; BATCH_LEN];
            for (index, hash) in (start..len).zip(&mut hashes) {
                *hash = entries[index].as_ref().map_or(0, |entry| Key::new(entry.key()).hash);
            }
            for (slot, hash) in entries[start..len].iter_mut().zip(hashes) {
                slot.take().into_iter().for_each(|entry| on_entry(hash, entry));
            }
        }
    }

    /// Visits all entries, or none if a clone or a snapshot shares the segment.
    pub fn visit_unshared(&mut self, mut visit: impl FnMut(&mut Entry)) {
        let buckets = self.buckets.get_mut_if_unshared().unwrap_or_default();
        for index in 0..buckets.len() {
            buckets.get(index + 4).into_iter().flat_map(Bucket::entries).for_each(Entry::prefetch);
            buckets[index].slots.iter_mut().flatten().for_each(&mut visit);
        }
    }
}
