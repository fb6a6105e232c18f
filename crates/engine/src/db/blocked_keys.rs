//! The queue of blocked clients for each key.

use std::collections::{BTreeMap, VecDeque};

use kvd_resp::Args;
use kvd_storage::Kind;

use super::key_map::KeyMap;
use crate::{ClientId, FastMap};

/// What a blocking command waits for.
#[derive(Debug, Clone, Copy)]
pub(crate) struct BlockOptions {
    /// The request runs again when one of its keys holds a value of this type.
    pub kind: Kind,
    /// It also runs again when a key is deleted or changes type.
    pub unblocks_on_delete: bool,
    /// In Unix milliseconds. At that time the reply is a null array.
    pub deadline: Option<u64>,
}

/// A position in the queue of one key.
pub(crate) struct Waiter {
    pub client: ClientId,
    pub sequence_number: u64,
    /// Whether any client in the queue has [`BlockOptions::unblocks_on_delete`].
    pub queue_unblocks_on_delete: bool,
}

#[derive(Default)]
struct WaitQueue {
    clients_by_sequence: BTreeMap<u64, ClientId>,
    unblock_on_delete_count: usize,
    /// The key is in `ready_keys`.
    is_ready: bool,
    wakes_modules: bool,
}

/// A key with waiters that has changed.
pub(crate) struct ReadyKey {
    pub db: usize,
    pub key: Vec<u8>,
    /// It was created, replaced or signalled. As in Redis, other changes do not wake modules.
    pub wakes_modules: bool,
}

#[derive(Default)]
pub(crate) struct BlockedKeys {
    queues: KeyMap<WaitQueue>,
    /// The database and key of each queue whose key has changed.
    ready_keys: VecDeque<(usize, Vec<u8>)>,
    last_sequence_number: u64,
    /// For each database and key, the time on the expiry clock at which to retry its waiters.
    retry_times: FastMap<(usize, Vec<u8>), u64>,
}

impl BlockedKeys {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.queues.is_empty()
    }

    /// Returns the number of keys with waiters, and how many of them have a waiter that a deletion unblocks.
    pub fn count_keys(&self) -> (usize, usize) {
        (self.queues.len(), self.queues.values().filter(|queue| queue.unblock_on_delete_count > 0).count())
    }

    /// Appends `client` to the queue of each of `keys`, and returns its sequence number.
    pub fn add_waiter(&mut self, db: usize, keys: Args, client: ClientId, options: BlockOptions) -> u64 {
        self.last_sequence_number += 1;
        for key in keys.iter() {
            let queue = self.queues.get_or_default(db, key);
            if queue.clients_by_sequence.insert(self.last_sequence_number, client).is_none() {
                queue.unblock_on_delete_count += usize::from(options.unblocks_on_delete);
            }
        }
        self.last_sequence_number
    }

    /// Undoes [`BlockedKeys::add_waiter`].
    pub fn remove_waiter(&mut self, db: usize, keys: Args, sequence_number: u64, options: BlockOptions) {
        for key in keys.iter() {
            self.queues.retain_key(db, key, |queue| {
                if queue.clients_by_sequence.remove(&sequence_number).is_some() {
                    queue.unblock_on_delete_count -= usize::from(options.unblocks_on_delete);
                }
                !queue.clients_by_sequence.is_empty()
            });
        }
    }

    /// Returns the first waiter on `key` whose sequence number is at least `min_sequence_number`.
    pub fn find_waiter(&self, db: usize, key: &[u8], min_sequence_number: u64) -> Option<Waiter> {
        let queue = self.queues.get(db, key)?;
        let (&sequence_number, &client) = queue.clients_by_sequence.range(min_sequence_number..).next()?;
        Some(Waiter { client, sequence_number, queue_unblocks_on_delete: queue.unblock_on_delete_count > 0 })
    }

    /// Schedules the waiters on `key` to be retried after the running command.
    pub fn signal_key_ready(&mut self, db: usize, key: &[u8]) {
        self.signal_key_change(db, key, true);
    }

    /// Like [`BlockedKeys::signal_key_ready`], with the value of [`ReadyKey::wakes_modules`].
    pub fn signal_key_change(&mut self, db: usize, key: &[u8], wakes_modules: bool) {
        let Some(queue) = self.queues.get_mut(db, key) else { return };
        queue.wakes_modules |= wakes_modules;
        if !std::mem::replace(&mut queue.is_ready, true) {
            self.ready_keys.push_back((db, key.to_vec()));
        }
    }

    /// Schedules the waiters on `key` to be retried at `time` or earlier, even if the key does not change.
    pub fn schedule_retry(&mut self, db: usize, key: &[u8], time: u64) {
        let retry_time = self.retry_times.entry((db, key.to_vec())).or_insert(time);
        *retry_time = time.min(*retry_time);
    }

    /// Signals the keys whose retry is due at `now`, and cancels the retries of the keys without waiters.
    pub fn signal_due_retries(&mut self, now: u64) {
        let finished_retries = self
            .retry_times
            .extract_if(|(db, key), time| *time <= now || self.queues.get(*db, key).is_none());
        for ((db, key), _) in Vec::from_iter(finished_retries) {
            self.signal_key_ready(db, &key);
        }
    }

    pub(super) fn signal_database_ready(&mut self, db: usize) {
        let keys: Vec<Vec<u8>> = self.queues.iter_database(db).map(|(key, _)| key.to_vec()).collect();
        keys.iter().for_each(|key| self.signal_key_ready(db, key));
    }

    #[inline]
    pub fn has_ready_keys(&self) -> bool {
        !self.ready_keys.is_empty()
    }

    /// Removes and returns the database and key that were signalled first.
    pub fn pop_ready_key(&mut self) -> Option<ReadyKey> {
        let (db, key) = self.ready_keys.pop_front()?;
        let wakes_modules = self.queues.get_mut(db, &key).is_some_and(|queue| {
            queue.is_ready = false;
            std::mem::take(&mut queue.wakes_modules)
        });
        Some(ReadyKey { db, key, wakes_modules })
    }
}
