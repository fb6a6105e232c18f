//! One client's maximum latency while millions of keys are added and removed. The servers may use both cores.
//! The client busy-polls, because waking it would add scheduler latency.

use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use anyhow::{Context, Result};

use super::{MeasuredServer, build_columns, build_string_shape, print_heading, print_rows, scale_count};
use crate::Bench;

const STALL_THRESHOLD: Duration = Duration::from_millis(5);
/// The maximum duration of a measurement that waits for memory to be freed.
const MEASUREMENT_TIMEOUT: Duration = Duration::from_secs(5);

pub fn run(bench: &Bench) -> Result<()> {
    let expiring_key_count = scale_count(bench, 1_000_000);
    let key_count = scale_count(bench, 50_000_000);
    let mut events = [
        "Baseline".into(),
        format!("{expiring_key_count} keys expire at once"),
        format!("Growth to {key_count} keys"),
        "`FLUSHALL ASYNC`".into(),
    ]
    .map(|name| (name, Vec::new()));
    for (name, builder, is_peer) in build_columns(bench) {
        let values = measure(&mut MeasuredServer::start(builder, is_peer)?, expiring_key_count, key_count)
            .context(name)?;
        events.iter_mut().zip(values).for_each(|((_, columns), values)| columns.push(values));
    }
    print_heading(bench, ["Event", "Metric"]);
    for (name, columns) in events {
        print_rows(bench, &name, ["Maximum latency, ms", "Requests over 5 ms", "Duration, s"], &columns);
    }
    Ok(())
}

fn measure(
    server: &mut MeasuredServer,
    expiring_key_count: usize,
    key_count: usize,
) -> Result<[Vec<f64>; 4]> {
    // A server that has just started may delay its first command.
    server.send("SET probe %v", build_string_shape(1), [0])?;
    server.socket.set_nonblocking(true)?;
    let idle = measure_event(server, |server| write_until(server, |_| false))?;
    let ttl = Duration::from_micros(3 * expiring_key_count as u64) + Duration::from_secs(1);
    let deadline = SystemTime::now() + ttl;
    let set_command = format!("SET key:%k %v PXAT {}", deadline.duration_since(UNIX_EPOCH)?.as_millis());
    server.send(&set_command, build_string_shape(24), 0..expiring_key_count)?;
    std::thread::sleep(
        deadline
            .duration_since(SystemTime::now())
            .context("the keys expired before all of them were stored")?,
    );
    Ok([
        idle,
        measure_event(server, |server| write_until(server, |server| server.client.call_int("DBSIZE") <= 1))?,
        measure_event(server, |server| server.send("MSET key:%k %v", build_string_shape(24), 0..key_count))?,
        measure_event(server, |server| {
            server.send_batch(b"FLUSHALL ASYNC\r\n", 1)?;
            write_until(server, |server| server.client.get_info_int("used_memory_rss") < 100_000_000)
        })?,
    ])
}

fn measure_event(
    server: &mut MeasuredServer,
    event: impl FnOnce(&mut MeasuredServer) -> Result<()>,
) -> Result<Vec<f64>> {
    server.latencies.clear();
    let start = Instant::now();
    event(server)?;
    let max_latency = server.latencies.iter().max().copied().unwrap_or_default();
    let stall_count = server.latencies.iter().filter(|&&latency| latency > STALL_THRESHOLD).count();
    Ok(vec![max_latency.as_secs_f64() * 1000.0, stall_count as f64, start.elapsed().as_secs_f64()])
}

/// Keeps resizing one key, which exercises the server's allocator, until `is_done`. The latency of `is_done`
/// is recorded too.
fn write_until(server: &mut MeasuredServer, is_done: impl Fn(&mut MeasuredServer) -> bool) -> Result<()> {
    let start = Instant::now();
    loop {
        (1..200).try_for_each(|len| server.send("SET probe %v", build_string_shape(len), [0]))?;
        let polled_at = Instant::now();
        let is_done = is_done(server);
        server.latencies.push(polled_at.elapsed());
        if is_done || start.elapsed() > MEASUREMENT_TIMEOUT {
            return Ok(());
        }
    }
}
