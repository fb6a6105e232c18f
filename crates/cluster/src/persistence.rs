//! When the node writes its two files. Promises are in the state file, so restoring nodes.conf revives none.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use kvd_failover::{Clock, DirectoryId, Revision, RevisionTracker, Time, VoterState};
use serde::{Deserialize, Serialize};

use crate::{NodeId, NodeRecord, ShardId, ms};

/// Other nodes' changes are written at most this often, since gossip restores them after a restart.
const MIN_WRITE_INTERVAL: Duration = ms(100);
/// The file grows with the cluster, so the interval does too.
const WRITE_INTERVAL_PER_NODE: Duration = ms(10);

/// The contents of a node's cluster state file.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct PersistentState {
    /// The node that wrote it.
    pub node_id: Option<NodeId>,
    /// The directory in which it was written.
    pub directory_id: Option<DirectoryId>,
    /// The state of its voter for each shard.
    pub voters: BTreeMap<ShardId, VoterState>,
    /// The tombstones of the removed nodes.
    pub removed_nodes: Vec<Arc<NodeRecord>>,
}

/// Schedules the writes of nodes.conf.
#[derive(Debug, Default)]
pub(crate) struct NodesFileWriter {
    revisions: RevisionTracker,
    writing_revision: Revision,
    /// This revision is written without delay.
    urgent_revision: Revision,
    written_at: Time,
}

impl NodesFileWriter {
    pub fn mark_dirty(&mut self) {
        self.revisions.mark_dirty();
    }

    /// Requests a write of the current state, and returns its revision.
    pub fn request_write(&mut self) -> Revision {
        self.urgent_revision = self.revisions.mark_dirty();
        self.urgent_revision
    }

    pub fn is_stored(&self, revision: Revision) -> bool {
        self.revisions.is_stored(revision)
    }

    pub fn finish_write(&mut self) {
        self.revisions.finish_write(self.writing_revision);
    }

    /// Returns whether a write is due, and has started.
    pub fn start_write(&mut self, clock: &mut Clock, node_count: usize) -> bool {
        let interval = MIN_WRITE_INTERVAL + WRITE_INTERVAL_PER_NODE * node_count as u32;
        let is_due = !self.revisions.is_clean()
            && (!self.is_stored(self.urgent_revision) || clock.poll_deadline(self.written_at + interval));
        let Some(revision) = is_due.then(|| self.revisions.start_write()).flatten() else { return false };
        self.writing_revision = revision;
        self.written_at = clock.now;
        true
    }
}
