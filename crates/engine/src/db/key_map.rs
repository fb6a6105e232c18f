//! A map for state that is attached to some keys.

use crate::FastMap;

/// A map from a database index and a key to `V`.
pub(super) struct KeyMap<V> {
    databases: Vec<FastMap<Vec<u8>, V>>,
    len: usize,
}

impl<V> Default for KeyMap<V> {
    fn default() -> Self {
        Self { databases: Vec::new(), len: 0 }
    }
}

impl<V: Default> KeyMap<V> {
    pub fn len(&self) -> usize {
        self.len
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    #[inline]
    pub fn get(&self, db: usize, key: &[u8]) -> Option<&V> {
        self.databases.get(db)?.get(key)
    }

    #[inline]
    pub fn get_mut(&mut self, db: usize, key: &[u8]) -> Option<&mut V> {
        self.databases.get_mut(db)?.get_mut(key)
    }

    pub fn get_or_default(&mut self, db: usize, key: &[u8]) -> &mut V {
        if db >= self.databases.len() {
            self.databases.resize_with(db + 1, FastMap::default);
        }
        self.databases[db].entry(key.to_vec()).or_insert_with(|| {
            self.len += 1;
            V::default()
        })
    }

    /// Lets `should_keep` modify the value of `key`, and removes the value if it returns false.
    pub fn retain_key(&mut self, db: usize, key: &[u8], should_keep: impl FnOnce(&mut V) -> bool) {
        if self.get_mut(db, key).is_some_and(|value| !should_keep(value)) {
            self.databases[db].remove(key);
            self.len -= 1;
        }
    }

    pub fn iter_database(&self, db: usize) -> impl Iterator<Item = (&[u8], &V)> {
        self.databases.get(db).into_iter().flatten().map(|(key, value)| (key.as_slice(), value))
    }

    pub fn values(&self) -> impl Iterator<Item = &V> {
        self.databases.iter().flat_map(FastMap::values)
    }
}
