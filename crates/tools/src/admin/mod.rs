//! The `kvsentinel` subcommands that inspect and administer a group.
//!
//! Each begins with a `survey` of all sentinels. `merge` combines their views into a `Report`, and
//! `diagnosis` adds the findings. Those two do no I/O.

pub(crate) mod canary;
pub(crate) mod diagnosis;
pub(crate) mod drill;
mod failover;
pub(crate) mod fields;
pub(crate) mod finding;
pub(crate) mod format;
mod history;
mod maintenance;
mod merge;
mod preflight;
pub(crate) mod report;
mod restore_keys;
pub(crate) mod rollback;
mod site;
mod status;
pub(crate) mod survey;
pub(crate) mod text;

use std::fmt::Display;
use std::process::ExitCode;
use std::time::Duration;

use kvd_config::Endpoint;
use serde::Serialize;

pub use self::drill::{DrillError, DrillPreconditionError};
pub use self::failover::FailoverError;
pub use self::history::HistoryError;
pub use self::maintenance::ForgetError;
pub use self::preflight::DaemonCommands;
pub use self::rollback::RollbackError;
pub use self::site::SiteError;
use self::survey::SentinelClient;
use crate::backup::{self, Deployment};
use crate::cluster::ClusterError;
use crate::configure::{self, ConfigAction, ConfigureError, NodeSource, UserAction};
use crate::connect::{ConnectionOptions, parse_endpoint};
use crate::{Error, block_on, escape_line, print_line};

/// The exit code for invalid arguments. The usual 2 would tell a script that there is no master.
pub const EXIT_USAGE: u8 = 64;
const EXIT_FAILURE: u8 = 1;
const EXIT_NO_MASTER: u8 = 2;
/// No sentinel, or no node of a cluster, replies.
const EXIT_UNREACHABLE: u8 = 3;
const JSON_FORMAT_VERSION: u32 = 1;
/// The interval between surveys while waiting for a condition.
pub(crate) const POLL_INTERVAL: Duration = Duration::from_millis(50);

/// The subcommands that inspect and administer a group.
#[derive(clap::Subcommand)]
pub enum Subcommand {
    /// Show every node, whether the group can fail over, and how to fix any problems
    #[command(after_help = status::HELP)]
    Status(status::Options),
    /// Print the master's HOST:PORT, for scripts
    #[command(after_help = "Exit codes: 0 printed, 2 no master serves, 3 no sentinel replies.")]
    Master(GroupOptions),
    /// Switch over to a replica, and wait for the outcome
    #[command(after_help = failover::HELP)]
    Failover(failover::Options),
    /// Make an asynchronous replica the master, after the loss of the first site
    #[command(after_help = site::HELP)]
    PromoteSite(site::Options),
    /// Suspend automatic failover on every sentinel, until `resume`
    #[command(after_help = maintenance::HELP)]
    Pause(GroupOptions),
    /// Resume automatic failover
    #[command(after_help = maintenance::HELP)]
    Resume(GroupOptions),
    /// Remove a decommissioned replica or sentinel from every sentinel
    #[command(after_help = maintenance::HELP)]
    Forget(maintenance::ForgetOptions),
    /// Show, compare and change the settings of every node
    #[command(after_help = configure::HELP)]
    Config(ConfigureOptions<ConfigAction>),
    /// Show and change the ACL users of every node, and rotate passwords
    #[command(after_help = configure::HELP)]
    User(ConfigureOptions<UserAction>),
    /// List past failovers, with their causes and the time of each step
    History(history::Options),
    /// Copy chosen keys from a snapshot into the group
    #[command(after_help = crate::restore::keys::HELP)]
    RestoreKeys(restore_keys::Options),
    /// Fail over while a client writes, and report the outage and any lost writes
    #[command(after_help = drill::HELP)]
    Drill(drill::Options),
    /// List what would block or break the migration of a Redis or Valkey group
    #[command(after_help = preflight::HELP)]
    Preflight(preflight::Options),
    /// Undo a migration's switchover: make a Redis or Valkey replica the master
    #[command(after_help = rollback::HELP)]
    Rollback(rollback::Options),
    /// Take a verified backup, archive every write, or list the backups
    #[command(after_help = backup::HELP)]
    Backup(BackupCommand),
    /// Replace the group's data with a backup, or with an earlier point in time
    #[command(after_help = backup::restore::HELP)]
    Restore(RestoreCommand),
}

#[derive(clap::Args)]
pub struct BackupCommand {
    #[command(flatten)]
    options: backup::BackupOptions,
    #[command(flatten, next_help_heading = None)]
    target: GroupOptions,
}

#[derive(clap::Args)]
pub struct RestoreCommand {
    /// The group's name. Optional if the sentinels monitor only one group
    #[arg(long)]
    group: Option<String>,
    #[command(flatten)]
    options: backup::restore::RestoreOptions,
    #[command(flatten, next_help_heading = None)]
    sentinel_options: SentinelOptions,
}

#[derive(clap::Args)]
struct SentinelOptions {
    /// A sentinel through which to discover the others. List several, in case one is down
    #[arg(long, value_name = "HOST:PORT", default_value = "127.0.0.1:26379", env = "KVSENTINEL_ADDRESSES")]
    #[arg(value_parser = parse_endpoint, value_delimiter = ',')]
    sentinel: Vec<Endpoint>,
    #[command(flatten)]
    connection: ConnectionOptions,
}

#[derive(clap::Args)]
pub struct GroupOptions {
    /// The group's name. Optional if the sentinels monitor only one group
    group: Option<String>,
    #[command(flatten)]
    sentinel_options: SentinelOptions,
}

#[derive(clap::Args)]
#[command(mut_args(|arg| arg.global(true)))]
pub struct ConfigureOptions<A: clap::Subcommand> {
    #[command(subcommand)]
    action: A,
    /// The group's name. Optional if the sentinels monitor only one group
    #[arg(long, value_name = "NAME")]
    group: Option<String>,
    #[command(flatten)]
    sentinel_options: SentinelOptions,
}

/// Prints either text or JSON, never both.
#[derive(Clone, Copy)]
pub(crate) struct Output {
    pub is_json: bool,
}

impl Output {
    pub fn print_text(self, line: impl Display) {
        if !self.is_json {
            print_line(escape_line(line));
        }
    }

    /// With JSON, prints the line to standard error.
    pub fn print_progress(self, line: impl Display) {
        if self.is_json { eprintln!("{}", escape_line(line)) } else { self.print_text(line) }
    }

    pub fn print_json(self, object: impl Serialize) {
        if self.is_json {
            print_line(to_versioned_json(object));
        }
    }
}

/// Adds the `format` key to `object`, which must serialise as a JSON object.
fn to_versioned_json(object: impl Serialize) -> String {
    #[derive(Serialize)]
    struct Versioned<T> {
        format: u32,
        #[serde(flatten)]
        object: T,
    }
    serde_json::to_string(&Versioned { format: JSON_FORMAT_VERSION, object }).unwrap_or_default()
}

impl Subcommand {
    fn sentinel_options(&self) -> &SentinelOptions {
        match self {
            Subcommand::Status(options) => &options.sentinel_options,
            Subcommand::Master(target) | Subcommand::Pause(target) | Subcommand::Resume(target) => {
                &target.sentinel_options
            }
            Subcommand::Failover(options) => &options.target.sentinel_options,
            Subcommand::PromoteSite(options) => &options.target.sentinel_options,
            Subcommand::Config(options) => &options.sentinel_options,
            Subcommand::User(options) => &options.sentinel_options,
            Subcommand::Forget(options) => &options.sentinel_options,
            Subcommand::History(options) => &options.target.sentinel_options,
            Subcommand::RestoreKeys(options) => &options.sentinel_options,
            Subcommand::Drill(options) => &options.target.sentinel_options,
            Subcommand::Preflight(options) => &options.target.sentinel_options,
            Subcommand::Rollback(options) => &options.target.sentinel_options,
            Subcommand::Backup(command) => &command.target.sentinel_options,
            Subcommand::Restore(command) => &command.sentinel_options,
        }
    }

    async fn run(&self, daemon_commands: DaemonCommands, output: Output) -> Result<u8, Error> {
        let SentinelOptions { sentinel, connection } = self.sentinel_options();
        let sentinels =
            &SentinelClient { connector: connection.build_connector()?, seed_addresses: sentinel.clone() };
        match self {
            Subcommand::Status(options) => status::run(sentinels, options, output).await,
            Subcommand::Master(target) => {
                status::print_master(sentinels, target.group.as_deref(), output).await
            }
            Subcommand::Failover(options) => failover::run(sentinels, options, output).await,
            Subcommand::PromoteSite(options) => site::run(sentinels, options, output).await,
            Subcommand::Pause(target) => {
                maintenance::set_paused(sentinels, target.group.as_deref(), true, output).await
            }
            Subcommand::Resume(target) => {
                maintenance::set_paused(sentinels, target.group.as_deref(), false, output).await
            }
            Subcommand::Config(options) => {
                options.action.run(NodeSource::Group(sentinels, options.group.as_deref()), output).await
            }
            Subcommand::User(options) => {
                options.action.run(NodeSource::Group(sentinels, options.group.as_deref()), output).await
            }
            Subcommand::Forget(options) => maintenance::forget(sentinels, options, output).await,
            Subcommand::History(options) => history::run(sentinels, options, output).await,
            Subcommand::RestoreKeys(options) => restore_keys::run(sentinels, options, output).await,
            Subcommand::Drill(options) => drill::run(sentinels, options, output).await,
            Subcommand::Preflight(options) => {
                preflight::run(sentinels, options, daemon_commands, output).await
            }
            Subcommand::Rollback(options) => rollback::run(sentinels, options, output).await,
            Subcommand::Backup(BackupCommand { options, target }) => {
                let deployment =
                    Deployment::Group { sentinels: sentinels.clone(), name: target.group.clone() };
                backup::run_backup(deployment, options, output).await
            }
            Subcommand::Restore(RestoreCommand { options, group, .. }) => {
                let deployment = Deployment::Group { sentinels: sentinels.clone(), name: group.clone() };
                backup::restore::run_restore(deployment, options, output).await
            }
        }
    }
}

/// Runs `subcommand`, and returns the exit code that its `--help` documents.
pub fn run(subcommand: &Subcommand, daemon_commands: DaemonCommands) -> ExitCode {
    let output = Output { is_json: subcommand.sentinel_options().connection.json };
    run_and_report("kvsentinel", output, subcommand.run(daemon_commands, output))
}

/// Runs `tool`, which returns an exit code. If it fails, prints the error after the name of `program`.
pub(crate) fn run_and_report(
    program: &str,
    output: Output,
    tool: impl Future<Output = Result<u8, Error>>,
) -> ExitCode {
    ExitCode::from(block_on(tool).unwrap_or_else(|error| {
        output.print_json(serde_json::json!({ "error": error.to_string(), "code": get_error_code(&error) }));
        eprintln!("{program}: {}", escape_line(&error));
        get_exit_code(&error)
    }))
}

/// Identifies the errors that a script cannot distinguish by the exit code.
fn get_error_code(error: &Error) -> Option<&'static str> {
    match error {
        Error::Forget(ForgetError::UnknownNode { .. }) | Error::Cluster(ClusterError::UnknownNode(_)) => {
            Some("unknown-node")
        }
        Error::Configure(ConfigureError::NeedsRestart(_)) => Some("needs-restart"),
        Error::Configure(ConfigureError::PerNode(_)) => Some("per-node"),
        _ => None,
    }
}

fn get_exit_code(error: &Error) -> u8 {
    match error {
        Error::NoSentinel(_) | Error::SentinelAuthentication(_) | Error::Cluster(ClusterError::NoNode(_)) => {
            EXIT_UNREACHABLE
        }
        Error::NoMaster { .. }
        | Error::UnknownGroup { .. }
        | Error::NoGroups
        | Error::DrillPrecondition(_) => EXIT_NO_MASTER,
        Error::File { .. } | Error::Input(_) => EXIT_USAGE,
        Error::Configure(ConfigureError::Usage(_) | ConfigureError::SecretArgument(_)) => EXIT_USAGE,
        Error::Configure(ConfigureError::NoNode(_)) => EXIT_UNREACHABLE,
        _ => EXIT_FAILURE,
    }
}

pub(crate) fn to_millis(duration: Duration) -> u64 {
    duration.as_millis().try_into().unwrap_or(u64::MAX)
}
