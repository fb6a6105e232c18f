//! The data server.

use std::ffi::OsString;
use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};
use kvd_config::Program;
use kvd_tools::{admin, check, cli, cluster, manual, restore};

#[global_allocator]
static ALLOCATOR: kvd_storage::memory::CountingAllocator<tikv_jemallocator::Jemalloc> =
    kvd_storage::memory::CountingAllocator(tikv_jemallocator::Jemalloc);

/// jemalloc reads its options from this symbol. With one arena, what the loading thread allocated can be
/// reused by the others. Free pages go back to the system within a second, so that the process stays
/// near `maxmemory`. Large blocks get no extra page to stagger them in the cache, and a thread
/// keeps few of the sizes that a growing table leaves behind.
#[allow(unsafe_code)]
// SAFETY: jemalloc declares the symbol as a pointer to a C string, and defines it only weakly.
#[unsafe(export_name = "_rjem_malloc_conf")]
static ALLOCATOR_OPTIONS: &[u8; 84] =
    b"narenas:1,dirty_decay_ms:1000,cache_oblivious:false,tcache_ncached_max:5120-14336:2\0";

const EXAMPLES: &str = "\
Examples:
  kvd
  kvd /etc/kvd/kvd.conf
  kvd --check-config /etc/kvd/kvd.conf
  kvd kvd.yaml --port 6380 --replicaof 127.0.0.1 6379";

/// A Redis-compatible data server.
#[derive(Parser)]
#[command(name = "kvd", version, disable_version_flag = true, after_help = EXAMPLES)]
#[command(override_usage = "kvd [--check-config] [FILE] [--SETTING VALUE...]...\n       kvd <COMMAND>")]
#[command(args_conflicts_with_subcommands = true)]
struct Arguments {
    /// Print the version
    #[arg(short = 'v', long, action = clap::ArgAction::Version)]
    version: (),

    #[command(subcommand)]
    tool: Option<Tool>,

    /// A file in redis.conf syntax, or in YAML if it ends in .yaml or .yml; then any settings, which override it.
    /// With --check-config, they and the files that they name are checked, and nothing starts
    #[arg(value_name = "FILE and SETTINGS", allow_hyphen_values = true, trailing_var_arg = true)]
    configuration: Vec<OsString>,
}

#[derive(Subcommand)]
enum Tool {
    /// Send commands to a server, from a prompt or a script
    Cli(Box<cli::Options>),
    /// Verify a snapshot or an AOF, summarise its data, or repair it
    Check(check::Options),
    /// Write a snapshot of a past moment, from an AOF and its history
    Restore(restore::Options),
    /// Create, inspect and change a cluster
    #[command(subcommand)]
    Cluster(Box<cluster::Subcommand>),
    #[command(flatten)]
    Manual(manual::Subcommand),
}

fn run(arguments: Arguments) -> anyhow::Result<ExitCode> {
    match arguments.tool {
        Some(Tool::Cli(options)) => return Ok(cli::run(*options)),
        Some(Tool::Check(options)) => return Ok(check::run(&options)),
        Some(Tool::Restore(options)) => return Ok(restore::run(&options)),
        Some(Tool::Cluster(tool)) => return Ok(cluster::run(&tool)),
        Some(Tool::Manual(tool)) => manual::run(tool, Arguments::command())?,
        None => kvd_server::run(kvd_config::load_config(Program::Server, arguments.configuration)?)?,
    }
    Ok(ExitCode::SUCCESS)
}

fn main() -> ExitCode {
    match Arguments::try_parse() {
        Ok(arguments) => run(arguments).unwrap_or_else(|error| {
            eprintln!("kvd: {error}");
            ExitCode::FAILURE
        }),
        Err(error)
            if error.use_stderr() && std::env::args_os().nth(1).is_some_and(|name| name == "cluster") =>
        {
            let _ = error.print();
            ExitCode::from(admin::EXIT_USAGE)
        }
        Err(error) => error.exit(),
    }
}
