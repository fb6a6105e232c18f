//! The master's side of a rewind: it builds the patch from its stream and its current values.

use std::io;
use std::time::Instant;

use bytes::{Buf, Bytes};
use kvd_engine::{Engine, Error, FetchedValue, PatchBuilder, Result, RewindError, TailScanner};
use kvd_resp::{Args, encode_request};
use tokio::io::{AsyncWrite, AsyncWriteExt};
use tokio::task::spawn_blocking;

use super::{MAX_PATCH_BYTES, PSYNC_OPTION};
use crate::replication::sender::ReplicaSender;
use crate::replication::stream_source::AofCursor;
use crate::replication::{CatchUpLimit, Position, Replication};

/// How many keys are fetched under one hold of the engine lock, unless writes make keys dirty faster.
const FETCH_BATCH_KEYS: usize = 4096;
/// The patch is sent in frames of about this size.
const FRAME_BYTES: usize = 1024 * 1024;

/// Replies with the current replication id, and then each branch point.
pub fn reply_with_branch_points(replication: &Replication, engine: &mut Engine) {
    let history = &replication.state.lock().history;
    engine.client_mut().handshake.reported_replication_id = Some(history.id.clone());
    let offset = engine.db().stream().offset();
    let reply = engine.reply();
    reply.begin_array(2 + history.branch_points.len());
    reply.write_bulk(&history.id);
    history.branch_points.iter().for_each(|point| reply.write_bulk_array(point.to_fields()));
    reply.write_int(offset as i64);
}

/// A replica's request for a rewind.
pub struct RewindJob {
    /// The last point that both histories have.
    pub start: Position,
    summary: Vec<u8>,
    scanner: TailScanner,
}

impl RewindJob {
    /// Parses the arguments of PSYNC after the offset. Returns `None` if they request no rewind.
    pub fn parse(engine: &Engine, options: Args) -> Result<Option<Self>> {
        if !options.get(0).is_some_and(|option| option.eq_ignore_ascii_case(PSYNC_OPTION.as_bytes())) {
            return Ok(None);
        }
        let [_, id, offset, db, summary] = Vec::from_iter(options.iter())[..] else {
            return Err(Error::SYNTAX);
        };
        let start = Position::from_fields([id, offset, db], engine.settings().get_database_count())
            .ok_or(Error::SYNTAX)?;
        Ok(Some(Self { start, summary: summary.into(), scanner: TailScanner::new(engine, 0) }))
    }
}

/// Why a patch was not completed.
#[derive(Debug, thiserror::Error)]
enum PatchError {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error(transparent)]
    Stream(#[from] RewindError),
    #[error("the patch would be larger than {} MiB", MAX_PATCH_BYTES >> 20)]
    TooLarge,
}

type PatchResult<T> = std::result::Result<T, PatchError>;

/// A patch that is being sent.
struct PatchTransfer<'a, W> {
    sender: &'a ReplicaSender,
    socket: &'a mut W,
    chunks: Vec<Bytes>,
    aof_cursor: Option<AofCursor>,
    /// The end of the stream that the patch covers.
    offset: u64,
    sent_bytes: u64,
    /// How much of the stream is scanned under the engine lock.
    scan_limit: CatchUpLimit,
}

/// Runs `operation` outside the threads that serve clients.
async fn run_blocking<T: Send + 'static>(operation: impl FnOnce() -> T + Send + 'static) -> io::Result<T> {
    Ok(spawn_blocking(operation).await?)
}

impl<W: AsyncWrite + Unpin> PatchTransfer<'_, W> {
    /// Releases the stream in `chunks`, and replaces it by the next part of the backlog, if that has it.
    fn advance_stream(&mut self) -> io::Result<()> {
        let len = self.chunks.iter().map(Bytes::len).sum();
        self.offset = self.sender.advance(len, &mut self.chunks, &mut self.aof_cursor)?;
        Ok(())
    }

    async fn send_output(&mut self, builder: &mut PatchBuilder) -> PatchResult<()> {
        let commands = builder.take_output();
        self.sent_bytes += commands.len() as u64;
        if self.sent_bytes > MAX_PATCH_BYTES {
            return Err(PatchError::TooLarge);
        }
        let header = format!("${}\r\n", commands.len());
        self.socket.write_all_buf(&mut header.as_bytes().chain(&commands[..]).chain(&b"\r\n"[..])).await?;
        Ok(self.sender.with_replica(|replica| replica.last_received_at = Instant::now())?)
    }

    /// Sends the next part of the stream, without the engine lock.
    async fn send_stream(&mut self, mut builder: PatchBuilder) -> PatchResult<PatchBuilder> {
        let server = &self.sender.server;
        self.scan_limit.update(server.daemon.barrier.stream_end().saturating_sub(self.offset));
        // A chunk of the backlog can be as short as one command.
        let mut chunks = Vec::new();
        let frame_end = self.offset + FRAME_BYTES as u64;
        loop {
            if let Some(aof_cursor) = &mut self.aof_cursor {
                self.chunks.push(aof_cursor.read(&server.replication.aof, self.offset).await?);
            }
            chunks.extend_from_slice(&self.chunks);
            self.advance_stream()?;
            if self.offset >= frame_end || self.chunks.is_empty() && self.aof_cursor.is_none() {
                break;
            }
        }
        let add_chunks =
            move || chunks.iter().try_for_each(|chunk| builder.add_stream(chunk)).map(|()| builder);
        let mut builder = run_blocking(add_chunks).await??;
        self.send_output(&mut builder).await?;
        Ok(builder)
    }

    /// Adds the rest of the stream and fetches values at its end. Returns `None` if too much of it remains.
    async fn fetch_values(
        &mut self,
        builder: &mut PatchBuilder,
        max_key_count: usize,
    ) -> PatchResult<Option<Vec<FetchedValue>>> {
        let is_near = |transfer: &Self, end_offset: u64| {
            transfer.aof_cursor.is_none()
                && end_offset.saturating_sub(transfer.offset) <= transfer.scan_limit.max_bytes
        };
        let server = &self.sender.server;
        if !is_near(self, server.daemon.barrier.stream_end()) {
            return Ok(None);
        }
        let engine = server.daemon.engine.lock().await;
        let end_offset = engine.db().stream().offset();
        while is_near(self, end_offset) {
            self.chunks.iter().try_for_each(|chunk| builder.add_stream(chunk))?;
            // This fails if the server has changed its role.
            self.advance_stream()?;
            if self.offset == end_offset {
                return Ok(Some(builder.fetch_values(&engine, max_key_count)));
            }
        }
        Ok(None)
    }

    async fn send_values(
        &mut self,
        mut builder: PatchBuilder,
        values: Vec<FetchedValue>,
    ) -> PatchResult<PatchBuilder> {
        if self.sent_bytes + values.iter().map(|value| value.size_bytes as u64).sum::<u64>() > MAX_PATCH_BYTES
        {
            return Err(PatchError::TooLarge);
        }
        let mut values = values.into_iter();
        loop {
            (builder, values) = run_blocking(move || {
                while builder.get_output_len() < FRAME_BYTES
                    && let Some(value) = values.next()
                {
                    builder.add_value(value);
                }
                kvd_storage::memory::flush_thread_state();
                (builder, values)
            })
            .await?;
            self.send_output(&mut builder).await?;
            if values.as_slice().is_empty() {
                return Ok(builder);
            }
        }
    }

    /// Returns the database that the stream has selected at the patch's end.
    async fn send_patch(
        &mut self,
        RewindJob { start, summary, mut scanner }: RewindJob,
    ) -> PatchResult<usize> {
        let scan_summary = move || scanner.scan(&summary).map(|()| scanner.into_patch_builder(start.db));
        let mut builder = run_blocking(scan_summary).await??;
        let mut max_key_count = FETCH_BATCH_KEYS;
        let mut last_dirty_count = usize::MAX;
        self.advance_stream()?;
        loop {
            let Some(values) = self.fetch_values(&mut builder, max_key_count).await? else {
                builder = self.send_stream(builder).await?;
                continue;
            };
            builder = self.send_values(builder, values).await?;
            match builder.count_dirty_keys() {
                0 => return Ok(builder.get_selected_db()),
                dirty_count if dirty_count >= last_dirty_count => max_key_count *= 2,
                dirty_count => last_dirty_count = dirty_count,
            }
        }
    }
}

impl ReplicaSender {
    /// Sends a patch, and the position in the stream `id` at which it ends. The stream continues from there.
    pub(in crate::replication) async fn send_rewind(
        &self,
        socket: &mut (impl AsyncWrite + Unpin),
        id: String,
        job: RewindJob,
    ) -> io::Result<()> {
        socket.write_all(b"+REWIND\r\n").await?;
        let offset = job.start.offset;
        let mut transfer = PatchTransfer {
            sender: self,
            socket,
            chunks: Vec::new(),
            aof_cursor: None,
            offset,
            sent_bytes: 0,
            scan_limit: CatchUpLimit::INITIAL,
        };
        match transfer.send_patch(job).await {
            Ok(db) => {
                let mut trailer = Vec::new();
                encode_request(&mut trailer, Position { id, offset: transfer.offset, db }.to_fields());
                // The stream continues with the cursor, if flow control has just created one.
                let aof_cursor = transfer.aof_cursor.take();
                self.with_replica(|replica| replica.source.restore_cursor(aof_cursor))?;
                socket.write_all(&trailer).await
            }
            Err(PatchError::Io(error)) => Err(error),
            Err(error) => {
                let reason = error.to_string().replace(char::is_control, " ");
                socket.write_all(format!("-ERR {reason}\r\n").as_bytes()).await?;
                Err(io::Error::other(format!("its rewind failed: {reason}")))
            }
        }
    }
}
