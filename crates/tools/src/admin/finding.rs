//! A problem or warning in the status of a group or a cluster.

use std::fmt::{self, Display};

use kvd_config::Endpoint;
use serde::{Serialize, Serializer};

/// Identifies a finding for scripts. docs/operations.md and docs/cluster.md describe each code.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum FindingCode {
    WritesBlocked,
    NoMaster,
    ReplicaHalted,
    NoQuorum,
    NoCandidate,
    Degraded,
    Paused,
    FailoverInProgress,
    Disagreement,
    DuplicateId,
    Undiscovered,
    ReplicaDown,
    SentinelDown,
    ReplicaNotInSync,
    Unreachable,
    #[serde(rename = "login-refused")]
    AuthenticationFailed,
    #[serde(rename = "trouble")]
    Diagnostic,
    #[serde(rename = "disk")]
    AofWriteError,
    #[serde(rename = "stranger")]
    ForeignServer,
    #[serde(rename = "no-vote")]
    NotVoter,
    Tilt,
    #[serde(rename = "layout")]
    SinglePointOfFailure,
    Unprotected,
    Drift,
    SettingsDiffer,
    UnconfirmedHello,
    DelayFailed,
    DelayPaused,
    NodeDown,
    UnassignedSlots,
    EmptyShard,
    OpenSlot,
}

/// Problems sort before warnings.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Severity {
    /// The group is not healthy.
    Problem,
    /// The group is as healthy as its configuration allows.
    Warning,
}

/// What the operator should do about a finding.
pub(crate) struct Advice {
    pub text: String,
    /// A shell command that follows `text`, after a colon.
    pub command: Option<String>,
}

impl Advice {
    pub fn with_command(text: impl Into<String>, command: String) -> Self {
        Self { text: text.into(), command: Some(command) }
    }
}

impl<T: Into<String>> From<T> for Advice {
    fn from(text: T) -> Self {
        Self { text: text.into(), command: None }
    }
}

impl Display for Advice {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match &self.command {
            Some(command) => write!(f, "{}: {command}", self.text),
            None => f.write_str(&self.text),
        }
    }
}

impl Serialize for Advice {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

/// Code branches on `code` and `severity`. `message` and `advice` are only displayed.
#[derive(Serialize)]
pub(crate) struct Finding {
    pub severity: Severity,
    pub code: FindingCode,
    /// The address of the affected node, if the finding is about one.
    pub node: Option<String>,
    pub message: String,
    pub advice: Advice,
}

impl Finding {
    pub fn new_problem(code: FindingCode, message: impl Into<String>, advice: impl Into<Advice>) -> Self {
        Self { severity: Severity::Problem, code, node: None, message: message.into(), advice: advice.into() }
    }

    pub fn new_warning(code: FindingCode, message: impl Into<String>, advice: impl Into<Advice>) -> Self {
        Self { severity: Severity::Warning, ..Self::new_problem(code, message, advice) }
    }

    pub fn with_node(self, node: &Endpoint) -> Self {
        Self { node: Some(node.to_string()), ..self }
    }

    pub fn is_problem(&self) -> bool {
        self.severity == Severity::Problem
    }
}
