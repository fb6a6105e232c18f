//! The keyspace as commands see it, and the one way to change a key.
//!
//! Every change made here reaches a running snapshot, the replication stream and the [`Journal`], which feeds
//! WATCH, blocked clients, keyspace notifications and tracking. Every lookup records in [`PendingWrites`]
//! what the reply depends on.

mod access;
mod blocked_keys;
mod change;
mod clock;
mod databases;
mod defrag;
mod element_expiry;
mod eviction;
mod expiry;
mod key_map;
mod lazy_free;
mod module_keys;
mod module_values;
mod no_evict;
mod pending_writes;
mod prefetch;
mod removed_entries;
mod replication_stream;
mod slots;
mod value_replication;
mod watchers;

use std::sync::atomic::Ordering::Relaxed;

use bytes::Bytes;
use kvd_config::Settings;
use kvd_resp::Args;
use kvd_slots::SlotBitmap;
use kvd_storage::types::module::ModuleTypes;
use kvd_storage::types::stream::ProducerLimits;
use kvd_storage::types::{EncodingLimits, Str, ValueType};
use kvd_storage::{Database, Entry, EntryHandle, Key, KeyLayout, Keyspace, Kind, Prng, SlotHint};
use ref_cast::RefCast;

use self::access::AccessKind;
pub(crate) use self::access::AccessTracker;
use self::blocked_keys::BlockedKeys;
pub(crate) use self::blocked_keys::{BlockOptions, ReadyKey};
pub(crate) use self::change::Journal;
pub use self::change::{Change, KeyspaceEvent};
pub use self::clock::ExpiryClock;
use self::defrag::Defrag;
use self::eviction::EvictionPool;
use self::expiry::ExpiryCursor;
pub(crate) use self::expiry::ExpiryPolicy;
use self::lazy_free::LazyFreeQueue;
pub use self::module_keys::OpenKeyOptions;
pub(crate) use self::no_evict::build_bless_request;
pub use self::pending_writes::CommitDependency;
use self::pending_writes::PendingWrites;
pub(crate) use self::removed_entries::RemovedEntry;
pub(crate) use self::replication_stream::Propagation;
pub use self::replication_stream::{ReplicationStream, StreamMode};
pub(crate) use self::watchers::WatchedKeys;
use self::watchers::Watchers;
use crate::{Error, Result};

/// How many lookups are started at once, so that their cache misses overlap.
pub(crate) const PREFETCH_WINDOW: usize = 32;

/// The maximum time for which background work holds the engine without a break.
pub(crate) const TIME_SLICE_NANOS: u64 = 500_000;

#[derive(Debug, Default)]
pub(crate) struct KeyStats {
    pub hits: u64,
    pub misses: u64,
    pub expired_keys: u64,
    pub expired_fields: u64,
    pub evicted_keys: u64,
    /// A moving average of the fraction of the keys with an expiry that an expiry cycle finds expired.
    pub stale_fraction: f64,
    /// The keys that defragmentation has moved, and those that it has visited and not moved.
    pub defrag_key_hits: u64,
    pub defrag_key_misses: u64,
}

/// The hash of an argument of the running request, which is identified by its address.
#[derive(Debug, Clone, Copy, Default)]
struct CachedHash {
    address: usize,
    len: usize,
    hash: u64,
}

/// All databases, and the other state that belongs to keys.
pub struct Db {
    /// Private, so that every change goes through the methods of `Db`.
    keyspace: Keyspace,
    /// The index of the selected database.
    pub(crate) index: usize,
    /// The time in Unix milliseconds. It is constant during a command, a transaction or a script.
    pub(crate) now: u64,
    /// The same instant on the [`ExpiryClock`].
    pub(crate) expiry_now: u64,
    clock_offset_ms: i64,
    /// While a handover's commands run: how far the expiry clock is ahead of that of their source.
    pub(crate) import_clock_offset_ms: i64,
    pub(crate) encoding_limits: EncodingLimits,
    pub(crate) module_types: ModuleTypes,
    /// The number of changes since startup, for `save` rules.
    pub(crate) change_count: u64,
    pub(crate) stream: ReplicationStream,
    pub(crate) pending_writes: PendingWrites,
    pub(crate) journal: Journal,
    pub(crate) lazy_free: LazyFreeQueue,
    pub(crate) access_tracker: AccessTracker,
    pub(crate) expiry_policy: ExpiryPolicy,
    pub(crate) stats: KeyStats,
    pub(crate) blocked_keys: BlockedKeys,
    pub(crate) watchers: Watchers,
    /// DEBUG SET-ACTIVE-EXPIRE clears it.
    pub(crate) is_active_expiry_enabled: bool,
    /// DEL or UNLINK, as the `lazyfree` settings say.
    pub(crate) expiry_command: &'static [u8],
    eviction_command: &'static [u8],
    eviction_pool: EvictionPool,
    defrag: Defrag,
    cached_hash: CachedHash,
    /// The running request, if it is large enough for a value to share its buffer.
    pub(crate) shared_request: Option<Bytes>,
    /// The probable location of the running request's first key.
    pub(crate) hint: SlotHint,
    expiry_cursor: ExpiryCursor,
    /// The database and key of each hash or set whose elements active expiry has yet to process.
    collections_to_expire: Vec<(usize, Vec<u8>)>,
    /// The expired keys that active expiry has found while modules observe keys. The engine removes them one by one.
    pub(crate) keys_to_expire: Vec<(usize, Vec<u8>)>,
    /// In cluster mode, the slots whose keys may expire or be evicted.
    reclaimable_slots: Option<Box<SlotBitmap>>,
}

pub(crate) fn get_key_layout(settings: &Settings) -> KeyLayout {
    if settings.cluster_enabled { KeyLayout::Slotted } else { KeyLayout::Single }
}

fn cast_entry<T: ValueType>(entry: &Entry) -> Result<&T> {
    if entry.kind() == T::KIND { Ok(T::ref_cast(entry)) } else { Err(Error::WRONG_TYPE) }
}

impl Db {
    pub(crate) fn new(settings: &Settings, rng: Prng) -> Self {
        Self {
            keyspace: Keyspace::with_layout(settings.get_database_count(), get_key_layout(settings)),
            index: 0,
            now: 0,
            expiry_now: 0,
            clock_offset_ms: 0,
            import_clock_offset_ms: 0,
            encoding_limits: EncodingLimits::default(),
            module_types: ModuleTypes::BuiltIn,
            change_count: 0,
            stream: ReplicationStream::default(),
            pending_writes: PendingWrites::default(),
            journal: Journal::default(),
            lazy_free: LazyFreeQueue::default(),
            access_tracker: AccessTracker::new(rng),
            expiry_policy: ExpiryPolicy::Remove,
            stats: KeyStats::default(),
            blocked_keys: BlockedKeys::default(),
            watchers: Watchers::default(),
            is_active_expiry_enabled: true,
            expiry_command: b"DEL",
            eviction_command: b"DEL",
            eviction_pool: EvictionPool::default(),
            defrag: Defrag::default(),
            cached_hash: CachedHash::default(),
            shared_request: None,
            hint: SlotHint::NONE,
            expiry_cursor: ExpiryCursor::default(),
            collections_to_expire: Vec::new(),
            keys_to_expire: Vec::new(),
            reclaimable_slots: settings.cluster_enabled.then(Box::default),
        }
    }

    pub(crate) fn apply_settings(&mut self, settings: &Settings) {
        self.encoding_limits = EncodingLimits {
            max_hash_entries: settings.hash_max_listpack_entries,
            max_hash_value_len: settings.hash_max_listpack_value,
            max_intset_entries: settings.set_max_intset_entries,
            max_set_entries: settings.set_max_listpack_entries,
            max_set_value_len: settings.set_max_listpack_value,
            max_sorted_set_entries: settings.zset_max_listpack_entries,
            max_sorted_set_value_len: settings.zset_max_listpack_value,
            max_list_size: settings.list_max_listpack_size.into(),
            max_stream_node_entries: settings.stream_node_max_entries,
            max_stream_node_bytes: settings.stream_node_max_bytes,
            producer_limits: ProducerLimits {
                duration_seconds: settings.stream_idmp_duration,
                max_id_count: settings.stream_idmp_maxsize,
            },
        };
        let choose_command = |is_lazy| if is_lazy { &b"UNLINK"[..] } else { b"DEL" };
        self.expiry_command = choose_command(settings.lazyfree_lazy_expire);
        self.eviction_command = choose_command(settings.lazyfree_lazy_eviction);
        self.journal.apply_settings(settings);
        self.access_tracker.is_lfu = eviction::is_lfu_policy(settings.maxmemory_policy);
        self.access_tracker.is_lrm = eviction::is_lrm_policy(settings.maxmemory_policy);
        self.access_tracker.log_factor = settings.lfu_log_factor;
        self.access_tracker.decay_minutes = settings.lfu_decay_time;
    }

    pub(crate) fn reset_stats(&mut self) {
        self.stats = KeyStats::default();
        self.lazy_free.counters.freed_objects.store(0, Relaxed);
    }

    /// Returns the memory that is queued to be freed or held for a running snapshot.
    pub(crate) fn count_transient_bytes(&self) -> usize {
        self.lazy_free.counters.pending_bytes.load(Relaxed) + self.keyspace.snapshot_bytes()
    }

    /// Read-only access to all databases, for statistics and snapshot headers. It records no commit dependency.
    #[inline]
    pub fn keyspace(&self) -> &Keyspace {
        &self.keyspace
    }

    /// The time in Unix milliseconds. It is constant during a command, a transaction or a script.
    pub fn now(&self) -> u64 {
        self.now
    }

    /// [`Db::now`] on the [`ExpiryClock`].
    pub fn expiry_now(&self) -> u64 {
        self.expiry_now
    }

    /// The number of changes since startup, for `save` rules.
    pub fn change_count(&self) -> u64 {
        self.change_count
    }

    /// Counts changes that no command made, such as the keys of a full sync, towards `save` rules.
    pub fn add_to_change_count(&mut self, count: u64) {
        self.change_count += count;
    }

    /// The unflushed end of the replication stream.
    #[inline]
    pub fn stream(&self) -> &ReplicationStream {
        &self.stream
    }

    /// For control commands and role changes.
    pub fn stream_mut(&mut self) -> &mut ReplicationStream {
        &mut self.stream
    }

    /// Returns the selected database. Filter its entries with [`Db::is_live`].
    #[inline]
    pub fn database(&self) -> &Database {
        self.pending_writes.depend_on_all_keys();
        &self.keyspace.databases()[self.index]
    }

    /// Returns the entry of `key`, even if it is expired or hidden.
    pub(crate) fn get_stored_entry(&self, key: &[u8]) -> Option<&Entry> {
        self.pending_writes.depend_on_all_keys();
        self.keyspace.get(self.index, key)
    }

    /// The index of the selected database.
    #[inline]
    pub fn selected_index(&self) -> usize {
        self.index
    }

    /// Runs `operation` with database `db` selected.
    pub fn with_database<R>(&mut self, db: usize, operation: impl FnOnce(&mut Self) -> R) -> R {
        let previous_index = std::mem::replace(&mut self.index, db);
        let result = operation(self);
        self.index = previous_index;
        result
    }

    /// Caches the hash of an argument. Call it with `None` before the argument is freed or overwritten.
    #[inline]
    pub(crate) fn cache_key_hash(&mut self, key: Option<Key>) {
        let to_cached_hash = |key: Key| CachedHash {
            address: key.bytes.as_ptr().addr(),
            len: key.bytes.len(),
            hash: key.hash,
        };
        self.cached_hash = key.map(to_cached_hash).unwrap_or_default();
    }

    #[inline]
    pub(crate) fn hash_key<'k>(&self, bytes: &'k [u8]) -> Key<'k> {
        match self.find_cached_key(bytes) {
            Some(key) => key,
            None => self.keyspace.hash_key(bytes),
        }
    }

    /// Returns `bytes` with its hash, if that is cached.
    #[inline(always)]
    pub(crate) fn find_cached_key<'k>(&self, bytes: &'k [u8]) -> Option<Key<'k>> {
        let CachedHash { address, len, hash } = self.cached_hash;
        (address == bytes.as_ptr().addr() && len == bytes.len()).then_some(Key { bytes, hash })
    }

    /// Whether `key` is missing, or has a value that takes only microseconds to traverse. It has no side effects.
    #[inline]
    pub(crate) fn is_value_small(&self, key: &[u8]) -> bool {
        /// A list of this many chunks has at most 128 KiB by default.
        const MAX_ALLOCATION_COUNT: usize = 16;
        let found = self.keyspace.find_with_hint(self.index, self.hash_key(key), self.hint);
        found
            .and_then(|(_, entry)| entry.large_value())
            .is_none_or(|value| value.drop_cost() <= MAX_ALLOCATION_COUNT)
    }

    /// Finds a key that has not expired, and removes one that has.
    #[inline(always)]
    fn find(&mut self, key: Key) -> Option<EntryHandle> {
        self.pending_writes.depend_on_key(key.hash);
        let (handle, entry) = self.keyspace.find_with_hint(self.index, key, self.hint)?;
        (entry.earliest_deadline() >= self.expiry_now || self.expire_and_check_live(key)).then_some(handle)
    }

    /// Like [`Db::find`], and counts as a write to the key for eviction.
    #[inline(always)]
    fn find_and_touch(&mut self, key: Key) -> Option<EntryHandle> {
        self.find_and_record_access(key, AccessKind::Write)
    }

    #[inline(always)]
    fn find_and_record_access(&mut self, key: Key, kind: AccessKind) -> Option<EntryHandle> {
        self.pending_writes.depend_on_key(key.hash);
        let (handle, entry) = self.keyspace.find_with_hint(self.index, key, self.hint)?;
        let access = entry.access();
        if entry.earliest_deadline() < self.expiry_now && !self.expire_and_check_live(key) {
            return None;
        }
        if let Some(access) = self.access_tracker.record_access(kind, access, self.now) {
            self.keyspace.set_access(handle, access);
        }
        Some(handle)
    }

    #[inline(always)]
    fn count_lookup(&mut self, key: &[u8], handle: Option<EntryHandle>) -> Option<&Entry> {
        let Some(handle) = handle else {
            self.stats.misses += 1;
            self.notify_event(key, KeyspaceEvent::MISS);
            return None;
        };
        self.stats.hits += 1;
        Some(self.keyspace.get_at(handle))
    }

    /// Reads a key of any type. It counts as a hit or miss, and as a use for eviction.
    #[inline(always)]
    pub fn lookup(&mut self, key: &[u8]) -> Option<&Entry> {
        let handle = self.find_and_record_access(self.hash_key(key), AccessKind::Read);
        self.count_lookup(key, handle)
    }

    /// Reads a key's metadata. It counts as a hit or miss, but not as a use for eviction.
    #[inline]
    pub fn lookup_metadata(&mut self, key: &[u8]) -> Option<&Entry> {
        let handle = self.find(self.hash_key(key));
        self.count_lookup(key, handle)
    }

    /// Reads a key before a write. It counts as neither a hit nor a miss.
    #[inline]
    pub fn lookup_for_write(&mut self, key: &[u8]) -> Option<&Entry> {
        self.find_and_touch(self.hash_key(key)).map(|handle| self.keyspace.get_at(handle))
    }

    /// [`Db::lookup`] for one type.
    #[inline(always)]
    pub fn read<T: ValueType>(&mut self, key: &[u8]) -> Result<Option<&T>> {
        self.lookup(key).map(cast_entry).transpose()
    }

    /// [`Db::lookup_for_write`] for one type.
    #[inline]
    pub fn read_for_write<T: ValueType>(&mut self, key: &[u8]) -> Result<Option<&T>> {
        self.lookup_for_write(key).map(cast_entry).transpose()
    }

    /// Reads a key without side effects, so that several values can be borrowed at once. Call [`Db::lookup`]
    /// on each key first.
    #[inline]
    pub fn peek_entry(&self, key: &[u8]) -> Option<&Entry> {
        let key = self.hash_key(key);
        self.pending_writes.depend_on_key(key.hash);
        self.keyspace.find(self.index, key).map(|(_, entry)| entry).filter(|entry| self.is_live(entry))
    }

    /// [`Db::read`] for several keys at once.
    pub fn read_all<T: ValueType>(&mut self, keys: Args) -> Result<Vec<Option<&T>>> {
        keys.iter().try_for_each(|key| self.read::<T>(key).map(drop))?;
        keys.iter().map(|key| self.peek_entry(key).map(cast_entry).transpose()).collect()
    }

    /// Modifies the value of `key` if it exists. `edit` returns a result and a [`Change`]. If `edit` fails,
    /// it must leave the value unchanged. A collection that becomes empty is removed.
    #[inline]
    pub fn update<T: ValueType, R>(
        &mut self,
        key: &[u8],
        edit: impl FnOnce(&mut T) -> Result<(R, Change)>,
    ) -> Result<Option<R>> {
        let key = self.hash_key(key);
        self.find_and_touch(key).map(|handle| self.edit_entry(handle, key, edit)).transpose()
    }

    /// Like [`Db::update`], but a missing key starts out empty. It is stored if `edit` changes it.
    #[inline]
    pub fn upsert<T: ValueType, R>(
        &mut self,
        key: &[u8],
        edit: impl FnOnce(&mut T) -> Result<(R, Change)>,
    ) -> Result<R> {
        let key = self.hash_key(key);
        if let Some(handle) = self.find_and_touch(key) {
            return self.edit_entry(handle, key, edit);
        }
        let mut value = T::empty(key.bytes);
        let (result, change) = edit(&mut value)?;
        if change.is_modified() && !value.should_delete_key() {
            self.insert(key, value.into_entry());
            self.record_change(key, T::KIND, change);
        }
        Ok(result)
    }

    #[inline]
    fn edit_entry<T: ValueType, R>(
        &mut self,
        handle: EntryHandle,
        key: Key,
        edit: impl FnOnce(&mut T) -> Result<(R, Change)>,
    ) -> Result<R> {
        cast_entry::<T>(self.keyspace.get_at(handle))?;
        let (edit_result, is_removed) = self.keyspace.modify(handle, |entry| {
            let value = T::ref_cast_mut(entry);
            (edit(value), value.should_delete_key())
        });
        let (result, change) = edit_result?;
        self.record_change(key, T::KIND, change);
        if is_removed {
            self.lazy_free.free_entry(self.index, self.keyspace.remove(handle));
            self.notify_event(key.bytes, KeyspaceEvent::DEL);
        }
        Ok(result)
    }

    #[inline]
    fn insert(&mut self, key: Key, mut entry: Entry) -> EntryHandle {
        // A replica only hides an expired key, so remove it to avoid a duplicate.
        if self.expiry_policy == ExpiryPolicy::Hide
            && let Some((handle, _)) = self.keyspace.find(self.index, key)
        {
            self.lazy_free.free_entry(self.index, self.keyspace.remove(handle));
        }
        entry.set_access(self.access_tracker.get_initial_bits(self.now));
        self.notify_event(key.bytes, KeyspaceEvent::NEW);
        self.keyspace.insert_new(self.index, key.hash, entry)
    }

    /// Stores `entry`, whose key is `key`, replacing any existing value.
    pub fn put_entry(&mut self, key: &[u8], mut entry: Entry, event: KeyspaceEvent) {
        let key = self.hash_key(key);
        match self.find_and_touch(key) {
            Some(handle) => {
                let old_entry = self.keyspace.get_at(handle);
                self.journal.record_overwrite(self.index, key.bytes, old_entry.kind(), entry.kind());
                entry.inherit_eviction_state(old_entry);
                self.lazy_free.free_entry(
                    self.index,
                    self.keyspace.modify(handle, |old_entry| std::mem::replace(old_entry, entry)),
                );
            }
            None => _ = self.insert(key, entry),
        }
        self.signal_modified_hashed_key(key, event);
    }

    /// Stores `entry` as a newly created key, even if it replaces a value. [`Db::signal_modified_key`] must
    /// follow.
    pub(crate) fn put_as_new(&mut self, key: &[u8], entry: Entry) {
        let key = self.hash_key(key);
        if let Some(handle) = self.find(key) {
            let old_entry = self.keyspace.remove(handle);
            self.journal.record_overwrite(self.index, key.bytes, old_entry.kind(), entry.kind());
            self.lazy_free.free_entry(self.index, old_entry);
        }
        self.insert(key, entry);
    }

    /// Stores the result of a STORE command: an empty collection deletes the destination instead.
    pub fn store_result<T: ValueType>(&mut self, key: &[u8], value: T, event: &'static str) {
        if value.should_delete_key() {
            self.remove(key, KeyspaceEvent::DEL);
        } else {
            self.put_entry(key, value.into_entry(), KeyspaceEvent::for_kind(T::KIND, event));
        }
    }

    /// [`Db::put_entry`] for a string. It reuses the old entry's memory.
    #[inline]
    pub fn put_string(&mut self, key: &[u8], value: &[u8], expiry: Option<u64>) {
        let key = self.hash_key(key);
        let handle = self.find_and_touch(key);
        let shared_request = self.shared_request.as_ref();
        let create_entry = || match shared_request {
            Some(request) => Str::from_request(request, key.bytes, value, expiry).into_entry(),
            None => Str::new(key.bytes, value, expiry).into_entry(),
        };
        match handle {
            Some(handle) => self.keyspace.modify(handle, |entry| {
                self.journal.record_overwrite(self.index, key.bytes, entry.kind(), Kind::String);
                // A module may observe the old value.
                if entry.kind() == Kind::String
                    && entry.packed().is_some()
                    && shared_request.is_none()
                    && !self.journal.records_overwrites
                {
                    entry.set_expiry(expiry);
                    return Str::ref_cast_mut(entry).set(value);
                }
                let mut string = create_entry();
                string.inherit_eviction_state(entry);
                self.lazy_free.free_entry(self.index, std::mem::replace(entry, string));
            }),
            None => _ = self.insert(key, create_entry()),
        }
        self.signal_modified_hashed_key(key, KeyspaceEvent::for_kind(Kind::String, "set"));
    }

    /// Sets or clears the expiry of `key`. Returns whether the key exists.
    pub fn set_expiry(&mut self, key: &[u8], expiry: Option<u64>) -> bool {
        let key = self.hash_key(key);
        let Some(handle) = self.find(key) else { return false };
        self.keyspace.modify(handle, |entry| entry.set_expiry(expiry));
        self.signal_modified_hashed_key(
            key,
            KeyspaceEvent::generic(if expiry.is_some() { "expire" } else { "persist" }),
        );
        true
    }

    /// Sets the LRU or LFU bits of `key`.
    pub fn set_access(&mut self, key: &[u8], access: u32) {
        if let Some((handle, _)) = self.keyspace.find(self.index, self.hash_key(key)) {
            self.keyspace.set_access(handle, access);
        }
    }

    /// Removes `key`. Returns whether it existed.
    #[inline]
    pub fn remove(&mut self, key: &[u8], event: KeyspaceEvent) -> bool {
        let key = self.hash_key(key);
        let Some(handle) = self.find(key) else { return false };
        self.lazy_free.free_entry(self.index, self.keyspace.remove(handle));
        self.signal_modified_hashed_key(key, event);
        true
    }

    /// Removes an expired or evicted key, and replicates that regardless of the running command.
    fn remove_and_propagate(&mut self, handle: EntryHandle, event: KeyspaceEvent) {
        let entry = self.keyspace.remove(handle);
        self.record_key_write(self.keyspace.hash_key(entry.key()).hash);
        self.journal.record_event(self.index, entry.key(), Some(event), true);
        let command =
            if event == KeyspaceEvent::EVICTED { self.eviction_command } else { self.expiry_command };
        self.stream.append_effect(self.index, [command, entry.key()]);
        self.lazy_free.free_entry(self.index, entry);
    }

    /// Counts one change to `key`, and notifies its observers.
    pub(crate) fn signal_modified_key(&mut self, key: &[u8], event: KeyspaceEvent) {
        self.signal_modified_hashed_key(self.hash_key(key), event);
    }

    #[inline]
    fn signal_modified_hashed_key(&mut self, key: Key, event: KeyspaceEvent) {
        self.count_key_changes(key, 1);
        self.journal.record_event(self.index, key.bytes, Some(event), true);
    }

    #[inline]
    fn record_change(&mut self, key: Key, kind: Kind, change: Change) {
        if change.is_modified() {
            self.count_key_changes(key, change.change_count);
            self.journal.record_change(self.index, key.bytes, kind, change);
        }
    }

    #[inline]
    fn count_key_changes(&mut self, key: Key, change_count: usize) {
        self.change_count += change_count as u64;
        self.record_key_write(key.hash);
        self.replicate_request();
    }

    /// Emits a keyspace event without counting a change.
    #[inline]
    pub fn notify_event(&mut self, key: &[u8], event: KeyspaceEvent) {
        self.journal.record_event(self.index, key, Some(event), false);
    }

    /// Counts changes that belong to no single key, and replicates the request.
    pub fn count_changes(&mut self, change_count: usize) {
        self.change_count += change_count as u64;
        self.record_global_write();
        self.replicate_request();
    }

    /// Replicates the request verbatim, which is the default after any change.
    #[inline]
    pub fn replicate_request(&mut self) {
        self.stream.propagation = self.stream.propagation.max(Propagation::Verbatim);
    }

    /// Replicates `args` instead of the request. Call it after the change, once for each effect.
    #[inline]
    pub fn replicate<W: AsRef<[u8]>>(&mut self, args: impl IntoIterator<Item = W, IntoIter: Clone>) {
        self.replicate_effects_only();
        if !self.stream.is_suppressed {
            self.stream.append_effect(self.index, args);
        }
    }

    /// Excludes the request from the stream, even if [`Db::replicate`] is not called.
    #[inline]
    pub fn replicate_effects_only(&mut self) {
        self.stream.propagation = Propagation::Replaced;
    }

    /// Whether the stream is being recorded. If not, a handler need not compute its effects.
    #[inline]
    pub fn is_replicating(&self) -> bool {
        self.stream.is_recording
    }
}
