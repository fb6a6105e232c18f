//! Lets a slot transfer or an archiver's link read this master's stream from the backlog.

use std::sync::Arc;

use bytes::Bytes;
use kvd_engine::Engine;

use super::history::FullSyncReason;
use super::{Position, Replication, ReplicationState};
use crate::Server;

/// The stream has grown by more than `limit_bytes` since the last read.
#[derive(Debug)]
pub struct CursorOverrun {
    pub limit_bytes: u64,
}

/// Makes the backlog keep the unread part of the stream, up to a replica's limit.
pub struct StreamCursor {
    server: Arc<Server>,
    id: u64,
}

impl Server {
    /// Makes this master record its stream even if it has no AOF and no replica. Returns the stream's id.
    pub fn start_recording(&self, engine: &mut Engine) -> String {
        let state = &mut *self.replication.state.lock();
        self.replication.ensure_backlog(state, engine);
        state.history.id.clone()
    }

    /// Whether this server has been master ever since [`Server::start_recording`] returned `stream_id`.
    pub fn is_recording(&self, engine: &Engine, stream_id: &str) -> bool {
        engine.role() == kvd_engine::Role::Master && self.replication.state.lock().history.id == stream_id
    }
}

impl Replication {
    /// Checks that `id` and `offset` name a point of this stream. Returns each later id, with the offset at which
    /// it begins.
    pub fn list_later_ids(&self, id: String, offset: u64) -> Result<Vec<(u64, String)>, FullSyncReason> {
        let history = &self.state.lock().history;
        let point = Position { id, offset, db: 0 };
        history.check_rewind_point(&point)?;
        let mut ends = Vec::from_iter(history.branch_points.iter().map(|point| (&point.id, point.offset)));
        if ends.iter().all(|(id, _)| **id != point.id) {
            ends = Vec::from_iter(history.previous.iter().map(|(id, offset)| (id, *offset)));
        }
        let next_ids = ends.iter().skip(1).map(|(id, _)| *id).chain([&history.id]);
        let changes = ends.iter().zip(next_ids).skip_while(|((id, _), _)| **id != point.id);
        Ok(changes.map(|((_, offset), next_id)| (*offset, next_id.clone())).collect())
    }
}

impl StreamCursor {
    /// Starts at `offset`, which must not be after the end of the stream.
    pub fn open_at(server: &Arc<Server>, offset: u64) -> Result<Self, FullSyncReason> {
        let state = &mut *server.replication.state.lock();
        let start_offset = state.history.backlog.as_ref().ok_or(FullSyncReason::NoBacklog)?.start();
        if offset < start_offset {
            return Err(FullSyncReason::BeforeBacklog {
                offset,
                start_offset,
                backlog_size: state.backlog_size,
            });
        }
        let id = rand::random();
        state.cursor_offsets.push((id, offset));
        Ok(Self { server: server.clone(), id })
    }

    /// Starts at the end of the stream, which must be recorded.
    pub fn open(server: &Arc<Server>, engine: &mut Engine) -> Self {
        engine.flush_effects();
        let state = &mut *server.replication.state.lock();
        let id = rand::random();
        state.cursor_offsets.push((id, state.end_offset()));
        Self { server: server.clone(), id }
    }

    /// The most bytes that a reader may have in memory.
    pub fn get_limit_bytes(&self) -> u64 {
        self.server.replication.state.lock().get_budget()
    }

    /// Returns the bytes since the last call. Under the engine's lock, they end with the last write.
    pub fn read_chunks(&mut self) -> Result<Vec<Bytes>, CursorOverrun> {
        let state = &mut *self.server.replication.state.lock();
        let overrun = CursorOverrun { limit_bytes: state.get_budget() };
        let offset = state.cursor_offsets.iter_mut().find(|(id, _)| *id == self.id).map(|(_, offset)| offset);
        let chunks = offset.zip(state.history.backlog.as_mut()).and_then(|(offset, backlog)| {
            Some(Vec::from_iter(backlog.read(std::mem::replace(offset, backlog.end()))?))
        });
        chunks.ok_or(overrun)
    }
}

impl Drop for StreamCursor {
    fn drop(&mut self) {
        let state = &mut *self.server.replication.state.lock();
        state.cursor_offsets.retain(|(id, _)| *id != self.id);
        state.trim_backlog();
    }
}

impl ReplicationState {
    /// Closes the cursors that are too far behind, and returns the lowest offset of the others.
    #[cold]
    pub(super) fn find_cursor_offset(&mut self) -> Option<u64> {
        // The newest write does not count, as for a replica.
        let min_offset = self.end_offset().saturating_sub(self.get_budget() + self.last_append_len);
        self.cursor_offsets.retain(|&(_, offset)| offset >= min_offset);
        self.cursor_offsets.iter().map(|&(_, offset)| offset).min()
    }
}
