//! Replaces a replica's data by the snapshot of a full sync.

use std::sync::Arc;

use kvd_engine::{Engine, LoadingSource};
use kvd_runtime::EngineGuard;
use kvd_storage::rdb::LoadOptions;
use tokio::io::AsyncRead;

use super::Position;
use super::error::LinkError;
use crate::{Server, snapshot};

/// A snapshot as a master sends it after `FULLRESYNC id offset`.
pub struct FullSyncSource<'a, R> {
    pub reader: &'a mut R,
    /// The bytes that were read ahead, before and after the snapshot is loaded.
    pub input: &'a mut Vec<u8>,
    pub id: String,
    pub offset: u64,
}

impl Server {
    /// Loads the snapshot, and installs it unless `check_current` fails. Returns the number of its keys too.
    /// Follow it with [`Server::reload_dropped_data`].
    pub(super) async fn load_full_sync<'a>(
        self: &'a Arc<Self>,
        FullSyncSource { reader, input, id, offset }: FullSyncSource<'_, impl AsyncRead + Unpin>,
        options: LoadOptions,
        check_current: impl FnOnce(&Engine) -> Result<(), LinkError>,
    ) -> Result<(EngineGuard<'a>, usize), LinkError> {
        let replication = &self.replication;
        self.preserve_data_if_needed().await?;
        let rewrite = self.prepare_aof_for_full_sync().await;
        let (loaded, copy) = snapshot::receive_snapshot(
            self,
            reader,
            input,
            options,
            replication.get_timeout(),
            rewrite,
            snapshot::OldDataPolicy::Drop,
        )
        .await?;
        let rewrite = self.sync_full_sync_base(copy).await;
        // The group may have changed during the transfer.
        self.preserve_data_if_needed().await?;
        let db = Position::get_selected_db(&loaded, options.database_count)
            .ok_or(LinkError::TooFewDatabases(options.database_count))?;
        let mut engine = self.daemon.engine.lock().await;
        check_current(&engine)?;
        let key_count = loaded.keyspace.key_count();
        snapshot::install_snapshot(self, &mut engine, loaded, LoadingSource::Master)?;
        // The snapshot file on disk no longer matches the data.
        engine.db_mut().add_to_change_count(key_count as u64 + 1);
        replication.adopt_stream(&mut engine, Position { id, offset, db });
        self.commit_full_sync_to_aof(&mut engine, rewrite);
        self.mark_data_loaded(&mut engine);
        // This ends a halt.
        self.apply_access(&mut engine);
        Ok((engine, key_count))
    }
}
