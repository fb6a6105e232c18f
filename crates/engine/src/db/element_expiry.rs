//! Expiry of hash fields and set members. It is replicated as HDEL or SREM, and a replica hides an expired
//! element until then.
//!
//! A lookup removes all expired elements of a small collection. That would stall on a large one, so there a
//! write removes the elements that it names, and active expiry removes the others in steps.

use kvd_storage::types::packed::{self, Items};
use kvd_storage::types::{ExpiringElements, ValueType};
use kvd_storage::{Entry, EntryHandle, Key, Kind};

use super::{Db, ExpiryPolicy, KeyspaceEvent};

/// The approximate number of elements that one step processes.
const ELEMENTS_PER_STEP: usize = 1024;

/// Returns the length of `entry` if it is a hash or a set that may have elements that expired before `now`.
fn get_len_if_due(entry: &Entry, now: u64) -> Option<usize> {
    entry
        .as_expiring_elements()
        .filter(|_| entry.element_deadline() < now)
        .map(ExpiringElements::element_count)
}

impl Db {
    /// Returns the time against which the running command compares the deadlines of elements.
    #[inline]
    pub fn get_element_expiry_time(&self) -> u64 {
        if self.expiry_policy == ExpiryPolicy::Keep { 0 } else { self.expiry_now }
    }

    /// Finds `key` if it is a `T` that may have expired elements.
    #[inline]
    fn find_due<'k, T: ValueType>(&mut self, key: &'k [u8]) -> Option<(EntryHandle, Key<'k>)> {
        if !self.keyspace.databases()[self.index].has_expiring_elements(T::KIND) {
            return None;
        }
        let key = self.hash_key(key);
        let handle = self.find(key)?;
        let entry = self.keyspace.get_at(handle);
        (entry.kind() == T::KIND && entry.element_deadline() < self.get_element_expiry_time())
            .then_some((handle, key))
    }

    /// Removes the expired elements among `names`. A write calls it first, so that it sees the same elements
    /// as its replicas will.
    #[inline]
    pub(crate) fn expire_elements<T: ValueType>(
        &mut self,
        key: &[u8],
        names: impl Iterator<Item: AsRef<[u8]>>,
    ) {
        let Some((handle, key)) = self.find_due::<T>(key) else { return };
        let now = self.expiry_now;
        self.remove_elements(handle, key, |elements, on_removed| {
            for name in names {
                if elements.get_expiry(name.as_ref()).flatten().is_some_and(|expiry| expiry < now) {
                    elements.remove_element(name.as_ref());
                    on_removed(name.as_ref());
                }
            }
        });
    }

    /// Like [`Db::expire_elements`], for a write whose result depends on all elements.
    #[inline]
    pub(crate) fn expire_all_elements<T: ValueType>(&mut self, key: &[u8]) {
        if let Some((handle, key)) = self.find_due::<T>(key) {
            self.remove_all_expired(handle, key);
        }
    }

    /// For a lookup of a key that may have expired elements. Returns its handle if the key still exists.
    pub(super) fn expire_elements_if_small(&mut self, handle: EntryHandle, key: Key) -> Option<EntryHandle> {
        match get_len_if_due(self.keyspace.get_at(handle), self.expiry_now) {
            Some(..=ELEMENTS_PER_STEP) if self.expiry_policy == ExpiryPolicy::Remove => {
                self.remove_all_expired(handle, key)
            }
            _ => Some(handle),
        }
    }

    /// Returns the handle unless the collection became empty.
    #[cold]
    fn remove_all_expired(&mut self, handle: EntryHandle, key: Key) -> Option<EntryHandle> {
        let now = self.expiry_now;
        while self.keyspace.get_at(handle).element_deadline() < now {
            self.remove_elements(handle, key, |elements, on_removed| {
                _ = elements.remove_expired(now, on_removed)
            })?;
        }
        Some(handle)
    }

    /// Processes the keys in `collections_to_expire`. Returns the number of elements removed.
    pub(super) fn run_element_expiry_step(&mut self) -> usize {
        let now = self.expiry_now;
        let expired_before = self.stats.expired_fields;
        let mut visited_count = 0;
        while visited_count < ELEMENTS_PER_STEP
            && let Some((db, key)) = self.collections_to_expire.pop()
        {
            let hashed_key = self.keyspace.hash_key(&key);
            let Some((handle, entry)) = self.keyspace.find(db, hashed_key) else { continue };
            let Some(len) = get_len_if_due(entry, now) else { continue };
            if !self.is_reclaimable(hashed_key) {
                continue;
            }
            visited_count += len;
            let mut has_more = false;
            let handle = self.with_database(db, |db| {
                db.remove_elements(handle, hashed_key, |elements, on_removed| {
                    has_more = elements.remove_expired(now, on_removed)
                })
            });
            self.end_removal_unit();
            if has_more && handle.is_some() {
                self.collections_to_expire.push((db, key));
            }
        }
        (self.stats.expired_fields - expired_before) as usize
    }

    /// Calls `remove`, which reports each element that it removes. Returns the handle unless the collection
    /// became empty.
    fn remove_elements(
        &mut self,
        handle: EntryHandle,
        key: Key,
        remove: impl FnOnce(&mut dyn ExpiringElements, &mut dyn FnMut(&[u8])),
    ) -> Option<EntryHandle> {
        let mut names = Vec::new();
        let (is_empty, kind) = self.keyspace.modify(handle, |entry| {
            let elements = entry.as_expiring_elements_mut().expect("the caller found a hash or a set");
            remove(elements, &mut |name| packed::push(&mut names, name));
            (elements.element_count() == 0, entry.kind())
        });
        if names.is_empty() {
            return Some(handle);
        }
        let (command, event) = if kind == Kind::Hash { (b"HDEL", "hexpired") } else { (b"SREM", "sexpired") };
        self.record_key_write(key.hash);
        self.stats.expired_fields += Items::new(&names).count() as u64;
        self.journal.record_event(self.index, key.bytes, Some(KeyspaceEvent::for_kind(kind, event)), true);
        self.stream.append_command(self.index, [command, key.bytes].into_iter().chain(Items::new(&names)));
        if is_empty {
            self.lazy_free.free_entry(self.index, self.keyspace.remove(handle));
            self.notify_event(key.bytes, KeyspaceEvent::DEL);
        }
        (!is_empty).then_some(handle)
    }
}
