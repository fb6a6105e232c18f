//! All databases. Every change goes through [`Keyspace`], which keeps the expiry statistics and a running
//! snapshot consistent.

pub(crate) mod compaction;
pub(crate) mod database;
pub(crate) mod entry;
pub(crate) mod frozen;
pub(crate) mod key_stats;
pub(crate) mod layout;
mod representation;
mod slot_tables;
pub(crate) mod snapshot;
pub(crate) mod table;
#[cfg(test)]
mod tests;
pub(crate) mod value;

use std::sync::Arc;

use kvd_slots::{Slot, SlotBitmap, SlotSet};

use self::database::Tables;
use self::layout::extract_slot;
use self::slot_tables::{SlotTable, SlotTables};
use self::snapshot::Snapshot;
use crate::rdb::Version;
use crate::{Database, Entry, Key, KeyCounts, KeyLayout, NEVER, Position, Prng, SlotHint, Table};

/// The location of a key. Valid until the next insert or removal in its database.
#[derive(Debug, Clone, Copy)]
pub struct EntryHandle {
    db: usize,
    position: Position,
}

/// All databases, and the state of a running snapshot. A [`Key`] or a hash that is passed to it must come from
/// [`Keyspace::hash_key`].
#[derive(Debug)]
pub struct Keyspace {
    databases: Vec<Database>,
    layout: KeyLayout,
    snapshot: Snapshot,
}

impl Keyspace {
    /// Creates `database_count` empty databases without hidden slots.
    pub fn with_layout(database_count: usize, layout: KeyLayout) -> Self {
        let hidden_slots = Arc::<SlotBitmap>::default();
        let create_tables = || match layout {
            KeyLayout::Single => Tables::Single(Table::default()),
            KeyLayout::Slotted => Tables::Slotted(SlotTables::new(hidden_slots.clone())),
        };
        let databases = (0..database_count).map(|_| Database::new(create_tables())).collect();
        Self { databases, layout, snapshot: Snapshot::default() }
    }

    /// How its databases distribute their keys over tables.
    #[inline]
    pub fn layout(&self) -> KeyLayout {
        self.layout
    }

    /// Shorthand for [`KeyLayout::hash_key`].
    #[inline(always)]
    pub fn hash_key<'k>(&self, bytes: &'k [u8]) -> Key<'k> {
        self.layout.hash_key(bytes)
    }

    /// The databases, by number.
    #[inline]
    pub fn databases(&self) -> &[Database] {
        &self.databases
    }

    /// Returns the table of database `db` for the key with `hash`, unless it has not been allocated.
    #[inline(always)]
    pub fn find_table(&self, db: usize, hash: u64) -> Option<&Table> {
        self.databases[db].tables.find(hash)
    }

    /// Shorthand for [`Database::get_slot_table`].
    pub fn get_slot_table(&self, db: usize, slot: Slot) -> Option<&Table> {
        self.databases[db].get_slot_table(slot)
    }

    /// In cluster mode, loads what [`Table::prefetch_bucket`] reads for each database and hash in `keys`. There
    /// are too many tables for that to stay in the CPU cache.
    #[inline]
    pub fn prefetch_tables(&self, keys: impl Iterator<Item = (usize, u64)>) {
        if self.layout == KeyLayout::Slotted {
            for (db, hash) in keys {
                self.databases[db]
                    .tables
                    .as_slotted()
                    .inspect(|slots| slots.prefetch_table(extract_slot(hash)));
            }
        }
    }

    /// [`Table::prefetch_bucket`] in database `db`.
    #[inline(always)]
    pub fn prefetch_bucket(&self, db: usize, hash: u64) {
        if let Some(table) = self.find_table(db, hash) {
            table.prefetch_bucket(hash);
        }
    }

    /// [`Table::prefetch_entry`] in database `db`.
    #[inline(always)]
    pub fn prefetch_entry(&self, db: usize, hash: u64) -> SlotHint {
        match self.find_table(db, hash) {
            Some(table) => table.prefetch_entry(hash),
            None => SlotHint::NONE,
        }
    }

    /// The number of keys in all databases, including hidden keys.
    pub fn key_count(&self) -> usize {
        self.databases.iter().map(Database::key_count).sum()
    }

    /// Returns the oldest RDB version that can hold all keys.
    pub fn find_rdb_version(&self) -> Version {
        let versions = self.databases.iter().map(|db| db.key_stats.version_counts.find_version());
        versions.max().unwrap_or_default()
    }

    /// Sizes database `db` for `key_count` keys, as [`Table::with_capacity`] does. Does nothing unless it is
    /// empty and has a single table.
    pub fn reserve(&mut self, db: usize, key_count: usize) {
        if self.layout == KeyLayout::Single && self.databases[db].key_count() == 0 {
            self.databases[db] = Database::new(Tables::Single(Table::with_capacity(key_count)));
        }
    }

    /// Returns the entry of `key` in database `db`, even if it is expired or hidden.
    pub fn get(&self, db: usize, key: &[u8]) -> Option<&Entry> {
        Some(self.find(db, self.hash_key(key))?.1)
    }

    /// Looks up `key` in database `db`. Also finds expired and hidden keys.
    #[inline(always)]
    pub fn find(&self, db: usize, key: Key) -> Option<(EntryHandle, &Entry)> {
        debug_assert!(self.layout == KeyLayout::Single || key.hash == self.hash_key(key.bytes).hash);
        self.find_table(db, key.hash)?
            .find(key)
            .map(|(position, entry)| (EntryHandle { db, position }, entry))
    }

    /// Like [`Keyspace::find`], but checks the slot in `hint` first.
    #[inline(always)]
    pub fn find_with_hint(&self, db: usize, key: Key, hint: SlotHint) -> Option<(EntryHandle, &Entry)> {
        self.find_table(db, key.hash)?
            .find_with_hint(key, hint)
            .map(|(position, entry)| (EntryHandle { db, position }, entry))
    }

    /// Returns the entry that `handle` refers to.
    #[inline(always)]
    pub fn get_at(&self, EntryHandle { db, position }: EntryHandle) -> &Entry {
        self.find_table(db, position.hash)
            .expect("an EntryHandle refers to an existing table")
            .get_at(position)
    }

    /// Records an access for the eviction policy. This does not count as a change to the data.
    #[inline]
    pub fn set_access(&mut self, EntryHandle { db, position }: EntryHandle, access: u32) {
        self.databases[db].tables.get_existing_mut(position.hash).get_at_mut(position).set_access(access);
    }

    /// Sets or clears a key's exemption from eviction. Returns whether that changed it.
    pub fn set_no_evict(&mut self, handle: EntryHandle, is_no_evict: bool) -> bool {
        let entry = self.get_at(handle);
        if entry.is_no_evict() == is_no_evict {
            return false;
        }
        let key = entry.key().to_vec();
        self.databases[handle.db].index_no_evict_key(&key, is_no_evict);
        self.modify(handle, |entry| entry.set_no_evict(is_no_evict));
        true
    }

    /// Applies `change` to an entry. `change` may replace the entry with another that has the same key and the same
    /// [`Entry::is_no_evict`].
    #[inline]
    pub fn modify<R>(&mut self, handle: EntryHandle, change: impl FnOnce(&mut Entry) -> R) -> R {
        let EntryHandle { db, position } = handle;
        let Database { tables, key_stats, pending_walk, saved_bit, .. } = &mut self.databases[db];
        if let Tables::Slotted(slots) = tables {
            slots.update_stats(position, -1);
        }
        let table = tables.get_existing_mut(position.hash);
        let entry = table.get_at_mut(position);
        self.snapshot.preserve(pending_walk, *saved_bit, entry);
        key_stats.update(entry, -1);
        let result = change(entry);
        key_stats.update(entry, 1);
        entry.set_snapshot_bit(*saved_bit);
        let deadline = entry.earliest_deadline();
        if deadline != NEVER {
            table.register_deadline(position, deadline);
        }
        if let Tables::Slotted(slots) = tables {
            slots.update_stats(position, 1);
        }
        result
    }

    /// Adds an entry whose key is not in the database, given that key's hash.
    #[inline]
    pub fn insert_new(&mut self, db: usize, hash: u64, mut entry: Entry) -> EntryHandle {
        let database = &mut self.databases[db];
        database.key_stats.update(&entry, 1);
        if entry.is_no_evict() {
            database.index_no_evict_key(entry.key(), true);
        }
        entry.set_snapshot_bit(database.saved_bit);
        let position = match &mut database.tables {
            Tables::Single(table) => table.insert_new(hash, entry),
            Tables::Slotted(slots) => slots.insert_new(hash, entry),
        };
        EntryHandle { db, position }
    }

    /// Removes and returns the entry that `handle` refers to.
    #[inline]
    pub fn remove(&mut self, EntryHandle { db, position }: EntryHandle) -> Entry {
        let database = &mut self.databases[db];
        if let Tables::Slotted(slots) = &mut database.tables {
            slots.count_key(position, -1);
        }
        let entry = database.tables.get_existing_mut(position.hash).remove_at(position);
        self.snapshot.preserve(&database.pending_walk, database.saved_bit, &entry);
        database.key_stats.update(&entry, -1);
        if entry.is_no_evict() {
            database.index_no_evict_key(entry.key(), false);
        }
        entry
    }

    /// Empties a database. Returns its tables to be freed, unless a snapshot still needs them.
    pub fn clear(&mut self, db: usize) -> Vec<Table> {
        self.snapshot.retain_flushed(self.databases[db].take())
    }

    /// Deletes the keys of `slots` in database `db`. Returns the tables to be freed, unless a snapshot still needs
    /// them. In cluster mode it visits no key, except in slots with keys that are exempt from eviction.
    pub fn clear_slots(&mut self, db: usize, slots: &SlotSet) -> Vec<Table> {
        let database = &mut self.databases[db];
        let Tables::Slotted(slot_tables) = &mut database.tables else {
            return vec![self.extract_slots(db, slots)];
        };
        let removed_slots = Vec::from_iter(slots.iter().filter_map(|slot| slot_tables.remove(slot)));
        let mut tables = Vec::new();
        for SlotTable { table, stats } in removed_slots {
            stats.as_ref().inspect(|stats| database.key_stats.subtract(&stats.key_stats));
            if stats.is_some_and(|stats| stats.no_evict_count > 0) {
                let exempt_entries = table.iter().filter(|entry| entry.is_no_evict());
                exempt_entries.for_each(|entry| database.index_no_evict_key(entry.key(), false));
            }
            tables.push(table);
        }
        self.snapshot.retain_slot_tables(database, slots, tables)
    }

    /// Moves the keys of `slots` from a database with a single table to a new table.
    fn extract_slots(&mut self, db: usize, slots: &SlotSet) -> Table {
        let keys = self.databases[db].iter().map(Entry::key);
        let keys = keys.filter(|key| slots.contains(kvd_slots::compute_slot(key))).map(<[u8]>::to_vec);
        let mut table = Table::default();
        for key in Vec::from_iter(keys) {
            let key = self.hash_key(&key);
            if let Some((handle, _)) = self.find(db, key) {
                table.insert_new(key.hash, self.remove(handle));
            }
        }
        table
    }

    /// In cluster mode, hides the keys of `slots` and reveals all others.
    pub fn set_hidden_slots(&mut self, slots: &SlotSet) {
        self.share_hidden_slots(&Arc::new(slots.into()));
    }

    fn share_hidden_slots(&mut self, hidden_slots: &Arc<SlotBitmap>) {
        for database in &mut self.databases {
            if let Tables::Slotted(slots) = &mut database.tables {
                slots.set_hidden_slots(hidden_slots.clone());
            }
        }
    }

    /// Exchanges the contents of two databases.
    pub fn swap(&mut self, db: usize, other_db: usize) {
        self.databases.swap(db, other_db);
    }

    /// Visits up to `max_count` visible keys, and at least one if there is any, starting at a random position.
    pub fn sample(
        &mut self,
        db: usize,
        rng: &mut Prng,
        only_expiring: bool,
        max_count: usize,
        mut visit: impl FnMut(&Entry),
    ) {
        let slots = match &mut self.databases[db].tables {
            Tables::Single(table) => return table.sample(rng, only_expiring, max_count, visit),
            Tables::Slotted(slots) => slots,
        };
        let get_weight =
            |counts: KeyCounts| if only_expiring { counts.expiring } else { counts.total - counts.no_evict };
        // A slot may have fewer keys than one sample needs.
        let mut remaining_count = max_count;
        for _ in 0..max_count {
            let Some(table) = slots.choose_slot(rng, get_weight).and_then(|slot| slots.get_mut(slot)) else {
                return;
            };
            table.sample(rng, only_expiring, remaining_count, |entry| {
                remaining_count -= 1;
                visit(entry);
            });
            if remaining_count == 0 {
                return;
            }
        }
    }

    /// Calls [`Table::sweep_expired`], in cluster mode only for `swept_slots`. The caller must remove or modify
    /// each key that it reports.
    pub fn sweep_expired(
        &mut self,
        db: usize,
        cursor: usize,
        now: u64,
        swept_slots: Option<&SlotBitmap>,
        on_expired: impl FnMut(&Entry),
    ) -> usize {
        let Database { tables, key_stats, .. } = &mut self.databases[db];
        match (tables, swept_slots) {
            (Tables::Single(table), _) => table.sweep_expired(cursor, now, on_expired),
            (Tables::Slotted(slots), Some(swept_slots)) if key_stats.has_deadlines() => {
                slots.sweep_expired(cursor, now, swept_slots, on_expired)
            }
            _ => 0,
        }
    }
}
