//! Backups, the continuous archive and restores, for a group or a cluster.
//!
//! | Module | Its job |
//! |---|---|
//! | `catalog`, `segment`, `retention` | The formats, the restorable points and what expires. No I/O. |
//! | `repository`, `deployment` | A directory or a bucket; a group or a cluster |
//! | `create`, `download`, `verify` | Taking a backup |
//! | `archiver` | `--archive` |
//! | `inspect` | `--list` and `--verify` |
//! | `restore`, `fetch`, `partition`, `replace` | Restoring |

mod archiver;
mod catalog;
mod create;
mod deployment;
mod download;
mod error;
mod fetch;
mod inspect;
mod partition;
mod replace;
mod repository;
pub(crate) mod restore;
mod retention;
mod segment;
pub(crate) mod task;
mod verify;

use std::time::Duration;

use kvd_config::Endpoint;

use self::archiver::Archiver;
use self::create::BackupJob;
pub(crate) use self::deployment::Deployment;
pub use self::error::{BackupError, ManifestError};
pub(crate) use self::repository::is_repository;
use self::repository::{Repository, RepositoryOptions};
use self::retention::RetentionPolicy;
use crate::admin::Output;
use crate::connect::parse_timeout;
use crate::{Error, NodeError, listen_for_shutdown_signal};

pub(crate) const HELP: &str = "\
A backup has every write that was acknowledged before it began. It is taken from a replica, read back and
checked, and only then listed. S3 takes AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY, AWS_REGION and
AWS_ENDPOINT_URL from the environment.

Exit codes: 0 success, 1 failed or found damage, 2 no master serves, 3 nothing replies.";

#[derive(clap::Args)]
pub(crate) struct BackupOptions {
    /// A directory, or s3://BUCKET/PREFIX
    #[arg(long, value_name = "REPOSITORY", env = "KVD_REPOSITORY")]
    to: String,
    /// Archive every write until stopped, so that any point in time can be restored
    #[arg(long, conflicts_with_all = ["list", "verify", "take_over"])]
    archive: bool,
    /// How often the archived writes are stored
    #[arg(long, value_name = "SECONDS", default_value = "5", value_parser = parse_timeout, requires = "archive")]
    archive_interval: Duration,
    /// List the backups, and the periods that can be restored
    #[arg(long)]
    list: bool,
    /// Like --list, but first read and check every file
    #[arg(long)]
    verify: bool,
    /// Continue the backups of a group or cluster that this one has replaced
    #[arg(long, conflicts_with_all = ["list", "verify"])]
    take_over: bool,
    #[command(flatten)]
    repository: RepositoryOptions,
    #[command(flatten)]
    retention: RetentionPolicy,
}

/// Recognizes the reply of a server without `DATASET`.
fn explain_unknown_command(server: &Endpoint, error: Error) -> Error {
    match &error {
        Error::Node { cause: NodeError::ErrorReply(reply), .. }
            if reply.starts_with("ERR unknown command") =>
        {
            BackupError::UnsupportedServer(server.clone()).into()
        }
        _ => error,
    }
}

pub(crate) async fn run_backup(
    deployment: Deployment,
    options: &BackupOptions,
    output: Output,
) -> Result<u8, Error> {
    if options.list || options.verify {
        let repository = Repository::open(&options.to, &options.repository, deployment.get_name()).await?;
        return inspect::list_backups(&repository, options.verify, output).await;
    }
    let (deployment, name) = &deployment.discover().await?;
    // This precedes every access to the repository, so that an alert fires even if no run ever succeeds.
    if let Ok(layout) = deployment.fetch_layout().await {
        let name = options.repository.name.as_deref().unwrap_or(name);
        let event = if options.archive { "EXPECT-ARCHIVE" } else { "EXPECT-BACKUP" };
        deployment.report_event(&layout, name, event, kvd_net::unix_millis() * 1000).await;
    }
    let repository = &Repository::create(&options.to, &options.repository, name).await?;
    let job =
        BackupJob { deployment, repository, retention: options.retention, takes_over: options.take_over };
    if options.archive {
        return Archiver::new(job, options.archive_interval).run().await.map(|()| 0);
    }
    let outcome = job.run(listen_for_shutdown_signal()?).await?;
    output.print_text(&outcome);
    output.print_json(serde_json::json!({
        "name": repository.get_name(),
        "backup": inspect::describe_backup(&outcome.backup),
        "deleted": outcome.deleted_ids,
        "deleted_segments": outcome.deleted_segment_count,
    }));
    Ok(0)
}
