//! `kvsentinel restore` and `kvd cluster restore`, and a repository as the source of `kvd restore`.

use std::io::{IsTerminal, stdin};
use std::path::{Path, PathBuf};
use std::time::Duration;

use kvd_config::Endpoint;
use kvd_slots::SlotSet;
use tempfile::TempDir;

use super::catalog::format_time;
use super::deployment::{Deployment, Layout, retry_until_timeout};
use super::error::BackupError;
use super::fetch::{Plan, SnapshotFile, replay_source};
use super::partition::{ShardFile, partition_snapshots};
use super::replace::replace_data;
use super::repository::{Repository, RepositoryOptions, is_repository};
use super::task::{Progress, log_line, run_blocking, run_until_signal};
use crate::admin::Output;
use crate::admin::fields::ReplyFields;
use crate::check::to_file_error;
use crate::connect::parse_seconds;
use crate::restore::output::OutputFile;
use crate::restore::{ReplayOptions, Until};
use crate::{Error, listen_for_shutdown_signal};

pub(crate) const HELP: &str = "\
Without --until and --backup, a repository's newest backup is restored with all of the archive after it.

Every server keeps running. Writes wait while a master loads the snapshot beside its data. It then swaps
the two, and keeps the old data in a directory preserved-TIME. The replicas take a full sync.

Exit codes: 0 restored, 1 refused or failed, 2 no master serves, 3 nothing replies.";

// A doc comment here would appear in --help.
#[derive(clap::Args, Clone)]
pub(crate) struct SourceOptions {
    #[command(flatten)]
    repository: RepositoryOptions,
    /// Restore this backup of the repository. Without --until, no archived write is added
    #[arg(long, value_name = "ID")]
    backup: Option<String>,
    /// Where the snapshots are prepared. It needs space for two copies, and for the archived writes
    #[arg(long, value_name = "DIRECTORY", env = "TMPDIR", default_value = "/var/tmp")]
    temp_dir: PathBuf,
}

#[derive(clap::Args)]
pub(crate) struct RestoreOptions {
    /// A repository (a directory, or s3://BUCKET/PREFIX), a snapshot, or an AOF directory
    source: PathBuf,
    /// Replace the data without asking
    #[arg(long)]
    yes: bool,
    /// Read and check the source, and change nothing
    #[arg(long)]
    dry_run: bool,
    /// How long to wait for the replicas to sync
    #[arg(long, value_name = "SECONDS", default_value = "600", value_parser = parse_seconds)]
    wait: Duration,
    #[command(flatten)]
    replay: ReplayOptions,
    #[command(flatten)]
    source_options: SourceOptions,
}

/// The data to restore, as one snapshot for each shard.
struct PreparedData {
    _directory: TempDir,
    files: Vec<ShardFile>,
    backup_id: Option<String>,
    /// The time of the data, if it is known.
    unix_micros: Option<u64>,
}

impl PreparedData {
    fn count_keys(&self) -> u64 {
        self.files.iter().map(|file| file.key_count).sum()
    }

    fn count_expired_keys(&self) -> u64 {
        self.files.iter().map(|file| file.expired_count).sum()
    }

    fn describe(&self, source: &Path) -> String {
        let origin =
            self.backup_id.as_ref().map_or(source.display().to_string(), |id| format!("backup {id}"));
        let time = self.unix_micros.map(|time| format!(", as of {}", format_time(time))).unwrap_or_default();
        let expiry_note = match self.count_expired_keys() {
            0 => String::new(),
            count => format!(". {count} of them have expired since; --shift-ttls keeps those"),
        };
        format!("{} keys from {origin}{time}{expiry_note}", self.count_keys())
    }

    fn to_json(&self) -> serde_json::Value {
        serde_json::json!({
            "keys": self.count_keys(),
            "expired_keys": self.count_expired_keys(),
            "backup": self.backup_id,
            "time": self.unix_micros.map(format_time),
        })
    }
}

impl SourceOptions {
    /// `layout` has the slots of each shard. `default_name` applies without `--name`.
    async fn prepare_data(
        &self,
        source: &Path,
        replay: &ReplayOptions,
        default_name: Option<&str>,
        layout: Vec<SlotSet>,
    ) -> Result<PreparedData, Error> {
        let mut builder = tempfile::Builder::new();
        builder.prefix("kvd-restore-").permissions(std::os::unix::fs::PermissionsExt::from_mode(0o700));
        let directory = builder.tempdir_in(&self.temp_dir).map_err(to_file_error(&self.temp_dir))?;
        let (mut backup_id, mut unix_micros) = (None, None);
        let sources = if is_repository(source) {
            let repository =
                Repository::open(&source.to_string_lossy(), &self.repository, default_name).await?;
            let catalog = repository.read_catalog().await?;
            if catalog.backups.is_empty() {
                return Err(repository.build_no_backup_error().await);
            }
            let plan = Plan::build(&catalog, self.backup.as_deref(), replay.until)?;
            backup_id = Some(plan.backup.id.clone());
            unix_micros = (!matches!(replay.until, Some(Until::Offset(_)))).then_some(plan.unix_micros);
            plan.fetch_snapshots(&repository, replay, directory.path()).await?
        } else {
            self.check_unused(source)?;
            let mut path = source.to_owned();
            // Only a replay needs the data in memory.
            if source.extension().is_none_or(|extension| extension != "rdb")
                || replay.until.is_some()
                || replay.shift_ttls
            {
                path = directory.path().join("replayed.rdb");
                replay_source(source, &path, replay.clone()).await?;
            }
            vec![SnapshotFile { path, slots: SlotSet::all() }]
        };
        let progress = Progress::default();
        let (path, thread_progress) = (directory.path().to_owned(), progress.clone());
        let partition = run_blocking(move || {
            partition_snapshots(&sources, &layout, unix_micros, &path, &thread_progress)
        });
        let files = progress.report_during("checking and rewriting the data", None, partition).await?;
        Ok(PreparedData { _directory: directory, files, backup_id, unix_micros })
    }

    /// `kvd restore` for a `repository`. A cluster's shards are merged.
    pub async fn write_snapshot(
        &self,
        repository: &Path,
        replay: &ReplayOptions,
        path: &Path,
        output: Output,
    ) -> Result<(), Error> {
        let file = OutputFile::create(path)?;
        let prepare = self.prepare_data(repository, replay, None, vec![SlotSet::all()]);
        let data = run_until_signal(listen_for_shutdown_signal()?, prepare).await?;
        file.copy_from(&data.files[0].path)?;
        output.print_text(format_args!("{}: {}", path.display(), data.describe(repository)));
        output.print_json(data.to_json());
        Ok(())
    }

    /// Fails if an option for repositories is set. `source` is no repository.
    pub fn check_unused(&self, source: &Path) -> Result<(), BackupError> {
        let is_unused = self.backup.is_none() && self.repository.name.is_none();
        is_unused.then_some(()).ok_or_else(|| BackupError::NotRepository(source.display().to_string()))
    }
}

async fn confirm_restore(name: &str) -> Result<(), Error> {
    log_line(format_args!("To replace ALL of its data, type {name} and press Enter."));
    let answer = run_blocking(|| Ok(stdin().lines().next().transpose()?.unwrap_or_default())).await?;
    if answer.trim() == name { Ok(()) } else { Err(BackupError::NotConfirmed.into()) }
}

/// Waits until the replicas of `layout` have the data again, and those that were members are members again.
async fn wait_for_replicas(
    deployment: &Deployment,
    layout: &Layout,
    old_infos: &[(Endpoint, ReplyFields)],
    timeout: Duration,
) -> Result<(), Error> {
    let get_old_info = |server| old_infos.iter().find(|(address, _)| address == server).map(|(_, info)| info);
    let check_replicas = async || {
        let replicas = Vec::from_iter(layout.shards.iter().flat_map(|shard| &shard.linked_replicas));
        let mut unsynced_replicas = Vec::new();
        for (replica, reply) in replicas
            .iter()
            .zip(deployment.get_connector().call_servers(replicas.clone(), &["INFO", "replication"]).await)
        {
            let info = reply.map(|reply| ReplyFields::from_info(&reply)).unwrap_or_default();
            // The others, such as those of a distant site, may take any time.
            let Some(old_info) = get_old_info(*replica).filter(|info| {
                info.get("sync_member") == Some("1") || info.get("protection") == Some("unprotected")
            }) else {
                continue;
            };
            let is_synced =
                info.get("master_replid").is_some_and(|id| id != old_info.get_text("master_replid"))
                    && info.get("master_link_status") != Some("down")
                    && (old_info.get("sync_member") != Some("1") || info.get("sync_member") == Some("1"));
            unsynced_replicas.extend((!is_synced).then(|| (*replica).clone()));
        }
        if unsynced_replicas.is_empty() {
            Ok(())
        } else {
            Err(BackupError::ReplicasNotSynced(unsynced_replicas).into())
        }
    };
    retry_until_timeout(timeout, check_replicas).await
}

async fn fetch_infos(deployment: &Deployment, layout: &Layout) -> Vec<(Endpoint, ReplyFields)> {
    let replies = deployment.get_connector().call_servers(layout.iter_running_servers(), &["INFO"]).await;
    let pairs = layout.iter_running_servers().zip(replies);
    pairs.filter_map(|(server, reply)| Some((server.clone(), ReplyFields::from_info(&reply.ok()?)))).collect()
}

pub(crate) async fn run_restore(
    deployment: Deployment,
    options: &RestoreOptions,
    output: Output,
) -> Result<u8, Error> {
    if !options.yes && !options.dry_run && !stdin().is_terminal() {
        return Err(BackupError::NotConfirmed.into());
    }
    let (deployment, name) = &deployment.discover().await?;
    let mut signal = std::pin::pin!(listen_for_shutdown_signal()?);
    let prepare = async {
        let layout = deployment.fetch_serving_layout().await?;
        let slots = Vec::from_iter(layout.shards.iter().map(|shard| shard.slots.clone()));
        let data = options
            .source_options
            .prepare_data(&options.source, &options.replay, Some(name), slots.clone())
            .await?;
        output.print_progress(format_args!("Source  {}", data.describe(&options.source)));
        let infos = fetch_infos(deployment, &layout).await;
        let master_infos =
            infos.iter().filter(|(address, _)| layout.shards.iter().any(|shard| shard.master == *address));
        let old_key_count: u64 = master_infos.map(|(_, info)| info.count_keys()).sum();
        output.print_progress(format_args!("Target  {old_key_count} keys in {name}"));
        if !options.yes && !options.dry_run {
            confirm_restore(name).await?;
        }
        // There may have been a failover meanwhile.
        let layout = deployment.fetch_serving_layout().await?;
        if !layout.shards.iter().map(|shard| &shard.slots).eq(&slots) {
            return Err(BackupError::LayoutChanged.into());
        }
        let infos = fetch_infos(deployment, &layout).await;
        Ok((data, layout, infos))
    };
    let (data, layout, old_infos) = run_until_signal(&mut signal, prepare).await?;

    let mut result = data.to_json();
    result["dry_run"] = options.dry_run.into();
    result["preserved"] = serde_json::json!([]);
    if !options.dry_run {
        let copies = replace_data(deployment, &layout.shards, &data.files, &mut signal).await?;
        for copy in &copies {
            output.print_progress(format_args!("{} keeps the old data in {}", copy.server, copy.directory));
        }
        result["preserved"] = serde_json::json!(copies);
        output.print_progress(format_args!("Restored {} keys. Waiting for the replicas.", data.count_keys()));
        drop(data);
        tokio::select! {
            result = wait_for_replicas(deployment, &layout, &old_infos, options.wait) => result?,
            () = signal => log_line("The replicas sync in the background."),
        }
        output.print_text(format_args!("The restore of {name} is complete."));
    }
    output.print_json(result);
    Ok(0)
}
