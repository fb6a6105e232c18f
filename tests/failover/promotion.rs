//! Failovers of real groups.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use crate::failover_group::*;
use kvd_testkit::{Peer, Signal, wait_until};

#[test]
fn crashed_master_is_replaced_and_returns_as_a_replica() {
    let mut group = Group::start();
    let mut subscribers: Vec<_> =
        group.sentinels.iter().map(|sentinel| subscribe_to_events(sentinel, "+switch-master")).collect();
    let new_master = group.crash_and_restart_master();
    let old_port = group.servers[0].port();
    let new_port = group.servers[new_master].port();

    for subscriber in &mut subscribers {
        subscriber.assert_next_reply(&format!("[..., 'g 127.0.0.1 {old_port} 127.0.0.1 {new_port}']"));
    }
    for sentinel in &group.sentinels {
        assert_eq!(get_group_field(sentinel, "port"), new_port.to_string());
        let expected_config = build_sentinel_config(&group.servers[new_master]);
        wait_until("the monitor line is rewritten in place", || {
            sentinel.read_file(SENTINEL_CONFIG_FILE) == expected_config
        });
    }
    for (index, server) in group.servers.iter().enumerate() {
        let expected_line = (index != new_master).then(|| format!("replicaof 127.0.0.1 {new_port}"));
        wait_until("the replicaof line is rewritten", || {
            server.read_file(SERVER_CONFIG_FILE).lines().find(|line| line.starts_with("replicaof"))
                == expected_line.as_deref()
        });
    }
    let expected_events =
        ["+sdown", "+odown", "+elected-leader", "+selected-slave", "+promoted-slave", "+failover-end "];
    wait_until("the leader has logged every step", || {
        let read_logs = || group.sentinels.iter().map(|sentinel| sentinel.read_log());
        read_logs().any(|log| expected_events.iter().all(|event| log.contains(event)))
    });
    for forbidden_text in [PASSWORD, "-slaveof-failed"] {
        assert!(group.sentinels.iter().all(|sentinel| !sentinel.read_log().contains(forbidden_text)));
    }
}

#[test]
fn frozen_master_is_replaced_and_closes_its_clients_on_resume() {
    let mut group = Group::start_unprotected();
    let mut idle_client = group.servers[0].connect();
    group.servers[0].signal(Signal::SIGSTOP);
    let new_master = group.wait_for_new_master(0);
    group.servers[0].signal(Signal::SIGCONT);
    assert_eq!(idle_client.wait_until_closed(), b"");
    group.wait_until_replicating(0, new_master);
}

#[test]
fn operator_fails_over_to_the_replica_with_the_best_priority() {
    let priorities = ["100", "50", "10"];
    let prepare_server = |index: usize| prepare_kvd().args(["--replica-priority", priorities[index]]);
    let group = Group::start_with_servers(prepare_server);
    group.sentinels[1].connect().assert_reply("SENTINEL FAILOVER g", "OK");
    assert_eq!(group.wait_for_new_master(0), 2);
    group.wait_until_replicating(0, 2);
}

#[test]
fn unsynced_old_master_ranks_below_a_synced_replica() {
    let priorities = ["1", "50", "100"];
    let prepare_server =
        |index: usize| prepare_unprotected_kvd().args(["--replica-priority", priorities[index]]);
    let mut group = Group::start_with_servers(prepare_server);
    group.servers[0].connect().assert_reply("CONFIG SET masterauth mistyped", "OK");
    // The other replica must be reconfigured without waiting for the old master's sync or for this timeout.
    for sentinel in &group.sentinels {
        sentinel.connect().assert_reply("SENTINEL SET g failover-timeout 600000", "OK");
    }
    group.sentinels[0].connect().assert_reply("SENTINEL FAILOVER g", "OK");
    assert_eq!(group.wait_for_new_master(0), 1);
    group.servers[0].wait_for_log("the master refuses masterauth");
    for sentinel in &group.sentinels {
        sentinel.connect().wait_for_reply("SENTINEL MASTER g", "[...'role-reported', 'master'...]");
    }
    group.servers[1].connect().assert_transcript("SET kept 1 => OK\nWAIT 1 0 => 1");
    group.servers[1].kill();
    let old_port = group.servers[1].port();
    wait_until("the sentinel reports another master", || get_master_port(&group.sentinels[0]) != old_port);
    assert_eq!(get_master_port(&group.sentinels[0]), group.servers[2].port());
}

#[test]
fn read_only_initial_config_does_not_revert_a_failover() {
    let mut group = Group::start();
    let initial_config = build_sentinel_config(&group.servers[0]);
    let ids: Vec<_> =
        group.sentinels.iter().map(|sentinel| sentinel.connect().call_text("SENTINEL MYID")).collect();
    let new_master = group.crash_and_restart_master();
    let epoch = get_group_field(&group.sentinels[0], "config-epoch");
    for sentinel in &mut group.sentinels {
        assert!(sentinel.stop().success());
        let path = sentinel.dir().join(SENTINEL_CONFIG_FILE);
        fs::write(&path, initial_config.replace("g 5000", "g 7000")).unwrap();
        fs::set_permissions(&path, fs::Permissions::from_mode(0o444)).unwrap();
    }
    // Each sentinel starts alone, so that its state comes only from its own files.
    for (sentinel, id) in group.sentinels.iter_mut().zip(&ids) {
        sentinel.restart();
        assert_eq!(get_master_port(sentinel), group.servers[new_master].port());
        assert_eq!(&sentinel.connect().call_text("SENTINEL MYID"), id);
        let fields = ["config-epoch", "num-slaves", "num-other-sentinels", "failover-timeout"];
        assert_eq!(fields.map(|name| get_group_field(sentinel, name)), [&epoch, "2", "2", "7000"]);
        sentinel.kill();
    }
    group.sentinels.iter_mut().for_each(|sentinel| sentinel.restart());
    group.servers[new_master].kill();
    group.wait_for_new_master(new_master);
}

#[test]
fn two_of_three_sentinels_fail_over_and_one_does_not() {
    let mut group = Group::start();
    group.sentinels[0].connect().assert_reply("SENTINEL SET g quorum 1", "OK");
    group.sentinels.truncate(2);
    group.sentinels[1].kill();
    group.servers[0].kill();
    group.sentinels[0].wait_for_log("-failover-abort-not-elected");
    group.sentinels[0].connect().wait_for_reply("SENTINEL CKQUORUM g", "-NOQUORUM 1 usable...majority...");
    assert_eq!(get_master_port(&group.sentinels[0]), group.servers[0].port());
    group.sentinels[1].restart();
    group.wait_for_new_master(0);
}

#[test]
fn master_configured_by_host_name_counts_once_after_a_failover() {
    let prepare_sentinel = |_, config: &str| prepare_kvsentinel(&config.replace("127.0.0.1", "localhost"));
    let mut group = Group::start_with(|_| prepare_kvd(), prepare_sentinel);
    let address = format!("['127.0.0.1', '{}']", group.servers[0].port());
    group.sentinels[0].connect().assert_reply("SENTINEL GET-MASTER-ADDR-BY-NAME g", &address);
    group.crash_and_restart_master();
    for sentinel in &group.sentinels {
        let synced_pattern = "...'master-link-status', 'ok'...";
        sentinel
            .connect()
            .wait_for_reply("SENTINEL REPLICAS g", &format!("[[{synced_pattern}], [{synced_pattern}]]"));
        assert_eq!(get_group_field(sentinel, "num-slaves"), "2");
    }
}

#[test]
#[ignore = "needs Redis and Valkey"]
fn manages_redis_and_valkey_servers() {
    for peer in Peer::ALL {
        let mut group = Group::start_with_servers(|_| peer.prepare_server());
        let new_master = group.crash_and_restart_master();
        let line = format!(" 127.0.0.1 {}", group.servers[new_master].port());
        wait_until("the old master's config is rewritten", || {
            group.servers[0].read_file(SERVER_CONFIG_FILE).contains(&line)
        });
    }
}

#[test]
#[ignore = "needs Redis"]
fn rejected_slaveof_is_reported() {
    let prepare_server = |_| Peer::Redis.prepare_server().args(["--rename-command", "SLAVEOF", ""]);
    let group = Group::start_with_servers(prepare_server);
    group.sentinels[0].connect().assert_reply("SENTINEL FAILOVER g", "OK");
    group.sentinels[0].wait_for_log("-slaveof-failed");
}
