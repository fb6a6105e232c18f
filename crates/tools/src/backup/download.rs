//! Streams a server's snapshot into the repository, without a local copy.

use std::io;
use std::time::Duration;

use kvd_config::Endpoint;
use kvd_net::Socket;
use object_store::WriteMultipart;
use object_store::path::Path;
use sha2::{Digest, Sha256};
use tokio::io::AsyncReadExt;

use super::catalog::{Position, format_hex};
use super::repository::{MAX_CONCURRENT_REQUESTS, Repository};
use super::task::Progress;
use crate::connect::Connector;
use crate::session::Session;
use crate::{Error, NodeError};

/// The default `repl-timeout`. A server sends a keepalive every second until its snapshot begins.
const IDLE_TIMEOUT: Duration = Duration::from_secs(60);
const READ_BYTES: usize = 256 * 1024;
const MAX_LINE_BYTES: usize = 4096;
const MIN_UPLOAD_CHUNK_BYTES: u64 = 8 << 20;
/// S3 allows 10,000 chunks. Half of that leaves room for a snapshot that is larger than the data in memory.
const EXPECTED_CHUNK_COUNT: u64 = 5000;

/// A connection that has left the request and reply protocol.
pub(super) struct RawLink<S = Socket> {
    pub address: Endpoint,
    pub socket: S,
    pub input: Vec<u8>,
}

impl RawLink {
    pub fn new(session: Session) -> Self {
        let address = session.address.to_endpoint();
        let (socket, input) = session.into_parts();
        Self { address, socket, input }
    }
}

impl<S: AsyncReadExt + Unpin> RawLink<S> {
    pub fn build_error(&self, cause: impl Into<NodeError>) -> Error {
        Error::Node { address: self.address.to_string(), cause: cause.into() }
    }

    async fn read_more(&mut self) -> Result<(), Error> {
        self.input.reserve(READ_BYTES);
        match tokio::time::timeout(IDLE_TIMEOUT, self.socket.read_buf(&mut self.input)).await {
            Ok(Ok(0)) => Err(self.build_error(io::Error::other("the server closed the connection"))),
            Ok(result) => result.map(drop).map_err(|cause| self.build_error(cause)),
            Err(_) => Err(self.build_error(NodeError::Timeout(IDLE_TIMEOUT))),
        }
    }

    /// Skips keepalives, and returns the remainder of a line that must begin with `prefix`.
    pub async fn read_line(&mut self, prefix: &str) -> Result<String, Error> {
        loop {
            self.input.drain(..self.input.iter().take_while(|&&byte| byte == b'\n').count());
            let end = self.input.iter().position(|&byte| byte == b'\n');
            let Some(end) = end.or((self.input.len() > MAX_LINE_BYTES).then_some(MAX_LINE_BYTES)) else {
                self.read_more().await?;
                continue;
            };
            let line = String::from_utf8_lossy_owned(self.input.drain(..=end).collect());
            return match line.strip_prefix(prefix) {
                Some(remainder) => Ok(remainder.trim().into()),
                None => {
                    Err(self.build_error(NodeError::ErrorReply(line.trim().trim_start_matches('-').into())))
                }
            };
        }
    }
}

/// A snapshot in the repository that has not been verified yet.
pub(super) struct StoredSnapshot {
    pub position: Position,
    pub size_bytes: u64,
    pub sha256: String,
}

/// How the end of a snapshot is found.
enum Framing {
    Marker(Vec<u8>),
    Length(u64),
}

async fn request_snapshot(
    connector: &Connector,
    server: &Endpoint,
) -> Result<(RawLink, Position, Framing), Error> {
    let mut session = connector.connect_to_server(server).await?;
    // Such a link is no replica, and the server keeps no stream for it.
    session.call(&["REPLCONF", "capa", "eof", "rdb-only", "1"]).await?;
    session.send(&["PSYNC", "?", "-1"]).await?;
    let mut link = RawLink::new(session);
    let reply = link.read_line("+FULLRESYNC").await?;
    let position = reply
        .split_once(' ')
        .and_then(|(id, offset)| Some(Position { replication_id: id.into(), offset: offset.parse().ok()? }));
    let header = link.read_line("$").await?;
    let framing = match header.strip_prefix("EOF:") {
        Some(marker) => (!marker.is_empty()).then(|| Framing::Marker(marker.into())),
        None => header.parse().ok().map(Framing::Length),
    };
    match position.zip(framing) {
        Some((position, framing)) => Ok((link, position, framing)),
        None => Err(link.build_error(NodeError::UnexpectedReply { command: "PSYNC".into() })),
    }
}

/// `memory_bytes` is the size of the data in the server's memory.
pub(super) async fn store_snapshot(
    connector: &Connector,
    server: &Endpoint,
    memory_bytes: u64,
    repository: &Repository,
    path: &Path,
    progress: &Progress,
) -> Result<StoredSnapshot, Error> {
    let (mut link, position, framing) = request_snapshot(connector, server).await?;
    let chunk_bytes = MIN_UPLOAD_CHUNK_BYTES.max(memory_bytes / EXPECTED_CHUNK_COUNT);
    let mut upload =
        WriteMultipart::new_with_chunk_size(repository.begin_upload(path).await?, chunk_bytes as usize);
    let mut hasher = Sha256::new();
    let mut size_bytes = 0;
    let copy = async {
        loop {
            let (len, is_complete) = match &framing {
                Framing::Marker(marker) => {
                    (link.input.len().saturating_sub(marker.len()), link.input.ends_with(marker))
                }
                Framing::Length(total_bytes) => {
                    let len = (link.input.len() as u64).min(total_bytes - size_bytes);
                    (len as usize, size_bytes + len == *total_bytes)
                }
            };
            upload
                .wait_for_capacity(MAX_CONCURRENT_REQUESTS)
                .await
                .map_err(|cause| repository.build_error(cause))?;
            upload.write(&link.input[..len]);
            hasher.update(&link.input[..len]);
            link.input.drain(..len);
            progress.add_bytes(len);
            size_bytes += len as u64;
            if is_complete {
                return Ok(());
            }
            link.read_more().await?;
        }
    };
    if let Err(error) = copy.await {
        let _ = upload.abort().await;
        return Err(error);
    }
    upload.finish().await.map_err(|cause| repository.build_error(cause))?;
    Ok(StoredSnapshot { position, size_bytes, sha256: format_hex(&hasher.finalize()) })
}
