//! Consumer groups: the last delivered ID, and the entries that each consumer has not acknowledged.

use std::ops::RangeInclusive;

use super::sorted_map::SortedMap;
use super::{EntryLog, Id, Name, estimate_sum};
use crate::CompactionStats;

/// An entry that was delivered and not acknowledged. It belongs to a consumer, unless XNACK has released it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct PendingEntry {
    owner: Option<Name>,
    /// The time of the last delivery, or the sequence number of the release if there is no owner.
    timestamp: u64,
    /// The number of deliveries.
    pub delivery_count: u64,
}

/// Orders released entries first, in the order of their release, and then the others by delivery time.
type ClaimKey = (bool, u64, Id);

impl PendingEntry {
    /// Creates an entry that was last delivered to `owner` at `delivered_at`, in Unix milliseconds.
    #[inline]
    pub fn new(owner: Name, delivered_at: u64, delivery_count: u64) -> Self {
        Self { owner: Some(owner), timestamp: delivered_at, delivery_count }
    }

    /// The consumer that it was last delivered to, or `None` if it is released.
    #[inline]
    pub fn owner(&self) -> Option<&[u8]> {
        self.owner.as_deref()
    }

    /// The time of the last delivery in Unix milliseconds, or 0 if it is released.
    #[inline]
    pub fn delivered_at(&self) -> u64 {
        if self.owner.is_some() { self.timestamp } else { 0 }
    }

    fn to_claim_key(&self, id: Id) -> ClaimKey {
        (self.owner.is_some(), self.timestamp, id)
    }
}

/// A consumer of a group.
#[derive(Clone)]
pub struct Consumer {
    /// The time of its last attempt to read or claim.
    pub seen_at: u64,
    /// The time of its last successful read or claim.
    pub active_at: Option<u64>,
    pending: SortedMap<Id, ()>,
}

impl Consumer {
    /// The number of its pending entries.
    pub fn pending_count(&self) -> usize {
        self.pending.len()
    }

    /// The IDs of its pending entries within `ids`.
    pub fn pending(&self, ids: RangeInclusive<Id>) -> impl ExactSizeIterator<Item = Id> {
        self.pending.range(ids).map(|(id, ())| *id)
    }
}

/// A consumer group. Each pending entry is listed by the group and by its owner, if it has one, which is one
/// of the group's consumers.
#[derive(Clone, Default)]
pub struct ConsumerGroup {
    /// The ID of the last delivered entry.
    pub last_id: Id,
    /// How many entries were ever added up to `last_id`, if that is known.
    pub entries_read: Option<u64>,
    pending: SortedMap<Id, PendingEntry>,
    consumers: SortedMap<Name, Consumer>,
    released_count: usize,
    next_release_sequence: u64,
    /// An index of `pending`. Only a group that is read with CLAIM has it.
    claim_index: Option<Box<SortedMap<ClaimKey, ()>>>,
}

impl ConsumerGroup {
    /// Creates a group without consumers.
    pub fn new(last_id: Id, entries_read: Option<u64>) -> Self {
        Self { last_id, entries_read, ..Self::default() }
    }

    /// Compacts one part of the group's own trees if `consumer_number` is 0, and else of that consumer's, counted
    /// from 1. Returns whether another part follows.
    pub(super) fn compact(
        &mut self,
        consumer_number: usize,
        part_index: usize,
        stats: &mut CompactionStats,
    ) -> bool {
        if let Some(rank) = consumer_number.checked_sub(1) {
            let consumer = self.consumers.get_mut_if_unshared(rank);
            return consumer.is_some_and(|consumer| consumer.pending.compact(part_index, stats));
        }
        self.pending.compact(part_index, stats)
            | self.consumers.compact(part_index, stats)
            | self.claim_index.as_mut().is_some_and(|claim_index| claim_index.compact(part_index, stats))
    }

    /// Advances to `id`, which must be the ID of the first entry after [`ConsumerGroup::last_id`].
    #[inline]
    pub fn advance(&mut self, log: &EntryLog, id: Id) {
        match self.entries_read {
            Some(read_count) if self.last_id >= log.first_id() && !log.has_gap_from(self.last_id) => {
                // A replica and a snapshot apply the same limit.
                self.entries_read = Some(read_count.saturating_add(1).min(log.entries_added));
            }
            _ => self.entries_read = log.count_added_up_to(id),
        }
        self.last_id = id;
    }

    /// Returns the number of undelivered entries, if it can be computed without a scan.
    pub fn compute_lag(&self, log: &EntryLog) -> Option<i64> {
        if log.is_empty() || self.last_id.max(log.max_deleted_id) < log.first_id() {
            return Some(log.len() as i64);
        }
        let known_read_count = self.entries_read.filter(|_| !log.has_gap_from(self.last_id));
        Some(
            log.entries_added.wrapping_sub(known_read_count.or_else(|| log.count_added_up_to(self.last_id))?)
                as i64,
        )
    }

    /// The consumers, in name order.
    pub fn consumers(&self) -> impl ExactSizeIterator<Item = (&[u8], &Consumer)> + Clone {
        self.consumers.iter().map(|(name, consumer)| (&**name, consumer))
    }

    /// Returns the consumer `name`.
    #[inline]
    pub fn get_consumer(&self, name: &[u8]) -> Option<&Consumer> {
        self.consumers.get(name)
    }

    /// Sets a consumer's `seen_at` to `now`, creating the consumer if necessary. Returns its name and whether
    /// it is new.
    #[inline]
    pub fn touch_consumer(&mut self, name: &[u8], now: u64) -> (Name, bool) {
        if let Some((name, consumer)) = self.consumers.get_mut(name) {
            consumer.seen_at = now;
            return (name.clone(), false);
        }
        let name = Name::from(name);
        self.consumers
            .insert(name.clone(), Consumer { seen_at: now, active_at: None, pending: SortedMap::default() });
        (name, true)
    }

    /// Sets the `active_at` of the consumer `name`, if it exists.
    #[inline]
    pub fn set_active_at(&mut self, name: &[u8], time: Option<u64>) {
        if let Some((_, consumer)) = self.consumers.get_mut(name) {
            consumer.active_at = time;
        }
    }

    /// Removes the consumer `name` and its pending entries. Returns the number of those entries.
    pub fn remove_consumer(&mut self, name: &[u8]) -> Option<usize> {
        let consumer = self.consumers.remove(name)?;
        for (id, ()) in consumer.pending.iter() {
            if let (Some(pending), Some(index)) = (self.pending.remove(id), &mut self.claim_index) {
                index.remove(&pending.to_claim_key(*id));
            }
        }
        Some(consumer.pending.len())
    }

    /// The number of pending entries.
    pub fn pending_count(&self) -> usize {
        self.pending.len()
    }

    /// The pending entries within `ids`.
    pub fn pending(
        &self,
        ids: RangeInclusive<Id>,
    ) -> impl ExactSizeIterator<Item = (Id, &PendingEntry)> + DoubleEndedIterator {
        self.pending.range(ids).map(|(id, pending)| (*id, pending))
    }

    /// Returns the first pending ID at or after `start`.
    pub fn find_first_pending(&self, start: Id) -> Option<Id> {
        self.pending.seek(|id| *id < start).map(|(id, _)| *id)
    }

    /// Returns the pending entry `id`.
    #[inline]
    pub fn get_pending(&self, id: Id) -> Option<&PendingEntry> {
        self.pending.get(&id)
    }

    /// Makes an entry pending, or replaces its state. Panics unless its owner is one of the consumers.
    #[inline]
    pub fn set_pending(&mut self, id: Id, pending: PendingEntry) {
        let old = self.pending.get_mut(&id).map(|(_, old)| old);
        if old.as_ref().is_none_or(|old| old.owner != pending.owner) {
            match old.as_ref().map(|old| old.owner()) {
                Some(Some(owner)) => _ = get_pending_ids_mut(&mut self.consumers, owner).remove(&id),
                Some(None) => self.released_count -= 1,
                None => {}
            }
            match pending.owner() {
                Some(owner) => get_pending_ids_mut(&mut self.consumers, owner).insert(id, ()),
                None => self.released_count += 1,
            }
        }
        if let Some(index) = &mut self.claim_index {
            if let Some(old) = &old {
                index.remove(&old.to_claim_key(id));
            }
            index.insert(pending.to_claim_key(id), ());
        }
        match old {
            Some(old) => *old = pending,
            None => self.pending.insert(id, pending),
        }
    }

    /// Makes an entry pending without an owner. It is claimed after the entries that were released earlier.
    pub fn release(&mut self, id: Id, delivery_count: u64) {
        self.next_release_sequence += 1;
        self.set_pending(
            id,
            PendingEntry { owner: None, timestamp: self.next_release_sequence, delivery_count },
        );
    }

    /// The number of pending entries without an owner.
    #[inline]
    pub fn released_count(&self) -> usize {
        self.released_count
    }

    /// Returns the IDs of the pending entries without an owner, in the order of their release.
    pub fn list_released(&self) -> Vec<Id> {
        let released = self.pending.iter().filter(|(_, pending)| pending.owner.is_none());
        let mut keys: Vec<_> =
            released.take(self.released_count).map(|(id, pending)| pending.to_claim_key(*id)).collect();
        keys.sort_unstable();
        keys.into_iter().map(|(_, _, id)| id).collect()
    }

    /// Builds the index that [`ConsumerGroup::iter_claim_order`] needs, unless it exists.
    pub fn build_claim_index(&mut self) {
        self.claim_index.get_or_insert_with(|| {
            let mut keys: Vec<_> =
                self.pending.iter().map(|(id, pending)| pending.to_claim_key(*id)).collect();
            keys.sort_unstable();
            Box::new(SortedMap::from_sorted(keys.into_iter().map(|key| (key, ()))))
        });
    }

    /// Iterates over the IDs and delivery times of the pending entries: the released ones in the order of
    /// their release, and then the others, longest idle first. Call [`ConsumerGroup::build_claim_index`] first.
    pub fn iter_claim_order(&self) -> impl Iterator<Item = (Id, u64)> {
        let index = self.claim_index.as_ref().expect("the caller built the claim index");
        index.iter().map(|&((has_owner, timestamp, id), ())| (id, if has_owner { timestamp } else { 0 }))
    }

    /// Removes the pending entry `id`. Returns whether it existed.
    #[inline]
    pub fn acknowledge(&mut self, id: Id) -> bool {
        let Some(pending) = self.pending.remove(&id) else { return false };
        match pending.owner() {
            Some(owner) => _ = get_pending_ids_mut(&mut self.consumers, owner).remove(&id),
            None => self.released_count -= 1,
        }
        if let Some(index) = &mut self.claim_index {
            index.remove(&pending.to_claim_key(id));
        }
        true
    }

    pub(super) fn memory_usage(&self, sample_count: usize) -> usize {
        let consumers = self
            .consumers()
            .map(|(name, consumer)| Name::memory_usage(name) + consumer.pending.memory_usage());
        self.pending.memory_usage()
            + self.claim_index.as_ref().map_or(0, |index| index.memory_usage())
            + self.consumers.memory_usage()
            + estimate_sum(consumers, sample_count)
    }
}

#[inline]
fn get_pending_ids_mut<'a>(
    consumers: &'a mut SortedMap<Name, Consumer>,
    owner: &[u8],
) -> &'a mut SortedMap<Id, ()> {
    &mut consumers.get_mut(owner).expect("every owner is a consumer").1.pending
}
