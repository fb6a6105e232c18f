//! MIGRATE, to another kvd and to targets that misbehave.

use std::net::TcpListener;

use super::encoding::FAR_FUTURE_MS;
use crate::common::*;

/// Inserts the target's address after each MIGRATE in `lines`.
#[track_caller]
fn assert_migrate_transcript(client: &mut Client, port: u16, lines: &str) {
    client.assert_transcript(&lines.replace("MIGRATE ", &format!("MIGRATE 127.0.0.1 {port} ")));
}

#[test]
fn moves_copies_and_replaces_keys() {
    let source = start_kvd(&[]);
    let target = start_kvd(&[]);
    source.connect().assert_reply(&format!("SET a 1 PXAT {FAR_FUTURE_MS}"), "OK");
    assert_migrate_transcript(
        &mut source.connect(),
        target.port(),
        "MSET b 2 c 3 => OK
         MIGRATE missing 2 30000 => NOKEY
         MIGRATE '' 2 30000 KEYS => NOKEY
         MIGRATE a 2 30000 => OK
         MIGRATE b 2 30000 COPY => OK
         SET b newer => OK
         MIGRATE '' 2 30000 KEYS b missing c => -ERR Target instance replied with error: BUSYKEY ...
         KEYS * => ['b']
         MIGRATE b 99 30000 REPLACE => -ERR Target instance replied with error: ERR DB index is out of range
         MIGRATE '' 2 30000 replace keys b b => OK
         DBSIZE => 0",
    );
    let mut client = target.connect();
    client.assert_transcript("DBSIZE => 0\nSELECT 2 => OK\nMGET a b c => ['1', 'newer', '3']\nPTTL b => -1");
    assert!((client.call_int("PEXPIRETIME a") as u64).abs_diff(FAR_FUTURE_MS) < 60_000);
}

#[test]
fn refuses_bad_arguments() {
    assert_migrate_transcript(
        &mut start_kvd(&[]).connect(),
        Port::reserve().number(),
        "SET a 1 => OK
         MIGRATE a 0 => -ERR wrong number of arguments for 'migrate' command
         MIGRATE a x 1 => -ERR value is not an integer or out of range
         MIGRATE a 0 x => -ERR value is not an integer or out of range
         MIGRATE a x x other => -ERR syntax error
         MIGRATE a 0 1 AUTH => -ERR syntax error
         MIGRATE a 0 1 AUTH2 user => -ERR syntax error
         MIGRATE a 0 1 KEYS a => -ERR ... KEYS option, the key argument must be set to the empty string
         MIGRATE a 0 9223372036854775807 => -IOERR error or timeout writing to target instance
         COMMAND GETKEYS MIGRATE a 0 1 AUTH keys => ['a']
         COMMAND GETKEYS MIGRATE '' 0 1 AUTH2 keys keys KEYS auth b => ['auth', 'b']
         GET a => '1'",
    );
}

#[test]
fn many_keys_migrate_and_are_deleted_on_the_replica() {
    let source = start_kvd(&[]);
    let target = start_kvd(&[]);
    let replica = ServerBuilder::server(KVD).replica_of(&source).start();
    let mut client = source.connect();
    client.assert_reply("DEBUG POPULATE 3000", "OK");
    replica.connect().wait_for_reply("DBSIZE", "3000");
    let digest = client.call_text("DEBUG DIGEST");
    let keys: Vec<_> = (0..3000).map(|number| format!("key:{number}")).collect();
    assert_migrate_transcript(
        &mut client,
        target.port(),
        &format!("MIGRATE '' 0 30000 KEYS {} => OK", keys.join(" ")),
    );
    assert_eq!(target.connect().call_text("DEBUG DIGEST"), digest);
    replica.connect().wait_for_reply("DBSIZE", "0");
}

#[test]
fn logs_in_and_keeps_the_password_out_of_monitor_and_slowlog() {
    let source = start_kvd(&["--slowlog-log-slower-than", "0"]);
    let target = ServerBuilder::server(KVD).password("hunter2").start();
    let mut client = source.connect();
    let mut monitor = source.connect();
    monitor.assert_reply("MONITOR", "OK");
    assert_migrate_transcript(
        &mut client,
        target.port(),
        "MSET a 1 b 2 => OK
         MIGRATE a 0 30000 => -ERR Target instance replied with error: NOAUTH ...
         MIGRATE a 0 30000 AUTH hunter3 => -ERR Target instance replied with error: WRONGPASS ...
         MIGRATE a 0 30000 oops AUTH hunter2 => -ERR syntax error
         MIGRATE a 0 30000 AUTH hunter2 => OK
         MIGRATE '' 0 30000 AUTH2 default hunter2 KEYS b => OK",
    );
    target.connect().assert_reply("MGET a b", "['1', '2']");
    let monitor_output: String = (0..6).map(|_| render_reply(&monitor.receive())).collect();
    for output in [monitor_output, render_reply(&client.call("SLOWLOG GET 20"))] {
        assert!(output.matches("(redacted)").count() == 5 && !output.contains("hunter"), "{output}");
    }
}

#[test]
fn keeps_its_connection_and_replaces_one_that_was_closed() {
    let source = start_kvd(&[]);
    let mut target = start_kvd(&[]);
    let mut client = source.connect();
    assert_migrate_transcript(
        &mut client,
        target.port(),
        "MSET a 1 b 2 c 3 => OK\nMIGRATE a 0 30000 => OK\nMIGRATE b 1 30000 => OK",
    );
    assert_eq!(client.get_info_int("migrate_cached_sockets"), 1);
    target.restart();
    assert_migrate_transcript(&mut client, target.port(), "MIGRATE c 1 30000 => OK");
    target.connect().assert_transcript("SELECT 1 => OK\nMGET b c => ['2', '3']");
}

#[test]
fn only_confirmed_keys_are_deleted_when_the_target_fails() {
    let source = start_kvd(&[]);
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let mut client = source.connect();
    let port = listener.local_addr().unwrap().port();
    for final_reply in ["", ":1\r\n", "HTTP/1.1 400\r\n"] {
        client.assert_reply("MSET a 1 b 2", "OK");
        client.send(&format!("MIGRATE 127.0.0.1 {port} '' 0 30000 KEYS a b"));
        let mut target = Client::new(listener.accept().unwrap().0.into());
        target.assert_next_reply("['SELECT', '0']");
        target.send_raw("+OK\r\n");
        target.assert_next_reply("['RESTORE', 'a', '0', ...]");
        target.assert_next_reply("['RESTORE', 'b', '0', ...]");
        // Another client's command waits for the outcome.
        let mut other_client = Client::connect(source.address());
        other_client.send("MGET a b");
        target.send_raw(format!("+OK\r\n{final_reply}"));
        drop(target);
        client.assert_next_reply("-IOERR error or timeout reading to target instance");
        other_client.assert_next_reply("[nil, '2']");
    }
    assert_migrate_transcript(
        &mut client,
        port,
        "MIGRATE b 0 20 => -IOERR error or timeout reading ...\nGET b => '2'",
    );
}
