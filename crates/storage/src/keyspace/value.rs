//! The interface between an [`Entry`](crate::Entry) and the value that it holds.

use super::frozen::FrozenValue;
use super::representation::LargeRepresentation;
pub(crate) use super::representation::{LargeRef, StoredObject};
use crate::{CompactionStats, NEVER, PartCursor};

/// The data type of a value.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    /// A string, which may hold a counter, a bitmap or a HyperLogLog.
    String,
    /// A list.
    List,
    /// A set.
    Set,
    /// A sorted set, which may hold geospatial members.
    SortedSet,
    /// A hash.
    Hash,
    /// A stream.
    Stream,
    /// A value of a module's type.
    Module,
    /// A Bloom filter, which clients and files see as a value of a module's type.
    Bloom,
}

impl Kind {
    /// All types, in the order of their discriminants.
    pub const ALL: [Self; 8] = [
        Self::String,
        Self::List,
        Self::Set,
        Self::SortedSet,
        Self::Hash,
        Self::Stream,
        Self::Module,
        Self::Bloom,
    ];

    /// The name that TYPE returns, except for a module's type and a Bloom filter. See [`crate::Entry::type_name`].
    pub fn name(self) -> &'static str {
        ["string", "list", "set", "zset", "hash", "stream", "module", "bloom"][self as usize]
    }
}

/// A value too big to pack into its entry.
///
/// Snapshots and COPY share it, and the next writer clones it. So `Clone` must be cheap at any
/// size: keep the elements in reference-counted chunks, and copy a chunk when it is written to.
pub trait LargeValue: LargeRepresentation + Send + Sync + 'static {
    /// The approximate number of allocations that a drop frees. Above a few dozen, the value is dropped on a
    /// background thread.
    fn drop_cost(&self) -> usize;

    /// Heap bytes, estimated from `sample_count` elements where counting all would be slow.
    fn memory_usage(&self, sample_count: usize) -> usize;

    /// The hash index of the value's elements, if it has one.
    fn element_index(&self) -> Option<&dyn ElementIndex> {
        None
    }

    /// Returns a point-in-time view, if that costs later writers less than sharing the value would.
    fn freeze(&self) -> Option<FrozenValue> {
        None
    }

    /// No element expires before this time. It is called only for a hash, a set or a stream.
    fn earliest_deadline(&self) -> u64 {
        NEVER
    }

    /// Compacts the part of the value at `cursor`, and advances that. Returns whether another part follows.
    fn compact(&mut self, _cursor: &mut PartCursor, _stats: &mut CompactionStats) -> bool {
        false
    }
}

/// The two stages of prefetching an element. Call the second once the first one's load has had time to
/// complete.
pub trait ElementIndex {
    /// Prefetches the bucket for `hash`.
    fn prefetch_bucket(&self, hash: u64);
    /// Reads the bucket for `hash`, and prefetches the matching entry.
    fn prefetch_entry(&self, hash: u64);
}
