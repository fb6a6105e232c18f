//! Replaces the AOF's files by a new base and incremental file, from a local snapshot or from a master's.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::PathBuf;
use std::sync::Arc;

use kvd_config::Settings;
use kvd_engine::Engine;
use kvd_storage::aof::{Manifest, Span, SpanKind, Stamp};
use tokio::runtime::Handle;
use tokio::task::spawn_blocking;

use super::directory::{AofDirectory, MOVED_SUFFIX, add_path_context, get_aof_directory};
use super::history::RetainedGeneration;
use super::incremental_file::{IncrementalFile, StreamBytes};
use super::stream_reader::{OffsetIndex, OffsetPair, Segment};
use super::{Aof, AofState};
use crate::Server;
use crate::replication::{DataPosition, TAIL_AUX_FIELD};
use crate::snapshot::WriteBehind;

/// The files of a rewrite, which no manifest lists yet. Writes go to the base file. Dropping it removes the
/// files.
pub struct PendingRewrite {
    base: File,
    write_behind: WriteBehind,
    segment: Arc<Segment>,
    files: UncommittedFiles,
}

/// Unless they are listed, dropping it removes the files of `manifest` and their temporary manifest.
pub(super) struct UncommittedFiles {
    pub directory: Arc<AofDirectory>,
    pub manifest: Manifest,
    pub is_listed: bool,
}

impl Drop for UncommittedFiles {
    fn drop(&mut self) {
        if !self.is_listed {
            let directory = self.directory.clone();
            let mut paths = self.manifest.resolve_paths(&self.directory.path);
            let temporary_manifest = directory.get_temporary_manifest_path(&self.manifest);
            // Removing a large file is slow. Files that remain are removed after the next rewrite.
            let _ = std::thread::Builder::new().spawn(move || {
                paths.retain(|path| fs::remove_file(path).is_err() && path.exists());
                if paths.is_empty() && directory.sync().is_ok() {
                    let _ = fs::remove_file(temporary_manifest);
                }
            });
        }
    }
}

impl Write for PendingRewrite {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let len = self
            .base
            .write(bytes)
            .map_err(|error| add_path_context("write", &self.get_base_path())(error))?;
        self.write_behind.record_write(&self.base, len);
        Ok(len)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl PendingRewrite {
    fn new(directory: Arc<AofDirectory>) -> io::Result<Self> {
        let files = UncommittedFiles { manifest: directory.allocate_manifest(), directory, is_listed: false };
        let directory = &files.directory;
        let path = files.directory.get_temporary_manifest_path(&files.manifest);
        let mut file = AofDirectory::create_file(&path)?;
        let write_result =
            file.write_all(files.manifest.to_text().as_bytes()).and_then(|()| file.sync_data());
        write_result.map_err(add_path_context("write", &path))?;
        if directory.manifest.lock().is_none() {
            directory.sync().and_then(|()| directory.sync_parent())?;
        }
        let paths = files.manifest.resolve_paths(&directory.path);
        let segment =
            Segment::new(AofDirectory::create_file(&paths[1])?, paths[1].clone(), OffsetIndex::default());
        Ok(Self {
            base: AofDirectory::create_file(&paths[0])?,
            write_behind: WriteBehind::default(),
            segment,
            files,
        })
    }

    fn get_base_path(&self) -> PathBuf {
        self.files.manifest.resolve_paths(&self.files.directory.path).swap_remove(0)
    }

    /// Makes the base file, and the directory entries of both files, durable.
    fn sync(&self) -> io::Result<()> {
        self.base.sync_data().map_err(add_path_context("sync", &self.get_base_path()))?;
        self.files.directory.sync()
    }

    /// The base file holds the data at `position`.
    fn begin_incremental_file(&self, state: &mut AofState, position: DataPosition) {
        begin_incremental_file(state, &self.segment, 0, &self.files.directory, position);
    }
}

/// Appends the stream from `position` on to `segment`, whose length is `file_offset`.
pub(super) fn begin_incremental_file(
    state: &mut AofState,
    segment: &Arc<Segment>,
    file_offset: u64,
    directory: &Arc<AofDirectory>,
    position: DataPosition,
) {
    let start = OffsetPair { file_offset, stream_offset: position.offset };
    let mut next = IncrementalFile::new(segment.clone(), directory.clone(), start);
    let stamp = state.create_start_stamp();
    position.ids.into_iter().for_each(|ids| next.append_position(ids, state.continuity_id, stamp));
    next.append_select(position.db);
    for chunk in &position.unapplied_chunks {
        let span = Span::from_bytes(chunk, SpanKind::Unapplied);
        next.append_stream(span, StreamBytes::Shared(chunk), Stamp::at(stamp.unix_micros), false);
    }
    state.next = Some(next);
}

pub(super) fn create_cancellation_error() -> io::Error {
    io::Error::new(io::ErrorKind::Interrupted, "the rewrite was cancelled")
}

impl Aof {
    fn create_rewrite(&self, settings: &Settings) -> io::Result<PendingRewrite> {
        let open_directory = self
            .state
            .lock()
            .directory
            .clone()
            .filter(|directory| directory.path == get_aof_directory(settings));
        let directory = open_directory.map_or_else(|| AofDirectory::open(settings).map(Arc::new), Ok)?;
        self.state.lock().directory.get_or_insert_with(|| directory.clone());
        if directory.manifest.lock().is_none() {
            directory.record_fingerprints(&settings.dir.join(&settings.dbfilename), None)?;
        }
        PendingRewrite::new(directory)
    }

    /// Inline writes are disabled meanwhile, as a large fsync can block them.
    fn sync_base_file(&self, rewrite: &PendingRewrite) -> io::Result<()> {
        self.state.lock().rewrites.is_syncing = true;
        let result = rewrite.sync();
        self.state.lock().rewrites.is_syncing = false;
        result
    }

    /// Waits until the rewrite's incremental file is on disk up to its current end.
    pub(super) fn sync_next_file(&self, segment: &Arc<Segment>, is_required: bool) -> io::Result<()> {
        let end = {
            let state = &mut *self.state.lock();
            let next = state.find_file(segment).ok_or_else(create_cancellation_error)?;
            next.is_required = is_required;
            next.end
        };
        self.sync_now();
        let mut result = Ok(());
        Handle::current().block_on(self.wait_until(|aof| {
            let state = &mut *aof.state.lock();
            match state.find_file(segment) {
                Some(IncrementalFile { failure: Some(failure), .. }) => {
                    result = Err(io::Error::other(failure.clone()))
                }
                Some(next) => return next.synced.file_offset >= end.file_offset,
                None => result = Err(create_cancellation_error()),
            }
            true
        }));
        result
    }

    /// Makes `rewrite`, whose base file must be on disk, the current AOF.
    fn commit_rewrite(&self, mut rewrite: PendingRewrite) -> io::Result<()> {
        let directory = rewrite.files.directory.clone();
        let base_bytes = rewrite.base.metadata()?.len();
        let mut current_manifest = directory.manifest.lock();
        let path = directory.get_file_path("manifest");
        let get_base_sequence = |manifest: &Manifest| manifest.base.as_ref().map(|base| base.sequence);
        if current_manifest.as_ref().and_then(get_base_sequence) > get_base_sequence(&rewrite.files.manifest)
        {
            // A later rewrite has been committed, and has removed this one's files.
            return Err(create_cancellation_error());
        }
        let has_retention = !self.state.lock().retention.max_age.is_zero();
        let retained = current_manifest.as_ref().filter(|_| has_retention).and_then(|old_manifest| {
            let log_warning = |error: &io::Error| {
                tracing::warn!("the replaced AOF is not kept for aof-retention: {error}");
            };
            RetainedGeneration::create(&path, old_manifest).inspect_err(log_warning).ok()
        });
        // The first sync writes most of the data, so that replies wait only briefly for the second.
        self.sync_next_file(&rewrite.segment, false)?;
        self.sync_next_file(&rewrite.segment, true)?;
        let manifest = &rewrite.files.manifest;
        fs::rename(directory.get_temporary_manifest_path(manifest), &path)
            .map_err(add_path_context("replace", &path))?;
        let old_manifest = current_manifest.replace(manifest.clone());
        let sync_result = directory.sync();
        rewrite.files.is_listed = true;
        let is_retained = retained.is_some();
        retained.into_iter().for_each(|generation| directory.history.push(generation));
        directory.history.record_current_start(&directory.path, &rewrite.files.manifest);
        let old_directory = self
            .state
            .lock()
            .directory
            .clone()
            .filter(|old_directory| !Arc::ptr_eq(old_directory, &directory));
        let old_directory = old_directory
            .filter(|_| sync_result.is_ok())
            .and_then(|old_directory| self.retire_directory(old_directory));

        self.state.lock().rewrites.base_bytes = base_bytes;
        self.promote_next_file(&rewrite.segment, base_bytes, sync_result)?;
        let _ = fs::remove_file(directory.get_file_path(MOVED_SUFFIX));
        old_directory.inspect(|old_directory| old_directory.remove_unlisted_files(None, u64::MAX));
        // The old files are removed by their listed names, since Redis or Valkey may have named them
        // differently.
        let old_entries = old_manifest.iter().flat_map(|old_manifest| {
            old_manifest.entries().filter(|_| !is_retained).chain(&old_manifest.history_files)
        });
        old_entries.for_each(|entry| _ = fs::remove_file(directory.path.join(&entry.name)));
        directory.remove_unlisted_files(Some(manifest), manifest.incremental_files[0].sequence);
        Ok(())
    }

    /// Makes `segment` the current file, once the manifest lists it. `sync_result` is that of the directory.
    pub(super) fn promote_next_file(
        &self,
        segment: &Arc<Segment>,
        preceding_bytes: u64,
        sync_result: io::Result<()>,
    ) -> io::Result<()> {
        let mut state = self.state.lock();
        let mut next = state
            .next
            .take_if(|next| Arc::ptr_eq(&next.segment, segment))
            .ok_or_else(create_cancellation_error)?;
        next.preceding_bytes = preceding_bytes;
        let final_batch = sync_result.as_ref().err().map(|error| {
            // After a crash either manifest may be on disk, so only the offsets that both AOFs have count.
            let to_position =
                |stream_offset| OffsetPair { file_offset: next.synced.file_offset, stream_offset };
            next.written = to_position(self.written_offset().min(next.written.stream_offset));
            next.synced = to_position(self.synced_offset());
            next.mark_sync_failed(error.to_string())
        });
        state.directory = Some(next.directory.clone());
        let replaced_file = state.current.replace(next);
        state.dropped_from.take_if(|_| replaced_file.is_none());
        replaced_file.as_ref().inspect(|old_file| _ = old_file.segment.successor.set(segment.clone()));
        state.is_enforced = true;
        self.publish_state(&mut state);
        drop(state);
        final_batch.map(|batch| batch.write());
        sync_result
    }

    /// Marks the AOF in the old `dir` as moved, so that no restart loads it as the complete data. Call it
    /// before acknowledging a write that only the new AOF has. Returns `directory` if its files may be
    /// removed.
    fn retire_directory(&self, directory: Arc<AofDirectory>) -> Option<Arc<AofDirectory>> {
        let Err(error) = directory.mark_moved() else { return Some(directory) };
        tracing::warn!("{error}. The AOF in {} is now out of date: remove it", directory.path.display());
        // With a new continuity id, a protected group at least does not trust the old AOF.
        self.state.lock().continuity_id = rand::random();
        None
    }

    /// Drops the incremental file of a rewrite that failed or was cancelled.
    pub(super) fn discard_next_file(&self, segment: &Arc<Segment>) {
        let mut state = self.state.lock();
        let _discarded_file = state.next.take_if(|next| Arc::ptr_eq(&next.segment, segment));
        self.publish_state(&mut state);
    }
}

impl Server {
    async fn create_rewrite(self: &Arc<Self>, settings: Settings) -> io::Result<PendingRewrite> {
        let server = self.clone();
        spawn_blocking(move || server.aof.create_rewrite(&settings)).await?
    }

    /// The error's kind is `Interrupted` if the rewrite was cancelled, or must wait.
    pub(super) async fn rewrite_aof(self: &Arc<Self>, settings: Settings) -> io::Result<()> {
        let generation = self.aof.state.lock().generation;
        let rewrite = self.create_rewrite(settings).await?;
        let server = self.clone();
        let segment = rewrite.segment.clone();
        let write_result = self.snapshots.queue_write_to(move |engine, header| {
            header.push_aux("aof-base", 1);
            let tail = server.collect_uncommitted_tail(engine);
            header.aux.extend((!tail.is_empty()).then(|| (TAIL_AUX_FIELD.into(), tail)));
            let begin_rewrite = |position| {
                let state = &mut *server.aof.state.lock();
                let can_begin = state.is_enabled && state.generation == generation && state.next.is_none();
                can_begin.then(|| rewrite.begin_incremental_file(state, position))
            };
            let is_data_complete = !server.aof.load_progress.is_running();
            is_data_complete
                .then(|| server.replication.with_data_position(engine, begin_rewrite))
                .flatten()
                .map(|()| rewrite)
        });
        let write_result = write_result.await;
        let server = self.clone();
        let finish = move || {
            let rewrite = write_result.and_then(|rewrite| rewrite.ok_or_else(create_cancellation_error));
            let sync_result =
                rewrite.and_then(|rewrite| server.aof.sync_base_file(&rewrite).map(|()| rewrite));
            sync_result
                .and_then(|rewrite| server.aof.commit_rewrite(rewrite))
                .inspect_err(|_| server.aof.discard_next_file(&segment))
        };
        spawn_blocking(finish).await?
    }

    /// Returns the files that a full sync's snapshot is copied to, if the AOF is enabled and they can be
    /// created.
    pub async fn prepare_aof_for_full_sync(self: &Arc<Self>) -> Option<PendingRewrite> {
        let settings = self.daemon.engine.lock().await.settings().clone();
        if !settings.appendonly {
            return None;
        }
        let mut rewrite = self.create_rewrite(settings).await.inspect_err(log_full_sync_error).ok()?;
        rewrite.write_behind.evicts_cache = true;
        Some(rewrite)
    }

    /// Makes the copied snapshot durable. The old AOF stays current until the data is replaced.
    pub async fn sync_full_sync_base(
        self: &Arc<Self>,
        copy: Option<io::Result<PendingRewrite>>,
    ) -> Option<PendingRewrite> {
        let rewrite = copy?.inspect_err(log_full_sync_error).ok()?;
        let server = self.clone();
        let sync_result = spawn_blocking(move || server.aof.sync_base_file(&rewrite).map(|()| rewrite));
        sync_result.await.ok()?.inspect_err(log_full_sync_error).ok()
    }

    /// Call it once a full sync has replaced the data. Nothing counts as written until the AOF matches the
    /// data again, by committing `rewrite` or else by a new rewrite.
    pub fn commit_full_sync_to_aof(self: &Arc<Self>, engine: &mut Engine, rewrite: Option<PendingRewrite>) {
        let begin_rewrite = |position| {
            let state = &mut *self.aof.state.lock();
            self.aof.detach_files(state);
            rewrite
                .filter(|_| state.is_enabled)
                .inspect(|rewrite| rewrite.begin_incremental_file(state, position))
        };
        let Some(rewrite) = self.replication.with_data_position(engine, begin_rewrite) else { return };
        let server = self.clone();
        spawn_blocking(move || {
            let segment = rewrite.segment.clone();
            if let Err(error) = server.aof.commit_rewrite(rewrite) {
                log_full_sync_error(&error);
                server.aof.discard_next_file(&segment);
            }
        });
    }
}

fn log_full_sync_error(error: &io::Error) {
    tracing::warn!(
        "cannot use the master's snapshot as the AOF's base file, so a rewrite will follow: {error}"
    );
}
