use std::net::TcpListener;

use crate::*;

pub const REPLICATION_ID: &str = "0123456789012345678901234567890123456789";

/// Accepts a replica as its master would, up to its PSYNC. Returns the link and that request.
pub fn accept_replica(listener: &TcpListener) -> (Client, String) {
    let mut link = Client::new(listener.accept().unwrap().0.into());
    loop {
        match render_reply(&link.receive()) {
            request if request.starts_with("['PSYNC'") => return (link, request),
            _ => link.send_raw("+OK\r\n"),
        }
    }
}

pub fn create_snapshot(commands: &str) -> Vec<u8> {
    let server = start_kvd(&[]);
    server.connect().assert_transcript(&format!("{commands} => OK\nSAVE => OK"));
    std::fs::read(server.dir().join("dump.rdb")).unwrap()
}

pub fn start_mock_master(replica: &Server) -> TcpListener {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    replica
        .connect()
        .assert_reply(&format!("REPLICAOF 127.0.0.1 {}", listener.local_addr().unwrap().port()), "OK");
    listener
}

#[test]
fn interrupted_or_corrupt_full_sync_keeps_the_old_data() {
    let replica = start_kvd(&["--appendonly", "no"]);
    let snapshot = create_snapshot("DEBUG POPULATE 1000");
    replica.connect().assert_reply("SET old v", "OK");
    let listener = start_mock_master(&replica);
    let mut corrupt_snapshot = snapshot.clone();
    // A corrupt type byte would look like an unsupported type, which halts replication.
    corrupt_snapshot[snapshot.array_windows().rposition(|bytes| bytes == b"value:").unwrap()] ^= 1;
    let eof_header = format!("$EOF:{REPLICATION_ID}\r\n");
    let length_header = format!("\n\n${}\r\n", snapshot.len());
    for (header, payload) in [
        (&eof_header, &snapshot[..snapshot.len() / 2]),
        (&eof_header, &snapshot),
        (&length_header, &snapshot[..99]),
        (&length_header, &corrupt_snapshot),
    ] {
        let (mut link, _) = accept_replica(&listener);
        replica.connect().assert_reply("KEYS *", "['old']");
        link.send_raw([format!("\n+FULLRESYNC {REPLICATION_ID} 0\r\n{header}").as_bytes(), payload].concat());
    }
    let (mut link, request) = accept_replica(&listener);
    assert_eq!(request, "['PSYNC', '?', '-1']");
    replica.connect().assert_reply("KEYS *", "['old']");
    link.send_raw(
        [
            format!("+FULLRESYNC {REPLICATION_ID} 0\r\n{length_header}").as_bytes(),
            &snapshot,
            b"*2\r\n$4\r\nINCR\r\n$1\r\nn\r\n",
        ]
        .concat(),
    );
    replica.connect().wait_for_reply("MGET old n key:999", "[nil, '1', 'value:999']");
}

#[test]
fn promotion_cancels_a_stalled_full_sync() {
    let replica = start_kvd(&[]);
    replica.connect().assert_reply("SET old v", "OK");
    let (mut link, _) = accept_replica(&start_mock_master(&replica));
    link.send_raw(format!("+FULLRESYNC {REPLICATION_ID} 0\r\n$EOF:{REPLICATION_ID}\r\nREDIS0011"));
    replica.connect().wait_for_reply("ROLE", "['slave', ..., 'sync', -1]");
    replica.connect().assert_transcript("REPLICAOF NO ONE => OK\nAPPEND old ! => 2");
    link.wait_until_closed();
}

#[test]
fn partial_transaction_is_neither_applied_nor_counted() {
    let replica = start_kvd(&[]);
    let snapshot = create_snapshot("SET n 0");
    let listener = start_mock_master(&replica);
    let multi = "*1\r\n$5\r\nMULTI\r\n";
    let incr = "*2\r\n$4\r\nINCR\r\n$1\r\nn\r\n";
    let exec = "*1\r\n$4\r\nEXEC\r\n";
    let (mut link, _) = accept_replica(&listener);
    link.send_raw(
        [format!("+FULLRESYNC {REPLICATION_ID} 100\r\n${}\r\n", snapshot.len()).as_bytes(), &snapshot]
            .concat(),
    );
    link.send_raw([incr, multi, incr].concat());
    replica.connect().wait_for_reply("GET n", "'1'");
    drop(link);

    let (mut link, request) = accept_replica(&listener);
    assert_eq!(request, format!("['PSYNC', '{REPLICATION_ID}', '{}']", 101 + incr.len()));
    link.send_raw(["+CONTINUE\r\n", multi, incr, incr, exec].concat());
    replica.connect().wait_for_reply("GET n", "'3'");
    assert_eq!(
        replica.connect().get_info_int("slave_repl_offset") as usize,
        100 + 3 * incr.len() + multi.len() + exec.len()
    );
}

#[test]
fn suspended_replica_uses_bounded_memory() {
    let master =
        start_kvd(&["--repl-backlog-size", "64kb", "--client-output-buffer-limit", "replica 2mb 0 0"]);
    let mut replica = start_replica(&master);
    let mut client = master.connect();
    replica.signal(Signal::SIGSTOP);
    let write = format!("SET k {}", "v".repeat(50_000));
    wait_until("the replica is dropped", || {
        client.call_pipeline([&write; 20]);
        assert!(client.get_info_int("used_memory") < 10_000_000);
        client.get_info_int("connected_slaves") == 0
    });
    replica.signal(Signal::SIGCONT);
    wait_until_equal(&master, &replica);
}

#[test]
fn write_larger_than_the_buffer_limit_is_replicated() {
    let master =
        start_kvd(&["--repl-backlog-size", "64kb", "--client-output-buffer-limit", "replica 1mb 0 0"]);
    let replica = start_replica(&master);
    master.connect().call_args(&["SET", "k", &"v".repeat(8_000_000)]);
    wait_until_equal(&master, &replica);
    assert_eq!(get_sync_counts(&master), [1, 0]);
}

#[test]
fn master_and_replica_close_an_idle_link_after_repl_timeout() {
    let timeout_args = ["--repl-timeout", "2", "--repl-ping-replica-period", "1"];
    let mut master = start_kvd(&timeout_args);
    let mut replica = ServerBuilder::server(KVD).args(timeout_args).replica_of(&master).start();
    wait_until_equal(&master, &replica);
    master.signal(Signal::SIGSTOP);
    replica.wait_for_log("s (repl-timeout is 2 s)");
    master.signal(Signal::SIGCONT);
    wait_until_equal(&master, &replica);
    replica.signal(Signal::SIGSTOP);
    wait_until("the replica is dropped", || master.connect().get_info_int("connected_slaves") == 0);
}

#[test]
fn shutdown_waits_for_a_full_sync() {
    let master = start_kvd(&["--shutdown-timeout", "600", "--rdbcompression", "no"]);
    let mut link = master.connect();
    let mut client = master.connect();
    // More than the sockets between the two can hold, so the sync cannot end while nobody reads.
    client.assert_reply("DEBUG POPULATE 60 key 1000000", "OK");
    link.assert_reply("REPLCONF capa eof", "OK");
    link.send("PSYNC ? -1");
    wait_until("the sync has begun", || client.get_info_field("slave0").contains("send_bulk"));
    client.send("SHUTDOWN");
    master.connect().wait_for_reply("SHUTDOWN ABORT", "OK");
}

#[test]
fn shutdown_waits_for_the_replica() {
    let mut master = start_kvd(&["--shutdown-timeout", "600"]);
    let mut replica = start_replica(&master);
    let mut client = master.connect();
    replica.signal(Signal::SIGSTOP);
    client.assert_reply("SET k v", "OK");
    client.send("SHUTDOWN");
    master.connect().wait_for_reply("SHUTDOWN ABORT", "OK");
    client.assert_next_reply("-ERR Errors trying to SHUTDOWN...");
    client.assert_reply("SET k w", "OK");
    master.signal(Signal::SIGTERM);
    replica.signal(Signal::SIGCONT);
    assert!(master.wait().success());
    replica.connect().wait_for_reply("GET k", "'w'");
}

#[test]
fn memory_of_a_stalled_full_sync_does_not_count_towards_maxmemory() {
    let master = start_kvd(&["--maxmemory-policy", "allkeys-lru", "--rdbcompression", "no"]);
    let mut client = master.connect();
    let mut stalled_link = master.connect();
    client.assert_reply("DEBUG POPULATE 30000 old 1000", "OK");
    let maxmemory = client.get_info_int("used_memory");
    client.assert_reply(&format!("CONFIG SET maxmemory {maxmemory}"), "OK");
    stalled_link.assert_reply("REPLCONF capa eof", "OK");
    stalled_link.send("PSYNC ? -1");
    client.wait_for_reply("INFO replication", "'...send_bulk...'");
    let build_writes = |write_count| (0..write_count).map(|n| format!("SET new{n} {}", "v".repeat(1000)));
    client.call_pipeline(build_writes(3000));
    assert!((20_000..31_000).contains(&client.call_int("DBSIZE")));
    client.assert_reply("FLUSHALL", "OK");
    client.call_pipeline(build_writes(10_000));
    client.assert_reply("DBSIZE", "10000");
    drop(stalled_link);
    // Besides the backlog, only the AOF buffer and the older part of one chunk remain.
    wait_until("the snapshot's memory is freed", || {
        client.get_info_int("mem_not_counted_for_evict") - client.get_info_int("mem_replication_backlog")
            < 2_000_000
    });
}

#[test]
fn output_buffer_limit_does_not_apply_to_the_master_link() {
    let master = start_kvd(&[]);
    let replica = start_replica(&master);
    replica.connect().assert_reply("CONFIG SET client-output-buffer-limit 'normal 1kb 0 0'", "OK");
    let mut client = master.connect();
    client.call_args(&["SET", "k", &"v".repeat(100_000)]);
    client.call("SET k v GET");
    wait_until_equal(&master, &replica);
    assert_eq!(get_sync_counts(&master), [1, 0]);
}
