//! Scripts that compute, one for each kind of work, and two that applications commonly run. The sources are in
//! `scripts/`.

use super::{Dataset, Workload, define_workload};

const fn define_script(
    name: &'static str,
    source: &'static str,
    commands: &'static [&'static str],
) -> Workload {
    define_workload(name, Dataset(10_000, 1, &[]), commands).script(source)
}

/// A call takes tens of microseconds, so a short pipeline keeps the server busy.
const fn define_computation(
    name: &'static str,
    source: &'static str,
    commands: &'static [&'static str],
) -> Workload {
    define_script(name, source, commands).pipeline(4)
}

#[rustfmt::skip]
pub const WORKLOADS: &[Workload] = &[
    define_computation("script-loop", include_str!("scripts/loop.lua"), &["EVALSHA %s 0 5000"]),
    define_computation("script-numbers", include_str!("scripts/numbers.lua"), &["EVALSHA %s 0 1000"]),
    define_computation("script-checksum", include_str!("scripts/checksum.lua"), &["EVALSHA %s 0 500"]),
    define_computation("script-calls", include_str!("scripts/calls.lua"), &["EVALSHA %s 0 200"]),
    define_computation("script-strings", include_str!("scripts/strings.lua"), &["EVALSHA %s 0 100"]),
    define_computation("script-patterns", include_str!("scripts/patterns.lua"), &["EVALSHA %s 0 10"]),
    define_computation("script-tables", include_str!("scripts/tables.lua"), &["EVALSHA %s 0 100"]),
    define_computation("script-sort", include_str!("scripts/sort.lua"), &["EVALSHA %s 0 100 %k"]),
    define_computation("script-documents", include_str!("scripts/documents.lua"), &["EVALSHA %s 0 20"]),
    define_script("script-rate-limiter", include_str!("scripts/rate_limiter.lua"), &["EVALSHA %s 1 rate:%k 100 0.5 1"]),
    define_script("script-job-queue", include_str!("scripts/job_queue.lua"), &[r#"EVALSHA %s 1 queue:%k %v '{"attempts":3,"delay":0}'"#]),
];
