//! `kvd cluster rebalance`, and the handovers that `remove-node` also runs.

use std::time::{Duration, Instant};

use kvd_config::Endpoint;
use kvd_resp::Value;
use kvd_slots::SlotSet;
use serde::Serialize;
use tokio::time::sleep;

use super::balance::{SlotMove, compute_even_counts, plan_moves};
use super::error::ClusterError;
use super::report::ClusterReport;
use super::survey::ClusterClient;
use super::{ChangeOptions, format_slot_ranges};
use crate::admin::{Output, POLL_INTERVAL, to_millis};
use crate::{Error, NodeError};

/// A failover ends a handover, so one is tried this many times.
const MAX_ATTEMPTS: usize = 3;
const RETRY_DELAY: Duration = Duration::from_millis(500);

pub(super) const HELP: &str = "\
Each group of slots moves atomically while clients use it. If the command is interrupted, run it again.

Exit codes: 0 balanced, 1 refused or failed, 3 no node replies, 64 invalid arguments.";

#[derive(clap::Args)]
pub struct Options {
    /// Print the moves, and change nothing
    #[arg(long)]
    dry_run: bool,
    /// Also assign the slots that no shard owns. They start without keys
    #[arg(long)]
    assign_slots: bool,
    #[command(flatten)]
    pub(super) change: ChangeOptions,
}

#[derive(Serialize)]
pub(super) struct MoveRecord {
    slots: SlotSet,
    from: Option<String>,
    to: String,
}

impl MoveRecord {
    fn new(slot_move: &SlotMove, report: &ClusterReport) -> Self {
        let format_address = |index: usize| report.shards[index].address().to_string();
        Self {
            slots: slot_move.slots.clone(),
            from: slot_move.source.map(format_address),
            to: format_address(slot_move.target),
        }
    }

    fn describe(&self) -> String {
        format!("slots {} from {} to {}", self.slots, self.from.as_deref().unwrap_or("no shard"), self.to)
    }
}

pub(super) fn collect_slots(report: &ClusterReport) -> Vec<SlotSet> {
    report.shards.iter().map(|shard| shard.slots.clone()).collect()
}

pub(super) async fn run(cluster: &ClusterClient, options: &Options, output: Output) -> Result<u8, Error> {
    let build_plan = |report: &ClusterReport| {
        if !report.unassigned_slots.is_empty() && !options.assign_slots {
            return Err(ClusterError::UnassignedSlots(report.unassigned_slots.clone()));
        }
        let shards = collect_slots(report);
        Ok(plan_moves(&shards, &report.unassigned_slots, &compute_even_counts(&shards)))
    };
    let report = cluster.fetch_report().await?;
    let records = if options.dry_run {
        let records =
            Vec::from_iter(build_plan(&report)?.iter().map(|slot_move| MoveRecord::new(slot_move, &report)));
        records
            .iter()
            .for_each(|record| output.print_text(format_args!("Would move {}.", record.describe())));
        records
    } else {
        move_slots(&cluster.with_discovered(&report, |_| true), build_plan, options.change.wait, output)
            .await?
    };
    let slot_count: usize = records.iter().map(|record| record.slots.len()).sum();
    match options.dry_run {
        true => output.print_text(format_args!("{slot_count} slots would move.")),
        false => output.print_text(format_args!("The cluster is balanced. {slot_count} slots have moved.")),
    }
    output.print_json(
        serde_json::json!({ "dry_run": options.dry_run, "slot_count": slot_count, "moves": records }),
    );
    Ok(0)
}

/// Runs the moves of `build_plan` until it returns none. After a failure it plans again.
pub(super) async fn move_slots(
    cluster: &ClusterClient,
    build_plan: impl Fn(&ClusterReport) -> Result<Vec<SlotMove>, ClusterError>,
    timeout: Duration,
    output: Output,
) -> Result<Vec<MoveRecord>, Error> {
    let mut records = Vec::new();
    let mut failure_count = 0;
    loop {
        let report = wait_until_idle(cluster, timeout).await?;
        let moves = build_plan(&report)?;
        if moves.is_empty() {
            return Ok(records);
        }
        for (index, slot_move) in moves.iter().enumerate() {
            let started_at = Instant::now();
            match run_move(cluster, slot_move, report.shards[slot_move.target].address()).await {
                Ok(()) => failure_count = 0,
                Err(error) if failure_count + 1 == MAX_ATTEMPTS => return Err(error),
                Err(error) => {
                    failure_count += 1;
                    output.print_progress(format_args!("Trying again: {error}."));
                    sleep(RETRY_DELAY).await;
                    break;
                }
            }
            let record = MoveRecord::new(slot_move, &report);
            let elapsed_ms = to_millis(started_at.elapsed());
            output.print_progress(format_args!(
                "[{}/{}] Moved {} in {elapsed_ms} ms.",
                index + 1,
                moves.len(),
                record.describe()
            ));
            records.push(record);
        }
    }
}

fn get_state(handover: &Value) -> &str {
    handover.get_field("state").and_then(Value::as_str).unwrap_or_default()
}

fn is_running(handover: &Value) -> bool {
    !["completed", "failed", "canceled"].contains(&get_state(handover))
}

/// Waits until every shard has a master, the nodes agree, and no handover of an earlier run is left.
async fn wait_until_idle(cluster: &ClusterClient, timeout: Duration) -> Result<ClusterReport, Error> {
    let is_ready = |report: &ClusterReport| {
        report.is_converged() && report.shards.iter().all(|shard| shard.master.is_some())
    };
    let started_at = Instant::now();
    loop {
        let report = cluster.wait_until("every shard has a master", timeout, is_ready).await?;
        let masters = report.shards.iter().map(|shard| shard.address());
        let replies =
            cluster.connector.call_servers(masters, &["CLUSTER", "MIGRATION", "STATUS", "ALL"]).await;
        let replies = replies.into_iter().collect::<Result<Vec<_>, _>>();
        let has_handover = |reply: &Value| reply.as_list().unwrap_or_default().iter().any(is_running);
        match replies {
            // A handover may have ended between the two queries.
            Ok(replies)
                if !replies.iter().any(has_handover)
                    && cluster.fetch_topology().await?.has_same_layout(&report.topology) =>
            {
                return Ok(report);
            }
            Err(error @ Error::Node { cause: NodeError::ErrorReply(_), .. }) => return Err(error),
            replies if started_at.elapsed() >= timeout => {
                let problems = replies.map(|_| "see CLUSTER MIGRATION STATUS ALL".into())?;
                return Err(
                    ClusterError::Timeout { condition: "no slots are moving", timeout, problems }.into()
                );
            }
            _ => sleep(POLL_INTERVAL).await,
        }
    }
}

async fn run_move(cluster: &ClusterClient, slot_move: &SlotMove, target: &Endpoint) -> Result<(), Error> {
    if slot_move.source.is_none() {
        return cluster
            .call_node(target, &format_slot_ranges(&["CLUSTER", "ADDSLOTSRANGE"], &slot_move.slots))
            .await
            .map(drop);
    }
    let mut session =
        cluster.connector.with_min_timeout(super::COMMAND_TIMEOUT).connect_to_server(target).await?;
    let id = session.call(&format_slot_ranges(&["CLUSTER", "MIGRATION", "IMPORT"], &slot_move.slots)).await?;
    loop {
        let reply =
            session.call(&["CLUSTER", "MIGRATION", "STATUS", "ID", id.as_str().unwrap_or_default()]).await?;
        match reply.as_list() {
            Some([handover]) if is_running(handover) => sleep(POLL_INTERVAL / 10).await,
            Some([handover]) if get_state(handover) == "completed" => return Ok(()),
            Some([handover]) => {
                let cause = handover
                    .get_field("last_error")
                    .and_then(Value::as_str)
                    .filter(|cause| !cause.is_empty());
                let cause = cause.unwrap_or(get_state(handover)).into();
                return Err(ClusterError::HandoverFailed {
                    slots: slot_move.slots.clone(),
                    target: target.clone(),
                    cause,
                }
                .into());
            }
            _ => return Err(session.build_reply_error("CLUSTER MIGRATION STATUS", &reply)),
        }
    }
}
