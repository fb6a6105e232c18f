//! Sentinels that are replaced or removed, or that have no majority.

use std::fs;

use kvd_testkit::{Server, erase_data_files, wait_until};

use crate::failover_group::load::WriteLoad;
use crate::failover_group::*;
use crate::wait_for_reason;

fn wait_for_voters(group: &Group, expected_count: &str) {
    wait_until(&format!("every sentinel reports {expected_count} voters"), || {
        group.sentinels.iter().all(|sentinel| get_group_field(sentinel, "voters") == expected_count)
    });
}

#[test]
fn sentinels_are_replaced_one_by_one_on_the_same_or_a_new_address() {
    let mut group = Group::start();
    let load = WriteLoad::start(&group);
    for index in 0..3 {
        group.sentinels[index].kill();
        erase_data_files(group.sentinels[index].dir());
        group.sentinels[index].restart();
        let id = group.sentinels[index].connect().call_text("SENTINEL MYID");
        group.sentinels[index].connect().wait_for_reply("SENTINEL RECORD g", &format!("'...{id}...'"));
        wait_for_voters(&group, "3");
    }
    for index in 0..3 {
        let replaced_sentinel = std::mem::replace(
            &mut group.sentinels[index],
            prepare_kvsentinel(&build_sentinel_config(&group.servers[0])).start(),
        );
        wait_for_voters(&group, "4");
        let forget_command = format!("SENTINEL FORGET g {}", replaced_sentinel.address());
        group.sentinels[index].connect().wait_for_reply(&forget_command, "-ERR That node still answers...");
        drop(replaced_sentinel);
        group.sentinels[index].connect().wait_for_reply("SENTINEL CKQUORUM g", "OK 3 usable...");
        group.sentinels[index].connect().wait_for_reply(&forget_command, "OK");
        wait_for_voters(&group, "3");
    }
    group.servers[2] = start_data_node(prepare_kvd(), Some(&group.servers[0]));
    group.wait_for_protected_master();
    group.servers[0].kill();
    let new_master = group.wait_for_new_master(0);
    load.assert_no_lost_writes(&group.servers[new_master]);
}

#[test]
fn unreachable_voters_and_reset_do_not_reduce_the_majority() {
    let mut group = Group::start();
    group.sentinels[0].connect().assert_reply("SENTINEL SET g quorum 1", "OK");
    group.sentinels[1..].iter_mut().for_each(Server::kill);
    let mut client = group.sentinels[0].connect();
    client.assert_reply("SENTINEL RESET g", "1");
    client.wait_for_reply("SENTINEL CKQUORUM g", "-NOQUORUM 1 usable...");
    wait_for_reason(&group.sentinels[0], "degraded", "only 1 of the 3 voting sentinels");
    assert_eq!(get_group_field(&group.sentinels[0], "voters"), "3");
}

#[test]
fn master_forces_reconfiguration_when_all_sentinels_are_new() {
    let mut group = Group::start();
    group.servers[0].connect().assert_reply("SET kept 1", "OK");
    group.sentinels.clear();
    group
        .sentinels
        .extend((0..3).map(|_| prepare_kvsentinel(&build_sentinel_config(&group.servers[0])).start()));
    group.wait_for_protected_master();
    group.crash_and_restart_master();
}

#[test]
fn sentinel_remove_resigns_the_vote_and_monitor_adopts_the_configuration() {
    let mut group = Group::start();
    let departing_sentinel = group.sentinels.pop().unwrap();
    departing_sentinel.connect().assert_reply("SENTINEL REMOVE g", "OK");
    wait_for_voters(&group, "2");
    departing_sentinel.connect().assert_transcript(&format!(
        "SENTINEL MONITOR g 127.0.0.1 {} 2 => OK\nSENTINEL SET g auth-pass {PASSWORD} => OK",
        group.servers[1].port()
    ));
    group.sentinels.push(departing_sentinel);
    wait_for_voters(&group, "3");
    assert_eq!(get_master_port(&group.sentinels[2]), group.servers[0].port());
}

#[test]
fn one_of_two_hosts_does_not_fail_over_until_forced() {
    let master = start_data_node(prepare_kvd(), None);
    let replica = start_data_node(prepare_kvd(), Some(&master));
    let sentinel_config = build_sentinel_config(&master).replace(" 2\n", " 1\n");
    let [first_sentinel, second_sentinel] = [(); 2].map(|()| prepare_kvsentinel(&sentinel_config).start());
    wait_until("both sentinels are voters and both servers are members", || {
        get_group_field(&second_sentinel, "voters") == "2"
            && get_group_field(&second_sentinel, "sync-members") == "2"
    });
    wait_for_reason(&second_sentinel, "protected", "");
    master.connect().assert_reply("SET kept 1", "OK");
    drop((first_sentinel, master));
    wait_for_reason(
        &second_sentinel,
        "waiting",
        "only 1 of the voting sentinels can be reached, and a failover needs 2",
    );
    assert_eq!(replica.connect().get_info_field("role"), "slave");

    second_sentinel.connect().wait_for_reply("SENTINEL FAILOVER g FORCE", "OK");
    wait_until("the forced server is promoted", || get_master_port(&second_sentinel) == replica.port());
    replica.connect().wait_for_reply("INCR kept", "2");
    assert!(fs::read_to_string(replica.dir().join("dump.group")).unwrap().contains("\"format\": 1"));
}
