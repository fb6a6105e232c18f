//! `kvsentinel preflight`: lists what would block or break the migration of a Redis or Valkey group.
//!
//! It sends only commands that read. What kvd supports comes from its own command tables and parsers.

mod acl;
mod commands;
mod data;
mod grammar;
mod nodes;
mod options;
mod outcome;
mod settings;

use std::path::PathBuf;
use std::time::Duration;

use kvd_config::{Endpoint, Settings};
use kvd_engine::{Command, CommandTable, EngineMode};

use self::nodes::Node;
use self::outcome::{Check, Outcome};
use super::report::Role;
use super::survey::SentinelClient;
use super::{GroupOptions, Output};
use crate::connect::{parse_endpoint, parse_seconds};
use crate::{Error, print_line};

pub(super) const HELP: &str = "\
Nothing is changed, and no key, value or password is printed. The user needs read access to the servers:
+info +select +scan +type +monitor +config|get +acl|list +client|list +command|docs +function|list ~*.

Examples:
  kvsentinel preflight orders
  kvsentinel preflight --server 10.0.0.1:6379 --config-file redis.conf

Exit codes: 0 ready, 1 blocked, 2 a check could not run or there is no such group, 3 no sentinel replies.";

#[derive(clap::Args)]
pub struct Options {
    /// Start from this server instead of the sentinels. Its master and replicas are checked too
    #[arg(long, value_name = "HOST:PORT", value_parser = parse_endpoint, conflicts_with = "group")]
    server: Option<Endpoint>,
    /// A copy of a server's config file; repeat it for each [default: the files of the servers on this host]
    #[arg(long, value_name = "FILE")]
    config_file: Vec<PathBuf>,
    /// A copy of a sentinel's config file; repeat it for each [default: the files of the sentinels on this host]
    #[arg(long, value_name = "FILE")]
    sentinel_config_file: Vec<PathBuf>,
    /// How long to sample a server's requests with MONITOR, if a command in use has options that kvd lacks
    #[arg(long, value_name = "SECONDS", default_value = "2", value_parser = parse_seconds)]
    sample_time: Duration,
    /// The time limit for scanning the master's keys
    #[arg(long, value_name = "SECONDS", default_value = "60", value_parser = parse_seconds)]
    scan_time: Duration,
    /// Commands whose use is only a warning, as comma-separated glob patterns
    #[arg(long, value_name = "PATTERNS", default_value = "", hide_default_value = true)]
    ignore_commands: String,
    /// Checks to leave out. They are reported as skipped, and do not affect the exit code
    #[arg(long, value_name = "CHECK", value_delimiter = ',')]
    skip: Vec<Check>,
    #[command(flatten)]
    pub(super) target: GroupOptions,
}

/// The commands that the two daemons add to the engine's.
#[derive(Clone, Copy)]
pub struct DaemonCommands {
    pub server: &'static [Command],
    pub sentinel: &'static [Command],
}

impl DaemonCommands {
    /// Builds the table of the daemon that replaces a node with `role`.
    fn build_table(self, role: Role) -> CommandTable {
        match role {
            Role::Sentinel => CommandTable::new(EngineMode::Sentinel, self.sentinel),
            Role::Master | Role::Replica => CommandTable::new(EngineMode::Server, self.server),
        }
    }
}

pub(super) async fn run(
    sentinels: &SentinelClient,
    options: &Options,
    daemon_commands: DaemonCommands,
    output: Output,
) -> Result<u8, Error> {
    let mut outcome = Outcome::new(&options.skip);
    let nodes = match &options.server {
        Some(address) => nodes::discover_from_server(&sentinels.connector, address, &mut outcome).await,
        None => {
            nodes::discover_from_sentinels(sentinels, options.target.group.as_deref(), &mut outcome).await?
        }
    };
    for node in nodes.iter().filter(|node| !node.info.is_kvd()) {
        check_node(node, options, daemon_commands, &mut outcome).await;
    }
    let summary = outcome.summarize();
    match output.is_json {
        true => output.print_json(&summary),
        false => print_line(summary.format_text()),
    }
    Ok(summary.verdict as u8)
}

async fn check_node(
    node: &Node<'_>,
    options: &Options,
    daemon_commands: DaemonCommands,
    outcome: &mut Outcome,
) {
    let table = &daemon_commands.build_table(node.role);
    nodes::check_version(node, &mut outcome.record(Check::Versions, node));

    let usages = commands::fetch_usages(node).await;
    outcome
        .run(Check::Commands, node, async |findings| {
            let usages = usages.as_ref().map_err(Clone::clone)?;
            commands::check_commands(node, table, usages, &options.ignore_commands, findings).await
        })
        .await;
    let mut running_settings = None;
    if node.role != Role::Sentinel {
        outcome
            .run(Check::Options, node, async |findings| {
                let usages = usages.as_ref().map_err(Clone::clone)?;
                options::check_options(node, table, usages, options.sample_time, findings).await
            })
            .await;
        outcome.run(Check::Modules, node, async |findings| data::check_modules(node, findings).await).await;
        match settings::fetch_settings(node).await {
            Ok((settings, errors)) => {
                settings::report_config_errors(&errors, &mut outcome.record(Check::Settings, node));
                running_settings = Some(settings);
            }
            Err(cause) => {
                outcome.record(Check::Settings, node).add_failure(&cause);
                outcome.record(Check::Defaults, node).add_failure(&cause);
            }
        }
    }
    if node.role == Role::Master {
        outcome
            .run(Check::Keys, node, async |findings| {
                data::check_keys(node, options.scan_time, findings).await
            })
            .await;
        outcome
            .run(Check::Functions, node, async |findings| data::check_functions(node, findings).await)
            .await;
    }
    let running_settings = running_settings.as_ref();
    outcome
        .run(Check::Acl, node, async |findings| {
            acl::check_acl(node, table, running_settings, options.server.is_none(), findings).await
        })
        .await;

    let file_copies =
        if node.role == Role::Sentinel { &options.sentinel_config_file } else { &options.config_file };
    let configs = settings::check_config_files(node, file_copies, daemon_commands, outcome);
    let uses_tls = |settings: &Settings| settings.tls_port != 0 || settings.tls_replication;
    if running_settings.is_some_and(uses_tls) && !configs.iter().any(|config| uses_tls(&config.settings)) {
        let advice = "run `kvd --check-config` with the server's flags";
        outcome
            .record(Check::Tls, node)
            .add_omission("no config file that was read has the TLS settings", advice);
    }
    // Of several copies, it is unknown which is this node's.
    let own_config = configs.first().filter(|_| configs.len() == 1);
    settings::check_defaults(node, running_settings, own_config, &mut outcome.record(Check::Defaults, node));
}
