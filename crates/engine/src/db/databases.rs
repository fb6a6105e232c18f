//! Operations on entire databases: flushing, swapping, loading and snapshots.
//!
//! Those that change keys call `mark_dirty` with each client that watches an affected key.

use kvd_storage::rdb::LoadOptions;
use kvd_storage::{Keyspace, SnapshotSlice, Table};

use super::Db;
use crate::ClientId;

/// A database with at most this many keys, all of them packed, is freed inline by a synchronous flush.
const MAX_INLINE_FREE_KEYS: usize = 1024;

impl Db {
    /// Deletes all keys of database `index`.
    pub(crate) fn flush_database(
        &mut self,
        index: usize,
        is_async: bool,
        mut mark_dirty: impl FnMut(ClientId),
    ) {
        self.signal_database_replaced(index, &mut mark_dirty);
        let key_count = self.keyspace.databases()[index].key_count();
        self.count_changes(key_count);
        if is_async {
            self.preserve_module_values()
        } else {
            self.free_module_values(index)
        }
        let tables = self.keyspace.clear(index);
        let has_large_values = || tables.iter().flat_map(Table::iter).any(|entry| entry.packed().is_none());
        if is_async || key_count > MAX_INLINE_FREE_KEYS || has_large_values() {
            self.lazy_free.free_tables(tables);
        }
    }

    /// Exchanges the contents of two databases. It counts as a change even if they are the same one.
    pub(crate) fn swap_databases(&mut self, indexes: [usize; 2], mut mark_dirty: impl FnMut(ClientId)) {
        if indexes[0] != indexes[1] {
            self.preserve_module_values();
            indexes.into_iter().for_each(|index| self.signal_database_replaced(index, &mut mark_dirty));
            self.keyspace.swap(indexes[0], indexes[1]);
            indexes.into_iter().for_each(|index| self.signal_database_replaced(index, &mut mark_dirty));
        }
        self.count_changes(1);
    }

    /// Replaces all databases with a loaded `keyspace`. Nothing is replicated.
    pub(crate) fn replace_keyspace(&mut self, keyspace: Keyspace, mut mark_dirty: impl FnMut(ClientId)) {
        let indexes = 0..self.keyspace.databases().len();
        indexes.clone().for_each(|index| self.signal_database_replaced(index, &mut mark_dirty));
        indexes.clone().for_each(|index| self.free_module_values(index));
        self.lazy_free.free_tables(self.keyspace.replace_data(keyspace));
        indexes.for_each(|index| self.signal_database_replaced(index, &mut mark_dirty));
    }

    /// Notifies the watchers of the keys that database `index` currently holds, and its blocked clients. Call it
    /// before and after replacing the database.
    fn signal_database_replaced(&mut self, index: usize, mark_dirty: &mut impl FnMut(ClientId)) {
        for (key, client_ids) in self.watchers.0.iter_database(index) {
            if self.keyspace.get(index, key).is_some_and(|entry| self.is_live(entry)) {
                client_ids.iter().for_each(|&id| mark_dirty(id));
            }
        }
        self.blocked_keys.signal_database_ready(index);
    }

    pub(crate) fn build_load_options(&self, drops_expired_keys: bool) -> LoadOptions {
        LoadOptions {
            database_count: self.keyspace.databases().len(),
            layout: self.keyspace.layout(),
            limits: self.encoding_limits,
            drop_expired_at: drops_expired_keys.then_some(self.expiry_now),
            access: self.access_tracker.build_converter(self.now),
            module_types: self.module_types,
        }
    }

    /// Starts a point-in-time snapshot of all databases.
    pub fn begin_snapshot(&mut self) {
        self.keyspace.begin_snapshot();
    }

    /// Returns the next entries of the running snapshot.
    pub fn next_snapshot_slice(&mut self) -> SnapshotSlice {
        self.keyspace.next_snapshot_slice()
    }
}
