//! The AOF's directory: its lock, its manifest and the names of its files.
//!
//! New files are written under their final names, after a temporary manifest that marks them as
//! unfinished. Renaming that manifest is the commit.

use std::collections::HashSet;
use std::fs::{self, DirBuilder, File, TryLockError};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::UNIX_EPOCH;

use kvd_config::Settings;
use kvd_storage::aof::{Manifest, ManifestEntry, ManifestError};
use parking_lot::Mutex;

use super::history::AofHistory;

/// The suffix that the manifest gets when the AOF moves to another directory.
pub const MOVED_SUFFIX: &str = "moved";

/// Returns a function that prefixes an error with `action` and `path`.
pub fn add_path_context(action: &str, path: &Path) -> impl FnOnce(io::Error) -> io::Error {
    move |error| io::Error::new(error.kind(), format!("cannot {action} {}: {error}", path.display()))
}

/// Returns the total and the available bytes of the file system of `path`. Some network file systems report none.
pub fn read_disk_space(path: &Path) -> Option<[u64; 2]> {
    let stats = nix::sys::statvfs::statvfs(path).ok().filter(|stats| stats.blocks() > 0)?;
    Some([stats.blocks(), stats.blocks_available()].map(|count| count.saturating_mul(stats.fragment_size())))
}

pub fn get_aof_directory(settings: &Settings) -> PathBuf {
    settings.dir.join(&settings.appenddirname)
}

/// Derives an id from the inode number and the birth time. They differ in a copy of the directory, and
/// survive a reboot or a remount.
pub fn identify_directory(metadata: &fs::Metadata) -> u64 {
    let created_at = metadata.created().ok().and_then(|time| time.duration_since(UNIX_EPOCH).ok());
    metadata.ino().rotate_left(32) ^ created_at.unwrap_or_default().as_nanos() as u64
}

pub struct AofDirectory {
    pub path: PathBuf,
    /// The value of `appendfilename`.
    file_prefix: String,
    /// The open directory, on which this process holds an exclusive `flock`.
    lock_handle: File,
    /// Differs in a copy of the directory.
    pub identity: u64,
    last_sequence: AtomicU64,
    /// The manifest on disk. The lock is held while that changes.
    pub manifest: Mutex<Option<Manifest>>,
    pub history: AofHistory,
}

impl AofDirectory {
    /// Creates the directory if necessary, and locks it. The error's kind is `WouldBlock` if another process
    /// has the lock.
    pub fn open(settings: &Settings) -> io::Result<Self> {
        let path = get_aof_directory(settings);
        match DirBuilder::new().mode(0o700).create(&path) {
            Err(error) if !path.is_dir() => {
                return Err(add_path_context("create", &path)(error));
            }
            _ => {}
        }
        let lock_handle = File::open(&path).map_err(add_path_context("open", &path))?;
        lock_handle.try_lock().map_err(|error| match error {
            TryLockError::Error(error) => add_path_context("lock", &path)(error),
            TryLockError::WouldBlock => io::Error::new(
                ErrorKind::WouldBlock,
                format!(
                    "another process is using {}. Give each server its own dir or appenddirname",
                    path.display()
                ),
            ),
        })?;
        let directory = Self {
            file_prefix: settings.appendfilename.to_string_lossy().into(),
            identity: identify_directory(&lock_handle.metadata()?),
            last_sequence: 0.into(),
            manifest: None.into(),
            history: AofHistory::default(),
            lock_handle,
            path,
        };
        for suffix in ["manifest", super::snapshot_fingerprints::FINGERPRINTS_SUFFIX] {
            kvd_atomic_file::remove_temporary_files(&directory.get_file_path(suffix));
        }
        *directory.manifest.lock() = match Manifest::read(&directory.get_file_path("manifest")) {
            Err(ManifestError::Io(error)) if error.kind() == ErrorKind::NotFound => None,
            result => Some(
                result
                    .map_err(io::Error::other)
                    .map_err(add_path_context("read", &directory.get_file_path("manifest")))?,
            ),
        };
        directory.history.load(&directory.get_file_path("manifest"), directory.manifest.lock().as_ref())?;
        let max_listed_sequence =
            directory.manifest.lock().iter().flat_map(Manifest::entries).map(|entry| entry.sequence).max();
        let max_found_sequence = directory.list_aof_files()?.into_iter().map(|(_, sequence)| sequence).max();
        directory.last_sequence.store(max_listed_sequence.max(max_found_sequence).unwrap_or(0), Relaxed);
        Ok(directory)
    }

    /// For a server that starts without an AOF: removes the files of a first rewrite that was interrupted.
    pub fn remove_interrupted_rewrite(settings: &Settings) {
        let mut entries = fs::read_dir(get_aof_directory(settings)).into_iter().flatten().flatten();
        let is_temporary = |entry: fs::DirEntry| {
            let name = entry.file_name().into_encoded_bytes();
            name.starts_with(b".") || name.ends_with(b".unfinished")
        };
        // The directory's lock is taken only when needed, as another server may be about to take it.
        if entries.any(is_temporary)
            && let Ok(directory) = Self::open(settings)
            && directory.manifest.lock().is_none()
            && !directory.get_file_path(MOVED_SUFFIX).exists()
            && directory.has_orphans().is_ok_and(|has_orphans| !has_orphans)
        {
            directory.remove_unlisted_files(None, u64::MAX);
        }
    }

    pub fn get_file_path(&self, suffix: &str) -> PathBuf {
        self.path.join(format!("{}.{suffix}", self.file_prefix))
    }

    pub fn get_temporary_manifest_path(&self, manifest: &Manifest) -> PathBuf {
        self.get_file_path(&format!(
            "{}.unfinished",
            manifest.entries().last().map_or(0, |entry| entry.sequence)
        ))
    }

    /// Allocates the names of a new base file and its incremental file.
    pub fn allocate_manifest(&self) -> Manifest {
        let sequence = self.last_sequence.fetch_add(1, Relaxed) + 1;
        let create_entry =
            |suffix| ManifestEntry { name: format!("{}.{sequence}.{suffix}", self.file_prefix), sequence };
        Manifest {
            base: Some(create_entry("base.rdb")),
            incremental_files: vec![create_entry("incr.aof")],
            history_files: Vec::new(),
        }
    }

    pub fn create_file(path: &Path) -> io::Result<File> {
        File::options()
            .read(true)
            .write(true)
            .create_new(true)
            .mode(0o600)
            .open(path)
            .map_err(add_path_context("create", path))
    }

    pub fn sync(&self) -> io::Result<()> {
        self.lock_handle.sync_all().map_err(add_path_context("sync", &self.path))
    }

    /// Makes the directory's own entry durable.
    pub fn sync_parent(&self) -> io::Result<()> {
        let parent = self.path.parent().unwrap_or(&self.path);
        File::open(parent).and_then(|parent| parent.sync_all()).map_err(add_path_context("sync", parent))
    }

    /// Lists the names and sequence numbers of base files, incremental files and temporary manifests. The
    /// temporary manifests come last.
    fn list_aof_files(&self) -> io::Result<Vec<(String, u64)>> {
        let parse_file_name = |name: String| {
            let (sequence, kind) =
                name.strip_prefix(&self.file_prefix)?.strip_prefix('.')?.split_once('.')?;
            let sequence = sequence.parse::<i64>().ok()?.try_into().ok()?;
            ["base.rdb", "base.aof", "incr.aof", "unfinished"].contains(&kind).then_some((name, sequence))
        };
        let entries = fs::read_dir(&self.path).and_then(Iterator::collect::<io::Result<Vec<_>>>);
        let names = entries.map_err(add_path_context("list", &self.path))?.into_iter();
        let mut files =
            Vec::from_iter(names.filter_map(|entry| parse_file_name(entry.file_name().into_string().ok()?)));
        files.sort_by_key(|(name, _)| name.ends_with("unfinished"));
        Ok(files)
    }

    /// Whether there are AOF files that neither a manifest nor an interrupted rewrite explains.
    pub fn has_orphans(&self) -> io::Result<bool> {
        let is_finished = |(name, _): &(String, u64)| !name.ends_with("unfinished");
        Ok(self.manifest.lock().is_none() && self.list_aof_files()?.last().is_some_and(is_finished))
    }

    /// Removes the files up to `last_sequence` that neither `manifest`, which must be on disk, nor the history
    /// lists. Without a manifest, it also removes the history.
    pub fn remove_unlisted_files(&self, manifest: Option<&Manifest>, last_sequence: u64) {
        if manifest.is_none() {
            self.history.remove_all();
        }
        let mut listed_paths = HashSet::<PathBuf>::from_iter(self.history.list_paths());
        listed_paths.extend(manifest.into_iter().flat_map(|manifest| manifest.resolve_paths(&self.path)));
        let is_listed = |name: &str| listed_paths.contains(&self.path.join(name));
        let result = self.list_aof_files().and_then(|files| {
            let mut unlisted_files =
                files.iter().filter(|(name, sequence)| *sequence <= last_sequence && !is_listed(name));
            unlisted_files.try_for_each(|(name, _)| {
                if manifest.is_none() && name.ends_with("unfinished") {
                    self.sync()?;
                }
                let path = self.path.join(name);
                fs::remove_file(&path).map_err(add_path_context("remove", &path))
            })
        });
        result.inspect_err(|error| tracing::warn!("{error}")).ok();
    }

    /// Creates the directory `target`, with hard links to the AOF's files and a manifest of its own.
    pub fn link_files(&self, target: &Path) -> io::Result<()> {
        let manifest = self.manifest.lock();
        let manifest = manifest.as_ref().ok_or_else(|| io::Error::other("the AOF has no manifest"))?;
        DirBuilder::new().mode(0o700).create(target)?;
        for entry in manifest.entries() {
            fs::hard_link(self.path.join(&entry.name), target.join(&entry.name))?;
        }
        kvd_atomic_file::replace(
            &target.join(format!("{}.manifest", self.file_prefix)),
            manifest.to_text().as_bytes(),
        )
    }

    /// Marks this AOF as replaced by one in another directory. It needs no free space, as the disk may be
    /// full.
    pub fn mark_moved(&self) -> io::Result<()> {
        let mut manifest = self.manifest.lock();
        let path = self.get_file_path("manifest");
        if manifest.is_some() {
            fs::rename(&path, self.get_file_path(MOVED_SUFFIX)).map_err(add_path_context("rename", &path))?;
            *manifest = None;
        }
        self.sync()
    }

    /// Removes `manifest` and the files that it lists.
    pub fn remove_aof(&self, manifest: &mut Option<Manifest>) -> io::Result<()> {
        let Some(old_manifest) = manifest else { return Ok(()) };
        let path = self.get_file_path("manifest");
        let last_sequence = old_manifest.entries().map(|entry| entry.sequence).max().unwrap_or(0);
        fs::rename(&path, self.get_file_path(&format!("{last_sequence}.unfinished")))
            .map_err(add_path_context("rename", &path))?;
        *manifest = None;
        self.sync()?;
        self.remove_unlisted_files(None, last_sequence);
        Ok(())
    }
}
