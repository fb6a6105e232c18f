//! Backups that are restored into a group, and the copies that are kept of discarded data.

use std::fs;

use kvd_testkit::{Disk, Server, ServerBuilder, wait_until};

use crate::failover_group::*;
use crate::{start_from_preserved_data, start_stable_group};

/// Returns a backup in which `k` is `good`.
fn take_backup(master: &Server) -> Vec<u8> {
    master.connect().assert_transcript("SET k good => OK\nSAVE => OK\nSET k bad => OK");
    fs::read(master.dir().join("dump.rdb")).unwrap()
}

fn remove_aof(server: &Server) {
    let path = server.dir().join("appendonlydir");
    if path.exists() {
        fs::remove_dir_all(path).unwrap();
    }
}

fn force_master(group: &Group, index: usize) {
    let command = format!("SENTINEL FAILOVER g FORCE {}", group.servers[index].address());
    wait_until("the forced master accepts writes", || {
        let is_serving = group.servers[index].connect().get_info_field("protection") == "degraded";
        if !is_serving {
            group.sentinels[0].connect().call(&command);
        }
        is_serving
    });
    group.wait_until_master(index);
}

#[test]
fn a_restore_is_refused_while_the_group_runs_and_the_steps_in_the_error_work() {
    for appendonly in ["yes", "no"] {
        let mut group = start_stable_group(|_, builder| builder.args(["--appendonly", appendonly]));
        let backup = take_backup(&group.servers[0]);
        let snapshot_path = group.servers[0].dir().join("dump.rdb");
        assert!(group.servers[0].stop().success());
        group.wait_for_new_master(0);
        remove_aof(&group.servers[0]);
        fs::write(&snapshot_path, &backup).unwrap();
        for _ in 0..2 {
            group.servers[0].respawn();
            assert_eq!(group.servers[0].wait().code(), Some(1));
        }
        assert!(group.servers[0].read_log().contains("To restore it: stop every server of the group"));
        assert_eq!(fs::read(&snapshot_path).unwrap(), backup);

        group.servers[1..].iter_mut().for_each(|server| assert!(server.stop().success()));
        group.servers[0].restart();
        force_master(&group, 0);
        group.servers[1..].iter_mut().for_each(Server::restart);
        assert_eq!(group.wait_for_protected_master(), 0);
        for server in &group.servers {
            server.connect().wait_for_reply("GET k", "'good'");
        }
        group.servers[0].connect().assert_transcript("SET k newer => OK\nSAVE => OK");
        start_from_preserved_data(&group.servers[0]).connect().assert_reply("GET k", "'good'");
    }
}

#[test]
fn a_server_that_has_only_its_own_snapshot_rejoins() {
    for appendonly in ["yes", "no"] {
        let mut group = start_stable_group(|_, builder| builder.args(["--appendonly", appendonly]));
        group.servers[0].connect().assert_reply("SET k v", "OK");
        group.servers[2].connect().assert_reply("SAVE", "OK");
        group.servers[2].kill();
        remove_aof(&group.servers[2]);
        group.servers[2].restart();
        group.wait_for_protected_master();
    }
}

/// Leaves server 0 stopped, with an acknowledged write that the forced master, server 1, lacks.
fn force_failover_with_data_loss(configure: impl Fn(usize, ServerBuilder) -> ServerBuilder) -> Group {
    let mut group = start_stable_group(configure);
    group.servers[1..].iter_mut().for_each(Server::kill);
    group.servers[0].connect().wait_for_reply("SET discarded 1", "OK");
    assert!(group.servers[0].stop().success());
    group.servers[1].restart();
    force_master(&group, 1);
    group
}

fn count_preserved_directories(server: &Server) -> usize {
    let names = fs::read_dir(server.dir()).unwrap().map(|entry| entry.unwrap().file_name());
    names.filter(|name| name.to_string_lossy().starts_with("preserved-")).count()
}

#[test]
fn data_that_force_discards_is_preserved_with_and_without_an_aof() {
    for appendonly in ["yes", "no"] {
        let mut group = force_failover_with_data_loss(|_, builder| {
            builder.args(["--appendonly", appendonly, "--save", "3600 1"])
        });
        group.servers[0].restart();
        group.servers[0].connect().wait_for_reply("GET discarded", "nil");
        group.servers[0].connect().assert_reply("SAVE", "OK");
        start_from_preserved_data(&group.servers[0]).connect().assert_reply("GET discarded", "'1'");
        assert_eq!(count_preserved_directories(&group.servers[0]), 1);
    }
}

#[test]
fn data_is_not_discarded_while_no_copy_can_be_made() {
    let disk = Disk::without_shadow_copies();
    let mut group = force_failover_with_data_loss(
        |index, builder| if index == 0 { builder.disk(&disk) } else { builder },
    );
    disk.set_full(true);
    group.servers[0].restart();
    group.servers[0].wait_for_log("no copy of them can be made");
    let mut client = group.servers[0].connect();
    assert!(client.get_info_field("preserved_data_error").contains("No space left"));
    assert!(client.get_info_field("db0").starts_with("keys=1,"));

    disk.set_full(false);
    client.wait_for_reply("GET discarded", "nil");
    start_from_preserved_data(&group.servers[0]).connect().assert_reply("GET discarded", "'1'");
    assert_eq!(count_preserved_directories(&group.servers[0]), 1);
}
