//! `DATASET FOLLOW`: sends a master's committed writes to an archiver.
//!
//! The archiver is no replica. It is not listed, acknowledges nothing and never throttles a writer. It receives
//! only what every member has, so no failover drops what it has received.
//!
//! The first reply lists each later replication id, after the offset at which it begins. Every further reply is a
//! frame: the time in Unix microseconds, 1 if the writes may be much older than that, and complete units of the
//! stream. A frame without units is a keepalive.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bytes::Bytes;
use kvd_engine::{AdmissionMode, ClientKind, Engine, Error, Result, Role, err};
use kvd_net::Socket;
use kvd_resp::{Args, Protocol, Reply};
use kvd_runtime::DetachedConnection;
use tokio::io::AsyncWriteExt;
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use crate::Server;
use crate::aof::{RetainedReader, StreamReader};
use crate::replication::{CursorOverrun, Position, StreamCursor};

/// The error code that tells the archiver that its archive cannot continue.
const NO_HISTORY_CODE: &str = "NOHISTORY";
const POLL_INTERVAL: Duration = Duration::from_millis(100);
/// The link keeps the AOF's files open across rewrites, which takes disk space.
const MAX_LAG_BYTES: u64 = 4 << 30;
const MAX_WRITE_BYTES: usize = 1 << 20;

struct Frame {
    unix_micros: u64,
    is_time_imprecise: bool,
    units: Bytes,
}

/// Only the files have the time of each write.
enum Source {
    Aof(StreamReader),
    Retained(RetainedReader),
    Backlog(StreamCursor),
}

struct Follower {
    server: Arc<Server>,
    /// `None` during a read, and until a source with `sent_offset` is found.
    source: Option<Source>,
    /// They have been read, and wait for their commit.
    frames: VecDeque<Frame>,
    sent_offset: u64,
    /// The stream's end when the link began.
    initial_end_offset: u64,
    stream_id: String,
    barrier_generation: u64,
}

impl Drop for Follower {
    fn drop(&mut self) {
        self.server.dataset.archiver_count.fetch_sub(1, Relaxed);
        self.replace_source(None);
    }
}

pub fn follow(server: &Arc<Server>, engine: &mut Engine, args: Args) -> Result {
    let id = Position::parse_id(&args[2]).ok_or(Error::SYNTAX)?;
    let offset = Position::parse_offset(&args[3]).ok_or(Error::NOT_INTEGER)?;
    if !engine.can_block() {
        return Err(err!("this connection cannot become an archiver's link"));
    } else if engine.role() != Role::Master || engine.admission().mode() != AdmissionMode::Open {
        return Err(Error::new("TRYAGAIN This server does not serve as a master now"));
    }
    let later_ids = server.replication.list_later_ids(id.clone(), offset);
    let later_ids = later_ids.map_err(|reason| Error::from_string(format!("{NO_HISTORY_CODE} {reason}")))?;
    server.dataset.archiver_count.fetch_add(1, Relaxed);
    let follower = Follower {
        server: server.clone(),
        source: server.aof.create_reader(offset).map(Source::Aof),
        frames: VecDeque::new(),
        sent_offset: offset,
        initial_end_offset: server.replication.get_end_offset(),
        stream_id: server.start_recording(engine),
        barrier_generation: server.daemon.barrier.generation(),
    };
    let address = engine.client().peer.address.clone();
    tracing::info!("archiver {address} follows the stream from offset {offset}");
    // Like a replica's link, it is closed whenever the stream's id changes.
    engine.sessions().set_client_kind(ClientKind::Replica);
    server.daemon.detach_connection(engine, move |DetachedConnection { socket, mailbox, .. }| {
        Box::pin(async move {
            let cause = tokio::select! {
                biased;
                () = poll_fn(|context| mailbox.poll_closed(context)) => io::Error::other("this server closed it"),
                Err(cause) = follower.serve_link(socket, id, later_ids) => cause,
            };
            tracing::info!("the link to archiver {address} has ended: {cause}");
        })
    });
    Ok(())
}

impl Source {
    /// It blocks. With `is_catching_up`, writes from the backlog may be old.
    fn read_frames(&mut self, is_catching_up: bool) -> io::Result<VecDeque<Frame>> {
        let mut frames = VecDeque::new();
        let add_span = |units: &[u8], unix_micros: Option<u64>| {
            frames.push_back(Frame {
                unix_micros: unix_micros.unwrap_or_else(read_unix_micros),
                is_time_imprecise: unix_micros.is_none(),
                units: Bytes::copy_from_slice(units),
            })
        };
        match self {
            Self::Aof(reader) => reader.read_spans(add_span)?,
            Self::Retained(reader) => reader.read_spans(add_span)?,
            Self::Backlog(cursor) => {
                let chunks = cursor.read_chunks().map_err(|CursorOverrun { limit_bytes }| {
                    io::Error::other(format!(
                        "it lags by more than {limit_bytes} bytes (client-output-buffer-limit)"
                    ))
                })?;
                let unix_micros = read_unix_micros();
                frames.extend(chunks.into_iter().map(|units| Frame {
                    unix_micros,
                    is_time_imprecise: is_catching_up,
                    units,
                }));
            }
        }
        Ok(frames)
    }
}

impl Follower {
    /// The archiver is at `id`, and each of `later_ids` begins at its offset.
    async fn serve_link(
        mut self,
        mut socket: Socket,
        id: String,
        later_ids: Vec<(u64, String)>,
    ) -> io::Result<!> {
        let mut output = Reply::new(Protocol::Resp2);
        if self.source.is_none() {
            let ids = [id].into_iter().chain(later_ids.iter().map(|(_, id)| id.clone()));
            let id_ends = ids.zip(later_ids.iter().map(|(offset, _)| *offset).chain([u64::MAX])).collect();
            let (aof, offset) = (self.server.aof.clone(), self.sent_offset);
            let cursor = StreamCursor::open_at(&self.server, offset);
            self.source = spawn_blocking(move || aof.open_retained_reader(offset, id_ends))
                .await?
                .map(Source::Retained);
            if self.read_frames().await.is_err() {
                match cursor {
                    Ok(cursor) => self.replace_source(Some(Source::Backlog(cursor))),
                    Err(reason) => {
                        output.write_error(format!("{NO_HISTORY_CODE} {reason}"));
                        socket.write_all(&output.bytes).await?;
                        socket.shutdown().await?;
                        return Err(io::Error::other(reason));
                    }
                }
            }
        }
        output.begin_array(2 * later_ids.len());
        for (offset, id) in later_ids {
            output.write_int(offset as i64);
            output.write_bulk(id);
        }
        self.send_stream(socket, output).await
    }

    async fn send_stream(mut self, mut socket: Socket, mut output: Reply) -> io::Result<!> {
        loop {
            let commit_offset = self.get_commit_offset()?;
            if self.frames.is_empty() && self.sent_offset < commit_offset {
                self.read_frames().await?;
            }
            let old_offset = self.sent_offset;
            while let Some(frame) =
                self.frames.pop_front_if(|frame| self.sent_offset + frame.units.len() as u64 <= commit_offset)
            {
                self.sent_offset += frame.units.len() as u64;
                write_frame(&mut output, &frame);
            }
            if self.sent_offset == old_offset {
                write_frame(
                    &mut output,
                    &Frame { unix_micros: 0, is_time_imprecise: false, units: Bytes::new() },
                );
            }
            let write_timeout = self.server.replication.get_timeout();
            for chunk in std::mem::take(&mut output.bytes).chunks(MAX_WRITE_BYTES) {
                timeout(write_timeout, socket.write_all(chunk)).await??;
            }
            timeout(write_timeout, socket.flush()).await??;
            if self.sent_offset >= commit_offset || !self.frames.is_empty() {
                tokio::time::sleep(POLL_INTERVAL).await;
            }
        }
    }

    fn get_commit_offset(&self) -> io::Result<u64> {
        let barrier = &self.server.daemon.barrier;
        let end_offset = self.server.replication.get_end_offset();
        let commit_offset = barrier.committed_offset().min(end_offset);
        // A former master has no limit, whatever it has committed.
        if barrier.generation() != self.barrier_generation
            || self.server.replication.get_status().id != self.stream_id
        {
            return Err(io::Error::other("this server's role or replication id has changed"));
        } else if end_offset.saturating_sub(self.sent_offset) > MAX_LAG_BYTES {
            return Err(io::Error::other(format!("it lags by more than {MAX_LAG_BYTES} bytes")));
        }
        Ok(commit_offset)
    }

    fn replace_source(&mut self, source: Option<Source>) {
        if let Some(old_source) = std::mem::replace(&mut self.source, source) {
            // Closing a large file that has been removed takes long.
            let _ = std::thread::Builder::new().name("free".into()).spawn(|| drop(old_source));
        }
    }

    /// Fills `frames`, which must be empty. The stream must reach beyond `sent_offset`.
    async fn read_frames(&mut self) -> io::Result<()> {
        let sent_offset = self.sent_offset;
        let create_error = || io::Error::other(format!("the AOF no longer has stream offset {sent_offset}"));
        let mut source = self.source.take().ok_or_else(create_error)?;
        let is_catching_up = sent_offset < self.initial_end_offset;
        let read = move || source.read_frames(is_catching_up).map(|frames| (frames, Some(source)));
        (self.frames, self.source) = spawn_blocking(read).await??;
        let len: u64 = self.frames.iter().map(|frame| frame.units.len() as u64).sum();
        if len == 0 {
            return Err(create_error());
        } else if !matches!(self.source, Some(Source::Aof(_)))
            && let Some(reader) = self.server.aof.create_reader(sent_offset + len)
        {
            self.replace_source(Some(Source::Aof(reader)));
        }
        Ok(())
    }
}

fn read_unix_micros() -> u64 {
    kvd_net::unix_nanos() / 1000
}

fn write_frame(output: &mut Reply, frame: &Frame) {
    output.begin_array(3);
    output.write_int(frame.unix_micros as i64);
    output.write_int(frame.is_time_imprecise.into());
    output.write_bulk(&frame.units);
}
