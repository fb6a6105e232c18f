//! Control links: connections that `GROUP LINK` turns into a stream of JSON lines, in both directions.

use std::io;
use std::time::Duration;

use kvd_resp::Value;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::sync::mpsc::UnboundedReceiver;

use crate::{Client, Socket};

/// Incremented when the messages change incompatibly.
pub const CONTROL_VERSION: &str = "1";
const MAX_MESSAGE_BYTES: u64 = 1024 * 1024;
/// A write that takes longer means that the peer has stopped reading.
const WRITE_TIMEOUT: Duration = Duration::from_secs(2);

/// A connection on which `GROUP LINK` has succeeded.
pub struct ControlLink {
    /// The connection.
    pub socket: Socket,
    /// Bytes that were already read from `socket`.
    pub buffered_input: Vec<u8>,
}

/// The text of a server's error reply to `GROUP LINK`.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct ErrorReply(pub String);

impl From<Client> for ControlLink {
    fn from(client: Client) -> Self {
        let (socket, buffered_input) = client.into_parts();
        Self { socket, buffered_input }
    }
}

impl ControlLink {
    /// Sends `GROUP LINK`. `caller` is `sentinel` or `replica`.
    pub async fn open(mut client: Client, caller: &str) -> io::Result<Result<Self, ErrorReply>> {
        if let Value::Error(error) = client.call(&["GROUP", "LINK", CONTROL_VERSION, caller]).await? {
            return Ok(Err(ErrorReply(error)));
        }
        Ok(Ok(client.into()))
    }

    /// Runs until the link breaks, or `outgoing` is closed and empty.
    pub async fn relay_messages<M: Serialize + DeserializeOwned>(
        self,
        outgoing: UnboundedReceiver<M>,
        deliver: impl FnMut(M),
    ) -> io::Result<()> {
        let (reader, writer) = tokio::io::split(self.socket);
        tokio::select! {
            biased;
            result = send_messages(writer, outgoing) => result,
            Err(error) = receive_messages(self.buffered_input.chain(reader), deliver) => Err(error),
        }
    }
}

async fn send_messages<M: Serialize>(
    mut socket: impl AsyncWrite + Unpin,
    mut outgoing: UnboundedReceiver<M>,
) -> io::Result<()> {
    let mut messages = Vec::new();
    let mut bytes = Vec::new();
    while outgoing.recv_many(&mut messages, usize::MAX).await > 0 {
        bytes.clear();
        for message in messages.drain(..) {
            serde_json::to_writer(&mut bytes, &message)?;
            bytes.push(b'\n');
        }
        tokio::time::timeout(WRITE_TIMEOUT, socket.write_all(&bytes)).await??;
    }
    Ok(())
}

async fn receive_messages<M: DeserializeOwned>(
    socket: impl AsyncRead + Unpin,
    mut deliver: impl FnMut(M),
) -> io::Result<!> {
    let mut socket = BufReader::with_capacity(2048, socket);
    let mut line = Vec::new();
    loop {
        line.clear();
        (&mut socket).take(MAX_MESSAGE_BYTES).read_until(b'\n', &mut line).await?;
        deliver(serde_json::from_slice(&line)?);
    }
}
