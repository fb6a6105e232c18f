//! The soak test: a protected group under mixed load and repeated failovers must lose no write and leak no
//! resources.
//!
//! Restarting a process resets its resource usage, so leaks are checked only in the processes that are never
//! killed: the sentinels, a member that is often the master, and a replica that never is.

mod load;
pub mod starvation;
mod usage;

use std::thread::{scope, sleep};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use kvd_testkit::{Client, Server, ServerBuilder, Signal, render_reply, wait_for, wait_until};

use self::load::Load;
use self::usage::ResourceUsage;
use crate::Bench;

/// The time between the end of one failover and the next.
const FAULT_INTERVAL_SECONDS: usize = 8;

const SERVER_LABELS: [&str; 4] =
    ["Member, never killed", "Member, restarted", "Member, restarted", "Replica, never killed"];
const STABLE_MEMBER_INDEX: usize = 0;
const NON_MEMBER_INDEX: usize = 3;

#[derive(Debug, Clone, Copy, PartialEq)]
enum Fault {
    Freeze,
    Crash,
    Switchover,
}

const FAULTS: [Fault; 3] = [Fault::Freeze, Fault::Crash, Fault::Switchover];

struct Group {
    servers: Vec<Server>,
    sentinels: Vec<Server>,
}

impl Group {
    /// Starts a group with the default timeouts.
    fn start(bench: &Bench) -> Self {
        let create_builder =
            || ServerBuilder::server(bench.kvd_path()).args(["--auto-aof-rewrite-min-size", "8mb"]);
        let master = create_builder().start();
        let replicas = ["100", "100", "0"].map(|priority| {
            create_builder().args(["--replica-priority", priority]).replica_of(&master).start()
        });
        let config = format!("sentinel monitor {} 127.0.0.1 {} 2\n", load::GROUP_NAME, master.port());
        let start_sentinel =
            |_| ServerBuilder::new(bench.get_kvsentinel_path()).config("sentinel.conf", &config).start();
        Self {
            servers: [master].into_iter().chain(replicas).collect(),
            sentinels: (0..3).map(start_sentinel).collect(),
        }
    }

    /// The master, if all sentinels report the same one.
    fn find_master(&self) -> Option<usize> {
        let address = load::query_master_address(self.sentinels[0].address())?;
        let reports_same_master =
            |sentinel: &Server| load::query_master_address(sentinel.address()) == Some(address);
        self.servers
            .iter()
            .position(|server| server.address() == address)
            .filter(|_| self.sentinels.iter().all(reports_same_master))
    }

    /// Waits until the group has all its members and replicas, and returns its master.
    fn wait_until_in_sync(&self) -> usize {
        // A server may close its connections when its role changes.
        let reply_contains = |server: &Server, command: &str, substrings: &[&str]| {
            let reply = Client::try_connect(server.address()).and_then(|mut client| client.try_call(command));
            reply.is_ok_and(|reply| {
                substrings.iter().all(|substring| render_reply(&reply).contains(substring))
            })
        };
        let command = format!("SENTINEL MASTER {}", load::GROUP_NAME);
        let expected_fields = ["'protection', 'protected'", "'sync-members', '3'", "'voters', '3'"];
        wait_for("the group has all its members, replicas and voters", || {
            let master = self.find_master()?;
            let link_fields =
                [&format!("master_port:{}", self.servers[master].port()), "master_link_status:up"];
            let is_configured =
                |(index, server)| index == master || reply_contains(server, "INFO replication", &link_fields);
            (self.servers.iter().enumerate().all(is_configured)
                && self.sentinels.iter().all(|sentinel| reply_contains(sentinel, &command, &expected_fields)))
            .then_some(master)
        })
    }

    /// Injects `fault` into the master. Returns the new master as soon as all sentinels report it.
    fn fail_over(&mut self, fault: Fault, old_master: usize) -> usize {
        match fault {
            Fault::Freeze => self.servers[old_master].signal(Signal::SIGSTOP),
            Fault::Crash => self.servers[old_master].kill(),
            Fault::Switchover => {
                let target =
                    &self.servers[if old_master == STABLE_MEMBER_INDEX { 1 } else { STABLE_MEMBER_INDEX }];
                let command = format!("SENTINEL FAILOVER {} {}", load::GROUP_NAME, target.address());
                self.sentinels[0].connect().wait_for_reply(&command, "OK");
            }
        }
        wait_for("the group has a new master", || {
            self.find_master().filter(|&new_master| new_master != old_master)
        })
    }

    fn recover(&mut self, fault: Fault, old_master: usize) {
        match fault {
            Fault::Freeze => self.servers[old_master].signal(Signal::SIGCONT),
            Fault::Crash => self.servers[old_master].restart(),
            Fault::Switchover => {}
        }
    }

    fn processes(&self) -> impl Iterator<Item = (&'static str, &Server)> {
        SERVER_LABELS
            .into_iter()
            .zip(&self.servers)
            .chain(self.sentinels.iter().map(|server| ("Sentinel", server)))
    }
}

#[derive(Default)]
struct SoakResults {
    outages: Vec<(Fault, Duration)>,
    /// The usage of each process, sampled once a second between faults.
    usage: Vec<Vec<ResourceUsage>>,
}

pub fn run(bench: &Bench) -> Result<()> {
    ensure!(
        bench.options.minutes >= 2,
        "--minutes is {}, and the soak test needs at least 2",
        bench.options.minutes
    );
    let mut group = Group::start(bench);
    group.wait_until_in_sync();
    let load = Load::new(group.sentinels.iter().map(Server::address).collect(), &[]);
    let duration = Duration::from_mins(bench.options.minutes.into());
    let results = scope(|scope| {
        let _stop_guard = load.start(scope, group.servers[NON_MEMBER_INDEX].address());
        inject_faults(&mut group, &load, duration)
    })?;

    load.verify_acknowledged_writes(&group.servers[group.wait_until_in_sync()])?;
    // Keys continue to expire for some seconds.
    wait_until("all servers have the same data", || {
        let digests =
            Vec::from_iter(group.servers.iter().map(|server| server.connect().call_text("DEBUG DIGEST")));
        digests.iter().all(|digest| *digest == digests[0])
    });
    ensure!(
        group.sentinels.iter().all(|server| !server.read_log().contains("+data-loss")),
        "a sentinel reports lost data"
    );
    let (command_count, message_count) = load.get_totals();
    ensure!(message_count > 0, "no message reached the subscriber");
    println!(
        "In {} minutes, {command_count} commands and {message_count} messages. No acknowledged write was lost.\n",
        bench.options.minutes
    );
    print_report(&group, &results)
}

fn inject_faults(group: &mut Group, load: &Load, duration: Duration) -> Result<SoakResults> {
    let start = Instant::now();
    let mut results = SoakResults::default();
    let mut schedule = FAULTS.into_iter().cycle().peekable();
    loop {
        for _ in 0..FAULT_INTERVAL_SECONDS {
            sleep(Duration::from_secs(1));
            results.usage.push(
                group.processes().map(|(_, server)| ResourceUsage::measure(server)).collect::<Result<_>>()?,
            );
        }
        if start.elapsed() >= duration {
            return load.wait_for_progress().map(|()| results);
        }
        let old_master = group.wait_until_in_sync();
        let fault = schedule
            .next_if(|&fault| fault != Fault::Crash || old_master != STABLE_MEMBER_INDEX)
            .unwrap_or(Fault::Switchover);
        load.take_max_outage();
        let new_master = group.fail_over(fault, old_master);
        load.wait_for_progress()?;
        load.verify_acknowledged_writes(&group.servers[new_master])?;
        group.recover(fault, old_master);
        group.wait_until_in_sync();
        let outage = load.take_max_outage();
        eprintln!("{:>5} s: {fault:?}, outage {} ms", start.elapsed().as_secs(), outage.as_millis());
        results.outages.push((fault, outage));
    }
}

fn print_report(group: &Group, SoakResults { outages, usage }: &SoakResults) -> Result<()> {
    println!("| Failover | Count | Maximum outage, ms |\n|---|--:|--:|");
    for fault in FAULTS {
        let durations = outages.iter().filter(|outage| outage.0 == fault).map(|outage| outage.1.as_millis());
        println!("| {fault:?} | {} | {} |", durations.clone().count(), durations.max().unwrap_or(0));
    }
    // The data reaches its full size in the first quarter.
    let quarter_len = usage.len() / 4;
    let early_usage = &usage[quarter_len..2 * quarter_len];
    let late_usage = &usage[usage.len() - quarter_len..];
    println!(
        "\n| Process (second quarter, last quarter) | {} |\n|---|--:|--:|--:|--:|",
        usage::HEADINGS.join(" | ")
    );
    let mut growing_metrics = Vec::new();
    for (index, (name, _)) in group.processes().enumerate() {
        let [early_usage, late_usage] = [early_usage, late_usage]
            .map(|samples| ResourceUsage::aggregate(samples.iter().map(|per_process| per_process[index])));
        println!("| {name} |{}", early_usage.format_cells(late_usage));
        let is_checked = !name.ends_with("restarted");
        growing_metrics.extend(
            early_usage
                .find_growing_metrics(late_usage)
                .filter(|_| is_checked)
                .map(|metric| format!("{name}: {metric}")),
        );
    }
    ensure!(
        growing_metrics.is_empty(),
        "resource usage grew between the second and the last quarter: {}",
        growing_metrics.join("; ")
    );
    Ok(())
}
