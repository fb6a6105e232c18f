//! DUMP, RESTORE and DEBUG DIGEST.

use super::encoding::*;
use crate::common::*;

/// Each `$` in `lines` is replaced by the payload of the string `a`.
#[track_caller]
fn assert_restore_transcript(client: &mut Client, lines: &str) {
    client.assert_transcript(&lines.replace('$', &quote_bytes(&encode_payload(11, b"\0\x01a"))));
}

#[test]
fn dump_uses_the_oldest_version_that_holds_the_value() {
    let server = start_kvd(&[]);
    let mut client = server.connect();
    client.assert_transcript("SET s 300 => OK\nHSET h a 1 => 1\nDUMP missing => nil");
    assert_eq!(client.call("DUMP s"), Value::Bulk(encode_payload(11, b"\0\xc1\x2c\x01")));
    assert_eq!(
        client.call("DUMP h"),
        Value::Bulk(encode_payload(11, &encode_value(16, &[&encode_listpack(&[b"\x81a", b"\x01"])])))
    );
    client.assert_reply(&format!("HPEXPIREAT h {FAR_FUTURE_MS} FIELDS 1 a"), "[1]");
    let expiring_hash = encode_value(24, &[&FAR_FUTURE_MS.to_le_bytes(), b"\x01\x01\x01a\xc0\x01"]);
    assert_eq!(client.call("DUMP h"), Value::Bulk(encode_payload(12, &expiring_hash)));
}

#[test]
fn restore_accepts_every_option() {
    let server = start_kvd(&[]);
    let mut client = server.connect();
    assert_restore_transcript(
        &mut client,
        "RESTORE k 4102444800000 $ ABSTTL => OK
         PEXPIRETIME k => 4102444800000
         RESTORE k 0 $ => -BUSYKEY Target key name already exists.
         RESTORE-ASKING k 0 $ replace => OK
         PTTL k => -1
         GET k => 'a'
         RESTORE k 1 $ REPLACE ABSTTL => OK
         DBSIZE => 0
         RESTORE k 500000 $ IDLETIME 7000 FREQ 1 => -ERR syntax error
         RESTORE k 500000 $ IDLETIME 7000 => OK",
    );
    assert!((7000..7100).contains(&client.call_int("OBJECT IDLETIME k")));
    assert!((400..=500).contains(&client.call_int("TTL k")));
    assert_restore_transcript(
        &mut client,
        "CONFIG SET maxmemory-policy allkeys-lfu lfu-decay-time 0 => OK
         RESTORE k 0 $ REPLACE FREQ 100 => OK
         OBJECT FREQ k => 100
         RESTORE k 0 $ REPLACE IDLETIME 9 => OK
         OBJECT FREQ k => 5",
    );
}

#[test]
fn a_refused_restore_changes_nothing() {
    let server = start_kvd(&[]);
    let mut client = server.connect();
    assert_restore_transcript(
        &mut client,
        "SET k old => OK
         RESTORE k -1 x => -BUSYKEY ...
         RESTORE k -1 x REPLACE => -ERR Invalid TTL value, must be >= 0
         RESTORE k x x REPLACE => -ERR value is not an integer or out of range
         RESTORE k 9223372036854775807 $ REPLACE => -ERR invalid expire time in 'restore' command
         RESTORE k 0 $ IDLETIME -1 => -ERR Invalid IDLETIME value, must be >= 0
         RESTORE k 0 $ FREQ 256 => -ERR Invalid FREQ value, must be >= 0 and <= 255
         RESTORE k 0 $ FREQ => -ERR syntax error",
    );
    let mut restore =
        |payload: &[u8]| render_reply(&client.call(&format!("RESTORE k 0 {} REPLACE", quote_bytes(payload))));
    let mut corrupt_payload = encode_payload(11, b"\0\x01a");
    corrupt_payload[2] = b'b';
    for payload in
        [Vec::new(), corrupt_payload, encode_payload(0, b"\0\x01a"), encode_payload(1000, b"\0\x01a")]
    {
        assert_eq!(restore(&payload), "-ERR DUMP payload version or checksum are wrong");
    }
    let extra_cases =
        [(b"\0\x01ab".to_vec(), "unexpected bytes after the value"), (b"\x1c\0".to_vec(), "the array type")];
    for (value, expected_error) in build_corrupt_values().into_iter().chain(extra_cases) {
        let reply = restore(&encode_payload(12, &value));
        assert!(
            reply.starts_with("-ERR Bad data format: ") && reply.contains(expected_error),
            "{expected_error}: {reply}"
        );
    }
    for value in build_empty_values() {
        assert_eq!(restore(&encode_payload(11, &value)), "-ERR Bad data format");
    }
    client.assert_reply("GET k", "'old'");
}

#[test]
fn a_compressed_string_may_not_expand_past_the_limit_for_strings() {
    let server = start_kvd(&[]);
    let mut client = server.connect();
    client.assert_reply("SETRANGE big 2000000 x", "2000001");
    let restore_command =
        format!("RESTORE copy 0 {}", quote_bytes(client.call("DUMP big").as_bytes().unwrap()));
    client.assert_reply("CONFIG SET proto-max-bulk-len 1mb", "OK");
    client.assert_reply(
        &restore_command,
        "-ERR Bad data format: a string of 2000001 bytes exceeds the limit of 1048576 ...",
    );
}

#[test]
fn restore_emits_events_and_replicates_the_same_deadline() {
    let master = start_kvd(&["--notify-keyspace-events", "Kgn"]);
    let replica = ServerBuilder::server(KVD).replica_of(&master).start();
    replica.wait_for_master_link();
    let mut client = master.connect();
    let mut subscriber = master.connect();
    subscriber.call("SUBSCRIBE __keyspace@0__:gone");
    assert_restore_transcript(
        &mut client,
        "RESTORE gone 0 $ => OK\nRESTORE gone 0 $ REPLACE => OK\nRESTORE gone 1 $ REPLACE ABSTTL => OK",
    );
    for event in ["new", "restore", "new", "restore", "del"] {
        subscriber.assert_next_reply(&format!("[..., '{event}']"));
    }
    client.assert_reply(&format!("RESTORE k 500000 {}", quote_bytes(&encode_payload(80, b"\0\x01a"))), "OK");
    replica.connect().wait_for_reply("PEXPIRETIME k", &client.call_int("PEXPIRETIME k").to_string());
    replica.connect().assert_reply("MGET k gone", "['a', nil]");
}

#[test]
fn digest_depends_on_contents_and_not_on_encoding() {
    let compute_digest = |args: &[&str], last_command: &str| {
        let server = start_kvd(args);
        let mut client = server.connect();
        client.assert_reply("DEBUG DIGEST", &"0".repeat(40));
        client.call_pipeline([
            "SADD s 1 2",
            "HSET h a 1 b 2",
            "ZADD z 1.5 a",
            "RPUSH l a b",
            "XADD x 1-1 a b",
            last_command,
        ]);
        client.call_text("DEBUG DIGEST")
    };
    let no_listpack_flags =
        ["--set-max-intset-entries", "0", "--hash-max-listpack-value", "0", "--zset-max-listpack-value", "0"];
    assert_eq!(compute_digest(&[], "PING"), compute_digest(&no_listpack_flags, "PING"));
    let changes = [
        "PING",
        "SADD s 3",
        "HSET h a 2 b 1",
        "HEXPIRE h 900 FIELDS 1 a",
        "ZADD z 2 a",
        "LMOVE l l LEFT RIGHT",
        "XDEL x 1-1",
        "EXPIRE s 900",
        "MOVE s 1",
        "RENAME s t",
    ];
    let digests: std::collections::HashSet<_> =
        changes.iter().map(|change| compute_digest(&[], change)).collect();
    assert_eq!(digests.len(), changes.len());

    // As Redis 8.8 and Valkey 9.1 answer.
    start_kvd(&[]).connect().assert_transcript(
        "SET k a => OK
         DEBUG DIGEST-VALUE missing k => [0000000000000000000000000000000000000000, ed3966c92d61c522a8260b5c16c9469b328b5a95]",
    );
}
