//! `kvsentinel preflight`, against real groups and a mock of a server with features that they lack.

use std::fs;
use std::net::TcpListener;

use kvd_testkit::blocks::read_block;
use kvd_testkit::{Client, Peer, Port, Server, Value};
use serde_json::Value as Json;

use super::sentinels::for_each_peer;
use super::tools::{ToolOutput, get_missing_command, run_example, run_script};
use crate::failover_group::*;

fn start_peer_group(peer: Peer) -> Group {
    Group::start_with(|_| peer.prepare_server(), |_, config| peer.prepare_sentinel(config))
}

fn check_server(server: &Server, flags: &str) -> ToolOutput {
    run_script(None, &format!("kvsentinel preflight --server {} {flags}", server.address()))
}

/// Returns `check:subject` for each finding with `status`, sorted.
#[track_caller]
fn list_findings(output: &ToolOutput, status: &str) -> Vec<String> {
    let report: Json = serde_json::from_str(&output.text).expect(&output.text);
    assert_eq!(report["format"], 1);
    let findings =
        report["findings"].as_array().unwrap().iter().filter(|finding| finding["status"] == status);
    let get_text = |finding: &Json, key| finding[key].as_str().unwrap().to_owned();
    let mut names = Vec::from_iter(
        findings.map(|finding| get_text(finding, "check") + ":" + &get_text(finding, "subject")),
    );
    names.sort();
    names
}

#[test]
#[ignore = "needs Redis and Valkey"]
fn preflight_passes_a_plain_group_and_then_lists_every_blocker() {
    for_each_peer(|peer| {
        let mut group = start_peer_group(peer);
        let [master, replica] = [0, 1].map(|index| &group.servers[index]);
        master.connect().assert_transcript(
            "SET secret-key secret-value EX 1000 => OK
             FUNCTION LOAD \"#!lua name=library\\nredis.register_function('f', function() return 1 end)\" => 'library'",
        );
        let get_state = || {
            let changes = master.connect().get_info_int("rdb_changes_since_last_save");
            (changes, master.connect().call("DEBUG DIGEST"), master.read_file(SERVER_CONFIG_FILE))
        };
        let state_before = get_state();
        // The commands of the first run must not be findings of the second.
        for _ in 0..2 {
            let output = run_example(&group.sentinels[0], "--json");
            output.assert_matches(0, &[r#""verdict":"ready""#]);
            assert!(
                list_findings(&output, "warning").contains(&"defaults:appendonly".into()),
                "{}",
                output.text
            );
        }
        assert_eq!(get_state(), state_before);

        let (request, command_name) = get_missing_command(peer);
        master.connect().call(request);
        master.connect().assert_transcript(
            "CONFIG SET shutdown-on-sigterm nosave masterauth '' => OK
             ACL SETUSER default -client|pause => OK",
        );
        let config = replica.read_file(SERVER_CONFIG_FILE) + "# RediSearch\nsearch-timeout 500\n";
        fs::write(replica.dir().join(SERVER_CONFIG_FILE), config).unwrap();
        let output = run_example(&group.sentinels[0], "--json");
        assert_eq!(output.exit_code, 1);
        let blockers = list_findings(&output, "blocked");
        let command_blocker = format!("commands:{}", command_name.to_lowercase());
        let expected = [
            "acl:default",
            "acl:masterauth",
            &command_blocker,
            "config-files:search-timeout",
            "settings:shutdown-on-sigterm",
        ];
        assert_eq!(blockers, expected, "{}", output.text);
        output.assert_matches(1, &[&format!("kvd lacks {command_name} (1 call)"), "server.conf:4"]);
        assert!(!output.text.contains("secret"), "{}", output.text);

        group.servers[2].kill();
        let skip_flag = "--skip commands,acl,settings,config-files";
        let output = run_script(Some(&group.sentinels[0]), &format!("kvsentinel preflight {skip_flag}"));
        output.assert_matches(
            2,
            &["NOT CHECKED nodes:", "Skipped commands, settings, config-files, acl", "INCOMPLETE"],
        );
        assert!(!output.text.contains("Passed"), "{}", output.text);
    });
}

#[test]
#[ignore = "needs Redis"]
fn preflight_prints_the_documented_report() {
    let group = start_peer_group(Peer::Redis);
    group.servers[0].connect().assert_transcript("SELECT 3 => OK\nARSET readings 0 17 => 1\nWAIT 2 0 => 2");
    let mut transcript = read_block("docs/migration.md", "$ kvsentinel preflight").replace("orders", "g");
    let mut output =
        run_script(Some(&group.sentinels[0]), transcript.lines().next().unwrap().trim_start_matches('$'));
    // The order of the replicas is the sentinel's, and the number of warnings depends on the flags.
    for (index, server) in group.servers.iter().enumerate() {
        let name = if index == 0 { "master" } else { "replica" };
        output.text = output.text.replace(&server.address().to_string(), name);
        transcript = transcript.replace(&format!("10.0.0.{}:6379", index + 1), name);
    }
    let (excerpt, _) = transcript.split_once('\n').unwrap().1.rsplit_once("warnings:").unwrap();
    let lines = excerpt.lines().filter(|line| !line.starts_with("Passed"));
    output.assert_matches(1, &Vec::from_iter(lines));
}

#[test]
#[ignore = "needs Redis and Valkey"]
fn check_that_cannot_run_does_not_pass() {
    for_each_peer(|peer| {
        let mut master = peer.prepare_server().start();
        let replica = peer.prepare_server().replica_of(&master).start();
        replica.wait_for_master_link();
        master.connect().assert_reply("SET secret-key 1", "OK");
        check_server(&replica, "").assert_matches(0, &[&format!("{} master", master.address()), "READY"]);
        check_server(&master, "--scan-time 0")
            .assert_matches(2, &["NOT CHECKED keys: the scan reached --scan-time"]);
        check_server(&master, "--config-file /missing.conf")
            .assert_matches(2, &["NOT CHECKED config-files: /missing.conf"]);

        master.connect().assert_reply("ACL SETUSER default resetkeys ~other -config -acl", "OK");
        let output = check_server(&master, "--json");
        assert_eq!(output.exit_code, 2);
        assert_eq!(list_findings(&output, "not-checked"), ["acl:", "defaults:", "keys:", "settings:"]);
        assert!(!output.text.contains("secret-key"), "{}", output.text);

        master.kill();
        check_server(&replica, "--skip nodes").assert_matches(2, &["no master replies"]);
    });
}

fn encode_bulk(text: &str) -> String {
    format!("${}\r\n{text}\r\n", text.len())
}

fn encode_array(items: impl IntoIterator<Item = String>) -> String {
    let items = Vec::from_iter(items);
    format!("*{}\r\n{}", items.len(), items.concat())
}

/// Replies as a later Redis whose SET has the options `FUTURE value` and `UNUSED value`.
fn build_mock_reply(request: &str, index_count: usize) -> String {
    let encode_words = |words: &str| encode_array(words.split(' ').map(encode_bulk));
    match request {
        "INFO" => encode_bulk("redis_version:99.0.0\r\nrole:master\r\n"),
        "INFO commandstats" => {
            encode_bulk("# Commandstats\r\ncmdstat_set:calls=9,usec=1\r\ncmdstat_json.set:calls=2,usec=1\r\n")
        }
        "INFO modules" => encode_bulk(&format!(
            "module:name=ReJSON,ver=1\r\nmodule:name=search,ver=1\r\nsearch_number_of_indexes:{index_count}\r\n"
        )),
        "INFO keyspace" => encode_bulk("db0:keys=1\r\n"),
        _ if request.starts_with("SCAN ") => encode_array([encode_bulk("0"), encode_words("secret-key")]),
        "TYPE secret-key" => "+ReJSON-RL\r\n".into(),
        "CLIENT LIST" => encode_bulk(""),
        _ if request.starts_with("COMMAND DOCS ping ") => {
            let arguments =
                ["name key", "name value", "name a token FUTURE", "name b token UNUSED"].map(encode_words);
            encode_array([
                encode_bulk("set"),
                encode_array([encode_bulk("arguments"), encode_array(arguments)]),
            ])
        }
        "MONITOR" if index_count == 0 => "+OK\r\n+1.0 [0 [::1]:5] \"SET\" \"FUTURE\" \"UNUSED\"\r\n".into(),
        "MONITOR" => {
            "+OK\r\n+1.0 [0 lua] \"set\" \"secret-key\" \"secret\\n\" \"future\" \"UNUSED\"\r\n".into()
        }
        "FUNCTION LIST WITHCODE" if index_count > 0 => {
            encode_array([encode_words("library_name other library_code #!javascript\nsecret")])
        }
        _ => encode_array([]),
    }
}

fn check_mock_server(index_count: usize) -> ToolOutput {
    let port = Port::reserve();
    let listener = TcpListener::bind(port.address()).unwrap();
    // The preflight uses one connection at a time.
    std::thread::spawn(move || {
        for socket in listener.incoming() {
            let mut client = Client::new(socket.unwrap().into());
            while let Ok(request) = client.try_receive() {
                let words = Vec::from_iter(request.as_list().unwrap().iter().filter_map(Value::as_str));
                client.send_raw(build_mock_reply(&words.join(" "), index_count));
            }
        }
    });
    run_script(None, &format!("kvsentinel preflight --server {} --json --sample-time 1", port.address()))
}

#[test]
fn loadable_modules_and_values_that_resemble_options_do_not_block() {
    let output = check_mock_server(0);
    output.assert_matches(0, &["kvd lacks its options FUTURE, UNUSED", "load the same module in every kvd"]);
    let expected = [
        "commands:json.set",
        "keys:ReJSON-RL",
        "modules:ReJSON",
        "modules:search",
        "options:set",
        "versions:redis 99.0.0",
    ];
    assert_eq!(list_findings(&output, "warning"), expected);
}

#[test]
fn sampled_option_search_index_and_foreign_library_block() {
    let output = check_mock_server(2);
    assert_eq!(output.exit_code, 1);
    assert_eq!(
        list_findings(&output, "blocked"),
        ["functions:other", "modules:search", "options:set future"]
    );
    assert!(!output.text.contains("secret"), "{}", output.text);
}
