//! Read-only copies of entries. Small ones are concatenated, which costs less than allocating and freeing each.
//!
//! The `unsafe` code relies on one invariant: a buffer is a sequence of records, each of which is a database number
//! and the bytes of an entry without `LARGE_FLAG`. Such an entry owns nothing but its block, and no method of
//! `&Entry` reads past its size or frees it.

use std::mem::ManuallyDrop;

use super::{Entry, LARGE_FLAG};

const BUFFER_BYTES: usize = 32 * 1024;
/// A larger entry is cloned, so that little of a buffer stays unused.
const MAX_BUFFERED_BYTES: usize = 2048;
const DB_BYTES: usize = size_of::<u32>();

/// Copies of entries with their database numbers, in no order.
#[derive(Debug, Default)]
pub struct EntryCopies {
    full_buffers: Vec<Vec<u8>>,
    buffer: Vec<u8>,
    owned_entries: Vec<(usize, Entry)>,
}

impl EntryCopies {
    /// Copies `entry` if it is small and packed, and returns its size.
    #[inline]
    pub(crate) fn try_push_small(&mut self, db: usize, entry: &Entry) -> Option<usize> {
        let size = entry.size();
        let db =
            u32::try_from(db).ok().filter(|_| size <= MAX_BUFFERED_BYTES && !entry.has_flag(LARGE_FLAG))?;
        if self.buffer.capacity() - self.buffer.len() < DB_BYTES + size {
            self.start_buffer();
        }
        self.buffer.extend_from_slice(&db.to_le_bytes());
        // SAFETY: the range is the entire entry.
        self.buffer.extend_from_slice(unsafe { entry.bytes(0..size) });
        Some(size)
    }

    #[cold]
    fn start_buffer(&mut self) {
        let full_buffer = std::mem::replace(&mut self.buffer, Vec::with_capacity(BUFFER_BYTES));
        self.full_buffers.extend((!full_buffer.is_empty()).then_some(full_buffer));
    }

    pub(crate) fn push(&mut self, db: usize, copy: Entry) {
        self.owned_entries.push((db, copy));
    }

    /// Heap bytes, without what [`EntryCopies::push`] has added points to.
    pub(crate) fn overhead_bytes(&self) -> usize {
        self.full_buffers.len() * BUFFER_BYTES + self.buffer.len() + size_of_val(&*self.owned_entries)
    }

    /// Calls `visit` with each database number and entry, until it fails.
    #[inline]
    pub fn try_for_each<E>(&self, mut visit: impl FnMut(usize, &Entry) -> Result<(), E>) -> Result<(), E> {
        for buffer in self.full_buffers.iter().chain([&self.buffer]) {
            let mut records = &buffer[..];
            while let Some((db, remaining)) = records.split_first_chunk::<DB_BYTES>() {
                // SAFETY: by the invariant, an entry follows. It is only borrowed immutably, and never dropped.
                let entry = ManuallyDrop::new(unsafe { Entry::from_raw(remaining.as_ptr().cast_mut()) });
                records = &remaining[entry.size()..];
                visit(u32::from_le_bytes(*db) as usize, &entry)?;
            }
        }
        self.owned_entries.iter().try_for_each(|(db, entry)| visit(*db, entry))
    }

    #[cfg(test)]
    pub(crate) fn to_vec(&self) -> Vec<(usize, Entry)> {
        let mut entries = Vec::new();
        let Ok(()) = self
            .try_for_each(|db, entry| Ok::<_, std::convert::Infallible>(entries.push((db, entry.clone()))));
        entries
    }
}
