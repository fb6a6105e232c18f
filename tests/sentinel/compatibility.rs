//! Details of Redis Sentinel's replies that clients and Valkey's tests rely on.

use kvd_testkit::{Peer, Server, Value, wait_until};

use crate::failover_group::*;
use crate::{SENTINEL_ID_A, start_without_master};

#[test]
fn replica_fields_keep_their_indexes_when_a_fault_is_reported() {
    let group = Group::start();
    group.sentinels[0].connect().assert_reply("SENTINEL SET g auth-pass mistyped", "OK");
    let mut client = group.sentinels[0].connect();
    client.wait_for_reply("SENTINEL REPLICAS g", "[[...'login-refused'...], [...'login-refused'...]]");
    for replica in client.call("SENTINEL REPLICAS g").as_list().unwrap() {
        let fields = replica.as_list().unwrap();
        let expected = [(9, "slave,disconnected"), (30, "master-link-status"), (40, "replica-announced")];
        assert_eq!(expected.map(|(index, _)| (index, fields[index].as_str().unwrap())), expected);
    }
}

#[test]
fn first_reply_to_a_candidate_contains_the_vote() {
    let (sentinel, master) = start_without_master();
    let mut client = sentinel.connect();
    let mut epoch = 0;
    for candidate in [SENTINEL_ID_A, &client.call_text("SENTINEL MYID")] {
        // Each attempt is the first request of its epoch. An attempt fails if the disk stalls.
        wait_until("the first reply of an epoch contains the vote", || {
            epoch += 1;
            let reply = client
                .call(&format!("SENTINEL IS-MASTER-DOWN-BY-ADDR 127.0.0.1 {master} {epoch} {candidate}"));
            kvd_testkit::render_reply(&reply) == format!("[0, '{candidate}', {epoch}]")
        });
    }
}

#[test]
fn reset_empties_the_lists_before_rediscovery() {
    let mut group = Group::start();
    let mut client = group.sentinels[0].connect();
    wait_until("the lists are empty after a reset", || {
        client.assert_reply("SENTINEL RESET g", "1");
        ["SENTINELS", "REPLICAS"].map(|subcommand| client.call(&format!("SENTINEL {subcommand} g")))
            == [const { Value::Array(Vec::new()) }; 2]
    });
    group.wait_until_discovered();
    group.crash_and_restart_master();
}

#[test]
fn client_no_touch_is_unknown() {
    start_without_master().0.connect().assert_reply("CLIENT NO-TOUCH ON", "-ERR unknown subcommand...");
}

/// The sentinel lacks its quorum, so the master is not replaced.
fn check_failed_snapshot_is_sdown(master: Server) {
    let _replica = start_data_node(prepare_unprotected_kvd(), Some(&master));
    let sentinel = prepare_kvsentinel(&build_sentinel_config(&master)).start();
    sentinel.connect().wait_for_reply("SENTINEL REPLICAS g", "[[...'master-link-status', 'ok'...]]");
    let snapshot_path = master.dir().join("dump.rdb");
    let _ = std::fs::remove_file(&snapshot_path);
    std::fs::create_dir(&snapshot_path).unwrap();
    master.connect().assert_reply("CONFIG SET save '1000000 1000000'", "OK");
    master.connect().wait_for_reply("BGSAVE", "Background saving started");
    sentinel.connect().wait_for_reply(
        "SENTINEL MASTER g",
        "[...'flags', 's_down,master...'write-blocker', 'snapshot-failed'...]",
    );
    std::fs::remove_dir(&snapshot_path).unwrap();
    master.connect().assert_reply("SAVE", "OK");
    sentinel.connect().wait_for_reply("SENTINEL MASTER g", "[...'flags', 'master', ...'writable', '1'...]");
}

#[test]
fn master_with_a_failed_snapshot_is_sdown() {
    check_failed_snapshot_is_sdown(start_data_node(prepare_unprotected_kvd(), None));
}

#[test]
#[ignore = "needs Redis"]
fn redis_master_with_a_failed_snapshot_is_sdown() {
    check_failed_snapshot_is_sdown(start_data_node(Peer::Redis.prepare_server(), None));
}
