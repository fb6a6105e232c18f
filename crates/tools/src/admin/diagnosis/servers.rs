//! Findings about the master and the replicas.

use kvd_failover::{ProtectionState, WriteBlocker};

use super::write_blockers::explain_write_blocker;
use super::{build_removal_advice, describe_outage, parenthesize};
use crate::admin::finding::{Advice, Finding, FindingCode};
use crate::admin::format::{format_duration, format_sentinel_command, format_server_command};
use crate::admin::report::{NodeState, Report, Role, Server};

const DEFAULT_MAX_MEMBERS: u64 = 3;

pub(super) fn check_writes(report: &Report) -> Option<Finding> {
    let blocker = report.write_blocker.as_ref()?;
    // The `no-master` finding has the reason and the advice.
    if report.master.is_none() && *blocker == WriteBlocker::NotCommitting {
        return None;
    }
    let address = &report.reported_master().address;
    let (cause, advice) = explain_write_blocker(report, blocker);
    Some(
        Finding::new_problem(
            FindingCode::WritesBlocked,
            format!("master {address} does not accept writes: {cause}"),
            advice,
        )
        .with_node(address),
    )
}

pub(super) fn check_master(report: &Report) -> Option<Finding> {
    let master = report.reported_master();
    let is_waiting = report.protection == ProtectionState::Waiting;
    let description = match master.state {
        NodeState::Down | NodeState::Unreachable => {
            describe_outage(master.state, master.down_ms)
                + &parenthesize(master.observations.find_field("link-error"))
        }
        NodeState::Foreign => "is gone, and a foreign server runs at its address".into(),
        _ if report.write_blocker.is_none()
            && master.observations.filter_observers(|node| !node.is_unresponsive()).is_empty() =>
        {
            let unresponsive_ms = master
                .observations
                .0
                .iter()
                .filter_map(|(_, node)| node.get_number("last-ok-ping-reply"))
                .min();
            format!("has not replied for {}", format_duration(unresponsive_ms.unwrap_or(0)))
        }
        NodeState::Waiting if is_waiting && master.info.get_text("loading") != "1" => {
            "is up, but does not serve".into()
        }
        // The server reports this state on the control link, so it is newer than its last INFO.
        _ if report.protection == ProtectionState::Protected => return None,
        _ if master
            .observations
            .filter_observers(|node| node.get_text("role-reported") == "master")
            .is_empty() =>
        {
            "reports that it is a replica".into()
        }
        NodeState::Up if master.reported_role.is_none() => "has not replied to INFO yet".into(),
        _ if master.info.get_text("loading") == "1" => "is loading its data".into(),
        _ if is_waiting || master.state == NodeState::Waiting => "does not serve".into(),
        _ => return None,
    };
    let reason = report.protection_reason.as_ref().filter(|_| is_waiting);
    let reason = reason.map(|reason| format!(": {reason}")).unwrap_or_default();
    let advice = Advice::with_command(
        "a failover starts automatically if one is possible. Otherwise restart the nodes that are down; as a \
         last resort, which may lose writes",
        format_sentinel_command(&["failover", &report.name, "--force"]),
    );
    let message = format!("master {} {description}{reason}", master.address);
    Some(Finding::new_problem(FindingCode::NoMaster, message, advice).with_node(&master.address))
}

pub(super) fn check_halt(report: &Report, replica: &Server) -> Option<Finding> {
    let cause = replica.get_halt_cause().filter(|_| replica.state == NodeState::Halted)?;
    let address = &replica.address;
    let master = &report.reported_master().address;
    let resync_command =
        format_server_command(address, &["REPLICAOF", &master.host, &master.port.to_string()]);
    let advice =
        Advice::with_command("remove the cause on the master, and then start a full sync", resync_command);
    Some(
        Finding::new_problem(
            FindingCode::ReplicaHalted,
            format!("replica {address} has stopped replicating: {cause}"),
            advice,
        )
        .with_node(address),
    )
}

pub(super) fn check_replica(report: &Report, replica: &Server) -> Option<Finding> {
    let address = &replica.address;
    let master = report.reported_master();
    let max_members = master.info.get_number("sync_max_members").unwrap_or(DEFAULT_MAX_MEMBERS);
    let is_eligible_member =
        replica.priority != Some(0) && replica.info.is_kvd() && report.member_count < Some(max_members);
    let build_out_of_sync_finding = |description: &str, advice: &str| {
        Finding::new_problem(
            FindingCode::ReplicaNotInSync,
            format!("replica {address} {description}"),
            advice,
        )
    };
    let reconfiguration_advice = "the sentinels reconfigure it within seconds, unless they are paused";
    let finding = match (replica.state, &replica.upstream) {
        (NodeState::Down | NodeState::Unreachable, _) => {
            let reason = parenthesize(replica.observations.find_field("link-error"));
            if report.master.is_some() && master.has_replica(address) && replica.reported_role.is_none() {
                let message =
                    format!("replica {address} is attached, but was never reached at that address{reason}");
                Finding::new_problem(
                    FindingCode::Unreachable,
                    message,
                    "correct its replica-announce-ip and replica-announce-port",
                )
            } else {
                let message =
                    format!("replica {address} {}{reason}", describe_outage(replica.state, replica.down_ms));
                let advice = build_removal_advice(report, address, "start the replica");
                Finding::new_problem(FindingCode::ReplicaDown, message, advice)
            }
        }
        (NodeState::AuthenticationFailed | NodeState::Foreign | NodeState::Halted, _) => return None,
        _ if report.master.is_none() || replica.has_aof_error() => return None,
        _ if replica.reported_role.is_none() => {
            build_out_of_sync_finding("has not replied to INFO yet", "wait a few seconds")
        }
        (_, None) if replica.reported_role == Some(Role::Replica) => build_out_of_sync_finding(
            "has no master",
            "it is waiting for the group to assign its role; if this persists, see its log",
        ),
        (_, None) => build_out_of_sync_finding("reports that it is a master", reconfiguration_advice),
        (_, Some(other)) if *other != master.address.to_string() => build_out_of_sync_finding(
            &format!("replicates from {other}, not from the master"),
            reconfiguration_advice,
        ),
        _ if !replica.is_linked => build_out_of_sync_finding(
            "is disconnected from the master, or is in a full sync",
            "wait for the full sync to finish; otherwise see its log, and check masterauth",
        ),
        _ if replica.is_member == Some(false) && is_eligible_member => build_out_of_sync_finding(
            "is not a member yet",
            "wait; it becomes a member when it has caught up",
        ),
        _ => return None,
    };
    Some(finding.with_node(address))
}
