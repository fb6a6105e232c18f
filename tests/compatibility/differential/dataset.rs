//! Dumps a server's dataset with read commands.

use super::compare::drop_fields;
use super::generator::{Request, send_pipeline};
use crate::common::{Client, Server, Value};

const DATABASE_COUNT: usize = 3;

/// Each query runs on every key, which replaces the `?`.
const QUERY_TEMPLATES: &[&str] = &[
    "PEXPIRETIME ?",
    "BLESS GET ?",
    "GET ?",
    "LRANGE ? 0 -1",
    "SMEMBERS ?",
    "HGETALL ?",
    "ZRANGE ? 0 -1 WITHSCORES",
    "XINFO STREAM ? FULL COUNT 0",
];

pub type DatasetDump = Vec<(Request, Value)>;

pub fn dump_dataset(server: &Server) -> DatasetDump {
    let mut client = server.connect();
    let mut dump = run_queries(&mut client, vec![Request::from_inline("FUNCTION LIST WITHCODE")]);
    for db in 0..DATABASE_COUNT {
        let key_listing = run_queries(
            &mut client,
            vec![Request::from_inline(&format!("SELECT {db}")), Request::from_inline("KEYS *")],
        );
        let mut queries = Vec::new();
        for key in sort_names(key_listing[1].1.as_list().unwrap().iter()) {
            let substitute_key = |arg: &'static str| if arg == "?" { key } else { arg.as_bytes() };
            queries
                .extend(QUERY_TEMPLATES.iter().map(|text| Request::new(text.split(' ').map(substitute_key))));
        }
        let mut replies = run_queries(&mut client, queries);
        // A server without BLESS has no flags.
        for (_, reply) in replies.iter_mut().filter(|(query, _)| query.get_command_name() == "BLESS") {
            if matches!(reply, Value::Error(error) if error.starts_with("ERR unknown command")) {
                *reply = Value::Array(Vec::new());
            }
        }
        // A consumer group's lag is derived, and Valkey computes it differently.
        replies.iter_mut().for_each(|(_, reply)| drop_fields(reply, &["lag"]));
        let mut deadlines = run_queries(&mut client, replies.iter().filter_map(build_expiry_query).collect());
        // A peer may lack SPEXPIRETIME, so only the collections that have an expiry are listed.
        deadlines.retain(|(_, reply)| {
            reply.as_list().is_some_and(|times| times.iter().any(|time| time.as_i64() >= Some(0)))
        });
        // Dumps are compared up to the end of the shorter one, so this marks the end.
        deadlines.extend(run_queries(&mut client, vec![Request::from_inline("ECHO end")]));
        dump.extend([key_listing, replies, deadlines].concat());
    }
    dump
}

fn run_queries(client: &mut Client, queries: Vec<Request>) -> DatasetDump {
    let replies = send_pipeline(client, &queries);
    queries.into_iter().zip(replies).collect()
}

fn sort_names<'a>(names: impl Iterator<Item = &'a Value>) -> Vec<&'a [u8]> {
    let mut names = Vec::from_iter(names.filter_map(Value::as_bytes));
    names.sort();
    names
}

fn build_expiry_query((query, reply): &(Request, Value)) -> Option<Request> {
    let (command, keyword, step): (&[u8], &[u8], _) = match &*query.get_command_name() {
        "HGETALL" => (b"HPEXPIRETIME", b"FIELDS", 2),
        "SMEMBERS" => (b"SPEXPIRETIME", b"MEMBERS", 1),
        _ => return None,
    };
    let names = sort_names(reply.as_list()?.iter().step_by(step));
    let name_count = names.len().to_string();
    Some(Request::new([command, &query.args[1], keyword, name_count.as_bytes()].into_iter().chain(names)))
}
