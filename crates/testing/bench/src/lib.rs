//! Benchmarks kvd against Redis and Valkey, and prints Markdown tables. Linux only.
//!
//! The servers share one core and are sampled round-robin. The load generator has another core.

mod affinity;
mod bloom;
mod client_outages;
mod cluster;
mod generator;
mod memory;
mod migration;
mod monitoring_cpu;
mod overhead;
mod read_lease;
mod rejoin;
mod replicated;
mod replies;
mod report;
mod requests;
mod sampling;
mod scenarios;
mod soak;
mod socket;
mod threads;
mod workloads;

use std::borrow::Borrow;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::Parser;
use kvd_testkit::{Peer, Server, ServerBuilder};
use nix::time::clock_getcpuclockid;
use nix::unistd::Pid;

use affinity::CpuAffinity;
use generator::Generator;
use requests::Requests;
use socket::Target;
use workloads::{SCENARIOS, WORKLOADS, Workload};

const CONNECTION_COUNT: usize = 48;
const WARM_UP_DURATION: Duration = Duration::from_millis(50);

/// A measurement that prints its own table.
struct Suite {
    name: &'static str,
    description: &'static str,
    is_in_all: bool,
    run: fn(&Bench) -> Result<()>,
}

#[rustfmt::skip]
const SUITES: &[Suite] = &[
    Suite { name: "overhead", description: "kvd's CPU time relative to that of a server that only replies", is_in_all: true, run: overhead::run },
    Suite { name: "threads", description: "kvd with one I/O thread and with two", is_in_all: true, run: threads::run },
    Suite { name: "read-lease", description: "read latency on a protected master, for three lengths of the lease", is_in_all: true, run: read_lease::run },
    Suite { name: "watch", description: "a sentinel's CPU with 100 groups", is_in_all: true, run: monitoring_cpu::run },
    Suite { name: "memory-keys", description: "resident bytes per key", is_in_all: true, run: memory::sizes::measure_keys },
    Suite { name: "memory-objects", description: "resident bytes per hash, when hashes have the same field names", is_in_all: true, run: memory::sizes::measure_objects },
    Suite { name: "memory-cluster", description: "resident bytes per key, on a cluster node with all slots", is_in_all: true, run: memory::sizes::measure_cluster_keys },
    Suite { name: "memory-collections", description: "resident bytes per element", is_in_all: true, run: memory::sizes::measure_collections },
    Suite { name: "memory-bloom", description: "resident bytes per item of a Bloom filter, and its false-positive rate", is_in_all: true, run: memory::sizes::measure_bloom_filters },
    Suite { name: "churn", description: "resident memory after deletions, and while values change their size", is_in_all: true, run: memory::churn::run },
    Suite { name: "stalls", description: "maximum latency during growth, mass expiry and FLUSHALL ASYNC", is_in_all: true, run: memory::stalls::run },
    Suite { name: "client-outages", description: "the outages of redis-py, ioredis and node-redis; needs root", is_in_all: false, run: client_outages::run },
    Suite { name: "rejoin", description: "the time until a deposed master with 1 GB is a member again, under load", is_in_all: false, run: rejoin::run },
    Suite { name: "migration", description: "an atomic migration of half of the slots of a million keys, and the longest write meanwhile", is_in_all: false, run: migration::run },
    Suite { name: "soak", description: "a protected group under load and repeated failovers", is_in_all: false, run: soak::run },
    Suite { name: "starvation", description: "failovers with default timeouts under CPU starvation, stalls, scripts and snapshots", is_in_all: false, run: soak::starvation::run },
];

/// Runs kvd, Redis and Valkey side by side. KVD_REDIS_PREFIX and KVD_VALKEY_PREFIX locate the peers.
#[derive(Clone, Parser)]
#[command(bin_name = "cargo bench --")]
struct Options {
    /// Prefixes of the names of workloads and scenarios, or `all`
    #[arg(default_value = "basic")]
    workloads: Vec<String>,
    /// The kvd to measure [default: the one built from this checkout]
    #[arg(long, value_name = "PATH")]
    kvd: Option<PathBuf>,
    /// The kvsentinel of the soak test and of the starvation test [default: the one in kvd's directory]
    #[arg(long, value_name = "PATH")]
    kvsentinel: Option<PathBuf>,
    /// Duration of one sample
    #[arg(long, default_value = "0.15", value_parser = parse_seconds)]
    seconds: Duration,
    /// Samples for each server; the table has the medians [default: 7, 3 for scenarios, and 5 for client-outages]
    #[arg(long, value_parser = clap::value_parser!(u16).range(1..))]
    rounds: Option<u16>,
    /// Multiply the size of the scenarios' data
    #[arg(long, default_value_t = 1.0)]
    scale: f64,
    /// Duration of the soak test and of the starvation test
    #[arg(long, default_value_t = 30, value_parser = clap::value_parser!(u16).range(1..))]
    minutes: u16,
    /// Processes that compete for the two cores in the starvation test
    #[arg(long, default_value_t = 16, value_name = "COUNT")]
    busy_processes: usize,
    /// Measure kvd alone, as for profiling
    #[arg(long)]
    no_peers: bool,
    /// In scenarios, skip the runs with the AOF enabled
    #[arg(long)]
    no_log: bool,
    /// Write a chart of the workloads' ratios, as SVG
    #[arg(long, value_name = "PATH")]
    chart: Option<PathBuf>,
    /// Show the workloads and their commands, and run nothing
    #[arg(long)]
    list: bool,
    /// Cargo passes this
    #[arg(long = "bench", hide = true)]
    _from_cargo: bool,
}

fn parse_seconds(text: &str) -> Result<Duration> {
    let duration = Duration::try_from_secs_f64(text.parse()?)?;
    ensure!(!duration.is_zero(), "the duration must be greater than 0");
    Ok(duration)
}

struct Bench {
    options: Options,
    /// kvd comes first.
    programs: Vec<(&'static str, PathBuf)>,
    affinity: CpuAffinity,
}

pub fn main(built_kvd: &Path) -> Result<()> {
    let options = Options::parse();
    let workloads = WORKLOADS.iter().chain(SCENARIOS.iter().map(|scenario| &scenario.workload));
    let names = workloads.map(|workload| workload.name).chain(SUITES.iter().map(|suite| suite.name));
    for prefix in options.workloads.iter().filter(|prefix| *prefix != "all") {
        ensure!(
            names.clone().any(|name| name.starts_with(prefix)),
            "no name begins with '{prefix}'; see `--list all`"
        );
    }
    let is_selected = |name: &str, is_in_all: bool| {
        options.workloads.iter().any(|prefix| name.starts_with(prefix) || (prefix == "all" && is_in_all))
    };
    let workloads = Vec::from_iter(WORKLOADS.iter().filter(|workload| is_selected(workload.name, true)));
    let scenarios =
        Vec::from_iter(SCENARIOS.iter().filter(|scenario| is_selected(scenario.workload.name, true)));
    let suites = Vec::from_iter(
        SUITES.iter().filter(|suite| is_selected(suite.name, suite.is_in_all || options.list)),
    );
    if options.list {
        workloads.iter().for_each(|workload| println!("{workload}"));
        scenarios.iter().for_each(|scenario| println!("{}", scenario.workload));
        suites.iter().for_each(|suite| println!("{}: {}", suite.name, suite.description));
        return Ok(());
    }
    let bench = Bench::new(options, built_kvd)?;
    if !workloads.is_empty() {
        bench.run(&workloads)?;
    }
    if !scenarios.is_empty() {
        scenarios::run(&scenarios, &bench)?;
    }
    suites.iter().try_for_each(|suite| {
        println!();
        bench.affinity.use_both_cores().and_then(|()| (suite.run)(&bench))
    })
}

impl Bench {
    fn new(options: Options, built_kvd: &Path) -> Result<Self> {
        let kvd = options.kvd.clone().unwrap_or(built_kvd.into());
        ensure!(kvd.is_file(), "{} is missing", kvd.display());
        let mut programs = vec![("kvd", kvd)];
        for peer in Peer::ALL.into_iter().filter(|_| !options.no_peers) {
            programs.push((peer.name(), peer.find_tool("server")?));
        }
        Ok(Self { options, programs, affinity: CpuAffinity::find()? })
    }

    fn kvd_path(&self) -> &Path {
        &self.programs[0].1
    }

    fn get_kvsentinel_path(&self) -> PathBuf {
        self.options.kvsentinel.clone().unwrap_or_else(|| self.kvd_path().with_file_name("kvsentinel"))
    }

    fn run(&self, workloads: &[&Workload]) -> Result<()> {
        println!("{}", report::format_heading(self.programs.iter().map(|(name, _)| *name)));
        let mut ratios = report::Ratios::default();
        let mut failure_count = 0;
        for workload in workloads {
            if let Some(variable) = workload.module_variable.filter(|_| workload.find_module_path().is_none())
            {
                println!("| {} | skipped: set {variable} to the module's file |", workload.name);
                continue;
            }
            match self
                .measure(workload)
                .map(|samples| report::format_row(&samples, workload.replicated_peer_commands.is_some()))
            {
                Ok((cells, ratio)) => {
                    println!("| {} |{cells}", workload.name);
                    ratio.into_iter().for_each(|ratio| ratios.add(workload.name, ratio));
                }
                Err(error) => {
                    failure_count += 1;
                    println!("| {} | failed: {error:#} |", workload.name);
                }
            }
        }
        println!("\n{}\n{}\n", report::LEGEND, ratios.format_summary().unwrap_or_default());
        if let Some(path) = &self.options.chart {
            std::fs::write(path, ratios.render_chart())
                .with_context(|| format!("writing {}", path.display()))?;
        }
        ensure!(failure_count == 0, "{failure_count} of the workloads failed");
        Ok(())
    }

    fn measure(&self, workload: &Workload) -> Result<Vec<Vec<sampling::Sample>>> {
        if let Some(peer_commands) = workload.replicated_peer_commands {
            self.affinity.use_both_cores()?;
            return replicated::measure(workload, peer_commands, self);
        }
        let builders =
            self.programs.iter().map(|(name, program)| (*name, ServerBuilder::server(program))).collect();
        sampling::measure(
            workload,
            builders,
            |builder| self.affinity.start_server(builder),
            Duration::ZERO,
            &self.options,
        )
    }
}

/// Sends `setup` over one connection, which keeps the commands in order.
fn load_dataset(target: impl Into<Target>, setup: impl IntoIterator<Item: Borrow<Requests>>) -> Result<()> {
    let target = target.into();
    for requests in setup {
        Generator::new(target.clone(), requests.borrow(), 1, 0, false)?
            .run_once()
            .context("loading the data")?;
    }
    Ok(())
}

/// User and system time of all the process's threads.
fn read_cpu_time(server: &Server) -> Result<Duration> {
    Ok(clock_getcpuclockid(Pid::from_raw(server.pid().cast_signed()))?.now()?.into())
}

fn compute_median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    (values[(values.len() - 1) / 2] + values[values.len() / 2]) / 2.0
}
