//! Memory use and defragmentation.

use crate::common::*;

const KEY_COUNT: usize = 20_000;
const TOLERANCE_BYTES: i64 = 1 << 20;

fn start_server(args: &[&str]) -> (Server, Client) {
    let server =
        start_kvd(&[&["--appendonly", "no", "--active-defrag-ignore-bytes", "100kb"], args].concat());
    let client = server.connect();
    (server, client)
}

/// Runs `add_command` for `KEY_COUNT` numbers and `remove_command` for 90% of them. `#` is replaced by the
/// number and `@` by 1,000 bytes.
fn fragment_memory(client: &mut Client, add_command: &str, remove_command: &str) {
    let value = "v".repeat(1000);
    let expand_template = |command: &str, n: usize| command.replace('#', &n.to_string()).replace('@', &value);
    client.call_pipeline((0..KEY_COUNT).map(|n| expand_template(add_command, n)));
    client.call_pipeline((0..KEY_COUNT).filter(|n| n % 10 != 0).map(|n| expand_template(remove_command, n)));
}

fn wait_until_compact(client: &mut Client) {
    wait_until("allocator_frag_bytes drops", || {
        client.get_info_int("allocator_frag_bytes") < TOLERANCE_BYTES
    });
}

/// Fragments more than `min_fragmented_bytes`, and checks that defragmentation frees them and keeps the data.
fn assert_defragmentation(args: &[&str], add_command: &str, remove_command: &str, min_fragmented_bytes: i64) {
    let (_server, mut client) = start_server(&[&["--activedefrag", "no"], args].concat());
    fragment_memory(&mut client, add_command, remove_command);
    let digest = client.call("DEBUG DIGEST");
    assert!(client.get_info_int("allocator_frag_bytes") > min_fragmented_bytes, "{add_command}");
    client.assert_reply("CONFIG SET activedefrag yes", "OK");
    wait_until_compact(&mut client);
    assert_eq!(client.call("DEBUG DIGEST"), digest, "{add_command}");
}

#[test]
fn defragmentation_reclaims_memory_after_scattered_deletions() {
    let (_server, mut client) = start_server(&["--activedefrag", "no"]);
    fragment_memory(&mut client, "SET k# #@ EX 9999", "DEL k#");
    let digest = client.call("DEBUG DIGEST");
    let rss_before = client.get_info_int("used_memory_rss");
    assert!(client.get_info_int("allocator_frag_bytes") > 16_000_000);
    assert_eq!(client.get_info_int("active_defrag_hits"), 0);

    client.assert_reply("CONFIG SET activedefrag yes", "OK");
    wait_until_compact(&mut client);
    wait_until("used_memory_rss drops", || client.get_info_int("used_memory_rss") < rss_before - 12_000_000);
    assert!(client.get_info_int("active_defrag_hits") > 1000);
    assert_eq!(client.call("DEBUG DIGEST"), digest);
    assert!(client.call_int("TTL k10") > 9000);
}

#[test]
fn defragmentation_moves_the_elements_of_large_collections() {
    let member_prefix = "m".repeat(80);
    for (add_command, remove_command) in [
        ("HSET c # @", "HDEL c #"),
        ("ZADD c 0 #@", "ZREM c #@"),
        ("SADD c #@", "SREM c #@"),
        (
            &format!(
                "SADD c# {member_prefix}a {member_prefix}b {member_prefix}c {member_prefix}d {member_prefix}e"
            ),
            "DEL c#",
        ),
    ] {
        assert_defragmentation(&[], add_command, remove_command, 2 * TOLERANCE_BYTES);
    }
}

#[test]
fn defragmentation_moves_the_nodes_of_streams_lists_and_trees() {
    let add_members = format!("ZADD c# {}", Vec::from_iter((0..20).map(|n| format!("{n} {n}"))).join(" "));
    for (add_command, remove_command, args) in [
        ("XADD c #-1 field @", "XDEL c #-1", ["--stream-node-max-entries", "1"]),
        ("RPUSH c# @ a", "DEL c#", ["--list-max-listpack-size", "1"]),
        (&add_members, "DEL c#", ["--zset-max-listpack-entries", "0"]),
    ] {
        assert_defragmentation(&args, add_command, remove_command, 10 * TOLERANCE_BYTES);
    }
}

#[test]
fn hashes_share_their_field_names_also_after_a_reload() {
    let (_server, mut client) = start_server(&["--enable-debug-command", "yes"]);
    let [first_name, last_name] = ["a", "b"].map(|letter| letter.repeat(60));
    client.call_pipeline((0..1000).map(|n| format!("HSET k{n} {first_name} {n} {last_name} x")));
    for _ in 0..2 {
        assert!(client.call_int("MEMORY USAGE k999") < 60);
        client.assert_transcript(&format!(
            "HGET k999 {first_name} => '999'\nHLEN k999 => 2\nDEBUG RELOAD => OK"
        ));
    }
}

#[test]
fn defragmentation_does_not_copy_shared_values() {
    let (_server, mut client) = start_server(&["--activedefrag", "no"]);
    fragment_memory(&mut client, "HSET c # @", "HDEL c #");
    client.assert_transcript("COPY c copy => 1\nCOPY c edited => 1\nHSET edited one more => 1");
    let digest = client.call("DEBUG DIGEST");
    let used_memory_before = client.get_info_int("used_memory");
    client.assert_reply("CONFIG SET activedefrag yes", "OK");
    wait_until("a defragmentation pass has finished", || {
        client.get_info_int("active_defrag_misses") > 0 && client.get_info_int("active_defrag_running") == 0
    });
    assert!(client.get_info_int("used_memory") < used_memory_before + TOLERANCE_BYTES / 2);
    assert_eq!(client.call("DEBUG DIGEST"), digest);
}

#[test]
fn small_key_takes_under_56_bytes() {
    let (_server, mut client) = start_server(&[]);
    let mut add_keys = |keys: std::ops::Range<usize>| {
        client.call_pipeline(keys.map(|n| format!("SET key:{n:010} abcdefghijklmnopqrstuvwx")));
        client.get_info_int("used_memory")
    };
    // Both key counts are just above a table split.
    let used_memory_before = add_keys(0..34_000);
    let used_memory_after = add_keys(34_000..136_000);
    assert!(
        used_memory_after - used_memory_before < 56 * 102_000,
        "{} bytes each",
        (used_memory_after - used_memory_before) / 102_000
    );
}

#[test]
fn asynchronously_freed_memory_returns_to_the_os() {
    let (_server, mut client) = start_server(&[]);
    let used_memory_before = client.get_info_int("used_memory");
    client.assert_reply("DEBUG POPULATE 30000 key 1000", "OK");
    let rss_before = client.get_info_int("used_memory_rss");
    client.assert_reply("FLUSHALL ASYNC", "OK");
    wait_until("used_memory_rss drops", || client.get_info_int("used_memory_rss") < rss_before - 20_000_000);
    wait_until("used_memory drops", || {
        client.get_info_int("used_memory") < used_memory_before + TOLERANCE_BYTES
    });
}
