//! The memory, file descriptors, threads and disk space that a process uses.

use std::fs;
use std::path::Path;

use anyhow::Result;
use kvd_testkit::Server;

use crate::compute_median;
use crate::scenarios::read_memory_bytes;

pub const HEADINGS: [&str; 4] = ["Resident MB", "Descriptors", "Threads", "Disk MB"];
const MEMORY_INDEX: usize = 0;
const DISK_INDEX: usize = 3;
/// A metric has grown if it exceeds `old * factor + offset`.
const GROWTH_TOLERANCES: [(f64, f64); 4] = [(1.1, 2.0), (1.0, 2.0), (1.0, 2.0), (1.5, 0.1)];

/// In the order of the headings.
#[derive(Clone, Copy)]
pub struct ResourceUsage([f64; 4]);

/// Ignores files that disappear during the scan, and the process's `.log` files.
fn measure_directory_size(dir: &Path) -> u64 {
    let measure_entry = |entry: fs::DirEntry| match entry.metadata() {
        Ok(metadata) if metadata.is_dir() => measure_directory_size(&entry.path()),
        Ok(metadata) if entry.path().extension().is_none_or(|extension| extension != "log") => metadata.len(),
        _ => 0,
    };
    fs::read_dir(dir).into_iter().flatten().flatten().map(measure_entry).sum()
}

impl ResourceUsage {
    pub fn measure(server: &Server) -> Result<Self> {
        let count_entries =
            |name| fs::read_dir(format!("/proc/{}/{name}", server.pid())).map(|list| list.count() as f64);
        Ok(Self([
            read_memory_bytes(server, "VmRSS:")? / 1e6,
            count_entries("fd")?,
            count_entries("task")?,
            measure_directory_size(server.dir()) as f64 / 1e6,
        ]))
    }

    /// Returns the median of memory, and the maximum of disk usage, which drops at each AOF rewrite. For
    /// descriptors and threads it returns the minimum, which a leak would raise: a server has more of both
    /// while it is the master.
    pub fn aggregate(samples: impl Iterator<Item = Self> + Clone) -> Self {
        Self(std::array::from_fn(|index| {
            let values = samples.clone().map(|sample| sample.0[index]);
            match index {
                MEMORY_INDEX => compute_median(values.collect()),
                DISK_INDEX => values.fold(0.0, f64::max),
                _ => values.fold(f64::INFINITY, f64::min),
            }
        }))
    }

    pub fn format_cells(self, late_usage: Self) -> String {
        let round = |value: f64| (value * 10.0).round() / 10.0;
        self.0
            .into_iter()
            .zip(late_usage.0)
            .map(|(old, new)| format!(" {}, {} |", round(old), round(new)))
            .collect()
    }

    /// Returns the headings of the metrics that have grown.
    pub fn find_growing_metrics(self, late_usage: Self) -> impl Iterator<Item = &'static str> {
        let has_grown = move |&index: &usize| {
            late_usage.0[index] > self.0[index] * GROWTH_TOLERANCES[index].0 + GROWTH_TOLERANCES[index].1
        };
        (0..HEADINGS.len()).filter(has_grown).map(|index| HEADINGS[index])
    }
}
