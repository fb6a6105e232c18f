//! `kvsentinel pause`, `resume` and `forget`: one command, sent to every sentinel of a group.

use kvd_config::Endpoint;
use kvd_failover::MonitorError;
use serde::Serialize;
use serde_json::json;

use super::fields::ReplyFields;
use super::report::{Report, Sentinel, serialize_error};
use super::survey::SentinelClient;
use super::{EXIT_FAILURE, Output, SentinelOptions};
use crate::connect::parse_endpoint;
use crate::{Error, NodeError, join_with_commas};

pub(super) const HELP: &str = "\
The command is sent to every sentinel, persists across their restarts, and is safe to repeat.

Exit codes: 0 applied on every sentinel, 1 rejected or not applied on every sentinel, 2 no such group,
3 no sentinel replies.";

/// Why `forget` sent nothing to the sentinels.
#[derive(Debug, thiserror::Error)]
pub enum ForgetError {
    #[error("{node} is the master of {group}; fail over first")]
    IsMaster { node: Endpoint, group: String },
    #[error("no sentinel of {group} lists {node}; see `status`")]
    UnknownNode { node: Endpoint, group: String },
    #[error("{node} still replies to sentinel {observer}; stop it first")]
    NodeReachable { node: Endpoint, observer: Endpoint },
}

#[derive(clap::Args)]
pub struct ForgetOptions {
    /// The group's name
    group: String,
    /// The replica or sentinel, as `status` shows it. It must be stopped, or a foreign server
    #[arg(value_name = "HOST:PORT", value_parser = parse_endpoint)]
    node: Endpoint,
    #[command(flatten)]
    pub(super) sentinel_options: SentinelOptions,
}

#[derive(Serialize)]
struct SentinelResult {
    address: String,
    #[serde(rename = "changed")]
    is_changed: bool,
    #[serde(serialize_with = "serialize_error")]
    error: Option<NodeError>,
}

/// Sends `args` to each of `targets`. `needs_change` only determines `is_changed`: the command is
/// always sent, because a sentinel that failed to persist a change still reports it.
async fn broadcast_command(
    sentinels: &SentinelClient,
    targets: &[&Sentinel],
    args: &[&str],
    needs_change: impl Fn(&Sentinel) -> bool,
) -> Vec<SentinelResult> {
    let addresses = targets
        .iter()
        .filter(|sentinel| sentinel.is_kvsentinel)
        .filter_map(|sentinel| sentinel.connected_address.clone());
    let mut replies = sentinels.call_all(&Vec::from_iter(addresses), args).await.into_iter();
    let build_result = |sentinel: &&Sentinel| {
        let error = match &sentinel.error {
            Some(error) => Some(error.clone()),
            None if sentinel.is_kvsentinel => replies.next().and_then(Result::err),
            None => needs_change(sentinel)
                .then(|| NodeError::UnsupportedSubcommand { subcommand: args[1].into() }),
        };
        // The sentinel never knew the node, or a new group configuration has just removed it.
        let error = error.filter(|error| !is_unknown_node_error(error));
        SentinelResult {
            address: sentinel.address.to_string(),
            is_changed: error.is_none() && needs_change(sentinel),
            error,
        }
    };
    targets.iter().map(build_result).collect()
}

fn is_unknown_node_error(error: &NodeError) -> bool {
    matches!(error, NodeError::ErrorReply(reply) if MonitorError::from_reply(reply) == Some(MonitorError::UnknownNode))
}

fn print_results(
    report: &Report,
    results: &[SentinelResult],
    action: &str,
    summary: &str,
    output: Output,
) -> u8 {
    for SentinelResult { address, is_changed, error } in results {
        match error {
            Some(error) => output.print_text(format_args!("sentinel {address}: FAILED: {error}")),
            None => output.print_text(format_args!(
                "sentinel {address}: {}{action}",
                if *is_changed { "" } else { "already " }
            )),
        }
    }
    let failed_addresses =
        Vec::from_iter(results.iter().filter(|result| result.error.is_some()).map(|result| &result.address));
    match failed_addresses.is_empty() {
        true => output.print_text(summary),
        false => output.print_text(format_args!(
            "Not applied on {}. Fix the cause, and run this command again.",
            join_with_commas(&failed_addresses)
        )),
    }
    let is_changed = results.iter().any(|result| result.is_changed);
    output.print_json(
        json!({ "group": report.name, "done": failed_addresses.is_empty(), "changed": is_changed, "sentinels": results }),
    );
    if failed_addresses.is_empty() { 0 } else { EXIT_FAILURE }
}

pub(super) async fn set_paused(
    sentinels: &SentinelClient,
    group: Option<&str>,
    is_paused: bool,
    output: Output,
) -> Result<u8, Error> {
    let report = sentinels.fetch_report(group).await?;
    let name = &report.name;
    let (subcommand, action, summary) = match is_paused {
        true => ("PAUSE", "paused", format!("Automatic failover of {name} is paused until you resume it.")),
        false => ("RESUME", "resumed", format!("Automatic failover of {name} is enabled.")),
    };
    let targets = Vec::from_iter(&report.sentinels);
    let results = broadcast_command(sentinels, &targets, &["SENTINEL", subcommand, name], |sentinel| {
        sentinel.is_paused != is_paused
    })
    .await;
    Ok(print_results(&report, &results, action, &summary, output))
}

pub(super) async fn forget(
    sentinels: &SentinelClient,
    options: &ForgetOptions,
    output: Output,
) -> Result<u8, Error> {
    let report = sentinels.fetch_report(Some(&options.group)).await?;
    let name = &report.name;
    let node = &options.node;
    let replicas = report.replicas().iter().map(|replica| (&replica.address, &replica.observations));
    let mut nodes =
        replicas.chain(report.sentinels.iter().map(|sentinel| (&sentinel.address, &sentinel.observations)));
    let observations =
        match nodes.find(|(address, observations)| *address == node && !observations.0.is_empty()) {
            Some((_, observations)) => observations,
            None if report.reported_master().address == *node => {
                return Err(ForgetError::IsMaster { node: node.clone(), group: name.clone() }.into());
            }
            None => return Err(ForgetError::UnknownNode { node: node.clone(), group: name.clone() }.into()),
        };
    // Only some sentinels would remove it, and they would then disagree on the size of a majority.
    if let Some(&observer) = observations.filter_observers(ReplyFields::is_reachable).first() {
        return Err(ForgetError::NodeReachable { node: node.clone(), observer: observer.clone() }.into());
    }
    let targets = Vec::from_iter(report.sentinels.iter().filter(|sentinel| sentinel.address != *node));
    let is_observer =
        |sentinel: &Sentinel| observations.filter_observers(|_| true).contains(&&sentinel.address);
    let results =
        broadcast_command(sentinels, &targets, &["SENTINEL", "FORGET", name, &node.to_string()], is_observer)
            .await;
    let summary = format!("{node} is no longer part of {name}. It rejoins if it is started again.");
    Ok(print_results(&report, &results, "removed", &summary, output))
}
