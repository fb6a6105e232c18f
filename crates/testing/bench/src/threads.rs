//! The effect of a second I/O thread while the load generator shares kvd's two cores.

use std::time::Duration;

use anyhow::Result;
use kvd_testkit::{ServerBuilder, TIMEOUT};

use crate::sampling::{self, Sample};
use crate::workloads::WORKLOADS;
use crate::{Bench, Options, compute_median};

/// Long enough for kvd to activate the second thread and evaluate it.
const MIN_SAMPLE_DURATION: Duration = Duration::from_secs(2);

const SELECTED_WORKLOADS: &[&str] = &[
    "basic-get-p256",
    "basic-get-p32",
    "basic-set-p32",
    "basic-get-p1",
    "basic-one-client",
    "tls-get-p32",
    "value-get-16k",
];

pub fn run(bench: &Bench) -> Result<()> {
    bench.affinity.use_both_cores()?;
    let options =
        Options { seconds: bench.options.seconds.max(MIN_SAMPLE_DURATION), ..bench.options.clone() };
    println!(
        "| Workload | 1 thread, k/s | 2 threads, k/s | 1 thread, ns | 2 threads, ns |\n|---|--:|--:|--:|--:|"
    );
    for workload in WORKLOADS.iter().filter(|workload| SELECTED_WORKLOADS.contains(&workload.name)) {
        let builders = ["1", "2"].map(|thread_count| {
            (thread_count, ServerBuilder::server(bench.kvd_path()).args(["--io-threads", thread_count]))
        });
        let samples =
            sampling::measure(workload, builders.into(), |builder| Ok(builder.start()), TIMEOUT, &options)?;
        let format_cells = |metric: fn(&Sample) -> f64| {
            let medians = samples
                .iter()
                .map(|variant_samples| compute_median(variant_samples.iter().map(metric).collect()));
            String::from_iter(medians.map(|median| format!(" {median:.0} |")))
        };
        println!(
            "| {} |{}{}",
            workload.name,
            format_cells(|sample| sample.rate / 1e3),
            format_cells(|sample| sample.cpu_ns)
        );
    }
    Ok(())
}
