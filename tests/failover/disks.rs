//! Disks that fill up, hang or fail while the group has healthy servers.

use std::fs;

use kvd_testkit::{Disk, wait_for, wait_until};

use crate::failover_group::load::WriteLoad;
use crate::failover_group::*;
use crate::start_stable_group;

fn start_group_on_disks() -> ([Disk; 3], Group) {
    let disks = [(); 3].map(|()| Disk::without_shadow_copies());
    let group = start_stable_group(|index, builder| builder.disk(&disks[index]));
    wait_until("the master reports sync_every_write:0", || {
        group.servers[0].connect().get_info_field("sync_every_write") == "0"
    });
    (disks, group)
}

/// Blocks writes while an fsync is blocked, so that they run on the AOF writer thread and not on an I/O
/// thread.
fn hang_during_fsync(disk: &Disk) {
    disk.block_syncs(true);
    disk.wait_until_blocked();
    disk.block_writes(true);
}

/// Server 1 has had no write since the fault, so it has not detected the fault when it is selected.
fn assert_failover_skips_faulty_member(inject_fault: fn(&Disk)) {
    let (disks, mut group) = start_group_on_disks();
    group.servers[0].connect().assert_reply("SET k v", "OK");
    inject_fault(&disks[1]);
    group.servers[0].kill();
    let load = WriteLoad::start(&group);
    group.wait_until_master(2);
    group.servers[2].connect().assert_reply("GET k", "'v'");
    disks[1].clear_faults();
    group.servers[0].restart();
    load.assert_no_lost_writes(&group.servers[group.wait_for_protected_master()]);
    group.assert_no_data_loss_event();
}

#[test]
fn the_next_member_is_promoted_if_the_preferred_one_has_a_full_disk() {
    assert_failover_skips_faulty_member(|disk| disk.set_full(true));
}

#[test]
fn the_next_member_is_promoted_if_the_preferred_one_has_a_read_only_disk() {
    assert_failover_skips_faulty_member(|disk| disk.set_read_only(true));
}

#[test]
fn the_next_member_is_promoted_if_the_preferred_one_has_a_hung_disk() {
    assert_failover_skips_faulty_member(|disk| disk.block_writes(true));
}

fn assert_master_is_replaced(inject_fault: fn(&Disk)) {
    let (disks, group) = start_group_on_disks();
    // The master's process is alive, so its replacement must not depend on `down-after-milliseconds`.
    group.send_to_all_sentinels("SENTINEL SET g down-after-milliseconds 600000");
    let load = WriteLoad::start(&group);
    inject_fault(&disks[0]);
    let new_master = wait_for("a replica is promoted", || {
        (1..3).find(|&index| get_master_port(&group.sentinels[0]) == group.servers[index].port())
    });
    group.servers[new_master].connect().wait_for_reply("SET k v", "OK");
    disks[0].clear_faults();
    load.wait_for_progress();
    load.assert_no_lost_writes(&group.servers[group.wait_for_protected_master()]);
    group.assert_no_data_loss_event();
}

#[test]
fn a_master_whose_disk_hangs_during_an_fsync_is_replaced() {
    assert_master_is_replaced(hang_during_fsync);
}

#[test]
fn a_master_whose_disk_hangs_with_the_engine_locked_is_replaced() {
    assert_master_is_replaced(|disk| disk.block_writes(true));
}

#[test]
fn a_master_whose_disk_turns_read_only_is_replaced() {
    assert_master_is_replaced(|disk| disk.set_read_only(true));
}

#[test]
fn master_whose_snapshot_fails_switches_over_and_stays_a_member() {
    let group = start_stable_group(|_, builder| builder.args(["--save", "3600 1"]));
    let load = WriteLoad::start(&group);
    fs::create_dir(group.servers[0].dir().join("dump.rdb")).unwrap();
    group.servers[0].connect().assert_reply("BGSAVE", "Background saving started");
    group.wait_for_new_master(0);
    load.wait_for_progress();
    load.assert_no_lost_writes(&group.servers[group.wait_for_protected_master()]);
    assert_eq!(group.servers[0].connect().get_info_field("rdb_last_bgsave_status"), "err");
}

#[test]
fn reads_continue_when_all_disks_are_full() {
    let (disks, group) = start_group_on_disks();
    group.servers[0].connect().assert_reply("SET k v", "OK");
    let load = WriteLoad::start(&group);
    disks.iter().for_each(|disk| disk.set_full(true));
    let connect_to_master = || {
        let port = get_master_port(&group.sentinels[0]);
        group.servers.iter().find(|server| server.port() == port).unwrap().connect()
    };
    wait_until("the master refuses writes", || {
        connect_to_master().get_info_field("write_blocker") == "aof-failed"
    });
    // A master that cannot commit stops serving after 2 s, so the reads span more than that.
    let mut read_count = 0;
    wait_until("80 reads in a row succeed", || {
        let is_served = connect_to_master().try_call("GET k").is_ok_and(|reply| reply.as_str() == Some("v"));
        read_count = if is_served { read_count + 1 } else { 0 };
        read_count == 80
    });
    connect_to_master().assert_reply("SET k w", "-MISCONF ...");
    assert!(!get_group_field(&group.sentinels[0], "protection-reason").contains("FORCE"));
    disks.iter().for_each(Disk::clear_faults);
    load.wait_for_progress();
    load.assert_no_lost_writes(&group.servers[group.wait_for_protected_master()]);
    group.assert_no_data_loss_event();
}

#[test]
fn replica_whose_disk_stalls_is_removed_from_the_members() {
    let (disks, group) = start_group_on_disks();
    let load = WriteLoad::start(&group);
    hang_during_fsync(&disks[1]);
    let mut client = group.servers[0].connect();
    client.assert_reply("INCR counter", "1");
    wait_until("the replica is removed from the members", || client.get_info_field("sync_members") == "2");
    assert!(!group.servers[0].read_log().contains("behind the master for 5 s"));
    group.servers[1].connect().wait_for_reply("INFO replication", "'...its AOF has been blocked...'");
    disks[1].clear_faults();
    load.assert_no_lost_writes(&group.servers[group.wait_for_protected_master()]);
}

#[test]
fn info_reports_the_write_blocker() {
    let server = prepare_kvd().start();
    let mut client = server.connect();
    for (command, undo_command, expected_blocker) in [
        ("CLIENT PAUSE 600000 WRITE", "CLIENT UNPAUSE", "paused"),
        ("CONFIG SET maxmemory 1", "CONFIG SET maxmemory 0", "out-of-memory"),
        ("CONFIG SET min-replicas-to-write 1", "CONFIG SET min-replicas-to-write 0", "too-few-replicas"),
    ] {
        client.assert_transcript(&format!("SET k v => OK\n{command} => OK"));
        assert_eq!(client.get_info_field("write_blocker"), expected_blocker);
        client.assert_reply(undo_command, "OK");
        assert_eq!(client.get_info_field("write_blocker"), "");
    }
}
