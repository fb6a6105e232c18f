//! Streams: a log of entries in the order of their IDs, and the consumer groups that read it.

mod buffer;
mod compaction;
mod entry_log;
mod group;
mod id;
mod name;
mod node;
mod producers;
mod references;
mod sorted_map;

use std::sync::{Mutex, PoisonError};

use ref_cast::RefCast;

pub(crate) use self::entry_log::Nodes;
pub use self::entry_log::{EntryLog, Retention};
pub use self::group::{Consumer, ConsumerGroup, PendingEntry};
pub use self::id::{Id, IdText};
pub use self::name::Name;
pub(crate) use self::node::{FieldNames, Node};
pub use self::node::{Fields, Record};
pub use self::producers::{ProducerLimits, Producers};
use self::sorted_map::SortedMap;
use super::ValueType;
use crate::keyspace::frozen::FrozenValue;
use crate::{CompactionStats, Entry, Kind, LargeValue, NEVER, PartCursor};

/// A stream with fewer nodes is shared instead of frozen, since it is written in a moment.
const MIN_FROZEN_NODE_COUNT: usize = if cfg!(test) { 2 } else { 64 };

/// A stream value.
#[derive(Debug, Clone, RefCast)]
#[repr(transparent)]
pub struct Stream(Entry);

/// The entries, consumer groups and producers of a [`Stream`].
#[doc(hidden)]
#[derive(Clone, Default)]
pub struct StreamContents {
    log: EntryLog,
    groups: SortedMap<Name, ConsumerGroup>,
    /// The sum of the groups' [`ConsumerGroup::released_count`].
    released_count: usize,
    producers: Option<Box<Producers>>,
}

impl StreamContents {
    #[inline]
    fn update_group<R>(
        &mut self,
        name: &[u8],
        edit: impl FnOnce(&EntryLog, &mut ConsumerGroup) -> R,
    ) -> Option<R> {
        let (_, group) = self.groups.get_mut(name)?;
        self.released_count -= group.released_count();
        let result = edit(&self.log, group);
        self.released_count += group.released_count();
        Some(result)
    }
}

impl LargeValue for StreamContents {
    fn drop_cost(&self) -> usize {
        const SAMPLED_GROUP_COUNT: usize = 16;
        let compute_cost =
            |(_, group): &(Name, ConsumerGroup)| 2 + 2 * group.consumers().len() + group.pending_count() / 16;
        3 * self.log.node_count()
            + self.producers.as_deref().map_or(0, Producers::id_count)
            + estimate_sum(self.groups.iter().map(compute_cost), SAMPLED_GROUP_COUNT)
    }

    fn memory_usage(&self, sample_count: usize) -> usize {
        let groups = self
            .groups
            .iter()
            .map(|(name, group)| Name::memory_usage(name) + group.memory_usage(sample_count));
        self.log.memory_usage(sample_count)
            + self.groups.memory_usage()
            + estimate_sum(groups, sample_count)
            + self.producers.as_ref().map_or(0, |producers| producers.memory_usage(sample_count))
    }

    fn earliest_deadline(&self) -> u64 {
        self.producers.as_deref().map_or(NEVER, Producers::earliest_deadline)
    }

    fn compact(&mut self, cursor: &mut PartCursor, stats: &mut CompactionStats) -> bool {
        self.compact_part(cursor, stats)
    }

    fn freeze(&self) -> Option<FrozenValue> {
        (self.log.node_count() >= MIN_FROZEN_NODE_COUNT).then(|| {
            let mut contents = self.clone();
            let nodes = Mutex::new(contents.log.take_nodes());
            FrozenValue::Stream(Box::new(StreamView {
                metadata: Stream::from_contents(b"", contents),
                nodes,
            }))
        })
    }
}

/// A point-in-time view of a stream. It drops each node once that has been read, so that writers no longer copy it.
#[doc(hidden)]
pub struct StreamView {
    /// The stream's counters, groups and producers. It has no nodes.
    pub metadata: Stream,
    nodes: Mutex<Nodes>,
}

impl StreamView {
    /// Returns the nodes. A second call returns none.
    pub(crate) fn take_nodes(&self) -> Nodes {
        std::mem::take(&mut self.nodes.lock().unwrap_or_else(PoisonError::into_inner))
    }
}

/// Estimates the sum of `values` from the first `sample_count`.
fn estimate_sum(values: impl ExactSizeIterator<Item = usize>, sample_count: usize) -> usize {
    let len = values.len();
    let sampled_count = sample_count.min(values.len()).max(1);
    (values.take(sampled_count).sum::<usize>() as f64 * len as f64 / sampled_count as f64) as usize
}

impl ValueType for Stream {
    const KIND: Kind = Kind::Stream;

    fn empty(key: &[u8]) -> Self {
        Self::from_contents(key, StreamContents::default())
    }

    fn into_entry(self) -> Entry {
        self.0
    }

    fn should_delete_key(&self) -> bool {
        false
    }
}

impl Stream {
    fn from_contents(key: &[u8], contents: StreamContents) -> Self {
        let mut entry = Entry::new(Kind::Stream, key, b"");
        entry.set_large(contents);
        Self(entry)
    }

    #[inline]
    fn contents(&self) -> &StreamContents {
        self.0.large().unwrap_or_else(|| self.get_frozen_metadata())
    }

    /// The RDB writer selects a frozen stream's version by its metadata.
    #[cold]
    fn get_frozen_metadata(&self) -> &StreamContents {
        let Some(FrozenValue::Stream(view)) = self.0.large() else {
            unreachable!("a stream is never packed")
        };
        view.metadata.contents()
    }

    #[inline]
    fn contents_mut(&mut self) -> &mut StreamContents {
        self.0.large_mut().expect("a stream is never packed")
    }

    /// The entries.
    #[inline]
    pub fn log(&self) -> &EntryLog {
        &self.contents().log
    }

    /// The entries, for modification.
    #[inline]
    pub fn log_mut(&mut self) -> &mut EntryLog {
        &mut self.contents_mut().log
    }

    /// The consumer groups, in name order.
    pub fn groups(&self) -> impl ExactSizeIterator<Item = (&[u8], &ConsumerGroup)> {
        self.contents().groups.iter().map(|(name, group)| (&**name, group))
    }

    /// Returns the consumer group `name`.
    #[inline]
    pub fn get_group(&self, name: &[u8]) -> Option<&ConsumerGroup> {
        self.contents().groups.get(name)
    }

    /// Calls `edit` with the entries and the consumer group `name`, if it exists.
    #[inline]
    pub fn update_group<R>(
        &mut self,
        name: &[u8],
        edit: impl FnOnce(&EntryLog, &mut ConsumerGroup) -> R,
    ) -> Option<R> {
        self.contents_mut().update_group(name, edit)
    }

    /// Adds a consumer group. Returns false, and changes nothing, if `name` exists.
    pub fn add_group(&mut self, name: &[u8], group: ConsumerGroup) -> bool {
        let is_new = self.get_group(name).is_none();
        if is_new {
            let contents = self.contents_mut();
            contents.released_count += group.released_count();
            contents.groups.insert(name.into(), group);
        }
        is_new
    }

    /// Removes the consumer group `name`. Returns whether it existed.
    pub fn remove_group(&mut self, name: &[u8]) -> bool {
        let contents = self.contents_mut();
        contents.groups.remove(name).map(|group| contents.released_count -= group.released_count()).is_some()
    }

    /// Whether any group has a pending entry without an owner.
    #[inline]
    pub fn has_released_entries(&self) -> bool {
        self.contents().released_count > 0
    }

    /// The producers, if the stream has ever had an idempotent ID or limits of its own.
    #[inline]
    pub fn producers(&self) -> Option<&Producers> {
        self.contents().producers.as_deref()
    }

    /// The producers, for modification. If the stream has none yet, it takes `default_limits` as its own.
    pub fn producers_mut(&mut self, default_limits: ProducerLimits) -> &mut Producers {
        self.contents_mut().producers.get_or_insert_with(|| Box::new(Producers::new(default_limits)))
    }

    /// The name that OBJECT ENCODING returns.
    pub fn encoding(&self) -> &'static str {
        "stream"
    }
}

#[cfg(test)]
mod tests;
