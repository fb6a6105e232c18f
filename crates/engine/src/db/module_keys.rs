//! The access of modules to keys. Unlike a command's, their changes emit no keyspace event, except for `new`.

use kvd_storage::rdb::AccessStats;
use kvd_storage::types::{EncodingLimits, Hash, ValueType};
use kvd_storage::{Entry, EntryHandle, Key, Kind};

use super::access::AccessKind;
use super::{AccessTracker, Db, KeyspaceEvent};

/// The side effects of opening a key. The default has none.
#[derive(Debug, Clone, Copy, Default)]
pub struct OpenKeyOptions {
    /// The module may change the key. That is neither a hit nor a miss.
    pub is_write: bool,
    /// It counts as a use for eviction.
    pub records_access: bool,
    /// It counts as a hit or a miss.
    pub counts_lookup: bool,
    /// A missing key emits `keymiss`.
    pub notifies_miss: bool,
    /// An expired key is removed, instead of only hidden.
    pub removes_expired: bool,
    /// An expired key is neither removed nor hidden.
    pub sees_expired: bool,
}

impl Db {
    /// Looks up a key for a module, which may then change a value that it owns.
    #[inline]
    pub fn open_module_key(&mut self, key: &[u8], options: OpenKeyOptions) -> Option<&Entry> {
        let key = self.hash_key(key);
        let handle = if options.removes_expired && !options.sees_expired {
            self.find(key)
        } else {
            self.pending_writes.depend_on_key(key.hash);
            let found = self.keyspace.find(self.index, key);
            found.filter(|(_, entry)| options.sees_expired || self.is_live(entry)).map(|(handle, _)| handle)
        };
        let is_counted = options.counts_lookup && !options.is_write;
        let Some(handle) = handle else {
            self.stats.misses += u64::from(is_counted);
            if options.notifies_miss && !options.is_write {
                self.notify_event(key.bytes, KeyspaceEvent::MISS);
            }
            return None;
        };
        self.stats.hits += u64::from(is_counted);
        let entry = self.keyspace.get_at(handle);
        let (kind, access) = (entry.kind(), entry.access());
        let access_kind = if options.is_write { AccessKind::Write } else { AccessKind::Read };
        if options.records_access
            && let Some(access) = self.access_tracker.record_access(access_kind, access, self.now)
        {
            self.keyspace.set_access(handle, access);
        }
        // Some modules also change a value when they read it.
        if kind == Kind::Module {
            self.keyspace.preserve(handle);
        }
        Some(self.keyspace.get_at(handle))
    }

    /// Records that a module may have changed `key`. `is_change` counts that towards `save` rules, and
    /// `is_observable` notifies WATCH, tracking and blocked clients.
    #[inline]
    pub fn record_module_write(&mut self, key: &[u8], is_change: bool, is_observable: bool) {
        self.record_hashed_module_write(self.hash_key(key), is_change, is_observable);
    }

    #[inline]
    fn record_hashed_module_write(&mut self, key: Key, is_change: bool, is_observable: bool) {
        self.change_count += u64::from(is_change);
        self.record_key_write(key.hash);
        if is_observable {
            self.journal.record_event(self.index, key.bytes, None, true);
        }
    }

    /// Stores `entry` under `key`, or with `None` removes the key.
    pub fn replace_module_key(&mut self, key: &[u8], entry: Option<Entry>, is_observable: bool) {
        let key = self.hash_key(key);
        let old_handle = self.find(key);
        let is_change = old_handle.is_some() || entry.is_some();
        if let Some(handle) = old_handle {
            self.lazy_free.free_entry(self.index, self.keyspace.remove(handle));
        }
        if let Some(entry) = entry {
            self.insert(key, entry);
        }
        self.record_hashed_module_write(key, is_change, is_observable);
    }

    /// Sets or clears the expiry of `key`. Returns whether the key exists.
    pub fn set_module_key_expiry(&mut self, key: &[u8], expiry: Option<u64>) -> bool {
        let key = self.hash_key(key);
        let Some(handle) = self.find(key) else { return false };
        self.keyspace.modify(handle, |entry| entry.set_expiry(expiry));
        self.record_hashed_module_write(key, true, false);
        true
    }

    /// Applies `edit`, which returns a result and whether it changed the value. A missing key starts out empty, and
    /// a collection that becomes empty is removed. Returns `None` if the key has another type.
    pub fn edit_module_key<T: ValueType, R>(
        &mut self,
        key: &[u8],
        is_observable: bool,
        edit: impl FnOnce(&mut T, &EncodingLimits) -> (R, bool),
    ) -> Option<R> {
        let key = self.hash_key(key);
        let limits = self.encoding_limits;
        let (result, is_change) = match self.find(key) {
            Some(handle) => self.edit_module_entry(handle, |value| edit(value, &limits))?,
            None => {
                let mut value = T::empty(key.bytes);
                let (result, is_change) = edit(&mut value, &limits);
                if is_change && !value.should_delete_key() {
                    self.insert(key, value.into_entry());
                }
                (result, is_change)
            }
        };
        if is_change {
            self.record_hashed_module_write(key, true, is_observable);
        }
        Some(result)
    }

    fn edit_module_entry<T: ValueType, R>(
        &mut self,
        handle: EntryHandle,
        edit: impl FnOnce(&mut T) -> R,
    ) -> Option<R> {
        super::cast_entry::<T>(self.keyspace.get_at(handle)).ok()?;
        let (result, is_empty) = self.keyspace.modify(handle, |entry| {
            let value = T::ref_cast_mut(entry);
            (edit(value), value.should_delete_key())
        });
        if is_empty {
            self.lazy_free.free_entry(self.index, self.keyspace.remove(handle));
        }
        Some(result)
    }

    /// Replaces the representation of the value of `key` in database `db`. That is not a change to the data.
    pub fn convert_value(&mut self, db: usize, mut entry: Entry) {
        let Some((handle, old_entry)) = self.keyspace.find(db, self.keyspace.hash_key(entry.key())) else {
            return;
        };
        entry.set_expiry(old_entry.expiry());
        entry.inherit_eviction_state(old_entry);
        let old_entry = self.keyspace.modify(handle, |old_entry| std::mem::replace(old_entry, entry));
        self.lazy_free.free_entry(db, old_entry);
    }

    /// Makes the entry of `key` stay at its address until the key changes, although a slot transfer shares its table.
    pub fn pin_entry(&mut self, key: &[u8]) {
        if let Some((handle, entry)) = self.keyspace.find(self.index, self.hash_key(key)) {
            self.keyspace.set_access(handle, entry.access());
        }
    }

    /// Removes the expired fields among `names`, which a module is about to write.
    pub fn expire_hash_fields<'a>(&mut self, key: &[u8], names: impl Iterator<Item = &'a [u8]>) {
        self.expire_elements::<Hash>(key, names);
    }

    /// The limits for packed encodings.
    pub fn encoding_limits(&self) -> EncodingLimits {
        self.encoding_limits
    }

    /// Decodes an entry's `access_bits` under the current `maxmemory-policy`.
    pub fn decode_access(&self, access_bits: u32) -> AccessStats {
        if self.access_tracker.is_lfu {
            AccessStats::Frequency(self.access_tracker.decode_frequency(access_bits, self.now))
        } else {
            AccessStats::IdleSeconds(AccessTracker::decode_idle_seconds(access_bits, self.now).into())
        }
    }

    /// Sets the access statistics of `key`. Returns false if the `maxmemory-policy` keeps the other kind.
    pub fn set_access_stats(&mut self, key: &[u8], stats: AccessStats) -> bool {
        let is_kept = matches!(stats, AccessStats::Frequency(_)) == self.access_tracker.is_lfu;
        if is_kept {
            self.set_access(key, self.access_tracker.build_converter(self.now).to_access_bits(stats));
        }
        is_kept
    }
}
