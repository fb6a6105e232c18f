//! `kvd cluster drill`: the drill of `kvsentinel`, on one shard.

use std::time::Duration;

use kvd_config::Endpoint;
use kvd_slots::{Slot, compute_slot};
use serde_json::json;

use super::ClusterOptions;
use super::failover::{FailoverRequest, request_failover, resolve_shard, select_candidate};
use super::report::{ClusterReport, Health, ShardReport};
use super::survey::ClusterClient;
use crate::admin::canary::{Canary, MasterSource};
use crate::admin::drill::{DrillOptions, DrillTarget, run_drill};
use crate::admin::{DrillPreconditionError, Output};
use crate::{Error, listen_for_shutdown_signal};

pub(super) const HELP: &str = "\
The drill writes to the key kvd:drill:ID in the shard, and deletes it afterwards. Your clients see the
failover too.

Examples:
  kvd cluster drill 10.0.0.1:6379 --switch-back --max-outage 500
  kvd cluster drill 10.0.0.1:6379 --observe      # then kill, freeze or disconnect its master

Exit codes: 0 passed, 1 failed, 2 not started because the cluster is not ready, 3 no node replies,
64 invalid arguments.";

#[derive(clap::Args)]
pub struct Options {
    /// The address or id of any node of the shard. Optional with --to, or if there is one shard
    #[arg(value_name = "NODE")]
    shard: Option<String>,
    #[command(flatten)]
    drill: DrillOptions,
    #[command(flatten)]
    pub(super) cluster: ClusterOptions,
}

/// The shard that has the node `node_id`.
struct ShardTarget {
    cluster: ClusterClient,
    node_id: String,
    output: Output,
}

impl DrillTarget for ShardTarget {
    async fn switch_over(&mut self, target: Option<&Endpoint>, timeout: Duration) -> Result<(), Error> {
        let report = self.cluster.fetch_report().await?;
        let target_name = target.map(Endpoint::to_string);
        let (shard, target) =
            resolve_shard(&self.cluster, &report, Some(&self.node_id), target_name.as_deref()).await?;
        let target = target.map_or_else(|| select_candidate(shard, false, |_| true), Ok)?;
        request_failover(
            &self.cluster,
            &FailoverRequest { shard, target, is_forced: false, ignores_drift: false, timeout },
            self.output,
        )
        .await
    }

    async fn wait_until_healthy(&mut self, timeout: Duration) -> Result<(), Error> {
        self.output.print_text("Waiting until the cluster is healthy again.");
        self.cluster
            .wait_until("the cluster is healthy", timeout, |report| report.health == Health::Healthy)
            .await
            .map(drop)
    }

    async fn wait_for_master(&self, timeout: Duration) -> Result<Endpoint, Error> {
        let find_master = |report: &ClusterReport| {
            report
                .find_shard(&self.node_id)
                .filter(|shard| shard.master.is_some())
                .map(|shard| shard.address().clone())
        };
        let report = self
            .cluster
            .wait_until("the shard has a master", timeout, |report| find_master(report).is_some())
            .await?;
        Ok(find_master(&report).unwrap_or_default())
    }
}

/// Starts a canary that writes to `slot`, which `shard` owns, and asks the shard's nodes for its master.
pub(super) async fn start_canary(
    cluster: &ClusterClient,
    shard: &ShardReport,
    slot: Slot,
) -> Result<Canary, Error> {
    let hash_tag = (0u32..).map(|number| number.to_string()).find(|tag| compute_slot(tag.as_bytes()) == slot);
    let key_prefix = format!("kvd:drill:{{{}}}", hash_tag.unwrap_or_default());
    let sources = shard
        .nodes
        .iter()
        .map(|node| MasterSource::ClusterNode { address: node.entry.address.clone(), slot });
    Canary::start(&cluster.connector, &key_prefix, shard.address(), sources).await
}

pub(super) async fn run(cluster: &ClusterClient, options: &Options, output: Output) -> Result<u8, Error> {
    let report = cluster.fetch_report().await?;
    let target_name = options.drill.to.as_ref().map(Endpoint::to_string);
    let (shard, target) =
        resolve_shard(cluster, &report, options.shard.as_deref(), target_name.as_deref()).await?;
    let group = format!("the shard of {}", shard.address());
    if report.health != Health::Healthy {
        return Err(DrillPreconditionError::Unhealthy {
            group: "the cluster".into(),
            problems: report.format_problems(),
        }
        .into());
    } else if let Some(target) = target.filter(|target| !target.is_linked) {
        return Err(
            DrillPreconditionError::InvalidTarget { target: target.entry.address.clone(), group }.into()
        );
    }
    let Some(slot) = shard.slots.first().filter(|_| shard.nodes.len() > 1) else {
        return Err(DrillPreconditionError::IncompleteShard(shard.address().clone()).into());
    };
    let cluster = cluster.with_discovered(&report, |node| node.id != shard.first_node().id);
    let shutdown_signal = listen_for_shutdown_signal()?;
    let canary = start_canary(&cluster, shard, slot).await;
    let canary = canary.map_err(|error| DrillPreconditionError::CanaryWrite(Box::new(error)))?;
    output.print_text(format_args!(
        "The cluster is healthy. Writing to {} on {}.",
        canary.key,
        shard.address()
    ));
    let target = ShardTarget { cluster, node_id: shard.first_node().id.clone(), output };
    let subject = json!({ "slots": shard.slots, "protection": shard.protection });
    Ok(run_drill(target, canary, &options.drill, shutdown_signal, subject, output).await)
}
