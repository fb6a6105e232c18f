//! The ways to visit a table's entries: all, by cursor, at random, by deadline, and for a snapshot.

use rand::RngExt;

use super::bucket::{Bucket, SLOT_COUNT};
use super::segment::{MAX_WIDTH, Segment};
use super::{Key, Table};
use crate::memory::prefetch;
use crate::{Entry, NEVER, Prng};

/// The cursor of [`Table::walk_bucket`].
#[derive(Debug, Default)]
pub(crate) struct WalkCursor {
    hash: u64,
    bucket: usize,
    generation: u32,
}

impl Table {
    /// Iterates over all entries, in no particular order.
    pub fn iter(&self) -> impl Iterator<Item = &Entry> + Clone {
        self.segments.iter().flat_map(Segment::entries)
    }

    /// Visits a few entries and returns the next cursor. Start with 0 and stop at 0: every entry that is in
    /// the table throughout is visited exactly once, whatever resizing occurs.
    pub fn scan<'a>(&'a self, cursor: u64, mut visit: impl FnMut(&'a Entry)) -> u64 {
        // With the bits reversed, bucket boundaries are small numbers, which fit every client's integer type.
        let start_hash = cursor.reverse_bits();
        let segment = self.find_segment(start_hash);
        let buckets = segment.buckets();
        let home = segment.compute_home_index(start_hash);
        buckets.get(home + 2).into_iter().flat_map(Bucket::entries).for_each(Entry::prefetch);
        let last_hash = segment.compute_first_hash(home + 1).wrapping_sub(1);
        let is_bucket_start = start_hash == segment.compute_first_hash(home);
        // Hashing is needed only for entries that overflowed into or out of the home bucket.
        let has_displaced_entries =
            buckets[home.checked_sub(1).unwrap_or(buckets.len() - 1)].has_overflowed();
        for (index, bucket) in segment.iter_probe_chain(home) {
            let are_all_in_range = index == home && is_bucket_start && !has_displaced_entries;
            let is_in_range = |entry: &&Entry| {
                are_all_in_range || (start_hash..=last_hash).contains(&Key::new(entry.key()).hash)
            };
            bucket.entries().filter(is_in_range).for_each(&mut visit);
        }
        last_hash.wrapping_add(1).reverse_bits()
    }

    /// Returns a uniformly random entry.
    pub fn choose_random(&self, rng: &mut Prng) -> Option<&Entry> {
        let max_width = if self.directory.is_empty() { self.bucket_count as usize } else { MAX_WIDTH };
        std::iter::repeat_with(|| {
            let segment = &self.segments[rng.random_range(0..self.segments.len())];
            let slot = rng.random_range(0..max_width * SLOT_COUNT);
            segment.buckets().get(slot / SLOT_COUNT)?.slots[slot % SLOT_COUNT].as_ref()
        })
        .take_while(|_| !self.is_empty())
        .flatten()
        .next()
    }

    /// Visits `remaining_count` adjacent entries from a random position: far cheaper than as many calls of
    /// [`Table::choose_random`].
    pub(crate) fn sample(
        &mut self,
        rng: &mut Prng,
        only_expiring: bool,
        mut remaining_count: usize,
        mut visit: impl FnMut(&Entry),
    ) {
        let first_segment = rng.random_range(0..self.segments.len());
        let [first_bucket, first_entry] = rng.random();
        let (before, after) = self.segments.split_at_mut(first_segment);
        for segment in after
            .iter_mut()
            .chain(before)
            .filter(|segment| !only_expiring || segment.earliest_deadline != NEVER)
        {
            let entries = iter_rotated(segment.buckets(), first_bucket)
                .inspect(|bucket| bucket.entries().for_each(Entry::prefetch))
                .flat_map(|bucket| iter_rotated_entries(bucket, first_entry));
            let mut earliest_deadline = NEVER;
            for entry in entries {
                earliest_deadline = earliest_deadline.min(entry.earliest_deadline());
                if !only_expiring || entry.expiry().is_some() {
                    visit(entry);
                    if remaining_count <= 1 {
                        return;
                    }
                    remaining_count -= 1;
                }
            }
            // If the segment has no expiring entries left, later searches can skip it.
            segment.earliest_deadline = earliest_deadline;
        }
    }

    /// Reports the entries of the next segment, from `cursor` on, whose deadline is before `now`.
    /// Returns the next cursor, or 0 at the end of a pass.
    ///
    /// A reported entry is not reported again: remove it, or call [`Table::register_deadline`].
    pub fn sweep_expired(&mut self, cursor: usize, now: u64, mut on_expired: impl FnMut(&Entry)) -> usize {
        if self.earliest_deadline >= now {
            return 0;
        }
        let next = (cursor..self.segments.len()).find(|&index| self.segments[index].earliest_deadline < now);
        if let Some(segment) = next.map(|index| &mut self.segments[index]) {
            let mut earliest_deadline = NEVER;
            for entry in segment.entries() {
                match entry.earliest_deadline() {
                    deadline if deadline < now => on_expired(entry),
                    deadline => earliest_deadline = earliest_deadline.min(deadline),
                }
            }
            segment.earliest_deadline = earliest_deadline;
        }
        next.map(|index| index + 1).filter(|&cursor| cursor < self.segments.len()).unwrap_or_else(|| {
            self.earliest_deadline =
                self.segments.iter().map(|segment| segment.earliest_deadline).min().unwrap_or(NEVER);
            0
        })
    }

    /// Visits the entries of one segment, unless they are shared. Returns whether another follows.
    pub(crate) fn visit_unshared(&mut self, segment: usize, visit: impl FnMut(&mut Entry)) -> bool {
        self.segments.get_mut(segment).map(|segment| segment.visit_unshared(visit)).is_some()
            && segment + 1 < self.segments.len()
    }

    /// Visits one bucket, and returns false after the last. Every entry that is in the table throughout is
    /// visited at least once. Cheaper than [`Table::scan`], because it computes no hashes. It prefetches the first
    /// `prefetch_len` bytes of the entries that follow.
    pub(crate) fn walk_bucket(
        &mut self,
        walk: &mut WalkCursor,
        prefetch_len: usize,
        visit: impl FnMut(&mut Entry),
    ) -> bool {
        let index = self.find_segment_index(walk.hash);
        let segment = &mut self.segments[index];
        // A rebuild may have moved entries to buckets that were already visited.
        if std::mem::replace(&mut walk.generation, segment.generation) != segment.generation {
            walk.bucket = 0;
        }
        // TLB misses overlap only within a burst of prefetches.
        const BURST_WIDTH: usize = 8;
        let burst = match walk.bucket {
            0 => 0..2 * BURST_WIDTH,
            index if index.is_multiple_of(BURST_WIDTH) => index + BURST_WIDTH..index + 2 * BURST_WIDTH,
            _ => 0..0,
        };
        for entry in segment.buckets().iter().take(burst.end).skip(burst.start).flat_map(Bucket::entries) {
            (0..prefetch_len).step_by(64).for_each(|offset| prefetch(entry.address().wrapping_add(offset)));
            prefetch(entry.address().wrapping_add(prefetch_len.saturating_sub(1)));
        }
        segment.bucket_mut(walk.bucket).slots.iter_mut().flatten().for_each(visit);
        walk.bucket += 1;
        if walk.bucket == segment.buckets().len() {
            walk.hash = segment.end();
            walk.bucket = 0;
        }
        (walk.hash, walk.bucket) != (0, 0)
    }
}

/// Iterates over all items, starting at index `start % items.len()` and wrapping around.
fn iter_rotated<T>(items: &[T], start: u32) -> impl Iterator<Item = &T> {
    let (before, after) = items.split_at(start as usize % items.len());
    after.iter().chain(before)
}

/// A new entry takes a bucket's first free slot. A sample that always began there would never reach the old entries.
fn iter_rotated_entries(bucket: &Bucket, start: u32) -> impl Iterator<Item = &Entry> {
    let skip_count = start.checked_rem(bucket.entries().count() as u32).unwrap_or(0) as usize;
    bucket.entries().skip(skip_count).chain(bucket.entries().take(skip_count))
}
