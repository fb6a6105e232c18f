//! Snapshots while replicas stall and writers do not pause.

use std::fs;

use crate::*;

const NO_COMPRESSION_ARGS: [&str; 2] = ["--rdbcompression", "no"];

/// Asks for a full sync and reads none of it. The data must be more than the sockets hold.
fn start_stalled_sync(master: &Server, supports_eof_marker: bool) -> Client {
    let mut link = master.connect();
    if supports_eof_marker {
        link.assert_reply("REPLCONF capa eof", "OK");
    }
    link.send("PSYNC ? -1");
    while !link.receive_line().starts_with("+FULLRESYNC") {}
    link
}

/// Reads the rest of a full sync, and starts a server from it.
fn finish_sync(mut link: Client) -> Server {
    let header = std::iter::repeat_with(|| link.receive_line()).find(|line| !line.is_empty()).unwrap();
    let snapshot = match header.strip_prefix("$EOF:") {
        None => link.receive_raw(header[1..].parse().unwrap()),
        Some(marker) => link.receive_until(marker.as_bytes()),
    };
    ServerBuilder::server(KVD).file("dump.rdb", snapshot).start()
}

/// Starts a server whose snapshots must wait for a replica, since it has no directory for a spool file.
fn start_master_without_disk() -> Server {
    let dir = tempfile::tempdir().unwrap();
    ServerBuilder::server(KVD)
        .args(NO_COMPRESSION_ARGS)
        .args(["--appendonly", "no"])
        .args(["--dir".as_ref(), dir.path()])
        .start()
}

#[test]
fn stalled_replica_blocks_no_other_snapshot_and_completes_its_sync() {
    for supports_eof_marker in [true, false] {
        let master = start_kvd(&[&NO_COMPRESSION_ARGS[..], &["--repl-timeout", "600"]].concat());
        let mut client = master.connect();
        client.assert_reply("DEBUG POPULATE 3000 key 10000", "OK");
        let digest = client.call_text("DEBUG DIGEST");
        let link = start_stalled_sync(&master, supports_eof_marker);
        client.assert_transcript("FLUSHALL => OK\nSET later v => OK\nSAVE => OK");
        start_replica(&master);
        assert_eq!(finish_sync(link).connect().call_text("DEBUG DIGEST"), digest);
    }
}

#[test]
fn writers_are_throttled_but_not_blocked_while_a_snapshot_stalls() {
    let master = start_master_without_disk();
    let mut client = master.connect();
    client.assert_reply("DEBUG POPULATE 4000 key 10000", "OK");
    let digest = client.call_text("DEBUG DIGEST");
    let link = start_stalled_sync(&master, true);
    master.wait_for_log("must wait for a slow replica");
    let mut overwrite = |keys: std::ops::Range<usize>| {
        let replies = client.call_pipeline(keys.map(|key| format!("SET key:{key} new")));
        assert!(replies.iter().all(|reply| render_reply(reply) == "OK"));
    };
    overwrite(0..2000);
    master.wait_for_log("throttling writes");
    (2000..2010).for_each(|key| overwrite(key..key + 1));
    assert_eq!(finish_sync(link).connect().call_text("DEBUG DIGEST"), digest);
}

#[test]
fn write_during_a_snapshot_copies_only_part_of_a_large_value() {
    let master = start_master_without_disk();
    let mut client = master.connect();
    client.assert_reply("SETRANGE string 40000000 end", "40000003");
    client.assert_reply("COPY string copy", "1");
    client.assert_reply("SETBIT copy 0 1", "0");
    for batch_index in 0..20 {
        let build_args = |format_arg: fn(usize) -> String| {
            String::from_iter((0..1000).map(|n| format_arg(batch_index * 1000 + n)))
        };
        client.call_int(&format!("HSET hash{}", build_args(|n| format!(" f{n} {n:0100}"))));
        client.call_int(&format!("SADD set{}", build_args(|n| format!(" {n:080}"))));
        client.call_int(&format!("ZADD zset{}", build_args(|n| format!(" {n} {n:080}"))));
    }
    // The snapshot visits databases in order, so it stalls in database 0, before the large values.
    client.assert_transcript("SWAPDB 0 1 => OK\nDEBUG POPULATE 3000 key 10000 => OK\nSELECT 1 => OK");
    let digest = client.call_text("DEBUG DIGEST");
    let link = start_stalled_sync(&master, true);
    master.wait_for_log("must wait for a slow replica");
    let memory_before = client.get_info_int("used_memory");
    client.assert_transcript(
        "SETBIT string 77 1 => 0\nSETRANGE copy 9000000 x => 40000003\nAPPEND string ! => 40000004",
    );
    client.assert_reply("BITFIELD string SET u16 8188 999", "[0]");
    for n in (0..20_000).step_by(500) {
        client.assert_transcript(&format!(
            "HSET hash f{n} new => 0\nSREM set {n:080} => 1\nZADD zset -1 {n:080} => 0"
        ));
    }
    let extra_bytes = client.get_info_int("used_memory") - memory_before;
    assert!(extra_bytes < 1_000_000, "{extra_bytes} bytes more");
    client.assert_reply("DEL copy hash", "2");
    assert_eq!(finish_sync(link).connect().call_text("DEBUG DIGEST"), digest);
}

/// In KiB, as the kernel counts it.
fn read_memory_kib(server: &Server, name: &str) -> u64 {
    let status = fs::read_to_string(format!("/proc/{}/status", server.pid())).unwrap();
    status.lines().find_map(|line| line.strip_circumfix(name, "kB")).unwrap().trim().parse().unwrap()
}

#[test]
fn save_rewrite_and_full_sync_use_bounded_memory_under_overwrites() {
    const KEY_COUNT: usize = 15_000;
    let master = start_kvd(
        &[
            &NO_COMPRESSION_ARGS[..],
            &["--appendonly", "no", "--client-output-buffer-limit", "replica 8mb 0 0"],
        ]
        .concat(),
    );
    let mut client = master.connect();
    client.assert_reply(&format!("DEBUG POPULATE {KEY_COUNT} key 10000"), "OK");
    let max_kib = read_memory_kib(&master, "VmRSS:") * 100 / 70;
    let build_overwrites = |iteration| {
        Vec::from_iter(
            (0..20).map(|n| format!("SETRANGE key:{} 0 {iteration}", (iteration * 20 + n) % KEY_COUNT)),
        )
    };
    let replica = run_during_writes(&master, build_overwrites, || {
        client.assert_reply("BGSAVE", "Background saving started");
        wait_until("the save ends", || client.get_info_field("rdb_bgsave_in_progress") == "0");
        assert_eq!(client.get_info_field("rdb_last_bgsave_status"), "ok");
        let is_idle = |client: &mut Client| {
            ["aof_rewrite_in_progress", "aof_rewrite_scheduled"]
                .iter()
                .all(|field| client.get_info_field(field) == "0")
        };
        client.assert_reply("CONFIG SET appendonly yes", "OK");
        wait_until("the rewrite ends", || is_idle(&mut client));
        assert_eq!(client.get_info_field("aof_last_bgrewrite_status"), "ok");
        let replica = ServerBuilder::server(KVD).replica_of(&master).start();
        replica.wait_for_master_link();
        replica
    });
    let peak_kib = read_memory_kib(&master, "VmHWM:");
    assert!(peak_kib < max_kib, "{peak_kib} KiB of {max_kib}");
    assert_eq!(get_sync_counts(&master), [1, 0]);
    let offset = client.get_info_int("master_repl_offset");
    wait_until("the replica has caught up", || replica.connect().get_info_int("slave_repl_offset") >= offset);
    let digest_request = "DEBUG DIGEST-VALUE key:0 key:19 key:777 key:14999";
    assert_eq!(client.call(digest_request), replica.connect().call(digest_request));
}
