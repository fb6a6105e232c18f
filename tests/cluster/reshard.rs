//! The legacy sequence that moves a slot, and resharding with the peers' tools.

use std::process::Command;

use super::handover::{
    SLOT, SOURCE, TARGET, assert_no_write_has_failed, assert_slot_is_filled, fill_slot, spawn_writer,
};
use super::*;

/// Marks [`SLOT`] as moving between two masters.
fn open_slot(cluster: &Cluster, source: usize, target: usize) {
    for (index, action, peer_index, arrow) in
        [(target, "IMPORTING", source, "-<-"), (source, "MIGRATING", target, "->-")]
    {
        let (mut client, peer_id) = (cluster.connect(index), cluster.get_node_id(peer_index));
        client.assert_reply(&format!("CLUSTER SETSLOT {SLOT} {action} {peer_id}"), "OK");
        let nodes = client.call_text("CLUSTER NODES");
        assert!(nodes.contains(&format!(" [{SLOT}{arrow}{peer_id}]\n")), "{nodes}");
    }
}

#[track_caller]
fn wait_until_no_slot_is_open(cluster: &mut Cluster) {
    for index in cluster.list_live_indexes() {
        let mut client = cluster.connect(index);
        wait_until("no slot is open", || !client.call_text("CLUSTER NODES").contains('['));
    }
}

#[test]
fn first_migrate_or_setslot_node_moves_the_whole_slot() {
    let mut cluster = start_cluster(3, 0);
    fill_slot(&mut cluster, 100, 1);
    let tag = Cluster::find_key_in_slot(SLOT);
    let writer = spawn_writer(&cluster);
    // The target does not announce the second address, so it is asked for its id.
    for (source, target, host) in [(0, 1, Some("127.0.0.1")), (1, 2, Some("localhost")), (2, 0, None)] {
        open_slot(&cluster, source, target);
        let mut client = cluster.connect(source);
        client.assert_reply(&format!("GET {tag}missing"), "nil");
        if let Some(host) = host {
            let port = cluster.nodes[target].port();
            client.assert_transcript(&format!(
                "MIGRATE {host} {port} '' 0 30000 KEYS {tag}data1 {tag}data2 => OK
                 CLUSTER GETKEYSINSLOT {SLOT} 10 => []
                 MIGRATE 127.0.0.1 {port} {tag}data3 0 30000 => NOKEY"
            ));
        }
        let command = format!("CLUSTER SETSLOT {SLOT} NODE {}", cluster.get_node_id(target));
        for index in [target, source, 3 - source - target] {
            cluster.connect(index).assert_reply(&command, "OK");
        }
        cluster.connect(target).assert_reply(&format!("GET {tag}data7"), "'7'");
        assert_eq!(cluster.find_master(SLOT), target);
        wait_until_no_slot_is_open(&mut cluster);
    }
    assert_no_write_has_failed(writer);
    assert_slot_is_filled(&mut cluster, 100);
}

#[test]
fn open_slot_is_closed_by_stable_or_by_a_failover_of_either_side() {
    let mut cluster = start_cluster(2, 1);
    fill_slot(&mut cluster, 100, 1);
    open_slot(&cluster, SOURCE, TARGET);
    for index in [SOURCE, TARGET] {
        cluster.connect(index).assert_reply(&format!("CLUSTER SETSLOT {SLOT} STABLE"), "OK");
    }
    wait_until_no_slot_is_open(&mut cluster);

    open_slot(&cluster, SOURCE, TARGET);
    cluster.connect(SOURCE + 2).assert_reply("CLUSTER FAILOVER", "OK");
    wait_until_no_slot_is_open(&mut cluster);
    cluster.wait_until_stable();

    open_slot(&cluster, SOURCE + 2, TARGET);
    cluster.nodes[TARGET].kill();
    wait_until_no_slot_is_open(&mut cluster);
    assert_eq!(cluster.find_master(SLOT), SOURCE + 2);
    assert_slot_is_filled(&mut cluster, 100);
}

/// Runs `--cluster ACTION` against the first node, and returns the output.
#[track_caller]
fn run_tool(peer: Peer, cluster: &mut Cluster, action: &str, options: &str) -> String {
    let mut command = Command::new(peer.get_tool_path("cli"));
    command.args(["--cluster-yes", "--cluster", action, &cluster.nodes[0].address().to_string()]);
    let output = command.args(options.split_whitespace()).output().unwrap();
    let text = String::from_utf8_lossy_owned([output.stdout, output.stderr].concat());
    assert!(output.status.success() && !text.contains("[ERR]"), "{action} {options}: {text}");
    cluster.wait_until_stable();
    text
}

fn count_slots(cluster: &Cluster, index: usize) -> usize {
    let lines = read_cluster_nodes(&mut cluster.connect(index));
    lines.iter().find(|line| line.has_flag("myself")).unwrap().slots.len()
}

/// `options` select the tool's method.
fn reshard_with_tool(peer: Peer, options: &str) {
    let mut cluster = start_cluster(3, 0);
    let [source_id, target_id] = [SOURCE, TARGET].map(|index| cluster.get_node_id(index));
    fill_slot(&mut cluster, 100, 1);
    let writer = spawn_writer(&cluster);

    let slots = format!("--cluster-from {source_id} --cluster-to {target_id} --cluster-slots 10 {options}");
    run_tool(peer, &mut cluster, "reshard", &slots);
    assert_eq!([0, SLOT, 9, 10].map(|slot| cluster.find_master(slot)), [TARGET, TARGET, TARGET, SOURCE]);

    run_tool(peer, &mut cluster, "rebalance", &format!("--cluster-threshold 0.01 {options}"));
    assert!((0..3).all(|index| count_slots(&cluster, index).abs_diff(5461) <= 2));

    // An interrupted resharding leaves a slot open.
    let owner = cluster.find_master(SLOT);
    open_slot(&cluster, owner, (owner + 1) % 3);
    assert_slot_is_filled(&mut cluster, 100);
    assert!(run_tool(peer, &mut cluster, "fix", "").contains("Fixing open slot 5"));
    assert_eq!(cluster.find_master(SLOT), (owner + 1) % 3);
    assert!(!run_tool(peer, &mut cluster, "check", "").contains("WARNING"));

    assert_no_write_has_failed(writer);
    assert_slot_is_filled(&mut cluster, 100);
}

/// redis-cli uses `CLUSTER MIGRATION` from 8.10 on, and the legacy sequence before.
#[test]
#[ignore = "needs Redis"]
fn redis_cli_reshards_rebalances_and_fixes() {
    reshard_with_tool(Peer::Redis, "");
}

#[test]
#[ignore = "needs Valkey"]
fn valkey_cli_reshards_rebalances_and_fixes() {
    reshard_with_tool(Peer::Valkey, "");
}

#[test]
#[ignore = "needs Valkey"]
fn valkey_cli_reshards_with_atomic_slot_migration() {
    reshard_with_tool(Peer::Valkey, "--cluster-use-atomic-slot-migration");
}
