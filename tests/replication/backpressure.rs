//! Busy engines, slow replicas and streams that cannot be applied.

use std::time::Duration;

use crate::faults::{REPLICATION_ID, accept_replica, create_snapshot, start_mock_master};
use crate::*;

const SMALL_BUFFER_ARGS: [&str; 4] =
    ["--repl-backlog-size", "64kb", "--client-output-buffer-limit", "replica 1mb 0 0"];
const NO_AOF_ARGS: [&str; 4] = ["--rdbcompression", "no", "--appendonly", "no"];

fn run_under_load<R>(master: &Server, operation: impl FnOnce() -> R) -> R {
    let write = format!("SET filler {}", "v".repeat(20_000));
    run_during_writes(master, |_| vec![write.clone(), write.clone(), "INCR rounds".into()], operation)
}

#[test]
fn writers_are_throttled_for_a_slow_full_sync() {
    let master = start_master_without_aof();
    check_slow_full_sync(&master, &master, Duration::from_millis(5), 1_500_000);
}

#[test]
fn writers_are_throttled_for_a_chained_replica() {
    let master = start_master_without_aof();
    let intermediate =
        ServerBuilder::server(KVD).args(SMALL_BUFFER_ARGS).args(NO_AOF_ARGS).replica_of(&master).start();
    intermediate.wait_for_master_link();
    // So slowly that the intermediate replica reads nothing for seconds. It also keeps what it has not
    // applied yet.
    check_slow_full_sync(&master, &intermediate, Duration::from_millis(30), 16_000_000);
    assert_eq!(get_sync_counts(&master), [1, 0]);
}

fn start_master_without_aof() -> Server {
    let master = start_kvd(&[SMALL_BUFFER_ARGS, NO_AOF_ARGS].concat());
    master.connect().assert_reply("DEBUG POPULATE 30 key 1000000", "OK");
    master
}

/// Acts as a slow replica of `source`, while `master` takes writes.
fn check_slow_full_sync(master: &Server, source: &Server, read_delay: Duration, max_backlog_bytes: i64) {
    let mut link = source.connect();
    let mut client = source.connect();
    link.assert_reply("REPLCONF capa eof", "OK");
    run_under_load(master, || {
        link.send("PSYNC ? -1");
        // Slowly enough for the writes to pass the limit many times, and on into the stream.
        for _ in 0..29 * 4 {
            link.receive_raw(250_000);
            link.send_raw("\n");
            std::thread::sleep(read_delay);
            assert!(client.get_info_int("repl_backlog_histlen") < max_backlog_bytes);
        }
        link.send("REPLCONF ACK 0");
        link.receive_raw(10_000_000);
    });
    assert_eq!(client.get_info_int("connected_slaves"), 1);
}

#[test]
fn full_sync_completes_under_writes_that_exceed_the_buffer_limit() {
    let master = start_kvd(&SMALL_BUFFER_ARGS);
    master.connect().assert_reply("DEBUG POPULATE 100000", "OK");
    let replica = run_under_load(&master, || {
        let replica = ServerBuilder::server(KVD).replica_of(&master).start();
        replica.wait_for_master_link();
        replica
    });
    wait_until_equal(&master, &replica);
    assert_eq!(get_sync_counts(&master)[0], 1);
}

#[test]
fn a_replica_acknowledges_while_its_engine_is_busy_and_applies_it_all_before_a_promotion() {
    let master = start_kvd(&[]);
    let replica = start_replica(&master);
    let mut client = master.connect();
    let mut script_client = replica.connect();
    let mut admin = replica.connect();
    admin.assert_reply("CONFIG SET busy-reply-threshold 1", "OK");
    script_client.send("EVAL 'while true do end' 0");
    admin.wait_for_reply("GET n", "-BUSY...");
    client.assert_transcript("SELECT 3 => OK\nINCR n => 1\nWAIT 1 0 => 1");
    client.call_pipeline(["MULTI", "INCR n", "INCR n", "EXEC"]);
    client.call_pipeline((0..2000).map(|n| format!("SET k{n} {n:0500}")));
    client.assert_reply("WAIT 1 0", "1");
    admin.assert_reply("SCRIPT KILL", "OK");
    admin.wait_for_reply("REPLICAOF NO ONE", "OK");
    admin.assert_transcript("SELECT 3 => OK\nGET n => '3'\nDBSIZE => 2001");
}

#[test]
fn failed_command_halts_replication_until_a_full_sync() {
    let snapshot = create_snapshot("SET n 0");
    let encode_line = |line: &str| {
        let mut bytes = Vec::new();
        kvd_resp::encode_request(&mut bytes, line.split(' '));
        bytes
    };
    for (invalid_commands, cause) in [
        (&["VADD secret"][..], "unknown command 'VADD'"),
        (&["LPUSH n secret"], "lpush: WRONGTYPE"),
        (&["MULTI", "INCR n", "VADD secret", "EXEC"], "unknown command 'VADD'"),
        (&["SELECT 99"], "select: ERR DB index"),
        (&["REPLICAOF NO ONE"], "replicaof"),
    ] {
        let replica = start_kvd(&[]);
        let listener = start_mock_master(&replica);
        let mut client = replica.connect();
        let full_sync =
            [format!("+FULLRESYNC {REPLICATION_ID} 0\r\n${}\r\n", snapshot.len()).as_bytes(), &snapshot]
                .concat();
        let stream =
            ["INCR n"].iter().chain(invalid_commands).chain(&["INCR n"]).flat_map(|line| encode_line(line));
        let mut idle_client = replica.connect();
        idle_client.assert_reply("PING", "PONG");
        let (mut link, _) = accept_replica(&listener);
        link.send_raw([full_sync.clone(), stream.collect()].concat());
        link.wait_until_closed();
        replica.wait_for_log("replication has stopped");
        client.wait_for_reply("INFO replication", "'...master_link_status:down...slave_priority:0...'");
        assert!(
            client.get_info_field("replication_halted").contains(cause)
                && !replica.read_log().contains("secret")
        );
        assert_eq!(client.get_info_int("slave_repl_offset") as usize, encode_line("INCR n").len());
        assert_eq!(idle_client.wait_until_closed(), b"");
        for command in ["GET n", "SUBSCRIBE news"] {
            let mut reader = replica.connect();
            reader.assert_reply(command, "-MASTERDOWN This replica has stopped replicating...");
            assert_eq!(reader.wait_until_closed(), b"");
        }

        client.assert_reply(&format!("REPLICAOF 127.0.0.1 {}", listener.local_addr().unwrap().port()), "OK");
        let (mut link, request) = accept_replica(&listener);
        assert_eq!((&*request, client.get_info_int("slave_priority")), ("['PSYNC', '?', '-1']", 0));
        link.send_raw(full_sync);
        client.wait_for_reply("INFO replication", "'...master_link_status:up...slave_priority:100...'");
        client.assert_reply("GET n", "'0'");
    }
}

#[test]
fn unsupported_snapshot_is_not_requested_again() {
    let master = start_kvd(&[]);
    master.connect().assert_transcript("SELECT 9 => OK\nSET k v => OK");
    let replica = ServerBuilder::server(KVD).args(["--databases", "2"]).replica_of(&master).start();
    replica.wait_for_log("replication has stopped");
    assert!(replica.connect().get_info_field("replication_halted").contains("database 9"));
    master.connect().assert_transcript("FLUSHALL => OK\nSET k v => OK");
    assert_eq!(get_sync_counts(&master), [1, 0]);
    send_replicaof(&replica, &master);
    wait_until_equal(&master, &replica);
}

#[test]
fn client_unblock_ends_a_wait() {
    let master = start_kvd(&[]);
    let mut waiter = master.connect();
    let mut admin = master.connect();
    let id = waiter.call_int("CLIENT ID");
    for (command, reason, reply) in
        [("WAIT 1 0", "TIMEOUT", "0"), ("WAITAOF 0 1 0", "ERROR", "-UNBLOCKED...")]
    {
        waiter.send(command);
        admin.wait_for_reply(&format!("CLIENT UNBLOCK {id} {reason}"), "1");
        waiter.assert_next_reply(reply);
    }
    waiter.assert_reply("WAIT 1 1", "0");
    admin.assert_reply(&format!("CLIENT UNBLOCK {id}"), "0");
}
