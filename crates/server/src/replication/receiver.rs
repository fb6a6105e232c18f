//! The replica's end of a link: connects, syncs, starts a [`StreamReceiver`], and reconnects after a failure.
//!
//! It has a thread of its own, and once the link is up it never waits long for the engine.

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use kvd_config::{Endpoint, Settings};
use kvd_engine::{ClientId, ClientKind, Role, ServerEvent};
use kvd_net::{Client, Socket};
use kvd_runtime::EngineGuard;
use kvd_storage::rdb::LoadOptions;
use tokio::sync::watch;

use super::LinkState;
use super::error::LinkError;
use super::full_sync::FullSyncSource;
use super::handshake::{self, Handshake, MAX_REWIND_ATTEMPTS, PsyncReply};
use super::rewind::{self, RewindRequest};
use super::stream_receiver::{Destination, StreamReceiver, check_master_unchanged};
use crate::Server;

/// A replica may be pointed at its new master just before that is promoted, so the first retries are fast.
const MIN_RETRY_DELAY: Duration = Duration::from_millis(20);
/// Short enough for a new group to be protected within a second of its master starting.
const MAX_RETRY_DELAY: Duration = Duration::from_millis(250);

pub async fn run_replica_link(server: Arc<Server>) {
    let replication = &server.replication;
    let mut master_watch = replication.master.subscribe();
    let mut delay = MIN_RETRY_DELAY;
    let mut last_error = String::new();
    loop {
        let Some(master) = master_watch.borrow_and_update().clone() else {
            let _ = master_watch.changed().await;
            continue;
        };
        let mut attempt = LinkAttempt {
            server: &server,
            master: &master,
            master_watch: master_watch.clone(),
            client: None,
        };
        let failure = tokio::select! {
            biased;
            _ = master_watch.changed() => None,
            Err(cause) = attempt.replicate() => Some(cause),
        };
        let was_connected = attempt.client.is_some();
        let has_halted = attempt.finish(failure.as_ref()).await;
        if server.is_data_dropped() {
            // A delayed full sync may be using the memory.
            let _guard = replication.delay.cursor_lock.lock().await;
            server.reload_dropped_data().await;
        }
        if was_connected || failure.is_none() {
            delay = MIN_RETRY_DELAY;
            last_error = String::new();
        }
        let Some(cause) = failure.map(|cause| cause.to_string()) else { continue };
        if has_halted && !replication.state.lock().upstream.reconnects_after_halt {
            let _ = master_watch.changed().await;
            continue;
        }
        if cause != last_error {
            tracing::warn!("no link to master {master}: {cause}");
        }
        last_error = cause;
        delay = tokio::select! {
            _ = master_watch.changed() => MIN_RETRY_DELAY,
            () = replication.retry_signal.notified() => MIN_RETRY_DELAY,
            () = tokio::time::sleep(delay) => MAX_RETRY_DELAY.min(delay * 2),
        };
    }
}

struct LinkAttempt<'a> {
    server: &'a Arc<Server>,
    master: &'a Endpoint,
    master_watch: watch::Receiver<Option<Endpoint>>,
    /// Set once the link is up.
    client: Option<ClientId>,
}

impl<'a> LinkAttempt<'a> {
    fn check_master_unchanged(&self) -> Result<(), LinkError> {
        check_master_unchanged(&self.master_watch)
    }

    /// Fails if REPLICAOF changed the master first.
    async fn lock_engine(&self) -> Result<EngineGuard<'a>, LinkError> {
        let engine = self.server.daemon.engine.lock().await;
        self.check_master_unchanged().map(|()| engine)
    }

    fn set_state(&self, state: LinkState) {
        let upstream = &mut self.server.replication.state.lock().upstream;
        upstream.state = state;
        upstream.last_received_at = Instant::now();
    }

    async fn replicate(&mut self) -> Result<!, LinkError> {
        let server = self.server;
        let replication = &self.server.replication;
        // Each attempt that is bound to fail would cost the master a snapshot.
        if server.preserved.has_failed() {
            server.preserve_data_if_needed().await?;
        }
        let is_delayed = server.prepare_delay_log().await?;
        let (settings, position, options, run_id) = {
            let engine = self.lock_engine().await?;
            self.set_state(LinkState::Connecting);
            (
                engine.settings().clone(),
                replication.get_position(&engine),
                engine.build_load_options(),
                engine.run_id().to_owned(),
            )
        };
        let position = if is_delayed { server.find_delayed_position(self.master).await? } else { position };
        let Handshake { client, psync_reply, master_release } =
            handshake::run_handshake(server, self.master, &settings, &run_id, position.as_ref()).await?;
        let (mut socket, mut input);
        let mut engine = match psync_reply {
            PsyncReply::Continue(id) if is_delayed => {
                (socket, input) = client.into_parts();
                let offset = replication.delay.continue_stream(id)?;
                tracing::info!(
                    "partial sync from master {}: the delay log resumes at offset {offset}",
                    self.master
                );
                self.lock_engine().await?
            }
            PsyncReply::Continue(id) => {
                (socket, input) = client.into_parts();
                let mut engine = self.lock_engine().await?;
                tracing::info!(
                    "partial sync from master {}: resuming at offset {}",
                    self.master,
                    engine.db().stream().offset()
                );
                id.filter(|id| position.is_some_and(|position| position.id != *id))
                    .into_iter()
                    .for_each(|id| replication.branch_stream(&mut engine, id));
                engine
            }
            PsyncReply::Rewind(request) => {
                let mut client = client.without_reply_limit();
                let engine = self.rewind(&mut client, &settings, &request).await?;
                (socket, input) = client.into_parts();
                engine
            }
            PsyncReply::FullResync { id, offset } => {
                (socket, input) = client.into_parts();
                if is_delayed && server.should_delay_full_sync().await? {
                    self.set_state(LinkState::Sync);
                    server.store_full_sync(&mut socket, &mut input, self.master, id, offset).await?;
                    self.lock_engine().await?
                } else {
                    let engine = self.receive_snapshot(&mut socket, &mut input, options, id, offset).await?;
                    if let Some(position) = replication.get_position(&engine).filter(|_| is_delayed) {
                        replication.delay.begin_log(&position)?;
                    }
                    engine
                }
            }
        };
        if !is_delayed && replication.delay.is_active() {
            return Err(LinkError::ClosedLocally);
        }
        socket.set_keepalive(settings.tcp_keepalive);
        let (id, _) = engine
            .sessions()
            .register_client(kvd_runtime::describe_peer(&socket)?, ClientKind::Master)
            .map_err(io::Error::other)?;
        self.client = Some(id);
        replication.applier.lock().client_id = Some(id);
        server.drift.begin_link(!replication.master_usage.is_watching());
        engine.set_master_release(master_release);
        replication.append_link_up_to_aof();
        engine.set_role(Role::Replica { is_link_up: true });
        engine.queue_event(ServerEvent::MasterLinkChanged { is_up: true });
        self.set_state(LinkState::Connected);
        replication.state.lock().upstream.rewind_attempt_count = 0;
        let mailbox = engine.get_client(id).mailbox.clone();
        drop(engine);
        let destination = if is_delayed { Destination::DelayLog } else { Destination::Engine };
        StreamReceiver { server, master_watch: &self.master_watch, destination }
            .run(socket, input, &mailbox)
            .await
    }

    async fn rewind(
        &self,
        client: &mut Client,
        settings: &Settings,
        request: &RewindRequest,
    ) -> Result<EngineGuard<'a>, LinkError> {
        let server = self.server;
        self.set_state(LinkState::Sync);
        let patch = rewind::receive_patch(server, client, settings).await.inspect_err(|error| {
            if matches!(error, LinkError::RewindRefused(_)) {
                server.replication.state.lock().upstream.rewind_attempt_count = MAX_REWIND_ATTEMPTS;
            }
        })?;
        // The patch can follow only files that are on disk. If they fail, a rewrite replaces them.
        let _ = server.aof.flush().await;
        server.preserve_data_if_needed().await?;
        let mut engine = self.lock_engine().await?;
        rewind::apply_patch(server, &mut engine, self.master, request, patch)?;
        Ok(engine)
    }

    async fn receive_snapshot(
        &self,
        socket: &mut Socket,
        input: &mut Vec<u8>,
        options: LoadOptions,
        id: String,
        offset: u64,
    ) -> Result<EngineGuard<'a>, LinkError> {
        self.set_state(LinkState::Sync);
        let source = FullSyncSource { reader: socket, input, id, offset };
        let (engine, key_count) =
            self.server.load_full_sync(source, options, |_| self.check_master_unchanged()).await?;
        tracing::info!(
            "full sync from master {} is complete: loaded {key_count} keys at offset {offset}",
            self.master
        );
        Ok(engine)
    }

    /// Returns whether replication has come to a halt in this attempt.
    async fn finish(self, failure: Option<&LinkError>) -> bool {
        let replication = &self.server.replication;
        let mut engine = self.server.daemon.engine.lock().await;
        let is_current = self.check_master_unchanged().is_ok();
        replication.handle_link_down(&mut engine);
        replication.applier.lock().client_id = None;
        self.client.into_iter().for_each(|id| engine.sessions().unregister_client(id));
        match failure {
            Some(cause) if is_current && cause.is_permanent() => {
                replication.halt(
                    &mut engine,
                    &format!("cannot replicate from {}: {cause}", self.master),
                    false,
                );
                true
            }
            _ => {
                is_current && self.client.is_some() && replication.state.lock().upstream.halt_reason.is_some()
            }
        }
    }
}
