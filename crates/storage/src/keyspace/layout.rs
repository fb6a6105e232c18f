//! How a database distributes its keys over tables.

use kvd_slots::{LAST_SLOT, Slot, compute_slot};

use crate::Key;

/// Where a hash carries its key's slot. A table uses only the bits above these and the lowest byte, so
/// everything that passes a hash along passes the slot too.
const SLOT_SHIFT: u32 = 12;

/// Whether a database has one table, or one for each hash slot.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum KeyLayout {
    /// One table. No slot is computed.
    #[default]
    Single,
    /// A table for each slot, in cluster mode.
    Slotted,
}

impl KeyLayout {
    /// Hashes `bytes` for a [`crate::Keyspace`] with this layout.
    #[inline(always)]
    pub fn hash_key(self, bytes: &[u8]) -> Key<'_> {
        let Key { hash, .. } = Key::new(bytes);
        Key { bytes, hash: if self == Self::Single { hash } else { embed_slot(hash, bytes) } }
    }
}

#[inline(never)]
fn embed_slot(hash: u64, key: &[u8]) -> u64 {
    hash & !(u64::from(LAST_SLOT) << SLOT_SHIFT) | u64::from(compute_slot(key)) << SLOT_SHIFT
}

#[inline(always)]
pub(super) fn extract_slot(hash: u64) -> Slot {
    (hash >> SLOT_SHIFT) as Slot & LAST_SLOT
}

impl Key<'_> {
    /// The slot of a key that [`KeyLayout::Slotted`] has hashed.
    #[inline]
    pub fn slot(self) -> Slot {
        extract_slot(self.hash)
    }
}
