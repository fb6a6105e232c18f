//! `kvsentinel history`: merges the sentinels' failover histories.

use std::time::{Duration, UNIX_EPOCH};

use kvd_failover::{FailoverCause, FailoverOutcome};
use kvd_resp::Value;
use serde::Serialize;
use serde_json::json;

use super::fields::{ReplyCode, ReplyFields};
use super::format::format_duration;
use super::report::{Report, Sentinel};
use super::survey::SentinelClient;
use super::text::{format_optional, format_table};
use super::{GroupOptions, Output};
use crate::{Error, NodeError, escape_line, join_with_commas, print_line};

/// The maximum gap between two sentinels' entries for one failover, from clock skew and message delay.
const MAX_SKEW_MS: u64 = 5000;
/// The last Unix time in milliseconds that has a four-digit year.
const MAX_TIMESTAMP_MS: u64 = 253_402_300_799_999;

/// Why no sentinel returned a history.
#[derive(Debug, thiserror::Error)]
pub enum HistoryError {
    #[error("only kvsentinel supports SENTINEL HISTORY")]
    Unsupported,
    #[error("SENTINEL HISTORY failed on every sentinel: {0}")]
    Query(NodeError),
}

#[derive(clap::Args)]
pub struct Options {
    /// Show the steps of every failover, not only of the last
    #[arg(long)]
    steps: bool,
    #[command(flatten)]
    pub(super) target: GroupOptions,
}

/// An event during a failover.
#[derive(Clone, Serialize)]
pub(super) struct Step {
    pub at_ms: u64,
    pub event: String,
    pub detail: String,
}

/// One failover or attempt, as one sentinel recorded it.
#[derive(Clone, Default, Serialize)]
pub(super) struct HistoryEntry {
    time: String,
    pub at_ms: u64,
    pub cause: ReplyCode<FailoverCause>,
    pub old_master: Option<String>,
    pub new_master: Option<String>,
    pub outcome: ReplyCode<FailoverOutcome>,
    /// From the first step to the switch.
    duration_ms: Option<u64>,
    /// How long the master had been failing before the first step.
    detection_ms: u64,
    epoch: u64,
    /// The sentinel that reported this entry.
    #[serde(rename = "told_by")]
    reported_by: String,
    pub steps: Vec<Step>,
}

impl HistoryEntry {
    /// Parses a reply to `SENTINEL HISTORY`.
    pub fn parse_history(reply: &Value, sentinel: &Sentinel) -> Vec<Self> {
        let parse_step = |step: &Value| {
            let [timestamp, event, detail] = step.as_list()? else { return None };
            let event = event.as_str()?.into();
            let detail = detail.as_str()?.into();
            Some(Step {
                at_ms: timestamp.as_str()?.parse::<u64>().ok()?.min(MAX_TIMESTAMP_MS),
                event,
                detail,
            })
        };
        let parse_entry = |entry: &Value| {
            let fields = ReplyFields::from_reply(entry);
            let steps = Vec::from_iter(entry.get_field("steps")?.as_list()?.iter().filter_map(parse_step));
            let at_ms = steps.first()?.at_ms;
            // A new process on the master's address is promoted with no `+switch-master`.
            let find_step = |event| steps.iter().find(|step| step.event == event);
            let switch_step = find_step("+switch-master").or_else(|| find_step("+promoted-slave"));
            Some(HistoryEntry {
                time: humantime::format_rfc3339_millis(UNIX_EPOCH + Duration::from_millis(at_ms)).to_string(),
                at_ms,
                cause: ReplyCode::parse(fields.get_text("cause")),
                old_master: fields.get("old-master").map(Into::into),
                new_master: fields.get("new-master").map(Into::into),
                outcome: ReplyCode::parse(fields.get_text("outcome")),
                duration_ms: switch_step.map(|step| step.at_ms.saturating_sub(at_ms)),
                detection_ms: fields.get_number("detection-ms").unwrap_or(0),
                epoch: fields.get_number("epoch").unwrap_or(0),
                reported_by: sentinel.address.to_string(),
                steps,
            })
        };
        reply.as_list().unwrap_or_default().iter().filter_map(parse_entry).collect()
    }

    pub fn find_step(&self, event: &str) -> Option<&Step> {
        self.steps.iter().find(|step| step.event == event)
    }

    pub fn format_timeline(&self) -> impl Iterator<Item = String> {
        // These only repeat the step before them.
        let steps = self.steps.iter().filter(|step| !step.event.starts_with("+failover-state-"));
        steps.map(|Step { at_ms, event, detail }| {
            format!("{:>7} ms  {event} {detail}", at_ms.saturating_sub(self.at_ms)).trim_end().into()
        })
    }

    fn was_started_elsewhere(&self) -> bool {
        self.cause == FailoverCause::BegunElsewhere
    }

    fn overlaps(&self, other: &HistoryEntry) -> bool {
        let get_end_ms =
            |failover: &HistoryEntry| failover.steps.last().map_or(failover.at_ms, |step| step.at_ms);
        self.at_ms.saturating_sub(get_end_ms(other)).max(other.at_ms.saturating_sub(get_end_ms(self)))
            <= MAX_SKEW_MS
    }

    /// Whether this entry may describe the same failover as the more detailed `primary`.
    fn is_duplicate_of(&self, primary: &HistoryEntry) -> bool {
        let is_match = match &self.new_master {
            // A sentinel that was down can learn of a switch at any later time.
            Some(_) => {
                self.new_master == primary.new_master
                    && (self.was_started_elsewhere() || self.overlaps(primary))
            }
            None => {
                self.cause == FailoverCause::MasterDown
                    && self.cause == primary.cause
                    && self.overlaps(primary)
            }
        };
        is_match && self.old_master == primary.old_master
    }
}

/// Keeps the most detailed entry of each failover, which is the leader's. Returns the oldest first.
fn merge_histories(mut entries: Vec<HistoryEntry>) -> Vec<HistoryEntry> {
    entries.sort_by_key(|entry| {
        let is_leader = entry.find_step("+selected-slave").is_some();
        std::cmp::Reverse((
            entry.new_master.is_some(),
            is_leader,
            !entry.was_started_elsewhere(),
            entry.steps.len(),
        ))
    });
    let mut merged: Vec<(HistoryEntry, Vec<String>)> = Vec::new();
    for entry in entries {
        // A vote, in any epoch, in a failover that another entry describes in more detail.
        let is_vote_only = entry.was_started_elsewhere() && entry.new_master.is_none();
        if is_vote_only && merged.iter().any(|(primary, _)| entry.overlaps(primary)) {
            continue;
        }
        let candidates = merged.iter_mut().filter(|(primary, reporters)| {
            !reporters.contains(&entry.reported_by) && entry.is_duplicate_of(primary)
        });
        match candidates.min_by_key(|(primary, _)| entry.at_ms.abs_diff(primary.at_ms)) {
            Some((_, reporters)) => reporters.push(entry.reported_by),
            None => merged.push((entry.clone(), vec![entry.reported_by])),
        }
    }
    merged.sort_by_key(|(failover, _)| failover.at_ms);
    merged.into_iter().map(|(failover, _)| failover).collect()
}

async fn fetch_history(sentinels: &SentinelClient, report: &Report) -> Result<Vec<HistoryEntry>, Error> {
    let kvsentinels = Vec::from_iter(report.sentinels.iter().filter(|sentinel| sentinel.is_kvsentinel));
    let addresses =
        Vec::from_iter(kvsentinels.iter().filter_map(|sentinel| sentinel.connected_address.clone()));
    let replies = sentinels.call_all(&addresses, &["SENTINEL", "HISTORY", &report.name]).await;
    if replies.iter().all(Result::is_err) {
        let first_error = replies.into_iter().find_map(Result::err);
        return Err(first_error.map_or(HistoryError::Unsupported, HistoryError::Query).into());
    }
    let entries = replies
        .iter()
        .zip(kvsentinels)
        .filter_map(|(reply, sentinel)| Some(HistoryEntry::parse_history(reply.as_ref().ok()?, sentinel)));
    Ok(merge_histories(entries.flatten().collect()))
}

pub(super) async fn run(sentinels: &SentinelClient, options: &Options, output: Output) -> Result<u8, Error> {
    let report = sentinels.fetch_report(options.target.group.as_deref()).await?;
    let failovers = fetch_history(sentinels, &report).await?;
    let unavailable = report
        .sentinels
        .iter()
        .filter(|sentinel| sentinel.view.is_none())
        .map(|sentinel| sentinel.address.to_string());
    let unavailable = Vec::from_iter(unavailable);
    output.print_json(json!({ "group": report.name, "failovers": failovers, "unasked": unavailable }));
    if !unavailable.is_empty() {
        output.print_text(format_args!(
            "Sentinel {} did not reply, so the history may be incomplete.",
            join_with_commas(unavailable)
        ));
    }
    if output.is_json {
        return Ok(0);
    }
    if failovers.is_empty() {
        output.print_text(format_args!("No failover of {} is in the history.", report.name));
        return Ok(0);
    }
    let format_row = |failover: &HistoryEntry| {
        let data_loss_suffix =
            if failover.find_step("+data-loss").is_some() { ", with DATA LOSS" } else { "" };
        [
            failover.time.clone(),
            failover.cause.to_string(),
            format_optional(failover.old_master.as_ref()),
            format_optional(failover.new_master.as_ref()),
            format_optional(
                failover
                    .duration_ms
                    .map(|duration_ms| format_duration(duration_ms.saturating_add(failover.detection_ms))),
            ),
            format!("{}{data_loss_suffix}", failover.outcome),
        ]
    };
    print_line(format_table(
        ["TIME", "CAUSE", "FROM", "TO", "DURATION", "OUTCOME"],
        failovers.iter().map(format_row),
    ));
    for failover in &failovers[if options.steps { 0 } else { failovers.len() - 1 }..] {
        print_line(format_args!(
            "\n{}, as reported by sentinel {}:",
            failover.time,
            escape_line(&failover.reported_by)
        ));
        if failover.detection_ms > 0 {
            output.print_text(format_args!(
                "{:>7} ms  the master began to fail",
                format!("-{}", failover.detection_ms)
            ));
        }
        failover.format_timeline().for_each(|line| output.print_text(line));
    }
    Ok(0)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Merges entries of the form `REPORTER SECOND CAUSE OLD NEW`, and returns the indexes of those that
    /// remain.
    fn merge_and_list_indexes(entries: &[&str]) -> Vec<u64> {
        let parse_entry = |(epoch, line): (u64, &&str)| {
            let [reporter, second, cause, old_master, new_master] = Vec::from_iter(line.split(' '))[..]
            else {
                panic!("{line}")
            };
            let parse_master = |name: &str| (name != "-").then(|| name.into());
            HistoryEntry {
                at_ms: 1000 * second.parse::<u64>().unwrap(),
                cause: ReplyCode::parse(cause),
                old_master: parse_master(old_master),
                new_master: parse_master(new_master),
                reported_by: reporter.into(),
                epoch,
                ..HistoryEntry::default()
            }
        };
        merge_histories((0..).zip(entries).map(parse_entry).collect())
            .iter()
            .map(|failover| failover.epoch)
            .collect()
    }

    #[test]
    fn each_failover_is_listed_once() {
        let round_trip = [
            "s 1 begun-elsewhere a b",
            "t 1 planned a b",
            "s 2 planned b a",
            "t 2 begun-elsewhere b a",
            "s 3 begun-elsewhere a b",
            "t 3 planned a b",
        ];
        assert_eq!(merge_and_list_indexes(&round_trip), [1, 2, 5]);
        assert_eq!(
            merge_and_list_indexes(&[
                "s 1 master-down a b",
                "s 2 begun-elsewhere - -",
                "t 900 begun-elsewhere a b"
            ]),
            [0]
        );
        assert_eq!(
            merge_and_list_indexes(&[
                "s 1 master-down a b",
                "t 900 master-down a b",
                "t 2000 begun-elsewhere - -"
            ]),
            [0, 1, 2]
        );
    }
}
