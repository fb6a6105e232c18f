//! The subcommands of CLUSTER, and the commands that cluster mode refuses.

use super::*;

/// For a new node. Redis and Valkey give the same replies.
const SINGLE_NODE_TRANSCRIPT: &str = "
    CLUSTER INFO => ...cluster_state:fail...cluster_slots_assigned:0...cluster_known_nodes:1...cluster_size:0...
    CLUSTER SLOTS => []
    CLUSTER LINKS => []
    CLUSTER KEYSLOT foo => 12182
    CLUSTER KEYSLOT a{foo}b => 12182
    CLUSTER SET-CONFIG-EPOCH -1 => -ERR Invalid config epoch specified: -1
    CLUSTER SET-CONFIG-EPOCH 7 => OK
    CLUSTER SET-CONFIG-EPOCH 8 => -ERR Node config epoch is already non-zero
    CLUSTER BUMPEPOCH => STILL 7
    CLUSTER INFO => ...cluster_current_epoch:7...cluster_my_epoch:7...
    CLUSTER ADDSLOTS 16384 => -ERR Invalid or out of range slot
    CLUSTER ADDSLOTS x => -ERR Invalid or out of range slot
    CLUSTER ADDSLOTS 1 2 1 => -ERR Slot 1 specified multiple times
    CLUSTER ADDSLOTSRANGE 5 4 => -ERR start slot number 5 is greater than end slot number 4
    CLUSTER ADDSLOTSRANGE 1 2 3 => -ERR wrong number of arguments for 'cluster|addslotsrange' command
    CLUSTER ADDSLOTSRANGE 1 5 4 9 => -ERR Slot 4 specified multiple times
    CLUSTER DELSLOTS 3 => -ERR Slot 3 is already unassigned
    CLUSTER ADDSLOTS 0 1 2 9 => OK
    CLUSTER ADDSLOTS 8 9 => -ERR Slot 9 is already busy
    CLUSTER DELSLOTSRANGE 1 1 => OK
    CLUSTER NODES => ... myself,master - 0 0 ... connected 0 2 9...
    CLUSTER FLUSHSLOTS => OK
    CLUSTER SLOTS => []
    CLUSTER ADDSLOTSRANGE 0 16383 => OK
    CLUSTER MEET 127.0.0.1 x => -ERR Invalid base port specified: x
    CLUSTER MEET 127.0.0.1 1 x => -ERR Invalid bus port specified: x
    CLUSTER MEET 127.0.0.1 60000 => -ERR ...
    CLUSTER FORGET abc => -ERR Unknown node abc
    CLUSTER REPLICATE abc => -ERR Unknown node abc
    CLUSTER REPLICAS abc => -ERR Unknown node abc
    CLUSTER COUNT-FAILURE-REPORTS abc => -ERR Unknown node abc
    CLUSTER FORGET $ID => -ERR I tried hard but I can't forget myself...
    CLUSTER REPLICATE $ID => -ERR Can't replicate myself
    CLUSTER REPLICAS $ID => []
    CLUSTER COUNT-FAILURE-REPORTS $ID => 0
    CLUSTER FAILOVER => -ERR You should send CLUSTER FAILOVER to a replica
    CLUSTER FAILOVER SOON => -ERR syntax error
    CLUSTER RESET FIRM => -ERR syntax error
    CLUSTER SAVECONFIG => OK
    REPLICAOF NO ONE => -ERR REPLICAOF not allowed in cluster mode.
    FAILOVER => -ERR FAILOVER not allowed in cluster mode. Use CLUSTER FAILOVER command instead.";

/// For a node with all slots.
const KEYS_TRANSCRIPT: &str = "
    MSET foo 1 {foo}2 2 => OK
    SET bar 1 => OK
    CLUSTER COUNTKEYSINSLOT 12182 => 2
    CLUSTER COUNTKEYSINSLOT 16384 => -ERR Invalid...slot
    CLUSTER GETKEYSINSLOT 5061 10 => ['bar']
    CLUSTER GETKEYSINSLOT 12182 0 => []
    CLUSTER GETKEYSINSLOT 1 -1 => -ERR Invalid ...number of keys
    CLUSTER SLOT-STATS SLOTSRANGE 5060 5061 => [[5060, ['key-count', 0]], [5061, ['key-count', 1]]]
    CLUSTER SLOT-STATS SLOTSRANGE 2 1 => -ERR Start slot number 2 is greater than end slot number 1
    CLUSTER SLOT-STATS ORDERBY KEY-COUNT LIMIT 3 => [[12182, ['key-count', 2]], [5061, ['key-count', 1]], [0, ['key-count', 0]]]
    CLUSTER SLOT-STATS ORDERBY KEY-COUNT ASC LIMIT 1 => [[0, ['key-count', 0]]]
    CLUSTER SLOT-STATS ORDERBY KEY-COUNT ASC DESC => -ERR Multiple filters of the same type are disallowed.
    CLUSTER SLOT-STATS ORDERBY KEY-COUNT LIMIT 0 => -ERR Limit has to lie in between 1 and 16384 (maximum number of slots).
    CLUSTER SLOT-STATS ORDERBY CPU-USEC => -ERR Unrecognized sort metric for ORDERBY.
    CLUSTER FLUSHSLOTS => -ERR DB must be empty to perform CLUSTER FLUSHSLOTS.
    CLUSTER RESET => -ERR CLUSTER RESET can't be called with master nodes containing keys
    FLUSHALL => OK
    CLUSTER RESET => OK
    CLUSTER MYID => '$ID'
    CLUSTER SLOTS => []";

fn assert_single_node_replies(node: &Server) {
    let mut client = node.connect();
    let node_id = client.call_text("CLUSTER MYID");
    client.assert_transcript(&SINGLE_NODE_TRANSCRIPT.replace("$ID", &node_id));
    client.wait_for_reply("CLUSTER INFO", "...cluster_state:ok...cluster_slots_ok:16384...cluster_size:1...");
    client.assert_transcript(&KEYS_TRANSCRIPT.replace("$ID", &node_id));
    client.assert_reply("CLUSTER RESET HARD", "OK");
    assert_ne!(client.call_text("CLUSTER MYID"), node_id);
}

#[test]
fn single_node_gives_expected_replies() {
    let node = prepare_node().start();
    assert_single_node_replies(&node);
    node.connect().assert_transcript(
        "CLUSTER HELP => [...MEET...]
         CLUSTER ADDSLOTS 1 => OK
         SHUTDOWN SAFE => -ERR Errors trying to SHUTDOWN. Check logs.
         GROUP LEAVE => -ERR GROUP LEAVE not allowed in cluster mode...
         GROUP LINK 1 SENTINEL => -ERR A sentinel cannot monitor a server in cluster mode
         CONFIG SET lossless-failover no => -ERR ...'lossless-failover') - not allowed in cluster mode...",
    );
}

#[test]
#[ignore = "needs Redis and Valkey"]
fn peers_give_the_same_replies_as_a_single_node() {
    std::thread::scope(|scope| {
        for peer in Peer::ALL {
            scope.spawn(move || assert_single_node_replies(&peer.prepare_cluster_node().start()));
        }
    });
}

#[test]
fn settings_that_conflict_with_cluster_mode_stop_the_start() {
    for (args, expected_error) in [
        (&["--replicaof", "127.0.0.1", "1"][..], "'replicaof': not allowed in cluster mode"),
        (&["--lossless-failover", "no"], "'lossless-failover': not allowed in cluster mode"),
        (&["--port", "60000"], "exceeds 65535; use a lower port, or set cluster-port"),
    ] {
        let output = prepare_node().args(args).expect_startup_failure();
        assert!(output.contains(expected_error), "{output}");
    }
}

#[test]
fn topology_replies_describe_masters_and_replicas() {
    let cluster = Cluster::start(1, 1, |index| {
        let zone = format!("zone {index}");
        prepare_node().config("k.conf", "").args([
            "--cluster-announce-hostname",
            "localhost",
            "--availability-zone",
            &zone,
        ])
    });
    let [master_id, replica_id] = [0, 1].map(|index| cluster.get_node_id(index));
    let [master_port, replica_port] = [0, 1].map(|index| cluster.nodes[index].port());
    let replica_bus_port = cluster.nodes[1].get_bus_address().port();
    let shard_id = cluster.connect(0).call_text("CLUSTER MYSHARDID");
    cluster.connect(1).assert_transcript(&format!(
        "CLUSTER MYSHARDID => '{shard_id}'
         CLUSTER SLOTS => [[0, 16383, ['127.0.0.1', {master_port}, '{master_id}', ['hostname', 'localhost', 'availability-zone', 'zone_0']], ['127.0.0.1', {replica_port}, '{replica_id}', [...]]]]
         CLUSTER REPLICAS {master_id} => ['{replica_id} 127.0.0.1:{replica_port}@{replica_bus_port},localhost myself,slave {master_id} 0 0 ... connected']
         CLUSTER SLAVES {replica_id} => -ERR The specified node is not a master
         CLUSTER LINKS => [['direction', ..., 'node', '{master_id}', 'create-time', ...]
         CLUSTER FORGET {master_id} => -ERR Can't forget my master!
         CLUSTER ADDSLOTS 1 => -ERR this node is a replica...
         CONFIG SET cluster-preferred-endpoint-type unknown-endpoint => OK
         CLUSTER SLOTS => [[0, 16383, [nil, {master_port}, '{master_id}', ['ip', '127.0.0.1', 'hostname', 'localhost', ...
         CONFIG SET cluster-preferred-endpoint-type hostname => OK
         HELLO 3 => ...
         CLUSTER SLOTS => [[0, 16383, ['localhost', {master_port}, '{master_id}', {{'ip': '127.0.0.1', 'availability-zone': 'zone_0'}}], ...
         CLUSTER SHARDS => [{{'slots': [0, 16383], 'nodes': [{{'id': '{master_id}', 'port': {master_port}, 'ip': '127.0.0.1', 'endpoint': 'localhost', 'hostname': 'localhost', 'role': 'master', 'replication-offset': 0, 'health': 'online', 'availability-zone': 'zone_0'}}, {{'id': '{replica_id}', ...'role': 'replica', ...}}]}}]
         CONFIG REWRITE => OK"
    ));
    let config = cluster.nodes[1].read_file("k.conf");
    assert!(
        config.contains("cluster-enabled yes")
            && !config.contains("replicaof")
            && !config.contains("failover-group")
    );
    cluster.connect(0).assert_transcript(&format!(
        "CLUSTER REPLICATE {replica_id} => -ERR I can only replicate a master, not a replica.
         CONFIG SET cluster-announce-client-ipv4 127.0.0.9 cluster-announce-client-port 7 => OK"
    ));
    let mut client = cluster.connect(1);
    client.assert_reply("CONFIG SET cluster-preferred-endpoint-type ip", "OK");
    client.wait_for_reply("GET foo", "-MOVED 12182 127.0.0.9:7");
    client.assert_reply("CLUSTER NODES", &format!("...{master_id} 127.0.0.9:7@..."));

    let status = read_cluster_status(&cluster.nodes[0]);
    let shard = &status["shards"][0];
    assert_eq!(shard["member_ids"], serde_json::json!([master_id, replica_id]));
    assert_eq!((&shard["slots"], &shard["nodes"][1]["role"]), (&"0-16383".into(), &"replica".into()));
    assert_eq!(shard["protection"], "degraded", "two nodes cannot fail over");
}

#[test]
fn transaction_of_cluster_fix_assigns_a_free_slot_and_keeps_an_owned_one() {
    let mut cluster = start_cluster(2, 0);
    let key = Cluster::find_key_in_slot(5);
    let mut client = cluster.connect(0);
    let run_transaction = |client: &mut Client, slot: u16, expected: &str| {
        let [delete, add] = ["DEL", "ADD"].map(|verb| format!("CLUSTER {verb}SLOTS {slot}"));
        client.call_pipeline(["MULTI", &delete, &add, "CLUSTER BUMPEPOCH"]);
        client.assert_reply("EXEC", expected);
    };
    client.assert_reply(&format!("SET {key} 1"), "OK");
    run_transaction(&mut client, 5, "[OK, OK, ...]");
    run_transaction(
        &mut client,
        16383,
        "[-ERR slot 16383 does not belong to this node, -ERR Slot 16383 is already busy, ...]",
    );
    client.assert_transcript(&format!(
        "GET {key} => '1'\nCLUSTER DELSLOTS 5 => OK\nGET {key} => -CLUSTERDOWN ..."
    ));
    run_transaction(&mut client, 5, "[-ERR Slot 5 is already unassigned, OK, ...]");
    cluster.wait_until_stable();
    client.assert_reply(&format!("GET {key}"), "'1'");
}

#[test]
fn each_failover_mode_promotes_the_replica_and_raises_its_epoch() {
    let mut cluster = start_cluster(1, 2);
    let writer = ClusterWriter::spawn(cluster.create_client(), "key");
    let mut previous_epoch = 0;
    for (index, option) in [(1, ""), (2, "FORCE"), (0, "TAKEOVER")] {
        writer.wait_for_progress();
        let mut client = cluster.connect(index);
        client.assert_reply(&format!("CLUSTER FAILOVER {option}"), "OK");
        let own_line =
            read_cluster_nodes(&mut client).into_iter().find(|line| line.has_flag("myself")).unwrap();
        assert!(own_line.has_flag("master") && own_line.epoch > previous_epoch, "{own_line:?}");
        previous_epoch = own_line.epoch;
        cluster.wait_until_stable();
        assert_eq!(cluster.find_master(0), index);
    }
    writer.stop_and_verify();
}

#[test]
fn former_master_can_request_its_role_back_at_once() {
    let cluster = start_cluster(1, 2);
    for index in [1, 0, 1] {
        let mut client = cluster.connect(index);
        client.wait_for_reply("CLUSTER NODES", "...myself,slave...");
        client.assert_reply("CLUSTER FAILOVER", "OK");
    }
}

#[test]
fn replica_changes_or_leaves_its_shard_and_is_emptied_by_a_reset() {
    let mut cluster = start_cluster(2, 0);
    cluster.create_client().assert_reply("SET bar 1", "OK");
    cluster.create_client().assert_reply("MSET foo 1 {foo}2 2", "OK");
    let index = cluster.add_node(prepare_node());
    for (master_index, key_count) in [(0, "1"), (1, "2")] {
        cluster.replicate(index, master_index);
        cluster.wait_until_stable();
        cluster.connect(index).assert_reply("DBSIZE", key_count);
    }
    cluster.connect(index).assert_transcript(&format!(
        "CLUSTER REPLICATE NO TWO => -ERR unknown subcommand or wrong number of arguments...
         CLUSTER REPLICATE NO ONE => OK
         ROLE => ['master', ...]
         DEBUG DIGEST => {}
         GET foo => -MOVED 12182 {}
         CLUSTER REPLICATE NO ONE => OK",
        "0".repeat(40),
        cluster.nodes[1].address()
    ));
    cluster.wait_until_stable();
    cluster.connect(1).assert_transcript("CLUSTER REPLICATE NO ONE => OK\nDBSIZE => 2");
    cluster.replicate(index, 1);
    cluster.wait_until_stable();
    cluster.connect(index).assert_reply("DBSIZE", "2");
    let command = format!("CLUSTER REPLICATE {}", cluster.get_node_id(1));
    cluster
        .connect(0)
        .assert_reply(&command, "-ERR To set a master the node must be empty and without assigned slots.");
    cluster.connect(index).assert_transcript(
        "CLUSTER RESET => OK\nDBSIZE => 0\nCLUSTER INFO => ...cluster_known_nodes:1...\nROLE => ['master', ...]",
    );
    cluster.connect(0).wait_for_reply("CLUSTER INFO", "...cluster_state:ok...cluster_known_nodes:2...");
    cluster.create_client().assert_reply("INCR foo", "2");
}

#[test]
fn flushslot_deletes_one_slot_in_every_database_and_on_the_replica() {
    let cluster = Cluster::start(1, 1, |_| prepare_node().args(["--cluster-databases", "2"]));
    let [mut client, mut watcher, mut replica] = [0, 0, 1].map(|index| cluster.connect(index));
    client.assert_transcript("MSET foo 1 {foo}2 2 => OK\nSET bar 1 => OK\nSELECT 1 => OK\nSET foo 3 => OK");
    watcher.assert_transcript("WATCH foo => OK\nMULTI => OK");
    client.assert_transcript(
        "CLUSTER SLOT-STATS SLOTSRANGE 12182 12182 => [[12182, ['key-count', 3]]]
         ACL SETUSER default db=1 => OK
         CLUSTER FLUSHSLOT 12182 => -NOPERM ...database
         CLUSTER MIGRATION IMPORT 1 1 => -NOPERM ...database
         ACL SETUSER default alldbs => OK
         CLUSTER FLUSHSLOT 16384 => -ERR Invalid or out of range slot
         CLUSTER FLUSHSLOT 12182 NOW => -ERR syntax error
         CLUSTER FLUSHSLOT 12182 ASYNC => OK
         DBSIZE => 0
         SELECT 0 => OK
         KEYS * => ['bar']
         SET foo 4 => OK",
    );
    watcher.assert_reply("EXEC", "*nil");
    replica.wait_for_reply("DEBUG DIGEST", &client.call_text("DEBUG DIGEST"));
    replica.assert_transcript("READONLY => OK\nGET foo => '4'\nCLUSTER FLUSHSLOT 12182 => -READONLY ...");
}
