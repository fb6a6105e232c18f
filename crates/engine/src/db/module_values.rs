//! The values that modules own.
//!
//! A module changes its values in place, and may free them only under the engine lock. So a snapshot serializes a
//! value before the module gets it, and a value that is dropped on another thread is queued to be freed here.

use kvd_slots::{SlotSet, compute_slot};
use kvd_storage::types::module::{KeyLocation, ModuleCopyError, ModuleTypes};
use kvd_storage::{Entry, KeyLayout};

use super::{Db, TIME_SLICE_NANOS};
use crate::{Clock, Error, Result};

impl Db {
    /// Sets the module types that snapshots and RESTORE may contain.
    pub fn set_module_types(&mut self, module_types: ModuleTypes) {
        self.module_types = module_types;
    }

    /// Lets a running snapshot serialize the modules' values now. Call it before a module may discard or move state
    /// that they depend on.
    pub fn preserve_module_values(&mut self) {
        if self.module_types.has_objects() {
            self.keyspace.preserve_module_values();
        }
    }

    /// Frees the modules' values in database `db`, which must be cleared next.
    pub(super) fn free_module_values(&mut self, db: usize) {
        self.preserve_module_values();
        if self.module_types.has_objects() {
            self.keyspace.databases()[db]
                .iter()
                .filter_map(Entry::module_object)
                .for_each(|object| object.free());
        }
    }

    /// Notifies modules that their values in `slots` of database `db` are about to be deleted.
    pub(super) fn unlink_module_values(&mut self, db: usize, slots: &SlotSet) {
        if !self.module_types.has_objects() {
            return;
        }
        let database = &self.keyspace.databases()[db];
        let entries: Box<dyn Iterator<Item = &Entry>> = match self.keyspace.layout() {
            KeyLayout::Single => {
                Box::new(database.iter().filter(|entry| slots.contains(compute_slot(entry.key()))))
            }
            KeyLayout::Slotted => Box::new(
                slots.iter().filter_map(|slot| database.get_slot_table(slot)).flat_map(|table| table.iter()),
            ),
        };
        let handles = entries
            .filter(|entry| entry.module_object().is_some())
            .filter_map(|entry| Some(self.keyspace.find(db, self.keyspace.hash_key(entry.key()))?.0));
        for handle in Vec::from_iter(handles) {
            self.keyspace.preserve(handle);
            let entry = self.keyspace.get_at(handle);
            entry.module_object().inspect(|object| object.unlink(KeyLocation { db, key: entry.key() }));
        }
    }

    /// Frees the modules' values that other threads have dropped, for one time slice. Returns whether any remain.
    pub(crate) fn free_dropped_module_values(&mut self, clock: &dyn Clock, started_at: u64) -> bool {
        while self.module_types.registry().is_some_and(|registry| registry.free_dropped_objects()) {
            if clock.unix_nanos().abs_diff(started_at) > TIME_SLICE_NANOS {
                return true;
            }
        }
        false
    }

    /// If `entry` holds a record of a loaded module, has the module build its value for the selected database.
    pub(crate) fn load_module_record(&self, entry: Entry) -> Option<Entry> {
        match self.module_types.registry().zip(entry.module_record()) {
            Some((registry, record)) => {
                registry.load(record, KeyLocation { db: self.index, key: entry.key() })
            }
            None => Some(entry),
        }
    }

    /// Returns a copy of `entry`, which is in database `db`, for `target`. A module copies its own values.
    pub(crate) fn copy_entry(entry: &Entry, db: usize, target: KeyLocation) -> Result<Entry> {
        let Some(object) = entry.module_object() else { return Ok(entry.with_key(target.key)) };
        let mut copy =
            object.copy(KeyLocation { db, key: entry.key() }, target).map_err(|error| match error {
                ModuleCopyError::Unsupported => Error::new("ERR not supported for this module key"),
                ModuleCopyError::Failed => Error::new("ERR module key failed to copy"),
            })?;
        copy.set_expiry(entry.expiry());
        copy.inherit_eviction_state(entry);
        Ok(copy)
    }
}
