//! Random runs of a cluster: a group's faults, and requests that change the slots and the nodes.

use kvd_cluster::{FailoverMode, Request, Route};
use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};

use super::{ClusterLayout, MODEL_SLOT_COUNT, to_slot_set};
use crate::fault_injection::generate_topology;
use crate::simulation::{HostState, Node, Sim};
use crate::{Mutation, ms};

const MAX_SERVERS: usize = 8;

impl Sim {
    /// Injects random faults into a cluster with a random layout, which must then recover.
    pub fn run_cluster_fault_injection(seed: u64, mutation: Option<Mutation>) -> Sim {
        let mut random = Xoshiro256PlusPlus::seed_from_u64(!seed);
        let mut sim = Sim::new_cluster_nodes(seed, generate_layout(&mut random));
        sim.mutation = mutation;
        sim.clients.max_interval = ms(40);
        sim.create_cluster();
        // Some runs inject faults before the shards are protected.
        if random.random_ratio(9, 10) {
            sim.run_until_converged(ms(2000));
        }
        sim.inject_faults(&mut random);
        sim.restore_settings();
        sim.recover_cluster();
        sim.check_slots_served();
        sim
    }

    /// The master of one side of the last handover, or else that of a random slot.
    pub(crate) fn pick_busy_master(&mut self) -> Option<Node> {
        let random_index = self.random.random_range(0..MODEL_SLOT_COUNT);
        let is_busy = |node: &Node| {
            self.host(*node).state == HostState::Running && self.cluster_process(*node).routing.has_handover
        };
        let busy_masters = Vec::from_iter(self.servers().filter(is_busy));
        self.pick_node(busy_masters.into_iter()).or(self.find_slot_master(random_index))
    }

    fn pick_running_node(&mut self, predicate: impl Fn(&Sim, Node) -> bool) -> Option<Node> {
        let nodes =
            Vec::from_iter(self.servers().filter(|node| self.is_running(*node) && predicate(self, *node)));
        self.pick_node(nodes.into_iter())
    }

    /// A new node that has yet to join is a cluster of its own, and is not picked.
    pub(super) fn pick_master_except(&mut self, excluded: Option<Node>) -> Option<Node> {
        self.pick_running_node(|sim, node| {
            let mut routes = (0..MODEL_SLOT_COUNT).map(|index| sim.get_route(node, index));
            Some(node) != excluded
                && sim.get_node(node).get_master_term().is_some()
                && routes.any(|route| matches!(route, Route::Local | Route::Remote(_) | Route::Down))
        })
    }

    pub(crate) fn send_random_request(&mut self) {
        let Some(node) = self.pick_running_node(|_, _| true) else { return };
        match self.random.random_range(0..100) {
            0..59 => self.start_random_handover(),
            59..62 => self.remove_unreachable_master(),
            62..68 => {
                let master = self.pick_busy_master().filter(|master| self.is_running(*master));
                self.send_request(master.unwrap_or(node), Request::CancelHandovers(None));
            }
            68..76 => self.claim_random_slot(),
            76..83 => _ = self.send_request(node, Request::Failover(FailoverMode::Switchover)),
            83..87 => _ = self.send_request(node, Request::Failover(FailoverMode::Force)),
            87 => _ = self.send_request(node, Request::Failover(FailoverMode::Takeover)),
            88..92 => {
                if let Some(master) = self.pick_master_except(Some(node)) {
                    self.cluster.has_membership_change = true;
                    self.send_request(node, Request::Replicate(self.get_node_id(master)));
                }
            }
            92..96 if self.topology.server_count < MAX_SERVERS => {
                let new_node = self.add_server();
                self.cluster.has_membership_change = true;
                self.start(new_node);
                self.send_request(new_node, Request::Meet(self.get_bus_endpoint(node)));
            }
            _ => self.remove_random_node(node),
        }
    }

    /// Half of the handovers are of the slot of the previous one.
    fn start_random_handover(&mut self) {
        if self.random.random() {
            self.cluster.busy_slot_index = self.random.random_range(0..MODEL_SLOT_COUNT);
        }
        let index = self.cluster.busy_slot_index;
        let Some(source) = self.find_slot_master(index) else { return self.claim_random_slot() };
        let Some(target) = self.pick_master_except(Some(source)) else { return };
        let other_index = self.random.random_range(0..MODEL_SLOT_COUNT);
        let slots = to_slot_set(
            [index, other_index].into_iter().filter(|index| self.find_slot_master(*index) == Some(source)),
        );
        let id = self.generate_id();
        if self.is_running(source) && self.random.random() {
            self.send_request(source, Request::Export(id, slots, self.get_node_id(target)));
        } else {
            self.send_request(target, Request::Import(id, slots));
        }
    }

    /// Two masters compete for one of the last slots, which may be unassigned.
    fn claim_random_slot(&mut self) {
        let index = MODEL_SLOT_COUNT - self.random.random_range(1..=2);
        self.cluster.busy_slot_index = index;
        let first = self.pick_master_except(None);
        let delay = self.sample_duration(ms(40));
        first.inspect(|master| _ = self.send_request(*master, Request::AddSlots(to_slot_set([index]))));
        self.run_for(delay);
        if let Some(second) = self.pick_master_except(first) {
            self.send_request(second, Request::AddSlots(to_slot_set([index])));
        }
    }

    /// The steps of `redis-cli --cluster del-node`, or only one of them. It refuses a master that has slots.
    fn remove_random_node(&mut self, recipient: Node) {
        let has_no_slots =
            |sim: &Sim, node| (0..MODEL_SLOT_COUNT).all(|index| sim.find_slot_master(index) != Some(node));
        let Some(node) = self.pick_running_node(has_no_slots) else { return };
        self.cluster.has_membership_change = true;
        self.cluster.removed_nodes.insert(node);
        let choice = self.random.random_range(0..4);
        if choice != 0 {
            self.send_request(recipient, Request::Forget(self.get_node_id(node)));
        }
        if choice != 1 {
            self.send_request(node, Request::Reset { is_hard: choice == 2 });
        }
    }

    /// The operator removes an unreachable master that has slots, and it returns. Its replicas may miss the removal.
    fn remove_unreachable_master(&mut self) {
        let Some(master) = self.pick_busy_master().filter(|master| self.is_running(*master)) else { return };
        let (master_id, shard_id) = (self.get_node_id(master), self.get_cluster(master).shard_id());
        let is_in_shard = |sim: &Sim, node| sim.get_cluster(node).shard_id() == shard_id;
        let Some(recipient) = self.pick_running_node(|sim, node| !is_in_shard(sim, node)) else { return };
        let replicas = Vec::from_iter(
            self.servers()
                .filter(|node| *node != master && self.is_running(*node) && is_in_shard(self, *node)),
        );
        self.pause(master);
        if self.random.random_ratio(3, 4) {
            self.partition(&replicas);
        }
        let outage = self.get_cluster_layout().node_timeout + self.sample_duration(ms(400));
        self.run_for(outage);
        if !self.is_running(recipient) {
            return;
        }
        self.cluster.has_membership_change = true;
        self.cluster.removed_nodes.insert(master);
        self.send_request(recipient, Request::Forget(master_id));
        self.resume(master);
        let delay = self.sample_duration(ms(200));
        self.run_for(delay);
        if self.is_running(master) {
            let is_hard = self.random.random();
            self.send_request(master, Request::Reset { is_hard });
        }
        let delay = self.sample_duration(ms(200));
        self.run_for(delay);
        for replica in replicas {
            self.repair_link(master, replica);
        }
    }

    /// Restarts a server with only its nodes.conf, or with no file at all.
    pub(crate) fn inject_file_fault(&mut self, node: Node) {
        if self.random.random_ratio(2, 3) {
            self.wipe_disk(node)
        } else {
            self.erase_identity(node)
        }
        self.start(node);
    }

    /// Kills the process, and leaves the files that Redis would: the data and nodes.conf.
    pub fn delete_state_files(&mut self, node: Node) {
        self.crash(node);
        self.trace(format_args!("{node:?} loses its state files"));
        self.kvd_mut(node).disk.persistent_state = Default::default();
        self.kvd_mut(node).cluster_files.state = Default::default();
        self.cluster.has_lost_files = true;
    }

    /// Kills the process, and deletes all its files. The next process is a new node.
    pub fn erase_identity(&mut self, node: Node) {
        self.wipe_disk(node);
        self.trace(format_args!("{node:?} loses its nodes.conf"));
        self.kvd_mut(node).cluster_files.nodes_file = None;
        self.cluster.removed_nodes.insert(node);
        self.cluster.has_membership_change = true;
    }
}

/// Most clusters are small, since the cost of a run grows with the square of the nodes.
fn generate_layout(random: &mut Xoshiro256PlusPlus) -> ClusterLayout {
    let topology = generate_topology(random);
    let sizes = [(2, 1), (2, 1), (2, 1), (2, 1), (2, 1), (3, 0), (3, 1), (2, 2)];
    let (shard_count, replica_count) = sizes[random.random_range(0..sizes.len())];
    let unassigned_slot_count = if random.random_ratio(1, 3) { 2 } else { 0 };
    ClusterLayout {
        shard_count,
        replica_count,
        unassigned_slot_count,
        node_timeout: topology.tuning.down_after.max(ms(300)),
        requires_full_coverage: unassigned_slot_count == 0 && random.random(),
        announces_ip: random.random(),
        announces_hostname: random.random_ratio(1, 4),
        settings: topology.kvd_settings.expect("the topology is of kvd servers"),
    }
}
