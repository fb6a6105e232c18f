//! Resident bytes for each key, or each element of a collection.

use std::time::Duration;

use anyhow::Result;
use kvd_testkit::Value;

use super::{
    DataShape, build_string_shape, measure_concurrently, measure_in_mode, print_heading, print_rows,
    scale_count,
};
use crate::Bench;

/// Time for the peers to finish rehashing, and for kvd to release its free pages.
const SETTLE_DURATION: Duration = Duration::from_millis(1500);

const SET_COMMAND: &str = "SET key:%k %v";

/// Tables are fullest near 0.9 million keys and emptiest near 1.06 million, and so at each doubling.
const ALL_KEY_COUNTS: &[usize] = &[100_000, 430_000, 500_000, 730_000, 910_000, 1_060_000, 3_600_000];
const EXTREME_KEY_COUNTS: &[usize] = &[100_000, 910_000, 1_060_000];

/// A name, the command, and the counts of keys at which memory is read.
type KeyCase = (&'static str, &'static str, DataShape, &'static [usize]);

const KEY_CASES: &[KeyCase] = &[
    ("24-byte value", SET_COMMAND, build_string_shape(24), ALL_KEY_COUNTS),
    ("With a TTL", "SET key:%k %v EX 9999", build_string_shape(24), EXTREME_KEY_COUNTS),
    (
        "Three-field hash",
        "HSET key:%k name %v age 42 city Lisbon",
        build_string_shape(16),
        EXTREME_KEY_COUNTS,
    ),
    ("16-byte value", SET_COMMAND, build_string_shape(16), &[900_000]),
    ("100-byte value", SET_COMMAND, build_string_shape(100), &[450_000]),
    ("1,000-byte value", SET_COMMAND, build_string_shape(1000), &[100_000]),
    ("10,000-byte value", SET_COMMAND, build_string_shape(10_000), &[10_000]),
    ("1 MB value", SET_COMMAND, build_string_shape(1_000_000), &[100]),
];

const OBJECT_CASES: &[KeyCase] = &[
    ("Three fields", "HSET key:%k name %v age 42 city Lisbon", build_string_shape(16), &[450_000]),
    (
        "A user with ten fields",
        "HSET key:%k id %k username %v email %v@example.com first_name Maria last_name Santos country PT \
         status active created_at 1767225600 login_count 17 plan premium",
        build_string_shape(10),
        &[450_000],
    ),
    (
        "Eight numbers",
        "HSET key:%k timestamp 1767225600123 open 10250 high 10475 low 10125 close 10300 volume 1250000 trades 842 \
         venue 7",
        build_string_shape(0),
        &[450_000],
    ),
    (
        "Ten fields, no common name",
        "HSET key:%k a%k 1 b%k 2 c%k 3 d%k 4 e%k 5 f%k 6 g%k 7 h%k 8 i%k 9 j%k 0",
        build_string_shape(0),
        &[100_000],
    ),
];

const CLUSTER_KEY_CASES: &[KeyCase] = &[
    ("24-byte value", SET_COMMAND, build_string_shape(24), &[100_000, 1_000_000, 3_000_000]),
    ("With a TTL", "SET key:%k %v EX 9999", build_string_shape(24), &[1_000_000]),
];

const COLLECTION_CASES: &[(&str, &str)] = &[
    ("Hash", "HSET key:%k field%m %v"),
    ("List", "RPUSH key:%k %v"),
    ("Set", "SADD key:%k member%m"),
    ("Sorted set", "ZADD key:%k %m player%m"),
    ("Sorted set, long members", "ZADD key:%k 0 %m:%v"),
    ("Stream", "XADD key:%k %m-1 field %v"),
];
const MEMBER_COUNTS: [usize; 3] = [10, 1000, 900_000];

/// A name, the command that creates each filter, the number of filters, and the number of items in each.
const BLOOM_CASES: &[(&str, Option<&str>, usize, usize)] = &[
    ("Reserved", Some("BF.RESERVE key:%k 0.01 1000000"), 10, 1_000_000),
    ("Scaled from 100 items", None, 10, 1_000_000),
    ("50 items each", None, 100_000, 50),
];
const BLOOM_PROBE_COUNT: usize = 500_000;

pub fn measure_keys(bench: &Bench) -> Result<()> {
    measure_key_cases(bench, KEY_CASES, false)
}

pub fn measure_objects(bench: &Bench) -> Result<()> {
    measure_key_cases(bench, OBJECT_CASES, false)
}

pub fn measure_cluster_keys(bench: &Bench) -> Result<()> {
    measure_key_cases(bench, CLUSTER_KEY_CASES, true)
}

fn measure_key_cases(bench: &Bench, cases: &[KeyCase], is_cluster: bool) -> Result<()> {
    print_heading(bench, ["Resident bytes per key", "Keys"]);
    for &(name, command, shape, key_counts) in cases {
        let key_counts = Vec::from_iter(key_counts.iter().map(|&key_count| scale_count(bench, key_count)));
        let columns = measure_in_mode(bench, is_cluster, |server| {
            if server.is_peer {
                // A peer without hash templates refuses this. They would slow down a hash that grows large.
                server.client.call("CONFIG SET hash-min-template-entries 1");
            }
            let mut sent_count = 0;
            let measure_at_count = |&key_count: &usize| {
                server.send(command, shape, std::mem::replace(&mut sent_count, key_count)..key_count)?;
                Ok(server.measure_resident_bytes(SETTLE_DURATION)? / key_count as f64)
            };
            key_counts.iter().map(measure_at_count).collect()
        })?;
        print_rows(bench, name, key_counts.iter().map(usize::to_string), &columns);
    }
    Ok(())
}

pub fn measure_collections(bench: &Bench) -> Result<()> {
    print_heading(bench, ["Resident bytes per element", "Elements per key"]);
    let element_count = scale_count(bench, MEMBER_COUNTS[MEMBER_COUNTS.len() - 1]);
    for (name, command) in COLLECTION_CASES {
        for member_count in MEMBER_COUNTS {
            let columns = measure_concurrently(bench, |server| {
                server.send(command, DataShape { member_count, value_len: 24 }, 0..element_count)?;
                Ok(vec![server.measure_resident_bytes(SETTLE_DURATION)? / element_count as f64])
            })?;
            print_rows(bench, name, [member_count.min(element_count).to_string()], &columns);
        }
    }
    Ok(())
}

pub fn measure_bloom_filters(bench: &Bench) -> Result<()> {
    if bench.programs[1..].iter().any(|(name, _)| crate::bloom::find_module(name).is_none()) {
        return Ok(println!(
            "memory-bloom is skipped: set KVD_REDIS_BLOOM_MODULE and KVD_VALKEY_BLOOM_MODULE"
        ));
    }
    print_heading(bench, ["Bloom filters with an error rate of 0.01", "Measure"]);
    for &(name, reserve_command, key_count, member_count) in BLOOM_CASES {
        let key_count = scale_count(bench, key_count);
        let columns = measure_concurrently(bench, |server| {
            reserve_command
                .into_iter()
                .try_for_each(|command| server.send(command, build_string_shape(0), 0..key_count))?;
            let item_count = key_count * member_count;
            server.send("BF.ADD key:%k item%m", DataShape { member_count, value_len: 0 }, 0..item_count)?;
            let resident_bytes = server.measure_resident_bytes(SETTLE_DURATION)?;
            let count_false_positives = |batch_index| {
                let items = String::from_iter((0..1000).map(|index| format!(" absent{batch_index}:{index}")));
                let reply =
                    server.client.call(&format!("BF.MEXISTS key:{:010}{items}", batch_index % key_count));
                reply.as_list().unwrap_or_default().iter().filter(|flag| **flag == Value::Int(1)).count()
            };
            let false_positive_count: usize = (0..BLOOM_PROBE_COUNT / 1000).map(count_false_positives).sum();
            Ok(vec![
                8.0 * resident_bytes / item_count as f64,
                1e3 * false_positive_count as f64 / BLOOM_PROBE_COUNT as f64,
            ])
        })?;
        print_rows(bench, name, ["Resident bits per item", "False positives per 1,000"], &columns);
    }
    Ok(())
}
