//! Each sentinel implementation with each server implementation, and replacing one sentinel with the other.

use kvd_testkit::{Peer, Server, wait_until};

use crate::failover_group::load::WriteLoad;
use crate::failover_group::*;

/// Runs `scenario` for Redis and Valkey in parallel.
pub fn for_each_peer(scenario: impl Fn(Peer) + Sync) {
    std::thread::scope(|scope| {
        for peer in Peer::ALL {
            let scenario = &scenario;
            std::thread::Builder::new()
                .name(peer.name().into())
                .spawn_scoped(scope, move || scenario(peer))
                .unwrap();
        }
    });
}

/// Shortens a Redis or Valkey sentinel's periods until it restarts. At one ping per second, it would report a
/// server as down when a role change closes its connections.
pub fn shorten_sentinel_periods(sentinel: &Server) {
    sentinel.connect().assert_transcript(
        "SENTINEL DEBUG ping-period 200 ask-period 200 publish-period 700 info-period 1000 => OK
         SENTINEL SET g down-after-milliseconds 3000 => OK",
    );
}

/// Restarts each sentinel as `program`, one at a time, on the same config file.
pub fn replace_sentinels(group: &mut Group, program: impl AsRef<std::path::Path>) {
    for index in 0..group.sentinels.len() {
        let sentinel = &mut group.sentinels[index];
        let get_master_and_epoch =
            |sentinel: &_| (get_master_port(sentinel), get_group_field(sentinel, "config-epoch"));
        let state_before = (sentinel.connect().call_text("SENTINEL MYID"), get_master_and_epoch(sentinel));
        assert!(sentinel.stop().success());
        sentinel.restart_with_program(&program);
        assert_eq!(
            (sentinel.connect().call_text("SENTINEL MYID"), get_master_and_epoch(sentinel)),
            state_before
        );
        group.wait_until_discovered();
    }
}

#[test]
#[ignore = "needs Redis and Valkey"]
fn kvsentinel_switches_and_fails_over_a_peer_master() {
    for_each_peer(|peer| {
        let mut group = Group::start_with(|_| peer.prepare_server(), |_, config| prepare_kvsentinel(config));
        let mut load = WriteLoad::start(&group);
        let mut master = 0;
        for round in 0..3 {
            master = load.switch_over(&group, round, master, "");
        }
        master = load.crash_master(&mut group, master);
        load.assert_no_lost_writes(&group.servers[master]);
    });
}

#[test]
#[ignore = "needs Redis and Valkey"]
fn paused_writes_are_never_acknowledged_by_the_old_master() {
    for_each_peer(|peer| {
        let group = Group::start_with(|_| peer.prepare_server(), |_, config| prepare_kvsentinel(config));
        group.send_to_all_sentinels("SENTINEL SET g down-after-milliseconds 5000");
        let load = WriteLoad::start(&group);
        // A paused replica answers, but applies nothing.
        group.servers[2].connect().assert_reply("CLIENT PAUSE 60000 WRITE", "OK");
        load.wait_for_progress();
        group.sentinels[0]
            .connect()
            .assert_reply(&format!("SENTINEL FAILOVER g {}", group.servers[2].address()), "OK");
        group.sentinels[0].wait_for_log("+writes-paused");
        let mut blocked_writer = group.servers[0].connect();
        blocked_writer.send("SET late 1");
        wait_until("the writers are blocked", || {
            group.servers[0].connect().get_info_int("blocked_clients") >= 5
        });
        group.servers[2].connect().assert_reply("CLIENT UNPAUSE", "OK");
        assert_eq!(group.wait_for_new_master(0), 2);
        assert_eq!(blocked_writer.wait_until_closed(), b"");
        group.wait_until_replicating(0, 2);
        load.wait_for_progress();
        load.assert_no_lost_writes(&group.servers[2]);
        // The old master applies its new master's writes, so its pause has ended.
        group.sentinels[0].wait_for_log("-writes-paused");
        group.servers[2].connect().assert_reply("SET later 1", "OK");
        group.servers[0].connect().wait_for_reply("GET later", "'1'");
    });
}

#[test]
#[ignore = "needs Redis and Valkey"]
fn peer_sentinels_fail_over_a_kvd_master() {
    for_each_peer(|peer| {
        let mut group = Group::start_with(|_| prepare_kvd(), |_, config| peer.prepare_sentinel(config));
        group.sentinels.iter().for_each(shorten_sentinel_periods);
        let mut load = WriteLoad::start(&group);
        let master = load.crash_master(&mut group, 0);
        load.assert_no_lost_writes(&group.servers[master]);
    });
}

#[test]
#[ignore = "needs Redis and Valkey"]
fn mixed_sentinels_elect_a_leader_of_either_kind() {
    for is_kvsentinel_leader in [true, false] {
        for_each_peer(|peer| {
            // Only one sentinel reaches its quorum, so it leads, and needs a vote from the other kind.
            let prepare_sentinel = |index, config: &str| {
                let config = if index == 0 { config.into() } else { config.replace(" 2\n", " 9\n") };
                if (index == 0) == is_kvsentinel_leader {
                    prepare_kvsentinel(&config)
                } else {
                    peer.prepare_sentinel(&config)
                }
            };
            let mut group = Group::start_with(|_| peer.prepare_server(), prepare_sentinel);
            group.sentinels[if is_kvsentinel_leader { 1..3 } else { 0..1 }]
                .iter()
                .for_each(shorten_sentinel_periods);
            let mut load = WriteLoad::start(&group);
            let mut master = load.crash_master(&mut group, 0);
            group.sentinels[0].wait_for_log("+elected-leader");
            if is_kvsentinel_leader {
                master = load.switch_over(&group, 0, master, "");
            }
            load.assert_no_lost_writes(&group.servers[master]);
        });
    }
}

#[test]
#[ignore = "needs Redis and Valkey"]
fn sentinels_load_each_others_config_file() {
    for_each_peer(|peer| {
        let mut group =
            Group::start_with(|_| peer.prepare_server(), |_, config| peer.prepare_sentinel(config));
        group.sentinels.iter().for_each(shorten_sentinel_periods);
        let mut load = WriteLoad::start(&group);
        replace_sentinels(&mut group, KVSENTINEL);
        let mut master = load.switch_over(&group, 0, 0, "");
        replace_sentinels(&mut group, peer.get_tool_path("sentinel"));
        group.sentinels.iter().for_each(shorten_sentinel_periods);
        master = load.crash_master(&mut group, master);
        for sentinel in &group.sentinels {
            let port = group.servers[master].port().to_string();
            wait_until("the sentinel reports the new master", || get_group_field(sentinel, "port") == port);
        }
        // The state files from kvsentinel's first run still exist, and are stale.
        replace_sentinels(&mut group, KVSENTINEL);
        master = load.switch_over(&group, 1, master, "");
        load.assert_no_lost_writes(&group.servers[master]);
    });
}
