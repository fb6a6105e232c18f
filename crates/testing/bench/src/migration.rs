//! How long an atomic slot migration takes, and how long it holds writes.
//!
//! Each of two shards has a replica. The source has a million small keys, and gives half of its slots away.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use kvd_slots::{Slot, compute_slot};
use kvd_testkit::{Cluster, ClusterClient, ServerBuilder, Value, read_cluster_nodes};

use crate::cluster::enable_cluster_mode;
use crate::{Bench, compute_median};

const KEY_COUNT: usize = 1_000_000;
const LOAD_BATCH_LEN: usize = 10_000;
const LAST_MOVED_SLOT: Slot = 4095;
/// A slot that moves, one that stays with the source, and one of the target.
const WRITTEN_SLOTS: [Slot; 3] = [0, 8000, 16000];
const WRITE_INTERVAL: Duration = Duration::from_millis(1);
const POLL_INTERVAL: Duration = Duration::from_millis(5);
const MIGRATION_TIMEOUT: Duration = Duration::from_mins(2);

fn load_source(cluster: &Cluster, key_count: usize) -> Result<()> {
    let source_slots = Cluster::compute_slot_range(0, 2);
    let keys = (0..).map(|number| format!("key:{number:010}"));
    let keys = Vec::from_iter(
        keys.filter(|key| source_slots.contains(&compute_slot(key.as_bytes()))).take(key_count),
    );
    let mut client = cluster.connect(0);
    for batch in keys.chunks(LOAD_BATCH_LEN) {
        let replies = client.call_pipeline(batch.iter().map(|key| format!("SET {key} 0123456789abcdef")));
        ensure!(replies.iter().all(|reply| reply.as_str() == Some("OK")), "the source has refused a key");
    }
    Ok(client.assert_reply("WAIT 1 0", "1"))
}

/// Returns the longest time that a write to `slot` has taken, including its redirects.
fn write_until_stopped(mut client: ClusterClient, slot: Slot, is_stopped: &AtomicBool) -> Duration {
    let command = format!("SET {} value", Cluster::find_key_in_slot(slot));
    client.assert_reply(&command, "OK");
    let mut max_latency = Duration::ZERO;
    while !is_stopped.load(Relaxed) {
        let started_at = Instant::now();
        client.assert_reply(&command, "OK");
        max_latency = max_latency.max(started_at.elapsed());
        thread::sleep(WRITE_INTERVAL);
    }
    max_latency
}

/// Returns once both masters name the target as the owner.
fn migrate_slots(cluster: &Cluster) -> Result<Duration> {
    let target_id = cluster.get_node_id(1);
    let mut clients = [0, 1].map(|index| cluster.connect(index));
    let started_at = Instant::now();
    if let Value::Error(_) = clients[1].call(&format!("CLUSTER MIGRATION IMPORT 0 {LAST_MOVED_SLOT}")) {
        clients[0].assert_reply(
            &format!("CLUSTER MIGRATESLOTS SLOTSRANGE 0 {LAST_MOVED_SLOT} NODE {target_id}"),
            "OK",
        );
    }
    for client in &mut clients {
        while !read_cluster_nodes(client).iter().any(|line| line.id == target_id && line.slots.contains(0)) {
            ensure!(
                started_at.elapsed() < MIGRATION_TIMEOUT,
                "the slots have not moved after {MIGRATION_TIMEOUT:?}"
            );
            thread::sleep(POLL_INTERVAL);
        }
    }
    Ok(started_at.elapsed())
}

/// Returns the migration's duration, and the maximum latency in each of [`WRITTEN_SLOTS`].
fn measure_round(key_count: usize, prepare_node: impl Fn(usize) -> ServerBuilder) -> Result<Vec<Duration>> {
    let cluster = Cluster::start(2, 1, prepare_node);
    load_source(&cluster, key_count)?;
    let is_stopped = &AtomicBool::new(false);
    thread::scope(|scope| {
        let writers = WRITTEN_SLOTS.map(|slot| {
            let client = cluster.create_client();
            scope.spawn(move || write_until_stopped(client, slot, is_stopped))
        });
        thread::sleep(Duration::from_millis(200));
        let duration = migrate_slots(&cluster);
        // The source deletes its keys meanwhile.
        thread::sleep(Duration::from_millis(500));
        is_stopped.store(true, Relaxed);
        let latencies = writers.map(|writer| writer.join().expect("a write has failed"));
        Ok(std::iter::once(duration?).chain(latencies).collect())
    })
}

pub fn run(bench: &Bench) -> Result<()> {
    let key_count = (KEY_COUNT as f64 * bench.options.scale) as usize;
    println!(
        "| Server | Migration, ms | Longest write to a moving slot, ms | To the source, ms | To the target, ms |"
    );
    println!("|---|{}", "--:|".repeat(4));
    for (name, program) in &bench.programs {
        let prepare_node =
            |_| enable_cluster_mode(name, ServerBuilder::server(program)).args(["--appendonly", "no"]);
        let rounds = 0..bench.options.rounds.unwrap_or(3);
        let samples = rounds.map(|_| measure_round(key_count, prepare_node)).collect::<Result<Vec<_>>>()?;
        let format_median = |column: usize| {
            format!(
                " {:.0} |",
                compute_median(samples.iter().map(|sample| sample[column].as_secs_f64() * 1e3).collect())
            )
        };
        println!("| {name} |{}", String::from_iter((0..4).map(format_median)));
    }
    println!("\nThe source has {key_count} keys, and moves half of them. Values are medians of the rounds.");
    Ok(())
}
