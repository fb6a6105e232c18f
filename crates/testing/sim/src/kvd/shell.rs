//! Passes the server's state and inputs to the node, and executes its actions.

use std::time::Duration;

use kvd_failover::node::{
    Action, ClientAccess, Input, LinkInitiator, Role, RoleChange, ServerState, Shutdown,
};
use kvd_failover::{IneligibleReason, Message, WriteBlocker};

use super::{Job, Mutation, ServerModel};
use crate::address::Address;
use crate::simulation::{Node, Sim};
use crate::sockets::{Packet, Service, SocketId, SocketUsage};
use crate::{DiskFault, ms};

/// The server samples its engine this often.
pub(super) const TICK: Duration = ms(100);
const HANG_TIMEOUT: Duration = ms(5000);
/// The delay before one thread acts on another's request.
pub(super) const THREAD_WAKEUP_DELAY: Duration = Duration::from_micros(500);
const SHUTDOWN_POLL_INTERVAL: Duration = ms(2);

impl Sim {
    pub(crate) fn step_node(&mut self, node: Node, input: Input) {
        let now = self.read_clock(node);
        let server_state = self.build_server_state(node);
        let process = self.process_mut(node);
        let access = process.node.client_access();
        process.node.handle(now, server_state, input);
        process.has_served_read = false;
        process
            .liveness
            .stalled_since
            .take_if(|_| process.node.get_write_blocker().is_some() || !process.is_master);
        if process.node.client_access() != access || access != process.access {
            let delay = self.sample_duration(THREAD_WAKEUP_DELAY);
            self.schedule_job(delay, node, Job::ApplyAccess);
        }
        while let Some(action) = self.process_mut(node).node.poll_action() {
            self.execute_action(node, action);
        }
        if self.is_cluster() {
            self.poll_shard_status(node)
        } else {
            self.record_node_configuration(node)
        }
        self.apply_watermark(node);
        self.set_timer(node, self.get_node(node).next_deadline().min(now + TICK));
    }

    pub(crate) fn receive_as_kvd(
        &mut self,
        node: Node,
        socket_id: SocketId,
        usage: SocketUsage,
        packet: Packet,
    ) {
        match (usage, packet) {
            (_, Packet::Connect(Service::Control(initiator), _)) => {
                self.accept_control_link(node, socket_id, initiator)
            }
            (_, Packet::Connect(Service::Voter(id), _)) if id == self.get_node_id(node) => {
                self.accept_control_link(node, socket_id, LinkInitiator::Sentinel)
            }
            (_, Packet::Connect(Service::Voter(_), _)) => self.refuse(socket_id),
            (_, Packet::Connect(Service::Gossip, _)) => self.accept_gossip_link(node, socket_id),
            (_, Packet::Connect(Service::Transfer, _)) => self.accept(socket_id, SocketUsage::Transfer),
            (SocketUsage::Bus(link), packet) => self.receive_on_bus(node, link, packet),
            (SocketUsage::Transfer, packet) => self.receive_transfer(node, socket_id, packet),
            (_, Packet::Control(Message::PeerState(_)))
                if self.mutation == Some(Mutation::DropsPeerMessages) => {}
            (SocketUsage::Control(link), Packet::Control(message)) => {
                self.step_node(node, Input::Received(link, message))
            }
            (SocketUsage::Control(link), Packet::Accepted) => {
                self.step_node(node, Input::Opened(link, self.get_endpoint(node)))
            }
            (SocketUsage::Control(link), _) => {
                self.process_mut(node).links.remove(&link);
                self.step_node(node, Input::Closed(link));
            }
            (_, packet) => self.receive_replication(node, socket_id, packet),
        }
    }

    fn accept_control_link(&mut self, node: Node, socket_id: SocketId, initiator: LinkInitiator) {
        let now = self.read_clock(node);
        let process = self.process_mut(node);
        let link = process.node.accept_link(now, initiator);
        process.links.insert(link, socket_id);
        self.accept(socket_id, SocketUsage::Control(link));
        self.step_node(node, Input::ServerChanged);
    }

    pub(crate) fn run_job(&mut self, node: Node, job: Job) {
        match job {
            _ if self.kvd(node).disk_fault.is_some_and(|fault| job.is_blocked_by(fault)) => {
                let now = self.now;
                let process = self.process_mut(node);
                if matches!(job, Job::Fsync(..)) {
                    process.stalled_since.get_or_insert(now);
                }
                process.disk_jobs.push(job);
            }
            Job::Input(input) => self.step_node(node, input),
            Job::Cluster(job) => self.run_cluster_job(node, job),
            Job::Load => self.finish_loading(node),
            Job::DropData(socket_id) => self.drop_data_if_needed(node, socket_id),
            Job::CheckTransfer(socket_id) => self.check_transfer(node, socket_id),
            Job::FinishReload => self.finish_reload(node),
            Job::Store(persistent_state) => {
                if self.mutation != Some(Mutation::ServerSkipsStateWrite) {
                    self.kvd_mut(node).disk.persistent_state = (*persistent_state).clone();
                }
                persistent_state
                    .configuration
                    .iter()
                    .for_each(|configuration| self.record_decision(configuration));
                self.step_node(node, Input::Stored);
            }
            Job::SetRole(role) => self.apply_role(node, role),
            Job::ApplyAccess => {
                self.apply_access(node);
                self.step_node(node, Input::ServerChanged);
            }
            Job::Fsync(end_index, is_awaited) => self.finish_fsync(node, end_index, is_awaited),
            Job::CommitPatch => self.commit_patch(node),
            Job::Reconnect => self.connect_to_master(node),
            Job::SyncTimeout(socket_id) => self.handle_sync_timeout(node, socket_id),
            Job::RepeatAck(socket_id) => self.repeat_acknowledgement(node, socket_id),
            Job::Command(command) => self.execute_command(node, command),
            Job::AdvanceShutdown(shutdown) => self.advance_shutdown(node, shutdown),
        }
    }

    /// GROUP LEAVE.
    pub fn leave_group(&mut self, node: Node) {
        self.trace(format_args!("{node:?} is sent GROUP LEAVE"));
        self.process_mut(node).node.leave_group();
        self.step_node(node, Input::ServerChanged);
    }

    /// SIGTERM. The process exits a little later.
    pub fn stop(&mut self, node: Node) {
        if self.is_running(node) {
            self.trace(format_args!("{node:?} is sent SIGTERM"));
            let now = self.read_clock(node);
            let process = self.process_mut(node);
            process.is_stopping = true;
            let shutdown = Shutdown::leave_members(&mut process.node, now);
            self.step_node(node, Input::ServerChanged);
            self.advance_shutdown(node, shutdown);
        }
    }

    /// Writes are not stopped between the two waits, which is the worst case for safety.
    fn advance_shutdown(&mut self, node: Node, mut shutdown: Shutdown) {
        let now = self.read_clock(node);
        let failover_node = &mut self.process_mut(node).node;
        if shutdown.advance(failover_node, now) {
            if shutdown.is_syncing() {
                self.save(node);
                return self.crash(node);
            }
            shutdown = Shutdown::sync_data(failover_node, now);
            self.step_node(node, Input::ServerChanged);
        }
        self.schedule_job(SHUTDOWN_POLL_INTERVAL, node, Job::AdvanceShutdown(shutdown));
    }

    fn build_server_state(&self, node: Node) -> ServerState {
        let ServerModel { settings, disk, .. } = self.kvd(node);
        let process = self.process(node);
        let data = &process.data;
        let misreported_offset = disk
            .offset_before_rollback
            .filter(|_| self.mutation == Some(Mutation::ReportsOffsetBeforeRollback));
        let actual_blocker = self.find_write_blocker(node);
        let omits_blocker = actual_blocker.is_some() && self.mutation == Some(Mutation::OmitsWriteBlocker);
        let blocker = actual_blocker.filter(|_| !omits_blocker);
        let ineligible_reason = if blocker == Some(WriteBlocker::AofFailed) {
            Some(IneligibleReason::AofFailed("the disk is full".into()))
        } else {
            settings.is_ineligible.then(|| IneligibleReason::ReplicationHalted("injected fault".into()))
        };
        let stalled_since = process.stalled_since.filter(|_| self.mutation != Some(Mutation::OmitsDiskStall));
        let busy = process.busy_interval.filter(|(_, end_time)| self.now < *end_time);
        ServerState {
            is_loaded: process.is_loaded,
            replicaof: process.replicaof.map(Address::to_endpoint),
            last_master: process.last_master.map(Address::to_endpoint),
            upstream_run_id: process.upstream_run_id,
            is_link_up: process.is_link_up(),
            replication_ids: [data.replication_id]
                .into_iter()
                .chain(data.previous_id.map(|(id, _)| id))
                .collect(),
            offset: data.last_write.offset.max(misreported_offset.unwrap_or(0)),
            aof_offset: if omits_blocker { u64::MAX } else { self.get_aof_offset(node) },
            has_keys: self.has_keys(data.last_write) && process.dropped_data.is_none(),
            // A simulated server always belongs to the group, or may join it.
            cannot_be_enrolled: false,
            aof_id: disk.aof_id,
            is_fsync_always: settings.is_fsync_always,
            ineligible_reason,
            is_hung: busy.is_some_and(|(started_at, _)| self.now >= started_at + HANG_TIMEOUT),
            disk_stall: self.now.duration_since(stalled_since.unwrap_or(self.now)),
            engine_stall: self.now.duration_since(busy.map_or(self.now, |(started_at, _)| started_at)),
            write_blocker: blocker.filter(|blocker| *blocker != WriteBlocker::AofFailed),
            directory_id: disk.directory_id,
            wall_clock_ms: self.get_wall_clock_ms(node),
            replicas: self.list_replicas(node),
            has_kvd_replica: !process.replica_links.is_empty(),
            sentinel_id_prefixes: process.hello_subscribers.values().copied().collect(),
            priority: settings.priority,
            is_protection_enabled: settings.is_protection_enabled,
            sync_timeout: settings.sync_timeout,
            read_lease: settings.read_lease,
            has_served_read: process.has_served_read,
            are_replies_drained: process.access == ClientAccess::PauseWrites
                && process.pending_replies.is_empty(),
            max_members: settings.max_members,
            module_names: Vec::new(),
            min_members: if self.mutation == Some(Mutation::KeepsSlowMembers) {
                usize::MAX
            } else {
                settings.min_members
            },
        }
    }

    fn execute_action(&mut self, node: Node, action: Action) {
        match action {
            Action::Connect(link, addr) => {
                let socket_id = self.connect(node, Address::parse(&addr), Some(link));
                self.process_mut(node).links.insert(link, socket_id);
            }
            Action::Send(link, message) => {
                match &message {
                    Message::Status(status) => {
                        self.process_mut(node).dataset_id = status.dataset_id;
                        self.invariants.ineligible_servers.extend(
                            (status.ineligible_reason.is_some() || status.priority == 0).then_some(node),
                        );
                    }
                    Message::HeartbeatResponse(response) => {
                        self.check_heartbeat_response(node, response.term)
                    }
                    Message::LeaseRequest(_) => self.clients.lease_request_count += 1,
                    Message::PaxosRequest(_) => self.critical_step_count += 1,
                    _ => {}
                }
                if let Some(&socket_id) = self.process(node).links.get(&link) {
                    self.send_control_message(node, socket_id, message);
                }
            }
            Action::Close(link) => self
                .process_mut(node)
                .links
                .remove(&link)
                .into_iter()
                .for_each(|socket_id| self.close(socket_id)),
            Action::Store(persistent_state) => {
                let delay = self.sample_fsync_time(node);
                self.schedule_job(delay, node, Job::Store(persistent_state));
            }
            Action::SetRole(role) => {
                let delay = self.sample_duration(THREAD_WAKEUP_DELAY);
                self.schedule_job(delay, node, Job::SetRole(role));
            }
            Action::ReconnectReplication => self.reconnect_replication(node),
            Action::SyncEveryWrite(is_enabled) => {
                self.trace(format_args!("{node:?} syncs every write: {is_enabled}"));
                self.process_mut(node).syncs_every_write = is_enabled;
                if is_enabled {
                    self.begin_fsync(node, true);
                }
                self.acknowledge(node);
            }
            Action::Log(event) => self.trace(format_args!("{node:?}: {event}")),
        }
    }

    fn apply_role(&mut self, node: Node, role: Role) {
        self.apply_access(node);
        let process = self.process(node);
        self.trace(format_args!("{node:?} gets the role {role:?} with {:?}", process.data));
        let last_master = process.last_master.map(Address::to_endpoint);
        match role.plan_change(process.is_master, process.replicaof.is_some(), last_master) {
            RoleChange::Keep => {}
            RoleChange::Demote => {
                self.discard_pending_replies(node);
                self.replicate_from(node, None);
            }
            RoleChange::Detach => self.replicate_from(node, None),
            RoleChange::Follow(master) => self.replicate_from(node, Some(Address::parse(&master))),
            RoleChange::Promote => {
                self.start_without_lost_data(node);
                self.promote(node)
            }
        }
        if !role.is_transitional() {
            self.rewrite_config(node);
        }
        self.critical_step_count += 1;
        self.step_node(node, Input::RoleApplied);
        self.acknowledge(node);
        self.apply_access(node);
    }

    fn finish_loading(&mut self, node: Node) {
        let written_data = self.kvd(node).disk.get_written_data();
        let process = self.process_mut(node);
        process.data = match written_data {
            Some(data) if process.is_master => data.fork(process.data.replication_id),
            data => data.unwrap_or(process.data),
        };
        process.is_loaded = true;
        process.backlog_start = process.data.last_write.offset;
        self.step_node(node, Input::ServerChanged);
        self.connect_to_master(node);
        if self.is_cluster() {
            self.report_loaded_slots(node);
        }
    }

    pub(super) fn sample_fsync_time(&mut self, node: Node) -> Duration {
        self.sample_duration(self.fault_profile.fsync_time) + self.kvd(node).settings.disk_delay
    }

    /// Writes the last change of the data set to the page cache.
    pub(super) fn append_to_aof(&mut self, node: Node) {
        let mut data = self.process(node).data;
        data.previous_id.into_iter().for_each(|id| self.write_history.record_branch(data.replication_id, id));
        if self.mutation == Some(Mutation::AcknowledgesBeforeAofWrite) {
            data.last_write =
                self.write_history.find_ancestor(data.last_write, data.last_write.offset.saturating_sub(1));
        }
        let now = self.now;
        let server_model = self.kvd_mut(node);
        let process = server_model.process.as_mut().expect("the server is running");
        match server_model.disk_fault {
            _ if !server_model.settings.has_aof => {}
            None if process.has_uncommitted_patch => {}
            None => server_model.disk.append(data),
            Some(fault) => {
                process.has_unpersisted_write = true;
                process.stalled_since = process.stalled_since.or(fault.is_hang().then_some(now));
            }
        }
        self.start_pending_fsync(node);
    }

    /// Call it when the disk's fault has changed.
    pub(crate) fn resume_disk_jobs(&mut self, node: Node) {
        let Some(process) = &mut self.kvd_mut(node).process else { return };
        process.stalled_since = None;
        if std::mem::take(&mut process.is_replication_blocked) {
            process.busy_interval = None;
            // The replicas missed writes, and reconnect.
            self.close_replica_links_and_notify(node);
        }
        let process = self.process_mut(node);
        let jobs = std::mem::take(&mut process.disk_jobs);
        let had_unpersisted_write = std::mem::take(&mut process.has_unpersisted_write);
        jobs.into_iter().for_each(|job| self.schedule_job(Duration::ZERO, node, job));
        if had_unpersisted_write {
            self.append_to_aof(node);
            self.schedule_job(Duration::ZERO, node, Job::Fsync(0, false));
        }
    }

    /// Why the engine refuses writes.
    pub(super) fn find_write_blocker(&self, node: Node) -> Option<WriteBlocker> {
        let is_full = self.kvd(node).disk_fault == Some(DiskFault::Full);
        let process = self.process(node);
        let blocker = (is_full && process.has_unpersisted_write).then_some(WriteBlocker::AofFailed);
        blocker.or((self.now < process.writes_paused_until).then_some(WriteBlocker::Paused))
    }

    /// The offset up to which it may acknowledge or reply.
    pub(super) fn get_aof_offset(&self, node: Node) -> u64 {
        match self.waits_for_fsync(node) {
            _ if self.process(node).has_uncommitted_patch => match self.mutation {
                Some(Mutation::AcknowledgesBeforePatchCommit) => self.process(node).data.last_write.offset,
                _ => 0,
            },
            true => self.kvd(node).disk.synced.map_or(0, |data| data.last_write.offset),
            false if self.process(node).has_unpersisted_write => {
                self.kvd(node).disk.get_written_data().map_or(0, |data| data.last_write.offset)
            }
            false => self.process(node).data.last_write.offset,
        }
    }

    fn waits_for_fsync(&self, node: Node) -> bool {
        let settings = &self.kvd(node).settings;
        settings.has_aof
            && (settings.is_fsync_always || self.process(node).syncs_every_write)
            && self.mutation != Some(Mutation::SkipsFsync)
    }

    fn start_pending_fsync(&mut self, node: Node) {
        if self.waits_for_fsync(node)
            && !self.process(node).is_syncing
            && self.kvd(node).disk.unsynced_count() > 0
        {
            self.begin_fsync(node, false);
        }
    }

    fn begin_fsync(&mut self, node: Node, is_awaited: bool) {
        let delay =
            if self.kvd(node).settings.has_aof { self.sample_fsync_time(node) } else { Duration::ZERO };
        self.process_mut(node).is_syncing = true;
        self.schedule_job(delay, node, Job::Fsync(self.kvd(node).disk.appended_count(), is_awaited));
    }

    fn finish_fsync(&mut self, node: Node, end_index: usize, is_awaited: bool) {
        self.kvd_mut(node).disk.sync_to(end_index);
        self.process_mut(node).is_syncing = false;
        if is_awaited {
            self.step_node(node, Input::AofSynced);
        }
        self.start_pending_fsync(node);
        self.acknowledge(node);
        self.apply_watermark(node);
    }
}
