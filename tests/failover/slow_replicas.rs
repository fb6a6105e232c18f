//! Distant, lagging or busy replicas must not degrade the group.

use std::time::Duration;

use kvd_testkit::{LinkProfile, Port, Proxy, Server, ServerBuilder, wait_until};

use crate::failover_group::*;
use crate::start_stable_group;

const REMOVAL_MESSAGE: &str = "is to be removed";

fn create_profile(round_trip_ms: u64) -> LinkProfile {
    LinkProfile { round_trip: Duration::from_millis(round_trip_ms), ..LinkProfile::default() }
}

/// A server that follows `master_port`, and that the group reaches through the returned proxy.
fn start_behind_proxy(
    builder: ServerBuilder,
    master_port: Option<u16>,
    profile: LinkProfile,
) -> (Server, Proxy) {
    let port = Port::reserve();
    let proxy = Proxy::start(port.address(), profile);
    let replicaof_line = master_port.map(|port| format!("replicaof 127.0.0.1 {port}\n")).unwrap_or_default();
    let config = format!("masterauth {PASSWORD}\nreplica-announce-port {}\n{replicaof_line}", proxy.port());
    (builder.port(port).config(SERVER_CONFIG_FILE, config).password(PASSWORD).start(), proxy)
}

/// Replicas and sentinels reach every server through a proxy. Clients connect directly.
fn start_group_behind_proxies(profile: LinkProfile) -> (Group, [Proxy; 3]) {
    let prepare_server = || prepare_kvd().args(["--sync-timeout", "1000"]);
    let (master, master_proxy) = start_behind_proxy(prepare_server(), None, profile);
    let [first_replica, second_replica] =
        [(); 2].map(|()| start_behind_proxy(prepare_server(), Some(master_proxy.port()), profile));
    wait_until("both replicas are connected", || master.connect().get_info_field("connected_slaves") == "2");
    let config = build_sentinel_config(&master)
        .replace(&format!(" {} ", master.port()), &format!(" {} ", master_proxy.port()))
        .replace("milliseconds g 1000", "milliseconds g 10000")
        .replace("timeout g 5000", "timeout g 20000");
    let sentinels = Vec::from_iter((0..3).map(|_| prepare_kvsentinel(&config).start()));
    let group =
        Group { servers: vec![master, first_replica.0, second_replica.0], sentinels, is_protected: true };
    group.wait_until_protected();
    (group, [master_proxy, first_replica.1, second_replica.1])
}

/// Server 2 is replaced by a replica with the best priority and this round trip, which stays asynchronous.
fn add_distant_replica(group: &mut Group, round_trip_ms: u64) -> [Proxy; 2] {
    group.servers.pop();
    let mut client = group.servers[0].connect();
    wait_until("one replica remains a member", || client.get_info_field("sync_members") == "2");
    let profile = create_profile(round_trip_ms);
    let master_proxy = Proxy::start(group.servers[0].address(), profile);
    let (replica, replica_proxy) = start_behind_proxy(
        prepare_kvd().args(["--replica-priority", "1"]),
        Some(master_proxy.port()),
        profile,
    );
    wait_until("the distant replica reports protection:protected", || {
        replica.connect().get_info_field("protection") == "protected"
    });
    // Each round waits for the distant link, so together they span many heartbeats.
    for expected_count in 1..=3000 / round_trip_ms {
        client.assert_reply("INCR counter", &expected_count.to_string());
        replica.connect().wait_for_reply("GET counter", &format!("'{expected_count}'"));
        assert_eq!(replica.connect().get_info_field("sync_member"), "0");
    }
    group.servers.push(replica);
    [master_proxy, replica_proxy]
}

#[test]
fn a_replica_whose_round_trip_exceeds_sync_timeout_stays_asynchronous() {
    let mut group = Group::start();
    group.servers[0].connect().assert_reply("CONFIG SET sync-min-members 3", "OK");
    let _proxies = add_distant_replica(&mut group, 300);
}

#[test]
fn a_distant_replica_is_a_member_only_on_request_or_if_no_nearer_one_can_be() {
    // The round trip is within `sync-timeout`, and far above what a busy machine adds to the near replica's.
    let mut group = start_stable_group(|_, builder| builder);
    let _proxies = add_distant_replica(&mut group, 500);
    let mut client = group.servers[0].connect();
    let mut distant_client = group.servers[2].connect();
    client.assert_reply("CONFIG SET sync-min-members 3", "OK");
    wait_until("the replica is a member", || distant_client.get_info_field("sync_member") == "1");
    client.assert_reply("CONFIG SET sync-min-members 2", "OK");
    wait_until("the distant replica is asynchronous again", || {
        distant_client.get_info_field("sync_member") == "0"
    });
    group.servers[1].kill();
    wait_until("the distant replica replaces the killed member", || {
        distant_client.get_info_field("sync_member") == "1"
    });
}

#[test]
fn writes_do_not_wait_for_a_replica_that_rejoins_far_behind() {
    const MEBIBYTE: i64 = 1 << 20;
    let (mut group, _proxies) =
        start_group_behind_proxies(LinkProfile { bytes_per_second: Some(2 << 20), ..LinkProfile::default() });
    group.servers[2].kill();
    let mut client = group.servers[0].connect();
    let value = "x".repeat(64 << 10);
    (0..192).for_each(|_| _ = client.call_args(&["SET", "bulk", &value]));
    let log_length = group.servers[0].read_log().len();
    group.servers[2].restart();

    let mut replica = group.servers[2].connect();
    let mut lags = Vec::new();
    wait_until("the replica is a member", || {
        client.call_int("INCR counter");
        lags.push(client.get_info_int("master_repl_offset") - replica.get_info_int("slave_read_repl_offset"));
        client.get_info_field("sync_members") == "3"
    });
    // If the master had waited for it, the next reply would have come only at a lag of 0.
    assert!(lags.iter().any(|lag| (MEBIBYTE / 2..6 * MEBIBYTE).contains(lag)), "{lags:?}");
    assert!(!group.servers[0].read_log()[log_length..].contains(REMOVAL_MESSAGE));
}

#[test]
fn an_idle_member_is_promoted_before_one_that_runs_a_long_script() {
    let mut group = start_stable_group(|_, builder| builder.args(["--busy-reply-threshold", "600000"]));
    group.servers[0].connect().assert_reply("SET k v", "OK");
    let mut busy_client = group.servers[1].connect();
    let mut probe = group.servers[1].connect();
    busy_client.send("EVAL_RO 'while true do end' 0");
    wait_until("the script holds the engine lock", || {
        probe.send("PING");
        probe.receive_with_timeout(Duration::from_millis(500)).is_none()
    });
    group.servers[0].kill();
    group.wait_until_master(2);
    group.servers[2].connect().assert_transcript("GET k => 'v'\nSET k w => OK");
}

#[test]
fn a_switchover_keeps_its_members_when_a_round_trip_is_a_large_part_of_sync_timeout() {
    let (group, proxies) = start_group_behind_proxies(create_profile(400));
    let switchover = format!("SENTINEL FAILOVER g 127.0.0.1:{}", proxies[1].port());
    group.sentinels[0].connect().assert_reply(&switchover, "OK");
    wait_until("the target is the master", || get_master_port(&group.sentinels[0]) == proxies[1].port());
    group.servers[1].connect().wait_for_reply("SET k v", "OK");
    group.wait_until_protected();
    assert!(!group.servers[1].read_log().contains(REMOVAL_MESSAGE));
}
