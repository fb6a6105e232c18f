//! Diagnoses a group: its problems, whether it can fail over, and advice for the operator.

mod asynchronous;
pub(crate) mod drift;
mod readiness;
mod sentinels;
mod servers;
mod write_blockers;

use std::fmt::Display;

use kvd_config::Endpoint;
use kvd_failover::ProtectionState;

use self::readiness::{check_failover_readiness, check_layout, count_available_votes};
use self::sentinels::{check_agreement, check_links, check_sentinel};
use self::servers::{check_halt, check_master, check_replica, check_writes};
use self::write_blockers::find_write_blocker;
use super::finding::{Advice, Finding, FindingCode, Severity};
use super::format::{format_duration, format_sentinel_command};
use super::report::{Health, NodeState, Report, Role};

/// Fills in the health, findings and other derived fields of `report`.
pub(super) fn diagnose(report: &mut Report) {
    report.available_votes = count_available_votes(report);
    report.write_blocker = find_write_blocker(report);
    let master_finding = check_master(report);
    report.master = master_finding.is_none().then(|| report.reported_master().address.to_string());
    let write_finding = check_writes(report);
    report.is_writable = master_finding.is_none() && write_finding.is_none();
    // Causes come before the findings that follow from them.
    let mut findings = Vec::from_iter(write_finding.into_iter().chain(master_finding));
    findings.extend(report.replicas().iter().filter_map(|replica| check_halt(report, replica)));
    let blockers = check_failover_readiness(report);
    report.failover_blockers = blockers.iter().map(|blocker| blocker.message.clone()).collect();
    report.can_fail_over = blockers.is_empty();
    findings.extend(blockers);
    check_agreement(report, &mut findings);
    for server in &report.servers {
        check_links(report, server.role, &server.address, server.state, &server.observations, &mut findings);
        if server.has_aof_error() {
            let message = format!("{} {} cannot write its AOF", server.role, server.address);
            let advice =
                "free space on the server's disk, or repair the disk; the server's log has the error";
            findings.push(
                Finding::new_problem(FindingCode::AofWriteError, message, advice).with_node(&server.address),
            );
        }
    }
    findings.extend(report.replicas().iter().filter_map(|replica| check_replica(report, replica)));
    for sentinel in &report.sentinels {
        check_links(
            report,
            Role::Sentinel,
            &sentinel.address,
            sentinel.state,
            &sentinel.observations,
            &mut findings,
        );
        findings.extend(check_sentinel(report, sentinel).map(|finding| finding.with_node(&sentinel.address)));
    }
    for replica in
        report.replicas().iter().filter(|replica| replica.state == NodeState::Up && replica.is_linked)
    {
        let drift = drift::compute_drift(&report.reported_master().info, &replica.info);
        let command = format_sentinel_command(&["config", "diff", "--group", &report.name]);
        findings.extend(drift::build_drift_finding(drift, &replica.address, command));
    }
    findings.extend(check_layout(report));
    if report.protection == ProtectionState::Unprotected {
        findings.push(Finding::new_warning(
            FindingCode::Unprotected,
            "replication is asynchronous, so a failover can lose acknowledged writes",
            "protection starts automatically once its master and a replica are kvd and all its sentinels are \
             kvsentinel, unless lossless-failover is off",
        ));
    }
    findings.extend(report.replicas().iter().filter_map(asynchronous::check_delay));
    asynchronous::downgrade_findings(report, &mut findings);
    findings.sort_by_key(|finding| finding.severity);
    report.health = match report.master {
        None => Health::NoMaster,
        Some(_) if findings.iter().any(Finding::is_problem) => Health::Degraded,
        Some(_) => Health::Healthy,
    };
    report.findings = findings;
}

/// Turns the warning about an unprotected group into a problem.
pub(super) fn require_protection(report: &mut Report) {
    if let Some(finding) = report.findings.iter_mut().find(|finding| finding.code == FindingCode::Unprotected)
    {
        finding.severity = Severity::Problem;
        report.health = report.health.max(Health::Degraded);
    }
}

/// Turns the problems about drift into warnings.
pub(super) fn ignore_drift(report: &mut Report) {
    let has_problem = drift::downgrade_drift(&mut report.findings);
    if report.health == Health::Degraded && !has_problem {
        report.health = Health::Healthy;
    }
}

fn describe_outage(state: NodeState, down_ms: Option<u64>) -> String {
    down_ms.map_or(format!("is {state}"), |millis| format!("has been down for {}", format_duration(millis)))
}

fn parenthesize(detail: Option<impl Display>) -> String {
    detail.map(|detail| format!(" ({detail})")).unwrap_or_default()
}

/// Appends to `first_step` how to remove the node at `address` if it will not return.
fn build_removal_advice(report: &Report, address: &Endpoint, first_step: &str) -> Advice {
    let text = format!("{first_step}; if it is decommissioned");
    match report.views().all(|(sentinel, _)| sentinel.is_kvsentinel) {
        true => Advice::with_command(
            text,
            format_sentinel_command(&["forget", &report.name, &address.to_string()]),
        ),
        false => format!("{text}, send SENTINEL RESET to one sentinel at a time").into(),
    }
}
