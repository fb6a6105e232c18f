//! The keyspace, its value types, snapshots and their files.
//!
//! A [`Keyspace`] is a [`Table`] of [`Entry`]s per database, or in cluster mode per database and hash slot.
//! Large hashes, sets and sorted sets keep their elements in the same two types. Nothing here reads a clock:
//! times are Unix milliseconds that the caller passes in.
//!
//! | Module | Contents |
//! |---|---|
//! | `keyspace` | Entries, hash tables, databases, snapshots and compaction. Its types are exported here. |
//! | [`types`] | The value types, and the data structures that they are built from |
//! | [`memory`] | The slab allocator for entries, memory accounting and page maintenance |
//! | [`rdb`], [`aof`] | The two persistence formats |
//! | [`backlog`] | The replication backlog |
//! | [`state_file`] | The versioned JSON files for failover state |
#![warn(missing_docs)]

pub mod aof;
pub mod backlog;
mod keyspace;
pub mod memory;
pub mod rdb;
pub mod state_file;
pub mod types;

pub use keyspace::compaction::{Compaction, CompactionStats, PartCursor};
pub use keyspace::database::Database;
pub use keyspace::entry::Entry;
pub use keyspace::entry::copies::EntryCopies;
pub use keyspace::key_stats::KeyCounts;
pub use keyspace::layout::KeyLayout;
pub use keyspace::snapshot::SnapshotSlice;
pub use keyspace::table::{Key, Position, SlotHint, Table};
pub use keyspace::value::{ElementIndex, Kind, LargeValue};
pub use keyspace::{EntryHandle, Keyspace};

/// The random number generator of commands and sampling.
pub type Prng = rand::rngs::Xoshiro256PlusPlus;

/// The deadline of a key or element that never expires.
pub const NEVER: u64 = u64::MAX;

#[cfg(test)]
pub(crate) fn build_proptest_config() -> proptest::prelude::ProptestConfig {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(1);
    proptest::prelude::ProptestConfig { cases: 64, rng_seed, failure_persistence: None, ..Default::default() }
}
