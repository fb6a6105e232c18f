//! Servers whose data directory was rolled back, truncated, erased or cloned.

use std::fs::{self, File};
use std::path::Path;

use kvd_testkit::{Server, Signal, copy_data_files, erase_data_files, render_reply, wait_until};
use tempfile::TempDir;

use crate::failover_group::*;
use crate::{start_from_preserved_data, start_stable_group};

fn increment_counter(master: &Server, increment_count: usize) {
    let mut client = master.connect();
    (0..increment_count).for_each(|_| _ = client.call_int("INCR counter"));
}

/// Truncates each incremental file to its length in `backup_directory`.
fn truncate_aof(backup_directory: &Path, data_directory: &Path) {
    for entry in fs::read_dir(backup_directory.join("appendonlydir")).unwrap().map(Result::unwrap) {
        if entry.file_name().to_string_lossy().ends_with(".incr.aof") {
            let path = data_directory.join("appendonlydir").join(entry.file_name());
            File::options().write(true).open(path).unwrap().set_len(entry.metadata().unwrap().len()).unwrap();
        }
    }
}

fn restore_aof(backup_directory: &Path, data_directory: &Path) {
    copy_data_files(&backup_directory.join("appendonlydir"), &data_directory.join("appendonlydir"));
}

/// Stops all servers and rolls back `stale_index`. That server starts first, so the sentinels see it before
/// the others.
fn assert_rollback_loses_no_write(stale_index: usize, stop_signal: Signal, roll_back: fn(&Path, &Path)) {
    let mut group = start_stable_group(|_, builder| builder);
    let backup_directory = TempDir::new().unwrap();
    increment_counter(&group.servers[0], 10);
    copy_data_files(group.servers[stale_index].dir(), backup_directory.path());
    increment_counter(&group.servers[0], 90);

    group.sentinels.iter_mut().for_each(|sentinel| sentinel.signal(Signal::SIGSTOP));
    group.servers.iter_mut().rev().for_each(|server| server.signal(stop_signal));
    group.servers.iter_mut().for_each(|server| _ = server.wait());
    group.sentinels.iter_mut().for_each(|sentinel| sentinel.signal(Signal::SIGCONT));
    roll_back(backup_directory.path(), group.servers[stale_index].dir());

    group.servers[stale_index].restart();
    let run_id = group.servers[stale_index].connect().get_info_field("run_id");
    wait_until("the sentinels have seen the stale server", || {
        group.sentinels.iter().all(|sentinel| {
            let replies = sentinel.connect().call_pipeline(["SENTINEL MASTER g", "SENTINEL REPLICAS g"]);
            replies.iter().any(|reply| render_reply(reply).contains(&run_id))
        })
    });
    for index in (0..3).filter(|&index| index != stale_index) {
        group.servers[index].restart();
    }
    group.servers[group.wait_for_protected_master()].connect().wait_for_reply("INCR counter", "101");
    for server in &group.servers {
        server.connect().wait_for_reply("GET counter", "'101'");
    }
    group.assert_no_data_loss_event();
}

#[test]
fn intact_members_outrank_a_master_with_a_truncated_aof() {
    assert_rollback_loses_no_write(0, Signal::SIGKILL, truncate_aof);
}

#[test]
fn intact_members_outrank_a_master_whose_aof_was_restored_after_a_clean_stop() {
    assert_rollback_loses_no_write(0, Signal::SIGTERM, restore_aof);
}

#[test]
fn intact_members_outrank_a_master_whose_directory_was_restored() {
    assert_rollback_loses_no_write(0, Signal::SIGKILL, copy_data_files);
}

#[test]
fn intact_members_outrank_a_replica_whose_directory_was_restored() {
    assert_rollback_loses_no_write(1, Signal::SIGKILL, copy_data_files);
}

#[test]
fn empty_old_master_is_fenced_by_the_first_sentinel_that_connects() {
    let mut group = Group::start();
    group.servers[0].connect().assert_reply("SET k group", "OK");
    group.servers[0].kill();
    let new_master = group.wait_for_new_master(0);
    erase_data_files(group.servers[0].dir());
    fs::write(group.servers[0].dir().join(SERVER_CONFIG_FILE), format!("masterauth {PASSWORD}\n")).unwrap();
    group.sentinels.iter_mut().for_each(|sentinel| sentinel.signal(Signal::SIGSTOP));
    group.servers[0].restart();
    group.servers[0].connect().assert_reply("SET direct 1", "OK");

    group.sentinels.iter_mut().for_each(|sentinel| sentinel.signal(Signal::SIGCONT));
    group.servers[0].connect().wait_for_reply("SET direct 1", "-READONLY ...");
    group.servers[0].connect().wait_for_reply("ROLE", "['slave', ...]");
    group.servers[new_master].connect().wait_for_reply("MGET k direct", "['group', nil]");
    group.servers[0].connect().wait_for_reply("GET k", "'group'");
    start_from_preserved_data(&group.servers[0]).connect().assert_reply("GET direct", "'1'");
}

#[test]
fn cloned_member_directory_does_not_join_the_group_and_can_run_standalone() {
    let mut group = start_stable_group(|_, builder| builder);
    group.servers[0].connect().assert_reply("SET k cloned", "OK");
    let builder = prepare_kvd().args(["--replica-priority", "1"]);
    copy_data_files(group.servers[1].dir(), builder.dir());
    let clone = start_data_node(builder, None);
    clone.wait_for_log("copy");
    assert!(clone.connect().get_info_field("protection_reason").contains("GROUP LEAVE"));

    group.servers[0].connect().assert_reply("SET k live", "OK");
    group.servers[0].kill();
    let new_master = &group.servers[group.wait_for_new_master(0)];
    assert_eq!(new_master.connect().get_info_field("connected_slaves"), "1");
    clone.connect().assert_reply("GET k", "-MASTERDOWN ...");
    clone.connect().assert_transcript("GROUP LEAVE => OK\nGET k => 'cloned'\nSET own 1 => OK");
    new_master.connect().assert_reply("MGET k own", "['live', nil]");
}
