//! The Rust module of `examples/summary`, which uses the `valkey-module` crate.

use std::path::PathBuf;

use crate::common::blocks::read_block;
use crate::common::*;

fn add_example_module(builder: ServerBuilder) -> ServerBuilder {
    let path =
        std::env::var_os("KVD_EXAMPLE_MODULE").expect("KVD_EXAMPLE_MODULE is not set (.ci/run sets it)");
    builder.args(["--loadmodule"]).args([std::path::absolute(PathBuf::from(path)).unwrap()])
}

#[test]
fn manual_shows_the_files_of_the_example() {
    const PAGE: &str = "docs/writing-modules.md";
    assert_eq!(read_block(PAGE, "crate-type"), include_str!("../../examples/summary/Cargo.toml"));
    assert_eq!(read_block(PAGE, "valkey_module!"), include_str!("../../examples/summary/src/lib.rs"));
}

#[test]
#[ignore = "needs the example module"]
fn commands_reply_and_publish_events() {
    let server = add_example_module(prepare_kvd().args(["--notify-keyspace-events", "Kd"])).start();
    let mut subscriber = server.connect();
    subscriber.call("SUBSCRIBE __keyspace@0__:s");
    server.connect().assert_transcript(
        "SUMMARY.GET s => nil
         SUMMARY.ADD s -5 => 1
         SUMMARY.ADD s 9223372036854775807 => 2
         SUMMARY.ADD s 6 => -ERR the sum would overflow
         SUMMARY.GET s => [2, 9223372036854775802, 9223372036854775807]
         SUMMARY.ADD s => -ERR wrong number of arguments...
         TYPE s => summary64
         SET text v => OK
         SUMMARY.ADD text 1 => -WRONGTYPE...
         EVAL \"return redis.call('SUMMARY.ADD', KEYS[1], 0)\" 1 s => 3
         DEL s => 1",
    );
    subscriber.assert_next_reply("['message', '__keyspace@0__:s', 'summary.add']");
}

#[test]
#[ignore = "needs the example module"]
fn values_survive_a_full_sync_the_stream_and_a_restart() {
    let mut master = add_example_module(prepare_kvd().args(["--appendonly", "yes"])).start();
    let mut client = master.connect();
    client.assert_reply("SUMMARY.ADD synced -7", "1");
    let replica = add_example_module(prepare_kvd()).replica_of(&master).start();
    replica.wait_for_master_link();
    client.assert_transcript("SUMMARY.ADD synced 9 => 2\nSUMMARY.ADD streamed 1 => 1\nWAIT 1 0 => 1");
    let digest = client.call_text("DEBUG DIGEST");
    replica.connect().wait_for_reply("DEBUG DIGEST", &digest);
    master.kill();
    master.restart();
    assert_eq!(master.connect().call_text("DEBUG DIGEST"), digest);
    master.connect().assert_reply("SUMMARY.GET synced", "[2, 2, 9]");
}

#[test]
#[ignore = "needs the example module and Valkey"]
fn valkey_restores_the_same_value() {
    let servers =
        [prepare_kvd(), Peer::Valkey.prepare_server()].map(|builder| add_example_module(builder).start());
    let [mut kvd, mut valkey] = servers.each_ref().map(Server::connect);
    kvd.assert_reply("SUMMARY.ADD s -7", "1");
    let payload = kvd.call("DUMP s");
    valkey.call_args(&[&b"RESTORE"[..], b"s", b"0", payload.as_bytes().unwrap()]);
    valkey.assert_reply("SUMMARY.GET s", "[1, -7, -7]");
    assert_eq!(valkey.call("DEBUG DIGEST"), kvd.call("DEBUG DIGEST"));
}
