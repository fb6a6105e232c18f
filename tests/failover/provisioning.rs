//! Config files that are restored, and addresses that are reused.

use std::fs;

use kvd_testkit::{Server, erase_data_files, wait_until};

use crate::failover_group::load::WriteLoad;
use crate::failover_group::*;

#[test]
fn initial_config_files_do_not_revert_a_failover() {
    let mut group = Group::start();
    let replica_config = format!(
        "masterauth {PASSWORD}\nreplicaof {}\n",
        group.servers[0].address().to_string().replace(':', " ")
    );
    let server_configs = [format!("masterauth {PASSWORD}\n"), replica_config.clone(), replica_config];
    let sentinel_config = build_sentinel_config(&group.servers[0]).replace("g 5000", "g 7000");
    let restore_initial_configs = |group: &Group| {
        for (index, server_config) in server_configs.iter().enumerate() {
            fs::write(
                group.servers[index].dir().join(SERVER_CONFIG_FILE),
                format!("{server_config}maxclients 777\n"),
            )
            .unwrap();
            fs::write(group.sentinels[index].dir().join(SENTINEL_CONFIG_FILE), &sentinel_config).unwrap();
        }
    };
    let mut load = WriteLoad::start(&group);
    let master = load.crash_master(&mut group, 0);
    let epoch = get_group_field(&group.sentinels[0], "config-epoch");

    for index in 0..3 {
        restore_initial_configs(&group);
        assert!(group.sentinels[index].stop().success());
        group.sentinels[index].restart();
        if index != master {
            assert!(group.servers[index].stop().success());
            group.servers[index].restart();
        }
        assert_eq!(
            (group.wait_for_protected_master(), get_group_field(&group.sentinels[index], "config-epoch")),
            (master, epoch.clone())
        );
    }
    // The server with the most data is promoted, and a write in flight may reach a replica's AOF first.
    group.servers[master].connect().assert_reply("CLIENT PAUSE 60000 WRITE", "OK");
    wait_until("all servers have the same offset", || {
        let offsets = Vec::from_iter(
            group.servers.iter().map(|server| server.connect().get_info_field("master_repl_offset")),
        );
        offsets.iter().all(|offset| *offset == offsets[0])
    });
    group.sentinels.iter_mut().chain(&mut group.servers).for_each(Server::kill);
    restore_initial_configs(&group);
    group.sentinels.iter_mut().for_each(Server::restart);
    // The master starts first, because two other members would wait only 0.7 s for it.
    (0..3).for_each(|step| group.servers[(master + step) % 3].restart());
    assert_eq!(group.wait_for_protected_master(), master);
    assert_eq!(get_group_field(&group.sentinels[0], "failover-timeout"), "7000");
    group.servers[master].connect().assert_reply("CONFIG GET maxclients", "['maxclients', '777']");
    load.wait_for_progress();
    load.assert_no_lost_writes(&group.servers[master]);
}

#[test]
fn foreign_server_on_a_replica_address_is_not_reconfigured() {
    for is_protected in [false, true] {
        let mut group = Group::start();
        let mut foreign_server = group.servers.pop().unwrap();
        // It gets its data while no sentinel runs, as if that had happened on another address.
        group.sentinels.iter_mut().for_each(Server::kill);
        foreign_server.kill();
        erase_data_files(foreign_server.dir());
        fs::write(foreign_server.dir().join(SERVER_CONFIG_FILE), "").unwrap();
        foreign_server.restart();
        foreign_server.connect().assert_reply("SET foreign 1", "OK");
        let foreign_sentinels = Vec::from_iter(
            (0..2 * usize::from(is_protected))
                .map(|_| prepare_kvsentinel(&build_sentinel_config(&foreign_server)).start()),
        );
        let _foreign_replica = is_protected.then(|| start_data_node(prepare_kvd(), Some(&foreign_server)));
        wait_until("the foreign server's group is protected", || {
            !is_protected || foreign_server.connect().get_info_field("protection") == "protected"
        });
        group.sentinels.iter_mut().for_each(Server::restart);

        let expected_error = if is_protected { "another protected group" } else { "other data" };
        for sentinel in &group.sentinels {
            sentinel.connect().wait_for_reply(
                "SENTINEL REPLICAS g",
                &format!("[...'trouble', '...{expected_error}...'...]"),
            );
        }
        group.servers[0].connect().wait_for_reply("SET key 1", "OK");
        group.wait_until_protected();
        group.servers[0].kill();
        assert_eq!(group.wait_for_new_master(0), 1);
        foreign_server.connect().assert_transcript("ROLE => ['master', ...]\nKEYS * => ['foreign']");
        assert!(
            group.sentinels.iter().all(|sentinel| get_group_field(sentinel, "num-other-sentinels") == "2")
        );
        assert!(
            foreign_sentinels.iter().all(|sentinel| get_group_field(sentinel, "num-other-sentinels") == "1")
        );
    }
}

#[test]
fn invalid_state_file_fails_startup() {
    for (contents, expected_error) in
        [("{\"format\": 2, \"state\": 0}", "the file has format version 2"), ("{\"form", "EOF")]
    {
        let output = prepare_kvd().file("dump.group", contents).expect_startup_failure();
        assert!(output.contains("dump.group") && output.contains(expected_error), "{output}");
    }
}
