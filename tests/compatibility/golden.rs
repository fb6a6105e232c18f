//! What a release stored or sent must stay readable. Each subdirectory holds the output of one release, and
//! never changes.
//!
//! | In `0.1.0/` | Written by |
//! |---|---|
//! | `master/`, `replica/` | Two of the three servers of the group `orders`, after a failover and a switchover |
//! | `sentinel/` | One of its three sentinels |
//! | `control-messages.jsonl` | Their control links, through a proxy: one message of each shape |
//! | `stopped-replica/` | A replica that appended a command before it applied it, and then stopped cleanly |
//! | `repaired/` | `kvd check --repair`, on an AOF whose last command was corrupt |
//! | `rare-values/` | The release's serializers, for the enum variants and optional values that the files above lack |
//!
//! The keys `base:*` were written before the master's last AOF rewrite, and `incr:*` after it.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::common::*;
use kvd_failover::node::PersistentState;
use kvd_failover::{Message, SentinelState};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value as Json;

/// `DEBUG DIGEST` on the master that wrote the files.
const DATASET_DIGEST: &str = "e27183ea16c68545898402bb19f2d6d1552e9877";
const SENTINEL_STATE: &str = "sentinel/sentinel-27001.state";
/// The servers' and the sentinels' ports in the state files. The first is the master's.
const RECORDED_PORTS: [u16; 6] = [7001, 7002, 7003, 27001, 27002, 27003];

fn get_golden_path(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/golden/0.1.0").join(name)
}

/// In ascending order like [`RECORDED_PORTS`], because state files list addresses sorted.
fn reserve_ports() -> [Port; 6] {
    let mut ports = [(); 6].map(|()| Port::reserve());
    ports.sort_by_key(Port::number);
    ports
}

/// Reads a state file, and replaces [`RECORDED_PORTS`] with `ports`, so that no daemon connects to a port
/// that the test does not own.
fn read_state_file(name: &str, ports: &[Port; 6]) -> String {
    let text = fs::read_to_string(get_golden_path(name)).unwrap();
    let template = text.replace("\"port\": ", "\"port\": @");
    let replace_port = |text: String, (recorded_port, port): (&u16, &Port)| {
        text.replace(&format!("@{recorded_port}\n"), &format!("{port}\n"))
    };
    RECORDED_PORTS.iter().zip(ports).fold(template, replace_port)
}

fn parse_json(text: &str) -> Json {
    serde_json::from_str(text).unwrap_or_else(|error| panic!("{error} in {text}"))
}

/// Asserts that `actual` has every key and value of `expected`. Its objects may have further keys.
#[track_caller]
fn assert_superset(actual: &Json, expected: &Json, path: &str) {
    match (actual, expected) {
        (Json::Object(actual), Json::Object(expected)) => {
            for (key, expected) in expected {
                let actual = actual.get(key).unwrap_or_else(|| panic!("the key {path}/{key} is missing"));
                assert_superset(actual, expected, &format!("{path}/{key}"));
            }
        }
        (Json::Array(actual), Json::Array(expected)) if actual.len() == expected.len() => {
            for (index, (actual, expected)) in actual.iter().zip(expected).enumerate() {
                assert_superset(actual, expected, &format!("{path}/{index}"));
            }
        }
        _ => assert_eq!(actual, expected, "the value at {path} differs"),
    }
}

/// Asserts that `stored` decodes as a `T`, and encodes again with every key and value.
#[track_caller]
fn assert_round_trip<T: Serialize + DeserializeOwned>(stored: &Json, path: &str) {
    let decoded: T =
        serde_json::from_value(stored.clone()).unwrap_or_else(|error| panic!("{error} in {stored}"));
    assert_superset(&serde_json::to_value(decoded).unwrap(), stored, path);
}

fn read_json_lines(name: &str) -> Vec<Json> {
    let text = fs::read_to_string(get_golden_path(name)).unwrap();
    assert!(!text.is_empty(), "{name} is empty");
    text.lines().map(parse_json).collect()
}

/// A server whose directory has a copy of the AOF and the snapshot of `role`.
fn prepare_server(role: &str) -> ServerBuilder {
    let builder = prepare_kvd();
    fs::create_dir(builder.dir().join("appendonlydir")).unwrap();
    for entry in fs::read_dir(get_golden_path(role).join("appendonlydir")).unwrap().map(Result::unwrap) {
        fs::copy(entry.path(), builder.dir().join("appendonlydir").join(entry.file_name())).unwrap();
    }
    if role == "master" { add_snapshot(builder) } else { builder }
}

fn add_snapshot(builder: ServerBuilder) -> ServerBuilder {
    builder.file("dump.rdb", fs::read(get_golden_path("master/dump.rdb")).unwrap())
}

fn start_sentinel(state: &str, master_port: u16, port: Port) -> Server {
    let config = format!("sentinel monitor orders 127.0.0.1 {master_port} 2\n");
    let builder = prepare_kvsentinel(&config);
    builder.file(&format!("sentinel-{port}.state"), state).port(port).start()
}

#[track_caller]
fn assert_keys(server: &Server, prefix: &str) {
    let transcript = "GET @:string => 'hello'
         PEXPIRETIME @:expiring => 32503680000000
         GET @:counter => '42'
         LRANGE @:list 0 -1 => ['a', 'b', 'c']
         SMISMEMBER @:set x y z => [1, 1, 0]
         SORT_RO @:integers => ['1', '2', '3']
         ZRANGE @:zset 0 -1 WITHSCORES => ['one', '1.5', 'two', '2']
         HMGET @:hash f1 f2 => ['v1', 'v2']
         HPEXPIRETIME @:hash FIELDS 2 f1 f2 => [-1, 32503680000000]
         XRANGE @:stream - + => [['1-1', ['f', 'v']], ['2-1', ['g', 'w']]]
         XPENDING @:stream readers => [1, '1-1', '1-1', [['alice', '1']]]
         PFCOUNT @:hll => 3
         FCALL @_echo 0 text => 'text'
         SELECT 3 => OK
         GET @:other-db => 'three'";
    server.connect().assert_transcript(&transcript.replace('@', prefix));
}

#[track_caller]
fn assert_dataset(server: &Server) {
    // The digest comes first, because PFCOUNT changes its key.
    server
        .connect()
        .assert_transcript(&format!("GET incr:transaction => '2'\nDEBUG DIGEST => {DATASET_DIGEST}"));
    assert_keys(server, "base");
    assert_keys(server, "incr");
}

#[test]
fn aof_directories_load_completely_and_accept_appends() {
    for role in ["master", "replica"] {
        let builder = prepare_server(role);
        let check_output =
            Command::new(KVD).arg("check").arg(builder.dir().join("appendonlydir")).output().unwrap();
        assert!(check_output.status.success(), "{role}: {check_output:?}");

        let mut server = builder.args(["--aof-load-truncated", "no"]).start();
        server.connect().assert_reply("SET appended 1", "OK");
        server.restart();
        server.connect().assert_reply("GETDEL appended", "'1'");
        assert_dataset(&server);
    }
}

#[test]
fn aof_annotations_of_a_clean_stop_and_of_a_repair_load() {
    for (role, expected_values) in [("stopped-replica", "['1', '2', '3']"), ("repaired", "['1', '2', nil]")] {
        let server = prepare_server(role).args(["--aof-load-truncated", "no"]).start();
        server.connect().assert_reply("MGET applied unapplied last", expected_values);
    }
}

#[test]
fn snapshot_loads_completely() {
    let server = add_snapshot(prepare_kvd()).start();
    assert_keys(&server, "base");
    server.connect().assert_reply("DBSIZE", "10");
}

#[test]
fn server_state_files_keep_every_value() {
    for name in ["master/dump.group", "replica/dump.group"] {
        let stored_state = &parse_json(&fs::read_to_string(get_golden_path(name)).unwrap())["state"];
        assert_round_trip::<PersistentState>(stored_state, name);
    }
}

#[test]
fn rare_values_in_state_files_are_kept() {
    for state in read_json_lines("rare-values/server-states.jsonl") {
        assert_round_trip::<PersistentState>(&state, "server");
    }
    for state in read_json_lines("rare-values/sentinel-states.jsonl") {
        assert_round_trip::<SentinelState>(&state, "sentinel");
    }
}

#[test]
fn server_resumes_in_its_group_from_the_state_file() {
    let ports = reserve_ports();
    let [server_state, sentinel_state] =
        ["master/dump.group", SENTINEL_STATE].map(|name| read_state_file(name, &ports));
    let [server_port, _, _, sentinel_port, ..] = ports;
    let server = prepare_server("master").file("dump.group", &server_state).port(server_port).start();
    assert_eq!(server.connect().get_info_field("protection"), "waiting");
    assert_eq!(server.connect().get_info_field("failover_epoch"), "2");
    server.connect().assert_reply("SET refused 1", "-READONLY ...");

    // The other members and voters are absent, so only FORCE gives it a role.
    let sentinel = start_sentinel(&sentinel_state, server.port(), sentinel_port);
    wait_until("the server is master", || {
        sentinel.connect().call(&format!("SENTINEL FAILOVER orders FORCE {}", server.address()));
        let reply =
            Client::try_connect(server.address()).and_then(|mut client| client.try_call("DEL absent"));
        reply.is_ok_and(|reply| reply == Value::Int(0))
    });
    assert_dataset(&server);
    let get_group_id = |state: &str| parse_json(state)["state"]["record"]["group"].clone();
    assert_eq!(get_group_id(&server.read_file("dump.group")), get_group_id(&server_state));
}

#[test]
fn sentinel_loads_and_rewrites_its_state_file_completely() {
    let ports = reserve_ports();
    let state = read_state_file(SENTINEL_STATE, &ports);
    let [master_port, _, _, sentinel_port, ..] = ports;
    let sentinel = start_sentinel(&state, master_port.number(), sentinel_port);
    let mut expected = parse_json(&state)["state"].take();
    let mut client = sentinel.connect();
    assert_eq!(client.call_text("SENTINEL MYID"), expected["id"]);
    let configuration = parse_json(&client.call_text("SENTINEL RECORD orders"));
    assert_superset(&configuration, &expected["groups"]["orders"]["stake"]["record"], "record");

    // Pausing makes it write the file from what it has loaded.
    client.assert_reply("SENTINEL PAUSE orders", "OK");
    expected["groups"]["orders"]["paused"] = true.into();
    let rewritten_state = wait_for("the state file is rewritten", || {
        let state =
            parse_json(&sentinel.read_file(&format!("sentinel-{}.state", sentinel.port())))["state"].take();
        (state["groups"]["orders"]["paused"] == true).then_some(state)
    });
    assert_eq!(expected["groups"]["orders"]["failovers"].as_array().map(Vec::len), Some(2));
    assert_superset(&rewritten_state, &expected, "state");
}

#[test]
fn control_messages_keep_every_value() {
    let mut variants = BTreeSet::new();
    for message in
        ["control-messages.jsonl", "rare-values/control-messages.jsonl"].map(read_json_lines).concat()
    {
        assert_round_trip::<Message>(&message, "message");
        // A variant without fields is a string, and any other is an object with one key.
        let variant = message.as_str().or_else(|| Some(message.as_object()?.keys().next()?)).unwrap();
        variants.insert(variant.to_owned());
    }
    let expected = "Answer Declined Engaged HandOver Heartbeat Motion Outlook Pledge Probe Record Resign Status TakeOver";
    assert_eq!(Vec::from_iter(variants).join(" "), expected);
}
