//! Prefetches the keys of one command, and the elements of large collections.

use kvd_resp::Args;
use kvd_storage::types::bloom::Bloom;
use kvd_storage::{Key, Kind, LargeValue, SlotHint};
use ref_cast::RefCast;

use super::{Db, PREFETCH_WINDOW};

impl Db {
    #[inline]
    pub(crate) fn prefetch(&self, hashes: impl Iterator<Item = u64> + Clone) {
        hashes.clone().for_each(|hash| self.keyspace.prefetch_bucket(self.index, hash));
        hashes.for_each(|hash| _ = self.keyspace.prefetch_entry(self.index, hash));
    }

    /// Prefetches elements of large collections. Each item is the hash of a prefetched key and an element's
    /// name.
    #[inline(never)]
    pub(crate) fn prefetch_elements<'a>(&self, elements_by_key: impl Iterator<Item = (u64, &'a [u8])>) {
        let mut prefetched = Vec::new();
        // Consecutive requests often have the same key.
        let (mut last_key_hash, mut last_entry) = (0, None);
        for (key_hash, element) in elements_by_key {
            if std::mem::replace(&mut last_key_hash, key_hash) != key_hash {
                // Comparing the key is unnecessary for a prefetch.
                let table = self.keyspace.find_table(self.index, key_hash);
                last_entry = table.and_then(|table| table.find_by(key_hash, |_| true));
            }
            let Some((_, entry)) = last_entry else { continue };
            if entry.kind() == Kind::Bloom {
                Bloom::ref_cast(entry).prefetch_item(element);
            } else if let Some(elements) = entry.large_value().and_then(LargeValue::element_index) {
                let hash = Key::new(element).hash;
                elements.prefetch_bucket(hash);
                prefetched.reserve(PREFETCH_WINDOW.saturating_sub(prefetched.len()));
                prefetched.push((elements, hash));
            }
        }
        prefetched.into_iter().for_each(|(elements, hash)| elements.prefetch_entry(hash));
    }

    /// Calls `visit` with the index of every `step`th argument, after prefetching those keys.
    pub fn for_each_key(&mut self, args: Args, step: usize, mut visit: impl FnMut(&mut Self, usize)) {
        if args.len() <= step {
            return (0..args.len().min(1)).for_each(|key_index| visit(self, key_index));
        }
        let mut hashes = [0; PREFETCH_WINDOW];
        self.hint = SlotHint::NONE;
        for window_start in (0..args.len()).step_by(step * PREFETCH_WINDOW) {
            let indexes = (window_start..args.len()).step_by(step).take(PREFETCH_WINDOW);
            hashes
                .iter_mut()
                .zip(indexes.clone())
                .for_each(|(hash, index)| *hash = self.hash_key(&args[index]).hash);
            self.prefetch(hashes[..indexes.len()].iter().copied());
            for (key_index, hash) in indexes.zip(hashes) {
                self.cache_key_hash(Some(Key { bytes: &args[key_index], hash }));
                visit(self, key_index);
            }
        }
        self.cache_key_hash(None);
    }
}
