//! What a server keeps across a restart.

use std::collections::VecDeque;

use kvd_failover::node::PersistentState;
use kvd_failover::{AofId, DirectoryId, GroupId, ReplicationId};

use crate::address::Address;
use crate::write_history::Write;

/// A data set with its replication ids.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Dataset {
    pub last_write: Write,
    pub replication_id: ReplicationId,
    /// The previous replication id, and the offset up to which it is valid.
    pub previous_id: Option<(ReplicationId, u64)>,
}

impl Dataset {
    pub fn fork(self, replication_id: ReplicationId) -> Dataset {
        Dataset { replication_id, previous_id: Some((self.replication_id, self.last_write.offset)), ..self }
    }
}

#[derive(Clone, Copy, Default)]
pub(crate) struct ConfigFile {
    pub replicaof: Option<Address>,
    pub group_id: Option<GroupId>,
}

/// The data directory.
#[derive(Clone, Default)]
pub(crate) struct Disk {
    pub directory_id: Option<DirectoryId>,
    /// The offset that it had before it was rolled back, until the server is a member again.
    pub offset_before_rollback: Option<u64>,
    pub persistent_state: PersistentState,
    pub aof_id: Option<AofId>,
    /// A snapshot, or the synced part of the AOF.
    pub synced: Option<Dataset>,
    /// The data set after each AOF entry that is only in the page cache.
    unsynced: VecDeque<Dataset>,
    entry_count: usize,
}

impl Disk {
    pub fn get_written_data(&self) -> Option<Dataset> {
        self.unsynced.back().copied().or(self.synced)
    }

    pub fn append(&mut self, data: Dataset) {
        self.unsynced.push_back(data);
        self.entry_count += 1;
    }

    /// How many entries were ever appended.
    pub fn appended_count(&self) -> usize {
        self.entry_count
    }

    pub fn unsynced_count(&self) -> usize {
        self.unsynced.len()
    }

    pub fn sync_to(&mut self, end_index: usize) {
        while self.entry_count - self.unsynced.len() < end_index {
            self.synced = self.unsynced.pop_front();
        }
    }

    pub fn replace(&mut self, snapshot: Dataset) {
        self.unsynced.clear();
        self.synced = Some(snapshot);
    }

    /// The kernel had written back all but the last `lost_count` entries.
    pub fn lose_power(&mut self, lost_count: usize) {
        self.sync_to(self.entry_count - lost_count);
        self.unsynced.clear();
    }
}
