//! A large hash: a table of string entries, each with its own expiry. A large set uses one for its members
//! with an expiry.

use super::Field;
use crate::keyspace::frozen::FrozenValue;
use crate::types::packed::{self, Items};
use crate::types::{Str, ValueType};
use crate::{CompactionStats, ElementIndex, Entry, Key, LargeValue, NEVER, PartCursor, Position, Table};

#[derive(Clone)]
pub struct LargeHash {
    pub table: Table,
    /// How many fields have an expiry.
    expiring_count: usize,
    /// The cursor of the sweep for expired fields.
    sweep_cursor: usize,
}

impl LargeValue for LargeHash {
    fn drop_cost(&self) -> usize {
        self.table.len()
    }

    fn memory_usage(&self, sample_count: usize) -> usize {
        self.table.memory_usage(sample_count)
    }

    fn element_index(&self) -> Option<&dyn ElementIndex> {
        Some(&self.table)
    }

    fn compact(&mut self, cursor: &mut PartCursor, stats: &mut CompactionStats) -> bool {
        self.table.visit_unshared(cursor.next_part(), |entry| stats.visit(entry))
    }

    fn freeze(&self) -> Option<FrozenValue> {
        Some(FrozenValue::Hash {
            fields: self.table.create_view(),
            earliest_deadline: self.earliest_deadline(),
        })
    }

    fn earliest_deadline(&self) -> u64 {
        if self.expiring_count == 0 { NEVER } else { self.table.earliest_deadline() }
    }
}

impl LargeHash {
    pub fn with_capacity(capacity: usize) -> Self {
        Self { table: Table::with_capacity(capacity), expiring_count: 0, sweep_cursor: 0 }
    }

    #[inline]
    pub fn add(&mut self, hash: u64, field: Field) {
        self.expiring_count += usize::from(field.expiry.is_some());
        self.table.insert_new(hash, Str::new(field.name, field.value, field.expiry).into_entry());
    }

    #[inline]
    pub fn set_expiry(&mut self, position: Position, expiry: Option<u64>) {
        let entry = self.table.get_at_mut(position);
        self.expiring_count =
            self.expiring_count + usize::from(expiry.is_some()) - usize::from(entry.expiry().is_some());
        entry.set_expiry(expiry);
        if let Some(deadline) = expiry {
            self.table.register_deadline(position, deadline);
        }
    }

    #[inline]
    pub fn remove(&mut self, key: Key) -> Option<Entry> {
        let entry = self.table.remove(key)?;
        self.expiring_count -= usize::from(entry.expiry().is_some());
        Some(entry)
    }

    #[inline]
    pub fn remove_at(&mut self, position: Position) {
        self.expiring_count -= usize::from(self.table.remove_at(position).expiry().is_some());
    }

    pub fn remove_expired(&mut self, now: u64, mut on_removed: impl FnMut(&[u8])) -> bool {
        let mut names = Vec::new();
        self.sweep_cursor =
            self.table.sweep_expired(self.sweep_cursor, now, |entry| packed::push(&mut names, entry.key()));
        for name in Items::new(&names) {
            self.remove(Key::new(name));
            on_removed(name);
        }
        self.sweep_cursor != 0
    }
}
