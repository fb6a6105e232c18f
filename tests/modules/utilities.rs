//! Reply buffers, subkeys, slot ranges, the functions that need no lock, and those that kvd lacks.

use std::os::unix::process::ExitStatusExt;

use crate::common::{Cluster, Server, start_kvd, wait_until};
use crate::{build_module, prepare_kvd_with_module};

fn start_server() -> Server {
    prepare_kvd_with_module("utilities").start()
}

#[test]
fn arguments_stay_valid_while_their_client_is_blocked() {
    let server = start_server();
    let [mut blocked_client, mut client] = [server.connect(), server.connect()];
    blocked_client.send("UTIL.BLOCK original");
    wait_until("the client is blocked", || client.get_info_int("blocked_clients") == 1);
    client.assert_reply("UTIL.UNBLOCK other", "OK");
    blocked_client.assert_next_reply("'original'");
}

#[test]
fn thread_selects_its_database_and_reads_the_memory_ratio_without_the_lock() {
    let server = start_server();
    let mut client = server.connect();
    client.assert_transcript(
        "UTIL.THREAD => [0, 1, 0]
         GET key => nil
         SELECT 3 => OK
         GET key => 'value'
         CONFIG SET maxmemory 1gb => OK",
    );
    client.wait_for_reply("UTIL.THREAD", "[0, 1, 1]");
}

#[test]
fn reply_buffer_is_moved_only_when_it_is_complete() {
    let server = start_server();
    let mut client = server.connect();
    client.assert_reply("UTIL.BUFFER", "[[-BUFFERED error], 1, 0, 0, 1, 1]");
    let errors = client.call_text("INFO errorstats");
    assert!(errors.contains("errorstat_BUFFERED:count=1") && !errors.contains("DISCARDED"), "{errors}");
}

#[test]
fn subscriber_gets_the_subkeys_of_modules_events() {
    let server = start_server();
    server.connect().assert_reply("UTIL.SUBKEYS hash a b", "hset hash 0 null;custom hash 2 b;");
    server.wait_for_log(
        "SubscribeToKeyspaceEventsWithSubkeys with SUBKEYS_REQUIRED, which kvd does not support",
    );
}

#[test]
fn slot_ranges_are_those_of_the_shard() {
    start_server().connect().assert_reply("UTIL.SLOTS", "[1, 0, 16383, 16384]");
    let cluster = Cluster::start(2, 0, |_| prepare_kvd_with_module("utilities").cluster_node());
    cluster.connect(1).wait_for_reply("UTIL.SLOTS", "[1, 8192, 16383, 8192]");
}

#[test]
fn unknown_function_is_named_when_its_module_loads_and_when_it_crashes() {
    let mut server = prepare_kvd_with_module("utilities").args(["future"]).start();
    server.wait_for_log(
        "utilities declares functions that kvd lacks, which the module must not call: FutureFunction",
    );
    let mut client = server.connect();
    client.assert_reply("UTIL.METADATA", "-1");
    server.wait_for_log("a module has called CreateKeyMetaClass, which kvd does not support");
    client.send("UTIL.FUTURE");
    assert_eq!(server.wait().signal(), Some(nix::sys::signal::Signal::SIGSEGV as i32));
    server.wait_for_log("The module utilities may have called a function that kvd lacks: FutureFunction");
}

#[test]
fn failed_load_reports_a_busy_name_only_if_it_is_busy() {
    let path = build_module("utilities").display().to_string();
    let server = start_kvd(&["--enable-module-command", "yes"]);
    server.connect().assert_transcript(&format!(
        "MODULE LOAD {path} => OK
         MODULE LOAD {path} => -ERR Error loading module: module initialization failed, module name is busy
         MODULE LOAD {path} fail => -ERR Error loading module: module initialization failed"
    ));
    server.wait_for_log(&format!("'utilities' is already loaded from {path}"));
}
