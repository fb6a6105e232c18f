//! Whether the group can fail over, now and after the loss of a host.

use std::collections::BTreeSet;

use kvd_failover::ProtectionState;

use crate::admin::fields::ReplyFields;
use crate::admin::finding::{Advice, Finding, FindingCode};
use crate::admin::format::format_sentinel_command;
use crate::admin::report::{NodeState, Report, Sentinel, Server};
use crate::join_with_commas;

/// The most votes that any one sentinel could collect. Only sentinels that replied count.
pub(super) fn count_available_votes(report: &Report) -> usize {
    let eligible_voters = report
        .views()
        .filter(|(sentinel, _)| sentinel.is_voter && !sentinel.is_paused && !sentinel.is_tilted);
    let eligible_voters = Vec::from_iter(eligible_voters.map(|(sentinel, _)| sentinel));
    let can_reach = |candidate: &Sentinel, voter: &Sentinel| {
        candidate.address == voter.address
            || voter.observations.filter_observers(ReplyFields::is_usable).contains(&&candidate.address)
    };
    eligible_voters
        .iter()
        .map(|candidate| eligible_voters.iter().filter(|voter| can_reach(candidate, voter)).count())
        .max()
        .unwrap_or(0)
}

pub(super) fn check_failover_readiness(report: &Report) -> Vec<Finding> {
    let mut findings = Vec::new();
    let available_votes = report.available_votes;
    let required_votes = report.required_votes;
    if available_votes < required_votes && report.is_paused {
        findings.push(build_paused_finding(report));
    } else if available_votes < required_votes {
        findings.push(Finding::new_problem(
            FindingCode::NoQuorum,
            format!("a failover needs {required_votes} connected sentinels, but has {available_votes}"),
            "start the missing sentinels, or repair the network between them",
        ));
    }
    // Replicas lose their link when the master fails, but remain candidates.
    let is_detached_candidate = |replica: &Server| {
        report.master.is_none()
            && replica.state == NodeState::Up
            && replica.is_member.unwrap_or(replica.upstream.is_some() && replica.priority != Some(0))
    };
    let has_candidate =
        report.replicas().iter().any(|replica| replica.is_candidate() || is_detached_candidate(replica));
    if !has_candidate || report.member_count == Some(1) {
        let (message, advice) = match report.replicas() {
            [] => ("the master has no replica", "start a server with replicaof set to the master"),
            replicas if replicas.iter().any(|replica| replica.state == NodeState::Halted) => {
                ("no replica is up and in sync", "start a full sync on the halted replica")
            }
            replicas if replicas.iter().all(|replica| replica.priority == Some(0)) => (
                "every replica has replica-priority 0",
                "set replica-priority above 0 on at least one replica",
            ),
            _ => ("no replica is up and in sync", "start a replica, and wait until it is in sync"),
        };
        findings.push(Finding::new_problem(FindingCode::NoCandidate, message, advice));
    }
    if findings.is_empty() && report.protection == ProtectionState::Degraded {
        let reason = report.protection_reason.as_deref().unwrap_or("protection is degraded");
        findings.push(Finding::new_problem(
            FindingCode::Degraded,
            reason,
            "see the logs of the master and of the sentinels",
        ));
    }
    findings
}

pub(super) fn build_paused_finding(report: &Report) -> Finding {
    let paused_sentinels = Vec::from_iter(
        report.sentinels.iter().filter(|sentinel| sentinel.is_paused).map(|sentinel| &sentinel.address),
    );
    let location = if paused_sentinels.len() == report.views().count() {
        String::new()
    } else {
        format!(" on {}", join_with_commas(paused_sentinels))
    };
    let advice = Advice::with_command(
        "after the maintenance, run",
        format_sentinel_command(&["resume", &report.name]),
    );
    Finding::new_problem(FindingCode::Paused, format!("automatic failovers are paused{location}"), advice)
}

/// Warns if the loss of one host prevents a failover. Hosts are identified by their addresses.
pub(super) fn check_layout(report: &Report) -> Option<Finding> {
    let voters = report.sentinels.iter().filter(|sentinel| sentinel.is_voter);
    let voters = Vec::from_iter(voters.map(|sentinel| &sentinel.address.host));
    let servers = report
        .servers
        .iter()
        .filter(|server| server.priority != Some(0) || server.state == NodeState::Halted);
    let servers = BTreeSet::from_iter(servers.map(|server| &server.address.host));
    let voter_count = voters.len();
    let required_votes = report.required_votes;
    let is_single_point_of_failure =
        |host: &&&String| voters.iter().filter(|other| other != host).count() < required_votes;
    let reason = if voter_count <= required_votes {
        format!("a failover needs {required_votes} of its {voter_count} sentinels")
    } else if let Some(host) = voters.iter().find(is_single_point_of_failure) {
        let colocated_count = voters.iter().filter(|other| *other == host).count();
        format!(
            "{colocated_count} of its {voter_count} sentinels are on {host}, and a failover needs {required_votes}"
        )
    } else if let (Some(host), 1, 2..) = (servers.first(), servers.len(), report.servers.len()) {
        format!("every server that could be master is on {host}")
    } else {
        return None;
    };
    Some(Finding::new_warning(
        FindingCode::SinglePointOfFailure,
        format!("this layout cannot survive the loss of a host: {reason}"),
        "spread the group over at least three hosts, with a quorum below the number of sentinels",
    ))
}
