use crate::*;

#[test]
fn a_full_sync_under_load_counts_every_write_once() {
    let master = start_kvd(&[]);
    master.connect().assert_reply("DEBUG POPULATE 50000", "OK");
    let build_batch = |iteration: usize| {
        let get_key_index = |n: usize| (iteration * 100 + n) * 7919 % 60_000;
        let writes =
            (0..100).map(|n| format!("{} key:{} x", ["APPEND", "APPEND", "DEL"][n % 3], get_key_index(n)));
        [format!("SELECT {}", iteration % 2)].into_iter().chain(writes).collect()
    };
    let replicas = run_during_writes(&master, build_batch, || {
        let replicas = [(); 2].map(|()| ServerBuilder::server(KVD).replica_of(&master).start());
        master.connect().wait_for_reply("WAIT 2 100", "2");
        replicas
    });
    replicas.iter().for_each(|replica| wait_until_equal(&master, replica));
    assert_eq!(get_sync_counts(&master), [2, 0]);
}

#[test]
fn a_broken_link_resumes_from_the_backlog_in_the_same_database() {
    let master = start_kvd(&[]);
    let replica = start_replica(&master);
    let mut client = master.connect();
    client.assert_transcript(
        "SELECT 5 => OK\nINCR n => 1\nWAIT 1 0 => 1\nCLIENT KILL TYPE replica => 1\nINCR n => 2",
    );
    wait_until_equal(&master, &replica);
    assert_eq!(get_sync_counts(&master), [1, 1]);
}

#[test]
fn replica_behind_the_backlog_needs_a_full_sync() {
    let master = start_kvd(&["--repl-backlog-size", "16kb", "--appendonly", "no"]);
    let mut replica = start_replica(&master);
    replica.signal(Signal::SIGSTOP);
    master.connect().assert_reply("CLIENT KILL TYPE replica", "1");
    master.connect().call_pipeline((0..1000).map(|n| format!("SET k{n} {n:01000}")));
    replica.signal(Signal::SIGCONT);
    wait_until_equal(&master, &replica);
    assert_eq!(get_sync_counts(&master), [2, 0]);
    master.wait_for_log("it sent no offset to resume from");
    master.wait_for_log("is before the backlog's start");
}

#[test]
fn a_restarted_replica_resumes_from_its_snapshot() {
    let master = start_kvd(&[]);
    let mut replica = start_replica(&master);
    let mut client = master.connect();
    client.assert_transcript("SELECT 5 => OK\nINCR n => 1\nWAIT 1 0 => 1");
    replica.connect().assert_reply("SAVE", "OK");
    client.assert_reply("INCR n", "2");
    replica.restart();
    wait_until_equal(&master, &replica);
    assert_eq!(get_sync_counts(&master), [1, 1]);
}

#[test]
fn chained_replica_receives_the_master_stream_unchanged() {
    let master = start_kvd(&[]);
    let intermediate = start_replica(&master);
    let mut client = master.connect();
    client.assert_transcript("SELECT 7 => OK\nSET a 1 => OK\nWAIT 1 0 => 1");
    let chained_replica = start_replica(&intermediate);
    let mut subscriber = chained_replica.connect();
    subscriber.call("SUBSCRIBE news");
    client.assert_transcript("SET b 2 EX 1000 => OK\nPUBLISH news hello => 0");
    subscriber.assert_next_reply("['message', 'news', 'hello']");
    wait_until_equal(&master, &chained_replica);
}

#[test]
fn replicated_commands_do_not_depend_on_the_clock() {
    let master = start_kvd(&["--lossless-failover", "no"]);
    let mut link = master.connect();
    let mut client = master.connect();
    client.assert_reply("CONFIG SET repl-ping-replica-period 9999", "OK");
    link.send("SYNC");
    let length = std::iter::repeat_with(|| link.receive_line()).find(|line| !line.is_empty()).unwrap();
    assert!(link.receive_raw(length[1..].parse().unwrap()).starts_with(b"REDIS0011"));
    client.call_pipeline([
        "SET a 1 EX 100",
        "GET a",
        "DEL missing",
        "EXPIRE a -1",
        "MULTI",
        "INCR b",
        "INCR c",
        "EXEC",
        "PSETEX d 1 v",
    ]);
    for command in [
        "'SELECT', '0'",
        "'SET', 'a', '1', 'PXAT', '...'",
        "'UNLINK', 'a'",
        "'MULTI'",
        "'INCR', 'b'",
        "'INCR', 'c'",
        "'EXEC'",
        "'SET', 'd'...",
        "'UNLINK', 'd'",
    ] {
        link.assert_next_reply(&format!("[{command}]"));
    }
}

#[test]
fn replica_connects_by_host_name_once_masterauth_is_corrected() {
    let master = ServerBuilder::server(KVD).password("sesame").start();
    let replica =
        start_kvd(&["--replicaof", "localhost", &master.port().to_string(), "--masterauth", "secret-typo"]);
    replica.wait_for_log("refuses masterauth");
    replica.connect().assert_reply("CONFIG SET masterauth sesame", "OK");
    wait_until_equal(&master, &replica);
    assert!(!replica.read_log().contains("secret-typo"));
}
