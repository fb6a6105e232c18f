//! The cluster bus: its login, TLS, and malformed input.

use std::net::TcpListener;
use std::time::Duration;

use kvd_cluster::{BusMessage, Input, PersistentState};
use kvd_failover::node::ShardStatus;
use kvd_failover::{RunId, Time};
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use serde_json::json;

use super::*;

fn open_link(node: &Server, kind: &str) -> Client {
    let node_id = node.connect().call_text("CLUSTER MYID");
    let mut link = Client::connect(node.get_bus_address());
    link.assert_reply(&format!("KVDBUS 1 {kind} {node_id} '' ''"), "OK");
    link
}

#[test]
fn login_needs_a_password_and_a_permission() {
    let node = prepare_node().password("secret").args(["--masteruser", "node", "--masterauth", "n"]).start();
    node.connect().assert_transcript(
        "ACL SETUSER node on >n +psync => OK
         ACL SETUSER backup on >b +psync => OK
         ACL SETUSER admin on >a +cluster|meet => OK",
    );
    for (request, expected) in [
        ("KVDBUS 1 gossip '' '' secret", "OK"),
        ("KVDBUS 1 gossip '' node n", "OK"),
        ("KVDBUS 1 gossip '' admin a", "OK"),
        ("KVDBUS 1 gossip '' '' ''", "-NOAUTH ..."),
        ("KVDBUS 1 transfer '' '' wrong", "-WRONGPASS ..."),
        ("KVDBUS 1 gossip '' backup b", "-NOPERM ..."),
        ("KVDBUS 1 voter abc '' secret", "-WRONGNODE ..."),
        ("KVDBUS 1 other '' '' secret", "-ERR Unknown kind of bus link"),
        ("KVDBUS 2 gossip", "-ERR This node supports only version 1 of the cluster bus"),
        ("GET foo", "-ERR This port is the cluster bus of a kvd, and serves no clients"),
    ] {
        let mut link = Client::connect(node.get_bus_address());
        link.assert_reply(request, expected);
        if expected != "OK" {
            assert_eq!(link.wait_until_closed(), b"");
        }
    }

    let other_node = prepare_node().password("hunter2").start();
    let meet = format!("CLUSTER MEET 127.0.0.1 {}", node.port());
    let mut client = other_node.connect();
    // On a slow machine the reply precedes the refusal.
    client.call(&meet);
    other_node.wait_for_log("WRONGPASS");
    client.assert_transcript(&format!(
        "CONFIG SET masteruser node masterauth n => OK\nACL SETUSER default >n => OK\n{meet} => OK"
    ));
    client.wait_for_reply("CLUSTER INFO", "...cluster_known_nodes:2...");
    assert!(!(node.read_log() + &other_node.read_log()).contains("hunter2"));
}

#[test]
fn revoking_a_user_closes_its_links_and_a_new_password_does_not() {
    let cluster = start_cluster(1, 0);
    let node_id = cluster.get_node_id(0);
    let [mut client, mut subscriber] = [(); 2].map(|()| cluster.connect(0));
    subscriber.assert_reply("SUBSCRIBE news", "['subscribe', 'news', 1]");
    for revocation in ["DELUSER admin", "SETUSER admin off", "SETUSER admin -cluster"] {
        client.assert_reply("ACL SETUSER admin reset on >old +cluster|meet", "OK");
        let mut links = ["publish", "transfer", "gossip", "voter"].map(|kind| {
            let mut link = Client::connect(cluster.nodes[0].get_bus_address());
            link.assert_reply(&format!("KVDBUS 1 {kind} {node_id} admin old"), "OK");
            link
        });
        client.assert_reply("ACL SETUSER admin resetpass >new", "OK");
        links[0].send("publish news allowed");
        subscriber.assert_next_reply("['message', 'news', 'allowed']");
        client.call(&format!("ACL {revocation}"));
        links.iter_mut().for_each(|link| drop(link.wait_until_closed()));
    }
}

#[test]
fn cluster_with_tls_fails_over_and_refuses_other_certificates() {
    let prepare_tls_node = |certificates| prepare_node().tls(certificates).args(["--tls-cluster", "yes"]);
    let [certificates, other_certificates] = [(); 2].map(|()| Certificates::generate());
    let mut cluster = Cluster::start(1, 2, |_| prepare_tls_node(&certificates));
    cluster.create_client().assert_reply("SET foo 1", "OK");
    cluster.nodes[0].kill();
    cluster.create_client().assert_reply("INCR foo", "2");

    let mut plain_link = Client::connect(cluster.nodes[1].get_bus_address());
    assert!(plain_link.try_call("KVDBUS 1 gossip '' '' ''").is_err());
    let foreign_node = prepare_tls_node(&other_certificates).start();
    foreign_node.connect().call(&format!("CLUSTER MEET 127.0.0.1 {}", cluster.nodes[1].port()));
    foreign_node.wait_for_log("see tls-cluster and the certificates");
}

#[test]
fn bus_follows_bind_and_cluster_port() {
    let bus_port = Port::reserve();
    let node = prepare_node().args(["--cluster-port", &bus_port.to_string()]).start();
    let second_address = ([127, 0, 0, 2], bus_port.number()).into();
    assert!(Client::try_connect(second_address).is_err());
    node.connect().assert_reply("CONFIG SET bind '127.0.0.1 127.0.0.2'", "OK");
    Client::connect(second_address).assert_reply("KVDBUS 1 gossip '' '' ''", "OK");
    let other_node = prepare_node().start();
    let mut client = other_node.connect();
    client.assert_reply(&format!("CLUSTER MEET 127.0.0.1 {} {bus_port}", node.port()), "OK");
    client.wait_for_reply("CLUSTER NODES", &format!("... 127.0.0.1:{}@{bus_port} master ...", node.port()));
}

#[test]
#[ignore = "needs root"]
fn protected_mode_covers_the_bus() {
    NetworkNamespace::create().enter(|| {
        run_program("ip", "link set lo up");
        run_program("ip", "address add 10.0.0.1/32 dev lo");
        let node = prepare_node().args(["--bind", "127.0.0.1", "10.0.0.1"]).start();
        let address = ([10, 0, 0, 1], node.get_bus_address().port()).into();
        Client::connect(address).assert_reply("KVDBUS 1 gossip '' '' ''", "-DENIED ...");
        node.connect().assert_reply("CONFIG SET protected-mode no", "OK");
        Client::connect(address).assert_reply("KVDBUS 1 gossip '' '' ''", "OK");
    });
}

#[test]
fn malformed_input_closes_only_its_link() {
    let cluster = start_cluster(1, 0);
    let node = &cluster.nodes[0];
    let mut rng = StdRng::seed_from_u64(1);
    let mut inputs = Vec::from_iter(
        ["{\"Ping\":-1}\n", "{\"Other\":1}\n", "*1\r\n$1\r\nx\r\n", "RCmb\0\0\x08\n"]
            .map(|text| text.as_bytes().to_vec()),
    );
    inputs.push([b"[".repeat(10_000), b"\n".into()].concat());
    inputs.extend((0..40).map(|_| [b"?", &rng.random::<[u8; 32]>()[..], b"\n"].concat()));
    for input in &inputs {
        for kind in ["gossip", "voter", "publish"] {
            let mut link = open_link(node, kind);
            link.send_raw(input);
            link.wait_until_closed();
        }
        let mut link = Client::connect(node.get_bus_address());
        link.send_raw(input);
        link.wait_until_closed();
    }
    // Neither a line nor a login grows without limit.
    let endless_text = "1".repeat(64 << 10);
    for mut link in [open_link(node, "gossip"), Client::connect(node.get_bus_address())] {
        assert!((0..1000).any(|_| link.try_send_raw(&endless_text).is_err()));
    }
    node.connect().assert_reply("SET foo 1", "OK");
}

/// Returns the hello with which a real node meets another, and then the messages that describe its cluster.
fn record_gossip() -> Vec<serde_json::Value> {
    let cluster = start_cluster(1, 1);
    let port = Port::reserve();
    let listener = TcpListener::bind(port.address()).unwrap();
    let new_node = prepare_node().start();
    let record_hello = |node: &Server| {
        let mut client = node.connect();
        client.send(&format!("CLUSTER MEET 127.0.0.1 {port} {port}"));
        let mut link = Client::new(listener.accept().unwrap().0.into());
        link.receive();
        link.send_raw("+OK\r\n");
        (link.receive_line(), link)
    };
    let (new_node_hello, _new_node_link) = record_hello(&new_node);
    let (hello, mut link) = record_hello(&cluster.nodes[0]);
    let digest = json!({ "Digest": { "records": [], "configurations": [], "slots_hash": 0 } });
    link.send_raw(format!("{new_node_hello}\n{digest}\n"));
    let mut messages = vec![hello.parse().unwrap(), json!({ "Direct": { "ClaimQuery": 1 } })];
    messages.push(json!({ "Direct": { "ExportRequest": ["1", "0-5"] } }));
    while messages.last() != Some(&json!("Synced")) {
        messages.push(link.receive_line().parse().unwrap());
    }
    assert!(messages.iter().any(|message| message.get("Configurations").is_some()), "{messages:?}");
    messages
}

/// Replaces one randomly selected part of `value`.
fn mutate_json(value: &mut serde_json::Value, rng: &mut StdRng) {
    use serde_json::Value::{Array, Bool, Number, Object, String};
    let mut children: Vec<_> = match value {
        Array(items) if !items.is_empty() && !rng.random_ratio(1, 8) => items.iter_mut().collect(),
        Object(fields) if !rng.random_ratio(1, 20) => fields.values_mut().collect(),
        _ => {
            let replacements = match value {
                Number(_) => json!([0, 1, 16384, 65535, u32::MAX, i64::MAX, u64::MAX - 1, u64::MAX]),
                String(_) => json!(["", "0", "0-16383", "9-1", "a b,c\n", "a".repeat(40), "é".repeat(300)]),
                Array(items) => json!([[], ([&items[..], &items[..]].concat())]),
                Bool(flag) => json!([!*flag]),
                _ => json!([null, 0, {}]),
            };
            return *value = replacements.as_array().unwrap().choose(rng).unwrap().clone();
        }
    };
    if !children.is_empty() {
        mutate_json(children.swap_remove(rng.random_range(0..children.len())), rng);
    }
}

/// The core runs in this process, so that it connects to none of the mutated addresses.
#[test]
fn mutated_gossip_is_rejected_or_handled_without_a_panic() {
    let messages = record_gossip();
    let mut accepted_count = 0;
    for seed in 0..1000 {
        let mut rng = StdRng::seed_from_u64(seed);
        let settings = kvd_cluster::Settings { node_timeout: Duration::from_secs(1), ..Default::default() };
        let (mut now, run_id) = (Time::ZERO, RunId::parse("1").unwrap());
        let mut core =
            kvd_cluster::Cluster::start(now, run_id, settings, None, PersistentState::default(), seed);
        let link = core.accept_link(now, "127.0.0.1".into());
        let mut inputs = vec![Input::NodesStored, Input::StateStored];
        for mut message in messages.iter().chain(&messages[1..]).cloned() {
            while rng.random_ratio(1, 3) {
                mutate_json(&mut message, &mut rng);
            }
            let mut line = message.to_string().into_bytes();
            if rng.random_ratio(1, 20) {
                let index = rng.random_range(0..line.len());
                line[index] = rng.random();
            }
            let parsed_message = serde_json::from_slice::<BusMessage>(&line).ok();
            inputs.extend(parsed_message.map(|message| Input::Received(link, message)));
        }
        for input in inputs.into_iter().chain([Input::NodesStored, Input::StateStored, Input::Deadline]) {
            now = now + Duration::from_millis(100);
            core.handle(now, ShardStatus::default(), input);
            while let Some(action) = core.poll_action() {
                if let kvd_cluster::Action::StoreNodes(text) = action {
                    text.parse::<kvd_cluster::NodesFile>()
                        .unwrap_or_else(|error| panic!("seed {seed}: {error}\n{text}"));
                }
            }
        }
        accepted_count += usize::from(core.build_view().iter_nodes().count() > 1);
    }
    assert!(accepted_count > 500, "only {accepted_count} runs got past the hello");
}
