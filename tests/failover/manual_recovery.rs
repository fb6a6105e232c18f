//! Manual recovery from states that do not resolve automatically.

use std::fs;

use kvd_testkit::{Server, erase_data_files, wait_until};

use crate::failover_group::*;
use crate::{wait_for_event, wait_for_reason};

/// Makes the master the sole member, and kills it after a write that no replica has.
fn crash_sole_member(group: &mut Group) {
    group.servers[0].connect().assert_reply("SET shared 1", "OK");
    group.servers[1..].iter_mut().for_each(Server::kill);
    wait_until("the master is the only member", || {
        get_group_field(&group.sentinels[0], "sync-members") == "1"
    });
    group.servers[0].connect().wait_for_reply("SET alone 1", "OK");
    group.servers[0].kill();
    group.servers[1..].iter_mut().for_each(Server::restart);
    let reason = format!("only {} is known to hold every acknowledged write", group.servers[0].address());
    wait_for_reason(&group.sentinels[0], "waiting", &reason);
    wait_for_event(group, "+failover-waiting");
    group.sentinels[0].connect().wait_for_reply("SENTINEL FAILOVER g", "-NOGOODSLAVE ...");
    group.servers[1].connect().assert_reply("GET shared", "-MASTERDOWN ...");
}

#[test]
fn group_without_members_waits_for_one() {
    let mut group = Group::start();
    crash_sole_member(&mut group);
    group.servers[0].restart();
    assert_eq!(group.wait_for_protected_master(), 0);
    group.servers[1].connect().wait_for_reply("GET alone", "'1'");
}

#[test]
fn force_promotes_a_non_member_and_reports_data_loss() {
    let mut group = Group::start();
    crash_sole_member(&mut group);
    group.sentinels[0]
        .connect()
        .wait_for_reply(&format!("SENTINEL FAILOVER g FORCE {}", group.servers[2].address()), "OK");
    assert_eq!(group.wait_for_new_master(0), 2);
    wait_for_event(&group, "+data-loss");
    group.servers[0].restart();
    assert_eq!(group.wait_for_protected_master(), 2);
    group.servers[0].connect().wait_for_reply("MGET shared alone", "['1', nil]");
}

#[test]
fn force_promotes_a_restored_backup() {
    let mut group = Group::start();
    group.servers[0].connect().assert_transcript("SET k good => OK\nSAVE => OK\nSET k bad => OK");
    let backup = fs::read(group.servers[0].dir().join("dump.rdb")).unwrap();
    group.send_to_all_sentinels("SENTINEL PAUSE g");
    group.servers.iter_mut().for_each(Server::kill);
    erase_data_files(group.servers[1].dir());
    fs::write(group.servers[1].dir().join("dump.rdb"), backup).unwrap();
    group.servers[1].restart();
    let force_command = format!("SENTINEL FAILOVER g FORCE {}", group.servers[1].address());
    group.sentinels[0].connect().wait_for_reply(&force_command, "OK");
    wait_until("the forced server is promoted", || {
        get_master_port(&group.sentinels[0]) == group.servers[1].port()
    });
    group.send_to_all_sentinels("SENTINEL RESUME g");
    [0, 2].into_iter().for_each(|index| group.servers[index].restart());
    assert_eq!(group.wait_for_protected_master(), 1);
    group.servers[0].connect().wait_for_reply("GET k", "'good'");
}

#[test]
fn lossless_failover_setting_disables_and_enables_protection() {
    let group = Group::start();
    group.servers[0].connect().assert_reply("CONFIG SET lossless-failover no", "OK");
    wait_for_reason(&group.sentinels[0], "unprotected", "lossless-failover is off");
    for server in &group.servers {
        wait_until("the config file has no failover-group", || {
            !server.read_file(SERVER_CONFIG_FILE).contains("failover-group")
        });
        wait_until("the server reports protection:unprotected", || {
            server.connect().get_info_field("protection") == "unprotected"
        });
    }
    group.servers[0]
        .connect()
        .assert_transcript("SET k 1 => OK\nWAIT 2 0 => 2\nCONFIG SET lossless-failover yes => OK");
    assert_eq!(group.wait_for_protected_master(), 0);
}

#[test]
fn each_server_can_leave_after_all_sentinels_are_lost() {
    let mut group = Group::start();
    group.servers[0].connect().assert_reply("SET kept 1", "OK");
    group.sentinels.clear();
    group.servers.iter_mut().for_each(Server::kill);
    for server in &mut group.servers {
        // Members that run at the same time would recover without sentinels.
        server.restart();
        server.wait_for_log("if the group no longer exists, send GROUP LEAVE");
        server.connect().assert_reply("GET kept", "-MASTERDOWN ...");
        server.connect().assert_transcript("GROUP LEAVE => OK\nGROUP LEAVE => -ERR ...no protected group");
    }
    group.servers[0].connect().assert_transcript("INCR kept => 2\nWAIT 2 0 => 2");
    wait_until("the config file has no failover-group", || {
        !group.servers[0].read_file(SERVER_CONFIG_FILE).contains("failover-group")
    });
    group.servers[0].kill();
    group.servers[0].restart();
    group.servers[0].connect().assert_reply("INCR kept", "3");
}

#[test]
fn replica_that_left_the_group_is_not_reenrolled() {
    let group = Group::start();
    group.servers[2]
        .connect()
        .assert_transcript("GROUP LEAVE => OK\nREPLICAOF NO ONE => OK\nSET own 1 => OK");
    group.sentinels[0]
        .connect()
        .wait_for_reply("SENTINEL REPLICAS g", "[...'trouble', '...has left the group...'...]");
    group.servers[0].connect().assert_reply("SET k 1", "OK");
    assert_eq!(group.servers[0].connect().get_info_field("sync_members"), "2");
    group.servers[2].connect().assert_transcript("ROLE => ['master', ...]\nGET own => '1'");
}

#[test]
fn replica_removed_by_sentinel_forget_finds_the_new_master() {
    let mut group = Group::start();
    group.servers[2].kill();
    let forget_command = format!("SENTINEL FORGET g {}", group.servers[2].address());
    for sentinel in &group.sentinels {
        wait_until("the replica is removed from the members", || {
            get_group_field(sentinel, "sync-members") == "2"
        });
    }
    wait_until("every sentinel has removed the replica", || {
        group.sentinels.iter().for_each(|sentinel| drop(sentinel.connect().call(&forget_command)));
        group.sentinels.iter().all(|sentinel| get_group_field(sentinel, "num-slaves") == "1")
    });
    let mut removed_replica = group.servers.pop().unwrap();
    group.servers[0].kill();
    assert_eq!(group.wait_for_new_master(0), 1);
    removed_replica.restart();
    wait_until("the replica is a member", || get_group_field(&group.sentinels[0], "sync-members") == "2");
}

#[test]
fn force_advice_names_a_rebuilt_master_if_no_other_server_remains() {
    let mut group = Group::start();
    group.send_to_all_sentinels("SENTINEL FLUSHCONFIG");
    group.sentinels.iter_mut().chain(&mut group.servers).for_each(Server::kill);
    erase_data_files(group.servers[0].dir());
    fs::write(group.servers[0].dir().join(SERVER_CONFIG_FILE), "").unwrap();
    group.servers[0].restart();
    group.servers[0].connect().assert_reply("SET own 1", "OK");
    // After a restart, it no longer knows that it started with an empty dataset.
    group.servers[0].kill();
    group.servers[0].restart();
    group.sentinels.iter_mut().for_each(Server::restart);
    let force_command = format!("SENTINEL FAILOVER g FORCE {}", group.servers[0].address());
    wait_for_reason(&group.sentinels[0], "waiting", &force_command);
    wait_until("the rebuilt server is the group's master", || {
        let is_promoted = get_group_field(&group.sentinels[0], "protection") == "degraded";
        if !is_promoted {
            group.sentinels[0].connect().call(&force_command);
        }
        is_promoted
    });
    group.servers[0].connect().wait_for_reply("GET own", "'1'");
}
