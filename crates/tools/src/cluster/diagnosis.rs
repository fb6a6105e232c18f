//! Finds a cluster's problems, with advice for the operator. It does no I/O.

use std::collections::BTreeSet;

use super::report::{ClusterReport, Health, NodeReport, ShardReport};
use crate::admin::diagnosis::drift::{build_drift_finding, compute_drift};
use crate::admin::finding::{Advice, Finding, FindingCode};
use crate::admin::format::format_cluster_command;
use crate::join_with_commas;

/// With fewer nodes, no majority of the voters survives a failure.
const MIN_NODES_FOR_FAILOVER: usize = 3;

/// Fills in the health and the findings of `report`.
pub(super) fn diagnose(report: &mut ClusterReport) {
    let node_count = report.topology.nodes.len();
    let mut findings = Vec::new();
    if !report.unassigned_slots.is_empty() {
        let advice = Advice::with_command(
            "to give them to the existing shards, without any keys",
            format_cluster_command(&["rebalance", "--assign-slots"]),
        );
        let message = format!("no shard owns the slots {}", report.unassigned_slots);
        findings.push(Finding::new_problem(FindingCode::UnassignedSlots, message, advice));
    }
    let shard_findings = report.shards.iter().flat_map(|shard| {
        let findings = [check_shard(shard, node_count), check_slots(shard, report)];
        findings.into_iter().flatten().map(|finding| finding.with_node(shard.address()))
    });
    findings.extend(shard_findings);
    findings.extend(
        report.iter_nodes().filter_map(|node| Some(check_node(node)?.with_node(&node.entry.address))),
    );
    for shard in &report.shards {
        for replica in shard.iter_replicas().filter(|replica| replica.is_linked) {
            let drift = compute_drift(&shard.nodes[0].info, &replica.info);
            findings.extend(build_drift_finding(
                drift,
                &replica.entry.address,
                format_cluster_command(&["config", "diff"]),
            ));
        }
    }
    findings.extend(check_agreement(report));
    findings.extend(check_layout(report));
    findings.sort_by_key(|finding| finding.severity);
    let is_unserved = |shard: &ShardReport| shard.master.is_none() && !shard.slots.is_empty();
    report.health = if !report.unassigned_slots.is_empty() || report.shards.iter().any(is_unserved) {
        Health::Down
    } else if findings.iter().any(Finding::is_problem) {
        Health::Degraded
    } else {
        Health::Healthy
    };
    report.findings = findings;
}

fn check_shard(shard: &ShardReport, cluster_node_count: usize) -> Option<Finding> {
    let subject = format!("the shard of {}", shard.address());
    let reason = shard.protection_reason.as_deref().unwrap_or("none of its nodes replies");
    Some(if shard.master.is_none() {
        let advice = match shard.nodes.iter().find(|node| node.is_up()) {
            Some(node) => Advice::with_command(
                "start its nodes; if they cannot return, accept the loss of the writes that the best of the others lacks",
                format_cluster_command(&["failover", "--force", &node.address]),
            ),
            None => Advice::with_command(
                "start its nodes; if they cannot return, accept the loss of its keys",
                format_cluster_command(&[
                    "remove-node",
                    "--shard",
                    "--discard-data",
                    &shard.address().to_string(),
                ]),
            ),
        };
        Finding::new_problem(FindingCode::NoMaster, format!("{subject} has no master: {reason}"), advice)
    } else if let Some(blocker) = &shard.write_blocker {
        let message = format!("{subject} accepts no writes: {blocker}");
        Finding::new_problem(FindingCode::WritesBlocked, message, "see the master's log")
    } else if shard.nodes.len() == 1 || cluster_node_count < MIN_NODES_FOR_FAILOVER {
        let cause = if shard.nodes.len() == 1 {
            "it has no replica"
        } else {
            "the cluster has fewer than three nodes"
        };
        let advice = Advice::with_command(
            "start a node, and run",
            format!("{} HOST:PORT", format_cluster_command(&["add-node"])),
        );
        Finding::new_warning(FindingCode::Unprotected, format!("{subject} cannot fail over: {cause}"), advice)
    } else if shard.protection.as_deref() != Some("protected") {
        let message =
            format!("{subject} is {}: {reason}", shard.protection.as_deref().unwrap_or("unprotected"));
        Finding::new_problem(
            FindingCode::Degraded,
            message,
            "start the nodes that are down, or see the master's log",
        )
    } else if shard.nodes[0].status.is_changing_voters {
        let message = format!("{subject} is replacing some of its voters");
        Finding::new_problem(
            FindingCode::Degraded,
            message,
            "wait; if it lasts, start the nodes that are down",
        )
    } else {
        return None;
    })
}

fn check_slots(shard: &ShardReport, report: &ClusterReport) -> Option<Finding> {
    let address = shard.address();
    if shard.slots.is_empty() && shard.master.is_some() && report.unassigned_slots.is_empty() {
        let advice = Advice::with_command("to give it its share", format_cluster_command(&["rebalance"]));
        Some(Finding::new_warning(
            FindingCode::EmptyShard,
            format!("the shard of {address} has no slots"),
            advice,
        ))
    } else if shard.nodes[0].has_open_slot {
        let message = format!("{address} marks a slot as migrating or importing");
        let advice = "if no resharding is running, clear the mark with CLUSTER SETSLOT ... STABLE";
        Some(Finding::new_warning(FindingCode::OpenSlot, message, advice))
    } else {
        None
    }
}

fn check_node(node: &NodeReport) -> Option<Finding> {
    let subject = format!("{} {}", node.role, node.address);
    Some(match &node.error {
        Some(error) if error.is_authentication_failure() => Finding::new_problem(
            FindingCode::AuthenticationFailed,
            format!("{subject} rejects the credentials: {error}"),
            "give every node the same users and passwords",
        ),
        Some(error) => Finding::new_problem(
            if node.state == "down" { FindingCode::NodeDown } else { FindingCode::Unreachable },
            format!("{subject} is {}: {error}", node.state),
            Advice::with_command(
                "start it; if it is decommissioned",
                format_cluster_command(&["remove-node", &node.address]),
            ),
        ),
        None if let Some(cause) = node.info.get("replication_halted") => Finding::new_problem(
            FindingCode::ReplicaHalted,
            format!("{subject} has stopped replicating: {cause}"),
            "remove the cause, and restart it",
        ),
        None if let Some(cause) = &node.status.file_error => Finding::new_problem(
            FindingCode::AofWriteError,
            format!("{subject} cannot store the cluster's state: {cause}"),
            "free space on its disk, or repair the disk",
        ),
        None if node.info.get("aof_last_write_status") == Some("err") => Finding::new_problem(
            FindingCode::AofWriteError,
            format!("{subject} cannot write its AOF"),
            "free space on its disk, or repair the disk; its log has the error",
        ),
        None if !node.entry.is_master() && !node.is_linked => Finding::new_problem(
            FindingCode::ReplicaNotInSync,
            format!("{subject} is not in sync with its master"),
            "wait for its sync; if that lasts, see its log",
        ),
        None => return None,
    })
}

fn check_agreement(report: &ClusterReport) -> Option<Finding> {
    let list_addresses = |predicate: fn(&NodeReport) -> bool| {
        Some(join_with_commas(report.iter_nodes().filter(|node| predicate(node)).map(|node| &node.address)))
            .filter(|addresses| !addresses.is_empty())
    };
    let advice = "wait; if it lasts, check that the nodes reach each other's bus ports";
    let message = if let Some(addresses) = list_addresses(|node| node.has_other_topology) {
        format!("{} lists other nodes, roles or slots than {addresses}", report.topology.own_node().address)
    } else {
        let addresses = list_addresses(|node| node.cluster_info.get("cluster_state") == Some("fail"))?;
        format!("these nodes find the cluster down, and reject commands with keys: {addresses}")
    };
    Some(Finding::new_problem(FindingCode::Disagreement, message, advice))
}

/// Warns if the loss of one host stops a shard that has replicas. Hosts are identified by their addresses.
fn check_layout(report: &ClusterReport) -> Option<Finding> {
    let count_hosts = |nodes: &mut dyn Iterator<Item = &NodeReport>| {
        BTreeSet::from_iter(nodes.map(|node| &node.entry.ip)).len()
    };
    let mut replicated_shards = report.shards.iter().filter(|shard| shard.nodes.len() > 1).peekable();
    replicated_shards.peek()?;
    let reason = if count_hosts(&mut report.iter_nodes()) < MIN_NODES_FOR_FAILOVER {
        "the nodes are on fewer than three hosts".into()
    } else {
        let shard = replicated_shards.find(|shard| count_hosts(&mut shard.nodes.iter()) == 1)?;
        format!("every node of the shard of {} is on one host", shard.address())
    };
    Some(Finding::new_warning(
        FindingCode::SinglePointOfFailure,
        format!("this layout cannot survive the loss of a host: {reason}"),
        "spread the cluster over at least three hosts, and each shard over several",
    ))
}
