//! Sends a snapshot to one replica. If the replica is slow, the bytes are spooled to a file, so that the
//! snapshot completes at its own speed and the next one can begin.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use bytes::Bytes;
use tokio::sync::mpsc::{Sender, error::TrySendError};

/// The total time that a snapshot waits for a replica before it spools, which avoids disk writes for short
/// delays.
const MAX_TOTAL_WAIT: Duration = Duration::from_millis(500);
const RETRY_INTERVAL: Duration = Duration::from_micros(250);
const CHUNK_BYTES: u64 = 256 * 1024;

fn create_disconnect_error() -> io::Error {
    io::Error::other("the replica has disconnected")
}

/// An unlinked temporary file, so that a crash does not leave it on disk.
pub struct Spool {
    file: Arc<File>,
    len: u64,
}

impl Spool {
    pub fn new(dir: &Path) -> io::Result<Self> {
        Ok(Self { file: Arc::new(tempfile::tempfile_in(dir)?), len: 0 })
    }

    pub fn append(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.file.write_all_at(bytes, self.len)?;
        self.len += bytes.len() as u64;
        Ok(())
    }

    /// The spool takes at most half of the free space, since the AOF needs some too.
    fn check_free_space(&self) -> io::Result<()> {
        let stats = nix::sys::statvfs::fstatvfs(&*self.file)?;
        let has_free_space =
            u128::from(stats.blocks_available()) * u128::from(stats.fragment_size()) > self.len.into();
        if has_free_space {
            Ok(())
        } else {
            Err(io::Error::other(format!(
                "the spool file of {} bytes has used half of the free space",
                self.len
            )))
        }
    }
}

enum SpoolItem {
    /// The spool's next bytes, up to this offset.
    Spooled(u64),
    InMemory(Bytes),
}

/// A thread that sends the items as fast as the replica reads them.
struct SpoolSender {
    spool: Spool,
    items: std::sync::mpsc::Sender<SpoolItem>,
    thread: JoinHandle<io::Result<()>>,
}

impl SpoolSender {
    fn start(spool: Spool, chunk_sender: Sender<Bytes>) -> io::Result<Self> {
        let (items, queue) = std::sync::mpsc::channel();
        let file = spool.file.clone();
        let thread = std::thread::Builder::new().name("spool".into()).spawn(move || {
            let send = |chunk| chunk_sender.blocking_send(chunk).map_err(|_| create_disconnect_error());
            let mut sent_len = 0;
            for item in queue {
                match item {
                    SpoolItem::InMemory(chunk) => send(chunk)?,
                    SpoolItem::Spooled(end) => {
                        while sent_len < end {
                            let mut chunk = vec![0; CHUNK_BYTES.min(end - sent_len) as usize];
                            file.read_exact_at(&mut chunk, sent_len).inspect_err(|error| {
                                tracing::warn!(
                                    "cannot read the spool file of a full sync at offset {sent_len}: {error}"
                                )
                            })?;
                            sent_len += chunk.len() as u64;
                            send(chunk.into())?;
                        }
                    }
                }
            }
            Ok(())
        })?;
        Ok(Self { spool, items, thread })
    }

    fn push(&self, item: SpoolItem) -> io::Result<()> {
        self.items.send(item).map_err(|_| create_disconnect_error())
    }

    fn spill(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.spool.check_free_space()?;
        self.spool.append(bytes)?;
        self.push(SpoolItem::Spooled(self.spool.len))
    }

    fn wait_until_sent(self) -> io::Result<()> {
        drop(self.items);
        self.thread.join().unwrap_or_else(|_| Err(create_disconnect_error()))
    }
}

enum SinkState {
    /// With the remaining part of `MAX_TOTAL_WAIT`.
    Direct(Duration),
    Spilling(SpoolSender),
    /// Spooling has failed, so the snapshot waits for the replica.
    Blocking,
}

pub struct ReplicaSink {
    chunk_sender: Sender<Bytes>,
    dir: PathBuf,
    state: SinkState,
}

impl ReplicaSink {
    pub fn new(chunk_sender: Sender<Bytes>, dir: PathBuf) -> Self {
        Self { chunk_sender, dir, state: SinkState::Direct(MAX_TOTAL_WAIT) }
    }

    pub fn send(&mut self, bytes: &[u8]) -> io::Result<()> {
        // An empty chunk would signal the end of the snapshot.
        if bytes.is_empty() { Ok(()) } else { self.send_chunk(bytes) }
    }

    /// Sends a newline unless that would block. Replicas skip newlines until the snapshot begins.
    pub fn send_keepalive(&self) -> io::Result<()> {
        match self.chunk_sender.try_send("\n".into()) {
            Err(TrySendError::Closed(_)) => Err(create_disconnect_error()),
            _ => Ok(()),
        }
    }

    fn send_chunk(&mut self, bytes: &[u8]) -> io::Result<()> {
        loop {
            match &mut self.state {
                SinkState::Direct(remaining_wait) => match self.chunk_sender.try_reserve() {
                    Ok(permit) => return Ok(permit.send(Bytes::copy_from_slice(bytes))),
                    Err(TrySendError::Closed(())) => return Err(create_disconnect_error()),
                    Err(TrySendError::Full(())) if remaining_wait.is_zero() => {
                        let spool_sender = Spool::new(&self.dir)
                            .and_then(|spool| SpoolSender::start(spool, self.chunk_sender.clone()));
                        self.state = spool_sender.map_or_else(
                            |error| fall_back_to_blocking(&self.dir, error),
                            SinkState::Spilling,
                        );
                    }
                    Err(TrySendError::Full(())) => {
                        let started_at = Instant::now();
                        std::thread::sleep(RETRY_INTERVAL);
                        *remaining_wait = remaining_wait.saturating_sub(started_at.elapsed());
                    }
                },
                SinkState::Spilling(spool_sender) if bytes.is_empty() => {
                    return spool_sender.push(SpoolItem::InMemory(Bytes::new()));
                }
                SinkState::Spilling(spool_sender) => match spool_sender.spill(bytes) {
                    Ok(()) => return Ok(()),
                    Err(_) if self.chunk_sender.is_closed() => return Err(create_disconnect_error()),
                    Err(error) => {
                        if let SinkState::Spilling(spool_sender) =
                            std::mem::replace(&mut self.state, fall_back_to_blocking(&self.dir, error))
                        {
                            spool_sender.wait_until_sent()?;
                        }
                    }
                },
                SinkState::Blocking => {
                    return self
                        .chunk_sender
                        .blocking_send(Bytes::copy_from_slice(bytes))
                        .map_err(|_| create_disconnect_error());
                }
            }
        }
    }

    /// Signals the end of the snapshot, and returns before the replica has all of it.
    pub fn finish(mut self) -> io::Result<()> {
        self.send_chunk(&[])
    }

    /// Sends the length of `spool` and then its contents, and returns at once.
    pub fn finish_with_spool(self, spool: Spool) -> io::Result<()> {
        let len = spool.len;
        let spool_sender = SpoolSender::start(spool, self.chunk_sender)?;
        let items = [
            SpoolItem::InMemory(format!("${len}\r\n").into()),
            SpoolItem::Spooled(len),
            SpoolItem::InMemory(Bytes::new()),
        ];
        items.into_iter().try_for_each(|item| spool_sender.push(item))
    }
}

fn fall_back_to_blocking(dir: &Path, cause: io::Error) -> SinkState {
    tracing::warn!(
        "snapshots must wait for a slow replica, whose full sync cannot be spooled in {}: {cause}",
        dir.display()
    );
    SinkState::Blocking
}
