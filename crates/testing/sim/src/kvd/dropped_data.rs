//! A replica that has no memory for a full sync beside its old data.

use std::time::Duration;

use kvd_failover::node::Input;

use super::{Dataset, Job, Mutation};
use crate::ms;
use crate::simulation::{Node, Sim};
use crate::sockets::SocketId;
use crate::write_history::Write;

const POLL_INTERVAL: Duration = ms(10);

/// The state of a process that has dropped its data.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum DroppedData {
    Syncing { has_copy: bool, is_preserved: bool },
    Reloading,
    Lost,
}

impl Sim {
    pub fn is_data_dropped(&self, node: Node) -> bool {
        self.kvd(node).process.as_ref().is_some_and(|process| process.dropped_data.is_some())
    }

    fn must_drop_data(&self, node: Node) -> bool {
        self.kvd(node).settings.lacks_sync_memory
            && !self.is_data_dropped(node)
            && self.has_keys(self.process(node).data.last_write)
    }

    /// Retries for as long as the full sync on `socket_id` runs.
    pub(super) fn drop_data_if_needed(&mut self, node: Node, socket_id: SocketId) {
        if !self.process(node).is_in_full_sync(socket_id) || !self.must_drop_data(node) {
            return;
        }
        let is_preserved = self.get_node(node).must_preserve_data();
        let is_allowed = self.kvd(node).disk_fault.is_none()
            && (self.mutation == Some(Mutation::DropsDataWithoutPermission)
                || self.process_mut(node).node.try_drop_data());
        if !is_allowed {
            return self.schedule_job(POLL_INTERVAL, node, Job::DropData(socket_id));
        }
        self.trace(format_args!("{node:?} drops its data"));
        let settings = self.kvd(node).settings;
        let has_copy = settings.has_aof || settings.can_write_snapshot_copy;
        let process = self.process_mut(node);
        process.dropped_data = Some(DroppedData::Syncing { has_copy, is_preserved });
        process.is_loaded = false;
        self.critical_step_count += 1;
        self.step_node(node, Input::ServerChanged);
        self.check_transfer(node, socket_id);
    }

    /// A snapshot is one packet, which would arrive even after its sender has exited. This interrupts it instead.
    pub(super) fn check_transfer(&mut self, node: Node, socket_id: SocketId) {
        let process = self.process(node);
        if !process.is_in_full_sync(socket_id) {
            return;
        }
        let mut processes = self.kvd_servers.iter().filter_map(|server_model| server_model.process.as_ref());
        if processes.any(|other| Some(other.run_id) == process.upstream_run_id) {
            self.schedule_job(POLL_INTERVAL, node, Job::CheckTransfer(socket_id));
        } else {
            self.retry_master_link(node);
        }
    }

    /// Returns whether the old data has been preserved, or `None` if the snapshot cannot be loaded.
    pub(super) fn check_snapshot_fits(&self, node: Node) -> Option<bool> {
        let must_preserve = self.get_node(node).must_preserve_data();
        match self.process(node).dropped_data {
            None => (!self.must_drop_data(node)).then_some(must_preserve),
            Some(DroppedData::Syncing { has_copy, is_preserved }) => {
                (is_preserved || !must_preserve || !has_copy).then_some(is_preserved)
            }
            Some(DroppedData::Reloading | DroppedData::Lost) => Some(false),
        }
    }

    /// Call it when the link to the master has closed.
    pub(super) fn begin_reload(&mut self, node: Node) {
        let Some(DroppedData::Syncing { has_copy, .. }) = self.process(node).dropped_data else { return };
        if has_copy {
            self.process_mut(node).dropped_data = Some(DroppedData::Reloading);
            return self.schedule_job(self.kvd(node).settings.load_time, node, Job::FinishReload);
        }
        self.trace(format_args!("{node:?} has lost its dropped data"));
        let replication_id = self.generate_id();
        let process = self.process_mut(node);
        process.dropped_data = Some(DroppedData::Lost);
        process.data = Dataset { last_write: Write::default(), replication_id, previous_id: None };
        process.node.handle_data_lost();
    }

    /// Only a cluster node that no slot depends on may become master after it has lost its data.
    pub(super) fn start_without_lost_data(&mut self, node: Node) {
        if self.is_cluster() && self.process(node).has_lost_data() {
            let shard = self.get_node(node).group_id().and_then(|id| self.get_shard_configuration(id));
            let has_slots = shard.is_none_or(|shard| {
                shard.slots.iter().any(|slots| !slots.assignments.select_shard(shard.group_id).is_empty())
            });
            assert!(!has_slots, "{node:?} becomes master of a shard with slots without its data");
            self.mark_data_loaded(node);
        }
    }

    pub(super) fn finish_reload(&mut self, node: Node) {
        self.trace(format_args!("{node:?} has reloaded its data"));
        self.mark_data_loaded(node);
        self.step_node(node, Input::ServerChanged);
        self.connect_to_master(node);
    }

    pub(super) fn mark_data_loaded(&mut self, node: Node) {
        let process = self.process_mut(node);
        process.dropped_data = None;
        process.is_loaded = true;
        process.node.handle_data_loaded();
    }
}
