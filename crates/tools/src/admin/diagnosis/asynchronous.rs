//! Findings about replicas that are declared asynchronous.

use crate::admin::finding::{Advice, Finding, FindingCode, Severity};
use crate::admin::format::format_server_command;
use crate::admin::report::{NodeState, Report, Server};

pub(super) fn check_delay(replica: &Server) -> Option<Finding> {
    let address = &replica.address;
    let finding = if replica.state != NodeState::Up {
        return None;
    } else if let Some(error) = replica.info.get("replica_delay_error") {
        Finding::new_warning(
            FindingCode::DelayFailed,
            format!("delayed replica {address}: {error}"),
            "free space on its disk or raise replica-delay-max-size; otherwise see its log",
        )
    } else if replica.info.get_text("replica_delay_paused") == "1" {
        Finding::new_warning(
            FindingCode::DelayPaused,
            format!("delayed replica {address} is paused, and applies no writes"),
            Advice::with_command("to continue", format_server_command(address, &["DELAY", "RESUME"])),
        )
    } else {
        return None;
    };
    Some(finding.with_node(address))
}

/// No write and no failover depends on an asynchronous replica, so its problems are only warnings.
pub(super) fn downgrade_findings(report: &Report, findings: &mut [Finding]) {
    for replica in report.replicas().iter().filter(|replica| replica.is_asynchronous) {
        let node = Some(replica.address.to_string());
        for finding in findings.iter_mut().filter(|finding| finding.node == node) {
            finding.severity = Severity::Warning;
            if finding.message.starts_with("replica ") {
                finding.message.insert_str(0, "asynchronous ");
            }
        }
    }
}
