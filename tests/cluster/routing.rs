//! How a cluster's nodes route requests. The keys `b` and `a` are in the first and the second half of the slots.

use std::collections::BTreeSet;

use super::*;

/// For the master of the first half. Redis and Valkey give the same replies.
const MASTER_TRANSCRIPT: &str = r##"
    GET a => -MOVED 15495 127.0.0.1:$OTHER
    ASKING => OK
    SET a 1 => -MOVED 15495 127.0.0.1:$OTHER
    MSET b 1 {b}2 2 => OK
    MGET b c => -CROSSSLOT Keys in request don't hash to the same slot
    SPUBLISH a 1 => -MOVED 15495 127.0.0.1:$OTHER
    SSUBSCRIBE b c => -CROSSSLOT...
    SWAPDB 0 0 => -ERR SWAPDB is not allowed in cluster mode
    MULTI => OK
    GET b => QUEUED
    GET c => QUEUED
    EXEC => -CROSSSLOT...
    MULTI => OK
    GET a => -MOVED 15495 127.0.0.1:$OTHER
    EXEC => -EXECABORT...
    EVAL "return redis.call('GET', 'a')" 0 => -ERR ...to access a non local key in a cluster node...
    EVAL "return redis.call('MGET', 'b', 'c')" 0 => -ERR ...to access ...
    EVAL "#!lua\nreturn redis.call('GET', 'b')" 1 c => -ERR ...to access ...
    EVAL "#!lua flags=no-cluster\nreturn 1" 0 => -ERR Can not run script on cluster, 'no-cluster' flag is set.
    RPUSH {b}list 2 => 1
    SORT {b}list BY {b}* GET {b}* => ['2']
    SORT {b}list BY c* => -ERR BY option of SORT denied in Cluster mode when keys formed by the pattern may be in different slots.
    KEYS {b}l* => ['{b}list']
    HELLO 2 => ...'mode', 'cluster'...
    CONFIG SET cluster-preferred-endpoint-type unknown-endpoint => OK
    GET a => -MOVED 15495 :$OTHER
    CONFIG SET cluster-preferred-endpoint-type hostname => OK
    GET a => -MOVED 15495 ?:$OTHER"##;

fn assert_master_replies(cluster: &Cluster) {
    let mut client = cluster.connect(0);
    client.wait_for_reply("GET a", "-MOVED...");
    client.assert_transcript(&MASTER_TRANSCRIPT.replace("$OTHER", &cluster.nodes[1].port().to_string()));
}

#[test]
fn master_gives_expected_replies() {
    let cluster = start_cluster(2, 0);
    assert_master_replies(&cluster);
    cluster.connect(0).assert_transcript(
        "EXEC IFEQ a 1 IFEQ b 1 => -ERR EXEC without MULTI
         CLUSTERSCAN 0 SLOT 1 SLOT 2 => -ERR SLOT option can only be specified once",
    );
}

#[test]
fn client_is_given_the_announced_address_of_its_own_ip_version() {
    let cluster = Cluster::start(2, 0, |index| {
        prepare_node().args([
            "--bind",
            "127.0.0.1",
            "::1",
            "--cluster-announce-client-ipv6",
            &format!("fd00::{index}1"),
        ])
    });
    let port = cluster.nodes[1].port();
    let ipv6_client = Client::connect((std::net::Ipv6Addr::LOCALHOST, cluster.nodes[0].port()).into());
    for (mut client, ip) in [(cluster.connect(0), "127.0.0.1"), (ipv6_client, "fd00::11")] {
        client.wait_for_reply("GET a", &format!("-MOVED 15495 {ip}:{port}"));
        client.assert_transcript(&format!(
            "CLUSTER SLOTS => ...[8192, 16383, ['{ip}', {port}, ...
             CLUSTER SHARDS => ...'port', {port}, 'ip', '{ip}', 'endpoint', '{ip}', ...
             CLUSTER NODES => ... {ip}:{port}@..."
        ));
    }
}

#[test]
#[ignore = "needs Redis and Valkey"]
fn peers_give_the_same_replies_as_a_master() {
    std::thread::scope(|scope| {
        for peer in Peer::ALL {
            scope.spawn(move || {
                let cluster = Cluster::start_nodes(2, |_| peer.prepare_cluster_node());
                cluster.connect(0).assert_reply("CLUSTER ADDSLOTSRANGE 0 8191", "OK");
                cluster.connect(1).assert_reply("CLUSTER ADDSLOTSRANGE 8192 16383", "OK");
                cluster.meet(1, 0);
                assert_master_replies(&cluster);
            });
        }
    });
}

#[test]
fn clients_of_a_master_are_redirected_after_a_switchover() {
    let cluster = start_cluster(1, 2);
    let [moved_to_old, moved_to_new] =
        [0, 1].map(|index| format!("-MOVED 3300 {}", cluster.nodes[index].address()));
    let [mut idle_client, mut blocked_client, mut subscriber] = [(); 3].map(|()| cluster.connect(0));
    let mut replica_client = cluster.connect(1);
    idle_client.assert_reply("SET b 1", "OK");
    replica_client.assert_reply("GET b", &moved_to_old);
    replica_client.assert_reply("READONLY", "OK");
    replica_client.wait_for_reply("GET b", "'1'");
    replica_client.assert_reply("SET b 2", &moved_to_old);
    subscriber.assert_reply("SSUBSCRIBE b", "['ssubscribe', 'b', 1]");
    blocked_client.send("BLPOP {b}list 0");
    idle_client.wait_for_reply("INFO clients", "...blocked_clients:1...");

    replica_client.assert_reply("CLUSTER FAILOVER", "OK");
    blocked_client.assert_next_reply(&moved_to_new);
    idle_client.assert_reply("SET b 2", &moved_to_new);
    replica_client.wait_for_reply("SET b 3", "OK");
    // The channel is still in the old master's shard.
    wait_until("the old master's subscriber gets a message", || {
        replica_client.assert_reply("SPUBLISH b news", "0");
        subscriber.receive_with_timeout(std::time::Duration::from_millis(100)).is_some()
    });
}

#[test]
fn cluster_scan_returns_each_key_of_each_shard_once() {
    let cluster = start_cluster(2, 0);
    (0..2).for_each(|index| cluster.connect(index).assert_reply("DEBUG POPULATE 500", "OK"));
    let mut client = cluster.create_client();
    let mut keys = Vec::new();
    let mut cursor = None;
    while cursor.as_deref() != Some("0") {
        let reply = client.call(&format!("CLUSTERSCAN {} COUNT 40", cursor.as_deref().unwrap_or("0")));
        let [next_cursor, page] = reply.as_list().unwrap() else { panic!("{reply:?}") };
        cursor = next_cursor.as_str().map(String::from);
        keys.extend(page.as_list().unwrap().iter().map(render_reply));
    }
    assert_eq!((keys.len(), BTreeSet::from_iter(keys).len()), (500, 500));
}

#[test]
fn slot_tables_survive_a_reload_a_restart_and_a_full_sync() {
    let prepare_node = || prepare_node().args(["--cluster-databases", "2"]);
    let mut cluster = Cluster::start(1, 0, |_| prepare_node());
    let mut client = cluster.connect(0);
    client.assert_transcript(
        "DEBUG POPULATE 3000 => OK
         DEBUG POPULATE 3000 {a} => OK
         SELECT 1 => OK
         HSETEX b EX 1000 FIELDS 1 field value => 1
         BLESS SET b NO-EVICT => 1",
    );
    let digest = render_reply(&client.call("DEBUG DIGEST"));
    let assert_same_data = |mut client: Client| {
        client.wait_for_reply("DEBUG DIGEST", &digest);
        client.assert_reply("READONLY", "OK");
        client.wait_for_reply("GET key:2999", "'value:2999'");
        client.assert_transcript(
            "DBSIZE => 6000
             CLUSTER COUNTKEYSINSLOT 15495 => 300...
             SELECT 1 => OK
             BLESS SCAN 0 NO-EVICT => ['0', ['b']]",
        );
    };
    client.assert_reply("DEBUG RELOAD", "OK");
    assert_same_data(cluster.connect(0));
    cluster.nodes[0].stop();
    cluster.nodes[0].restart();
    assert_same_data(cluster.connect(0));
    let replica_index = cluster.add_node(prepare_node());
    cluster.replicate(replica_index, 0);
    cluster.wait_until_stable();
    assert_same_data(cluster.connect(replica_index));
}
