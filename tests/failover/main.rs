//! Failover in groups of real processes: its guarantees, and recovery from each blocked state.

#[path = "../support/common.rs"]
mod common;
#[path = "../support/failover_group/mod.rs"]
mod failover_group;

mod client_libraries;
mod clocks;
mod commit;
mod default_timeouts;
mod disks;
mod isolated_master;
mod leases;
mod manual_recovery;
mod memory_limits;
mod promotion;
mod provisioning;
mod rediscovery;
mod restarts;
mod restores;
mod rewinds;
mod rollbacks;
mod slow_replicas;
mod switchovers;
mod voters;

use crate::failover_group::*;
use kvd_testkit::{Server, ServerBuilder, wait_for, wait_until};

fn wait_for_reason(sentinel: &Server, state: &str, reason: &str) {
    let expected = format!("[...'protection', '{state}', 'protection-reason', '...{reason}...'...]");
    sentinel.connect().wait_for_reply("SENTINEL MASTER g", &expected);
}

fn wait_for_event(group: &Group, event: &str) {
    wait_until(event, || group.sentinels.iter().any(|sentinel| sentinel.read_log().contains(event)));
}

/// Its `sync-timeout` is long enough that a stall of the machine removes no member.
fn prepare_stable_server() -> ServerBuilder {
    prepare_kvd().args(["--sync-timeout", "1500"])
}

/// Server 1 has the best `replica-priority`.
fn start_stable_group(configure: impl Fn(usize, ServerBuilder) -> ServerBuilder) -> Group {
    let priorities = ["100", "1", "100"];
    Group::start_with_servers(|index| {
        configure(index, prepare_stable_server().args(["--replica-priority", priorities[index]]))
    })
}

/// Starts a standalone server from a copy of the directory that `server` reports as preserved.
fn start_from_preserved_data(server: &Server) -> Server {
    let directory = wait_for("INFO reports preserved_data_dir", || {
        server.connect().get_info_fields("persistence").remove("preserved_data_dir")
    });
    server.wait_for_log(&format!("is kept in {directory}"));
    let builder = prepare_kvd();
    kvd_testkit::copy_data_files(directory.as_ref(), builder.dir());
    builder.start()
}
