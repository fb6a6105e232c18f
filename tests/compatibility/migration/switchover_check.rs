//! Every way of switching over to kvd is refused while the master's clients use a command that kvd lacks.

use kvd_testkit::{Peer, Server, Signal, render_reply, wait_for, wait_until};

use super::sentinels::{for_each_peer, shorten_sentinel_periods};
use super::tools::{get_missing_command, run_script};
use crate::failover_group::load::WriteLoad;
use crate::failover_group::*;

/// Starts a group of a `peer` master and two kvd replicas.
fn start_mixed_group(peer: Peer, has_peer_sentinels: bool) -> Group {
    Group::start_with(
        |index| if index == 0 { peer.prepare_server() } else { prepare_kvd() },
        |_, config| {
            if has_peer_sentinels { peer.prepare_sentinel(config) } else { prepare_kvsentinel(config) }
        },
    )
}

fn wait_for_blocker(replica: &Server, expected: Option<&str>) {
    wait_until(&format!("switchover_blocker is {expected:?}"), || {
        match (replica.connect().get_info_fields("replication").get("switchover_blocker"), expected) {
            (Some(blocker), Some(expected)) => blocker.contains(expected),
            (blocker, expected) => blocker.is_none() && expected.is_none(),
        }
    });
}

fn wait_for_cached_blockers(sentinel: &Server, expected_count: usize) {
    wait_until(&format!("the sentinel has {expected_count} replicas with a switchover_blocker"), || {
        let cache = sentinel.connect().call("SENTINEL INFO-CACHE g");
        let entries = cache.as_list().unwrap()[1].as_list().unwrap().iter();
        let infos = entries.filter_map(|entry| entry.as_list()?[1].as_str());
        infos.filter(|info| info.contains("switchover_blocker:")).count() == expected_count
    });
}

#[test]
#[ignore = "needs Redis and Valkey"]
fn switchover_is_refused_until_the_statistics_are_reset() {
    for_each_peer(|peer| {
        let group = start_mixed_group(peer, false);
        let (master, replica, sentinel) = (&group.servers[0], &group.servers[1], &group.sentinels[0]);
        let load = WriteLoad::start(&group);
        let (request, name) = get_missing_command(peer);
        master.connect().call(request);
        wait_for_cached_blockers(sentinel, 2);

        let reason = format!("the master's clients use commands that kvd lacks: {name} (1 call)");
        for target in [String::new(), format!("--to {}", replica.address())] {
            run_script(Some(sentinel), &format!("kvsentinel failover g {target}"))
                .assert_matches(1, &["nothing was changed", &reason, "CONFIG RESETSTAT"]);
        }
        master.connect().assert_reply("CONFIG RESETSTAT", "OK");
        wait_for_cached_blockers(sentinel, 0);
        let new_master = load.switch_over(&group, 0, 0, &replica.address().to_string());
        load.assert_no_lost_writes(&group.servers[new_master]);
    });
}

#[test]
#[ignore = "needs Redis and Valkey"]
fn failover_command_and_replicaof_are_refused_until_the_command_is_ignored() {
    for_each_peer(|peer| {
        let master = peer.prepare_server().start();
        let (request, name) = get_missing_command(peer);
        master.connect().call(request);
        let replica = prepare_kvd().replica_of(&master).start();
        replica.wait_for_master_link();
        replica
            .connect()
            .assert_reply("REPLICAOF NO ONE", &format!("-ERR REPLICAOF NO ONE is refused...{name}..."));

        let request_failover = || {
            master.connect().assert_transcript("INCR barrier => ...\nWAIT 1 0 => 1");
            master.connect().assert_reply(&format!("FAILOVER TO 127.0.0.1 {}", replica.port()), "OK");
        };
        request_failover();
        replica.wait_for_log("refusing PSYNC FAILOVER: the master's clients use commands that kvd lacks");
        master.connect().wait_for_reply("SET k v", "OK");
        assert_eq!(replica.connect().get_info_field("role"), "slave");

        replica.connect().assert_reply(&format!("CONFIG SET switchover-ignored-commands ft.*,{name}"), "OK");
        request_failover();
        wait_until("the replica is promoted", || replica.connect().get_info_field("role") == "master");
        replica.connect().assert_reply("GET k", "'v'");
    });
}

#[test]
#[ignore = "needs Redis and Valkey"]
fn unknown_usage_blocks_only_what_is_certainly_a_switchover() {
    for_each_peer(|peer| {
        let master = peer.prepare_server().start();
        master.connect().assert_reply("ACL SETUSER replica on >pass +psync +replconf +ping", "OK");
        let replica = prepare_kvd()
            .args(["--masteruser", "replica", "--masterauth", "pass"])
            .replica_of(&master)
            .start();
        replica.wait_for_master_link();
        wait_for_blocker(&replica, Some("INFO commandstats failed there (NOPERM)"));
        replica.connect().assert_reply("CONFIG SET switchover-ignored-commands *", "OK");
        wait_for_blocker(&replica, None);
        replica
            .connect()
            .assert_transcript("CONFIG SET switchover-ignored-commands '' => OK\nREPLICAOF NO ONE => OK");
    });
}

#[test]
#[ignore = "needs Redis and Valkey"]
fn failed_master_is_replaced_whatever_its_clients_use() {
    for_each_peer(|peer| {
        for has_peer_sentinels in [false, true] {
            let mut group = start_mixed_group(peer, has_peer_sentinels);
            let (request, name) = get_missing_command(peer);
            group.servers[0].connect().call(request);
            group.servers[1..].iter().for_each(|replica| wait_for_blocker(replica, Some(name)));
            if has_peer_sentinels {
                group.sentinels.iter().for_each(shorten_sentinel_periods);
            }
            // Its connections stay open, so only the missing replies show that it has failed.
            group.servers[0].signal(Signal::SIGSTOP);
            let new_master = group.wait_for_new_master(0);
            group.servers[new_master].connect().wait_for_reply("SET k v", "OK");
        }
    });
}

#[test]
#[ignore = "needs Redis"]
fn redis_sentinel_cannot_switch_over_but_force_on_kvsentinel_can() {
    for has_peer_sentinels in [true, false] {
        let group = start_mixed_group(Peer::Redis, has_peer_sentinels);
        let replicas = &group.servers[1..];
        group.servers[0].connect().call(get_missing_command(Peer::Redis).0);
        replicas.iter().for_each(|replica| wait_for_blocker(replica, Some("ARGET")));
        if has_peer_sentinels {
            group.sentinels[0].connect().assert_reply("SENTINEL FAILOVER g", "OK");
            wait_until("a replica refuses its promotion", || {
                replicas.iter().any(|replica| replica.read_log().contains("refusing REPLICAOF NO ONE"))
            });
            assert!(replicas.iter().all(|replica| is_replicating_from(replica, &group.servers[0])));
        } else {
            group.sentinels[0].connect().assert_reply("SENTINEL FAILOVER g FORCE", "OK");
            group.wait_for_new_master(0);
        }
    }
}

/// Starts a Redis master whose clients use a command that kvd lacks, and a kvd replica.
fn start_blocked_replica() -> [Server; 2] {
    let master = start_data_node(Peer::Redis.prepare_server(), None);
    master.connect().call(get_missing_command(Peer::Redis).0);
    let replica = start_data_node(prepare_kvd(), Some(&master));
    replica.wait_for_master_link();
    [master, replica]
}

/// Sends what Redis Sentinel sends to promote `replica`, and returns whether that is refused.
fn request_promotion_as_sentinel(replica: &Server) -> bool {
    let requests =
        ["CLIENT SETNAME sentinel-01234567-cmd", "MULTI", "SLAVEOF NO ONE", "CONFIG REWRITE", "EXEC"];
    render_reply(&replica.connect().call_pipeline(requests)[4]).contains("is refused")
}

#[test]
#[ignore = "needs Redis"]
fn refused_promotion_is_applied_if_the_master_has_failed() {
    for closes_link in [false, true] {
        // On a slow machine the replica may detect the failure before the request arrives.
        wait_until("a promotion is refused and then applied", || {
            let [mut master, replica] = start_blocked_replica();
            master.signal(Signal::SIGSTOP);
            let is_refused = request_promotion_as_sentinel(&replica);
            if closes_link {
                master.kill();
            }
            replica.connect().wait_for_reply("SET k v", "OK");
            wait_until("the config file has no master", || {
                !replica.read_file(SERVER_CONFIG_FILE).contains("replicaof 127")
            });
            is_refused
        });
    }
}

#[test]
#[ignore = "needs Redis"]
fn refused_promotion_is_discarded_once_the_master_serves() {
    // On a slow machine a poll may take so long that the master counts as failed.
    let [mut master, replica] = wait_for("a promotion is refused and then discarded", || {
        let [master, replica] = start_blocked_replica();
        request_promotion_as_sentinel(&replica);
        let is_promoted = || replica.read_log().contains("becoming a master");
        wait_until("the request is settled", || {
            is_promoted() || replica.read_log().contains("staying a replica")
        });
        (!is_promoted()).then_some([master, replica])
    });
    master.kill();
    replica
        .connect()
        .wait_for_reply("INFO replication", "'...role:slave...master_link_down_since_seconds:1...'");
}
