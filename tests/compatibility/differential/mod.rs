//! Random command sequences, on which kvd must agree with Redis and with its own replicas and snapshots.
//!
//! `KVD_SEEDS=1000` runs the first thousand seeds, and `KVD_SEEDS=41..42` runs seed 41 alone.

mod arguments;
mod audience;
mod command_table;
mod compare;
mod dataset;
mod generator;
mod missing_commands;
mod replication;
mod replies;
mod rewind;
mod template;

use std::panic::catch_unwind;

use generator::Request;

/// Runs every seed, even after a failure. Consecutive seeds focus on consecutive command families.
fn for_each_seed(default_count: u64, test: fn(u64)) {
    let parse_seed = |text: &str| text.parse().expect("KVD_SEEDS is a count, or a range such as 41..42");
    let seeds = std::env::var("KVD_SEEDS").map_or(0..default_count, |text| {
        let (start, end) = text.split_once("..").unwrap_or(("0", &text));
        parse_seed(start)..parse_seed(end)
    });
    let is_failing =
        |&seed: &u64| catch_unwind(|| test(seed)).inspect_err(|_| eprintln!("in seed {seed}\n")).is_err();
    let failed_seeds = Vec::from_iter(seeds.filter(is_failing));
    assert!(failed_seeds.is_empty(), "these seeds failed: {failed_seeds:?}");
}

/// Formats the last 20 requests that use the key of `request`, or simply the last 20 if it has no key.
fn format_related_history(history: &[Request], request: &Request) -> String {
    let is_key = |arg: &&Vec<u8>| {
        matches!(arg[..], [b'a'..=b'z', b'0'..=b'9'] | [b'N', b'A', ..] | [b'S', b'T', b'O', ..])
    };
    let key = request.args.iter().find(is_key);
    let related_requests = history
        .iter()
        .rev()
        .filter(|previous_request| key.is_none_or(|key| previous_request.args.contains(key)));
    related_requests
        .take(20)
        .fold(String::new(), |output, previous_request| format!("\n    {previous_request}{output}"))
}

fn truncate_text(text: &str) -> String {
    match text.char_indices().nth(300) {
        Some((end, _)) => format!("{}...", &text[..end]),
        None => text.into(),
    }
}
