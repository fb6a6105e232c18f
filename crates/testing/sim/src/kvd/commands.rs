//! Clients' commands: which run, which are paused, and when their replies are sent.

use kvd_failover::Time;
use kvd_failover::node::{BarrierSnapshot, ClientAccess, CommitWatermark, Input, PendingReplies};

use super::shell::THREAD_WAKEUP_DELAY;
use super::{Job, Mutation};
use crate::simulation::{Node, Sim};
use crate::write_history::Write;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum CommandKind {
    Write,
    /// Reads the key that was written last.
    Read,
    /// Reads a key that this master has not written.
    ReadUnmodified,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Command {
    pub kind: CommandKind,
    pub sent_at: Time,
    /// A sentinel has just reported this server as master, or the client follows a cluster's redirects.
    pub is_routed: bool,
    /// In a cluster: the model slot of its key.
    pub slot_index: usize,
    pub redirect_count: u8,
    /// The last write that any client had seen at `sent_at`. In a cluster, that is a write of the slot.
    pub last_acknowledged: Write,
}

/// The reply to a command.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ClientReply {
    pub command: Command,
    /// The end of the data set on which the command ran.
    pub last_write: Write,
    /// The last write that the reply depends on.
    pub visible_write: Write,
}

impl Sim {
    pub(super) fn execute_command(&mut self, node: Node, command: Command) {
        if self.is_cluster() && !self.route_command(node, command) {
            return;
        }
        let is_write_blocked = self.find_write_blocker(node).is_some();
        let process = self.process_mut(node);
        let is_write = command.kind == CommandKind::Write;
        match process.access {
            _ if !process.reports_master_role() && process.access != ClientAccess::PauseAll => return,
            _ if !process.is_loaded => return,
            _ if is_write && is_write_blocked => return,
            ClientAccess::PauseAll => return process.paused_commands.push(command),
            ClientAccess::PauseWrites if is_write => return process.paused_commands.push(command),
            _ => {}
        }
        process.has_served_read |= !is_write;
        let mut last_write = process.data.last_write;
        let stream_end = last_write.offset;
        let promotion_offset = process.promotion_offset;
        if is_write && self.is_cluster() {
            last_write = self.write_key(node, command.slot_index);
        } else if is_write {
            last_write = self.write_history.append(last_write);
            self.apply_write(node, last_write);
        }
        let visible_write = if command.kind == CommandKind::ReadUnmodified {
            self.write_history.find_ancestor(last_write, promotion_offset)
        } else {
            last_write
        };
        let barrier = BarrierSnapshot { stream_end, ..self.read_barrier(node) };
        let mut connection = PendingReplies::new(barrier.generation);
        connection.add_reply(0, visible_write.offset, &barrier);
        self.process_mut(node)
            .pending_replies
            .push((ClientReply { command, last_write, visible_write }, connection));
        self.release_replies(node);
    }

    pub(super) fn apply_access(&mut self, node: Node) {
        let process = self.process_mut(node);
        let access = process.node.client_access();
        if std::mem::replace(&mut process.access, access) == access {
            return;
        }
        if access == ClientAccess::Reject {
            self.close_clients(node);
        }
        for command in std::mem::take(&mut self.process_mut(node).paused_commands) {
            self.execute_command(node, command);
        }
    }

    pub(super) fn apply_watermark(&mut self, node: Node) {
        let process = self.process(node);
        for update in process.node.commit_watermark().iter_updates(process.watermark) {
            self.process_mut(node).watermark.apply_update(update);
            self.release_replies(node);
        }
        if self.is_cluster() {
            self.poll_imports(node);
        }
    }

    pub(super) fn discard_pending_replies(&mut self, node: Node) {
        if self.mutation != Some(Mutation::SendsPendingRepliesAfterDemotion) {
            self.process_mut(node).reply_generation += 1;
            self.release_replies(node);
        }
    }

    pub(super) fn close_clients(&mut self, node: Node) {
        self.process_mut(node).paused_commands.clear();
        if self.mutation != Some(Mutation::SendsPendingRepliesAfterDemotion) {
            self.process_mut(node).pending_replies.clear();
        }
        self.close_connections(node, None);
    }

    /// How many replies the server holds.
    pub fn count_pending_replies(&self, node: Node) -> usize {
        self.process(node).pending_replies.len()
    }

    fn release_replies(&mut self, node: Node) {
        if self.count_pending_replies(node) == 0 {
            return;
        }
        let barrier = self.read_barrier(node);
        let pending_replies = &mut self.process_mut(node).pending_replies;
        let finished = pending_replies.extract_if(.., |(_, connection)| {
            connection.release(&barrier, &barrier).is_none() || connection.is_discarded()
        });
        for (reply, connection) in Vec::from_iter(finished) {
            if !connection.is_discarded() {
                self.record_reply(node, reply);
            }
        }
        let process = self.process_mut(node);
        let connections = process.pending_replies.iter().map(|(_, connection)| connection);
        let awaited_time = connections.filter_map(PendingReplies::awaited_lease_time).max();
        if let Some(ran_at) = awaited_time.filter(|_| awaited_time > process.awaited_lease_time) {
            process.awaited_lease_time = awaited_time;
            self.clients.expired_lease_count += 1;
            let delay = self.sample_duration(THREAD_WAKEUP_DELAY);
            self.schedule_job(delay, node, Job::Input(Input::LeaseAwaited(ran_at)));
        }
    }

    pub(super) fn read_barrier(&self, node: Node) -> BarrierSnapshot {
        let process = self.process(node);
        let watermark = match self.mutation {
            Some(Mutation::IgnoresLease) => {
                CommitWatermark { lease_deadline: Time::MAX, ..process.watermark }
            }
            Some(Mutation::IgnoresCommitOffset) => CommitWatermark { offset: u64::MAX, ..process.watermark },
            _ => process.watermark,
        };
        BarrierSnapshot {
            now: self.read_clock(node),
            watermark,
            aof_offset: self.get_aof_offset(node),
            stream_end: process.data.last_write.offset,
            generation: process.reply_generation,
        }
    }
}
