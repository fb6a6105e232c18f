//! Rounds of faults drawn from a seed.

use std::os::unix::process::ExitStatusExt;
use std::thread::sleep;
use std::time::Duration;

use kvd_testkit::{Disk, Signal, copy_data_files, wait_until};
use rand::rngs::Xoshiro256PlusPlus;
use rand::seq::{IndexedRandom, SliceRandom};
use rand::{RngExt, SeedableRng};
use tempfile::TempDir;

use crate::hosts::{Hosts, Node};
use crate::network::{HOSTS, list_links};
use crate::workload::Workload;

#[derive(Clone, Copy, Debug)]
enum Fault {
    Kill,
    KillAll,
    Terminate,
    Freeze,
    Isolate,
    CutOneWay,
    CutSomeLinks,
    Switchover,
    FillDisk,
    HangDisk,
    MakeDiskReadOnly,
    FailSyncs,
    RollBackDisk,
    WipeServer,
    WipeSentinel,
}

/// The invariants hold under any combination of these faults.
const COMPOSABLE_FAULTS: [Fault; 11] = {
    use Fault::*;
    [
        Kill,
        KillAll,
        Terminate,
        Freeze,
        Isolate,
        CutOneWay,
        CutSomeLinks,
        Switchover,
        FillDisk,
        HangDisk,
        MakeDiskReadOnly,
    ]
};
/// These only start a round, and only in a fully protected group, so that the disk does not hold the last
/// copy of any write.
const DESTRUCTIVE_FAULTS: [Fault; 4] =
    [Fault::FailSyncs, Fault::RollBackDisk, Fault::WipeServer, Fault::WipeSentinel];

struct Nemesis {
    hosts: Hosts,
    rng: Xoshiro256PlusPlus,
    /// The signals that the next heal has to undo.
    signalled_nodes: Vec<(Node, Signal)>,
    /// The servers whose disks have had a fault since the last heal.
    faulty_servers: Vec<Node>,
}

impl Nemesis {
    fn sleep_randomly(&mut self, max_ms: u64) {
        sleep(Duration::from_millis(self.rng.random_range(0..max_ms)));
    }

    fn send_signal(&mut self, node: Node, signal: Signal) {
        if self.signalled_nodes.iter().all(|&(other, _)| other != node) {
            self.hosts.daemon_mut(node).signal(signal);
            self.signalled_nodes.push((node, signal));
        }
    }

    /// Returns a description of the target. The random choices do not depend on the group's state, so a seed
    /// determines the schedule.
    fn inject_fault(&mut self, fault: Fault) -> String {
        let master_host = HOSTS.into_iter().find_map(|host| self.hosts.connector.get_master_host(host, host));
        let host = (master_host.unwrap_or(0) + [0, 0, 0, 1, 2].choose(&mut self.rng).unwrap()) % HOSTS.len();
        let server = Node::Server(host);
        let sentinel = Node::Sentinel(host);
        let mut nodes = [&[server][..], &[server], &[sentinel], &[server, sentinel]]
            .choose(&mut self.rng)
            .unwrap()
            .to_vec();
        let mut links = list_links(host);
        match fault {
            Fault::KillAll => nodes = Node::iter_all().collect(),
            Fault::CutOneWay => {
                let is_outgoing: bool = self.rng.random();
                links.retain(|link| (link.0 == host) == is_outgoing);
            }
            Fault::CutSomeLinks => links = links.sample(&mut self.rng, 3).copied().collect(),
            _ => {}
        }
        let signal = match fault {
            Fault::Kill | Fault::KillAll => Signal::SIGKILL,
            Fault::Terminate => Signal::SIGTERM,
            Fault::Freeze => Signal::SIGSTOP,
            Fault::Isolate | Fault::CutOneWay | Fault::CutSomeLinks => {
                self.hosts.connector.network.cut_links(&links);
                return format!("{links:?}");
            }
            Fault::Switchover => {
                return format!("{:?}", self.hosts.try_call(sentinel, "SENTINEL FAILOVER g"));
            }
            Fault::FillDisk => return self.inject_disk_fault(host, |disk| disk.set_full(true)),
            Fault::MakeDiskReadOnly => return self.inject_disk_fault(host, |disk| disk.set_read_only(true)),
            Fault::HangDisk => {
                return self.inject_disk_fault(host, |disk| {
                    disk.block_syncs(true);
                    disk.block_writes(true);
                });
            }
            Fault::FailSyncs => {
                self.hosts.wait_until_protected();
                return self.inject_disk_fault(host, |disk| disk.fail_syncs(true));
            }
            Fault::RollBackDisk => return self.roll_back_disk(host),
            Fault::WipeServer => return self.wipe_node(server),
            Fault::WipeSentinel => return self.wipe_node(sentinel),
        };
        nodes.iter().for_each(|&node| self.send_signal(node, signal));
        format!("{nodes:?}")
    }

    fn inject_disk_fault(&mut self, host: usize, inject: impl FnOnce(&Disk)) -> String {
        let server = Node::Server(host);
        if !self.faulty_servers.contains(&server)
            && self.signalled_nodes.iter().all(|&(node, _)| node != server)
        {
            // A server that cannot write its first AOF exits.
            wait_until("the server has started", || {
                let info = self.hosts.try_call(server, "INFO persistence");
                info.is_some_and(|info| info.as_str().is_some_and(|text| text.contains("\nloading:0")))
            });
        }
        inject(&self.hosts.disks[host]);
        self.faulty_servers.push(server);
        format!("{server:?}")
    }

    /// On a busy machine the master may have removed both replicas since the group was last fully protected.
    fn has_other_member(&self, host: usize) -> bool {
        self.hosts.get_agreed_field("sync-members").is_some_and(|member_count| member_count != "1")
            || self.hosts.get_agreed_master().is_some_and(|master| master != host)
    }

    /// Restores older files on `host` while all servers are stopped, so that no running server reveals the
    /// rollback.
    fn roll_back_disk(&mut self, host: usize) -> String {
        let server = Node::Server(host);
        let backup_directory = TempDir::new().unwrap();
        self.hosts.wait_until_protected();
        self.hosts.daemon_mut(server).signal(Signal::SIGSTOP);
        copy_data_files(self.hosts.daemon_mut(server).dir(), backup_directory.path());
        self.hosts.daemon_mut(server).signal(Signal::SIGCONT);
        self.sleep_randomly(1000);
        self.hosts.wait_until_protected();
        let servers = HOSTS.map(Node::Server);
        servers.into_iter().for_each(|node| self.hosts.daemon_mut(node).signal(Signal::SIGSTOP));
        servers.into_iter().for_each(|node| self.hosts.daemon_mut(node).kill());
        let is_safe = self.has_other_member(host);
        if is_safe {
            let data_directory = self.hosts.daemon_mut(server).dir();
            copy_data_files(backup_directory.path(), data_directory);
        }
        self.hosts.respawn(server);
        self.sleep_randomly(1000);
        servers.into_iter().filter(|&node| node != server).for_each(|node| self.hosts.respawn(node));
        format!("{server:?}{}", if is_safe { "" } else { " was only killed, as it may be the last member" })
    }

    fn wipe_node(&mut self, node: Node) -> String {
        self.hosts.wait_until_protected();
        let mut is_safe = true;
        if let Node::Server(host) = node {
            self.hosts.daemon_mut(node).kill();
            is_safe = self.has_other_member(host);
        }
        if is_safe {
            self.hosts.wipe_node(node);
        }
        self.hosts.respawn(node);
        format!("{node:?}{}", if is_safe { "" } else { " was only killed, as it may be the last member" })
    }

    fn heal_faults(&mut self) {
        self.hosts.connector.network.restore_links();
        self.hosts.disks.iter().for_each(Disk::clear_faults);
        let faulty_servers = std::mem::take(&mut self.faulty_servers);
        // After SIGTERM a server may wait for the others, so it is handled last.
        self.signalled_nodes.sort_by_key(|&(_, signal)| signal == Signal::SIGTERM);
        for (node, signal) in self.signalled_nodes.drain(..) {
            if signal == Signal::SIGSTOP {
                self.hosts.daemon_mut(node).signal(Signal::SIGCONT);
                continue;
            }
            if faulty_servers.contains(&node) {
                // It stays up after SIGTERM if it could not sync its AOF.
                self.hosts.respawn(node);
                continue;
            }
            let status = self.hosts.daemon_mut(node).wait();
            assert!(status.success() || status.signal() == Some(signal as i32), "{node:?}: {status}");
            self.hosts.respawn(node);
        }
        for node in Node::iter_all() {
            assert!(self.hosts.daemon_mut(node).is_running(), "{node:?} exited unexpectedly");
        }
    }
}

fn read_env_number(name: &str) -> Option<u64> {
    std::env::var(name).ok().map(|text| text.parse().unwrap_or_else(|_| panic!("{name} must be a number")))
}

#[test]
#[ignore = "needs root, iproute2 and nftables"]
fn invariants_hold_under_random_faults() {
    let seed = read_env_number("KVD_NEMESIS_SEED").unwrap_or(1);
    let mut rng = Xoshiro256PlusPlus::seed_from_u64(seed);
    let mut initial_faults = [&COMPOSABLE_FAULTS[..], &DESTRUCTIVE_FAULTS].concat();
    initial_faults.shuffle(&mut rng);
    let round_count = read_env_number("KVD_NEMESIS_ROUNDS")
        .map_or(initial_faults.len(), |round_count| round_count as usize);
    println!("seed {seed}, {round_count} rounds");

    let hosts = Hosts::start(1000, "");
    hosts.wait_until_protected();
    let workload = Workload::start(&hosts, seed);
    let mut nemesis = Nemesis { hosts, rng, signalled_nodes: Vec::new(), faulty_servers: Vec::new() };
    for initial_fault in initial_faults.into_iter().cycle().take(round_count) {
        let extra_fault_count = nemesis.rng.random_range(0..=2);
        let extra_faults: Vec<_> =
            COMPOSABLE_FAULTS.sample(&mut nemesis.rng, extra_fault_count).copied().collect();
        for fault in [initial_fault].into_iter().chain(extra_faults) {
            let target = nemesis.inject_fault(fault);
            println!("{:>10} {fault:?} {target}", workload.now());
            nemesis.sleep_randomly(2000 / (extra_fault_count as u64 + 1));
        }
        nemesis.sleep_randomly(1500);
        nemesis.heal_faults();
        println!("{:>10} healed", workload.now());
        // The next round may start while replicas are still rejoining.
        workload.wait_for_progress();
    }
    workload.stop_and_verify(&nemesis.hosts);
}
