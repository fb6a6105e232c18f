//! The state that a transfer's thread shares with the rest of the server.

use std::time::{Duration, Instant};

use kvd_cluster::HandoverId;
use kvd_engine::Engine;
use kvd_runtime::EngineGuard;
use kvd_slots::SlotSet;
use parking_lot::Mutex;
use tokio::sync::watch;

use super::error::{Result, TransferError};
use crate::Server;

/// What the status commands show about a transfer.
#[derive(Debug, Clone, Copy, Default)]
pub struct Progress {
    pub sent_key_count: u64,
    pub total_key_count: u64,
    /// Every slot has been copied, and only writes remain.
    pub is_snapshot_complete: bool,
    /// On the source: the writes that wait to be sent.
    pub lag_bytes: u64,
    /// On the source: for how long the slots have been blocked, in all attempts.
    pub blocked_duration: Duration,
    blocked_since: Option<Instant>,
}

impl Progress {
    pub fn finish_snapshot(&mut self, key_count: u64) {
        self.sent_key_count = key_count;
        self.total_key_count = key_count;
        self.is_snapshot_complete = true;
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Phase {
    /// On the target: the core has yet to accept the offer.
    Offered,
    Running,
    /// The handover has ended, for this reason if it has failed.
    Stopped(String),
}

impl Phase {
    pub fn is_stopped(&self) -> bool {
        matches!(self, Self::Stopped(_))
    }
}

/// One side of a transfer. Its phase changes, and its slots are blocked, only under the engine's lock.
pub struct Transfer {
    pub id: HandoverId,
    pub slots: SlotSet,
    pub phase: watch::Sender<Phase>,
    pub progress: Mutex<Progress>,
}

impl Transfer {
    pub fn new(id: HandoverId, slots: SlotSet, phase: Phase) -> Self {
        Self { id, slots, phase: watch::Sender::new(phase), progress: Mutex::default() }
    }

    pub async fn wait_for_phase(&self, condition: impl Fn(&Phase) -> bool) {
        let _ = self.phase.subscribe().wait_for(condition).await;
    }

    /// Fails if the transfer is stopped, or `server` has not been master throughout the stream `stream_id`.
    /// `side` names the server in the error.
    pub fn lock_engine<'a>(
        &self,
        server: &'a Server,
        stream_id: &str,
        side: &'static str,
    ) -> Result<EngineGuard<'a>> {
        let engine = server.daemon.engine.blocking_lock();
        if self.phase.borrow().is_stopped() {
            Err(TransferError::Stopped)
        } else if !server.is_recording(&engine, stream_id) {
            Err(TransferError::NotMaster(side))
        } else {
            Ok(engine)
        }
    }

    pub fn block_slots(&self, engine: &mut Engine) {
        engine.block_slots(&self.slots);
        self.progress.lock().blocked_since = Some(Instant::now());
    }

    /// Does nothing unless this transfer has blocked them, since a later one may have.
    pub fn unblock_slots(&self, engine: &mut Engine) {
        let progress = &mut *self.progress.lock();
        if let Some(blocked_since) = progress.blocked_since.take() {
            progress.blocked_duration += blocked_since.elapsed();
            engine.unblock_slots(&self.slots);
        }
    }
}
