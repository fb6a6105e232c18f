//! Findings about the sentinels, and their connections to other nodes.

use std::collections::BTreeSet;

use kvd_config::Endpoint;

use super::readiness::build_paused_finding;
use super::{build_removal_advice, describe_outage, parenthesize};
use crate::admin::fields::ReplyFields;
use crate::admin::finding::{Advice, Finding, FindingCode};
use crate::admin::format::format_sentinel_command;
use crate::admin::report::{NodeState, Observations, Report, Role, Sentinel};
use crate::join_with_commas;

pub(super) fn check_agreement(report: &Report, findings: &mut Vec<Finding>) {
    if report.is_paused && report.available_votes >= report.required_votes {
        findings.push(build_paused_finding(report));
    }
    for (sentinel, view) in report.iter_disagreeing_views() {
        let message = format!(
            "sentinel {} reports {} as master (epoch {}), not {} (epoch {})",
            sentinel.address,
            view.master.get_address(),
            view.epoch(),
            report.reported_master().address,
            report.epoch
        );
        let advice = "this is normal for a few seconds after a failover; if it persists, check that sentinel's network \
                      and its `sentinel monitor` line";
        findings.push(
            Finding::new_problem(FindingCode::Disagreement, message, advice).with_node(&sentinel.address),
        );
    }
    for (sentinel, view) in report.views() {
        let address = &sentinel.address;
        if view.master.has_flag("failover_in_progress") {
            let state = parenthesize(view.master.get("failover-state"));
            let advice = Advice::with_command(
                "wait, and then check the outcome",
                format_sentinel_command(&["history", &report.name]),
            );
            let message = format!("sentinel {address} is attempting a failover{state}");
            findings.push(
                Finding::new_problem(FindingCode::FailoverInProgress, message, advice).with_node(address),
            );
        }
        let is_undiscovered =
            |observations: &Observations| !observations.filter_observers(|_| true).contains(&address);
        let servers = report.servers.iter().filter(|server| {
            server.state == NodeState::Up && !server.observations.0.is_empty() && !server.is_asynchronous
        });
        let servers =
            servers.filter(|server| is_undiscovered(&server.observations)).map(|server| &server.address);
        let peers = report
            .views()
            .filter(|(peer, _)| peer.address != *address && is_undiscovered(&peer.observations));
        let undiscovered = Vec::from_iter(servers.chain(peers.map(|(peer, _)| &peer.address)));
        if !undiscovered.is_empty() {
            let advice = "discovery takes a few seconds; if this persists, check that sentinel's auth-pass, \
                          and the addresses that the others announce";
            let message = format!("sentinel {address} has not discovered {}", join_with_commas(undiscovered));
            findings
                .push(Finding::new_problem(FindingCode::Undiscovered, message, advice).with_node(address));
        }
        if let Some(duplicates) = view.master.get("duplicate-id") {
            let advice = "one of them generates a new id within seconds if both run this release and reach each \
                          other; otherwise stop one, and delete its state file and its `sentinel myid` line";
            let message = format!("sentinel {address} has the same id as {duplicates}");
            findings.push(Finding::new_problem(FindingCode::DuplicateId, message, advice).with_node(address));
        }
        if let Some(hellos) = view.master.get("unconfirmed-hellos") {
            let advice = "check `sentinel announce-ip`, announce-port and the password of the sender";
            let message = format!("sentinel {address} cannot verify the hello messages of {hellos}");
            findings.push(
                Finding::new_warning(FindingCode::UnconfirmedHello, message, advice).with_node(address),
            );
        }
    }
    for setting in ["quorum", "down-after-milliseconds"] {
        let values = BTreeSet::from_iter(report.views().map(|(_, view)| view.master.get_text(setting)));
        if values.len() > 1 {
            let message =
                format!("the sentinels have different values of {setting}: {}", join_with_commas(values));
            findings.push(Finding::new_warning(
                FindingCode::SettingsDiffer,
                message,
                format!("set {setting} to the same value on every sentinel"),
            ));
        }
    }
}

/// Checks the sentinels' connections to the node at `address`.
pub(super) fn check_links(
    report: &Report,
    role: Role,
    address: &Endpoint,
    state: NodeState,
    observations: &Observations,
    findings: &mut Vec<Finding>,
) {
    if matches!(state, NodeState::Down | NodeState::Unreachable | NodeState::Halted) {
        return;
    }
    let mut add_finding = |code, message, advice: Advice| {
        findings.push(Finding::new_problem(code, message, advice).with_node(address))
    };
    if let Some(auth_error) = observations.find_field("login-refused") {
        let observers =
            join_with_commas(observations.filter_observers(|node| node.get("login-refused").is_some()));
        let advice = match role {
            Role::Sentinel => {
                "on the rejected sentinels, set sentinel-pass and sentinel-user to this sentinel's credentials"
            }
            _ => "on the rejected sentinels, set auth-pass and auth-user to this server's credentials",
        };
        add_finding(
            FindingCode::AuthenticationFailed,
            format!("{role} {address} rejects the credentials of sentinel {observers}: {auth_error}"),
            advice.into(),
        );
    }
    let disconnected_observers = observations.filter_observers(|node| {
        !node.is_reachable() && !node.is_foreign() && node.get("login-refused").is_none()
    });
    if !disconnected_observers.is_empty() {
        let reason = parenthesize(observations.find_field("link-error"));
        let message = format!(
            "{role} {address} runs, but sentinel {} cannot reach it{reason}",
            join_with_commas(disconnected_observers)
        );
        add_finding(
            FindingCode::Unreachable,
            message,
            "check the network between them, and the announced address".into(),
        );
    }
    for diagnostic in BTreeSet::from_iter(observations.0.iter().filter_map(|(_, node)| node.get("trouble"))) {
        let message = format!("{role} {address}: {diagnostic}");
        if state == NodeState::Foreign {
            let forget_command = format_sentinel_command(&["forget", &report.name, &address.to_string()]);
            add_finding(
                FindingCode::ForeignServer,
                message,
                Advice::with_command(
                    "to add the server to this group, send it GROUP LEAVE and REPLICAOF; to remove it",
                    forget_command,
                ),
            );
        } else {
            add_finding(
                FindingCode::Diagnostic,
                message,
                "see the node's log; the diagnostic clears without a restart once the cause is fixed".into(),
            );
        }
    }
}

pub(super) fn check_sentinel(report: &Report, sentinel: &Sentinel) -> Option<Finding> {
    let address = &sentinel.address;
    let Some(error) = &sentinel.error else {
        return if sentinel.is_tilted {
            let message = format!("sentinel {address} is in TILT mode after a stall, and takes no action");
            Some(Finding::new_problem(
                FindingCode::Tilt,
                message,
                "TILT mode ends automatically; check that host's load and clock",
            ))
        } else if !sentinel.is_voter && sentinel.is_kvsentinel {
            let advice = "it becomes a voter when it and a majority of the voters reach the master";
            Some(Finding::new_problem(
                FindingCode::NotVoter,
                format!("sentinel {address} is not a voter yet"),
                advice,
            ))
        } else {
            None
        };
    };
    if sentinel.state == NodeState::AuthenticationFailed {
        let advice = "give every sentinel the same password, and pass it with --sentinel-password-file";
        return Some(Finding::new_problem(
            FindingCode::AuthenticationFailed,
            format!("sentinel {address} rejects this command's credentials ({error})"),
            advice,
        ));
    }
    let advice = if sentinel.observations.0.is_empty() {
        "no other sentinel knows this address: start the sentinel, or remove it from --sentinel".into()
    } else if sentinel.observations.filter_observers(ReplyFields::is_reachable).is_empty()
        || error.is_connection_refused()
    {
        build_removal_advice(report, address, "start the sentinel, or correct its announced address")
    } else {
        "the other sentinels reached it recently: check the sentinel, its password, and the network from this host".into()
    };
    let message =
        format!("sentinel {address} {} ({error})", describe_outage(sentinel.state, sentinel.down_ms));
    Some(Finding::new_problem(FindingCode::SentinelDown, message, advice))
}
