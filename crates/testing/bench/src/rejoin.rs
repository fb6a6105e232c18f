//! How long a deposed master takes to be a member again, while clients write to the new master at full speed.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use kvd_testkit::{Server, Signal, TIMEOUT, wait_for, wait_until};

use crate::generator::Generator;
use crate::replicated::Group;
use crate::requests::Requests;
use crate::workloads::{REJOIN_DATASET, REJOIN_LOADS};
use crate::{Bench, CONNECTION_COUNT, compute_median, load_dataset};

/// How long the new master takes writes before the old one returns.
const ABSENCE_DURATION: Duration = Duration::from_secs(4);
const POLL_INTERVAL: Duration = Duration::from_millis(10);
const REJOIN_TIMEOUT: Duration = Duration::from_mins(5);
const TAIL_WRITE_COUNT: usize = 1000;

struct Sample {
    rejoin_time: Duration,
    writes_per_second: f64,
    missed_bytes: i64,
    max_latency: Duration,
}

fn sum_info_field(group: &Group, field: &str) -> i64 {
    group.servers.iter().map(|server| server.connect().get_info_int(field)).sum()
}

/// Freezes `master` with writes that no replica has.
fn freeze_with_tail(master: &mut Server) {
    let mut client = master.connect();
    client.assert_transcript("ACL SETUSER default -psync => OK\nCLIENT KILL TYPE replica => 2");
    let mut writer = master.connect();
    let tail: String = (0..TAIL_WRITE_COUNT).map(|index| format!("SET key:{index:010} tail\r\n")).collect();
    writer.send_raw(tail + "CLIENT SETNAME tail-end\r\n");
    wait_until("the master has run the tail", || client.call_text("CLIENT LIST").contains("name=tail-end"));
    master.signal(Signal::SIGSTOP);
}

/// Returns the new master's index too.
fn measure_round(group: &mut Group, old_master: usize, load: &Requests) -> Result<(Sample, usize)> {
    freeze_with_tail(&mut group.servers[old_master]);
    let mut sentinel = group.sentinels[0].connect();
    let master = wait_for("the group has a new master", || {
        let port = sentinel.call("SENTINEL GET-MASTER-ADDR-BY-NAME bench").as_list()?[1].as_i64()?;
        let index = group.servers.iter().position(|server| i64::from(server.port()) == port);
        index.filter(|&index| index != old_master)
    });
    let mut client = group.servers[master].connect();
    client.assert_reply("SET marker 1", "OK");
    let start_offset = client.get_info_int("master_repl_offset");
    let mut generator = Generator::new(group.servers[master].address(), load, CONNECTION_COUNT, 0, false)?;
    generator.poll_timeout = TIMEOUT;
    let write_count = generator.run_for(ABSENCE_DURATION)?;
    let missed_bytes = client.get_info_int("master_repl_offset") - start_offset;
    generator.take_max_latency();

    group.servers[old_master].signal(Signal::SIGCONT);
    let start = Instant::now();
    while client.get_info_int("sync_members") < 3 {
        ensure!(start.elapsed() < REJOIN_TIMEOUT, "the old master is no member after {REJOIN_TIMEOUT:?}");
        generator.run_for(POLL_INTERVAL)?;
    }
    let sample = Sample {
        rejoin_time: start.elapsed(),
        writes_per_second: write_count as f64 / ABSENCE_DURATION.as_secs_f64(),
        missed_bytes,
        max_latency: generator.take_max_latency(),
    };
    group.servers[old_master].connect().assert_reply("ACL SETUSER default +psync", "OK");
    Ok((sample, master))
}

/// Waits until the group is idle and has all of its members.
fn wait_until_idle(group: &Group) {
    let is_idle = |server: &Server| {
        let fields = server.connect().get_info_fields("replication persistence");
        fields["sync_members"] == "3" && fields["aof_rewrite_in_progress"] == "0"
    };
    let start = Instant::now();
    while !group.servers.iter().all(is_idle) {
        assert!(start.elapsed() < REJOIN_TIMEOUT, "the group is not idle after {REJOIN_TIMEOUT:?}");
        thread::sleep(POLL_INTERVAL);
    }
}

pub fn run(bench: &Bench) -> Result<()> {
    let mut group = Group::start(bench.kvd_path(), true);
    load_dataset(&group.servers[0], Requests::build_setup(&REJOIN_DATASET.with_scale(bench.options.scale)))?;
    let data_mb = group.servers[0].connect().get_info_int("used_memory") / 1_000_000;
    let mut master = 0;
    println!(
        "| Load | Data, MB | Writes, k/s | Missed stream, MB | Until a member, ms | Slowest round, ms | Maximum latency, ms | Rewinds | Full syncs |"
    );
    println!("|---|{}", "--:|".repeat(8));
    for workload in REJOIN_LOADS {
        let load = Requests::build_load(&workload.with_scale(bench.options.scale));
        wait_until_idle(&group);
        let count_syncs =
            |group: &Group| ["sync_rewind", "sync_full"].map(|field| sum_info_field(group, field));
        let counts_before = count_syncs(&group);
        let mut samples = Vec::new();
        for _ in 0..bench.options.rounds.unwrap_or(3) {
            let sample;
            (sample, master) = measure_round(&mut group, master, &load)?;
            samples.push(sample);
            wait_until_idle(&group);
        }
        let counts = count_syncs(&group);
        let find_median =
            |get_value: fn(&Sample) -> f64| compute_median(samples.iter().map(get_value).collect());
        println!(
            "| {} | {data_mb} | {:.0} | {:.0} | {:.0} | {} | {:.0} | {} | {} |",
            workload.name,
            find_median(|sample| sample.writes_per_second / 1e3),
            find_median(|sample| sample.missed_bytes as f64 / 1e6),
            find_median(|sample| sample.rejoin_time.as_secs_f64() * 1e3),
            samples.iter().map(|sample| sample.rejoin_time.as_millis()).max().unwrap_or(0),
            find_median(|sample| sample.max_latency.as_secs_f64() * 1e3),
            counts[0] - counts_before[0],
            counts[1] - counts_before[1],
        );
    }
    println!("\nValues are medians of the rounds. The last two columns are totals.");
    Ok(())
}
