//! Full syncs that do not fit in memory beside the replica's old data.

use std::fs;
use std::net::TcpListener;
use std::path::PathBuf;

use crate::faults::{REPLICATION_ID, accept_replica, create_snapshot, start_mock_master};
use crate::*;

const DROP_MESSAGE: &str = "so the old data is dropped";
const LOADING_ERROR: &str = "-LOADING...";
const AOF_ARGS: [&str; 4] = ["--appendonly", "yes", "--save", ""];
const SNAPSHOT_ARGS: [&str; 4] = ["--appendonly", "no", "--save", "3600 1"];
const NO_PERSISTENCE_ARGS: [&str; 4] = ["--appendonly", "no", "--save", ""];

/// A replica with 10 MB of old data, and a mock master with 10 MB of new data.
struct MockSync {
    replica: Server,
    old_digest: String,
    listener: TcpListener,
    snapshot: Vec<u8>,
}

impl MockSync {
    fn start(args: &[&str], maxmemory: &str) -> Self {
        let replica = start_kvd(args);
        let mut client = replica.connect();
        client.assert_reply("DEBUG POPULATE 10000 old 1000", "OK");
        client.assert_reply(&format!("CONFIG SET maxmemory {maxmemory}"), "OK");
        let old_digest = client.call_text("DEBUG DIGEST");
        let snapshot = create_snapshot("CONFIG SET rdbcompression no => OK\nDEBUG POPULATE 10000 new 1000");
        let listener = start_mock_master(&replica);
        Self { replica, old_digest, listener, snapshot }
    }

    /// Sends all of the snapshot but its end marker. Returns the link and the replica's PSYNC.
    fn send_incomplete_snapshot(&self) -> (Client, String) {
        let (mut link, request) = accept_replica(&self.listener);
        link.send_raw(format!("+FULLRESYNC {REPLICATION_ID} 0\r\n$EOF:{REPLICATION_ID}\r\n"));
        link.send_raw(&self.snapshot);
        (link, request)
    }

    fn wait_until_dropped(&self) {
        let mut client = self.replica.connect();
        wait_until("the old data is dropped", || {
            client.get_info_int("loading") == 1 && client.get_info_fields("keyspace").is_empty()
        });
    }

    fn complete_sync(&self, link: &mut Client) {
        link.send_raw(REPLICATION_ID);
        self.replica.wait_for_master_link();
        self.replica.connect().assert_transcript("DBSIZE => 10000\nEXISTS old:0 new:0 new:9999 => 2");
    }

    fn assert_has_old_data(&self) {
        let mut client = self.replica.connect();
        client.wait_for_reply("DBSIZE", "10000");
        assert_eq!(client.call_text("DEBUG DIGEST"), self.old_digest);
    }
}

#[test]
fn old_data_is_served_during_a_full_sync_that_fits() {
    let sync = MockSync::start(&AOF_ARGS, "40mb");
    let (mut link, _) = sync.send_incomplete_snapshot();
    wait_until("the new data is loaded", || sync.replica.connect().get_info_int("used_memory") > 20_000_000);
    sync.assert_has_old_data();
    sync.complete_sync(&mut link);
    assert!(!sync.replica.read_log().contains(DROP_MESSAGE));
}

#[test]
fn dropped_data_is_never_served_as_empty_and_is_reloaded_if_the_master_fails() {
    for args in [AOF_ARGS, SNAPSHOT_ARGS, NO_PERSISTENCE_ARGS] {
        let sync = MockSync::start(&args, "17mb");
        let mut client = sync.replica.connect();
        client.assert_transcript("MULTI => OK\nGET old:0 => QUEUED");
        let (link, first_request) = sync.send_incomplete_snapshot();
        sync.wait_until_dropped();
        client.assert_reply("EXEC", "-EXECABORT...LOADING...");
        for command in
            ["GET old:0", "DBSIZE", "SAVE", "BGSAVE", "BGREWRITEAOF", "REPLICAOF NO ONE", "PSYNC ? -1"]
        {
            client.assert_reply(command, LOADING_ERROR);
        }
        assert_eq!(client.get_info_int("slave_priority"), 0);

        drop(link);
        sync.assert_has_old_data();
        assert_eq!(client.get_info_int("slave_priority"), 100);
        let (mut link, second_request) = sync.send_incomplete_snapshot();
        assert_eq!(second_request, first_request);
        sync.wait_until_dropped();
        sync.complete_sync(&mut link);
    }
}

#[test]
fn cache_above_maxmemory_evicts_nothing_when_it_reloads_or_syncs() {
    for args in [AOF_ARGS, NO_PERSISTENCE_ARGS] {
        let sync = MockSync::start(&args, "0");
        let mut client = sync.replica.connect();
        client.assert_reply("CONFIG SET maxmemory-policy allkeys-lru maxmemory 5mb", "OK");
        let (link, _) = sync.send_incomplete_snapshot();
        sync.wait_until_dropped();
        drop(link);
        sync.assert_has_old_data();
        let (mut link, _) = sync.send_incomplete_snapshot();
        sync.wait_until_dropped();
        sync.complete_sync(&mut link);
        assert_eq!(client.get_info_int("evicted_keys"), 0);
    }
}

#[test]
fn replica_that_stops_with_dropped_data_restarts_with_the_old_data() {
    for (args, signal) in
        [(AOF_ARGS, Signal::SIGKILL), (AOF_ARGS, Signal::SIGTERM), (SNAPSHOT_ARGS, Signal::SIGTERM)]
    {
        let mut sync = MockSync::start(&args, "17mb");
        let _link = sync.send_incomplete_snapshot();
        sync.wait_until_dropped();
        // These settings would each start a save, and the first would then remove the AOF.
        sync.replica.connect().assert_reply("CONFIG SET appendonly no save '1 0'", "OK");
        sync.replica.signal(signal);
        assert_eq!(sync.replica.wait().success(), signal == Signal::SIGTERM);
        sync.replica.restart();
        sync.assert_has_old_data();
    }
}

#[test]
fn replica_without_a_copy_serves_nothing_until_a_full_sync_completes() {
    let data_directory = tempfile::tempdir().unwrap();
    let dir_args = ["--dir", data_directory.path().to_str().unwrap()];
    let sync = MockSync::start(&[&NO_PERSISTENCE_ARGS[..], &dir_args].concat(), "17mb");
    fs::remove_dir_all(&data_directory).unwrap();
    let (link, _) = sync.send_incomplete_snapshot();
    sync.wait_until_dropped();
    fs::create_dir(&data_directory).unwrap();
    drop(link);

    let (mut link, request) = sync.send_incomplete_snapshot();
    assert_eq!(request, "['PSYNC', '?', '-1']");
    let mut client = sync.replica.connect();
    assert_eq!(client.get_info_int("slave_priority"), 0);
    assert!(client.get_info_field("replication_halted").contains("dropped without a copy"));
    client.assert_transcript(
        "SAVE => -ERR no snapshot is taken...
         BGSAVE => -ERR no snapshot is taken...
         REPLICAOF NO ONE => -ERR REPLICAOF NO ONE is refused...
         GET old:0 => -MASTERDOWN...",
    );
    assert!(!data_directory.path().join("dump.rdb").exists());
    sync.complete_sync(&mut link);
    sync.replica.connect().assert_reply("SAVE", "OK");
}

#[test]
fn truncated_aof_is_not_taken_for_the_dropped_data() {
    let sync = MockSync::start(&AOF_ARGS, "17mb");
    let incremental_path = sync.replica.dir().join("appendonlydir/appendonly.aof.1.incr.aof");
    let (link, _) = sync.send_incomplete_snapshot();
    sync.wait_until_dropped();
    let file = fs::File::options().write(true).open(incremental_path).unwrap();
    file.set_len(file.metadata().unwrap().len() / 2).unwrap();
    drop(link);
    assert_eq!(accept_replica(&sync.listener).1, "['PSYNC', '?', '-1']");
    sync.replica.connect().assert_reply("GET old:0", "-MASTERDOWN...");
}

fn read_status_megabytes(server: &Server, field: &str) -> u64 {
    let status = fs::read_to_string(format!("/proc/{}/status", server.pid())).unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix(field)).unwrap();
    line.trim_end_matches("kB").trim().parse::<u64>().unwrap() / 1000
}

/// Replaces 50 MB of small values by `new_values`: a count and a size. The two come from different allocators,
/// so the new data cannot reuse pages that were not returned to the kernel. Returns the peak growth of the
/// replica's resident memory, in MB.
fn replace_old_data(master: &Server, replica: &Server, (count, size): (usize, usize)) -> u64 {
    replica.connect().assert_reply("CONFIG SET rdbcompression no", "OK");
    // In steps, because each command's part of the AOF is buffered.
    for step in 1..=10 {
        replica.connect().assert_reply(&format!("DEBUG POPULATE {} old 2000", step * 2500), "OK");
    }
    master.connect().assert_reply(&format!("DEBUG POPULATE {count} new {size}"), "OK");
    let initial_megabytes = read_status_megabytes(replica, "VmRSS:");
    send_replicaof(replica, master);
    replica.wait_for_log(DROP_MESSAGE);
    replica.wait_for_master_link();
    replica.connect().assert_transcript(&format!("DBSIZE => {count}\nSTRLEN new:{} => {size}", count - 1));
    assert_eq!(get_sync_counts(master), [1, 0]);
    read_status_megabytes(replica, "VmHWM:") - initial_megabytes
}

fn assert_sync_does_not_double_memory(master: &Server, new_values: (usize, usize)) {
    let replica = start_kvd(&[&NO_PERSISTENCE_ARGS[..], &["--maxmemory", "60mb"]].concat());
    let growth_megabytes = replace_old_data(master, &replica, new_values);
    assert!(growth_megabytes < 30, "the replica's resident memory grew by {growth_megabytes} MB");
}

#[test]
fn full_sync_under_maxmemory_does_not_double_resident_memory() {
    // The second data set has a value that decompresses to more than the headroom.
    for (new_values, is_compressed) in [((2500, 20_000), "no"), ((1, 25_000_000), "yes")] {
        let master = start_kvd(&["--appendonly", "no", "--rdbcompression", is_compressed]);
        assert_sync_does_not_double_memory(&master, new_values);
    }
}

#[test]
#[ignore = "needs Redis and Valkey"]
fn full_sync_from_redis_and_valkey_does_not_double_resident_memory() {
    for (peer, is_diskless) in Peer::ALL.into_iter().zip(["yes", "no"]) {
        let args = ["--repl-diskless-sync", is_diskless, "--repl-diskless-sync-delay", "0"];
        assert_sync_does_not_double_memory(&peer.prepare_server().args(args).start(), (2500, 20_000));
    }
}

#[test]
fn replica_of_a_replica_that_drops_its_data_gets_the_new_data() {
    let master = start_kvd(&[]);
    master.connect().assert_reply("DEBUG POPULATE 10000 new 1000", "OK");
    let mut replica = start_kvd(&["--maxmemory", "17mb"]);
    replica.connect().assert_reply("DEBUG POPULATE 10000 old 1000", "OK");
    let chained_replica = start_replica(&replica);
    send_replicaof(&replica, &master);
    replica.wait_for_log(DROP_MESSAGE);
    replica.wait_for_master_link();
    master.connect().assert_transcript("SET last v => OK\nWAITAOF 0 1 0 => [..., 1]");
    wait_until_equal(&master, &chained_replica);
    replica.kill();
    replica.restart();
    assert_eq!(master.connect().call_text("DEBUG DIGEST"), replica.connect().call_text("DEBUG DIGEST"));
}

/// A child of the cgroup in `KVD_MEMORY_CGROUP`. Drop it after its processes.
struct Cgroup(PathBuf);

impl Cgroup {
    fn create(limit: &str) -> Self {
        let parent =
            std::env::var_os("KVD_MEMORY_CGROUP").expect("KVD_MEMORY_CGROUP is not set (.ci/run sets it)");
        let path = PathBuf::from(parent).join(format!("kvd-test-{}", std::process::id()));
        fs::create_dir(&path).expect("cannot create a cgroup in KVD_MEMORY_CGROUP");
        let cgroup = Self(path);
        let mut limit_paths =
            ["memory.max", "memory.limit_in_bytes"].map(|name| cgroup.0.join(name)).into_iter();
        let limit_path = limit_paths.find(|path| path.exists()).expect("the cgroup has no memory controller");
        fs::write(limit_path, limit).expect("cannot set the cgroup's memory limit");
        cgroup
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        let _ = fs::remove_dir(&self.0);
    }
}

#[test]
#[ignore = "needs a writable memory cgroup in KVD_MEMORY_CGROUP"]
fn full_sync_stays_within_a_cgroup_limit() {
    let cgroup = Cgroup::create("100M");
    for args in [AOF_ARGS, NO_PERSISTENCE_ARGS] {
        let master = start_kvd(&["--appendonly", "no", "--rdbcompression", "no"]);
        let replica = start_kvd(&args);
        fs::write(cgroup.0.join("cgroup.procs"), replica.pid().to_string()).unwrap();
        replace_old_data(&master, &replica, (2500, 20_000));
        replica.wait_for_log(&format!("the memory limit of the cgroup {}", cgroup.0.display()));
    }
}
