//! The files from which a replica reloads the data that it has dropped for a full sync.

use std::fs::File;
use std::io::{self, BufReader, BufWriter, Seek};
use std::sync::Arc;

use kvd_engine::Engine;
use kvd_storage::rdb;
use nix::sys::statfs::{TMPFS_MAGIC, fstatfs};
use tokio::task::spawn_blocking;

use super::install_snapshot;
use super::old_data::OldData;
use crate::Server;
use crate::preserved::{DataVersion, get_data_version};

const BUFFER_BYTES: usize = 1 << 20;

/// An open snapshot file, and the version of the data in it.
pub type SnapshotCopy = (Arc<File>, DataVersion);

/// A complete copy of the data on disk.
#[derive(Clone)]
pub enum DataCopy {
    /// The AOF with this continuity id.
    Aof(u64),
    Snapshot(Arc<File>),
}

impl DataCopy {
    pub fn is_intact(&self, server: &Server) -> bool {
        match self {
            Self::Aof(continuity_id) => server.aof.continuity_id() == Some(*continuity_id),
            Self::Snapshot(_) => true,
        }
    }

    /// Replaces the keyspace, and leaves the stream's offset as it is. The engine must be marked as loading.
    pub async fn reload(self, server: &Arc<Server>) -> io::Result<()> {
        let server = server.clone();
        let reload = move || match self {
            Self::Aof(_) => crate::aof::replay_complete_aof(&server),
            Self::Snapshot(file) => {
                let options = server.daemon.engine.blocking_lock().build_load_options();
                (&*file).rewind()?;
                let loaded = rdb::load(BufReader::with_capacity(BUFFER_BYTES, &*file), options);
                kvd_storage::memory::flush_thread_state();
                let loaded = loaded.map_err(|error| io::Error::other(error.to_string()))?;
                install_snapshot(
                    &server,
                    &mut server.daemon.engine.blocking_lock(),
                    loaded,
                    kvd_engine::LoadingSource::Snapshot,
                )
                .map_err(io::Error::other)
            }
        };
        spawn_blocking(reload).await?
    }
}

impl OldData {
    /// Closes the snapshot copy once the data has changed, which frees its disk space.
    pub(super) fn close_outdated_copy(&self, engine: &Engine) {
        if let Some(copy) = self.snapshot_copy.lock().take_if(|copy| copy.1 != get_data_version(engine)) {
            drop(engine.platform().scheduler.drop_in_background(Box::new(copy)));
        }
    }
}

impl Server {
    /// Returns `None` if no copy can be made. The data is dropped all the same, since a process that the kernel
    /// kills for its memory loses it too.
    pub(super) async fn copy_old_data(&self) -> Option<DataCopy> {
        if let Some(continuity_id) = self.aof.continuity_id()
            && self.aof.flush().await.is_ok()
        {
            return Some(DataCopy::Aof(continuity_id));
        }
        let version = get_data_version(&*self.daemon.engine.lock().await);
        let cached_copy =
            self.snapshots.old_data.snapshot_copy.lock().clone().filter(|copy| copy.1 == version);
        let file = match cached_copy {
            Some((file, _)) => Ok(file),
            None => self.write_snapshot_copy().await.map(Arc::new),
        };
        let log_error = |error: &io::Error| {
            tracing::warn!(
                "cannot write a copy of the old data to dir, so it is lost if the full sync fails: {error}"
            )
        };
        let file = file.inspect_err(log_error).ok()?;
        *self.snapshots.old_data.snapshot_copy.lock() = Some((file.clone(), version));
        Some(DataCopy::Snapshot(file))
    }

    /// With `save` rules it is the snapshot file, which a restart loads too. Otherwise it has no name.
    async fn write_snapshot_copy(&self) -> io::Result<File> {
        let settings = self.daemon.engine.lock().await.settings().clone();
        if !settings.save.is_empty() {
            self.snapshots.queue_save().await.map_err(io::Error::other)?;
            return spawn_blocking(move || File::open(settings.dir.join(&settings.dbfilename))).await?;
        }
        let file = spawn_blocking(move || tempfile::tempfile_in(&settings.dir)).await??;
        if fstatfs(&file)?.filesystem_type() == TMPFS_MAGIC {
            return Err(io::Error::other("it is on a tmpfs, whose files use memory"));
        }
        let writer = self.snapshots.queue_write_to(|_, _| Some(BufWriter::with_capacity(BUFFER_BYTES, file)));
        Ok(writer.await?.expect("the closure above always returns a sink").into_inner()?)
    }
}
