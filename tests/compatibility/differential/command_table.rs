//! Compares the command table with that of Redis.

use std::collections::{BTreeMap, BTreeSet};

use super::audience::Audience;
use super::compare::describe_difference;
use super::generator::{Determinism, Generator, Request, send_pipeline};
use crate::common::{Peer, Server, Value, render_reply, start_kvd};

/// Flags that only Redis reports, each with the prefix of the command names that it applies to.
const ONLY_IN_REDIS: &[(&str, &str)] = &[
    // These concern ASK redirections and asynchronous loading, which kvd does not have.
    ("", ", asking"),
    ("", ", no_async_loading"),
    // Redis 8.12 marks the commands that run scripts.
    ("", ", script_runner"),
    // As in Valkey and Redis 7.2, a client may subscribe when memory is full.
    ("subscribe", "denyoom, "),
    ("psubscribe", "denyoom, "),
    ("ssubscribe", "denyoom, "),
];

/// Commands that have an optional argument from Valkey, so that their arity in Redis is their minimum in kvd.
const WITH_VALKEY_OPTION: &[&str] = &["move", "sismember"];

/// Commands whose entries differ deliberately.
const KNOWN_DIFFERENCES: &[&str] = &[
    // Its subcommands all fail, and all have the same flags.
    "cluster",
    // It has the flag `skip_monitor`, because it is sent to monitors after its commands have run, and it has
    // Valkey's conditions.
    "exec",
    // It runs on a disconnected replica, from which a new master may fetch the end of the replication stream.
    "psync",
];

fn start_kvd_and_redis() -> [Server; 2] {
    [start_kvd(&[]), Peer::Redis.prepare_server().start()]
}

fn as_list(value: &Value) -> &[Value] {
    value.as_list().unwrap()
}

/// Each command's and subcommand's name, with what `describe` returns for its entry in COMMAND.
fn describe_commands(server: &Server, describe: impl Fn(&[Value]) -> String) -> BTreeMap<String, String> {
    let top_level_commands = server.connect().call("COMMAND");
    let all_commands = as_list(&top_level_commands)
        .iter()
        .flat_map(|entry| as_list(&as_list(entry)[9]).iter().chain([entry]))
        .map(as_list);
    all_commands.map(|entry| (entry[0].as_str().unwrap().into(), describe(entry))).collect()
}

/// Each command's and subcommand's name, with its arity, flags, key positions and ACL categories.
fn fetch_command_table(server: &Server) -> BTreeMap<String, String> {
    describe_commands(server, |entry| render_reply(&Value::Array(entry[1..7].to_vec())))
}

/// Describes what a cluster's client routes by: the policies among the tips, and the distinct key searches.
fn describe_routing(entry: &[Value]) -> String {
    let policies = as_list(&entry[7]).iter().map(render_reply).filter(|tip| tip.contains("_policy:"));
    let searches = as_list(&entry[8]).iter().map(|spec| {
        ["begin_search", "find_keys"].map(|name| render_reply(spec.get_field(name).unwrap())).concat()
    });
    format!("{:?}", BTreeSet::from_iter(policies.chain(searches)))
}

#[test]
#[ignore = "needs Redis"]
fn routing_policies_and_key_searches_match_redis() {
    let [kvd_results, redis_results] =
        start_kvd_and_redis().each_ref().map(|server| describe_commands(server, describe_routing));
    // EXEC has Valkey's conditions, which name keys.
    for (name, expected) in redis_results.iter().filter(|(name, _)| *name != "exec") {
        if let Some(actual) = kvd_results.get(name) {
            assert_eq!(actual, expected, "{name}");
        }
    }
}

#[test]
#[ignore = "needs Redis"]
fn command_table_matches_redis() {
    let [kvd_results, redis_results] = start_kvd_and_redis().each_ref().map(fetch_command_table);
    let mut differences = Vec::new();
    for (name, entry) in kvd_results.iter().filter(|(name, _)| {
        !KNOWN_DIFFERENCES.iter().any(|excluded_name| name.split('|').next() == Some(excluded_name))
    }) {
        let Some(expected) = redis_results.get(name) else { continue };
        let redis_only_flags = ONLY_IN_REDIS.iter().filter(|(prefix, _)| name.starts_with(prefix));
        let mut expected =
            redis_only_flags.fold(expected.clone(), |expected, (_, text)| expected.replace(text, ""));
        if WITH_VALKEY_OPTION.contains(&&**name) {
            expected.insert(1, '-');
        }
        if *entry != expected {
            differences.push(format!("{name}\n    actual: {entry}\n  expected: {expected}"));
        }
    }
    assert!(differences.is_empty(), "{}", differences.join("\n"));
}

#[test]
#[ignore = "needs Redis"]
fn key_positions_match_redis() {
    let mut generator = Generator::new(0, Determinism::Nondeterministic, Audience::Server(Peer::Redis));
    let extra_commands = [
        "MIGRATE h 1 a 0 5",
        "MIGRATE h 1  0 5 AUTH2 u keys KEYS a b",
        "OBJECT FREQ a",
        "MEMORY USAGE a",
        "PING",
    ];
    let requests =
        (0..30).flat_map(|_| generator.generate_samples()).chain(extra_commands.map(Request::from_inline));
    let build_getkeys_request = |request: Request| {
        Request::new([Request::from_inline("COMMAND GETKEYSANDFLAGS").args, request.args].concat())
    };
    let queries = Vec::from_iter(requests.map(build_getkeys_request));
    let [kvd_results, redis_results] =
        start_kvd_and_redis().map(|server| send_pipeline(&mut server.connect(), &queries));
    let mut differences = BTreeMap::new();
    for (index, query) in
        queries.iter().enumerate().filter(|&(index, _)| kvd_results[index] != redis_results[index])
    {
        differences
            .insert(&query.args[2], describe_difference(query, &kvd_results[index], &redis_results[index]));
    }
    assert!(differences.is_empty(), "{}", Vec::from_iter(differences.into_values()).join("\n"));
}

#[test]
#[ignore = "needs Redis"]
fn every_command_of_redis_7_2_exists() {
    let servers = start_kvd_and_redis();
    let [kvd_results, mut missing_commands] = servers.each_ref().map(fetch_command_table);
    let mut redis = servers[1].connect();
    missing_commands.retain(|name, _| {
        let docs = render_reply(&redis.call(&format!("COMMAND DOCS {name}")));
        let is_in_redis_7_2 = docs.split_once("'since', '").is_some_and(|(_, version)| version < "7.3");
        is_in_redis_7_2 && !kvd_results.contains_key(name)
    });
    assert!(missing_commands.is_empty(), "{:?}", missing_commands.keys());
}
