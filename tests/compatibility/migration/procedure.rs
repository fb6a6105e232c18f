//! The complete procedure of docs/migration.md: migration, rollback and a second migration.

use std::fs;
use std::path::Path;
use std::process::Command;

use kvd_testkit::{Peer, Server, wait_until};

use super::sentinels::{for_each_peer, replace_sentinels, shorten_sentinel_periods};
use super::tools::run_example;
use crate::failover_group::load::WriteLoad;
use crate::failover_group::*;
use kvd_testkit::blocks::read_block;

/// The sentinels that replace it keep its `down-after-milliseconds`, with which a stall of the machine causes no
/// failover.
fn configure_peer_sentinel(sentinel: &Server) {
    shorten_sentinel_periods(sentinel);
    sentinel.connect().assert_reply("SENTINEL SET g down-after-milliseconds 20000", "OK");
}

/// Restarts the replica `index` as `program`, on the same files.
fn replace_replica(group: &mut Group, index: usize, master: usize, program: &Path) {
    let server = &mut group.servers[index];
    wait_until("the config file names the master", || server.read_file("server.conf").contains("replicaof"));
    server.connect().send("SHUTDOWN SAVE");
    assert!(server.wait().success());
    let run_block = |selector| {
        let script = read_block("docs/migration.md", selector).replace("redis.conf", "server.conf");
        assert!(
            Command::new("sh").args(["-ec", &script]).current_dir(server.dir()).status().unwrap().success()
        );
    };
    // With this line, which the peers reject, a stall of the machine removes no member.
    const TIMEOUT_LINE: &str = "sync-timeout 3000\n";
    let config_path = server.dir().join("server.conf");
    let config = server.read_file("server.conf").replace(TIMEOUT_LINE, "");
    if program == env!("CARGO_BIN_EXE_kvd") {
        fs::write(config_path, config + TIMEOUT_LINE).unwrap();
    } else {
        fs::write(config_path, config).unwrap();
        run_block("dump.group");
    }
    // Valkey cannot load kvd's files, because the data has a field TTL.
    if program == Peer::Valkey.get_tool_path("server") {
        run_block("dump.rdb");
    }
    server.restart_with_program(program);
    group.wait_until_replicating(index, master);
    group.wait_until_discovered();
}

#[test]
#[ignore = "needs Redis and Valkey"]
fn running_group_migrates_to_kvd_and_back_without_loss() {
    for_each_peer(|peer| {
        let kvd_path = Path::new(env!("CARGO_BIN_EXE_kvd"));
        let mut group =
            Group::start_with(|_| peer.prepare_server(), |_, config| peer.prepare_sentinel(config));
        group.sentinels.iter().for_each(configure_peer_sentinel);
        let mut load = WriteLoad::start(&group);
        group.servers[0].connect().assert_reply("HSETEX hash PXAT 4102444800000 FIELDS 1 field v", "1");
        // One server keeps its AOF under Redis and Valkey too.
        group.servers[2].connect().assert_reply("CONFIG SET appendonly yes", "OK");
        group.servers[2].connect().wait_for_reply("INFO persistence", "'...aof_rewrite_in_progress:0...'");
        let config = group.servers[2].read_file("server.conf") + "appendonly yes\n";
        fs::write(group.servers[2].dir().join("server.conf"), config).unwrap();

        run_example(&group.sentinels[0], "--json").assert_matches(0, &[r#""verdict":"ready""#]);
        [1, 2].into_iter().for_each(|index| replace_replica(&mut group, index, 0, kvd_path));
        replace_sentinels(&mut group, KVSENTINEL);
        assert_eq!(get_group_field(&group.sentinels[0], "protection-reason"), "the master is not a kvd");
        load.switch_over(&group, 0, 0, &group.servers[1].address().to_string());
        group.is_protected = true;
        group.wait_until_protected();
        replace_replica(&mut group, 0, 1, kvd_path);
        assert_eq!(get_group_field(&group.sentinels[0], "sync-members"), "3");
        let master = load.crash_master(&mut group, 1);

        let [peer_server_path, peer_sentinel_path] =
            ["server", "sentinel"].map(|tool| peer.get_tool_path(tool));
        let [peer_master, other_replica] = [1, 2].map(|offset| (master + offset) % 3);
        run_example(&group.sentinels[0], "kvsentinel rollback")
            .assert_matches(1, &["runs Redis or Valkey; start one"]);
        replace_replica(&mut group, peer_master, master, &peer_server_path);
        run_example(&group.sentinels[0], "kvsentinel rollback").assert_matches(0, &["is the master of g"]);
        group.is_protected = false;
        assert_eq!(group.wait_for_new_master(master), peer_master);
        load.wait_for_progress();
        run_example(&group.sentinels[0], "kvsentinel rollback")
            .assert_matches(0, &["already runs Redis or Valkey"]);
        assert!(!group.servers[master].read_file("server.conf").contains("lossless-failover"));
        for index in [other_replica, master] {
            replace_replica(&mut group, index, peer_master, &peer_server_path);
        }
        replace_sentinels(&mut group, peer_sentinel_path);
        load.wait_for_progress();

        // The files that the rollback left must not prevent a second migration.
        group.sentinels.iter().for_each(configure_peer_sentinel);
        let replicas = Vec::from_iter((0..3).filter(|&index| index != peer_master));
        replicas.iter().for_each(|&index| replace_replica(&mut group, index, peer_master, kvd_path));
        replace_sentinels(&mut group, KVSENTINEL);
        let master =
            load.switch_over(&group, 0, peer_master, &group.servers[replicas[0]].address().to_string());
        group.is_protected = true;
        group.wait_until_protected();
        replace_replica(&mut group, peer_master, master, kvd_path);
        group.servers[master].connect().assert_reply("HPEXPIRETIME hash FIELDS 1 field", "[4102444800000]");
        load.assert_no_lost_writes(&group.servers[master]);
    });
}

#[test]
#[ignore = "needs Redis and Valkey"]
fn peer_sentinel_prevents_bootstrap_but_cannot_end_protection() {
    for_each_peer(|peer| {
        let prepare_sentinel = |index, config: &str| {
            let config = &extend_down_after(config);
            if index == 0 { peer.prepare_sentinel(config) } else { prepare_kvsentinel(config) }
        };
        let mut group = Group::start_with(|_| prepare_stable_kvd(), prepare_sentinel);
        assert_eq!(get_group_field(&group.sentinels[1], "protection"), "unprotected");
        assert!(get_group_field(&group.sentinels[1], "protection-reason").contains("is not a kvsentinel"));
        replace_sentinels(&mut group, KVSENTINEL);
        group.wait_until_protected();

        let late_sentinel = peer.prepare_sentinel(&build_sentinel_config(&group.servers[0])).start();
        wait_until("the new sentinel is discovered", || {
            get_group_field(&group.sentinels[0], "num-other-sentinels") == "3"
        });
        let load = WriteLoad::start(&group);
        group.servers[0].kill();
        let new_master = group.wait_for_new_master(0);
        wait_until("the new sentinel reports the new master", || {
            get_master_port(&late_sentinel) == group.servers[new_master].port()
        });
        assert_eq!(get_group_field(&group.sentinels[0], "voters"), "3");
        load.assert_no_lost_writes(&group.servers[new_master]);
    });
}
