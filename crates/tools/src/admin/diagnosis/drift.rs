//! The finding about a replica whose settings or users differ from its master's.

use kvd_config::{Drift, DriftSeverity, Endpoint};

use crate::admin::fields::ReplyFields;
use crate::admin::finding::{Advice, Finding, FindingCode, Severity};

pub(crate) fn compute_drift(master_info: &ReplyFields, replica_info: &ReplyFields) -> Drift {
    Drift::from_infos(&master_info.to_info_text(), &replica_info.to_info_text())
}

/// Makes each drift a warning. Returns whether another problem remains.
pub(crate) fn downgrade_drift(findings: &mut [Finding]) -> bool {
    let drift_findings = findings.iter_mut().filter(|finding| finding.code == FindingCode::Drift);
    drift_findings.for_each(|finding| finding.severity = Severity::Warning);
    findings.iter().any(Finding::is_problem)
}

/// `diff_command` is the command line that lists the differences.
pub(crate) fn build_drift_finding(drift: Drift, replica: &Endpoint, diff_command: String) -> Option<Finding> {
    let predicate = match drift.severity {
        DriftSeverity::None => return None,
        DriftSeverity::Blocker => "would refuse the master's load or users",
        _ => "differs from the master",
    };
    let message = format!("replica {replica} {predicate}: {}", drift.description);
    let advice = Advice::with_command(
        "align the servers with `config set` or `config sync`; to compare them",
        diff_command,
    );
    let create_finding =
        if drift.severity == DriftSeverity::Warning { Finding::new_warning } else { Finding::new_problem };
    Some(create_finding(FindingCode::Drift, message, advice).with_node(replica))
}
