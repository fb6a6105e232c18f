//! How replication uses the AOF.

use crate::*;

fn launch_with_aof(args: &[&str]) -> ServerBuilder {
    ServerBuilder::server(KVD).args(["--appendonly", "yes", "--appendfsync", "no"]).args(args)
}

#[test]
fn replica_behind_the_backlog_resumes_from_the_aof() {
    let master = launch_with_aof(&["--repl-backlog-size", "16kb"]).start();
    let mut replica = start_replica(&master);
    let mut client = master.connect();
    client.assert_transcript("SELECT 2 => OK\nSET k v => OK\nWAIT 1 0 => 1");
    replica.signal(Signal::SIGSTOP);
    client.assert_reply("CLIENT KILL TYPE replica", "1");
    client.call_pipeline((0..3000).map(|n| format!("APPEND k{} {n:01000}", n % 100)));
    replica.signal(Signal::SIGCONT);
    run_during_writes(&master, |_| vec!["INCR n".into()], || client.assert_reply("WAIT 1 0", "1"));
    wait_until_equal(&master, &replica);
    assert_eq!(get_sync_counts(&master), [1, 1]);
}

#[test]
fn slow_replica_is_served_from_the_aof_across_a_rewrite_without_throttling() {
    let master =
        launch_with_aof(&["--repl-backlog-size", "16kb", "--client-output-buffer-limit", "replica 1mb 0 0"])
            .start();
    let mut link = master.connect();
    let mut client = master.connect();
    client.assert_transcript("CONFIG SET repl-ping-replica-period 9999 => OK\nSET k v => OK");
    let id = client.get_info_field("master_replid");
    let offset = client.get_info_int("master_repl_offset");
    link.assert_reply(&format!("PSYNC {id} {}", offset + 1), "CONTINUE ...");
    // The first write is larger than the limit, and is sent from memory although the others come from the
    // AOF.
    let get_repeat_count = |n| if n == 0 { 2_000_000 } else { 20_000 };
    let build_write = |n: usize| ["SET".into(), n.to_string(), format!("{n:05}").repeat(get_repeat_count(n))];
    let mut received_count = 0;
    let mut receive_write = || {
        let expected = build_write(received_count).map(|arg| Value::Bulk(arg.into()));
        assert!(link.receive().as_list() == Some(&expected), "write {received_count} differs");
        received_count += 1;
    };
    // The replica reads half of what is written, so it ends 20 MB behind.
    for n in 0..400 {
        client.call_args(&build_write(n));
        if n % 2 == 0 {
            receive_write();
        } else if n == 301 {
            client.assert_reply("BGREWRITEAOF", "...");
        }
    }
    assert!(client.get_info_int("repl_backlog_histlen") < 1_000_000);
    (0..200).for_each(|_| receive_write());
}

#[test]
fn waitaof_counts_synced_aofs() {
    let master = launch_with_aof(&[]).start();
    let replica_without_aof =
        ServerBuilder::server(KVD).args(["--appendonly", "no"]).replica_of(&master).start();
    let mut replica_with_aof = launch_with_aof(&[]).replica_of(&master).start();
    let mut client = master.connect();
    [&replica_without_aof, &replica_with_aof]
        .into_iter()
        .for_each(|replica| wait_until_equal(&master, replica));
    client.assert_transcript(
        "SET k 1 => OK
         WAIT 2 0 => 2
         WAITAOF 1 1 0 => [1, 1]
         WAITAOF 1 2 20 => [1, 1]",
    );
    replica_with_aof.signal(Signal::SIGSTOP);
    client.assert_transcript("SET k 2 => OK\nWAITAOF 1 0 0 => [1, 0]");
    replica_with_aof.signal(Signal::SIGCONT);
    client.assert_reply("WAITAOF 0 1 0", "[1, 1]");
}

#[test]
#[ignore = "needs Redis and Valkey"]
fn waitaof_works_with_redis_and_valkey() {
    for peer in Peer::ALL {
        let launch_peer = || peer.prepare_server().args(["--appendonly", "yes"]);
        for (master, replica) in [
            (launch_peer(), launch_with_aof(&["--appendfsync", "everysec"])),
            (launch_with_aof(&[]), launch_peer()),
        ] {
            let master = master.start();
            let _replica = replica.replica_of(&master).start();
            master.connect().assert_transcript(
                "SET k v => OK\nWAITAOF 1 1 0 => [1, 1]\nSET k w => OK\nWAITAOF 1 1 0 => [1, 1]",
            );
        }
    }
}
