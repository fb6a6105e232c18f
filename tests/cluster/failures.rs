//! The failures that operators meet, other than those during a handover.

use std::time::Duration;

use super::*;

/// `bar` is in the first of two or three shards, and `foo` in the last.
const BAR_SLOT: u16 = 5061;

#[test]
fn crashed_master_is_replaced_while_other_shards_serve_without_errors() {
    let mut cluster = start_cluster(3, 1);
    let writer = ClusterWriter::spawn(cluster.create_client(), "{bar}");
    let other_writer = ClusterWriter::spawn(cluster.create_client(), "{foo}");
    writer.wait_for_progress();
    other_writer.wait_for_progress();
    let old_master_id = cluster.get_node_id(0);
    cluster.nodes[0].kill();
    assert_eq!(cluster.find_master(BAR_SLOT), 3);
    writer.wait_for_progress();
    let mut client = cluster.connect(1);
    client.wait_for_reply("CLUSTER NODES", &format!("...{old_master_id} ... slave,fail ...disconnected..."));
    assert!(client.call_int(&format!("CLUSTER COUNT-FAILURE-REPORTS {old_master_id}")) >= 3);
    client.wait_for_reply(
        "CLUSTER INFO",
        "...cluster_state:ok...cluster_shards_protected:2...cluster_shards_degraded:1...",
    );

    cluster.nodes[0].restart();
    cluster.wait_until_stable();
    cluster.connect(0).assert_reply("GET bar", &format!("-MOVED {BAR_SLOT} {}", cluster.nodes[3].address()));
    writer.stop_and_verify();
    // A stall of the machine may cause a timeout.
    let errors = other_writer.stop_and_verify();
    assert!(errors.iter().all(|error| error.contains("temporarily unavailable")), "{errors:?}");
    for log in cluster.nodes.iter().map(Server::read_log) {
        assert!(!log.to_lowercase().contains("sentinel"), "{log}");
    }
}

#[test]
fn master_that_restarts_empty_serves_nothing_and_is_replaced() {
    let mut cluster = start_cluster(1, 2);
    cluster.create_client().assert_reply("SET bar 1", "OK");
    // No other node can act before the empty master is up.
    [1, 2].into_iter().for_each(|index| cluster.freeze_node(index));
    cluster.nodes[0].kill();
    erase_data_files(cluster.nodes[0].dir());
    cluster.nodes[0].restart();
    let mut client = cluster.connect(0);
    client.send("GET bar");
    assert_eq!(client.receive_with_timeout(Duration::from_millis(200)), None);
    [1, 2].into_iter().for_each(|index| cluster.resume_node(index));
    client.assert_next_reply("-MOVED ...");
    cluster.wait_until_stable();
    assert_ne!(cluster.find_master(BAR_SLOT), 0);
    cluster.create_client().assert_reply("GET bar", "'1'");
    cluster.connect(0).assert_reply("DBSIZE", "1");
}

#[test]
fn isolated_master_acknowledges_nothing_and_returns_no_stale_value() {
    let mut cluster = start_cluster(1, 2);
    let [mut writer, mut reader] = [(); 2].map(|()| cluster.connect(0));
    writer.assert_reply("SET bar old", "OK");
    [1, 2].into_iter().for_each(|index| cluster.freeze_node(index));
    writer.send("SET foo unacknowledged");
    assert_eq!(writer.receive_with_timeout(Duration::from_millis(100)), None);
    cluster.freeze_node(0);
    for index in [1, 2] {
        cluster.resume_node(index);
        cluster.connect(index).assert_reply("CONFIG SET cluster-node-timeout 1000", "OK");
    }
    let new_master = cluster.find_master(BAR_SLOT);
    for index in [1, 2] {
        cluster.connect(index).assert_reply("CONFIG SET cluster-node-timeout 10000", "OK");
    }
    cluster.connect(new_master).assert_reply("SET bar new", "OK");
    reader.send("GET bar");
    cluster.resume_node(0);
    let reply = reader.try_receive();
    assert!(!matches!(reply, Ok(Value::Bulk(_) | Value::Null)), "{reply:?}");
    cluster.wait_until_stable();
    cluster.connect(0).assert_reply("GET bar", "-MOVED ...");
    cluster.create_client().assert_reply("GET bar", "'new'");
}

fn assert_shards_fail_over_together(mut cluster: Cluster, master_indexes: &[usize]) {
    let writer = ClusterWriter::spawn(cluster.create_client(), "key");
    writer.wait_for_progress();
    // None of them can vote for another one's successor.
    master_indexes.iter().for_each(|&index| cluster.freeze_node(index));
    master_indexes.iter().for_each(|&index| cluster.nodes[index].kill());
    cluster.wait_until_stable();
    writer.stop_and_verify();
}

#[test]
fn two_of_three_masters_fail_over_together() {
    assert_shards_fail_over_together(start_cluster(3, 1), &[0, 1]);
}

#[test]
fn all_masters_of_a_zone_fail_over_together() {
    // Three of eight nodes could be a majority of a shard's voters, unless those are spread over the zones.
    let get_zone = |index: usize| if index < 3 { "a" } else { ["b", "c"][index % 2] };
    let cluster = Cluster::start(4, 1, |index| prepare_node().args(["--availability-zone", get_zone(index)]));
    assert_shards_fail_over_together(cluster, &[0, 1, 2]);
}

#[test]
fn shard_without_a_member_waits_and_names_a_cluster_command() {
    let mut cluster = Cluster::start(3, 0, |_| prepare_node().args(["--cluster-node-timeout", "2000"]));
    let replica_index = cluster.add_node(prepare_node().args(["--cluster-replica-no-failover", "yes"]));
    cluster.replicate(replica_index, 0);
    cluster.create_client().assert_reply("SET bar 1", "OK");
    cluster.wait_until_stable();
    cluster.connect(replica_index).wait_for_reply("DBSIZE", "1");
    cluster.nodes[0].kill();
    let mut client = cluster.connect(2);
    client.wait_for_reply("GET foo", "-CLUSTERDOWN ...");
    client.wait_for_reply(
        "CLUSTER INFO",
        "...cluster_state:fail...cluster_slots_fail:5461...cluster_shards_waiting:1...",
    );
    client.assert_reply("CONFIG SET cluster-require-full-coverage no", "OK");
    client.wait_for_reply("GET foo", "nil");
    let mut replica_client = cluster.connect(replica_index);
    replica_client.wait_for_reply("CLUSTER STATUS", "...CLUSTER FAILOVER TAKEOVER...");
    assert!(!replica_client.call_text("CLUSTER STATUS").to_lowercase().contains("sentinel"));
    replica_client.assert_transcript(
        "CLUSTER FAILOVER => -ERR Master is down or failed, please use CLUSTER FAILOVER FORCE
         CLUSTER FAILOVER TAKEOVER => OK",
    );
    cluster.create_client().assert_reply("GET bar", "'1'");
}

/// Stops every node with SIGKILL, and checks the data after `restart_nodes`.
fn assert_cluster_recovers(mut cluster: Cluster, restart_nodes: impl FnOnce(&mut Cluster)) {
    let mut client = cluster.create_client();
    ["SET foo 1", "SET bar 2"].into_iter().for_each(|command| client.assert_reply(command, "OK"));
    let node_count = cluster.nodes.len();
    (0..node_count).for_each(|index| cluster.freeze_node(index));
    (0..node_count).for_each(|index| cluster.nodes[index].kill());
    restart_nodes(&mut cluster);
    cluster.wait_until_stable();
    let mut client = cluster.create_client();
    client.assert_reply("INCR foo", "2");
    client.assert_reply("INCR bar", "3");
}

#[test]
fn one_meet_per_node_restores_a_cluster_that_restarts_on_new_addresses() {
    let mut previous_ports = Vec::new();
    assert_cluster_recovers(start_cluster(2, 1), |cluster| {
        previous_ports
            .extend(cluster.nodes.iter_mut().map(|node| node.restart_on_port(Port::reserve_with_bus())));
        (1..4).for_each(|index| cluster.meet(index, 0));
    });
}

#[test]
fn host_names_restore_a_cluster_that_restarts_on_new_addresses() {
    let args =
        "--bind 127.0.0.1 127.0.0.2 --cluster-announce-ip 127.0.0.2 --cluster-announce-hostname localhost";
    assert_cluster_recovers(Cluster::start(2, 1, |_| prepare_node().args(args.split(' '))), |cluster| {
        for node in &mut cluster.nodes {
            node.restart_with_args(&["--bind", "127.0.0.1", "--cluster-announce-ip", ""]);
        }
    });
}

#[test]
fn takeover_restores_a_cluster_from_copies_of_its_directories() {
    assert_cluster_recovers(start_cluster(2, 1), |cluster| {
        for node in &mut cluster.nodes {
            let copy = tempfile::tempdir().unwrap();
            copy_data_files(node.dir(), copy.path());
            let directory = node.dir().join("restored");
            copy_data_files(copy.path(), &directory);
            std::fs::copy(node.dir().join("nodes.conf"), directory.join("nodes.conf")).unwrap();
            node.restart_with_args(&["--dir", "restored"]);
        }
        // A copy may be outdated, so no shard promotes one by itself.
        cluster
            .connect(0)
            .wait_for_reply("CLUSTER INFO", "...cluster_slots_fail:16384...cluster_shards_waiting:2...");
        (0..2).for_each(|index| cluster.connect(index).assert_reply("CLUSTER FAILOVER TAKEOVER", "OK"));
    });
}

#[test]
fn master_that_is_stopped_switches_over_first() {
    let mut cluster = start_cluster(1, 1);
    let writer = ClusterWriter::spawn(cluster.create_client(), "key");
    // With two nodes the master is the only voter, so nothing else could promote the replica.
    for index in [0, 1] {
        writer.wait_for_progress();
        assert!(cluster.nodes[index].stop().success());
        writer.wait_for_progress();
        cluster.nodes[index].restart();
        cluster.wait_until_stable();
    }
    writer.stop_and_verify();
}

#[test]
fn single_node_keeps_its_slots_and_keys_across_a_restart() {
    assert_cluster_recovers(start_cluster(1, 0), |cluster| cluster.nodes[0].restart());
}

#[test]
fn forgotten_node_stays_excluded_until_reset_and_meet() {
    let mut cluster = start_cluster(1, 2);
    cluster.create_client().assert_reply("SET bar 1", "OK");
    let forget = format!("CLUSTER FORGET {}", cluster.get_node_id(2));
    cluster.connect(0).assert_reply(&forget, "OK");
    cluster.connect(1).assert_reply(&forget, "OK");
    cluster.nodes[2].wait_for_log("this node was removed from the cluster");
    cluster.nodes[2].restart();
    let mut client = cluster.connect(2);
    client.wait_for_reply("GET bar", "-CLUSTERDOWN ...");
    client.assert_reply(
        &format!("CLUSTER MEET 127.0.0.1 {}", cluster.nodes[0].port()),
        "-ERR ...Send it CLUSTER RESET...",
    );
    cluster.connect(0).assert_transcript("CLUSTER INFO => ...cluster_known_nodes:2...\nINCR bar => 2");
    client.assert_transcript("CLUSTER RESET => OK\nDBSIZE => 0");
    cluster.meet(2, 0);
    cluster.replicate(2, 0);
    cluster.wait_until_stable();
    client.assert_reply("DBSIZE", "1");
}

#[test]
fn forgotten_master_keeps_the_only_copy_of_its_keys() {
    let mut cluster = start_cluster(3, 0);
    cluster.create_client().assert_reply("SET bar 1", "OK");
    let forget = format!("CLUSTER FORGET {}", cluster.get_node_id(0));
    cluster.nodes[0].kill();
    cluster.connect(1).wait_for_reply(&forget, "OK");
    cluster.nodes[0].restart();
    cluster.nodes[0].wait_for_log("this node was removed from the cluster");
    let mut client = cluster.connect(0);
    client.wait_for_reply("INFO persistence", "...loading:0...");
    client.assert_reply("CLUSTER RESET", "-ERR ...containing keys. This node was removed...");
}
