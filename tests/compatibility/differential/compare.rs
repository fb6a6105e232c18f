//! Compares replies, apart from what Redis leaves unspecified.

use std::collections::HashSet;

use super::dataset::DatasetDump;
use super::generator::Request;
use crate::common::{TIMEOUT, Value, render_reply};

/// Fields of XINFO that depend on the clock or on the memory layout.
const UNSPECIFIED_FIELDS: &[&str] =
    &["idle", "inactive", "seen-time", "active-time", "radix-tree-keys", "radix-tree-nodes"];

/// Fields of XINFO that Valkey lacks.
const REDIS_ONLY_FIELDS: &[&str] = &[
    "idmp-duration",
    "idmp-maxsize",
    "pids-tracked",
    "iids-tracked",
    "iids-added",
    "iids-duplicates",
    "nacked-count",
];

#[derive(Clone, Copy, PartialEq)]
pub enum ClockMode {
    /// Each server computed its own deadlines.
    Separate,
    /// One server got its deadlines from the other.
    Shared,
}

pub fn are_replies_equivalent(
    request: &Request,
    actual: &Value,
    expected: &Value,
    clock_mode: ClockMode,
) -> bool {
    let tolerance = match &*request.get_command_name() {
        _ if clock_mode == ClockMode::Shared => 0,
        "TTL" | "EXPIRETIME" | "HTTL" | "HEXPIRETIME" | "STTL" | "SEXPIRETIME" => TIMEOUT.as_secs(),
        "PTTL" | "PEXPIRETIME" | "HPTTL" | "HPEXPIRETIME" | "SPTTL" | "SPEXPIRETIME" | "XINFO" => {
            TIMEOUT.as_millis() as u64
        }
        _ => 0,
    };
    let mut replies = normalize_replies(request, actual, expected);
    if request.get_command_name() == "XINFO" {
        let omitted_fields: &[&str] = match clock_mode {
            _ if replies.iter().any(|info| !render_reply(info).contains("idmp-duration")) => {
                REDIS_ONLY_FIELDS
            }
            // Each server counts the duplicates that it detects.
            ClockMode::Shared => &["iids-duplicates"],
            ClockMode::Separate => &[],
        };
        replies.iter_mut().for_each(|info| drop_fields(info, omitted_fields));
    }
    is_within_tolerance(&replies[0], &replies[1], tolerance)
}

/// Returns the first query whose replies differ, and a description of the difference.
pub fn find_first_difference<'a>(
    actual: &'a DatasetDump,
    expected: &DatasetDump,
    clock_mode: ClockMode,
) -> Option<(&'a Request, String)> {
    let is_different = |((query, actual), (_, expected)): &(&(_, _), &(_, _))| {
        !are_replies_equivalent(query, actual, expected, clock_mode)
    };
    let ((query, actual), (_, expected)) = actual.iter().zip(expected).find(is_different)?;
    Some((query, describe_difference(query, actual, expected)))
}

/// Formats both replies, starting shortly before their first difference.
pub fn describe_difference(request: &Request, actual: &Value, expected: &Value) -> String {
    let [actual, expected] = normalize_replies(request, actual, expected).map(|reply| render_reply(&reply));
    let common_prefix_len =
        actual.chars().zip(expected.chars()).take_while(|(actual, expected)| actual == expected).count();
    let [actual, expected] = [actual, expected].map(|text| {
        super::truncate_text(&String::from_iter(text.chars().skip(common_prefix_len.saturating_sub(120))))
    });
    format!("{request}\n    actual: {actual}\n  expected: {expected}")
}

fn is_within_tolerance(actual: &Value, expected: &Value, tolerance: u64) -> bool {
    match (actual, expected) {
        (Value::Int(actual @ 100_000..), Value::Int(expected)) => actual.abs_diff(*expected) <= tolerance,
        (Value::Array(actual), Value::Array(expected)) => {
            actual.len() == expected.len()
                && actual
                    .iter()
                    .zip(expected)
                    .all(|(actual, expected)| is_within_tolerance(actual, expected, tolerance))
        }
        (Value::Map(actual), Value::Map(expected)) => {
            actual.len() == expected.len()
                && actual.iter().zip(expected).all(|(actual, expected)| {
                    actual.0 == expected.0 && is_within_tolerance(&actual.1, &expected.1, tolerance)
                })
        }
        _ => actual == expected,
    }
}

/// A scan may return an element twice, as Redis 8.12's ZSCAN does. Only `expected` is allowed to.
fn normalize_replies(request: &Request, actual: &Value, expected: &Value) -> [Value; 2] {
    let mut expected = expected.clone();
    if let Some(chunk_len) = get_scan_chunk_len(request)
        && let Value::Array(page) = &mut expected
        && let [_, Value::Array(items)] = &mut page[..]
    {
        let mut seen_chunks = HashSet::new();
        *items = items
            .chunks(chunk_len)
            .filter(|chunk| seen_chunks.insert(format!("{chunk:?}")))
            .flatten()
            .cloned()
            .collect();
    }
    [actual.clone(), expected].map(|reply| normalize_reply(request, reply))
}

/// Returns the number of reply items for each element, or `None` if `request` is not a scan.
fn get_scan_chunk_len(request: &Request) -> Option<usize> {
    match &*request.get_command_name() {
        "ZSCAN" if !request.has_arg("NOSCORES") => Some(2),
        "HSCAN" if !request.has_arg("NOVALUES") => Some(2),
        "SCAN" | "SSCAN" | "HSCAN" | "ZSCAN" => Some(1),
        "BLESS" if request.has_arg("SCAN") => Some(1),
        _ => None,
    }
}

fn normalize_reply(request: &Request, mut reply: Value) -> Value {
    let name = request.get_command_name();
    if name != "ZRANDMEMBER" && ["Z", "BZ", "GEO"].iter().any(|family| name.starts_with(family)) {
        normalize_floats(&mut reply);
    }
    match (&*name, &mut reply) {
        ("BLESS", _) if !request.has_arg("SCAN") => {}
        ("SCAN" | "SSCAN" | "HSCAN" | "ZSCAN" | "BLESS", page) if is_partial_scan(request) => {
            *page = Value::Null
        }
        (_, Value::Error(_)) => {}
        ("KEYS" | "SMEMBERS" | "SINTER" | "SUNION" | "SDIFF" | "HKEYS" | "HVALS", elements) => {
            sort_reply(elements, 1)
        }
        ("HGETALL", elements) => sort_reply(elements, 2),
        (_, Value::Array(page)) if let Some(chunk_len) = get_scan_chunk_len(request) => {
            sort_reply(&mut page[1], chunk_len)
        }
        ("RANDOMKEY" | "SPOP" | "SRANDMEMBER" | "HRANDFIELD" | "ZRANDMEMBER" | "DUMP", samples) => {
            clear_values(samples)
        }
        ("SORT" | "SORT_RO", elements @ Value::Array(_)) if has_unspecified_order(request) => {
            *elements = Value::Null
        }
        (_, locations) if name.starts_with("GEORADIUS") || name == "GEOSEARCH" => {
            if request.has_arg("ANY") {
                clear_values(locations);
            } else if !["ASC", "DESC", "COUNT"].iter().any(|option| request.has_arg(option)) {
                sort_reply(locations, 1);
            }
        }
        ("XINFO", info) => drop_fields(info, UNSPECIFIED_FIELDS),
        ("XREADGROUP", streams) if request.has_arg("CLAIM") => normalize_claimed_entries(streams),
        ("FUNCTION", libraries) => sort_reply(libraries, 1),
        ("XPENDING", Value::Array(entries)) => {
            for entry in entries {
                if let Value::Array(entry) = entry
                    && let [_, _, Value::Int(idle), _] = &mut entry[..]
                {
                    *idle = i64::from(*idle > 10_000_000);
                }
            }
        }
        _ => {}
    }
    reply
}

/// Idle times, and the order of entries with equal delivery times, depend on the clock.
fn normalize_claimed_entries(reply: &mut Value) {
    match reply {
        Value::Array(items) => {
            if let [_, _, Value::Int(idle), _] = &mut items[..] {
                *idle = i64::from(*idle > 10_000_000);
            }
            items.iter_mut().for_each(normalize_claimed_entries);
            if items.iter().all(|item| item.as_list().is_some_and(|entry| entry.len() == 4)) {
                items.sort_by_cached_key(render_reply);
            }
        }
        Value::Map(pairs) => pairs.iter_mut().for_each(|(_, entries)| normalize_claimed_entries(entries)),
        _ => {}
    }
}

/// Only a scan that completes in one call has a specified reply.
fn is_partial_scan(request: &Request) -> bool {
    let cursor = request.args.get(if request.get_command_name() == "SCAN" { 1 } else { 2 });
    cursor.is_some_and(|cursor| cursor != b"0" || !request.has_arg("100000"))
}

/// The order is unspecified for equal weights with ALPHA, and for a set with a BY pattern that has no `*`.
fn has_unspecified_order(request: &Request) -> bool {
    let is_constant = |pair: &[Vec<u8>]| pair[0].eq_ignore_ascii_case(b"BY") && !pair[1].contains(&b'*');
    request.has_arg("BY") && request.has_arg("ALPHA") || request.args.windows(2).any(is_constant)
}

pub fn sort_reply(reply: &mut Value, chunk_len: usize) {
    match reply {
        Value::Array(items) | Value::Set(items) => {
            let mut chunks = Vec::from_iter(items.chunks(chunk_len));
            // The members `0` and `-0` are equal after `normalize_floats`.
            chunks.sort_by_cached_key(|chunk| Vec::from_iter(chunk.iter().map(render_reply)));
            *items = chunks.concat();
        }
        Value::Map(pairs) => pairs.sort_by_cached_key(|(name, _)| render_reply(name)),
        _ => {}
    }
}

/// Whether Redis keeps the sign of a zero depends on how it stores the set, and it sometimes prints
/// one digit more than a number needs.
fn normalize_floats(reply: &mut Value) {
    let long_float = reply.as_str().filter(|text| text.len() > if text.contains('.') { 13 } else { 16 });
    match (long_float.and_then(|text| text.parse().ok()), reply) {
        (Some(number), reply) => *reply = Value::Double(number),
        (_, Value::Array(items)) => items.iter_mut().for_each(normalize_floats),
        (_, Value::Bulk(score)) if score == b"-0" => *score = b"0".into(),
        _ => {}
    }
}

fn clear_values(reply: &mut Value) {
    match reply {
        Value::Array(items) | Value::Set(items) => items.iter_mut().for_each(clear_values),
        Value::Bulk(bytes) => bytes.clear(),
        Value::Double(number) => *number = 0.0,
        Value::Int(number) => *number = 0,
        _ => {}
    }
}

pub fn drop_fields(info: &mut Value, names: &[&str]) {
    let is_dropped = |name: &Value| name.as_str().is_some_and(|name| names.contains(&name));
    match info {
        Value::Array(items) => {
            *items = items.chunks(2).filter(|pair| !is_dropped(&pair[0])).flatten().cloned().collect();
            items.iter_mut().for_each(|item| drop_fields(item, names));
        }
        Value::Map(pairs) => {
            pairs.retain(|(name, _)| !is_dropped(name));
            pairs.iter_mut().for_each(|(_, value)| drop_fields(value, names));
        }
        _ => {}
    }
}
