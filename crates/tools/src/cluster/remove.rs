//! `kvd cluster remove-node`.

use std::collections::BTreeSet;

use kvd_config::Endpoint;
use kvd_slots::SlotSet;

use super::ChangeOptions;
use super::balance::{compute_drained_counts, plan_moves};
use super::error::ClusterError;
use super::failover::{FailoverRequest, request_failover, select_candidate};
use super::rebalance::{collect_slots, move_slots};
use super::report::{ClusterReport, NodeReport, ShardReport};
use super::survey::{ClusterClient, query_node};
use crate::Error;
use crate::admin::Output;

const RESET_COMMAND: [&str; 3] = ["CLUSTER", "RESET", "SOFT"];

pub(super) const HELP: &str = "\
A master first switches over to a replica that stays. If none does, its slots move to the other shards.
A node that is running is then reset, which deletes its copy of the data. If the command is interrupted,
run it again.

Examples:
  kvd cluster remove-node 10.0.0.4:6379
  kvd cluster remove-node --shard 10.0.0.4:6379

Exit codes: 0 removed, 1 refused or failed, 3 no node replies, 64 invalid arguments.";

#[derive(clap::Args)]
pub struct Options {
    /// The addresses or ids of the nodes
    #[arg(value_name = "NODE", required = true)]
    names: Vec<String>,
    /// Remove every node of their shards
    #[arg(long)]
    shard: bool,
    /// Remove a shard whose nodes are all down. Its keys are lost, and its slots go to the other shards
    #[arg(long)]
    discard_data: bool,
    #[command(flatten)]
    pub(super) change: ChangeOptions,
}

pub(super) async fn run(cluster: &ClusterClient, options: &Options, output: Output) -> Result<u8, Error> {
    let timeout = options.change.wait;
    let report = cluster.fetch_report().await?;
    let removed_ids = resolve_removed_ids(cluster, &report, options, output).await?;
    let is_removed = |node: &NodeReport| removed_ids.contains(&node.id);
    let is_shard_removed = |shard: &ShardReport| shard.nodes.iter().all(is_removed);
    let cluster = &cluster.with_discovered(&report, |node| !removed_ids.contains(&node.id));
    if cluster.seed_addresses.is_empty() {
        return Err(ClusterError::LastShard.into());
    }
    let waiting_shards =
        report.shards.iter().filter(|shard| shard.master.is_none() && !shard.slots.is_empty());
    let mut nodes =
        waiting_shards.filter(|shard| !is_removed(&shard.nodes[0])).flat_map(|shard| &shard.nodes);
    if let Some(node) = nodes.find(|node| is_removed(node) && node.is_up()) {
        return Err(ClusterError::OnlyCopy(node.entry.address.clone()).into());
    }
    let mut lost_slots = SlotSet::default();
    let mut successors = Vec::new();
    for shard in report.shards.iter().filter(|shard| is_removed(&shard.nodes[0])) {
        if !is_shard_removed(shard) {
            successors.push((shard, select_candidate(shard, false, |replica| !is_removed(replica))?));
        } else if shard.master.is_none() && !shard.slots.is_empty() {
            check_discardable(shard, options)?;
            lost_slots = lost_slots.union(&shard.slots);
        }
    }

    for (shard, target) in successors {
        request_failover(
            cluster,
            &FailoverRequest { shard, target, is_forced: false, ignores_drift: false, timeout },
            output,
        )
        .await?;
    }
    // A handover needs every shard to have a master, so those without one are removed first.
    let (down_shards, serving_shards): (Vec<_>, Vec<_>) =
        report.shards.iter().partition(|shard| shard.master.is_none());
    forget_nodes(cluster, &down_shards, &removed_ids, output).await?;
    let build_plan = |report: &ClusterReport| {
        let (shards, unassigned) = (collect_slots(report), report.unassigned_slots.intersection(&lost_slots));
        let counts = compute_drained_counts(
            &shards,
            |index| is_shard_removed(&report.shards[index]),
            unassigned.len(),
        );
        Ok(plan_moves(&shards, &unassigned, &counts))
    };
    let moves = match report.shards.iter().any(|shard| is_shard_removed(shard) && !shard.slots.is_empty()) {
        true => move_slots(cluster, build_plan, timeout, output).await?,
        false => Vec::new(),
    };
    forget_nodes(cluster, &serving_shards, &removed_ids, output).await?;
    let is_complete = |report: &ClusterReport| report.is_converged() && !report.iter_nodes().any(is_removed);
    cluster.wait_until("every node has removed them", timeout, is_complete).await?;
    let addresses =
        Vec::from_iter(report.iter_nodes().filter(|node| is_removed(node)).map(|node| &node.address));
    output.print_json(serde_json::json!({ "removed": addresses, "moves": moves, "lost_slots": lost_slots }));
    Ok(0)
}

async fn resolve_removed_ids(
    cluster: &ClusterClient,
    report: &ClusterReport,
    options: &Options,
    output: Output,
) -> Result<BTreeSet<String>, Error> {
    let mut ids = BTreeSet::new();
    for name in &options.names {
        match cluster.resolve_node(&report.topology, name).await {
            Ok(node) => {
                let shard_nodes = report
                    .find_shard(&node.id)
                    .filter(|_| options.shard)
                    .map_or(&[][..], |shard| &shard.nodes);
                ids.extend(shard_nodes.iter().map(|node| node.id.clone()).chain([node.id.clone()]));
            }
            Err(_) if reset_if_removed(cluster, name).await? => {
                output.print_progress(format_args!("{name} is not in the cluster."));
            }
            Err(error) => return Err(error),
        }
    }
    Ok(ids)
}

/// Returns whether `name` is the address of a node that an earlier run has removed, and completes its reset.
async fn reset_if_removed(cluster: &ClusterClient, name: &str) -> Result<bool, Error> {
    let Ok(address) = name.parse::<Endpoint>() else { return Ok(false) };
    let Ok(response) = query_node(&cluster.connector, &address).await else { return Ok(false) };
    if response.status.is_removed {
        return cluster.call_node(&address, &RESET_COMMAND).await.map(|_| true);
    }
    Ok(matches!(&response.topology.nodes[..], [node] if node.slots.is_empty()))
}

fn check_discardable(shard: &ShardReport, options: &Options) -> Result<(), ClusterError> {
    // A node that only this host cannot reach may still serve.
    match shard.nodes.iter().find(|node| node.state != "down") {
        _ if !options.discard_data => Err(ClusterError::ShardDown(shard.address().clone())),
        Some(node) => Err(ClusterError::ShardRunning(node.entry.address.clone())),
        None => Ok(()),
    }
}

/// Removes the nodes of `shards` that are in `ids`, each master after its replicas, and resets those that run.
async fn forget_nodes(
    cluster: &ClusterClient,
    shards: &[&ShardReport],
    ids: &BTreeSet<String>,
    output: Output,
) -> Result<(), Error> {
    for node in shards.iter().flat_map(|shard| shard.nodes.iter().rev()).filter(|node| ids.contains(&node.id))
    {
        let seed = cluster.fetch_topology().await?.own_node().address.clone();
        cluster.call_node(&seed, &["CLUSTER", "FORGET", &node.id]).await?;
        if node.is_up() {
            cluster.call_node(&node.entry.address, &RESET_COMMAND).await?;
        }
        output.print_progress(format_args!("Removed {}.", node.address));
    }
    Ok(())
}
