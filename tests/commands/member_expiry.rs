//! The expiry of set members.

use crate::common::*;

/// The members that pad a set, so that it is packed, hashed, or too large for a lookup to expire it.
const PADDING_COUNTS: [usize; 3] = [0, 200, 1100];

fn add_members(client: &mut Client, command: &str, prefix: &str, member_count: usize) {
    let members = Vec::from_iter((0..member_count).map(|index| format!("{prefix}{index}")));
    if member_count > 0 {
        client.assert_reply(&format!("{command} MEMBERS {member_count} {}", members.join(" ")), "1");
    }
}

fn start_master_and_replica() -> [Server; 2] {
    let master = start_kvd(&[]);
    let replica = prepare_kvd().replica_of(&master).start();
    replica.wait_for_master_link();
    [master, replica]
}

fn wait_for_equal_digests(master: &mut Client, replica: &mut Client) {
    wait_until("the digests are equal", || master.call("DEBUG DIGEST") == replica.call("DEBUG DIGEST"));
}

/// Waits until the expiries that were set with a TTL of 1 ms have passed, without reading their keys.
fn wait_for_short_ttls(client: &mut Client) {
    client.assert_reply("SET timer 1 PX 2", "OK");
    client.wait_for_reply("EXISTS timer", "0");
}

#[test]
fn expiries_are_set_read_and_removed_in_every_encoding() {
    let servers = start_master_and_replica();
    let [mut client, mut replica] = servers.each_ref().map(Server::connect);
    for padding_count in PADDING_COUNTS {
        client.assert_reply("FLUSHALL", "OK");
        add_members(&mut client, "SADDEX s", "padding", padding_count);
        client.assert_transcript(
            "SADD s 1 2 3 4 => 4
             SEXPIREAT s 4102444800 MEMBERS 3 1 2 missing => [1, 1, -2]
             SPEXPIREAT s 4102444800500 GT MEMBERS 2 2 3 => [1, 0]
             SEXPIRE s 1000 NX MEMBERS 2 2 3 => [0, 1]
             SEXPIRETIME s MEMBERS 4 1 2 4 missing => [4102444800, 4102444801, -1, -2]
             STTL s MEMBERS 1 4 => [-1]
             SPERSIST s MEMBERS 3 3 4 missing => [1, -1, -2]
             SPEXPIRE s 0 MEMBERS 1 4 => [2]
             SADD s 1 => 0
             SADDEX s KEEPTTL MEMBERS 1 1 => 0
             SADDEX s MNX EX 9 MEMBERS 2 1 5 => 0
             SADDEX s MXX EX 9 MEMBERS 2 1 5 => 0
             SADDEX s PXAT 4102444800001 MEMBERS 3 5 6 7 => 1
             SADDEX s MEMBERS 1 6 => 1
             SADDEX s EXAT 1 MEMBERS 1 7 => 1
             SMOVE s t 5 => 1
             SPEXPIRETIME t MEMBERS 1 5 => [4102444800001]
             SADDEX t PXAT 4102444800002 MEMBERS 3 1 2 3 => 1
             SUNIONSTORE result s t => ...
             SPEXPIRETIME result MEMBERS 4 1 2 3 6 => [4102444800002, 4102444800500, 4102444800002, -1]
             SINTERSTORE result s t => 3
             SPEXPIRETIME result MEMBERS 3 1 2 3 => [4102444800000, 4102444800002, 4102444800002]
             SDIFFSTORE result t s => 1
             SPEXPIRETIME result MEMBERS 1 5 => [4102444800001]
             COPY s copy => 1
             EVAL \"return redis.call('restore', 'restored', 0, redis.call('dump', 's'))\" 0 => OK
             ZUNION 1 s => -ERR operation not supported on a set with member expirations
             SEXPIRE s 1 MEMBERS 2 1 => -ERR wrong number of arguments
             STTL s FIELDS 1 1 => -ERR Mandatory argument MEMBERS is missing or not at the right position
             HTTL s FIELDS 1 1 => -WRONGTYPE ...",
        );
        wait_for_equal_digests(&mut client, &mut replica);
        for key in ["s", "copy", "restored"] {
            for client in [&mut client, &mut replica] {
                client.assert_reply(
                    &format!("SPEXPIRETIME {key} MEMBERS 7 1 2 3 4 5 6 7"),
                    "[4102444800000, 4102444800500, -1, -2, -2, -1, -2]",
                );
            }
        }
    }
}

#[test]
fn every_command_treats_an_expired_member_as_absent() {
    const READS: &str = "SISMEMBER s 2 => 0
         SMISMEMBER s 1 2 => [1, 0]
         STTL s MEMBERS 1 2 => [-2]
         SMEMBERS s => ['1']
         SSCAN s 0 COUNT 100000 => ['0', ['1']]
         SRANDMEMBER s => '1'
         SRANDMEMBER s 3 => ['1']
         SRANDMEMBER s -2 => ['1', '1']
         SINTER s other => ['1']
         SINTER other s => ['1']
         SDIFF other s => ['2']
         SUNION s missing => ['1']
         SINTERCARD 2 s other => 1
         SUNIONCARD 2 s other => 2
         SDIFFCARD 2 s missing => 1
         SORT_RO s => ['1']";
    const WRITES: &[&str] = &[
        "SADD s 2 => 1\nSTTL s MEMBERS 1 2 => [-1]",
        "SREM s 2 => 0",
        "SMOVE s other 2 => 0",
        "SPERSIST s MEMBERS 1 2 => [-2]",
        "SEXPIRE s 9000 MEMBERS 1 2 => [-2]",
        "SADDEX s MXX MEMBERS 1 2 => 0",
        "SPOP s => '1'\nEXISTS s => 0",
        "SPOP s 2 => ['1']",
        "SUNIONSTORE result s => 1",
        "SDIFFSTORE result other s => 1",
        "SORT s STORE result => 1",
    ];
    let servers = start_master_and_replica();
    let [mut client, mut replica] = servers.each_ref().map(Server::connect);
    client.assert_transcript("DEBUG SET-ACTIVE-EXPIRE 0 => OK\nSADD other 1 2 => 2");
    for padding_count in PADDING_COUNTS {
        for transcript in [READS].iter().chain(WRITES) {
            // In a transaction, no member expires before the last is added.
            client.assert_transcript("MULTI => OK\nDEL s => QUEUED\nSADD s 1 => QUEUED");
            let members = String::from_iter((0..padding_count).map(|index| format!(" 10{index}")));
            client.assert_reply(&format!("SADDEX s PX 1 MEMBERS {} 2{members}", padding_count + 1), "QUEUED");
            client.assert_reply("EXEC", "[..., 1, 1]");
            wait_for_short_ttls(&mut client);
            if *transcript == READS {
                replica.wait_for_reply("SCARD s", &(padding_count + 2).to_string());
                replica.assert_transcript(READS);
            }
            client.assert_transcript(transcript);
            wait_for_equal_digests(&mut client, &mut replica);
        }
    }
    assert_eq!(client.get_info_int("sync_full"), 1);
}

#[test]
fn active_expiry_removes_members_and_publishes_their_events() {
    let servers = start_master_and_replica();
    let [mut client, mut replica] = servers.each_ref().map(Server::connect);
    let mut subscriber = servers[0].connect();
    client.assert_transcript("CONFIG SET notify-keyspace-events KA => OK\nSADD large kept => 1");
    subscriber.assert_reply("SUBSCRIBE __keyspace@0__:small", "['subscribe', ...]");
    add_members(&mut client, "SADDEX small PX 1", "member", 3);
    add_members(&mut client, "SADDEX large PX 1", "member", 5000);
    for event in ["sadd", "sexpire", "sexpired", "del"] {
        subscriber.assert_next_reply(&format!("['message', '__keyspace@0__:small', '{event}']"));
    }
    wait_until("all members expire", || client.get_info_int("expired_subkeys") == 5003);
    wait_for_equal_digests(&mut client, &mut replica);
    replica.assert_transcript("SCARD large => 1\nEXISTS small => 0");
}

#[test]
fn paused_master_hides_expired_members_without_removing_them() {
    let server = start_kvd(&[]);
    let mut client = server.connect();
    client
        .assert_transcript("DEBUG SET-ACTIVE-EXPIRE 0 => OK\nSADD s a => 1\nSADDEX s PX 1 MEMBERS 1 b => 1");
    wait_for_short_ttls(&mut client);
    client.assert_transcript(
        "CLIENT PAUSE 100000 WRITE => OK
         SMEMBERS s => ['a']
         SCARD s => 2
         CLIENT UNPAUSE => OK
         SCARD s => 1",
    );
}

#[test]
fn snapshot_has_version_17_only_while_a_member_has_an_expiry() {
    let server = start_kvd(&[]);
    let mut client = server.connect();
    let save_snapshot = |client: &mut Client| {
        client.assert_reply("SAVE", "OK");
        std::fs::read(server.dir().join("dump.rdb")).unwrap()
    };
    add_members(&mut client, "SADDEX large", "padding", 20_000);
    for key in ["small", "large"] {
        client.assert_reply(&format!("SADDEX {key} PXAT 4102444800001 MEMBERS 1 a"), "1");
        let snapshot = save_snapshot(&mut client);
        assert!(snapshot.starts_with(b"REDIS0017"));
        let restarted = prepare_kvd().file("dump.rdb", snapshot).start();
        restarted.connect().assert_reply(&format!("SPEXPIRETIME {key} MEMBERS 1 a"), "[4102444800001]");
        assert_eq!(restarted.connect().call("DEBUG DIGEST"), client.call("DEBUG DIGEST"));
        client.assert_reply(&format!("SPERSIST {key} MEMBERS 1 a"), "[1]");
        assert!(save_snapshot(&mut client).starts_with(b"REDIS0011"));
    }
}

/// Redis 8.12's dumps of one set, as a listpack and as a hash table.
const REDIS_DUMPS: [&[u8]; 2] = [
    b"\x22\x00\xd8\xc3\x2c\xbb\x03\x00\x00\x2c\x2c\x00\x00\x00\x06\x00\x07\x01\xf4\x00\xd8\xc3\x2c\xbb\x03\x00\x00\x09\
      \x84late\x05\xf4\x01\xd8\xc3\x2c\xbb\x03\x00\x00\x09\x85plain\x06\x00\x01\xff\x11\x00\xf3\x57\xc5\x9b\x79\xd3\xba\xe3",
    b"\x23\x00\xd8\xc3\x2c\xbb\x03\x00\x00\x03\x02\x04late\x01\xc0\x07\x00\x05plain\x11\x00\xb4\x93\xb7\x56\x4c\x47\xbe\xb1",
];

#[test]
fn dumps_of_redis_restore_with_its_digest_and_corrupt_ones_are_rejected() {
    let server = start_kvd(&[]);
    let mut client = server.connect();
    let restore = |client: &mut Client, payload: &[u8]| {
        render_reply(&client.call_args(&[b"RESTORE", &b"s"[..], b"0", payload, b"REPLACE"]))
    };
    for dump in REDIS_DUMPS {
        assert_eq!(restore(&mut client, dump), "OK");
        client.assert_transcript(
            "SPEXPIRETIME s MEMBERS 3 7 late plain => [4102444800000, 4102444800001, -1]
             DEBUG DIGEST-VALUE s => [fc08b6be0e8dbed0d517570a45baa6b506bbaef3]",
        );
        // A checksum of zero is not verified.
        let (body, _) = dump.split_at(dump.len() - 10);
        let trailer = b"\x11\0\0\0\0\0\0\0\0\0";
        for offset in 1..body.len() {
            assert!(
                restore(&mut client, &[&body[..offset], trailer].concat())
                    .starts_with("-ERR Bad data format")
            );
            for byte in [0, 1, 0x40, 0x7f, 0x81, 0xc3, 0xf4, 0xff] {
                let reply =
                    restore(&mut client, &[&body[..offset], &[byte], &body[offset + 1..], trailer].concat());
                assert!(reply == "OK" || reply.starts_with("-ERR Bad data format"), "{reply}");
            }
        }
    }
}
