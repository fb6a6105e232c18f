//! `maxmemory` and its eviction policies.

use crate::common::*;

const VALUE_BYTES: usize = 1000;

/// Starts a server whose `maxmemory` fits about 2,000 values.
fn start_server_with_maxmemory(policy: &str) -> (Server, Client) {
    let server = start_kvd(&["--maxmemory-policy", policy]);
    let mut client = server.connect();
    // Let the AOF buffers grow to their working size first.
    write_keys(&mut client, "warmup", 1500, "");
    client.assert_reply("FLUSHALL", "OK");
    let maxmemory = client.get_info_int("used_memory") + 2_500_000;
    client.assert_reply(&format!("CONFIG SET maxmemory {maxmemory}"), "OK");
    (server, client)
}

fn write_keys(client: &mut Client, prefix: &str, key_count: usize, options: &str) {
    let value = "v".repeat(VALUE_BYTES);
    client.call_pipeline((0..key_count).map(|n| format!("SET {prefix}{n} {value} {options}")));
}

fn count_keys(client: &mut Client, prefix: &str) -> usize {
    client.call(&format!("KEYS {prefix}*")).as_list().unwrap().len()
}

#[test]
fn noeviction_rejects_writes_and_allows_deletes() {
    let (_server, mut client) = start_server_with_maxmemory("noeviction");
    write_keys(&mut client, "k", 4000, "");
    assert!((1500..2600).contains(&count_keys(&mut client, "k")));
    client.assert_transcript(
        "CONFIG SET maxmemory 1 => OK\nSET k v => -OOM ...\nSTRLEN k0 => 1000\nDEL k0 => 1",
    );
    assert_eq!(client.get_info_int("evicted_keys"), 0);
}

#[test]
fn every_policy_enforces_maxmemory_and_volatile_policies_keep_persistent_keys() {
    for policy in [
        "allkeys-lru",
        "allkeys-lfu",
        "allkeys-lrm",
        "allkeys-random",
        "volatile-lru",
        "volatile-lfu",
        "volatile-lrm",
        "volatile-random",
        "volatile-ttl",
    ] {
        let (_server, mut client) = start_server_with_maxmemory(policy);
        write_keys(&mut client, "persistent", 500, "");
        write_keys(&mut client, "volatile", 6000, "EX 9999");
        assert!(client.get_info_int("used_memory") < client.get_info_int("maxmemory") + 200_000, "{policy}");
        assert_eq!(client.get_info_int("evicted_keys") + client.call_int("DBSIZE"), 6500, "{policy}");
        assert_eq!(count_keys(&mut client, "persistent") == 500, policy.starts_with("volatile"), "{policy}");
    }
}

#[test]
fn policies_evict_cold_keys_first() {
    for (policy, hot_key_options) in [("allkeys-lfu", ""), ("allkeys-lru", ""), ("volatile-ttl", "EX 99999")]
    {
        let (_server, mut client) = start_server_with_maxmemory(policy);
        write_keys(&mut client, "old", 1500, "EX 999");
        write_keys(&mut client, "hot", 300, hot_key_options);
        if policy == "allkeys-lru" {
            wait_until("the keys have been idle for 1 s", || client.call_int("OBJECT IDLETIME hot299") >= 1);
        }
        client.call_pipeline((0..300).map(|n| format!("STRLEN hot{n}")));
        write_keys(&mut client, "new", 1200, "EX 9999");
        assert!(client.get_info_int("evicted_keys") > 400, "{policy}");
        assert!(count_keys(&mut client, "hot") >= 285, "{policy}");
    }
}

#[test]
fn lrm_policy_evicts_keys_that_were_only_read() {
    let (_server, mut client) = start_server_with_maxmemory("allkeys-lrm");
    write_keys(&mut client, "modified", 300, "");
    write_keys(&mut client, "read", 1500, "");
    wait_until("the keys have been idle for 1 s", || client.call_int("OBJECT IDLETIME read1499") >= 1);
    client.call_pipeline((0..300).map(|n| format!("SETRANGE modified{n} 0 x")));
    client.call_pipeline((0..1500).map(|n| format!("STRLEN read{n}")));
    assert!(client.call_int("OBJECT IDLETIME read1499") >= 1);
    write_keys(&mut client, "new", 1200, "");
    assert!(client.get_info_int("evicted_keys") > 400);
    assert!(count_keys(&mut client, "modified") >= 285);
}
