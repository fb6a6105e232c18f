//! Replication links: the handshake, partial and full resync, rewinds, the stream and its acknowledgements.

use std::time::Duration;

use kvd_failover::node::{self, Input};
use kvd_failover::{Endpoint, GroupId, ReplicationId, RunId, Time};

use super::rewind::RewindRequest;
use super::{Dataset, Job, Mutation, Process};
use crate::address::Address;
use crate::simulation::{Node, Sim};
use crate::sockets::{Packet, SocketId, SocketUsage};
use crate::write_history::Write;
use crate::{DiskFault, ms};

/// How many writes the backlog holds.
pub(super) const BACKLOG_LEN: u64 = 1000;
/// A snapshot takes as long to send as this many writes.
const SNAPSHOT_WRITES: u32 = 20;
const REPL_TIMEOUT: Duration = ms(10_000);
/// An idle replica repeats its acknowledgement this often.
const ACK_INTERVAL: Duration = ms(1000);

pub(crate) enum Frame {
    Handshake(RunId),
    Psync {
        run_id: RunId,
        shard_id: Option<GroupId>,
        replication_id: ReplicationId,
        offset: u64,
        rewind: Option<RewindRequest>,
    },
    Continue(ReplicationId),
    FullSync,
    Snapshot(Dataset),
    Rewind,
    /// The last write that both servers have, and the master's data.
    Patch(Write, Dataset),
    Write(Write),
    Acknowledgement(u64),
}

impl Frame {
    pub fn needs_engine(&self) -> bool {
        matches!(self, Frame::Psync { .. } | Frame::Snapshot(_) | Frame::Patch(..))
    }
}

#[derive(Clone, Copy)]
pub(super) struct MasterLink {
    socket_id: SocketId,
    state: LinkState,
}

#[derive(Clone, Copy, PartialEq)]
enum LinkState {
    Handshake,
    FullSync,
    Rewind,
    Connected,
}

#[derive(Clone, Copy)]
pub(super) struct ReplicaLink {
    socket_id: SocketId,
    run_id: RunId,
    shard_id: Option<GroupId>,
}

impl Process {
    pub(super) fn is_link_up(&self) -> bool {
        self.master_link.is_some_and(|master_link| master_link.state == LinkState::Connected)
    }

    pub(super) fn is_in_full_sync(&self, socket_id: SocketId) -> bool {
        self.master_link.is_some_and(|link| link.socket_id == socket_id && link.state == LinkState::FullSync)
    }

    pub fn is_replicating_from(&self, master: Address) -> bool {
        self.replicaof == Some(master) && self.is_link_up()
    }
}

impl Sim {
    pub(super) fn list_replicas(&self, node: Node) -> Vec<Endpoint> {
        self.process(node)
            .replica_links
            .iter()
            .map(|replica_link| self.get_endpoint(self.get_peer_node(replica_link.socket_id)))
            .collect()
    }

    /// Becomes a replica of `master`, or one without a master.
    pub(super) fn replicate_from(&mut self, node: Node, master: Option<Address>) {
        if std::mem::take(&mut self.process_mut(node).is_master) {
            self.close_clients(node);
            if self.is_cluster() {
                self.revoke_master_routes(node);
            }
        } else if self.process(node).replicaof == master {
            return;
        }
        self.disconnect_replication(node);
        self.process_mut(node).replicaof = master;
        self.connect_to_master(node);
    }

    pub(super) fn promote(&mut self, node: Node) {
        assert!(!self.is_data_dropped(node), "{node:?} becomes master without its data");
        if std::mem::replace(&mut self.process_mut(node).is_master, true) {
            return;
        }
        self.disconnect_replication(node);
        let replication_id = self.generate_id();
        let changes_id = self.mutation != Some(Mutation::ReusesReplicationId);
        let process = self.process_mut(node);
        process.promotion_offset = process.data.last_write.offset;
        if changes_id {
            process.data = process.data.fork(replication_id);
        }
        self.append_to_aof(node);
    }

    pub(super) fn reconnect_replication(&mut self, node: Node) {
        if self
            .process(node)
            .master_link
            .is_none_or(|master_link| !matches!(master_link.state, LinkState::FullSync | LinkState::Rewind))
        {
            self.close_master_link(node);
            self.process_mut(node).reconnect_delay = Duration::ZERO;
            self.connect_to_master(node);
        }
    }

    pub(super) fn connect_to_master(&mut self, node: Node) {
        if let Process { replicaof: Some(master), master_link: None, is_loaded, .. } = *self.process(node)
            && (is_loaded || self.process(node).has_lost_data())
        {
            let socket_id = self.connect(node, master, None);
            self.process_mut(node).master_link = Some(MasterLink { socket_id, state: LinkState::Handshake });
            self.schedule_job(REPL_TIMEOUT, node, Job::SyncTimeout(socket_id));
        }
    }

    pub(super) fn handle_sync_timeout(&mut self, node: Node, socket_id: SocketId) {
        if self.process(node).master_link.is_some_and(|master_link| {
            master_link.socket_id == socket_id && master_link.state != LinkState::Connected
        }) {
            self.retry_master_link(node);
        }
    }

    /// Applies a write to the data set, the AOF and the replication stream.
    pub(super) fn apply_write(&mut self, node: Node, write: Write) {
        self.process_mut(node).data.last_write = write;
        self.append_to_aof(node);
        let now = self.now;
        let blocks_engine = self.kvd(node).disk_fault == Some(DiskFault::HungWithEngine);
        let process = self.process_mut(node);
        let mut link_count = process.replica_links.len();
        if blocks_engine && process.is_master && process.has_unpersisted_write {
            process.is_replication_blocked = true;
            process.busy_interval = Some((now, Time::MAX));
            link_count /= 2;
        }
        for index in 0..link_count {
            let ReplicaLink { socket_id, shard_id, .. } = self.process(node).replica_links[index];
            self.check_replica_shard(node, shard_id);
            self.send_frame(socket_id, Frame::Write(write));
        }
    }

    pub(super) fn acknowledge(&mut self, node: Node) {
        let omits_renewal = self.mutation == Some(Mutation::AcknowledgesWithoutLease);
        let now = if omits_renewal { Time::ZERO } else { self.read_clock(node) };
        let process = self.process_mut(node);
        if let Some(MasterLink { socket_id, state: LinkState::Connected }) = process.master_link
            && process.node.permit_acknowledgement(process.upstream_run_id, now)
        {
            self.send_frame(socket_id, Frame::Acknowledgement(self.get_aof_offset(node)));
        }
    }

    pub(super) fn repeat_acknowledgement(&mut self, node: Node, socket_id: SocketId) {
        if self.process(node).master_link.is_some_and(|master_link| master_link.socket_id == socket_id) {
            self.acknowledge(node);
            self.schedule_job(ACK_INTERVAL, node, Job::RepeatAck(socket_id));
        }
    }

    pub(super) fn receive_replication(&mut self, node: Node, socket_id: SocketId, packet: Packet) {
        let process = self.process(node);
        let is_master_link =
            process.master_link.is_some_and(|master_link| master_link.socket_id == socket_id);
        let replica_link =
            process.replica_links.iter().position(|replica_link| replica_link.socket_id == socket_id);
        match (packet, replica_link) {
            (Packet::Connect(..), _) => {
                let handshake = Frame::Handshake(process.run_id);
                self.accept(socket_id, SocketUsage::Replication);
                self.send_frame(socket_id, handshake);
            }
            (Packet::Accepted, _) => {}
            (Packet::Replication(frame), _) if is_master_link => {
                self.handle_master_frame(node, socket_id, frame)
            }
            (_, _) if is_master_link => self.retry_master_link(node),
            (Packet::Replication(Frame::Psync { run_id, shard_id, replication_id, offset, rewind }), _) => {
                let replica_link = ReplicaLink { socket_id, run_id, shard_id };
                self.handle_psync(node, replica_link, replication_id, offset, rewind);
            }
            (Packet::Replication(Frame::Acknowledgement(_)), _) if process.is_replication_blocked => {}
            (Packet::Replication(Frame::Acknowledgement(offset)), Some(replica_link)) => {
                let run_id = process.replica_links[replica_link].run_id;
                let end_offset = process.data.last_write.offset;
                let now = self.read_clock(node);
                self.process_mut(node).node.acknowledge(run_id, offset, now, end_offset);
                self.set_timer(node, self.get_node(node).next_deadline());
                self.apply_watermark(node);
            }
            (_, Some(replica_link)) => {
                let ReplicaLink { run_id, .. } = self.process_mut(node).replica_links.remove(replica_link);
                self.step_node(node, Input::ReplicaDisconnected(run_id));
            }
            // Writes arrive here only on a link that should have been closed.
            (Packet::Replication(Frame::Write(write)), None) => {
                self.send_frame(socket_id, Frame::Acknowledgement(write.offset))
            }
            (_, None) => {}
        }
    }

    fn handle_psync(
        &mut self,
        node: Node,
        replica_link: ReplicaLink,
        replication_id: ReplicationId,
        offset: u64,
        rewind: Option<RewindRequest>,
    ) {
        self.check_replica(node, self.get_peer_node(replica_link.socket_id));
        let process = self.process(node);
        let data = process.data;
        let end_offset = match data.previous_id {
            _ if replication_id == data.replication_id => Some(data.last_write.offset),
            previous => previous.filter(|(id, _)| *id == replication_id).map(|(_, end_offset)| end_offset),
        };
        let start_offset = process.backlog_start.max(data.last_write.offset.saturating_sub(BACKLOG_LEN));
        let is_partial_sync =
            end_offset.is_some_and(|end_offset| (start_offset..=end_offset).contains(&offset));
        let shard_id = replica_link.shard_id.filter(|_| self.mutation != Some(Mutation::OmitsShardId));
        let is_admitted = match process.node.get_sync_permission(Some(replica_link.run_id), shard_id) {
            node::SyncPermission::Allowed => process.is_master || process.is_link_up(),
            node::SyncPermission::PartialOnly => is_partial_sync,
            node::SyncPermission::Denied => false,
        };
        if !is_admitted || !process.is_loaded {
            return self.close(replica_link.socket_id);
        }
        self.check_replica_shard(node, replica_link.shard_id);
        if is_partial_sync {
            self.send_frame(replica_link.socket_id, Frame::Continue(data.replication_id));
            for offset in offset + 1..=data.last_write.offset {
                self.send_frame(
                    replica_link.socket_id,
                    Frame::Write(self.write_history.find_ancestor(data.last_write, offset)),
                );
            }
        } else if let Some(start) =
            rewind.and_then(|request| self.find_rewind_start(node, (replication_id, offset), &request))
        {
            self.send_frame(replica_link.socket_id, Frame::Rewind);
            let patch = Packet::Replication(Frame::Patch(start, data));
            self.send_packet_delayed(replica_link.socket_id, patch, self.get_patch_time(node));
        } else {
            self.send_frame(replica_link.socket_id, Frame::FullSync);
            let link = self.host(self.get_peer_node(replica_link.socket_id)).link;
            let transfer_time =
                self.kvd(node).settings.full_sync_time + link.time_per_write * SNAPSHOT_WRITES;
            self.send_packet_delayed(
                replica_link.socket_id,
                Packet::Replication(Frame::Snapshot(data)),
                transfer_time,
            );
        }
        let replica_links = &mut self.process_mut(node).replica_links;
        let stale_links =
            Vec::from_iter(replica_links.extract_if(.., |link| link.run_id == replica_link.run_id));
        replica_links.push(replica_link);
        stale_links.into_iter().for_each(|link| self.close(link.socket_id));
        self.step_node(node, Input::ServerChanged);
    }

    fn handle_master_frame(&mut self, node: Node, socket_id: SocketId, frame: Frame) {
        let has_disk_fault = self.kvd(node).disk_fault.is_some();
        let is_preserved =
            if matches!(frame, Frame::Snapshot(_)) { self.check_snapshot_fits(node) } else { None };
        let preserves_data =
            is_preserved == Some(true) && self.mutation != Some(Mutation::SkipsDataPreservation);
        let process = self.process_mut(node);
        let data = process.data;
        match frame {
            Frame::Handshake(run_id) => {
                process.upstream_run_id = process.node.can_replicate_from(Some(run_id)).then_some(run_id);
                match process.upstream_run_id {
                    Some(_) => {
                        let psync = Frame::Psync {
                            run_id: process.run_id,
                            shard_id: process.node.shard_id(),
                            replication_id: data.replication_id,
                            offset: data.last_write.offset,
                            rewind: self.build_rewind_request(node),
                        };
                        self.send_frame(socket_id, psync);
                    }
                    None => self.retry_master_link(node),
                }
                self.step_node(node, Input::ServerChanged);
            }
            Frame::Continue(replication_id) => {
                if replication_id != data.replication_id {
                    process.data = data.fork(replication_id);
                    self.append_to_aof(node);
                    self.close_replica_links(node);
                }
                self.finish_sync(node, socket_id);
            }
            Frame::FullSync => {
                process.master_link = Some(MasterLink { socket_id, state: LinkState::FullSync });
                self.drop_data_if_needed(node, socket_id);
            }
            Frame::Snapshot(_) if has_disk_fault || is_preserved.is_none() => self.retry_master_link(node),
            Frame::Snapshot(snapshot) => {
                process.data = Dataset { previous_id: None, ..snapshot };
                process.backlog_start = snapshot.last_write.offset;
                self.mark_data_loaded(node);
                self.kvd_mut(node).full_sync_count += 1;
                self.kvd_mut(node).preserved_copy_count += usize::from(preserves_data);
                if !preserves_data {
                    self.check_discarded_data(node, data.last_write, snapshot.last_write);
                }
                self.trace(format_args!("{node:?} swaps {data:?} for {snapshot:?}"));
                if self.kvd(node).settings.has_aof {
                    self.save(node);
                }
                self.close_replica_links(node);
                self.finish_sync(node, socket_id);
            }
            Frame::Rewind => process.master_link = Some(MasterLink { socket_id, state: LinkState::Rewind }),
            Frame::Patch(..) if has_disk_fault => self.retry_master_link(node),
            Frame::Patch(start, end) => {
                self.apply_patch(node, start, end);
                self.close_replica_links(node);
                self.finish_sync(node, socket_id);
            }
            Frame::Write(write) => {
                assert_eq!(
                    self.write_history.get_parent(write),
                    data.last_write,
                    "{node:?} resumed a stream that is not its own"
                );
                self.apply_write(node, write);
                self.acknowledge(node);
            }
            Frame::Psync { .. } | Frame::Acknowledgement(_) => {
                unreachable!("a master sent a replica's frame")
            }
        }
    }

    fn finish_sync(&mut self, node: Node, socket_id: SocketId) {
        let process = self.process_mut(node);
        process.master_link = Some(MasterLink { socket_id, state: LinkState::Connected });
        process.reconnect_delay = Duration::ZERO;
        self.repeat_acknowledgement(node, socket_id);
    }

    pub(super) fn retry_master_link(&mut self, node: Node) {
        self.close_master_link(node);
        let reconnect_delay = &mut self.process_mut(node).reconnect_delay;
        *reconnect_delay = (2 * *reconnect_delay).clamp(ms(20), ms(250));
        self.schedule_job(self.process(node).reconnect_delay, node, Job::Reconnect);
    }

    fn disconnect_replication(&mut self, node: Node) {
        if self.mutation == Some(Mutation::AcknowledgesAfterFencing) {
            self.process_mut(node)
                .master_link
                .take_if(|master_link| master_link.state == LinkState::Connected);
        }
        self.close_master_link(node);
        self.close_replica_links(node);
        let process = self.process_mut(node);
        process.replicaof = None;
        process.upstream_run_id = None;
        process.reconnect_delay = Duration::ZERO;
    }

    fn close_master_link(&mut self, node: Node) {
        self.begin_reload(node);
        if self.process(node).is_link_up() {
            self.process_mut(node).link_lost_at = Some(self.now);
        }
        self.process_mut(node)
            .master_link
            .take()
            .into_iter()
            .for_each(|master_link| self.close(master_link.socket_id));
    }

    pub(super) fn close_replica_links_and_notify(&mut self, node: Node) {
        let run_ids =
            Vec::from_iter(self.process(node).replica_links.iter().map(|replica_link| replica_link.run_id));
        self.close_replica_links(node);
        run_ids.into_iter().for_each(|run_id| {
            self.schedule_job(Duration::ZERO, node, Job::Input(Input::ReplicaDisconnected(run_id)))
        });
    }

    fn close_replica_links(&mut self, node: Node) {
        std::mem::take(&mut self.process_mut(node).replica_links)
            .into_iter()
            .for_each(|replica_link| self.close(replica_link.socket_id));
    }

    fn send_frame(&mut self, socket_id: SocketId, frame: Frame) {
        self.send_packet(socket_id, Packet::Replication(frame));
    }
}
