//! WATCH: the clients that watch each key.

use std::collections::BTreeSet;

use super::Db;
use super::key_map::KeyMap;
use crate::ClientId;
use crate::session::clients::estimate_indexed_name_bytes;

struct WatchedKey {
    db: usize,
    key: Vec<u8>,
    existed_at_watch: bool,
}

/// The keys that one client watches.
#[derive(Default)]
pub(crate) struct WatchedKeys {
    keys: Vec<WatchedKey>,
    estimated_bytes: usize,
    /// One of the keys was modified.
    pub is_dirty: bool,
}

impl WatchedKeys {
    pub fn len(&self) -> usize {
        self.keys.len()
    }

    pub fn estimate_bytes(&self) -> usize {
        self.estimated_bytes
    }

    pub fn iter_keys(&self) -> impl Iterator<Item = &[u8]> {
        self.keys.iter().map(|watched| watched.key.as_slice())
    }

    /// Whether a watched key was modified, or has expired without being removed.
    pub fn has_changed(&self, db: &mut Db) -> bool {
        if self.is_dirty {
            db.pending_writes.depend_on_all_keys();
            return true;
        }
        self.keys.iter().any(|watched| {
            db.with_database(watched.db, |db| db.peek_entry(&watched.key).is_none())
                && watched.existed_at_watch
        })
    }
}

#[derive(Default)]
pub(crate) struct Watchers(pub(super) KeyMap<BTreeSet<ClientId>>);

impl Watchers {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn key_count(&self) -> usize {
        self.0.len()
    }

    pub fn iter_watchers(&self, db: usize, key: &[u8]) -> impl Iterator<Item = ClientId> + use<'_> {
        self.0.get(db, key).into_iter().flatten().copied()
    }

    pub fn unwatch_all(&mut self, id: ClientId, watched: &mut WatchedKeys) {
        for WatchedKey { db, key, .. } in std::mem::take(watched).keys {
            self.0.retain_key(db, &key, |client_ids| {
                client_ids.remove(&id);
                !client_ids.is_empty()
            });
        }
    }
}

impl Db {
    /// Makes client `id` watch `key` in the selected database.
    pub(crate) fn watch_key(&mut self, id: ClientId, watched: &mut WatchedKeys, key: &[u8]) {
        if self.watchers.0.get_or_default(self.index, key).insert(id) {
            let existed_at_watch = self.peek_entry(key).is_some();
            watched.estimated_bytes += estimate_indexed_name_bytes(key);
            watched.keys.push(WatchedKey { db: self.index, key: key.to_vec(), existed_at_watch });
        }
    }
}
