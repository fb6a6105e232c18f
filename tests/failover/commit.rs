//! What replies wait for, and which replicas stay members.

use std::time::Duration;

use kvd_testkit::{Disk, Signal, wait_until};

use crate::failover_group::load::WriteLoad;
use crate::failover_group::*;
use crate::wait_for_reason;

/// Its `sync-timeout` and its lease are longer than a test, so no member is removed and no lease expires.
fn start_group_with_long_sync_timeout() -> Group {
    Group::start_with_servers(|_| {
        prepare_kvd().args(["--sync-timeout", "60000", "--sync-read-lease", "60000"])
    })
}

#[test]
fn new_group_becomes_protected_and_reports_its_state() {
    let master = start_data_node(prepare_kvd(), None);
    let mut client = master.connect();
    assert_eq!(
        [client.get_info_field("protection"), client.get_info_field("sync_members")],
        ["unprotected", "0"]
    );
    assert_eq!(client.get_info_field("protection_reason"), "no kvsentinel watches the master");
    let default_config =
        build_sentinel_config(&master).replace("sentinel down-after-milliseconds g 1000\n", "");
    let first_sentinel = prepare_kvsentinel(&default_config).start();
    wait_for_reason(&first_sentinel, "unprotected", "the quorum is 2");
    assert_eq!(get_group_field(&first_sentinel, "down-after-milliseconds"), "30000");

    let _second_sentinel = prepare_kvsentinel(&default_config).start();
    wait_for_reason(&first_sentinel, "unprotected", "the master has no replica that is a kvd");
    let replica = start_data_node(prepare_kvd(), Some(&master));
    wait_for_reason(&first_sentinel, "protected", "");
    first_sentinel.connect().wait_for_reply("SENTINEL MASTER g", "[...'down-after-milliseconds', '1000'...]");
    client.assert_transcript("SET k v => OK\nWAIT 1 0 => 1\nWAIT 2 10 => 1");
    assert_eq!(client.get_info_field("sync_members"), "2");
    wait_until("the replica reports sync_member:1", || {
        replica.connect().get_info_field("sync_member") == "1"
    });
    assert!(client.get_info_int("commit_offset") > 0);
    wait_until("the replica's config file has failover-group", || {
        replica.read_file(SERVER_CONFIG_FILE).contains("\nfailover-group ")
    });
    for server in [&master, &replica] {
        server.connect().assert_reply("REPLICAOF 127.0.0.1 1", "-ERR ...Use SENTINEL FAILOVER...");
    }
    drop(replica);
    wait_for_reason(&first_sentinel, "degraded", "the master is the only member");
    assert_eq!(client.get_info_field("sync_every_write"), "1");
}

#[test]
fn only_replies_that_saw_an_uncommitted_write_wait_for_a_member() {
    let mut group = start_group_with_long_sync_timeout();
    let [mut writer, mut reader, mut other_client] = [(); 3].map(|()| group.servers[0].connect());
    writer.assert_reply("MSET old 1 new 1", "OK");
    group.servers[2].signal(Signal::SIGSTOP);
    writer.send("SET new 2");
    group.servers[1].connect().wait_for_reply("GET new", "'2'");
    reader.send("GET new");
    other_client.assert_transcript("GET old => '1'\nPING => PONG");
    for waiting_client in [&mut writer, &mut reader] {
        assert_eq!(waiting_client.receive_with_timeout(Duration::from_millis(100)), None);
    }
    group.servers[2].signal(Signal::SIGCONT);
    writer.assert_next_reply("OK");
    reader.assert_next_reply("'2'");
}

#[test]
fn unresponsive_replica_is_removed_and_not_promoted_until_in_sync() {
    let priorities = ["100", "100", "1"];
    let mut group =
        Group::start_with_servers(|index| prepare_kvd().args(["--replica-priority", priorities[index]]));
    let load = WriteLoad::start(&group);
    group.servers[2].signal(Signal::SIGSTOP);
    wait_until("the replica is removed from the members", || {
        group.servers[0].connect().get_info_field("sync_members") == "2"
    });
    load.wait_for_progress();
    group.servers[0].kill();
    group.servers[2].signal(Signal::SIGCONT);
    assert_eq!(group.wait_for_new_master(0), 1);
    group.servers[0].restart();
    load.assert_no_lost_writes(&group.servers[group.wait_for_protected_master()]);
}

#[test]
fn without_sentinels_the_master_serves_only_while_every_member_responds() {
    let mut group = Group::start();
    group.sentinels.iter_mut().for_each(|sentinel| sentinel.kill());
    let mut client = group.servers[0].connect();
    client.wait_for_reply("SET k 1", "OK");
    wait_until("the master reports protection:degraded", || {
        client.get_info_field("protection") == "degraded"
    });

    group.servers[2].signal(Signal::SIGSTOP);
    client.send("SET k 2");
    assert_eq!(client.wait_until_closed(), b"");
    let mut client = group.servers[0].connect();
    client.assert_transcript("ROLE => ['slave', ...]\nGET k => -MASTERDOWN ...");
    group.servers[0].connect().assert_reply("SET k 3", "-READONLY ...");
    assert!(client.get_info_field("protection_reason").contains("only 0 of the 3 voting sentinels"));
    group.servers[0].wait_for_log("does not acknowledge, and cannot be removed");

    group.servers[2].signal(Signal::SIGCONT);
    client.wait_for_reply("SET k 4", "OK");
}

#[test]
fn members_are_the_best_replicas_and_count_for_min_replicas() {
    let mut group = Group::start();
    for priority in ["0", "200", "50"] {
        group.servers.push(start_data_node(
            prepare_kvd().args(["--replica-priority", priority]),
            Some(&group.servers[0]),
        ));
    }
    let is_member = |index: usize| group.servers[index].connect().get_info_field("sync_member") == "1";
    wait_until("the replica with priority 50 replaces a member", || {
        is_member(5) && group.servers[0].connect().get_info_field("sync_members") == "3"
    });
    assert!(!is_member(3) && !is_member(4));
    group.servers[0]
        .connect()
        .assert_transcript("CONFIG SET min-replicas-to-write 3 => OK\nSET k v => -NOREPLICAS ...");
}

#[test]
fn long_scripts_cause_neither_failover_nor_member_removal() {
    let prepare_server =
        |_| prepare_kvd().args(["--sync-timeout", "1000", "--busy-reply-threshold", "60000"]);
    let group = Group::start_with_servers(prepare_server);
    let busy_script = "local start = os.clock() repeat until os.clock() - start > 1.5";
    let mut replica_client = group.servers[1].connect();
    replica_client.send_args(&["EVAL_RO", busy_script, "0"]);
    let mut client = group.servers[0].connect();
    client.assert_reply("SET k 1", "OK");
    client.call_args(&["EVAL", busy_script, "0"]);
    replica_client.assert_next_reply("nil");
    client.assert_reply("SET k 2", "OK");
    assert!(!group.servers[0].read_log().contains("is to be removed"));
    assert!(group.sentinels.iter().all(|sentinel| get_group_field(sentinel, "config-epoch") == "0"));
}

#[test]
fn debug_sleep_causes_failover_and_later_commands_do_not_run() {
    let group = Group::start();
    let mut client = group.servers[0].connect();
    client.send_raw("DEBUG SLEEP 4\r\nSET late 1\r\n");
    wait_until("the sentinel reports another master", || {
        get_master_port(&group.sentinels[0]) != group.servers[0].port()
    });
    assert!(client.wait_until_closed().len() <= b"+OK\r\n".len());
    group.servers[group.wait_for_protected_master()].connect().assert_reply("GET late", "nil");
}

#[test]
fn slow_disk_on_the_master_or_a_sentinel_causes_no_failover() {
    let disks = [Disk::default(), Disk::default()];
    let attach_disk = |builder: kvd_testkit::ServerBuilder, index, disk| {
        if index == 0 { builder.disk(disk) } else { builder }
    };
    let mut group = Group::start_with(
        |index| attach_disk(prepare_kvd(), index, &disks[0]),
        |index, config| attach_disk(prepare_kvsentinel(config), index, &disks[1]),
    );
    let load = WriteLoad::start(&group);
    wait_until("the master reports sync_every_write:0", || {
        group.servers[0].connect().get_info_field("sync_every_write") == "0"
    });
    disks.iter().for_each(|disk| disk.block_syncs(true));
    disks[0].wait_until_blocked();
    (0..10).for_each(|_| load.wait_for_progress());
    assert_eq!(get_master_port(&group.sentinels[1]), group.servers[0].port());

    group.servers[0].kill();
    let new_master = group.wait_for_new_master(0);
    load.wait_for_progress();
    load.assert_no_lost_writes(&group.servers[new_master]);
}
