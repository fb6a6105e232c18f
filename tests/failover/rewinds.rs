//! A server with an uncommitted tail drops only that tail, and falls back to a full sync where it cannot.

use std::process::Command;

use kvd_testkit::{Client, Disk, PowerLossMode, Server, ServerBuilder, Signal, wait_for, wait_until};

use crate::common::KVD;
use crate::failover_group::load::{WriteLoad, log_in};
use crate::failover_group::tail::{prepare_tail_server, write_tail};
use crate::failover_group::*;

const COMMITTED_WRITES: &str = "RPUSH queue a b c => 3
    SADD left 1 2 => 2
    SADD right 3 => 1
    SET counter 10 => OK
    SET weight:1 9 => OK
    SELECT 3 => OK
    HSET hash f 1 => 1";
/// It starts in database 3, which the stream has selected.
const TAIL: &str = "SELECT 3\r\nHSET hash f tail\r\nSET tail 1\r\nSELECT 0\r\nLPOP queue\r\nSADD left tail\r\n\
    INCRBY counter 5\r\nSET weight:1 -9\r\n\
    FUNCTION LOAD \"#!lua name=lib\\nredis.register_function('f', function() return 1 end)\"\r\n";
/// Each depends on something that the tail has changed.
const LATER_WRITES: &str = "LMOVE queue done LEFT RIGHT => 'a'
    SUNIONSTORE union left right => 3
    INCR counter => 11
    RENAME counter renamed => OK
    COPY renamed copied DB 5 => 1
    SADD numbers 1 2 => 2
    SORT numbers BY weight:* STORE sorted => 2
    FUNCTION LOAD \"#!lua name=lib\\nredis.register_function('f', function() return 2 end)\" => 'lib'
    SELECT 3 => OK
    MOVE hash 4 => 1
    SWAPDB 4 6 => OK";

fn get_digest(server: &Server) -> String {
    server.connect().call_text("DEBUG DIGEST")
}

fn wait_until_equal(replica: &Server, master: &Server) {
    wait_until("the digests are equal", || get_digest(replica) == get_digest(master));
}

fn rewrite_aof(server: &Server) {
    let mut client = server.connect();
    let rewrite_count = client.get_info_int("aof_rewrites");
    client.assert_reply("BGREWRITEAOF", "Background ...");
    wait_until("the AOF is rewritten", || client.get_info_int("aof_rewrites") > rewrite_count);
}

/// Server 0 is the master, and has `tail`.
fn start_group_with_tail(args: &[&str], tail: &str) -> Group {
    let group = Group::start_with_servers(|_| prepare_tail_server().args(args));
    group.servers[0].connect().assert_transcript(COMMITTED_WRITES);
    group.block_replicas(0);
    write_tail(&group.servers[0], tail);
    group
}

/// Returns the new master's index.
fn depose_master(group: &mut Group, signal: Signal) -> usize {
    group.servers[0].signal(signal);
    let master = group.wait_for_new_master(0);
    group.servers[master].connect().assert_transcript(LATER_WRITES);
    master
}

/// Writes more than a small backlog holds.
fn build_filler(prefix: &str) -> Vec<String> {
    Vec::from_iter((0..400).map(|index| format!("SET {prefix}:{index} {}", "x".repeat(1000))))
}

#[track_caller]
fn assert_rewound(group: &Group, master: usize) {
    group.wait_until_rewound(0, master);
    group.wait_until_protected();
    wait_until_equal(&group.servers[0], &group.servers[master]);
    let mut client = group.servers[0].connect();
    client.assert_transcript("GET renamed => '11'\nFUNCTION LIST WITHCODE => [[...'...return 2...']]");
    assert!(client.get_info_int("total_rewound_bytes") > 0);
    assert!(!client.get_info_fields("persistence").contains_key("preserved_data_dir"));
    let mut client = group.servers[master].connect();
    assert_eq!(["sync_full", "sync_rewind"].map(|field| client.get_info_int(field)), [0, 1]);
}

#[test]
fn frozen_master_rewinds_and_restarts_from_its_aof() {
    let mut group = start_group_with_tail(&[], TAIL);
    let master = depose_master(&mut group, Signal::SIGSTOP);
    group.servers[0].signal(Signal::SIGCONT);
    assert_rewound(&group, master);
    // Only the first start has rewritten the AOF.
    assert_eq!(group.servers[0].connect().get_info_int("aof_rewrites"), 1);

    group.servers[master].connect().assert_reply("INCR renamed", "12");
    group.servers[0].kill();
    let check =
        Command::new(KVD).arg("check").arg(group.servers[0].dir().join("appendonlydir")).output().unwrap();
    assert!(check.status.success(), "{check:?}");
    group.servers[0].restart();
    group.wait_until_protected();
    wait_until_equal(&group.servers[0], &group.servers[master]);
    let mut client = group.servers[master].connect();
    assert_eq!(["sync_full", "sync_rewind"].map(|field| client.get_info_int(field)), [0, 1]);

    rewrite_aof(&group.servers[0]);
    wait_until("one incremental file remains", || {
        let files = std::fs::read_dir(group.servers[0].dir().join("appendonlydir")).unwrap();
        files.filter(|file| file.as_ref().unwrap().path().extension().unwrap() == "aof").count() == 1
    });
}

#[test]
fn rewind_without_an_aof_reaches_beyond_both_backlogs() {
    let tail = format!("{TAIL}{}\r\n", build_filler("tail").join("\r\n"));
    let mut group = start_group_with_tail(&["--appendonly", "no", "--repl-backlog-size", "16kb"], &tail);
    let master = depose_master(&mut group, Signal::SIGSTOP);
    group.servers[master].connect().call_pipeline(build_filler("later"));
    group.servers[0].signal(Signal::SIGCONT);
    assert_rewound(&group, master);
}

#[test]
fn rewind_survives_rewrites_and_restarts_in_between() {
    let tail = format!("{TAIL}{}\r\n", build_filler("tail").join("\r\n"));
    let mut group = start_group_with_tail(&["--repl-backlog-size", "16kb"], &tail);
    rewrite_aof(&group.servers[0]);
    write_tail(&group.servers[0], "SADD right tail\r\n");
    let master = depose_master(&mut group, Signal::SIGKILL);
    for _ in 0..2 {
        group.servers[master].connect().call_pipeline(build_filler("later"));
        rewrite_aof(&group.servers[master]);
    }
    group.servers[0].restart_with_args(&["--masterauth", "wrong"]);
    rewrite_aof(&group.servers[0]);
    group.servers[0].restart_with_args(&["--masterauth", PASSWORD]);
    assert_rewound(&group, master);
}

#[test]
fn rewind_spans_two_failovers() {
    let mut group = start_group_with_tail(&[], TAIL);
    let first_master = depose_master(&mut group, Signal::SIGKILL);
    let master = 3 - first_master;
    group.servers[first_master].connect().assert_reply("FAILOVER", "OK");
    group.wait_until_master(master);
    group.wait_until_replicating(first_master, master);
    group.servers[master].connect().assert_reply("RPUSH queue d", "3");
    group.servers[0].restart();
    assert_rewound(&group, master);
}

#[test]
fn rewind_of_many_keys_completes_under_writes_that_copy_them() {
    /// More than the master fetches at once.
    const KEY_COUNT: usize = 5000;
    let tail: String = (0..KEY_COUNT).map(|index| format!("SET key:{index} tail\r\n")).collect();
    let mut group = start_group_with_tail(&[], &format!("{TAIL}SADD written tail\r\n{tail}"));
    let master = depose_master(&mut group, Signal::SIGKILL);
    let load = WriteLoad::start(&group);
    let mut client = group.servers[master].connect();
    client.call_pipeline((0..KEY_COUNT).step_by(2).map(|index| format!("APPEND key:{index} {index}")));
    group.servers[0].restart();
    let mut indexes = (0..KEY_COUNT).step_by(2).cycle();
    wait_until("the old master replicates", || {
        let copy_key = |index| format!("COPY key:{index} key:{} REPLACE", index * 7 % (2 * KEY_COUNT) + 1);
        client.call_pipeline(indexes.by_ref().take(100).map(copy_key));
        is_replicating_from(&group.servers[0], &group.servers[master])
    });
    load.assert_no_lost_writes(&group.servers[master]);
    assert_rewound(&group, master);
}

#[test]
fn replica_with_a_tail_rewinds_and_resyncs_its_own_replica() {
    let mut group = Group::start_with_servers(|_| prepare_tail_server());
    let chained_replica = start_data_node(prepare_kvd(), Some(&group.servers[2]));
    group.servers[0].connect().assert_transcript(COMMITTED_WRITES);
    wait_until_equal(&chained_replica, &group.servers[0]);
    group.keep_members(0);
    // Only server 2 reconnects.
    group.servers[1].signal(Signal::SIGSTOP);
    group.servers[0].connect().assert_reply("CLIENT KILL TYPE replica", "2");
    write_tail(&group.servers[0], TAIL);
    chained_replica.connect().wait_for_reply("FUNCTION LIST", "[[...'lib'...]]");
    let mut client = group.servers[2].connect();
    wait_until("the tail is in the AOF", || client.get_info_int("aof_buffer_length") == 0);

    [2, 0].into_iter().for_each(|index| group.servers[index].kill());
    group.servers[1].signal(Signal::SIGCONT);
    group.wait_until_master(1);
    wait_until("server 1 accepts writes", || {
        log_in(group.servers[1].address()).is_some_and(|mut client| {
            client.try_call("DEL none").is_ok_and(|reply| reply.as_i64() == Some(0))
        })
    });
    group.servers[1].connect().assert_transcript(LATER_WRITES);
    group.servers[2].restart();
    group.wait_until_rewound(2, 1);
    wait_until_equal(&group.servers[2], &group.servers[1]);
    wait_until_equal(&chained_replica, &group.servers[1]);
    assert_eq!(group.servers[1].connect().get_info_int("sync_full"), 0);
}

#[test]
fn tail_that_flushes_a_database_needs_a_full_sync() {
    let mut group = start_group_with_tail(&[], "FLUSHDB\r\n");
    let master = depose_master(&mut group, Signal::SIGKILL);
    group.servers[0].restart();
    group.servers[0].wait_for_log("the stream has the command FLUSHDB, which cannot be rewound");
    group.wait_until_protected();
    wait_until_equal(&group.servers[0], &group.servers[master]);
    let mut client = group.servers[master].connect();
    assert_eq!(["sync_full", "sync_rewind"].map(|field| client.get_info_int(field)), [1, 0]);
}

#[test]
fn replica_takes_a_full_sync_if_the_retained_aof_was_disabled() {
    let mut group =
        Group::start_with_servers(|_| prepare_tail_server().args(["--repl-backlog-size", "16kb"]));
    group.servers[0].connect().assert_transcript(COMMITTED_WRITES);
    let master = depose_master(&mut group, Signal::SIGKILL);
    let mut client = group.servers[master].connect();
    client.assert_reply("CONFIG SET appendonly no", "OK");
    client.call_pipeline(build_filler("later"));
    group.servers[0].restart();
    wait_until("the master begins a full sync", || client.get_info_int("sync_full") > 0);
    group.wait_until_protected();
    wait_until_equal(&group.servers[0], &group.servers[master]);
}

#[test]
fn promotion_during_a_handshake_starts_no_full_sync() {
    let master = start_data_node(prepare_kvd(), None);
    let replica = start_data_node(prepare_kvd(), Some(&master));
    wait_until("the replica is synced", || is_replicating_from(&replica, &master));
    let mut client = replica.connect();
    let id = client.get_info_field("master_replid");
    let reply = client.call("REPLCONF kvd-branch-points 1");
    let [reported_id, reported_offset] = reply.as_list().unwrap() else { panic!("{reply:?}") };
    assert!(reported_id.as_str() == Some(&id[..]) && reported_offset.as_i64().is_some(), "{reply:?}");
    client.assert_reply("REPLICAOF NO ONE", "OK");
    // A master refuses every PSYNC during its enrolment delay. This read waits for the end of that delay.
    client.assert_reply("EXISTS k", "0");
    client.assert_reply(&format!("PSYNC {id} 1000000"), "-TRYAGAIN ...");
    assert_eq!(client.get_info_int("sync_full"), 0);
}

#[test]
fn master_refuses_an_invalid_rewind_request() {
    let mut group = start_group_with_tail(&[], TAIL);
    let master = depose_master(&mut group, Signal::SIGKILL);
    let mut client = group.servers[master].connect();
    let id = client.get_info_field("master_replid2");
    let offset = client.get_info_int("second_repl_offset") - 1;
    let psync = format!("PSYNC {id} {} REWIND-1 {id}", offset + 100);
    client.assert_reply(&format!("{psync} {offset} 16 ''"), "-ERR syntax error");
    client.assert_reply(&format!("{psync} {offset} 0"), "-ERR syntax error");
    client.assert_reply(&format!("{psync} {offset} 0 \"FLUSHALL\\r\\n\""), "REWIND");
    client.assert_next_reply("-ERR the stream has the command FLUSHALL, which cannot be rewound");
    client.wait_until_closed();
    group.servers[master].connect().assert_reply(&format!("{psync} {} 0 ''", offset + 1), "FULLRESYNC ...");
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum Fault {
    Kill,
    PowerLoss(PowerLossMode),
    /// The operation fails, and the power is cut after the rewind.
    IoError,
}

/// Returns `None` once the server has exited.
fn wait_for_committed_sync(server: &Server) -> Option<()> {
    let read_info = || Some(log_in(server.address())?.try_call("INFO").ok()?.as_str().map(String::from));
    let lines = ["master_link_status:up", "aof_rewrite_in_progress:0", "aof_rewrite_scheduled:0"];
    let is_committed = |info: String| lines.iter().all(|line| info.contains(line));
    wait_for("the server has synced or exited", || match read_info().flatten() {
        Some(info) => is_committed(info).then_some(Some(())),
        None => Client::try_connect(server.address()).is_err().then_some(None),
    })
}

/// Returns a builder for a copy of `original` that cannot log in to `master` yet.
fn prepare_copy(original: &Server, master: &Server) -> ServerBuilder {
    let builder = prepare_tail_server().password(PASSWORD).replica_of(master);
    kvd_testkit::copy_data_files(original.dir(), builder.dir());
    builder
}

#[test]
fn rewind_survives_a_fault_at_every_file_operation() {
    let mut group = start_group_with_tail(&[], TAIL);
    let master = depose_master(&mut group, Signal::SIGKILL);
    let [original, master] = [0, master].map(|index| &group.servers[index]);
    let new_digest = get_digest(master);
    let old_digest = get_digest(&prepare_copy(original, master).start());
    assert_ne!(old_digest, new_digest);
    let allow_login = |server: &Server| {
        // The server may exit meanwhile.
        let command = format!("CONFIG SET masterauth {PASSWORD}");
        let _ = log_in(server.address()).map(|mut client| client.try_call(&command));
    };
    let sweep_fault = |fault| {
        let mut outcomes = Vec::new();
        for step in 1.. {
            let disk = Disk::default();
            let mut server = prepare_copy(original, master).disk(&disk).start();
            let operation = disk.get_operation_count() + step;
            if fault == Fault::IoError {
                disk.fail_at(operation)
            } else {
                disk.kill_at(operation)
            }
            allow_login(&server);
            let has_committed = wait_for_committed_sync(&server).is_some();
            server.kill();
            let has_triggered = disk.get_operation_count() >= operation;
            disk.fail_at(0);
            disk.kill_at(0);
            match fault {
                Fault::Kill => {}
                Fault::PowerLoss(mode) => disk.simulate_power_loss(&mut server, mode),
                Fault::IoError => disk.simulate_power_loss(&mut server, PowerLossMode::DataAndMetadata),
            }
            server.restart();
            let digest = get_digest(&server);
            let is_rewound = digest == new_digest;
            assert!(is_rewound || digest == old_digest && !has_committed, "{fault:?} at operation {step}");
            outcomes.push(is_rewound);
            allow_login(&server);
            wait_for_committed_sync(&server).expect("the server is running");
            assert_eq!(get_digest(&server), new_digest, "{fault:?} at operation {step}");
            // A failed fsync makes the AOF forget its offset.
            assert!(
                fault == Fault::IoError || !server.read_log().contains("full sync from"),
                "{fault:?} at operation {step}"
            );
            if !has_triggered {
                break;
            }
        }
        assert!(
            outcomes.len() > 8 && (fault == Fault::IoError || outcomes.contains(&false)),
            "{fault:?}: {outcomes:?}"
        );
    };
    let power_losses = [PowerLossMode::Data, PowerLossMode::DataAndMetadata].map(Fault::PowerLoss);
    std::thread::scope(|scope| {
        for fault in [Fault::Kill, Fault::IoError].into_iter().chain(power_losses) {
            scope.spawn(move || sweep_fault(fault));
        }
    });
}
