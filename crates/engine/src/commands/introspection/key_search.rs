//! The key specifications of COMMAND INFO, by which a cluster's client finds a request's slot.

use kvd_resp::Reply;

use crate::KeyAccess;
use crate::dispatch::command::KeySpec;
use crate::dispatch::table::CommandEntry;

/// How a client finds some of a request's keys.
#[derive(Clone, Copy)]
pub(super) enum KeySearch {
    /// A negative `last_index` counts from the end.
    Range { first_index: i64, last_index: i64, step: i64 },
    /// The argument at `count_index` is the number of keys that follow it.
    Counted { count_index: i64, step: i64 },
    /// The keys follow `keyword`, which is searched from `start_index`, backwards if that is negative. A `divisor`
    /// above 1 leaves only that fraction of the remaining arguments.
    Keyword { keyword: &'static str, start_index: i64, last_offset: i64, divisor: i64 },
    /// The client must send COMMAND GETKEYS.
    Unknown,
}

const fn build_keyword_search(
    keyword: &'static str,
    start_index: i64,
    last_offset: i64,
    divisor: i64,
) -> KeySearch {
    KeySearch::Keyword { keyword, start_index, last_offset, divisor }
}

const fn build_range_search(first_index: i64, last_index: i64) -> KeySearch {
    KeySearch::Range { first_index, last_index, step: 1 }
}

/// Describes the keys that the command finds with a function.
fn list_dynamic_searches(full_name: &str) -> Vec<KeySearch> {
    let list_destinations = |start_index| {
        ["STORE", "STOREDIST"].map(|keyword| build_keyword_search(keyword, start_index, 0, 0)).into()
    };
    match full_name {
        "georadius" => list_destinations(6),
        "georadiusbymember" => list_destinations(5),
        "migrate" => vec![build_range_search(3, 3), build_keyword_search("KEYS", -2, -1, 0)],
        "msetex" => vec![KeySearch::Counted { count_index: 1, step: 2 }],
        "xread" => vec![build_keyword_search("STREAMS", 1, -1, 2)],
        "xreadgroup" => vec![build_keyword_search("STREAMS", 4, -1, 2)],
        _ => vec![KeySearch::Unknown],
    }
}

pub(super) fn list_key_searches(entry: &CommandEntry) -> Vec<(KeySearch, KeyAccess)> {
    // A cluster's clients route by these arguments, as they do by keys.
    let mut searches = match entry.full_name.as_str() {
        "spublish" | "clusterscan" => vec![(build_range_search(1, 1), KeyAccess(&["not_key"]))],
        "ssubscribe" | "sunsubscribe" => vec![(build_range_search(1, -1), KeyAccess(&["not_key"]))],
        _ => Vec::new(),
    };
    for &(keys, access) in entry.command.keys.iter().flatten() {
        let added_searches = match keys {
            KeySpec::Range { first_index, last_index, step } => {
                let [first_index, step] = [first_index, step].map(|number| number as i64);
                vec![KeySearch::Range { first_index, last_index: last_index as i64, step }]
            }
            KeySpec::Counted { count_index } => {
                vec![KeySearch::Counted { count_index: count_index as i64, step: 1 }]
            }
            KeySpec::Module(_) => vec![KeySearch::Unknown],
            KeySpec::Dynamic(_) => list_dynamic_searches(&entry.full_name),
        };
        searches.extend(added_searches.into_iter().map(|search| (search, access)));
    }
    searches
}

/// Writes the fields `begin_search` and `find_keys`.
pub(super) fn write_key_search(reply: &mut Reply, search: KeySearch) {
    let begin_step = |reply: &mut Reply, name: &str, kind: &str, field_count| {
        reply.write_bulk(name);
        reply.begin_map(2);
        ["type", kind, "spec"].into_iter().for_each(|text| reply.write_bulk(text));
        reply.begin_map(field_count);
    };
    let write_step = |reply: &mut Reply, name: &str, kind: &str, fields: &[(&str, i64)]| {
        begin_step(reply, name, kind, fields.len());
        for &(name, number) in fields {
            reply.write_bulk(name);
            reply.write_int(number);
        }
    };
    let write_range = |reply: &mut Reply, last_offset, step, divisor| {
        write_step(
            reply,
            "find_keys",
            "range",
            &[("lastkey", last_offset), ("keystep", step), ("limit", divisor)],
        );
    };
    match search {
        KeySearch::Range { first_index, last_index, step } => {
            write_step(reply, "begin_search", "index", &[("index", first_index)]);
            write_range(reply, if last_index < 0 { last_index } else { last_index - first_index }, step, 0);
        }
        KeySearch::Counted { count_index, step } => {
            write_step(reply, "begin_search", "index", &[("index", count_index)]);
            write_step(reply, "find_keys", "keynum", &[("keynumidx", 0), ("firstkey", 1), ("keystep", step)]);
        }
        KeySearch::Keyword { keyword, start_index, last_offset, divisor } => {
            begin_step(reply, "begin_search", "keyword", 2);
            ["keyword", keyword, "startfrom"].into_iter().for_each(|text| reply.write_bulk(text));
            reply.write_int(start_index);
            write_range(reply, last_offset, 1, divisor);
        }
        KeySearch::Unknown => {
            ["begin_search", "find_keys"].into_iter().for_each(|name| write_step(reply, name, "unknown", &[]))
        }
    }
}
