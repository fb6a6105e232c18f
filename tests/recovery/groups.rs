//! The history across failovers, rewinds and full syncs.

use crate::failover_group::tail::{prepare_tail_server, write_tail};
use crate::failover_group::*;
use crate::keys::prepare_restore_keys;
use crate::*;

#[track_caller]
fn wait_for_write(server: &Server, key: &str) -> Json {
    wait_for(&format!("the AOF has a write to {key}"), || {
        list_writes(server.dir(), &["--key", key]).into_iter().rfind(|write| write["command"] != "FLUSHALL")
    })
}

#[test]
fn flush_before_two_rewrites_and_a_failover_is_undone_from_every_server() {
    let mut group = Group::start_stable(|_| prepare_tail_server().args(RETENTION_ARGS));
    let mut client = group.servers[0].connect();
    client
        .assert_transcript("RPUSH queue a b => 2\nSET counter 10 => OK\nSELECT 3 => OK\nHSET hash f v => 1");
    let digest = get_digest(&group.servers[0]);
    client.assert_transcript("FLUSHALL => OK\nWAIT 2 0 => 2");
    for _ in 0..2 {
        group.servers.iter().for_each(rewrite_aof);
    }
    // The master gets a tail that a rewrite copies, and that it then has to drop.
    group.block_replicas(0);
    write_tail(&group.servers[0], "SET tail 1\r\n");
    rewrite_aof(&group.servers[0]);
    write_tail(&group.servers[0], "SET tail 2\r\n");
    group.servers[0].kill();
    let master = group.wait_for_new_master(0);
    group.servers[master].connect().assert_reply("SET counter 11", "OK");
    let time_while_down = get_current_time();
    group.servers[0].restart();
    group.wait_until_rewound(0, master);
    group.servers[master].connect().assert_reply("SET last 1", "OK");

    for server in &group.servers {
        let last_write = wait_for_write(server, "last");
        assert_restores(server.dir(), &last_write["offset"].to_string(), "KEYS * => ['counter']");
        let [flush] = &list_writes(server.dir(), &["--flushes"])[..] else { panic!("expected one flush") };
        for until in get_until_values(flush) {
            assert_eq!(
                get_digest(&Snapshot::restore(server.dir(), &["--until", &until]).start_server()),
                digest
            );
        }
    }

    let source = group.servers[0].dir();
    let mut tail = list_writes(source, &["--key", "tail"]);
    tail.retain(|write| write["dropped"] == true);
    assert_eq!(Vec::from_iter(tail.iter().map(|write| &write["command"])), ["SET tail 1", "SET tail 2"]);
    let [tail_time, _] = get_until_values(&tail[1]);
    for until in [&tail_time, &time_while_down] {
        assert_restore_fails(source, &["--until", until], "is not in the history");
    }
    let dropped = Snapshot::restore(source, &["--until", &tail_time, "--include-dropped"]).start_server();
    dropped.connect().assert_reply("GET tail", "'1'");

    let offset = list_writes(source, &["--flushes"])[0]["offset"].to_string();
    let snapshot = Snapshot::restore(source, &["--until", &offset]);
    let sentinel = group.sentinels[0].address().to_string();
    let mut command = prepare_restore_keys(&snapshot.path, &["--match", "*", "--sentinel", &sentinel]);
    let counts = run_for_json(command.env("KVD_PASSWORD", PASSWORD));
    assert_eq!([&counts["restored"], &counts["existing"]], [2, 1]);
    let transcript =
        "LRANGE queue 0 -1 => ['a', 'b']\nGET counter => '11'\nSELECT 3 => OK\nHGET hash f => 'v'";
    group.servers[master].connect().assert_transcript(transcript);
}

#[test]
fn replica_refuses_the_time_without_a_link() {
    let master = start_kvd(&[]);
    let mut replica = prepare_kvd().args(RETENTION_ARGS).replica_of(&master).start();
    replica.wait_for_master_link();
    let mut client = master.connect();
    client.assert_transcript("SET before 1 => OK\nWAIT 1 0 => 1");
    wait_for_write(&replica, "before");
    let time_with_link = get_current_time();
    client.assert_transcript("SET before 2 => OK\nWAIT 1 0 => 1");
    replica.stop();
    client.assert_reply("SET missed 1", "OK");
    let time_without_link = get_current_time();
    replica.restart();
    wait_for_write(&replica, "missed");

    assert_restore_fails(replica.dir(), &["--until", &time_without_link], "is not in the history");
    let snapshot = Snapshot::restore(replica.dir(), &["--until", &time_with_link]);
    assert!(snapshot.report["notes"].to_string().contains("was a replica"), "{}", snapshot.report);
    snapshot.start_server().connect().assert_reply("GET before", "'1'");
}

#[test]
fn delayed_replica_is_restored_by_offset_but_not_by_time() {
    let master = start_kvd(&[]);
    let replica = prepare_kvd().args(["--replica-delay", "1"]).replica_of(&master).start();
    replica.wait_for_master_link();
    master.connect().assert_reply("SET first 1", "OK");
    wait_for_write(&replica, "first");
    let time = get_current_time();
    master.connect().assert_reply("SET second 1", "OK");
    let offset = wait_for_write(&replica, "second")["offset"].to_string();
    assert_restore_fails(replica.dir(), &["--until", &time], "is not in the history");
    assert_restores(replica.dir(), &offset, "KEYS * => ['first']");
}

#[test]
fn data_that_a_full_sync_has_replaced_is_restored() {
    let [server, other] = [start_kvd(&RETENTION_ARGS), start_kvd(&[])];
    server.connect().assert_reply("SET own 1", "OK");
    server.connect().assert_reply(&format!("REPLICAOF 127.0.0.1 {}", other.port()), "OK");
    server.wait_for_master_link();
    other.connect().assert_reply("SET foreign 1", "OK");
    wait_for_write(&server, "foreign");

    let [end, _] = get_until_values(&list_history(server.dir(), &["--history"])["ranges"][0]["end"]);
    assert_restores(server.dir(), &end, "KEYS * => ['own']");
    assert_restore_fails(server.dir(), &["--until", "0"], "occurs in several replication streams");
}
