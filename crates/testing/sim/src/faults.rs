//! The faults of hosts and of the network.

use std::time::Duration;

use kvd_failover::Time;
use rand::RngExt;

use crate::clock::{Clock, NOMINAL_RATE};
use crate::kvd::{ConfigFile, Dataset, Disk};
use crate::sentinel::Sentinel;
use crate::simulation::{HostState, Node, Sim, get_initial_master};
use crate::write_history::Write;
use crate::{FaultProfile, Mutation, ms};

impl Sim {
    /// SIGKILL.
    pub fn crash(&mut self, node: Node) {
        if self.host(node).state == HostState::Running {
            self.trace(format_args!("{node:?} exits"));
            self.end_process(node, HostState::Crashed);
        }
    }

    /// The host stops responding, and loses what it has not synced.
    pub fn power_off(&mut self, node: Node) {
        self.trace(format_args!("{node:?} loses power"));
        self.end_process(node, HostState::Off);
        let uptime = Time::ZERO + self.sample_duration(ms(10_000));
        self.host_mut(node).clock = Clock::new(self.now, uptime, NOMINAL_RATE);
        if self.mutation != Some(Mutation::ReusesBootId) {
            self.host_mut(node).boot_id = self.generate_id();
        }
        if self.is_kvd(node) {
            let had_all_writes = self.has_all_writes(node);
            let unsynced_count = self.kvd(node).disk.unsynced_count();
            let max_lost_count = if self.random.random() { unsynced_count } else { unsynced_count.min(5) };
            let lost_count = self.random.random_range(0..=max_lost_count);
            self.kvd_mut(node).disk.lose_power(lost_count);
            self.check_power_cut(node, had_all_writes);
        }
    }

    /// Kills the process, and empties its directory. A server's config file and its nodes.conf stay.
    pub fn wipe_disk(&mut self, node: Node) {
        self.crash(node);
        self.trace(format_args!("{node:?} is wiped"));
        match node {
            Node::Server(_) => {
                self.kvd_mut(node).disk = Disk::default();
                self.kvd_mut(node).cluster_files.state = Default::default();
                self.cluster.has_lost_files = true;
            }
            Node::Sentinel(index) => self.sentinels[index] = Sentinel::new(self.generate_id()),
        }
    }

    /// A sentinel's pod is replaced: it has no disk and a new IP, and a new id unless `sentinel myid` is set.
    pub fn replace_sentinel(&mut self, node: Node, keeps_id: bool) {
        self.change_address(node);
        if keeps_id {
            self.sentinels[node.index()].erase_disk();
        } else {
            self.wipe_disk(node);
        }
    }

    pub fn restore_initial_config(&mut self, node: Node) {
        self.trace(format_args!("{node:?} has its initial config file restored"));
        let replicaof = get_initial_master(node).map(|master| self.get_address(master));
        self.kvd_mut(node).config = ConfigFile { replicaof, group_id: None };
    }

    /// Replaces a server by a master with other data, which is enrolled in another group or in none.
    pub fn replace_with_foreign_server(&mut self, node: Node, is_enrolled: bool) {
        self.wipe_disk(node);
        let data = Dataset {
            last_write: self.write_history.append(Write::default()),
            replication_id: self.generate_id(),
            previous_id: None,
        };
        self.kvd_mut(node).disk.replace(data);
        self.kvd_mut(node).config =
            ConfigFile { replicaof: None, group_id: is_enrolled.then(|| self.generate_id()) };
        self.start(node);
    }

    /// Starts a node, if it is not running.
    pub fn start(&mut self, node: Node) {
        if std::mem::replace(&mut self.host_mut(node).state, HostState::Running) == HostState::Running {
            return;
        }
        self.trace(format_args!("{node:?} starts"));
        match node {
            Node::Sentinel(_) => self.boot_sentinel(node),
            Node::Server(_) if self.is_kvd(node) => self.boot_kvd(node),
            Node::Server(_) => {
                let run_id = self.generate_id();
                self.server_mut(node).restart(run_id);
            }
        }
    }

    /// SIGSTOP: events for the node are deferred until it resumes.
    pub fn pause(&mut self, node: Node) {
        if self.is_running(node) {
            self.trace(format_args!("{node:?} is paused"));
            self.host_mut(node).paused = Some(Vec::new());
        }
    }

    pub fn resume(&mut self, node: Node) {
        let Some(deferred_events) = self.host_mut(node).paused.take() else { return };
        self.trace(format_args!("{node:?} is no longer paused"));
        self.restart_clock(node);
        for entry in deferred_events {
            // A server's threads wake in any order.
            let delay = if self.is_kvd(node) { self.sample_duration(ms(1)) } else { ms(0) };
            self.enqueue(self.now + delay, entry);
        }
    }

    /// Drops all traffic between `isolated_nodes` and the other nodes.
    pub fn partition(&mut self, isolated_nodes: &[Node]) {
        self.trace(format_args!("{isolated_nodes:?} are isolated"));
        for other in self.nodes().filter(|other| !isolated_nodes.contains(other)) {
            self.cut_links.extend(isolated_nodes.iter().flat_map(|&node| [(node, other), (other, node)]));
        }
    }

    pub fn cut_link(&mut self, a: Node, b: Node) {
        self.cut_link_one_way(a, b);
        self.cut_link_one_way(b, a);
    }

    pub fn cut_link_one_way(&mut self, from: Node, to: Node) {
        self.trace(format_args!("{to:?} receives nothing from {from:?}"));
        // A cluster node's link to itself does not use the network.
        if from != to || !self.is_cluster() {
            self.cut_links.insert((from, to));
        }
    }

    pub(crate) fn repair_link(&mut self, a: Node, b: Node) {
        self.trace(format_args!("the link between {a:?} and {b:?} is repaired"));
        self.cut_links.retain(|link| *link != (a, b) && *link != (b, a));
    }

    pub fn repair_network(&mut self) {
        self.trace(format_args!("the network is repaired"));
        self.cut_links.clear();
        self.fault_profile = FaultProfile::HEALTHY;
    }

    /// Repairs the network and the disks, and starts or resumes every process.
    pub fn clear_faults(&mut self) {
        self.repair_network();
        for node in self.nodes() {
            if self.host(node).link.is_slow() {
                self.set_link(node, Duration::ZERO, Duration::ZERO);
            }
            if self.is_kvd(node) {
                self.set_disk_fault(node, None);
                self.kill_long_script(node);
            }
            self.resume(node);
            self.start(node);
        }
    }

    pub(crate) fn is_kvd(&self, node: Node) -> bool {
        self.topology.kvd_settings.is_some() && matches!(node, Node::Server(_))
    }

    fn end_process(&mut self, node: Node, state: HostState) {
        self.resume(node);
        let host = self.host_mut(node);
        host.state = state;
        host.incarnation += 1;
        host.timer = None;
        self.calls.retain(|_, (caller, _)| *caller != node);
        self.close_sockets(node);
        if let Node::Sentinel(index) = node {
            self.sentinels[index].monitor = None;
            let processes =
                self.kvd_servers.iter_mut().filter_map(|server_model| server_model.process.as_mut());
            return processes.for_each(|process| _ = process.hello_subscribers.remove(&node));
        }
        self.close_connections(node, None);
        if let Some(process) =
            self.kvd_servers.get_mut(node.index()).and_then(|server_model| server_model.process.take())
        {
            self.record_process_exit(process.run_id, process.data.last_write);
        }
    }
}
