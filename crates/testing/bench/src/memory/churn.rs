//! Resident memory after mass deletion, and while values change their size.

use std::time::{Duration, Instant};

use anyhow::Result;
use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};

use super::{
    DataShape, MeasuredServer, build_string_shape, measure_concurrently, print_heading, print_rows,
    scale_count,
};
use crate::Bench;
use crate::scenarios::read_memory_bytes;

const SETTLE_DURATION: Duration = Duration::from_secs(4);
const CHURN_TIMEOUT: Duration = Duration::from_secs(60);
const BYTES_PER_MB: f64 = 1e6;

/// A name, the commands that add and remove, the data's shape, and how many times the add command runs.
const REMOVAL_CASES: &[(&str, &str, &str, DataShape, usize)] = &[
    ("90% of keys deleted", "SET key:%k %v", "DEL key:%k", build_string_shape(100), 1_000_000),
    ("90% of keys expire", "SET key:%k %v", "PEXPIRE key:%k 500", build_string_shape(1000), 200_000),
    ("90% of a hash deleted", "HSET h %m %v", "HDEL h %m", build_collection_shape(100), 1_000_000),
    ("90% of a stream deleted", "XADD x %m-1 field %v", "XDEL x %m-1", build_collection_shape(24), 2_000_000),
    (
        "90% of a sorted set deleted",
        "ZADD z %m player%m",
        "ZREM z player%m",
        build_collection_shape(0),
        1_500_000,
    ),
    ("90% of streams deleted", "XADD x:%k * field %v", "DEL x:%k", build_string_shape(1000), 100_000),
    ("90% of lists deleted", "RPUSH l:%k %v %v %v %v %v", "DEL l:%k", build_string_shape(2000), 10_000),
];

/// One key with any number of elements.
const fn build_collection_shape(value_len: usize) -> DataShape {
    DataShape { member_count: usize::MAX, value_len }
}

/// Enables the peers' active defragmentation, if they are built with it, with kvd's threshold.
fn enable_defrag(server: &mut MeasuredServer) {
    if server.is_peer {
        server.client.call("CONFIG SET activedefrag yes active-defrag-ignore-bytes 4mb");
    }
}

fn read_used_memory(server: &mut MeasuredServer) -> f64 {
    server.client.get_info_int("used_memory") as f64
}

pub fn run(bench: &Bench) -> Result<()> {
    print_heading(bench, ["Churn", "MB"]);
    for &(name, add_command, remove_command, shape, key_count) in REMOVAL_CASES {
        let columns = measure_concurrently(bench, |server| {
            let indexes = 0..scale_count(bench, key_count);
            let mut rng = Xoshiro256PlusPlus::seed_from_u64(1);
            enable_defrag(server);
            server.send(add_command, shape, indexes.clone())?;
            let resident_before = server.measure_resident_bytes(Duration::ZERO)?;
            server.send(remove_command, shape, indexes.filter(|_| rng.random_bool(0.9)))?;
            Ok([resident_before, server.measure_resident_bytes(SETTLE_DURATION)?, read_used_memory(server)]
                .map(|bytes| bytes / BYTES_PER_MB)
                .into())
        })?;
        print_rows(bench, name, ["Resident before", "Resident after", "`used_memory` after"], &columns);
    }
    let maxmemory = scale_count(bench, 200_000_000);
    let columns = measure_concurrently(bench, |server| {
        enable_defrag(server);
        server
            .client
            .assert_reply(&format!("CONFIG SET maxmemory {maxmemory} maxmemory-policy allkeys-lru"), "OK");
        let mut keys = 0..0;
        let start = Instant::now();
        for value_len in [20, 300, 2000] {
            keys = keys.end..keys.end + maxmemory * 3 / 2 / (value_len + 40);
            let indexes = keys.clone().take_while(|_| start.elapsed() < CHURN_TIMEOUT);
            let result = server.send("SET key:%k %v", build_string_shape(value_len), indexes);
            let is_timed_out = start.elapsed() >= CHURN_TIMEOUT;
            // A peer may reject writes when its eviction falls behind. That does not fail the run.
            if is_timed_out || server.is_peer && result.is_err() {
                return Ok(vec![f64::NAN; 2]);
            }
            result?;
        }
        let peak_bytes = read_memory_bytes(&server.server, "VmHWM:")? - server.baseline_bytes;
        Ok(vec![peak_bytes / BYTES_PER_MB, server.measure_resident_bytes(SETTLE_DURATION)? / BYTES_PER_MB])
    })?;
    let name =
        format!("20, 300, then 2,000 bytes under a `maxmemory` of {:.0} MB", maxmemory as f64 / BYTES_PER_MB);
    print_rows(bench, &name, ["Resident peak", "Resident after"], &columns);
    println!("\nNaN: the server refused a write, or took over {} s.", CHURN_TIMEOUT.as_secs());
    Ok(())
}
