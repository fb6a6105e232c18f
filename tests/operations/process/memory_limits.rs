//! Limits on buffers hold under a cap on the address space, and `maxmemory` leaves room for data.

use super::*;

#[test]
fn oversized_buffers_give_errors_under_an_address_space_limit() {
    let big_table =
        "local value, items = ('x'):rep(2^20), {} for index = 1, 5000 do items[index] = value end";
    let effects_script =
        "local value = ('x'):rep(2^20) for _ = 1, 9000 do redis.call('SET', 'key', value) end";
    for (request, expected) in [
        ("SRANDMEMBER set -16777216".into(), "would exceed 1024 MiB"),
        (r#"EVAL "return redis.call('SRANDMEMBER', 'set', -9000)" 0"#.into(), "would exceed 1024 MiB"),
        (format!(r#"EVAL "{effects_script}" 0"#), "effects would exceed 1024 MiB"),
        (format!(r#"EVAL "{big_table} return items" 0"#), "not enough memory"),
        (format!(r#"EVAL "{big_table} return cmsgpack.pack(items)" 0"#), "not enough memory"),
    ] {
        let server = prepare_with_shell_setup("ulimit -v 5242880", KVD).args(["--appendfsync", "no"]).start();
        let mut client = server.connect();
        client.set_timeout(TIMEOUT * 4);
        client.assert_reply(r#"EVAL "return redis.call('SADD', 'set', ('x'):rep(2^20))" 0"#, "1");
        let reply = render_reply(&client.call(&request));
        assert!(reply.starts_with('-') && reply.contains(expected), "{request}: {reply}");
        client.assert_reply("SCARD set", "1");
    }
}

#[test]
fn a_failed_allocation_below_a_limit_gives_an_error() {
    let server = prepare_with_shell_setup("ulimit -v 2621440", KVD).args(["--appendfsync", "no"]).start();
    server.connect().assert_transcript(
        r#"EVAL "return redis.call('SADD', 'set', ('x'):rep(2^20))" 0 => 1
           SRANDMEMBER set -9000 => -ERR the reply would exceed the memory that can be allocated
           EVAL "for _ = 1, 9000 do redis.call('SET', 'key', ('x'):rep(2^20)) end" 0 => -ERR the script's effects...
           EVAL "for _ = 1, 3000 do redis.call('RPUSH', 'list', 'key') end return 1" 0 => 1
           SORT list BY * ALPHA LIMIT 0 1 => ['key']"#,
    );
}

/// Fills a master that has one replica, until it refuses writes. Returns its key count.
fn measure_capacity(prepare_server: impl Fn() -> ServerBuilder, maxmemory: &str, value_len: usize) -> i64 {
    let master = prepare_server().args(["--maxmemory", maxmemory]).start();
    let replica = prepare_server().replica_of(&master).start();
    replica.wait_for_master_link();
    let mut client = master.connect();
    let value = "x".repeat(value_len);
    // Overwrites fill the replication backlog first.
    for _ in 0..1200 {
        client.call_pipeline(vec![format!("SET key:0 {value}"); 10]);
    }
    for batch_index in 0.. {
        let replies =
            client.call_pipeline((0..10).map(|index| format!("SET key:{batch_index}{index} {value}")));
        if replies.iter().all(|reply| render_reply(reply).starts_with("-OOM")) {
            break;
        }
    }
    client.call_int("DBSIZE")
}

#[test]
fn the_default_backlog_takes_no_capacity_from_maxmemory() {
    let key_count = measure_capacity(|| ServerBuilder::server(KVD), "10mb", 1000);
    assert!((8000..10_486).contains(&key_count), "{key_count} keys");
}

#[test]
#[ignore = "needs Redis"]
fn a_small_maxmemory_holds_as_many_keys_as_in_redis() {
    for (maxmemory, value_len) in [("10mb", 1000), ("16mb", 1000), ("16mb", 1024)] {
        let key_count = measure_capacity(|| ServerBuilder::server(KVD), maxmemory, value_len);
        let redis_key_count = measure_capacity(|| Peer::Redis.prepare_server(), maxmemory, value_len);
        println!("{maxmemory}, {value_len} bytes: kvd {key_count} keys, Redis {redis_key_count}");
        assert!(key_count >= redis_key_count);
    }
}
