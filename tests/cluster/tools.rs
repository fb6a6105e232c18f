//! The `kvd cluster` subcommands other than `import`, and `kvd cli -c`.

use kvd_testkit::{Certificates, Cluster, ClusterWriter, Server, read_cluster_nodes, wait_for, wait_until};
use serde_json::json;

use crate::common::{copy_data_files, start_kvd};
use crate::tool_process::ToolProcess;
use crate::{prepare_node, start_cluster};

fn run_tool(seed: &Server, args: &str) -> ToolProcess {
    ToolProcess::spawn(seed, &format!("cluster {args}"))
}

fn join_addresses(nodes: &[Server]) -> String {
    Vec::from_iter(nodes.iter().map(|node| node.address().to_string())).join(" ")
}

/// Returns the slot counts of the masters, in ascending order.
fn list_slot_counts(node: &Server) -> Vec<usize> {
    let masters = read_cluster_nodes(&mut node.connect()).into_iter().filter(|line| line.has_flag("master"));
    let mut counts = Vec::from_iter(masters.map(|line| line.slots.len()));
    counts.sort_unstable();
    counts
}

#[test]
fn create_forms_a_healthy_cluster_and_can_be_repeated() {
    let cluster =
        Cluster::start_nodes(4, |_| prepare_node().password("secret").args(["--masterauth", "secret"]));
    let seed = &cluster.nodes[0];
    let create = format!("create -a secret {} --json", join_addresses(&cluster.nodes));
    let plan = run_tool(seed, &format!("{create} --dry-run")).read_json(0);
    assert_eq!(plan["shards"][1]["slots"], "8192-16383");
    assert_eq!(list_slot_counts(seed), [0]);
    // The first step of an interrupted run.
    cluster.connect(0).assert_reply("CLUSTER ADDSLOTSRANGE 0 8191", "OK");
    for _ in 0..2 {
        let report = run_tool(seed, &create).read_json(0);
        assert_eq!(report["health"], "healthy");
        for (shard, planned_shard) in [0, 1].map(|index| (&report["shards"][index], &plan["shards"][index])) {
            assert_eq!(
                (&shard["master"], &shard["slots"]),
                (&planned_shard["master"], &planned_shard["slots"])
            );
            assert_eq!(
                (&shard["protection"], &shard["nodes"][1]["member"]),
                (&json!("protected"), &json!(true))
            );
        }
    }
    run_tool(seed, "status -a secret --wait 30").assert_exit(0, "healthy: 2 shards, 4 nodes, 0 keys");
    run_tool(seed, "status").assert_exit(3, "a password is required");
    run_tool(seed, "status --unknown").assert_exit(64, "--unknown");
}

#[test]
fn create_refuses_unusable_nodes_and_changes_nothing() {
    let cluster = start_cluster(2, 0);
    let [empty_node, standalone] = [prepare_node().start(), start_kvd(&[])];
    let [empty_address, standalone_address, used_address] =
        [&empty_node, &standalone, &cluster.nodes[0]].map(Server::address);
    for (args, expected) in [
        (format!("{empty_address}"), "more than the 1 nodes"),
        (format!("{empty_address} {empty_address}"), "has the same node id"),
        (format!("{empty_address} {standalone_address}"), "cluster-enabled yes"),
        (format!("{empty_address} {used_address}"), "is in another cluster"),
    ] {
        run_tool(&empty_node, &format!("create {args}")).assert_exit(1, expected);
    }
    assert_eq!(list_slot_counts(&empty_node), [0]);
    run_tool(&empty_node, "status").assert_exit(2, "no shard owns the slots 0-16383");
    run_tool(&empty_node, "rebalance").assert_exit(1, "--assign-slots");
}

#[test]
fn shard_is_added_balanced_and_removed_under_load() {
    let mut cluster = start_cluster(2, 1);
    cluster.nodes.extend([prepare_node().start(), prepare_node().start()]);
    let seed = &cluster.nodes[0];
    let library =
        r##"FUNCTION LOAD "#!lua name=numbers\nredis.register_function('one', function() return 1 end)""##;
    cluster.connect(0).assert_reply(library, "'numbers'");
    let writer = ClusterWriter::spawn(cluster.create_client(), "key");
    for _ in 0..2 {
        run_tool(seed, &format!("add-node --new-shard {}", join_addresses(&cluster.nodes[4..])))
            .assert_exit(0, "has no slots");
    }
    cluster.connect(4).assert_reply("FCALL one 0", "1");
    assert_eq!(run_tool(seed, "rebalance --dry-run --json").read_json(0)["slot_count"], 5461);

    let mut interrupted_run = run_tool(seed, "rebalance");
    interrupted_run.wait_for_output("[1/");
    drop(interrupted_run);
    run_tool(seed, "rebalance").assert_exit(0, "The cluster is balanced");
    assert_eq!(list_slot_counts(seed), [5461, 5461, 5462]);
    run_tool(seed, "rebalance").assert_exit(0, " 0 slots have moved");

    // The seed itself is removed.
    let result = run_tool(seed, &format!("remove-node --shard {} --json", seed.address())).read_json(0);
    assert_eq!(result["removed"].as_array().unwrap().len(), 2);
    assert_eq!(list_slot_counts(&cluster.nodes[1]), [8192, 8192]);
    assert_eq!((list_slot_counts(seed), seed.connect().call_int("DBSIZE")), (vec![0], 0));
    run_tool(&cluster.nodes[1], &format!("remove-node {}", seed.address()))
        .assert_exit(0, "is not in the cluster");
    writer.stop_and_verify();
}

#[test]
fn replica_is_added_to_the_smallest_shard_and_replaces_a_removed_master() {
    let mut cluster = Cluster::start(3, 0, |_| prepare_node());
    cluster.nodes.extend([prepare_node().start(), prepare_node().start()]);
    let seed = &cluster.nodes[2];
    let addresses = Vec::from_iter(cluster.nodes.iter().map(|node| node.address().to_string()));
    let writer = ClusterWriter::spawn(cluster.create_client(), "key");
    run_tool(seed, &format!("failover {}", addresses[0])).assert_exit(1, "no eligible replica");
    let id_prefix = &cluster.get_node_id(0)[..12];
    run_tool(seed, &format!("add-node {} --replica-of {id_prefix}", addresses[3]))
        .assert_exit(0, "replica of");
    let report = run_tool(seed, &format!("add-node {} --json", addresses[4])).read_json(0);
    assert_eq!(
        [0, 1].map(|index| report["shards"][index]["nodes"][1]["address"].clone()),
        [3, 4].map(|index| json!(addresses[index]))
    );

    run_tool(seed, "status --wait 30").assert_exit(0, "healthy");
    let result = run_tool(seed, &format!("remove-node {} --json", addresses[0])).read_json(0);
    assert_eq!(result["moves"], json!([]));
    assert_eq!(run_tool(seed, "status --wait 30 --json").read_json(0)["shards"][0]["master"], addresses[3]);
    assert_eq!(run_tool(seed, "remove-node ffffffffffff --json").read_json(1)["code"], "unknown-node");
    run_tool(seed, &format!("remove-node {}", addresses[1..].join(" ")))
        .assert_exit(1, "no shard would be left");
    writer.stop_and_verify();
}

#[test]
fn failover_and_drill_switch_one_shard_over() {
    let mut cluster = start_cluster(2, 1);
    let addresses = Vec::from_iter(cluster.nodes.iter().map(|node| node.address().to_string()));
    let seed = &cluster.nodes[1];
    run_tool(seed, "failover").assert_exit(1, "several shards");
    run_tool(seed, &format!("failover {} --to {}", addresses[0], addresses[3]))
        .assert_exit(1, "is not in the shard");
    let result = run_tool(seed, &format!("failover {} --json", addresses[0])).read_json(0);
    assert_eq!((&result["changed"], &result["new_master"]), (&json!(true), &json!(addresses[2])));
    run_tool(seed, &format!("failover --to {}", addresses[2])).assert_exit(0, "already the master");

    run_tool(seed, "status --wait 30").assert_exit(0, "healthy");
    let result = run_tool(seed, &format!("drill {} --switch-back --json", addresses[0])).read_json(0);
    assert_eq!((&result["new_master"], &result["switched_back"]), (&json!(addresses[0]), &json!(true)));
    assert!(result["writes"]["kept"].as_u64() > Some(0) && result["writes"]["lost"] == 0);

    run_tool(seed, "status --wait 30").assert_exit(0, "healthy");
    let mut drill = run_tool(seed, &format!("drill {} --observe", addresses[0]));
    drill.wait_for_output("Ready");
    cluster.nodes[2].kill();
    drill.assert_exit(0, " kept, 0 lost");
    let seed = &cluster.nodes[1];
    run_tool(seed, "status").assert_exit(1, &format!("replica {} is", addresses[2]));
    run_tool(seed, &format!("drill {}", addresses[0])).assert_exit(2, "is not healthy");
    cluster.connect(0).assert_reply("DBSIZE", "0");
}

/// Returns a shard of two whose master has restarted from a backup that lacks the last write, and so does not serve.
/// Its replica is either down or not eligible.
fn restore_master_from_backup(keeps_replica: bool) -> Cluster {
    let mut cluster = start_cluster(1, 1);
    let mut client = cluster.connect(0);
    client.assert_transcript("SET b 1 => OK\nSAVE => OK\nCLUSTER SAVECONFIG => OK");
    let (directory, copy) = (cluster.nodes[0].dir().to_owned(), tempfile::tempdir().unwrap());
    cluster.freeze_node(0);
    copy_data_files(&directory, copy.path());
    copy_data_files(copy.path(), &directory.join("restored"));
    std::fs::copy(directory.join("nodes.conf"), directory.join("restored/nodes.conf")).unwrap();
    cluster.resume_node(0);
    client.assert_reply("INCR b", "2");
    cluster.freeze_node(0);
    match keeps_replica {
        true => cluster.connect(1).assert_reply("CONFIG SET replica-priority 0", "OK"),
        false => cluster.nodes[1].kill(),
    }
    cluster.nodes[0].kill();
    cluster.nodes[0].restart_with_args(&["--dir", "restored"]);
    cluster
}

#[test]
fn forced_failover_promotes_a_restarted_master_whose_replica_is_lost() {
    let cluster = restore_master_from_backup(false);
    let master = &cluster.nodes[0];
    run_tool(master, "failover").assert_exit(1, "no eligible replica");
    let result = run_tool(master, "failover --force --json").read_json(0);
    assert_eq!((&result["forced"], &result["new_master"]), (&json!(true), &json!(master.address())));
    master.connect().assert_reply("GET b", "'1'");
}

#[test]
fn forced_failover_names_the_lost_node_that_a_master_with_only_nodes_conf_waits_for() {
    let mut cluster = start_cluster(1, 1);
    let forget = format!("CLUSTER FORGET {}", cluster.get_node_id(1));
    cluster.connect(0).assert_transcript("SET b 1 => OK\nSAVE => OK\nCLUSTER SAVECONFIG => OK");
    cluster.freeze_node(0);
    cluster.nodes.iter_mut().rev().for_each(Server::kill);
    let master = &mut cluster.nodes[0];
    let directory = master.dir().join("restored");
    std::fs::create_dir(&directory).unwrap();
    for name in ["dump.rdb", "nodes.conf"] {
        std::fs::copy(master.dir().join(name), directory.join(name)).unwrap();
    }
    master.restart_with_args(&["--dir", "restored"]);
    run_tool(master, "failover --force").assert_exit(1, &forget);
    let mut client = master.connect();
    client.assert_reply(&forget, "OK");
    client.wait_for_reply("GET b", "'1'");
}

#[test]
fn tools_keep_the_only_copy_of_a_shard_without_a_master() {
    let cluster = restore_master_from_backup(true);
    let (seed, replica_address) = (&cluster.nodes[0], cluster.nodes[1].address());
    run_tool(seed, &format!("remove-node {replica_address}")).assert_exit(1, "the only copy");
    run_tool(seed, "failover --force").assert_exit(1, "no eligible replica");
    run_tool(seed, &format!("failover --force --to {replica_address}")).assert_exit(0, "is the master");
    cluster.create_client().assert_reply("GET b", "'2'");
}

#[test]
fn tools_use_tls() {
    let certificates = Certificates::generate();
    let prepare_tls_node = |_| prepare_node().tls(&certificates).args(["--tls-cluster", "yes"]);
    let cluster = Cluster::start_nodes(3, prepare_tls_node);
    let (seed, source) = (&cluster.nodes[0], start_kvd(&[]));
    source.connect().assert_reply("MSET a 1 b 2", "OK");
    let flags = certificates.build_cli_flags().join(" ");
    for (args, expected) in [
        (format!("create --replicas 0 {}", seed.address()), "healthy"),
        (
            format!("import --from {} --tls-side target --max-pause 60 --yes", source.address()),
            "Imported 2 keys",
        ),
        (format!("add-node {}", cluster.nodes[1].address()), "replica of"),
        (format!("add-node --new-shard {}", cluster.nodes[2].address()), "has no slots"),
        (format!("remove-node --shard {}", cluster.nodes[2].address()), "Removed"),
        (format!("failover --to {}", cluster.nodes[1].address()), "is the master"),
    ] {
        run_tool(seed, &format!("{args} {flags}")).assert_exit(0, expected);
    }
    ToolProcess::spawn(seed, &format!("cli -c -p {} {flags} INCRBY b 40", seed.port())).assert_exit(0, "42");
    run_tool(seed, "status").assert_exit(3, "--tls");
}

#[test]
fn lost_shard_is_removed_only_with_discard_data() {
    let mut cluster = start_cluster(4, 0);
    let lost_address = cluster.nodes[3].address();
    let seed = &cluster.nodes[0];
    let mut client = cluster.create_client();
    // The slots of `a` and `b` are 15495 and 3300.
    client.assert_reply("SET a 1", "OK");
    client.assert_reply("SET b 1", "OK");
    run_tool(seed, &format!("remove-node {lost_address} --wait x")).assert_exit(64, "--wait");
    cluster.nodes[3].kill();
    let seed = &cluster.nodes[0];
    let report = wait_for("the cluster finds the node down", || {
        Some(run_tool(seed, "status --json").read_json(2))
            .filter(|report| report["shards"][3]["nodes"][0]["state"] == "down")
    });
    assert_eq!(report["findings"][0]["code"], "no-master");
    run_tool(seed, &format!("remove-node {lost_address}")).assert_exit(1, "--discard-data");
    let result = run_tool(seed, &format!("remove-node {lost_address} --discard-data --json")).read_json(0);
    assert_eq!(result["lost_slots"], "12288-16383");
    assert_eq!(list_slot_counts(seed), [5461, 5461, 5462]);
    client.assert_reply("GET a", "nil");
    client.assert_reply("GET b", "'1'");
}

#[test]
fn cli_follows_redirects_and_scans_every_master() {
    let cluster = start_cluster(2, 0);
    let seed = &cluster.nodes[0];
    let run_cli = |args: &str| ToolProcess::spawn(seed, &format!("cli -p {} {args}", seed.port()));
    run_cli("GET a").assert_exit(1, "MOVED 15495");
    let mut script = run_cli("-c");
    ["SET a 1", "SET b 2", "GET a", "MULTI", "GET b", "EXEC"]
        .into_iter()
        .for_each(|line| script.send_line(line));
    script.close_stdin();
    wait_until("the script ends", || script.process.try_wait().is_some());
    assert_eq!(script.read_stdout(), "OK\nOK\n1\nOK\n");
    script.assert_exit(1, "MOVED 3300");
    run_cli("-c --scan").assert_exit(0, "b\na\n");
}
