//! Lazy freeing: collects values that are too large to free under the engine's lock.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use kvd_storage::types::module::KeyLocation;
use kvd_storage::{Entry, Kind, Table};

use super::RemovedEntry;

/// Values with more allocations than this are freed on a background thread.
const MAX_INLINE_FREE_EFFORT: usize = 64;

#[derive(Debug, Default)]
pub(crate) struct LazyFreeCounters {
    /// An estimate of the memory that is queued to be freed.
    pub pending_bytes: AtomicUsize,
    pub pending_objects: AtomicUsize,
    pub freed_objects: AtomicUsize,
}

struct Garbage {
    contents: Option<Box<dyn Send>>,
    byte_count: usize,
    object_count: usize,
    counters: Arc<LazyFreeCounters>,
}

impl Drop for Garbage {
    fn drop(&mut self) {
        kvd_storage::memory::drop_with_yields(self.contents.take());
        kvd_storage::memory::flush_thread_state();
        self.counters.pending_bytes.fetch_sub(self.byte_count, Relaxed);
        self.counters.freed_objects.fetch_add(self.object_count, Relaxed);
        self.counters.pending_objects.fetch_sub(self.object_count, Relaxed);
    }
}

#[derive(Default)]
pub(crate) struct LazyFreeQueue {
    pub counters: Arc<LazyFreeCounters>,
    garbage: Vec<Garbage>,
    /// Set while a module observes removals. These entries are freed once it has seen them.
    pub(super) removed_entries: Option<Vec<RemovedEntry>>,
}

impl LazyFreeQueue {
    /// Frees an entry that was removed from database `db`.
    #[inline]
    pub fn free_entry(&mut self, db: usize, entry: Entry) {
        if let Some(removed_entries) = &mut self.removed_entries {
            std::hint::cold_path();
            return removed_entries.push(RemovedEntry { db, entry });
        }
        let Some(value) = entry.large_value() else { return };
        if entry.kind() == Kind::Module {
            self.free_module_entry(db, entry);
        } else if value.drop_cost() > MAX_INLINE_FREE_EFFORT {
            self.push(entry.memory_usage(5), 1, Box::new(entry));
        }
    }

    #[inline(never)]
    fn free_module_entry(&mut self, db: usize, mut entry: Entry) {
        // RENAME and MOVE store the value under its new key first.
        let is_last_owner = entry.large_value_if_unshared().is_some();
        let Some(object) = entry.module_object() else { return };
        let location = KeyLocation { db, key: entry.key() };
        object.unlink(location);
        if is_last_owner {
            match object.detach_if_large(location, MAX_INLINE_FREE_EFFORT) {
                Some(value) => self.push(value.byte_count, 1, value.owner),
                None => object.free(),
            }
        }
    }

    pub fn free_tables(&mut self, tables: Vec<Table>) {
        let key_count = tables.iter().map(Table::len).sum();
        if key_count > 0 {
            self.push(Table::estimate_total_memory(tables.iter(), 64), key_count, Box::new(tables));
        }
    }

    pub fn push(&mut self, byte_count: usize, object_count: usize, contents: Box<dyn Send>) {
        self.counters.pending_bytes.fetch_add(byte_count, Relaxed);
        self.counters.pending_objects.fetch_add(object_count, Relaxed);
        self.garbage.push(Garbage {
            contents: Some(contents),
            byte_count,
            object_count,
            counters: self.counters.clone(),
        });
    }

    #[inline]
    pub fn take_garbage(&mut self) -> Option<Box<dyn Send>> {
        (!self.garbage.is_empty()).then(|| Box::new(std::mem::take(&mut self.garbage)) as _)
    }
}
