//! A small cluster client that follows `MOVED`, and a thread that writes through it.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::thread::JoinHandle;
use std::time::Duration;

use kvd_slots::{Slot, compute_slot};

use crate::client::{Connector, assert_reply_matches, split_command};
use crate::{Client, Value, wait_for, wait_until};

/// After this long without a reply, the client tries another node, as this one may be frozen. It exceeds
/// the tests' `sync-timeout`, for which a restarted node may delay the reply to a write that it has run.
const REPLY_TIMEOUT: Duration = Duration::from_secs(10);

/// Routes each command by its first argument. It repeats a command after `MOVED`, `CLUSTERDOWN`, `LOADING` and a
/// broken connection, so commands should be idempotent.
#[derive(Debug)]
pub struct ClusterClient {
    connectors: Vec<Connector>,
    connections: HashMap<usize, Client>,
    node_indexes: HashMap<Slot, usize>,
    last_node_index: usize,
    /// The errors that it has retried, other than `MOVED`.
    pub retried_errors: Vec<String>,
}

impl ClusterClient {
    pub(crate) fn new(connectors: Vec<Connector>) -> Self {
        let (connections, node_indexes, retried_errors) = Default::default();
        Self { connectors, connections, node_indexes, last_node_index: 0, retried_errors }
    }

    #[track_caller]
    pub fn call(&mut self, command: &str) -> Value {
        let args = split_command(command);
        let slot = compute_slot(&args[1]);
        wait_for(&format!("a node serves {command}"), || {
            // The second attempt follows a redirect without a delay.
            self.try_call(slot, &args).or_else(|| self.try_call(slot, &args))
        })
    }

    #[track_caller]
    pub fn assert_reply(&mut self, command: &str, expected: &str) {
        assert_reply_matches(command, &self.call(command), expected);
    }

    fn try_call(&mut self, slot: Slot, args: &[Vec<u8>]) -> Option<Value> {
        let index = *self.node_indexes.entry(slot).or_insert(self.last_node_index);
        let connection =
            self.connections.remove(&index).map_or_else(|| self.connectors[index].try_connect(), Ok);
        let reply = connection.and_then(|mut connection| {
            connection.set_timeout(REPLY_TIMEOUT);
            let reply = connection.try_call_args(args)?;
            self.connections.insert(index, connection);
            Ok(reply)
        });
        let error = match reply {
            Ok(Value::Error(error)) if error.starts_with("MOVED") => {
                let is_target =
                    |connector: &Connector| error.ends_with(&format!(":{}", connector.address.port()));
                let target_index = self.connectors.iter().position(is_target);
                self.node_indexes.insert(slot, target_index.unwrap_or((index + 1) % self.connectors.len()));
                return None;
            }
            Ok(Value::Error(error)) if error.starts_with("CLUSTERDOWN") || error.starts_with("LOADING") => {
                error
            }
            Ok(reply) => {
                self.last_node_index = index;
                return Some(reply);
            }
            Err(error) => error.to_string(),
        };
        self.retried_errors.push(error);
        self.node_indexes.insert(slot, (index + 1) % self.connectors.len());
        None
    }
}

/// A thread that sets the keys `PREFIX0`, `PREFIX1` and so on, each to its number, one at a time.
#[derive(Debug)]
pub struct ClusterWriter {
    key_prefix: String,
    ack_count: Arc<AtomicUsize>,
    is_stopped: Arc<AtomicBool>,
    thread: Option<JoinHandle<ClusterClient>>,
}

impl ClusterWriter {
    /// A `key_prefix` with a hash tag confines the writes to one slot.
    pub fn spawn(mut client: ClusterClient, key_prefix: &str) -> Self {
        let (ack_count, is_stopped) = <(Arc<AtomicUsize>, Arc<AtomicBool>)>::default();
        let (thread_ack_count, is_thread_stopped, prefix) =
            (ack_count.clone(), is_stopped.clone(), key_prefix.to_owned());
        let thread = std::thread::spawn(move || {
            for number in (0..).take_while(|_| !is_thread_stopped.load(SeqCst)) {
                client.assert_reply(&format!("SET {prefix}{number} {number}"), "OK");
                thread_ack_count.store(number + 1, SeqCst);
                std::thread::sleep(Duration::from_millis(2));
            }
            client
        });
        Self { key_prefix: key_prefix.into(), ack_count, is_stopped, thread: Some(thread) }
    }

    /// Waits until 20 more writes are acknowledged.
    #[track_caller]
    pub fn wait_for_progress(&self) {
        let expected_count = self.ack_count.load(SeqCst) + 20;
        wait_until("the writer makes progress", || self.ack_count.load(SeqCst) >= expected_count);
    }

    /// Stops after further progress, and asserts that every acknowledged write can be read. Returns the errors that
    /// the writes have retried.
    #[track_caller]
    pub fn stop_and_verify(mut self) -> Vec<String> {
        self.wait_for_progress();
        self.is_stopped.store(true, SeqCst);
        let mut client = self.thread.take().unwrap().join().expect("the writer has failed");
        let retried_errors = std::mem::take(&mut client.retried_errors);
        for number in 0..self.ack_count.load(SeqCst) {
            client.assert_reply(&format!("GET {}{number}", self.key_prefix), &format!("'{number}'"));
        }
        retried_errors
    }
}

impl Drop for ClusterWriter {
    fn drop(&mut self) {
        self.is_stopped.store(true, SeqCst);
    }
}
