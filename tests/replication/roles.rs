use crate::*;

#[test]
fn roles_are_reported_and_a_replica_rejects_writes() {
    let master = start_kvd(&[]);
    let replica = start_replica(&master);
    master
        .connect()
        .wait_for_reply("ROLE", &format!("['master', ..., [['127.0.0.1', '{}', '...']]]", replica.port()));
    replica.connect().assert_transcript(&format!(
        "
        ROLE => ['slave', '127.0.0.1', {port}, 'connected', ...]
        SET k v => -READONLY You can't write against a read only replica.
        WAIT 0 0 => -ERR WAIT cannot be used with replica instances...
        REPLICAOF 127.0.0.1 {port} => OK Already connected to specified master
        REPLICAOF 'a b' 1 => -ERR 'a b' is not a host name or address
        ",
        port = master.port()
    ));
}

#[test]
fn replicas_resume_without_a_full_sync_after_a_promotion() {
    let old_master = start_kvd(&["--repl-ping-replica-period", "9999"]);
    let new_master = start_replica(&old_master);
    let other_server = start_replica(&old_master);
    old_master.connect().assert_transcript("SELECT 3 => OK\nINCR n => 1\nWAIT 2 0 => 2");
    wait_until_equal(&old_master, &new_master);
    new_master
        .connect()
        .assert_transcript("REPLICAOF NO ONE => OK\nINCR n => 1\nSELECT 3 => OK\nINCR n => 2");
    for server in [&other_server, &old_master] {
        send_replicaof(server, &new_master);
        wait_until_equal(&new_master, server);
    }
    assert_eq!(get_sync_counts(&new_master), [0, 2]);
}

#[test]
fn diverged_old_master_needs_a_full_sync() {
    let old_master = start_kvd(&[]);
    let new_master = start_replica(&old_master);
    new_master.connect().assert_transcript("REPLICAOF NO ONE => OK\nSET kept 1 => OK\nSET also 2 => OK");
    old_master.connect().assert_reply("SET lost 1", "OK");
    send_replicaof(&old_master, &new_master);
    wait_until_equal(&new_master, &old_master);
    assert_eq!(get_sync_counts(&new_master), [1, 0]);
    new_master.wait_for_log("where this server's stream diverged from it");
}

#[test]
fn a_demoted_master_closes_its_clients() {
    let server = start_kvd(&[]);
    let other_server = start_kvd(&[]);
    let [mut idle_client, mut subscriber, mut blocked_client, mut sentinel] =
        [(); 4].map(|()| server.connect());
    idle_client.assert_reply("PING", "PONG");
    subscriber.call("SUBSCRIBE c");
    blocked_client.send("BLPOP list 0");
    wait_until("the client blocks", || sentinel.get_info_int("blocked_clients") == 1);
    sentinel.assert_transcript(&format!(
        "MULTI => OK\nSLAVEOF 127.0.0.1 {} => QUEUED\nEXEC => [OK]\nROLE => ['slave', ...]",
        other_server.port()
    ));
    for client in [&mut idle_client, &mut subscriber, &mut blocked_client] {
        assert_eq!(client.wait_until_closed(), b"");
    }
}

#[test]
fn a_replica_hides_an_expired_key_until_its_master_deletes_it() {
    let master = start_kvd(&[]);
    let replica = start_replica(&master);
    master.connect().assert_transcript("DEBUG SET-ACTIVE-EXPIRE 0 => OK\nSET k v PX 50 => OK\nWAIT 1 0 => 1");
    replica.connect().wait_for_reply("DBSIZE", "1");
    replica.connect().wait_for_reply("GET k", "nil");
    replica.connect().assert_reply("DBSIZE", "1");
    master.connect().wait_for_reply("GET k", "nil");
    replica.connect().wait_for_reply("DBSIZE", "0");
}

#[test]
fn wait_counts_only_replicas_that_have_the_write() {
    let master = start_kvd(&[]);
    let _active_replica = start_replica(&master);
    let mut suspended_replica = start_replica(&master);
    let mut client = master.connect();
    suspended_replica.signal(Signal::SIGSTOP);
    client.assert_transcript("SET k v => OK\nWAIT 1 0 => 1\nWAIT 2 50 => 1");
    client.send_raw("WAIT 2 0\r\nPING\r\n");
    suspended_replica.signal(Signal::SIGCONT);
    ["2", "PONG"].into_iter().for_each(|reply| client.assert_next_reply(reply));
}

#[test]
fn settings_can_require_replicas_and_forbid_stale_reads() {
    let mut master = start_kvd(&["--min-replicas-to-write", "1"]);
    master.connect().assert_reply("SET k v", "-NOREPLICAS ...");
    let replica = start_replica(&master);
    master.connect().wait_for_reply("SET k v", "OK");
    replica.connect().assert_reply("CONFIG SET replica-serve-stale-data no", "OK");
    master.kill();
    replica.connect().wait_for_reply("GET k", "-MASTERDOWN ...");
    assert_eq!(replica.connect().get_info_field("master_link_status"), "down");
}

#[test]
fn promotion_inside_a_transaction_replicates_key_expiry() {
    let old_master = start_kvd(&[]);
    let new_master = start_replica(&old_master);
    let chained_replica = start_replica(&new_master);
    old_master
        .connect()
        .assert_transcript("DEBUG SET-ACTIVE-EXPIRE 0 => OK\nSET n 5 PX 1 => OK\nWAIT 1 0 => 1");
    new_master.connect().wait_for_reply("GET n", "nil");
    new_master.connect().assert_transcript(
        r#"
        MULTI => OK
        REPLICAOF NO ONE => QUEUED
        EVAL "return redis.call('INCR', 'n')" 0 => QUEUED
        EXEC => [OK, 1]
        "#,
    );
    wait_until_equal(&new_master, &chained_replica);
    chained_replica.connect().assert_reply("GET n", "'1'");
}

#[test]
fn psync_failover_promotes_only_a_replica_of_the_same_stream() {
    let master = start_kvd(&[]);
    let replica = start_replica(&master);
    let request = format!("PSYNC {} 1 FAILOVER", master.connect().get_info_field("master_replid"));
    master.connect().assert_reply(&request, "-ERR PSYNC FAILOVER can't be sent to a master.");
    let mut client = replica.connect();
    client.assert_reply(
        &format!("PSYNC {} 1 FAILOVER", "0".repeat(40)),
        "-ERR PSYNC FAILOVER replid must match...",
    );
    client.assert_reply("ROLE", "['slave', ...]");
    replica.connect().assert_reply(&request, "CONTINUE ...");
    client.assert_reply("SET k v", "OK");
}
