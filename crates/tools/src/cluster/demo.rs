//! `kvd cluster demo`: a cluster on loopback that fails over under load.

use std::time::Instant;

use super::drill::start_canary;
use super::join::ClusterPlan;
use super::report::Health;
use super::status::format_nodes;
use super::survey::ClusterClient;
use crate::admin::Output;
use crate::connect::Connector;
use crate::demo::group::Group;
use crate::demo::timeline::print_event;
use crate::demo::{STEP_TIMEOUT, run_with_timeout, wait_until};
use crate::{Error, print_line};

const SHARD_COUNT: usize = 3;
const REPLICAS_PER_SHARD: usize = 1;
pub(super) const NODE_COUNT: usize = SHARD_COUNT * (1 + REPLICAS_PER_SHARD);

pub(super) async fn run_demo(group: &mut Group) -> Result<(), Error> {
    let seed_addresses = Vec::from_iter(group.servers.iter().map(|node| node.endpoint.clone()));
    let cluster = ClusterClient { connector: Connector::default(), seed_addresses };
    print_line(format_args!("Starting {NODE_COUNT} nodes:"));
    group.servers.iter_mut().try_for_each(|node| node.start("node"))?;
    let plan = wait_until(group, "the nodes reply", async || {
        ClusterPlan::build(&cluster, REPLICAS_PER_SHARD).await.ok()
    })
    .await?;
    let report = plan.apply(&cluster, STEP_TIMEOUT, Output { is_json: false }).await?;
    print_line(format_args!("The cluster has {SHARD_COUNT} protected shards, and needs no sentinels."));

    print_line("\nWriting to every shard, and killing the first one's master:");
    let mut canaries = Vec::new();
    for shard in &report.shards {
        canaries.push(start_canary(&cluster, shard, shard.slots.first().unwrap_or_default()).await?);
    }
    run_with_timeout("writes are acknowledged", canaries[0].wait_for_steady_writes()).await?;
    let old_master = report.shards[0].address();
    let index = group.servers.iter().position(|node| node.endpoint == *old_master).unwrap_or_default();
    let started_at = Instant::now();
    group.servers[index].kill();
    print_event(started_at, format_args!("master {old_master} receives SIGKILL"));
    if let Some(ack) =
        run_with_timeout("a new master accepts writes", canaries[0].wait_for_new_master(old_master)).await?
    {
        print_event(started_at, format_args!("master {} acknowledges its first write", ack.server));
    }
    run_with_timeout("writes continue", canaries[0].wait_for_steady_writes()).await?;
    for canary in &mut canaries {
        canary.stop().await;
    }

    print_line("\nRestarting the old master, which rejoins as a replica:");
    group.servers[index].start("old master")?;
    let fetch_healthy_report =
        async || cluster.fetch_report().await.ok().filter(|report| report.health == Health::Healthy);
    let report = wait_until(group, "the old master is a replica", fetch_healthy_report).await?;
    print_line(format_args!("\n{}\n", format_nodes(&report)));
    for (shard, canary) in report.shards.iter().zip(&canaries) {
        let stats = canary.collect_stats(shard.address()).await?;
        print_line(format_args!("Slots {}: {stats}. Longest pause: {} ms.", shard.slots, stats.outage_ms));
    }
    Ok(())
}

pub(super) fn list_next_commands(group: &Group) -> [String; 2] {
    let address = &group.servers[0].endpoint;
    [
        format!("kvd cluster status --node {address}"),
        format!("kvd cli -c -p {} SET greeting hello", address.port),
    ]
}
