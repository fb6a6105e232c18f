//! The tables of one database in cluster mode: one for each slot that has had a key.

use std::sync::Arc;

use kvd_slots::{SLOT_COUNT, Slot, SlotBitmap};
use rand::RngExt;

use super::key_stats::KeyStats;
use super::layout::extract_slot;
use crate::memory::prefetch;
use crate::{Entry, KeyCounts, Position, Prng, Table};

/// Keys are also counted for each group of this many slots, so that a weighted choice reads few tables.
const GROUP_LEN: usize = 32;

/// A step of an expiry sweep continues with the next table until it has visited about this many entries.
const SWEEP_ENTRY_COUNT: usize = 1024;

/// [`SlotTables::common_capacity`] is updated at each multiple of this key count.
const CAPACITY_UPDATE_INTERVAL: usize = 1024;

#[derive(Debug, Default)]
pub(super) struct SlotStats {
    pub key_stats: KeyStats,
    pub no_evict_count: usize,
}

#[derive(Debug, Default)]
pub(super) struct SlotTable {
    pub table: Table,
    /// Allocated by the first key that it counts. It lets a slot be deleted without visiting its keys.
    pub stats: Option<Box<SlotStats>>,
}

impl SlotTable {
    fn count_keys(&self) -> KeyCounts {
        let stats = self.stats.as_deref();
        KeyCounts {
            total: self.table.len(),
            expiring: stats.map_or(0, |stats| stats.key_stats.expiring_key_count),
            no_evict: stats.map_or(0, |stats| stats.no_evict_count),
        }
    }
}

#[derive(Debug, Default)]
pub(super) struct SlotTables {
    /// By slot. It is empty until the first insert, as is `group_counts`.
    slots: Vec<Option<SlotTable>>,
    /// The visible keys of each group.
    group_counts: Vec<KeyCounts>,
    pub visible_counts: KeyCounts,
    /// Includes the hidden keys.
    pub key_count: usize,
    pub hidden_slots: Arc<SlotBitmap>,
    table_count: usize,
    /// The mean length of the tables plus one standard deviation. Tables near the mean grow to it together. If each
    /// grew when it was full, the last ones would keep every page of the allocator's previous size class in use.
    common_capacity: usize,
}

impl SlotTables {
    pub fn new(hidden_slots: Arc<SlotBitmap>) -> Self {
        Self { hidden_slots, ..Self::default() }
    }

    #[inline(always)]
    pub fn get(&self, slot: Slot) -> Option<&Table> {
        Some(&self.slots.get(usize::from(slot))?.as_ref()?.table)
    }

    #[inline(always)]
    pub fn get_mut(&mut self, slot: Slot) -> Option<&mut Table> {
        Some(&mut self.slots.get_mut(usize::from(slot))?.as_mut()?.table)
    }

    /// Loads the header of a slot's table into the CPU cache.
    #[inline]
    pub fn prefetch_table(&self, slot: Slot) {
        let start = self.slots.as_ptr().wrapping_add(slot.into());
        prefetch(start);
        prefetch(start.wrapping_byte_add(64));
        prefetch(start.wrapping_add(1).wrapping_byte_sub(1));
    }

    /// Yields the slots from `first_slot` on that have a table, which may be empty.
    pub fn iter_from(&self, first_slot: usize) -> impl Iterator<Item = (Slot, &SlotTable)> + Clone {
        let slots = self.slots.iter().enumerate().skip(first_slot);
        slots.filter_map(|(slot, slot_table)| Some((slot as Slot, slot_table.as_ref()?)))
    }

    /// Returns the first slot from `first_slot` on that has visible keys.
    pub fn find_visible_slot(&self, first_slot: usize) -> Option<Slot> {
        let groups = self.group_counts.iter().enumerate().skip(first_slot / GROUP_LEN);
        groups
            .filter(|(_, counts)| counts.total > 0)
            .flat_map(|(group, _)| first_slot.max(group * GROUP_LEN)..(group + 1) * GROUP_LEN)
            .map(|slot| slot as Slot)
            .find(|&slot| self.count_visible_keys(slot).total > 0)
    }

    fn count_visible_keys(&self, slot: Slot) -> KeyCounts {
        let slot_table = self.slots[usize::from(slot)].as_ref().filter(|_| !self.hidden_slots.contains(slot));
        slot_table.map(SlotTable::count_keys).unwrap_or_default()
    }

    /// Returns a random visible slot, with a probability in proportion to the `get_weight` of its keys.
    pub fn choose_slot(&self, rng: &mut Prng, get_weight: impl Fn(KeyCounts) -> usize) -> Option<Slot> {
        let total_weight = Some(get_weight(self.visible_counts)).filter(|&weight| weight > 0)?;
        let mut offset = rng.random_range(0..total_weight);
        let mut contains_offset =
            |counts| offset.checked_sub(get_weight(counts)).map(|remainder| offset = remainder).is_none();
        let first_slot = self.group_counts.iter().position(|&counts| contains_offset(counts))? * GROUP_LEN;
        let mut slots = (first_slot..first_slot + GROUP_LEN).map(|slot| slot as Slot);
        slots.find(|&slot| contains_offset(self.count_visible_keys(slot)))
    }

    #[inline(never)]
    pub fn insert_new(&mut self, hash: u64, entry: Entry) -> Position {
        debug_assert_eq!(extract_slot(hash), kvd_slots::compute_slot(entry.key()));
        if self.slots.is_empty() {
            self.slots.resize_with(SLOT_COUNT, || None);
            self.group_counts.resize(SLOT_COUNT / GROUP_LEN, KeyCounts::default());
        }
        let slot_table = self.slots[usize::from(extract_slot(hash))].get_or_insert_with(|| {
            self.table_count += 1;
            SlotTable::default()
        });
        if self.key_count.is_multiple_of(CAPACITY_UPDATE_INTERVAL) {
            let mean_len = self.key_count / self.table_count;
            self.common_capacity = mean_len + mean_len.isqrt();
        }
        slot_table.table.grow_early(self.common_capacity);
        let position = slot_table.table.insert_new(hash, entry);
        self.count_key(position, 1);
        position
    }

    /// Counts the key at `position` if `sign` is 1, and reverts that if it is -1.
    #[inline(never)]
    pub fn count_key(&mut self, position: Position, sign: isize) {
        self.key_count = self.key_count.wrapping_add_signed(sign);
        let counts = KeyCounts { total: 1, ..KeyCounts::default() };
        self.update_visible_counts(extract_slot(position.hash), counts, sign);
        self.update_stats(position, sign);
    }

    /// The part of [`SlotTables::count_key`] that depends on the entry's contents.
    #[inline(never)]
    pub fn update_stats(&mut self, position: Position, sign: isize) {
        let slot = extract_slot(position.hash);
        let SlotTable { table, stats } =
            self.slots[usize::from(slot)].as_mut().expect("a Position refers to an existing table");
        let entry = table.get_at(position);
        if KeyStats::is_counted(entry) {
            let counts = KeyCounts {
                total: 0,
                expiring: entry.expiry().is_some().into(),
                no_evict: entry.is_no_evict().into(),
            };
            let stats = stats.get_or_insert_default();
            stats.key_stats.update(entry, sign);
            stats.no_evict_count = stats.no_evict_count.wrapping_add_signed(counts.no_evict as isize * sign);
            self.update_visible_counts(slot, counts, sign);
        }
    }

    #[inline]
    fn update_visible_counts(&mut self, slot: Slot, counts: KeyCounts, sign: isize) {
        if !self.hidden_slots.contains(slot) {
            self.group_counts[usize::from(slot) / GROUP_LEN].update(counts, sign);
            self.visible_counts.update(counts, sign);
        }
    }

    pub fn set_hidden_slots(&mut self, hidden_slots: Arc<SlotBitmap>) {
        let old_slots = std::mem::replace(&mut self.hidden_slots, hidden_slots);
        for slot in 0..self.slots.len() as Slot {
            let is_hidden = self.hidden_slots.contains(slot);
            if is_hidden != old_slots.contains(slot)
                && let Some(slot_table) = &self.slots[usize::from(slot)]
            {
                let (counts, sign) = (slot_table.count_keys(), if is_hidden { -1 } else { 1 });
                self.group_counts[usize::from(slot) / GROUP_LEN].update(counts, sign);
                self.visible_counts.update(counts, sign);
            }
        }
    }

    pub fn remove(&mut self, slot: Slot) -> Option<SlotTable> {
        let slot_table = self.slots.get_mut(usize::from(slot))?.take()?;
        self.table_count -= 1;
        self.key_count -= slot_table.table.len();
        self.update_visible_counts(slot, slot_table.count_keys(), -1);
        Some(slot_table)
    }

    /// [`Table::sweep_expired`] over the tables of `swept_slots`.
    pub fn sweep_expired(
        &mut self,
        cursor: usize,
        now: u64,
        swept_slots: &SlotBitmap,
        mut on_expired: impl FnMut(&Entry),
    ) -> usize {
        let (mut slot, mut table_cursor) = (cursor % SLOT_COUNT, cursor / SLOT_COUNT);
        let mut visited_count = 0;
        while visited_count < SWEEP_ENTRY_COUNT && slot < self.slots.len() {
            table_cursor = match self.get_mut(slot as Slot) {
                Some(table) if table.earliest_deadline() < now && swept_slots.contains(slot as Slot) => {
                    visited_count += table.len();
                    table.sweep_expired(table_cursor, now, &mut on_expired)
                }
                _ => 0,
            };
            slot += usize::from(table_cursor == 0);
        }
        if slot < self.slots.len() { table_cursor * SLOT_COUNT + slot } else { 0 }
    }

    /// Heap bytes, without the tables' own.
    pub fn overhead_bytes(&self) -> usize {
        size_of_val(&self.slots[..]) + size_of_val(&self.group_counts[..])
    }

    pub fn into_tables(self) -> impl Iterator<Item = Table> {
        self.slots.into_iter().flatten().map(|slot_table| slot_table.table)
    }
}
