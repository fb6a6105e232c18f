//! The exemption from eviction that BLESS sets.
//!
//! It belongs to the key: overwriting the value keeps it, and deleting the key removes it.

use super::{Db, KeyspaceEvent};

/// Returns the command that exempts `key` from eviction.
pub(crate) fn build_bless_request(key: &[u8]) -> [&[u8]; 4] {
    [b"BLESS", b"SET", key, b"NO-EVICT"]
}

impl Db {
    /// Sets or clears the exemption of `key`. Returns whether that changed it, or `None` if it does not exist.
    pub(crate) fn set_no_evict(&mut self, key: &[u8], is_no_evict: bool) -> Option<bool> {
        let key = self.hash_key(key);
        let handle = self.find_and_touch(key)?;
        let has_changed = self.keyspace.set_no_evict(handle, is_no_evict);
        if has_changed {
            self.signal_modified_hashed_key(
                key,
                KeyspaceEvent::generic(if is_no_evict { "bless" } else { "unbless" }),
            );
        }
        Some(has_changed)
    }

    /// Call it after replicating an overwrite of `key` as a DEL and further commands.
    pub(crate) fn replicate_no_evict(&mut self, key: &[u8]) {
        if self.peek_entry(key).is_some_and(|entry| entry.is_no_evict()) {
            self.replicate(build_bless_request(key));
        }
    }
}
