//! Replication between real and mock masters and replicas.

#[path = "../support/common.rs"]
mod common;

mod aof;
mod backpressure;
mod delay;
mod entries_read;
mod faults;
mod held_replies;
mod memory_limits;
mod peers;
mod roles;
mod snapshots;
mod sync;
mod tie_order;

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use crate::common::*;

fn start_replica(master: &Server) -> Server {
    let replica = ServerBuilder::server(KVD).replica_of(master).start();
    wait_until_equal(master, &replica);
    replica
}

fn send_replicaof(replica: &Server, master: &Server) {
    replica.connect().assert_reply(&format!("REPLICAOF 127.0.0.1 {}", master.port()), "OK");
}

/// Waits until both servers have the same replication id and offset, and checks that their data is equal.
#[track_caller]
fn wait_until_equal(master: &Server, replica: &Server) {
    let get_position = |server: &Server| {
        let mut fields = server.connect().get_info_fields("replication");
        ["master_replid", "master_repl_offset"].map(|name| fields.remove(name))
    };
    wait_until("the replica has caught up", || {
        replica.connect().get_info_field("master_link_status") == "up"
            && get_position(master) == get_position(replica)
    });
    assert_eq!(master.connect().call_text("DEBUG DIGEST"), replica.connect().call_text("DEBUG DIGEST"));
}

/// Runs `operation` while another thread sends the batches of `build_batch` as fast as it can.
fn run_during_writes<R>(
    master: &Server,
    build_batch: impl Fn(usize) -> Vec<String> + Sync,
    operation: impl FnOnce() -> R,
) -> R {
    struct StopGuard<'a>(&'a AtomicBool);
    impl Drop for StopGuard<'_> {
        fn drop(&mut self) {
            self.0.store(true, Relaxed);
        }
    }
    let is_done = AtomicBool::new(false);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            let mut client = master.connect();
            for iteration in (0..).take_while(|_| !is_done.load(Relaxed)) {
                let replies = client.call_pipeline(build_batch(iteration));
                assert_eq!(replies.iter().find(|reply| matches!(reply, Value::Error(_))), None);
            }
        });
        let _stop_guard = StopGuard(&is_done);
        operation()
    })
}

/// The full and the partial syncs that a server has served.
fn get_sync_counts(server: &Server) -> [i64; 2] {
    ["sync_full", "sync_partial_ok"].map(|name| server.connect().get_info_int(name))
}
