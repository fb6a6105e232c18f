//! `/health/ready`, as a StatefulSet uses it.

use super::*;

const READINESS_PATH: &str = "/health/ready";

fn start_server(master: Option<&HttpNode>) -> HttpNode {
    let role =
        master.map_or(String::new(), |master| format!("replicaof 127.0.0.1 {}\n", master.server.port()));
    // The minimum permissions of a replica, which do not include ROLE.
    let users =
        "user replica on >replica-pass +psync +replconf +ping\nmasteruser replica\nmasterauth replica-pass\n";
    HttpNode::start(ServerBuilder::server(KVD).config("server.conf", format!("{users}{role}")))
}

fn start_sentinel(master: &HttpNode) -> HttpNode {
    let config = format!("sentinel monitor g 127.0.0.1 {} 2\n", master.server.port());
    HttpNode::start(ServerBuilder::new(KVSENTINEL).config("sentinel.conf", config))
}

/// Three pods of a server and a sentinel each, started in order, each once the one before is ready.
fn start_pods() -> Vec<[HttpNode; 2]> {
    let mut pods: Vec<[HttpNode; 2]> = Vec::new();
    for _ in 0..3 {
        let master = pods.first().map(|[server, _]| server);
        let server = start_server(master);
        let sentinel = start_sentinel(master.unwrap_or(&server));
        pods.push([server, sentinel]);
        pods.last().unwrap().iter().for_each(|node| drop(node.wait_for_response(READINESS_PATH, "200 ok")));
    }
    wait_until_protected(&pods);
    pods
}

fn wait_until_protected(pods: &[[HttpNode; 2]]) {
    for [_, sentinel] in pods {
        let expected = "[...'protection', 'protected', ...'sync-members', '3', 'voters', '3'...]";
        sentinel.server.connect().wait_for_reply("SENTINEL MASTER g", expected);
    }
}

#[test]
fn ordered_start_and_restart_of_all_pods_do_not_deadlock() {
    let mut pods = start_pods();
    pods.iter_mut().flatten().for_each(|node| node.server.signal(Signal::SIGSTOP));
    pods.iter_mut().flatten().for_each(|node| node.server.kill());
    for pod in &mut pods {
        pod.iter_mut().for_each(|node| node.server.restart());
        pod.iter().for_each(|node| drop(node.wait_for_response(READINESS_PATH, "200 ok")));
    }
    wait_until_protected(&pods);
}

#[test]
fn restarted_pod_is_ready_once_it_is_a_member_and_a_voter() {
    let mut pods = start_pods();
    for [server, sentinel] in pods.iter_mut().rev() {
        server.server.stop();
        sentinel.server.stop();
        let state_name = format!("sentinel-{}.state", sentinel.server.port());
        std::fs::remove_file(sentinel.server.dir().join(state_name)).unwrap();
        server.server.restart();
        sentinel.server.restart();
        server.wait_for_response(READINESS_PATH, "200 ok");
        assert_eq!(server.server.connect().get_info_field("sync_member"), "1");
        sentinel.wait_for_response(READINESS_PATH, "200 ok");
        sentinel.server.connect().assert_reply("SENTINEL MASTER g", "[...'voter', '1'...]");
    }
}

#[test]
fn wrong_password_stops_a_rolling_update() {
    let master = HttpNode::start(ServerBuilder::server(KVD).password(PASSWORD));
    let replica = HttpNode::start(
        ServerBuilder::server(KVD).replica_of(&master.server).args(["--masterauth", "mistyped"]),
    );
    let sentinel = start_sentinel(&master);
    replica.wait_for_response(READINESS_PATH, "503 its master refuses the login");
    sentinel.wait_for_response(READINESS_PATH, "503 group g: the master refuses its login");
    replica.server.connect().assert_reply(&format!("CONFIG SET masterauth {PASSWORD}"), "OK");
    sentinel.server.connect().assert_reply(&format!("SENTINEL SET g auth-pass {PASSWORD}"), "OK");
    [master, replica, sentinel]
        .iter()
        .for_each(|node| drop(node.wait_for_response(READINESS_PATH, "200 ok")));
}

#[test]
fn replica_that_cannot_sync_with_a_serving_master_is_not_ready() {
    let master = start_server(None);
    master.server.connect().assert_reply("ACL SETUSER replica -psync", "OK");
    let replica = start_server(Some(&master));
    replica.wait_for_response(READINESS_PATH, "503 its master is up, but the replication link is down");
    master.server.connect().assert_reply("ACL SETUSER replica +psync", "OK");
    replica.wait_for_response(READINESS_PATH, "200 ok");
}
