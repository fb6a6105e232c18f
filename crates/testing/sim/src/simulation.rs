//! The hosts, the global time and the event queue.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::time::Duration;

use kvd_failover::{
    BootId, Call, CallError, Endpoint, Event, GroupOptions, Input, Reply, Request, Revision, SentinelState,
    Time,
};
use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};

use crate::clients::Clients;
use crate::clock::{Clock, NOMINAL_RATE};
use crate::cluster::ClusterModel;
use crate::elections::ElectionChecker;
use crate::event_queue::EventQueue;
use crate::invariants::InvariantChecker;
use crate::kvd::Job;
use crate::network::HostLink;
use crate::sentinel::Sentinel;
use crate::sockets::{Socket, SocketId};
use crate::write_history::WriteHistory;
use crate::{FaultProfile, Mutation, RedisModel, ServerModel, Settings, ms, read_env_number};

pub const GROUP: &str = "orders";
/// How many more servers or sentinels than the initial servers a run may have.
const MAX_ADDED_NODES: usize = 8;

/// `Server(0)` is the initial master. Each node has its own host.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Node {
    Server(usize),
    Sentinel(usize),
}

impl Node {
    /// Its first address.
    pub fn addr(self) -> Endpoint {
        match self {
            Node::Server(index) => Endpoint::new("10.0.0.1", 6000 + index as u16),
            Node::Sentinel(index) => Endpoint::new("10.0.0.1", 26000 + index as u16),
        }
    }

    pub(crate) fn from_addr(addr: &Endpoint) -> Node {
        let index = usize::from(addr.port % 1000);
        if addr.port < 26000 { Node::Server(index) } else { Node::Sentinel(index) }
    }

    pub(crate) fn index(self) -> usize {
        let (Node::Server(index) | Node::Sentinel(index)) = self;
        index
    }

    fn host_index(self) -> usize {
        2 * self.index() + usize::from(matches!(self, Node::Sentinel(_)))
    }
}

impl fmt::Debug for Node {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Node::Server(index @ ..26) => write!(f, "{}", char::from(b'A' + *index as u8)),
            Node::Server(index) => write!(f, "N{index}"),
            Node::Sentinel(index) => write!(f, "S{index}"),
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Topology {
    pub server_count: usize,
    pub sentinel_count: usize,
    pub tuning: GroupOptions,
    /// `None` if the servers are Redis, and failover is classic.
    pub kvd_settings: Option<Settings>,
}

impl Default for Topology {
    fn default() -> Self {
        let tuning = GroupOptions {
            quorum: 2,
            down_after: ms(1000),
            protected_down_after: ms(1000),
            extended_down_after: ms(1000),
            failover_timeout: ms(10_000),
            parallel_syncs: 1,
            reboot_down_after: None,
        };
        Topology { server_count: 3, sentinel_count: 3, tuning, kvd_settings: None }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum HostState {
    Running,
    /// The kernel runs, and refuses connections.
    Crashed,
    Off,
}

pub(crate) struct Host {
    pub state: HostState,
    /// How often its process has exited.
    pub incarnation: u32,
    pub boot_id: BootId,
    /// The deferred events of a paused process.
    pub paused: Option<Vec<QueueEntry>>,
    pub clock: Clock,
    /// The local time at which the clock of a paused virtual machine has stopped.
    pub clock_stopped_at: Option<Time>,
    pub timer: Option<Time>,
    pub last_fired_at: Time,
    pub spin_count: u32,
    pub move_count: u8,
    pub link: HostLink,
    /// How far its wall clock is ahead.
    pub wall_offset_ms: i64,
}

pub(crate) enum SimEvent {
    Request { from: Node, id: u64, request: Request },
    Outcome(u64, Result<Reply, CallError>),
    Input(Input),
    Synced(Revision, SentinelState),
    Timer(Time),
    Arrival(SocketId),
    Job(Job),
}

pub(crate) struct QueueEntry {
    node: Node,
    incarnation: u32,
    event: Box<SimEvent>,
}

pub struct Sim {
    pub fault_profile: FaultProfile,
    /// Every event published so far.
    pub events: Vec<(Node, Event)>,
    /// An injected bug, to test that the invariant checks detect it.
    pub mutation: Option<Mutation>,
    pub(crate) topology: Topology,
    pub(crate) now: Time,
    pub(crate) random: Xoshiro256PlusPlus,
    pub(crate) elections: ElectionChecker,
    pub(crate) invariants: InvariantChecker,
    pub(crate) write_history: WriteHistory,
    pub(crate) clients: Clients,
    pub(crate) cluster: ClusterModel,
    pub(crate) sentinels: Vec<Sentinel>,
    pub(crate) redis_servers: Vec<RedisModel>,
    pub(crate) kvd_servers: Vec<ServerModel>,
    pub(crate) sockets: Vec<Socket>,
    pub(crate) cut_links: BTreeSet<(Node, Node)>,
    pub(crate) last_arrival: BTreeMap<(Node, Node), Time>,
    /// The calls that have no outcome yet, and who made them.
    pub(crate) calls: BTreeMap<u64, (Node, Call)>,
    pub(crate) call_count: u64,
    /// Counts the steps of elections and configuration changes, during which faults are most likely to expose
    /// a bug.
    pub(crate) critical_step_count: u64,
    /// When clients next send a command.
    pub(crate) next_traffic_at: Time,
    hosts: Vec<Host>,
    queue: EventQueue<QueueEntry>,
    is_tracing: bool,
}

impl Sim {
    /// A newly installed group, with no process started.
    pub fn new(seed: u64, topology: Topology) -> Sim {
        let build_host = |_| Host {
            state: HostState::Crashed,
            incarnation: 0,
            boot_id: BootId::parse("first").expect("letters are a valid id"),
            paused: None,
            clock: Clock::new(Time::ZERO, Time::ZERO, NOMINAL_RATE),
            clock_stopped_at: None,
            timer: None,
            last_fired_at: Time::ZERO,
            spin_count: 0,
            move_count: 0,
            link: HostLink::default(),
            wall_offset_ms: 0,
        };
        let mut sim = Sim {
            fault_profile: FaultProfile::HEALTHY,
            events: Vec::new(),
            mutation: None,
            topology: Topology { server_count: 0, sentinel_count: 0, ..topology },
            now: Time::ZERO,
            random: Xoshiro256PlusPlus::seed_from_u64(seed),
            elections: ElectionChecker::default(),
            invariants: InvariantChecker::default(),
            write_history: WriteHistory::default(),
            clients: Clients::default(),
            cluster: ClusterModel::default(),
            sentinels: Vec::new(),
            redis_servers: Vec::new(),
            kvd_servers: Vec::new(),
            sockets: Vec::new(),
            cut_links: BTreeSet::new(),
            last_arrival: BTreeMap::new(),
            calls: BTreeMap::new(),
            call_count: 0,
            critical_step_count: 0,
            next_traffic_at: Time::ZERO,
            hosts: (0..2 * (topology.server_count + MAX_ADDED_NODES)).map(build_host).collect(),
            queue: EventQueue::default(),
            is_tracing: read_env_number("KVD_SEED").is_some(),
        };
        (0..topology.server_count).for_each(|_| _ = sim.add_server());
        (0..topology.sentinel_count).for_each(|_| _ = sim.add_sentinel());
        sim
    }

    /// A group whose sentinels have discovered each other and the replicas, and that is protected if it can
    /// be.
    pub fn new_converged(seed: u64, topology: Topology) -> Sim {
        let mut sim = Sim::new(seed, topology);
        sim.clear_faults();
        sim.run_until(ms(1000), "the group is discovered", |sim| {
            let stored_groups = sim.sentinels.iter().map(|sentinel| sentinel.disk.groups.get(GROUP));
            let mut counts =
                stored_groups.map(|group| group.map(|group| (group.replicas.len(), group.sentinels.len())));
            counts.all(|counts| counts == Some((topology.server_count - 1, topology.sentinel_count - 1)))
        });
        if topology.kvd_settings.is_some() {
            sim.run_until(ms(1000), "the group is protected", |sim| sim.find_protected_master().is_some());
        }
        let jitter = ms(100) + sim.sample_duration(ms(500));
        sim.run_for(jitter);
        sim
    }

    /// Adds a server with an initial config file, without starting it.
    pub fn add_server(&mut self) -> Node {
        let node = Node::Server(self.topology.server_count);
        self.topology.server_count += 1;
        match self.topology.kvd_settings {
            Some(settings) => self.kvd_servers.push(ServerModel::new(node, settings)),
            None => self.redis_servers.push(RedisModel::new(get_initial_master(node))),
        }
        node
    }

    pub fn add_sentinel(&mut self) -> Node {
        let id = self.generate_id();
        self.sentinels.push(Sentinel::new(id));
        self.topology.sentinel_count += 1;
        Node::Sentinel(self.topology.sentinel_count - 1)
    }

    pub fn servers(&self) -> impl Iterator<Item = Node> + Clone + use<> {
        (0..self.topology.server_count).map(Node::Server)
    }

    pub fn sentinels(&self) -> impl Iterator<Item = Node> + Clone + use<> {
        (0..self.topology.sentinel_count).map(Node::Sentinel)
    }

    pub fn nodes(&self) -> impl Iterator<Item = Node> + Clone + use<> {
        self.servers().chain(self.sentinels())
    }

    /// The running servers that report themselves as master.
    pub fn list_masters(&self) -> Vec<Node> {
        let is_master = |node: Node| match self.topology.kvd_settings {
            Some(_) => self.process(node).reports_master_role(),
            None => self.server(node).replicaof.is_none(),
        };
        self.servers().filter(|&node| self.is_running(node) && is_master(node)).collect()
    }

    /// The only master, if every running sentinel reports it and every running replica is synced with it.
    pub fn find_converged_master(&self) -> Option<Node> {
        let [master] = self.list_masters()[..] else { return None };
        let is_converged = |node| match node {
            Node::Sentinel(_) => self.get_reported_master(node) == master,
            _ if node == master => true,
            _ if self.topology.kvd_settings.is_some() => {
                self.process(node).is_replicating_from(self.get_address(master))
            }
            _ => self.server(node).replicaof == Some(master) && self.server(node).is_synced(),
        };
        self.nodes().filter(|&node| self.is_running(node)).all(is_converged).then_some(master)
    }

    /// How often any sentinel has published an event of this kind.
    pub fn count_events(&self, kind: &str) -> usize {
        self.events.iter().filter(|(_, event)| event.name() == kind).count()
    }

    pub fn get_time(&self) -> Time {
        self.now
    }

    pub fn run_for(&mut self, duration: Duration) {
        self.run_while(duration, |_| true);
    }

    #[track_caller]
    pub fn run_until(&mut self, timeout: Duration, description: &str, condition: impl Fn(&Sim) -> bool) {
        assert!(self.run_while(timeout, |sim| !condition(sim)), "not within {timeout:?}: {description}");
    }

    /// True if it stopped because the condition ceased to hold.
    pub fn run_while(&mut self, timeout: Duration, condition: impl Fn(&Sim) -> bool) -> bool {
        let deadline = self.now + timeout;
        while condition(self) {
            let next_event_at = self.queue.get_next_time();
            self.now = next_event_at.min(self.next_traffic_at);
            if self.now > deadline {
                self.now = deadline;
                return false;
            } else if self.now < next_event_at {
                if self.is_cluster() {
                    self.run_cluster_clients()
                } else if self.topology.kvd_settings.is_some() {
                    self.run_clients()
                } else {
                    self.step_replication()
                }
            } else if let Some(entry) = self.queue.pop() {
                // A sentinel affects the invariants only by storing its acceptor state.
                let is_relevant = self.is_kvd(entry.node) || matches!(*entry.event, SimEvent::Synced(..));
                self.dispatch_event(entry);
                if is_relevant {
                    self.check_members_in_sync();
                }
            }
        }
        true
    }

    pub fn is_running(&self, node: Node) -> bool {
        self.host(node).state == HostState::Running && self.host(node).paused.is_none()
    }

    pub fn sample_duration(&mut self, max_duration: Duration) -> Duration {
        Duration::from_micros(self.random.random_range(1..=1 + max_duration.as_micros() as u64))
    }

    pub fn pick_node(&mut self, nodes: impl Iterator<Item = Node> + Clone) -> Option<Node> {
        nodes.clone().nth(self.random.random_range(0..nodes.count().max(1)))
    }

    pub(crate) fn host(&self, node: Node) -> &Host {
        &self.hosts[node.host_index()]
    }

    pub(crate) fn host_mut(&mut self, node: Node) -> &mut Host {
        &mut self.hosts[node.host_index()]
    }

    pub(crate) fn generate_id<T: TryFrom<String, Error: fmt::Debug>>(&mut self) -> T {
        format!("{:08x}", self.random.random::<u32>()).try_into().expect("hex digits are a valid id")
    }

    pub(crate) fn trace(&self, description: fmt::Arguments) {
        if self.is_tracing {
            eprintln!("{:9.4} {description}", self.now.duration_since(Time::ZERO).as_secs_f64());
        }
    }

    pub(crate) fn schedule(&mut self, time: Time, node: Node, event: SimEvent) {
        self.enqueue(
            time,
            QueueEntry { node, incarnation: self.host(node).incarnation, event: event.into() },
        );
    }

    pub(crate) fn enqueue(&mut self, time: Time, entry: QueueEntry) {
        self.queue.push(time, entry);
    }

    fn dispatch_event(&mut self, entry: QueueEntry) {
        let node = entry.node;
        let host = self.host_mut(entry.node);
        if let Some(deferred_events) = &mut host.paused {
            return deferred_events.push(entry);
        }
        let is_alive = entry.incarnation == host.incarnation && host.state == HostState::Running;
        let needs_engine = match &*entry.event {
            SimEvent::Request { .. } => true,
            SimEvent::Arrival(port) => self.socket(*port).needs_engine(),
            SimEvent::Job(job) => job.needs_engine(),
            _ => false,
        };
        if let Some(busy_until) = self.get_busy_deadline(node).filter(|_| needs_engine) {
            // The script may be killed. All deferred events get the same time, and so keep their order.
            let next_second =
                Time::ZERO + Duration::from_secs(self.now.duration_since(Time::ZERO).as_secs() + 1);
            return self.enqueue(busy_until.min(next_second), entry);
        }
        match *entry.event {
            SimEvent::Request { from, id, request } => self.serve_request(node, from, id, request),
            SimEvent::Outcome(id, outcome) => {
                if let Some((_, call)) = self.calls.remove(&id) {
                    self.step_monitor(node, Input::CallCompleted(call, outcome));
                }
            }
            SimEvent::Arrival(port) => self.deliver_packet(port),
            _ if !is_alive => {}
            SimEvent::Input(input) => self.step_monitor(node, input),
            SimEvent::Synced(revision, state) => self.finish_store(node, revision, state),
            SimEvent::Timer(deadline) => self.fire_timer(node, deadline),
            SimEvent::Job(job) => self.run_job(node, job),
        }
    }
}

/// The `replicaof` setting of an initial config file.
pub(crate) fn get_initial_master(server: Node) -> Option<Node> {
    Some(Node::Server(0)).filter(|&master| master != server)
}
