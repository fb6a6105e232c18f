//! The sentinel.

use std::ffi::OsString;
use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};
use kvd_config::Program;
use kvd_tools::{admin, demo, manual};

/// Monitors groups of Redis-compatible servers, and replaces a master that fails.
#[derive(Parser)]
#[command(
    name = "kvsentinel",
    version,
    args_conflicts_with_subcommands = true,
    arg_required_else_help = true
)]
#[command(disable_version_flag = true)]
#[command(
    override_usage = "kvsentinel [--check-config] [FILE] [--SETTING VALUE...]...\n       kvsentinel <COMMAND>"
)]
struct Arguments {
    /// Print the version
    #[arg(short = 'v', long, action = clap::ArgAction::Version)]
    version: (),
    #[command(subcommand)]
    tool: Option<Tool>,
    /// A config file in sentinel.conf syntax or YAML, then settings that override it, such as --port 26380.
    /// With --check-config, they and the files that they name are checked, and nothing starts
    #[arg(value_name = "FILE", allow_hyphen_values = true, trailing_var_arg = true)]
    config: Vec<OsString>,
}

#[derive(Subcommand)]
enum Tool {
    #[command(flatten)]
    Admin(Box<admin::Subcommand>),
    /// Start a group on loopback, kill its master and show the failover
    Demo(demo::Options),
    #[command(flatten)]
    Manual(manual::Subcommand),
}

fn run(arguments: Arguments) -> anyhow::Result<ExitCode> {
    match arguments.tool {
        Some(Tool::Admin(tool)) => {
            let (server, sentinel) = (kvd_server::list_commands(), kvd_sentinel::list_commands());
            return Ok(admin::run(&tool, admin::DaemonCommands { server, sentinel }));
        }
        Some(Tool::Demo(options)) => demo::run(options)?,
        Some(Tool::Manual(tool)) => manual::run(tool, Arguments::command())?,
        None => kvd_sentinel::run(kvd_config::load_config(Program::Sentinel, arguments.config)?)?,
    }
    Ok(ExitCode::SUCCESS)
}

fn main() -> ExitCode {
    let is_operator_command = || {
        std::env::args_os()
            .nth(1)
            .is_some_and(|argument| admin::Subcommand::has_subcommand(&argument.to_string_lossy()))
    };
    match Arguments::try_parse() {
        Ok(arguments) => run(arguments).unwrap_or_else(|error| {
            eprintln!("kvsentinel: {error}");
            ExitCode::FAILURE
        }),
        Err(error) if error.use_stderr() && is_operator_command() => {
            let _ = error.print();
            ExitCode::from(admin::EXIT_USAGE)
        }
        Err(error) => error.exit(),
    }
}
