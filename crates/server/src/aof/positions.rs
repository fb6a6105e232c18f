//! The annotations that relate a file to the replication stream, and its times to those of the group.

use kvd_storage::aof::{Annotation, Stamp, StreamPosition};

use super::incremental_file::IncrementalFile;
use super::{Aof, AofState, ReplicationIds};

/// The master's offset in the stamps of a delayed replica, which never catches up.
const UNREACHABLE_OFFSET: u64 = i64::MAX as u64;

#[inline]
pub(super) fn create_stamp() -> Stamp {
    Stamp::at(kvd_net::unix_nanos() / 1000)
}

impl IncrementalFile {
    /// Records that the stream has these ids at the end of this file.
    pub fn append_position(&mut self, (id, previous): ReplicationIds, continuity_id: u64, stamp: Stamp) {
        let position = StreamPosition {
            replication_id: id,
            offset: self.end.stream_offset,
            previous,
            continuity_id: continuity_id ^ self.directory.identity,
        };
        self.append_annotation(Annotation::Position(position), Some(stamp));
    }
}

impl AofState {
    /// Returns the stamp for the first position of a new file.
    pub(super) fn create_start_stamp(&self) -> Stamp {
        let follows_gap = self.needs_new_files();
        let dropped_from = self.dropped_from.filter(|_| follows_gap);
        let master_offset = match self.is_delayed {
            true => Some(UNREACHABLE_OFFSET),
            false => self.master_offset.filter(|_| self.is_replica && !follows_gap),
        };
        Stamp { follows_gap, is_replica: self.is_replica, dropped_from, master_offset, ..create_stamp() }
    }
}

impl Aof {
    /// Records that the stream has these `ids` from its current end on.
    pub fn append_replication_ids(&self, ids: ReplicationIds) {
        self.append_position(ids, create_stamp());
    }

    /// Records that the link to a master is up. The writes that this replica has missed get later times than they
    /// have on the master, so a restore refuses the interval without a link.
    pub fn append_link_up(&self, ids: ReplicationIds) {
        let master_offset = self.state.lock().master_offset;
        self.append_position(
            ids,
            Stamp { follows_gap: true, is_replica: true, master_offset, ..create_stamp() },
        );
    }

    /// Call it before appending units from the delay log. Their times are not the master's, so a restore refuses them.
    pub fn mark_delayed(&self, ids: ReplicationIds) {
        if !self.state.lock().is_delayed {
            let master_offset = Some(UNREACHABLE_OFFSET);
            self.append_position(
                ids,
                Stamp { follows_gap: true, is_replica: true, master_offset, ..create_stamp() },
            );
        }
    }

    fn append_position(&self, ids: ReplicationIds, stamp: Stamp) {
        let state = &mut *self.state.lock();
        state.is_replica = stamp.is_replica;
        state.is_delayed = stamp.master_offset == Some(UNREACHABLE_OFFSET);
        // If the current file goes on, no sync has replaced the data.
        state.dropped_from.take_if(|_| state.current.is_some());
        let continuity_id = state.continuity_id;
        state.iter_files_mut().for_each(|file| file.append_position(ids.clone(), continuity_id, stamp));
        self.schedule_write(state);
    }

    /// Call it during each handshake with a master.
    pub fn record_master_offset(&self, offset: Option<u64>) {
        self.state.lock().master_offset = offset;
    }

    /// Call it before a rewind or a full sync from a master that lacks the stream from `offset` on.
    pub fn record_divergence(&self, offset: u64) {
        self.state.lock().dropped_from = Some(offset);
    }
}
