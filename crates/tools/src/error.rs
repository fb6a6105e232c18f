//! The errors of all tools.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use kvd_config::Endpoint;
use kvd_resp::UnbalancedQuotes;

use crate::admin::{
    DrillError, DrillPreconditionError, FailoverError, ForgetError, HistoryError, RollbackError, SiteError,
};
use crate::backup::BackupError;
use crate::check::CheckError;
use crate::cluster::{ClusterError, ImportError};
use crate::demo::DemoError;
use crate::output::join_with_commas;
use crate::restore::RestoreError;

/// Why a tool failed. Each tool maps the variants to its exit codes.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// A request to the server or sentinel at `address` failed.
    #[error("{address}: {cause}")]
    Node { address: String, cause: NodeError },
    #[error("{}: {cause}", path.display())]
    File { path: PathBuf, cause: io::Error },
    #[error(transparent)]
    Input(#[from] InputError),
    /// No sentinel led to a master. There is one error per sentinel.
    #[error("cannot find the master: {}", format_distinct_errors(.0))]
    MasterDiscovery(Vec<Error>),
    /// The sentinels reply, but no master serves. `problems` is the text of the findings.
    #[error("group {group} has no master: {problems}")]
    NoMaster { group: String, problems: String },
    #[error("no sentinel replies: {}", format_node_errors(.0))]
    NoSentinel(BTreeMap<Endpoint, NodeError>),
    #[error(
        "the sentinels reject the credentials; check --sentinel-password-file and --sentinel-user: {}",
        format_node_errors(.0)
    )]
    SentinelAuthentication(BTreeMap<Endpoint, NodeError>),
    #[error("no group is named {name:?}; the sentinels monitor {}", join_with_commas(.monitored_groups))]
    UnknownGroup { name: String, monitored_groups: BTreeSet<String> },
    #[error("the sentinels monitor no group")]
    NoGroups,
    #[error(transparent)]
    Backup(#[from] BackupError),
    #[error(transparent)]
    Check(#[from] CheckError),
    #[error(transparent)]
    Restore(#[from] RestoreError),
    #[error(transparent)]
    Failover(#[from] FailoverError),
    #[error(transparent)]
    Forget(#[from] ForgetError),
    #[error(transparent)]
    History(#[from] HistoryError),
    #[error("the drill did not start: {0}")]
    DrillPrecondition(#[from] DrillPreconditionError),
    #[error(transparent)]
    Drill(#[from] DrillError),
    #[error(transparent)]
    Rollback(#[from] RollbackError),
    #[error(transparent)]
    Site(#[from] SiteError),
    #[error(transparent)]
    Cluster(#[from] ClusterError),
    #[error(transparent)]
    Import(#[from] ImportError),
    #[error(transparent)]
    Configure(#[from] crate::configure::ConfigureError),
    #[error(transparent)]
    Demo(#[from] DemoError),
    #[error(transparent)]
    Io(#[from] io::Error),
}

impl Error {
    pub(crate) fn is_authentication_failure(&self) -> bool {
        match self {
            Self::Node { cause, .. } => cause.is_authentication_failure(),
            Self::SentinelAuthentication(_) => true,
            _ => false,
        }
    }
}

/// Why a request to one server or sentinel failed.
#[derive(Clone, Debug, thiserror::Error)]
pub enum NodeError {
    #[error(transparent)]
    Io(Arc<io::Error>),
    #[error("no reply within {0:?}")]
    Timeout(Duration),
    /// The other sentinels report this one as unresponsive, so the survey did not wait for `--timeout`.
    #[error("no reply")]
    Unresponsive,
    #[error("{0}")]
    ErrorReply(String),
    #[error("unexpected reply to {command}")]
    UnexpectedReply { command: String },
    #[error("a password is required; pass --password-file or --password, or set KVD_PASSWORD")]
    PasswordRequired,
    #[error("{}; the reserved connection also failed: {}", kvd_engine::MAX_CLIENTS_ERROR, .0)]
    ReservedConnection(Arc<Error>),
    #[error("the connection was closed, which discarded the transaction")]
    TransactionDiscarded,
    #[error("the server is not currently the master")]
    NotMaster,
    #[error("a node with another id replies at its address")]
    OtherNodeId,
    #[error("the node is not a sentinel")]
    NotSentinel,
    #[error("the sentinel monitors no group named {0:?}")]
    UnknownGroup(String),
    #[error("the sentinel monitors no group")]
    NoGroups,
    #[error("the sentinel monitors several groups; pass one of {0:?} to --group")]
    AmbiguousGroup(Vec<String>),
    #[error("only kvsentinel supports SENTINEL {subcommand}")]
    UnsupportedSubcommand { subcommand: String },
}

impl NodeError {
    /// Whether the node is up, and rejects the credentials or their permissions.
    pub(crate) fn is_authentication_failure(&self) -> bool {
        // Redis before 6.0 has no specific error code for a wrong password.
        const REPLY_PREFIXES: [&str; 5] =
            ["WRONGPASS", "NOPERM", "DENIED", "ERR AUTH", "ERR invalid password"];
        match self {
            Self::PasswordRequired => true,
            Self::ErrorReply(reply) => REPLY_PREFIXES.iter().any(|prefix| reply.starts_with(prefix)),
            _ => false,
        }
    }

    /// Whether the node's host is up, and nothing listens on the port.
    pub(crate) fn is_connection_refused(&self) -> bool {
        matches!(self, Self::Io(error) if error.kind() == io::ErrorKind::ConnectionRefused)
    }
}

impl From<io::Error> for NodeError {
    fn from(error: io::Error) -> Self {
        Self::Io(Arc::new(error))
    }
}

/// An invalid argument or input line.
#[derive(Debug, thiserror::Error)]
pub enum InputError {
    #[error("--user requires --password-file, --password or KVD_PASSWORD")]
    UserWithoutPassword,
    #[error("the sentinels monitor several groups; pass one of them as GROUP: {}", join_with_commas(.0))]
    AmbiguousGroup(Vec<String>),
    #[error("{} is not supported, because it stops the server from replying to each request", .0.to_uppercase())]
    UnsupportedCommand(&'static str),
    /// A line at the prompt does not parse.
    #[error(transparent)]
    Syntax(UnbalancedQuotes),
    /// A line of standard input does not parse.
    #[error("line {line_number}: {cause}")]
    ScriptSyntax { line_number: usize, cause: UnbalancedQuotes },
}

pub(crate) fn format_distinct_errors(errors: &[Error]) -> String {
    Vec::from_iter(BTreeSet::from_iter(errors.iter().map(Error::to_string))).join("; ")
}

fn format_node_errors(errors: &BTreeMap<Endpoint, NodeError>) -> String {
    Vec::from_iter(errors.iter().map(|(address, error)| format!("{address}: {error}"))).join("; ")
}
