//! Snapshots, restarts and full syncs, for which duration and memory are measured rather than CPU time per
//! command.

use std::fs;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use kvd_testkit::{Client, Server, ServerBuilder, Value};

use crate::generator::Generator;
use crate::requests::Requests;
use crate::workloads::{Scenario, ScenarioKind, Workload};
use crate::{Bench, CONNECTION_COUNT, CpuAffinity, WARM_UP_DURATION, compute_median, load_dataset};

/// How long the load runs between two polls of a snapshot's progress.
const POLL_INTERVAL: Duration = Duration::from_millis(20);
const SCENARIO_TIMEOUT: Duration = Duration::from_mins(10);

/// Their defaults wait five seconds for more replicas, and write the snapshot to disk before loading it.
const PEER_SYNC_FLAGS: &[&str] = &["--repl-diskless-sync-delay", "0", "--repl-diskless-load", "swapdb"];

/// Valkey 9.2 can save without a fork, at four more bytes per key.
const FORKLESS_FLAGS: &[&str] =
    &["--forkless-infrastructure-enabled", "yes", "--forkless-policy", "prefer-forkless"];

fn has_forkless_saves(program: &Path) -> bool {
    let server = ServerBuilder::server(program).start();
    server.connect().call("CONFIG GET forkless-policy").as_list().is_some_and(|reply| !reply.is_empty())
}

struct ServerVariant<'a> {
    name: String,
    program: &'a Path,
    has_aof: bool,
    flags: &'a [&'a [&'a str]],
}

impl ServerVariant<'_> {
    fn create_builder(&self, workload: &Workload) -> ServerBuilder {
        let aof_flags = ["--appendonly", if self.has_aof { "yes" } else { "no" }];
        ServerBuilder::server(self.program).args(aof_flags).args(self.flags.concat()).args(workload.flags)
    }
}

/// Prints a row for each metric. The servers run sequentially, since each may need much of the memory.
pub fn run(scenarios: &[&Scenario], Bench { programs, affinity, options }: &Bench) -> Result<()> {
    let mut variants = Vec::new();
    for has_aof in [false, true].into_iter().filter(|has_aof| !(*has_aof && options.no_log)) {
        variants.extend(programs.iter().enumerate().map(|(index, (name, program))| ServerVariant {
            name: format!("{name}{}", if has_aof { " with AOF" } else { "" }),
            program,
            has_aof,
            flags: if index == 0 { &[] } else { &[PEER_SYNC_FLAGS] },
        }));
    }
    if scenarios.iter().any(|scenario| scenario.kind == ScenarioKind::Snapshot) {
        let peers = programs[1..].iter().filter(|(_, program)| has_forkless_saves(program));
        variants.extend(peers.map(|(name, program)| ServerVariant {
            name: format!("{name} without a fork"),
            program,
            has_aof: false,
            flags: const { &[PEER_SYNC_FLAGS, FORKLESS_FLAGS] },
        }));
    }
    if scenarios.iter().any(|scenario| scenario.kind != ScenarioKind::Snapshot) {
        // With `PEER_SYNC_FLAGS`, Redis does not compress a full sync either.
        variants.push(ServerVariant {
            name: format!("{} without compression", programs[0].0),
            program: &programs[0].1,
            has_aof: false,
            flags: &[&["--rdbcompression", "no"]],
        });
    }
    let names: String = variants.iter().map(|variant| format!(" {} |", variant.name)).collect();
    println!("| Scenario | Metric |{names}\n|---|---|{}", "--:|".repeat(variants.len()));
    for scenario in scenarios {
        let workload = scenario.workload.with_scale(options.scale);
        let mut columns = Vec::new();
        for variant in &variants {
            let measure = if scenario.kind == ScenarioKind::Snapshot {
                measure_snapshot
            } else {
                measure_restart_and_sync
            };
            let metrics = measure(variant, &workload, affinity, options.rounds.unwrap_or(3));
            columns.push(metrics.with_context(|| format!("{} with {}", workload.name, variant.name))?);
        }
        for (row, (label, _)) in columns[0].iter().enumerate() {
            let cells: String = columns.iter().map(|column| format!(" {:.1} |", column[row].1)).collect();
            println!("| {} | {label} |{cells}", workload.name);
        }
    }
    println!(
        "\nValues are medians of the rounds. Latency is the time from sending a pipeline to its last reply."
    );
    Ok(())
}

type Metrics = Vec<(&'static str, f64)>;

fn to_millis(time: Duration) -> f64 {
    time.as_secs_f64() * 1000.0
}

/// Loads the dataset, waits for any save or rewrite to finish, and returns a client.
fn populate(server: &Server, workload: &Workload) -> Result<Client> {
    load_dataset(server, Requests::build_setup(workload))?;
    let mut client = server.connect();
    client.set_timeout(SCENARIO_TIMEOUT);
    poll_until(|| !is_busy(&mut client))?;
    Ok(client)
}

fn is_busy(client: &mut Client) -> bool {
    let fields = client.get_info_fields("persistence");
    ["rdb_bgsave_in_progress", "aof_rewrite_in_progress"].iter().any(|field| fields[*field] != "0")
}

/// Polls every 2 ms, which is often enough to measure the duration of the wait.
fn poll_until(mut is_done: impl FnMut() -> bool) -> Result<()> {
    let start = Instant::now();
    while !is_done() {
        ensure!(start.elapsed() < SCENARIO_TIMEOUT, "timed out after {SCENARIO_TIMEOUT:?}");
        std::thread::sleep(Duration::from_millis(2));
    }
    Ok(())
}

/// Reads the field `name` of `/proc/PID/status`, in bytes.
pub fn read_memory_bytes(server: &Server, name: &str) -> Result<f64> {
    let status_text = fs::read_to_string(format!("/proc/{}/status", server.pid()))?;
    let line = status_text.lines().find_map(|line| line.strip_circumfix(name, "kB"));
    Ok(line.with_context(|| format!("the process status has no {name} line"))?.trim().parse::<f64>()?
        * 1024.0)
}

/// The server has one core, which its snapshot must share with the load.
fn measure_snapshot(
    variant: &ServerVariant,
    workload: &Workload,
    affinity: &CpuAffinity,
    round_count: u16,
) -> Result<Metrics> {
    let server = affinity
        .start_server(variant.create_builder(workload).args(["--auto-aof-rewrite-percentage", "0"]))?;
    let mut client = populate(&server, workload)?;
    let requests = Requests::build_load(workload);
    let mut generator = Generator::new(server.address(), &requests, CONNECTION_COUNT, 0, false)?;
    let (command, status_field, cow_field) = match variant.has_aof {
        true => ("BGREWRITEAOF", "aof_last_bgrewrite_status", "aof_last_cow_size"),
        false => ("BGSAVE", "rdb_last_bgsave_status", "rdb_last_cow_size"),
    };
    generator.run_for(WARM_UP_DURATION)?;
    generator.take_max_latency();
    generator.run_for(WARM_UP_DURATION * 6)?;
    let baseline_latency = generator.take_max_latency();
    let baseline_bytes = read_memory_bytes(&server, "VmRSS:")?;
    let [mut max_latencies, mut durations, mut extra_bytes, mut rates] = [const { Vec::new() }; 4];
    for _ in 0..round_count {
        // This resets the peak.
        fs::write(format!("/proc/{}/clear_refs", server.pid()), "5")?;
        let start = Instant::now();
        let mut command_count = 0;
        ensure!(matches!(client.call(command), Value::Status(_)), "{command} was refused");
        let mut max_latency = start.elapsed();
        loop {
            command_count += generator.run_for(POLL_INTERVAL)?;
            let polled_at = Instant::now();
            let is_running = is_busy(&mut client);
            max_latency = max_latency.max(polled_at.elapsed()).max(generator.take_max_latency());
            if !is_running {
                break;
            }
        }
        max_latencies.push(to_millis(max_latency));
        durations.push(to_millis(start.elapsed()));
        rates.push(command_count as f64 / to_millis(start.elapsed()));
        let fields = client.get_info_fields("persistence");
        ensure!(fields[status_field] == "ok", "the snapshot failed");
        // Pages that the kernel copied after a fork are not counted in the parent's VmHWM.
        let cow_bytes = fields.get(cow_field).map_or(Ok(0.0), |bytes| bytes.parse())?;
        extra_bytes.push((read_memory_bytes(&server, "VmHWM:")? - baseline_bytes).max(0.0) + cow_bytes);
    }
    Ok(vec![
        ("Memory before, MB", baseline_bytes / 1e6),
        ("Extra memory, %", compute_median(extra_bytes) / baseline_bytes * 100.0),
        ("Maximum latency before the snapshot, ms", to_millis(baseline_latency)),
        ("Maximum latency of all rounds, ms", max_latencies.iter().copied().fold(0.0, f64::max)),
        ("Maximum latency, ms", compute_median(max_latencies)),
        ("Snapshot duration, ms", compute_median(durations)),
        ("Throughput during the snapshot, k/s", compute_median(rates)),
    ])
}

/// The servers may use both cores.
fn measure_restart_and_sync(
    variant: &ServerVariant,
    workload: &Workload,
    affinity: &CpuAffinity,
    round_count: u16,
) -> Result<Metrics> {
    affinity.use_both_cores()?;
    let mut master = variant.create_builder(workload).start();
    let mut client = populate(&master, workload)?;
    let key_count = client.call_int("DBSIZE");
    let mut sync_durations = Vec::new();
    let mut restart_durations = Vec::new();
    for _ in 0..round_count {
        let server = variant.create_builder(workload).start();
        let mut replica = server.connect();
        let start = Instant::now();
        replica.set_timeout(SCENARIO_TIMEOUT);
        replica.assert_reply(&format!("REPLICAOF 127.0.0.1 {}", master.port()), "OK");
        poll_until(|| replica.get_info_field("master_link_status") == "up")?;
        sync_durations.push(to_millis(start.elapsed()));
        ensure!(replica.call_int("DBSIZE") == key_count, "the replica does not have all {key_count} keys");
    }
    poll_until(|| !is_busy(&mut client))?;
    if client.get_info_field("aof_enabled") == "0" {
        client.assert_reply("SAVE", "OK");
    }
    master.kill();
    for _ in 0..round_count {
        let builder = variant.create_builder(workload).args(["--dir".as_ref(), master.dir()]);
        let start = Instant::now();
        let server = builder.spawn();
        let mut dbsize_reply = None;
        poll_until(|| {
            let reply =
                Client::try_connect(server.address()).and_then(|mut client| client.try_call("DBSIZE"));
            dbsize_reply = reply.ok().filter(|reply| !matches!(reply, Value::Error(_)));
            dbsize_reply.is_some()
        })?;
        restart_durations.push(to_millis(start.elapsed()));
        ensure!(
            dbsize_reply == Some(Value::Int(key_count)),
            "expected {key_count} keys after the restart, got {dbsize_reply:?}"
        );
    }
    Ok(vec![
        ("Full sync, ms", compute_median(sync_durations)),
        ("Restart, ms", compute_median(restart_durations)),
    ])
}
