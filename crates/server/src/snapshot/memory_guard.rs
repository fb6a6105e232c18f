//! Pauses the load of a full sync when it is about to exceed a memory limit, until the old data is dropped.
//!
//! It measures the load as it grows, because a master announces no size that predicts this server's memory use.

use std::cell::Cell;
use std::path::Path;

use kvd_storage::memory::used_bytes;
use tokio::sync::oneshot;

use super::memory_limits::{Headroom, LimitSource, SystemLimits};

/// The limits are read again once the heap has grown by a quarter of the headroom, within these bounds. So a
/// load below the minimum never drops the old data.
const MIN_CHECK_STEP_BYTES: u64 = 1 << 20;
const MAX_CHECK_STEP_BYTES: u64 = 32 << 20;

/// Asks for the old data to be dropped. The load continues when `_resume_sender` is dropped.
pub struct DropRequest {
    pub headroom: Headroom,
    _resume_sender: oneshot::Sender<()>,
}

/// Used on the loading thread. It makes at most one request.
pub struct MemoryGuard {
    /// Zero for no limit.
    maxmemory: u64,
    system_limits: SystemLimits,
    next_check_bytes: Cell<u64>,
    request_sender: Cell<Option<oneshot::Sender<DropRequest>>>,
}

impl MemoryGuard {
    pub fn new(maxmemory: u64, request_sender: oneshot::Sender<DropRequest>) -> Self {
        Self {
            maxmemory,
            system_limits: SystemLimits::find(Path::new("/proc")),
            next_check_bytes: Cell::new(used_bytes() as u64 + MIN_CHECK_STEP_BYTES),
            request_sender: Cell::new(Some(request_sender)),
        }
    }

    /// Call it as the load proceeds, and before it allocates `additional_bytes` at once. It may block.
    pub fn check_headroom(&self, additional_bytes: usize) {
        let (used_bytes, additional_bytes) = (used_bytes() as u64, additional_bytes as u64);
        if used_bytes.saturating_add(additional_bytes) < self.next_check_bytes.get() {
            // Memory that other threads free must not postpone the check.
            return self.next_check_bytes.update(|bytes| bytes.min(used_bytes + MAX_CHECK_STEP_BYTES));
        }
        let maxmemory_headroom = (self.maxmemory > 0).then(|| Headroom {
            source: LimitSource::Maxmemory,
            limit_bytes: self.maxmemory,
            free_bytes: self.maxmemory.saturating_sub(used_bytes),
        });
        let headrooms = maxmemory_headroom.into_iter().chain(self.system_limits.read_headroom());
        let headroom = headrooms.min_by_key(|headroom| headroom.free_bytes);
        let free_bytes = headroom.as_ref().map_or(u64::MAX, |headroom| headroom.free_bytes);
        self.next_check_bytes
            .set(used_bytes + (free_bytes / 4).clamp(MIN_CHECK_STEP_BYTES, MAX_CHECK_STEP_BYTES));
        if free_bytes < additional_bytes.saturating_add(MIN_CHECK_STEP_BYTES)
            && let Some((headroom, request_sender)) = headroom.zip(self.request_sender.take())
        {
            let (_resume_sender, resume_receiver) = oneshot::channel();
            drop(request_sender.send(DropRequest { headroom, _resume_sender }));
            let _ = resume_receiver.blocking_recv();
        }
    }
}
