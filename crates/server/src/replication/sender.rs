//! The master's end of a link: sends a snapshot if need be, then the stream, and takes acknowledgements.

use std::future::poll_fn;
use std::io::{self, IoSlice};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use bytes::{Buf, Bytes};
use kvd_engine::Pipeline;
use kvd_engine::ServerEvent;
use kvd_resp::{Limits, parse_u64};
use kvd_runtime::DetachedConnection;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::sync::{Notify, mpsc};

use super::rewind::RewindJob;
use super::stream_source::{AofCursor, StreamSource};
use super::{Replica, ReplicaFormat, ReplicaLink, ReplicaMode, ReplicaPhase};
use crate::Server;
use crate::snapshot::{SnapshotContents, TransferRequest};

const MAX_CHUNKS_PER_WRITE: usize = 64;
/// A replica sends only short acknowledgements.
const MAX_INPUT_BYTES: usize = 1024 * 1024;

pub struct FullSync {
    pub contents: SnapshotContents,
    pub format: ReplicaFormat,
    /// A client that sends SYNC never acknowledges.
    pub is_psync: bool,
    pub supports_eof_marker: bool,
    pub has_stream: bool,
}

pub enum SyncMode {
    /// With the replication id.
    Partial(String),
    /// With the replication id.
    Rewind(String, Box<RewindJob>),
    Full(FullSync),
}

/// Sends the stream to one replica. While it exists, the replica is registered and the backlog keeps its
/// unsent bytes.
pub struct ReplicaSender {
    pub server: Arc<Server>,
    pub link: ReplicaLink,
    pub wakeup: Arc<Notify>,
    pub is_online: AtomicBool,
}

fn create_dropped_error() -> io::Error {
    io::Error::other("this server dropped the replica")
}

impl Drop for ReplicaSender {
    fn drop(&mut self) {
        let mut state = self.server.replication.state.lock();
        state.replicas.remove(&self.link.client_number);
        self.server.replication.update_flow_control(&mut state);
        drop(state);
        self.server.replication.replica_progress.notify_waiters();
        self.server.drift.remove_profile(&self.link);
        self.server.replication.hooks().handle_replica_disconnect(&self.link);
        if *self.is_online.get_mut() {
            kvd_modules::post_event(ServerEvent::ReplicaChanged { is_online: false });
        }
    }
}

impl ReplicaSender {
    fn report_online(&self) {
        self.is_online.store(true, Relaxed);
        self.server.replication.hooks().handle_replica_online(&self.link);
        kvd_modules::post_event(ServerEvent::ReplicaChanged { is_online: true });
    }

    pub async fn run(
        self,
        DetachedConnection { socket, pipeline, mailbox }: DetachedConnection,
        sync_mode: SyncMode,
    ) {
        let replica_address = format!("{}:{}", self.link.host, self.link.port);
        let sends_acks = !matches!(sync_mode, SyncMode::Full(FullSync { is_psync: false, .. }));
        let (reader, writer) = tokio::io::split(socket);
        let first_acknowledgement = Notify::new();
        let result = tokio::select! {
            result = self.send_sync(writer, sync_mode, &first_acknowledgement) => result,
            result = self.receive_acks(reader, pipeline, &first_acknowledgement) => result,
            result = self.watch_timeout(sends_acks) => result,
            () = poll_fn(|context| mailbox.poll_closed(context)) => Err(io::Error::other("this server closed the connection")),
        };
        if let Err(cause) = result {
            tracing::info!("the link to replica {replica_address} has ended: {cause}");
        }
    }

    pub(super) fn with_replica<R>(&self, operation: impl FnOnce(&mut Replica) -> R) -> io::Result<R> {
        let mut state = self.server.replication.state.lock();
        state.replicas.get_mut(&self.link.client_number).map(operation).ok_or_else(create_dropped_error)
    }

    /// Returns when the replica is dropped or exceeds `repl-timeout`, even while a write to it is blocked.
    async fn watch_timeout(&self, sends_acks: bool) -> io::Result<()> {
        loop {
            tokio::time::sleep(Duration::from_millis(250)).await;
            let (phase, idle_time) =
                self.with_replica(|replica| (replica.phase, replica.last_received_at.elapsed()))?;
            let expects_keepalives =
                phase == ReplicaPhase::Syncing || (phase == ReplicaPhase::Online && sends_acks);
            let timeout = self.server.replication.get_timeout();
            if expects_keepalives && idle_time > timeout {
                let activity = if phase == ReplicaPhase::Syncing {
                    "made no progress in its full sync or rewind"
                } else {
                    "sent nothing"
                };
                return Err(io::Error::other(format!(
                    "the replica {activity} for {} s (repl-timeout is {} s)",
                    idle_time.as_secs(),
                    timeout.as_secs()
                )));
            }
        }
    }

    async fn send_sync(
        &self,
        mut socket: impl AsyncWrite + Unpin,
        sync_mode: SyncMode,
        first_acknowledgement: &Notify,
    ) -> io::Result<()> {
        match sync_mode {
            SyncMode::Partial(id) => {
                self.report_online();
                socket.write_all(format!("+CONTINUE {id}\r\n").as_bytes()).await?;
            }
            SyncMode::Rewind(id, job) => {
                self.send_rewind(&mut socket, id, *job).await?;
                self.with_replica(|replica| replica.phase = ReplicaPhase::Online)?;
                self.report_online();
            }
            SyncMode::Full(sync) => {
                self.send_snapshot(&mut socket, &sync).await?;
                if !sync.has_stream {
                    return Ok(());
                }
                self.with_replica(|replica| replica.phase = ReplicaPhase::Online)?;
                self.report_online();
                // A replica detects the EOF marker only at the end of its input, so the stream waits for its
                // first acknowledgement.
                if sync.supports_eof_marker {
                    first_acknowledgement.notified().await;
                }
            }
        }
        self.send_stream(socket).await
    }

    async fn send_snapshot(&self, socket: &mut (impl AsyncWrite + Unpin), sync: &FullSync) -> io::Result<()> {
        let (chunk_sender, mut queue) = mpsc::channel(8);
        let client_number = self.link.client_number;
        let contents = sync.contents;
        let transfer = TransferRequest {
            client_number,
            address: format!("{}:{}", self.link.host, self.link.port),
            format: sync.format,
            contents,
            announces_position: sync.is_psync,
            supports_eof_marker: sync.supports_eof_marker,
            chunk_sender,
        };
        self.server.snapshots.queue_transfer(transfer);
        let mut has_started = false;
        loop {
            match tokio::time::timeout(Duration::from_secs(1), queue.recv()).await {
                Ok(Some(chunk)) if chunk.is_empty() => return Ok(()),
                Ok(Some(chunk)) => {
                    has_started = true;
                    socket.write_all(&chunk).await?;
                }
                Ok(None) => return Err(io::Error::other("the snapshot for its full sync failed")),
                Err(_) if has_started => {}
                Err(_) => socket.write_all(b"\n").await?,
            }
            self.with_replica(|replica| replica.last_received_at = Instant::now())?;
        }
    }

    async fn send_stream(&self, mut socket: impl AsyncWrite + Unpin) -> io::Result<()> {
        let mut chunks = Vec::new();
        let mut written_len = 0;
        let mut aof_cursor = None;
        loop {
            let sent_offset = self.advance(written_len, &mut chunks, &mut aof_cursor)?;
            if let Some(aof_cursor) = aof_cursor.as_mut().filter(|_| chunks.is_empty()) {
                chunks.push(aof_cursor.read(&self.server.replication.aof, sent_offset).await?);
            }
            written_len = match &chunks[..] {
                [] => {
                    self.wakeup.notified().await;
                    0
                }
                [chunk] => socket.write(chunk).await?,
                _ => {
                    socket
                        .write_vectored(&Vec::from_iter(chunks.iter().map(|chunk| IoSlice::new(chunk))))
                        .await?
                }
            };
        }
    }

    /// Counts `written_len` bytes as sent, and returns the offset of the next byte. Unless the next bytes
    /// must come from `aof_cursor`, it puts them into `chunks`.
    pub(super) fn advance(
        &self,
        written_len: usize,
        chunks: &mut Vec<Bytes>,
        aof_cursor: &mut Option<AofCursor>,
    ) -> io::Result<u64> {
        let state = &mut *self.server.replication.state.lock();

        let lag_threshold = state.get_lag_threshold();
        let replica = state.replicas.get_mut(&self.link.client_number).ok_or_else(create_dropped_error)?;
        let (sent_offset, backlog) = replica
            .sent_offset
            .as_mut()
            .zip(state.history.backlog.as_mut())
            .ok_or_else(create_dropped_error)?;
        *sent_offset += written_len as u64;
        let sent_offset = *sent_offset;
        match &mut replica.source {
            StreamSource::Aof(_)
                if sent_offset >= backlog.start() && backlog.end() - sent_offset <= lag_threshold =>
            {
                replica.source = StreamSource::Backlog;
                *aof_cursor = None;
            }
            StreamSource::Aof(new_cursor @ Some(_)) => {
                *aof_cursor = new_cursor.take();
                chunks.clear();
            }
            // The remainder of the last read.
            StreamSource::Aof(None) => chunks.retain_mut(|chunk| {
                chunk.advance(written_len);
                !chunk.is_empty()
            }),
            StreamSource::Backlog => {}
        }
        if aof_cursor.is_none() {
            chunks.clear();
            chunks.extend(
                backlog.read(sent_offset).ok_or_else(create_dropped_error)?.take(MAX_CHUNKS_PER_WRITE),
            );
        }
        if written_len > 0 {
            replica.flow_control.last_progress_at = Instant::now();
            self.server.replication.update_flow_control(state);
        }
        Ok(sent_offset)
    }

    async fn receive_acks(
        &self,
        mut socket: impl AsyncRead + Unpin,
        pipeline: Pipeline,
        first_acknowledgement: &Notify,
    ) -> io::Result<()> {
        let mut batch = pipeline.batch;
        loop {
            batch.parse(Limits::NONE).map_err(io::Error::other)?;
            if batch.is_empty() {
                if socket.read_buf(batch.get_input()).await? == 0 {
                    return Err(io::Error::other("the replica closed the connection"));
                }
                if batch.buffered_bytes() > MAX_INPUT_BYTES {
                    return Err(io::Error::other(format!(
                        "the replica sent a request of more than {MAX_INPUT_BYTES} bytes"
                    )));
                }
                self.with_replica(|replica| replica.last_received_at = Instant::now())?;
                continue;
            }
            let request = batch.get(0);
            self.server.drift.receive_profile(&self.link, request);
            let find_number = |option: &[u8]| {
                request
                    .skip(1)
                    .iter_pairs()
                    .find(|pair| pair.0.eq_ignore_ascii_case(option))
                    .and_then(|pair| parse_u64(pair.1))
            };
            if let Some(offset) = find_number(b"ack") {
                let mode = ReplicaMode::from_request(request);
                self.with_replica(|replica| {
                    replica.mode = mode;
                    replica.acknowledged_offset = Some(offset);
                    replica.synced_offset = find_number(b"fack");
                    // This expires by time only, since a full socket buffer takes a while to drain.
                    replica.flow_control.throttle_reported_at = find_number(b"paced")
                        .map(|_| replica.last_received_at)
                        .or(replica.flow_control.throttle_reported_at);
                })?;
                // A promotion of a delayed replica may omit what it has acknowledged, so that commits nothing.
                if mode != ReplicaMode::Delayed {
                    self.server.replication.hooks().handle_replica_ack(&self.link, offset);
                }
                first_acknowledgement.notify_one();
                self.server.replication.replica_progress.notify_waiters();
            }
            batch.consume(1);
        }
    }
}
