//! A point-in-time copy of the keyspace, taken in slices while writes continue.
//!
//! Each entry has a parity bit, and between snapshots all bits in a database equal its `saved_bit`. A
//! snapshot inverts `saved_bit`. A walk then copies each unsaved entry and sets its bit, a writer does the
//! same before it changes an entry, and new entries start as saved. Copies of large values share their memory
//! with the originals.

use kvd_slots::{Slot, SlotSet};

use crate::keyspace::database::Tables;
use crate::keyspace::table::WalkCursor;
use crate::{Database, Entry, EntryCopies, EntryHandle, Keyspace, Kind, Table};

/// The work in one slice, in bytes copied. A visit counts as 64.
const SLICE_BYTES: usize = 128 * 1024;

/// The walk clones a large value up to this size, because the clone is short-lived. It freezes a larger one.
const MAX_SHARED_BYTES: usize = 256 * 1024;

/// The most that the walk prefetches of an entry.
const MAX_PREFETCH_BYTES: usize = 256;

/// A module serializes a byte in about the time that it takes to copy this many.
const MODULE_COST_FACTOR: usize = 4;

/// Returns a copy of `entry`, and its cost toward `SLICE_BYTES`.
#[inline]
fn copy_for_walk(entry: &Entry, db: usize) -> (Entry, usize) {
    match entry.packed().map(<[u8]>::len).ok_or_else(|| entry.memory_usage(1)) {
        Ok(len) => (entry.clone(), len),
        Err(_) if entry.kind() == Kind::Module => {
            let copy = entry.freeze(db);
            let bytes = copy.memory_usage(1);
            (copy, MODULE_COST_FACTOR * bytes)
        }
        Err(bytes @ ..MAX_SHARED_BYTES) => (entry.clone(), 1024.max(bytes / 16)),
        Err(bytes) => (entry.freeze(db), bytes / 16),
    }
}

#[derive(Debug)]
pub(crate) struct PendingWalk {
    /// The database's number when the snapshot began, which SWAPDB does not change.
    db: usize,
    table_index: Slot,
    walk: WalkCursor,
}

impl PendingWalk {
    /// Starts at the first of `tables` from `first_index` on that has keys, if there is one.
    fn start(db: usize, tables: &Tables, first_index: usize) -> Option<Self> {
        Some(Self { db, table_index: tables.find_index(first_index)?, walk: WalkCursor::default() })
    }
}

#[derive(Debug, Default)]
pub(crate) struct Snapshot {
    is_running: bool,
    copies: EntryCopies,
    /// Databases that were flushed before the walk had finished with them.
    flushed: Vec<Database>,
    /// Memory estimates of `copies`, of `flushed`, and of the slice that is being written.
    copied_bytes: usize,
    flushed_bytes: usize,
    slice_bytes: usize,
    /// The bytes that writers have added to `copies`. A large value is capped at `MAX_SHARED_BYTES`, since
    /// its memory is shared.
    pending_copy_bytes: usize,
    /// About the size of the largest of the last few entries that the walk has copied.
    entry_size_hint: usize,
}

/// Part of a snapshot, to be written and dropped without holding the engine lock.
#[derive(Debug, Default)]
pub struct SnapshotSlice {
    /// They are valid only as input to [`crate::rdb::Writer`].
    pub entries: EntryCopies,
    /// Whether this slice completes the snapshot.
    pub is_last: bool,
    /// A flushed database that the walk has finished, to be freed with the slice.
    _flushed: Option<Database>,
}

impl Snapshot {
    /// Call before an entry is modified or removed.
    #[inline]
    pub(crate) fn preserve(&mut self, pending_walk: &Option<PendingWalk>, saved_bit: bool, entry: &Entry) {
        if let Some(pending_walk) = pending_walk
            && entry.snapshot_bit() != saved_bit
        {
            self.copy(pending_walk.db, entry);
        }
    }

    #[cold]
    fn copy(&mut self, db: usize, entry: &Entry) {
        if self.copies.try_push_small(db, entry).is_some() {
            return;
        }
        let copy = entry.freeze(db);
        let is_serialized = entry.kind() == Kind::Module;
        let bytes = if is_serialized { &copy } else { entry }.memory_usage(5);
        self.copied_bytes += bytes;
        self.pending_copy_bytes += if is_serialized { bytes } else { bytes.min(MAX_SHARED_BYTES) };
        self.copies.push(db, copy);
    }

    fn estimate_copy_bytes(&self) -> usize {
        self.copied_bytes + self.copies.overhead_bytes()
    }

    pub(crate) fn retain_flushed(&mut self, database: Database) -> Vec<Table> {
        if database.pending_walk.is_none() {
            return database.into_tables();
        }
        self.flushed_bytes +=
            Table::estimate_total_memory(database.tables.iter_from(0).map(|(_, table)| table), 64);
        self.flushed.push(database);
        Vec::new()
    }

    /// Call it after removing the `tables` of `slots` from `database`. Returns those that it does not need.
    pub(crate) fn retain_slot_tables(
        &mut self,
        database: &mut Database,
        slots: &SlotSet,
        tables: Vec<Table>,
    ) -> Vec<Table> {
        let Some(PendingWalk { db, table_index, walk }) = &mut database.pending_walk else { return tables };
        // The cursor is not valid in a new table for the same slot.
        if slots.contains(*table_index) {
            *walk = WalkCursor::default();
        }
        self.flushed_bytes += Table::estimate_total_memory(tables.iter(), 64);
        for tables in tables.into_iter().filter(|table| !table.is_empty()).map(Tables::Single) {
            let pending_walk = PendingWalk::start(*db, &tables, 0);
            self.flushed.push(Database {
                pending_walk,
                saved_bit: database.saved_bit,
                ..Database::new(tables)
            });
        }
        Vec::new()
    }
}

impl Keyspace {
    /// Starts a snapshot of the current state. Only one may run at a time, and it must be read to its last
    /// slice even if its result is no longer needed.
    pub fn begin_snapshot(&mut self) {
        assert!(!self.snapshot.is_running, "a snapshot is already running");
        self.snapshot.is_running = true;
        for (db, database) in self.databases.iter_mut().enumerate() {
            database.saved_bit ^= true;
            database.pending_walk = PendingWalk::start(db, &database.tables, 0);
        }
    }

    /// Lets a running snapshot copy an entry whose value is about to change without [`Keyspace::modify`].
    #[inline]
    pub fn preserve(&mut self, handle: EntryHandle) {
        let database = &self.databases[handle.db];
        if database.pending_walk.is_some() && self.get_at(handle).snapshot_bit() != database.saved_bit {
            self.modify(handle, |_| ());
        }
    }

    /// Lets a running snapshot serialize every module's value that it still needs.
    pub fn preserve_module_values(&mut self) {
        for db in 0..self.databases.len() {
            let database = &self.databases[db];
            if database.pending_walk.is_none() {
                continue;
            }
            let unsaved_entries = database
                .iter()
                .filter(|entry| entry.kind() == Kind::Module && entry.snapshot_bit() != database.saved_bit);
            let handles =
                unsaved_entries.filter_map(|entry| Some(self.find(db, self.hash_key(entry.key()))?.0));
            Vec::from_iter(handles).into_iter().for_each(|handle| self.preserve(handle));
        }
    }

    /// Estimates the memory of modified or removed data that a running snapshot still holds.
    pub fn snapshot_bytes(&self) -> usize {
        self.snapshot.estimate_copy_bytes() + self.snapshot.flushed_bytes + self.snapshot.slice_bytes
    }

    /// Estimates the memory of the old versions that writers have copied since the last slice.
    pub fn pending_copy_bytes(&self) -> usize {
        self.snapshot.pending_copy_bytes + self.snapshot.copies.overhead_bytes()
    }

    /// Returns the next slice, in a small fraction of a millisecond. Drop each slice before requesting the
    /// next.
    pub fn next_snapshot_slice(&mut self) -> SnapshotSlice {
        self.snapshot.slice_bytes = self.snapshot.estimate_copy_bytes();
        self.snapshot.copied_bytes = 0;
        self.snapshot.pending_copy_bytes = 0;
        let Snapshot { is_running, copies, flushed, flushed_bytes, slice_bytes, entry_size_hint, .. } =
            &mut self.snapshot;
        let next_database =
            flushed.last_mut().into_iter().chain(&mut self.databases).find(|db| db.pending_walk.is_some());
        *is_running = next_database.is_some();
        if let Some(Database { tables, pending_walk, saved_bit, .. }) = next_database {
            let mut work_bytes = 0;
            while let (Some(PendingWalk { db, table_index, walk }), ..SLICE_BYTES) =
                (&mut *pending_walk, work_bytes)
            {
                work_bytes += 64;
                let prefetch_len = *entry_size_hint;
                let visit = |entry: &mut Entry| {
                    if entry.snapshot_bit() == *saved_bit {
                        return;
                    }
                    // Before the bit is written, which would stall a wider load of the same bytes.
                    let bytes = copies.try_push_small(*db, entry).unwrap_or_else(|| {
                        let (copy, bytes) = copy_for_walk(entry, *db);
                        copies.push(*db, copy);
                        entry.key().len() + bytes
                    });
                    entry.set_snapshot_bit(*saved_bit);
                    work_bytes += 64 + bytes;
                    *entry_size_hint =
                        bytes.max(*entry_size_hint - *entry_size_hint / 8).min(MAX_PREFETCH_BYTES);
                };
                let table = tables.get_mut(*table_index);
                if !table.is_some_and(|table| table.walk_bucket(walk, prefetch_len, visit)) {
                    *pending_walk = PendingWalk::start(*db, tables, usize::from(*table_index) + 1);
                }
            }
        }
        let _flushed = flushed.pop_if(|database| database.pending_walk.is_none());
        if flushed.is_empty() {
            *slice_bytes += std::mem::take(flushed_bytes);
        }
        SnapshotSlice { entries: std::mem::take(copies), is_last: !*is_running, _flushed }
    }

    /// Replaces the data with that of `other`, and returns the tables to free. A running snapshot and the
    /// hidden slots are not affected.
    pub fn replace_data(&mut self, other: Self) -> Vec<Table> {
        assert!(!other.snapshot.is_running && other.databases.len() == self.databases.len());
        assert_eq!(other.layout, self.layout);
        let old_tables = (0..self.databases.len()).flat_map(|db| self.clear(db)).collect();
        let emptied_databases = std::mem::replace(&mut self.databases, other.databases);
        if let Some(slots) = emptied_databases.first().and_then(|database| database.tables.as_slotted()) {
            self.share_hidden_slots(&slots.hidden_slots);
        }
        old_tables
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use rand::{RngExt, SeedableRng};

    use super::*;
    use crate::{KeyLayout, Kind, Prng};

    type Model = BTreeMap<(usize, Vec<u8>), Vec<u8>>;

    fn build_model<'a>(entries: impl Iterator<Item = (usize, &'a Entry)>) -> Model {
        let mut model = Model::new();
        for (db, entry) in entries {
            let previous = model.insert((db, entry.key().to_vec()), entry.packed().unwrap().to_vec());
            assert_eq!(previous, None, "{entry:?} appears twice");
        }
        model
    }

    fn write_at_random(keyspace: &mut Keyspace, rng: &mut Prng, write_count: usize, removal_ratio: f64) {
        for _ in 0..write_count {
            let db = rng.random_range(0..2);
            let name = rng.random_range(0..8000u16).to_le_bytes();
            let key = keyspace.hash_key(&name);
            let value = rng.random::<[u8; 8]>();
            match (keyspace.find(db, key).map(|entry| entry.0), rng.random_bool(removal_ratio)) {
                (Some(handle), true) => drop(keyspace.remove(handle)),
                (Some(handle), false) => keyspace.modify(handle, |entry| entry.set_packed(&value)),
                (None, false) => {
                    _ = keyspace.insert_new(db, key.hash, Entry::new(Kind::String, &name, &value))
                }
                (None, true) => {}
            }
        }
    }

    #[test]
    fn snapshot_is_point_in_time_under_concurrent_writes() {
        [KeyLayout::Single, KeyLayout::Slotted].into_iter().for_each(check_snapshots);
    }

    fn check_snapshots(layout: KeyLayout) {
        let mut keyspace = Keyspace::with_layout(2, layout);
        let mut rng = Prng::seed_from_u64(1);
        for iteration in 0..12 {
            write_at_random(&mut keyspace, &mut rng, 8000, 0.1);
            let expected = build_model(
                (0..2).flat_map(|db| keyspace.databases[db].iter().map(move |entry| (db, entry))),
            );
            keyspace.begin_snapshot();
            let mut copies = Vec::new();
            loop {
                write_at_random(&mut keyspace, &mut rng, 4000, [0.0, 0.98][iteration % 2]);
                match rng.random_range(0..16) {
                    0 => drop(keyspace.clear(0)),
                    1 | 2 => keyspace.swap(0, 1),
                    3 => {
                        let mut other = Keyspace::with_layout(2, layout);
                        write_at_random(&mut other, &mut rng, 100, 0.0);
                        keyspace.replace_data(other);
                    }
                    4..8 => {
                        let first_slot = rng.random_range(0..16_000);
                        keyspace.clear_slots(1, &(first_slot..=first_slot + 10).into());
                    }
                    _ => {}
                }
                let slice = keyspace.next_snapshot_slice();
                copies.extend(slice.entries.to_vec());
                if slice.is_last {
                    break;
                }
            }
            assert!(
                build_model(copies.iter().map(|(db, entry)| (*db, entry))) == expected,
                "iteration {iteration}"
            );
            assert_eq!(keyspace.snapshot_bytes(), 0);
        }
    }
}
