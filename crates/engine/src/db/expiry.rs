//! Lazy and active expiry.

use kvd_storage::types::Stream;
use kvd_storage::types::packed::{self, Items};
use kvd_storage::{Entry, EntryHandle, Key, Kind};
use ref_cast::RefCast;

use super::{Db, KeyspaceEvent, TIME_SLICE_NANOS};
use crate::Clock;

/// How the running command treats an expired key.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum ExpiryPolicy {
    Remove,
    /// On a replica, whose master sends the DEL, and while writes are paused.
    Hide,
    /// For commands from the master, where the key had not expired when they ran.
    Keep,
}

/// Where active expiry continues.
#[derive(Clone, Copy, Default)]
pub(super) struct ExpiryCursor {
    db: usize,
    segment_cursor: usize,
}

impl Db {
    /// Whether `entry` is visible to the running command.
    #[inline]
    pub fn is_live(&self, entry: &Entry) -> bool {
        !entry.is_expired(self.expiry_now) || self.observe_expired()
    }

    /// Records that an expired key or field was found. Returns whether it stays visible.
    #[cold]
    fn observe_expired(&self) -> bool {
        self.pending_writes
            .has_hidden_expired
            .set(self.expiry_policy == ExpiryPolicy::Hide && self.pending_writes.has_members);
        self.expiry_policy == ExpiryPolicy::Keep
    }

    /// Whether `deadline` has passed, so that a key that is given it should be deleted instead.
    #[inline]
    pub fn has_passed(&self, deadline: i64) -> bool {
        deadline <= self.expiry_now as i64 && self.expiry_policy != ExpiryPolicy::Keep
    }

    /// [`Db::expire_entry`] for lookups. It finds the key again, because the caller's handle stays in
    /// registers only if it is passed to no call.
    #[cold]
    #[inline(never)]
    pub(super) fn expire_and_check_live(&mut self, key: Key) -> bool {
        let handle = self.keyspace.find(self.index, key).map(|(handle, _)| handle);
        handle.and_then(|handle| self.expire_entry(handle, key)).is_some()
    }

    /// Expires an entry, or its fields, that passed a deadline. Returns its handle if the key is still
    /// visible.
    #[cold]
    pub(super) fn expire_entry(&mut self, handle: EntryHandle, key: Key) -> Option<EntryHandle> {
        let entry = self.keyspace.get_at(handle);
        if entry.kind() == Kind::Stream && !entry.is_expired(self.expiry_now) {
            self.expire_idempotent_ids(handle);
            return Some(handle);
        }
        if self.observe_expired() || !self.keyspace.get_at(handle).is_expired(self.expiry_now) {
            return self.expire_elements_if_small(handle, key);
        }
        if self.expiry_policy == ExpiryPolicy::Remove {
            self.stats.expired_keys += 1;
            self.remove_and_propagate(handle, KeyspaceEvent::EXPIRED);
        }
        None
    }

    /// Removes an expired key that a command without keys has found, unless that must not be done now.
    pub(crate) fn remove_expired_key(&mut self, key: &[u8]) {
        let key = self.hash_key(key);
        if self.is_reclaimable(key) {
            self.find(key);
        }
    }

    /// Removes some expired idempotent IDs of a stream. Every server does so by itself, because a master
    /// replicates whether an entry is new.
    fn expire_idempotent_ids(&mut self, handle: EntryHandle) {
        let default_limits = self.encoding_limits.producer_limits;
        self.keyspace.modify(handle, |entry| {
            Stream::ref_cast_mut(entry).producers_mut(default_limits).remove_expired(self.expiry_now)
        });
    }

    /// Runs active expiry until the end of a pass, or of the time slice that began at `started_at`, in Unix
    /// nanoseconds. Returns whether another slice should follow soon.
    pub(crate) fn run_expiry_cycle(&mut self, clock: &dyn Clock, started_at: u64) -> bool {
        /// The weight of one cycle in the moving average, as in Redis.
        const CYCLE_WEIGHT: f64 = 0.05;
        let initial_count = self.stats.expired_keys;
        let has_more = self.run_expiry_slice(clock, started_at);
        let removed_count = (self.stats.expired_keys - initial_count) as usize;
        let stale_fraction = match removed_count + self.keys_to_expire.len() {
            0 => 0.0,
            stale_count => {
                let databases = self.keyspace.databases().iter();
                let expiring_count: usize =
                    databases.map(|database| database.count_visible_keys().expiring).sum();
                stale_count as f64 / (expiring_count + removed_count).max(stale_count) as f64
            }
        };
        self.stats.stale_fraction += (stale_fraction - self.stats.stale_fraction) * CYCLE_WEIGHT;
        has_more
    }

    fn run_expiry_slice(&mut self, clock: &dyn Clock, started_at: u64) -> bool {
        self.expiry_policy = ExpiryPolicy::Remove;
        let mut segment_count = 0;
        let mut expired_count = 0;
        while let Some(step_count) = self.run_expiry_step() {
            segment_count += 1;
            expired_count += step_count;
            if !self.keys_to_expire.is_empty() {
                return true;
            }
            if (step_count > 0 || segment_count % 4 == 0)
                && clock.unix_nanos().abs_diff(started_at) > TIME_SLICE_NANOS
            {
                // A segment has one to two thousand keys. If few of them have expired, the next tick is soon enough.
                return expired_count >= segment_count * 10;
            }
        }
        false
    }

    /// Removes the expired keys of the next segment that has any. Returns how many keys or fields had
    /// expired, or `None` at the end of a pass over all databases.
    fn run_expiry_step(&mut self) -> Option<usize> {
        if !self.collections_to_expire.is_empty() {
            return Some(self.run_element_expiry_step());
        }
        let ExpiryCursor { db, segment_cursor } = self.expiry_cursor;
        if db == self.keyspace.databases().len() {
            self.expiry_cursor = ExpiryCursor::default();
            return None;
        }
        let mut expired_keys = Vec::new();
        let segment_cursor = self.keyspace.sweep_expired(
            db,
            segment_cursor,
            self.expiry_now,
            self.reclaimable_slots.as_deref(),
            |entry| packed::push(&mut expired_keys, entry.key()),
        );
        self.expiry_cursor = ExpiryCursor { db: db + usize::from(segment_cursor == 0), segment_cursor };
        self.with_database(db, |db| {
            for key in Items::new(&expired_keys) {
                let key = db.keyspace.hash_key(key);
                match db.keyspace.find(db.index, key) {
                    Some((handle, entry)) if db.is_live(entry) && entry.kind() != Kind::Stream => {
                        // Registers its deadline again, in case the entry moves before its fields are
                        // processed.
                        db.keyspace.modify(handle, |_| ());
                        db.collections_to_expire.push((db.index, key.bytes.to_vec()));
                    }
                    Some((_, entry)) if db.has_module_observers() && entry.is_expired(db.expiry_now) => {
                        db.keys_to_expire.push((db.index, key.bytes.to_vec()))
                    }
                    Some((handle, _)) => _ = db.expire_entry(handle, key),
                    None => {}
                }
                db.end_removal_unit();
            }
        });
        Some(Items::new(&expired_keys).count())
    }
}
