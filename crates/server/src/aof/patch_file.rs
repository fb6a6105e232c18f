//! The file that receives the patch of a rewind, and then becomes the AOF's last incremental file.
//!
//! The earlier files keep the tail, and the patch replaces its effects. One rename of the manifest commits
//! the patch, so a crash leaves the data from before or after the rewind.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::PathBuf;
use std::sync::Arc;

use kvd_config::Settings;
use kvd_engine::Engine;
use kvd_storage::aof::{Annotation, AnnotationLine, Manifest, Reader, Span, SpanKind};
use tokio::task::spawn_blocking;

use super::directory::{AofDirectory, add_path_context};
use super::incremental_file::IncrementalFile;
use super::rewrite::{UncommittedFiles, begin_incremental_file, create_cancellation_error};
use super::stream_reader::{OffsetIndex, Segment};
use super::{Aof, AofState};
use crate::Server;
use crate::snapshot::WriteBehind;

/// A patch on disk. Its methods block. Dropping it removes the file.
pub struct PatchFile {
    segment: Arc<Segment>,
    len: u64,
    write_behind: WriteBehind,
    /// `None` without an AOF, where the file has no name.
    files: Option<UncommittedFiles>,
}

impl PatchFile {
    fn new(file: File, path: PathBuf, files: Option<UncommittedFiles>) -> Self {
        let segment = Segment::new(file, path, OffsetIndex::default());
        Self { segment, len: 0, write_behind: WriteBehind::default(), files }
    }

    /// Appends complete commands.
    pub fn append(&mut self, commands: &[u8]) -> io::Result<()> {
        let mut line = Vec::new();
        let annotation = Annotation::Span(Span::from_bytes(commands, SpanKind::Local));
        // No manifest lists the file until all of it is synced.
        AnnotationLine { annotation, unsynced_bytes: 0, stamp: None }.write(self.len, &mut line);
        let mut file = &self.segment.file;
        let result = file.write_all(&line).and_then(|()| file.write_all(commands));
        result.map_err(add_path_context("write", &self.segment.path))?;
        self.len += (line.len() + commands.len()) as u64;
        if self.files.is_some() {
            self.write_behind.record_write(file, line.len() + commands.len());
        }
        Ok(())
    }

    /// Calls `visit` with the commands of each [`PatchFile::append`].
    pub fn read_commands(&self, mut visit: impl FnMut(&[u8]) -> io::Result<()>) -> io::Result<()> {
        let to_read_error = |cause| add_path_context("read", &self.segment.path)(io::Error::other(cause));
        let mut reader = Reader::new(&self.segment.file, 0)?;
        let mut end = 0;
        while let Some(batch) = reader.next_batch().map_err(|cause| to_read_error(cause.to_string()))? {
            end = batch.end;
            visit(batch.bytes)?;
        }
        if end == self.len && reader.into_end_state().torn_tail.is_none() {
            Ok(())
        } else {
            Err(to_read_error(format!("it is intact only up to offset {end} of {}", self.len)))
        }
    }
}

impl AofState {
    /// Returns the size of the AOF, if `directory` has all of it on disk.
    fn get_synced_size(&self, directory: &Arc<AofDirectory>) -> Option<u64> {
        let is_synced = |file: &IncrementalFile| {
            Arc::ptr_eq(&file.directory, directory)
                && (!file.is_required
                    || file.failure.is_none() && file.synced.file_offset == file.end.file_offset)
        };
        let current = self.current.as_ref().filter(|&current| self.is_enabled && is_synced(current))?;
        self.next.iter().all(is_synced).then_some(current.preceding_bytes + current.end.file_offset)
    }
}

impl Aof {
    /// Creates the file for a patch. It blocks.
    pub fn create_patch_file(&self, settings: &Settings) -> io::Result<PatchFile> {
        let directory = self.state.lock().current.as_ref().map(|current| current.directory.clone());
        let Some(directory) = directory else {
            let file = tempfile::tempfile_in(&settings.dir)
                .map_err(add_path_context("create a temporary file in", &settings.dir))?;
            return Ok(PatchFile::new(file, settings.dir.clone(), None));
        };
        let manifest = Manifest { base: None, ..directory.allocate_manifest() };
        let path = manifest.resolve_paths(&directory.path).swap_remove(0);
        let temporary_manifest = directory.get_temporary_manifest_path(&manifest);
        let files = UncommittedFiles { directory, manifest, is_listed: false };
        AofDirectory::create_file(&temporary_manifest)?;
        Ok(PatchFile::new(AofDirectory::create_file(&path)?, path, Some(files)))
    }

    /// Adds `segment` to the manifest, and makes it the current file.
    fn commit_patch_file(
        &self,
        segment: &Arc<Segment>,
        mut files: UncommittedFiles,
        preceding_bytes: u64,
    ) -> io::Result<()> {
        let directory = files.directory.clone();
        let entry = &files.manifest.incremental_files[0];
        let mut current_manifest = directory.manifest.lock();
        // A rewrite that began later has removed this file.
        let mut manifest = current_manifest
            .clone()
            .filter(|manifest| manifest.entries().all(|listed| listed.sequence < entry.sequence))
            .ok_or_else(|| io::Error::other("a rewrite has replaced the AOF meanwhile"))?;
        manifest.incremental_files.push(entry.clone());
        let temporary_path = directory.get_temporary_manifest_path(&manifest);
        let write_result = File::options().write(true).open(&temporary_path).and_then(|mut file| {
            file.write_all(manifest.to_text().as_bytes()).and_then(|()| file.sync_data())
        });
        write_result.map_err(add_path_context("write", &temporary_path))?;
        directory.sync()?;
        self.sync_next_file(segment, true)?;
        let path = directory.get_file_path("manifest");
        fs::rename(&temporary_path, &path).map_err(add_path_context("replace", &path))?;
        *current_manifest = Some(manifest);
        files.is_listed = true;
        self.promote_next_file(segment, preceding_bytes, directory.sync())
    }
}

impl Server {
    /// Call it once `patch` has been applied, and the stream continues at the patch's end. Nothing counts as
    /// written until the AOF matches the data again, by listing `patch` or else by a rewrite.
    pub fn commit_patch_to_aof(self: &Arc<Self>, engine: &mut Engine, patch: PatchFile) {
        let PatchFile { segment, len, files, .. } = patch;
        let begin_file = |position| {
            let state = &mut *self.aof.state.lock();
            let preceding_bytes = files.as_ref().and_then(|files| state.get_synced_size(&files.directory));
            self.aof.detach_files(state);
            files.zip(preceding_bytes).inspect(|(files, _)| {
                begin_incremental_file(state, &segment, len, &files.directory, position)
            })
        };
        let Some((files, preceding_bytes)) = self.replication.with_data_position(engine, begin_file) else {
            return;
        };
        let aof = self.aof.clone();
        spawn_blocking(move || {
            if let Err(error) = aof.commit_patch_file(&segment, files, preceding_bytes) {
                if error.kind() != create_cancellation_error().kind() {
                    tracing::warn!(
                        "cannot add the patch of a rewind to the AOF, so a rewrite will follow: {error}"
                    );
                }
                aof.discard_next_file(&segment);
            }
        });
    }
}
