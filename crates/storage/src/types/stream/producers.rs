//! The state by which `XADD ... IDMP` detects a duplicate: the recent idempotent IDs of each producer.

use std::collections::{HashMap, VecDeque};
use std::ops::RangeInclusive;

use foldhash::fast::RandomState;
use triomphe::Arc;

use super::sorted_map::SortedMap;
use super::{Id, Name, estimate_sum};
use crate::NEVER;

/// The approximate number of idempotent IDs that one call of [`Producers::remove_expired`] removes.
const IDS_PER_STEP: usize = 1024;

/// How long a stream stores idempotent IDs, and how many.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct ProducerLimits {
    /// The seconds from the time in an entry's ID until its idempotent ID expires.
    pub duration_seconds: u64,
    /// The maximum number of idempotent IDs for each producer.
    pub max_id_count: u64,
}

impl ProducerLimits {
    /// The valid values of `duration_seconds`.
    pub const DURATIONS: RangeInclusive<u64> = 1..=86_400;
    /// The valid values of `max_id_count`.
    pub const ID_COUNTS: RangeInclusive<u64> = 1..=10_000;
}

impl Default for ProducerLimits {
    fn default() -> Self {
        Self { duration_seconds: 100, max_id_count: 100 }
    }
}

#[derive(Clone, Default)]
struct Producer {
    /// The idempotent IDs and their entries' IDs, in insertion order.
    queue: VecDeque<(Name, Id)>,
    entry_ids: HashMap<Name, Id, RandomState>,
}

impl Producer {
    fn remove_oldest(&mut self) {
        if let Some((idempotent_id, _)) = self.queue.pop_front() {
            self.entry_ids.remove(&idempotent_id);
        }
    }

    fn memory_usage(&self, sample_count: usize) -> usize {
        let names = self.queue.iter().map(|(idempotent_id, _)| Name::memory_usage(idempotent_id));
        size_of::<Self>()
            + (self.queue.capacity() + self.entry_ids.capacity()) * size_of::<(Name, Id)>()
            + estimate_sum(names, sample_count)
    }
}

/// The producers of a stream that have idempotent IDs.
#[derive(Clone, Default)]
pub struct Producers {
    limits: ProducerLimits,
    by_name: SortedMap<Name, Arc<Producer>>,
    /// Each producer once, with the time at which to examine its oldest ID. Only expiry updates the time.
    by_deadline: SortedMap<(u64, Name), ()>,
    /// The first time in `by_deadline`. Every lookup of the stream reads it.
    earliest_deadline: Option<u64>,
    id_count: usize,
    /// The number of idempotent IDs ever added.
    pub added_count: u64,
    /// The number of duplicates that this server has detected.
    pub duplicate_count: u64,
}

impl Producers {
    /// Creates the state without any producer.
    pub fn new(limits: ProducerLimits) -> Self {
        Self { limits, ..Self::default() }
    }

    /// The limits.
    pub fn limits(&self) -> ProducerLimits {
        self.limits
    }

    /// Changes the limits. If they differ from the current ones, all idempotent IDs are removed.
    pub fn set_limits(&mut self, limits: ProducerLimits) {
        if limits != self.limits {
            let Self { added_count, duplicate_count, .. } = *self;
            *self = Self { added_count, duplicate_count, ..Self::new(limits) };
        }
    }

    /// The number of producers.
    pub fn producer_count(&self) -> usize {
        self.by_name.len()
    }

    /// The number of idempotent IDs of all producers.
    pub fn id_count(&self) -> usize {
        self.id_count
    }

    /// Iterates over the producers in name order, each with its idempotent IDs and their entries' IDs.
    pub(crate) fn iter(&self) -> impl Iterator<Item = (&[u8], &VecDeque<(Name, Id)>)> {
        self.by_name.iter().map(|(name, producer)| (&**name, &producer.queue))
    }

    pub(crate) fn contains(&self, producer: &[u8]) -> bool {
        self.by_name.get(producer).is_some()
    }

    /// Returns the ID of the entry that `producer` added with `idempotent_id`.
    pub fn get_entry_id(&self, producer: &[u8], idempotent_id: &[u8]) -> Option<Id> {
        self.by_name.get(producer)?.entry_ids.get(idempotent_id).copied()
    }

    /// Makes `idempotent_id` the newest of `producer`, and removes the oldest if there are too many.
    pub fn insert(&mut self, producer: &[u8], idempotent_id: &[u8], entry_id: Id) {
        if !self.contains(producer) {
            let name = Name::from(producer);
            self.by_name.insert(name.clone(), Arc::default());
            self.schedule_expiry(name, compute_deadline(entry_id, self.limits));
        }
        let (_, producer) = self.by_name.get_mut(producer).expect("the producer was inserted");
        let producer = Arc::make_mut(producer);
        let initial_len = producer.queue.len();
        let idempotent_id = Name::from(idempotent_id);
        if producer.entry_ids.insert(idempotent_id.clone(), entry_id).is_some() {
            producer.queue.retain(|(other_id, _)| *other_id != idempotent_id);
        } else if initial_len as u64 >= self.limits.max_id_count {
            producer.remove_oldest();
        }
        producer.queue.push_back((idempotent_id, entry_id));
        self.id_count += producer.queue.len() - initial_len;
        self.added_count = self.added_count.wrapping_add(1);
    }

    fn schedule_expiry(&mut self, producer: Name, deadline: u64) {
        self.by_deadline.insert((deadline, producer), ());
        self.earliest_deadline = Some(self.earliest_deadline().min(deadline));
    }

    #[inline]
    pub(super) fn earliest_deadline(&self) -> u64 {
        self.earliest_deadline.unwrap_or(NEVER)
    }

    /// Removes up to about a thousand of the idempotent IDs that expired before `now`, and the producers that
    /// have none left.
    pub fn remove_expired(&mut self, now: u64) {
        let initial_id_count = self.id_count;
        let limits = self.limits;
        let mut visited_count = 0;
        while visited_count + (initial_id_count - self.id_count) < IDS_PER_STEP
            && let Some((key, ())) = self.by_deadline.iter().next().filter(|(key, ())| key.0 < now).cloned()
        {
            visited_count += 1;
            self.by_deadline.remove(&key);
            let (_, name) = key;
            let (_, producer) = self.by_name.get_mut(&name).expect("each deadline has a producer");
            let producer = Arc::make_mut(producer);
            let find_deadline =
                |producer: &Producer| producer.queue.front().map(|&(_, id)| compute_deadline(id, limits));
            while find_deadline(producer).is_some_and(|deadline| deadline < now) {
                producer.remove_oldest();
                self.id_count -= 1;
            }
            match find_deadline(producer) {
                Some(deadline) => self.schedule_expiry(name, deadline),
                None => _ = self.by_name.remove(&name),
            }
        }
        self.earliest_deadline = self.by_deadline.iter().next().map(|((deadline, _), ())| *deadline);
    }

    /// Compacts one part of the trees. Returns whether another part follows.
    pub(super) fn compact(&mut self, part_index: usize, stats: &mut crate::CompactionStats) -> bool {
        self.by_name.compact(part_index, stats) | self.by_deadline.compact(part_index, stats)
    }

    pub(super) fn memory_usage(&self, sample_count: usize) -> usize {
        let producers = self
            .by_name
            .iter()
            .map(|(name, producer)| Name::memory_usage(name) + producer.memory_usage(sample_count));
        size_of::<Self>()
            + self.by_name.memory_usage()
            + self.by_deadline.memory_usage()
            + estimate_sum(producers, sample_count)
    }
}

fn compute_deadline(entry_id: Id, limits: ProducerLimits) -> u64 {
    entry_id.ms.saturating_add(limits.duration_seconds * 1000)
}
