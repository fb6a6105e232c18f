//! Writers that discover the master as Sentinel clients do, and record each acknowledged write.

use std::collections::HashSet;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use kvd_testkit::{Client, Server, Value, wait_until};

use super::{Group, PASSWORD};

const WRITER_COUNT: usize = 4;

#[derive(Default)]
struct SharedState {
    should_stop: AtomicBool,
    acknowledged_writes: Mutex<Vec<String>>,
}

pub struct WriteLoad {
    shared: Arc<SharedState>,
    writers: Vec<JoinHandle<()>>,
    /// Index ranges of `acknowledged_writes` that an asynchronous failover may lose.
    at_risk_ranges: Vec<std::ops::Range<usize>>,
}

impl WriteLoad {
    pub fn start(group: &Group) -> Self {
        Self::start_with_command(group, "SADD")
    }

    /// `command` must have the arguments, the effect and the reply of SADD.
    pub fn start_with_command(group: &Group, command: &'static str) -> Self {
        let shared = Arc::new(SharedState::default());
        let writers = (0..WRITER_COUNT).map(|writer_index| {
            let shared = shared.clone();
            let sentinels = group.sentinels.iter().map(Server::address).collect();
            thread::spawn(move || run_writer(writer_index, command, sentinels, &shared))
        });
        let load = WriteLoad { writers: writers.collect(), shared, at_risk_ranges: Vec::new() };
        load.wait_for_progress();
        load
    }

    pub fn count_acknowledged(&self) -> usize {
        self.shared.acknowledged_writes.lock().unwrap().len()
    }

    pub fn wait_for_progress(&self) {
        let target_count = self.count_acknowledged() + 10 * WRITER_COUNT;
        wait_until("writes are acknowledged", || self.count_acknowledged() >= target_count);
    }

    /// Kills `master` and restarts it as a replica. Returns the new master's index. Only an unprotected group
    /// may lose the writes in flight.
    pub fn crash_master(&mut self, group: &mut Group, master: usize) -> usize {
        let replicated_count = self.count_acknowledged();
        group.servers[master].connect().assert_transcript("INCR barrier => ...\nWAIT 2 0 => 2");
        group.servers[master].kill();
        if !group.is_protected {
            self.at_risk_ranges.push(replicated_count..self.count_acknowledged() + WRITER_COUNT);
        }
        let new_master = group.wait_for_new_master(master);
        self.wait_for_progress();
        group.servers[master].restart();
        group.wait_until_replicating(master, new_master);
        group.wait_until_discovered();
        new_master
    }

    /// Requests a switchover from the sentinel with index `sentinel`, to `target` unless that is empty.
    /// Returns the new master's index.
    pub fn switch_over(&self, group: &Group, sentinel: usize, master: usize, target: &str) -> usize {
        group.sentinels[sentinel].connect().assert_reply(&format!("SENTINEL FAILOVER g {target}"), "OK");
        let new_master = group.wait_for_new_master(master);
        group.wait_until_replicating(master, new_master);
        group.wait_until_discovered();
        // A Redis replica that is reconfigured while it is still paused stops replicating permanently.
        group.servers[new_master].connect().assert_transcript("INCR barrier => ...\nWAIT 2 0 => 2");
        self.wait_for_progress();
        new_master
    }

    /// Stops the writers, and asserts that `master` has every acknowledged write outside `at_risk_ranges`.
    #[track_caller]
    pub fn assert_no_lost_writes(mut self, master: &Server) {
        self.shared.should_stop.store(true, Relaxed);
        self.writers.drain(..).for_each(|writer| writer.join().unwrap());
        let stored_writes = master.connect().call("SMEMBERS written");
        let stored_writes: HashSet<_> =
            stored_writes.as_list().unwrap().iter().filter_map(Value::as_str).collect();
        let acknowledged_writes = self.shared.acknowledged_writes.lock().unwrap();
        let required_writes = acknowledged_writes
            .iter()
            .enumerate()
            .filter(|(index, _)| !self.at_risk_ranges.iter().any(|range| range.contains(index)));
        let lost_writes: Vec<_> =
            required_writes.filter(|(_, write_id)| !stored_writes.contains(write_id.as_str())).collect();
        assert!(
            lost_writes.is_empty(),
            "{} of {} writes were lost: {lost_writes:?}",
            lost_writes.len(),
            acknowledged_writes.len()
        );
    }
}

impl Drop for WriteLoad {
    fn drop(&mut self) {
        self.shared.should_stop.store(true, Relaxed);
    }
}

/// Keeps its connection until it fails, so that a demoted master that still accepts writes is detected.
fn run_writer(writer_index: usize, command: &str, sentinels: Vec<SocketAddr>, shared: &SharedState) {
    let mut master = None;
    for sequence_number in (writer_index..).take_while(|_| !shared.should_stop.load(Relaxed)) {
        let write_id = format!("{writer_index}-{sequence_number}");
        master = master.or_else(|| connect_to_master(sentinels[sequence_number % sentinels.len()]));
        match master.as_mut().map(|client| client.try_call_args(&[command, "written", &write_id])) {
            Some(Ok(Value::Int(_))) => shared.acknowledged_writes.lock().unwrap().push(write_id),
            _ => master = None,
        }
        thread::sleep(Duration::from_millis(if master.is_some() { 2 } else { 20 }));
    }
}

pub fn connect_to_master(sentinel: SocketAddr) -> Option<Client> {
    let address = Client::try_connect(sentinel).ok()?.try_call("SENTINEL GET-MASTER-ADDR-BY-NAME g").ok()?;
    let [host, port] = address.as_list()? else { return None };
    log_in((host.as_str()?.parse::<std::net::IpAddr>().ok()?, port.as_i64()? as u16).into())
}

pub fn log_in(server: SocketAddr) -> Option<Client> {
    let mut client = Client::try_connect(server).ok()?;
    client.try_call_args(&["AUTH", PASSWORD]).ok()?;
    Some(client)
}
