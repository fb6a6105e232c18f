//! `kvsentinel demo`: a real failover on loopback, from start to clean-up.

pub(crate) mod group;
pub(crate) mod timeline;

use std::io;
use std::path::PathBuf;
use std::process::ExitStatus;
use std::time::{Duration, Instant};

use kvd_config::Endpoint;
use kvd_failover::ProtectionState;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use self::group::{GROUP_NAME, Group, PORTS};
use crate::admin::canary::Canary;
use crate::admin::report::{Health, Report};
use crate::admin::survey::SentinelClient;
use crate::admin::text;
use crate::connect::Connector;
use crate::{Error, block_on, listen_for_shutdown_signal, print_line};

pub(crate) const STEP_TIMEOUT: Duration = Duration::from_secs(30);

/// Why the demo ended early.
#[derive(Debug, thiserror::Error)]
pub enum DemoError {
    #[error("the demo was interrupted")]
    Interrupted,
    #[error("timed out after {STEP_TIMEOUT:?} waiting until {condition}")]
    Timeout { condition: &'static str },
    #[error("{address} exited ({status}):\n{log}")]
    NodeExited { address: Endpoint, status: ExitStatus, log: String },
    #[error(
        "{} is missing: kvd must be in the same directory as kvsentinel; `cargo build` and `cargo install` build both",
        .0.display()
    )]
    MissingBinary(PathBuf),
    #[error("cannot create a temporary directory: {0}; set TMPDIR to a writable directory")]
    TemporaryDirectory(io::Error),
    #[error("no loopback port in {PORTS:?} is free")]
    NoFreePort,
}

/// The arguments of `kvsentinel demo` and `kvd cluster demo`.
#[derive(Debug, clap::Args)]
pub struct Options {
    /// Keep the processes running afterwards, until Ctrl-C
    #[arg(long)]
    keep_running: bool,
}

/// Runs the demo, and removes its processes and files on every exit path.
pub fn run(options: Options) -> Result<(), Error> {
    block_on(run_and_clean_up(&options, Group::prepare, run_demo, list_next_commands))
}

/// Runs `demo` on the result of `prepare_group`. `list_commands` returns what the user can try afterwards.
pub(crate) async fn run_and_clean_up(
    options: &Options,
    prepare_group: impl FnOnce() -> Result<Group, Error>,
    demo: impl AsyncFnOnce(&mut Group) -> Result<(), Error>,
    list_commands: fn(&Group) -> [String; 2],
) -> Result<(), Error> {
    let mut shutdown_signal = std::pin::pin!(listen_for_shutdown_signal()?);
    let mut group = prepare_group()?;
    tokio::select! {
        () = &mut shutdown_signal => return Err(DemoError::Interrupted.into()),
        result = demo(&mut group) => result?,
    }
    if options.keep_running {
        print_line(format_args!(
            "\nEverything is still up, with its configs and logs in {}. Try:",
            group.directory().display()
        ));
        list_commands(&group).iter().for_each(|command| print_line(format_args!("  {command}")));
        print_line("Ctrl-C stops it and cleans up.");
        shutdown_signal.await;
    }
    drop(group);
    print_line("\nAll processes are stopped and their files removed.");
    Ok(())
}

async fn run_demo(group: &mut Group) -> Result<(), Error> {
    let sentinels =
        SentinelClient { connector: Connector::default(), seed_addresses: group.sentinel_endpoints() };
    let old_master = group.servers[0].endpoint.clone();
    print_line("Starting a master, two replicas and three sentinels:");
    group.servers[0].start("master")?;
    wait_until(group, "the master replies", async || {
        sentinels.connector.connect_to_server(&old_master).await.ok()
    })
    .await?;
    group.servers[1..].iter_mut().try_for_each(|node| node.start("replica"))?;
    group.sentinels.iter_mut().try_for_each(|node| node.start("sentinel"))?;
    wait_until(group, "the group is protected", async || get_report_if_protected(&sentinels).await).await?;
    print_line("The group is protected: a write is acknowledged once all three servers have it.");

    let canary = fail_over_under_load(group, &sentinels, &old_master).await?;

    print_line("\nRestarting the old master, which rejoins as a replica:");
    group.servers[0].start("old master")?;
    let report =
        wait_until(group, "the old master is a replica", async || get_report_if_protected(&sentinels).await)
            .await?;
    print_line(format_args!("\n{}", text::format_nodes(&report)));

    let stats = canary.collect_stats(&report.reported_master().address).await?;
    print_line(format_args!("\nWrites: {stats}."));
    print_line(format_args!(
        "Outage: {} ms. A crash is detected immediately, regardless of down-after-milliseconds.",
        stats.outage_ms
    ));
    Ok(())
}

async fn fail_over_under_load(
    group: &mut Group,
    sentinels: &SentinelClient,
    old_master: &Endpoint,
) -> Result<Canary, Error> {
    print_line("\nWriting through the sentinels, and killing the master:");
    let mut canary = Canary::start_in_group(sentinels, GROUP_NAME, old_master).await?;
    run_with_timeout("writes are acknowledged", canary.wait_for_steady_writes()).await?;

    let mut subscribers = Vec::new();
    for sentinel in &sentinels.seed_addresses {
        let mut session = sentinels.connector.connect_to_sentinel(sentinel).await?;
        timeline::subscribe(&mut session).await?;
        subscribers.push(session);
    }
    let started_at = Instant::now();
    let mut tasks = JoinSet::new();
    group.servers[0].kill();
    timeline::print_event(started_at, format_args!("master {old_master} receives SIGKILL"));
    for session in subscribers {
        tasks.spawn(timeline::print_events(session, started_at));
    }
    if let Some(ack) =
        run_with_timeout("a new master accepts writes", canary.wait_for_new_master(old_master)).await?
    {
        timeline::print_event(started_at, format_args!("master {} acknowledges its first write", ack.server));
    }
    run_with_timeout("writes continue", canary.wait_for_steady_writes()).await?;
    canary.stop().await;
    Ok(canary)
}

async fn get_report_if_protected(sentinels: &SentinelClient) -> Option<Report> {
    let report = sentinels.fetch_report(Some(GROUP_NAME)).await.ok()?;
    let is_protected = report.protection == ProtectionState::Protected && report.member_count == Some(3);
    (report.health == Health::Healthy && is_protected).then_some(report)
}

pub(crate) async fn run_with_timeout<T>(
    condition: &'static str,
    future: impl Future<Output = T>,
) -> Result<T, Error> {
    timeout(STEP_TIMEOUT, future).await.map_err(|_| DemoError::Timeout { condition }.into())
}

/// Polls `probe` until it returns a value. Fails immediately if a node exits.
pub(crate) async fn wait_until<T>(
    group: &mut Group,
    condition: &'static str,
    probe: impl AsyncFn() -> Option<T>,
) -> Result<T, Error> {
    let poll_loop = async {
        loop {
            if let Some(value) = probe().await {
                return Ok(value);
            }
            group.check_running()?;
            sleep(Duration::from_millis(50)).await;
        }
    };
    run_with_timeout(condition, poll_loop).await?
}

fn list_next_commands(group: &Group) -> [String; 2] {
    ["status", "drill"].map(|tool| format!("kvsentinel {tool} --sentinel {}", group.sentinels[0].endpoint))
}
