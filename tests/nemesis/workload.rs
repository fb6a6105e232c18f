//! Clients on every host and outside the group, which record the results of their operations.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread::{JoinHandle, sleep};
use std::time::{Duration, Instant};

use kvd_testkit::{Client, Value, wait_for, wait_until};
use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};

use crate::history::{History, INITIAL_VALUE, Interval, Time, UNKNOWN_END};
use crate::hosts::{Connector, Hosts, Node};
use crate::network::{EXTERNAL_LOCATION, HOSTS, LOCATIONS};

const UNLOCK_SCRIPT: &str =
    "if redis.call('GET', KEYS[1]) == ARGV[1] then return redis.call('DEL', KEYS[1]) end return 0";
/// The error codes that guarantee that the command did not run.
const REJECTION_CODES: [&str; 5] = ["READONLY", "MASTERDOWN", "LOADING", "NOREPLICAS", "MISCONF"];

#[derive(Clone, Copy, PartialEq)]
enum ReconnectPolicy {
    /// Queries the sentinels again after any error or a timeout of 1 s.
    Rediscover,
    /// Keeps its connection after error replies and has a timeout of 5 s, so it observes a demoted master's
    /// replies.
    Sticky,
}

enum CallError {
    Rejected,
    Indeterminate,
}

struct SharedState {
    connector: Connector,
    started_at: Instant,
    should_stop: AtomicBool,
    last_value: AtomicU64,
    history: Mutex<History>,
    /// The tokens whose owners hold the lock or are acquiring it. Any worker may release any other token.
    active_tokens: Mutex<BTreeSet<u64>>,
}

impl SharedState {
    fn now(&self) -> Time {
        self.started_at.elapsed().as_micros() as Time
    }

    fn lock_history(&self) -> MutexGuard<'_, History> {
        self.history.lock().unwrap()
    }

    fn next_unique_value(&self) -> u64 {
        self.last_value.fetch_add(1, Relaxed) + 1
    }
}

struct Worker {
    shared: Arc<SharedState>,
    location: usize,
    policy: ReconnectPolicy,
    rng: Xoshiro256PlusPlus,
    connection: Option<Client>,
}

impl Worker {
    fn new(shared: &Arc<SharedState>, location: usize, policy: ReconnectPolicy, seed: u64) -> Self {
        let rng = Xoshiro256PlusPlus::seed_from_u64(seed);
        Self { shared: shared.clone(), location, policy, rng, connection: None }
    }

    /// As Sentinel clients do: asks a sentinel, and has the server confirm its role.
    fn discover_master(&mut self) -> Option<Client> {
        let connector = &self.shared.connector;
        let sentinel = self.rng.random_range(0..HOSTS.len());
        let master = Node::Server(connector.get_master_host(self.location, sentinel)?);
        let mut client = connector.connect(self.location, master, Duration::from_secs(1))?;
        if self.policy == ReconnectPolicy::Sticky {
            client.set_timeout(Duration::from_secs(5));
        }
        (client.try_call("ROLE").ok()?.as_list()?.first()?.as_str()? == "master").then_some(client)
    }

    /// Connects before an operation starts, so that the connection time does not widen its interval.
    fn ensure_connected(&mut self) -> bool {
        self.connection = self.connection.take().or_else(|| self.discover_master());
        self.connection.is_some()
    }

    fn call(&mut self, command: &str) -> Result<Value, CallError> {
        let mut client = self.connection.take().ok_or(CallError::Rejected)?;
        let reply = client.try_call(command).map_err(|_| CallError::Indeterminate)?;
        if self.policy == ReconnectPolicy::Sticky || !matches!(reply, Value::Error(_)) {
            self.connection = Some(client);
        }
        match reply {
            Value::Error(error) if REJECTION_CODES.iter().any(|code| error.starts_with(code)) => {
                Err(CallError::Rejected)
            }
            Value::Error(error) => panic!("{command}: {error}"),
            reply => Ok(reply),
        }
    }

    fn get_value(&mut self, key: &str) -> Option<u64> {
        match self.call(&format!("GET {key}")).ok()? {
            Value::Null => Some(INITIAL_VALUE),
            reply => Some(reply.as_i64().expect("only numbers are written") as u64),
        }
    }

    fn choose_register(&mut self) -> usize {
        self.rng.random_range(0..self.shared.lock_history().registers.len())
    }

    fn read_register(&mut self, key: usize) -> Option<()> {
        let start = self.shared.now();
        let read = (self.get_value(&format!("register:{key}"))?, Interval { start, end: self.shared.now() });
        self.shared.lock_history().registers[key].reads.push(read);
        Some(())
    }

    fn read_random_register(&mut self) {
        let key = self.choose_register();
        self.read_register(key);
    }

    fn write_random_register(&mut self) {
        let key = self.choose_register();
        let value = self.shared.next_unique_value();
        let start = self.shared.now();
        // Recorded before the call, so that the history can be checked at any time.
        self.shared.lock_history().registers[key].writes.insert(value, Interval { start, end: UNKNOWN_END });
        let result = self.call(&format!("SET register:{key} {value}"));
        let interval = Interval { start, end: self.shared.now() };
        let writes = &mut self.shared.lock_history().registers[key].writes;
        match result {
            Ok(_) => _ = writes.insert(value, interval),
            Err(CallError::Rejected) => _ = writes.remove(&value),
            Err(CallError::Indeterminate) => {}
        }
    }

    fn add_set_member(&mut self) {
        let value = self.shared.next_unique_value();
        if self.call(&format!("SADD added {value}")).is_ok() {
            self.shared.lock_history().set_additions.insert(value);
        }
    }

    fn run_random_operation(&mut self) {
        [Self::read_random_register, Self::write_random_register, Self::add_set_member]
            [self.rng.random_range(0..3)](self);
    }

    /// Acquires and releases the lock. It has no TTL, so a second grant is always a violation.
    fn cycle_lock(&mut self) {
        let token = self.shared.next_unique_value();
        self.shared.active_tokens.lock().unwrap().insert(token);
        if let Ok(Value::Status(_)) = self.call(&format!("SET lock {token} NX")) {
            let start = self.shared.now();
            // Some holds outlast a failover.
            sleep(Duration::from_millis(if self.rng.random_bool(0.1) { 1500 } else { 50 }));
            let hold = Interval { start, end: self.shared.now() };
            self.shared.lock_history().lock_holds.push(hold);
        }
        self.shared.active_tokens.lock().unwrap().remove(&token);
        let holder = self.get_value("lock").filter(|&holder| holder != INITIAL_VALUE);
        if let Some(holder) =
            holder.filter(|holder| !self.shared.active_tokens.lock().unwrap().contains(holder))
        {
            let _ = self.call(&format!("EVAL \"{UNLOCK_SCRIPT}\" 1 lock {holder}"));
        }
    }

    fn run_loop(mut self, step: fn(&mut Self)) {
        while !self.shared.should_stop.load(Relaxed) {
            if self.ensure_connected() {
                step(&mut self);
            }
            sleep(Duration::from_millis(self.rng.random_range(10..90)));
        }
    }
}

pub struct Workload {
    shared: Arc<SharedState>,
    workers: Vec<JoinHandle<()>>,
}

impl Workload {
    pub fn start(hosts: &Hosts, seed: u64) -> Self {
        let shared = Arc::new(SharedState {
            connector: hosts.connector.clone(),
            started_at: Instant::now(),
            should_stop: AtomicBool::new(false),
            last_value: AtomicU64::new(INITIAL_VALUE),
            history: Mutex::default(),
            active_tokens: Mutex::default(),
        });
        let mut seed_rng = Xoshiro256PlusPlus::seed_from_u64(seed);
        let mut spawn_worker = |location, policy, step: fn(&mut Worker)| {
            let worker = Worker::new(&shared, location, policy, seed_rng.random());
            std::thread::spawn(move || worker.run_loop(step))
        };
        let workers = LOCATIONS.into_iter().flat_map(|location| {
            [
                spawn_worker(location, ReconnectPolicy::Rediscover, Worker::run_random_operation),
                spawn_worker(location, ReconnectPolicy::Rediscover, Worker::cycle_lock),
                spawn_worker(location, ReconnectPolicy::Sticky, Worker::run_random_operation),
                // It never waits behind a pending write, so it is the first to read a stale value.
                spawn_worker(location, ReconnectPolicy::Sticky, Worker::read_random_register),
            ]
        });
        let workload = Self { workers: workers.collect(), shared };
        workload.wait_for_progress();
        workload
    }

    pub fn now(&self) -> Time {
        self.shared.now()
    }

    pub fn lock_history(&self) -> MutexGuard<'_, History> {
        self.shared.lock_history()
    }

    /// Waits until each kind of operation has succeeded again.
    #[track_caller]
    pub fn wait_for_progress(&self) {
        let counts_before = self.lock_history().count_operations();
        wait_until("each kind of client operation has succeeded again", || {
            self.lock_history()
                .count_operations()
                .into_iter()
                .zip(counts_before)
                .all(|(current_count, previous_count)| current_count > previous_count)
        });
    }

    fn read_from_master<T>(&self, read: impl Fn(&mut Worker) -> Option<T>) -> T {
        let mut worker = Worker::new(&self.shared, EXTERNAL_LOCATION, ReconnectPolicy::Sticky, 0);
        wait_for("a read from the master succeeds", || {
            if worker.ensure_connected() { read(&mut worker) } else { None }
        })
    }

    pub fn find_lost_additions(&self) -> Vec<u64> {
        let acknowledged_members = self.lock_history().set_additions.clone();
        let stored_members = self.read_from_master(|worker| worker.call("SMEMBERS added").ok());
        let stored_members =
            stored_members.as_list().unwrap().iter().map(|value| value.as_i64().unwrap() as u64).collect();
        acknowledged_members.difference(&stored_members).copied().collect()
    }

    /// Call after the faults have ended. Asserts that the group recovers and that the history violates no
    /// invariant.
    pub fn stop_and_verify(mut self, hosts: &Hosts) {
        hosts.wait_until_protected();
        self.wait_for_progress();
        self.shared.should_stop.store(true, Relaxed);
        self.workers.drain(..).for_each(|worker| worker.join().expect("a client failed"));

        let register_count = self.lock_history().registers.len();
        self.read_from_master(|worker| (0..register_count).try_for_each(|key| worker.read_register(key)));
        let lost_additions = self.find_lost_additions();
        let history = self.lock_history();
        println!("writes, reads, grants and additions: {:?}", history.count_operations());
        assert_eq!(
            (history.check_registers(), history.check_lock(), lost_additions),
            (Ok(()), Ok(()), vec![])
        );
        hosts.wait_until_digests_match();
    }
}

impl Drop for Workload {
    fn drop(&mut self) {
        self.shared.should_stop.store(true, Relaxed);
    }
}
