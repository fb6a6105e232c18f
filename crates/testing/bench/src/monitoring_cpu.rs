//! The CPU cost of monitoring many idle groups.

use std::time::{Duration, Instant};

use anyhow::Result;
use kvd_testkit::{Server, ServerBuilder, wait_until};

use crate::{Bench, read_cpu_time};

/// Multiplied by `--scale`. The 300 servers of this many groups saturate two slow cores.
const GROUP_COUNT: f64 = 100.0;
const MEASUREMENT_DURATION: Duration = Duration::from_secs(10);

/// Each group has a master and two replicas, and the same three sentinels monitor them all.
pub fn run(bench: &Bench) -> Result<()> {
    let kvd = bench.kvd_path();
    let group_count = (GROUP_COUNT * bench.options.scale).ceil() as usize;
    let masters = Vec::from_iter((0..group_count).map(|_| ServerBuilder::server(kvd).start()));
    let replica_masters = masters.iter().chain(&masters);
    let replicas =
        Vec::from_iter(replica_masters.map(|master| ServerBuilder::server(kvd).replica_of(master).start()));
    let format_monitor_line =
        |master: &Server| format!("sentinel monitor g{0} 127.0.0.1 {0} 2\n", master.port());
    let config = String::from_iter(masters.iter().map(format_monitor_line));
    let sentinels = [(); 3].map(|()| {
        ServerBuilder::new(kvd.with_file_name("kvsentinel")).config("sentinel.conf", &config).start()
    });
    for master in &masters {
        wait_until("each group is protected", || master.connect().get_info_field("sync_members") == "3");
    }
    // Sentinels poll a new group more often, so wait for the steady state.
    std::thread::sleep(MEASUREMENT_DURATION);

    let roles = [("sentinel", &sentinels[..]), ("master", &masters), ("replica", &replicas)];
    let sum_cpu_time = |servers: &[Server]| servers.iter().map(read_cpu_time).sum::<Result<Duration>>();
    let start = Instant::now();
    let cpu_before = roles.map(|(_, servers)| sum_cpu_time(servers));
    std::thread::sleep(MEASUREMENT_DURATION);
    println!("| With {group_count} idle groups | CPU, relative to one core |\n|---|--:|");
    for ((name, servers), cpu_before) in roles.into_iter().zip(cpu_before) {
        let core_fraction =
            (sum_cpu_time(servers)? - cpu_before?).div_duration_f64(start.elapsed()) / servers.len() as f64;
        println!("| Each {name} | {:.2}% |", 100.0 * core_fraction);
    }
    Ok(())
}
