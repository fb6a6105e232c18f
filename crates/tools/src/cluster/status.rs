//! `kvd cluster status`.

use std::time::{Duration, Instant};

use tokio::time::sleep;

use super::ClusterOptions;
use super::report::{ClusterReport, Health, NodeReport, ShardReport};
use super::survey::ClusterClient;
use crate::admin::diagnosis::drift::downgrade_drift;
use crate::admin::text::{format_bool, format_entry, format_findings, format_optional, format_table};
use crate::admin::{Output, POLL_INTERVAL};
use crate::connect::parse_seconds;
use crate::{Error, print_line};

const ID_PREFIX_LEN: usize = 8;
/// A shard with more ranges shows only the first ones.
const MAX_SHOWN_RANGES: usize = 4;

pub(super) const HELP: &str = "\
Exit codes: 0 healthy, 1 degraded, 2 some slots are not served, 3 no node replies or accepts the credentials,
64 invalid arguments.";

#[derive(clap::Args)]
pub struct Options {
    /// Wait up to this long for the cluster to be healthy, and report once
    #[arg(long, value_name = "SECONDS", value_parser = parse_seconds)]
    wait: Option<Duration>,
    /// Count drift as a warning, as a rolling restart with new settings needs
    #[arg(long)]
    ignore_drift: bool,
    #[command(flatten)]
    pub(super) cluster: ClusterOptions,
}

async fn fetch_report(cluster: &ClusterClient, options: &Options) -> Result<ClusterReport, Error> {
    let mut report = cluster.fetch_report().await?;
    if options.ignore_drift {
        let has_problem = downgrade_drift(&mut report.findings);
        if report.health == Health::Degraded && !has_problem {
            report.health = Health::Healthy;
        }
    }
    Ok(report)
}

pub(super) async fn run(cluster: &ClusterClient, options: &Options, output: Output) -> Result<u8, Error> {
    let started_at = Instant::now();
    let mut report = fetch_report(cluster, options).await;
    while !report.as_ref().is_ok_and(|report| report.health == Health::Healthy)
        && options.wait.is_some_and(|timeout| started_at.elapsed() < timeout)
    {
        sleep(POLL_INTERVAL).await;
        report = fetch_report(cluster, options).await;
    }
    let report = report?;
    print_report(&report, output);
    Ok(report.health as u8)
}

pub(super) fn print_report(report: &ClusterReport, output: Output) {
    output.print_json(report);
    if !output.is_json {
        let findings = Vec::from_iter(format_findings(&report.findings)).join("\n");
        print_line(format!("{}\n\n{findings}", format_nodes(report)).trim_end());
    }
}

/// Formats the summary and the tables, without the findings.
pub(super) fn format_nodes(report: &ClusterReport) -> String {
    let health = match report.health {
        Health::Healthy => "healthy",
        Health::Degraded => "DEGRADED",
        Health::Down => "DOWN",
    };
    let key_count: u64 = report.shards.iter().filter_map(|shard| shard.key_count).sum();
    let summary = format!(
        "{health}: {} shards, {} nodes, {key_count} keys",
        report.shards.len(),
        report.topology.nodes.len()
    );
    let shards = format_table(
        ["MASTER", "PROTECTION", "VOTERS", "KEYS", "SLOTS", "RANGES"],
        report.shards.iter().map(format_shard_row),
    );
    let nodes = report
        .shards
        .iter()
        .flat_map(|shard| shard.nodes.iter().map(move |node| format_node_row(node, shard)));
    let nodes = format_table(["NODE", "ID", "ROLE", "STATE", "LAG", "MEMBER", "VERSION"], nodes);
    format!("{}\n\n{shards}\n\n{nodes}", format_entry("Cluster", &summary))
}

fn format_shard_row(shard: &ShardReport) -> [String; 6] {
    let slots = shard.slots.to_string();
    let mut ranges = Vec::from_iter(slots.split(' ').take(MAX_SHOWN_RANGES + 1));
    ranges.iter_mut().skip(MAX_SHOWN_RANGES).for_each(|range| *range = "...");
    [
        shard.master.clone().unwrap_or_else(|| format!("none (was {})", shard.address())),
        format_optional(shard.protection.as_ref()),
        format_optional(Some(shard.voter_ids.len()).filter(|&count| count > 0)),
        format_optional(shard.key_count),
        shard.slot_count.to_string(),
        ranges.join(" "),
    ]
}

fn format_node_row(node: &NodeReport, shard: &ShardReport) -> [String; 7] {
    [
        node.address.clone(),
        node.id.chars().take(ID_PREFIX_LEN).collect(),
        if node.entry.master_id.is_some() {
            format!("replica of {}", shard.address())
        } else {
            node.role.into()
        },
        node.state.into(),
        format_optional(node.lag_bytes.map(|bytes| format!("{bytes} B"))),
        format_optional(node.is_up().then(|| format_bool(node.is_member))),
        format_optional(node.version.as_ref()),
    ]
}
