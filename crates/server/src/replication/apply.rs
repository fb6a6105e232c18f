//! Applies a master's stream on a replica: at once, or later from the backlog if it was appended ahead of the
//! engine.

use std::sync::Arc;

use kvd_engine::{AdmissionMode, ClientKind, Engine};

use super::Replication;
use crate::Server;

/// Applies what was appended to the backlog while the engine was busy.
pub async fn run_catch_up(server: Arc<Server>) {
    loop {
        server.replication.unapplied_added.notified().await;
        while server.replication.apply_next_chunk(&mut *server.daemon.engine.lock().await) {
            tokio::task::yield_now().await;
        }
    }
}

impl Replication {
    /// Applies `units` and then appends them, so that a failed command reaches neither the AOF nor other
    /// replicas. It leaves `units` empty.
    pub(super) fn apply_and_append(&self, engine: &mut Engine, units: &mut Vec<u8>) {
        let start_offset = engine.db().stream().offset();
        let result = engine.apply_stream(&mut self.applier.lock(), units);
        units.truncate((engine.db().stream().offset() - start_offset) as usize);
        self.append(units);
        if let Err(error) = result {
            self.halt(engine, &error.to_string(), error.needs_full_sync());
        }
    }

    /// Applies one chunk of the unapplied backlog. Returns false if there was none.
    pub(super) fn apply_next_chunk(&self, engine: &mut Engine) -> bool {
        let chunk = {
            let state = &mut *self.state.lock();
            let start_offset = state.upstream.unapplied_from.filter(|_| state.upstream.halt_reason.is_none());
            start_offset
                .zip(state.history.backlog.as_mut())
                .and_then(|(start_offset, backlog)| backlog.read(start_offset)?.next())
        };
        let Some(chunk) = chunk else { return false };
        let result = engine.apply_stream(&mut self.applier.lock(), &chunk);
        {
            let mut state = self.state.lock();
            state.upstream.unapplied_from =
                Some(engine.db().stream().offset()).filter(|&offset| offset < state.end_offset());
            state.trim_backlog();
        }
        self.chunk_applied.notify_one();
        if let Err(error) = result {
            self.halt(engine, &error.to_string(), error.needs_full_sync());
        }
        true
    }

    /// Halts replication until a full sync completes, unless it has halted for another cause.
    pub fn require_full_sync(&self, engine: &mut Engine, cause: &str) {
        if !self.is_halted() {
            self.halt(engine, cause, true);
        }
    }

    /// Halts replication until the next REPLICAOF, which starts a full sync. If a full sync alone repairs the
    /// failure, it starts at once.
    pub(super) fn halt(&self, engine: &mut Engine, cause: &str, needs_full_sync: bool) {
        if needs_full_sync {
            tracing::warn!("requesting a full sync: {cause}");
        } else {
            tracing::error!(
                "replication has stopped, and this replica cannot be promoted: {cause}. Remove the cause, \
                 then send REPLICAOF with the master's address to take a full sync"
            );
        }
        let mut state = self.state.lock();
        state.upstream.reconnects_after_halt = needs_full_sync;
        state.upstream.halt_reason = Some(cause.replace(char::is_control, " "));
        if state.upstream.unapplied_from.is_some() {
            // The AOF has the command that failed, and those after it.
            self.aof.invalidate();
        }
        drop(state);
        engine.sessions().close_clients(|client| client.kind == ClientKind::Master);
        self.drop_replicas(engine);
        if engine.admission().mode() == AdmissionMode::Open {
            engine.set_admission_mode(AdmissionMode::ReplicationHalted);
        }
    }
}
