//! `kvd cluster failover`.

use std::cmp::Reverse;
use std::time::{Duration, Instant};

use super::ChangeOptions;
use super::error::ClusterError;
use super::report::{ClusterReport, NodeReport, ShardReport};
use super::survey::ClusterClient;
use crate::Error;
use crate::admin::{Output, to_millis};

pub(super) const HELP: &str = "\
Requests wait until the new master has every write, so none is lost. Other shards are not affected.

Examples:
  kvd cluster failover 10.0.0.1:6379
  kvd cluster failover --to 10.0.0.2:6380

Exit codes: 0 the new master serves, 1 refused or timed out, 3 no node replies, 64 invalid arguments.";

#[derive(clap::Args)]
pub struct Options {
    /// The address or id of any node of the shard. Optional with --to, or if there is one shard
    #[arg(value_name = "NODE")]
    shard: Option<String>,
    /// The replica to promote [default: the best candidate]. If it is already the master, nothing changes
    #[arg(long, value_name = "NODE")]
    to: Option<String>,
    /// If the shard has no master, do not wait for the voters or for a replica that has every write. Writes may be lost
    #[arg(long)]
    force: bool,
    /// Switch over even to a replica that would refuse the master's load or users
    #[arg(long)]
    ignore_drift: bool,
    #[command(flatten)]
    pub(super) change: ChangeOptions,
}

pub(super) struct FailoverRequest<'a> {
    pub shard: &'a ShardReport,
    pub target: &'a NodeReport,
    pub is_forced: bool,
    pub ignores_drift: bool,
    pub timeout: Duration,
}

pub(super) async fn run(cluster: &ClusterClient, options: &Options, output: Output) -> Result<u8, Error> {
    let report = cluster.fetch_report().await?;
    let (shard, target) =
        resolve_shard(cluster, &report, options.shard.as_deref(), options.to.as_deref()).await?;
    if let Some((waiting, awaited)) = shard.find_awaited_node() {
        let [waiting, awaited_address] = [waiting, awaited].map(|node| node.entry.address.clone());
        return Err(ClusterError::AwaitedNode {
            waiting,
            awaited: awaited_address,
            awaited_id: awaited.id.clone(),
        }
        .into());
    }
    let is_forced = options.force && shard.master.is_none();
    let target = target.map_or_else(|| select_candidate(shard, is_forced, |_| true), Ok)?;
    let is_changed = shard.master.as_ref() != Some(&target.address);
    let started_at = Instant::now();
    if is_changed {
        let request = FailoverRequest {
            shard,
            target,
            is_forced,
            ignores_drift: options.ignore_drift,
            timeout: options.change.wait,
        };
        request_failover(&cluster.with_discovered(&report, |_| true), &request, output).await?;
    } else {
        output.print_text(format_args!("{} is already the master of its shard.", target.address));
    }
    output.print_json(serde_json::json!({
        "changed": is_changed, "forced": is_forced, "old_master": shard.address().to_string(),
        "new_master": target.address, "duration_ms": to_millis(started_at.elapsed()),
    }));
    Ok(0)
}

/// Returns the shard that `shard_name` or `target_name` identifies, and the node of `target_name`.
pub(super) async fn resolve_shard<'a>(
    cluster: &ClusterClient,
    report: &'a ClusterReport,
    shard_name: Option<&str>,
    target_name: Option<&str>,
) -> Result<(&'a ShardReport, Option<&'a NodeReport>), Error> {
    let shard = match (shard_name.or(target_name), &report.shards[..]) {
        (Some(name), _) => report.find_shard(&cluster.resolve_node(&report.topology, name).await?.id),
        (None, [shard]) => Some(shard),
        (None, _) => None,
    };
    let shard = shard.ok_or(ClusterError::AmbiguousShard)?;
    let Some(target_name) = target_name else { return Ok((shard, None)) };
    let target = cluster.resolve_node(&report.topology, target_name).await?;
    match shard.nodes.iter().find(|node| node.id == target.id) {
        Some(node) => Ok((shard, Some(node))),
        None => Err(ClusterError::TargetInOtherShard {
            target: target.address.clone(),
            shard: shard.address().clone(),
        }
        .into()),
    }
}

/// Returns the best replica that satisfies `filter`.
pub(super) fn select_candidate(
    shard: &ShardReport,
    is_forced: bool,
    filter: impl Fn(&NodeReport) -> bool,
) -> Result<&NodeReport, ClusterError> {
    let get_priority = |replica: &NodeReport| replica.info.get_number("slave_priority").unwrap_or(0);
    let is_eligible = |replica: &&NodeReport| {
        filter(replica) && get_priority(replica) > 0 && (replica.is_member || replica.is_linked || is_forced)
    };
    let best_replica = shard.iter_replicas().filter(is_eligible).max_by_key(|replica| {
        let offset = replica.info.get_number("slave_repl_offset");
        // A forced promotion loses the fewest writes with the most data.
        (
            !is_forced
                && crate::admin::diagnosis::drift::compute_drift(&shard.nodes[0].info, &replica.info)
                    .severity
                    < kvd_config::DriftSeverity::Blocker,
            replica.is_member,
            offset.filter(|_| is_forced),
            Reverse(get_priority(replica)),
            offset,
        )
    });
    // A master that has restarted may be the only node that is left. It must not replace the data of a replica
    // that has more, even of one that is not eligible.
    let get_offset = |node: &&NodeReport| node.info.get_number("master_repl_offset");
    let waiting_master = shard.nodes.first().filter(|node| {
        let has_most_data = shard.iter_replicas().all(|replica| get_offset(&replica) <= get_offset(node));
        is_forced && node.entry.is_master() && node.is_up() && has_most_data
    });
    best_replica
        .into_iter()
        .chain(waiting_master)
        .max_by_key(get_offset)
        .ok_or_else(|| ClusterError::NoCandidate(shard.address().clone()))
}

/// Returns once every node that replies knows the target as the master.
pub(super) async fn request_failover(
    cluster: &ClusterClient,
    request: &FailoverRequest<'_>,
    output: Output,
) -> Result<(), Error> {
    let &FailoverRequest { shard, target, is_forced, ignores_drift, timeout } = request;
    let option = if is_forced {
        output.print_progress(format_args!(
            "Warning: any acknowledged writes that {} lacks are lost.",
            target.address
        ));
        Some("TAKEOVER")
    } else {
        // This promotes only a member.
        shard.master.is_none().then_some("FORCE").or(ignores_drift.then_some("IGNORE-DRIFT"))
    };
    output.print_progress(format_args!("Asking {} to replace {}.", target.address, shard.address()));
    let started_at = Instant::now();
    cluster
        .call_node(&target.entry.address, &Vec::from_iter(["CLUSTER", "FAILOVER"].into_iter().chain(option)))
        .await?;
    let is_complete = |report: &ClusterReport| {
        report.is_converged()
            && report.shards.iter().any(|shard| shard.master.is_some() && shard.first_node().id == target.id)
    };
    cluster.wait_until("the new master serves", timeout, is_complete).await?;
    output.print_progress(format_args!(
        "{} is the master, after {} ms.",
        target.address,
        to_millis(started_at.elapsed())
    ));
    Ok(())
}
