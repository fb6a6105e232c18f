//! Loads a snapshot beside the live data, and swaps it in only when it is complete.

use std::fs::File;
use std::io::{BufReader, ErrorKind};
use std::sync::Arc;
use std::time::Instant;

use kvd_config::Settings;
use kvd_engine::{Engine, Libraries, LoadingSource, Role};
use kvd_runtime::StartError;
use kvd_storage::rdb::{self, LoadedRdb};
use nix::fcntl::{FcntlArg, fcntl};
use nix::libc;

use super::error::{InstallError, LoadError};
use crate::replication::Position;
use crate::{Server, module_events};

/// While the returned file is open, `kvd check --repair` refuses `dir`, and other servers refuse this
/// `dbfilename`.
pub fn lock_snapshot_name(settings: &Settings) -> Result<Option<File>, StartError> {
    let Ok(dir) = File::open(&settings.dir) else { return Ok(None) };
    let _ = dir.try_lock_shared();
    // Each save replaces the file, so the lock is on a byte of the directory that is derived from the file's
    // name.
    let lock_offset =
        kvd_storage::aof::compute_checksum(settings.dbfilename.as_os_str().as_encoded_bytes()) >> 1;
    let build_lock =
        |kind| libc::flock { l_type: kind as _, l_whence: 0, l_start: lock_offset as _, l_len: 1, l_pid: 0 };
    let mut conflicting_lock = build_lock(libc::F_WRLCK);
    let is_locked = (settings.appendonly || !settings.save.is_empty())
        && fcntl(&dir, FcntlArg::F_OFD_SETLK(&build_lock(libc::F_RDLCK))).is_ok();
    let has_conflict = fcntl(&dir, FcntlArg::F_OFD_GETLK(&mut conflicting_lock)).is_ok()
        && i32::from(conflicting_lock.l_type) != libc::F_UNLCK;
    if !has_conflict {
        kvd_atomic_file::remove_temporary_files(&settings.dir.join(&settings.dbfilename));
    } else if is_locked {
        let action = format!("use {}", settings.dir.join(&settings.dbfilename).display());
        return Err(StartError::new(
            action,
            "another server saves to it. Give each its own dir or dbfilename",
        ));
    }
    Ok(Some(dir))
}

/// Replaces the engine's data. On an error its keys and functions have not changed.
pub fn install_snapshot(
    server: &Server,
    engine: &mut Engine,
    mut loaded: LoadedRdb,
    source: LoadingSource,
) -> Result<(), InstallError> {
    let libraries = Libraries::load(std::mem::take(&mut loaded.functions), rand::random())?;
    module_events::report_loading(engine, source, |engine| {
        kvd_modules::load_module_data(engine, &mut loaded)?;
        engine.replace_libraries(libraries);
        let mut status = server.snapshots.status.lock();
        status.loaded_key_count = loaded.keyspace.key_count();
        status.expired_key_count = loaded.expired_key_count;
        drop(status);
        engine.replace_keyspace(loaded.keyspace);
        Ok(())
    })
}

/// `None` if there is no file.
async fn read_snapshot_file(server: &Arc<Server>) -> Result<Option<LoadedRdb>, LoadError> {
    let (path, options) = {
        let engine = server.daemon.engine.lock().await;
        (engine.settings().dir.join(&engine.settings().dbfilename), engine.build_load_options())
    };
    let server = server.clone();
    let read_task = tokio::task::spawn_blocking(move || {
        let started_at = Instant::now();

        let file = match File::open(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            result => result.map_err(|cause| LoadError::Open { path: path.clone(), cause })?,
        };
        let mut source = BufReader::with_capacity(1 << 20, file);
        let progress = &server.aof.load_progress;
        let load = || rdb::load(progress.wrap_reader(&mut source), options);
        let loaded = progress
            .track_load(std::slice::from_ref(&path), load)
            .map_err(|cause| LoadError::Read { path: path.clone(), cause: cause.into() })?;
        tracing::info!(
            "loaded {} keys from {} in {:.3?}",
            loaded.keyspace.key_count(),
            path.display(),
            started_at.elapsed()
        );
        Ok(Some(loaded))
    });
    read_task.await?
}

/// Returns whether there was a snapshot that names a replication id.
pub async fn load_snapshot_at_startup(server: &Arc<Server>) -> Result<bool, StartError> {
    let to_error = |cause: LoadError| StartError::new("load the snapshot", cause);
    let Some(loaded) = read_snapshot_file(server).await.map_err(to_error)? else { return Ok(false) };
    let mut engine = server.daemon.engine.lock().await;
    // Replicas that resumed would never get deletions for the keys and fields that a master skipped.
    let is_complete = engine.role() != Role::Master
        || loaded.expired_key_count + loaded.empty_key_count == 0 && loaded.version == rdb::Version::PORTABLE;
    let position = Position::from_snapshot(&loaded, engine.settings().get_database_count());
    let has_replication_id = position.is_some();
    install_snapshot(server, &mut engine, loaded, LoadingSource::Snapshot)
        .map_err(|error| to_error(error.into()))?;
    if let Some(position) = position.filter(|_| is_complete) {
        server.replication.resume_at(&mut engine, position, None);
    }
    Ok(has_replication_id)
}

/// With `keeps_writes`, it fails rather than lose what was written since the last save.
pub async fn reload_snapshot(server: &Arc<Server>, keeps_writes: bool) -> Result<(), LoadError> {
    let saved_changes = server.snapshots.status.lock().saved_changes;
    let loaded = read_snapshot_file(server).await?.ok_or(LoadError::NoFile)?;
    let mut engine = server.daemon.engine.lock().await;
    if keeps_writes && engine.db().change_count() != saved_changes {
        return Err(LoadError::DataChanged);
    }
    install_snapshot(server, &mut engine, loaded, LoadingSource::Snapshot)?;
    if !keeps_writes {
        server.aof.invalidate();
    }
    Ok(())
}
