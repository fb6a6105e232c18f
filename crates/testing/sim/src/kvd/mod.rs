//! A model of `kvd` around its failover state machine, which is the shipped code.

mod cluster;
mod commands;
mod disk;
mod dropped_data;
mod replication;
mod rewind;
mod shell;

use std::collections::BTreeMap;
use std::time::Duration;

use kvd_failover::node::{
    ClientAccess, CommitWatermark, Input, Node as FailoverNode, PendingReplies, PersistentState, Role,
    Shutdown,
};
use kvd_failover::{
    CallError, DatasetId, LinkId, Reply, Request, RunId, SentinelId, ServerInfo, Time, Upstream,
    UpstreamLinkState,
};
use rand::RngExt;

pub(crate) use self::cluster::{ClusterFiles, ClusterJob, ClusterProcess, TransferFrame};
pub(crate) use self::commands::{ClientReply, Command, CommandKind};
pub(crate) use self::disk::{ConfigFile, Dataset, Disk};
use self::dropped_data::DroppedData;
pub(crate) use self::replication::Frame;
use self::replication::{MasterLink, ReplicaLink};
use crate::address::Address;
use crate::liveness::LivenessState;
use crate::simulation::{Node, Sim, SimEvent, get_initial_master};
use crate::sockets::SocketId;
use crate::write_history::Write;
use crate::{DiskFault, ms};

#[derive(Clone, Copy, Debug)]
pub struct Settings {
    pub priority: u32,
    pub is_protection_enabled: bool,
    pub has_aof: bool,
    pub is_fsync_always: bool,
    pub sync_timeout: Duration,
    pub read_lease: Duration,
    pub max_members: usize,
    pub min_members: usize,
    /// Whether the config file can be written.
    pub rewrites_config: bool,
    pub load_time: Duration,
    pub full_sync_time: Duration,
    /// A full sync does not fit in memory beside the old data.
    pub lacks_sync_memory: bool,
    /// Without this and an AOF, data that is dropped for a full sync is lost if the sync fails.
    pub can_write_snapshot_copy: bool,
    /// Otherwise a tail needs a full sync, as if it had a FLUSHALL.
    pub can_rewind: bool,
    /// Added to every fsync.
    pub disk_delay: Duration,
    pub is_ineligible: bool,
}

impl Default for Settings {
    fn default() -> Self {
        Settings {
            priority: Upstream::DEFAULT_PRIORITY,
            is_protection_enabled: true,
            has_aof: true,
            is_fsync_always: false,
            sync_timeout: ms(250),
            read_lease: ms(20),
            max_members: 3,
            min_members: 2,
            rewrites_config: true,
            load_time: ms(5),
            full_sync_time: ms(20),
            lacks_sync_memory: false,
            can_write_snapshot_copy: true,
            can_rewind: true,
            disk_delay: Duration::ZERO,
            is_ineligible: false,
        }
    }
}

/// An injected bug: the code around the state machines violates its contract with them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mutation {
    AcknowledgesBeforeAofWrite,
    AcknowledgesAfterFencing,
    AcknowledgesBeforePatchCommit,
    IgnoresCommitOffset,
    IgnoresLease,
    AcknowledgesWithoutLease,
    SendsPendingRepliesAfterDemotion,
    SkipsFsync,
    ServerSkipsStateWrite,
    SentinelSkipsStateWrite,
    ReusesReplicationId,
    ReusesBootId,
    ReusesDirectoryId,
    ReportsOffsetBeforeRollback,
    SkipsDataPreservation,
    DropsDataWithoutPermission,
    OmitsBranchLossEvent,
    OmitsDiskStall,
    DropsPeerMessages,
    KeepsSlowMembers,
    OmitsWriteBlocker,
    IgnoresClockOffset,
    ReportsReadyBeforeCommit,
    OmitsWritesFromTransfer,
    ReadsBlockedSlots,
    KeepsObsoleteKeys,
    DropsGossipedConfigurations,
    OmitsResponses,
    OmitsShardId,
}

pub struct ServerModel {
    pub settings: Settings,
    /// How many full syncs it has received.
    pub full_sync_count: usize,
    pub rewind_count: usize,
    /// How often it has preserved its data before a full sync or a rewind.
    pub preserved_copy_count: usize,
    pub(crate) disk_fault: Option<DiskFault>,
    pub(crate) backup: Option<Disk>,
    pub(crate) config: ConfigFile,
    pub(crate) disk: Disk,
    pub(crate) cluster_files: ClusterFiles,
    pub(crate) process: Option<Box<Process>>,
}

impl ServerModel {
    pub(crate) fn new(node: Node, settings: Settings) -> Self {
        let config = ConfigFile { replicaof: get_initial_master(node).map(Address::initial), group_id: None };
        ServerModel {
            settings,
            full_sync_count: 0,
            rewind_count: 0,
            preserved_copy_count: 0,
            disk_fault: None,
            backup: None,
            config,
            disk: Disk::default(),
            cluster_files: ClusterFiles::default(),
            process: None,
        }
    }

    /// The last write that it has, or would have after a start.
    pub(crate) fn get_last_write(&self) -> Write {
        let loaded_process = self.process.as_ref().filter(|process| process.is_loaded);
        loaded_process
            .map(|process| process.data)
            .or(self.disk.get_written_data())
            .map(|data| data.last_write)
            .unwrap_or_default()
    }
}

pub(crate) struct Process {
    pub node: FailoverNode,
    pub cluster: Option<Box<ClusterProcess>>,
    pub run_id: RunId,
    /// From the node's last status.
    pub dataset_id: Option<DatasetId>,
    pub data: Dataset,
    /// The sentinels that subscribe to hello messages here.
    pub hello_subscribers: BTreeMap<Node, SentinelId>,
    is_loaded: bool,
    dropped_data: Option<DroppedData>,
    /// The start and the end of a long command.
    busy_interval: Option<(Time, Time)>,
    links: BTreeMap<LinkId, SocketId>,
    syncs_every_write: bool,
    is_syncing: bool,
    has_unpersisted_write: bool,
    /// The AOF still has the data from before a rewind.
    has_uncommitted_patch: bool,
    is_replication_blocked: bool,
    /// Since when work on the AOF has been blocked.
    stalled_since: Option<Time>,
    /// The jobs that wait for a hung disk.
    disk_jobs: Vec<Job>,
    pub is_stopping: bool,
    pub liveness: LivenessState,

    is_master: bool,
    replicaof: Option<Address>,
    /// The `replicaof` setting before the server became a replica without a master.
    last_master: Option<Address>,
    master_link: Option<MasterLink>,
    /// The process at `replicaof` that the node last accepted.
    upstream_run_id: Option<RunId>,
    link_lost_at: Option<Time>,
    reconnect_delay: Duration,
    replica_links: Vec<ReplicaLink>,
    backlog_start: u64,

    /// The value that the engine has, which follows the node's after a delay.
    access: ClientAccess,
    watermark: CommitWatermark,
    writes_paused_until: Time,
    /// The offset at which it became master.
    promotion_offset: u64,
    paused_commands: Vec<Command>,
    /// Each is on its own connection.
    pending_replies: Vec<(ClientReply, PendingReplies)>,
    /// How often it has discarded its pending replies.
    reply_generation: u64,
    /// The latest time beyond which a reply has needed the lease to extend.
    awaited_lease_time: Option<Time>,
    has_served_read: bool,
}

impl Process {
    fn has_lost_data(&self) -> bool {
        self.dropped_data == Some(DroppedData::Lost)
    }

    pub fn reports_master_role(&self) -> bool {
        self.is_master && self.access != ClientAccess::Reject
    }
}

/// Work that a server completes later.
pub(crate) enum Job {
    Load,
    DropData(SocketId),
    CheckTransfer(SocketId),
    FinishReload,
    Input(Input),
    Store(Box<PersistentState>),
    SetRole(Role),
    ApplyAccess,
    /// The AOF is synced up to this entry, and whether the node waits for that.
    Fsync(usize, bool),
    CommitPatch,
    Reconnect,
    SyncTimeout(SocketId),
    RepeatAck(SocketId),
    Command(Command),
    AdvanceShutdown(Shutdown),
    Cluster(ClusterJob),
}

impl Job {
    pub fn needs_engine(&self) -> bool {
        matches!(
            self,
            Job::SetRole(_)
                | Job::ApplyAccess
                | Job::Command(_)
                | Job::Cluster(ClusterJob::ApplyEngineAction | ClusterJob::BlockSlots(_))
        )
    }

    fn is_blocked_by(&self, fault: DiskFault) -> bool {
        match self {
            Job::Store(_) | Job::Fsync(..) | Job::Cluster(ClusterJob::StoreState(_)) => fault.is_hang(),
            Job::Cluster(ClusterJob::StoreNodes(_)) => true,
            _ => false,
        }
    }
}

impl Sim {
    pub fn kvd(&self, node: Node) -> &ServerModel {
        &self.kvd_servers[node.index()]
    }

    pub fn kvd_mut(&mut self, node: Node) -> &mut ServerModel {
        &mut self.kvd_servers[node.index()]
    }

    pub fn get_node(&self, node: Node) -> &FailoverNode {
        &self.process(node).node
    }

    pub(crate) fn process(&self, node: Node) -> &Process {
        self.kvd(node).process.as_ref().expect("the server is running")
    }

    pub(crate) fn process_mut(&mut self, node: Node) -> &mut Process {
        self.kvd_mut(node).process.as_mut().expect("the server is running")
    }

    /// Keeps the engine in one command for this long.
    pub fn run_script(&mut self, node: Node, duration: Duration) {
        if self.is_running(node) && self.get_busy_deadline(node).is_none() {
            self.trace(format_args!("{node:?} is busy for {duration:?}"));
            self.process_mut(node).busy_interval = Some((self.now, self.now + duration));
        }
    }

    pub(crate) fn kill_long_script(&mut self, node: Node) {
        let max_end_time = self.now + ms(1000);
        let busy_interval =
            self.kvd_mut(node).process.as_mut().and_then(|process| process.busy_interval.as_mut());
        busy_interval.into_iter().for_each(|(_, end_time)| *end_time = max_end_time.min(*end_time));
    }

    /// Whether a `CLIENT PAUSE` is in effect.
    pub fn has_paused_writes(&self, node: Node) -> bool {
        self.now < self.process(node).writes_paused_until
    }

    /// SAVE.
    pub fn save(&mut self, node: Node) {
        if let ServerModel { process: Some(process), disk, disk_fault: None, .. } = self.kvd_mut(node)
            && process.is_loaded
        {
            disk.replace(process.data);
        }
    }

    pub(crate) fn get_busy_deadline(&self, node: Node) -> Option<Time> {
        let server_model = self.kvd_servers.get(node.index()).filter(|_| matches!(node, Node::Server(_)))?;
        server_model
            .process
            .as_ref()?
            .busy_interval
            .map(|(_, end_time)| end_time)
            .filter(|end_time| self.now < *end_time)
    }

    pub(crate) fn boot_kvd(&mut self, node: Node) {
        let run_id = self.generate_id();
        let replication_id = self.generate_id();
        let aof_id = self.generate_id();
        let directory_id = self.generate_id();

        let now = self.read_clock(node);
        let boot_id = self.host(node).boot_id;
        let seed = self.random.random();
        self.kvd_mut(node).disk.directory_id.get_or_insert(directory_id);
        let cluster = self.is_cluster().then(|| self.build_cluster_process(node, run_id));
        let ServerModel { settings, config, disk, process, .. } = self.kvd_mut(node);
        if let Some(cluster) = &cluster {
            *config = ConfigFile { replicaof: None, group_id: Some(cluster.core.shard_id()) };
        }
        disk.aof_id = settings.has_aof.then(|| disk.aof_id.unwrap_or(aof_id));
        let failover_node =
            FailoverNode::start(now, run_id, boot_id, disk.persistent_state.clone(), config.group_id, seed);
        let is_unmanaged = !failover_node.starts_idle();
        *process = Some(Box::new(Process {
            cluster,
            run_id,
            dataset_id: None,
            data: Dataset { last_write: Write::default(), replication_id, previous_id: None },
            hello_subscribers: BTreeMap::new(),
            is_loaded: false,
            dropped_data: None,
            busy_interval: None,
            links: BTreeMap::new(),
            syncs_every_write: false,
            is_syncing: false,
            has_unpersisted_write: false,
            has_uncommitted_patch: false,
            is_replication_blocked: false,
            stalled_since: None,
            disk_jobs: Vec::new(),
            is_stopping: false,
            liveness: LivenessState::default(),
            is_master: is_unmanaged && config.replicaof.is_none(),
            replicaof: config.replicaof.filter(|_| is_unmanaged),
            last_master: config.replicaof,
            master_link: None,
            upstream_run_id: None,
            link_lost_at: None,
            reconnect_delay: Duration::ZERO,
            replica_links: Vec::new(),
            backlog_start: 0,
            access: failover_node.client_access(),
            watermark: failover_node.commit_watermark(),
            writes_paused_until: Time::ZERO,
            promotion_offset: 0,
            paused_commands: Vec::new(),
            pending_replies: Vec::new(),
            reply_generation: 0,
            awaited_lease_time: None,
            has_served_read: false,
            node: failover_node,
        }));
        let load_time = settings.load_time;
        self.trace(format_args!("{node:?} has run id {run_id}"));
        self.schedule_job(load_time, node, Job::Load);
        self.set_timer(node, now);
        if self.is_cluster() {
            self.execute_cluster_actions(node);
        }
    }

    pub(crate) fn schedule_job(&mut self, delay: Duration, node: Node, job: Job) {
        self.schedule(self.now + delay, node, SimEvent::Job(job));
    }

    pub(crate) fn serve_as_kvd(
        &mut self,
        node: Node,
        from: Node,
        request: Request,
    ) -> Result<Reply, CallError> {
        if let Some(id) = self.sentinels[from.index()].get_running_id() {
            self.process_mut(node).hello_subscribers.insert(from, id);
        }
        match request {
            Request::Info => return Ok(Reply::Info(Box::new(self.build_kvd_report(node)))),
            Request::Hello(view) => {
                let listeners = Vec::from_iter(self.process(node).hello_subscribers.keys().copied());
                self.publish_hello(node, from, view, listeners);
            }
            Request::ReplicaOf(master) => {
                if !self.replicaof(node, master.as_ref().map(Node::from_addr)) {
                    return Ok(Reply::Rejected("ERR This server takes its role from its group".into()));
                }
                self.close_connections(node, Some(from));
            }
            Request::PauseWrites(duration) => {
                self.process_mut(node).writes_paused_until = self.now + duration;
                return Ok(Reply::Info(Box::new(self.build_kvd_report(node))));
            }
            Request::UnpauseWrites => self.process_mut(node).writes_paused_until = Time::ZERO,
            _ => {}
        }
        Ok(Reply::Ok)
    }

    /// REPLICAOF and CONFIG REWRITE. False if it is refused.
    pub fn replicaof(&mut self, node: Node, master: Option<Node>) -> bool {
        if !self.process(node).is_loaded && !(master.is_some() && self.process(node).has_lost_data()) {
            return false;
        }
        self.trace(format_args!("{node:?} is sent REPLICAOF {master:?}"));
        let master = master.map(|master| self.get_address(master));
        if self.get_node(node).group_id().is_some() {
            let outcome = self.process_mut(node).node.request_role(master.map(Address::to_endpoint));
            self.step_node(node, Input::ServerChanged);
            return outcome.is_ok();
        }
        match master {
            Some(_) => self.replicate_from(node, master),
            None => self.promote(node),
        }
        self.rewrite_config(node);
        true
    }

    fn rewrite_config(&mut self, node: Node) {
        let process = self.process_mut(node);
        process.last_master = process.replicaof;
        let config = ConfigFile { replicaof: process.replicaof, group_id: process.node.group_id() };
        if self.kvd(node).settings.rewrites_config {
            self.kvd_mut(node).config = config;
        }
    }

    fn build_kvd_report(&self, node: Node) -> ServerInfo {
        let process = self.process(node);
        let build_upstream = || Upstream {
            master: process.replicaof.map_or(kvd_failover::Endpoint::new("?", 0), Address::to_endpoint),
            link_state: match process.link_lost_at {
                _ if process.is_link_up() => UpstreamLinkState::Up,
                Some(lost_at) => UpstreamLinkState::DownFor(self.now.duration_since(lost_at)),
                None => UpstreamLinkState::NeverUp,
            },
            priority: if process.is_loaded { self.kvd(node).settings.priority } else { 0 },
            is_announced: true,
        };
        ServerInfo {
            run_id: process.run_id.into(),
            upstream: (!process.reports_master_role()).then(build_upstream),
            offset: process.data.last_write.offset,
            replication_id: process.data.replication_id.into(),
            previous_replication_id: process.data.previous_id.map(|(id, _)| id.into()).unwrap_or_default(),
            replicas: self.list_replicas(node),
            is_loading: !process.is_loaded,
            has_keys: process.data.last_write.offset > 0,
            supports_protection: true,
            text: String::new(),
        }
    }
}
