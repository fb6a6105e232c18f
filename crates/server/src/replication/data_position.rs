//! The replication state that the AOF records, and restores at startup.

use bytes::Bytes;
use kvd_engine::{Engine, Role, StreamMode};

use super::{Position, Replication, ReplicationState};
use crate::aof::ReplicationIds;

/// The stream position that the engine's data corresponds to.
pub struct DataPosition {
    /// `None` on a replica that has never had a stream, or has halted, so that its data may match no offset.
    pub ids: Option<ReplicationIds>,
    pub offset: u64,
    pub db: usize,
    /// Complete units after `offset`, which a replica has received and not yet applied.
    pub unapplied_chunks: Vec<Bytes>,
}

impl ReplicationState {
    pub(super) fn get_ids(&self) -> Option<ReplicationIds> {
        self.history.backlog.as_ref().map(|_| (self.history.id.clone(), self.history.previous.clone()))
    }
}

impl Replication {
    /// Nothing is appended while `operation` runs. From now on a master records its stream.
    pub fn with_data_position<T>(&self, engine: &mut Engine, operation: impl FnOnce(DataPosition) -> T) -> T {
        let db = self.get_position(engine).map_or(0, |position| position.db);
        let offset = engine.db().stream().offset();
        let state = &mut *self.state.lock();
        if engine.role() == Role::Master {
            self.ensure_backlog(state, engine);
        }
        if state.upstream.halt_reason.is_some() {
            return operation(DataPosition { ids: None, offset, db, unapplied_chunks: Vec::new() });
        }
        let unapplied_chunks = state.history.backlog.as_mut().and_then(|backlog| backlog.read(offset));
        let unapplied_chunks = unapplied_chunks.into_iter().flatten().collect();
        operation(DataPosition { ids: state.get_ids(), offset, db, unapplied_chunks })
    }

    /// Call it after loading data that corresponds to `position`. A master continues under a new id, as
    /// replicas may have more of the old stream than it has kept.
    pub fn resume_at(&self, engine: &mut Engine, position: Position, previous: Option<(String, u64)>) {
        let db = position.db;
        self.adopt_stream(engine, position);
        let ReplicationState { history, is_shared, expects_replicas, .. } = &mut *self.state.lock();
        // There may never have been a replica, so no keys are evicted for a backlog.
        *expects_replicas = engine.settings().maxmemory == 0 || !engine.settings().appendonly;
        history.previous = previous;
        *is_shared = false;
        if engine.role() == Role::Master {
            history.branch(engine.generate_id(), engine.db().stream().offset(), db);
            engine.db_mut().stream_mut().set_mode(StreamMode::Recording);
        }
    }

    pub fn is_shared(&self) -> bool {
        let state = self.state.lock();
        state.is_shared || !state.replicas.is_empty()
    }

    /// Call it when the link to a master is up, before anything is received on it.
    pub(super) fn append_link_up_to_aof(&self) {
        self.state.lock().get_ids().into_iter().for_each(|ids| self.aof.append_link_up(ids));
    }

    /// Call it before applying units from the delay log.
    pub(super) fn mark_aof_delayed(&self) {
        self.state.lock().get_ids().into_iter().for_each(|ids| self.aof.mark_delayed(ids));
    }

    /// Call it whenever the stream's id has changed.
    pub(super) fn append_ids_to_aof(&self, state: &ReplicationState) {
        state.get_ids().into_iter().for_each(|ids| self.aof.append_replication_ids(ids));
    }
}
