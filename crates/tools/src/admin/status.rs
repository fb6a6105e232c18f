//! `kvsentinel status` and `kvsentinel master`.

use std::io::{IsTerminal, Write, stdout};
use std::time::{Duration, Instant, SystemTime};

use serde_json::json;
use tokio::time::sleep;

use super::fields::RESPONSE_TIMEOUT_MS;
use super::report::{Health, Report};
use super::survey::SentinelClient;
use super::{Output, POLL_INTERVAL, SentinelOptions, text, to_millis};
use crate::connect::parse_seconds;
use crate::{Error, escape_line, print_line};

const WATCH_PERIOD: Duration = Duration::from_secs(1);
const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";

pub(super) const HELP: &str = "\
It connects only to sentinels, so it needs only their password. Redis and Valkey sentinels also work.

Examples:
  kvsentinel status orders --sentinel 10.0.0.1:26379,10.0.0.2:26379
  kvsentinel status orders --wait 60 --protected

Exit codes: 0 healthy, 1 degraded or writes blocked, 2 no master, 3 no sentinel replies or accepts the
credentials, 64 invalid arguments. With several groups, the worst health sets the exit code.";

#[derive(clap::Args)]
pub struct Options {
    /// Show only this group. Without it, several groups get one row each
    group: Option<String>,
    /// Refresh every second, until Ctrl-C. If the output is not a terminal, print only changes
    #[arg(short, long, conflicts_with = "wait")]
    watch: bool,
    /// Wait up to this long for the group to be healthy, and report once
    #[arg(long, value_name = "SECONDS", value_parser = parse_seconds)]
    wait: Option<Duration>,
    /// Count a group as degraded unless it is protected
    #[arg(long)]
    protected: bool,
    /// Count drift as a warning, as a rolling restart with new settings needs
    #[arg(long)]
    ignore_drift: bool,
    #[command(flatten)]
    pub(super) sentinel_options: SentinelOptions,
}

#[derive(serde::Serialize)]
struct StatusReport {
    health: Health,
    /// Why `groups` is empty.
    error: Option<String>,
    groups: Vec<Report>,
}

impl StatusReport {
    async fn fetch(sentinels: &SentinelClient, options: &Options) -> Result<Self, Error> {
        let build_failure = |health, error: Error| StatusReport {
            health,
            error: Some(error.to_string()),
            groups: Vec::new(),
        };
        let mut groups = match sentinels.run_survey(options.group.as_deref()).await {
            Ok(survey) => survey.build_reports(),
            Err(error @ (Error::NoSentinel(_) | Error::SentinelAuthentication(_))) => {
                return Ok(build_failure(Health::NoSentinel, error));
            }
            Err(error @ (Error::UnknownGroup { .. } | Error::NoGroups)) => {
                return Ok(build_failure(Health::NoMaster, error));
            }
            Err(error) => return Err(error),
        };
        if options.ignore_drift {
            groups.iter_mut().for_each(super::diagnosis::ignore_drift);
        }
        if options.protected {
            groups.iter_mut().for_each(super::diagnosis::require_protection);
        }
        Ok(StatusReport {
            health: groups.iter().map(|group| group.health).max().unwrap_or_default(),
            error: None,
            groups,
        })
    }

    /// Like [`Self::fetch`], but a group is healthy only once its master has replied to a ping since the
    /// call.
    async fn fetch_confirmed(sentinels: &SentinelClient, options: &Options) -> Result<Self, Error> {
        let started_at = Instant::now();
        loop {
            let elapsed_ms = to_millis(started_at.elapsed());
            let status = StatusReport::fetch(sentinels, options).await?;
            let has_replied = |group: &Report| {
                let mut observations = group.reported_master().observations.0.iter();
                observations.any(|(_, master)| master.get_number("last-ok-ping-reply") <= Some(elapsed_ms))
            };
            // After the timeout, the findings report an unresponsive master.
            if status.health != Health::Healthy
                || status.groups.iter().all(has_replied)
                || elapsed_ms > RESPONSE_TIMEOUT_MS
            {
                return Ok(status);
            }
            sleep(2 * POLL_INTERVAL).await;
        }
    }

    fn format_text(&self) -> String {
        self.error.as_ref().map_or_else(|| text::format_reports(&self.groups), escape_line)
    }

    /// The fields whose change `--watch` prints. Lags and durations are excluded, because they change
    /// constantly.
    fn compute_fingerprint(&self) -> serde_json::Value {
        let summarize_group = |group: &Report| {
            let findings = Vec::from_iter(group.findings.iter().map(|finding| (finding.code, &finding.node)));
            json!([
                group.name,
                group.master,
                group.write_blocker,
                group.protection,
                group.member_count,
                group.servers.len(),
                findings
            ])
        };
        json!([self.error, Vec::from_iter(self.groups.iter().map(summarize_group))])
    }
}

pub(super) async fn run(sentinels: &SentinelClient, options: &Options, output: Output) -> Result<u8, Error> {
    if options.watch {
        return watch(sentinels.clone(), options, output).await;
    }
    let started_at = Instant::now();
    let mut status = StatusReport::fetch_confirmed(sentinels, options).await?;
    while status.health != Health::Healthy
        && options.wait.is_some_and(|timeout| started_at.elapsed() < timeout)
    {
        sleep(2 * POLL_INTERVAL).await;
        status = StatusReport::fetch_confirmed(sentinels, options).await?;
    }
    output.print_json(&status);
    match status.error {
        Some(_) => eprintln!("kvsentinel: {}", status.format_text()),
        None if !output.is_json => print_line(status.format_text()),
        None => {}
    }
    Ok(status.health as u8)
}

async fn watch(seed_sentinels: SentinelClient, options: &Options, output: Output) -> Result<u8, Error> {
    let is_terminal = stdout().is_terminal() && !output.is_json;
    let mut sentinels = seed_sentinels.clone();
    let mut last_fingerprint = None;
    loop {
        let status = StatusReport::fetch(&sentinels, options).await?;
        if let Some(group) = status.groups.first() {
            sentinels = seed_sentinels.with_discovered(group);
        }
        if last_fingerprint.replace(status.compute_fingerprint()) != last_fingerprint || is_terminal {
            let now = humantime::format_rfc3339_seconds(SystemTime::now());
            let text = match output.is_json {
                true => super::to_versioned_json(&status),
                false => format!(
                    "{}{now}\n{}\n",
                    if is_terminal { CLEAR_SCREEN } else { "" },
                    status.format_text()
                ),
            };
            if writeln!(stdout(), "{text}").is_err() {
                return Ok(status.health as u8);
            }
        }
        sleep(WATCH_PERIOD).await;
    }
}

pub(super) async fn print_master(
    sentinels: &SentinelClient,
    group: Option<&str>,
    output: Output,
) -> Result<u8, Error> {
    let report = sentinels.fetch_report(group).await?;
    let Some(master) = &report.master else { return Err(report.to_no_master_error()) };
    let address = &report.reported_master().address;
    output.print_text(master);
    output.print_json(json!({
        "group": report.name, "master": master, "host": address.host, "port": address.port, "epoch": report.epoch,
    }));
    Ok(0)
}
