//! The values of a module's type: their lifetime, persistence, replication and transfer.

use std::fs;
use std::process::Command;

use super::common::*;
use super::{build_module, prepare_kvd_with_module};

fn prepare_server() -> ServerBuilder {
    prepare_kvd_with_module("counters")
}

/// Creates counters, of which one is large and one has an expiry.
fn add_counters(client: &mut Client, prefix: &str) {
    client.call_pipeline(
        (0..200).map(|number| format!("COUNTER.ADD {prefix}{number} {} {number}", number - 100)),
    );
    client.assert_reply(&format!("COUNTER.ADD {prefix}large 1 300000"), "1");
    client.assert_reply(&format!("PEXPIREAT {prefix}0 99999999999999"), "1");
}

/// Returns the digest of the keys, and the module's state outside them.
fn read_state(server: &Server) -> (String, i64) {
    let mut client = server.connect();
    (client.call_text("DEBUG DIGEST"), client.call_int("COUNTER.STAT writes"))
}

fn read_snapshot(server: &Server) -> Vec<u8> {
    server.connect().assert_reply("SAVE", "OK");
    fs::read(server.dir().join("dump.rdb")).unwrap()
}

#[test]
fn key_commands_copy_move_and_free_values() {
    let server = prepare_server().start();
    let mut client = server.connect();
    client.assert_transcript(
        "COUNTER.ADD a 5 1000 => 5
        TYPE a => counter-t
        SCAN 0 TYPE COUNTER-T => ['0', ['a']]
        GET a => -WRONGTYPE ...
        COPY a b => 1
        COUNTER.ADD b 1 => 6
        RENAME a c => OK
        MOVE b 1 => 1
        COUNTER.GET c => 5
        COUNTER.STAT live => 2
        COUNTER.STAT unlinks => 2
        MODULE UNLOAD counters => -ERR Error unloading module: the module exports one or more module-side data types, can't unload",
    );
    assert!((1000..1200).contains(&client.call_int("MEMORY USAGE c")));
    let payload = client.call("DUMP c");
    assert_eq!(
        client.call_args(&[&b"RESTORE"[..], b"d", b"0", payload.as_bytes().unwrap()]).as_str(),
        Some("OK")
    );
    client.assert_transcript(
        "COUNTER.GET d => 5
        SET c text => OK
        COUNTER.ADD c 1 => -WRONGTYPE ...
        COUNTER.STAT live => 2
        FLUSHDB SYNC => OK
        COUNTER.STAT live => 1
        COUNTER.ADD large 1 100000 => 1
        DEL large => 1
        COUNTER.ADD expiring 1 => 1
        PEXPIRE expiring 1 => 1",
    );
    client.wait_for_reply("COUNTER.STAT live", "1");
    client.assert_reply("FLUSHALL ASYNC", "OK");
    client.wait_for_reply("COUNTER.STAT live", "0");
}

#[test]
fn restore_rejects_fields_that_the_module_does_not_expect() {
    let server = prepare_server().start();
    let mut client = server.connect();
    client.assert_reply("COUNTER.ADD a 5", "5");
    let payload = client.call("DUMP a");
    // Without the empty padding, the end tag, the version and the checksum.
    let (leading_fields, _) = payload.as_bytes().unwrap().split_last_chunk::<13>().unwrap();
    for (trailing_fields, expected_reply) in [
        (&b"\x05\0\0"[..], "OK"),
        (b"\0", "-ERR Bad data format"),
        (b"\x02\x01\0", "-ERR Bad data format"),
        (b"\x05\0\x02\x01\0", "-ERR Bad data format"),
        (
            b"\x09",
            "-ERR Bad data format: corrupt data: a module's record has a field with an unknown tag ...",
        ),
    ] {
        let payload = [leading_fields, trailing_fields, b"\x0b\0", &[0; 8]].concat();
        client.send_args(&[&b"RESTORE"[..], b"a", b"0", &payload, b"REPLACE"]);
        client.assert_next_reply(expected_reply);
    }
    client.assert_transcript("COUNTER.GET a => 5\nCOUNTER.STAT live => 1");
}

#[test]
fn snapshot_under_writes_is_point_in_time() {
    const KEY_COUNT: i64 = 2000;
    let server = prepare_server().args(["--appendonly", "no"]).start();
    let mut client = server.connect();
    let increment_all = || (0..KEY_COUNT).map(|number| format!("COUNTER.ADD {number} 1 1000"));
    wait_until("a write has reached a value before the snapshot did", || {
        client.call_pipeline(increment_all().chain(["BGSAVE".into()]).chain(increment_all()));
        while client.get_info_int("rdb_bgsave_in_progress") == 1 {
            client.call_pipeline(increment_all());
        }
        client.call_int("COUNTER.STAT early-saves") > 0
    });
    client.assert_transcript("DEBUG RELOAD NOSAVE => OK\nCOUNTER.STAT live => 2000");
    let write_count = client.call_int("COUNTER.STAT writes");
    let counts = client.call_pipeline((0..KEY_COUNT).map(|number| format!("COUNTER.GET {number}")));
    for (number, count) in (0..).zip(counts) {
        assert_eq!(count, Value::Int(write_count / KEY_COUNT + i64::from(number < write_count % KEY_COUNT)));
    }
}

#[test]
fn values_survive_a_full_sync_and_a_restart() {
    let mut master = prepare_server().start();
    add_counters(&mut master.connect(), "before");
    let replica = prepare_server().start();
    add_counters(&mut replica.connect(), "old");
    replica.connect().assert_reply(&format!("REPLICAOF 127.0.0.1 {}", master.port()), "OK");
    replica.wait_for_master_link();
    let mut client = master.connect();
    let rewrite_count = client.get_info_int("aof_rewrites");
    client.call("BGREWRITEAOF");
    wait_until("the AOF is rewritten", || {
        client.get_info_int("aof_rewrites") > rewrite_count
            && client.get_info_int("aof_rewrite_in_progress") == 0
    });
    add_counters(&mut client, "after");
    let expected_state = read_state(&master);
    wait_until("the replica has caught up", || read_state(&replica) == expected_state);
    replica.connect().wait_for_reply("COUNTER.STAT live", "402");

    master.kill();
    let output = Command::new(KVD).arg("check").arg(master.dir()).output().unwrap();
    let report = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success() && report.contains("counter-t"), "{report}");
    assert!(report.contains("COUNTER.ADD is a module's command"), "{report}");
    master.restart();
    assert_eq!(read_state(&master), expected_state);
}

#[test]
fn snapshot_that_no_module_can_load_is_refused_and_kept() {
    let module_line = |version| format!("loadmodule {} {version} 0", build_module("counters").display());
    let server = prepare_kvd().config("kvd.conf", module_line(2)).start();
    server.connect().assert_reply("COUNTER.ADD a 1", "1");
    let snapshot = read_snapshot(&server);
    for (config, expected_error) in [
        (String::new(), "the type counter-t needs a module that is not loaded"),
        (module_line(1), "cannot load the key \"a\" of database 0, which has encoding version 2"),
    ] {
        let mut server = prepare_kvd().config("kvd.conf", config).file("dump.rdb", &snapshot).spawn();
        assert!(!server.wait().success());
        assert!(server.read_log().contains(expected_error), "{}", server.read_log());
        assert_eq!(fs::read(server.dir().join("dump.rdb")).unwrap(), snapshot);
    }
}

#[test]
fn module_takes_over_the_values_of_a_built_in_type() {
    let server = start_kvd(&["--enable-module-command", "yes"]);
    let mut client = server.connect();
    client.assert_transcript("BF.MADD f a b => [1, 1]\nPEXPIREAT f 99999999999999 => 1\nBF.CARD f => 2");
    let other_server = prepare_kvd_with_module("filters").file("dump.rdb", read_snapshot(&server)).start();
    client.assert_reply(&format!("MODULE LOAD {}", build_module("filters").display()), "OK");
    for mut client in [client, other_server.connect()] {
        client.assert_transcript("BF.CARD f => -2\nTYPE f => MBbloom--\nPEXPIRETIME f => 99999999999999");
    }
}

#[test]
fn clients_get_a_loading_error_while_a_module_loads_values() {
    let source = prepare_server().start();
    source.connect().call_pipeline((0..5000).map(|number| format!("COUNTER.ADD {number} 1")));
    let replica = prepare_server().file("slow-loading", "").start();
    let mut client = replica.connect();
    client.assert_reply(&format!("REPLICAOF 127.0.0.1 {}", source.port()), "OK");
    client.wait_for_reply("GET a", "-LOADING ...");
    assert_eq!(client.get_info_field("role"), "slave");
    fs::remove_file(replica.dir().join("slow-loading")).unwrap();
    replica.wait_for_master_link();
    assert_eq!(read_state(&replica), read_state(&source));
}

#[test]
fn values_count_as_used_memory_and_are_evicted() {
    let server = prepare_server().args(["--maxmemory-policy", "allkeys-lru"]).start();
    let mut client = server.connect();
    let maxmemory = client.get_info_int("used_memory") + 5_000_000;
    client.assert_reply(&format!("CONFIG SET maxmemory {maxmemory}"), "OK");
    client.call_pipeline((0..500).map(|number| format!("COUNTER.ADD {number} 1 50000")));
    wait_until("memory is within the limit", || client.get_info_int("used_memory") < maxmemory + 200_000);
    let replies = client.call_pipeline(["MULTI", "DBSIZE", "COUNTER.STAT live", "EXEC"]);
    let Some(&[Value::Int(key_count), Value::Int(live_count)]) = replies[3].as_list() else {
        panic!("{replies:?}")
    };
    assert!((40..=100).contains(&key_count) && key_count == live_count, "{replies:?}");
}

#[test]
fn defragmentation_moves_values_without_changing_them() {
    let server = prepare_server().args(["--activedefrag", "no"]).start();
    let mut client = server.connect();
    client.call_pipeline((0..4000).map(|number| format!("COUNTER.ADD {number} {number} 200")));
    client.call_pipeline((0..4000).filter(|number| number % 4 > 0).map(|number| format!("DEL {number}")));
    let expected_state = read_state(&server);
    client.assert_transcript(
        "COUNTER.STAT moves => 0
        CONFIG SET activedefrag yes active-defrag-ignore-bytes 1 active-defrag-threshold-lower 0 => OK",
    );
    wait_until("values have moved", || client.call_int("COUNTER.STAT moves") >= 100);
    assert_eq!(read_state(&server), expected_state);
}

#[test]
fn values_move_with_their_slot_under_writes() {
    let mut cluster =
        Cluster::start(2, 0, |_| prepare_server().cluster_node().args(["--cluster-node-timeout", "10000"]));
    let tag = Cluster::find_key_in_slot(5);
    add_counters(&mut cluster.connect(0), &tag);
    // Larger than a frame of the transfer.
    cluster.connect(0).assert_reply(&format!("COUNTER.ADD {tag}huge 7 5000000"), "7");
    cluster.connect(1).call_text("CLUSTER MIGRATION IMPORT 5 5");
    let mut client = cluster.create_client();
    let mut count = 1;
    wait_until("the slot has moved", || {
        count += 1;
        client.assert_reply(&format!("COUNTER.ADD {tag}large 1"), &count.to_string());
        cluster.find_master(5) == 1
    });
    client.assert_reply(&format!("COUNTER.GET {tag}large"), &count.to_string());
    client.assert_reply(&format!("COUNTER.GET {tag}0"), "-100");
    client.assert_reply(&format!("PEXPIRETIME {tag}0"), "99999999999999");
    client.assert_reply(&format!("COUNTER.GET {tag}huge"), "7");
    cluster.connect(1).assert_reply("COUNTER.STAT live", "202");
    cluster.connect(0).wait_for_reply("COUNTER.STAT live", "0");
    cluster.connect(0).assert_reply("COUNTER.STAT unlinks", "202");
}

#[test]
fn file_that_a_module_loads_reaches_the_replica() {
    let config = format!("loadmodule {} 1 0", build_module("counters").display());
    let master = prepare_kvd().config("kvd.conf", &config).start();
    let replica = prepare_kvd().config("kvd.conf", &config).replica_of(&master).start();
    replica.wait_for_master_link();
    let mut client = master.connect();
    add_counters(&mut client, "saved");
    let expected_digest = client.call_text("DEBUG DIGEST");
    client.assert_transcript(
        "COUNTER.FILE save own.rdb => OK
        COUNTER.ADD saved1 1 => -98
        SET other 1 => OK
        COUNTER.FILE load missing.rdb => -ERR failed",
    );
    replica.connect().wait_for_reply("GET other", "'1'");
    client.assert_reply("COUNTER.FILE load own.rdb", "OK");
    client.assert_reply("DEBUG DIGEST", &expected_digest);
    replica.connect().wait_for_reply("DEBUG DIGEST", &expected_digest);
}

#[test]
#[ignore = "needs Redis and Valkey"]
fn peers_exchange_snapshots_with_the_same_module() {
    let server = prepare_server().start();
    add_counters(&mut server.connect(), "key");
    let (expected_state, snapshot) = (read_state(&server), read_snapshot(&server));
    for peer in Peer::ALL {
        let builder = peer.prepare_server().args(["--loadmodule"]).args([build_module("counters")]);
        let peer_server = builder.file("dump.rdb", &snapshot).start();
        assert_eq!(read_state(&peer_server), expected_state, "{}", peer.name());
        let replica = prepare_server().replica_of(&peer_server).start();
        replica.wait_for_master_link();
        assert_eq!(read_state(&replica), expected_state, "{}", peer.name());
    }
}
