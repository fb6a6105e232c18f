//! Operations of modules on the data set as a whole.

use kvd_storage::Entry;
use kvd_storage::rdb::payload;

use crate::commands::keys::choose_random_key;
use crate::dispatch::reentry::yield_to_clients;
use crate::{Engine, Error};

impl Engine {
    /// Calls `visit` with a random key of the selected database, if it has any.
    pub fn choose_random_key<R>(&mut self, visit: impl FnOnce(&[u8]) -> R) -> Option<R> {
        choose_random_key(&mut self.cx, |_, key| visit(key))
    }

    /// Lets each waiting client run once while modules load their data. Most commands get a `LOADING` error.
    pub fn yield_while_loading(&mut self) {
        self.platform.scheduler.notify_watchdog();
        if !self.admission.is_busy() {
            yield_to_clients(self, Error::LOADING);
        }
    }

    /// Replicates the commands that replace all keys and functions with the current ones.
    pub fn replicate_dataset(&mut self) {
        let functions = payload::dump_functions(self.collect_library_sources());
        let db = &mut self.cx.db;
        db.count_changes(db.keyspace().key_count() + 1);
        if !db.is_replicating() {
            return;
        }
        db.replicate([b"FLUSHALL"]);
        db.replicate([&b"FUNCTION"[..], b"RESTORE", &functions, b"FLUSH"]);
        for index in 0..db.keyspace().databases().len() {
            let entries = Vec::from_iter(db.keyspace().databases()[index].iter().cloned());
            db.with_database(index, |db| {
                entries.into_iter().for_each(|entry: Entry| {
                    let deadline = entry.expiry().map_or(0, |expiry| expiry.max(1)).to_string();
                    let payload = payload::dump(&entry.to_serializable(index), true);
                    db.replicate([b"RESTORE", entry.key(), deadline.as_bytes(), &payload, b"ABSTTL"]);
                    db.replicate_no_evict(entry.key());
                });
            });
        }
    }
}
