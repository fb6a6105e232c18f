//! Drops a replica's old data when a full sync has no room beside it, and reloads it if that sync fails.
//!
//! While the data is dropped, the engine is loading, the group ignores this server, and no snapshot begins. The
//! replication state stays that of the old data.

use std::sync::Arc;
use std::time::{Duration, Instant};

use kvd_engine::{Engine, Role};
use kvd_storage::memory::used_bytes;
use parking_lot::Mutex;

use super::ReceiveError;
use super::memory_limits::Headroom;
use super::old_data_copy::{DataCopy, SnapshotCopy};
use crate::Server;
use crate::preserved::get_data_version;
use crate::replication::LinkState;

const POLL_PERIOD: Duration = Duration::from_millis(20);
/// Both allocators start to return free pages to the kernel within this time.
const PAGE_RELEASE_TIMEOUT: Duration = Duration::from_millis(1200);
/// The resident memory outside the heap: code, stacks and the allocators' metadata.
const PROCESS_OVERHEAD_BYTES: usize = 16 << 20;

#[derive(Default, Clone)]
enum DataState {
    #[default]
    Loaded,
    /// A full sync is running, or the copy is being reloaded.
    Dropped(Option<DataCopy>),
    /// That sync has failed, and there was no usable copy. Replication is halted until another completes.
    Lost,
}

/// Whether a replica's data is in memory.
#[derive(Default)]
pub struct OldData {
    /// It changes only under the engine's lock.
    state: Mutex<DataState>,
    /// Kept after a failed sync, so that the master does not wait for it to be written again.
    pub(super) snapshot_copy: Mutex<Option<SnapshotCopy>>,
    /// Held until the keys that a full sync has loaded are installed or freed.
    pub(super) load_lock: Arc<tokio::sync::Mutex<()>>,
}

impl Server {
    /// Whether the keyspace is empty or incomplete only because a full sync needed the memory.
    pub fn is_data_dropped(&self) -> bool {
        !matches!(*self.snapshots.old_data.state.lock(), DataState::Loaded)
    }

    /// Whether the data is dropped, and would be reloaded if the full sync failed.
    pub fn can_reload_dropped_data(&self) -> bool {
        matches!(*self.snapshots.old_data.state.lock(), DataState::Dropped(Some(_)))
    }

    /// Returns once the kernel has the memory back. It may be cancelled at any point, provided that
    /// [`Server::reload_dropped_data`] follows.
    pub(super) async fn drop_old_data(
        self: &Arc<Self>,
        headroom: &Headroom,
        removal_timeout: Duration,
    ) -> Result<(), ReceiveError> {
        if self.daemon.engine.lock().await.db().keyspace().key_count() == 0 {
            return Ok(());
        }
        tracing::warn!(
            "the full sync does not fit beside the old data in {headroom}, so the old data is dropped"
        );
        let deadline = Instant::now() + removal_timeout;
        let mut copy = self.copy_old_data().await;
        let mut engine = loop {
            self.preserve_data_if_needed().await?;
            let engine = self.daemon.engine.lock().await;
            let is_syncing = self.replication.get_status().link_state == LinkState::Sync
                || self.replication.delay.is_loading_snapshot();
            if engine.role() == Role::Master || !is_syncing {
                return Err(ReceiveError::Cancelled);
            } else if copy.as_ref().is_some_and(|copy| !copy.is_intact(self)) {
                drop(engine);
                copy = self.copy_old_data().await;
            } else if self.request_data_drop() {
                break engine;
            } else if Instant::now() >= deadline {
                return Err(ReceiveError::StillMember(removal_timeout));
            } else {
                drop(engine);
                tokio::time::sleep(POLL_PERIOD).await;
            }
        };
        *self.snapshots.old_data.state.lock() = DataState::Dropped(copy);
        engine.admission_mut().begin_loading();
        // Their snapshot would keep the old data in memory.
        self.replication.cancel_full_syncs(&mut engine);
        self.sample_engine(&engine);
        drop(engine);
        self.free_keyspace().await;
        Ok(())
    }

    /// Empties the keyspace, and waits until the kernel has the pages of all keys that were freed.
    async fn free_keyspace(&self) {
        let platform = {
            let mut engine = self.daemon.engine.lock().await;
            crate::module_events::clear_keyspace(&mut engine);
            engine.platform().clone()
        };
        self.snapshots.wait_for_running_snapshot().await;
        // The background thread frees in order.
        platform.scheduler.drop_in_background(Box::new(())).await;
        let mut resident_bytes = usize::MAX;
        let mut last_release_at = Instant::now();
        while last_release_at.elapsed() < PAGE_RELEASE_TIMEOUT {
            let current_bytes = platform.process.get_resident_bytes();
            if current_bytes <= used_bytes() + PROCESS_OVERHEAD_BYTES {
                return;
            } else if current_bytes < resident_bytes {
                resident_bytes = current_bytes;
                last_release_at = Instant::now();
            }
            tokio::time::sleep(POLL_PERIOD).await;
        }
    }

    /// Call it when a full sync or a promotion has replaced the data and the replication state.
    pub fn mark_data_loaded(self: &Arc<Self>, engine: &mut Engine) {
        if !matches!(std::mem::take(&mut *self.snapshots.old_data.state.lock()), DataState::Loaded) {
            engine.admission_mut().finish_loading();
            self.sample_engine(engine);
            self.report_data_loaded();
            // `CONFIG SET appendonly no` could not save its snapshot meanwhile.
            if self.aof.is_awaiting_snapshot() {
                drop(self.snapshots.queue_save());
            }
        }
    }

    /// Call it after every attempt to replicate, and let it complete. It does nothing unless that attempt has
    /// dropped the data.
    pub async fn reload_dropped_data(self: &Arc<Self>) {
        let DataState::Dropped(copy) = self.snapshots.old_data.state.lock().clone() else { return };
        drop(self.snapshots.old_data.load_lock.lock().await);
        let old_version = get_data_version(&*self.daemon.engine.lock().await);
        let cause = if let Some(copy) = copy {
            tracing::warn!("the full sync has failed, so the old data is reloaded");
            self.free_keyspace().await;
            match copy.reload(self).await {
                Ok(()) => {
                    let new_version = get_data_version(&*self.daemon.engine.lock().await);
                    self.preserved.replace_version(old_version, new_version).await;
                    return self.mark_data_loaded(&mut *self.daemon.engine.lock().await);
                }
                Err(error) => format!("cannot reload the old data after a failed full sync: {error}"),
            }
        } else {
            "a full sync failed after the old data was dropped without a copy".to_owned()
        };
        tracing::error!("{cause}. This replica serves no data until a full sync completes");
        self.free_keyspace().await;
        let mut engine = self.daemon.engine.lock().await;
        *self.snapshots.old_data.state.lock() = DataState::Lost;
        self.replication.require_full_sync(&mut engine, &cause);
        engine.admission_mut().finish_loading();
        self.sample_engine(&engine);
        self.report_data_lost();
        self.apply_access(&mut engine);
    }
}
