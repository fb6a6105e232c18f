//! The latency of reads on a protected group's master, for several lengths of the lease.
//!
//! One group serves every sample, and `CONFIG SET` changes its lease in between.

use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::Result;
use kvd_testkit::{TIMEOUT, wait_until};

use crate::generator::Generator;
use crate::replicated::Group;
use crate::requests::Requests;
use crate::workloads::READ_LEASE_WORKLOADS;
use crate::{Bench, WARM_UP_DURATION, compute_median, load_dataset};

/// The first is `sync-timeout`, which heartbeats alone renew. The second is the default.
const LEASES_MS: [&str; 3] = ["250", "20", "0"];
const SAMPLE_DURATION: Duration = Duration::from_secs(1);

pub fn run(bench: &Bench) -> Result<()> {
    let group = Group::start(bench.kvd_path(), true);
    let mut admin = group.master().connect();
    println!("| Load | p50 and p99 in µs, with a lease of 250 ms | 20 ms | 0 ms |\n|---|--:|--:|--:|");
    for (workload, pause) in READ_LEASE_WORKLOADS {
        load_dataset(group.master(), Requests::build_setup(workload))?;
        let requests = Requests::build_load(workload);
        let mut generator = Generator::new(group.master(), &requests, workload.connection_count, 0, false)?;
        generator.poll_timeout = TIMEOUT;
        let mut samples = LEASES_MS.map(|_| Vec::new());
        for round in 0..usize::from(bench.options.rounds.unwrap_or(7)) {
            for index in (round..round + LEASES_MS.len()).map(|position| position % LEASES_MS.len()) {
                admin.assert_reply(&format!("CONFIG SET sync-read-lease {}", LEASES_MS[index]), "OK");
                wait_until("the master applies the lease", || {
                    admin.get_info_field("read_lease_ms") == LEASES_MS[index]
                });
                generator.run_for(WARM_UP_DURATION)?;
                generator.take_p99();
                samples[index].push(measure_latencies(&mut generator, *pause)?);
            }
        }
        let cells = samples.map(|samples| {
            let compute_percentile =
                |index: usize| compute_median(samples.iter().map(|sample| sample[index]).collect());
            format!("{:.0}, {:.0}", compute_percentile(0), compute_percentile(1))
        });
        println!("| {} | {} |", workload.name, cells.join(" | "));
    }
    Ok(())
}

/// Returns p50 and p99 in microseconds. Unless `pause` is zero, each batch is followed by a pause of that length.
fn measure_latencies(generator: &mut Generator, pause: Duration) -> Result<[f64; 2]> {
    let started_at = Instant::now();
    while started_at.elapsed() < SAMPLE_DURATION {
        generator.run_for(if pause.is_zero() { SAMPLE_DURATION } else { Duration::from_nanos(1) })?;
        sleep(pause);
    }
    Ok([generator.get_p50(), generator.take_p99()].map(|latency| latency.as_secs_f64() * 1e6))
}
