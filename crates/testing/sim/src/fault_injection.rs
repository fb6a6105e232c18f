//! Random fault injection.

use std::time::Duration;

use kvd_failover::{FailoverRequest, GroupOptions};
use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};

use crate::simulation::{Node, Sim, Topology};
use crate::{DiskFault, FaultProfile, Mutation, Settings, ms};

impl Sim {
    /// Injects random faults into a classic group for `duration`, and leaves the last ones in effect.
    pub fn inject_classic_faults(&mut self, duration: Duration) {
        let deadline = self.now + duration;
        while self.now < deadline {
            self.inject_classic_fault();
            self.run_until_next_fault(ms(2000), 1);
        }
    }

    /// Injects random faults into a protected group with a random topology, which must then recover.
    pub fn run_protected_fault_injection(seed: u64, mutation: Option<Mutation>) -> Sim {
        let mut random = Xoshiro256PlusPlus::seed_from_u64(!seed);
        let mut sim = Sim::new(seed, generate_topology(&mut random));
        sim.mutation = mutation;
        sim.clients.max_interval = ms(40);
        for node in sim.servers() {
            let offset_ms = random.random_range(-60_000..60_000);
            sim.kvd_mut(node).settings.can_rewind = !seed.is_multiple_of(4);
            sim.set_wall_clock_offset(node, if random.random_ratio(1, 4) { offset_ms } else { 0 });
        }
        sim.clear_faults();
        // Some runs inject faults during the bootstrap.
        let warm_up_time =
            if random.random_ratio(1, 10) { ms(250) + sim.sample_duration(ms(100)) } else { ms(1000) };
        sim.run_while(warm_up_time, |sim| sim.members().len() < sim.count_possible_members());
        sim.inject_faults(&mut random);
        sim.check_service();
        sim.restore_settings();
        sim.recover();
        sim
    }

    pub(crate) fn inject_faults(&mut self, random: &mut Xoshiro256PlusPlus) {
        // Most runs are short, since most protocol bugs need only a few faults to show.
        let (max_fault_count, max_interval) =
            if random.random_ratio(1, 25) { (30, ms(1500)) } else { (8, ms(500)) };
        for _ in 0..random.random_range(max_fault_count / 2..=max_fault_count) {
            if self.is_cluster() && random.random_ratio(2, 3) {
                self.send_random_request();
                self.run_until_next_fault(max_interval / 4, random.random_range(1..40));
            }
            if random.random_ratio(1, 4) {
                self.inject_host_fault()
            } else {
                self.inject_protected_fault()
            }
            let step_count = random.random_range(1..16);
            self.run_until_next_fault(max_interval, step_count);
        }
    }

    /// Reverts the settings that prevent a recovery.
    pub(crate) fn restore_settings(&mut self) {
        for node in self.servers() {
            let settings = &mut self.kvd_mut(node).settings;
            *settings = Settings {
                is_protection_enabled: true,
                is_ineligible: false,
                disk_delay: ms(0),
                ..*settings
            };
            settings.priority = settings.priority.max(1);
        }
    }

    /// Faults are most likely to expose a bug in the middle of a change, so the next one is often injected
    /// then.
    fn run_until_next_fault(&mut self, max_duration: Duration, step_count: u64) {
        let target_step_count = self.critical_step_count + step_count;
        let targets_critical_step = self.random.random_bool(0.6);
        let interval = self.sample_duration(max_duration);
        self.run_while(interval, |sim| !targets_critical_step || sim.critical_step_count < target_step_count);
        let jitter = self.sample_duration(self.fault_profile.latency + self.fault_profile.fsync_time);
        self.run_for(jitter);
    }

    fn inject_classic_fault(&mut self) {
        let sentinel = self.pick_sentinel();
        match self.random.random_range(0..16) {
            0..=2 => self.list_masters().into_iter().for_each(|master| self.crash(master)),
            3..=5 => self.restart(sentinel),
            6 if self.is_running(sentinel) => _ = self.fail_over(sentinel),
            7..=13 => self.inject_common_fault(),
            _ => self.clear_faults(),
        }
    }

    fn inject_common_fault(&mut self) {
        let [node, other] = [(); 2].map(|()| self.pick_node(self.nodes()).expect("a node"));
        match self.random.random_range(0..7) {
            0 => self.crash(node),
            1 => self.pause(node),
            2 => {
                let isolated_nodes = Vec::from_iter(self.nodes().filter(|_| self.random.random_bool(0.4)));
                self.partition(&isolated_nodes);
            }
            3 => self.cut_link_one_way(node, other),
            4 | 5 => {
                let severity = if self.topology.kvd_settings.is_none() || self.random.random_ratio(1, 4) {
                    5
                } else {
                    1
                };
                self.fault_profile = FaultProfile {
                    latency: self.sample_duration(ms(30) * severity),
                    fsync_time: self.sample_duration(ms(80) * severity),
                    loss_rate: self.random.random_range(0.0..0.02) * f64::from(severity),
                    delay_rate: self.random.random_range(0.0..0.02) * f64::from(severity),
                };
                self.trace(format_args!("{:?}", self.fault_profile));
            }
            _ => {
                self.resume(node);
                self.start(node);
            }
        }
    }

    fn inject_protected_fault(&mut self) {
        let server = self.pick_server();
        let sentinel = self.pick_sentinel();
        let target = if self.random.random_ratio(2, 3) { server } else { sentinel };
        match self.random.random_range(0..100) {
            0..8 => self.crash(server),
            8..16 => self.restart(target),
            16..21 => self.power_off(target),
            21..23 => self.servers().for_each(|server| self.power_off(server)),
            23..25 => self.nodes().for_each(|node| self.restart(node)),
            25..28 => self.stop(server),
            // Only a lease of zero is safe with a clock that stops.
            28..32 if self.topology.kvd_settings.is_some_and(|settings| settings.read_lease.is_zero()) => {
                self.pause_with_clock(server)
            }
            28..32 => self.pause(server),
            32..36 => self.partition(&[server]),
            36..39 => self.partition(&[server, sentinel]),
            39..43 => self.sentinels().for_each(|sentinel| self.cut_link(sentinel, server)),
            43..46 => self.servers().for_each(|other| self.cut_link(other, server)),
            46..56 => self.inject_common_fault(),
            56..59 => {
                self.wipe_disk(target);
                self.start(target);
            }
            59..62 | 74..84 if self.is_cluster() => self.send_random_request(),
            59..62 => self.restore_initial_config(server),
            62..65 => {
                let jump = if self.random.random() { self.sample_duration(ms(3000)) } else { ms(0) };
                let rate = self.random.random_range(96..=104);
                self.skew_clock(target, jump, rate);
            }
            65..68 => {
                let duration = self.sample_duration(ms(800));
                self.run_script(server, duration);
            }
            68..74 => self.change_setting(server),
            74..84 if self.is_running(sentinel) => self.send_random_command(sentinel),
            84..88 => self.repair_network(),
            88..92 => self.servers().for_each(|server| self.start(server)),
            _ => self.clear_faults(),
        }
    }

    /// The faults of disks, links and containers.
    fn inject_host_fault(&mut self) {
        let server = self.pick_server();
        let sentinel = self.pick_sentinel();
        let random_bool = self.random.random::<bool>();
        match self.random.random_range(0..100) {
            0..12 => self.set_disk_fault(server, Some(DiskFault::Full)),
            12..19 => self.set_disk_fault(server, Some(DiskFault::Hung)),
            19..24 => self.set_disk_fault(server, Some(DiskFault::HungWithEngine)),
            24..26 => self.servers().for_each(|server| self.set_disk_fault(server, Some(DiskFault::Full))),
            26..32 => self.servers().for_each(|server| self.create_backup(server)),
            // Two members that were both rolled back would confirm each other.
            32..46 if !self.servers().any(|server| self.is_rolled_back(server)) => {
                self.servers().filter(|_| random_bool).for_each(|server| self.crash(server));
                let rollback = self.pick_rollback();
                self.roll_back_disk(server, rollback);
                self.start(server);
            }
            46..50 | 73..80 | 95.. if self.is_cluster() => self.inject_file_fault(server),
            46..50 if self.get_clone().is_none() => _ = self.start_clone(server, false),
            50..62 => {
                let round_trip = self.sample_duration(if random_bool { ms(600) } else { ms(150) });
                self.set_link(server, round_trip, ms(0));
            }
            62..68 => {
                let time_per_write = self.sample_duration(ms(100));
                self.set_link(server, ms(0), time_per_write);
            }
            68..73 => {
                let duration = self.sample_duration(ms(8000));
                self.run_script(server, duration);
            }
            73..80 => {
                self.replace_sentinel(sentinel, random_bool);
                self.start(sentinel);
            }
            80..85 => {
                self.change_address(server);
                self.start(server);
            }
            85..91 => self.restart_all_pods(random_bool),
            91..95 => {
                self.stop(server);
                self.crash(sentinel);
            }
            95.. if self.is_running(server) && self.get_node(server).group_id().is_some() => {
                let master = self.pick_node(self.servers()).filter(|_| random_bool);
                self.replicaof(server, master);
            }
            _ => {}
        }
    }

    /// The servers keep their volumes, and the sentinels have none.
    pub fn restart_all_pods(&mut self, changes_addresses: bool) {
        for server in self.servers() {
            if changes_addresses { self.change_address(server) } else { self.crash(server) }
        }
        self.sentinels().for_each(|sentinel| self.replace_sentinel(sentinel, false));
        self.nodes().for_each(|node| self.start(node));
    }

    fn change_setting(&mut self, server: Node) {
        let choice = self.random.random_range(0..9);
        let duration = self.sample_duration(ms(400));
        let is_cluster = self.is_cluster();
        let settings = &mut self.kvd_mut(server).settings;
        match choice {
            0 => settings.priority = 0,
            1 => settings.priority = 10,
            2 => settings.is_ineligible ^= true,
            3 => settings.disk_delay = duration,
            4 => (settings.load_time, settings.full_sync_time) = (duration, duration),
            5 => settings.sync_timeout = ms(100) + duration,
            6 if !settings.read_lease.is_zero() => settings.read_lease = ms(1) + duration,
            _ => settings.is_protection_enabled ^= !is_cluster,
        }
        self.trace(format_args!("{server:?} has {:?}", self.kvd(server).settings));
    }

    fn send_random_command(&mut self, sentinel: Node) {
        let target = self.pick_node(self.servers()).filter(|_| self.random.random()).map(Node::addr);
        match self.random.random_range(0..10) {
            0 => self.reset(sentinel),
            1 => self.nodes().for_each(|node| _ = self.forget_sentinel(sentinel, node)),
            2 => self.remove_and_monitor(sentinel, self.get_reported_master(sentinel)),
            3 | 4 if self.advises_force(sentinel) => _ = self.force_advised_failover(sentinel),
            _ => _ = self.request_switchover(sentinel, FailoverRequest { is_forced: false, target }),
        }
    }

    /// Half of the time it is a master.
    fn pick_server(&mut self) -> Node {
        let master =
            if self.is_cluster() { self.pick_busy_master() } else { self.members().first().copied() };
        master.filter(|_| self.random.random()).or(self.pick_node(self.servers())).expect("a server")
    }

    /// In a cluster, the servers are the voters.
    fn pick_sentinel(&mut self) -> Node {
        let voter =
            if self.is_cluster() { self.pick_node(self.servers()) } else { self.pick_node(self.sentinels()) };
        voter.expect("a voter")
    }

    pub fn restart(&mut self, node: Node) {
        self.crash(node);
        self.start(node);
    }
}

pub(crate) fn generate_topology(random: &mut Xoshiro256PlusPlus) -> Topology {
    let mut pick = |choices: &[u64]| choices[random.random_range(0..choices.len())];
    let sentinel_count = pick(&[3, 3, 3, 3, 4, 5]) as usize;
    let down_after = ms(pick(&[150, 300, 300, 500]));
    let settings = Settings {
        has_aof: pick(&[0, 1, 1, 1]) == 1,
        is_fsync_always: pick(&[0, 0, 0, 0, 0, 1]) == 1,
        sync_timeout: ms(pick(&[150, 250, 250, 500])),
        read_lease: ms(pick(&[0, 20, 20, 60, 250])),
        max_members: pick(&[2, 3, 3, 3, 5]) as usize,
        rewrites_config: pick(&[0, 1, 1]) == 1,
        lacks_sync_memory: pick(&[0, 1]) == 1,
        can_write_snapshot_copy: pick(&[0, 1]) == 1,
        ..Settings::default()
    };
    let tuning = GroupOptions {
        quorum: pick(&[1, 2, 2, 2, 3]) as usize,
        down_after,
        protected_down_after: down_after,
        extended_down_after: down_after * pick(&[1, 1, 5]) as u32,
        failover_timeout: ms(2000),
        ..Topology::default().tuning
    };
    Topology {
        server_count: pick(&[2, 2, 3, 3, 3, 4, 5]) as usize,
        sentinel_count,
        tuning,
        kvd_settings: Some(settings),
    }
}
