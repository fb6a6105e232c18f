//! Delayed replicas. Most have a delay that no test outlasts, and are advanced with DELAY APPLY.

use std::fs;
use std::process::Command;
use std::time::{Duration, Instant};

use super::*;

fn start_delayed_replica(master: &Server) -> Server {
    let replica = prepare_kvd().replica_of(master).args(["--replica-delay", "3600"]).start();
    wait_until_received(master, &replica);
    wait_until_aof_is_written(&replica);
    replica
}

/// The AOF base of a full sync is committed in the background, and SIGKILL before that discards the sync.
#[track_caller]
fn wait_until_aof_is_written(replica: &Server) {
    wait_until("the AOF has no pending rewrite or write", || {
        let fields = replica.connect().get_info_fields("persistence");
        ["aof_rewrite_in_progress", "aof_rewrite_scheduled", "aof_buffer_length"]
            .iter()
            .all(|name| fields.get(*name).is_none_or(|value| value == "0"))
    });
}

fn get_offset(master: &Server) -> i64 {
    master.connect().get_info_int("master_repl_offset")
}

#[track_caller]
fn wait_until_received(master: &Server, replica: &Server) {
    wait_until("the replica has received the stream", || {
        let mut client = replica.connect();
        client.get_info_field("master_link_status") == "up"
            && client.get_info_int("slave_read_repl_offset") == get_offset(master)
    });
}

fn wait_for_info_field(server: &Server, name: &str) -> String {
    wait_for(name, || server.connect().get_info_fields("everything").remove(name))
}

/// Starts a master with the key `a`, and its delayed replica.
fn start_pair() -> (Server, Server) {
    let master = start_kvd(&["--repl-ping-replica-period", "3600"]);
    master.connect().assert_reply("SET a 1", "OK");
    let replica = start_delayed_replica(&master);
    (master, replica)
}

#[test]
fn write_is_acknowledged_at_once_and_applied_after_the_delay() {
    let (master, replica) = start_pair();
    let written_at = Instant::now();
    master.connect().assert_transcript("SET a 2 => OK\nWAIT 1 0 => 1");
    let mut client = replica.connect();
    client.assert_transcript("GET a => '1'\nCONFIG SET replica-delay 1 => OK");
    client.wait_for_reply("GET a", "'2'");
    // The log's times are whole milliseconds.
    assert!(written_at.elapsed() >= Duration::from_millis(998));
    let fields = client.get_info_fields("replication");
    assert_eq!([&fields["slave_priority"], &fields["replica_announced"]], ["0", "0"]);
    assert!(master.connect().get_info_field("slave0").ends_with(",mode=delayed"));
}

#[test]
fn apply_stops_before_an_offset_or_a_time_and_the_pause_survives_a_restart() {
    let (master, mut replica) = start_pair();
    let mut writer = master.connect();
    writer.assert_transcript("SELECT 3 => OK\nSET b 1 => OK");
    let offset = get_offset(&master);
    writer.assert_transcript(
        "MULTI => OK\nSET b 2 => QUEUED\nSET c 2 => QUEUED\nEXEC => [OK, OK]\nWAIT 1 0 => 1",
    );
    std::thread::sleep(Duration::from_millis(2));
    let time = Command::new("date").args(["-u", "+%FT%T.%NZ"]).output().unwrap().stdout;
    let time = String::from_utf8_lossy(time.trim_ascii_end());
    writer.assert_transcript("FLUSHALL => OK\nWAIT 1 0 => 1");

    // This offset is inside the transaction.
    let transcript = format!("DELAY APPLY {} => OK\nSELECT 3 => OK\nMGET b c => ['1', nil]", offset + 50);
    replica.connect().assert_transcript(&transcript);
    replica.restart_with_args(&["--replica-delay", "1"]);
    let mut client = replica.connect();
    assert_eq!(client.get_info_int("replica_delay_paused"), 1);
    client.assert_transcript(&format!(
        "DELAY APPLY {time} => OK
         SELECT 3 => OK
         MGET b c => ['2', '2']
         DELAY APPLY {offset} => -ERR the replica is paused, but has already applied...
         DELAY APPLY 99999 => -ERR the replica is paused, but has received the stream only...
         DELAY APPLY yesterday => -ERR 'yesterday' is not ALL...
         DELAY RESUME => OK"
    ));
    wait_until_equal(&master, &replica);
    assert_eq!(get_sync_counts(&master)[0], 1);
    writer.assert_reply("DELAY PAUSE", "-ERR This server is not a replica with replica-delay");
}

#[test]
fn full_sync_waits_in_the_log() {
    let (master, mut replica) = start_pair();
    master.connect().assert_transcript("SET a 2 => OK\nWAIT 1 0 => 1");
    let new_master = start_kvd(&[]);
    new_master.connect().assert_reply("SET other 1", "OK");
    send_replicaof(&replica, &new_master);
    wait_until("the full sync is stored", || {
        replica.connect().get_info_int("replica_delay_full_sync_pending") == 1
    });
    new_master.connect().assert_transcript("SET later 1 => OK\nWAIT 1 0 => 1");
    replica.restart_with_args(&["--replicaof", "127.0.0.1", &new_master.port().to_string()]);
    wait_until_received(&new_master, &replica);
    replica.connect().assert_transcript(
        "MGET a other => ['1', nil]
         DELAY APPLY ALL => OK
         MGET a other later => [nil, '1', '1']",
    );
    assert_eq!(get_sync_counts(&new_master)[0], 1);
    wait_until_aof_is_written(&replica);
    replica.restart();
    replica.connect().assert_reply("MGET a other later", "[nil, '1', '1']");
}

#[test]
fn tail_that_a_new_master_lacks_is_never_applied() {
    let (master, replica) = start_pair();
    let successor = start_replica(&master);
    master.connect().assert_transcript("SET a 2 => OK\nWAIT 2 0 => 2");
    successor.connect().assert_transcript("REPLICAOF NO ONE => OK\nSET b 1 => OK");
    master.connect().assert_transcript("SET a tail => OK\nWAIT 1 0 => 1");
    send_replicaof(&replica, &successor);
    successor.connect().assert_transcript("SET c 1 => OK\nWAIT 1 0 => 1");
    replica.connect().assert_transcript("GET a => '1'\nDELAY APPLY ALL => OK\nMGET a b c => ['2', '1', '1']");
    assert_eq!(get_sync_counts(&successor), [0, 1]);
}

#[test]
fn key_whose_ttl_was_extended_in_time_survives() {
    let (master, mut replica) = start_pair();
    let mut writer = master.connect();
    // On a slow machine, the deadlines may pass before they are removed.
    let offset = loop {
        writer.call_pipeline(["SET session 1 PX 300", "HSET h f 1", "HPEXPIRE h 300 FIELDS 1 f"]);
        let offset = get_offset(&master);
        let replies = writer.call_pipeline(["PERSIST session", "HPERSIST h FIELDS 1 f", "HLEN h"]);
        if replies[0].as_i64() == Some(1) && replies[2].as_i64() == Some(1) {
            break offset;
        }
    };
    wait_until_received(&master, &replica);
    std::thread::sleep(Duration::from_millis(301));
    let mut client = replica.connect();
    client.assert_transcript(&format!("DELAY APPLY {offset} => OK\nGET session => nil\nBGREWRITEAOF => ..."));
    wait_until("the rewrite is complete", || client.get_info_int("aof_rewrite_in_progress") == 0);
    replica.restart();
    replica.connect().assert_transcript("DELAY APPLY ALL => OK\nGET session => '1'\nHGET h f => '1'");
}

#[test]
fn full_log_closes_the_link_instead_of_applying_early() {
    let (master, replica) = start_pair();
    let mut client = replica.connect();
    client.assert_reply("CONFIG SET replica-delay-max-size 64kb", "OK");
    let value = "v".repeat(1024);
    let mut writer = master.connect();
    wait_until("the log is full", || {
        writer.call_pipeline((0..32).map(|index| format!("APPEND k{index} {value}")));
        client
            .get_info_fields("replication")
            .get("replica_delay_error")
            .is_some_and(|error| error.contains("65536"))
    });
    client.assert_transcript("DBSIZE => 1\nCONFIG SET replica-delay 1 => OK");
    wait_until_equal(&master, &replica);
    assert_eq!(get_sync_counts(&master)[0], 1);
}

#[test]
fn delay_can_be_removed_and_set_under_writes() {
    let (master, replica) = start_pair();
    let log_directory = replica.dir().join("dump.delay");
    run_during_writes(
        &master,
        |iteration| vec!["INCR n".into(), format!("SET k{} v", iteration % 100)],
        || {
            for (delay, has_log) in [(0, false), (3600, true), (0, false)] {
                replica.connect().assert_reply(&format!("CONFIG SET replica-delay {delay}"), "OK");
                wait_until("the link has its new mode", || {
                    let mode = master.connect().get_info_fields("replication").remove("slave0");
                    log_directory.exists() == has_log
                        && mode.is_some_and(|line| line.contains("mode=") == has_log)
                });
            }
        },
    );
    wait_until_equal(&master, &replica);
    assert_eq!(get_sync_counts(&master)[0], 1);
}

#[test]
fn promotion_needs_a_decision_and_preserves_the_omitted_writes() {
    let (master, replica) = start_pair();
    master.connect().assert_transcript("SELECT 2 => OK\nSET b 1 => OK");
    let offset = get_offset(&master);
    master.connect().assert_transcript("SELECT 2 => OK\nSET omitted 1 => OK\nWAIT 1 0 => 1");
    replica.connect().assert_transcript(&format!(
        "REPLICAOF NO ONE => -ERR REPLICAOF NO ONE is refused, as this replica has delayed writes...
         DELAY APPLY {offset} => OK
         REPLICAOF NO ONE => OK"
    ));
    let directory = wait_for_info_field(&replica, "preserved_data_dir");
    let omitted_writes = fs::read(format!("{directory}/unapplied-1.aof")).unwrap();
    let server = prepare_kvd().file("appendonly.aof", omitted_writes).start();
    server.connect().assert_transcript("SELECT 2 => OK\nMGET b omitted => [nil, '1']");
    replica.connect().assert_transcript("SELECT 2 => OK\nMGET b omitted => ['1', nil]");
}

#[test]
fn damaged_log_is_requested_again() {
    let (master, mut replica) = start_pair();
    master.connect().assert_transcript("SET a 2 => OK\nWAIT 1 0 => 1");
    let path = replica.dir().join("dump.delay/0000000001.log");
    let mut bytes = fs::read(&path).unwrap();
    let header_len = bytes.iter().position(|&byte| byte == b'\n').unwrap() + 1;
    bytes[header_len + 25] ^= 1;
    fs::write(&path, bytes).unwrap();
    replica.wait_for_log("is damaged at replication offset");
    master.connect().assert_reply("SET b 1", "OK");
    replica.restart_with_args(&["--replica-delay", "0"]);
    wait_until_equal(&master, &replica);
}

#[test]
fn asynchronous_replica_measures_its_round_trip_and_lag() {
    let mut master = start_kvd(&[]);
    let proxy = Proxy::start(
        master.address(),
        LinkProfile { round_trip: Duration::from_millis(20), ..Default::default() },
    );
    let replica =
        start_kvd(&["--replica-asynchronous", "yes", "--replicaof", "127.0.0.1", &proxy.port().to_string()]);
    wait_for_info_field(&replica, "replica_complete_until_ms");
    assert!(wait_for_info_field(&replica, "master_round_trip_ms").parse::<f64>().unwrap() >= 20.0);
    wait_until("the replica is up to date", || replica.connect().get_info_int("replica_lag_ms") == 0);
    master.kill();
    wait_until("the lag grows", || replica.connect().get_info_int("replica_lag_ms") > 100);
}

#[test]
fn cluster_mode_refuses_the_settings() {
    for flags in [["--replica-asynchronous", "yes"], ["--replica-delay", "5"]] {
        let error = prepare_kvd().cluster_node().args(flags).expect_startup_failure();
        assert!(error.contains(&flags[0][2..]) && error.contains("not allowed in cluster mode"), "{error}");
    }
    let node = prepare_kvd().cluster_node().start();
    node.connect().assert_reply("CONFIG SET replica-delay 5", "-...not allowed in cluster mode...");
}

#[test]
fn delayed_hellos_are_not_delivered() {
    let (master, replica) = start_pair();
    let mut subscriber = replica.connect();
    subscriber.assert_reply("PSUBSCRIBE *", "['psubscribe', '*', 1]");
    master
        .connect()
        .assert_transcript("PUBLISH __sentinel__:hello old => 0\nPUBLISH news 1 => 0\nWAIT 1 0 => 1");
    wait_until_received(&master, &replica);
    replica.connect().assert_reply("DELAY APPLY ALL", "OK");
    subscriber.assert_next_reply("['pmessage', '*', 'news', '1']");
}

#[test]
fn slow_asynchronous_replica_is_dropped_instead_of_throttling_writers() {
    let master = start_kvd(&["--appendonly", "no", "--repl-backlog-size", "64kb"]);
    let mut client = master.connect();
    client.assert_transcript("CONFIG SET client-output-buffer-limit 'replica 1mb 0 0' => OK\nSET a 1 => OK");
    let mut link = master.connect();
    link.send("PSYNC ? -1");
    while !link.receive_line().contains("FULLRESYNC") {}
    let snapshot_len = loop {
        if let Some(len) = link.receive_line().trim().strip_prefix('$') {
            break len.parse().unwrap();
        }
    };
    link.receive_raw(snapshot_len);
    link.send("REPLCONF ACK 0 kvd-mode asynchronous");
    wait_until("the master knows the mode", || {
        client.get_info_field("slave0").ends_with("mode=asynchronous")
    });
    // An ordinary replica that reads at this rate would stay connected.
    let write = format!("SET filler {}", "v".repeat(100_000));
    run_during_writes(
        &master,
        |_| vec![write.clone(); 10],
        || {
            wait_until("the replica is dropped", || {
                let _ = link.try_receive();
                client.get_info_int("connected_slaves") == 0
            })
        },
    );
    master.wait_for_log("dropping replica");
}

#[test]
#[ignore = "needs Redis and Valkey"]
fn stream_and_full_sync_of_redis_and_valkey_are_delayed() {
    // A snapshot has a length with the first value, and an EOF marker with the second.
    for (peer, is_diskless) in Peer::ALL.into_iter().zip(["no", "yes"]) {
        let (_old_master, replica) = start_pair();
        let flags = ["--repl-diskless-sync", is_diskless, "--repl-diskless-sync-delay", "0"];
        let master = peer.prepare_server().args(flags).start();
        master.connect().assert_reply("SET b 1", "OK");
        send_replicaof(&replica, &master);
        master.connect().assert_transcript("SET c 1 => OK\nWAIT 1 0 => 1\nSET d 1 => OK\nWAIT 1 0 => 1");
        replica.connect().assert_transcript(
            "MGET a b => ['1', nil]
             DELAY APPLY ALL => OK
             MGET a b c d => [nil, '1', '1', '1']",
        );
        assert_eq!(get_sync_counts(&master)[0], 1);
    }
}
