//! A set of slots with constant-time lookups.

use crate::{SLOT_COUNT, Slot, SlotSet};

/// A [`SlotSet`] as one bit for each slot, for lookups on the path of a request.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct SlotBitmap([u64; SLOT_COUNT / 64]);

impl SlotBitmap {
    /// Whether it has `slot`.
    #[inline]
    pub fn contains(&self, slot: Slot) -> bool {
        self.0[usize::from(slot) % SLOT_COUNT / 64] >> (slot % 64) & 1 == 1
    }
}

impl Default for SlotBitmap {
    fn default() -> Self {
        Self([0; _])
    }
}

impl From<&SlotSet> for SlotBitmap {
    fn from(slots: &SlotSet) -> Self {
        let mut bitmap = Self::default();
        slots.iter().for_each(|slot| bitmap.0[usize::from(slot) / 64] |= 1 << (slot % 64));
        bitmap
    }
}
