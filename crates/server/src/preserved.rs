//! Copies of data that is about to be discarded, each in a new directory that kvd can start from.

use std::fs::{self, DirBuilder, File};
use std::io::{self, BufWriter, ErrorKind};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use kvd_config::Settings;
use kvd_engine::{Engine, Info};
use parking_lot::Mutex;
use tokio::task::spawn_blocking;

use crate::Server;

/// The engine's change count and its stream offset. If both are unchanged, so is the data.
pub type DataVersion = (u64, u64);

pub fn get_data_version(engine: &Engine) -> DataVersion {
    (engine.db().change_count(), engine.db().stream().offset())
}

fn is_data_empty(engine: &Engine) -> bool {
    engine.db().keyspace().key_count() == 0 && engine.collect_library_sources().is_empty()
}

#[derive(Default)]
pub struct PreservedData {
    /// The version of the last copy. It is locked while one is made.
    version: tokio::sync::Mutex<Option<DataVersion>>,
    last_directory: Mutex<Option<PathBuf>>,
    last_error: Mutex<Option<String>>,
}

/// A new directory in `dir`. Unless it is committed, it is removed on drop.
struct CopyDirectory {
    path: PathBuf,
    is_committed: bool,
}

impl CopyDirectory {
    fn create(parent: &Path) -> io::Result<Self> {
        let timestamp = humantime::format_rfc3339_seconds(SystemTime::now()).to_string();
        let name = format!("preserved-{}", timestamp.replace(['-', ':'], ""));
        let mut path = parent.join(&name);
        let mut suffix = 1;
        loop {
            match DirBuilder::new().mode(0o700).create(&path) {
                Err(error) if error.kind() == ErrorKind::AlreadyExists => suffix += 1,
                result => return result.map(|()| Self { path, is_committed: false }),
            }
            path = parent.join(format!("{name}-{suffix}"));
        }
    }

    fn commit(mut self) -> io::Result<PathBuf> {
        self.path.ancestors().take(2).try_for_each(|path| File::open(path)?.sync_all())?;
        self.is_committed = true;
        Ok(self.path.clone())
    }
}

impl Drop for CopyDirectory {
    fn drop(&mut self) {
        if !self.is_committed {
            let _ = fs::remove_dir_all(&self.path);
        }
    }
}

impl PreservedData {
    /// Keeps the snapshot file from being replaced by the next save. It blocks.
    pub fn preserve_snapshot_file(&self, settings: &Settings) -> io::Result<PathBuf> {
        let directory = CopyDirectory::create(&settings.dir)?;
        let source = settings.dir.join(&settings.dbfilename).canonicalize()?;
        let target = directory.path.join(&settings.dbfilename);
        fs::hard_link(&source, &target).or_else(|_| fs::copy(&source, &target).map(drop))?;
        File::open(&target)?.sync_data()?;
        directory.commit().inspect(|path| *self.last_directory.lock() = Some(path.clone()))
    }

    /// Makes a new directory in `parent`, in which `write` creates synced files. It blocks.
    pub fn preserve_files(
        &self,
        parent: &Path,
        write: impl FnOnce(&Path) -> io::Result<()>,
    ) -> io::Result<PathBuf> {
        let directory = CopyDirectory::create(parent)?;
        write(&directory.path)?;
        directory.commit().inspect(|path| *self.last_directory.lock() = Some(path.clone()))
    }

    /// Call it when a reload has given the same data another version.
    pub async fn replace_version(&self, old_version: DataVersion, new_version: DataVersion) {
        let mut version = self.version.lock().await;
        if *version == Some(old_version) {
            *version = Some(new_version);
        }
    }

    /// Makes INFO name the copy at `path`.
    pub fn record_copy(&self, path: PathBuf) {
        *self.last_directory.lock() = Some(path);
    }

    pub fn has_failed(&self) -> bool {
        self.last_error.lock().is_some()
    }

    pub fn write_info(&self, info: &mut Info) {
        let to_line = |text: String| text.replace(char::is_control, " ");
        if let Some(path) = &*self.last_directory.lock() {
            info.add_field("preserved_data_dir", to_line(path.display().to_string()));
        }
        if let Some(error) = self.last_error.lock().clone() {
            info.add_field("preserved_data_error", to_line(error));
        }
    }
}

impl Server {
    /// Call it before a full sync or a rewind. It fails if the data needs a copy, and none can be made.
    pub async fn preserve_data_if_needed(self: &Arc<Self>) -> io::Result<()> {
        if !self.failover.must_preserve_data() {
            *self.preserved.last_error.lock() = None;
            return Ok(());
        }
        // The copy is finished, and reported, even if the sync is cancelled.
        tokio::spawn(self.clone().preserve_data()).await?
    }

    pub async fn preserve_data(self: Arc<Self>) -> io::Result<()> {
        let mut preserved_version = self.preserved.version.lock().await;
        let (settings, version, key_count) = {
            let engine = self.daemon.engine.lock().await;
            let key_count = engine.db().keyspace().key_count();
            let version = Some(get_data_version(&engine));
            if *preserved_version != version && self.can_reload_dropped_data() {
                // The sync fails, and the next one preserves the reloaded data before it drops it.
                return Err(io::Error::other(
                    "the group has changed, and the dropped data must be preserved first",
                ));
            }
            if *preserved_version == version || is_data_empty(&engine) {
                return Ok(());
            }
            (engine.settings().clone(), version, key_count)
        };
        let copy_result = self.copy_data(&settings).await;
        *self.preserved.last_error.lock() = copy_result.as_ref().err().map(ToString::to_string);
        let path = copy_result.map_err(|error| {
            io::Error::other(format!(
                "a sync would discard {key_count} keys that may have acknowledged writes, and no copy of \
                 them can be made in {}: {error}",
                settings.dir.display()
            ))
        })?;
        tracing::warn!(
            "a sync is about to replace {key_count} keys that may have acknowledged writes which the master \
             lacks; a copy is kept in {}",
            path.display()
        );
        *preserved_version = version;
        self.preserved.record_copy(path);
        Ok(())
    }

    /// Returns the new directory, or `None` if there is no data.
    pub async fn copy_current_data(self: &Arc<Self>) -> io::Result<Option<PathBuf>> {
        let settings = {
            let engine = self.daemon.engine.lock().await;
            if is_data_empty(&engine) {
                return Ok(None);
            }
            engine.settings().clone()
        };
        self.copy_data(&settings).await.map(Some)
    }

    async fn copy_data(self: &Arc<Self>, settings: &Settings) -> io::Result<PathBuf> {
        match self.link_aof(settings).await {
            Ok(path) => Ok(path),
            Err(_) => self.write_snapshot(settings).await,
        }
    }

    async fn link_aof(self: &Arc<Self>, settings: &Settings) -> io::Result<PathBuf> {
        if self.aof.continuity_id().is_none() {
            return Err(io::Error::other("there is no complete AOF"));
        }
        self.aof.flush().await.map_err(io::Error::other)?;
        let server = self.clone();
        let settings = settings.clone();
        spawn_blocking(move || {
            let directory = CopyDirectory::create(&settings.dir)?;
            server.aof.link_files(&directory.path.join(&settings.appenddirname))?;
            directory.commit()
        })
        .await?
    }

    async fn write_snapshot(&self, settings: &Settings) -> io::Result<PathBuf> {
        let parent = settings.dir.clone();
        let file_name = settings.dbfilename.clone();
        let create = move || {
            let directory = CopyDirectory::create(&parent)?;
            kvd_atomic_file::create_replacement(&directory.path.join(file_name)).map(|file| (directory, file))
        };
        let (directory, file) = spawn_blocking(create).await??;
        let write_result = self.snapshots.queue_write_to(|_, _| Some(BufWriter::new(file))).await;
        spawn_blocking(move || {
            write_result?.expect("the closure above always returns a sink").into_inner()?.commit()?;
            directory.commit()
        })
        .await?
    }
}
