//! `DATASET REPLACE`: replaces a master's data with a snapshot that the client sends.
//!
//! The snapshot is loaded beside the old data while writes are paused, and the two are swapped at once. The stream
//! then continues under a new id that no replica can resume, so each takes a full sync. To the failover protocol
//! that is one more write: it is committed once the AOF and the members have it, and a failover before that leaves
//! the old data.
//!
//! | The server sends | The client then sends |
//! |---|---|
//! | `+READY` | `$length`, and the snapshot |
//! | `+LOADED` | `COMMIT` |
//! | `+REPLACED directory`, where the directory holds the old data | |
//!
//! Either side sends newlines while the other waits. Any reply may be an error instead.

use std::future::poll_fn;
use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use kvd_engine::{AdmissionMode, ClientKind, Engine, Error, LoadingSource, Result, Role, err};
use kvd_net::Socket;
use kvd_resp::Args;
use kvd_runtime::DetachedConnection;
use kvd_slots::SlotSet;
use kvd_storage::memory::used_bytes;
use kvd_storage::rdb::{LoadOptions, LoadedRdb, RdbError};
use tokio::io::{AsyncReadExt, AsyncWriteExt, ReadHalf, WriteHalf};
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use crate::Server;
use crate::replication::Position;
use crate::snapshot::{self, Headroom, InstallError, OldDataPolicy, ReceiveError};

const KEEPALIVE_INTERVAL: Duration = Duration::from_secs(1);
const COMMIT_REQUEST: &[u8] = b"COMMIT";

#[derive(Debug, thiserror::Error)]
enum ReplaceError {
    #[error("this server does not serve as the same master any more")]
    RoleChanged,
    #[error("this shard's slots are moving, or are not {0}")]
    SlotsChanged(SlotSet),
    #[error("cannot load the snapshot: {0}")]
    Read(Box<RdbError>),
    #[error(
        "the snapshot does not fit beside the current data within {0}. Take a backup, run FLUSHALL, and restore again"
    )]
    NoHeadroom(Headroom),
    #[error("the snapshot's data takes {needed_bytes} bytes, and maxmemory is {maxmemory}")]
    AboveMaxmemory { needed_bytes: u64, maxmemory: u64 },
    #[error("cannot preserve the current data: {0}")]
    Preserve(io::Error),
    #[error("the client did not send COMMIT")]
    NotCommitted,
    #[error("this server stopped being the master before the members had the new data")]
    Unconfirmed,
    #[error(transparent)]
    Install(#[from] InstallError),
    #[error(transparent)]
    Receive(ReceiveError),
    #[error(transparent)]
    Io(#[from] io::Error),
}

impl From<ReceiveError> for ReplaceError {
    fn from(error: ReceiveError) -> Self {
        match error {
            ReceiveError::Read(cause) => Self::Read(cause),
            ReceiveError::NoHeadroom(headroom) => Self::NoHeadroom(headroom),
            error => Self::Receive(error),
        }
    }
}

struct Replacement {
    server: Arc<Server>,
    stream_id: String,
    /// The slots that the client expects a shard to own.
    slots: Option<SlotSet>,
    is_holding_writes: bool,
    /// The new data, until it has replaced the old.
    loaded: Option<LoadedRdb>,
    /// The copy of the old data, until the new data has replaced that.
    unused_copy: Option<PathBuf>,
}

pub fn replace(server: &Arc<Server>, engine: &mut Engine, args: Args) -> Result {
    let slots = match (args.len(), server.cluster.is_some()) {
        (2, false) => None,
        (3, true) => Some(String::from_utf8_lossy(&args[2]).parse().map_err(|cause| err!("{cause}"))?),
        (2, true) => return Err(err!("this server is in cluster mode. Use kvd cluster restore")),
        _ => return Err(Error::SYNTAX),
    };
    if !engine.can_block() {
        return Err(err!("this connection cannot become a restore's link"));
    } else if engine.role() != Role::Master || engine.admission().mode() != AdmissionMode::Open {
        return Err(Error::new("TRYAGAIN This server does not serve as a master now"));
    }
    let stream_id = server.start_recording(engine);
    let replacement = Replacement {
        server: server.clone(),
        stream_id,
        slots,
        is_holding_writes: true,
        loaded: None,
        unused_copy: None,
    };
    replacement.check_target(engine).map_err(to_reply_error)?;
    if server.dataset.is_replacing.swap(true, Relaxed) {
        return Err(err!("another restore is in progress"));
    }
    // The copy of the old data must have every write, and the second data set must not cause evictions.
    engine.set_write_hold(true);
    let address = engine.client().peer.address.clone();
    tracing::warn!("pausing writes, as client {address} is restoring a snapshot with DATASET REPLACE");
    engine.sessions().set_client_kind(ClientKind::Control);
    // The task releases the hold even if the connection closes before it is passed on.
    let (connection_sender, connection) = tokio::sync::oneshot::channel();
    let task = tokio::spawn(async move { replacement.run(connection.await.ok()).await });
    server.daemon.detach_connection(engine, move |connection| {
        let _ = connection_sender.send(connection);
        Box::pin(async { drop(task.await) })
    });
    Ok(())
}

/// `TRYAGAIN` tells the client that another master, or another slot layout, may accept the snapshot.
fn to_reply_error(error: ReplaceError) -> Error {
    let is_transient = matches!(
        error,
        ReplaceError::RoleChanged | ReplaceError::SlotsChanged(_) | ReplaceError::Unconfirmed
    );
    let text = error.to_string().replace(char::is_control, " ");
    Error::from_string(format!("{} {text}", if is_transient { "TRYAGAIN" } else { "ERR" }))
}

/// Sends a newline every second until `step` completes.
async fn run_with_keepalives<T>(
    writer: &mut WriteHalf<Socket>,
    step: impl Future<Output = std::result::Result<T, ReplaceError>>,
) -> std::result::Result<T, ReplaceError> {
    let send_keepalives = async {
        loop {
            tokio::time::sleep(KEEPALIVE_INTERVAL).await;
            writer.write_all(b"\n").await?;
        }
    };
    tokio::select! {
        result = step => result,
        result = send_keepalives => result,
    }
}

impl Replacement {
    async fn run(mut self, connection: Option<DetachedConnection>) {
        let Some(DetachedConnection { socket, mailbox, .. }) = connection else {
            return self.clean_up().await;
        };
        let (mut reader, mut writer) = tokio::io::split(socket);
        let result = tokio::select! {
            result = self.replace_data(&mut reader, &mut writer) => result,
            () = poll_fn(|context| mailbox.poll_closed(context)) => Err(io::Error::other("the client was killed").into()),
        };
        let io_timeout = self.server.replication.get_timeout();
        self.clean_up().await;
        let reply = match result {
            Ok(copy) => {
                let path = copy.unwrap_or_default().display().to_string();
                format!("+REPLACED {}\r\n", path.replace(char::is_control, " "))
            }
            Err(cause) => {
                tracing::warn!("the restore has failed: {cause}");
                format!("-{}\r\n", to_reply_error(cause).text())
            }
        };
        // Closing with unread input would reset the connection, and could discard the reply.
        let send_reply = async {
            writer.write_all(reply.as_bytes()).await?;
            writer.shutdown().await?;
            tokio::io::copy(&mut reader, &mut tokio::io::sink()).await
        };
        let _ = timeout(io_timeout, send_reply).await;
    }

    async fn clean_up(mut self) {
        let server = self.server.clone();
        // Until the unused data is freed, releasing the writes could cause evictions.
        if let Some(loaded) = self.loaded.take() {
            let _ = spawn_blocking(|| {
                drop(loaded);
                kvd_storage::memory::flush_thread_state();
            })
            .await;
        }
        if self.is_holding_writes {
            server.snapshots.wait_for_received_load().await;
        }
        if let Some(path) = self.unused_copy.take() {
            let _ = spawn_blocking(|| std::fs::remove_dir_all(path)).await;
        }
        let mut engine = server.daemon.engine.lock().await;
        self.release_writes(&mut engine);
        server.dataset.is_replacing.store(false, Relaxed);
    }

    fn release_writes(&mut self, engine: &mut Engine) {
        if std::mem::take(&mut self.is_holding_writes) {
            engine.set_write_hold(false);
        }
    }

    fn check_target(&self, engine: &Engine) -> std::result::Result<(), ReplaceError> {
        let server = &self.server;
        if !server.is_recording(engine, &self.stream_id) || engine.admission().mode() != AdmissionMode::Open {
            return Err(ReplaceError::RoleChanged);
        }
        match &self.slots {
            Some(slots) if !server.owns_exactly(slots) => Err(ReplaceError::SlotsChanged(slots.clone())),
            _ => Ok(()),
        }
    }

    /// Returns the directory with the old data, unless there was none.
    async fn replace_data(
        &mut self,
        reader: &mut ReadHalf<Socket>,
        writer: &mut WriteHalf<Socket>,
    ) -> std::result::Result<Option<PathBuf>, ReplaceError> {
        let server = &self.server.clone();
        let io_timeout = server.replication.get_timeout();
        writer.write_all(b"+READY\r\n").await?;
        let mut input = Vec::new();
        let prepare = async {
            let (options, maxmemory) = {
                let engine = server.daemon.engine.lock().await;
                // The snapshot becomes the AOF's base, so the stream must have a deletion for each expired key.
                (
                    LoadOptions { drop_expired_at: None, ..engine.build_load_options() },
                    engine.settings().maxmemory,
                )
            };
            let old_used_bytes = used_bytes();
            let rewrite = server.prepare_aof_for_full_sync().await;
            let policy = OldDataPolicy::Keep;
            let (loaded, copy) =
                snapshot::receive_snapshot(server, reader, &mut input, options, io_timeout, rewrite, policy)
                    .await?;
            self.loaded = Some(loaded);
            let needed_bytes = used_bytes().saturating_sub(old_used_bytes) as u64;
            if maxmemory > 0 && needed_bytes > maxmemory {
                return Err(ReplaceError::AboveMaxmemory { needed_bytes, maxmemory });
            }
            let rewrite = server.sync_full_sync_base(copy).await;
            self.check_target(&*server.daemon.engine.lock().await)?;
            self.unused_copy = server.copy_current_data().await.map_err(ReplaceError::Preserve)?;
            Ok(rewrite)
        };
        let rewrite = run_with_keepalives(writer, prepare).await?;
        writer.write_all(b"+LOADED\r\n").await?;
        wait_for_commit_request(reader, input, io_timeout).await?;

        let mut engine = server.daemon.engine.lock().await;
        self.check_target(&engine)?;
        let loaded = self.loaded.take().expect("the snapshot was loaded above");
        let key_count = loaded.keyspace.key_count();
        snapshot::install_snapshot(server, &mut engine, loaded, LoadingSource::Master)?;
        let copy = self.unused_copy.take().inspect(|path| server.preserved.record_copy(path.clone()));
        engine.db_mut().add_to_change_count(key_count as u64 + 1);
        engine.flush_effects();
        let position = Position { id: engine.generate_id(), offset: engine.db().stream().offset(), db: 0 };
        server.replication.adopt_stream(&mut engine, position);
        server.commit_full_sync_to_aof(&mut engine, rewrite);
        // This takes the offset beyond that of every server with the old data.
        engine.db_mut().mark_inherited_data_uncommitted();
        let commit_offset = engine.db().stream().offset();
        let generation = server.daemon.barrier.generation();
        self.release_writes(&mut engine);
        engine.flush_effects();
        server.sample_engine(&engine);
        drop(engine);
        match &copy {
            Some(path) => {
                tracing::warn!("restored {key_count} keys; the old data is kept in {}", path.display())
            }
            None => tracing::warn!("restored {key_count} keys"),
        }
        let wait_for_members = async {
            let is_committed = server.daemon.barrier.wait_for_commit(commit_offset, generation).await;
            if is_committed { Ok(copy) } else { Err(ReplaceError::Unconfirmed) }
        };
        run_with_keepalives(writer, wait_for_members).await
    }
}

/// `input` has been read already.
async fn wait_for_commit_request(
    reader: &mut ReadHalf<Socket>,
    mut input: Vec<u8>,
    io_timeout: Duration,
) -> std::result::Result<(), ReplaceError> {
    loop {
        input.retain(|byte| !byte.is_ascii_whitespace());
        if input == COMMIT_REQUEST {
            return Ok(());
        } else if !COMMIT_REQUEST.starts_with(&input)
            || !matches!(timeout(io_timeout, reader.read_buf(&mut input)).await, Ok(Ok(1..)))
        {
            return Err(ReplaceError::NotCommitted);
        }
    }
}
