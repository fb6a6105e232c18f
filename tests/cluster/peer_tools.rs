//! `redis-cli --cluster` and `valkey-cli --cluster`, except for their resharding.

use std::process::Command;

use super::*;

const PASSWORD: &str = "open-sesame";

fn manage_cluster(peer: Peer, certificates: Option<&Certificates>) {
    let prepare_secured_node = |_| {
        let builder = prepare_node().password(PASSWORD).args(["--masterauth", PASSWORD]);
        certificates
            .iter()
            .fold(builder, |builder, certificates| builder.tls(certificates).args(["--tls-cluster", "yes"]))
    };
    let run_tool = |args: &str| {
        let mut command = Command::new(peer.get_tool_path("cli"));
        command.args(certificates.map(Certificates::build_cli_flags).unwrap_or_default());
        command.args(["-a", PASSWORD, "--cluster-yes", "--cluster"]).args(args.split(' '));
        // `fix` asks even with --cluster-yes: once for the empty slots, and once for those with keys.
        let input_file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&input_file, "yes\nyes\n").unwrap();
        let output = command.stdin(input_file.reopen().unwrap()).output().unwrap();
        let text = String::from_utf8_lossy_owned([output.stdout, output.stderr].concat());
        assert!(output.status.success(), "{args}: {text}");
        text
    };
    let mut cluster = Cluster::start_nodes(6, prepare_secured_node);
    let addresses = Vec::from_iter(cluster.nodes.iter().map(|node| node.address().to_string()));
    let seed = &addresses[0];
    run_tool(&format!("create {} --cluster-replicas 1", addresses.join(" ")));
    cluster.wait_until_stable();
    let output = run_tool(&format!("check {seed}"));
    assert!(
        output.contains("All 16384 slots covered") && output.matches("1 additional replica").count() == 3,
        "{output}"
    );
    let writer = ClusterWriter::spawn(cluster.create_client(), "key");

    cluster.nodes.push(prepare_secured_node(6).start());
    let (new_address, master_id) = (cluster.nodes[6].address(), cluster.get_node_id(0));
    run_tool(&format!("add-node {new_address} {seed} --cluster-slave --cluster-master-id {master_id}"));
    cluster.wait_until_stable();
    assert_eq!(run_tool(&format!("call {seed} ECHO hello")).matches(": hello").count(), 7);

    // Together they may be a majority of a shard's voters.
    for index in [6, 5, 4, 3] {
        run_tool(&format!("del-node {seed} {}", cluster.get_node_id(index)));
        let node = cluster.nodes.pop().unwrap();
        node.connect().assert_transcript("CLUSTER INFO => ...cluster_known_nodes:1...\nDBSIZE => 0");
    }
    cluster.wait_until_stable();
    writer.stop_and_verify();

    let key = Cluster::find_key_in_slot(2);
    cluster.connect(0).assert_transcript(&format!("SET {key} 1 => OK\nCLUSTER DELSLOTSRANGE 0 3 => OK"));
    (1..3).for_each(|index| {
        cluster.connect(index).wait_for_reply("CLUSTER INFO", "...cluster_slots_assigned:16380...")
    });
    run_tool(&format!("fix {seed}"));
    cluster.wait_until_stable();
    cluster.connect(0).assert_reply(&format!("GET {key}"), "'1'");
}

#[test]
#[ignore = "needs Redis"]
fn redis_cli_manages_a_cluster_with_tls() {
    let help = Command::new(Peer::Redis.get_tool_path("cli")).arg("--help").output().unwrap();
    let has_tls = String::from_utf8_lossy(&[help.stdout, help.stderr].concat()).contains("--tls");
    if !has_tls {
        eprintln!("this redis-cli was built without TLS, so the cluster uses none");
    }
    manage_cluster(Peer::Redis, has_tls.then(Certificates::generate).as_ref());
}

#[test]
#[ignore = "needs Valkey"]
fn valkey_cli_manages_a_cluster() {
    manage_cluster(Peer::Valkey, None);
}
