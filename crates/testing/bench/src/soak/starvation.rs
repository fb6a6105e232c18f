//! A protected group with default timeouts must not fail over under CPU starvation, stalls of 500 ms, long
//! scripts, snapshots, AOF rewrites and full syncs.

use std::collections::BTreeSet;
use std::process::Command;
use std::sync::mpsc;
use std::thread::{scope, sleep};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use kvd_testkit::{Client, Process, Server, Signal, erase_data_files, render_reply, wait_for};
use nix::sys::signal::kill;
use nix::unistd::Pid;
use rand::RngExt;

use super::load::Load;
use super::{Group, NON_MEMBER_INDEX};
use crate::Bench;

const STALL_DURATION: Duration = Duration::from_millis(500);
const STALL_INTERVALS_MS: std::ops::Range<u64> = 100..2000;
const OPERATION_INTERVAL: Duration = Duration::from_secs(3);
/// Beyond the default `busy-reply-threshold`, before which a script cannot be killed.
const ENDLESS_SCRIPT_DURATION: Duration = Duration::from_secs(6);
/// At `--scale 1`, with values of 100 bytes.
const KEY_COUNT: f64 = 300_000.0;
const KEYS_PER_SCRIPT: usize = 2000;

#[derive(Clone, Copy, Debug)]
enum Operation {
    LongScript,
    Snapshot,
    EndlessScript,
    AofRewrite,
    FullSync,
}

const OPERATIONS: [Operation; 5] = [
    Operation::LongScript,
    Operation::Snapshot,
    Operation::EndlessScript,
    Operation::AofRewrite,
    Operation::FullSync,
];

#[derive(Default)]
struct OperationResults {
    operation_count: usize,
    lost_batches: BTreeSet<(usize, usize)>,
}

pub fn run(bench: &Bench) -> Result<()> {
    let mut group = Group::start(bench);
    let master = group.wait_until_in_sync();
    populate_keys(&group.servers[master], (KEY_COUNT * bench.options.scale) as usize);
    group.wait_until_in_sync();
    let pid_sets = list_stalled_pid_sets(&group, master);
    let load = Load::new(group.sentinels.iter().map(Server::address).collect(), &["BUSY"]);
    let busy_processes = Vec::from_iter(
        (0..bench.options.busy_processes)
            .map(|_| Process::spawn(Command::new("sh").args(["-c", "while :; do :; done"]))),
    );
    let deadline = Instant::now() + Duration::from_mins(bench.options.minutes.into());
    let (stall_durations, mut results) = scope(|scope| {
        let _stop_guard = load.start(scope, group.servers[NON_MEMBER_INDEX].address());
        let (stop_sender, stop_receiver) = mpsc::channel();
        let staller = scope.spawn(|| stall_processes(&pid_sets, stop_receiver));
        let results = run_operations(&mut group, &load, deadline)?;
        drop(stop_sender);
        let stall_durations = staller.join().expect("stall_processes does not panic")?;
        load.wait_for_progress().map(|()| (stall_durations, results))
    })?;
    drop(busy_processes);
    results.lost_batches.extend(load.find_lost_batches(&group.servers[group.wait_until_in_sync()])?);

    let count_events = |event: &str| {
        group.sentinels.iter().map(|sentinel| sentinel.read_log().matches(event).count()).max().unwrap_or(0)
    };
    let failover_count = count_events("+switch-master");
    let lost_count = results.lost_batches.len();
    println!("| Starvation | |\n|---|--:|");
    for (name, value) in [
        ("Minutes", bench.options.minutes.into()),
        ("Busy processes", bench.options.busy_processes),
        ("Stalls", stall_durations.len()),
        ("Longest stall, ms", stall_durations.iter().max().map_or(0, Duration::as_millis) as usize),
        ("Scripts, snapshots, AOF rewrites and full syncs", results.operation_count),
        ("Acknowledged commands", load.get_totals().0),
        ("Members removed", count_events("-member")),
        ("Times that a sentinel found the master down", count_events("+sdown master")),
        ("Failovers", failover_count),
        ("Lost batches of writes", lost_count),
    ] {
        println!("| {name} | {value} |");
    }
    for (name, server) in group.processes().filter(|_| failover_count > 0) {
        eprintln!("---- {name} on port {}\n{}", server.port(), server.read_log());
    }
    ensure!(
        failover_count + lost_count == 0,
        "{failover_count} failovers, and {lost_count} lost batches of writes"
    );
    Ok(())
}

fn populate_keys(master: &Server, key_count: usize) {
    let script = "for index = ARGV[1], ARGV[2] do redis.call('SET', 'key:' .. index, ('%10d'):format(index):rep(10)) end \
                  return 1";
    let mut client = master.connect();
    for start in (0..key_count).step_by(KEYS_PER_SCRIPT) {
        client.call_int(&format!("EVAL \"{script}\" 0 {start} {}", start + KEYS_PER_SCRIPT - 1));
    }
}

/// The sets of processes that are stalled together. The server that is restarted for full syncs is in none.
fn list_stalled_pid_sets(group: &Group, master: usize) -> Vec<Vec<Pid>> {
    let get_pid = |server: &Server| Pid::from_raw(server.pid().cast_signed());
    let sentinels = Vec::from_iter(group.sentinels.iter().map(get_pid));
    let mut replicas = Vec::from_iter(group.servers[..NON_MEMBER_INDEX].iter().map(get_pid));
    let master = replicas.remove(master);
    vec![
        vec![master],
        vec![master, sentinels[0]],
        vec![replicas[0]],
        [&[master][..], &replicas, &sentinels].concat(),
        replicas,
        sentinels,
    ]
}

/// Runs until `stop_receiver` is disconnected. Returns the duration of each stall, which is longer than intended
/// if this thread is starved too.
fn stall_processes(pid_sets: &[Vec<Pid>], stop_receiver: mpsc::Receiver<()>) -> Result<Vec<Duration>> {
    let mut rng = rand::rng();
    let mut durations = Vec::new();
    while stop_receiver.recv_timeout(Duration::from_millis(rng.random_range(STALL_INTERVALS_MS)))
        == Err(mpsc::RecvTimeoutError::Timeout)
    {
        let pids = &pid_sets[rng.random_range(0..pid_sets.len())];
        let send_signal = |signal: Signal| {
            pids.iter()
                .try_for_each(|pid| kill(*pid, signal).with_context(|| format!("sending {signal} to {pid}")))
        };
        let started_at = Instant::now();
        send_signal(Signal::SIGSTOP)?;
        sleep(STALL_DURATION);
        send_signal(Signal::SIGCONT)?;
        durations.push(started_at.elapsed());
    }
    Ok(durations)
}

fn run_operations(group: &mut Group, load: &Load, deadline: Instant) -> Result<OperationResults> {
    let mut results = OperationResults::default();
    for operation in OPERATIONS.into_iter().cycle().take_while(|_| Instant::now() < deadline) {
        let master = wait_for("the sentinels agree on the master", || group.find_master());
        match run_operation(group, master, operation) {
            Ok(()) => results.operation_count += 1,
            // A failover closes the connection, and the previous snapshot or rewrite may still be running.
            Err(error) => eprintln!("{operation:?} failed: {error:#}"),
        }
        sleep(OPERATION_INTERVAL);
        load.wait_for_progress()?;
        let master = wait_for("the sentinels agree on the master", || group.find_master());
        results.lost_batches.extend(load.find_lost_batches(&group.servers[master])?);
    }
    Ok(results)
}

fn run_operation(group: &mut Group, master: usize, operation: Operation) -> Result<()> {
    let address = group.servers[master].address();
    let call = |command: &str| {
        let reply = render_reply(&Client::try_connect(address)?.try_call(command)?);
        ensure!(!reply.starts_with('-'), "{command}: {reply}");
        Ok(())
    };
    match operation {
        Operation::LongScript => {
            call("EVAL \"for index = 1, 3e7 do end return redis.call('INCR', 'scripts')\" 0")
        }
        Operation::Snapshot => call("BGSAVE SCHEDULE"),
        Operation::AofRewrite => call("BGREWRITEAOF"),
        Operation::EndlessScript => {
            let mut client = Client::try_connect(address)?;
            client.send("EVAL \"while true do end\" 0");
            sleep(ENDLESS_SCRIPT_DURATION);
            call("SCRIPT KILL")
        }
        Operation::FullSync => {
            let replica = &mut group.servers[NON_MEMBER_INDEX];
            replica.kill();
            erase_data_files(replica.dir());
            replica.respawn();
            Ok(())
        }
    }
}
