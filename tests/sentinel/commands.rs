//! The subcommands that change settings or inspect the sentinel.

use kvd_testkit::{Peer, Port, Server, Value, render_reply, wait_until};

use crate::failover_group::*;
use crate::start_without_master;

#[test]
fn config_set_takes_effect_and_persists() {
    let master = start_data_node(prepare_kvd(), None);
    let mut sentinel = prepare_kvsentinel(&build_sentinel_config(&master)).start();
    let mut hello_subscriber = subscribe_to_events(&master, "__sentinel__:*");
    sentinel.connect().assert_transcript(
        "SENTINEL CONFIG SET announce-port 7 nonsense 1 => -ERR Invalid argument 'nonsense'...
         SENTINEL CONFIG GET announce-p* => ['announce-port', '0']
         SENTINEL CONFIG SET announce-ip 127.0.0.9 announce-port 7 sentinel-pass 'a b' loglevel warning => OK",
    );
    wait_until("the new address is announced", || {
        render_reply(&hello_subscriber.receive()).contains("'127.0.0.9,7,")
    });
    sentinel.restart();
    sentinel.connect().assert_reply(
        "SENTINEL CONFIG GET announce-ip sentinel-pass LOGLEVEL",
        "['announce-ip', '127.0.0.9', 'sentinel-pass', 'a b', 'loglevel', 'warning']",
    );
}

#[test]
fn unquoted_password_with_a_space_is_not_echoed() {
    let (sentinel, _master) = start_without_master();
    for prefix in ["SET g auth-pass", "CONFIG SET sentinel-pass"] {
        for suffix in ["hunter", "hunter hunter", "quorum hunter", "loglevel hunter"] {
            let reply = render_reply(&sentinel.connect().call(&format!("SENTINEL {prefix} first {suffix}")));
            assert!(reply.starts_with("-ERR") && !reply.contains("hunter"), "{reply}");
        }
    }
}

#[test]
fn debug_changes_periods_atomically() {
    let (sentinel, master) = start_without_master();
    sentinel.connect().assert_transcript(&format!(
        "SENTINEL DEBUG info-period 7 ping-period 0 => -ERR Invalid argument '0' for SENTINEL DEBUG 'ping-period'
         SENTINEL DEBUG => ['INFO-PERIOD', '1000', ...]
         SENTINEL DEBUG info-period 7 default-down-after 1234 => OK
         SENTINEL DEBUG => ['INFO-PERIOD', '7', ...]
         SENTINEL MONITOR h 127.0.0.1 {master} 1 => OK
         SENTINEL MASTER h => [...'down-after-milliseconds', '1234'...]"
    ));
}

#[test]
fn info_cache_and_replica_announced_follow_the_servers() {
    let master = start_data_node(prepare_kvd(), None);
    let replica = start_data_node(prepare_kvd().args(["--replica-announced", "no"]), Some(&master));
    let sentinel = prepare_kvsentinel(&build_sentinel_config(&master)).start();
    let mut client = sentinel.connect();
    client.wait_for_reply(
        "SENTINEL INFO-CACHE g other",
        "['g', [[..., '...role:master...'], [..., '...role:slave...']]]",
    );
    client.assert_reply("SENTINEL REPLICAS g", "[]");
    replica.connect().assert_reply("CONFIG SET replica-announced yes", "OK");
    client.wait_for_reply("SENTINEL REPLICAS g", "[[...'replica-announced', '1', ...]]");
}

#[test]
fn other_sentinels_complete_failover_after_simulated_leader_crash() {
    for (failure, is_promoted) in [("crash-after-election", false), ("crash-after-promotion", true)] {
        let mut group = Group::start();
        // Only the first sentinel can reach its quorum, until it has exited.
        group.send_to_all_sentinels("SENTINEL SET g quorum 9");
        group.sentinels[0].connect().assert_transcript(&format!(
            "SENTINEL SET g quorum 2 => OK\nSENTINEL SIMULATE-FAILURE {failure} => OK"
        ));
        group.servers[0].kill();
        assert_eq!(group.sentinels.remove(0).wait().code(), Some(99));
        wait_until("a replica is master only if the leader had promoted it", || {
            group.servers[1..].iter().any(|server| server.connect().get_info_field("role") == "master")
                == is_promoted
        });
        group.send_to_all_sentinels("SENTINEL SET g quorum 2");
        group.wait_for_new_master(0);
    }
}

#[test]
fn script_that_blocks_the_master_is_killed() {
    let master = start_data_node(prepare_kvd().args(["--busy-reply-threshold", "50"]), None);
    let sentinel = prepare_kvsentinel(&build_sentinel_config(&master)).start();
    wait_until("the sentinel has the master's INFO", || !get_group_field(&sentinel, "runid").is_empty());
    master.connect().assert_reply("EVAL 'while true do end' 0", "-ERR Script killed...");
    sentinel.wait_for_log("-sdown master");
}

#[test]
#[ignore = "needs Redis"]
fn master_that_loads_for_too_long_after_a_restart_is_replaced() {
    let create_sentinel = |_, config: &str| {
        prepare_kvsentinel(&format!(
            "{}sentinel master-reboot-down-after-period g 200\n",
            config.replace("g 1000", "g 60000")
        ))
    };
    let mut group = Group::start_with(|_| Peer::Redis.prepare_server(), create_sentinel);
    group.servers[0].connect().assert_reply("DEBUG POPULATE 2000 key 1024", "OK");
    // Redis refuses until it has reaped the child of the last full sync.
    group.servers[0].connect().wait_for_reply("SAVE", "OK");
    let slow_load_config = "key-load-delay 50000\nloading-process-events-interval-bytes 1024\n";
    std::fs::write(group.servers[0].dir().join("server.conf"), slow_load_config).unwrap();
    group.servers[0].kill();
    group.servers[0].respawn();
    group.wait_for_new_master(0);
}

/// Each line is sent to kvsentinel and to the reference sentinel, and the replies must be equal.
const COMPARED_COMMANDS: &str = "CONFIG GET announce-ip nonsense
    CONFIG GET announce-port
    CONFIG SET announce-port x
    CONFIG SET nonsense 1
    CONFIG SET announce-port 1 announce-port 2
    CONFIG SET announce-port 1 announce-ip
    CONFIG SET announce-port
    CONFIG SET resolve-hostnames yes loglevel warning
    CONFIG GET resolve*
    CONFIG GET loglevel
    CONFIG nonsense x
    DEBUG nonsense 1
    DEBUG info-period 0
    DEBUG info-period
    DEBUG info-period 500 tilt-period 100
    SIMULATE-FAILURE help
    SIMULATE-FAILURE nonsense
    SIMULATE-FAILURE
    SET g notification-script /bin/true
    SET g client-reconfig-script /bin/true
    SET g rename-command a
    SET g rename-command a ''
    SET g rename-command CONFIG other quorum 1
    SET g master-reboot-down-after-period -1
    SET g master-reboot-down-after-period 5
    SET g down-after-milliseconds 0
    SET g parallel-syncs x
    SET g nonsense 1
    SET other quorum 1
    INFO-CACHE other
    INFO-CACHE g
    INFO-CACHE
    PENDING-SCRIPTS
    FAILOVER g
    FAILOVER other
    CKQUORUM g
    RESET g
    REMOVE other";
const VALKEY_ONLY_COMMANDS: &str = "GET-PRIMARY-ADDR-BY-NAME g
    IS-PRIMARY-DOWN-BY-ADDR 127.0.0.1 1 1 *
    PRIMARY other
    SET g primary-reboot-down-after-period 1
    FAILOVER other COORDINATED
    FAILOVER g nonsense";

#[test]
#[ignore = "needs Redis and Valkey"]
fn replies_match_redis_and_valkey() {
    for peer in Peer::ALL {
        let master = Port::reserve();
        let config =
            format!("sentinel monitor g 127.0.0.1 {master} 2\nsentinel down-after-milliseconds g 600000\n");
        let sentinels = [prepare_kvsentinel(&config).start(), peer.prepare_sentinel(&config).start()];
        let send_command = |line: &str| {
            sentinels.each_ref().map(|server| server.connect().with_resp3().call(&format!("SENTINEL {line}")))
        };
        for line in
            COMPARED_COMMANDS.lines().chain(VALKEY_ONLY_COMMANDS.lines().filter(|_| peer == Peer::Valkey))
        {
            let [actual, expected] = send_command(line);
            assert_eq!(actual, expected, "{peer:?}: {line}");
        }
        for line in ["DEBUG", "CONFIG GET *"] {
            let [actual, expected] = send_command(line).map(|reply| {
                let Value::Map(fields) = reply else { panic!("{reply:?}") };
                fields.iter().map(|(name, _)| render_reply(name)).collect::<std::collections::BTreeSet<_>>()
            });
            assert_eq!(actual, expected, "{peer:?}: {line}");
        }
        let get_info_field_names =
            |server: &Server| server.connect().get_info_fields("sentinel").into_keys().collect::<Vec<_>>();
        assert_eq!(get_info_field_names(&sentinels[0]), get_info_field_names(&sentinels[1]));
    }
}
