//! A server: the shipped [`Node`] in a minimal shell that keeps the contract of its inputs and actions.

use std::time::Duration;

use kvd_failover::node::{
    Action, BarrierSnapshot, ClientAccess, CommitWatermark, Input, LinkInitiator, Node, PendingReplies,
    PersistentState, Role, RoleChange, ServerState, Shutdown, SyncPermission,
};
use kvd_failover::{DatasetId, LinkId, Message, RunId, Time};

use super::history::{CATCH_UP, History, LEASE_RENEWAL, WriteSet};
use super::network::{Actor, Channel, ChannelKind, ConnectionId, Job, Network, Packet};
use super::{CrashKind, Mutation};
use crate::{build_addr, build_id};

/// The shared state that an actor can access.
pub struct Context<'a> {
    pub now: Time,
    pub network: &'a mut Network,
    pub history: &'a mut History,
    pub mutation: Option<Mutation>,
}

/// The state that outlives a process.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Host {
    pub index: usize,
    run_count: u8,
    boot_count: u8,
    aof_count: u8,
    pub persistent_state: PersistentState,
    /// The contents of the AOF.
    pub data: WriteSet,
    /// The part of `data` that is synced.
    synced: WriteSet,
    pub replicaof: Option<usize>,
    pub sync_timeout: Duration,
    pub read_lease: Duration,
    pub is_protection_enabled: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Process {
    pub run_id: RunId,
    pub node: Node,
    pub dataset_id: Option<DatasetId>,
    pub is_eligible: bool,
    pub is_master: bool,
    pub watermark: CommitWatermark,
    /// How often it has discarded its pending replies.
    reply_generation: u64,
    client: Client,
    pub shutdown: Option<Shutdown>,
    /// Its shutdown is complete.
    pub is_exiting: bool,
    syncs_every_write: bool,
    links: Vec<(ConnectionId, Actor, LinkId)>,
    replicaof: Option<usize>,
    upstream: Option<Upstream>,
    replica_links: Vec<(ConnectionId, Actor, RunId)>,
}

/// A connection that reads every write as soon as the master has it. The reply at position `n` shows the first
/// `n + 1` writes of `read_writes`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
struct Client {
    read_writes: WriteSet,
    replies: PendingReplies,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Upstream {
    connection: ConnectionId,
    actor: Actor,
    run_id: Option<RunId>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Server {
    pub host: Host,
    pub process: Option<Process>,
}

/// A running server with its context.
pub struct Shell<'a, 'b> {
    host: &'a mut Host,
    pub process: &'a mut Process,
    cx: &'a mut Context<'b>,
}

impl Server {
    pub fn new(index: usize, sync_timeout: Duration, read_lease: Duration) -> Self {
        let host = Host {
            index,
            run_count: 0,
            boot_count: 0,
            aof_count: 0,
            persistent_state: PersistentState::default(),
            data: WriteSet::default(),
            synced: WriteSet::default(),
            replicaof: (index > 0).then_some(0),
            sync_timeout,
            read_lease,
            is_protection_enabled: true,
        };
        Server { host, process: None }
    }

    pub fn borrow_shell<'a, 'b>(&'a mut self, cx: &'a mut Context<'b>) -> Option<Shell<'a, 'b>> {
        Some(Shell { host: &mut self.host, process: self.process.as_mut()?, cx })
    }

    pub fn run_job(&mut self, cx: &mut Context, channel: Channel, job: Job) {
        if job == Job::Start {
            self.start(cx.now);
        }
        match (self.borrow_shell(cx), job) {
            (Some(mut shell), job) => shell.run_job(channel, job),
            (None, Job::Packet(connection, Packet::Open | Packet::Psync(..))) => {
                cx.network.send(channel.reversed(), connection, Packet::Close)
            }
            (None, _) => {}
        }
    }

    fn start(&mut self, now: Time) {
        let host = &mut self.host;
        host.run_count += 1;
        let run_id = build_id("run", host.index, host.run_count);
        let boot_id = build_id("boot", host.index, host.boot_count);
        let seed = (host.index as u64) << 8 | u64::from(host.run_count);
        let node = Node::start(now, run_id, boot_id, host.persistent_state.clone(), None, seed);
        let is_unmanaged = !node.starts_idle();
        self.process = Some(Process {
            run_id,
            node,
            dataset_id: None,
            is_eligible: true,
            is_master: is_unmanaged && host.replicaof.is_none(),
            watermark: CommitWatermark::UNLIMITED,
            reply_generation: 0,
            client: Client::default(),
            shutdown: None,
            is_exiting: false,
            syncs_every_write: false,
            links: Vec::new(),
            replicaof: host.replicaof.filter(|_| is_unmanaged),
            upstream: None,
            replica_links: Vec::new(),
        });
    }

    /// The next start is scheduled at once. Packets that it has sent stay in transit.
    pub fn crash(&mut self, cx: &mut Context, crash_kind: CrashKind) {
        if let Some(mut shell) = self.borrow_shell(cx) {
            shell.disconnect_from_master();
            shell.close_replica_links();
            for (connection, actor, _) in std::mem::take(&mut shell.process.links) {
                shell.send(ChannelKind::Control, actor, connection, Packet::Close);
            }
        }
        self.process = None;
        let local_actor = Actor::Server(self.host.index);
        let host = &mut self.host;
        if cx.mutation == Some(Mutation::AcknowledgesBeforeAofWrite) {
            host.data = host.data.truncate(host.data.offset().saturating_sub(1));
        }
        if crash_kind == CrashKind::Disk {
            host.persistent_state = PersistentState::default();
            host.synced = WriteSet::default();
            host.aof_count += 1;
        }
        if crash_kind != CrashKind::Process {
            host.data = host.synced;
            host.boot_count += u8::from(cx.mutation != Some(Mutation::BootIdIsReused));
        }
        cx.network.jobs.retain(|(channel, _)| !(channel.is_local() && channel.to == local_actor));
        cx.network.schedule(local_actor, ChannelKind::Timer, Job::Start);
    }
}

impl Shell<'_, '_> {
    fn run_job(&mut self, channel: Channel, job: Job) {
        match job {
            Job::Packet(connection, packet) if channel.kind == ChannelKind::Control => {
                self.handle_control_packet(channel.from, connection, packet)
            }
            Job::Packet(connection, packet) => {
                self.handle_replication_packet(channel.from, connection, packet)
            }
            Job::Start | Job::Tick => {
                self.handle(Input::ServerChanged);
                self.connect_to_master();
                self.write();
            }
            Job::Deadline => self.handle(Input::ServerChanged),
            Job::SetRole(role) => self.apply_role(role),
            Job::Store(persistent_state) => {
                self.host.persistent_state = *persistent_state;
                self.handle(Input::Stored);
            }
            Job::Sync => {
                self.host.synced = self.host.data;
                self.process.syncs_every_write = true;
                self.handle(Input::AofSynced);
            }
        }
    }

    pub fn handle(&mut self, input: Input) {
        let host = &*self.host;
        let process = &mut *self.process;
        let upstream = process.upstream.and_then(|upstream| upstream.run_id);
        let server_state = ServerState {
            is_loaded: true,
            replicaof: process.replicaof.map(build_addr),
            upstream_run_id: upstream,
            is_link_up: upstream.is_some(),
            offset: host.data.offset(),
            aof_offset: u64::MAX,
            aof_id: Some(build_id("aof", 0, host.aof_count)),
            has_kvd_replica: !process.replica_links.is_empty(),
            priority: 100,
            is_protection_enabled: host.is_protection_enabled,
            sync_timeout: host.sync_timeout,
            read_lease: host.read_lease,
            has_served_read: true,
            are_replies_drained: process.node.client_access() == ClientAccess::PauseWrites,
            max_members: 3,
            min_members: 2,
            ..ServerState::default()
        };
        process.node.handle(self.cx.now, server_state, input);
        self.release_replies();
        while let Some(action) = self.process.node.poll_action() {
            self.execute_action(action);
        }
        if self.process.node.next_deadline() <= self.cx.now {
            self.schedule(ChannelKind::Timer, Job::Deadline);
        }
        self.advance_shutdown();
    }

    /// Writes are not stopped between the two waits, which is the worst case for safety.
    fn advance_shutdown(&mut self) {
        let Process { node, shutdown: Some(shutdown), is_exiting, .. } = &mut *self.process else { return };
        if !shutdown.advance(node, self.cx.now) {
            return;
        }
        *is_exiting = shutdown.is_syncing();
        if !*is_exiting {
            *shutdown = Shutdown::sync_data(node, self.cx.now);
            self.handle(Input::ServerChanged);
        }
    }

    /// Passes a message in as if a sentinel had just sent it.
    pub fn inject_sentinel_message(&mut self, message: Message) {
        let link = self.process.links.iter().find(|(_, actor, _)| matches!(actor, Actor::Sentinel(_)));
        if let Some(&(.., link)) = link {
            self.handle(Input::Received(link, message));
        }
    }

    fn execute_action(&mut self, action: Action) {
        match action {
            Action::Connect(link, to) => {
                let to = Actor::Server(to.port.into());
                let connection =
                    self.cx.network.open(self.get_channel(ChannelKind::Control, to), Packet::Open);
                self.process.links.push((connection, to, link));
                self.handle(Input::Opened(link, build_addr(self.host.index)));
            }
            Action::Send(link, message) => {
                match &message {
                    Message::Configuration(configuration) => self.cx.history.record_decision(configuration),
                    Message::Status(status) => {
                        self.process.dataset_id = status.dataset_id;
                        self.process.is_eligible = status.ineligible_reason.is_none();
                        // The modelled sentinels need a status only to acknowledge a bootstrap.
                        if status.group_id.is_some() {
                            return;
                        }
                    }
                    Message::LeaseGrant(_) => self.cx.history.record_property(LEASE_RENEWAL, true),
                    _ => {}
                }
                if let Some(&(connection, to, _)) = self.process.links.iter().find(|entry| entry.2 == link) {
                    self.send(ChannelKind::Control, to, connection, Packet::Message(message));
                }
            }
            Action::Close(link) => {
                if let Some(index) = self.process.links.iter().position(|entry| entry.2 == link) {
                    let (connection, to, _) = self.process.links.remove(index);
                    self.send(ChannelKind::Control, to, connection, Packet::Close);
                }
            }
            Action::Store(persistent_state) => {
                self.schedule(ChannelKind::StateFile, Job::Store(persistent_state))
            }
            Action::SetRole(role) => self.schedule(ChannelKind::Engine, Job::SetRole(role)),
            Action::ReconnectReplication => {
                self.disconnect_from_master();
                self.connect_to_master();
            }
            Action::SyncEveryWrite(true) => self.schedule(ChannelKind::Aof, Job::Sync),
            Action::SyncEveryWrite(false) => self.process.syncs_every_write = false,
            Action::Log(_) => {}
        }
    }

    fn handle_control_packet(&mut self, from: Actor, connection: ConnectionId, packet: Packet) {
        match (packet, self.process.links.iter().position(|entry| entry.0 == connection)) {
            (Packet::Open, _) => {
                let initiator = if let Actor::Server(_) = from {
                    LinkInitiator::Replica
                } else {
                    LinkInitiator::Sentinel
                };
                let link = self.process.node.accept_link(self.cx.now, initiator);
                self.process.links.push((connection, from, link));
                self.handle(Input::ServerChanged);
            }
            (Packet::Message(message), Some(index)) => {
                self.handle(Input::Received(self.process.links[index].2, message))
            }
            (Packet::Close, Some(index)) => {
                let (.., link) = self.process.links.remove(index);
                self.handle(Input::Closed(link));
            }
            _ => {}
        }
    }

    fn apply_role(&mut self, role: Role) {
        let last_master = self.host.replicaof.map(build_addr);
        match role.plan_change(self.process.is_master, self.process.replicaof.is_some(), last_master) {
            RoleChange::Keep => {}
            RoleChange::Demote => {
                if self.cx.mutation != Some(Mutation::KeepsPendingReplies) {
                    self.process.reply_generation += 1;
                }
                self.set_replication(false, None);
            }
            RoleChange::Detach => self.set_replication(false, None),
            RoleChange::Follow(master) => self.set_replication(false, Some(master.port.into())),
            RoleChange::Promote => self.set_replication(true, None),
        }
        if !role.is_transitional() {
            self.host.replicaof = self.process.replicaof;
        }
        self.cx.history.record_property(CATCH_UP, matches!(role, Role::CatchUp(..)));
        self.connect_to_master();
        self.handle(Input::RoleApplied);
    }

    fn set_replication(&mut self, is_master: bool, replicaof: Option<usize>) {
        if std::mem::replace(&mut self.process.replicaof, replicaof) != replicaof {
            self.disconnect_from_master();
        }
        if std::mem::replace(&mut self.process.is_master, is_master) != is_master {
            self.close_replica_links();
        }
    }

    /// Applies the node's watermark, and sends every reply that may be sent.
    fn release_replies(&mut self) {
        let mut watermark = self.process.node.commit_watermark();
        if self.cx.mutation == Some(Mutation::IgnoresLease) && watermark != CommitWatermark::BLOCKED {
            watermark.lease_deadline = Time::MAX;
        }
        for update in watermark.iter_updates(self.process.watermark) {
            self.process.watermark.apply_update(update);
            self.poll_client(false);
        }
        self.poll_client(self.process.is_master);
    }

    /// Sends the client's replies that are released. If `reads`, it first reads the writes that it has not read.
    fn poll_client(&mut self, reads: bool) {
        let process = &mut *self.process;
        let client = &mut process.client;
        let barrier = BarrierSnapshot {
            now: self.cx.now,
            watermark: process.watermark,
            aof_offset: u64::MAX,
            stream_end: client.read_writes.offset(),
            generation: process.reply_generation,
        };
        let new_client = || Client { replies: PendingReplies::new(barrier.generation), ..Client::default() };
        // The invariants do not cover replies outside a group.
        if process.node.configuration().is_none() {
            return *client = new_client();
        }
        if reads {
            if !self.host.data.includes(client.read_writes) {
                *client = new_client();
            }
            for position in client.read_writes.offset()..self.host.data.offset() {
                client.replies.add_reply(position as usize, position + 1, &barrier);
            }
            client.read_writes = self.host.data;
        }
        let sent_count =
            client.replies.release(&barrier, &barrier).map_or(u64::MAX, |position| position as u64);
        if client.replies.is_discarded() {
            *client = new_client();
        } else {
            self.cx.history.record_visible(client.read_writes.truncate(sent_count));
        }
    }

    pub fn write(&mut self) {
        if self.process.is_master && self.process.node.client_access() == ClientAccess::Open {
            let mut data = self.host.data;
            self.cx.history.append_write(&mut data);
            self.append(data);
            self.release_replies();
        }
    }

    fn append(&mut self, data: WriteSet) {
        let skips_sync = self.cx.mutation == Some(Mutation::ReplicaAcknowledgesBeforeSync)
            && !self.process.is_master
            || self.cx.mutation == Some(Mutation::MasterRepliesBeforeSync) && self.process.is_master;
        // A full sync is durable before it replaces anything.
        if self.process.syncs_every_write && !skips_sync || !data.includes(self.host.data) {
            self.host.synced = data;
        }
        self.host.data = data;
        for (connection, to, _) in self.process.replica_links.clone() {
            self.send(ChannelKind::Stream, to, connection, Packet::Stream(self.process.run_id, data));
        }
    }

    fn handle_replication_packet(&mut self, from: Actor, connection: ConnectionId, packet: Packet) {
        let replica_link =
            self.process.replica_links.iter().position(|replica_link| replica_link.0 == connection);
        let upstream = self.process.upstream.filter(|upstream| upstream.connection == connection);
        match (packet, replica_link, upstream) {
            (Packet::Psync(run_id, data), ..) => {
                let is_link_up = self.process.upstream.is_some_and(|upstream| upstream.run_id.is_some());
                let is_accepted = match self.process.node.get_sync_permission(Some(run_id), None) {
                    SyncPermission::Allowed => self.process.is_master || is_link_up,
                    SyncPermission::PartialOnly => self.host.data.includes(data),
                    SyncPermission::Denied => false,
                };
                if is_accepted {
                    self.process.replica_links.retain(|replica_link| replica_link.2 != run_id);
                    self.process.replica_links.push((connection, from, run_id));
                }
                let response = if is_accepted {
                    Packet::Stream(self.process.run_id, self.host.data)
                } else {
                    Packet::Close
                };
                self.send(ChannelKind::Stream, from, connection, response);
            }
            (Packet::Stream(run_id, data), _, Some(upstream)) => {
                let can_replicate = self.process.node.permit_acknowledgement(Some(run_id), self.cx.now);
                if upstream.run_id.is_none() && !can_replicate {
                    return self.disconnect_from_master();
                }
                if !data.includes(self.host.data) {
                    self.close_replica_links();
                }
                self.append(data);
                if can_replicate {
                    self.send(ChannelKind::Stream, from, connection, Packet::Ack(data.offset()));
                }
                if upstream.run_id.is_none() {
                    self.process.upstream = Some(Upstream { run_id: Some(run_id), ..upstream });
                    self.handle(Input::ServerChanged);
                }
            }
            (Packet::Ack(offset), Some(index), _) => {
                let run_id = self.process.replica_links[index].2;
                self.process.node.acknowledge(run_id, offset, self.cx.now, self.host.data.offset());
                self.release_replies();
                if self.process.node.next_deadline() <= self.cx.now {
                    self.schedule(ChannelKind::Timer, Job::Deadline);
                }
            }
            (Packet::Close, Some(index), _) => {
                let (.., run_id) = self.process.replica_links.remove(index);
                self.handle(Input::ReplicaDisconnected(run_id));
            }
            (Packet::Close, _, Some(_)) => self.process.upstream = None,
            _ => {}
        }
    }

    fn connect_to_master(&mut self) {
        if let (Some(master), None) = (self.process.replicaof, self.process.upstream) {
            let actor = Actor::Server(master);
            let psync = Packet::Psync(self.process.run_id, self.host.data);
            let connection = self.cx.network.open(self.get_channel(ChannelKind::Stream, actor), psync);
            self.process.upstream = Some(Upstream { connection, actor, run_id: None });
        }
    }

    fn disconnect_from_master(&mut self) {
        if let Some(Upstream { connection, actor, .. }) = self.process.upstream.take() {
            self.send(ChannelKind::Stream, actor, connection, Packet::Close);
        }
    }

    fn close_replica_links(&mut self) {
        for (connection, to, _) in std::mem::take(&mut self.process.replica_links) {
            self.send(ChannelKind::Stream, to, connection, Packet::Close);
        }
    }

    fn get_channel(&self, kind: ChannelKind, to: Actor) -> Channel {
        Channel { kind, from: Actor::Server(self.host.index), to }
    }

    fn send(&mut self, kind: ChannelKind, to: Actor, connection: ConnectionId, packet: Packet) {
        self.cx.network.send(self.get_channel(kind, to), connection, packet);
    }

    fn schedule(&mut self, kind: ChannelKind, job: Job) {
        self.cx.network.schedule(Actor::Server(self.host.index), kind, job);
    }
}
