//! The `kvd cluster` subcommands.
//!
//! Most begin with a `survey` of all nodes. `report` merges their replies, and `diagnosis` adds the findings.
//! Those two, `topology`, `placement` and `balance` do no I/O.

mod balance;
mod demo;
mod diagnosis;
mod drill;
mod error;
mod failover;
mod import;
mod join;
mod node_status;
mod placement;
mod rebalance;
mod remove;
mod report;
mod status;
pub(crate) mod survey;
mod topology;

use std::process::ExitCode;
use std::time::Duration;

use kvd_config::Endpoint;
use kvd_slots::SlotSet;

pub use self::error::{ClusterError, NodeDefect};
pub use self::import::{ImportError, SourceError};
use self::survey::ClusterClient;
use crate::Error;
use crate::admin::{Output, run_and_report};
use crate::backup::{self, Deployment};
use crate::configure::{self, ConfigAction, NodeSource, UserAction};
use crate::connect::{ConnectionOptions, parse_endpoint, parse_seconds};
use crate::demo::group::Group;
use crate::restore::keys::{self, Destination, KeyOptions};

/// The minimum timeout of a command that changes the cluster. A node replies once it has taken effect, or
/// after 5 s.
const COMMAND_TIMEOUT: Duration = Duration::from_secs(15);

/// The subcommands that create, inspect and change a cluster.
#[derive(clap::Subcommand)]
pub enum Subcommand {
    /// Form a cluster from empty nodes
    #[command(after_help = join::CREATE_HELP)]
    Create(join::CreateOptions),
    /// Show every shard and node, and how to fix any problems
    #[command(after_help = status::HELP)]
    Status(status::Options),
    /// Add replicas, or a new shard
    #[command(after_help = join::ADD_HELP)]
    AddNode(join::AddOptions),
    /// Remove nodes or shards, after moving their roles and slots
    #[command(after_help = remove::HELP)]
    RemoveNode(remove::Options),
    /// Give every shard the same number of slots
    #[command(after_help = rebalance::HELP)]
    Rebalance(rebalance::Options),
    /// Switch a shard over to a replica, and wait for the outcome
    #[command(after_help = failover::HELP)]
    Failover(failover::Options),
    /// Copy chosen keys from a snapshot into the cluster
    #[command(after_help = keys::HELP)]
    RestoreKeys(RestoreKeysOptions),
    /// Show, compare and change the settings of every node
    #[command(after_help = configure::HELP)]
    Config(ConfigureOptions<ConfigAction>),
    /// Show and change the ACL users of every node, and rotate passwords
    #[command(after_help = configure::HELP)]
    User(ConfigureOptions<UserAction>),
    /// Fail a shard over while a client writes, and report the outage and any lost writes
    #[command(after_help = drill::HELP)]
    Drill(drill::Options),
    /// Move the data of a live Redis or Valkey cluster, or of a Sentinel group, into the cluster
    #[command(after_help = import::HELP)]
    Import(import::Options),
    /// Take a verified backup of every shard, archive every write, or list the backups
    #[command(after_help = backup::HELP)]
    Backup(BackupCommand),
    /// Replace the cluster's data with a backup of any slot layout, or with an earlier point in time
    #[command(after_help = backup::restore::HELP)]
    Restore(RestoreCommand),
    /// Start a cluster on loopback, kill a master and show the failover
    Demo(crate::demo::Options),
}

#[derive(clap::Args)]
struct ClusterOptions {
    /// A node through which to discover the others. List several, in case one is down
    #[arg(long, value_name = "HOST:PORT", default_value = "127.0.0.1:6379", env = "KVD_CLUSTER_NODES")]
    #[arg(value_parser = parse_endpoint, value_delimiter = ',')]
    node: Vec<Endpoint>,
    #[command(flatten)]
    connection: ConnectionOptions,
}

#[derive(clap::Args)]
pub struct BackupCommand {
    #[command(flatten)]
    options: backup::BackupOptions,
    #[command(flatten, next_help_heading = None)]
    cluster: ClusterOptions,
}

#[derive(clap::Args)]
pub struct RestoreCommand {
    #[command(flatten)]
    options: backup::restore::RestoreOptions,
    #[command(flatten, next_help_heading = None)]
    cluster: ClusterOptions,
}

#[derive(clap::Args)]
struct ChangeOptions {
    /// How long to wait at each step
    #[arg(long, value_name = "SECONDS", default_value = "60", value_parser = parse_seconds)]
    wait: Duration,
    #[command(flatten)]
    cluster: ClusterOptions,
}

#[derive(clap::Args)]
pub struct RestoreKeysOptions {
    #[command(flatten)]
    keys: KeyOptions,
    #[command(flatten)]
    cluster: ClusterOptions,
}

#[derive(clap::Args)]
#[command(mut_args(|arg| arg.global(true)))]
pub struct ConfigureOptions<A: clap::Subcommand> {
    #[command(subcommand)]
    action: A,
    #[command(flatten)]
    cluster: ClusterOptions,
}

impl ClusterOptions {
    fn run_tool(&self, tool: impl AsyncFnOnce(&ClusterClient, Output) -> Result<u8, Error>) -> ExitCode {
        let output = Output { is_json: self.connection.json };
        run_and_report("kvd", output, async {
            let cluster = ClusterClient {
                connector: self.connection.build_connector()?,
                seed_addresses: self.node.clone(),
            };
            tool(&cluster, output).await
        })
    }
}

/// Runs `subcommand`, and returns the exit code that its `--help` documents.
pub fn run(subcommand: &Subcommand) -> ExitCode {
    match subcommand {
        Subcommand::Create(options) => {
            let output = Output { is_json: options.connection.json };
            run_and_report("kvd", output, async {
                join::run_create(&options.connection.build_connector()?, options, output).await
            })
        }
        Subcommand::Status(options) => {
            options.cluster.run_tool(async |cluster, output| status::run(cluster, options, output).await)
        }
        Subcommand::AddNode(options) => options
            .change
            .cluster
            .run_tool(async |cluster, output| join::run_add(cluster, options, output).await),
        Subcommand::RemoveNode(options) => options
            .change
            .cluster
            .run_tool(async |cluster, output| remove::run(cluster, options, output).await),
        Subcommand::Rebalance(options) => options
            .change
            .cluster
            .run_tool(async |cluster, output| rebalance::run(cluster, options, output).await),
        Subcommand::Failover(options) => options
            .change
            .cluster
            .run_tool(async |cluster, output| failover::run(cluster, options, output).await),
        Subcommand::RestoreKeys(options) => options.cluster.run_tool(async |cluster, output| {
            keys::run(Destination::Cluster(cluster), &options.keys, output).await
        }),
        Subcommand::Config(options) => options
            .cluster
            .run_tool(async |cluster, output| options.action.run(NodeSource::Cluster(cluster), output).await),
        Subcommand::User(options) => options
            .cluster
            .run_tool(async |cluster, output| options.action.run(NodeSource::Cluster(cluster), output).await),
        Subcommand::Drill(options) => {
            options.cluster.run_tool(async |cluster, output| drill::run(cluster, options, output).await)
        }
        Subcommand::Import(options) => {
            options.cluster.run_tool(async |cluster, output| import::run(cluster, options, output).await)
        }
        Subcommand::Backup(command) => command.cluster.run_tool(async |cluster, output| {
            backup::run_backup(Deployment::Cluster(cluster.clone()), &command.options, output).await
        }),
        Subcommand::Restore(command) => command.cluster.run_tool(async |cluster, output| {
            backup::restore::run_restore(Deployment::Cluster(cluster.clone()), &command.options, output).await
        }),
        Subcommand::Demo(options) => run_and_report("kvd", Output { is_json: false }, async {
            let prepare_group = || Group::prepare_cluster(demo::NODE_COUNT);
            crate::demo::run_and_clean_up(options, prepare_group, demo::run_demo, demo::list_next_commands)
                .await
                .map(|()| 0)
        }),
    }
}

/// Returns `command`, followed by the first and the last slot of each range.
fn format_slot_ranges(command: &[&str], slots: &SlotSet) -> Vec<String> {
    let bounds = slots.ranges().flat_map(|range| [range.start().to_string(), range.end().to_string()]);
    command.iter().map(|word| word.to_string()).chain(bounds).collect()
}
