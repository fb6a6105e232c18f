//! The replication link to one master of the source.

use std::io::{self, BufRead, Read};
use std::time::Duration;

use kvd_net::Socket;
use kvd_resp::encode_request;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::runtime::Runtime;
use tokio::time::timeout;

use super::error::SourceError;
use crate::session::Session;

/// The default `repl-timeout`. A master sends a keepalive at least every 10 s.
pub(super) const IDLE_TIMEOUT: Duration = Duration::from_secs(60);
const READ_BYTES: usize = 256 * 1024;
const MAX_LINE_BYTES: u64 = 1024;

/// The snapshot reader needs blocking reads, so those run `runtime`. Do not call them from a future.
pub(super) struct Link<'a> {
    runtime: &'a Runtime,
    socket: Socket,
    buffer: Vec<u8>,
    position: usize,
}

impl<'a> Link<'a> {
    pub fn new(runtime: &'a Runtime, session: Session) -> Self {
        let (socket, buffer) = session.into_parts();
        Self { runtime, socket, buffer, position: 0 }
    }

    /// Requests a full sync. Returns the snapshot's offset, and the length of the marker that follows it.
    pub fn request_snapshot(&mut self) -> Result<(u64, u64), SourceError> {
        let runtime = self.runtime;
        runtime.block_on(self.send(&["PSYNC", "?", "-1"]))?;
        let reply = self.read_line_after_keepalives()?;
        let offset = reply.strip_prefix("+FULLRESYNC ").and_then(|text| text.split_once(' ')?.1.parse().ok());
        let offset = offset.ok_or_else(|| SourceError::SyncRefused(reply.trim_start_matches('-').into()))?;
        let header = self.read_line_after_keepalives()?;
        match header.strip_prefix('$') {
            Some(length) => Ok((offset, length.strip_prefix("EOF:").map_or(0, str::len) as u64)),
            None => Err(SourceError::SyncRefused(header)),
        }
    }

    fn read_line_after_keepalives(&mut self) -> io::Result<String> {
        let mut line = Vec::new();
        while line.trim_ascii().is_empty() {
            line.clear();
            Read::take(&mut *self, MAX_LINE_BYTES).read_until(b'\n', &mut line)?;
        }
        Ok(String::from_utf8_lossy(line.trim_ascii()).into())
    }

    async fn send(&mut self, args: &[&str]) -> io::Result<()> {
        let mut request = Vec::new();
        encode_request(&mut request, args);
        timeout(IDLE_TIMEOUT, self.socket.write_all(&request)).await?
    }

    /// Acknowledges offset 0, so that the source's `WAIT` and `FAILOVER` never count on this link.
    pub async fn send_keepalive(&mut self) -> io::Result<()> {
        self.send(&["REPLCONF", "ACK", "0"]).await
    }

    /// Returns the unconsumed bytes, and waits if there are none. It is cancel-safe.
    pub async fn receive(&mut self) -> io::Result<&[u8]> {
        if self.position == self.buffer.len() {
            self.position = 0;
            self.buffer.clear();
            self.buffer.reserve(READ_BYTES);
            if self.socket.read_buf(&mut self.buffer).await? == 0 {
                return Err(io::Error::other("the server closed it, as in a failover"));
            }
        }
        Ok(&self.buffer[self.position..])
    }
}

impl BufRead for Link<'_> {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        let runtime = self.runtime;
        if self.position == self.buffer.len() {
            runtime.block_on(async { timeout(IDLE_TIMEOUT, self.receive()).await?.map(drop) })?;
        }
        Ok(&self.buffer[self.position..])
    }

    fn consume(&mut self, len: usize) {
        self.position += len;
    }
}

impl Read for Link<'_> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        let len = Read::read(&mut self.fill_buf()?, out)?;
        self.consume(len);
        Ok(len)
    }
}
