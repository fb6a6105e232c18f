//! One numbered database: its tables, and the queries that span them.
//!
//! In cluster mode the keys of some slots are hidden. They are stored and saved, but the methods that count,
//! list or choose keys for clients omit them.

use kvd_slots::{SLOT_COUNT, Slot};

use super::key_stats::KeyStats;
use super::layout::extract_slot;
use super::slot_tables::SlotTables;
use super::snapshot::PendingWalk;
use crate::{Entry, Key, KeyCounts, Kind, Prng, Table};

/// A table's index is its slot, or 0 if it is the only one.
#[derive(Debug)]
pub(super) enum Tables {
    Single(Table),
    Slotted(SlotTables),
}

impl Tables {
    #[inline(always)]
    pub fn get(&self, index: Slot) -> Option<&Table> {
        match self {
            Self::Single(table) => Some(table),
            Self::Slotted(slots) => slots.get(index),
        }
    }

    #[inline(always)]
    pub fn get_mut(&mut self, index: Slot) -> Option<&mut Table> {
        match self {
            Self::Single(table) => Some(table),
            Self::Slotted(slots) => slots.get_mut(index),
        }
    }

    /// Returns the table for the key with `hash`, unless it has not been allocated.
    #[inline(always)]
    pub fn find(&self, hash: u64) -> Option<&Table> {
        self.get(extract_slot(hash))
    }

    /// Returns the table that holds the key with `hash`.
    #[inline(always)]
    pub fn get_existing_mut(&mut self, hash: u64) -> &mut Table {
        self.get_mut(extract_slot(hash)).expect("an EntryHandle refers to an existing table")
    }

    /// Yields the tables that have keys, with their indexes, from `first_index` on.
    pub fn iter_from(&self, first_index: usize) -> impl Iterator<Item = (Slot, &Table)> + Clone {
        let single_table =
            if let (Self::Single(table), 0) = (self, first_index) { Some(table) } else { None };
        let slot_tables = self.as_slotted().into_iter().flat_map(move |slots| slots.iter_from(first_index));
        (single_table.map(|table| (0, table)).into_iter())
            .chain(slot_tables.map(|(slot, slot_table)| (slot, &slot_table.table)))
            .filter(|(_, table)| !table.is_empty())
    }

    /// Returns the first index from `first_index` on whose table has keys.
    pub fn find_index(&self, first_index: usize) -> Option<Slot> {
        self.iter_from(first_index).next().map(|(index, _)| index)
    }

    #[inline]
    pub fn as_slotted(&self) -> Option<&SlotTables> {
        if let Self::Slotted(slots) = self { Some(slots) } else { None }
    }
}

/// One numbered database.
#[derive(Debug)]
pub struct Database {
    pub(super) tables: Tables,
    /// The keys with [`Entry::is_no_evict`], without their values.
    pub(super) no_evict_keys: Option<Table>,
    pub(super) key_stats: KeyStats,
    /// Set until a running snapshot has finished walking its tables.
    pub(super) pending_walk: Option<PendingWalk>,
    /// The snapshot bit of the entries that a snapshot has saved or does not need.
    pub(super) saved_bit: bool,
}

impl Database {
    pub(super) fn new(tables: Tables) -> Self {
        let key_stats = KeyStats::default();
        Self { tables, no_evict_keys: None, key_stats, pending_walk: None, saved_bit: false }
    }

    /// Replaces it with an empty database that has the same layout and hidden slots, and returns it.
    pub(super) fn take(&mut self) -> Self {
        let tables = match &self.tables {
            Tables::Single(_) => Tables::Single(Table::default()),
            Tables::Slotted(slots) => Tables::Slotted(SlotTables::new(slots.hidden_slots.clone())),
        };
        std::mem::replace(self, Self::new(tables))
    }

    pub(super) fn into_tables(self) -> Vec<Table> {
        match self.tables {
            Tables::Single(table) => std::iter::once(table).chain(self.no_evict_keys).collect(),
            Tables::Slotted(slots) => slots.into_tables().chain(self.no_evict_keys).collect(),
        }
    }

    /// The number of keys, including hidden keys and expired keys that have not been removed yet.
    pub fn key_count(&self) -> usize {
        match &self.tables {
            Tables::Single(table) => table.len(),
            Tables::Slotted(slots) => slots.key_count,
        }
    }

    /// Counts the keys that are not hidden, in constant time.
    #[inline]
    pub fn count_visible_keys(&self) -> KeyCounts {
        match &self.tables {
            Tables::Single(table) => KeyCounts {
                total: table.len(),
                expiring: self.key_stats.expiring_key_count,
                no_evict: self.no_evict_keys().map_or(0, Table::len),
            },
            Tables::Slotted(slots) => slots.visible_counts,
        }
    }

    /// Whether the keys of `slot` are hidden.
    pub fn is_hidden(&self, slot: Slot) -> bool {
        self.tables.as_slotted().is_some_and(|slots| slots.hidden_slots.contains(slot))
    }

    /// Returns the table of `slot`, even if it is hidden. There is none without cluster mode.
    pub fn get_slot_table(&self, slot: Slot) -> Option<&Table> {
        self.tables.as_slotted()?.get(slot)
    }

    /// Yields each slot that has keys, even if it is hidden.
    pub fn iter_slots(&self) -> impl Iterator<Item = Slot> {
        self.tables.iter_from(0).map(|(slot, _)| slot).filter(|_| self.tables.as_slotted().is_some())
    }

    /// Yields all keys, including hidden keys.
    pub fn iter(&self) -> impl Iterator<Item = &Entry> {
        self.tables.iter_from(0).flat_map(|(_, table)| table.iter())
    }

    /// Yields the tables of the visible keys. In cluster mode, `only_slot` restricts them to one slot.
    pub fn iter_visible_tables(&self, only_slot: Option<Slot>) -> impl Iterator<Item = &Table> {
        let only_slot = only_slot.filter(|_| self.tables.as_slotted().is_some());
        (self.tables.iter_from(only_slot.map_or(0, usize::from)))
            .take_while(move |&(slot, _)| only_slot.is_none_or(|only_slot| slot == only_slot))
            .filter(|&(slot, _)| !self.is_hidden(slot))
            .map(|(_, table)| table)
    }

    /// [`Table::scan`] over the visible keys. In cluster mode it visits only the slots of `slot_range`, and the
    /// lowest 14 bits of the cursor are a slot.
    #[inline]
    pub fn scan<'a>(
        &'a self,
        cursor: u64,
        slot_range: &kvd_slots::SlotRange,
        visit: impl FnMut(&'a Entry),
    ) -> u64 {
        let slots = match &self.tables {
            Tables::Single(table) => return table.scan(cursor, visit),
            Tables::Slotted(slots) => slots,
        };
        let find_slot = |first_slot: usize| {
            let slot = slots.find_visible_slot(first_slot.max((*slot_range.start()).into()));
            slot.filter(|slot| slot_range.contains(slot))
        };
        let cursor_slot = cursor as usize % SLOT_COUNT;
        let Some(slot) = find_slot(cursor_slot) else { return 0 };
        let table_cursor = if usize::from(slot) == cursor_slot { cursor / SLOT_COUNT as u64 } else { 0 };
        match slots.get(slot).map_or(0, |table| table.scan(table_cursor, visit)) {
            0 => find_slot(usize::from(slot) + 1).map_or(0, u64::from),
            table_cursor => table_cursor * SLOT_COUNT as u64 + u64::from(slot),
        }
    }

    /// Returns a uniformly random visible key.
    pub fn choose_random(&self, rng: &mut Prng) -> Option<&Entry> {
        let index =
            self.tables.as_slotted().map_or(Some(0), |slots| slots.choose_slot(rng, |counts| counts.total));
        self.tables.get(index?)?.choose_random(rng)
    }

    /// Heap bytes, without the entries.
    pub fn overhead_bytes(&self) -> usize {
        match &self.tables {
            Tables::Single(table) => table.overhead_bytes(),
            Tables::Slotted(slots) => {
                let tables = slots.iter_from(0).map(|(_, slot_table)| &slot_table.table);
                slots.overhead_bytes() + tables.map(Table::overhead_bytes).sum::<usize>()
            }
        }
    }

    /// The keys that are exempt from eviction, without their values or expiries. It includes hidden keys.
    pub fn no_evict_keys(&self) -> Option<&Table> {
        self.no_evict_keys.as_ref()
    }

    /// Adds `key` to the index, or removes it. It must not be in that state yet.
    #[cold]
    pub(super) fn index_no_evict_key(&mut self, key: &[u8], is_no_evict: bool) {
        let index = self.no_evict_keys.get_or_insert_default();
        if is_no_evict {
            index.insert_new(Key::new(key).hash, Entry::new(Kind::String, key, &[]));
        } else {
            index.remove(Key::new(key));
        }
    }

    /// The number of keys with an expiry, including hidden keys.
    pub fn expiring_key_count(&self) -> usize {
        self.key_stats.expiring_key_count
    }

    /// Whether any key of type `kind` has an element with an expiry.
    #[inline]
    pub fn has_expiring_elements(&self, kind: Kind) -> bool {
        self.key_stats.element_expiry_key_counts[kind as usize] > 0
    }

    fn compute_visible_stats(&self) -> KeyStats {
        let mut key_stats = self.key_stats.clone();
        let slots = self.tables.as_slotted().filter(|slots| slots.key_count > slots.visible_counts.total);
        for (slot, slot_table) in slots.into_iter().flat_map(|slots| slots.iter_from(0)) {
            if let Some(stats) = slot_table.stats.as_ref().filter(|_| self.is_hidden(slot)) {
                key_stats.subtract(&stats.key_stats);
            }
        }
        key_stats
    }

    /// The number of visible hashes and sets with at least one element that has an expiry.
    pub fn element_expiry_key_count(&self) -> usize {
        let key_counts = self.compute_visible_stats().element_expiry_key_counts;
        key_counts[Kind::Hash as usize] + key_counts[Kind::Set as usize]
    }

    /// The mean TTL of the visible keys with an expiry, in milliseconds.
    pub fn average_ttl(&self, now: u64) -> u64 {
        let KeyStats { expiry_sum, expiring_key_count, .. } = self.compute_visible_stats();
        (expiry_sum.checked_div(expiring_key_count as u128).unwrap_or(0) as u64).saturating_sub(now)
    }
}
