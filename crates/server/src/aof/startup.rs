//! Chooses and loads the data that a server starts from, and resumes the AOF.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use kvd_config::{Config, Settings};
use kvd_engine::{AofStatus, Engine};
use kvd_runtime::StartError;
use kvd_storage::aof::{self, EndState};
use tokio::task::spawn_blocking;

use super::directory::{AofDirectory, MOVED_SUFFIX, add_path_context, get_aof_directory};
use super::error::AofLoadError;
use super::incremental_file::IncrementalFile;
use super::positions::create_stamp;
use super::replay::{ReplayResult, replay_aof};
use super::snapshot_fingerprints::{self, SnapshotStatus};
use super::stream_reader::{OffsetIndex, OffsetPair, Segment};
use crate::replication::Position;
use crate::{Server, snapshot};

/// The AOF's files, with their directory locked.
#[derive(Default)]
pub struct AofFiles {
    directory: Option<Arc<AofDirectory>>,
    /// Empty if there is no AOF.
    paths: Vec<PathBuf>,
    /// A single-file AOF from before Redis 7.
    legacy_file: Option<PathBuf>,
    snapshot_status: Option<SnapshotStatus>,
}

impl AofFiles {
    pub fn has_aof(&self) -> bool {
        !self.paths.is_empty()
    }
}

fn to_load_error(cause: impl std::fmt::Display) -> StartError {
    StartError::new("load the AOF", cause)
}

/// Finds the AOF's files and locks their directory. Call it before any other file is used.
pub fn open_aof_files(settings: &Settings) -> Result<AofFiles, StartError> {
    find_aof_files(settings).map_err(|error| StartError::new("use the AOF (appendonly)", error))
}

fn find_aof_files(settings: &Settings) -> Result<AofFiles, AofLoadError> {
    let path = get_aof_directory(settings);
    let name = settings.appendfilename.display();
    let fingerprint_path = path.join(format!("{name}.{}", snapshot_fingerprints::FINGERPRINTS_SUFFIX));
    let snapshot_status = snapshot_fingerprints::classify_snapshot(
        &fingerprint_path,
        &settings.dir.join(&settings.dbfilename),
    )?;
    let legacy_file = Some(settings.dir.join(&settings.appendfilename)).filter(|path| path.is_file());
    let has_aof = path.join(format!("{name}.manifest")).try_exists()? || legacy_file.is_some();
    if !settings.appendonly && (!has_aof || snapshot_status == SnapshotStatus::OtherServer) {
        if snapshot_status != SnapshotStatus::OtherServer {
            AofDirectory::remove_interrupted_rewrite(settings);
        }
        return Ok(AofFiles::default());
    }
    let directory = Arc::new(AofDirectory::open(settings)?);
    let listed_paths = directory.manifest.lock().as_ref().map(|manifest| manifest.resolve_paths(&path));
    if listed_paths.is_some() && snapshot_status == SnapshotStatus::OtherServer {
        return Err(AofLoadError::OtherServer { directory: path, fingerprint_path });
    } else if listed_paths.is_none() && directory.get_file_path(MOVED_SUFFIX).exists() {
        return Err(AofLoadError::Moved(path));
    } else if directory.has_orphans()? {
        return Err(AofLoadError::MissingManifest {
            directory: path,
            manifest_name: format!("{name}.manifest"),
        });
    }
    let legacy_file = legacy_file.filter(|_| listed_paths.is_none());
    let paths = listed_paths.unwrap_or_else(|| legacy_file.iter().cloned().collect());
    Ok(AofFiles { directory: Some(directory), paths, legacy_file, snapshot_status: Some(snapshot_status) })
}

fn get_modified_time(path: &Path) -> Option<std::time::SystemTime> {
    fs::metadata(path).and_then(|metadata| metadata.modified()).ok()
}

/// Fails if there is a snapshot file that the operator may expect to be loaded instead of the AOF.
fn check_snapshot(files: &AofFiles, replay_end: &EndState, config: &Config) -> Result<(), AofLoadError> {
    let settings = &config.settings;
    let snapshot = settings.dir.join(&settings.dbfilename);
    if files.snapshot_status == Some(SnapshotStatus::Known) || !snapshot.exists() {
        return Ok(());
    }
    let aof_path = files.legacy_file.clone().unwrap_or_else(|| get_aof_directory(settings));

    // Without `appendonly` in its config file Redis keeps no AOF, so the one that was found may be years old.
    if replay_end.stream_position.is_some()
        || replay_end.has_discontinuity
        || !(settings.appendonly && config.is_appendonly_explicit)
    {
        return Err(AofLoadError::ForeignSnapshot { snapshot_path: snapshot, aof_path });
    }
    // Redis keeps no record of its snapshots, and saves one as it stops.
    if get_modified_time(&snapshot) > files.paths.last().and_then(|path| get_modified_time(path)) {
        tracing::warn!(
            "{} is newer than the AOF, but the AOF is loaded, as in Redis. To start from the snapshot, remove {}",
            snapshot.display(),
            aof_path.display()
        );
    }
    Ok(())
}

/// Loads the AOF, and opens its last incremental file if that can be appended to.
fn load_aof_files(
    server: &Server,
    files: &AofFiles,
    settings: &Settings,
) -> Result<(ReplayResult, Option<File>), AofLoadError> {
    let replay_result = replay_aof(server, &files.paths)?;
    let replay_end = &replay_result.replay_end;
    let last_path = &files.paths[files.paths.len() - 1];
    check_snapshot(files, replay_end, server.daemon.config())?;
    if let Some(Err(error)) = files
        .directory
        .as_ref()
        .map(|directory| directory.record_fingerprints(&settings.dir.join(&settings.dbfilename), None))
    {
        tracing::warn!("{error}");
    }
    if replay_end.stream_position.is_some() && !replay_end.is_closed {
        tracing::info!(
            "{} was not closed cleanly, so the previous run crashed or was killed",
            last_path.display()
        );
    }
    if let Some(torn_tail) = &replay_end.torn_tail {
        let byte_count = torn_tail.dropped_bytes;
        let offset = torn_tail.offset;
        if !settings.aof_load_truncated {
            return Err(AofLoadError::TornTail { path: last_path.clone(), byte_count, offset });
        }
        aof::repair_torn_tail(last_path, torn_tail).map_err(add_path_context("truncate", last_path))?;
        tracing::warn!(
            "{} has a torn tail of {byte_count} bytes at offset {offset}; truncated it (aof-load-truncated is 'yes')",
            last_path.display()
        );
    }
    let has_incremental_file = |directory: &Arc<AofDirectory>| {
        directory.manifest.lock().as_ref().is_some_and(|manifest| !manifest.incremental_files.is_empty())
    };
    let Some(directory) = files
        .directory
        .as_ref()
        .filter(|directory| has_incremental_file(directory) && !replay_end.has_discontinuity)
    else {
        return Ok((replay_result, None));
    };
    // After a crash, what was read may be in the kernel's cache alone.
    let file =
        File::options().read(true).write(true).open(last_path).map_err(add_path_context("open", last_path));
    let file = file.and_then(|file| {
        file.sync_data().map_err(add_path_context("sync", last_path)).and(directory.sync()).map(|()| file)
    });
    let file = file.inspect_err(|error| tracing::warn!("{error}")).ok();
    if file.is_some() {
        directory.remove_unlisted_files(directory.manifest.lock().as_ref(), u64::MAX);
    }
    Ok((replay_result, file))
}

/// Resumes the replication stream where the AOF ends.
fn resume_aof(
    server: &Server,
    engine: &mut Engine,
    files: &AofFiles,
    replay_result: ReplayResult,
    file: Option<File>,
) -> io::Result<()> {
    let ReplayResult { replay_end, db, mut index, tail } = replay_result;
    let aof = &server.aof;
    let Some(directory) = &files.directory else { return Ok(()) };
    match replay_end.stream_position.filter(|stream_position| {
        Position::parse_id(stream_position.replication_id.as_bytes()).is_some()
            && stream_position.offset < 1 << 62
    }) {
        Some(stream_position) => {
            server.replication.resume_at(
                engine,
                Position { id: stream_position.replication_id, offset: stream_position.offset, db },
                stream_position.previous,
            );
            tail.into_iter().for_each(|tail| server.replication.restore_tail(tail));
            aof.state.lock().continuity_id = stream_position.continuity_id ^ directory.identity;
        }
        None => index = OffsetIndex::default(),
    }
    if !engine.settings().appendonly {
        return Ok(());
    }
    aof.state.lock().is_enforced = true;
    let (Some(file), Some((last_path, earlier_paths))) = (file, files.paths.split_last()) else {
        return Ok(());
    };
    let sizes =
        earlier_paths.iter().map(|path| Ok(fs::metadata(path)?.len())).collect::<io::Result<Vec<_>>>()?;
    let len = file.metadata()?.len();
    server.replication.with_data_position(engine, |position| {
        let state = &mut *aof.state.lock();
        let end = OffsetPair { file_offset: len, stream_offset: position.offset };
        let mut current =
            IncrementalFile::new(Segment::new(file, last_path.clone(), index), directory.clone(), end);
        current.is_required = true;
        current.preceding_bytes = sizes.iter().sum();
        position
            .ids
            .into_iter()
            .for_each(|ids| current.append_position(ids, state.continuity_id, create_stamp()));
        state.current = Some(current);
        state.rewrites.base_bytes = sizes.first().copied().unwrap_or(0);
        aof.publish_state(state);
    });
    Ok(())
}

/// Loads the data and starts the AOF. Afterwards the engine is no longer loading.
pub async fn load_data(server: &Arc<Server>, files: AofFiles) -> Result<(), StartError> {
    let aof = &server.aof;
    let files = Arc::new(files);
    let settings = server.daemon.config().settings.clone();
    for (name, run_thread) in
        [("aof-write", super::Aof::run_writer as fn(&super::Aof)), ("aof-sync", super::Aof::run_syncer)]
    {
        let server = server.clone();
        let thread = std::thread::Builder::new().name(name.into()).spawn(move || run_thread(&server.aof));
        thread.map_err(|error| StartError::new("start threads", error))?;
    }
    aof.apply_settings(&settings);
    {
        let state = &mut *aof.state.lock();
        state.is_enabled = settings.appendonly;
        state.directory = files.directory.clone();
        state.continuity_id = rand::random();
    }

    // An AOF has a replication id, which a group may have inherited since this copy of the files was made.
    let mut has_replication_id = true;
    if files.paths.is_empty() {
        has_replication_id = snapshot::load_snapshot_at_startup(server).await?;
    } else {
        let task_server = server.clone();
        let task_files = files.clone();
        let settings = settings.clone();
        let load_task = spawn_blocking(move || load_aof_files(&task_server, &task_files, &settings));
        let (replay_result, file) = load_task.await.map_err(to_load_error)?.map_err(to_load_error)?;
        let mut engine = server.daemon.engine.lock().await;
        engine.reset_stats();
        server.snapshots.reset_change_count(&engine);
        resume_aof(server, &mut engine, &files, replay_result, file).map_err(to_load_error)?;
    }

    if aof.is_awaiting_snapshot() {
        tracing::warn!(
            "appendonly is 'no', but the newest data was in the AOF; saving a snapshot to replace it"
        );
        server
            .snapshots
            .queue_save()
            .await
            .map_err(|cause| StartError::new("replace the AOF by a snapshot (appendonly is 'no')", cause))?;
    } else if settings.appendonly && aof.state.lock().current.is_none() {
        // With a complete AOF in the directory, reads can be served until a retry succeeds.
        let can_defer_rewrite = !files.paths.is_empty() && files.legacy_file.is_none();
        if let (Err(error), false) = (server.rewrite_and_report(settings).await, can_defer_rewrite) {
            return Err(StartError::new("create the AOF (appendonly is 'yes')", error));
        }
    } else {
        // After a power failure this run's AOF must not look cleanly closed. A flush error is reported
        // elsewhere.
        let _ = aof.flush().await;
    }
    if let Some(legacy_file) = &files.legacy_file {
        let mut backup_path = legacy_file.clone().into_os_string();
        backup_path.push(".old");
        fs::rename(legacy_file, &backup_path)
            .map_err(add_path_context("rename", legacy_file))
            .map_err(to_load_error)?;
        tracing::info!(
            "the single-file AOF {} is no longer used, and was renamed to {}",
            legacy_file.display(),
            backup_path.display()
        );
    }

    let mut engine = server.daemon.engine.lock().await;
    aof.state.lock().has_started = true;
    server.apply_aof_settings(&mut engine);
    engine.admission_mut().set_aof_status(AofStatus::from_failure(aof.failure_sender.borrow().as_ref()));
    engine.admission_mut().finish_loading();
    server.check_enrolment(&engine, has_replication_id);
    tokio::spawn(server.clone().run_rewrite_scheduler());
    tokio::spawn(aof.clone().run_history_cleanup());
    Ok(())
}
