//! The writes of timers and threads, on replicas and across failovers.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicI64, Ordering::Relaxed};
use std::thread::{self, JoinHandle};

use kvd_testkit::{Cluster, Server, Value, wait_until};

use crate::failover_group::load::connect_to_master;
use crate::failover_group::{Group, prepare_kvd};
use crate::{build_module, prepare_kvd_with_module};

/// Each returns a counter that a timer, a thread, or a blocked client's thread increments.
const COUNTER_COMMANDS: [&str; 3] = ["GET timer-count", "GET thread-count", "EVENTS.INCR"];

#[derive(Default)]
struct ObserverState {
    should_stop: AtomicBool,
    last_counts: [AtomicI64; 3],
}

/// Reads the counters from the current master, and fails if one decreases.
struct Observer {
    state: Arc<ObserverState>,
    thread: JoinHandle<()>,
}

impl Observer {
    fn start(sentinel: SocketAddr) -> Self {
        let state = Arc::new(ObserverState::default());
        let thread_state = state.clone();
        Self { state, thread: thread::spawn(move || observe_counters(sentinel, &thread_state)) }
    }

    fn wait_for_progress(&self) {
        for last_count in &self.state.last_counts {
            let target_count = last_count.load(Relaxed) + 10;
            wait_until("the counters increase", || {
                assert!(!self.thread.is_finished(), "a counter has decreased");
                last_count.load(Relaxed) >= target_count
            });
        }
    }

    fn stop(self) {
        self.state.should_stop.store(true, Relaxed);
        self.thread.join().unwrap();
    }
}

fn observe_counters(sentinel: SocketAddr, state: &Arc<ObserverState>) {
    let mut master = None;
    let counters = COUNTER_COMMANDS.into_iter().zip(&state.last_counts).cycle();
    // The other reference is dropped if the test fails.
    for (command, last_count) in
        counters.take_while(|_| !state.should_stop.load(Relaxed) && Arc::strong_count(state) > 1)
    {
        master = master.or_else(|| connect_to_master(sentinel));
        // A replica may be behind, so a read counts only between two signs that its server is the master.
        let replies =
            master.as_mut().and_then(|client| client.try_call_pipeline(["ROLE", command, "ROLE"]).ok());
        let is_master =
            |role: &Value| role.as_list().is_some_and(|fields| fields[0].as_str() == Some("master"));
        let replies = replies.filter(|replies| is_master(&replies[0]) && is_master(&replies[2]));
        match replies.and_then(|replies| replies[1].as_i64()) {
            Some(count) => {
                let previous_count = last_count.swap(count, Relaxed);
                assert!(count >= previous_count, "{command} returns {count} after {previous_count}");
            }
            None => master = None,
        }
        thread::sleep(std::time::Duration::from_millis(1));
    }
}

/// Stops the master's writes, and waits until every server has its data.
fn wait_for_equal_digests(group: &Group, master: usize) {
    let mut client = group.servers[master].connect();
    client.assert_reply("CLIENT PAUSE 600000 WRITE", "OK");
    let expected_digest = client.call_text("DEBUG DIGEST");
    group.servers.iter().for_each(|server| server.connect().wait_for_reply("DEBUG DIGEST", &expected_digest));
    client.assert_reply("CLIENT UNPAUSE", "OK");
}

fn count_full_syncs(servers: &[Server]) -> i64 {
    servers.iter().map(|server| server.connect().get_info_int("sync_full")).sum()
}

#[test]
fn observed_writes_of_timers_and_threads_survive_a_switchover_and_a_killed_master() {
    let module_path = build_module("events");
    let mut group = Group::start_with_servers(|_| {
        prepare_kvd().args(["--loadmodule"]).args([&module_path]).args(["write"])
    });
    let observer = Observer::start(group.sentinels[0].address());
    observer.wait_for_progress();

    let first_master = group.wait_for_protected_master();
    let full_sync_count = count_full_syncs(&group.servers);
    group.sentinels[0].connect().wait_for_reply("SENTINEL FAILOVER g", "OK");
    group.wait_for_new_master(first_master);
    let master = group.wait_for_protected_master();
    observer.wait_for_progress();
    assert_eq!(count_full_syncs(&group.servers), full_sync_count);

    group.servers[master].kill();
    group.wait_for_new_master(master);
    observer.wait_for_progress();
    group.servers[master].restart();
    let master = group.wait_for_protected_master();
    observer.stop();
    wait_for_equal_digests(&group, master);
    group.assert_no_data_loss_event();
}

#[test]
fn timer_that_changes_a_replica_causes_one_full_sync_and_resumes_after_a_promotion() {
    let master = prepare_kvd_with_module("events").start();
    let replica = prepare_kvd_with_module("events").replica_of(&master).start();
    replica.wait_for_master_link();
    // The full sync may close the connection before the reply is sent.
    let mut client = replica.connect();
    client.send("EVENTS.DIRECT");
    replica.wait_for_log("module events has changed this replica's data");
    wait_until("the replica takes a full sync", || count_full_syncs(std::slice::from_ref(&master)) == 2);
    master.connect().assert_reply("SET marker 1", "OK");
    replica.connect().wait_for_reply("KEYS *", "['marker']");
    assert_eq!(master.connect().get_info_int("sync_full"), 2);

    replica.connect().wait_for_reply("REPLICAOF NO ONE", "OK");
    replica.connect().wait_for_reply("GET direct", "'direct'");
}

#[test]
fn blocked_client_is_closed_when_its_slot_moves() {
    let prepare_node =
        |_| prepare_kvd_with_module("events").cluster_node().args(["--cluster-node-timeout", "30000"]);
    let cluster = Cluster::start(2, 0, prepare_node);
    let (mut client, mut blocked) = (cluster.connect(0), cluster.connect(0));
    blocked.send(&format!("EVENTS.KEYWAIT 0 {}", Cluster::find_key_in_slot(0)));
    wait_until("the client is blocked", || client.get_info_int("blocked_clients") == 1);
    client
        .assert_reply(&format!("CLUSTER MIGRATESLOTS SLOTSRANGE 0 0 NODE {}", cluster.get_node_id(1)), "OK");
    assert_eq!(blocked.wait_until_closed(), b"");
    client.wait_for_reply("EVENTS.LOG", "disconnect;");
}
