//! Runs a server's cluster state machine, which is the shipped code, and executes its actions.

mod engine;
mod transfer;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use kvd_cluster::{
    Action, BusMessage, Cluster, HandoverId, Input, LinkKind, NodeAddress, NodeId, PersistentState, Request,
    RequestError, RequestId, Routing, Settings,
};
use kvd_failover::node::{self, ShardStatus};
use kvd_failover::{Endpoint, LinkId, RunId, Time};
use rand::RngExt;

use self::transfer::Transfer;
pub(crate) use self::transfer::TransferFrame;
use super::shell::{THREAD_WAKEUP_DELAY, TICK};
use super::{Command, Job, Mutation};
use crate::address::Address;
use crate::cluster::to_slot_set;
use crate::simulation::{Node, Sim};
use crate::sockets::{Packet, Service, SocketId, SocketUsage};

const BUS_PORT_OFFSET: u16 = 10_000;
/// It resolves to the current IP of the node that has the port.
const HOSTNAME: &str = "pod";

/// The files of the cluster's state machine.
#[derive(Clone, Default)]
pub(crate) struct ClusterFiles {
    pub nodes_file: Option<String>,
    pub state: PersistentState,
}

pub(crate) struct ClusterProcess {
    pub core: Cluster,
    /// The value that the engine has, which follows the core's after a delay.
    pub routing: Routing,
    /// The operator's requests that have not been answered.
    pub pending_request_ids: BTreeSet<RequestId>,
    /// After this `CLUSTER RESET`, the keys are to be removed.
    reset_request_id: Option<RequestId>,
    links: BTreeMap<LinkId, SocketId>,
    /// The last status that the core was notified of.
    status: ShardStatus,
    /// When the `Node` last had an input.
    node_stepped_at: Time,
    /// The actions that wait for the engine, in order.
    engine_actions: VecDeque<Action>,
    held_commands: VecDeque<Command>,
    transfers: Vec<Transfer>,
}

impl ClusterProcess {
    pub fn has_transfers(&self) -> bool {
        !self.transfers.is_empty()
    }
}

pub(crate) enum ClusterJob {
    Input(Input),
    StoreNodes(String),
    StoreState(Box<PersistentState>),
    ApplyEngineAction,
    BlockSlots(HandoverId),
    TransferTimeout(HandoverId),
    Exit,
}

impl Sim {
    pub fn get_cluster(&self, node: Node) -> &Cluster {
        &self.cluster_process(node).core
    }

    pub fn get_node_id(&self, node: Node) -> NodeId {
        self.get_cluster(node).node_id()
    }

    pub fn get_bus_endpoint(&self, node: Node) -> Endpoint {
        let Endpoint { host, port } = self.get_endpoint(node);
        Endpoint { host, port: port + BUS_PORT_OFFSET }
    }

    pub(crate) fn cluster_process(&self, node: Node) -> &ClusterProcess {
        self.process(node).cluster.as_ref().expect("the server is in cluster mode")
    }

    fn cluster_process_mut(&mut self, node: Node) -> &mut ClusterProcess {
        self.process_mut(node).cluster.as_mut().expect("the server is in cluster mode")
    }

    pub(super) fn build_cluster_process(&mut self, node: Node, run_id: RunId) -> Box<ClusterProcess> {
        let layout = self.get_cluster_layout();
        let Endpoint { host, port } = self.get_endpoint(node);
        let settings = Settings {
            address: NodeAddress {
                ip: if layout.announces_ip { host } else { String::new() },
                hostname: if layout.announces_hostname { HOSTNAME.into() } else { String::new() },
                port,
                bus_port: port + BUS_PORT_OFFSET,
                ..NodeAddress::default()
            },
            replication_port: port,
            node_timeout: layout.node_timeout,
            requires_full_coverage: layout.requires_full_coverage,
            directory_id: self.kvd(node).disk.directory_id,
        };
        let ClusterFiles { nodes_file, state } = &self.kvd(node).cluster_files;
        let nodes_file =
            nodes_file.as_ref().map(|text| text.parse().expect("the node wrote a valid nodes.conf"));
        let state = state.clone();
        let now = self.read_clock(node);
        Box::new(ClusterProcess {
            core: Cluster::start(now, run_id, settings, nodes_file, state, self.random.random()),
            routing: Routing::default(),
            pending_request_ids: BTreeSet::new(),
            reset_request_id: None,
            links: BTreeMap::new(),
            status: ShardStatus::default(),
            node_stepped_at: now,
            engine_actions: VecDeque::new(),
            held_commands: VecDeque::new(),
            transfers: Vec::new(),
        })
    }

    fn step_cluster(&mut self, node: Node, input: Input) {
        let now = self.read_clock(node);
        let status = self.get_node(node).build_shard_status();
        self.cluster_process_mut(node).core.handle(now, status, input);
        self.execute_cluster_actions(node);
    }

    /// The two state machines share the host's timer.
    pub(crate) fn handle_cluster_timer(&mut self, node: Node) {
        let now = self.read_clock(node);
        let get_node_deadline = |sim: &Sim| {
            sim.get_node(node).next_deadline().min(sim.cluster_process(node).node_stepped_at + TICK)
        };
        if get_node_deadline(self) <= now {
            self.step_node(node, node::Input::Deadline);
        }
        if self.get_cluster(node).next_deadline() <= now {
            self.step_cluster(node, Input::Deadline);
        }
        self.set_timer(node, get_node_deadline(self).min(self.get_cluster(node).next_deadline()));
    }

    /// Call it after each input of the `Node`.
    pub(super) fn poll_shard_status(&mut self, node: Node) {
        self.cluster_process_mut(node).node_stepped_at = self.read_clock(node);
        let status = self.get_node(node).build_shard_status();
        if status.has_changed_since(&self.cluster_process(node).status) {
            status.configuration.iter().for_each(|configuration| self.record_decision(configuration));
            self.cluster_process_mut(node).status = status;
            self.schedule_cluster_input(node, Input::ShardChanged);
        }
    }

    fn schedule_cluster_input(&mut self, node: Node, input: Input) {
        self.schedule_cluster_job(THREAD_WAKEUP_DELAY, node, ClusterJob::Input(input));
    }

    /// The job runs after a random delay of up to `max_delay`.
    fn schedule_cluster_job(&mut self, max_delay: Duration, node: Node, job: ClusterJob) {
        let delay = self.sample_duration(max_delay);
        self.schedule_job(delay, node, Job::Cluster(job));
    }

    pub(super) fn report_loaded_slots(&mut self, node: Node) {
        let slots = to_slot_set(self.iter_slots_with_keys(self.process(node).data.last_write));
        self.step_cluster(node, Input::Loaded(slots));
    }

    /// Returns an id for [`Sim::get_response`].
    pub fn send_request(&mut self, node: Node, request: Request) -> RequestId {
        self.cluster.request_count += 1;
        let id = self.cluster.request_count;
        self.trace(format_args!("{node:?} is sent request {id}: {request:?}"));
        if matches!(request, Request::Reset { .. } | Request::Replicate(_)) && self.is_master_with_keys(node)
        {
            self.cluster.responses.insert(id, Err(RequestError::NotEmpty));
            return id;
        }
        let process = self.cluster_process_mut(node);
        process.pending_request_ids.insert(id);
        if matches!(request, Request::Reset { .. }) {
            process.reset_request_id = Some(id);
        }
        self.step_cluster(node, Input::Request(id, request));
        id
    }

    fn record_response(&mut self, node: Node, id: RequestId, result: Result<(), RequestError>) {
        self.trace(format_args!("{node:?} answers request {id}: {result:?}"));
        if self.mutation == Some(Mutation::OmitsResponses) && result.is_err() {
            return;
        }
        let process = self.cluster_process_mut(node);
        assert!(process.pending_request_ids.remove(&id), "{node:?} answers request {id} twice");
        if process.reset_request_id == Some(id) && result.is_ok() {
            self.remove_keys(node, |_| true);
        }
        self.cluster.responses.insert(id, result);
    }

    pub(super) fn accept_gossip_link(&mut self, node: Node, socket_id: SocketId) {
        let (now, local_ip) = (self.read_clock(node), self.get_endpoint(node).host);
        let process = self.cluster_process_mut(node);
        let link = process.core.accept_link(now, local_ip);
        process.links.insert(link, socket_id);
        self.accept(socket_id, SocketUsage::Bus(link));
        self.set_timer(node, self.get_cluster(node).next_deadline());
    }

    pub(super) fn receive_on_bus(&mut self, node: Node, link: LinkId, packet: Packet) {
        let input = match packet {
            Packet::Accepted => Input::Opened(link, self.get_endpoint(node).host),
            Packet::Gossip(BusMessage::Configurations(_))
                if self.mutation == Some(Mutation::DropsGossipedConfigurations) =>
            {
                return;
            }
            Packet::Gossip(message) => Input::Received(link, message),
            Packet::Control(message) => Input::ReceivedControl(link, message),
            Packet::Refused => Input::Refused(link),
            _ => Input::Closed(link),
        };
        if matches!(input, Input::Refused(_) | Input::Closed(_)) {
            self.cluster_process_mut(node).links.remove(&link);
        }
        self.step_cluster(node, input);
    }

    pub(super) fn run_cluster_job(&mut self, node: Node, job: ClusterJob) {
        match job {
            ClusterJob::Input(input) => self.step_cluster(node, input),
            ClusterJob::StoreNodes(mut text) => {
                text.shrink_to_fit();
                self.kvd_mut(node).cluster_files.nodes_file = Some(text);
                self.step_cluster(node, Input::NodesStored);
            }
            ClusterJob::StoreState(mut state) => {
                state.voters.values().for_each(|voter_state| self.record_voter_state(voter_state));
                if self.mutation == Some(Mutation::SentinelSkipsStateWrite) {
                    state
                        .voters
                        .values_mut()
                        .for_each(|voter_state| voter_state.acceptor = Default::default());
                }
                self.kvd_mut(node).cluster_files.state = *state;
                self.step_cluster(node, Input::StateStored);
            }
            ClusterJob::ApplyEngineAction => self.apply_engine_action(node),
            ClusterJob::BlockSlots(id) => self.block_slots(node, id),
            ClusterJob::TransferTimeout(id) => self.fail_transfer(node, id, "the transfer has timed out"),
            ClusterJob::Exit => self.crash(node),
        }
    }

    fn resolve_address(&self, endpoint: &Endpoint) -> Address {
        if endpoint.host == HOSTNAME {
            self.get_address(Node::from_addr(endpoint))
        } else {
            Address::parse(endpoint)
        }
    }

    fn open_bus_link(&mut self, node: Node, link: LinkId, address: Address, service: Service) {
        let socket_id = self.open_socket(node, address, SocketUsage::Bus(link), service);
        self.cluster_process_mut(node).links.insert(link, socket_id);
    }

    pub(super) fn execute_cluster_actions(&mut self, node: Node) {
        while let Some(action) = self.cluster_process_mut(node).core.poll_action() {
            self.execute_cluster_action(node, action);
        }
        self.set_timer(node, self.get_cluster(node).next_deadline());
    }

    fn execute_cluster_action(&mut self, node: Node, action: Action) {
        let process = self.cluster_process_mut(node);
        match action {
            Action::Connect(link, kind, endpoint) => {
                let service = match kind {
                    LinkKind::Gossip => Service::Gossip,
                    LinkKind::Voter(id) => Service::Voter(id),
                };
                self.open_bus_link(node, link, self.resolve_address(&endpoint), service);
            }
            Action::ConnectToSelf(link) => {
                self.open_bus_link(node, link, self.get_address(node), Service::Voter(self.get_node_id(node)))
            }
            Action::Send(link, message) => {
                let socket_id = process.links[&link];
                self.send_packet(socket_id, Packet::Gossip(message));
            }
            Action::SendControl(link, message) => {
                let socket_id = process.links[&link];
                self.send_control_message(node, socket_id, message);
            }
            Action::Close(link) => {
                process.links.remove(&link).into_iter().for_each(|socket_id| self.close(socket_id))
            }
            Action::UpdateNode(request) => {
                self.process_mut(node).node.handle_shard_request(request);
                self.step_node(node, node::Input::ServerChanged);
            }
            Action::StoreNodes(text) => {
                let delay = self.sample_fsync_time(node);
                self.schedule_job(delay, node, Job::Cluster(ClusterJob::StoreNodes(text)));
            }
            Action::StoreState(state) => {
                let delay = self.sample_fsync_time(node);
                self.schedule_job(delay, node, Job::Cluster(ClusterJob::StoreState(state)));
            }
            Action::Log(event) => self.trace(format_args!("{node:?}: {event}")),
            Action::ExitAsDuplicate(address) => {
                self.trace(format_args!("{node:?} has the node id of {address}"));
                assert_eq!(Some(node), self.get_clone(), "a node exits as a duplicate, and is no clone");
                self.schedule_job(Duration::ZERO, node, Job::Cluster(ClusterJob::Exit));
            }
            Action::SetRouting(_)
            | Action::StartExport(..)
            | Action::StartImport(..)
            | Action::StopTransfer(_)
            | Action::Respond(..) => {
                process.engine_actions.push_back(action);
                self.schedule_cluster_job(THREAD_WAKEUP_DELAY, node, ClusterJob::ApplyEngineAction);
            }
        }
    }

    /// One action at a time, so that commands can run between two.
    fn apply_engine_action(&mut self, node: Node) {
        match self.cluster_process_mut(node).engine_actions.pop_front() {
            Some(Action::SetRouting(routing)) => self.apply_routing(node, *routing),
            Some(Action::StartExport(offer, endpoint)) => self.start_export(node, offer, &endpoint),
            Some(Action::StartImport(id, _)) => self.start_import(node, id),
            Some(Action::StopTransfer(status)) => self.stop_transfer(node, *status),
            Some(Action::Respond(id, result)) => self.record_response(node, id, result),
            action => unreachable!("{action:?} was queued for the engine"),
        }
    }
}
