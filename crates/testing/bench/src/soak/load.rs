//! Clients that discover the master through the sentinels, and record which writes were acknowledged.

use std::net::{IpAddr, SocketAddr};
use std::sync::{Mutex, MutexGuard};
use std::thread::{Scope, sleep};
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use kvd_testkit::{Client, Server, Value, wait_until};
use rand::RngExt;

pub const GROUP_NAME: &str = "soak";
const WRITER_COUNT: usize = 4;
/// Between two batches of one writer.
const BATCH_INTERVAL: Duration = Duration::from_millis(5);
/// A client reconnects after this long without a reply.
const TIMEOUT: Duration = Duration::from_millis(500);
/// Each batch writes its number to the next field of its writer's `batches` hash. A field is verified long
/// before it is reused.
const SLOT_COUNT: usize = 10_000;
const KEYS_PER_TYPE: usize = 200;
const UNAVAILABLE_ERRORS: [&str; 3] = ["READONLY", "MASTERDOWN", "LOADING"];

/// `{k}` is a key number, `{m}` a member number, `{n}` a unique id and `{v}` a value. No key grows without
/// bound.
const COMMAND_MIX: &[&str] = &[
    "SET string:{k}:{m} {v}",
    "GET string:{k}:{m}",
    "SET session:{n} {v} PX 3000",
    "INCR counter:{k}",
    "HSET hash:{k} {m} {v}",
    "HPEXPIRE hash:{k} 4000 FIELDS 1 {m}",
    "LPUSH list:{k} {v}",
    "LTRIM list:{k} 0 19",
    "SADD set:{k} m{m}",
    "SPOP set:{m}",
    "ZINCRBY board:{k} 1.5 m{m}",
    "ZRANGE board:{k} 0 4",
    "XADD stream:{k} MAXLEN 20 * field {v}",
    "PFADD visitors:{m} {k}",
    "SET lock:{k} {n} NX PX 500",
    "EVAL \"if redis.call('get', KEYS[1]) == ARGV[1] then return redis.call('del', KEYS[1]) end\" 1 lock:{k} {n}",
    "PUBLISH news {v}",
];

struct State {
    is_running: bool,
    /// For each writer and slot, the last batch that was acknowledged.
    acknowledged_batches: Vec<Vec<usize>>,
    batch_count: usize,
    message_count: usize,
    acknowledged_at: Instant,
    max_outage: Duration,
    failure: Option<String>,
}

pub struct Load {
    sentinels: Vec<SocketAddr>,
    /// The error codes that are expected in addition to `UNAVAILABLE_ERRORS`.
    expected_errors: &'static [&'static str],
    state: Mutex<State>,
}

/// Stops the clients when it is dropped.
pub struct StopGuard<'a>(&'a Load);

impl Drop for StopGuard<'_> {
    fn drop(&mut self) {
        self.0.lock_state().is_running = false;
    }
}

pub fn query_master_address(sentinel: SocketAddr) -> Option<SocketAddr> {
    let reply =
        connect(sentinel)?.try_call_args(&["SENTINEL", "GET-MASTER-ADDR-BY-NAME", GROUP_NAME]).ok()?;
    let [host, port] = reply.as_list()? else { return None };
    Some((host.as_str()?.parse::<IpAddr>().ok()?, port.as_i64()? as u16).into())
}

fn connect(address: SocketAddr) -> Option<Client> {
    let mut client = Client::try_connect(address).ok()?;
    client.set_timeout(TIMEOUT);
    Some(client)
}

fn build_batch(writer: usize, batch_number: usize) -> Vec<String> {
    let mut rng = rand::rng();
    let substitutions = [
        ("{k}", rng.random_range(0..KEYS_PER_TYPE).to_string()),
        ("{m}", rng.random_range(0..20).to_string()),
        ("{v}", "v".repeat(rng.random_range(1..200))),
        ("{n}", format!("{writer}-{batch_number}")),
    ];
    let substitute = |command: &&str| {
        substitutions.iter().fold(command.to_string(), |text, (placeholder, replacement)| {
            text.replace(placeholder, replacement)
        })
    };
    COMMAND_MIX
        .iter()
        .map(substitute)
        .chain([format!("HSET batches:{writer} {} {batch_number}", batch_number % SLOT_COUNT)])
        .collect()
}

impl Load {
    pub fn new(sentinels: Vec<SocketAddr>, expected_errors: &'static [&'static str]) -> Self {
        let state = State {
            is_running: true,
            acknowledged_batches: vec![vec![0; SLOT_COUNT]; WRITER_COUNT],
            batch_count: 0,
            message_count: 0,
            acknowledged_at: Instant::now(),
            max_outage: Duration::ZERO,
            failure: None,
        };
        Self { sentinels, expected_errors, state: state.into() }
    }

    fn lock_state(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("no client panics")
    }

    pub fn start<'a>(&'a self, scope: &'a Scope<'a, '_>, replica: SocketAddr) -> StopGuard<'a> {
        (0..WRITER_COUNT).for_each(|writer| drop(scope.spawn(move || self.run_writer(writer))));
        scope.spawn(move || self.run_subscriber(replica));
        StopGuard(self)
    }

    /// Keeps its connection until it fails, so an old master that still accepted writes would receive them.
    fn run_writer(&self, writer: usize) {
        let mut master = None;
        for batch_number in (1..).take_while(|_| self.lock_state().is_running) {
            sleep(BATCH_INTERVAL);
            master = master.or_else(|| {
                connect(query_master_address(self.sentinels[batch_number % self.sentinels.len()])?)
            });
            let Some(Ok(replies)) =
                master.as_mut().map(|client| client.try_call_pipeline(build_batch(writer, batch_number)))
            else {
                master = None;
                continue;
            };
            let state = &mut *self.lock_state();
            match replies.iter().find(|reply| matches!(reply, Value::Error(_))) {
                Some(Value::Error(error))
                    if UNAVAILABLE_ERRORS
                        .iter()
                        .chain(self.expected_errors)
                        .any(|code| error.starts_with(code)) =>
                {
                    master = None
                }
                Some(error) => state.failure = Some(kvd_testkit::render_reply(error)),
                None => {
                    state.acknowledged_batches[writer][batch_number % SLOT_COUNT] = batch_number;
                    state.max_outage = state.max_outage.max(state.acknowledged_at.elapsed());
                    state.acknowledged_at = Instant::now();
                    state.batch_count += 1;
                }
            }
        }
    }

    fn run_subscriber(&self, replica: SocketAddr) {
        while self.lock_state().is_running {
            sleep(BATCH_INTERVAL);
            let Some(mut client) = connect(replica) else { continue };
            let _ = client.try_call("SUBSCRIBE news");
            while client.try_receive().is_ok() {
                self.lock_state().message_count += 1;
            }
        }
    }

    /// The longest time without any acknowledgement since the last call.
    pub fn take_max_outage(&self) -> Duration {
        std::mem::take(&mut self.lock_state().max_outage)
    }

    /// Returns the number of acknowledged commands, and of received messages.
    pub fn get_totals(&self) -> (usize, usize) {
        let state = self.lock_state();
        (state.batch_count * (COMMAND_MIX.len() + 1), state.message_count)
    }

    pub fn wait_for_progress(&self) -> Result<()> {
        let target_count = self.lock_state().batch_count + 10 * WRITER_COUNT;
        wait_until("writes are acknowledged", || {
            let state = self.lock_state();
            state.batch_count >= target_count || state.failure.is_some()
        });
        self.lock_state().failure.take().map_or(Ok(()), |error| bail!("a command failed: {error}"))
    }

    /// Fails unless `master` has every batch that has been acknowledged by now.
    pub fn verify_acknowledged_writes(&self, master: &Server) -> Result<()> {
        let lost_batches = self.find_lost_batches(master)?;
        ensure!(lost_batches.is_empty(), "{} acknowledged batches were lost", lost_batches.len());
        Ok(())
    }

    /// Returns the writer and the number of each batch that has been acknowledged, and that `master` lacks.
    pub fn find_lost_batches(&self, master: &Server) -> Result<Vec<(usize, usize)>> {
        let mut lost_batches = Vec::new();
        let acknowledged_batches = self.lock_state().acknowledged_batches.clone();
        let mut client = master.connect();
        let slots = String::from_iter((0..SLOT_COUNT).map(|slot| format!(" {slot}")));
        for (writer, acknowledged) in acknowledged_batches.into_iter().enumerate() {
            let reply = client.call(&format!("HMGET batches:{writer}{slots}"));
            let Some(stored) = reply.as_list() else {
                bail!("unexpected reply to HMGET from the master: {}", kvd_testkit::render_reply(&reply))
            };
            let is_lost = |&(&batch_number, stored): &(&usize, &Value)| {
                stored.as_i64().unwrap_or(0) < batch_number as i64
            };
            let lost = acknowledged.iter().zip(stored).filter(is_lost);
            lost_batches.extend(lost.map(|(&batch_number, _)| (writer, batch_number)));
        }
        Ok(lost_batches)
    }
}
