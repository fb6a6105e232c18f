//! BLESS.

use crate::common::*;

#[test]
fn exemption_survives_overwrites_and_restarts_but_not_deletion() {
    let mut server = start_kvd(&["--appendonly", "no"]);
    server.connect().assert_transcript(
        r#"
        BLESS SET a NO-EVICT => -ERR no such key
        RPUSH a x => 1
        BLESS SET a PINNED => -ERR syntax error
        BLESS SET a NO-EVICT => 1
        BLESS SET a NO-EVICT => 0
        SET a 1 EX 1000 => OK
        BITOP NOT a a => 1
        EVAL "return redis.call('restore', 'a', 0, redis.call('dump', 'a'), 'replace')" 0 => OK
        RENAME a b => OK
        COPY b c => 1
        COPY b d => 1
        MOVE c 1 => 1
        DEL d => 1
        SET d 1 => OK
        BLESS GET d => []
        BLESS SCAN 0 NO-EVICT => ['0', ['b']]
        SAVE => OK
        "#,
    );
    assert!(std::fs::read(server.dir().join("dump.rdb")).unwrap().starts_with(b"REDIS0016"));
    server.restart();
    let mut client = server.connect();
    assert_eq!(client.get_info_int("blessed_keys"), 2);
    client.assert_transcript(
        "
        BLESS GET b => ['NO-EVICT']
        BLESS CLEAR b NO-EVICT => 1
        BLESS CLEAR b NO-EVICT => 0
        BLESS SCAN 0 NO-EVICT => ['0', []]
        SWAPDB 0 1 => OK
        BLESS SCAN 0 NO-EVICT => ['0', ['c']]
        FLUSHDB => OK
        BLESS SCAN 0 NO-EVICT => ['0', []]
        SAVE => OK
        ",
    );
    assert!(std::fs::read(server.dir().join("dump.rdb")).unwrap().starts_with(b"REDIS0011"));
}

#[test]
fn exempt_keys_are_never_evicted_and_may_exceed_maxmemory_by_a_quarter() {
    const KEY_COUNT: i64 = 200;
    for policy in ["allkeys-lru", "allkeys-random", "volatile-ttl"] {
        let server = start_kvd(&["--appendonly", "no", "--maxmemory-policy", policy]);
        let mut client = server.connect();
        for index in 0..KEY_COUNT {
            client.call_pipeline([format!("SETRANGE k{index} 100000 x"), format!("EXPIRE k{index} 1000")]);
            if index % 2 == 0 {
                client.assert_reply(&format!("BLESS SET k{index} NO-EVICT"), "1");
            }
        }
        client.assert_reply("CONFIG SET maxmemory 1", "OK");
        client.wait_for_reply("DBSIZE", &(KEY_COUNT / 2).to_string());
        assert_eq!(client.get_info_int("blessed_keys"), KEY_COUNT / 2);
        client.assert_reply("SET other 1", "-OOM ...");
        let limit = client.get_info_int("used_memory") * 9 / 10;
        client.assert_reply(&format!("CONFIG SET maxmemory {limit}"), "OK");
        client.assert_reply("APPEND k0 x", "100002");
    }
}
