//! Generic key commands and expiry.

use std::collections::BTreeSet;

use crate::common::*;

#[test]
fn keys_move_with_their_expiry() {
    start_kvd(&[]).connect().assert_transcript(
        "
        SET a 1 PXAT 99999999999999 => OK
        RENAME missing b => -ERR no such key
        RENAME a b => OK
        COPY b c => 1
        COPY b c => 0
        RENAMENX b c => 0
        MOVE c 15 => 1
        MOVE b 16 => -ERR DB index is out of range
        SWAPDB 0 15 => OK
        KEYS * => ['c']
        PEXPIRETIME c => 99999999999999
        SELECT 15 => OK
        RANDOMKEY => 'b'
        TYPE b => string
        FLUSHDB => OK
        RANDOMKEY => nil
        SELECT 0 => OK
        UNLINK c c missing => 1
        ",
    );
}

#[test]
fn expire_applies_its_options() {
    start_kvd(&[]).connect().assert_transcript(
        "
        EXPIRE k 100 => 0
        TTL k => -2
        SET k v => OK
        EXPIRE k 100 GT => 0
        EXPIREAT k 99999999999 LT => 1
        EXPIREAT k 99999999998 GT => 0
        EXPIRETIME k => 99999999999
        EXPIRE k 1 NX XX => -ERR NX and XX, GT or LT options at the same time are not compatible
        EXPIRE k 9223372036854775807 => -ERR invalid expire time in 'expire' command
        PERSIST k => 1
        PERSIST k => 0
        EXPIRE k -1 => 1
        EXISTS k => 0
        ",
    );
}

#[test]
fn expired_key_is_deleted_on_access() {
    let server = start_kvd(&[]);
    let mut client = server.connect();
    client.assert_transcript("DEBUG SET-ACTIVE-EXPIRE 0 => OK\nSET k v PX 1 => OK");
    client.wait_for_reply("KEYS *", "[]");
    client.assert_transcript("DBSIZE => 1\nGET k => nil\nDBSIZE => 0");
    assert_eq!(client.get_info_int("expired_keys"), 1);
}

#[test]
fn active_expiry_deletes_expired_keys() {
    let server = start_kvd(&[]);
    let mut client = server.connect();
    client.assert_reply("SELECT 3", "OK");
    client.call_pipeline(
        (0..20_000).map(|n| format!("SET k{n} v {}", ["PX 20", "EX 9999", "PX 300", ""][n % 4])),
    );
    client.wait_for_reply("DBSIZE", "10000");
    assert!(client.get_info_field("db3").starts_with("keys=10000,expires=5000,"));
}

#[test]
fn scan_returns_every_stable_key_while_the_table_resizes() {
    let server = start_kvd(&[]);
    let mut client = server.connect();
    client.assert_reply("DEBUG POPULATE 2000 stable", "OK");
    let mut cursor = "0".to_owned();
    let mut seen_keys = BTreeSet::new();
    for step in 0.. {
        let reply = client.call(&format!("SCAN {cursor} MATCH stable:* COUNT 200 TYPE string"));
        let [next_cursor, keys] = reply.as_list().unwrap() else { panic!("{reply:?}") };
        seen_keys.extend(keys.as_list().unwrap().iter().map(|key| key.as_str().unwrap().to_owned()));
        cursor = next_cursor.as_str().unwrap().into();
        match (cursor.parse::<i32>().expect("a cursor must fit in 32 bits"), step % 8) {
            (0, _) => break,
            (_, 0) => client.assert_reply("DEBUG POPULATE 10000 transient", "OK"),
            (_, 4) => _ = client.call_pipeline((0..10_000).map(|n| format!("DEL transient:{n}"))),
            _ => {}
        }
    }
    assert_eq!(seen_keys.len(), 2000);
}

#[test]
fn flush_frees_the_memory() {
    let server = start_kvd(&[]);
    let mut client = server.connect();
    let baseline_memory = client.get_info_int("used_memory");
    for flush_command in ["FLUSHALL", "FLUSHALL ASYNC"] {
        client.assert_reply("DEBUG POPULATE 50000 key 100", "OK");
        assert!(client.get_info_int("used_memory") > baseline_memory + 5_000_000);
        client.assert_transcript(&format!("{flush_command} => OK\nDBSIZE => 0"));
        wait_until("used_memory drops", || client.get_info_int("used_memory") < baseline_memory + 1_000_000);
    }
}

#[test]
fn move_replaces_only_on_request() {
    start_kvd(&[]).connect().assert_transcript(
        "
        SET k old PXAT 99999999999999 => OK
        MOVE k 1 REPLACE => 1
        SET k new => OK
        MOVE k 1 => 0
        MOVE k 1 FORCE => -ERR syntax error
        MOVE k 1 REPLACE => 1
        MOVE k 1 REPLACE => 0
        SELECT 1 => OK
        GET k => 'new'
        TTL k => -1
        ",
    );
}
