//! Measures a workload by sampling several servers round-robin.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use kvd_testkit::{Certificates, Server, ServerBuilder};

use crate::generator::Generator;
use crate::requests::Requests;
use crate::socket::Target;
use crate::workloads::{Transport, Workload};
use crate::{Options, WARM_UP_DURATION, load_dataset, read_cpu_time};

const SOCKET_NAME: &str = "bench.sock";

/// The errors with which a peer rejects a command, an option or a setting that it does not have.
const UNSUPPORTED_ERRORS: &[&str] = &[
    "ERR unknown ",
    "ERR syntax error",
    // XADD takes an unknown option for the ID.
    "ERR Invalid stream ID",
    "wrong number of arguments",
    "ERR Unknown option",
    "must be one of the following",
    // A module for the other peer.
    "ERR Error loading",
];

/// One measurement interval of one server.
#[derive(Default)]
pub struct Sample {
    pub cpu_ns: f64,
    pub rate: f64,
    /// The 99th percentile of the batch latency.
    pub p99_us: f64,
    /// The time per command for which kvd holds its engine lock.
    pub engine_ns: f64,
}

impl Sample {
    /// For a peer that lacks a command of the workload.
    const SKIPPED: Self = Self { cpu_ns: f64::NAN, rate: f64::NAN, p99_us: f64::NAN, engine_ns: f64::NAN };

    pub fn new(command_count: usize, cpu: Duration, elapsed: Duration, generator: &mut Generator) -> Self {
        Self {
            cpu_ns: cpu.as_nanos() as f64 / command_count as f64,
            rate: command_count as f64 / elapsed.as_secs_f64(),
            p99_us: generator.take_p99().as_secs_f64() * 1e6,
            engine_ns: 0.0,
        }
    }
}

/// Returns the samples of each of `builders`. `start` starts a server, and sets its CPU affinity.
pub fn measure(
    workload: &Workload,
    builders: Vec<(&str, ServerBuilder)>,
    start: impl Fn(ServerBuilder) -> Result<Server>,
    poll_timeout: Duration,
    options: &Options,
) -> Result<Vec<Vec<Sample>>> {
    let setup = Vec::from_iter(Requests::build_setup(workload));
    let requests = Requests::build_load(workload);
    let certificates = Certificates::generate();
    let mut targets = Vec::new();
    for (name, builder) in builders {
        let builder = builder.args(["--appendonly", "no"]).args(workload.flags);
        let builder =
            if workload.is_cluster { crate::cluster::enable_cluster_mode(name, builder) } else { builder };
        let has_filters = workload.commands.iter().any(|command| command.starts_with("BF."));
        let builder = if has_filters { crate::bloom::add_module(name, builder) } else { builder };
        let server = start(match workload.transport {
            Transport::Tcp => builder,
            Transport::Unix => builder.args(["--unixsocket", SOCKET_NAME]),
            Transport::Tls => builder.tls(&certificates),
        })?;
        if workload.is_cluster {
            crate::cluster::assign_all_slots(&server);
        }
        let address = match workload.transport {
            Transport::Tcp => Target::Tcp(server.address()),
            Transport::Unix => Target::Unix(server.dir().join(SOCKET_NAME)),
            Transport::Tls => Target::Tls(server.address(), certificates.client().clone()),
        };
        let generator = match prepare_generator(address, workload, &setup, &requests, poll_timeout) {
            Err(error)
                if name != "kvd"
                    && UNSUPPORTED_ERRORS.iter().any(|text| format!("{error:#}").contains(text)) =>
            {
                eprintln!("{}: skipping {name}, which replied {error:#}", workload.name);
                None
            }
            result => Some(result.context(name.to_string())?),
        };
        targets.push((name, server, generator));
    }
    sample_round_robin(targets.len(), options, |index| {
        let (name, server, generator) = &mut targets[index];
        let Some(generator) = generator else { return Ok(Sample::SKIPPED) };
        take_sample(server, generator, options.seconds).context(name.to_string())
    })
}

/// Each round starts with a different program.
pub fn sample_round_robin(
    program_count: usize,
    options: &Options,
    mut sample: impl FnMut(usize) -> Result<Sample>,
) -> Result<Vec<Vec<Sample>>> {
    let mut samples = Vec::from_iter((0..program_count).map(|_| Vec::new()));
    for round in 0..usize::from(options.rounds.unwrap_or(7)) {
        for index in (round..round + program_count).map(|position| position % program_count) {
            samples[index].push(sample(index)?);
        }
    }
    Ok(samples)
}

fn prepare_generator<'a>(
    address: Target,
    workload: &Workload,
    setup: &[Requests],
    requests: &'a Requests,
    poll_timeout: Duration,
) -> Result<Generator<'a>> {
    load_dataset(address.clone(), setup)?;
    let mut generator = Generator::new(
        address,
        requests,
        workload.connection_count,
        workload.subscriber_count,
        workload.allows_misses,
    )?;
    if workload.is_resp3 {
        generator.enable_resp3()?;
    }
    if let Some(command) = workload.subscription {
        generator.send_to_subscribers(command)?;
    }
    generator.poll_timeout = poll_timeout;
    generator.run_for(WARM_UP_DURATION)?;
    generator.take_p99();
    Ok(generator)
}

fn take_sample(server: &Server, generator: &mut Generator, duration: Duration) -> Result<Sample> {
    let mut client = server.connect();
    let mut read_engine_seconds =
        || client.get_info_fields("cpu").get("used_engine").map_or(Ok(0.0), |text| text.parse());
    let engine_before = read_engine_seconds()?;
    let cpu_before = read_cpu_time(server)?;
    let start = Instant::now();
    let command_count = generator.run_for(duration)?;
    let sample = Sample::new(command_count, read_cpu_time(server)? - cpu_before, start.elapsed(), generator);
    Ok(Sample { engine_ns: (read_engine_seconds()? - engine_before) * 1e9 / command_count as f64, ..sample })
}
