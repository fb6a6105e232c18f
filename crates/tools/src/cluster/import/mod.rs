//! `kvd cluster import`: moves a live cluster, group or server into a kvd cluster.
//!
//! A `worker` for each master of the source reads its snapshot and stream as a replica does, and its `router`
//! assigns each write to a shard of the target. `cutover` pauses the source, drains the streams, verifies the
//! copy and sets the `fence`. The source's data never changes, so no failure loses any.

mod cutover;
mod error;
mod fence;
mod link;
mod preflight;
mod router;
mod source;
mod target;
mod verify;
mod worker;

use std::cell::OnceCell;
use std::io::stdin;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use kvd_config::Endpoint;
use serde_json::json;
use tokio::sync::{mpsc, oneshot};
use tokio::time::sleep;

use self::cutover::{Import, resume_source};
pub use self::error::{ImportError, SourceError};
use self::router::DatabaseMap;
use self::source::{Source, SourceSeed};
use self::target::Target;
use super::ClusterOptions;
use super::survey::ClusterClient;
use crate::admin::{Output, to_millis};
use crate::connect::{Credentials, parse_endpoint, parse_timeout};
use crate::{Error, escape_line, join_with_commas, listen_for_shutdown_signal};

const MONITOR_INTERVAL: Duration = Duration::from_secs(2);

pub(super) const HELP: &str = "\
It copies the source while that serves, and follows its writes. When you press Enter, it pauses them,
verifies the copy, and makes the source reject writes. Then give your clients the new addresses.
If it fails, the source keeps its data and continues to serve.

Examples:
  kvd cluster import --from 10.0.1.1:6379 --node 10.0.0.1:6379
  kvd cluster import --from-sentinel 10.0.1.1:26379 --group orders --yes

Exit codes: 0 imported, 1 refused or failed, 3 no node of the target replies, 64 invalid arguments.";

/// The connections that the TLS flags apply to.
#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum TlsSide {
    Both,
    Source,
    Target,
}

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("source").required(true))]
pub struct Options {
    /// A node of the source cluster, or a master without sentinels
    #[arg(long, value_name = "HOST:PORT", value_parser = parse_endpoint, group = "source")]
    from: Option<Endpoint>,
    /// The sentinels of the source group
    #[arg(long, value_name = "HOST:PORT,...", value_parser = parse_endpoint, value_delimiter = ',', group = "source")]
    from_sentinel: Vec<Endpoint>,
    /// The source group, if the sentinels monitor several
    #[arg(long, value_name = "NAME", conflicts_with = "from")]
    group: Option<String>,
    /// Import only this database, as database 0. Without it, the target must have every database that has keys
    #[arg(long, value_name = "NUMBER")]
    db: Option<usize>,
    /// Delete all keys of the target first, as after a failed import
    #[arg(long)]
    flush_target: bool,
    /// Cut over as soon as the target has caught up, without waiting for Enter
    #[arg(short, long)]
    yes: bool,
    /// Fail, and resume the source, if its writes would be paused for longer than this
    #[arg(long, value_name = "SECONDS", default_value = "10", value_parser = parse_timeout)]
    max_pause: Duration,
    /// Commands in use that kvd may lack, as comma-separated glob patterns
    #[arg(long, value_name = "PATTERNS", default_value = "", hide_default_value = true)]
    ignore_commands: String,
    /// Import nothing, and let the source of an earlier import accept writes again
    #[arg(long, conflicts_with_all = ["flush_target", "yes", "db"])]
    unfence: bool,
    /// The ACL user of the source
    #[arg(long, value_name = "NAME", env = "KVD_SOURCE_USER")]
    source_user: Option<String>,
    /// The source's password. The target's is never sent to the source
    #[arg(long, value_name = "PASSWORD", env = "KVD_SOURCE_PASSWORD", hide_env_values = true)]
    #[arg(allow_hyphen_values = true)]
    source_password: Option<String>,
    /// A file whose first line is the source's password; it overrides --source-password
    #[arg(long, value_name = "FILE", env = "KVD_SOURCE_PASSWORD_FILE")]
    source_password_file: Option<PathBuf>,
    /// The side that the TLS flags apply to
    #[arg(long, value_name = "SIDE", default_value = "both")]
    tls_side: TlsSide,
    #[command(flatten)]
    pub(super) cluster: ClusterOptions,
}

impl Options {
    async fn discover_source(&self, cluster: &ClusterClient) -> Result<Source, Error> {
        let mut connector = cluster.connector.with_tls_if(self.tls_side != TlsSide::Target);
        connector.credentials =
            Credentials::read(&self.source_user, &self.source_password, &self.source_password_file)?;
        let seed = match &self.from {
            Some(address) => SourceSeed::Server(address.clone()),
            None => {
                SourceSeed::Sentinels { addresses: self.from_sentinel.clone(), group: self.group.clone() }
            }
        };
        Source::discover(&connector, &seed).await.map_err(|error| match error.is_authentication_failure() {
            true => ImportError::SourceAuthentication(Box::new(error)).into(),
            false => error,
        })
    }
}

pub(super) async fn run(cluster: &ClusterClient, options: &Options, output: Output) -> Result<u8, Error> {
    let source = options.discover_source(cluster).await?;
    if options.unfence {
        fence::unfence_nodes(&source, true).await.into_iter().next().map_or(Ok(()), Err)?;
        output.print_text(
            "The source accepts writes again. It lacks those that the target has accepted since.",
        );
        output.print_json(json!({ "unfenced": true }));
        return Ok(0);
    }
    let connector = cluster.connector.with_tls_if(options.tls_side != TlsSide::Source);
    let target = Target::discover(&ClusterClient { connector, ..cluster.clone() }).await?;
    let databases = match options.db {
        Some(index) => DatabaseMap::Only(index),
        None => DatabaseMap::All { target_count: target.fetch_database_count().await? },
    };
    preflight::check_preconditions(&source, &target, databases, options).await?;
    let shutdown_signal = listen_for_shutdown_signal()?;
    if options.flush_target {
        target.call_masters(&["FLUSHALL"]).await?;
    }
    output.print_progress(format_args!(
        "Copying from {} to {} shards.",
        join_with_commas(source.iter_master_addresses()),
        target.masters.len()
    ));
    let (failure_sender, mut failures) = mpsc::unbounded_channel();
    let import = Import::start(source, target, databases, failure_sender.clone()).await?;
    let paused_source = OnceCell::new();
    let result = tokio::select! {
        biased;
        Some(error) = failures.recv() => Err(error),
        () = shutdown_signal => Err(ImportError::Interrupted.into()),
        result = run_steps(&import, options, &paused_source, failure_sender, output) => result,
    };
    match (result, paused_source.get()) {
        (Ok(outcome), source) => {
            print_outcome(&import, source.unwrap_or(&import.source), outcome, output).await;
            Ok(0)
        }
        (Err(error), source) => {
            let resume_errors =
                if let Some(source) = source { resume_source(source).await } else { Vec::new() };
            for error in resume_errors {
                eprintln!(
                    "kvd: a source node may still reject writes, so run --unfence: {}",
                    escape_line(error)
                );
            }
            output.print_progress("Keep using the source. To try again, add --flush-target.");
            Err(error)
        }
    }
}

struct Outcome {
    key_count: u64,
    outage: Duration,
}

/// Sets `paused_source` before it changes the source.
async fn run_steps(
    import: &Import,
    options: &Options,
    paused_source: &OnceCell<Source>,
    failures: mpsc::UnboundedSender<Error>,
    output: Output,
) -> Result<Outcome, Error> {
    let confirmation = (!options.yes).then(|| read_confirmation(failures));
    let wait_until_ready = async {
        import.catch_up(options.max_pause).await?;
        if let Some(confirmation) = confirmation {
            output.print_progress("The target has caught up. Press Enter to pause the source and cut over.");
            confirmation.await.or(Err(ImportError::NoConfirmation))?;
            import.catch_up(options.max_pause).await?;
        }
        Ok::<_, Error>(())
    };
    tokio::select! {
        result = wait_until_ready => result?,
        error = monitor_source(import, output) => return Err(error),
    }
    // Replicas may have joined or left since the start.
    let source = import.source.rediscover().await?;
    source.check_replica_roles().await?;
    let source = paused_source.get_or_init(|| source);
    output.print_progress("Pausing the source's writes.");
    let paused_at = Instant::now();
    let key_count = import.cut_over(source, options.max_pause).await?;
    Ok(Outcome { key_count, outage: paused_at.elapsed() })
}

/// Completes at the first line of standard input. Its end is reported to `failures` at once.
fn read_confirmation(failures: mpsc::UnboundedSender<Error>) -> oneshot::Receiver<()> {
    let (sender, receiver) = oneshot::channel();
    std::thread::spawn(move || match stdin().read_line(&mut String::new()) {
        Ok(1..) => _ = sender.send(()),
        _ => _ = failures.send(ImportError::NoConfirmation.into()),
    });
    receiver
}

fn ignore_node_error(error: Error) -> Result<(), Error> {
    if matches!(error, Error::Node { .. } | Error::NoSentinel(_)) { Ok(()) } else { Err(error) }
}

/// Prints the progress, and returns once the source has failed over or moved slots.
async fn monitor_source(import: &Import, output: Output) -> Error {
    let mut last_line = String::new();
    loop {
        sleep(MONITOR_INTERVAL).await;
        if let Err(error) = import.source.rediscover().await.map(drop).or_else(ignore_node_error) {
            return error;
        }
        let mut line = format!(
            "{} keys copied, {} writes replayed.",
            import.sum_progress(|progress| progress.key_count),
            import.sum_progress(|progress| progress.write_count),
        );
        if let deferred_count @ 1.. = import.sum_progress(|progress| progress.deferred_count) {
            line += &format!(" {deferred_count} keys must be copied at the cutover.");
        }
        if let Some(warning) = describe_cross_slot_commands(import) {
            line += &format!(" Warning: {warning}.");
        }
        if line != last_line {
            output.print_progress(&line);
            last_line = line;
        }
    }
}

fn describe_cross_slot_commands(import: &Import) -> Option<String> {
    let names = Some(import.collect_cross_slot_commands()).filter(|names| !names.is_empty())?;
    Some(format!(
        "clients send {} with keys in several slots, which a cluster rejects",
        join_with_commas(names)
    ))
}

async fn print_outcome(
    import: &Import,
    source: &Source,
    Outcome { key_count, outage }: Outcome,
    output: Output,
) {
    let mut warnings = Vec::from_iter(describe_cross_slot_commands(import));
    for error in fence::persist_fence(source).await {
        warnings.push(format!("a restart would let a source node accept writes again: {error}"));
    }
    warnings.extend(
        source.failed_nodes.iter().map(|address| format!("{address} is down and not fenced; keep it down")),
    );
    let verified_count = import.sum_progress(|progress| progress.verified_count.unwrap_or(0));
    let seeds = Vec::from_iter(import.target.masters.iter().map(|(address, _)| address.to_string()));
    let outage_ms = to_millis(outage);
    output.print_text(format_args!(
        "Imported {key_count} keys, and compared {verified_count} values. The cutover took {outage_ms} ms."
    ));
    warnings.iter().for_each(|warning| output.print_text(format_args!("Warning: {warning}.")));
    output.print_text("The source now rejects writes, but still serves its old data to readers.");
    output.print_text(format_args!("Switch your clients to {}, and then stop the source.", seeds.join(", ")));
    output.print_json(json!({
        "keys": key_count, "replayed_writes": import.sum_progress(|progress| progress.write_count),
        "verified_values": verified_count, "cutover_ms": outage_ms, "seeds": seeds, "warnings": warnings,
    }));
}
