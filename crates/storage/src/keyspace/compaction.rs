//! An incremental pass over all keys that moves entries and chunks out of sparse slabs, one table segment per step.
//!
//! Moving an entry is invisible to clients and snapshots. An entry that changes during the pass may be
//! skipped or visited twice, which is harmless.

use crate::memory::pool_arc::PoolArc;
use crate::{Entry, Keyspace};

/// Counters of a compaction pass.
#[derive(Debug, Default, Clone, Copy)]
pub struct CompactionStats {
    /// The number of entries and chunks visited.
    pub visited_count: u64,
    /// The number of those that moved.
    pub moved_count: u64,
    /// The total size of the moved blocks.
    pub moved_bytes: usize,
    /// How many of the visited entries are keys, and not elements.
    pub visited_key_count: u64,
    /// How many of the moved entries are keys.
    pub moved_key_count: u64,
}

impl CompactionStats {
    #[inline]
    pub(crate) fn visit(&mut self, entry: &mut Entry) {
        self.count_block(entry.relocate());
    }

    pub(crate) fn visit_chunk<T>(&mut self, chunk: &mut PoolArc<T>) {
        self.count_block(chunk.relocate());
    }

    #[inline]
    fn count_block(&mut self, moved_bytes: usize) {
        self.visited_count += 1;
        self.moved_count += u64::from(moved_bytes > 0);
        self.moved_bytes += moved_bytes;
    }
}

/// The next part of a large value to compact.
#[derive(Debug, Default, Clone, Copy)]
pub struct PartCursor {
    pub(crate) part_index: usize,
    /// Only a stream uses this and `consumer_number`.
    pub(crate) group_number: usize,
    pub(crate) consumer_number: usize,
}

impl PartCursor {
    /// Returns the index of the part, and advances to the next one.
    pub(crate) fn next_part(&mut self) -> usize {
        self.part_index += 1;
        self.part_index - 1
    }
}

/// A large value that is compacted one part at a time.
#[derive(Debug)]
struct PendingValue {
    db: usize,
    key: Vec<u8>,
    cursor: PartCursor,
}

/// The cursor of a compaction pass.
#[derive(Debug, Default)]
pub struct Compaction {
    db: usize,
    table_index: usize,
    segment: usize,
    /// The large values of the last segment that remain to be compacted.
    pending_values: Vec<PendingValue>,
    /// The counters of this pass so far.
    pub stats: CompactionStats,
}

impl Compaction {
    /// Visits at most about 2,000 entries and chunks. Returns false at the end of the pass.
    pub fn step(&mut self, keyspace: &mut Keyspace) -> bool {
        let Self { db, table_index, segment, pending_values, stats } = self;
        if let Some(PendingValue { db, key, cursor }) = pending_values.last_mut() {
            let position = keyspace.find(*db, keyspace.hash_key(key)).map(|(handle, _)| handle.position);
            let value = position.and_then(|position| {
                let table = keyspace.databases[*db].tables.get_existing_mut(position.hash);
                table.get_at_mut(position).large_value_if_unshared()
            });
            if !value.is_some_and(|value| value.compact(cursor, stats)) {
                pending_values.pop();
            }
            return true;
        }
        let Some(database) = keyspace.databases.get_mut(*db) else { return false };
        let index = database.tables.find_index(*table_index);
        let Some((index, table)) = index.and_then(|index| Some((index, database.tables.get_mut(index)?)))
        else {
            *db += 1;
            *table_index = 0;
            *segment = 0;
            return true;
        };
        let has_more = table.visit_unshared(*segment, |entry| {
            let moved_count = stats.moved_count;
            stats.visit(entry);
            stats.visited_key_count += 1;
            stats.moved_key_count += stats.moved_count - moved_count;
            if entry.packed().is_none() {
                pending_values.push(PendingValue {
                    db: *db,
                    key: entry.key().to_vec(),
                    cursor: PartCursor::default(),
                });
            }
        });
        (*table_index, *segment) =
            if has_more { (index.into(), *segment + 1) } else { (usize::from(index) + 1, 0) };
        true
    }
}

#[cfg(test)]
mod tests {
    use ref_cast::RefCast;

    use super::*;
    use crate::keyspace::frozen::FrozenValue;
    use crate::types::{EncodingLimits, Field, Hash, ValueType};
    use crate::{Key, KeyLayout, Kind};

    /// No other test has entries of this size, so no other test shares these slabs.
    const VALUE: [u8; 7400] = [7; 7400];

    fn run_compaction(keyspace: &mut Keyspace) -> u64 {
        let mut pass = Compaction::default();
        while pass.step(keyspace) {}
        pass.stats.moved_count
    }

    #[test]
    fn compaction_preserves_a_running_snapshot_and_its_frozen_values() {
        let mut keyspace = Keyspace::with_layout(2, KeyLayout::Single);
        let mut hash = Hash::empty(b"hash");
        let mut filler_entries = Vec::new();
        for name in (0..200u32).map(u32::to_le_bytes) {
            keyspace.insert_new(1, Key::new(&name).hash, Entry::new(Kind::String, &name, &VALUE));
            hash.insert(Field::new(&name, &VALUE), &EncodingLimits::default());
            filler_entries.extend([(); 4].map(|()| Entry::new(Kind::String, &name, &VALUE)));
        }
        let handle = keyspace.insert_new(0, Key::new(b"hash").hash, hash.into_entry());
        drop(filler_entries);
        crate::memory::flush_thread_state();

        keyspace.begin_snapshot();
        keyspace.modify(handle, |entry| Hash::ref_cast_mut(entry).remove(&[0; 4]));
        assert!((100..=201).contains(&run_compaction(&mut keyspace)));
        let mut copies = Vec::new();
        let mut is_last = false;
        while !is_last {
            let slice = keyspace.next_snapshot_slice();
            is_last = slice.is_last;
            copies.extend(slice.entries.to_vec().into_iter().map(|(_, entry)| entry));
        }
        let mut intact_count = copies.iter().filter(|entry| entry.packed() == Some(&VALUE)).count();
        let Some(FrozenValue::Hash { fields, .. }) = copies[0].large() else {
            panic!("the hash is not frozen")
        };
        fields.drain(|field| intact_count += usize::from(field.packed() == Some(&VALUE)));
        assert_eq!((copies.len(), intact_count), (201, 400));

        drop(copies);
        crate::memory::flush_thread_state();
        assert!(run_compaction(&mut keyspace) > 50);
    }
}
