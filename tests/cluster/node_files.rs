//! nodes.conf and the state files: damage, copies, and those of Redis and Valkey.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

use super::*;

#[test]
fn corrupt_file_stops_the_start_and_keeps_the_data() {
    let mut cluster = start_cluster(1, 0);
    cluster.connect(0).assert_transcript("SET foo 1 => OK\nCLUSTER SAVECONFIG => OK");
    let node = &mut cluster.nodes[0];
    node.kill();
    let valid_text = node.read_file("nodes.conf");
    for (name, contents, expected_error) in [
        ("nodes.conf", "", "nodes.conf: the 'vars' line is missing"),
        ("nodes.conf", &valid_text[..60], "nodes.conf: line 1: "),
        (
            "nodes.conf",
            &valid_text.replace("0-16383", "0-16384"),
            "line 1: a slot range is missing or invalid",
        ),
        ("nodes.conf.cluster", "{", "nodes.conf.cluster: the file is corrupt"),
        ("nodes.conf.cluster", r#"{"format": 2, "state": 0}"#, "the file has format version 2"),
        ("nodes.conf.group", "{", "nodes.conf.group: the file is corrupt"),
    ] {
        let (path, original) = (node.dir().join(name), node.read_file(name));
        fs::write(&path, contents).unwrap();
        node.respawn();
        assert_eq!(node.wait().code(), Some(1));
        assert!(node.read_log().lines().last().unwrap().contains(expected_error), "{expected_error}");
        assert_eq!(node.read_file(name), contents);
        fs::write(&path, original).unwrap();
    }
    fs::remove_file(node.dir().join("nodes.conf")).unwrap();
    node.restart();
    node.connect().wait_for_reply("CLUSTER SLOTS", "[[12182, 12182, ...]]");
    node.connect().assert_reply("CLUSTER GETKEYSINSLOT 12182 9", "['foo']");
}

#[test]
fn unwritable_nodes_file_is_reported_while_the_node_serves() {
    let cluster = start_cluster(1, 0);
    let node = &cluster.nodes[0];
    let set_mode =
        |mode| fs::set_permissions(node.dir().join("nodes.conf"), Permissions::from_mode(mode)).unwrap();
    let mut client = node.connect();
    client.assert_reply("CLUSTER SAVECONFIG", "OK");
    set_mode(0o400);
    client.assert_transcript(
        "CLUSTER SAVECONFIG => -ERR error saving the cluster node config: cannot write ...nodes.conf: ...denied...
         CLUSTER INFO => ...cluster_config_save_status:err...
         SET foo 1 => OK",
    );
    node.wait_for_log("nodes.conf: ");
    set_mode(0o600);
    client.wait_for_reply("CLUSTER INFO", "...cluster_config_save_status:ok...");
}

#[test]
fn second_process_with_the_same_nodes_file_or_node_id_is_refused() {
    let mut cluster = start_cluster(1, 2);
    cluster.connect(0).assert_transcript("SET foo 1 => OK\nCLUSTER SAVECONFIG => OK");
    let nodes_path = cluster.nodes[0].dir().join("nodes.conf");
    let output = prepare_node()
        .args(["--cluster-config-file".as_ref(), nodes_path.as_os_str()])
        .expect_startup_failure();
    assert!(output.contains("another server is using it"), "{output}");

    let clone = prepare_node().file("nodes.conf", fs::read(nodes_path).unwrap());
    copy_data_files(cluster.nodes[0].dir(), clone.dir());
    let output = clone.expect_startup_failure();
    assert!(output.contains("so that file is a copy"), "{output}");
    cluster.wait_until_stable();
    cluster.connect(0).assert_reply("INCR foo", "2");
}

#[test]
#[ignore = "needs Redis and Valkey"]
fn stopped_peer_cluster_is_adopted_with_its_ids_roles_and_keys() {
    let adopt_cluster = |peer: Peer| {
        let mut cluster = Cluster::start(2, 1, |_| peer.prepare_cluster_node());
        let mut client = cluster.create_client();
        (0..100).for_each(|number| client.assert_reply(&format!("SET key{number} {number}"), "OK"));
        let read_topology = |cluster: &Cluster| {
            let lines = read_cluster_nodes(&mut cluster.connect(0)).into_iter();
            Vec::from_iter(lines.map(|line| (line.id, line.port, line.master_id, line.slots)))
        };
        let expected_topology = read_topology(&cluster);
        (0..4).for_each(|index| {
            cluster.connect(index).assert_transcript("SAVE => OK\nCLUSTER SAVECONFIG => OK")
        });
        cluster.nodes.iter_mut().for_each(Server::kill);
        cluster.nodes.iter_mut().for_each(|node| node.restart_with_program(KVD));
        cluster.wait_until_stable();
        assert_eq!(read_topology(&cluster), expected_topology);
        cluster.nodes[0].kill();
        let mut client = cluster.create_client();
        (0..100).for_each(|number| client.assert_reply(&format!("GET key{number}"), &format!("'{number}'")));
    };
    std::thread::scope(|scope| {
        Peer::ALL.into_iter().for_each(|peer| drop(scope.spawn(move || adopt_cluster(peer))))
    });
}
