//! A liveness invariant: a master that loses its replicas does not continue alone while two of them reach each
//! other.

use rand::RngExt;
use rand::seq::SliceRandom;

use crate::ms;
use crate::simulation::Sim;

impl Sim {
    /// Cuts the master of a recovered group from its replicas, at random times and in random directions.
    pub fn check_role_transfer(&mut self) {
        let Some(master) = self.find_protected_master() else { return };
        let backlog_end = self.kvd(master).get_last_write();
        // By then the sentinels have replaced the control links that an earlier fault has stalled.
        self.run_for(ms(1100));
        // A replica that still receives the backlog of a slow link cannot replace a lost member.
        self.run_while(ms(10_000), |sim| {
            sim.servers().any(|node| !sim.write_history.contains(sim.kvd(node).get_last_write(), backlog_end))
        });
        // One that a power cut has interrupted while it was opening waits for the next reply to a ping.
        let deadline = self.now + ms(1000);
        while !self.has_all_control_links() && self.now < deadline {
            self.run_for(ms(50));
        }
        let Some(master) = self.find_protected_master() else { return };
        let mut replicas = Vec::from_iter(self.servers().filter(|server| *server != master));
        let is_replicating = |replica| {
            self.is_running(replica) && self.process(replica).is_replicating_from(self.get_address(master))
        };
        if replicas.len() < 2 || !replicas.iter().copied().all(is_replicating) {
            return;
        }
        replicas.shuffle(&mut self.random);
        for replica in replicas {
            match self.random.random_range(0..4) {
                0 => self.cut_link_one_way(master, replica),
                1 => self.cut_link_one_way(replica, master),
                _ => self.cut_link(master, replica),
            }
            let interval = if self.random.random() { self.sample_duration(ms(400)) } else { ms(0) };
            self.run_for(interval);
        }
        self.run_until(ms(5000), "the replicas that reach each other replace their master", |sim| {
            let members = sim.members();
            members.len() >= 2 && !members.contains(&master)
        });
        let acknowledged_count = self.clients.acknowledged_count;
        self.run_until(ms(2000), "the connected replicas acknowledge a write", |sim| {
            sim.clients.acknowledged_count > acknowledged_count
        });
    }
}
