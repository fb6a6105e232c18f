//! Receives the snapshot of a full sync, and builds its data on another thread as it arrives.

use std::io::{self, BufRead, Read, Write};
use std::sync::Arc;
use std::time::Duration;

use kvd_resp::parse_u64;
use kvd_storage::rdb::{self, LoadOptions, LoadedRdb};
use tokio::io::{AsyncRead, AsyncReadExt};
use tokio::sync::{mpsc, oneshot};
use tokio::time::timeout;

use super::ReceiveError;
use super::memory_guard::MemoryGuard;
use crate::Server;

const CHUNK_BYTES: usize = 256 * 1024;
const MAX_QUEUED_CHUNKS: usize = 8;

/// What happens to the server's data if the snapshot does not fit in memory beside it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum OldDataPolicy {
    Drop,
    /// The load fails. It may exceed `maxmemory`, so the caller must prevent evictions.
    Keep,
}

/// Receives and loads a snapshot. `input` holds the bytes that were read ahead, before and after the call.
/// `copy` gets exactly the RDB's bytes, and is returned flushed, or as its first error, which does not fail
/// the sync.
///
/// With [`OldDataPolicy::Drop`], follow it with [`Server::mark_data_loaded`] if the result is installed,
/// and with [`Server::reload_dropped_data`] in any case.
pub async fn receive_snapshot<W: Write + Send + 'static>(
    server: &Arc<Server>,
    socket: &mut (impl AsyncRead + Unpin),
    input: &mut Vec<u8>,
    options: LoadOptions,
    io_timeout: Duration,
    copy: Option<W>,
    policy: OldDataPolicy,
) -> Result<(LoadedRdb, Option<io::Result<W>>), ReceiveError> {
    let load_guard = server.snapshots.old_data.load_lock.clone().lock_owned().await;
    let maxmemory = match policy {
        OldDataPolicy::Drop => server.daemon.engine.lock().await.settings().maxmemory,
        OldDataPolicy::Keep => 0,
    };
    let (request_sender, request_receiver) = oneshot::channel();
    let (chunk_sender, queue) = mpsc::channel(MAX_QUEUED_CHUNKS);
    let mut source = ChunkReader { queue, chunk: std::mem::take(input), position: 0 };
    let load_task = tokio::task::spawn_blocking(move || {
        let mut copy = copy.map(Ok);
        let loaded =
            read_snapshot(&mut source, options, &mut copy, &MemoryGuard::new(maxmemory, request_sender));
        kvd_storage::memory::flush_thread_state();
        let copy = copy.map(|copy| copy.and_then(|mut copy| copy.flush().map(|()| copy)));
        // If the sync was cancelled, the keys are dropped before the guard.
        loaded.map(|loaded| (loaded, copy, source, load_guard))
    });
    let serve_loader = async {
        let forward = async { Ok(forward_chunks(socket, chunk_sender, io_timeout).await) };
        let drop_on_request = async {
            let Ok(request) = request_receiver.await else { return Ok(()) };
            if policy == OldDataPolicy::Keep {
                return Err(ReceiveError::NoHeadroom(request.headroom));
            }
            let result = server.drop_old_data(&request.headroom, io_timeout).await;
            drop(request);
            result
        };
        tokio::try_join!(forward, drop_on_request)
    };
    let (loaded, copy, source, _) = tokio::select! {
        loaded = load_task => loaded,
        Err(error) = serve_loader => return Err(error),
    }??;
    *input = source.into_remaining();
    Ok((loaded, copy))
}

impl super::Snapshots {
    /// Waits until a [`receive_snapshot`] that has failed, or was cancelled, has freed its keys.
    pub async fn wait_for_received_load(&self) {
        drop(self.old_data.load_lock.lock().await);
    }
}

/// Passes the socket's bytes to `chunk_sender` until either is closed or a read fails. It is cancel-safe.
async fn forward_chunks(
    socket: &mut (impl AsyncRead + Unpin),
    chunk_sender: mpsc::Sender<io::Result<Vec<u8>>>,
    io_timeout: Duration,
) {
    while let Ok(permit) = chunk_sender.reserve().await {
        let mut chunk = Vec::with_capacity(CHUNK_BYTES);
        match timeout(io_timeout, socket.read_buf(&mut chunk)).await {
            Ok(Ok(0)) => return,
            Ok(Ok(_)) => permit.send(Ok(chunk)),
            Ok(Err(error)) => return permit.send(Err(error)),
            Err(_) => {
                let seconds = io_timeout.as_secs();
                let message =
                    format!("the master sent nothing for {seconds} s (repl-timeout is {seconds} s)");
                return permit.send(Err(io::Error::other(message)));
            }
        }
    }
}

/// The socket's bytes, as the loading thread sees them.
struct ChunkReader {
    queue: mpsc::Receiver<io::Result<Vec<u8>>>,
    chunk: Vec<u8>,
    position: usize,
}

impl ChunkReader {
    fn into_remaining(mut self) -> Vec<u8> {
        let mut remaining = self.chunk.split_off(self.position);
        while let Ok(Ok(chunk)) = self.queue.try_recv() {
            remaining.extend_from_slice(&chunk);
        }
        remaining
    }
}

impl BufRead for ChunkReader {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        if self.position == self.chunk.len() {
            self.chunk = self.queue.blocking_recv().transpose()?.unwrap_or_default();
            self.position = 0;
        }
        Ok(&self.chunk[self.position..])
    }

    fn consume(&mut self, len: usize) {
        self.position += len;
    }
}

impl Read for ChunkReader {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        read_buffered(self, out)
    }
}

/// Copies the bytes that are consumed.
struct Tee<'a, W> {
    source: &'a mut dyn BufRead,
    copy: &'a mut Option<io::Result<W>>,
}

impl<W: Write> BufRead for Tee<'_, W> {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        self.source.fill_buf()
    }

    fn consume(&mut self, len: usize) {
        // With nothing consumed the buffer may be empty, and asking for it would wait for more.
        if let (1.., Some(Ok(copy))) = (len, &mut *self.copy)
            && let Err(error) = self.source.fill_buf().and_then(|bytes| copy.write_all(&bytes[..len]))
        {
            *self.copy = Some(Err(error));
        }
        self.source.consume(len);
    }
}

impl<W: Write> Read for Tee<'_, W> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        read_buffered(self, out)
    }
}

fn read_buffered(source: &mut impl BufRead, out: &mut [u8]) -> io::Result<usize> {
    let len = Read::read(&mut source.fill_buf()?, out)?;
    source.consume(len);
    Ok(len)
}

fn read_snapshot(
    source: &mut impl BufRead,
    options: LoadOptions,
    copy: &mut Option<io::Result<impl Write>>,
    memory_guard: &MemoryGuard,
) -> Result<LoadedRdb, ReceiveError> {
    let mut line = vec![b'\n'];
    while line == b"\n" {
        line.clear();
        source.take(1024).read_until(b'\n', &mut line)?;
    }
    let mut load = |source: &mut dyn BufRead| {
        rdb::load_with_observer(Tee { source, copy }, options, &|len| memory_guard.check_headroom(len))
            .map_err(|error| ReceiveError::Read(error.into()))
    };
    let line = line.trim_ascii_end();
    let (loaded, is_complete) = if let Some(marker) = line.strip_prefix(b"$EOF:") {
        let loaded = load(source)?;
        let mut trailer = vec![0; marker.len()];
        source.read_exact(&mut trailer)?;
        (loaded, trailer == marker)
    } else if let Some(len) = line.strip_prefix(b"$").and_then(parse_u64) {
        let mut payload = source.take(len);
        (load(&mut payload)?, payload.limit() == 0)
    } else {
        return Err(ReceiveError::InvalidHeader(line.into()));
    };
    if is_complete { Ok(loaded) } else { Err(ReceiveError::InvalidEnd) }
}
