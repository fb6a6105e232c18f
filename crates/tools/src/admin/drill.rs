//! `kvsentinel drill`: measures a failover with a writing client, and reports whether it passed.

use std::time::Duration;

use kvd_config::Endpoint;
use serde_json::json;
use tokio::time::timeout;

use super::canary::{Canary, WriteStats};
use super::failover::{FailoverRequest, request_failover};
use super::report::{Health, Report};
use super::survey::SentinelClient;
use super::{EXIT_FAILURE, GroupOptions, Output, text};
use crate::connect::{parse_endpoint, parse_seconds};
use crate::{Error, listen_for_shutdown_signal, print_line};

/// How long to wait, after the drill, for a master on which to count the writes.
const FINAL_MASTER_TIMEOUT: Duration = Duration::from_secs(10);

pub(super) const HELP: &str = "\
The drill writes to the key kvsentinel:drill:ID in database 0, and deletes it afterwards, so it also
needs the servers' password. Your clients see the failover too.

Examples:
  kvsentinel drill orders --switch-back --max-outage 500
  kvsentinel drill orders --observe      # then kill, freeze or disconnect the master

Exit codes: 0 passed, 1 failed, 2 not started because the group is not ready, 3 no sentinel replies.";

/// Why a drill did not start.
#[derive(Debug, thiserror::Error)]
pub enum DrillPreconditionError {
    #[error("{group} is not healthy: {problems}")]
    Unhealthy { group: String, problems: String },
    #[error("{target} (--to) is not a connected replica of {group}")]
    InvalidTarget { target: Endpoint, group: String },
    #[error("only kvsentinel supports a lossless switchover; use --observe without --switch-back")]
    SwitchoverUnsupported,
    #[error("the shard of {0} has no slots, or no replica")]
    IncompleteShard(Endpoint),
    #[error("the canary cannot write: {0}")]
    CanaryWrite(Box<Error>),
}

/// Why a drill that started failed.
#[derive(Debug, thiserror::Error)]
pub enum DrillError {
    #[error("the drill was interrupted")]
    Interrupted,
    #[error("no write was acknowledged within {0:?} (--wait)")]
    WriteTimeout(Duration),
    #[error("no new master acknowledged a write within {0:?} (--wait)")]
    NewMasterTimeout(Duration),
    #[error("the canary has stopped")]
    CanaryStopped,
    #[error("the group did not recover within {timeout:?} (--wait): {problems}")]
    RecoveryTimeout { timeout: Duration, problems: String },
    #[error("cannot count the writes, so the canary's key remains until it expires in a day: {0}")]
    WriteCount(Box<Error>),
    #[error("{0} acknowledged writes were lost")]
    WritesLost(usize),
    #[error("the outage of {outage_ms} ms exceeds --max-outage {max_outage_ms}")]
    OutageExceeded { outage_ms: u64, max_outage_ms: u64 },
}

#[derive(clap::Args)]
pub(crate) struct DrillOptions {
    /// Do not start a failover; measure the one that follows a fault that you inject
    #[arg(long)]
    observe: bool,
    /// The replica to promote [default: the best candidate]
    #[arg(long, value_name = "HOST:PORT", value_parser = parse_endpoint, conflicts_with = "observe")]
    pub to: Option<Endpoint>,
    /// When the group is healthy again, switch back to the original master
    #[arg(long)]
    switch_back: bool,
    /// Fail if writes stop for longer than this
    #[arg(long, value_name = "MILLISECONDS")]
    max_outage: Option<u64>,
    /// How long to wait at each step [default: 60, or 600 with --observe]
    #[arg(long, value_name = "SECONDS", value_parser = parse_seconds)]
    wait: Option<Duration>,
}

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    drill: DrillOptions,
    #[command(flatten)]
    pub(super) target: GroupOptions,
}

/// The group or shard that a drill fails over.
pub(crate) trait DrillTarget {
    /// Switches over to `target`, or else to the best candidate.
    async fn switch_over(&mut self, target: Option<&Endpoint>, timeout: Duration) -> Result<(), Error>;

    async fn wait_until_healthy(&mut self, timeout: Duration) -> Result<(), Error>;

    async fn wait_for_master(&self, timeout: Duration) -> Result<Endpoint, Error>;
}

struct GroupTarget {
    sentinels: SentinelClient,
    /// The last report in which the group was healthy.
    report: Report,
    output: Output,
}

impl DrillTarget for GroupTarget {
    async fn switch_over(&mut self, target: Option<&Endpoint>, timeout: Duration) -> Result<(), Error> {
        let request = FailoverRequest { target, is_forced: false, ignores_drift: false, timeout };
        request_failover(&self.sentinels, &self.report, &request, self.output).await.map(drop)
    }

    async fn wait_until_healthy(&mut self, timeout: Duration) -> Result<(), Error> {
        self.output.print_text("Waiting until the group is healthy again.");
        let is_healthy = |report: &Report| report.health == Health::Healthy;
        let report = self.sentinels.poll_report_until(&self.report.name, timeout, is_healthy).await?;
        match is_healthy(&report) {
            true => Ok(self.report = report),
            false => Err(DrillError::RecoveryTimeout { timeout, problems: report.format_problems() }.into()),
        }
    }

    async fn wait_for_master(&self, timeout: Duration) -> Result<Endpoint, Error> {
        let report = self
            .sentinels
            .poll_report_until(&self.report.name, timeout, |report| report.master.is_some())
            .await?;
        match report.master {
            Some(_) => Ok(report.reported_master().address.clone()),
            None => Err(report.to_no_master_error()),
        }
    }
}

struct Drill<'a, T> {
    target: T,
    options: &'a DrillOptions,
    canary: Canary,
    step_timeout: Duration,
    output: Output,
    new_master: Option<Endpoint>,
    has_switched_back: bool,
}

pub(super) async fn run(sentinels: &SentinelClient, options: &Options, output: Output) -> Result<u8, Error> {
    let report = sentinels.fetch_report(options.target.group.as_deref()).await?;
    check_preconditions(&report, &options.drill, output)?;
    let name = &report.name;
    let initial_master = &report.reported_master().address;
    let sentinels = sentinels.with_discovered(&report);
    let shutdown_signal = listen_for_shutdown_signal()?;
    let canary = Canary::start_in_group(&sentinels, name, initial_master).await;
    let canary = canary.map_err(|error| DrillPreconditionError::CanaryWrite(Box::new(error)))?;
    output.print_text(format_args!(
        "{name} is healthy and {}. Writing to {} on {initial_master}.",
        report.protection, canary.key
    ));
    let subject = json!({ "group": name, "protection": report.protection });
    let target = GroupTarget { sentinels, report, output };
    Ok(run_drill(target, canary, &options.drill, shutdown_signal, subject, output).await)
}

/// Runs the drill, prints its result with the JSON keys of `subject`, and returns the exit code.
pub(crate) async fn run_drill(
    target: impl DrillTarget,
    canary: Canary,
    options: &DrillOptions,
    shutdown_signal: impl Future<Output = ()>,
    subject: serde_json::Value,
    output: Output,
) -> u8 {
    let step_timeout = options.wait.unwrap_or(Duration::from_secs(if options.observe { 600 } else { 60 }));
    let mut drill =
        Drill { target, options, canary, step_timeout, output, new_master: None, has_switched_back: false };
    let result = tokio::select! {
        result = drill.run_steps() => result,
        () = shutdown_signal => Err(DrillError::Interrupted.into()),
    };
    drill.canary.stop().await;
    let mut failures = Vec::from_iter(result.err());
    let stats = drill.collect_stats().await;
    let stats = stats.map_err(|error| failures.push(DrillError::WriteCount(Box::new(error)).into()));
    if let Ok(ref stats @ WriteStats { lost_count, outage_ms, .. }) = stats {
        output.print_text(format_args!("Writes: {stats}."));
        output.print_text(format_args!("Outage: {outage_ms} ms."));
        if lost_count > 0 {
            failures.push(DrillError::WritesLost(lost_count).into());
        }
        if let Some(max_outage_ms) = options.max_outage
            && outage_ms > max_outage_ms
        {
            failures.push(DrillError::OutageExceeded { outage_ms, max_outage_ms }.into());
        }
    }
    let failures = Vec::from_iter(failures.iter().map(Error::to_string));
    match failures.is_empty() {
        true => output.print_text("PASSED"),
        false => output.print_text(format_args!("FAILED: {}", failures.join("; "))),
    }
    let mut result = json!({
        "passed": failures.is_empty(), "failures": failures, "old_master": drill.canary.initial_master.to_string(),
        "new_master": drill.new_master.map(|master| master.to_string()),
        "switched_back": drill.has_switched_back, "writes": stats.ok(),
    });
    subject.as_object().into_iter().flatten().for_each(|(name, value)| result[name] = value.clone());
    output.print_json(result);
    if failures.is_empty() { 0 } else { EXIT_FAILURE }
}

fn check_preconditions(
    report: &Report,
    options: &DrillOptions,
    output: Output,
) -> Result<(), DrillPreconditionError> {
    let is_candidate = |target: &Endpoint| {
        report.replicas().iter().any(|server| server.address == *target && server.is_linked)
    };
    let group = report.name.clone();
    if report.health != Health::Healthy {
        if !output.is_json {
            text::format_findings(&report.findings).for_each(print_line);
        }
        Err(DrillPreconditionError::Unhealthy { group, problems: report.format_problems() })
    } else if let Some(target) = options.to.clone().filter(|target| !is_candidate(target)) {
        Err(DrillPreconditionError::InvalidTarget { target, group })
    } else if (options.switch_back || !options.observe)
        && !report.views().any(|(sentinel, _)| sentinel.is_kvsentinel)
    {
        Err(DrillPreconditionError::SwitchoverUnsupported)
    } else {
        Ok(())
    }
}

impl<T: DrillTarget> Drill<'_, T> {
    async fn run_steps(&mut self) -> Result<(), Error> {
        let initial_master = &self.canary.initial_master.clone();
        let output = self.output;
        self.wait_for_steady_writes().await?;
        if self.options.observe {
            // With --json this goes to stderr, so that a script knows when to inject the fault.
            let message = format!(
                "Ready: cause the fault now. Waiting up to {:?} for a new master.",
                self.step_timeout
            );
            output.print_progress(message);
        } else {
            self.target.switch_over(self.options.to.as_ref(), self.step_timeout).await?;
        }
        let new_master = self.wait_for_writes_on_new_master(initial_master).await?;
        self.new_master = Some(new_master.clone());
        if self.options.observe && !self.options.switch_back {
            return Ok(());
        }
        self.target.wait_until_healthy(self.step_timeout).await?;
        if self.options.switch_back {
            self.target.switch_over(Some(initial_master), self.step_timeout).await?;
            self.has_switched_back = true;
            self.wait_for_writes_on_new_master(&new_master).await?;
            self.target.wait_until_healthy(self.step_timeout).await?;
        }
        Ok(())
    }

    async fn wait_for_steady_writes(&self) -> Result<(), DrillError> {
        let result = timeout(self.step_timeout, self.canary.wait_for_steady_writes()).await;
        result.map_err(|_| DrillError::WriteTimeout(self.step_timeout))
    }

    /// Waits until a server other than `old_master` steadily acknowledges the canary's writes, and returns
    /// it.
    async fn wait_for_writes_on_new_master(&self, old_master: &Endpoint) -> Result<Endpoint, Error> {
        let result = timeout(self.step_timeout, self.canary.wait_for_new_master(old_master)).await;
        let ack = result.map_err(|_| DrillError::NewMasterTimeout(self.step_timeout))?;
        let master = ack.ok_or(DrillError::CanaryStopped)?.server;
        self.output.print_text(format_args!("{master} acknowledges writes."));
        self.wait_for_steady_writes().await?;
        Ok(master)
    }

    async fn collect_stats(&self) -> Result<WriteStats, Error> {
        self.canary.collect_stats(&self.target.wait_for_master(FINAL_MASTER_TIMEOUT).await?).await
    }
}
