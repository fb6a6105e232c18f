//! A seeded simulation of the shipped failover and cluster state machines, with model servers and a faulty network.
//!
//! The safety invariants are checked at every step. A failure prints its seed: `KVD_SEED=N` replays it with a
//! trace, and `KVD_SEEDS=N` runs that many seeds in place of a test's own number.

mod address;
mod clients;
mod clock;
mod cluster;
mod disk_faults;
mod elections;
mod event_queue;
mod fault_injection;
mod faults;
mod invariants;
mod isolation;
mod kvd;
mod liveness;
mod network;
mod operator;
mod redis;
mod sentinel;
mod simulation;
mod sockets;
mod write_history;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

pub use cluster::{ClusterLayout, MODEL_SLOT_COUNT, Traffic, to_slot_set};
pub use disk_faults::{DiskFault, Rollback};
pub use kvd::{Mutation, ServerModel, Settings};
pub use network::FaultProfile;
pub use redis::RedisModel;
pub use simulation::{GROUP, Node, Sim, Topology};

pub const fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

/// A long run continues after a failure, so that it shows how often the failure occurs.
const MAX_FAILURES: usize = 20;

pub fn for_each_seed(seed_count: u64, scenario: impl Fn(u64)) {
    let first_seed = read_env_number("KVD_FIRST_SEED").unwrap_or(0);
    let seeds = match read_env_number("KVD_SEED") {
        Some(seed) => seed..seed + 1,
        None => first_seed..first_seed + read_env_number("KVD_SEEDS").unwrap_or(seed_count),
    };
    let run_seed = |seed| {
        if seed > first_seed && seed % 1000 == 0 {
            eprintln!("at seed {seed}");
        }
        catch_failure(|| scenario(seed))
            .map(|message| format!("KVD_SEED={seed}: {message}"))
            .inspect(|line| eprintln!("{line}"))
    };
    let failures = Vec::from_iter(seeds.filter_map(run_seed).take(MAX_FAILURES));
    assert!(failures.is_empty(), "replay with\n{}", failures.join("\n"));
}

/// The scenario's panic message, if it panics.
pub fn catch_failure(scenario: impl FnOnce()) -> Option<String> {
    let panic = catch_unwind(AssertUnwindSafe(scenario)).err()?;
    let text = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
    Some(text.unwrap_or_default().into())
}

fn read_env_number(name: &str) -> Option<u64> {
    let text = std::env::var(name).ok()?;
    Some(text.parse().unwrap_or_else(|_| panic!("{name} must be a number")))
}
