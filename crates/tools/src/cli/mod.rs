//! `kvd cli`: a client for the terminal and for scripts.

mod client;
mod format;
mod hot_keys;
mod keys;
mod prompt;

use std::ffi::OsString;
use std::io::{self, BufRead, IsTerminal, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use kvd_config::Endpoint;

use self::client::Client;
use self::format::OutputFormat;
use crate::connect::{ConnectionOptions, parse_endpoint, parse_seconds};
use crate::{Error, InputError, block_on};

const AFTER_HELP: &str = "\
Without a command it opens a prompt, or runs the commands on standard input, one per line.
Your commands have no timeout, unless you pass --timeout.

Exit codes:
  0  every command succeeded
  1  the server replied to a command with an error
  2  the arguments or the input were invalid
  3  connection failure, authentication failure or timeout; a pending command may have run

Examples:
  kvd cli -p 6380 SET greeting hello
  kvd cli --sentinel 10.0.0.1:26379,10.0.0.2:26379 --group orders
  kvd cli -c -h 10.0.0.1 GET user:7
  kvd cli -x SET photo <photo.jpg
  kvd cli --json HGETALL user:7";

/// The arguments of `kvd cli`.
#[derive(clap::Args)]
#[command(disable_help_flag = true, after_help = AFTER_HELP)]
pub struct Options {
    /// The server's name or address
    #[arg(short = 'h', long, default_value = "127.0.0.1")]
    host: String,
    /// The server's port
    #[arg(short = 'p', long, default_value_t = 6379)]
    port: u16,
    /// The server's Unix socket
    #[arg(short = 's', long, value_name = "PATH", conflicts_with_all = ["host", "port"])]
    socket: Option<PathBuf>,
    /// Ask these sentinels for the master
    #[arg(long, value_name = "HOST:PORT,...", value_delimiter = ',', value_parser = parse_endpoint)]
    #[arg(conflicts_with_all = ["host", "port", "socket"])]
    sentinel: Vec<Endpoint>,
    /// The group to ask for, if the sentinels monitor several
    #[arg(long, value_name = "NAME", requires = "sentinel")]
    group: Option<String>,
    /// Follow a cluster's redirects, and scan all of its masters
    #[arg(short = 'c', long, conflicts_with = "sentinel")]
    cluster: bool,
    /// The database to select
    #[arg(short = 'n', long, value_name = "NUMBER", default_value_t = 0)]
    db: u32,
    /// Use RESP2, which is the default without --json
    #[arg(short = '2', long, conflicts_with = "resp3")]
    resp2: bool,
    /// Use RESP3
    #[arg(short = '3', long)]
    resp3: bool,
    /// Take the command's last argument from standard input, byte for byte
    #[arg(short = 'x', long, requires = "command")]
    last_from_stdin: bool,
    /// Run the command this many times; -1 repeats it indefinitely
    #[arg(short = 'r', long, value_name = "TIMES", requires = "command", allow_negative_numbers = true)]
    #[arg(value_parser = clap::value_parser!(i64).range(-1..))]
    repeat: Option<i64>,
    /// The interval between repetitions, or between the batches of a scan
    #[arg(short = 'i', long, value_name = "SECONDS", value_parser = parse_seconds)]
    interval: Option<Duration>,
    /// Has no effect: an error reply always gives exit code 1
    #[arg(short = 'e', hide = true)]
    exit_on_error: bool,
    /// Has no effect: there is no warning
    #[arg(long, hide = true)]
    no_auth_warning: bool,
    /// Print help
    #[arg(long, action = clap::ArgAction::Help)]
    help: (),
    /// A command and its arguments
    #[arg(trailing_var_arg = true)]
    command: Vec<OsString>,

    /// List the keys, without blocking the server
    #[arg(long, group = "key_scan", conflicts_with = "command", help_heading = "Keys")]
    scan: bool,
    /// Count the keys of each type, and find the largest
    #[arg(long, group = "key_scan", conflicts_with = "command", help_heading = "Keys")]
    bigkeys: bool,
    /// Measure for this many seconds, and list the keys that use the most CPU time and network bytes
    #[arg(long, value_name = "SECONDS", num_args = 0..=1, default_missing_value = "5", help_heading = "Keys")]
    #[arg(conflicts_with_all = ["command", "key_scan"], value_parser = clap::value_parser!(u32).range(1..=1_000_000))]
    hotkeys: Option<u32>,
    /// Only the keys that match this glob pattern
    #[arg(long, requires = "key_scan", help_heading = "Keys")]
    pattern: Option<OsString>,
    /// The COUNT of each SCAN request
    #[arg(long, default_value_t = 500, requires = "key_scan", help_heading = "Keys")]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=100_000))]
    count: u32,

    /// Print unmodified strings, which is the default unless the output is a terminal
    #[arg(long, conflicts_with_all = ["no_raw", "json"], help_heading = "Output")]
    raw: bool,
    /// Print types, quotes and numbered lists
    #[arg(long, conflicts_with = "json", help_heading = "Output")]
    no_raw: bool,
    #[command(flatten)]
    connection: ConnectionOptions,
}

impl Options {
    fn select_output_format(&self) -> OutputFormat {
        if self.connection.json {
            OutputFormat::Json
        } else if self.no_raw || (!self.raw && io::stdout().is_terminal()) {
            OutputFormat::Readable
        } else {
            OutputFormat::Raw
        }
    }
}

/// Runs the client, and returns the exit code that `--help` documents.
pub fn run(options: Options) -> ExitCode {
    let result = Client::new(&options).and_then(|mut client| {
        if options.scan || options.bigkeys {
            block_on(keys::scan_keys(&mut client, &options))?;
        } else if let Some(seconds) = options.hotkeys {
            block_on(hot_keys::find_hot_keys(&mut client, seconds))?;
        } else if !options.command.is_empty() {
            block_on(run_arguments(&mut client, &options))?;
        } else if io::stdin().is_terminal() {
            return prompt::run(client).map(|()| false);
        } else {
            block_on(run_lines(&mut client))?;
        }
        Ok(client.has_error_reply)
    });
    let exit_code = match result {
        Ok(has_error_reply) => has_error_reply.into(),
        // The reader, such as `head`, has closed the pipe.
        Err(Error::Io(error)) if error.kind() == io::ErrorKind::BrokenPipe => 0,
        Err(error) => {
            format::print_error(&error);
            if matches!(error, Error::Node { .. } | Error::MasterDiscovery(_)) { 3 } else { 2 }
        }
    };
    ExitCode::from(exit_code)
}

async fn run_arguments(client: &mut Client, options: &Options) -> Result<(), Error> {
    let mut args = Vec::from_iter(options.command.iter().map(|arg| arg.as_bytes().to_vec()));
    if options.last_from_stdin {
        let mut last_arg = Vec::new();
        io::stdin().read_to_end(&mut last_arg)?;
        args.push(last_arg);
    }
    for iteration in 0..options.repeat.unwrap_or(1).cast_unsigned() {
        if let Some(interval) = options.interval.filter(|_| iteration > 0) {
            tokio::time::sleep(interval).await;
        }
        client.execute(&args).await?;
    }
    Ok(())
}

/// Stops at a line that does not parse, because skipping it could corrupt a transaction.
async fn run_lines(client: &mut Client) -> Result<(), Error> {
    client.get_or_connect().await?;
    for (index, line) in io::stdin().lock().split(b'\n').enumerate() {
        let line = line?;
        let line = line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&line).trim_ascii();
        if !line.starts_with(b"#") {
            let to_error = |cause| InputError::ScriptSyntax { line_number: index + 1, cause };
            client.execute(&kvd_resp::split_args(line).map_err(to_error)?).await?;
        }
    }
    Ok(())
}
