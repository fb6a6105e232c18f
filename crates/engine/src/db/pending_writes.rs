//! Tracks which stream offset a reply depends on: that of the last write to the data that it read.
//!
//! A write is recorded with the first offset inside its unit, because the unit's end is not known yet. That
//! is equivalent, because the stream is committed in complete units.

use std::cell::Cell;

use super::Db;

/// The stream offset that must be committed before a reply is sent. `None` if the reply reveals no data.
pub type CommitDependency = Option<u64>;

const SLOT_COUNT: usize = 4096;

#[derive(Clone, Copy, Default)]
struct WriteSlot {
    /// The hash of the key that was written last.
    hash: u64,
    write_offset: u64,
    /// The offset of the last write to any other key in this slot.
    collision_offset: u64,
}

/// The offsets of recent writes, by key hash.
pub(crate) struct PendingWrites {
    slots: Box<[WriteSlot; SLOT_COUNT]>,
    /// The offset of the last write that may have changed any key or a function.
    global_write_offset: u64,
    last_write_offset: u64,
    /// Writes up to this offset are committed and need no lookup.
    committed_offset: u64,
    /// Whether the server is in a protected group, where a failover can discard uncommitted writes.
    pub has_members: bool,
    /// The highest write offset that the running requests depend on, plus one. 0 if they have read no data.
    max_dependency: Cell<u64>,
    /// The running requests treated a key or field as expired without removing it.
    pub has_hidden_expired: Cell<bool>,
}

impl Default for PendingWrites {
    fn default() -> Self {
        Self {
            slots: Box::new([WriteSlot::default(); SLOT_COUNT]),
            global_write_offset: 0,
            last_write_offset: 0,
            committed_offset: 0,
            has_members: false,
            max_dependency: Cell::new(0),
            has_hidden_expired: Cell::new(false),
        }
    }
}

impl PendingWrites {
    #[inline]
    pub fn add_dependency(&self, dependency: CommitDependency) {
        self.max_dependency.set(
            self.max_dependency
                .get()
                .max(dependency.map_or(0, |write_offset| write_offset.saturating_add(1))),
        );
    }

    #[inline(always)]
    pub fn depend_on_key(&self, hash: u64) {
        let mut write_offset = 0;
        if self.last_write_offset > self.committed_offset {
            let slot = &self.slots[hash as usize % SLOT_COUNT];
            write_offset = self.global_write_offset.max(if slot.hash == hash {
                slot.write_offset
            } else {
                slot.collision_offset
            });
        }
        self.max_dependency.set(self.max_dependency.get().max(write_offset + 1));
    }

    pub fn depend_on_all_keys(&self) {
        self.add_dependency(Some(self.last_write_offset));
    }

    pub fn depend_on_functions(&self) {
        self.add_dependency(Some(self.global_write_offset));
    }

    /// Depends on the entire stream, including what the running requests append.
    #[inline]
    pub fn depend_on_stream(&self) {
        self.max_dependency.set(u64::MAX);
    }

    /// Returns the dependency accumulated since the last call.
    #[inline]
    pub fn take_dependency(&self) -> CommitDependency {
        self.max_dependency.take().checked_sub(1)
    }
}

impl Db {
    /// Sets the committed `offset`, and whether committing involves other members of a group.
    #[inline]
    pub fn set_committed_offset(&mut self, offset: u64, has_members: bool) {
        self.pending_writes.committed_offset = offset;
        self.pending_writes.has_members = has_members;
    }

    /// Makes every reply that reveals data wait for the current stream plus a PING, which no replica can have
    /// acknowledged yet.
    pub fn mark_inherited_data_uncommitted(&mut self) {
        self.stream.append_control_command(&["PING"]);
        let end_offset = self.stream.offset();
        self.pending_writes.global_write_offset = end_offset;
        self.pending_writes.last_write_offset = end_offset;
    }

    /// Discards the stream's unflushed bytes and continues at `offset`, which may be lower than the current
    /// one.
    pub fn restart_stream_at(&mut self, offset: u64) {
        self.stream.restart_at(offset);
        self.pending_writes = PendingWrites::default();
    }

    #[inline(always)]
    pub(super) fn record_key_write(&mut self, hash: u64) {
        if self.stream.is_recording {
            let pending_writes = &mut self.pending_writes;
            let write_offset = self.stream.offset() + 1;
            let slot = &mut pending_writes.slots[hash as usize % SLOT_COUNT];
            *slot = WriteSlot {
                hash,
                write_offset,
                collision_offset: if slot.hash == hash { slot.collision_offset } else { slot.write_offset },
            };
            pending_writes.last_write_offset = write_offset;
            pending_writes.depend_on_stream();
        }
    }

    /// Call it after a module's code has run. Only what the module has replicated itself is in the stream, and if
    /// it has written no key, that may have changed any.
    #[inline]
    pub(crate) fn finish_module_effects(&mut self) {
        self.stream.propagation = super::Propagation::Skipped;
        if self.stream.get_unit_len() > 0 && self.pending_writes.last_write_offset <= self.stream.offset() {
            self.record_global_write();
        }
    }

    pub(super) fn record_global_write(&mut self) {
        if self.stream.is_recording {
            let write_offset = self.stream.offset() + 1;
            self.pending_writes.global_write_offset = write_offset;
            self.pending_writes.last_write_offset = write_offset;
        }
        self.pending_writes.depend_on_stream();
    }
}
