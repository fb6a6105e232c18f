//! A copy-on-write copy of a few slots.

use kvd_slots::{Slot, SlotSet};
use kvd_storage::{Entry, Table};

use super::encoder::Encoder;
use crate::Engine;

/// A snapshot ends with the slot that reaches either limit.
const MAX_KEY_COUNT: usize = 8192;
const MAX_ESTIMATED_BYTES: usize = 4 << 20;

/// The keys of some slots at one instant, in all databases. Drop it without holding the engine.
pub struct SlotSnapshot {
    slots: SlotSet,
    tables: Vec<TableCopy>,
}

struct TableCopy {
    db: usize,
    table: Table,
    /// The serialized form of the values that modules own, since they change those in place.
    module_entries: Vec<Entry>,
}

fn iter_tables(engine: &Engine, slot: Slot) -> impl Iterator<Item = (usize, &Table)> {
    let keyspace = engine.db().keyspace();
    let tables =
        (0..keyspace.databases().len()).filter_map(move |db| Some((db, keyspace.get_slot_table(db, slot)?)));
    tables.filter(|(_, table)| !table.is_empty())
}

impl SlotSnapshot {
    /// Counts the keys of `slots` in all databases.
    pub fn count_keys(engine: &Engine, slots: &SlotSet) -> usize {
        slots.iter().flat_map(|slot| iter_tables(engine, slot)).map(|(_, table)| table.len()).sum()
    }

    /// Copies the lowest of `slots`, and at least one. The copy shares its memory with the keyspace.
    pub fn capture(engine: &Engine, slots: &SlotSet) -> Self {
        let mut tables = Vec::new();
        let (mut key_count, mut estimated_bytes) = (0, 0);
        let last_slot = slots.iter().find(|&slot| {
            for (db, table) in iter_tables(engine, slot) {
                key_count += table.len();
                estimated_bytes += table.memory_usage(1);
                let mut module_entries = Vec::new();
                if engine.db().module_types.has_objects() {
                    module_entries.extend(table.iter().filter_map(|entry| entry.serialize_module_object(db)));
                    estimated_bytes +=
                        module_entries.iter().map(|entry| entry.memory_usage(1)).sum::<usize>();
                }
                tables.push(TableCopy { db, table: table.clone(), module_entries });
            }
            key_count >= MAX_KEY_COUNT || estimated_bytes >= MAX_ESTIMATED_BYTES
        });
        let slots = last_slot.map_or_else(|| slots.clone(), |slot| slots.intersection(&(0..=slot).into()));
        Self { slots, tables }
    }

    /// The slots that were copied.
    pub fn slots(&self) -> &SlotSet {
        &self.slots
    }

    /// The number of keys that were copied.
    pub fn key_count(&self) -> usize {
        self.tables.iter().map(|copy| copy.table.len()).sum()
    }

    /// Passes the commands that create the keys to `send`, about 64 KiB at a time. `has_clock_offset` means that
    /// the target will set [`ImportApplier::clock_offset_ms`](super::ImportApplier::clock_offset_ms).
    pub fn encode<E>(
        &self,
        has_clock_offset: bool,
        send: impl FnMut(&[u8]) -> Result<(), E>,
    ) -> Result<(), E> {
        let mut encoder = Encoder::new(has_clock_offset, send);
        self.tables
            .iter()
            .try_for_each(|copy| encoder.write_table(copy.db, &copy.table, &copy.module_entries))?;
        encoder.flush()
    }
}
