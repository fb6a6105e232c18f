//! Rewinds: a replica replaces its tail by the master's patch, and commits that to its AOF a little later.

use std::time::Duration;

use kvd_failover::ReplicationId;

use super::replication::BACKLOG_LEN;
use super::{Dataset, Job, Mutation};
use crate::ms;
use crate::simulation::{Node, Sim};
use crate::write_history::Write;

const COMMIT_RETRY_DELAY: Duration = ms(100);
/// A patch takes this fraction of a full sync's time to send, and again to write back.
const PATCH_TIME_DIVISOR: u32 = 4;

/// What a replica adds to PSYNC.
pub(crate) struct RewindRequest {
    previous_id: Option<(ReplicationId, u64)>,
    /// The replica has its stream from here on.
    min_offset: u64,
}

impl Sim {
    pub(super) fn get_patch_time(&self, node: Node) -> Duration {
        self.kvd(node).settings.full_sync_time / PATCH_TIME_DIVISOR
    }

    pub(super) fn build_rewind_request(&self, node: Node) -> Option<RewindRequest> {
        let settings = self.kvd(node).settings;
        let process = self.process(node);
        let min_offset = if settings.has_aof { 0 } else { process.backlog_start };
        (settings.can_rewind && process.is_loaded && process.node.group_id().is_some())
            .then_some(RewindRequest { previous_id: process.data.previous_id, min_offset })
    }

    /// Returns the last write that `master` shares with a replica that has `replication_id` up to `offset`,
    /// judging by ids and offsets alone.
    pub(super) fn find_rewind_start(
        &self,
        master: Node,
        (replication_id, offset): (ReplicationId, u64),
        request: &RewindRequest,
    ) -> Option<Write> {
        let process = self.process(master);
        let last_write = process.data.last_write;
        let (branch_id, branch_offset) = process.data.previous_id.filter(|_| process.is_master)?;
        let mut replica_points = [(replication_id, offset)].into_iter().chain(request.previous_id);
        let start_offset = replica_points.find(|(id, _)| *id == branch_id)?.1.min(branch_offset);
        let min_offset = process.backlog_start.max(last_write.offset.saturating_sub(BACKLOG_LEN));
        (replication_id != process.data.replication_id && start_offset >= min_offset.max(request.min_offset))
            .then(|| self.write_history.find_ancestor(last_write, start_offset))
    }

    /// Replaces what follows `start` by the master's writes up to `end`.
    pub(super) fn apply_patch(&mut self, node: Node, start: Write, end: Dataset) {
        let old_data = self.process(node).data;
        assert!(
            self.write_history.contains(old_data.last_write, start),
            "{node:?} rewound to a stream that is not its own"
        );
        self.trace(format_args!("{node:?} rewinds {old_data:?} to {start:?}, and continues at {end:?}"));
        if self.get_node(node).must_preserve_data() && self.mutation != Some(Mutation::SkipsDataPreservation)
        {
            self.kvd_mut(node).preserved_copy_count += 1;
        } else {
            self.check_discarded_data(node, old_data.last_write, end.last_write);
        }
        self.kvd_mut(node).rewind_count += 1;
        self.critical_step_count += 1;
        let has_aof = self.kvd(node).settings.has_aof;
        if has_aof {
            let disk = &mut self.kvd_mut(node).disk;
            disk.sync_to(disk.appended_count());
            let commit_time = self.sample_fsync_time(node) + self.get_patch_time(node);
            self.schedule_job(commit_time, node, Job::CommitPatch);
        }
        let process = self.process_mut(node);
        process.data = Dataset { previous_id: None, ..end };
        process.backlog_start = end.last_write.offset;
        process.has_uncommitted_patch = has_aof;
    }

    /// Renames the manifest. Until now a restart would have loaded the data from before the rewind.
    pub(super) fn commit_patch(&mut self, node: Node) {
        if self.kvd(node).disk_fault.is_some() {
            return self.schedule_job(COMMIT_RETRY_DELAY, node, Job::CommitPatch);
        }
        if std::mem::take(&mut self.process_mut(node).has_uncommitted_patch) {
            let data = self.process(node).data;
            self.kvd_mut(node).disk.replace(data);
            self.acknowledge(node);
            self.apply_watermark(node);
        }
    }
}
