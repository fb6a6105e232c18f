//! The state of hash slots that concerns keys, and the deletion of entire slots.

use kvd_slots::{SlotSet, compute_slot};
use kvd_storage::{Database, Key};

use super::Db;
use crate::ClientId;

impl Db {
    /// Whether expiry and eviction may remove `key`. In cluster mode they must not while its slot is moving.
    #[inline]
    pub(super) fn is_reclaimable(&self, key: Key) -> bool {
        self.reclaimable_slots.as_ref().is_none_or(|slots| slots.contains(key.slot()))
    }

    pub(crate) fn set_reclaimable_slots(&mut self, slots: &SlotSet) {
        self.reclaimable_slots = Some(Box::new(slots.into()));
    }

    pub(crate) fn set_hidden_slots(&mut self, slots: &SlotSet) {
        self.keyspace.set_hidden_slots(slots);
    }

    /// Whether `key` is in a hidden slot.
    pub(crate) fn is_hidden(&self, key: &[u8]) -> bool {
        self.keyspace.databases()[self.index].is_hidden(self.hash_key(key).slot())
    }

    /// Returns those of `slots` that have keys in any database.
    pub(crate) fn filter_slots_with_keys(&self, slots: &SlotSet) -> SlotSet {
        let iter_occupied_slots = |database| {
            let has_keys = move |&slot: &_| {
                Database::get_slot_table(database, slot).is_some_and(|table| !table.is_empty())
            };
            slots.iter().filter(has_keys)
        };
        let databases = self.keyspace.databases().iter().filter(|database| database.key_count() > 0);
        databases.flat_map(iter_occupied_slots).collect()
    }

    /// Calls `mark_dirty` with each client that watches a key in `slots`.
    pub(crate) fn signal_slot_watchers(&self, slots: &SlotSet, mark_dirty: impl FnMut(ClientId)) {
        (0..self.keyspace.databases().len())
            .flat_map(|db| self.watchers.0.iter_database(db))
            .filter(|(key, _)| slots.contains(compute_slot(key)))
            .flat_map(|(_, client_ids)| client_ids.iter().copied())
            .for_each(mark_dirty);
    }

    /// Deletes the keys of `slots` in all databases, and replicates that. Returns whether any of them was visible.
    pub(crate) fn delete_slots(&mut self, slots: &SlotSet) -> bool {
        let mut had_visible_keys = false;
        let key_count = self.keyspace.key_count();
        for db in 0..self.keyspace.databases().len() {
            let visible_counts = self.keyspace.databases()[db].count_visible_keys();
            self.unlink_module_values(db, slots);
            self.lazy_free.free_tables(self.keyspace.clear_slots(db, slots));
            had_visible_keys |= self.keyspace.databases()[db].count_visible_keys() != visible_counts;
        }
        self.change_count += (key_count - self.keyspace.key_count()) as u64;
        self.record_global_write();
        let bounds = slots.ranges().flat_map(|range| [*range.start(), *range.end()]);
        let mut request = vec!["TRIMSLOTS".into(), "RANGES".into(), slots.ranges().count().to_string()];
        request.extend(bounds.map(|slot| slot.to_string()));
        self.stream.append_command(self.stream.selected_db().unwrap_or(0), &request);
        had_visible_keys
    }
}
