//! Clusters.

use super::*;

const KEY_COUNT: usize = 200;

fn start_cluster(shard_count: usize, replicas_per_shard: usize) -> (Cluster, Tools) {
    let prepare_node = |_| prepare_server().cluster_node().args(["--cluster-node-timeout", "10000"]);
    let cluster = Cluster::start(shard_count, replicas_per_shard, prepare_node);
    let tools =
        Tools::new(&[KVD, "cluster"], vec![("KVD_CLUSTER_NODES", cluster.nodes[0].address().to_string())]);
    (cluster, tools)
}

fn write_keys(cluster: &Cluster, value: &str) {
    let mut client = cluster.create_client();
    (0..KEY_COUNT).for_each(|index| client.assert_reply(&format!("SET key{index} {value}"), "OK"));
}

#[track_caller]
fn assert_keys(cluster: &Cluster, value: &str) {
    let mut client = cluster.create_client();
    (0..KEY_COUNT).for_each(|index| client.assert_reply(&format!("GET key{index}"), &format!("'{value}'")));
}

/// Starts to move the slots 0 to 4000 to the master `target`.
fn move_slots(cluster: &Cluster, source: usize, target: usize) {
    let command = format!("CLUSTER MIGRATESLOTS SLOTSRANGE 0 4000 NODE {}", cluster.get_node_id(target));
    cluster.connect(source).assert_reply(&command, "OK");
}

#[test]
fn point_in_time_is_restored_into_another_slot_layout() {
    let (mut cluster, tools) = start_cluster(2, 1);
    write_keys(&cluster, "first");
    let mut archiver = tools.start_archiver();
    cluster.connect(3).assert_reply("CLUSTER FAILOVER", "OK");
    wait_until("the replica is the master", || cluster.find_master(16383) == 3);
    write_keys(&cluster, "second");
    let until = format_now();
    write_keys(&cluster, "third");
    tools.wait_until_archived();
    move_slots(&cluster, 0, 3);
    archiver.wait_for_output("slots have moved");
    wait_until("the slots have moved", || cluster.find_master(0) == 3);
    write_keys(&cluster, "fourth");
    tools.wait_until_archived();
    stop_archiver(archiver);
    tools.run_json(&format!("restore repository --yes --until {until}"));
    assert_keys(&cluster, "second");
    tools.spawn("restore repository --yes --until 100").assert_exit(1, "must be a time");
    drop(cluster);

    let (cluster, mut new_tools) = start_cluster(3, 0);
    new_tools.directory = tools.directory;
    // One shard refuses, so none is restored.
    write_keys(&cluster, "old");
    cluster.connect(2).assert_reply("ACL SETUSER default -dataset", "OK");
    new_tools.spawn("restore repository --yes").assert_exit(1, "No data was replaced");
    assert_keys(&cluster, "old");
    write_keys(&cluster, "writable");
    cluster.connect(2).assert_reply("ACL SETUSER default +dataset", "OK");
    assert_eq!(new_tools.run_json("restore repository --yes")["preserved"].as_array().unwrap().len(), 3);
    assert_keys(&cluster, "fourth");
    assert_eq!((0..3).map(|index| cluster.connect(index).call_int("DBSIZE")).sum::<i64>(), KEY_COUNT as i64);
}

#[test]
fn slots_that_move_during_a_backup_are_in_it_once() {
    let (mut cluster, tools) = start_cluster(2, 1);
    write_keys(&cluster, "value");
    // The first shard's snapshot fails once, so the target's is from before the move and the source's from after.
    cluster.connect(2).assert_reply("ACL SETUSER default -psync", "OK");
    // If this thread stalls for longer than the tool's retry interval, the backup ends before SIGSTOP.
    let mut backup = wait_for("a backup is between its attempts", || {
        let mut backup = tools.spawn("backup --json");
        backup.wait_for_output("trying again");
        let Some(status) = backup.process.try_wait() else { return Some(backup) };
        assert!(status.success(), "the backup has failed with {status}");
        None
    });
    backup.process.signal(Signal::SIGSTOP);
    move_slots(&cluster, 0, 1);
    wait_until("the slots have moved", || cluster.find_master(0) == 1);
    backup.process.signal(Signal::SIGCONT);
    assert_eq!(backup.read_json(0)["backup"]["keys"], KEY_COUNT);
    tools.load_restored_data("").connect().assert_reply("DBSIZE", &KEY_COUNT.to_string());
}
