//! The server's part in a cluster: sockets, files and the clock around [`Cluster`].
//!
//! The core's links and timer run on their own thread, which never waits for the engine or the disk. Actions for the
//! engine pass through one queue, so they take effect in their order.

mod address;
mod bus;
mod commands;
mod effects;
mod files;
mod handover;
mod links;
mod pubsub;
mod status;

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, mpsc};

use kvd_cluster::{
    Action, Cluster, ClusterView, Input, PersistentState, Request, RequestError, RequestId, TermRouting,
};
use kvd_engine::Engine;
use kvd_failover::node::ShardStatus;
use kvd_failover::{LinkId, RunId, Time};
use kvd_runtime::StartError;
use parking_lot::Mutex;
use tokio::runtime::Runtime;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::sync::{Notify, oneshot};

use self::bus::Credentials;
pub use self::commands::COMMANDS;
use self::effects::EngineAction;
use self::files::{ClusterFiles, FileErrors};
pub use self::handover::{COMMANDS as HANDOVER_COMMANDS, OpenSlotMigration};
use self::links::LinkSender;
use crate::Server;
use crate::failover::{read_clock, read_directory_id, run_timer, start_runtime};

type RequestResult = Result<(), RequestError>;

/// Exists only with `cluster-enabled yes`.
pub struct ClusterDriver {
    /// Taken after the engine's lock, and before the failover node's.
    state: Mutex<ClusterState>,
    runtime: Runtime,
    /// The core's deadline is earlier than `timer_deadline`.
    deadline_changed: Notify,
    /// Until then the failover node must get no input.
    is_node_started: AtomicBool,
    engine_queue: UnboundedSender<EngineAction>,
    nodes_queue: mpsc::Sender<String>,
    state_queue: mpsc::Sender<PersistentState>,
    file_errors: Mutex<FileErrors>,
    /// The last routing that has left `engine_queue`.
    routing: Mutex<Option<Arc<TermRouting>>>,
    credentials: Mutex<Credentials>,
    accepted_logins: Mutex<bus::AcceptedLogins>,
    /// The gossip and voter messages.
    sent_message_count: AtomicUsize,
    received_message_count: AtomicUsize,
    publisher: pubsub::Publisher,
    queued_slot_changes: Mutex<commands::QueuedSlotChanges>,
    handovers: handover::Handovers,
}

struct ClusterState {
    core: Cluster,
    /// What the core was last given.
    shard_status: ShardStatus,
    settings: kvd_cluster::Settings,
    /// Built on demand, and valid until the next input.
    view: Option<Arc<ClusterView>>,
    links: HashMap<LinkId, LinkSender>,
    responders: HashMap<RequestId, oneshot::Sender<RequestResult>>,
    last_request_id: RequestId,
    timer_deadline: Time,
}

/// What [`start`] needs once the server exists.
pub struct ClusterWorkers {
    files: ClusterFiles,
    engine_queue: UnboundedReceiver<EngineAction>,
    nodes_queue: mpsc::Receiver<String>,
    state_queue: mpsc::Receiver<PersistentState>,
}

impl ClusterDriver {
    /// Locks and reads the node's files.
    pub fn new(engine: &Engine) -> Result<(Self, ClusterWorkers), StartError> {
        let files = ClusterFiles::lock(engine.settings())?;
        let (nodes_file, stored_state) = (files.read_nodes_file()?, files.read_state()?);
        let run_id = RunId::parse(engine.run_id()).expect("a run id is forty hex digits");
        let settings =
            address::build_core_settings(engine.settings(), read_directory_id(&engine.settings().dir));
        let core =
            Cluster::start(read_clock(), run_id, settings.clone(), nodes_file, stored_state, rand::random());
        let (engine_sender, engine_queue) = unbounded_channel();
        let (nodes_sender, nodes_queue) = mpsc::channel();
        let (state_sender, state_queue) = mpsc::channel();
        let state = ClusterState {
            core,
            shard_status: ShardStatus::default(),
            settings,
            view: None,
            links: HashMap::new(),
            responders: HashMap::new(),
            last_request_id: 0,
            timer_deadline: Time::MAX,
        };
        let driver = ClusterDriver {
            state: state.into(),
            runtime: start_runtime("cluster")?,
            deadline_changed: Notify::new(),
            is_node_started: false.into(),
            engine_queue: engine_sender,
            nodes_queue: nodes_sender,
            state_queue: state_sender,
            file_errors: Mutex::default(),
            routing: Mutex::default(),
            credentials: Credentials::from_settings(engine.settings()).into(),
            accepted_logins: Mutex::default(),
            sent_message_count: 0.into(),
            received_message_count: 0.into(),
            publisher: pubsub::Publisher::default(),
            queued_slot_changes: Mutex::default(),
            handovers: handover::Handovers::default(),
        };
        Ok((driver, ClusterWorkers { files, engine_queue, nodes_queue, state_queue }))
    }
}

/// Gives the failover node its shard. Call it before the node's first input, and before the server listens.
pub fn assign_shard(server: &Arc<Server>) {
    server.handle_cluster_input(Input::Deadline);
}

/// Call it once the failover node has started.
pub fn start(server: &Arc<Server>, workers: ClusterWorkers) -> Result<(), StartError> {
    let driver = server.cluster();
    driver.is_node_started.store(true, Relaxed);
    workers
        .files
        .spawn_writers(server, workers.nodes_queue, workers.state_queue)
        .map_err(|error| StartError::new("start threads", error))?;
    let bus_server = server.clone();
    server.daemon.set_bus_handler(move |socket| Box::pin(bus::serve_connection(bus_server.clone(), socket)));
    driver.runtime.spawn(run_core_timer(server.clone()));
    driver.runtime.spawn(watch_shard_status(server.clone()));
    tokio::spawn(effects::run_engine_actions(server.clone(), workers.engine_queue));
    tokio::spawn(pubsub::forward_messages(server.clone()));
    tokio::spawn(commands::submit_queued_slot_changes(server.clone()));
    Ok(())
}

async fn run_core_timer(server: Arc<Server>) {
    let driver = server.cluster();
    let arm_timer = || {
        let state = &mut *driver.state.lock();
        state.timer_deadline = state.core.next_deadline();
        state.timer_deadline
    };
    run_timer(&driver.deadline_changed, arm_timer, || server.handle_cluster_input(Input::Deadline)).await
}

async fn watch_shard_status(server: Arc<Server>) {
    loop {
        let node_updated = server.failover.wait_for_update();
        {
            let state = &mut *server.cluster().state.lock();
            if server.failover.build_shard_status().has_changed_since(&state.shard_status) {
                server.step_cluster(state, Input::ShardChanged);
            }
        }
        node_updated.await;
        tokio::task::consume_budget().await;
    }
}

impl Server {
    /// Only code that runs in cluster mode may call it.
    fn cluster(&self) -> &ClusterDriver {
        self.cluster.as_ref().expect("cluster-enabled is yes")
    }

    /// Any thread may call it, also under the engine lock.
    fn handle_cluster_input(self: &Arc<Self>, input: Input) {
        self.step_cluster(&mut self.cluster().state.lock(), input);
    }

    /// Passes `request` to the core at once. An error that the core finds at once is in the channel on return.
    fn start_cluster_request(self: &Arc<Self>, request: Request) -> oneshot::Receiver<RequestResult> {
        let (responder, response) = oneshot::channel();
        let state = &mut *self.cluster().state.lock();
        state.last_request_id += 1;
        let id = state.last_request_id;
        state.responders.insert(id, responder);
        self.step_cluster(state, Input::Request(id, request));
        response
    }

    /// Passes `request` to the core at once. Do not hold the engine lock while awaiting the result.
    fn submit_cluster_request(
        self: &Arc<Self>,
        request: Request,
    ) -> impl Future<Output = RequestResult> + use<> {
        let response = self.start_cluster_request(request);
        async { response.await.expect("the core responds to every request") }
    }

    fn build_cluster_view(&self) -> Arc<ClusterView> {
        let ClusterState { view, core, .. } = &mut *self.cluster().state.lock();
        view.get_or_insert_with(|| core.build_view().into()).clone()
    }

    /// Tells the core which slots have keys. Call it once the data is loaded.
    pub fn report_loaded_slots(self: &Arc<Self>, engine: &Engine) {
        if self.cluster.is_some() {
            self.handle_cluster_input(Input::Loaded(engine.find_slots_with_keys()));
        }
    }

    pub fn apply_cluster_settings(self: &Arc<Self>, engine: &mut Engine) {
        let Some(driver) = &self.cluster else { return };
        *driver.credentials.lock() = Credentials::from_settings(engine.settings());
        let state = &mut *driver.state.lock();
        let settings = address::build_core_settings(engine.settings(), state.settings.directory_id);
        if std::mem::replace(&mut state.settings, settings.clone()) != settings {
            self.step_cluster(state, Input::SettingsChanged(settings.into()));
        }
    }

    /// A flush waits for the handovers, so they end as soon as they can.
    pub fn cancel_handovers(self: &Arc<Self>) {
        drop(self.start_cluster_request(Request::CancelHandovers(None)));
    }

    fn step_cluster(self: &Arc<Self>, state: &mut ClusterState, input: Input) {
        let driver = self.cluster();
        state.shard_status = self.failover.build_shard_status();
        state.view = None;
        let is_message = matches!(input, Input::Received(..) | Input::ReceivedControl(..));
        driver.received_message_count.fetch_add(is_message.into(), Relaxed);
        state.core.handle(read_clock(), state.shard_status.clone(), input);
        while let Some(action) = state.core.poll_action() {
            self.apply_cluster_action(state, action);
        }
        if state.core.next_deadline() < state.timer_deadline {
            driver.deadline_changed.notify_one();
        }
    }

    fn apply_cluster_action(self: &Arc<Self>, state: &mut ClusterState, action: Action) {
        let driver = self.cluster();
        let queue_for_engine = |action| drop(driver.engine_queue.send(action));
        let is_message = matches!(action, Action::Send(..) | Action::SendControl(..));
        driver.sent_message_count.fetch_add(is_message.into(), Relaxed);
        match action {
            Action::Connect(link, kind, address) => self.open_cluster_link(state, link, kind, address),
            Action::ConnectToSelf(link) => self.open_link_to_self(state, link),
            Action::Send(link, message) => {
                if let Some(LinkSender::Gossip(sender)) = state.links.get(&link) {
                    let _ = sender.send(message);
                }
            }
            Action::SendControl(link, message) => {
                if let Some(LinkSender::Voter(sender)) = state.links.get(&link) {
                    let _ = sender.send(message);
                }
            }
            Action::Close(link) => drop(state.links.remove(&link)),
            Action::UpdateNode(request) => self.update_shard(request, driver.is_node_started.load(Relaxed)),
            Action::StoreNodes(text) => drop(driver.nodes_queue.send(text)),
            Action::StoreState(persistent_state) => drop(driver.state_queue.send(*persistent_state)),
            Action::Respond(id, result) => match (state.responders.remove(&id), result) {
                (Some(responder), Ok(())) => queue_for_engine(EngineAction::Confirm(responder)),
                (Some(responder), error) => drop(responder.send(error)),
                (None, _) => {}
            },
            Action::SetRouting(routing) => queue_for_engine(EngineAction::SetRouting(routing)),
            Action::StartExport(..) | Action::StartImport(..) | Action::StopTransfer(_) => {
                queue_for_engine(EngineAction::Handover(action))
            }
            Action::Log(event) if event.is_warning() => tracing::warn!("{event}"),
            Action::Log(event) => tracing::info!("{event}"),
            Action::ExitAsDuplicate(address) => kvd_runtime::exit_with_error(format_args!(
                "the running node at {address} has the node id in {}, so that file is a copy. Delete it to start \
                 as a new node",
                self.daemon.config().settings.get_cluster_config_path().display()
            )),
        }
    }
}
