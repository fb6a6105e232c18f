//! The findings of a preflight, and the verdict that follows from them. These types define `--json`.

use std::fmt::{self, Display};

use clap::ValueEnum;
use serde::Serialize;

use super::nodes::Node;
use crate::admin::report::Role;
use crate::admin::text::{format_entry, format_optional, format_table};
use crate::{NodeError, join_with_commas};

/// docs/migration.md describes each check.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub(super) enum Check {
    Nodes,
    Versions,
    Commands,
    Options,
    Keys,
    Functions,
    Modules,
    Settings,
    ConfigFiles,
    Tls,
    Acl,
    Defaults,
}

impl Display for Check {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.to_possible_value().map_or(Ok(()), |value| f.write_str(value.get_name()))
    }
}

/// The severity of a finding, or the result of a check. Ordered from worst to best.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
enum Status {
    Blocked,
    NotChecked,
    Warning,
    Passed,
    Skipped,
}

impl Status {
    fn get_label(self) -> &'static str {
        match self {
            Self::Blocked => "BLOCKED",
            Self::NotChecked => "NOT CHECKED",
            Self::Warning => "Warning",
            Self::Passed => "Passed",
            Self::Skipped => "Skipped",
        }
    }
}

/// The discriminant is the exit code.
#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "kebab-case")]
pub(super) enum Verdict {
    Ready = 0,
    Blocked = 1,
    Incomplete = 2,
}

#[derive(Serialize)]
struct Finding {
    status: Status,
    check: Check,
    /// The command, type, module, setting or user that the finding is about.
    subject: String,
    nodes: Vec<String>,
    message: String,
    advice: String,
}

#[derive(Serialize)]
pub(super) struct NodeSummary {
    pub address: String,
    pub role: Role,
    /// `None` if the node did not reply.
    pub version: Option<String>,
}

pub(super) struct Outcome {
    pub nodes: Vec<NodeSummary>,
    skipped_checks: Vec<Check>,
    findings: Vec<Finding>,
}

/// Adds the findings of one check on one node to an [`Outcome`].
pub(super) struct Findings<'a> {
    outcome: &'a mut Outcome,
    check: Check,
    address: String,
}

impl Findings<'_> {
    /// The migration would fail, or the application would fail after it.
    pub fn add_blocker(&mut self, subject: &str, message: impl Display, advice: impl Display) {
        self.add_finding(Status::Blocked, subject, message.to_string(), advice.to_string());
    }

    pub fn add_warning(&mut self, subject: &str, message: impl Display, advice: impl Display) {
        self.add_finding(Status::Warning, subject, message.to_string(), advice.to_string());
    }

    /// The check did not cover all that it should.
    pub fn add_omission(&mut self, message: impl Display, advice: impl Display) {
        let advice = format!("{advice}, or pass --skip {}", self.check);
        self.add_finding(Status::NotChecked, "", message.to_string(), advice);
    }

    pub fn add_failure(&mut self, cause: &NodeError) {
        self.add_omission(
            cause,
            "check the connection, the credentials and the permissions that --help lists",
        );
    }

    /// Merges equal findings of several nodes.
    fn add_finding(&mut self, status: Status, subject: &str, message: String, advice: String) {
        let Self { outcome, check, address } = self;
        if outcome.is_skipped(*check) {
            return;
        }
        let is_equal = |finding: &&mut Finding| finding.check == *check && finding.message == message;
        match outcome.findings.iter_mut().find(is_equal) {
            Some(finding) if finding.nodes.contains(address) => {}
            Some(finding) => finding.nodes.push(address.clone()),
            None => {
                let nodes = vec![address.clone()];
                let subject = subject.into();
                outcome.findings.push(Finding { status, check: *check, subject, nodes, message, advice });
            }
        }
    }
}

impl Outcome {
    pub fn new(skipped_checks: &[Check]) -> Self {
        Self { nodes: Vec::new(), skipped_checks: skipped_checks.into(), findings: Vec::new() }
    }

    fn is_skipped(&self, check: Check) -> bool {
        self.skipped_checks.contains(&check)
    }

    pub fn record(&mut self, check: Check, node: &Node) -> Findings<'_> {
        self.record_at(check, &node.address)
    }

    pub fn record_at(&mut self, check: Check, address: impl Display) -> Findings<'_> {
        Findings { outcome: self, check, address: address.to_string() }
    }

    /// Unlike other findings, this one cannot be skipped: without the master, no verdict means anything.
    pub fn add_missing_master(&mut self, address: impl Display) {
        self.findings.push(Finding {
            status: Status::NotChecked,
            check: Check::Nodes,
            subject: String::new(),
            nodes: vec![address.to_string()],
            message: "no master replies".into(),
            advice: "run the preflight again once the master is reachable".into(),
        });
    }

    /// Calls `run_check` unless `check` is skipped. If it fails, the check counts as not run.
    pub async fn run(
        &mut self,
        check: Check,
        node: &Node<'_>,
        run_check: impl AsyncFnOnce(&mut Findings<'_>) -> Result<(), NodeError>,
    ) {
        if !self.is_skipped(check) {
            let mut findings = self.record(check, node);
            if let Err(cause) = run_check(&mut findings).await {
                findings.add_failure(&cause);
            }
        }
    }

    pub fn summarize(mut self) -> Summary {
        self.findings.sort_by_key(|finding| (finding.status, finding.check));
        let get_status = |check: Check| {
            // No check has run on a node that does not reply.
            let is_relevant = |finding: &&Finding| {
                finding.check == check
                    || finding.check == Check::Nodes && finding.status == Status::NotChecked
            };
            match self.findings.iter().find(is_relevant) {
                _ if self.is_skipped(check) => Status::Skipped,
                worst_finding => worst_finding.map_or(Status::Passed, |finding| finding.status),
            }
        };
        let checks =
            Check::value_variants().iter().map(|&name| CheckResult { name, status: get_status(name) });
        let checks = checks.collect();
        let verdict = match self.findings.first().map(|finding| finding.status) {
            Some(Status::Blocked) => Verdict::Blocked,
            Some(Status::NotChecked) => Verdict::Incomplete,
            _ => Verdict::Ready,
        };
        Summary { verdict, nodes: self.nodes, checks, findings: self.findings }
    }
}

#[derive(Serialize)]
struct CheckResult {
    name: Check,
    status: Status,
}

#[derive(Serialize)]
pub(super) struct Summary {
    pub verdict: Verdict,
    nodes: Vec<NodeSummary>,
    checks: Vec<CheckResult>,
    findings: Vec<Finding>,
}

impl Summary {
    pub fn format_text(&self) -> String {
        let rows = self.nodes.iter().map(|NodeSummary { address, role, version }| {
            [address.clone(), role.to_string(), format_optional(version.as_ref())]
        });
        let mut paragraphs = vec![format_table(["NODE", "ROLE", "VERSION"], rows)];
        paragraphs.extend(self.findings.iter().map(|finding| {
            let message = format!("{}: {}", finding.check, finding.message);
            [
                format_entry(finding.status.get_label(), &message),
                format_entry("  On", &finding.nodes.join(", ")),
                format_entry("  Advice", &finding.advice),
            ]
            .join("\n")
        }));
        let mut lines = Vec::new();
        for status in [Status::Passed, Status::Skipped] {
            let checks = self.checks.iter().filter(|check| check.status == status);
            let names = join_with_commas(checks.map(|check| check.name));
            lines.extend((!names.is_empty()).then(|| format_entry(status.get_label(), &names)));
        }
        let count_findings = |status| self.findings.iter().filter(|finding| finding.status == status).count();
        let verdict = match self.verdict {
            Verdict::Ready => "READY",
            Verdict::Blocked => "BLOCKED",
            Verdict::Incomplete => "INCOMPLETE",
        };
        let [blocker_count, omission_count, warning_count] =
            [Status::Blocked, Status::NotChecked, Status::Warning].map(count_findings);
        let counts =
            format!("blockers: {blocker_count}, not checked: {omission_count}, warnings: {warning_count}");
        lines.push(format_entry("Verdict", &format!("{verdict} ({counts})")));
        paragraphs.push(lines.join("\n"));
        paragraphs.join("\n\n")
    }
}
