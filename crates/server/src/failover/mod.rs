//! The server's part in a protected group: sockets, files and the clock around [`Node`].
//!
//! Control links run on their own thread, which never waits for the engine or the disk.

mod commands;
mod dropped_data;
mod effects;
mod enrolment;
mod links;
mod persistent_state;
mod replicaof;
mod replication_hooks;
mod restore;
mod server_state;
mod shard;
mod shutdown;

use std::collections::HashMap;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use kvd_config::Endpoint;
use kvd_engine::{Engine, Info};
use kvd_failover::node::{
    Action, BarrierUpdate, ClientAccess, CommitWatermark, Input, Node, PersistentState,
};
use kvd_failover::{BootId, DirectoryId, GroupId, LinkId, Message, ProtectionState, RunId, Time};
use kvd_runtime::{CommitLimit, StartError, read_boot_time};
use parking_lot::Mutex;
use tokio::runtime::{Builder, Runtime};
use tokio::sync::mpsc::UnboundedSender;
use tokio::sync::{Notify, watch};

use crate::Server;
pub use commands::COMMANDS;
use persistent_state::GroupStateFile;
pub use replicaof::request_role;
use server_state::ObservedState;
pub use server_state::read_directory_id;

/// A replica needs much less to follow a new master, unless that takes a long full sync.
const MASTER_LINK_TIMEOUT: Duration = Duration::from_secs(2);

pub struct FailoverDriver {
    /// Taken before replication's locks.
    node_state: Mutex<NodeState>,
    control_runtime: Runtime,
    /// For role changes, which lock the engine and may write to the AOF.
    role_change_runtime: Runtime,
    directory_id: Option<DirectoryId>,
    store_queue: mpsc::Sender<PersistentState>,
    /// With the offset of the expiry clock, in milliseconds.
    access: watch::Sender<(ClientAccess, i64)>,
    /// The master and the group to write to the config file.
    config_lines: watch::Sender<Option<(Option<Endpoint>, Option<GroupId>)>>,
    /// The node's deadline is earlier than `timer_deadline`.
    deadline_changed: Notify,
    node_updated: Notify,
}

struct NodeState {
    node: Node,
    observed: ObservedState,
    links: HashMap<LinkId, UnboundedSender<Message>>,
    /// Each replica's latest replication link.
    replication_links: HashMap<RunId, u64>,
    applied_watermark: CommitWatermark,
    timer_deadline: Time,
    /// The `replicaof` setting before the server became a replica without a master.
    last_master: Option<Endpoint>,
}

/// What [`start`] needs once the server exists.
pub struct StateWriter(GroupStateFile, mpsc::Receiver<PersistentState>);

pub fn read_clock() -> Time {
    Time::ZERO + read_boot_time()
}

/// Starts a runtime with one thread.
pub fn start_runtime(thread_name: &str) -> Result<Runtime, StartError> {
    let runtime = Builder::new_multi_thread().worker_threads(1).thread_name(thread_name).enable_all().build();
    runtime.map_err(|error| StartError::new("start threads", error))
}

/// A server's part in its group.
pub struct Membership {
    pub protection: ProtectionState,
    pub is_member: bool,
    /// Including the master.
    pub member_count: usize,
}

fn is_member(node: &Node, engine: &Engine) -> bool {
    node.configuration()
        .zip(RunId::parse(engine.run_id()))
        .is_some_and(|(configuration, run_id)| configuration.has_member(run_id))
}

impl FailoverDriver {
    /// Unless `owns_files`, another server may be using the state file.
    pub fn new(engine: &Engine, owns_files: bool) -> Result<(Self, StateWriter), StartError> {
        let file = GroupStateFile::from_settings(engine.settings());
        let stored_state =
            file.read().map_err(|reason| StartError::new("use the group's state file", reason))?;
        if owns_files {
            file.reserve(engine.settings());
        }
        let run_id = RunId::parse(engine.run_id()).expect("a run id is forty hex digits");
        // Without a boot id, every restart counts as a reboot.
        let boot_id = server_state::read_boot_id().unwrap_or_else(|| BootId::generate(&mut rand::random()));
        let node = Node::start(
            read_clock(),
            run_id,
            boot_id,
            stored_state,
            GroupId::parse(&engine.settings().failover_group),
            rand::random(),
        );
        let (store_queue, queue) = mpsc::channel();
        let state = NodeState {
            observed: ObservedState::default(),
            links: HashMap::new(),
            replication_links: HashMap::new(),
            applied_watermark: CommitWatermark::UNLIMITED,
            timer_deadline: Time::MAX,
            last_master: engine.settings().replicaof.clone(),
            node,
        };
        let driver = FailoverDriver {
            control_runtime: start_runtime("control")?,
            role_change_runtime: start_runtime("role-change")?,
            directory_id: server_state::read_directory_id(&engine.settings().dir),
            store_queue,
            access: watch::Sender::new((ClientAccess::Open, 0)),
            config_lines: watch::Sender::new(None),
            deadline_changed: Notify::new(),
            node_updated: Notify::new(),
            node_state: state.into(),
        };
        Ok((driver, StateWriter(file, queue)))
    }

    /// Returns this server's part in its group, for the readiness probe.
    pub fn get_membership(&self, engine: &Engine) -> Membership {
        let node = &self.node_state.lock().node;
        let configuration = node.configuration();
        Membership {
            protection: node.get_protection_status().state,
            is_member: is_member(node, engine),
            member_count: configuration.map_or(0, |configuration| configuration.members().count()),
        }
    }

    pub fn write_info(&self, engine: &Engine, info: &mut Info) {
        let node = &self.node_state.lock().node;
        let protection = node.get_protection_status();
        let configuration = node.configuration();

        info.add_field(
            "master_failover_state",
            if node.is_switchover_in_progress() { "failover-in-progress" } else { "no-failover" },
        );
        info.add_field("protection", protection.state);
        info.add_field("protection_reason", protection.reason.to_string().replace(char::is_control, " "));
        info.add_field(
            "sync_members",
            configuration.map_or(0, |configuration| configuration.members().count()),
        );
        info.add_field("sync_max_members", engine.settings().sync_max_members);
        info.add_field("sync_member", u8::from(is_member(node, engine)));
        info.add_field("sync_every_write", u8::from(node.syncs_every_write()));
        if let Some(blocker) = node.get_write_blocker() {
            info.add_field("write_blocker", blocker);
        }
        info.add_field("expiry_clock_offset_ms", engine.db().get_clock_offset_ms());
        if let Some(configuration) = configuration {
            info.add_field("failover_epoch", configuration.epoch);
        }
        if let Some(lease_duration) = node.get_lease_duration() {
            info.add_field("read_lease_ms", lease_duration.as_millis());
        }
        if node.commit_offset().is_some() {
            info.add_field(
                "commit_offset",
                node.commit_watermark().offset.min(engine.db().stream().offset()),
            );
        }
    }

    pub fn is_in_group(&self) -> bool {
        self.node_state.lock().node.group_id().is_some()
    }

    /// `None` outside cluster mode.
    pub fn get_shard_id(&self) -> Option<kvd_failover::GroupId> {
        self.node_state.lock().node.shard_id()
    }

    /// Removes `replicaof` from the config file, in the background.
    pub fn store_unprotected_master_role(&self) {
        self.config_lines.send_replace(Some((None, None)));
    }

    pub fn has_responsive_members(&self) -> bool {
        self.node_state.lock().node.has_responsive_members()
    }

    pub fn must_preserve_data(&self) -> bool {
        self.node_state.lock().node.must_preserve_data()
    }

    /// The number of members other than the master, if this is the master of a protected group.
    pub fn count_member_replicas(&self) -> Option<usize> {
        let node = &self.node_state.lock().node;
        node.commit_offset().and(node.configuration()).map(|configuration| configuration.replicas.len())
    }

    /// Waits until this server replicates or is master, since a request for a switchover to it may directly follow
    /// a change of master. Returns false if it still has a live master and no replication link.
    pub async fn wait_for_master_link(&self) -> bool {
        let is_ready = |node: &Node| node.is_replicating() || node.get_master_term().is_some();
        self.wait_until(MASTER_LINK_TIMEOUT, is_ready).await || !self.node_state.lock().node.has_live_master()
    }

    async fn wait_for_state(&self, condition: impl Fn(&NodeState) -> bool) {
        loop {
            let node_updated = self.node_updated.notified();
            if condition(&self.node_state.lock()) {
                return;
            }
            node_updated.await;
        }
    }

    /// Returns false if `timeout` expires first.
    async fn wait_until(&self, timeout: Duration, condition: impl Fn(&Node) -> bool) -> bool {
        tokio::time::timeout(timeout, self.wait_for_state(|state| condition(&state.node))).await.is_ok()
    }
}

/// Call it before the server listens or loads.
pub fn start(
    server: &Arc<Server>,
    engine: &mut Engine,
    StateWriter(file, queue): StateWriter,
) -> Result<(), StartError> {
    let driver = &server.failover;
    if server.cluster.is_some() || driver.node_state.lock().node.starts_idle() {
        server.detach_from_master(engine);
    }
    server.replication.set_hooks(Arc::new(replication_hooks::ReplicationHooks(server.clone())));
    server.sample_engine(engine);
    server.apply_access(engine);
    persistent_state::spawn_writer(server.clone(), file, queue)
        .map_err(|error| StartError::new("start threads", error))?;
    driver.control_runtime.spawn(run_node_timer(server.clone()));
    driver.control_runtime.spawn(run_lease_demands(server.clone()));
    if server.cluster.is_none() {
        driver.control_runtime.spawn(effects::run_config_rewrites(server.clone()));
    }
    tokio::spawn(effects::run_access_updates(server.clone()));
    tokio::spawn(server_state::run_engine_sampling(server.clone()));
    Ok(())
}

/// Calls `handle_deadline` at each time that `arm_timer` returns. `deadline_changed` makes it ask again.
pub async fn run_timer(deadline_changed: &Notify, arm_timer: impl Fn() -> Time, handle_deadline: impl Fn()) {
    loop {
        let delay = arm_timer().duration_since(read_clock());
        if delay.is_zero() || tokio::time::timeout(delay, deadline_changed.notified()).await.is_err() {
            handle_deadline();
            tokio::task::consume_budget().await;
        }
    }
}

async fn run_node_timer(server: Arc<Server>) {
    let driver = &server.failover;
    let arm_timer = || {
        let state = &mut *driver.node_state.lock();
        state.timer_deadline = state.node.next_deadline();
        state.timer_deadline
    };
    run_timer(&driver.deadline_changed, arm_timer, || server.handle_node_input(Input::Deadline)).await
}

async fn run_lease_demands(server: Arc<Server>) {
    loop {
        let ran_at = server.daemon.barrier.wait_for_lease_demand().await;
        server.handle_node_input(Input::LeaseAwaited(Time::ZERO + ran_at));
    }
}

impl Server {
    fn handle_node_input(self: &Arc<Self>, input: Input) {
        self.step_node(&mut self.failover.node_state.lock(), input);
    }

    /// Applies `change` to the node or the sampled state, and then runs the node's rules.
    fn update_node<T>(self: &Arc<Self>, change: impl FnOnce(&mut NodeState) -> T) -> T {
        let state = &mut *self.failover.node_state.lock();
        let result = change(state);
        self.step_node(state, Input::ServerChanged);
        result
    }

    fn step_node(self: &Arc<Self>, state: &mut NodeState, input: Input) {
        let driver = &self.failover;
        let server_state = self.build_server_state(state);
        state.node.handle(read_clock(), server_state, input);
        self.apply_watermark(state);
        let access = (state.node.client_access(), state.node.get_clock_offset_ms());
        driver.access.send_if_modified(|previous| std::mem::replace(previous, access) != access);
        while let Some(action) = state.node.poll_action() {
            match action {
                Action::Connect(link, addr) => self.open_link(state, link, addr),
                Action::Send(link, message) => {
                    if let Some(link) = state.links.get(&link) {
                        let _ = link.send(message);
                    }
                }
                Action::Close(link) => drop(state.links.remove(&link)),
                Action::Store(persistent_state) => drop(driver.store_queue.send(*persistent_state)),
                Action::SetRole(role) => {
                    drop(driver.role_change_runtime.spawn(effects::apply_role(self.clone(), role)))
                }
                Action::ReconnectReplication => {
                    drop(driver.role_change_runtime.spawn(self.clone().reconnect_to_master()))
                }
                Action::SyncEveryWrite(is_enabled) => self.sync_every_write(is_enabled),
                Action::Log(event) if event.is_warning() => tracing::warn!("{event}"),
                Action::Log(event) => tracing::info!("{event}"),
            }
        }
        if state.node.next_deadline() < state.timer_deadline {
            driver.deadline_changed.notify_one();
        }
        driver.node_updated.notify_waiters();
    }

    fn apply_watermark(&self, state: &mut NodeState) {
        let watermark = state.node.commit_watermark();
        let barrier = &self.daemon.barrier;
        let previous = std::mem::replace(&mut state.applied_watermark, watermark);
        for update in watermark.iter_updates(previous) {
            match update {
                BarrierUpdate::Offset(offset) => barrier.set_limit(CommitLimit::Members, offset),
                BarrierUpdate::LeaseDeadline(Time::MAX) => barrier.set_lease(None),
                BarrierUpdate::LeaseDeadline(deadline) => {
                    barrier.set_lease(Some(deadline.duration_since(Time::ZERO)))
                }
            }
        }
    }
}
