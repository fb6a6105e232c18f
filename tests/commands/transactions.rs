//! MULTI, EXEC and WATCH.

use crate::common::*;

#[test]
fn failed_command_does_not_abort_the_transaction() {
    start_kvd(&[]).connect().assert_transcript(
        "
        MULTI => OK
        SET k v => QUEUED
        INCR k => QUEUED
        BLPOP list 0 => QUEUED
        SELECT 1 => QUEUED
        EXEC => [OK, -ERR value is not an integer or out of range, *nil, OK]
        EXISTS k => 0
        EXEC => -ERR EXEC without MULTI
        ",
    );
}

#[test]
fn queueing_error_aborts_the_transaction() {
    let server = start_kvd(&[]);
    let mut client = server.connect();
    for rejected_command in ["GET", "NOPE", "SAVE"] {
        client.assert_transcript(&format!(
            "MULTI => OK\nSET k v => QUEUED\n{rejected_command} => -ERR ...\nEXEC => -EXECABORT ..."
        ));
    }
    client.assert_reply("DBSIZE", "0");
}

#[test]
fn watch_detects_every_modification_and_nothing_else() {
    let server = start_kvd(&[]);
    let mut watcher = server.connect();
    let mut other_client = server.connect();
    let modifying_commands =
        ["SADD k b", "DEL k", "EXPIRE k 100", "RENAME k x", "MOVE k 1", "FLUSHALL", "SWAPDB 0 1", "SET k v"];
    let non_modifying_commands =
        ["SADD k a", "SREM k b", "SMEMBERS k", "INCR k", "SET other v", "PERSIST k", "SWAPDB 1 2"];
    for (commands, expected_reply) in [(&modifying_commands[..], "*nil"), (&non_modifying_commands, "[PONG]")]
    {
        for command in commands {
            watcher.assert_transcript("FLUSHALL => OK\nSADD k a => 1\nWATCH k => OK");
            other_client.call(command);
            watcher.assert_transcript(&format!("MULTI => OK\nPING => QUEUED\nEXEC => {expected_reply}"));
        }
    }
}

#[test]
fn watch_detects_a_trim_that_removes_nothing() {
    start_kvd(&[])
        .connect()
        .assert_transcript("RPUSH k a => 1\nWATCH k => OK\nLTRIM k 0 9 => OK\nMULTI => OK\nEXEC => *nil");
}

#[test]
fn watch_detects_expiry_without_an_access() {
    let server = start_kvd(&[]);
    let mut client = server.connect();
    client.assert_reply("DEBUG SET-ACTIVE-EXPIRE 0", "OK");
    // Retry until WATCH runs before the key expires.
    wait_until("an unexpired key is watched", || {
        client.call_pipeline(["UNWATCH", "SET k v PX 100", "WATCH k", "EXISTS k"])[3].as_i64() == Some(1)
    });
    client.wait_for_reply("KEYS *", "[]");
    client.assert_transcript("MULTI => OK\nEXEC => *nil");
}

#[test]
fn expiry_aborts_exec_only_if_the_key_was_unexpired_at_watch() {
    let server = start_kvd(&[]);
    let mut client = server.connect();
    client.assert_transcript("DEBUG SET-ACTIVE-EXPIRE 0 => OK\nSET k v PX 1 => OK");
    client.wait_for_reply("KEYS *", "[]");
    client.assert_transcript("WATCH k => OK\nGET k => nil\nMULTI => OK\nEXEC => []");
    client.call_pipeline(["SET k v PX 500", "WATCH k"]);
    client.wait_for_reply("GET k", "nil");
    client.assert_transcript("MULTI => OK\nEXEC => *nil");
}

#[test]
fn exec_runs_only_if_all_conditions_are_satisfied() {
    let server = start_kvd(&[]);
    let mut client = server.connect();
    client.assert_transcript(
        "SET k a => OK\nRPUSH list a => 1\nACL SETUSER default resetkeys ~[kln]* ~missing => OK",
    );
    for (conditions, expected) in [
        ("IFEQ k a IFNE k b IFNE missing a NX missing XX list", "[1]"),
        ("XX k IFEQ k b", "*nil"),
        ("IFEQ missing a", "*nil"),
        ("NX k", "*nil"),
        ("IFNE list a", "-EXECABORT Transaction discarded because of: WRONGTYPE ..."),
        ("IFEQ k", "-EXECABORT Transaction discarded because of: invalid check condition syntax"),
        ("XX secret", "-EXECABORT Transaction discarded because of: NOPERM ..."),
        ("", "[2]"),
    ] {
        client.assert_transcript("MULTI => OK\nINCR n => QUEUED");
        client.assert_reply(&format!("EXEC {conditions}"), expected);
    }
}
