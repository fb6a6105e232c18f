//! Keeps removed entries until the modules that have subscribed to removals have seen them.

use kvd_config::{EventClasses, Settings};
use kvd_storage::Entry;

use super::Db;

/// An entry that was deleted from database `db`, or overwritten.
pub(crate) struct RemovedEntry {
    pub db: usize,
    pub entry: Entry,
}

/// A key that holds its removed entry again.
pub(crate) struct RestoredKey {
    db: usize,
    key: Vec<u8>,
    /// What the key holds otherwise.
    current_entry: Option<Entry>,
    /// The entries that were removed later, while `LazyFreeQueue::removed_entries` is `None`.
    removed_entries: Option<Vec<RemovedEntry>>,
}

impl Db {
    /// Sets the `classes` of keyspace events that modules have subscribed to, and whether they observe removals.
    pub(crate) fn set_module_interest(
        &mut self,
        classes: EventClasses,
        has_removals: bool,
        settings: &Settings,
    ) {
        self.journal.module_classes =
            if has_removals { classes | EventClasses::OVERWRITTEN } else { classes };
        self.journal.apply_settings(settings);
        self.stream.retains_last_effect = self.has_module_observers();
        let removed_entries = self.lazy_free.removed_entries.take().unwrap_or_default();
        if has_removals {
            self.lazy_free.removed_entries = Some(removed_entries);
        } else {
            removed_entries
                .into_iter()
                .for_each(|removed| self.lazy_free.free_entry(removed.db, removed.entry));
        }
    }

    pub(super) fn has_module_observers(&self) -> bool {
        !self.journal.module_classes.is_empty()
    }

    /// Ends the unit of an expiry or an eviction, unless modules' callbacks have yet to add their effects to it.
    pub(super) fn end_removal_unit(&mut self) {
        if !self.has_module_observers() {
            self.stream.end_unit();
        }
    }

    pub(crate) fn take_removed_entries(&mut self) -> Vec<RemovedEntry> {
        self.lazy_free.removed_entries.as_mut().map(std::mem::take).unwrap_or_default()
    }

    /// Stores `removed` under its key until [`Db::free_restored_entry`]. That is neither replicated nor journaled.
    pub(crate) fn restore_removed_entry(&mut self, RemovedEntry { db, entry }: RemovedEntry) -> RestoredKey {
        let key = entry.key().to_vec();
        let current_entry = self.exchange_entry(db, &key, Some(entry));
        RestoredKey { db, key, current_entry, removed_entries: self.lazy_free.removed_entries.take() }
    }

    pub(crate) fn free_restored_entry(&mut self, restored: RestoredKey) {
        if let Some(entry) = self.exchange_entry(restored.db, &restored.key, restored.current_entry) {
            self.lazy_free.free_entry(restored.db, entry);
        }
        if self.journal.module_classes.contains(EventClasses::OVERWRITTEN) {
            self.lazy_free.removed_entries = restored.removed_entries;
        }
    }

    fn exchange_entry(&mut self, db: usize, key: &[u8], entry: Option<Entry>) -> Option<Entry> {
        let key = self.keyspace.hash_key(key);
        let handle = self.keyspace.find(db, key).map(|(handle, _)| handle);
        let old_entry = handle.map(|handle| self.keyspace.remove(handle));
        if let Some(entry) = entry {
            self.keyspace.insert_new(db, key.hash, entry);
        }
        old_entry
    }
}
