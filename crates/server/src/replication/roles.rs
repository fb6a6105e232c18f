//! Changes of role.

use std::sync::Arc;
use std::time::Instant;

use kvd_config::Endpoint;
use kvd_engine::{ClientKind, Engine, ReplicationState, Role, ServerEvent, StreamMode};

use super::history::History;
use super::{LinkState, Replication};
use crate::Server;

impl Server {
    /// Becomes a replica of `master`, and connects at once. An existing link to that master stays.
    pub fn follow_master(&self, engine: &mut Engine, master: Endpoint) {
        let replication = &self.replication;
        if replication.master.borrow().as_ref() == Some(&master) {
            replication.retry_signal.notify_one();
        } else {
            replication.become_replica(engine, Some(master));
        }
    }

    /// Reopens the link to the master, unless that would cancel a full sync or end a halt.
    pub async fn reconnect_to_master(self: Arc<Self>) {
        let mut engine = self.daemon.engine.lock().await;
        let status = self.replication.get_status();
        if status.master.is_some() && status.link_state != LinkState::Sync && status.halt_reason.is_none() {
            self.replication.become_replica(&mut engine, status.master);
        }
    }

    /// Becomes a master under a new id. None of its data counts as committed until the new stream's start is.
    pub fn promote(&self, engine: &mut Engine) {
        self.replication.become_master(engine);
        self.replication.ensure_backlog(&mut self.replication.state.lock(), engine);
        self.replication.retain_stream(engine);
        engine.db_mut().mark_inherited_data_uncommitted();
    }

    /// Becomes a master outside a protected group.
    pub(super) fn become_unprotected_master(self: &Arc<Self>, engine: &mut Engine) {
        self.replication.become_master(engine);
        self.sample_engine(engine);
        self.apply_access(engine);
    }

    /// Becomes a replica without a master, after applying everything that it has acknowledged. A master's
    /// clients are closed.
    pub fn detach_from_master(&self, engine: &mut Engine) {
        self.replication.become_replica(engine, None);
    }
}

impl Replication {
    /// Closes the link to the master, and applies every byte that was received on it.
    fn disconnect_from_master(&self, engine: &mut Engine) {
        {
            // The link's thread checks its master under this lock before it appends unapplied bytes.
            let _state = self.state.lock();
            self.master.send_replace(None);
        }
        engine.sessions().close_clients(|client| client.kind == ClientKind::Master);
        self.handle_link_down(engine);
    }

    pub(super) fn handle_link_down(&self, engine: &mut Engine) {
        while self.apply_next_chunk(engine) {}
        let state = &mut *self.state.lock();
        self.finish_lag_samples(state);
        let upstream = &mut state.upstream;
        upstream.state = LinkState::Connect;
        if engine.role() == (Role::Replica { is_link_up: true }) {
            engine.set_role(Role::Replica { is_link_up: false });
            engine.queue_event(ServerEvent::MasterLinkChanged { is_up: false });
            upstream.down_since = Some(Instant::now());
        }
    }

    pub(super) fn become_replica(&self, engine: &mut Engine, master: Option<Endpoint>) {
        let is_change = engine.role() == Role::Master || *self.master.borrow() != master;
        self.disconnect_from_master(engine);
        if engine.role() == Role::Master {
            // A transaction that demotes this server may have written first.
            engine.db_mut().stream_mut().end_unit();
            self.drop_replicas(engine);
            self.applier.lock().db = engine.db().stream().selected_db().unwrap_or(0);
        }
        engine.db_mut().stream_mut().set_mode(StreamMode::Off);
        engine.set_role(Role::Replica { is_link_up: false });
        engine.update_settings(|settings| settings.replicaof.clone_from(&master));
        let mut state = self.state.lock();
        state.upstream.down_since = state.history.backlog.is_some().then(Instant::now);
        self.master.send_replace(master);
        drop(state);
        if is_change {
            self.queue_role_event(engine);
        }
    }

    fn queue_role_event(&self, engine: &mut Engine) {
        let status = self.get_status();
        engine.queue_event(ServerEvent::RoleChanged(ReplicationState {
            is_master: engine.role() == Role::Master,
            master: status.master,
            current: (status.id, engine.db().stream().offset()),
            previous: status.previous,
        }));
    }

    pub(super) fn become_master(&self, engine: &mut Engine) {
        self.disconnect_from_master(engine);
        let id = engine.generate_id();
        self.branch_stream(engine, id.clone());
        let mut state = self.state.lock();
        if state.upstream.halt_reason.take().is_some() {
            // The data may match no offset of the old stream, so no replica may resume from it.
            let end_offset = state.end_offset().max(engine.db().stream().offset());
            state.history = History::new(id, Some(end_offset));
            state.upstream.unapplied_from = None;
            engine.db_mut().restart_stream_at(end_offset);
            self.aof.invalidate();
        }
        if self.aof.is_enabled() {
            self.ensure_backlog(&mut state, engine);
        }
        let stream_mode =
            if state.history.backlog.is_some() { StreamMode::Recording } else { StreamMode::Off };
        engine.db_mut().stream_mut().set_mode(stream_mode);
        drop(state);
        engine.db_mut().stream_mut().reset_selected_db();
        let is_change = engine.role() != Role::Master;
        engine.set_role(Role::Master);
        engine.update_settings(|settings| settings.replicaof = None);
        if is_change {
            self.queue_role_event(engine);
        }
    }
}
