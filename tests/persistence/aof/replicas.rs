//! Replication across restarts from the AOF.

use super::*;

#[track_caller]
fn assert_in_sync(master: &Server, replica: &Server, expected_full_sync_count: i64) {
    wait_until("the replica is in sync", || {
        let mut client = replica.connect();
        client.get_info_field("master_link_status") == "up"
            && client.get_info_field("master_replid") == master.connect().get_info_field("master_replid")
            && get_digest(replica) == get_digest(master)
    });
    assert_eq!(master.connect().get_info_int("sync_full"), expected_full_sync_count);
}

#[test]
fn a_killed_replica_resumes_in_the_selected_database() {
    let master = start_kvd(&[]);
    let mut client = master.connect();
    let mut replica = ServerBuilder::server(KVD).replica_of(&master).start();
    assert_in_sync(&master, &replica, 1);
    write_sample(&mut client, "a");
    for should_rewrite in [false, true, false] {
        assert_in_sync(&master, &replica, 1);
        wait_for_rewrite(&mut replica.connect());
        if should_rewrite {
            rewrite_aof(&mut replica.connect());
        }
        replica.kill();
        client.call_int("INCR n");
        replica.restart();
    }
    assert_in_sync(&master, &replica, 1);
}

#[test]
fn restarted_master_gets_a_new_replication_id_and_its_replica_resumes() {
    for args in [&["--appendonly", "yes"][..], &["--appendonly", "no", "--save", "3600 1"]] {
        let mut master = start_kvd(args);
        let replica = ServerBuilder::server(KVD).replica_of(&master).start();
        write_sample(&mut master.connect(), "a");
        assert_in_sync(&master, &replica, 1);
        let replication_id = master.connect().get_info_field("master_replid");
        assert!(master.stop().success());
        master.restart();
        assert_eq!(master.connect().get_info_field("master_replid2"), replication_id);
        master.connect().assert_reply("SET later 1", "OK");
        assert_in_sync(&master, &replica, 0);
    }
}

#[test]
fn killed_master_resumes_as_a_replica_of_its_successor() {
    let mut old_master = start_kvd(&[]);
    let mut new_master = ServerBuilder::server(KVD).replica_of(&old_master).start();
    write_sample(&mut old_master.connect(), "a");
    assert_in_sync(&old_master, &new_master, 1);
    old_master.kill();
    new_master.connect().assert_transcript("REPLICAOF NO ONE => OK\nSET later 1 => OK");
    old_master.restart_with_args(&["--replicaof", "127.0.0.1", &new_master.port().to_string()]);
    assert_in_sync(&new_master, &old_master, 0);
    let replication_id = new_master.connect().get_info_field("master_replid");
    let digest_before = get_digest(&new_master);
    new_master.restart_with_args(&["--replicaof", "no", "one"]);
    assert_eq!(
        (new_master.connect().get_info_field("master_replid2"), get_digest(&new_master)),
        (replication_id, digest_before)
    );
}

#[test]
fn rewrite_keeps_unapplied_commands_in_a_replica_aof() {
    let master = start_kvd(&[]);
    let mut client = master.connect();
    let mut replica = ServerBuilder::server(KVD).replica_of(&master).start();
    assert_in_sync(&master, &replica, 1);
    for _ in 0..3 {
        let mut busy_client = replica.connect();
        wait_for_rewrite(&mut busy_client);
        busy_client.send_raw("BGREWRITEAOF\r\nDEBUG SLEEP 0.1\r\n");
        while busy_client.receive_with_timeout(std::time::Duration::from_millis(1))
            != Some(Value::Status("OK".into()))
        {
            client.call_int("INCR n");
        }
        wait_for_rewrite(&mut busy_client);
        replica.restart();
        assert_in_sync(&master, &replica, 1);
    }
}

#[test]
fn replica_restarts_after_a_command_in_its_aof_failed() {
    let mut master = start_kvd(&[]);
    let mut replica = ServerBuilder::server(KVD).args(["--databases", "2"]).replica_of(&master).start();
    let mut client = master.connect();
    client.assert_transcript("SET kept 1 => OK\nWAIT 1 0 => 1");
    // A transaction of this size is appended to the AOF before it is applied.
    let large_command = format!("SET large {}", "x".repeat(2 << 20));
    client.call_pipeline(["MULTI", &large_command, "SELECT 9", "SET k v", "EXEC"]);
    replica.wait_for_log("replication has stopped");
    assert!(replica.stop().success());
    client.assert_transcript("FLUSHDB => OK");
    master.signal(kvd_testkit::Signal::SIGSTOP);
    replica.restart();
    replica.connect().assert_reply("GET kept", "'1'");
    master.signal(kvd_testkit::Signal::SIGCONT);
    wait_until("the replica has the master's data", || get_digest(&replica) == get_digest(&master));
    assert_eq!(master.connect().get_info_int("sync_partial_ok"), 0);
}

#[test]
fn killed_replica_restarts_with_a_failing_command_in_its_aof() {
    let mut master = start_kvd(&[]);
    let builder = ServerBuilder::server(KVD).args(["--databases", "2", "--busy-reply-threshold", "0"]);
    let mut replica = builder.replica_of(&master).start();
    let mut client = master.connect();
    let mut busy_client = replica.connect();
    client.assert_transcript("SET kept 1 => OK\nWAIT 1 0 => 1");
    busy_client.send("EVAL 'redis.log(redis.LOG_WARNING, [[spinning]]) while true do end' 0");
    replica.wait_for_log("spinning");
    client.assert_transcript("SELECT 9 => OK\nSET k v => OK\nWAIT 1 0 => 1");
    replica.kill();
    client.assert_transcript("FLUSHDB => OK");
    master.signal(kvd_testkit::Signal::SIGSTOP);
    replica.restart();
    replica.wait_for_log("the AOF is truncated there");
    replica.connect().assert_reply("GET kept", "'1'");
    master.signal(kvd_testkit::Signal::SIGCONT);
    wait_until("the replica has the master's data", || get_digest(&replica) == get_digest(&master));
    assert_eq!(master.connect().get_info_int("sync_partial_ok"), 0);
}

#[test]
fn command_appended_before_it_was_applied_must_load() {
    let master = start_kvd(&[]);
    let mut client = master.connect();
    let mut replica = ServerBuilder::server(KVD).replica_of(&master).start();
    assert_in_sync(&master, &replica, 1);
    wait_for_rewrite(&mut replica.connect());
    client.call_pipeline(["SELECT 9", &format!("SET large {}", "x".repeat(2 << 20))]);
    assert_in_sync(&master, &replica, 1);
    replica.connect().assert_transcript("REPLICAOF NO ONE => OK\nSET later 1 => OK");
    replica.kill();
    let builder =
        ServerBuilder::server(KVD).args(["--databases", "2", "--dir", replica.dir().to_str().unwrap()]);
    assert!(builder.expect_startup_failure().contains("DB index"));
}

/// In a protected group, a disconnected replica soon stops being a member and could not be promoted.
#[test]
fn replicas_stay_connected_during_the_shutdown_snapshot() {
    let disk = kvd_testkit::Disk::default();
    let mut master = ServerBuilder::server(KVD).disk(&disk).start();
    let _replica = ServerBuilder::server(KVD).replica_of(&master).start();
    let mut client = master.connect();
    let mut other_client = master.connect();
    client.assert_transcript("SET k v => OK\nWAIT 1 0 => 1");
    disk.block_syncs(true);
    client.send("SHUTDOWN SAVE NOW");
    wait_until("the snapshot starts", || other_client.get_info_field("rdb_bgsave_in_progress") == "1");
    wait_until("the replica is connected", || other_client.get_info_int("connected_slaves") == 1);
    assert_eq!(other_client.get_info_int("sync_partial_ok"), 0);
    disk.block_syncs(false);
    assert!(master.wait().success());
}
