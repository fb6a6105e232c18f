//! Common operational faults, one per test.

use std::fs;

use kvd_testkit::{Client, Value, render_reply, wait_for, wait_until};

use crate::failover_group::{PASSWORD, SERVER_CONFIG_FILE};
use crate::hosts::{Hosts, Node};
use crate::network::{EXTERNAL_LOCATION, HOSTS, list_links};
use crate::workload::Workload;

/// Long enough that a stall of the machine does not remove a member that the test needs.
const LONG_SYNC_TIMEOUT: &str = "sync-timeout 2000";
const MASTER: Node = Node::Server(0);

/// Partitions the master's host with its clients, and waits until a replica is promoted.
fn partition_master(hosts: &Hosts, master: usize) -> Workload {
    let workload = Workload::start(hosts, 1);
    hosts.connector.network.cut_links(&list_links(master));
    let other_host = (master + 1) % HOSTS.len();
    wait_for("a replica is promoted", || {
        hosts.connector.get_master_host(other_host, other_host).filter(|&new_master| new_master != master)
    });
    workload
}

#[test]
#[ignore = "needs root, iproute2 and nftables"]
fn partitioned_master_acknowledges_no_write_and_rejoins() {
    let hosts = Hosts::start(1000, LONG_SYNC_TIMEOUT);
    let old_master = hosts.wait_until_protected();
    let workload = partition_master(&hosts, old_master);
    workload.wait_for_progress();
    let reply = hosts.try_call(Node::Server(old_master), "SET stray 1");
    std::assert_matches!(reply, None | Some(Value::Error(_)));
    hosts.connector.network.restore_links();
    workload.stop_and_verify(&hosts);
    hosts.connect(Node::Server(old_master)).assert_reply("GET stray", "nil");
}

#[test]
#[ignore = "needs root, iproute2 and nftables"]
fn without_protection_the_same_partition_fails_every_check() {
    let hosts = Hosts::start(2000, "lossless-failover no");
    let old_master = wait_for("the sentinels have discovered the group", || {
        let is_known = |field| hosts.get_agreed_field(field).as_deref() == Some("2");
        let master = hosts
            .get_agreed_master()
            .filter(|_| is_known("num-slaves") && is_known("num-other-sentinels"))?;
        let mut replicas = HOSTS.into_iter().filter(|&host| host != master);
        replicas.all(|host| hosts.has_info_lines(host, &["master_link_status:up"])).then_some(master)
    });
    let workload = partition_master(&hosts, old_master);
    wait_until("a register is not linearizable", || workload.lock_history().check_registers().is_err());
    wait_until("the lock is held twice", || workload.lock_history().check_lock().is_err());
    hosts.connector.network.restore_links();
    wait_until("the old master is demoted", || hosts.has_info_lines(old_master, &["master_link_status:up"]));
    assert!(!workload.find_lost_additions().is_empty());
}

#[test]
#[ignore = "needs root, iproute2 and nftables"]
fn an_old_master_that_returns_empty_after_dropped_packets_acknowledges_no_write() {
    let mut hosts = Hosts::start(1000, LONG_SYNC_TIMEOUT);
    assert_eq!(hosts.wait_until_protected(), 0);
    hosts.connect(MASTER).assert_reply("SET k group", "OK");
    // Its host's sentinel would reach it through any partition.
    hosts.daemon_mut(Node::Sentinel(0)).kill();
    hosts.connector.network.cut_links(&list_links(0));
    hosts.wipe_node(MASTER);
    fs::write(hosts.daemon_mut(MASTER).dir().join(SERVER_CONFIG_FILE), format!("masterauth {PASSWORD}\n"))
        .unwrap();
    wait_for("a replica is promoted", || {
        hosts.connector.get_master_host(1, 1).filter(|&new_master| new_master != 0)
    });
    wait_until("the sentinels report the old master as disconnected", || {
        [1, 2].into_iter().all(|host| {
            let replicas = hosts.try_call(Node::Sentinel(host), "SENTINEL REPLICAS g");
            replicas.is_some_and(|replicas| render_reply(&replicas).contains("disconnected"))
        })
    });

    hosts.connector.network.restore_links();
    hosts.respawn(MASTER);
    wait_until("the old master replicates from the new one", || {
        std::assert_matches!(hosts.try_call(MASTER, "SET direct 1"), None | Some(Value::Error(_)));
        hosts.has_info_lines(0, &["master_link_status:up"])
    });
    wait_until("the old master has the group's data", || {
        hosts.try_call(MASTER, "GET k").is_some_and(|reply| reply.as_str() == Some("group"))
    });
}

#[test]
#[ignore = "needs root, iproute2 and nftables"]
fn master_that_reaches_only_its_sentinels_transfers_its_role_to_the_replicas() {
    let mut hosts = Hosts::start_with_sentinels_at([EXTERNAL_LOCATION; 3], 5000, "sync-timeout 1000");
    assert_eq!(hosts.wait_until_protected(), 0);
    let workload = Workload::start(&hosts, 1);
    // Each link loses one direction.
    hosts.connector.network.cut_links(&[(0, 1), (2, 0)]);
    let new_master =
        wait_for("a replica is the master", || hosts.get_agreed_master().filter(|&host| host != 0));
    wait_until("both replicas are members", || {
        hosts.has_info_lines(new_master, &["protection:protected", "sync_members:2"])
    });
    hosts.daemon_mut(MASTER).kill();
    workload.wait_for_progress();
    hosts.connector.network.restore_links();
    hosts.respawn(MASTER);
    workload.stop_and_verify(&hosts);
}

fn overwrite_keys(client: &mut Client, keys: impl Iterator<Item = usize>, value: &str) {
    for key in keys {
        client.send_args(&["SET", &format!("key:{key}"), value]);
    }
    client.send("PING");
    loop {
        match client.receive() {
            Value::Status(status) if status == "PONG" => return,
            reply => assert_eq!(reply, Value::Status("OK".into())),
        }
    }
}

#[test]
#[ignore = "needs root, iproute2 and nftables"]
fn partitioned_replica_is_removed_and_not_promoted() {
    let limits = "repl-backlog-size 1mb\nclient-output-buffer-limit replica 4mb 0 0";
    let mut hosts = Hosts::start(5000, &format!("{LONG_SYNC_TIMEOUT}\n{limits}"));
    hosts.connect(Node::Server(2)).assert_reply("CONFIG SET replica-priority 1", "OK");
    assert_eq!(hosts.wait_until_protected(), 0);
    let workload = Workload::start(&hosts, 1);
    hosts.connector.network.cut_links(&list_links(2));
    wait_until("the partitioned replica is removed from the members", || {
        hosts.has_info_lines(0, &["sync_members:2"])
    });
    workload.wait_for_progress();

    let mut client = hosts.connect(MASTER);
    let used_memory_before = client.get_info_int("used_memory");
    let value = "x".repeat(64 << 10);
    (0..64).for_each(|_| overwrite_keys(&mut client, 0..8, &value));
    wait_until("the master's memory has grown by less than half of the 32 MiB written", || {
        client.get_info_int("used_memory") - used_memory_before < 16 << 20
    });
    client.assert_reply("SET last 1", "OK");

    wait_until("the other replica is a member", || hosts.has_info_lines(0, &["sync_members:2"]));
    hosts.daemon_mut(MASTER).kill();
    hosts.connector.network.restore_links();
    assert_eq!(
        wait_for("a replica is promoted", || hosts.get_agreed_master().filter(|&new_master| new_master != 0)),
        1
    );
    hosts.respawn(MASTER);
    workload.stop_and_verify(&hosts);
    hosts.connect(Node::Server(2)).assert_reply("GET last", "'1'");
}

#[test]
#[ignore = "needs root, iproute2 and nftables"]
fn a_save_a_rewrite_and_a_full_sync_under_overwrites_cause_no_failover() {
    const KEY_COUNT: usize = 10_000;
    let mut hosts = Hosts::start(5000, &format!("{LONG_SYNC_TIMEOUT}\nauto-aof-rewrite-percentage 0"));
    assert_eq!(hosts.wait_until_protected(), 0);
    let epoch = wait_for("the sentinels agree on config-epoch", || hosts.get_agreed_field("config-epoch"));
    // A failover would close these connections.
    let mut writer = hosts.connect(MASTER);
    let mut operator = hosts.connect(MASTER);
    let mut batch_count = 0;
    let mut write_batch = || {
        let keys = (0..100).map(|index| (batch_count * 100 + index) % KEY_COUNT);
        overwrite_keys(&mut writer, keys, &format!("{batch_count:01000}"));
        batch_count += 1;
    };
    (0..KEY_COUNT / 100).for_each(|_| write_batch());

    std::thread::scope(|scope| {
        let (_stop_sender, stop_receiver) = std::sync::mpsc::channel::<()>();
        scope.spawn(move || {
            while stop_receiver.try_recv() == Err(std::sync::mpsc::TryRecvError::Empty) {
                write_batch();
            }
        });
        for (command, counter_field, in_progress_field, status_field) in [
            ("BGSAVE", "rdb_saves", "rdb_bgsave_in_progress", "rdb_last_bgsave_status"),
            ("BGREWRITEAOF", "aof_rewrites", "aof_rewrite_in_progress", "aof_last_bgrewrite_status"),
        ] {
            let count_before = operator.get_info_int(counter_field);
            operator.assert_reply(command, "Background ...");
            wait_until(command, || {
                operator.get_info_int(counter_field) > count_before
                    && operator.get_info_int(in_progress_field) == 0
            });
            assert_eq!(operator.get_info_field(status_field), "ok");
        }
        let count_before = operator.get_info_int("sync_full");
        hosts.wipe_node(Node::Server(2));
        hosts.respawn(Node::Server(2));
        wait_until("the full sync is done", || hosts.has_info_lines(2, &["master_link_status:up"]));
        assert!(operator.get_info_int("sync_full") > count_before);
    });

    assert_eq!(hosts.wait_until_protected(), 0);
    assert_eq!(
        wait_for("the sentinels agree on config-epoch", || hosts.get_agreed_field("config-epoch")),
        epoch
    );
    hosts.wait_until_digests_match();
    operator.assert_reply("DBSIZE", &KEY_COUNT.to_string());
}
